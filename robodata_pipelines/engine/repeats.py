"""The repeats that a weight asks for. No source lists them and no guard sees them: each follows its episode."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from robodata_pipelines.engine.changes import EpisodeChange, Kind, Reason
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.manifest.integrity import Published
from robodata_pipelines.manifest.records import EpisodeRecord
from robodata_pipelines.settings.labels import repeat_name, repeated_name


def with_repeats(
    changes: list[EpisodeChange], listed: SourceEpisodes, published: Published | None
) -> list[EpisodeChange]:
    """Published repeats keep their places, and new ones follow all else."""
    before = defaultdict[str, list[EpisodeChange]](list)
    for index, entry in enumerate(published.snapshot.entries if published else ()):
        if entry.is_repeat:
            before[repeated_name(entry.source)].append(EpisodeChange(None, entry, index))
    if not (before or listed.times_taken):
        return changes
    repeats = []
    for change in changes:
        old = before.get(change.old.source, []) if change.old else []
        wanted = _count(change, listed, len(old))
        for number in range(max(wanted, len(old))):
            repeats.append(repeat := old[number] if number < len(old) else EpisodeChange(None))
            if number >= wanted:
                repeat.kind, repeat.reason = Kind.REMOVE, change.reason if change.kind is Kind.REMOVE else Reason.WEIGHT
            else:
                _follow(repeat, change, number + 1, published)
    every = [*changes, *repeats]
    if listed.is_ordered or not repeats:
        return every
    staying = sorted((change for change in every if change.old), key=lambda change: change.old_index)
    return staying + [change for change in every if not change.old]


def _count(change: EpisodeChange, listed: SourceEpisodes, published: int) -> int:
    """An archived member has no weight any more, and keeps its repeats. No weight thins an archived episode."""
    if change.kind is Kind.REMOVE or not (listed.times_taken and (episode := change.listed or change.kept)):
        return 0
    times = listed.times_taken(episode.source, episode.identity)
    return published if times is None else max(0, times - 1)


def _follow(repeat: EpisodeChange, change: EpisodeChange, number: int, published: Published | None) -> None:
    name, repeat.repeat_of = repeat_name(change.source, number), change
    repeat.listed = change.listed and change.listed._replace(source=name, original="")
    repeat.kept = change.kept and change.kept._replace(source=name)
    if not (repeat.old and published):
        repeat.kind, repeat.reason = Kind.ADD, Reason.REPEAT
    elif change.kind is Kind.KEEP and not all(map(published.is_intact, repeat.old.files.values())):
        repeat.kind, repeat.reason = Kind.REPLACE, Reason.DAMAGED
    else:
        repeat.kind, repeat.reason = change.kind, change.reason


def repeat_record(repeat: EpisodeChange, record: EpisodeRecord, published: Published | None) -> EpisodeRecord:
    """From its episode's `record`. Its published parts stay where they are, as far as they are still that one's."""
    parts = dict(record.parts)
    for name, part in published.snapshot.record(repeat.old_index).parts.items() if published and repeat.old else ():
        if published and name in parts and part.id == parts[name].id and published.is_intact(part.file):
            parts[name] = replace(part, recipe=parts[name].recipe, digest=parts[name].digest)
    return replace(record, source=repeat.source, parts=parts, warnings=())


def without_repeats(changes: Sequence[EpisodeChange]) -> list[EpisodeChange]:
    return [change for change in changes if not (change.repeat_of or (change.old and change.old.is_repeat))]
