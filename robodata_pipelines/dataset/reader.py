"""Opens a finished v3.0 dataset from any writer, or says why it is not one."""

import itertools
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.metadata import DATA_PATH, EPISODES, INFO, STATS, TASKS, VIDEO_PATH, Info, Stats
from robodata_pipelines.dataset.tables import TableReader, open_parquet, read_scalars, read_table, readable, to_numpy
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.pixels import Array
from robodata_pipelines.serialization import load
from robodata_pipelines.settings.option_types import parse_rate
from robodata_pipelines.storage.location import Entry, Location

_STANDARD_KEYS = {*Info(parse_rate(1), {}).to_json(0, 0, 0), "total_videos", "total_chunks"}
RowSpans = list[tuple[Location, int, int]]
"""Rows in their order, as (file, first row, count)."""


class VideoSpan(NamedTuple):
    """The video file that holds an episode's frames, and when they start and stop in it, in seconds."""

    file: str
    start: float
    stop: float


@dataclass(frozen=True, slots=True)
class StoredEpisode:
    """One row of meta/episodes: where an episode's rows and each camera's frames lie."""

    index: int
    """Its position among the opened episodes."""
    number: int
    """Its value in the column episode_index."""
    length: int
    data_file: str
    videos: dict[str, VideoSpan]


class Dataset:
    """The metadata of a LeRobot dataset, and the list of its files. Rows and frames are read only on demand."""

    def __init__(self, root: Location, only: Sequence[str] | None = None) -> None:
        """With `only`, it opens just the episodes in those files of meta/episodes."""
        self.root, self.is_partial = root, only is not None
        self.problems: dict[int, str] = {}
        """By an episode's position: why it cannot be used. Only a v2 dataset opens with any."""
        self.declared = read_declared(root)
        _check_version(self.declared, root)
        self.info = parse_info(self.declared, root)
        self.files = list_files(root)
        self.episode_files = self.loaded_by_lerobot(EPISODES) if only is None else sorted(only)
        self.episode_table = self._read_episode_table()
        self.episodes = self._parse_episodes()
        if not self.episodes:
            raise self._unfinished("it has no episodes")
        self.numbers = [episode.number for episode in self.episodes]
        self._check_finished()

    @cached_property
    def frames(self) -> int:
        return sum(episode.length for episode in self.episodes)

    def name_of(self, position: int) -> str:
        """What settings call an episode."""
        return f"episode {self.numbers[position] if self.is_partial else position}"

    @cached_property
    def first_frames(self) -> list[int]:
        """The `index` that each episode's first row should have. After unopened episodes, the metadata has to say."""
        stated = self.episode_column("dataset_from_index") if self.is_partial else []
        firsts, frame, following = [], 0, 0
        for episode in self.episodes:
            firsts.append(int(stated[episode.index]) if stated and episode.number != following else frame)
            frame, following = firsts[-1] + episode.length, episode.number + 1
        return firsts

    def loaded_by_lerobot(self, folder: str) -> list[str]:
        """The parquet files that lerobot's glob finds in a folder, in its order."""
        tables = (path for path in self.files if path.startswith(folder) and path.endswith(".parquet"))
        return sorted(path for path in tables if path.count("/") == folder.count("/") + 1)

    def _unfinished(self, reason: str) -> RobodataError:
        return RobodataError(
            f"{self.root} is not a finished LeRobot v3.0 dataset: {reason}. If it is being recorded or copied, wait "
            "until that ends; otherwise restore it or write it again."
        )

    def _read_episode_table(self) -> pa.Table:
        if not self.episode_files:
            raise self._unfinished(f"it has no episodes in {EPISODES}")
        tables = []
        for path in self.episode_files:
            with readable(self.root / path), open_parquet(self.root / path) as parquet:
                names = [name for name in parquet.schema_arrow.names if not name.startswith("stats/")]
                tables.append(parquet.read(names, use_threads=False).replace_schema_metadata())
        return pa.concat_tables(tables, promote_options="permissive")

    def episode_column(self, name: str) -> list[Any]:
        # Some writers spell the data pointers `data_chunk_index`.
        for spelling in (name, name.replace("/", "_")):
            if spelling in self.episode_table.column_names and not self.episode_table[spelling].null_count:
                column = self.episode_table[spelling]
                if name == "tasks":
                    return list(column.to_pylist())
                is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
                if is_number and np.isfinite(values := column.to_numpy()).all():
                    return list(values.tolist())
        raise self._unfinished(f"{EPISODES} has no complete column '{name}'")

    def _paths(self, prefix: str, template: str, camera: str = "") -> list[str]:
        chunks, files = (map(int, self.episode_column(f"{prefix}/{key}_index")) for key in ("chunk", "file"))
        path = cache(lambda chunk, file: template.format(video_key=camera, chunk_index=chunk, file_index=file))
        try:
            return list(map(path, chunks, files))
        except (KeyError, IndexError, ValueError, AttributeError):
            raise self._unfinished(f"its path template {template!r} is not one of v3.0") from None

    def _parse_episodes(self) -> list[StoredEpisode]:
        spans = {}
        for camera in self.info.videos:
            paths = self._paths(f"videos/{camera}", self.declared.get("video_path") or VIDEO_PATH, camera)
            starts, stops = (self.episode_column(f"videos/{camera}/{end}_timestamp") for end in ("from", "to"))
            spans[camera] = list(map(VideoSpan, paths, starts, stops))
        files = self._paths("data", self.declared.get("data_path") or DATA_PATH)
        columns = zip(self.episode_column("episode_index"), self.episode_column("length"), files, strict=True)
        return [
            StoredEpisode(row, int(number), int(length), file, {camera: spans[camera][row] for camera in spans})
            for row, (number, length, file) in enumerate(columns)
        ]

    def _wrong_totals(self) -> Iterator[str]:
        for key, count in (("total_episodes", len(self.episodes)), ("total_frames", self.frames)):
            if self.declared.get(key) != count and not self.is_partial:
                yield f"{INFO} gives {key} {self.declared.get(key)}, but there are {count}"

    def _expected_numbers(self) -> list[int]:
        return sorted(self.numbers) if self.is_partial else list(range(len(self.numbers)))

    def _check_finished(self) -> None:
        for fault in self._wrong_totals():
            raise self._unfinished(fault)
        if self.is_partial and len(set(self.numbers)) < len(self.numbers):
            raise self._unfinished(f"{EPISODES} lists an episode twice")
        for episode, number in zip(self.episodes, self._expected_numbers(), strict=True):
            if episode.number != number or episode.length < 1:
                stated = f"episode_index {episode.number} and length {episode.length}"
                raise self._unfinished(f"row {number} of {EPISODES} has {stated}")
            for path in (episode.data_file, *(span.file for span in episode.videos.values())):
                if path not in self.files:
                    raise self._unfinished(f"episode {number} points to {path}, which is missing")

    @cached_property
    def row_starts(self) -> list[int]:
        """Where each episode begins in its data file, found from the rows themselves."""
        starts: list[int] = []
        for path, episodes in itertools.groupby(self.episodes, lambda episode: episode.data_file):
            (column,) = read_scalars(self.root / path, ["episode_index"])
            values, firsts, counts = np.unique(column, return_index=True, return_counts=True)
            places = dict(zip(values.tolist(), zip(firsts.tolist(), counts.tolist(), strict=True), strict=True))
            for episode in episodes:
                first, count = places.get(episode.number, (0, 0))
                if count != episode.length or (column[first : first + count] != episode.number).any():
                    fault = f"episode {episode.number} should have {episode.length} rows, one after another, in {path}"
                    raise self._unfinished(f"{fault}, which has {count}")
                starts.append(first)
        return starts

    def runs(self, positions: Sequence[int] | None = None) -> RowSpans:
        """The rows of the episodes at these positions, or of all."""
        runs: list[tuple[str, int, int]] = []
        for position in positions or range(len(self.episodes)):
            episode, start = self.episodes[position], self.row_starts[position]
            if runs and runs[-1][0] == episode.data_file and runs[-1][1] + runs[-1][2] == start:
                runs[-1] = (*runs[-1][:2], runs[-1][2] + episode.length)
            else:
                runs.append((episode.data_file, start, episode.length))
        return [(self.root / path, start, count) for path, start, count in runs]

    def by_episode(self, name: str) -> Iterator[Array]:
        """A numeric feature, an episode at a time. For small features only."""
        rows = Rows(read_feature(self.runs(), name, self.info.features[name]))
        return (rows.take_joined(episode.length) for episode in self.episodes)

    @cached_property
    def task_table(self) -> pa.Table:
        return read_table(self.root / TASKS)

    @cached_property
    def task_texts(self) -> dict[int, str]:
        if (texts := texts_by_index(self.task_table, "task")) is None:
            raise self._unfinished(f"{TASKS} has no task texts")
        return texts

    @property
    def tasks(self) -> list[str]:
        return list(self.task_texts.values())

    def task_fault(self) -> str:
        table = self.task_table
        if "task_index" not in table.column_names or table["task_index"].to_pylist() != list(range(table.num_rows)):
            return f"{TASKS} does not number its rows 0, 1, 2, ..., and lerobot looks tasks up by position"
        if not _has_text_index(table):
            return (
                f"{TASKS} has its texts in a column, not in the pandas index, so lerobot gives every task as a number"
            )
        return ""

    @cached_property
    def stored_stats(self) -> Stats | None:
        """The content of stats.json, but for its `not_finite_stats`; None if it is missing or unreadable."""
        return self._stats and {name: entry for name, entry in self._stats.items() if _is_finite(entry)}

    @cached_property
    def not_finite_stats(self) -> list[str]:
        """The features whose entry holds NaN or infinity, as lerobot writes them."""
        return [name for name, entry in (self._stats or {}).items() if not _is_finite(entry)]

    @cached_property
    def _stats(self) -> Stats | None:
        with suppress(ValueError):
            stats = json.loads((self.root / STATS).read_if_present() or b"null")
            if isinstance(stats, dict) and all(isinstance(entry, dict) for entry in stats.values()):
                return stats
        return None


def texts_by_index(table: pa.Table, noun: str) -> dict[int, str] | None:
    """Of tasks or subtasks. By position, as lerobot looks them up, if their index does not tell them apart."""
    if not (names := [name for name in table.column_names if name != f"{noun}_index"]):
        return None
    texts = [str(text) for text in table[noun if noun in names else names[-1]].to_pylist()]
    indices = table[f"{noun}_index"].to_pylist() if f"{noun}_index" in table.column_names else []
    is_usable = len({index for index in indices if isinstance(index, int)}) == len(texts)
    return dict(sorted(zip(indices if is_usable else range(len(texts)), texts, strict=True)))


def _has_text_index(table: pa.Table) -> bool:
    with suppress(ValueError, KeyError, TypeError):
        (name,) = table.schema.pandas_metadata["index_columns"]
        return name in table.column_names and all(isinstance(text, str) for text in table[name].to_pylist())
    return False


def _is_finite(entry: object) -> bool:
    with suppress(ValueError):
        return bool(json.dumps(entry, allow_nan=False))
    return False


def read_feature(runs: RowSpans, name: str, feature: Feature) -> Generator[Array]:
    """Blocks of one numeric column. No other column is read."""
    for file, spans in itertools.groupby(runs, lambda run: run[0]):
        with closing(TableReader(file, [name])) as reader:
            for block in (block for _, start, count in spans for block in reader.read(start, count)):
                yield to_numpy(block[name], feature.shape or (1,), name)


class Rows:
    """Hands out a stream of blocks in blocks of any other size."""

    def __init__(self, blocks: Iterator[Array]) -> None:
        self._blocks = blocks
        self._rest: Array = np.empty(0)

    def take(self, count: int) -> Iterator[Array]:
        while count:
            if not len(self._rest):
                self._rest = next(self._blocks)
            block, self._rest = self._rest[:count], self._rest[count:]
            count -= len(block)
            yield block

    def take_joined(self, count: int) -> Array:
        blocks = list(self.take(count))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def list_files(root: Location) -> dict[str, Entry]:
    """A link to a folder is followed here, as lerobot follows it."""
    files: dict[str, Entry] = {}
    for path, entry in root.walk().items():
        if entry.is_dir:
            files |= {f"{path}/{name}": inner for name, inner in (root / path).walk().items()}
        elif not entry.is_broken_link:
            files[path] = entry
    return files


def read_declared(root: Location) -> dict[str, Any]:
    if (content := (root / INFO).read_if_present()) is None:
        reason = f"it has no {INFO}" if root.exists() else "it does not exist"
        raise RobodataError(
            f"{root} is not a LeRobot v3.0 dataset: {reason}. Give the folder that holds meta/ and data/, or make "
            "one from raw recordings with `robodata convert`."
        )
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise RobodataError(f"{root / INFO} is not valid JSON ({error}). Restore it.") from None


def declared_features(root: Location) -> dict[str, Feature]:
    """Empty if info.json is missing, or is no JSON object."""
    declared = load((root / INFO).read_if_present(), dict[str, Any]) or {}
    return {name: Feature.from_json(feature) for name, feature in declared.get("features", {}).items()}


def _check_version(declared: dict[str, Any], root: Location) -> None:
    version = str(declared.get("codebase_version"))
    if version.startswith("v2"):
        raise RobodataError(
            f"{root} is a LeRobot {version} dataset. Make a v3.0 copy with `robodata convert` first, which needs its "
            "meta/episodes.jsonl. If it is an export, use its source instead. An export's statistics are always those "
            "of absolute actions."
        )
    if version != "v3.0":
        raise RobodataError(f"{root / INFO} gives codebase_version {version}. Only v2.0, v2.1 and v3.0 are read.")
    if declared.get("storage_format") not in (None, "lerobot", "parquet"):
        raise RobodataError(f"{root} is stored as {declared['storage_format']}. Only parquet with mp4 is read.")


def parse_info(declared: dict[str, Any], root: Location) -> Info:
    try:
        features = {name: Feature.from_json(feature) for name, feature in declared["features"].items()}
        if unsafe := [name for name in features if "/" in name or "\\" in name or name in ("", ".", "..")]:
            raise ValueError(f"{unsafe[0]!r} cannot name a feature")
        other = {key: value for key, value in declared.items() if key not in _STANDARD_KEYS}
        data_cap = float(declared.get("data_files_size_in_mb") or 100)
        video_cap = float(declared.get("video_files_size_in_mb") or 200)
        return Info(parse_rate(declared["fps"]), features, declared.get("robot_type"), data_cap, video_cap, other)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise RobodataError(f"{root / INFO} is not valid: {cause}. Correct it.") from None
