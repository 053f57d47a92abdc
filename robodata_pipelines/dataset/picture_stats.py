"""Statistics of cameras. Each episode is summed up once, in a form that pools without its pictures."""

import base64
import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from robodata_pipelines.dataset import number_stats, outlines
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.number_stats import LEVELS, Distribution, Moments, ShardStats, StatsArrays
from robodata_pipelines.dataset.reader import StoredEpisode
from robodata_pipelines.deferred import cv2
from robodata_pipelines.pixels import Array

_SHADES = np.arange(256.0)
_DEPTH_POINTS = 2048
BLACK = 8
_Measured = tuple[Moments, Array, list[Distribution]]
"""Each episode's moments and quantiles, and each channel's distribution over all episodes."""
_STILL_SECONDS = 0.5
"""A freeze lasts this long, or a quarter of its episode. `resample` and a slow camera repeat pictures more briefly."""


@dataclass(frozen=True, slots=True)
class PictureSummary:
    """One camera in one episode. The manifest stores these."""

    frames: int
    channels: int
    is_depth: bool
    packed: str
    """Compressed numbers. Colour: 256 counts a channel. Depth: five moments, then values, then their weights."""
    decoded: bool
    """Whether it was taken from the published pictures, rather than from those given to the encoder."""
    frozen: float
    black: float
    """The shares of the sampled frames that repeat the one before, and that show nothing."""
    not_finite: int = 0
    outline: str = ""
    """The coarse outline of a colour camera's mean picture. Older releases took none."""


def summarise(feature: Feature, pictures: Sequence[Array], decoded: bool, seconds: float) -> PictureSummary:
    """From the sampled and thinned pictures of an episode that lasts so many `seconds`."""
    stack = feature.depth_of(np.stack(pictures)) if feature.is_depth_video else np.stack(pictures)
    is_depth = stack.dtype != np.uint8 or (feature.is_depth and stack.shape[3] == 1)
    channels, not_finite = 1 if is_depth or stack.shape[3] < 3 else 3, 0
    if is_depth:
        numbers, not_finite = _depth_numbers(stack[..., 0].ravel())
        black = np.mean([not np.nan_to_num(picture).any() for picture in stack])
    else:
        rows = stack.reshape(-1, *stack.shape[2:])
        # OpenCV counts in float32, which is exact up to 2**24.
        step = max(1, 2**24 // rows.shape[1])
        numbers = np.zeros((channels, 256))
        for start, channel in itertools.product(range(0, len(rows), step), range(channels)):
            numbers[channel] += cv2.calcHist([rows[start : start + step]], [channel], None, [256], [0, 256]).ravel()
        black = np.mean(stack.reshape(len(stack), -1).max(axis=1) <= BLACK)
    packed = base64.b64encode(zlib.compress(numbers.astype("<f8").tobytes(), 1)).decode()
    frozen = _frozen(stack, decoded, seconds)
    outline = "" if is_depth else outlines.pack(outlines.coarse(outlines.outline(stack.mean(axis=0, dtype=np.float32))))
    return PictureSummary(len(stack), channels, is_depth, packed, decoded, frozen, float(black), not_finite, outline)


def _frozen(stack: Array, decoded: bool, seconds: float) -> float:
    if len(stack) < 3:
        return 0.0
    if decoded and stack.dtype == np.uint8:
        # A codec does not give one picture back twice the same, so compare coarse ones, and only as a whole.
        coarse = partial(cv2.resize, dsize=(24, 24), interpolation=cv2.INTER_AREA)
        if all(np.ptp(list(map(coarse, some)), axis=0).max() <= 2 for some in (stack[[0, -1]], stack)):
            return 1.0
    repeats = [a.tobytes() == b.tobytes() for a, b in zip(stack[1:], stack, strict=False)]
    runs = [len([*run]) / len(repeats) for is_repeat, run in itertools.groupby(repeats) if is_repeat]
    return float(sum(run for run in runs if run >= 0.25 or run * seconds >= _STILL_SECONDS))


def _depth_numbers(samples: Array) -> tuple[Array, int]:
    moments = Moments.of(number_stats.columns_of(samples[:, None]), np.array([0]))
    ordered = np.sort(samples[np.isfinite(samples)]).astype(np.float64)
    values, weights = np.unique(ordered, return_counts=True)
    if len(values) > _DEPTH_POINTS:
        values = ordered[((np.arange(_DEPTH_POINTS) + 0.5) * len(ordered) / _DEPTH_POINTS).astype(int)]
        weights = np.full(_DEPTH_POINTS, len(ordered) / _DEPTH_POINTS)
    head = [moments.count, moments.mean, moments.squares, moments.low, moments.high]
    return np.concatenate([np.ravel(head), values, weights]), len(samples) - len(ordered)


def _numbers(summary: PictureSummary) -> Array:
    return np.frombuffer(zlib.decompress(base64.b64decode(summary.packed)), "<f8")


def measure(
    summaries: Sequence[PictureSummary], episodes: Sequence[StoredEpisode], method: str, is_real: Array
) -> tuple[ShardStats, StatsArrays]:
    """For a shard and each episode. A sampled frame stands for its share of its episode, so long ones weigh more."""
    frames, numbers = [summary.frames for summary in summaries], [episode.number for episode in episodes]
    shares, scale = np.divide([episode.length for episode in episodes], frames), 1 if summaries[0].is_depth else 255
    shares, frames = shares * is_real, np.multiply(frames, is_real).tolist()
    moments, levels, distributions = (_depth if summaries[0].is_depth else _colour)(summaries, shares, method)
    # A filled episode counts like one without a finite value.
    ends = {"low": np.where(is_real, moments.low, np.nan), "high": np.where(is_real, moments.high, np.nan)}
    moments = replace(moments, count=moments.count * is_real, **ends)
    if method == "lerobot":
        weights = np.tile(frames, (len(distributions), 1))
        overall, weights, distributions = number_stats.average_levels(levels, weights), weights.sum(axis=1)[:, None], []
    else:
        overall, weights = np.array([_quantiles(*part, method) for part in distributions]).T[:, :, None], np.empty(0)
    not_finite = number_stats.not_finite_episodes(numbers, np.array([summary.not_finite for summary in summaries]))
    kept = [_thinned(*part, 4 * _DEPTH_POINTS) for part in distributions]
    shard = ShardStats(moments.pooled(shares), sum(frames), overall, not_finite, weights, kept, picture_scale=scale)
    return shard, number_stats.as_pictures(moments.statistics(levels, frames), scale)


def _colour(summaries: Sequence[PictureSummary], shares: Array, method: str) -> _Measured:
    counts = np.stack([_numbers(summary).reshape(-1, 256) for summary in summaries], axis=1)
    count = counts.sum(axis=2)
    mean = counts @ _SHADES / count
    squares = (counts * (_SHADES - mean[..., None]) ** 2).sum(axis=2)
    low, high = (counts > 0).argmax(axis=2), 255 - (counts[..., ::-1] > 0).argmax(axis=2)
    if method == "lerobot":
        levels = np.moveaxis(np.apply_along_axis(lambda bins: _quantiles(_SHADES, bins, method), 2, counts), 2, 0)
    else:
        running, places = np.cumsum(counts, axis=2), LEVELS[:, None, None] * (count - 1)
        below, above = ((running <= end(places)[..., None]).sum(axis=3) for end in (np.floor, np.ceil))
        levels = below + (above - below) * (places % 1)
    moments = Moments(count, mean, 0 * mean, squares, low * 1.0, high * 1.0)
    return moments, levels, [(_SHADES.astype(np.uint8), weights) for weights in shares @ counts]


def _depth(summaries: Sequence[PictureSummary], shares: Array, method: str) -> _Measured:
    parts, levels, all_values, all_weights = [], [], np.zeros(0), np.zeros(0)
    for numbers, share in zip(map(_numbers, summaries), shares, strict=True):
        values, weights = np.split(numbers[5:] if len(numbers) > 5 else np.zeros(2), 2)
        count, mean, *rest = numbers[:5].reshape(5, 1, 1).copy()
        parts.append(Moments(count, mean, 0 * mean, *rest))
        levels.append([_quantiles(values, weights, method)])
        all_values, all_weights = np.append(all_values, values), np.append(all_weights, weights * share)
        if len(all_values) > 128 * _DEPTH_POINTS:
            all_values, all_weights = _thinned(all_values, all_weights, 32 * _DEPTH_POINTS)
    return Moments.joined(parts), np.array(levels).T, [_thinned(all_values, all_weights, len(all_values))]


def _quantiles(values: Array, weights: Array, method: str) -> Array:
    if method != "lerobot":
        return number_stats.weighted_quantiles(values, weights)
    return number_stats.lerobot_quantiles(values[weights > 0], weights[weights > 0])


def _thinned(values: Array, weights: Array, most: int) -> Distribution:
    """Sorted and no more than `most`, so that memory does not grow with the episodes."""
    values, places = np.unique(values, return_inverse=True)
    weights = np.bincount(places, weights)
    if len(values) <= most or not weights.any():
        return values, weights
    running = np.cumsum(weights)
    picked = np.searchsorted(running, (np.arange(most) + 0.5) * running[-1] / most)
    return values[picked], np.full(most, running[-1] / most)
