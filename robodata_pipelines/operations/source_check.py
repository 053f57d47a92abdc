"""Compares a dataset with what it was made from: every number, and a sample of the pictures."""

from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from robodata_pipelines import pixels
from robodata_pipelines.dataset import video_writer
from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.pictures import Pictures
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import TableReader, to_numpy
from robodata_pipelines.dataset.video_reader import VideoReader, sample_indices
from robodata_pipelines.dataset.video_writer import Encoding
from robodata_pipelines.engine.episodes import ReadReport
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.engine.tasks import EpisodeTask
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.pixels import Array
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.recordings.discovery import natural
from robodata_pipelines.recordings.mapping.columns import FourthChannelVariesError
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.storage.location import LocalLocation, Location, scratch_folder
from robodata_pipelines.workers.tasks import Failure, Workers

_PICTURES = 8
_COARSE = 16
_MEAN_ERROR, _BLOCK_ERROR = 10, 60
"""In levels of 255, between pictures reduced to 16×16, which averages a codec's noise away."""


def compare(
    dataset: Dataset,
    snapshot: Snapshot | None,
    listed: SourceEpisodes,
    workers: Workers,
    remarks: list[Remark],
    progress: OnProgress | None,
    computed: Collection[str],
) -> list[str]:
    """`listed` is what its source gives now. The `computed` features come from a function that was not run."""
    by_name = {episode.source: episode for episode in listed.opened(listed.ready)}
    names = [entry.source for entry in snapshot.entries] if snapshot else list(by_name)
    if len(names) != len(dataset.episodes):
        return [f"The source has {len(names)} usable episodes, but the dataset has {len(dataset.episodes)}."]
    if computed:
        text = (
            f"What a `function` made ({some(computed)}) was not compared: robodata never runs code that a dataset "
            "names. To compare it, give the settings with --config."
        )
        remarks.append(warning("not_compared", text, features=computed))
    if unpublished := sorted(by_name.keys() - {*names, *(snapshot.root.left_out if snapshot else ())}, key=natural):
        remarks.append(
            warning("unpublished", "The source has these episodes, but the dataset lacks them.", unpublished)
        )
    common = [name for name in listed.info.features if name in dataset.info.features and name not in BOOKKEEPING]
    if not common:
        raise RobodataError(
            "No feature of the dataset has a name that the source maps to. Give the mapping with --config."
        )
    if unmatched := [name for name in dataset.info.features if name not in (*common, *BOOKKEEPING, *computed)]:
        text = f"These features have no counterpart in the source, and were not compared: {some(unmatched)}."
        remarks.append(warning("not_compared", text, features=unmatched))
    problems, tasks, common = [], [], [name for name in common if name not in computed]
    for episode, name in zip(dataset.episodes, names, strict=True):
        if name in by_name:
            features = {key: dataset.info.features[key] for key in common}
            pictures = {key: Pictures.of(dataset, key, episode) for key in common if features[key].is_picture}
            table = dataset.root / episode.data_file, dataset.row_starts[episode.index]
            tasks.append(_Comparison(by_name[name], episode.index, episode.length, table, features, pictures))
        elif snapshot and snapshot.entries[episode.index].missing:
            text = f"Episode {episode.index} was kept without this source, and was not compared."
            remarks.append(warning("not_compared", text, [name]))
        else:
            problems.append(f"Episode {episode.index} came from {name}, which is now gone or unusable.")
    found = workers.map(tasks, Meter(progress, "Comparing with the source", [task.length for task in tasks]))
    for task, outcome in zip(tasks, found, strict=True):
        texts = [f"the source cannot be read as before ({outcome.reason})"] if isinstance(outcome, Failure) else outcome
        problems += [f"Episode {task.index} differs from {task.subject}: {text}." for text in texts]
    return problems


@dataclass(frozen=True)
class _Comparison(EpisodeTask[list[str]]):
    """A task that compares one published episode with the one that its source gives now."""

    index: int
    length: int
    table: tuple[Location, int]
    features: dict[str, Feature]
    pictures: dict[str, Pictures]

    def run(self) -> list[str]:
        if self.episode.length != self.length:
            return [f"it has {self.length} frames, not {self.episode.length}"]
        try:
            return list(dict([*self._numbers(), *self._pictures()]).values())
        except FourthChannelVariesError as error:
            return [f"the fourth channel of '{error}' is no longer constant"]

    def _numbers(self) -> Iterator[tuple[str, str]]:
        stored = [name for name, feature in self.features.items() if feature.dtype != "video"] or ["frame_index"]
        frame, reported = 0, set()
        with closing(TableReader(self.table[0], stored)) as reader:
            for block in self.episode.content.rows(ReadReport()):
                count = len(block["frame_index"])
                rows = pa.concat_tables(reader.read(self.table[1] + frame, count))
                for name in (name for name in self.features if name in block and name not in reported):
                    if (row := self._first_difference(name, rows[name], block[name])) is not None:
                        reported.add(name)
                        yield name, f"'{name}' is not the same in frame {frame + row}"
                frame += count

    def _first_difference(self, name: str, stored: pa.ChunkedArray, wanted: "pa.Array | list[Array]") -> int | None:
        feature = self.features[name]
        if isinstance(wanted, list):
            cells = stored.to_pylist()
            same = [
                _alike(pixels.decode(cells[row]["bytes"]), picture, exactly=cells[row]["bytes"][:2] != b"\xff\xd8")
                for row, picture in enumerate(wanted)
            ]
        elif feature.is_number:
            ours = to_numpy(stored, feature.shape, name).reshape(len(stored), -1)
            theirs = to_numpy(wanted, self.episode.features[name].shape, name).reshape(len(stored), -1)
            if ours.shape != theirs.shape:
                return 0
            # Other converters narrow float64.
            theirs = theirs.astype(ours.dtype) if ours.dtype.kind == "f" else theirs
            same = ((ours == theirs) | ((ours != ours) & (theirs != theirs))).all(axis=1).tolist()
        else:
            same = [a == b for a, b in zip(stored.to_pylist(), wanted.to_pylist(), strict=True)]
        return same.index(False) if False in same else None

    def _pictures(self) -> Iterator[tuple[str, str]]:
        frames = sample_indices(self.length, _PICTURES)
        for name, pictures in self.pictures.items():
            if self.episode.features[name].dtype != "video":
                continue
            stored = [picture.copy() for picture in pictures.at(frames)]
            for frame, picture, wanted in zip(
                frames, stored, self.episode.content.frames_at(name, frames), strict=True
            ):
                if not _alike(picture, wanted, picture.dtype != np.uint8, self.episode.encodings.get(name)):
                    yield name, f"'{name}' shows another picture in frame {frame}"
                    break


def _alike(found: Array, wanted: Array, exactly: bool, encoding: Encoding | None = None) -> bool:
    """Noise and a low quality lose more than usual. Then it counts what `encoding` does to this very picture."""
    if exactly or found.shape != wanted.shape:
        return found.shape == wanted.shape and np.array_equal(found, wanted, equal_nan=True)
    error, usual = _error(found, wanted), np.array([_MEAN_ERROR, _BLOCK_ERROR])
    if (error <= usual).all() or encoding is None:
        return bool((error <= usual).all())
    with scratch_folder() as folder:
        video_writer.encode(folder / "one.mp4", [wanted], encoding)
        with VideoReader(LocalLocation(folder / "one.mp4"), encoding.fps) as video:
            return bool((error <= usual + 2 * _error(next(video.frames_at([0])), wanted)).all())


def _error(first: Array, second: Array) -> Array:
    size = max(1, min(_COARSE, first.shape[0] // 4)), max(1, min(_COARSE, first.shape[1] // 4))
    error = np.abs(pixels.resize_smooth(first, size).astype(np.int16) - pixels.resize_smooth(second, size))
    return np.array([error.mean(), error.max()])
