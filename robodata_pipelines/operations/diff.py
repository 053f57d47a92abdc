"""The episodes and settings that differ between two versions of a dataset."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from robodata_pipelines.engine.changes import Change, EpisodeChange, Kind, Reason, reported, shape_alike, why_replaced
from robodata_pipelines.engine.reporting import differing_settings
from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.kept import KeptVersions
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.settings.labels import uncut_name
from robodata_pipelines.storage.places import Place, locate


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
        kept = KeptVersions(location)
        new_root, warnings = kept.find(new) if new else (kept.current, kept.warnings)
        after = Snapshot.require(new_root)
        if old:
            old_root, more = kept.find(old)
            candidates, warnings = [old_root], list(dict.fromkeys(more + warnings))
        else:
            candidates = [version.root for version in kept.sound.values() if version.time < after.root.time]
        if not candidates and kept.damaged:
            raise RobodataError(f"{location} keeps no sound version before this one. {' '.join(kept.warnings)}")
        if not candidates:
            raise RobodataError(
                f"{location} keeps no version before this one, so there is nothing to compare with. Before the next "
                "build, set `keep_versions: 2`, or run `robodata pin`. `--dry-run` shows what a build would change."
            )
        for root in candidates:
            before = Snapshot.require(root)
            changes, settings = changes_between(before, after), settings_between(before, after)
            # A version that has only other statistics is not the one that users mean.
            if changes or settings:
                break
    ids = {(version.id, version.time): name for name, version in kept.sound.items()}
    old_id, new_id = (ids.get((root.version, root.time), root.version) for root in (before.root, after.root))
    return DiffResult(str(location), old_id, new_id, changes, settings, warnings)


def settings_between(old: Snapshot, new: Snapshot) -> list[SettingChange]:
    differing = differing_settings(old.root.made_with, new.root.made_with, (*old.root.steps, *new.root.steps))
    return [SettingChange(f"{folder}/{key}".lstrip("/"), *values) for (folder, key), values in differing.items()]


def changes_between(old: Snapshot, new: Snapshot) -> list[Change]:
    """As a build from one to the other reports them. It reads the records of only those episodes that differ."""
    changes = [EpisodeChange(None, kind=Kind.ADD, reason=Reason.NEW, kept=entry) for entry in new.entries]
    free = dict(enumerate(old.entries))
    keys: tuple[Callable[[IndexEntry], Hashable], ...] = (
        lambda entry: (entry.name, entry.content),
        lambda entry: (entry.name, entry.identity),
        lambda entry: entry.content,
        lambda entry: (uncut_name(entry.name), entry.identity),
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
    is_alike = shape_alike(old.root.made_with, new.root.made_with)
    for index, (change, entry) in enumerate(zip(changes, new.entries, strict=True)):
        if before := change.old:
            records = () if before.content == entry.content else (old.record(change.old_index), new.record(index))
            change.classify(why_replaced(*records, others_changed, is_alike) if records else None)
    dropped, left_out = {episode.source for episode in new.root.reviewed.dropped}, set(new.root.left_out)
    ranges = {entry.identity: entry.labels.ranges for entry in new.entries}
    for index, entry in free.items():
        names = {entry.name, uncut_name(entry.name)}
        reason = Reason.CUT if ranges.get(entry.identity, entry.labels.ranges) != entry.labels.ranges else Reason.GONE
        reason = Reason.DROPPED if names & dropped else Reason.EXCLUDED if names & left_out else reason
        changes.append(EpisodeChange(None, entry, index, Kind.REMOVE, reason))
    return reported(changes)
