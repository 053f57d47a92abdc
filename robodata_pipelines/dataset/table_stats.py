"""Statistics of a numeric feature, for a shard and for each of its episodes, in one pass and bounded memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from robodata_pipelines.dataset import quantiles
from robodata_pipelines.dataset.reader import Rows
from robodata_pipelines.dataset.shard_stats import Moments, ShardStats, Statistics, average_levels, not_finite_episodes
from robodata_pipelines.pixels import Array

BATCH_VALUES = 500_000
Method = Literal["counted", "sketched", "sorted", "lerobot", "none"]
"""What a shard keeps for the dataset's quantiles: its distinct values, a sketch of them, only its own quantiles, the
average of its episodes' as in lerobot, or nothing."""


@np.errstate(over="ignore", invalid="ignore")
def measure(
    blocks: Iterator[Array], shape: tuple[int, ...], lengths: Sequence[int], numbers: Sequence[int], method: Method
) -> tuple[ShardStats, Statistics]:
    """For the episodes together, and for each. As in lerobot, points of shape [N, 3] give three values."""
    rows, count, like_lerobot = Rows(blocks), sum(lengths), method == "lerobot"
    spill = None if method in ("lerobot", "none") else quantiles.Spill(count, shape)
    batches = [
        _measure_batch(rows, batch, shape, like_lerobot, spill)
        if sum(batch) * math.prod(shape) <= BATCH_VALUES
        else _measure_long(rows, batch[0], shape, like_lerobot, spill)
        for batch in _batches(lengths, BATCH_VALUES // math.prod(shape))
    ]
    moments = Moments.joined([batch[0] for batch in batches])
    levels = np.concatenate([batch[1] for batch in batches], axis=2)
    not_finite = not_finite_episodes(numbers, np.multiply(lengths, math.prod(shape)) - moments.count.sum(axis=0))
    shard = ShardStats(moments.pooled(), count, np.empty(0), not_finite)
    if spill:
        shard_levels, distributions = spill.summarise(method)
        shard = replace(shard, levels=shard_levels, distributions=distributions, sampled_rows=spill.sampled_rows)
    elif like_lerobot:
        weights = np.where(moments.count > 0, lengths, 0)
        shard = replace(shard, levels=average_levels(levels, weights), level_weights=weights.sum(axis=1)[:, None])
    return shard, moments.statistics(levels, lengths)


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
    rows: Rows, lengths: list[int], shape: tuple[int, ...], like_lerobot: bool, spill: quantiles.Spill | None
) -> tuple[Moments, Array]:
    block = rows.take_joined(sum(lengths))
    if spill:
        spill.add(block)
    columns = columns_of(block)
    bounds = np.cumsum([0, *lengths]) * math.prod(shape[:-1])
    starts = bounds[:-1]
    moments = Moments.of(columns, starts)
    for start, stop in zip(starts.tolist(), bounds[1:].tolist(), strict=True):
        columns[:, start:stop].sort(axis=1)
    if not like_lerobot:
        return moments, quantiles.exact(columns, starts, moments.count)
    levels = [
        [quantiles.like_lerobot(column[start : start + count]) for start, count in zip(starts, counts, strict=True)]
        for column, counts in zip(columns, moments.count, strict=True)
    ]
    return moments, np.moveaxis(np.array(levels), 2, 0)


def _measure_long(
    rows: Rows, length: int, shape: tuple[int, ...], like_lerobot: bool, spill: quantiles.Spill | None
) -> tuple[Moments, Array]:
    episode, parts = quantiles.Spill(length, shape), []
    for block in rows.take(length):
        episode.add(block)
        if spill:
            spill.add(block)
        parts.append(Moments.of(columns_of(block), np.array([0])))
    return Moments.joined(parts).pooled(), episode.summarise("lerobot" if like_lerobot else "sorted")[0]
