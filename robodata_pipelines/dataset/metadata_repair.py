"""Reads another writer's dataset by what its rows say, where its metadata says otherwise and the truth is plain."""

import itertools
import math
import re
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.metadata import EPISODES, INFO, TASKS
from robodata_pipelines.dataset.reader import Dataset, StoredEpisode
from robodata_pipelines.dataset.tables import TableReader, numpy_type, to_numpy
from robodata_pipelines.dataset.video_reader import VideoReader
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.pixels import Array
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.storage.location import Location

TOLERANCE_SECONDS = 1e-4
"""lerobot's default for finding a frame."""


@dataclass(frozen=True, slots=True)
class _Run:
    """Where one episode's rows lie in a data file, and how their own numbers and times go."""

    file: str
    start: int
    count: int
    frames: Array
    times: Array


class RepairedDataset(Dataset):
    """A dataset as it truly is. `faults` has a sentence for each thing that its metadata gets wrong."""

    version, first_usable = "v3.0", 0
    """The second is the position of the first episode that can be used."""

    def __init__(self, root: Location, needs_videos: bool = True) -> None:
        self.faults: list[str] = []
        self.has_wrong_times = False
        """Whether frame_index and timestamp have to be written anew."""
        self.absent_videos: set[str] = set()
        """The cameras that lack a file. Only without `needs_videos` can there be any."""
        self._needs_videos = needs_videos
        self._runs: dict[str, dict[int, _Run]] = {}
        super().__init__(root)

    @property
    def remarks(self) -> list[Remark]:
        return [warning("mended", f"{fault}. It is read by what its data says.") for fault in self.faults[:10]]

    def _check_finished(self) -> None:
        if len(set(self.numbers)) < len(self.numbers):
            raise self._unfinished(f"{EPISODES} lists an episode twice")
        if self.numbers != list(range(len(self.numbers))):
            self.faults.append(
                f"{EPISODES} does not number its rows 0, 1, 2, ..., and lerobot looks episodes up by position"
            )
            order = np.argsort(self.numbers)
            self.episode_table, self.numbers = self.episode_table.take(order), sorted(self.numbers)
            self.episodes = [self.episodes[place] for place in order]
        self._check_videos()
        runs = [self._run_of(episode) for episode in self.episodes]
        self._mend_rate(runs)
        self.episodes = [self._mended(index, *pair) for index, pair in enumerate(zip(self.episodes, runs, strict=True))]
        self.row_starts = [run.start for run in runs]
        for fault in self._wrong_totals():
            # Rows that no episode claims are those of a recording or a copy that has not ended.
            if (
                sum(run.count for path in self.loaded_by_lerobot("data/") for run in self._runs_in(path).values())
                != self.frames
            ):
                raise self._unfinished(fault)
            self.faults.append(fault)
        self._mend_times(runs)
        self._mend_features(runs[0].file)
        if TASKS in self.files and (fault := self.task_fault()):
            self.faults.append(fault)
        del self._runs

    def _check_videos(self) -> None:
        for episode in self.episodes:
            for camera, span in episode.videos.items():
                if span.file not in self.files and self._needs_videos:
                    raise self._unfinished(f"episode {episode.index} points to {span.file}, which is missing")
                self.absent_videos |= set() if span.file in self.files else {camera}

    def _runs_in(self, path: str) -> dict[int, _Run]:
        if path not in self._runs:
            names = ["episode_index", "frame_index", "timestamp"]
            with closing(TableReader(self.root / path, names)) as reader:
                blocks = list(reader.read(0, reader.rows))
            numbers, frames, times = (
                np.concatenate([[], *(to_numpy(one[name], (), name) for one in blocks)]) for name in names
            )
            bounds = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
            runs = [_Run(path, a, b - a, frames[a:b], times[a:b]) for a, b in itertools.pairwise(bounds) if b > a]
            self._runs[path] = {numbers[run.start]: run for run in runs}
            if len(self._runs[path]) < len(runs):
                raise self._unfinished(f"the rows of an episode in {path} do not lie one after another")
        return self._runs[path]

    def _run_of(self, episode: StoredEpisode) -> _Run:
        exists = episode.data_file in self.files
        if exists and (run := self._runs_in(episode.data_file).get(episode.index)):
            return run
        fault = f"episode {episode.index} points to {episode.data_file}, which " + (
            "lacks its rows" if exists else "is missing"
        )
        found = [run for path in self.loaded_by_lerobot("data/") if (run := self._runs_in(path).get(episode.index))]
        if len(found) != 1:
            raise self._unfinished(fault)
        self.faults.append(fault.capitalize())
        return found[0]

    def _mended(self, index: int, episode: StoredEpisode, run: _Run) -> StoredEpisode:
        """Another count of rows is the truth only if every video has room for just that many."""
        if run.count != episode.length:
            fault = f"episode {episode.index} should have {episode.length} rows, but {run.file} has {run.count}"
            is_continued = any(
                episode.index in self._runs_in(path) for path in self.loaded_by_lerobot("data/") if path != run.file
            )
            if is_continued or any(
                round((one.stop - one.start) * self.info.fps) != run.count for one in episode.videos.values()
            ):
                raise self._unfinished(fault)
            self.faults.append(fault.capitalize())
        return StoredEpisode(index, run.count, run.file, episode.videos)

    def _mend_rate(self, runs: list[_Run]) -> None:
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
            self.faults.append(
                f"{INFO} gives {float(self.info.fps):g} fps, but its rows and videos run at {float(rate):g}"
            )
            self.info = replace(self.info, fps=rate)

    def _mend_times(self, runs: list[_Run]) -> None:
        """Rows that are in order get new numbers. A time that is nearer to another frame is refused when it is read."""
        seen = set[str]()
        for index, run in enumerate(runs):
            # Episodes of one length mostly count alike.
            if (numbers := Hasher(run.frames.tobytes() + run.times.tobytes()).hexdigest()) in seen:
                continue
            seen.add(numbers)
            steps = np.arange(run.count)
            wanted = steps / float(self.info.fps)
            is_late = (
                self.info.videos and not (np.abs(run.times - wanted) <= TOLERANCE_SECONDS + wanted * 2.0**-23).all()
            )
            if not self.has_wrong_times and (is_late or not np.array_equal(run.frames, steps)):
                self.has_wrong_times = True
                self.faults.append(f"The frame_index or the timestamps of episode {index} do not count its rows from 0")
            if (np.diff(run.frames) < 0).any():
                raise self._unfinished(f"the rows of episode {index} are not in the order of their frame_index")

    def _mend_features(self, path: str) -> None:
        with closing(TableReader(self.root / path)) as reader:
            types, features = dict(zip(reader.schema.names, reader.schema.types, strict=True)), dict(self.info.features)
        for name in [name for name, one in features.items() if one.dtype != "video" and name not in types]:
            self.faults.append(f"{INFO} declares '{name}', which {path} lacks")
            del features[name]
        names = [
            name for name in types if name not in features or (features[name].is_number and name not in BOOKKEEPING)
        ]
        with closing(TableReader(self.root / path, names)) as reader:
            first = next(reader.read(0, reader.rows)) if names else {}
        for name in (name for name in names if not re.search(r"[/\\]", name)):
            stored, declared = _as_stored(first[name]), features.get(name)
            if stored and (not declared or _is_contradicted(declared, stored, first[name])):
                said = (
                    f"declares '{name}' as {declared.dtype} {list(declared.shape)}"
                    if declared
                    else f"does not declare '{name}'"
                )
                self.faults.append(f"{INFO} {said}, but {path} holds it as {stored.dtype} {list(stored.shape)}")
                features[name] = (
                    replace(declared, dtype=stored.dtype) if declared and declared.shape == stored.shape else stored
                )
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
