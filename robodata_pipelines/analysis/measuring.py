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
from robodata_pipelines.dataset import metadata, picture_stats, shard_stats, table_stats
from robodata_pipelines.dataset.features import ACTION, BOOKKEEPING, INDEX_COLUMNS
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.dataset.pictures import Pictures
from robodata_pipelines.dataset.quantiles import Spill
from robodata_pipelines.dataset.reader import Dataset, RowSpans, read_feature
from robodata_pipelines.dataset.shard_stats import ShardStats, Statistics
from robodata_pipelines.dataset.table_stats import Method
from robodata_pipelines.dataset.tables import TableReader, read_table, to_numpy
from robodata_pipelines.dataset.video_reader import sample_indices, thin
from robodata_pipelines.errors import RobodataError, some, suggest
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.remarks import Remark, about, notice, warning
from robodata_pipelines.settings.options import RelativeActions, StatsSettings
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
class Totals:
    """The lengths of all episodes of a dataset, opened or not, and its number of shards."""

    lengths: Sequence[int]
    shards: int


@dataclass(frozen=True)
class MeasuredShard:
    """The statistics of each episode of a shard, by feature. `packed` is all that `pool_shards` needs of it."""

    episodes: dict[str, Statistics]
    pictures: PictureSummaries
    remarks: list[Remark]
    packed: bytes


@dataclass(frozen=True)
class FeatureStats:
    """One feature's statistics for the whole dataset and, from `measure`, with the episodes along a new first axis."""

    whole: Statistics
    episodes: Statistics


@dataclass
class Measurement:
    """The statistics of some features, and the summaries of pictures from which the cameras' were pooled."""

    features: dict[str, FeatureStats] = field(default_factory=dict)
    summaries: PictureSummaries = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)
    sampled: dict[str, int] = field(default_factory=dict)
    """The features whose quantiles come from a sample, and its rows."""
    not_finite: dict[str, int] = field(default_factory=dict)

    @property
    def stats(self) -> metadata.Stats:
        return {name: {key: row.tolist() for key, row in stats.whole.items()} for name, stats in self.features.items()}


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
        if span := pictures.span:
            sample, repairs = pictures.video().sample(span.start, span.stop, pictures.length, self.count)
        else:
            sample = [thin(picture) for picture in pictures.at(sample_indices(pictures.length, self.count))]
        if len({picture.shape for picture in sample}) > 1:
            raise RobodataError(f"The pictures in {self.subject} differ in size. Write the dataset again.")
        summary = picture_stats.summarise(pictures.feature, sample, decoded=True)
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
        return iter(loaded[name]) if name in loaded else read_feature(self.runs, name, self.info.features[name])


class _TableTask(_TableRows):
    """Measures a shard. Several features are read in one pass, and held in memory."""

    def __call__(self) -> dict[str, tuple[ShardStats, Statistics]]:
        loaded = {name: list[Array]() for name in self.methods if name != _RELATIVE and len(self.methods) > 1}
        for file, start, count in self.runs if loaded else ():
            with closing(TableReader(file, list(loaded))) as reader:
                for block, name in itertools.product(reader.read(start, count), loaded):
                    loaded[name].append(to_numpy(block[name], _shape(self.info, name), name))
        measured = {}
        for name, method in self.methods.items():
            blocks, shape = self.blocks(name, loaded), _shape(self.info, name)
            if name != _RELATIVE or not self.relative:
                measured[name] = table_stats.measure(blocks, shape, self.lengths, self.numbers, method)
            elif counts := [count for count in rows_of(self.lengths, self.relative.chunk_size).tolist() if count]:
                measured[name] = table_stats.measure(blocks, shape, counts, range(len(counts)), method)
        return measured


class _SortTask(_TableRows):
    """The quantiles of one feature, and the size of the sample if its rows were too many."""

    def __call__(self) -> tuple[Array, int]:
        (name,) = self.methods
        spill = Spill(self.values // math.prod(shape := _shape(self.info, name)), shape)
        for block in self.blocks(name, {}):
            spill.add(block)
        return spill.summarise("sorted")[0], spill.sampled_rows


def _shape(info: Info, name: str) -> tuple[int, ...]:
    return info.features[ACTION if name == _RELATIVE else name].shape or (1,)


def _values(info: Info, name: str, relative: RelativeActions | None, lengths: Sequence[int]) -> int:
    rows = rows_of(lengths, relative.chunk_size).sum() if name == _RELATIVE and relative else sum(lengths)
    return int(rows) * math.prod(_shape(info, name))


def _methods(info: Info, names: Sequence[str], options: StatsSettings, totals: Totals) -> dict[str, Method]:
    """For each numeric feature. The number of shards has no say, so a new shard leaves the others as they are."""
    numeric, methods = [name for name in names if not info.features[name].is_picture], dict[str, Method]()
    relative = options.relative_actions if ACTION in numeric else None
    for name in numeric + [_RELATIVE] * bool(relative):
        if options.quantiles == "lerobot" and name != _RELATIVE:
            methods[name] = "lerobot"
        elif name == ACTION and relative:
            methods[name] = "none"
        elif _values(info, name, relative, totals.lengths) <= MERGED_BEYOND_VALUES:
            methods[name] = "counted"
        elif options.quantiles != "exact" and _shape(info, name)[-1] <= MERGED_DIMENSIONS:
            methods[name] = "sketched"
        else:
            methods[name] = "sorted"
    return methods


def method_key(info: Info, names: Sequence[str], options: StatsSettings, totals: Totals) -> str:
    """A fingerprint of everything besides the data that shapes a shard's statistics."""
    features, methods = [info.features[name] for name in names], _methods(info, names, options, totals)
    forms = [(feature.dtype, feature.shape, feature.is_depth and feature.video_info) for feature in features]
    relative = options.relative_actions if _RELATIVE in methods else None
    chunks = relative and (relative.model_dump(), info.features[ACTION].dimensions)
    return fingerprint(_REVISION, list(names), forms, options.method, methods, chunks)


def measurable(info: Info) -> list[str]:
    return [name for name, feature in info.features.items() if feature.is_number or feature.is_picture]


def choose_features(info: Info, wanted: Sequence[str] | None) -> list[str]:
    valid = [name for name, feature in info.features.items() if feature.is_number or feature.is_picture]
    valid = [name for name in valid if name not in INDEX_COLUMNS]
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
    totals = Totals([episode.length for episode in dataset.episodes], len(ranges))
    shards = measure_shards(dataset, ranges, names, options, totals, workers, known, progress)
    packed = [shard.packed for shard in shards]
    pooled = pool_shards(packed, dataset.info, names, options, totals, dataset.runs, workers)
    for name, stats in pooled.features.items():
        for key in stats.whole:
            stats.episodes[key] = np.concatenate([shard.episodes[name][key] for shard in shards])
    summaries = (known or {}) | {key: summary for shard in shards for key, summary in shard.pictures.items()}
    repairs = [remark for shard in shards for remark in shard.remarks]
    return replace(pooled, summaries=summaries, remarks=repairs + pooled.remarks)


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


def measure_shards(
    dataset: Dataset,
    shards: Sequence[range],
    names: Sequence[str],
    options: StatsSettings,
    totals: Totals,
    workers: Workers,
    known: PictureSummaries | None = None,
    progress: OnProgress | None = None,
) -> list[MeasuredShard]:
    """`shards` are positions. `known` summaries stand in for decoding, if they are of as many frames as are asked."""
    methods, relative = _methods(dataset.info, names, options, totals), options.relative_actions
    if relative and _RELATIVE in methods:
        check_relative(dataset.info, relative, totals.lengths)
    if totals.shards > 1:
        methods |= {name: "none" for name, method in methods.items() if method == "sorted"}
    cameras, count = [name for name in names if name not in methods], options.video_frames_per_episode
    summaries, repairs, decoding = dict(known or {}), dict[tuple[str, int], list[Remark]](), {}
    for position, name in itertools.product(itertools.chain(*shards), cameras):
        episode = dataset.episodes[position]
        if getattr(summaries.get((name, position)), "frames", 0) != min(count, episode.length):
            decoding[name, position] = PictureTask(Pictures.of(dataset, name, episode), count)
    meter = Meter(progress, "Sampling pictures", [1] * len(decoding))
    for key, answer in zip(decoding, workers.map(list(decoding.values()), meter), strict=True):
        summaries[key], repairs[key] = answer
    tasks = [list(_table_tasks(dataset, shard, methods, relative)) for shard in shards]
    sizes, results = [task.values for task in itertools.chain(*tasks)], []
    meter = Meter(progress, "Measuring tables", sizes)
    answers = iter(workers.map(list(itertools.chain(*tasks)), meter, light=sum(sizes) < _LIGHT_VALUES))
    for shard, shard_tasks in zip(shards, tasks, strict=True):
        measured = {name: pair for _ in shard_tasks for name, pair in next(answers).items()}
        for name in cameras:
            sampled = [summaries[name, position] for position in shard]
            measured[name] = picture_stats.measure(
                sampled, dataset.episodes[shard.start : shard.stop], options.quantiles
            )
        pictures = {(name, position): summaries[name, position] for position in shard for name in cameras}
        remarks = [remark for key in pictures for remark in repairs.get(key, ())]
        packed = shard_stats.pack({name: measured[name][0] for name in sorted(measured)})
        results.append(MeasuredShard({name: measured[name][1] for name in names}, pictures, remarks, packed))
    return results


def _table_tasks(
    dataset: Dataset, shard: range, methods: dict[str, Method], relative: RelativeActions | None
) -> Iterator[_TableTask]:
    """One for as many of the smallest features as fit in memory together, and one for each of the others."""
    lengths, numbers = [dataset.episodes[place].length for place in shard], dataset.numbers[shard.start : shard.stop]
    sizes = {name: _values(dataset.info, name, None, lengths) for name in methods}
    names = sorted(sizes, key=sizes.__getitem__)
    small = sum(total <= 2 * MERGED_BEYOND_VALUES for total in itertools.accumulate(map(sizes.__getitem__, names)))
    for group in filter(None, [names[:small], *([name] for name in names[small:])]):
        chosen = {name: methods[name] for name in group}
        yield _TableTask(dataset.info, dataset.runs(shard), lengths, numbers, relative, chosen)


def pool_shards(
    packed: Sequence[bytes],
    info: Info,
    names: Sequence[str],
    options: StatsSettings,
    totals: Totals,
    all_rows: Callable[[], RowSpans],
    workers: Workers,
) -> Measurement:
    """The whole dataset's statistics. It reads `all_rows` only for a large feature that may not be merged."""
    shards, methods = list(map(shard_stats.unpack, packed)), _methods(info, names, options, totals)
    # The episodes' own statistics stay absolute, as lerobot leaves them.
    sources = {name: _RELATIVE if name == ACTION and _RELATIVE in methods else name for name in names}
    parts = {source: [shard[source] for shard in shards if source in shard] for source in sources.values()}
    unsorted = [name for name in parts if methods.get(name) == "sorted"]
    unsorted = [name for name in unsorted if len(parts[name]) > 1 or not parts[name][0].levels.size]
    runs, relative = all_rows() if unsorted else [], options.relative_actions
    tasks = [_SortTask(info, runs, totals.lengths, (), relative, {name: "sorted"}) for name in unsorted]
    is_light = sum(task.values for task in tasks) < _LIGHT_VALUES
    sampled = {name: sum(part.sampled_rows for part in parts[name]) for name in parts}
    for name, (levels, rows) in zip(unsorted, workers.map(tasks, light=is_light), strict=True):
        parts[name], sampled[name] = [replace(part, levels=levels) for part in parts[name]], rows
    result = Measurement({name: FeatureStats(shard_stats.pool(parts[sources[name]]), {}) for name in names})
    if relative and _RELATIVE in methods:
        result.remarks.append(_about_relative(info, relative))
    for name in names:
        episodes, counts = np.concatenate([shard[name].not_finite for shard in shards]).T
        if total := int(counts.sum()):
            result.not_finite[name] = total
            where = some(episodes)
            text = f"'{name}' has {total:,} NaN or infinite values (episodes {where}), left out of its statistics."
            result.remarks.append(warning("not_finite", text, features=[name]))
    for name, source in sources.items():
        if rows := sampled[source]:
            result.sampled[name] = rows
            text = f"'{name}' is too large for exact quantiles, so they come from a seeded sample of {rows:,} rows."
            result.remarks.append(notice("sampled_quantiles", text, features=[name]))
    for name, source in sources.items():
        if methods.get(source) == "sketched" and len(parts[source]) > 1 and name not in BOOKKEEPING:
            text = (
                "has quantiles that were merged from those of its files, so each may be off by 0.05% of the values. "
                "`stats: {quantiles: exact}` sorts them all, at every append."
            )
            result.remarks.append(about(name, notice("merged_quantiles", text, features=[name])))
    return result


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
    episodes = {name: stats.episodes for name, stats in measurement.features.items()}
    for file in (dataset.root / path for path in dataset.episode_files):
        metadata.write_table(file, metadata.with_episode_stats(read_table(file), episodes, dataset.numbers))
    metadata.write_json(dataset.root / metadata.STATS, kept | measurement.stats)
