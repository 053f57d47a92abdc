"""Looks closer at the episodes whose keys differ from the index's. No other is opened, and no other's list is read."""

from collections.abc import Sequence
from dataclasses import replace

from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.matching import Comparison
from robodata_pipelines.engine.parts import KnownParts
from robodata_pipelines.engine.retention import RetentionPolicy
from robodata_pipelines.engine.source import SourceEpisodes, State
from robodata_pipelines.manifest.index import DIGEST_START, IndexEntry
from robodata_pipelines.manifest.integrity import Published
from robodata_pipelines.manifest.records import EpisodeRecord, Part
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.workers.tasks import Workers


def compare(
    published: Published | None,
    listed: SourceEpisodes,
    parts: KnownParts,
    retention: RetentionPolicy,
    workers: Workers,
    progress: OnProgress | None,
) -> tuple[dict[str, Episode], Comparison]:
    """The episodes that it has opened, by source, and what the diff needs to know of them."""
    entries: Sequence[IndexEntry] = published.snapshot.entries if published else ()
    by_name = {entry.source: index for index, entry in enumerate(entries)}
    trusts_keys = not (parts.force or (published and published.damaged))
    settled, changed = set(), []
    for ready in listed.ready:
        index = by_name.get(ready.source, -1) if trusts_keys else -1
        if index >= 0 and entries[index].key == ready.key and entries[index].tasks == ready.tasks:
            settled.add(index)
        else:
            changed.append(ready)
    opened = {episode.source: episode for episode in listed.opened(changed)}
    fitting = (
        index for index, entry in enumerate(entries) if entry.key == retention.key and entry.source not in opened
    )
    archived = set(fitting if trusts_keys else ())
    parts.load(index for index in range(len(entries)) if index not in settled and index not in archived)

    growing = {episode.recording for episode in changed if episode.source not in by_name}
    growing |= {episode.source for episode in listed.episodes if episode.state is State.WAITING}
    parts.take_digests([*opened.values()], {entries[index].length for index in archived}, growing, workers, progress)
    if archived and (
        starts := {d[:DIGEST_START] for episode in opened.values() for d in parts.digests(episode).values()}
    ):
        parts.load(index for index in sorted(archived) if not starts.isdisjoint(entries[index].digests.split()))
    videos = (copy.file for episode in opened.values() for copy in episode.copies.values())
    parts.take_checksums({*videos, *listed.extras.files.values()}, workers)

    index_of = {id(record): index for index, record in parts.records.items()}
    same_take, twins, shared = set(), {}, dict[int, list[int]]()
    for episode in opened.values() if index_of else ():
        old = parts.records.get(by_name.get(episode.source, -1))
        if old and old.signature == episode.signature and not episode.absent_chunks:
            continue
        named, *others = parts.twins(episode)
        if old and (any(record is old for record in named) or _was_misread(old, episode, parts)):
            same_take.add(episode.source)
        for records in (records for records in others if id(records) not in shared):
            shared[id(records)] = [index_of[id(record)] for record in records if id(record) in index_of]
        own = [index_of[id(record)] for record in named if id(record) in index_of]
        twins[episode.source] = [own, *(shared[id(records)] for records in others if records)]
    return opened, Comparison(
        opened={source: _expected(episode, parts) for source, episode in opened.items()},
        records=parts.records,
        retained={index: retention.retained(record) for index, record in parts.records.items()},
        same_take=same_take,
        twins=twins,
        damaged={
            index for index, record in parts.records.items() if not all(map(parts.is_intact, record.parts.values()))
        },
        force=parts.force,
    )


def _expected(episode: Episode, parts: KnownParts) -> EpisodeRecord:
    record = parts.reusable(episode)
    unmade = {name: Part("", recipe, "", "") for name, recipe in episode.recipes.items() if name not in record.parts}
    return replace(record, parts=record.parts | unmade) if unmade else record


def _was_misread(old: EpisodeRecord, episode: Episode, parts: KnownParts) -> bool:
    """Its other parts show that it is the same take, if any shows anything."""
    if not (old.may_be_misread and episode.reading and old.length == episode.length):
        return False
    is_blank = bool(old.pictures) and all(summary.black == 1 for summary in old.pictures.values())
    return is_blank or parts.shares_a_part(episode, old)
