"""The versions that a dataset keeps: listing them, and pinning one for a training run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from robodata_pipelines.errors import RobodataError, counted, some, storage_faults, suggest
from robodata_pipelines.manifest.snapshot import Snapshot, not_published, read_root
from robodata_pipelines.operations.diff import changes_between, settings_between
from robodata_pipelines.operations.kept_versions import newest_first
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import Place, current_root, locate, open_store
from robodata_pipelines.storage.store import check_name


def pin(dataset: Place, name: str, *, storage_options: Mapping[str, Any] | None = None) -> Path | str:
    """The path or URL of a version that is never pruned: the current one, or the one that has this name already."""
    with storage_faults():
        location = locate(dataset, storage_options)
        check_name(name, "a pin's name")
        _published_root(location)
        store = open_store(location)
        with store.locked():
            pinned = store.pin(name)
    return pinned.path if isinstance(pinned, LocalLocation) else str(pinned)


def unpin(dataset: Place, name: str, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Releases a pin. Its version is deleted, unless it is the current one or is kept for another reason."""
    with storage_faults():
        location = locate(dataset, storage_options)
        _published_root(location)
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


def versions(dataset: Place, *, storage_options: Mapping[str, Any] | None = None) -> list[KeptVersion]:
    """The current version, the older ones that `keep_versions` keeps, and those that are pinned; newest first."""
    with storage_faults():
        location = locate(dataset, storage_options)
        current = _published_root(location)
        kept = newest_first(location)
        snapshots = [Snapshot.require(version.root) for version in kept.values()]
        return [
            KeptVersion(
                name,
                datetime.fromtimestamp(version.time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
                *(len(snapshot.entries), snapshot.frames, _in_words(older, snapshot) if older else ""),
                *(sorted(version.pins), version.root == current, str(version.root)),
            )
            for (name, version), snapshot, older in zip(kept.items(), snapshots, [*snapshots[1:], None], strict=True)
        ]


def _published_root(location: Location) -> Location:
    if read_root(root := current_root(location)) is None:
        raise not_published(root)
    return root


def _in_words(old: Snapshot, new: Snapshot) -> str:
    counts = Counter(change.change for change in changes_between(old, new))
    verbs = {"add": "added", "replace": "changed", "remove": "removed", "rename": "renamed", "archive": "archived"}
    texts = [f"{counted(counts[kind], 'episode')} {verb}" for kind, verb in verbs.items() if counts[kind]]
    if settings := [change.setting for change in settings_between(old, new)]:
        texts.append(f"other {some(settings)}")
    return ", ".join(texts) or ("statistics or notes" if old.root.version == new.root.version else "names or order")
