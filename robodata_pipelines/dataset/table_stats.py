"""Statistics of a numeric feature, for the whole and for each episode, in one pass and bounded memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from robodata_pipelines.dataset import quantiles
from robodata_pipelines.dataset.reader import Rows
from robodata_pipelines.pixels import Array

_BATCH_VALUES = 500_000


@dataclass(frozen=True)
class FeatureStats:
    """One feature's minimum, maximum, mean, std, count and quantiles, by the names that stats.json gives them."""

    whole: dict[str, Array]
    episodes: dict[str, Array]
    """The same statistics, with the episodes along a new first axis."""
    not_finite: Array
    """How many values were left out, as (episode, dimension)."""
    sampled_rows: int = 0
    """The size of the sample behind the quantiles, if they come from one."""
    is_merged: bool = False
    """Whether the quantiles come from sketches."""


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
        return cls(*(np.concatenate([getattr(part, one.name) for part in parts], axis=1) for one in fields(cls)))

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

    def statistics(self, levels: Array, frames: Sequence[int]) -> dict[str, Array]:
        """In the order of stats.json, each (run, dimension). What has no finite value is 0, to stay valid JSON."""
        std = np.sqrt(self.squares / np.maximum(self.count, 1))
        first = {"min": self.low, "max": self.high, "mean": self.mean, "std": std}
        return (
            {name: np.nan_to_num(values.T) for name, values in first.items()}
            | {"count": np.asarray(frames, np.int64)[:, None]}
            | {name: np.nan_to_num(values.T) for name, values in zip(quantiles.QUANTILES, levels, strict=True)}
        )


@dataclass(frozen=True)
class Portion:
    """What some episodes add to a feature's statistics, in a form that pools without their values."""

    moments: Moments
    levels: Array
    """Each episode's quantiles, as (quantile, dimension, episode)."""
    points: Array
    weights: Array
    """A sketch of all its values, both as (dimension, point): some values, and how many each stands for."""
    sampled_rows: int = 0


def measure(blocks: Iterator[Array], shape: tuple[int, ...], lengths: Sequence[int], method: str) -> FeatureStats:
    """All episodes at once, with no sketch. As in lerobot, points of shape [N, 3] give three values."""
    whole = None if method == "lerobot" else quantiles.Spill(sum(lengths), shape)
    portion = Portion(*_measure_episodes(blocks, shape, lengths, method, whole), np.empty(0), np.empty(0))
    exact = (_spilled_quantiles(whole, method), whole.sampled_rows) if whole else None
    return pool([portion], shape, lengths, method, exact)


def measure_portion(blocks: Iterator[Array], shape: tuple[int, ...], lengths: Sequence[int], method: str) -> Portion:
    whole = quantiles.Spill(sum(lengths), shape) if method == "merged" else None
    moments, levels = _measure_episodes(blocks, shape, lengths, method, whole)
    sketches = [quantiles.sketch(values) for values in whole.sorted_dimensions()] if whole else []
    points, weights = (np.array([sketch[part] for sketch in sketches]) for part in (0, 1))
    if whole and whole.sampled_rows:
        weights = weights * (sum(lengths) / whole.sampled_rows)
    return Portion(moments, levels, points, weights, whole.sampled_rows if whole else 0)


def exact_quantiles(
    blocks: Iterator[Array], shape: tuple[int, ...], lengths: Sequence[int], method: str
) -> tuple[Array, int]:
    """Of all episodes together; and the size of the sample, if they were too many."""
    whole = quantiles.Spill(sum(lengths), shape)
    for block in blocks:
        whole.add(block)
    return _spilled_quantiles(whole, method), whole.sampled_rows


@np.errstate(over="ignore", invalid="ignore")
def pool(
    portions: Sequence[Portion],
    shape: tuple[int, ...],
    lengths: Sequence[int],
    method: str,
    exact: tuple[Array, int] | None,
) -> FeatureStats:
    """The quantiles are `exact` if that is given. Otherwise they are lerobot's, or come from the sketches."""
    moments = Moments.joined([one.moments for one in portions])
    levels = np.concatenate([one.levels for one in portions], axis=2)
    if exact:
        overall, sampled = exact
    elif method == "lerobot":
        weights, sampled = np.where(moments.count > 0, lengths, 0), 0
        overall = (levels * weights).sum(axis=2, keepdims=True) / np.maximum(weights.sum(axis=1, keepdims=True), 1)
    else:
        overall, sampled = merged_quantiles(portions), sum(one.sampled_rows for one in portions)
    return FeatureStats(
        {name: values[0] for name, values in moments.pooled().statistics(overall, [sum(lengths)]).items()},
        moments.statistics(levels, lengths),
        np.asarray(lengths)[:, None] * math.prod(shape[:-1]) - moments.count.T,
        sampled,
        not exact and method == "merged",
    )


def merged_quantiles(portions: Sequence[Portion]) -> Array:
    """As (quantile, dimension, 1)."""
    levels = [
        quantiles.merged(
            np.concatenate([one.points[dimension] for one in portions]),
            np.concatenate([one.weights[dimension] for one in portions]),
        )
        for dimension in range(len(portions[0].points))
    ]
    return np.array(levels).T[:, :, None]


@np.errstate(over="ignore", invalid="ignore")
def _measure_episodes(
    blocks: Iterator[Array], shape: tuple[int, ...], lengths: Sequence[int], method: str, whole: quantiles.Spill | None
) -> tuple[Moments, Array]:
    rows = Rows(blocks)
    results = [
        _measure_batch(rows, batch, shape, method, whole)
        if sum(batch) * math.prod(shape) <= _BATCH_VALUES
        else _measure_long(rows, batch[0], shape, method, whole)
        for batch in _batches(lengths, _BATCH_VALUES // math.prod(shape))
    ]
    return Moments.joined([one for one, _ in results]), np.concatenate([levels for _, levels in results], axis=2)


def _batches(lengths: Sequence[int], most: int) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for length in lengths:
        if batch and total + length > most:
            yield batch
            batch, total = [], 0
        batch.append(length)
        total += length
    yield batch


def columns_of(rows: Array) -> Array:
    """A copy as (dimension, value), in floats, with NaN in place of infinity."""
    dtype = np.float32 if rows.dtype == np.float32 else np.float64
    columns = np.array(rows.reshape(-1, rows.shape[-1]).T, dtype, order="C")
    columns[np.isinf(columns)] = np.nan
    return columns


def _measure_batch(
    rows: Rows, lengths: list[int], shape: tuple[int, ...], method: str, whole: quantiles.Spill | None
) -> tuple[Moments, Array]:
    block = np.concatenate(list(rows.take(sum(lengths))))
    if whole:
        whole.add(block)
    columns = columns_of(block)
    bounds = np.cumsum([0, *lengths]) * math.prod(shape[:-1])
    starts = bounds[:-1]
    moments = Moments.of(columns, starts)
    for start, stop in zip(starts.tolist(), bounds[1:].tolist(), strict=True):
        columns[:, start:stop].sort(axis=1)
    if method != "lerobot":
        return moments, quantiles.exact(columns, starts, moments.count)
    levels = [
        [quantiles.like_lerobot(column[start : start + count]) for start, count in zip(starts, counts, strict=True)]
        for column, counts in zip(columns, moments.count, strict=True)
    ]
    return moments, np.moveaxis(np.array(levels), 2, 0)


def _measure_long(
    rows: Rows, length: int, shape: tuple[int, ...], method: str, whole: quantiles.Spill | None
) -> tuple[Moments, Array]:
    own = quantiles.Spill(length, shape)
    parts = []
    for block in rows.take(length):
        for spill in filter(None, (own, whole)):
            spill.add(block)
        parts.append(Moments.of(columns_of(block), np.array([0])))
    return Moments.joined(parts).pooled(), _spilled_quantiles(own, method)


@np.errstate(over="ignore", invalid="ignore")
def _spilled_quantiles(spill: quantiles.Spill, method: str) -> Array:
    levels = [
        quantiles.exact(values[None], np.array([0]), np.array([[len(values)]])).ravel()
        if method != "lerobot" and len(values)
        else quantiles.like_lerobot(values)
        for values in spill.sorted_dimensions()
    ]
    return np.array(levels, np.float64).T[:, :, None]
