"""Quantiles: numpy's over more values than fit in memory, merged ones, and lerobot 0.4.4's from a histogram."""

import math
import tempfile
from collections.abc import Iterator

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


def exact(ordered: Array, starts: Array, counts: Array) -> Array:
    """numpy's linear quantiles of sorted runs in each row of `ordered`, as (quantile, row, run)."""
    places = LEVELS[:, None, None] * np.maximum(counts - 1, 0)
    rows = np.arange(len(ordered))[:, None]
    below, above = (ordered[rows, starts + end(places).astype(int)].astype(np.float64) for end in (np.floor, np.ceil))
    return np.asarray(np.where(counts > 0, below + (above - below) * (places % 1), 0))


def weighted(values: Array, weights: Array) -> Array:
    """Quantiles of sorted values that occur `weights` times. Equal to numpy's where the weights are whole."""
    running = np.cumsum(weights)
    places = LEVELS * max(running[-1] - 1, 0)
    below, above = (
        values[np.minimum(np.searchsorted(running, end(places), side="right"), len(values) - 1)]
        for end in (np.floor, np.ceil)
    )
    return np.asarray(below + (above - below) * (places % 1))


def sketch(ordered: Array) -> tuple[Array, Array]:
    """Cuts sorted values into equal shares. Returns the middle value of each, and how many values it stands for."""
    if not len(ordered):
        return np.zeros(SKETCH_POINTS, ordered.dtype), np.zeros(SKETCH_POINTS, np.int64)
    bounds = np.arange(SKETCH_POINTS + 1) * len(ordered) // SKETCH_POINTS
    return ordered[np.minimum((bounds[:-1] + bounds[1:]) // 2, len(ordered) - 1)], np.diff(bounds)


def merged(values: Array, weights: Array) -> Array:
    """Quantiles of values in any order that occur `weights` times."""
    order = np.argsort(values, kind="stable")
    return weighted(values[order].astype(np.float64), weights[order].astype(np.float64))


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
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (closed by `sorted_dimensions`)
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

    def sorted_dimensions(self) -> Iterator[Array]:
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
