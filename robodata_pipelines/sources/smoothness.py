"""Reads the smoothness of a source's episodes, and of published ones whose source is away. Both are cached."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from robodata_pipelines.analysis.smoothness import REVISION, SIGNALS, is_measurable, smoothness, smoothness_in_tables
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.source import ListedEpisode, SourceContext
from robodata_pipelines.hashing import text_digest
from robodata_pipelines.manifest.records import TABLE
from robodata_pipelines.manifest.snapshot import Snapshot, open_ends
from robodata_pipelines.recordings.mapping.columns import Reading
from robodata_pipelines.recordings.mapping.plan import PlannedEpisode
from robodata_pipelines.recordings.row_map import Grid
from robodata_pipelines.sources.content import PlannedTask, open_recording, seconds_for
from robodata_pipelines.sources.incremental import MappedRecordings
from robodata_pipelines.sources.lerobot_content import DatasetReader
from robodata_pipelines.workers.tasks import Failure, Workers

Measured = dict[str, float | None]
"""By source. An episode that cannot be read now is absent."""
_Value = list[float | None]
"""Of one item, since the cache gives None for what it lacks."""


@dataclass(frozen=True)
class _SmoothnessTask(PlannedTask[_Value]):
    """Reads an episode's state, and no picture."""

    fps: float

    def run(self) -> _Value:
        numbers = (column for column in self.episode.columns if column.kind == "numeric")
        columns = {column.name: column for column in numbers if is_measurable(column.shape)}
        reading, fps = self.episode.reading(self.open_reader()), self.fps
        if isinstance(kept := reading.kept, Grid):
            # Rows that skip or repeat steps unevenly look like shaking, so a member would rank by its rate.
            reading, fps = Reading(reading.reader, reading.streams, range(kept[0], kept[-1] + 1)), fps * kept.step
            columns = {name: replace(column, delta=None, methods=()) for name, column in columns.items()}
        frames = range(reading.length)
        return [smoothness((reading.values(columns[name], frames) for name in SIGNALS if name in columns), fps)]


def measure_listed(
    episodes: Sequence[ListedEpisode],
    plans: Callable[[Sequence[str]], tuple[MappedRecordings, list[PlannedEpisode]]],
    context: SourceContext,
) -> Measured:
    def read(sources: list[str]) -> Sequence[_Value | Failure]:
        mapped, planned = plans(sources)
        reader, fps, session = mapped.reader, float(mapped.plan.fps or 0), uuid.uuid4().hex
        if isinstance(reader, DatasetReader):
            # One pass over a table beats a worker's task for each episode.
            with Workers() as here:
                return here.map([_SmoothnessTask(lambda: reader, episode, 0, fps) for episode in planned])
        opening = partial(partial, open_recording, reader.folder, session, skims=True)
        return context.workers.map(
            [
                _SmoothnessTask(opening(episode.raw.recording), episode, seconds_for(episode.raw, reader.folder), fps)
                for episode in planned
            ]
        )

    # An episode has no key while its rate is unknown.
    return _cached(context.cache, "smoothness", {each.source: each.key for each in episodes if each.key}, read)


def measure_published(snapshot: Snapshot, indices: Sequence[int], cache: Cache, side: int) -> Measured:
    by_source = {snapshot.entries[index].source: index for index in indices}

    def read(sources: list[str]) -> list[_Value]:
        info, records = open_ends(snapshot.folder).info, (snapshot.record(by_source[source]) for source in sources)
        spans = [(snapshot.folder / each.parts[TABLE].file, each.parts[TABLE].start, each.length) for each in records]
        return [[value] for value in smoothness_in_tables(spans, info.features, float(info.fps))]

    keys = {source: snapshot.entries[index].content for source, index in by_source.items()}
    return _cached(cache, f"smoothness-published-{side}", keys, read)


def _cached(
    cache: Cache, name: str, contents: Mapping[str, str], read: Callable[[list[str]], Sequence[_Value | Failure]]
) -> Measured:
    table = cache.table(name, _Value)
    keys = {source: text_digest(f"{REVISION} {source} {content}") for source, content in contents.items()}
    unknown = [source for source, key in keys.items() if key not in table]
    for source, result in zip(unknown, read(unknown) if unknown else (), strict=True):
        if not isinstance(result, Failure):
            table.put(keys[source], result)
    table.save(keys.values())
    return {source: value[0] for source, key in keys.items() if (value := table.get(key))}
