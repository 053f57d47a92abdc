"""Computes a dataset's statistics on the workers, and writes them. Builds and `stats` both come here."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from robodata_pipelines.analysis.portions import measure_tables, pool_pictures
from robodata_pipelines.analysis.relative import RelativeTask, relative_joints
from robodata_pipelines.analysis.stats_notes import StatsNotes
from robodata_pipelines.dataset import metadata, picture_stats
from robodata_pipelines.dataset.features import ACTION, BOOKKEEPING, INDEX_COLUMNS
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.dataset.pictures import Pictures
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.table_stats import FeatureStats
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.dataset.video_reader import sample_indices, thin
from robodata_pipelines.errors import RobodataError, some, suggest
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord, FileRecord
from robodata_pipelines.manifest.state import Published
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.remarks import Remark, about, notice, warning
from robodata_pipelines.settings.options import StatsSettings
from robodata_pipelines.storage.disk_store import link_or_copy
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers

PictureSummaries = dict[tuple[str, int], PictureSummary]
"""By feature and episode."""


@dataclass(frozen=True)
class PictureTask:
    """Decodes `count` frames of one camera in one episode, and sums them up."""

    pictures: Pictures
    count: int

    @property
    def subject(self) -> str:
        return f"episode {self.pictures.episode} of {self.pictures.name}"

    def __call__(self) -> tuple[PictureSummary, list[Remark]]:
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
        texts = (f"The video of {self.subject} disagrees with its metadata: {repair}." for repair in repairs)
        return summary, [warning("video_disagrees", text, features=[pictures.name]) for text in texts]


@dataclass
class Measurement:
    """The statistics of some features, and the summaries of pictures from which the cameras' were pooled."""

    features: dict[str, FeatureStats] = field(default_factory=dict)
    summaries: PictureSummaries = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)

    @property
    def stats(self) -> metadata.Stats:
        return {name: {key: one.tolist() for key, one in stats.whole.items()} for name, stats in self.features.items()}

    @property
    def sampled(self) -> dict[str, int]:
        return {name: stats.sampled_rows for name, stats in self.features.items() if stats.sampled_rows}

    @property
    def not_finite(self) -> dict[str, int]:
        return {name: int(stats.not_finite.sum()) for name, stats in self.features.items() if stats.not_finite.any()}


def measurable(dataset: Dataset) -> list[str]:
    return [name for name, feature in dataset.info.features.items() if feature.is_number or feature.is_picture]


def choose_features(info: Info, wanted: Sequence[str] | None) -> list[str]:
    valid = [
        name for name, one in info.features.items() if (one.is_number or one.is_picture) and name not in INDEX_COLUMNS
    ]
    if wanted is not None and not wanted:
        raise RobodataError(f"`features` is empty. Leave it out for all, or choose from: {some(valid, 40)}.")
    for name in wanted or ():
        if name not in valid:
            why = "gets no statistics of its own" if name in info.features else "is not a feature of this dataset"
            raise RobodataError(f"'{name}' {why}. {suggest(name, valid)}")
    return [name for name in valid if wanted is None or name in wanted]


def measure(
    dataset: Dataset,
    names: Sequence[str],
    options: StatsSettings,
    workers: Workers,
    known: PictureSummaries | None = None,
    progress: OnProgress | None = None,
    notes: StatsNotes | None = None,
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
        result.remarks += repairs
    numbers = [name for name in names if name not in cameras]
    notes = notes or StatsNotes()
    measured = measure_tables(dataset, numbers, options.quantiles, workers, notes, progress)
    for name in cameras:
        summaries = [result.summaries[name, episode.index] for episode in dataset.episodes]
        measured[name] = pool_pictures(summaries, lengths, options.quantiles, notes)
    result.features = {name: measured[name] for name in names}
    notes.tidy()
    if options.relative_actions and ACTION in numbers:
        (relative,) = workers.map(
            [RelativeTask(dataset.info, dataset.runs(), lengths, options.relative_actions)], light=True
        )
        # The episodes' own statistics stay absolute, as lerobot leaves them.
        result.features[ACTION] = replace(
            result.features[ACTION], whole=relative.whole, sampled_rows=relative.sampled_rows, is_merged=False
        )
        mask, feature = relative_joints(dataset.info, options.relative_actions), features[ACTION]
        absolute = some((feature.dimension(int(one)) for one in np.flatnonzero(~mask)), 20) or "none"
        size = options.relative_actions.chunk_size
        text = (
            f"has the statistics of relative actions (absolute joints: {absolute}). Train with "
            f"--policy.use_relative_actions=true --policy.chunk_size={size} "
            f"--policy.relative_exclude_joints={shlex.quote(json.dumps(options.relative_actions.absolute))}, "
            "and a policy that has them."
        )
        result.remarks.append(about(ACTION, notice("relative_actions", text, features=[ACTION])))
    for name, total in result.not_finite.items():
        episodes = some(np.flatnonzero(result.features[name].not_finite.any(axis=1)))
        text = f"'{name}' has {total:,} NaN or infinite values (episodes {episodes}), left out of its statistics."
        result.remarks.append(warning("not_finite", text, features=[name]))
    for name, rows in result.sampled.items():
        text = f"'{name}' is too large for exact quantiles, so they come from a seeded sample of {rows:,} rows."
        result.remarks.append(notice("sampled_quantiles", text, features=[name]))
    for name in (name for name, one in result.features.items() if one.is_merged and name not in BOOKKEEPING):
        text = (
            "has quantiles that were merged from those of its files, so each may be off by 0.05% of the values. "
            "`stats: {quantiles: exact}` sorts them all, at every append."
        )
        result.remarks.append(about(name, notice("merged_quantiles", text, features=[name])))
    return result


def write_stats(
    dataset: Dataset,
    target: Location,
    measurement: Measurement,
    kept: metadata.Stats,
    published: Published | None = None,
) -> dict[str, FileRecord]:
    """Writes the episode files and then stats.json, each atomically. `kept` are the entries not measured.

    An episode file that would come out as it is `published` is taken from there. Returns those files' records.
    """
    episodes, files = {name: stats.episodes for name, stats in measurement.features.items()}, {}
    for path in dataset.episode_files:
        table = metadata.with_episode_stats(read_table(dataset.root / path), episodes, dataset.numbers)
        content = metadata.table_digest(table)
        if published and published.is_intact(path) and (old := published.manifest.files[path]).content == content:
            link_or_copy(published.root, target, path)
            files[path] = old
        else:
            encoded = metadata.encode_table(table)
            (target / path).write_bytes(encoded)
            files[path] = FileRecord(len(encoded), "", Hasher(encoded).hexdigest(), content)
    metadata.write_json(target / metadata.STATS, kept | measurement.stats)
    return files


def summaries_in(records: Sequence[EpisodeRecord]) -> PictureSummaries:
    return {
        (feature or name, index): summary
        for index, record in enumerate(records)
        for name, part in record.parts.items()
        for feature, summary in part.pictures.items()
    }


def with_summaries(records: Sequence[EpisodeRecord], summaries: PictureSummaries) -> list[EpisodeRecord]:
    features = dict.fromkeys(name for name, _ in summaries)
    updated = []
    for index, record in enumerate(records):
        parts = record.parts
        for feature in features:
            name, key = (feature, "") if feature in parts else (TABLE, feature)
            summary, old = summaries.get((feature, index)), parts[name].pictures.get(key)
            if summary is not None and summary is not old:
                # Repeated frames are certain only before a lossy codec, so that finding outlives a new sample.
                summary = replace(summary, frozen=old.frozen) if old else summary
                parts = parts | {name: replace(parts[name], pictures=parts[name].pictures | {key: summary})}
        updated.append(record if parts is record.parts else replace(record, parts=parts))
    return updated
