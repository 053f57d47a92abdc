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
    """The size of the sample behind the quantiles, if they are not exact."""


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


@np.errstate(over="ignore", invalid="ignore")
def measure(blocks: Iterator[Array], shape: tuple[int, ...], lengths: Sequence[int], method: str) -> FeatureStats:
    """As in lerobot, an array keeps only its last axis: points of shape [N, 3] give three values."""
    shape = shape or (1,)
    whole = quantiles.Spill(sum(lengths), shape) if method == "exact" else None
    rows = Rows(blocks)
    results = [
        _measure_batch(rows, batch, shape, method, whole)
        if sum(batch) * math.prod(shape) <= _BATCH_VALUES
        else _measure_long(rows, batch[0], shape, method, whole)
        for batch in _batches(lengths, _BATCH_VALUES // math.prod(shape))
    ]
    moments = Moments.joined([moments for moments, _ in results])
    levels = np.concatenate([levels for _, levels in results], axis=2)
    if whole:
        overall = _spilled_quantiles(whole, method)
    else:
        weights = np.where(moments.count > 0, lengths, 0)
        overall = (levels * weights).sum(axis=2, keepdims=True) / np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return FeatureStats(
        {name: values[0] for name, values in moments.pooled().statistics(overall, [sum(lengths)]).items()},
        moments.statistics(levels, lengths),
        np.asarray(lengths)[:, None] * math.prod(shape[:-1]) - moments.count.T,
        len(whole.sample) if whole and whole.sample is not None else 0,
    )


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
    if method == "exact":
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


def _spilled_quantiles(spill: quantiles.Spill, method: str) -> Array:
    levels = [
        quantiles.exact(values[None], np.array([0]), np.array([[len(values)]])).ravel()
        if method == "exact" and len(values)
        else quantiles.like_lerobot(values)
        for values in spill.sorted_dimensions()
    ]
    return np.array(levels, np.float64).T[:, :, None]
