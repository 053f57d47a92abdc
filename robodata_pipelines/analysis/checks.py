"""Checks a dataset's structure: its metadata against its tables and videos."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from robodata_pipelines import pixels
from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.metadata import INFO, TASKS, Info
from robodata_pipelines.dataset.metadata_repair import TOLERANCE_SECONDS
from robodata_pipelines.dataset.pictures import VideoReader
from robodata_pipelines.dataset.reader import Dataset, StoredEpisode
from robodata_pipelines.dataset.tables import TableReader, to_numpy
from robodata_pipelines.dataset.v2 import EPISODE_LINES, V2Dataset, is_loadable, loadable_frames
from robodata_pipelines.errors import RobodataError, StorageError, counted, some
from robodata_pipelines.pixels import Array
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers


def find_problems(
    dataset: Dataset,
    workers: Workers,
    files: Collection[str] | None = None,
    progress: OnProgress | None = None,
    other_frames: Mapping[str, int] | None = None,
    steady: Collection[str] = (),
) -> tuple[list[str], list[Remark]]:
    """Checks the metadata, and the content of `files`: a build's new ones, or all. Returns the faults, and warnings.

    `other_frames` counts, for each video, the frames of trim margins and of episodes that were not opened.
    The `steady` videos are known by their checksums to have a frame at each tick, and are not read to the end again.
    """
    if isinstance(dataset, V2Dataset):
        problems, listed = list(_v2_problems(dataset)), dataset.listed_tasks
    else:
        problems = list(_v3_problems(dataset))
        listed = dataset.episode_column("tasks") if "tasks" in dataset.episode_table.column_names else []
    tables, videos = defaultdict(list), defaultdict(list)
    for episode in () if isinstance(dataset, V2Dataset) and problems else dataset.episodes:
        tables[episode.data_file].append(episode)
        for camera, span in episode.videos.items():
            videos[span.file, camera].append(episode)
    root, info, checks = dataset.root, dataset.info, list[_Check]()
    for (path, camera), episodes in videos.items():
        if files is None or path in files:
            known = (other_frames or {}).get(path, 0), dataset.is_partial, path in steady
            checks.append(_VideoCheck(path, root / path, episodes, info, camera, files is None, *known))
    for path, episodes in tables.items():
        if files is None or path in files:
            firsts = [dataset.first_frames[episode.index] for episode in episodes]
            texts = listed and [listed[episode.index] for episode in episodes]
            checks.append(_TableCheck(path, root / path, episodes, info, firsts, dataset.task_texts, texts))
    answers = workers.map(checks, Meter(progress, "Verifying", [1] * len(checks)), light=not videos and len(checks) < 3)
    said = list(itertools.chain.from_iterable(answers))
    problems += [text for text in said if isinstance(text, str)]
    return problems, [remark for remark in said if isinstance(remark, Remark)]


def _v2_problems(dataset: V2Dataset) -> Iterator[str]:
    """What lerobot 0.3.3 cannot open."""
    yield from (f"In episode {dataset.numbers[position]}, {text}." for position, text in dataset.problems.items())
    if dataset.is_partial:
        return
    if dataset.numbers != list(range(len(dataset.numbers))):
        yield f"{EPISODE_LINES} does not number its episodes 0, 1, 2, ..."
    most = loadable_frames(max(episode.length for episode in dataset.episodes), dataset.info.fps)
    for episode in (episode for episode in dataset.episodes if episode.length > most):
        yield f"Episode {episode.number} has over {most} frames, which lerobot refuses. Set `episode_length`."
    for name in (name for name, feature in dataset.info.features.items() if not is_loadable(feature)):
        yield f"'{name}' is of a type that lerobot cannot read in this format. `robodata export` leaves it out."
    used = {episode.data_file for episode in dataset.episodes}
    for path in dataset.files:
        if path.startswith("data/") and path.endswith(".parquet") and path not in used:
            yield f"{path} is a stray file: no episode has it, but lerobot loads its rows. Remove it."


def _v3_problems(dataset: Dataset) -> Iterator[str]:
    ranges = zip(dataset.episode_column("dataset_from_index"), dataset.episode_column("dataset_to_index"), strict=True)
    for episode, first, (start, stop) in zip(dataset.episodes, dataset.first_frames, ranges, strict=True):
        if (start, stop) != (first, first + episode.length):
            yield f"Episode {episode.number} has the index range {start}-{stop}, not {first}-{first + episode.length}."
    if absent := [name for name in BOOKKEEPING if name not in dataset.info.features]:
        yield f"{INFO} does not declare {some(absent)}."
    for name in (name for name in dataset.info.pictures if not dataset.info.features[name].names):
        yield f"{INFO} gives '{name}' no axis names, so lerobot cannot train on it."
    pointed = [path for path, _ in itertools.groupby(episode.data_file for episode in dataset.episodes)]
    loaded = dataset.loaded_by_lerobot("data/")
    for path in () if dataset.is_partial else sorted(set(loaded) - set(pointed)):
        yield f"{path} is a stray file: no episode points to it, but lerobot loads its rows. Remove it."
    if pointed != sorted(set(pointed) & set(loaded)):
        yield "The data files' names do not sort in the order of their episodes, which is how lerobot reads them."
    if (total := dataset.declared.get("total_tasks")) != dataset.task_table.num_rows:
        yield f"{INFO} gives total_tasks {total}, but {TASKS} has {dataset.task_table.num_rows}."


def declares(feature: Feature, size: tuple[int, ...]) -> bool:
    """Both orders of the shape occur, under either order of names."""
    return size in (feature.shape[:2], feature.shape[1:])


@dataclass(frozen=True)
class _Check:
    """A task that looks into one file, and answers with a sentence for each problem. `subject` is its path."""

    subject: str
    file: Location
    episodes: list[StoredEpisode]
    info: Info

    def __call__(self) -> list[str | Remark]:
        try:
            problems = itertools.islice(self.problems(), 10)
            return [f"{self.subject}: {problem}." if isinstance(problem, str) else problem for problem in problems]
        except StorageError:
            raise
        except RobodataError as error:
            return [str(error)]

    def problems(self) -> Iterator[str | Remark]:
        raise NotImplementedError


@dataclass(frozen=True)
class _TableCheck(_Check):
    """Compares a data file's rows with what the metadata says of them. `firsts` are its episodes' first indices."""

    firsts: list[int]
    tasks: dict[int, str]
    listed_tasks: list[list[str]] | None

    def problems(self) -> Iterator[str | Remark]:
        declared = {name: feature for name, feature in self.info.features.items() if feature.dtype != "video"}
        lengths = np.array([episode.length for episode in self.episodes])
        with closing(TableReader(self.file)) as reader:
            names = set(reader.schema.names)
            if names != set(declared) or reader.rows != lengths.sum():
                yield from (f"it has a column '{name}' that {INFO} does not declare" for name in names - set(declared))
                yield from (f"it lacks the column '{name}'" for name in set(declared) - names)
                if reader.rows != lengths.sum():
                    yield f"it has {reader.rows} rows, but the episodes that point to it have {lengths.sum()}"
                return
            used, start, ends = set[tuple[int, int]](), 0, np.cumsum(lengths)
            for block in reader.read(0, reader.rows):
                rows = np.arange(start, start + block.num_rows)
                places = np.searchsorted(ends, rows, side="right")
                yield from self._block_problems(block, declared, places, rows - (ends - lengths)[places], used)
                start += block.num_rows
        texts = defaultdict(set)
        for place, task in sorted(used):
            if task in self.tasks:
                texts[place].add(self.tasks[task])
            else:
                yield f"episode {self.episodes[place].number} has task_index {task}, which {TASKS} lacks"
        for place, listed in enumerate(self.listed_tasks or ()):
            if texts[place] and texts[place] != set(listed):
                yield f"the rows of episode {self.episodes[place].number} have the tasks {texts[place]}, not {listed}"

    def _block_problems(
        self, block: pa.Table, declared: dict[str, Feature], places: Array, frames: Array, used: set[tuple[int, int]]
    ) -> Iterator[str]:
        indices = np.array([episode.number for episode in self.episodes])[places]
        expected = {"episode_index": indices, "frame_index": frames, "index": np.array(self.firsts)[places] + frames}
        # Without video, nothing is looked up by time.
        expected |= {"timestamp": frames / float(self.info.fps)} if self.info.videos else {}
        for name, feature in declared.items():
            if feature.dtype == "image":
                content = (block[name][0].as_py() or {}).get("bytes") or b""
                if not declares(feature, size := pixels.decode(content).shape[:2]):
                    yield f"'{name}' holds pictures of {size}, but its shape is {list(feature.shape)}"
            if not feature.is_number:
                continue
            values = to_numpy(block[name], feature.shape, name)
            if values.dtype.kind == "f" and not feature.dtype.startswith("float") and (values % 1 != 0).any():
                yield f"'{name}' holds fractions, but is declared {feature.dtype}"
            if name == "task_index":
                pairs = np.stack([places, np.nan_to_num(values.ravel(), nan=-1).astype(np.int64)], axis=1)
                used.update(map(tuple, pairs[np.r_[True, np.diff(pairs, axis=0).any(axis=1)]].tolist()))
            elif name in expected:
                slack = TOLERANCE_SECONDS + expected[name] * 2.0**-23 if name == "timestamp" else 0
                for row in np.flatnonzero(~(np.abs(values.ravel() - expected[name]) <= slack))[:1]:
                    place = f"frame {frames[row]} of episode {indices[row]}"
                    yield f"{place} has {name} {values.flat[row]}, not {expected[name][row]}"


@dataclass(frozen=True)
class _VideoCheck(_Check):
    """Looks for a frame at the time of every row. `every_episode` decodes each one's first and last frame too."""

    camera: str
    every_episode: bool
    other_frames: int
    is_partial: bool
    is_steady: bool

    def problems(self) -> Iterator[str | Remark]:
        fps, feature = float(self.info.fps), self.info.features[self.camera]
        with VideoReader(self.file, self.info.fps, feature.is_depth_video, probes=self.every_episode) as video:
            is_known = self.is_steady and video.stream.average_rate == self.info.fps
            times = np.append(np.arange(video.stream.frames) / fps if is_known else video.frame_times(), np.inf)
            taken, ends = np.zeros(len(times), bool), list[float]()
            episodes = self.episodes
            if feature.shares_frames:
                episodes = list({(each.videos[self.camera], each.length): each for each in episodes}.values())
            for episode in episodes:
                span = episode.videos[self.camera]
                wanted = span.start + np.arange(episode.length) / fps
                nearest = np.minimum(np.searchsorted(times, wanted - TOLERANCE_SECONDS), len(times) - 1)
                absent = np.flatnonzero(~(times[nearest] - wanted <= TOLERANCE_SECONDS))
                if len(absent):
                    yield f"it lacks frame {absent[0]} of episode {episode.number}, at {wanted[absent[0]]:.4f} s"
                    continue
                if not abs((span.stop - span.start) * fps - episode.length) <= 0.5:
                    yield f"episode {episode.number} has {episode.length} rows, but spans {span.start}-{span.stop} s"
                if taken[nearest].any():
                    yield f"the span of episode {episode.number} overlaps another episode's"
                taken[nearest] = True
                ends += [wanted[0], wanted[-1]]
            rows = sum(episode.length for episode in episodes)
            if (unused := len(times) - 1 - rows) < 0:
                yield f"it has {len(times) - 1} frames, but its episodes have {rows} rows"
            elif unused > self.other_frames:
                unused -= self.other_frames * self.is_partial
                yield warning("unused_frames", f"{self.subject} holds {counted(unused, 'frame')} that no episode uses.")
            # A build has just written every packet under one header, so decoding the file's two ends is enough.
            for _ in video.decoded_at(sorted(set(ends if self.every_episode else ends[:1] + ends[-1:]))):
                pass
            if not declares(feature, video.size):
                yield f"its pictures are {video.size}, but the shape of '{self.camera}' is {list(feature.shape)}"
