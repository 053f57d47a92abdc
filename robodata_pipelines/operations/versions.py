"""The versions that a dataset keeps: listing them, and pinning one for a training run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from robodata_pipelines.build.changes import differing_settings
from robodata_pipelines.errors import RobodataError, counted, some, storage_faults, suggest
from robodata_pipelines.published.manifest import MANIFEST, read_root, require_manifest
from robodata_pipelines.published.records import EpisodeRecord, Manifest, ManifestRoot
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import Place, current_root, locate, open_store
from robodata_pipelines.storage.store import check_name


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
    """Its id. Versions that differ only in statistics or notes have the same one, so they get an ending too."""
    time: str
    """When it was published, in UTC."""
    episodes: int
    frames: int
    changes: str
    """In words: how it differs from the next older version that is kept."""
    pins: list[str]
    current: bool
    path: str


def versions(dataset: Place, *, storage_options: Mapping[str, Any] | None = None) -> list[KeptVersion]:
    """The current version, the older ones that `keep_versions` keeps, and those that are pinned; newest first."""
    with storage_faults():
        location = locate(dataset, storage_options)
        current = current_root(location)
        require_manifest(current)
        store, found = open_store(location), dict[str, tuple[Location, list[str]]]()
        pins = store.pins()
        # On a disk, a pin is a folder of its own, with the same manifest as its version.
        for name, root in (("", current), *store.kept().items()):
            found.setdefault((root / MANIFEST).checksum(), (root, []))[1].extend([name] if name in pins else [])
        dated = [
            (root, names, manifest := require_manifest(root), _time_of(root, manifest))
            for root, names in found.values()
        ]
        uses = Counter(manifest.version for _, _, manifest, _ in dated)
        long_ids = {str(root): _long_id(root, manifest) for root, _, manifest, _ in dated}
    dated.sort(key=lambda one: (one[0] == current, one[3]), reverse=True)
    return [
        KeptVersion(
            long_ids[str(root)] if uses[manifest.version] > 1 else manifest.version,
            datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            len(manifest.episodes),
            sum(record.length for record in manifest.episodes),
            _changes(older, manifest) if older else "",
            sorted(names),
            root == current,
            str(root),
        )
        for (root, names, manifest, time), older in zip(dated, [*(one[2] for one in dated[1:]), None], strict=True)
    ]


def named_root(dataset: Location, name: str) -> Location:
    """The root with this pin's name, this folder's name or this id. An id without an ending means its newest."""
    kept, current = open_store(dataset).kept(), current_root(dataset)
    if name in kept:
        return kept[name]
    found = [(root, manifest) for root in (current, *kept.values()) if (manifest := read_root(root))]
    found.sort(key=lambda one: (one[0] == current, _time_of(*one)))
    long_ids = {_long_id(root, manifest): root for root, manifest in found}
    kept |= {manifest.version: root for root, manifest in found}
    if name not in kept | long_ids:
        raise RobodataError(f"{dataset} has no version or pin '{name}'. {suggest(name, sorted(kept))}")
    return (kept | long_ids)[name]


def _long_id(root: Location, manifest: ManifestRoot) -> str:
    return f"{manifest.version}-{(root / MANIFEST).checksum()[:6]}"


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
