"""Reads a LeRobot v2.0 or v2.1 dataset, which has a table and a video for each episode."""

import itertools
import json
import math
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.metadata import EPISODES, INFO
from robodata_pipelines.dataset.metadata_repair import TOLERANCE_SECONDS, RepairedDataset
from robodata_pipelines.dataset.pictures import VideoReader
from robodata_pipelines.dataset.reader import StoredEpisode, VideoSpan, list_files, parse_info, read_declared
from robodata_pipelines.dataset.tables import TableReader, read_table, to_numpy
from robodata_pipelines.errors import RobodataError, StorageError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import SourceTask, extra_seconds

EPISODE_LINES, TASK_LINES, EPISODE_STATS = (f"meta/{name}.jsonl" for name in ("episodes", "tasks", "episodes_stats"))
MODALITY = "meta/modality.json"
SUB_TASKS = "sub_tasks"
"""GR00T's key in episodes.jsonl: a list of `start`, `end` and `text`, in frames and without the end."""
DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_NUMBERED = re.compile(r"episode_(\d+)\.(parquet|mp4)$")


def is_v2(root: Location) -> bool:
    """By its files, since some datasets state a version that their paths contradict."""
    return (root / EPISODE_LINES).exists() and not (root / EPISODES.rstrip("/")).children()


def is_loadable(feature: Feature) -> bool:
    """lerobot 0.3.3 makes a tensor of every value that is not one text."""
    is_text = feature.dtype in ("string", "large_string") and feature.plain.shape == (1,)
    return feature.is_number or feature.is_picture or is_text


def export_times(frames: range, fps: Fraction) -> Array:
    """Rounded up to float32, as far as lerobot's tolerance allows.

    GR00T N1.5 takes the frame that is showing at a row's time. At a time that was rounded down, it is the one before.
    """
    exact = np.arange(frames.start, frames.stop) * fps.denominator / fps.numerator
    times = exact.astype(np.float32)
    is_early = (times < exact) & (np.spacing(times) < TOLERANCE_SECONDS)
    return np.where(is_early, np.nextafter(times, np.float32(np.inf)), times)


def loadable_frames(length: int, fps: Fraction) -> int:
    """How many of an episode's frames pass the check of lerobot 0.3.3, which subtracts their times in float32."""
    times = export_times(range(length), fps)
    uneven = np.flatnonzero(np.abs(np.diff(times) - np.float32(1 / float(fps))) > np.float32(TOLERANCE_SECONDS))
    return int(uneven[0]) + 1 if len(uneven) else length


@dataclass(frozen=True)
class VideoScan:
    """What one episode's video holds. Videos with the same `header` can be joined, unless it is empty."""

    frames: int = 0
    start: float = 0
    size: tuple[int, ...] = ()
    header: str = ""
    problem: str = ""


@dataclass(frozen=True)
class VideoScanTask(SourceTask[VideoScan]):
    """Counts a video's frames. `path` is its place in the dataset."""

    file: Location
    path: str
    fps: Fraction
    bytes: int

    @property
    def subject(self) -> str:
        return self.path

    @property
    def seconds(self) -> float:
        return extra_seconds(self.bytes, self.file)

    def run(self) -> VideoScan:
        try:
            with VideoReader(self.file, self.fps) as video:
                if video.is_cut_short():
                    return VideoScan(problem="is cut short")
                size, times, header = video.size, video.frame_times(), video.joining_header()
        except StorageError:
            raise
        except RobodataError:
            return VideoScan(problem="cannot be decoded")
        if not (np.abs(times - times[0] - np.arange(len(times)) / float(self.fps)) <= TOLERANCE_SECONDS).all():
            return VideoScan(problem=f"does not run at a steady {float(self.fps):g} fps")
        is_whole = abs(times[0]) <= TOLERANCE_SECONDS and header
        return VideoScan(len(times), float(times[0]), size, fingerprint(header, size) if is_whole else "")


@dataclass(frozen=True)
class _Clock:
    """What a table says of its first row, and whether the others follow one frame apart."""

    frame_index: int
    seconds: float
    is_steady: bool

    def first_frame(self, video: VideoScan, rows: int, fps: float) -> int | None:
        """Where a video has more frames than rows, lerobot goes by the timestamps. None if they cannot say."""
        surplus, late = video.frames - rows, (self.seconds - video.start) * fps
        if surplus <= 0 or not math.isfinite(late):
            return 0
        if self.is_steady and 0 < round(late) <= surplus and abs(late - round(late)) <= TOLERANCE_SECONDS * fps:
            return round(late)
        return 0 if not self.frame_index and (surplus == 1 or (self.is_steady and late < 0.5)) else None


class V2Dataset(RepairedDataset):
    """It follows episodes.jsonl, and counts the rows itself. `examine` then compares them with the videos."""

    def __init__(self, root: Location, only: Collection[int] | None = None) -> None:
        """With `only`, it opens just the episodes with those numbers."""
        self.root, self.declared, self.files = root, read_declared(root), list_files(root)
        self.faults, self.has_wrong_times, self.absent_videos = [], True, set()
        self.problems, self.episode_files, self.is_partial = {}, [], only is not None
        self.scans: dict[str, VideoScan] = {}
        is_newer = EPISODE_STATS in self.files or self.declared.get("codebase_version") == "v2.1"
        self.version = "v2.1" if is_newer else "v2.0"
        self._clocks: dict[str, _Clock] = {}
        """By table."""
        self._by_number = {}
        for path in sorted(self.files, reverse=True):
            if numbered := _NUMBERED.search(path):
                camera = posixpath.basename(posixpath.dirname(path)) if numbered[2] == "mp4" else ""
                self._by_number[camera, int(numbered[1])] = path
        lines = self._lines(EPISODE_LINES, "episode_index")
        self.numbers = [line["episode_index"] for line in lines]
        if len(set(self.numbers)) < len(lines) or not lines:
            raise self._unfinished(f"{EPISODE_LINES} lists {'an episode twice' if lines else 'no episode'}")
        task_lines = self._lines(TASK_LINES, "task_index")
        self.task_texts = {line["task_index"]: str(line.get("task", "")) for line in task_lines}
        cameras = {camera for camera, _ in self._by_number} | {*parse_info(self.declared, root).videos}
        self._follows_template = {name for name in cameras if any(self._by_template(name, n) for n in self.numbers)}
        self._declare()
        if only is not None:
            lines = self._select(lines, set(only))
        self.listed_tasks = [line.get("tasks") or [] for line in lines]
        self._tasks: list[Array] = []
        self.episodes = [self._episode(position, line) for position, line in enumerate(lines)]
        self.row_starts = [0] * len(lines)
        self.episode_table = _extra_columns(lines)
        self._settle_features()

    def _select(self, lines: list[dict[str, Any]], numbers: set[int]) -> list[dict[str, Any]]:
        if (absent := numbers.difference(self.numbers)) or not numbers:
            raise self._unfinished(f"{EPISODE_LINES} lacks episode {min(absent)}" if absent else "it has no episodes")
        firsts = itertools.accumulate((line.get("length") or 0 for line in lines), initial=0)
        self.first_frames = [first for number, first in zip(self.numbers, firsts, strict=False) if number in numbers]
        self.numbers = sorted(numbers)
        return [line for line in lines if line["episode_index"] in numbers]

    def name_of(self, position: int) -> str:
        """Its numbers are in its files' names, and may have gaps."""
        return f"episode {self.numbers[position]}"

    def _unfinished(self, reason: str) -> RobodataError:
        return RobodataError(str(super()._unfinished(reason)).replace("LeRobot v3.0", "LeRobot v2", 1))

    def _lines(self, path: str, key: str) -> list[dict[str, Any]]:
        lines = []
        for number, text in enumerate(((self.root / path).read_if_present() or b"").splitlines(), 1):
            try:
                if text.strip():
                    line = json.loads(text)
                    lines.append(line | {key: int(line[key])})
            except (ValueError, KeyError, TypeError, RecursionError):
                fault = f"line {number} of {path} is no JSON object with a number as its {key}"
                raise self._unfinished(fault) from None
        return sorted(lines, key=lambda line: line[key])

    def _declare(self) -> None:
        info, features = parse_info(self.declared, self.root), {}
        for name, feature in info.features.items():
            other = {key: value for key, value in feature.other.items() if key != "video_info"}
            if feature.dtype == "video" and not any(self._path(name, number) for number in self.numbers):
                self.faults.append(f"{INFO} declares the camera '{name}', which has no videos and is left out")
            else:
                features[name] = replace(feature, info=feature.video_info, other=other)
        self.info = replace(info, features=features)

    def _path(self, camera: str, number: int) -> str:
        """Only where the template fits no episode is a file found by its number. Otherwise it may be a stray one."""
        if camera in self._follows_template:
            return self._by_template(camera, number)
        return self._by_number.get((camera, number), "")

    def _by_template(self, camera: str, number: int) -> str:
        with suppress(KeyError, IndexError, ValueError, TypeError, AttributeError):
            chunk = number // int(self.declared.get("chunks_size") or 1000)
            template = self.declared["video_path" if camera else "data_path"]
            path: str = template.format(episode_index=number, episode_chunk=chunk, chunk_index=chunk, video_key=camera)
            if path in self.files:
                return path
        return ""

    def _episode(self, position: int, line: dict[str, Any]) -> StoredEpisode:
        number = line["episode_index"]
        table, videos = self._path("", number), {camera: self._path(camera, number) for camera in self.info.videos}
        tasks: Array = np.zeros(1, np.int64)
        try:
            files = {f"its video of '{camera}'": path for camera, path in videos.items()} | {"its table": table}
            if absent := [name for name, path in files.items() if not path]:
                raise RobodataError(f"{absent[0]} is missing. Restore it, or `exclude` the episode")
            tasks = self._task_indices(table, line)
        except StorageError:
            raise
        except RobodataError as error:
            self.problems[position] = str(error).replace(f"{self.root}/", "").rstrip(".")
        self._tasks.append(tasks)
        if position not in self.problems and len(tasks) != line.get("length", len(tasks)):
            self.faults.append(f"{EPISODE_LINES} gives episode {number} {line['length']} rows, but it has {len(tasks)}")
        stop = len(tasks) / float(self.info.fps)
        spans = {camera: VideoSpan(path, 0, stop) for camera, path in videos.items()}
        return StoredEpisode(position, number, len(tasks), table, spans)

    def _task_indices(self, table: str, line: dict[str, Any]) -> Array:
        """One for each row."""
        with closing(TableReader(self.root / table)) as reader:
            rows, names = reader.rows, reader.schema.names
        if not rows:
            raise RobodataError("it has no rows. `exclude` it")
        wanted = [name for name in ("task_index", "frame_index", "timestamp") if name in names]
        columns, fps = read_table(self.root / table, wanted), float(self.info.fps)
        counted = to_numpy(columns["frame_index"], (), "frame_index") if "frame_index" in names else np.arange(rows)
        if (np.diff(counted) != 1).any():
            raise RobodataError("its frame_index has gaps, so its rows and frames cannot be paired. `exclude` it")
        times = to_numpy(columns["timestamp"], (), "timestamp").astype(float) if "timestamp" in names else counted / fps
        is_steady = bool((np.abs((times - times[0]) * fps - np.arange(rows)) < 1).all())
        self._clocks[table] = _Clock(int(counted[0]), float(times[0]), is_steady)
        if "task_index" in names:
            indices = to_numpy(columns["task_index"], (), "task_index")
            if unknown := sorted({*indices.tolist()} - {*self.task_texts}):
                raise RobodataError(f"{TASK_LINES} has no text for its task_index {unknown[0]}. Add it")
            return indices
        text = str((line.get("tasks") or [self.root.name])[0])
        matching = (index for index, task in self.task_texts.items() if task == text)
        index = next(matching, max([-1, *self.task_texts]) + 1)
        self.task_texts[index] = text
        return np.full(rows, index)

    def _settle_features(self) -> None:
        """From the first episode that can be used."""
        for episode in self.episodes:
            if episode.index not in self.problems:
                self.examine({task.path: task.run() for task in self.scan_tasks([episode])})
            if episode.index not in self.problems:
                self.first_usable = episode.index
                self._repair_features(episode.data_file)
                self.info = replace(self.info, features=self.info.features | BOOKKEEPING)
                return
        raise RobodataError(f"{self.root} has no usable episode. Of episode {self.numbers[0]}, {self.problems[0]}.")

    def scan_tasks(self, episodes: list[StoredEpisode] | None = None) -> list[VideoScanTask]:
        usable = (episode for episode in episodes or self.episodes if episode.index not in self.problems)
        paths = (span.file for episode in usable for span in episode.videos.values())
        return [VideoScanTask(self.root / path, path, self.info.fps, self.files[path].size) for path in paths]

    def examine(self, scans: Mapping[str, VideoScan]) -> None:
        """Sets aside the episodes that these videos, by their paths, do not fit."""
        self.scans |= scans
        sizes: dict[str, tuple[int, ...]] = {}
        for episode in (episode for episode in self.episodes if episode.index not in self.problems):
            for camera, span in episode.videos.items():
                if (scan := self.scans.get(span.file)) is None:
                    continue
                problem, fps = scan.problem, float(self.info.fps)
                first = self._clocks[episode.data_file].first_frame(scan, episode.length, fps)
                counts = f"has {scan.frames} frames for {episode.length} rows"
                if not problem and scan.frames < episode.length:
                    problem = counts
                elif not problem and first is None:
                    problem = f"{counts}, whose times do not say which"
                elif not problem and sizes.setdefault(camera, scan.size) != scan.size:
                    problem = f"has pictures of {scan.size}, and the others of {sizes[camera]}"
                if problem:
                    self.problems[episode.index] = f"{span.file} {problem}. Restore it, or `exclude` the episode"
                elif scan.frames > episode.length + 1:
                    text = f"{span.file} {counts}, which start at frame {first}"
                    self.faults += [text] * (text not in self.faults)
                start = scan.start + (first or 0) / fps
                episode.videos[camera] = VideoSpan(span.file, start, start + episode.length / fps)

    def by_episode(self, name: str) -> Iterator[Array]:
        for episode, tasks in zip(self.episodes, self._tasks, strict=True):
            if name == "task_index" or episode.index in self.problems:
                yield tasks
            else:
                column = read_table(self.root / episode.data_file, [name])[name]
                yield to_numpy(column, self.info.features[name].shape or (1,), name)


def open_any(root: Location, needs_videos: bool = True) -> RepairedDataset:
    return V2Dataset(root) if is_v2(root) else RepairedDataset(root, needs_videos)


def _are_spans(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(span, dict) and {"start", "end"} <= span.keys() for span in value)


def _extra_columns(lines: list[dict[str, Any]]) -> pa.Table:
    """What its writer added to episodes.jsonl, as far as it makes columns of single values; and the subtasks."""
    columns = {"episode_index": pa.array(range(len(lines)), pa.int64())}
    for key in dict.fromkeys(key for line in lines for key in line if key not in columns):
        values = [line.get(key) for line in lines]
        with suppress(pa.ArrowException, OverflowError):
            is_single = not any(isinstance(value, dict | list) for value in values)
            if is_single or (key == SUB_TASKS and all(map(_are_spans, filter(None, values)))):
                columns[key] = pa.array(values)
    return pa.table(columns)
