"""Reads another writer's dataset by what its rows say, where its metadata says otherwise and the truth is plain."""

import itertools
import math
import re
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.metadata import EPISODES, INFO, TASKS
from robodata_pipelines.dataset.pictures import VideoReader
from robodata_pipelines.dataset.reader import Dataset, StoredEpisode
from robodata_pipelines.dataset.tables import TableReader, numpy_type, read_scalars, to_numpy
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.pixels import Array
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.storage.location import Location

TOLERANCE_SECONDS = 1e-4
"""lerobot's default for finding a frame."""


@dataclass(frozen=True, slots=True)
class _Run:
    """Where one episode's rows lie in a data file, and how their frame numbers and times go."""

    file: str
    start: int
    count: int
    frames: Array
    times: Array


class RepairedDataset(Dataset):
    """A dataset as it truly is. `faults` has a sentence for each thing that its metadata gets wrong."""

    version, first_usable = "v3.0", 0
    """The second is the position of the first episode that can be used."""

    def __init__(self, root: Location, needs_videos: bool = True, only: Sequence[str] | None = None) -> None:
        self.faults: list[str] = []
        self.has_wrong_times = False
        """Whether frame_index and timestamp have to be written anew."""
        self.absent_videos: set[str] = set()
        """The cameras that lack a file. Only without `needs_videos` can there be any."""
        self._needs_videos = needs_videos
        self._runs: dict[str, dict[int, _Run]] = {}
        super().__init__(root, only)

    @property
    def remarks(self) -> list[Remark]:
        return [warning("mended", f"{fault}. It is read by what its data says.") for fault in self.faults[:10]]

    def without_absent_videos(self) -> dict[str, str]:
        """Forgets those cameras, and gives the first file that each lacks."""
        spans = (
            item for episode in reversed(self.episodes if self.absent_videos else []) for item in episode.videos.items()
        )
        lacking = {camera: span.file for camera, span in spans if span.file not in self.files}
        for episode, camera in itertools.product(self.episodes, lacking):
            del episode.videos[camera]
        features = {name: feature for name, feature in self.info.features.items() if name not in lacking}
        self.info = replace(self.info, features=features)
        return lacking

    def _check_finished(self) -> None:
        if len(set(self.numbers)) < len(self.numbers):
            raise self._unfinished(f"{EPISODES} lists an episode twice")
        if self.numbers != self._expected_numbers():
            fault = f"{EPISODES} does not number its rows 0, 1, 2, ..., and lerobot looks episodes up by position"
            self.faults.append(fault)
            order = np.argsort(self.numbers)
            self.episode_table, self.numbers = self.episode_table.take(order), sorted(self.numbers)
            self.episodes = [self.episodes[place] for place in order]
        for episode, camera in itertools.product(self.episodes, self.info.videos):
            if (file := episode.videos[camera].file) not in self.files:
                if self._needs_videos:
                    raise self._unfinished(f"episode {episode.number} points to {file}, which is missing")
                self.absent_videos.add(camera)
        pointed = {episode.data_file for episode in self.episodes}
        self._data_files = [path for path in self.loaded_by_lerobot("data/") if path in pointed or not self.is_partial]
        runs = [self._run_of(episode) for episode in self.episodes]
        self._repair_rate(runs)
        self.episodes = list(map(self._repaired, itertools.count(), self.episodes, runs))
        self.row_starts = [run.start for run in runs]
        for fault in self._wrong_totals():
            # Rows that no episode claims are those of a recording or a copy that has not ended.
            if sum(run.count for path in self._data_files for run in self._runs_in(path).values()) != self.frames:
                raise self._unfinished(fault)
            self.faults.append(fault)
        self._repair_times(runs)
        self._repair_features(runs[0].file)
        if TASKS in self.files and (fault := self.task_fault()):
            self.faults.append(fault)
        del self._runs

    def _runs_in(self, path: str) -> dict[int, _Run]:
        if path not in self._runs:
            numbers, frames, times = read_scalars(self.root / path, ["episode_index", "frame_index", "timestamp"])
            bounds = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
            runs = [_Run(path, a, b - a, frames[a:b], times[a:b]) for a, b in itertools.pairwise(bounds) if b > a]
            self._runs[path] = {numbers[run.start]: run for run in runs}
            if len(self._runs[path]) < len(runs):
                raise self._unfinished(f"the rows of an episode in {path} do not lie one after another")
        return self._runs[path]

    def _run_of(self, episode: StoredEpisode) -> _Run:
        exists = episode.data_file in self.files
        if exists and (run := self._runs_in(episode.data_file).get(episode.number)):
            return run
        defect = "lacks its rows" if exists else "is missing"
        fault = f"episode {episode.number} points to {episode.data_file}, which {defect}"
        elsewhere = [run for path in self._data_files if (run := self._runs_in(path).get(episode.number))]
        if len(elsewhere) != 1:
            raise self._unfinished(fault)
        self.faults.append(fault.capitalize())
        return elsewhere[0]

    def _repaired(self, position: int, episode: StoredEpisode, run: _Run) -> StoredEpisode:
        """Another count of rows is the truth only if every video has room for just that many."""
        if run.count != episode.length:
            fault = f"episode {episode.number} should have {episode.length} rows, but {run.file} has {run.count}"
            is_continued = any(episode.number in self._runs_in(path) for path in self._data_files if path != run.file)
            frames = {round((span.stop - span.start) * self.info.fps) for span in episode.videos.values()}
            if is_continued or frames - {run.count}:
                raise self._unfinished(fault)
            self.faults.append(fault.capitalize())
        return StoredEpisode(position, episode.number, run.count, run.file, episode.videos)

    def _repair_rate(self, runs: list[_Run]) -> None:
        """Where the timestamps and every video agree on another rate than info.json."""
        times, cameras = max(runs, key=lambda run: run.count).times, self.episodes[0].videos
        if len(times) < 2 or not cameras or self.absent_videos or not times[-1] > times[0]:
            return
        ticked = (len(times) - 1) / (times[-1] - times[0])
        if math.isclose(ticked, self.info.fps, rel_tol=5e-4):
            return
        rates = set()
        for span in cameras.values():
            with VideoReader(self.root / span.file, self.info.fps) as video:
                rates.add(Fraction(video.stream.average_rate or 1))
        if len(rates) == 1 and math.isclose(ticked, rate := rates.pop(), rel_tol=5e-4):
            stated = float(self.info.fps)
            self.faults.append(f"{INFO} gives {stated:g} fps, but its rows and videos run at {float(rate):g}")
            self.info = replace(self.info, fps=rate)

    def _repair_times(self, runs: list[_Run]) -> None:
        """Rows that are in order get new numbers. A time that is nearer to another frame is refused when it is read."""
        seen = set[str]()
        for number, run in zip(self.numbers, runs, strict=True):
            # Episodes of one length mostly count alike.
            if (digest := Hasher(run.frames.tobytes() + run.times.tobytes()).hexdigest()) in seen:
                continue
            seen.add(digest)
            steps = np.arange(run.count)
            wanted = steps / float(self.info.fps)
            is_on_time = (np.abs(run.times - wanted) <= TOLERANCE_SECONDS + wanted * 2.0**-23).all()
            is_late = self.info.videos and not is_on_time
            if not self.has_wrong_times and (is_late or not np.array_equal(run.frames, steps)):
                self.has_wrong_times = True
                fault = f"The frame_index or the timestamps of episode {number} do not count its rows from 0"
                self.faults.append(fault)
            if (np.diff(run.frames) < 0).any():
                raise self._unfinished(f"the rows of episode {number} are not in the order of their frame_index")

    def _repair_features(self, path: str) -> None:
        with closing(TableReader(self.root / path)) as reader:
            types, features = dict(zip(reader.schema.names, reader.schema.types, strict=True)), dict(self.info.features)
        for name in [name for name, feature in features.items() if feature.dtype != "video" and name not in types]:
            self.faults.append(f"{INFO} declares '{name}', which {path} lacks")
            del features[name]
        numeric = {name for name, feature in features.items() if feature.is_number and name not in BOOKKEEPING}
        names = [name for name in types if name not in features or name in numeric]
        with closing(TableReader(self.root / path, names)) as reader:
            first = next(reader.read(0, reader.rows)) if names else {}
        for name in (name for name in names if not re.search(r"[/\\]", name)):
            stored, declared = _as_stored(first[name]), features.get(name)
            if stored and (not declared or _is_contradicted(declared, stored, first[name])):
                said = f"does not declare '{name}'"
                if declared:
                    said = f"declares '{name}' as {declared.dtype} {list(declared.shape)}"
                self.faults.append(f"{INFO} {said}, but {path} holds it as {stored.dtype} {list(stored.shape)}")
                is_same_shape = declared and declared.shape == stored.shape
                features[name] = replace(features[name], dtype=stored.dtype) if is_same_shape else stored
        self.info = replace(self.info, features=features)


def _as_stored(column: pa.ChunkedArray) -> Feature | None:
    kind = getattr(column.type, "storage_type", column.type)
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    if pa.types.is_string(column.type):
        return Feature("string", (1,))
    with suppress(ValueError):
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            return Feature(numpy_type(kind), np.shape(column[0].as_py()) or (1,))
    return None


def _is_contradicted(declared: Feature, stored: Feature, rows: pa.ChunkedArray) -> bool:
    """lerobot casts to the declared type, which does harm only to fractions."""
    with suppress(RobodataError):  # The checks name rows of unequal sizes.
        if stored.is_number and math.prod(declared.shape) != math.prod(stored.shape):
            return to_numpy(rows, stored.shape, "").size > 0
        if stored.dtype.startswith("float") and not declared.dtype.startswith("float"):
            return bool((to_numpy(rows, stored.shape, "") % 1 > 0).any())
    return False
