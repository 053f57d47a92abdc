"""Tells which of some episodes with one identity are the same recorded episode, by all their numbers and pictures."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.labels import without_labels
from robodata_pipelines.dataset.pictures import Pictures, decode_cell
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import to_numpy
from robodata_pipelines.deferred import cv2
from robodata_pipelines.engine.episodes import Content, Episode, PublishedContent, ReadReport
from robodata_pipelines.errors import RobodataError, StorageError
from robodata_pipelines.manifest.records import COPIED, TABLE, EpisodeRecord
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.mapping.columns import FourthChannelVariesError
from robodata_pipelines.recordings.signals import WIDEST
from robodata_pipelines.sources.side_tables import may_be_index
from robodata_pipelines.workers.tasks import SourceTask, extra_seconds

Item = TypeVar("Item")
_FRAMES, _GRID = 32, 48
_MEAN_ERROR, _BLOCK_ERROR = (3, 0.08), (20, 0.6)
"""What a codec may change in a thumbnail: some levels of 255, and a share of the picture's fine detail."""


@dataclass(frozen=True)
class Recorded:
    """What there is to compare of one episode."""

    source: str
    length: int
    tasks: tuple[str, ...]
    features: Mapping[str, Feature]
    content: Content
    videos: Mapping[str, str]
    """By camera: a digest that is equal for equal videos, where one is known without reading."""
    seconds: float

    @classmethod
    def of(cls, episode: Episode) -> Self:
        videos = {camera: copy.digest for camera, copy in episode.copies.items()}
        tasks = tuple(text for text, _ in episode.tasks)
        return cls(episode.source, episode.length, tasks, episode.features, episode.content, videos, episode.seconds)

    @classmethod
    def published(cls, dataset: Dataset, position: int, record: EpisodeRecord) -> Self:
        stored, features, table = dataset.episodes[position], dataset.info.features, record.parts[TABLE]
        pictures = {camera: Pictures.of(dataset, camera, stored) for camera in dataset.info.videos}
        content = PublishedContent(dataset.root / table.file, table.start, record.length, pictures)
        videos = {camera: part.digest for camera, part in record.parts.items() if part.recipe == COPIED}
        size = record.length * sum(int(np.prod(feature.shape)) for feature in features.values())
        tasks = tuple(text for text, _ in record.tasks)
        return cls(record.source, record.length, tasks, features, content, videos, extra_seconds(size, dataset.root))


@dataclass(frozen=True)
class LikenessTask(SourceTask[list[list[int]]]):
    """Gives the places of the episodes that are the same, in groups. One that cannot be read is in none."""

    episodes: Sequence[Recorded]

    @property
    def subject(self) -> str:
        return self.episodes[0].source

    @property
    def seconds(self) -> float:
        return sum(1 + 2 * episode.seconds for episode in self.episodes)

    def run(self) -> list[list[int]]:
        views = [_View(place, episode) for place, episode in enumerate(self.episodes)]
        groups = []
        for alike in _grouped(views, _has_same_numbers):
            for view in alike:
                view.step = max(1, min(each.episode.length for each in alike) // _FRAMES)
            groups += _grouped(alike, _has_same_pictures)
        return [[view.place for view in group] for group in groups if len(group) > 1]


def _grouped(items: Iterable[Item], is_same: Callable[[Item, Item], bool]) -> list[list[Item]]:
    groups: list[list[Item]] = []
    for item in items:
        if group := next((group for group in groups if is_same(group[0], item)), None):
            group.append(item)
        else:
            groups.append([item])
    return groups


@dataclass
class _View:
    """Reads an episode once. Its row 0 is row `start` of the first of its group, since `trim` may have cut either."""

    place: int
    episode: Recorded
    start: int = 0
    step: int = 1

    @cached_property
    def numbers(self) -> dict[str, Array]:
        """Each row is sorted, so the order of the joints is no matter. Each member numbers its side tables anew."""
        features = without_labels(self.episode.features).items()
        wanted = {name: each for name, each in features if name not in BOOKKEEPING and not may_be_index(name, each)}
        blocks = defaultdict[str, list[Array]](list)
        for block in _readable(self.episode.content.rows(ReadReport()), blocks):
            for name, feature in wanted.items():
                if feature.is_number:
                    rows = to_numpy(block[name], feature.shape or (1,), name)
                    rows = rows.reshape(len(rows), -1).astype(np.float64)
                    blocks[name].append(np.sort(rows)[:, :: -(-rows.shape[1] // WIDEST)])
                elif feature.dtype == "string":
                    codes = [zlib.crc32(str(text).encode()).to_bytes(4) for text in _cells(block[name])]
                    blocks[name].append(np.array(list(map(list, codes)), np.float64).reshape(-1, 4))
        return {name: np.nan_to_num(np.concatenate(rows), posinf=0, neginf=0) for name, rows in blocks.items()}

    @cached_property
    def thumbnails(self) -> dict[str, dict[int, tuple[Array, float]]]:
        """By camera, and by the frame's number in the first of its group."""
        found = defaultdict[str, dict[int, tuple[Array, float]]](dict)
        for camera, frame, picture in _readable(self._pictures(), found):
            found[camera][frame + self.start] = _thumbnail(picture)
        return found

    def _pictures(self) -> Iterator[tuple[str, int, Array]]:
        content, features = self.episode.content, self.episode.features
        wanted, first = range(-self.start % self.step, self.episode.length, self.step), 0
        for camera in (name for name, feature in features.items() if feature.dtype == "video"):
            frames = enumerate(content.frames(camera, ReadReport()))
            yield from ((camera, frame, picture) for frame, picture in frames if frame in wanted)
        images = [name for name, feature in features.items() if feature.dtype == "image"]
        for block in content.rows(ReadReport()) if images else ():
            for camera in images:
                for frame, cell in enumerate(_cells(block[camera]), first):
                    if frame in wanted:
                        yield camera, frame, cell if isinstance(cell, np.ndarray) else decode_cell(cell, camera)
            first += len(block["frame_index"])


def _cells(column: "pa.Array | list[Array]") -> list[Any]:
    return column if isinstance(column, list) else list(column.to_pylist())


def _readable(items: Iterator[Item], found: dict[str, Any]) -> Iterator[Item]:
    """At a fault it empties what was `found`. The build reports that, if it needs the episode."""
    try:
        yield from items
    except StorageError:
        raise
    except (RobodataError, FourthChannelVariesError):
        found.clear()


def _has_same_numbers(first: _View, other: _View) -> bool:
    """It also gives the other its `start`."""
    if not (names := [name for name in first.numbers if name in other.numbers]):
        return False
    ours, theirs = (np.hstack([view.numbers[name] for name in names]) for view in (first, other))
    if ours.shape[1] != theirs.shape[1]:
        return False
    # A change of unit and back leaves a little of its rounding.
    slack = 1e-4 * np.ptp(ours, axis=0) + 1e-5 * np.abs(ours).max(axis=0)
    if len(ours) == len(theirs) and (np.abs(ours - theirs) <= slack).all():
        # Where nothing moves, equal numbers say little.
        return bool(np.ptp(ours, axis=0).any()) or first.episode.tasks == other.episode.tasks
    # `trim` folds rewards and flags into the rows at the ends.
    ours, theirs = ours[1:-1], theirs[1:-1]
    if len(theirs) < 2 or not (steps := np.abs(np.diff(theirs, axis=0)).sum(axis=1)).any():
        return False
    busiest = int(steps.argmax()) + 1
    for start in (np.flatnonzero((np.abs(ours - theirs[busiest]) <= slack).all(axis=1)) - busiest).tolist():
        begin, end = max(0, start), min(len(ours), start + len(theirs))
        is_cut = start or len(ours) != len(theirs)
        if is_cut and (np.abs(ours[begin:end] - theirs[begin - start : end - start]) <= slack).all():
            other.start = start
            return True
    return False


def _thumbnail(picture: Array) -> tuple[Array, float]:
    """With how much neighbouring pixels differ. Depth is never encoded with loss, and is only thinned."""
    height, width = (max(1, min(_GRID, side // 4)) for side in picture.shape[:2])
    if picture.dtype != np.uint8:
        return picture[:: picture.shape[0] // height, :: picture.shape[1] // width].astype(np.float32), 0
    detail = float(np.abs(np.diff(picture[::4].astype(np.int16), axis=1, append=picture[::4, -1:])).mean())
    return cv2.resize(np.ascontiguousarray(picture), (width, height), interpolation=cv2.INTER_AREA), detail


def _has_same_pictures(first: _View, other: _View) -> bool:
    cameras, others = (
        {name for name, each in view.episode.features.items() if each.is_picture} for view in (first, other)
    )
    if cameras != others:
        return False
    for camera in cameras:
        if (digest := first.episode.videos.get(camera)) and digest == other.episode.videos.get(camera):
            continue
        ours, theirs = first.thumbnails[camera], other.thumbnails[camera]
        frames = ours.keys() & theirs.keys()
        if not (frames and all(_looks_alike(*ours[frame], *theirs[frame]) for frame in frames)):
            return False
    return True


def _looks_alike(first: Array, first_detail: float, other: Array, other_detail: float) -> bool:
    if first.size != other.size or first.dtype != other.dtype:
        return False
    if first.dtype != np.uint8:
        return bool(np.allclose(first.ravel(), other.ravel(), rtol=1e-3, equal_nan=True))
    error, detail = np.abs(first.ravel().astype(np.int16) - other.ravel()), max(first_detail, other_detail)
    mean, block = (levels + share * detail for levels, share in (_MEAN_ERROR, _BLOCK_ERROR))
    return bool(error.mean() <= mean and error.max() <= block)
