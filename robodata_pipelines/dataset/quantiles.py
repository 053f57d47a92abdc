"""Quantiles: numpy's over more values than fit in memory, merged ones, and lerobot 0.4.4's from a histogram."""

import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np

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


def exact(ordered: Array, starts: Array, counts: Array) -> Array:
    """numpy's linear quantiles of sorted runs in each row of `ordered`, as (quantile, row, run)."""
    places = LEVELS[:, None, None] * np.maximum(counts - 1, 0)
    rows = np.arange(len(ordered))[:, None]
    below, above = (ordered[rows, starts + end(places).astype(int)].astype(np.float64) for end in (np.floor, np.ceil))
    return np.asarray(np.where(counts > 0, below + (above - below) * (places % 1), 0))


def weighted(values: Array, weights: Array) -> Array:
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


def counted(ordered: Array) -> Distribution:
    """The distinct values among sorted ones."""
    is_new = np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]
    is_integer = ordered.dtype.kind in "iu" and len(ordered) > 2
    if is_integer and is_new.all() and int(ordered[-1]) - int(ordered[0]) == len(ordered) - 1:
        return ordered[[0, -1]], np.empty(0, np.uint8)
    return ordered[is_new], _narrowed(np.diff(np.flatnonzero(is_new), append=len(ordered)))


def sketch(ordered: Array) -> Distribution:
    """Cuts sorted values into equal shares, and keeps the middle value of each."""
    bounds = np.unique(np.arange(SKETCH_POINTS + 1) * len(ordered) // SKETCH_POINTS)
    return ordered[(bounds[:-1] + bounds[1:]) // 2], _narrowed(np.diff(bounds))


def _narrowed(counts: Array) -> Array:
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))


def merged(parts: Sequence[Distribution]) -> Array:
    """The quantiles of several distributions together."""
    ranges = [range(int(ends[0]), int(ends[1]) + 1) for ends, weights in parts if len(ends) > len(weights)]
    if len(ranges) == len(parts) and all(a.stop == b.start for a, b in itertools.pairwise(ranges)):
        return np.asarray(ranges[0].start + LEVELS * (ranges[-1][-1] - ranges[0].start))
    listed = [(values, weights) for values, weights in parts if len(values) == len(weights)]
    listed += [(np.arange(run.start, run.stop), np.ones(len(run), np.uint8)) for run in ranges]
    values, weights = (np.concatenate(arrays) for arrays in zip(*listed, strict=True))
    order = np.argsort(values)
    return weighted(values[order], weights[order])


def like_lerobot(ordered: Array, weights: Array | None = None) -> Array:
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
            size = max(1, min(most, _SAMPLED_VALUES // 4 if width == 1 else _SAMPLED_VALUES // width))
            self.sample = np.unique(np.random.default_rng(0).integers(0, rows, size))
        self.sampled_rows = 0 if self.sample is None else len(self.sample)
        self._dimensions = shape[-1]
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (closed by `_sorted_dimensions`)
        self._blocks: list[tuple[int, int, np.dtype[np.generic]]] = []
        self._seen = 0

    def add(self, rows: Array) -> None:
        first, self._seen = self._seen, self._seen + len(rows)
        if self.sample is not None:
            low, high = np.searchsorted(self.sample, (first, self._seen))
            rows = rows[self.sample[low:high] - first]
        if len(rows):
            columns = np.ascontiguousarray(rows.reshape(-1, self._dimensions).T)
            self._blocks.append((self._file.tell(), columns.shape[1], columns.dtype))
            self._file.write(columns.view(np.uint8).data)

    @np.errstate(over="ignore", invalid="ignore")
    def summarise(self, method: str) -> tuple[Array, list[Distribution]]:
        """The quantiles as (quantile, dimension, 1), and each dimension's distribution if `method` keeps one."""
        levels, distributions = [], []
        for values in self._sorted_dimensions():
            if method == "lerobot" or not len(values):
                levels.append(like_lerobot(values))
            else:
                levels.append(exact(values[None], np.array([0]), np.array([[len(values)]])).ravel())
            if method in ("counted", "sketched"):
                points, weights = sketch(values) if method == "sketched" or self.sampled_rows else counted(values)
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
