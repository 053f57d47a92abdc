"""Writes the files under meta/, and names the places of all files."""

import json
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.dataset.features import Feature, plain_number
from robodata_pipelines.dataset.tables import to_arrow
from robodata_pipelines.pixels import Array
from robodata_pipelines.storage.location import Location

INFO = "meta/info.json"
STATS = "meta/stats.json"
TASKS = "meta/tasks.parquet"
EPISODES = "meta/episodes/"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK = 1000
EPISODES_PER_FILE = 1000
"""In meta/episodes and in data/. An append writes the last of each again."""

Stats = dict[str, dict[str, Any]]
"""Feature, then statistic, then nested lists: the content of stats.json."""


@dataclass(frozen=True)
class Info:
    """What info.json says that is not a count of the content."""

    fps: Fraction
    features: dict[str, Feature]
    robot_type: str | None = None
    data_files_size_in_mb: float = 100
    video_files_size_in_mb: float = 200
    other: dict[str, Any] = field(default_factory=dict)

    @property
    def videos(self) -> list[str]:
        return [name for name, feature in self.features.items() if feature.dtype == "video"]

    @property
    def pictures(self) -> list[str]:
        return [name for name, feature in self.features.items() if feature.is_picture]

    def to_json(self, episodes: int, frames: int, tasks: int) -> dict[str, Any]:
        return {
            "codebase_version": "v3.0",
            "robot_type": self.robot_type,
            "total_episodes": episodes,
            "total_frames": frames,
            "total_tasks": tasks,
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": plain_number(self.data_files_size_in_mb),
            "video_files_size_in_mb": plain_number(self.video_files_size_in_mb),
            "fps": plain_number(self.fps),
            "splits": {"train": f"0:{episodes}"},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH if self.videos else None,
            "features": {name: feature.to_json() for name, feature in self.features.items()},
        } | self.other


@dataclass(frozen=True, slots=True)
class Pointer:
    """Which numbered file holds an episode's rows or frames and, for video, when."""

    number: int
    from_timestamp: float = 0
    to_timestamp: float = 0


def file_path(camera: str | None, number: int) -> str:
    chunk, file = divmod(number, FILES_PER_CHUNK)
    return (VIDEO_PATH if camera else DATA_PATH).format(video_key=camera, chunk_index=chunk, file_index=file)


def file_number(path: str) -> int:
    """Of a path from `file_path`."""
    chunk, file = re.findall(r"\d+(?=[/.])", path)[-2:]
    return int(chunk) * FILES_PER_CHUNK + int(file)


def is_own_column(name: str) -> bool:
    """Whether a dataset's writer has added this column to meta/episodes."""
    standard = r"episode_index|tasks|length|dataset_(from|to)_index|(data|videos|meta/episodes)[/_].*|stats/.*"
    return not re.fullmatch(standard, name)


def episodes_path(shard: int) -> str:
    return EPISODES + file_path(None, shard).removeprefix("data/")


def write_json(file: Location, content: object) -> None:
    # ASCII, because lerobot opens these files in the locale's encoding.
    file.write_bytes(json.dumps(content, indent=4, allow_nan=False).encode() + b"\n")


def write_table(file: Location, table: pa.Table) -> None:
    pq.write_table(table, buffer := pa.BufferOutputStream(), use_dictionary=False, write_page_checksum=True)
    file.write_bytes(bytes(buffer.getvalue()))


def write_tasks(root: Location, tasks: Sequence[str]) -> None:
    """lerobot reads the text as the pandas index. Without this metadata, every task would be its row number."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": pandas, "numpy_type": numpy, "metadata": None}
        for name, pandas, numpy in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    table = pa.table({"task_index": to_arrow(np.arange(len(tasks))), "task": pa.array(tasks, pa.string())})
    write_table(root / TASKS, table.replace_schema_metadata({"pandas": json.dumps(pandas)}))


def episode_table(
    shard: int,
    first_episode: int,
    first_frame: int,
    lengths: Sequence[int],
    tasks: Sequence[Sequence[str]],
    pointers: Mapping[str | None, Sequence[Pointer]],
) -> pa.Table:
    """The rows of one file of meta/episodes. `pointers` has an entry for each video, and None for the data files."""
    ends = first_frame + np.cumsum(lengths, dtype=np.int64)
    numbers = {"length": np.asarray(lengths, np.int64), "dataset_from_index": ends - lengths, "dataset_to_index": ends}
    for camera, spans in pointers.items():
        prefix = f"videos/{camera}" if camera else "data"
        chunks, files = np.divmod(np.array([span.number for span in spans], np.int64), FILES_PER_CHUNK)
        numbers |= {f"{prefix}/chunk_index": chunks, f"{prefix}/file_index": files}
        if camera:
            numbers[f"{prefix}/from_timestamp"] = np.array([span.from_timestamp for span in spans], np.float64)
            numbers[f"{prefix}/to_timestamp"] = np.array([span.to_timestamp for span in spans], np.float64)
    indices = first_episode + np.arange(len(lengths))
    chunks, files = np.divmod(np.full(len(lengths), shard), FILES_PER_CHUNK)
    numbers |= {"meta/episodes/chunk_index": chunks, "meta/episodes/file_index": files}
    columns = {"episode_index": to_arrow(indices), "tasks": pa.array(tasks, pa.list_(pa.string()))}
    return pa.table(columns | {name: to_arrow(values) for name, values in numbers.items()})


def with_episode_stats(table: pa.Table, stats: Mapping[str, Mapping[str, Array]], numbers: Sequence[int]) -> pa.Table:
    """Sets the `stats/*` columns, which lerobot's delete and split use. `stats` are for these rising numbers."""
    places = np.array([bisect_left(numbers, number) for number in table["episode_index"].to_pylist()], np.int64)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for feature, statistics in stats.items():
        for name, values in statistics.items():
            columns[f"stats/{feature}/{name}"] = to_arrow(values[places], fixed=False)
    return pa.table(columns)
