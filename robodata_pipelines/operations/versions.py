"""The versions that a dataset keeps: listing them, and pinning one for a training run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from robodata_pipelines.engine.changes import differing_settings
from robodata_pipelines.errors import RobodataError, counted, some, storage_faults, suggest
from robodata_pipelines.manifest.manifest import MANIFEST, read_root, require_manifest
from robodata_pipelines.manifest.records import EpisodeRecord, Manifest, ManifestRoot
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import Place, current_root, locate, open_store
from robodata_pipelines.storage.store import Store, check_name


def pin(dataset: Place, name: str, *, storage_options: Mapping[str, Any] | None = None) -> Path | str:
    """The path or URL of a version that is never pruned: the current one, or the one that has this name already."""
    with storage_faults():
        location = locate(dataset, storage_options)
        check_name(name, "a pin's name")
        require_manifest(current_root(location))
        store = open_store(location)
        with store.locked():
            pinned = store.pin(name)
    return pinned.path if isinstance(pinned, LocalLocation) else str(pinned)


def unpin(dataset: Place, name: str, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Releases a pin. Its version is deleted, unless it is the current one or is kept for another reason."""
    with storage_faults():
        location = locate(dataset, storage_options)
        require_manifest(current_root(location))
        store = open_store(location)
        with store.locked():
            if name not in (pins := store.pins()):
                raise RobodataError(f"{location} has no pin '{name}'. {suggest(name, sorted(pins))}")
            store.unpin(name)


@dataclass(frozen=True)
class KeptVersion:
    """One published state of a dataset. `pull` takes its `version`, or one of its `pins`."""

    version: str
    """Its id. Kept versions with the same features, frames and tasks share one, so they get an ending too."""
    time: str
    """When it was published, in UTC."""
    episodes: int
    frames: int
    changes: str
    """In words: how it differs from the next older version that is kept."""
    pins: list[str]
    current: bool
    path: str


@dataclass(frozen=True)
class _Kept:
    """A version at its root, before its episodes are read."""

    root: Location
    id: str
    long_id: str
    time: float
    pins: list[str]


def _newest_first(store: Store, current: Location) -> dict[str, _Kept]:
    """By id: the short one, unless several share it."""
    pins, found = store.pins(), dict[str, _Kept]()
    for name, root in (("", current), *store.kept().items()):
        if manifest := read_root(root):
            # On a disk, a pin is a folder of its own, with the same manifest as its version.
            checksum = (root / MANIFEST).checksum()
            one = _Kept(root, manifest.version, f"{manifest.version}-{checksum[:6]}", _time_of(root, manifest), [])
            found.setdefault(checksum, one).pins.extend([name] if name in pins else [])
    uses = Counter(one.id for one in found.values())
    return {
        one.long_id if uses[one.id] > 1 else one.id: one
        for one in sorted(found.values(), key=lambda one: (one.root == current, one.time), reverse=True)
    }


def versions(dataset: Place, *, storage_options: Mapping[str, Any] | None = None) -> list[KeptVersion]:
    """The current version, the older ones that `keep_versions` keeps, and those that are pinned; newest first."""
    with storage_faults():
        location = locate(dataset, storage_options)
        current = current_root(location)
        require_manifest(current)
        kept = _newest_first(open_store(location), current)
        manifests = [require_manifest(one.root) for one in kept.values()]
    return [
        KeptVersion(
            name,
            datetime.fromtimestamp(one.time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            len(manifest.episodes),
            sum(record.length for record in manifest.episodes),
            _changes(older, manifest) if older else "",
            sorted(one.pins),
            one.root == current,
            str(one.root),
        )
        for (name, one), manifest, older in zip(kept.items(), manifests, [*manifests[1:], None], strict=True)
    ]


def named_root(dataset: Location, name: str) -> tuple[Location, list[str]]:
    """The root with this pin's name, folder's name or id; and a warning if that is only the newest with the id."""
    store = open_store(dataset)
    if name in (folders := store.kept()):
        return folders[name], []
    kept = _newest_first(store, current_root(dataset))
    ids = [key for key, one in kept.items() if name in (one.long_id, one.id)]
    if not ids:
        valid = [*kept, *(pin for one in kept.values() for pin in one.pins)]
        raise RobodataError(f"{dataset} has no version or pin '{name}'. {suggest(name, valid)}")
    text = (
        f"{len(ids)} kept versions have the id {name}, and their statistics may differ. This is the newest, {ids[0]}. "
        f"For another, give its whole id: {some(ids[1:])}."
    )
    return kept[ids[0]].root, [text] if ids[1:] else []


def _time_of(root: Location, manifest: ManifestRoot) -> float:
    """Format 1 noted none, so there the file's time has to do."""
    return manifest.time or (entry.modified if (entry := (root / MANIFEST).entry()) else 0)


def _changes(old: Manifest, new: Manifest) -> str:
    before, after = ({record.source: record for record in one.episodes} for one in (old, new))

    def content(record: EpisodeRecord) -> object:
        return {part.id for part in record.parts.values()}, record.tasks

    changed = [name for name in before.keys() & after.keys() if content(before[name]) != content(after[name])]
    counts = {"added": len(after.keys() - before), "changed": len(changed), "removed": len(before.keys() - after)}
    texts = [f"{counted(count, 'episode')} {verb}" for verb, count in counts.items() if count]
    if keys := list(differing_settings(old.made_with, new.made_with, with_crop=new.operation == "crop")):
        texts.append(f"other {some(keys)}")
    return ", ".join(texts) or ("statistics or notes" if old.version == new.version else "names or order")
