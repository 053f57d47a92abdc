"""LeRobot v3.0: many episodes share each data file and each video."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset import metadata
from robodata_pipelines.dataset.metadata import EPISODES, TASKS, Info, Pointer, episodes_path, is_own_column
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import open_parquet, read_table, readable, to_arrow, to_numpy
from robodata_pipelines.engine.plan import EpisodeStats, OutputFile, PlannedShard, VersionPlan, Writer
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.manifest.integrity import Published
from robodata_pipelines.manifest.records import TABLE
from robodata_pipelines.manifest.root import V3
from robodata_pipelines.storage.location import Location
from robodata_pipelines.writers.card import descriptions
from robodata_pipelines.writers.packing import pack


class V3Writer(Writer):
    """A shard is the episodes of one data file."""

    name = V3

    def declare(self, info: Info, episodes: int, frames: int, tasks: int) -> dict[str, Any]:
        return info.to_json(episodes, frames, tasks)

    def read_tasks(self, folder: Location) -> list[str]:
        with suppress(RobodataError, KeyError):
            return list(read_table(folder / TASKS)["task"].to_pylist())
        return []

    def read_own_columns(self, published: Published) -> pa.Schema:
        intact = (path for path in published.root.files if path.startswith(EPISODES) and published.is_intact(path))
        if not (path := max(intact, default="")):
            return pa.schema([])
        with readable(published.folder / path), open_parquet(published.folder / path) as file:
            return pa.schema({column.name: column.type for column in file.schema_arrow if is_own_column(column.name)})

    def describe(self, plan: VersionPlan) -> dict[str, bytes]:
        return descriptions(plan)

    def lay_out(self, plan: VersionPlan) -> tuple[list[OutputFile], list[range]]:
        videos, tables = [pair for camera in plan.info.videos for pair in pack(plan, camera)], pack(plan, TABLE)
        shards = [range(group.episodes[0], group.episodes[-1] + 1) for group, _ in tables]
        # A table of many episodes takes longest, so it is begun first.
        return [output for _, output in (*tables, *videos)], shards

    def write_metadata(self, stage: Location, plan: VersionPlan) -> None:
        metadata.write_tasks(stage, list(plan.tasks))

    def write_shards(
        self,
        stage: Location,
        plan: VersionPlan,
        shards: Sequence[PlannedShard],
        stats: Mapping[int, EpisodeStats] | None,
    ) -> dict[int, str]:
        published = _PublishedRows(plan)
        for shard in shards:
            path = episodes_path(shard.number)
            if stats is not None and plan.is_same:
                table = _in_file(published.rows(list(shard.episodes)), shard.number)
            else:
                table, keeps_stats = _places(plan, shard), stats is not None and shard.number not in stats
                for name, column in _other_columns(plan, shard, published, keeps_stats).items():
                    table = table.append_column(name, column)
            if stats and shard.number in stats:
                table = metadata.with_episode_stats(table, stats[shard.number], shard.episodes)
            if plan.published and stats is not None and published.holds(path, table):
                (plan.published.folder / path).copy_to(stage / path)
            else:
                metadata.write_table(stage / path, table)
        return {shard.number: episodes_path(shard.number) for shard in shards}

    def open(self, folder: Location, shards: Sequence[PlannedShard] | None) -> Dataset:
        return Dataset(folder, only=[episodes_path(shard.number) for shard in shards] if shards else None)


def _places(plan: VersionPlan, shard: PlannedShard) -> pa.Table:
    """The columns of meta/episodes that say where each episode lies."""
    records, fps, first = [plan.record(index) for index in shard.episodes], plan.info.fps, shard.episodes.start
    pointers: dict[str | None, list[Pointer]] = {None: [Pointer(shard.number)] * len(records)}
    for camera in plan.info.videos:
        pointers[camera] = []
        for record in records:
            part = record.parts[camera]
            ends = (frame * fps.denominator / fps.numerator for frame in (part.start, part.start + record.length))
            pointers[camera].append(Pointer(metadata.file_number(part.file), *(part.span or ends)))
    lengths, tasks = [record.length for record in records], [list(dict(record.tasks)) for record in records]
    return metadata.episode_table(shard.number, first, plan.first_frames[first], lengths, tasks, pointers)


def _in_file(rows: pa.Table, shard: int) -> pa.Table:
    """Published rows, which an older format may have had in another file."""
    for key, number in zip(("chunk", "file"), divmod(shard, metadata.FILES_PER_CHUNK), strict=True):
        name = f"meta/episodes/{key}_index"
        rows = rows.set_column(rows.column_names.index(name), name, to_arrow(np.full(rows.num_rows, number, np.int64)))
    return rows


def _other_columns(
    plan: VersionPlan, shard: PlannedShard, published: "_PublishedRows", keeps_stats: bool
) -> dict[str, pa.ChunkedArray]:
    """Those of the source's writer, and the statistics that stay."""
    columns: dict[str, pa.ChunkedArray] = {}
    if plan.own_schema:
        owners = [plan.repeats.get(index, index) for index in shard.episodes]
        kept = [index for index in owners if index not in plan.own_columns]
        old = published.rows([plan.old_indices[index] for index in kept])
        rows = dict(zip(kept, old.select(list(filter(is_own_column, old.column_names))).to_pylist(), strict=False))
        listed = [plan.own_columns.get(index) or rows.get(index, {}) for index in owners]
        listed = [{**row, **plan.relabelled.get(index, {})} for index, row in zip(owners, listed, strict=True)]
        columns = {column.name: _column([row.get(column.name) for row in listed], column) for column in plan.own_schema}
    if keeps_stats:
        old = published.rows([plan.old_indices[index] for index in shard.episodes])
        columns |= {name: old[name] for name in old.column_names if name.startswith("stats/")}
    return columns


def _column(values: list[Any], column: pa.Field) -> pa.ChunkedArray:
    if column.type in (pa.string(), pa.large_string()):
        values = [value if isinstance(value, str | None) else json.dumps(value, default=str) for value in values]
    return pa.chunked_array([values], column.type)


class _PublishedRows:
    """Reads the published meta/episodes, as far as it is asked for."""

    def __init__(self, plan: VersionPlan) -> None:
        self._published = plan.published
        self._read = lru_cache(2)(self._table)

    def _table(self, paths: tuple[str, ...]) -> pa.Table:
        assert self._published
        tables = [read_table(self._published.folder / path) for path in paths if self._published.is_intact(path)]
        return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})

    def rows(self, indices: list[int]) -> pa.Table:
        if not (indices and self._published):
            return pa.table({})
        every = [path for path in self._published.root.files if path.startswith(EPISODES)]
        table = self._read(tuple(self._published.snapshot.episode_files(indices) or every))
        if not table.num_rows:
            return table
        return table.take(to_arrow(np.searchsorted(to_numpy(table["episode_index"], (), ""), indices)))

    def holds(self, path: str, table: pa.Table) -> bool:
        """Whether that file has just these values."""
        old = self._read((path,))
        return bool({*old.column_names} == {*table.column_names} and old.select(table.column_names).equals(table))
