"""What a shard of episodes adds to a feature's statistics, how that is stored, and how shards are pooled."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np

from robodata_pipelines.dataset import quantiles
from robodata_pipelines.dataset.quantiles import Distribution
from robodata_pipelines.pixels import Array

Statistics = dict[str, Array]
"""Minimum, maximum, mean, std, count and quantiles, by the names that stats.json gives them."""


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

    def statistics(self, levels: Array, frames: Sequence[int]) -> Statistics:
        """In the order of stats.json, each (run, dimension). What has no finite value is 0, to stay valid JSON."""
        std = np.sqrt(self.squares / np.maximum(self.count, 1))
        statistics = {"min": self.low, "max": self.high, "mean": self.mean, "std": std, "count": np.array([frames])}
        statistics |= zip(quantiles.QUANTILES, levels, strict=True)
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


def as_pictures(statistics: Statistics, scale: int) -> Statistics:
    return {key: values if key == "count" else values[..., None, None] / scale for key, values in statistics.items()}


def average_levels(levels: Array, weights: Array) -> Array:
    """lerobot's quantiles of several runs, from each one's as (quantile, dimension, run)."""
    total = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return np.asarray((levels * weights).sum(axis=2, keepdims=True) / total)


@np.errstate(over="ignore", invalid="ignore")
def pool(shards: Sequence[ShardStats]) -> Statistics:
    """Shards that keep nothing to merge quantiles from must each have the whole dataset's as their `levels`."""
    if len(shards) == 1 or not (shards[0].distributions or shards[0].level_weights.size):
        levels = shards[0].levels
    elif shards[0].level_weights.size:
        weights = np.hstack([shard.level_weights for shard in shards])
        levels = average_levels(np.concatenate([shard.levels for shard in shards], axis=2), weights)
    else:
        dimensions = zip(*(shard.distributions for shard in shards), strict=True)
        levels = np.array([quantiles.merged(distributions) for distributions in dimensions]).T[:, :, None]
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
