"""Computes a dataset's statistics on the workers, and writes them. Builds and `stats` both come here."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.build.result import Meter, OnProgress
from robodata_pipelines.dataset import metadata, picture_stats, table_stats
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.picture_stats import Summary
from robodata_pipelines.dataset.reader import Dataset, Episode, VideoSpan, read_feature
from robodata_pipelines.dataset.table_stats import FeatureStats
from robodata_pipelines.dataset.tables import TableReader, read_table
from robodata_pipelines.dataset.video_reader import VideoReader, sample_indices, thin
from robodata_pipelines.errors import BadEpisodeError, RobodataError, some
from robodata_pipelines.pixels import Array
from robodata_pipelines.published.manifest import TABLE, EpisodeRecord
from robodata_pipelines.settings.options import StatsSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers, resident

Summaries = dict[tuple[str, int], Summary]
"""By feature and episode."""
_LIGHT_VALUES = 20_000_000


@dataclass(frozen=True)
class Pictures:
    """One camera's pictures in one episode of a dataset, whether they are video or images."""

    name: str
    feature: Feature
    episode: int
    length: int
    file: Location
    stamp: str
    fps: Fraction
    span: VideoSpan | None
    first_row: int

    @classmethod
    def of(cls, dataset: Dataset, name: str, episode: Episode) -> "Pictures":
        span = episode.videos.get(name)
        path = span.file if span else episode.data_file
        file, stamp, first_row = dataset.root / path, dataset.files[path].version, 0
        if span is None:
            first_row = dataset.row_starts[episode.index]
        feature = dataset.info.features[name]
        return cls(name, feature, episode.index, episode.length, file, stamp, dataset.info.fps, span, first_row)

    def video(self) -> VideoReader:
        """Stays open for the next episode, since opening a long mp4 reads its whole index."""
        key = (self.file, self.stamp, self.fps, self.feature.is_depth_video)
        return resident(
            f"video {self.name}", key, lambda: VideoReader(self.file, self.fps, self.feature.is_depth_video)
        )

    def at(self, frames: Sequence[int]) -> Iterator[Array]:
        """The frames with these rising numbers."""
        if self.span:
            yield from self.video().frames_at([self.span.start + frame / self.fps for frame in frames])
            return
        reader = resident(f"images {self.name}", (self.file, self.stamp), lambda: TableReader(self.file, [self.name]))
        for frame in frames:
            for block in reader.read(self.first_row + frame, 1):
                yield self.decode(block[self.name][0].as_py(), frame)

    def decode(self, cell: Mapping[str, bytes] | None, frame: int) -> Array:
        try:
            if not isinstance(cell, Mapping) or not cell.get("bytes"):
                raise BadEpisodeError("the picture is not embedded in the table")
            return pixels.decode(cell["bytes"])
        except BadEpisodeError as error:
            raise RobodataError(
                f"{self.file}, '{self.name}', episode {self.episode}, frame {frame}: {error}. Write the dataset again."
            ) from None


@dataclass(frozen=True)
class PictureTask:
    pictures: Pictures
    count: int

    @property
    def subject(self) -> str:
        return f"episode {self.pictures.episode} of {self.pictures.name}"

    def __call__(self) -> tuple[Summary, list[str]]:
        pictures = self.pictures
        repairs: list[str] = []
        if pictures.span:
            sample, repairs = pictures.video().sample(
                pictures.span.start, pictures.span.stop, pictures.length, self.count
            )
        else:
            sample = [thin(picture) for picture in pictures.at(sample_indices(pictures.length, self.count))]
        if len({picture.shape for picture in sample}) > 1:
            raise RobodataError(f"The pictures in {self.subject} differ in size. Write the dataset again.")
        summary = picture_stats.summarise(pictures.feature, sample, decoded=True)
        return summary, [f"The video of {self.subject} disagrees with its metadata: {repair}." for repair in repairs]


@dataclass(frozen=True)
class TableTask:
    subject: str
    feature: Feature
    runs: list[tuple[Location, int, int]]
    lengths: list[int]
    method: str

    def __call__(self) -> FeatureStats:
        with closing(read_feature(self.runs, self.subject, self.feature)) as blocks:
            return table_stats.measure(blocks, self.feature.shape, self.lengths, self.method)


@dataclass
class Measurement:
    features: dict[str, FeatureStats] = field(default_factory=dict)
    summaries: Summaries = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def stats(self) -> metadata.Stats:
        return {name: {key: one.tolist() for key, one in stats.whole.items()} for name, stats in self.features.items()}

    @property
    def sampled(self) -> dict[str, int]:
        return {name: stats.sampled_rows for name, stats in self.features.items() if stats.sampled_rows}

    @property
    def not_finite(self) -> dict[str, int]:
        return {name: int(stats.not_finite.sum()) for name, stats in self.features.items() if stats.not_finite.any()}

    @property
    def notices(self) -> list[str]:
        return [
            f"'{name}' is too large for exact quantiles, so they come from a seeded sample of {rows:,} rows."
            for name, rows in self.sampled.items()
        ]


def measurable(dataset: Dataset) -> list[str]:
    return [name for name, feature in dataset.info.features.items() if feature.is_number or feature.is_picture]


def measure(
    dataset: Dataset,
    names: Sequence[str],
    options: StatsSettings,
    workers: Workers,
    known: Summaries | None = None,
    progress: OnProgress | None = None,
) -> Measurement:
    """`known` summaries stand in for decoding, if they were taken from as many frames as the options ask."""
    features, count = dataset.info.features, options.video_frames_per_episode
    lengths = [episode.length for episode in dataset.episodes]
    result = Measurement(summaries=dict(known or {}))
    cameras = [name for name in names if features[name].is_picture]
    pictures = [
        PictureTask(Pictures.of(dataset, name, episode), count)
        for episode in dataset.episodes
        for name in cameras
        if getattr(result.summaries.get((name, episode.index)), "frames", 0) != min(count, episode.length)
    ]
    meter = Meter(progress, "Sampling pictures", [1] * len(pictures))
    for task, (summary, repairs) in zip(pictures, workers.map(pictures, meter), strict=True):
        result.summaries[task.pictures.name, task.pictures.episode] = summary
        result.warnings += repairs
    numbers = [name for name in names if name not in cameras]
    runs = dataset.runs() if numbers else []
    tables = [TableTask(name, features[name], runs, lengths, options.quantiles) for name in numbers]
    sizes = [dataset.frames * math.prod(features[name].shape) for name in numbers]
    measured = workers.map(tables, Meter(progress, "Measuring tables", sizes), light=sum(sizes) < _LIGHT_VALUES)
    for name in names:
        if name in cameras:
            summaries = [result.summaries[name, episode.index] for episode in dataset.episodes]
            result.features[name] = picture_stats.pool(summaries, lengths, options.quantiles)
        else:
            result.features[name] = measured[numbers.index(name)]
    for name, total in result.not_finite.items():
        episodes = some(np.flatnonzero(result.features[name].not_finite.any(axis=1)))
        result.warnings.append(
            f"'{name}' has {total:,} NaN or infinite values (episodes {episodes}), left out of its statistics."
        )
    return result


def write_stats(dataset: Dataset, target: Location, measurement: Measurement, kept: metadata.Stats) -> None:
    """Writes the episode files and then stats.json, each atomically. `kept` are the entries not measured."""
    episodes = {name: stats.episodes for name, stats in measurement.features.items()}
    start = 0
    for path in dataset.episode_files:
        table = read_table(dataset.root / path)
        metadata.write_table(target / path, metadata.with_episode_stats(table, episodes, start))
        start += table.num_rows
    metadata.write_json(target / metadata.STATS, kept | measurement.stats)


def summaries_in(records: Sequence[EpisodeRecord]) -> Summaries:
    return {
        (feature or name, index): summary
        for index, record in enumerate(records)
        for name, part in record.parts.items()
        for feature, summary in part.pictures.items()
    }


def with_summaries(records: Sequence[EpisodeRecord], summaries: Summaries) -> list[EpisodeRecord]:
    features = dict.fromkeys(name for name, _ in summaries)
    updated = []
    for index, record in enumerate(records):
        parts = dict(record.parts)
        for feature in features:
            name, key = (feature, "") if feature in parts else (TABLE, feature)
            summary, old = summaries.get((feature, index)), parts[name].pictures.get(key)
            if summary is not None and summary is not old:
                # Repeated frames are certain only before a lossy codec, so that finding outlives a new sample.
                summary = replace(summary, frozen=old.frozen) if old else summary
                parts[name] = replace(parts[name], pictures=parts[name].pictures | {key: summary})
        updated.append(replace(record, parts=parts))
    return updated
