"""Finds the versions that a dataset keeps, by their ids and pins."""

from collections import Counter
from dataclasses import dataclass

from robodata_pipelines.errors import RobodataError, some, suggest
from robodata_pipelines.manifest.root import MANIFEST
from robodata_pipelines.manifest.snapshot import read_root
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root, open_store


@dataclass(frozen=True)
class StoredVersion:
    """A version at its root, before its episodes are read."""

    root: Location
    id: str
    long_id: str
    time: float
    pins: list[str]


def newest_first(dataset: Location) -> dict[str, StoredVersion]:
    """By id: the short one, unless several share it."""
    store, current, versions = open_store(dataset), current_root(dataset), dict[str, StoredVersion]()
    pins = store.pins()
    for name, root in (("", current), *store.kept().items()):
        if manifest := read_root(root):
            # On a disk, a pin is a folder of its own, with the same manifest as its version.
            checksum = (root / MANIFEST).checksum()
            version = StoredVersion(root, manifest.version, f"{manifest.version}-{checksum[:6]}", manifest.time, [])
            versions.setdefault(checksum, version).pins.extend([name] if name in pins else [])
    uses = Counter(version.id for version in versions.values())
    ordered = sorted(versions.values(), key=lambda version: (version.root == current, version.time), reverse=True)
    return {version.long_id if uses[version.id] > 1 else version.id: version for version in ordered}


def named_root(dataset: Location, name: str) -> tuple[Location, list[str]]:
    """The root with this pin's name, folder's name or id; and a warning if that is only the newest with the id."""
    if name in (folders := open_store(dataset).kept()):
        return folders[name], []
    kept = newest_first(dataset)
    ids = [key for key, version in kept.items() if name in (version.long_id, version.id)]
    if not ids:
        valid = [*kept, *(pin for version in kept.values() for pin in version.pins)]
        raise RobodataError(f"{dataset} has no version or pin '{name}'. {suggest(name, valid)}")
    text = (
        f"{len(ids)} kept versions have the id {name}, and their statistics may differ. This is the newest, {ids[0]}. "
        f"For another, give its whole id: {some(ids[1:])}."
    )
    return kept[ids[0]].root, [text] if ids[1:] else []
