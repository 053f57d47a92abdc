"""Checks a dataset: its structure, its stored statistics, and whether lerobot loads it."""

import itertools
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from robodata_pipelines import pixels
from robodata_pipelines.analysis.measuring import Measurement
from robodata_pipelines.dataset.features import BOOKKEEPING, INDEX_COLUMNS, Feature
from robodata_pipelines.dataset.metadata import EPISODES, INFO, STATS, TASKS, Info, write_table
from robodata_pipelines.dataset.metadata_repair import TOLERANCE_SECONDS
from robodata_pipelines.dataset.number_stats import QUANTILES
from robodata_pipelines.dataset.pictures import VideoReader
from robodata_pipelines.dataset.reader import Dataset, StoredEpisode, read_feature
from robodata_pipelines.dataset.tables import TableReader, read_table, to_numpy
from robodata_pipelines.dataset.v2 import EPISODE_LINES, V2Dataset
from robodata_pipelines.errors import RobodataError, StorageError, counted, missing_extra, some
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.pixels import Array
from robodata_pipelines.remarks import Meter, OnProgress, Remark, warning
from robodata_pipelines.storage.location import LocalLocation, Location, scratch_folder
from robodata_pipelines.workers.tasks import Workers

_MOST_COPIED_BYTES = 2 << 30
_TIMEOUT_SECONDS = 1800
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def find_problems(
    dataset: Dataset,
    workers: Workers,
    files: Collection[str] | None = None,
    progress: OnProgress | None = None,
    other_frames: Mapping[str, int] | None = None,
) -> tuple[list[str], list[Remark]]:
    """Checks the metadata, and the content of `files`: a build's new ones, or all. Returns the faults, and warnings.

    `other_frames` counts, for each video, the frames of trim margins and of episodes that were not opened.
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
            other, is_partial = (other_frames or {}).get(path, 0), dataset.is_partial
            checks.append(_VideoCheck(path, root / path, episodes, info, camera, files is None, other, is_partial))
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

    def problems(self) -> Iterator[str | Remark]:
        fps, feature = float(self.info.fps), self.info.features[self.camera]
        with VideoReader(self.file, self.info.fps, feature.is_depth_video) as video:
            if not declares(feature, video.size):
                yield f"its pictures are {video.size}, but the shape of '{self.camera}' is {list(feature.shape)}"
            times = np.append(video.frame_times(), np.inf)
            taken, ends = np.zeros(len(times), bool), list[float]()
            for episode in self.episodes:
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
            rows = sum(episode.length for episode in self.episodes)
            if (unused := len(times) - 1 - rows) < 0:
                yield f"it has {len(times) - 1} frames, but its episodes have {rows} rows"
            elif unused > self.other_frames:
                unused -= self.other_frames * self.is_partial
                yield warning("unused_frames", f"{self.subject} holds {counted(unused, 'frame')} that no episode uses.")
            # A build has just written every packet under one header, so decoding the file's two ends is enough.
            for _ in video.frames_at(sorted(set(ends if self.every_episode else ends[:1] + ends[-1:]))):
                pass


def stats_findings(
    dataset: Dataset, measurement: Measurement, manifest: ManifestRoot | None
) -> Iterator[tuple[str, bool]]:
    """Each finding, and whether it is a fault. What lerobot's own writer gets wrong by design is only a warning."""
    stored = dataset.stored_stats
    if stored is None:
        yield f"{STATS} is missing or unreadable, and training needs it.", STATS in dataset.files
        return
    for name, true in measurement.features.items():
        feature = dataset.info.features[name]
        if name not in stored:
            if name in dataset.not_finite_stats:
                yield f"{STATS} has NaN or infinity for '{name}'.", True
            elif name not in BOOKKEEPING:
                yield f"{STATS} has no entry for '{name}'.", name in ("action", "observation.state")
            continue
        wrong = disagreeing(name, feature, stored[name], true)
        overflowed = feature.is_picture or feature.dtype in ("uint8", "int8", "uint16", "int16", "bool")
        excusable = {*QUANTILES, *(["std"] if overflowed and not manifest else [])}
        if name in measurement.not_finite and not manifest:
            excusable |= set(wrong)
        if wrong:
            is_fault = bool(set(wrong) - excusable) and name not in BOOKKEEPING
            yield f"In {STATS}, {some(dict.fromkeys(wrong), 10)} of '{name}' disagree with the data.", is_fault


def episode_findings(dataset: Dataset, measurement: Measurement) -> Iterator[tuple[str, bool]]:
    """lerobot's delete and split rebuild stats.json from these columns."""
    start = 0
    for path in dataset.episode_files:
        table = read_table(dataset.root / path)
        for name, measured in measurement.episodes.items():
            column, true = f"stats/{name}/mean", measured["mean"][start : start + table.num_rows]
            is_exact = dataset.info.features[name].is_number and name not in measurement.not_finite
            if column in table.column_names and is_exact and name not in BOOKKEEPING:
                size = np.maximum(abs(measured["min"]), abs(measured["max"])).max(axis=0)
                if not _agrees(table[column].to_pylist(), true, 1e-3 * size + 1e-6):
                    yield f"In {path}, '{column}' disagrees with the data.", True
        start += table.num_rows


def _agrees(stored: Any, true: Any, slack: Any) -> bool:
    with suppress(ValueError, TypeError):
        return bool((np.abs(np.array(stored, np.float64).reshape(true.shape) - true) <= slack).all())
    return False


def disagreeing(name: str, feature: Feature, stored: Mapping[str, Any], true: Mapping[str, Array]) -> list[str]:
    """The statistics of one feature that are off by more than rounding or sampling explains."""
    size = np.maximum(np.abs(true["min"]), np.abs(true["max"]))
    spread = true["max"] - true["min"]
    slack: dict[str, Any] = dict.fromkeys(("min", "max", "mean"), 1e-4 * size + 1e-6)
    slack |= {"std": 1e-3 * size + 1e-6, "count": 0}
    slack |= dict.fromkeys(() if name in INDEX_COLUMNS else QUANTILES, 0.02 * spread + 1e-4 * size + 1e-6)
    if feature.is_picture:
        slack = dict.fromkeys(("mean", "std"), 0.1 * size if feature.is_depth else 0.06)
    wrong = [key for key in slack if key in stored and not _agrees(stored[key], true[key], slack[key])]
    wrong += [key for key in ("min", "max", "mean", "std") if np.shape(stored.get(key, 0)) != true[key].shape]
    if feature.is_picture and not feature.is_depth and not wrong and np.max(stored["max"]) > 1 >= size.max():
        wrong.append("max")
    return wrong


def is_wrong_index(dataset: Dataset, name: str, stored: Mapping[str, Any]) -> bool:
    """For an index column. Its quantiles are not compared, so this needs no sorting."""
    if not (feature := dataset.info.features.get(name)):
        return False
    values = np.concatenate(list(read_feature(dataset.runs(), name, feature)))
    true = {key: getattr(values, key)(axis=0) for key in ("min", "max", "mean", "std")}
    return bool(disagreeing(name, feature, stored, true | {"count": np.array([len(values)])}))


@dataclass(frozen=True)
class LoadResult:
    """Whether lerobot could load a dataset, and a sentence that says what it found."""

    installed: bool
    passed: bool
    message: str


def load_in_lerobot(root: Location, whole: bool = False) -> LoadResult:
    """Loads the episodes in the last file of meta/episodes, or the `whole` dataset, in another process and offline.

    lerobot copies tables into a cache, and needs a bucket's files here. Where that is too much, it gets one episode.
    """
    paths = sorted(EPISODES + path for path in (root / EPISODES).walk() if path.endswith(".parquet"))
    dataset = Dataset(root, None if whole or len(paths) < 2 else paths[-1:])
    is_local, episodes = isinstance(root, LocalLocation), dataset.episodes
    copied = [path for path in _files_of(episodes) if path.endswith(".parquet") or not is_local]
    if sum(dataset.files[path].size for path in copied) > _MOST_COPIED_BYTES or not (is_local or dataset.is_partial):
        episodes = episodes[-1:]
    first, last = episodes[0].number, episodes[-1].number
    with scratch_folder() as folder:
        place = _copy_of(dataset, episodes, folder / "dataset") if first or not is_local else root
        python = os.environ.get("ROBODATA_LEROBOT_PYTHON", sys.executable)
        # -P keeps the script's folder off the import path.
        command = [python, "-P", str(Path(__file__).with_name("lerobot_probe.py")), str(place)]
        command += map(str, (first, last, dataset.first_frames[episodes[0].index], len(dataset.info.videos)))
        environment = os.environ | _OFFLINE | {"HF_DATASETS_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
        try:
            run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
        except (subprocess.TimeoutExpired, FileNotFoundError) as error:
            return LoadResult(True, False, f"lerobot gave no answer: {error}.")
    if run.returncode:
        return LoadResult(True, False, "lerobot cannot load it: " + "\n".join(run.stderr.strip().splitlines()[-8:]))
    if not (answer := json.loads(run.stdout.splitlines()[-1])):
        remedy = missing_extra("lerobot", "The check")
        return LoadResult(False, False, f"lerobot is not installed, so this was not checked. {remedy}")
    frames = sum(episode.length for episode in episodes)
    summary = f"lerobot {answer['version']} opened {answer['episodes']} episodes and {answer['frames']} frames"
    if first:
        summary += f" (only episodes {first} to {last})" if first < last else f" (only episode {last})"
    if (answer["episodes"], answer["frames"]) != (len(episodes), frames):
        return LoadResult(True, False, f"{summary}, but there are {len(episodes)} and {frames}.")
    return LoadResult(True, True, f"{summary}, and read {answer['read']} of the frames.")


def _files_of(episodes: Sequence[StoredEpisode]) -> set[str]:
    videos = {span.file for episode in episodes for span in episode.videos.values()}
    return videos | {episode.data_file for episode in episodes}


def _copy_of(dataset: Dataset, episodes: Sequence[StoredEpisode], folder: Path) -> Location:
    """Only what lerobot needs for these episodes. Local files are linked."""
    copy, last = LocalLocation(folder), dataset.episode_files[-1]
    meta = [path for path in dataset.files if path.startswith("meta/") and path.count("/") == 1]
    for path in (*meta, last, *_files_of(episodes)):
        if isinstance(dataset.root, LocalLocation):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).symlink_to((dataset.root / path).resolved())
        else:
            (dataset.root / path).copy_to(copy / path)
    table = read_table(copy / last)
    # lerobot looks episodes up by position, so empty rows stand in for the earlier files'. This name sorts first.
    if earlier := episodes[-1].number + 1 - table.num_rows:
        columns = [pa.nulls(earlier, kind) for kind in table.schema.types]
        write_table(copy / f"{EPISODES}0/earlier.parquet", pa.table(columns, schema=table.schema))
    return copy
