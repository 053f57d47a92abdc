"""Moments and quantiles of numbers, in bounded memory: for each episode, for a shard, and pooled over shards."""

import itertools
import json
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Literal, Self

import numpy as np

from robodata_pipelines.dataset.reader import Rows
from robodata_pipelines.pixels import Array

QUANTILES = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}
LEVELS = np.array(list(QUANTILES.values()))
EXACT_PER_DIMENSION = 20_000_000
_EXACT_VALUES = 1_000_000_000
_SAMPLED_VALUES = 16_000_000
SKETCH_POINTS = 2000
"""A merged quantile is off by at most one part in this many of the values, however many sketches are merged."""
_BINS = 5000
_IN_MEMORY = 16 << 20
Distribution = tuple[Array, Array]
"""Sorted values, and how many each stands for. Without weights: the first and last of some consecutive integers."""
StatsArrays = dict[str, Array]
"""Minimum, maximum, mean, std, count and quantiles, by the names that stats.json gives them."""
BATCH_VALUES = 500_000
_Batch = tuple["Moments", Array]
Method = Literal["counted", "sketched", "sorted", "lerobot", "none"]
"""What a shard keeps for the dataset's quantiles: its distinct values, a sketch of them, only its own quantiles, the
average of its episodes' as in lerobot, or nothing."""


def exact_quantiles(ordered: Array, starts: Array, counts: Array) -> Array:
    """numpy's linear quantiles of sorted runs in each row of `ordered`, as (quantile, row, run)."""
    places = LEVELS[:, None, None] * np.maximum(counts - 1, 0)
    rows = np.arange(len(ordered))[:, None]
    below, above = (ordered[rows, starts + end(places).astype(int)].astype(np.float64) for end in (np.floor, np.ceil))
    return np.asarray(np.where(counts > 0, below + (above - below) * (places % 1), 0))


def weighted_quantiles(values: Array, weights: Array) -> Array:
    """Quantiles of sorted values that occur `weights` times. Equal to numpy's where the weights are whole."""
    if not len(values):
        return np.zeros(len(LEVELS))
    running = np.cumsum(weights, dtype=np.float64)
    places = LEVELS * max(running[-1] - 1, 0)
    below, above = (
        values[np.minimum(np.searchsorted(running, end(places), side="right"), len(values) - 1)].astype(np.float64)
        for end in (np.floor, np.ceil)
    )
    return np.asarray(below + (above - below) * (places % 1))


def _counted(ordered: Array) -> Distribution:
    """The distinct values among sorted ones."""
    is_new = np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]
    is_integer = ordered.dtype.kind in "iu" and len(ordered) > 2
    if is_integer and is_new.all() and int(ordered[-1]) - int(ordered[0]) == len(ordered) - 1:
        return ordered[[0, -1]], np.empty(0, np.uint8)
    return ordered[is_new], np.diff(np.flatnonzero(is_new), append=len(ordered))


def _sketch(ordered: Array) -> Distribution:
    """Cuts sorted values into equal shares, and keeps the middle value of each."""
    bounds = np.unique(np.arange(SKETCH_POINTS + 1) * len(ordered) // SKETCH_POINTS)
    return ordered[(bounds[:-1] + bounds[1:]) // 2], np.diff(bounds)


def merged_quantiles(parts: Sequence[Distribution]) -> Array:
    """The quantiles of several distributions together."""
    ranges = [range(int(ends[0]), int(ends[1]) + 1) for ends, weights in parts if len(ends) > len(weights)]
    if len(ranges) == len(parts) and all(a.stop == b.start for a, b in itertools.pairwise(ranges)):
        return np.asarray(ranges[0].start + LEVELS * (ranges[-1][-1] - ranges[0].start))
    listed = [(values, weights) for values, weights in parts if len(values) == len(weights)]
    listed += [(np.arange(run.start, run.stop), np.ones(len(run), np.uint8)) for run in ranges]
    values, weights = (np.concatenate(arrays) for arrays in zip(*listed, strict=True))
    order = np.argsort(values)
    return weighted_quantiles(values[order], weights[order])


def lerobot_quantiles(ordered: Array, weights: Array | None = None) -> Array:
    """What lerobot 0.4.4 gives for one episode's sorted values. The bins follow the values' own precision."""
    running = np.arange(len(ordered) + 1) if weights is None else np.concatenate([[0], np.cumsum(weights)])
    if running[-1] < 2:
        return np.full(len(LEVELS), float(ordered[0]) if len(ordered) else 0.0)
    edges = np.linspace(ordered[0] - 1e-10, ordered[-1] + 1e-10, _BINS + 1)
    under = running[np.searchsorted(ordered, edges)]
    under[-1] = running[-1]
    targets = LEVELS * running[-1]
    bins = np.searchsorted(under[1:], targets)
    inside = (targets - under[bins]) / np.maximum(under[bins + 1] - under[bins], 1)
    # lerobot does not interpolate in the first bin.
    return np.asarray(np.where(bins == 0, edges[0], edges[bins] + inside * (edges[bins + 1] - edges[bins])))


class Spill:
    """Keeps rows in a temporary file, to sort one dimension at a time. Beyond a limit it keeps a seeded sample."""

    def __init__(self, rows: int, shape: tuple[int, ...]) -> None:
        width = math.prod(shape)
        most = min(EXACT_PER_DIMENSION // math.prod(shape[:-1]), _EXACT_VALUES // width)
        self.sample = None
        if rows > max(most, 1):
            size = max(1, min(most, _SAMPLED_VALUES // (4 if width == 1 else width)))
            self.sample = np.unique(np.random.default_rng(0).integers(0, rows, size))
        self.sampled_rows = 0 if self.sample is None else len(self.sample)
        self._dimensions, self._seen = shape[-1], 0
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (closed by `_sorted_dimensions`)
        self._blocks: list[tuple[int, int, np.dtype[np.generic]]] = []

    def add(self, block: Array) -> Array:
        """Hands the block on."""
        rows, first, self._seen = block, self._seen, self._seen + len(block)
        if self.sample is not None:
            low, high = np.searchsorted(self.sample, (first, self._seen))
            rows = rows[self.sample[low:high] - first]
        if len(rows):
            columns = np.ascontiguousarray(rows.reshape(-1, self._dimensions).T)
            self._blocks.append((self._file.tell(), columns.shape[1], columns.dtype))
            self._file.write(columns.view(np.uint8).data)
        return block

    @np.errstate(over="ignore", invalid="ignore")
    def summarise(self, method: str) -> tuple[Array, list[Distribution]]:
        """The quantiles as (quantile, dimension, 1), and each dimension's distribution if `method` keeps one."""
        levels, distributions = [], []
        for values in self._sorted_dimensions():
            if method == "lerobot" or not len(values):
                levels.append(lerobot_quantiles(values))
            else:
                levels.append(exact_quantiles(values[None], np.array([0]), np.array([[len(values)]])).ravel())
            if method in ("counted", "sketched"):
                points, weights = _sketch(values) if method == "sketched" or self.sampled_rows else _counted(values)
                weights = weights.astype(np.min_scalar_type(weights.max(initial=0)))
                share = self._seen / self.sampled_rows if self.sampled_rows else 1
                distributions.append((points, weights * share))
        return np.array(levels, np.float64).T[:, :, None], distributions

    def _sorted_dimensions(self) -> Iterator[Array]:
        """Each dimension's finite values, sorted. Each array is reused for the next."""
        dtype = np.result_type(*{dtype for _, _, dtype in self._blocks})
        values = np.empty(sum(count for _, count, _ in self._blocks), dtype)
        with self._file:
            for dimension in range(self._dimensions):
                filled = 0
                for offset, count, stored in self._blocks:
                    self._file.seek(offset + dimension * count * stored.itemsize)
                    block = np.frombuffer(self._file.read(count * stored.itemsize), stored)
                    block = block[np.isfinite(block)]
                    values[filled : filled + len(block)] = block
                    filled += len(block)
                values[:filled].sort()
                yield values[:filled]


@dataclass(frozen=True)
class Moments:
    """Of the finite values in several runs. Every field is (dimension, run)."""

    count: Array
    mean: Array
    remainder: Array
    """What float64 cannot hold of the mean. For values like epoch seconds it matters when runs are pooled."""
    squares: Array
    """The sum of squared distances from the mean, which unlike a sum of squares does not cancel."""
    low: Array
    high: Array

    @classmethod
    def of(cls, columns: Array, starts: Array) -> Self:
        """`columns` is (dimension, value), with NaN for what is left out."""
        missing = np.isnan(columns)
        sizes = np.diff(starts, append=columns.shape[1])
        count = sizes - np.add.reduceat(missing, starts, axis=1, dtype=np.int64)
        divisor = np.maximum(count, 1)
        centred = columns.astype(np.float64)
        centred[missing] = 0
        rough = np.add.reduceat(centred, starts, axis=1) / divisor
        centred -= np.repeat(rough, sizes, axis=1)
        centred[missing] = 0
        error = np.add.reduceat(centred, starts, axis=1) / divisor
        mean = rough + error
        squares = np.add.reduceat(np.square(centred, out=centred), starts, axis=1) - count * error**2
        low, high = (end.reduceat(columns, starts, axis=1).astype(np.float64) for end in (np.fmin, np.fmax))
        return cls(count, mean, error - (mean - rough), np.maximum(squares, 0), low, high)

    @classmethod
    def joined(cls, parts: Sequence["Moments"]) -> Self:
        return cls(*(np.concatenate([getattr(part, key.name) for part in parts], axis=1) for key in fields(cls)))

    def pooled(self, weights: Array | float = 1) -> Self:
        """All runs as one."""
        counts = self.count * weights
        count = counts.sum(axis=1, keepdims=True)
        base = np.take_along_axis(self.mean, counts.argmax(axis=1, keepdims=True), axis=1)
        offsets = self.mean - base + self.remainder
        offset = (offsets * counts).sum(axis=1, keepdims=True) / np.maximum(count, 1)
        mean = base + offset
        squares = (self.squares * weights + (offsets - offset) ** 2 * counts).sum(axis=1, keepdims=True)
        low, high = np.fmin.reduce(self.low, axis=1, keepdims=True), np.fmax.reduce(self.high, axis=1, keepdims=True)
        return type(self)(count, mean, offset - (mean - base), squares, low, high)

    def statistics(self, levels: Array, frames: Sequence[int]) -> StatsArrays:
        """In the order of stats.json, each (run, dimension). What has no finite value is 0, to stay valid JSON."""
        std = np.sqrt(self.squares / np.maximum(self.count, 1))
        statistics = {"min": self.low, "max": self.high, "mean": self.mean, "std": std, "count": np.array([frames])}
        statistics |= zip(QUANTILES, levels, strict=True)
        return {name: np.nan_to_num(values.T) for name, values in statistics.items()}


@dataclass(frozen=True)
class ShardStats:
    """One feature in one shard, in a form that pools without its rows."""

    moments: Moments
    count: int
    levels: Array
    """The shard's own quantiles, as (quantile, dimension, 1). Empty if they were not taken."""
    not_finite: Array
    """For each episode with NaN or infinity: its number, and how many such values it has."""
    level_weights: Array = field(default_factory=lambda: np.empty(0))
    """Only for lerobot's quantiles, which are an average: the weight of `levels` in it, as (dimension, 1)."""
    distributions: Sequence[Distribution] = ()
    """One for each dimension, or none."""
    sampled_rows: int = 0
    """The size of the sample behind the quantiles, if they come from one."""
    picture_scale: int = 0
    """What a camera's values are divided by."""


def not_finite_episodes(numbers: Sequence[int], counts: Array) -> Array:
    return np.stack([np.asarray(numbers), counts], axis=1)[counts > 0]


def as_pictures(statistics: StatsArrays, scale: int) -> StatsArrays:
    return {key: values if key == "count" else values[..., None, None] / scale for key, values in statistics.items()}


def average_levels(levels: Array, weights: Array) -> Array:
    """lerobot's quantiles of several runs, from each one's as (quantile, dimension, run)."""
    total = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return np.asarray((levels * weights).sum(axis=2, keepdims=True) / total)


@np.errstate(over="ignore", invalid="ignore")
def pool(shards: Sequence[ShardStats]) -> StatsArrays:
    """Shards that keep nothing to merge quantiles from must each have the whole dataset's as their `levels`."""
    if len(shards) == 1 or not (shards[0].distributions or shards[0].level_weights.size):
        levels = shards[0].levels
    elif shards[0].level_weights.size:
        weights = np.hstack([shard.level_weights for shard in shards])
        levels = average_levels(np.concatenate([shard.levels for shard in shards], axis=2), weights)
    else:
        dimensions = zip(*(shard.distributions for shard in shards), strict=True)
        levels = np.array([merged_quantiles(distributions) for distributions in dimensions]).T[:, :, None]
    moments = Moments.joined([shard.moments for shard in shards]).pooled()
    statistics = moments.statistics(levels, [sum(shard.count for shard in shards)])
    if scale := shards[0].picture_scale:
        statistics = as_pictures(statistics, scale)
    return {key: values[0] for key, values in statistics.items()}


def pack(features: Mapping[str, ShardStats]) -> bytes:
    """A line of JSON with each feature's numbers and the layout of its arrays, and then those arrays."""
    header, arrays = {}, []
    for name, shard in features.items():
        parts = [np.array(list(vars(shard.moments).values())), shard.levels, shard.not_finite, shard.level_weights]
        parts += [array for distribution in shard.distributions for array in distribution]
        layout = [(part.dtype.str, part.shape) for part in parts]
        header[name] = shard.count, shard.sampled_rows, shard.picture_scale, layout
        arrays += parts
    return b"".join([json.dumps(header).encode(), b"\n", *(array.tobytes() for array in arrays)])


def unpack(packed: bytes) -> dict[str, ShardStats]:
    """The arrays share the memory of `packed`."""
    offset, features = packed.index(b"\n") + 1, {}
    for name, (count, sampled_rows, scale, layout) in json.loads(packed[:offset]).items():
        parts = []
        for dtype, shape in layout:
            parts.append(np.frombuffer(packed, dtype, math.prod(shape), offset).reshape(shape))
            offset += parts[-1].nbytes
        moments, levels, not_finite, weights, *rest = parts
        pairs = list(zip(rest[::2], rest[1::2], strict=True))
        features[name] = ShardStats(Moments(*moments), count, levels, not_finite, weights, pairs, sampled_rows, scale)
    return features


@np.errstate(over="ignore", invalid="ignore")
def measure(
    blocks: Iterator[Array],
    shape: tuple[int, ...],
    lengths: Sequence[int],
    numbers: Sequence[int],
    method: Method,
    real: tuple[Sequence[int], Sequence[int]] | None = None,
) -> tuple[ShardStats, StatsArrays]:
    """For a shard and each episode, in one pass and bounded memory. As in lerobot, [N, 3] gives three values.

    Where filled values come as NaN, `real` counts each episode's rows that have other values, and those values.
    """
    frames, values = real or (lengths, np.multiply(lengths, math.prod(shape)))
    count, like_lerobot = sum(lengths), method == "lerobot"
    spill = None if method in ("lerobot", "none") else Spill(count, shape)
    rows = Rows(map(spill.add, blocks) if spill else blocks)
    batches = [_measure_batch(rows, batch, shape, like_lerobot) for batch in _batches(lengths, shape)]
    moments = Moments.joined([batch[0] for batch in batches])
    levels = np.concatenate([batch[1] for batch in batches], axis=2)
    not_finite = not_finite_episodes(numbers, values - moments.count.sum(axis=0))
    shard = ShardStats(moments.pooled(), sum(frames), np.empty(0), not_finite)
    if spill:
        shard_levels, distributions = spill.summarise(method)
        shard = replace(shard, levels=shard_levels, distributions=distributions, sampled_rows=spill.sampled_rows)
    elif like_lerobot:
        weights = np.where(moments.count > 0, lengths, 0)
        shard = replace(shard, levels=average_levels(levels, weights), level_weights=weights.sum(axis=1)[:, None])
    return shard, moments.statistics(levels, frames)


def _batches(lengths: Sequence[int], shape: tuple[int, ...]) -> Iterator[Sequence[int]]:
    first, total, most = 0, 0, BATCH_VALUES // math.prod(shape)
    for position, length in enumerate(lengths):
        if position > first and total + length > most:
            yield lengths[first:position]
            first, total = position, 0
        total += length
    yield lengths[first:]


def columns_of(rows: Array) -> Array:
    """A copy as (dimension, value), in floats, with NaN in place of infinity."""
    dtype = np.float32 if rows.dtype == np.float32 else np.float64
    columns = np.array(rows.reshape(-1, rows.shape[-1]).T, dtype, order="C")
    columns[np.isinf(columns)] = np.nan
    return columns


def _measure_batch(rows: Rows, lengths: Sequence[int], shape: tuple[int, ...], like_lerobot: bool) -> _Batch:
    if sum(lengths) * math.prod(shape) > BATCH_VALUES:
        # A single episode that is too long for memory.
        episode = Spill(lengths[0], shape)
        parts = [Moments.of(columns_of(episode.add(block)), np.array([0])) for block in rows.take(lengths[0])]
        return Moments.joined(parts).pooled(), episode.summarise("lerobot" if like_lerobot else "sorted")[0]
    columns = columns_of(rows.take_joined(sum(lengths)))
    bounds = np.cumsum([0, *lengths]) * math.prod(shape[:-1])
    starts = bounds[:-1]
    moments = Moments.of(columns, starts)
    for start, stop in zip(starts.tolist(), bounds[1:].tolist(), strict=True):
        columns[:, start:stop].sort(axis=1)
    if not like_lerobot:
        return moments, exact_quantiles(columns, starts, moments.count)
    levels = [
        [lerobot_quantiles(column[start : start + count]) for start, count in zip(starts, counts, strict=True)]
        for column, counts in zip(columns, moments.count, strict=True)
    ]
    return moments, np.moveaxis(np.array(levels), 2, 0)
