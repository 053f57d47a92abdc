"""Statistics of cameras. Each episode is summed up once, in a form that pools without its pictures."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robodata_pipelines.dataset import quantiles
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.table_stats import FeatureStats, Moments, Portion, columns_of, merged_quantiles
from robodata_pipelines.deferred import cv2
from robodata_pipelines.pixels import Array

_LEVELS = np.arange(256.0)
_DEPTH_POINTS = 2048
_BLACK = 8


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


def summarise(feature: Feature, pictures: Sequence[Array], decoded: bool) -> PictureSummary:
    """From an episode's sampled and thinned pictures."""
    stack = feature.depth_of(np.stack(pictures)) if feature.is_depth_video else np.stack(pictures)
    is_depth = stack.dtype != np.uint8 or (feature.is_depth and stack.shape[3] == 1)
    not_finite = 0
    if is_depth:
        channels = 1
        numbers, not_finite = _depth_numbers(stack[..., 0].ravel())
        black = np.mean([not np.nan_to_num(picture).any() for picture in stack])
    else:
        channels = 1 if stack.shape[3] < 3 else 3
        rows = stack.reshape(-1, *stack.shape[2:])
        # OpenCV counts in float32, which is exact up to 2**24.
        step = max(1, 2**24 // rows.shape[1])
        numbers = np.zeros((channels, 256))
        for start in range(0, len(rows), step):
            for channel in range(channels):
                numbers[channel] += cv2.calcHist([rows[start : start + step]], [channel], None, [256], [0, 256]).ravel()
        black = np.mean(stack.reshape(len(stack), -1).max(axis=1) <= _BLACK)
    packed = base64.b64encode(zlib.compress(numbers.astype("<f8").tobytes(), 1)).decode()
    return PictureSummary(
        len(stack), channels, is_depth, packed, decoded, _frozen(stack, decoded), float(black), not_finite
    )


def _frozen(stack: Array, decoded: bool) -> float:
    if len(stack) < 3:
        return 0.0
    if decoded and stack.dtype == np.uint8:
        # A codec does not give one picture back twice the same, so compare coarse ones, and only as a whole.
        coarse = np.stack([cv2.resize(picture, (24, 24), interpolation=cv2.INTER_AREA) for picture in stack])
        if np.ptp(coarse, axis=0).max() <= 2:
            return 1.0
    return float(np.mean([a.tobytes() == b.tobytes() for a, b in zip(stack[1:], stack, strict=False)]))


def _depth_numbers(samples: Array) -> tuple[Array, int]:
    moments = Moments.of(columns_of(samples[:, None]), np.array([0]))
    ordered = np.sort(samples[np.isfinite(samples)]).astype(np.float64)
    values, counts = np.unique(ordered, return_counts=True)
    weights = counts.astype(np.float64)
    if len(values) > _DEPTH_POINTS:
        values = ordered[((np.arange(_DEPTH_POINTS) + 0.5) * len(ordered) / _DEPTH_POINTS).astype(int)]
        weights = np.full(_DEPTH_POINTS, len(ordered) / _DEPTH_POINTS)
    head = [moments.count, moments.mean, moments.squares, moments.low, moments.high]
    return np.concatenate([np.ravel(head), values, weights]), len(samples) - len(ordered)


def _numbers(summary: PictureSummary) -> Array:
    return np.frombuffer(zlib.decompress(base64.b64decode(summary.packed)), "<f8")


def measure_portion(summaries: Sequence[PictureSummary], lengths: Sequence[int], method: str) -> Portion:
    """Each sampled frame stands for its share of its episode, so that long episodes weigh more."""
    shares = np.divide(lengths, [summary.frames for summary in summaries])
    return (_depth_portion if summaries[0].is_depth else _colour_portion)(summaries, shares, method)


def _colour_portion(summaries: Sequence[PictureSummary], shares: Array, method: str) -> Portion:
    counts = np.stack([_numbers(summary).reshape(-1, 256) for summary in summaries], axis=1)
    count = counts.sum(axis=2)
    mean = counts @ _LEVELS / count
    squares = (counts * (_LEVELS - mean[..., None]) ** 2).sum(axis=2)
    low, high = (counts > 0).argmax(axis=2), 255 - (counts[..., ::-1] > 0).argmax(axis=2)
    if method == "lerobot":
        levels = np.moveaxis(np.array([[_quantiles(_LEVELS, one, method) for one in own] for own in counts]), 2, 0)
    else:
        running, places = np.cumsum(counts, axis=2), quantiles.LEVELS[:, None, None] * (count - 1)
        below, above = ((running <= end(places)[..., None]).sum(axis=3) for end in (np.floor, np.ceil))
        levels = below + (above - below) * (places % 1)
    moments = Moments(count, mean, 0 * mean, squares, low * 1.0, high * 1.0)
    return Portion(moments, levels, np.tile(_LEVELS, (len(counts), 1)), shares @ counts)


def _depth_portion(summaries: Sequence[PictureSummary], shares: Array, method: str) -> Portion:
    parts, levels, values, weights = [], [], np.zeros(0), np.zeros((1, 0))
    for numbers, share in zip(map(_numbers, summaries), shares, strict=True):
        own_values, own_weights = np.split(numbers[5:] if len(numbers) > 5 else np.zeros(2), 2)
        count, mean, *rest = numbers[:5].reshape(5, 1, 1).copy()
        parts.append(Moments(count, mean, 0 * mean, *rest))
        levels.append([_quantiles(own_values, own_weights, method)])
        values, weights = _bounded(np.append(values, own_values), np.hstack([weights, own_weights[None] * share]))
    return Portion(Moments.joined(parts), np.array(levels).T, values[None], weights)


def pool(
    portions: Sequence[Portion], summaries: Sequence[PictureSummary], lengths: Sequence[int], method: str
) -> FeatureStats:
    frames = [summary.frames for summary in summaries]
    shares = np.divide(lengths, frames)
    moments = Moments.joined([one.moments for one in portions])
    by_episode = np.concatenate([one.levels for one in portions], axis=2)
    if method == "lerobot":
        overall = np.average(by_episode, axis=2, weights=frames, keepdims=True)
    else:
        overall = merged_quantiles(portions)
    scale = 1 if summaries[0].is_depth else 255

    def shaped(statistics: dict[str, Array]) -> dict[str, Array]:
        return {name: one if name == "count" else one[:, :, None, None] / scale for name, one in statistics.items()}

    whole = shaped(moments.pooled(shares).statistics(overall, [sum(frames)]))
    return FeatureStats(
        {name: one[0] for name, one in whole.items()},
        shaped(moments.statistics(by_episode, frames)),
        np.array([[summary.not_finite] for summary in summaries]),
    )


def _quantiles(values: Array, weights: Array, method: str) -> Array:
    if method != "lerobot":
        return quantiles.weighted(values, weights)
    return quantiles.like_lerobot(values[weights > 0], weights[weights > 0])


def _bounded(values: Array, weights: Array) -> tuple[Array, Array]:
    """Thins pooled depth values, so that memory does not grow with the episodes."""
    if len(values) <= 128 * _DEPTH_POINTS:
        return values, weights
    order, size = np.argsort(values), 32 * _DEPTH_POINTS
    running = np.cumsum(weights[0, order])
    picked = np.searchsorted(running, (np.arange(size) + 0.5) * running[-1] / size)
    return values[order[picked]], np.full((1, size), running[-1] / size)
