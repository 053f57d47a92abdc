"""Measures a dataset's statistics a shard at a time, and pools the shards. Builds and `stats` both come here."""

import itertools
import json
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from robodata_pipelines.analysis.relative import check_relative, relative_actions, relative_joints, rows_of
from robodata_pipelines.dataset import metadata, number_stats, picture_stats
from robodata_pipelines.dataset.features import ACTION, BOOKKEEPING, INDEX_COLUMNS
from robodata_pipelines.dataset.masks import is_mask, masks_among, real_values
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.number_stats import Method, ShardStats, Spill, StatsArrays
from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.dataset.pictures import Pictures, sample_indices, thin
from robodata_pipelines.dataset.reader import Dataset, Rows, RowSpans, read_feature
from robodata_pipelines.dataset.tables import TableReader, read_table, to_numpy
from robodata_pipelines.errors import RobodataError, some, suggest
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.remarks import Remark, about, notice, warning
from robodata_pipelines.settings.sections import RelativeActions, StatsSettings
from robodata_pipelines.workers.tasks import Workers

MERGED_BEYOND_VALUES = 4_000_000
"""Up to here, sorting all of a feature's values again takes a fraction of a second."""
MERGED_DIMENSIONS = 256
"""For a wider feature, the sketches would take a good part of the memory that its values do."""
_LIGHT_VALUES = 20_000_000
_REVISION = 1
"""Raise it when the same data gives other packed bytes."""
_RELATIVE = "action/relative"
"""The relative actions are measured like a feature of this name, which no real one can have."""
PictureSummaries = dict[tuple[str, int], PictureSummary]
"""By feature, and the episode's position."""


@dataclass(frozen=True)
class MeasuredShard:
    """The statistics of each episode of a shard, by feature. `packed` is all that `Measurer.pool` needs of it."""

    episodes: dict[str, StatsArrays]
    pictures: PictureSummaries
    remarks: list[Remark]
    packed: bytes


@dataclass
class Measurement:
    """The statistics of some features of a whole dataset, and what was noticed on the way."""

    features: dict[str, StatsArrays] = field(default_factory=dict)
    episodes: dict[str, StatsArrays] = field(default_factory=dict)
    """Only from `measure`: the same for each episode, along a new first axis."""
    remarks: list[Remark] = field(default_factory=list)
    sampled: dict[str, int] = field(default_factory=dict)
    """The features whose quantiles come from a sample, and its rows."""
    not_finite: dict[str, int] = field(default_factory=dict)

    @property
    def stats(self) -> metadata.Stats:
        return {name: {key: row.tolist() for key, row in stats.items()} for name, stats in self.features.items()}


@dataclass(frozen=True)
class PictureTask:
    """Decodes `count` frames of one camera in one episode, and sums them up."""

    pictures: Pictures
    count: int

    @property
    def subject(self) -> str:
        return f"episode {self.pictures.episode} of {self.pictures.name}"

    def sample(self) -> tuple[list[Array], list[str]]:
        """The thinned frames, and what had to be repaired to find them."""
        pictures, repairs = self.pictures, list[str]()
        if span := pictures.span:
            sample, repairs = pictures.video().sample(span.start, span.stop, pictures.length, self.count)
        else:
            sample = [thin(picture) for picture in pictures.at(sample_indices(pictures.length, self.count))]
        if len({picture.shape for picture in sample}) > 1:
            raise RobodataError(f"The pictures in {self.subject} differ in size. Write the dataset again.")
        return sample, repairs

    def __call__(self) -> tuple[PictureSummary, list[Remark]]:
        pictures, (sample, repairs) = self.pictures, self.sample()
        summary = picture_stats.summarise(pictures.feature, sample, True, float(pictures.length / pictures.fps))
        texts = (f"The video of {self.subject} disagrees with its metadata: {repair}." for repair in repairs)
        return summary, [warning("video_disagrees", text, features=[pictures.name]) for text in texts]


@dataclass(frozen=True)
class _TableRows:
    """The numeric features in `methods`, in some episodes."""

    info: Info
    runs: RowSpans
    lengths: Sequence[int]
    numbers: Sequence[int]
    relative: RelativeActions | None
    methods: dict[str, Method]

    @property
    def subject(self) -> str:
        return some("the relative actions" if name == _RELATIVE else name for name in self.methods)

    @property
    def values(self) -> int:
        return sum(_values(self.info, name, self.relative, self.lengths) for name in self.methods)

    def blocks(self, name: str, loaded: dict[str, list[Array]]) -> Iterator[Array]:
        if name == _RELATIVE and self.relative:
            return relative_actions(lambda side: self.blocks(side, loaded), self.lengths, self.info, self.relative)
        features = self.info.features
        blocks = iter(loaded[name]) if name in loaded else read_feature(self.runs, name, features[name])
        return real_values(self.runs, name, features, blocks) if name in masks_among(features) else blocks


class _TableTask(_TableRows):
    """Measures a shard. Several features are read in one pass, and held in memory."""

    def __call__(self) -> dict[str, tuple[ShardStats, StatsArrays]]:
        loaded = {name: list[Array]() for name in self.methods if name != _RELATIVE and len(self.methods) > 1}
        for file, start, count in self.runs if loaded else ():
            with closing(TableReader(file, list(loaded))) as reader:
                for block, name in itertools.product(reader.read(start, count), loaded):
                    loaded[name].append(to_numpy(block[name], _shape(self.info, name), name))
        measured = {}
        for name, method in self.methods.items():
            blocks, shape = self.blocks(name, loaded), _shape(self.info, name)
            if name != _RELATIVE or not self.relative:
                real = _count_real(self.info, self.runs, self.lengths, name)
                measured[name] = number_stats.measure(blocks, shape, self.lengths, self.numbers, method, real)
            elif counts := [count for count in rows_of(self.lengths, self.relative.chunk_size).tolist() if count]:
                measured[name] = number_stats.measure(blocks, shape, counts, range(len(counts)), method)
        return measured


class _SortTask(_TableRows):
    """The quantiles of one feature, and the size of the sample if its rows were too many."""

    def __call__(self) -> tuple[Array, int]:
        (name,) = self.methods
        spill = Spill(self.values // math.prod(shape := _shape(self.info, name)), shape)
        for block in self.blocks(name, {}):
            spill.add(block)
        return spill.summarise("sorted")[0], spill.sampled_rows


def _count_real(info: Info, runs: RowSpans, lengths: Sequence[int], name: str) -> tuple[list[int], list[int]] | None:
    """For each episode: how many of its rows hold real values, and how many those are. None without a mask."""
    if not (mask := masks_among(info.features).get(name)):
        return None
    flags, rows, values = Rows(read_feature(runs, mask, info.features[mask])), [], []
    for is_real in map(flags.take_joined, lengths):
        rows.append(int(is_real.any(axis=1).sum()))
        values.append(int(is_real.sum()) * math.prod(_shape(info, name)) // is_real.shape[1])
    return rows, values


def _shape(info: Info, name: str) -> tuple[int, ...]:
    return info.features[ACTION if name == _RELATIVE else name].shape or (1,)


def _values(info: Info, name: str, relative: RelativeActions | None, lengths: Sequence[int]) -> int:
    rows = rows_of(lengths, relative.chunk_size).sum() if name == _RELATIVE and relative else sum(lengths)
    return int(rows) * math.prod(_shape(info, name))


class Measurer:
    """Measures these features. `lengths` and `shard_count` are those of the whole dataset, opened or not."""

    def __init__(
        self, info: Info, names: Sequence[str], options: StatsSettings, lengths: Sequence[int], shard_count: int
    ) -> None:
        self._info, self._names, self._options = info, names, options
        self._lengths, self._shard_count = lengths, shard_count
        numeric = [name for name in names if not info.features[name].is_picture]
        self._relative = options.relative_actions if ACTION in numeric else None
        self._methods = {name: self._method(name) for name in numeric + [_RELATIVE] * bool(self._relative)}

    def _method(self, name: str) -> Method:
        """The number of shards has no say, so a new shard leaves the others as they are."""
        if self._options.quantiles == "lerobot" and name != _RELATIVE:
            return "lerobot"
        if name == ACTION and self._relative:
            return "none"
        if _values(self._info, name, self._relative, self._lengths) <= MERGED_BEYOND_VALUES:
            return "counted"
        may_merge = self._options.quantiles != "exact" and _shape(self._info, name)[-1] <= MERGED_DIMENSIONS
        return "sketched" if may_merge else "sorted"

    def key(self) -> str:
        """A fingerprint of everything besides the data that shapes a shard's statistics."""
        features = [self._info.features[name] for name in self._names]
        forms = [(feature.dtype, feature.shape, feature.is_depth and feature.video_info) for feature in features]
        chunks = self._relative and (self._relative.model_dump(), self._info.features[ACTION].dimensions)
        return fingerprint(_REVISION, list(self._names), forms, self._options.method, self._methods, chunks)

    def measure(
        self,
        dataset: Dataset,
        shards: Sequence[range],
        workers: Workers,
        known: PictureSummaries | None = None,
        progress: OnProgress | None = None,
    ) -> list[MeasuredShard]:
        """`shards` are positions. `known` summaries stand in for decoding, if they have as many frames as are asked."""
        if self._relative:
            check_relative(dataset.info, self._relative, self._lengths)
        cameras = [name for name in self._names if name not in self._methods]
        summaries, repairs, decoding = dict(known or {}), dict[tuple[str, int], list[Remark]](), {}
        for position, name in itertools.product(itertools.chain(*shards), cameras):
            episode, count = dataset.episodes[position], self._options.video_frames_per_episode
            if getattr(summaries.get((name, position)), "frames", 0) != min(count, episode.length):
                decoding[name, position] = PictureTask(Pictures.of(dataset, name, episode), count)
        meter = Meter(progress, "Sampling pictures", [1] * len(decoding))
        for key, answer in zip(decoding, workers.map(list(decoding.values()), meter), strict=True):
            summaries[key], repairs[key] = answer
        tasks = [list(self._table_tasks(dataset, shard)) for shard in shards]
        sizes, results = [task.values for task in itertools.chain(*tasks)], []
        meter = Meter(progress, "Measuring tables", sizes)
        answers = iter(workers.map(list(itertools.chain(*tasks)), meter, light=sum(sizes) < _LIGHT_VALUES))
        for shard, shard_tasks in zip(shards, tasks, strict=True):
            measured = {name: pair for _ in shard_tasks for name, pair in next(answers).items()}
            for name in cameras:
                sampled, episodes = [summaries[name, at] for at in shard], dataset.episodes[shard.start : shard.stop]
                real = _count_real(dataset.info, dataset.runs(shard), [each.length for each in episodes], name)
                is_real = np.array(real[0] if real else [1] * len(shard)) > 0
                measured[name] = picture_stats.measure(sampled, episodes, self._options.quantiles, is_real)
            pictures = {(name, position): summaries[name, position] for position in shard for name in cameras}
            remarks = [remark for key in pictures for remark in repairs.get(key, ())]
            packed = number_stats.pack({name: measured[name][0] for name in sorted(measured)})
            results.append(MeasuredShard({name: measured[name][1] for name in self._names}, pictures, remarks, packed))
        return results

    def _table_tasks(self, dataset: Dataset, shard: range) -> Iterator[_TableTask]:
        """One for as many of the smallest features as fit in memory together, and one for each of the others."""
        lengths, numbers = [dataset.episodes[at].length for at in shard], dataset.numbers[shard.start : shard.stop]
        sizes = {name: _values(dataset.info, name, None, lengths) for name in self._methods}
        names = sorted(sizes, key=sizes.__getitem__)
        small = sum(total <= 2 * MERGED_BEYOND_VALUES for total in itertools.accumulate(sorted(sizes.values())))
        for group in filter(None, [names[:small], *([name] for name in names[small:])]):
            methods = {name: self._methods[name] for name in group}
            if self._shard_count > 1:
                methods |= {name: "none" for name in group if methods[name] == "sorted"}
            yield _TableTask(dataset.info, dataset.runs(shard), lengths, numbers, self._relative, methods)

    def pool(self, packed: Sequence[bytes], all_rows: Callable[[], RowSpans], workers: Workers) -> Measurement:
        """The whole dataset's statistics. It reads `all_rows` only for a large feature that may not be merged."""
        shards, relative = list(map(number_stats.unpack, packed)), self._relative
        # The episodes' own statistics stay absolute, as lerobot leaves them.
        sources = {name: _RELATIVE if name == ACTION and relative else name for name in self._names}
        parts = {source: [shard[source] for shard in shards if source in shard] for source in sources.values()}
        unsorted = [name for name in parts if self._methods.get(name) == "sorted"]
        unsorted = [name for name in unsorted if len(parts[name]) > 1 or not parts[name][0].levels.size]
        runs = all_rows() if unsorted else []
        tasks = [_SortTask(self._info, runs, self._lengths, (), relative, {name: "sorted"}) for name in unsorted]
        is_light = sum(task.values for task in tasks) < _LIGHT_VALUES
        sampled = {name: sum(part.sampled_rows for part in parts[name]) for name in parts}
        for name, (levels, rows) in zip(unsorted, workers.map(tasks, light=is_light), strict=True):
            parts[name], sampled[name] = [replace(part, levels=levels) for part in parts[name]], rows
        result = Measurement({name: number_stats.pool(parts[sources[name]]) for name in sources})
        if relative:
            result.remarks.append(_about_relative(self._info, relative))
        for name in sources:
            episodes, counts = np.concatenate([shard[name].not_finite for shard in shards]).T
            if total := int(counts.sum()):
                result.not_finite[name], where = total, some(episodes)
                text = f"'{name}' has {total:,} NaN or infinite values (episodes {where}), left out of its statistics."
                result.remarks.append(warning("not_finite", text, features=[name]))
        result.sampled = {name: sampled[source] for name, source in sources.items() if sampled[source]}
        for name, rows in result.sampled.items():
            text = f"'{name}' is too large for exact quantiles, so they come from a seeded sample of {rows:,} rows."
            result.remarks.append(notice("sampled_quantiles", text, features=[name]))
        for name, source in sources.items():
            if self._methods.get(source) == "sketched" and len(parts[source]) > 1 and name not in BOOKKEEPING:
                text = (
                    "has quantiles that were merged from those of its files, so each may be off by 0.05% of the "
                    "values. `stats: {quantiles: exact}` sorts them all, at every append."
                )
                result.remarks.append(about(name, notice("merged_quantiles", text, features=[name])))
        return result


def measurable(info: Info) -> list[str]:
    """Not the masks: lerobot takes any name with "image" in it for a camera's, and refuses other statistics for it."""
    features = info.features.items()
    return [name for name, feature in features if (feature.is_number or feature.is_picture) and not is_mask(feature)]


def choose_features(info: Info, wanted: Sequence[str] | None) -> list[str]:
    valid = [name for name in measurable(info) if name not in INDEX_COLUMNS]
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
) -> Measurement:
    """Of a whole dataset from any writer."""
    ranges = list(_shards_of(dataset))
    measurer = Measurer(dataset.info, names, options, [episode.length for episode in dataset.episodes], len(ranges))
    shards = measurer.measure(dataset, ranges, workers, known, progress)
    pooled = measurer.pool([shard.packed for shard in shards], dataset.runs, workers)
    for name, stats in pooled.features.items():
        pooled.episodes[name] = {key: np.concatenate([shard.episodes[name][key] for shard in shards]) for key in stats}
    return replace(pooled, remarks=[remark for shard in shards for remark in shard.remarks] + pooled.remarks)


def _shards_of(dataset: Dataset) -> Iterator[range]:
    """A build's own shards, so that the values equal the build's. Another writer's small files go together."""
    width = sum(math.prod(feature.shape) for feature in dataset.info.features.values() if feature.is_number)
    files = [list(episodes) for _, episodes in itertools.groupby(dataset.episodes, lambda episode: episode.data_file)]
    first = values = 0
    for episodes in files:
        stop, values = episodes[-1].index + 1, values + width * sum(episode.length for episode in episodes)
        is_full = values >= MERGED_BEYOND_VALUES or stop - first >= metadata.EPISODES_PER_FILE
        if is_full or len(files) == len(dataset.episode_files) or episodes is files[-1]:
            yield range(first, stop)
            first, values = stop, 0


def _about_relative(info: Info, options: RelativeActions) -> Remark:
    places = np.flatnonzero(~relative_joints(info, options)).tolist()
    absolute = some(map(info.features[ACTION].dimension, places), 20) or "none"
    text = (
        f"has the statistics of relative actions (absolute joints: {absolute}). Train with "
        f"--policy.use_relative_actions=true --policy.chunk_size={options.chunk_size} "
        f"--policy.relative_exclude_joints={shlex.quote(json.dumps(options.absolute))}, and a policy that has them."
    )
    return about(ACTION, notice("relative_actions", text, features=[ACTION]))


def write_stats(dataset: Dataset, measurement: Measurement, kept: metadata.Stats) -> None:
    """Replaces the episode files and then stats.json, each atomically. `kept` are the entries not measured."""
    for file in (dataset.root / path for path in dataset.episode_files):
        metadata.write_table(file, metadata.with_episode_stats(read_table(file), measurement.episodes, dataset.numbers))
    metadata.write_json(dataset.root / metadata.STATS, kept | measurement.stats)
