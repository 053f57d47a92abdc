"""The versions that a dataset keeps: listing, pinning, comparing and fetching them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from robodata_pipelines.engine.changes import Change, EpisodeChange, Kind, Reason, reported, why_replaced
from robodata_pipelines.engine.reporting import differing_settings
from robodata_pipelines.errors import (
    RobodataError,
    StorageError,
    UnreachableError,
    counted,
    some,
    storage_faults,
    suggest,
)
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.integrity import Published, check_apart, examine, open_output, refuse_foreign
from robodata_pipelines.manifest.root import MANIFEST
from robodata_pipelines.manifest.snapshot import Snapshot, not_published, read_root
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import Place, current_root, locate, open_store
from robodata_pipelines.storage.store import check_name, link_or_copy


@dataclass(frozen=True)
class _StoredVersion:
    """A version at its root, before its episodes are read."""

    root: Location
    id: str
    long_id: str
    time: float
    pins: list[str]


def _newest_first(dataset: Location) -> dict[str, _StoredVersion]:
    """By id: the short one, unless several share it."""
    store, current, versions = open_store(dataset), current_root(dataset), dict[str, _StoredVersion]()
    pins = store.pins()
    for name, root in (("", current), *store.kept().items()):
        if manifest := read_root(root):
            # On a disk, a pin is a folder of its own, with the same manifest as its version.
            checksum = (root / MANIFEST).checksum()
            version = _StoredVersion(root, manifest.version, f"{manifest.version}-{checksum[:6]}", manifest.time, [])
            versions.setdefault(checksum, version).pins.extend([name] if name in pins else [])
    uses = Counter(version.id for version in versions.values())
    ordered = sorted(versions.values(), key=lambda version: (version.root == current, version.time), reverse=True)
    return {version.long_id if uses[version.id] > 1 else version.id: version for version in ordered}


def _named_root(dataset: Location, name: str) -> tuple[Location, list[str]]:
    """The root with this pin's name, folder's name or id; and a warning if that is only the newest with the id."""
    if name in (folders := open_store(dataset).kept()):
        return folders[name], []
    kept = _newest_first(dataset)
    ids = [key for key, version in kept.items() if name in (version.long_id, version.id)]
    if not ids:
        valid = [*kept, *(pin for version in kept.values() for pin in version.pins)]
        raise RobodataError(f"{dataset} has no version or pin '{name}'. {suggest(name, valid)}")
    text = (
        f"{len(ids)} kept versions have the id {name}, and their statistics may differ. This is the newest, {ids[0]}. "
        f"For another, give its whole id: {some(ids[1:])}."
    )
    return kept[ids[0]].root, [text] if ids[1:] else []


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
        kept = _newest_first(location)
        snapshots = [Snapshot.require(version.root) for version in kept.values()]
        listed = []
        for (name, version), snapshot, older in zip(kept.items(), snapshots, [*snapshots[1:], None], strict=True):
            time = datetime.fromtimestamp(version.time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            changes, pins, root = _in_words(older, snapshot) if older else "", sorted(version.pins), version.root
            episodes, frames = len(snapshot.entries), snapshot.frames
            listed.append(KeptVersion(name, time, episodes, frames, changes, pins, root == current, str(root)))
        return listed


def _published_root(location: Location) -> Location:
    if read_root(root := current_root(location)) is None:
        raise not_published(root)
    return root


def _in_words(old: Snapshot, new: Snapshot) -> str:
    counts = Counter(change.change for change in _changes_between(old, new))
    verbs = {"add": "added", "replace": "changed", "remove": "removed", "rename": "renamed", "archive": "archived"}
    texts = [f"{counted(counts[kind], 'episode')} {verb}" for kind, verb in verbs.items() if counts[kind]]
    if settings := [change.setting for change in _settings_between(old, new)]:
        texts.append(f"other {some(settings)}")
    return ", ".join(texts) or ("statistics or notes" if old.root.version == new.root.version else "names or order")


@dataclass(frozen=True)
class SettingChange:
    """A setting's value in each of two versions; None where it is not set."""

    setting: str
    old: Any
    new: Any


@dataclass(frozen=True)
class DiffResult:
    """What `diff` returns. `old` and `new` are the ids of the two versions."""

    path: str
    old: str
    new: str
    changes: list[Change]
    settings: list[SettingChange]
    warnings: list[str] = field(default_factory=list)


def diff(
    dataset: Place, old: str | None = None, new: str | None = None, *, storage_options: Mapping[str, Any] | None = None
) -> DiffResult:
    """`old` and `new` are pins or version ids; by default the version before, and the current one."""
    with storage_faults():
        location = locate(dataset, storage_options)
        current = Snapshot.require(current_root(location))
        kept = _newest_first(location)
        new_root, warnings = _named_root(location, new) if new else (current.folder, [])
        after = Snapshot.require(new_root) if new else current
        if old:
            old_root, more = _named_root(location, old)
            candidates, warnings = [old_root], more + warnings
        else:
            candidates = [version.root for version in kept.values() if version.time < after.root.time]
        if not candidates:
            raise RobodataError(
                f"{location} keeps no version before this one, so there is nothing to compare with. Before the next "
                "build, set `keep_versions: 2`, or run `robodata pin`. `--dry-run` shows what a build would change."
            )
        for root in candidates:
            before = Snapshot.require(root)
            changes, settings = _changes_between(before, after), _settings_between(before, after)
            # A version that has only other statistics is not the one that users mean.
            if changes or settings:
                break
    ids = {(version.id, version.time): name for name, version in kept.items()}
    old_id, new_id = (ids.get((root.version, root.time), root.version) for root in (before.root, after.root))
    return DiffResult(str(location), old_id, new_id, changes, settings, warnings)


def _settings_between(old: Snapshot, new: Snapshot) -> list[SettingChange]:
    differing = differing_settings(old.root.made_with, new.root.made_with, (*old.root.steps, *new.root.steps))
    return [SettingChange(f"{folder}/{key}".lstrip("/"), *values) for (folder, key), values in differing.items()]


def _changes_between(old: Snapshot, new: Snapshot) -> list[Change]:
    """As a build from one to the other reports them. It reads the records of only those episodes that differ."""
    changes = [EpisodeChange(None, kind=Kind.ADD, reason=Reason.NEW, kept=entry) for entry in new.entries]
    free = dict(enumerate(old.entries))
    keys: tuple[Callable[[IndexEntry], Hashable], ...] = (
        lambda entry: (entry.name, entry.content),
        lambda entry: (entry.name, entry.identity),
        lambda entry: entry.content,
        lambda entry: entry.identity or entry.digests,
        lambda entry: entry.name,
    )
    for key in keys:
        alike = defaultdict(list)
        for index, entry in reversed(free.items()):
            alike[key(entry)].append(index)
        for change, entry in zip(changes, new.entries, strict=True):
            if not change.old and (indices := alike.get(key(entry))):
                change.old_index = indices.pop()
                change.old = free.pop(change.old_index)
    others_changed = bool(free) or not all(change.old for change in changes)
    for index, (change, entry) in enumerate(zip(changes, new.entries, strict=True)):
        if before := change.old:
            records = () if before.content == entry.content else (old.record(change.old_index), new.record(index))
            change.classify(why_replaced(*records, others_changed) if records else None)
    dropped, left_out = {episode.source for episode in new.root.reviewed.dropped}, set(new.root.left_out)
    for index, entry in free.items():
        reason = Reason.DROPPED if entry.name in dropped else Reason.EXCLUDED if entry.name in left_out else Reason.GONE
        changes.append(EpisodeChange(None, entry, index, Kind.REMOVE, reason))
    return reported(changes)


@dataclass(frozen=True)
class PullResult:
    """What `pull` returns: the version that the local folder now holds, and how much had to be fetched."""

    status: str
    path: str
    version: str
    episodes: int
    frames: int
    fetched_files: int
    fetched_bytes: int
    warnings: list[str] = field(default_factory=list)


def pull(
    url: Place,
    destination: Place,
    version: str | None = None,
    *,
    force: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> PullResult:
    """Makes or updates a plain local copy, fetching only the files that differ. `version` is an id or a pin's name."""
    with storage_faults():
        origin, target = locate(url, storage_options), locate(destination)
        if not isinstance(target, LocalLocation):
            raise RobodataError(f"`pull` makes a local folder for lerobot, and {target} is a URL. Give a path.")
        check_apart(origin, target)
        while True:
            root, warnings = _named_root(origin, version) if version else (current_root(origin), [])
            try:
                return replace(_pull(origin, root, target, force, progress), warnings=warnings)
            except (FileNotFoundError, RobodataError) as error:
                # A publish may have pruned the version that was being fetched.
                if version or isinstance(error, UnreachableError) or current_root(origin) == root:
                    raise


def _pull(origin: Location, root: Location, target: Location, force: bool, progress: OnProgress | None) -> PullResult:
    snapshot, store = Snapshot.require(root), open_store(target)
    refuse_foreign(store)
    with store.locked(progress):
        local, marker = open_output(store, snapshot.root.operation, force), store.cache / "pulled"
        if local and not force and marker.read_if_present() != _pulled(origin, local.snapshot):
            _refuse_loss(local, snapshot, origin)
        remote = examine(snapshot)
        unchanged = local is not None and _is_same(local, remote)
        fetched: list[int] = []
        if not unchanged:
            stage = store.stage()
            fetched = _fetch(remote, stage, local, progress)
            link_or_copy(target, stage, {path: path for path in (local.extras - remote.extras if local else ())})
            for path in (*remote.extras, MANIFEST):
                (root / path).copy_to(stage / path)
            store.publish(stage, None)
        marker.write_bytes(_pulled(origin, snapshot))
    counts = len(snapshot.entries), snapshot.frames, len(fetched), sum(fetched)
    return PullResult("skipped" if unchanged else "written", str(target), snapshot.root.version, *counts)


def _pulled(origin: Location, snapshot: Snapshot) -> bytes:
    return fingerprint(str(origin), snapshot.root.version).encode()


def _refuse_loss(local: Published, coming: Snapshot, origin: Location) -> None:
    """For a folder that is not known to be a copy of `origin`."""
    held, offered = (
        {frozenset(part.id for part in record.parts.values()) for record in snapshot.records()}
        for snapshot in (local.snapshot, coming)
    )
    if held - offered:
        raise RobodataError(
            f"{local.folder} holds episodes that were not pulled from {origin}, and would be lost. Choose another "
            "destination, or replace it with `force`."
        )


def _is_same(local: Published, remote: Published) -> bool:
    if local.damaged or local.edited or remote.extras - local.extras:
        return False
    paths = MANIFEST, *remote.extras
    return all((local.folder / path).checksum() == (remote.folder / path).checksum() for path in paths)


def _fetch(remote: Published, stage: Location, local: Published | None, progress: OnProgress | None) -> list[int]:
    """Returns the sizes of the files that had to be fetched."""
    root, files = remote.folder, {path: file for path, file in remote.root.files.items() if path not in remote.extras}
    reused = {}
    if local:
        intact = (path for path in local.root.files if local.is_intact(path) and path not in local.extras)
        by_checksum = {local.root.files[path].checksum: path for path in intact}
        reused = {path: by_checksum[file.checksum] for path, file in files.items() if file.checksum in by_checksum}
        link_or_copy(local.folder, stage, reused)
    missing = {path: record for path, record in files.items() if path not in reused}
    meter = Meter(progress, "Fetching", [record.size for record in missing.values()])
    for number, (path, record) in enumerate(missing.items()):
        (root / path).copy_to(stage / path)
        if (stage / path).checksum() != record.checksum:
            raise StorageError(
                f"{root / path} does not match its checksum. Pull again. If that fails too, "
                "build the original dataset again with `force`."
            )
        meter.finish(number)
    return [record.size for record in missing.values()]
