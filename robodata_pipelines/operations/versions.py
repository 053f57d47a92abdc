"""Lists the versions that a dataset keeps, and pins them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from robodata_pipelines.errors import RobodataError, counted, some, storage_faults, suggest
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.manifest.kept import KeptVersions
from robodata_pipelines.manifest.snapshot import Snapshot, not_published, read_root
from robodata_pipelines.operations.diff import changes_between, settings_between
from robodata_pipelines.storage.location import LocalLocation
from robodata_pipelines.storage.places import Place, current_root, locate, open_store
from robodata_pipelines.storage.store import check_name


def pin(dataset: Place, name: str, *, storage_options: Mapping[str, Any] | None = None) -> Path | str:
    """The path or URL of a version that is never pruned: the current one, or the one that has this name already."""
    with storage_faults():
        location = locate(dataset, storage_options)
        check_name(name, "a pin's name")
        if read_root(root := current_root(location)) is None:
            raise not_published(root)
        store = open_store(location)
        with store.locked():
            if name in store.pins():
                KeptVersions(location).find(name)  # Refuses a damaged one.
            pinned = store.pin(name)
    return pinned.path if isinstance(pinned, LocalLocation) else str(pinned)


def unpin(dataset: Place, name: str, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Releases a pin. Its version is deleted, unless it is the current one or is kept for another reason."""
    with storage_faults():
        location = locate(dataset, storage_options)
        store = open_store(location)
        if not (is_published(location) or store.pins()):
            raise not_published(location)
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
    damaged: bool = False
    """If its manifest is. Then `version` is its pin's or its folder's name, and `changes` says what to do."""


def versions(dataset: Place, *, storage_options: Mapping[str, Any] | None = None) -> list[KeptVersion]:
    """The current version, the older ones that `keep_versions` keeps, and those that are pinned; newest first.

    Damaged ones come last.
    """
    with storage_faults():
        kept = KeptVersions(locate(dataset, storage_options))
        snapshots = [Snapshot.require(version.root) for version in kept.sound.values()]
        listed = []
        for (name, version), (snapshot, older) in zip(kept.sound.items(), pairwise([*snapshots, None]), strict=True):
            assert snapshot
            time = datetime.fromtimestamp(version.time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            changes, pins, root = _in_words(older, snapshot) if older else "", sorted(version.pins), version.root
            episodes, frames = len(snapshot.entries), snapshot.frames
            listed.append(KeptVersion(name, time, episodes, frames, changes, pins, root == kept.current, str(root)))
        for damaged in kept.damaged:
            place = damaged.root == kept.current, str(damaged.root)
            listed.append(KeptVersion(damaged.name, "", 0, 0, damaged.message, damaged.pins, *place, damaged=True))
        return listed


def _in_words(old: Snapshot, new: Snapshot) -> str:
    counts = Counter(change.change for change in changes_between(old, new))
    verbs = {"add": "added", "replace": "changed", "remove": "removed", "rename": "renamed", "archive": "archived"}
    texts = [f"{counted(counts[kind], 'episode')} {verb}" for kind, verb in verbs.items() if counts[kind]]
    if settings := [change.setting for change in settings_between(old, new)]:
        texts.append(f"other {some(settings)}")
    return ", ".join(texts) or ("statistics or notes" if old.root.version == new.root.version else "names or order")
