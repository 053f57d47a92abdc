"""The times of an episode's rows, and the sample that each row takes. Times are whole nanoseconds throughout."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array

SECOND = 10**9
MAX_ROWS = 10_000_000
_SLACK = 500
"""A float64 holds today's date to about this."""
_PHASES = 16


def period_of(times: Array) -> float:
    """The usual time between samples. Those of one batch may share a time, and 0 means that all do."""
    steps = np.diff(times)
    return float(np.median(steps[steps > 0])) if (steps > 0).any() else 0


def rows_between(start: int, end: int, fps: Fraction) -> Array:
    count = max(0, (end + _SLACK - start) * fps // SECOND + 1)
    if count > MAX_ROWS:
        raise BadEpisodeError(
            f"it would last {(end - start) / SECOND:,.0f} s, beyond the limit of {MAX_ROWS:,} rows. Check its clocks"
        )
    return np.asarray(start + np.rint(np.arange(count) * float(SECOND / fps)).astype(np.int64))


def taken(times: Array, grid: Array, method: str) -> tuple[Array, Array | None]:
    """Each row's sample; and for `linear`, how far the row lies from that towards the next."""
    before = np.maximum(np.searchsorted(times, grid + _SLACK, "right") - 1, 0)
    if method == "previous":
        return before, None
    after = np.minimum(before + 1, len(times) - 1)
    if method == "nearest":
        return np.where(times[after] - grid < grid - times[before], after, before), None
    spans = times[after] - times[before]
    return before, np.where(spans > 0, np.maximum(grid - times[before], 0) / np.maximum(spans, 1), 0)


def slips(rows: Array, stride: int) -> tuple[int, int]:
    """How many samples are repeated, and how many are skipped beyond those that a faster stream has to lose."""
    steps = np.diff(rows)
    return int((steps == 0).sum()), int(np.maximum(steps - stride, 0).sum())


def stride_of(times: Array, fps: Fraction) -> int:
    return max(1, int(np.ceil(SECOND / fps / (period_of(times) or SECOND) - 0.1)))


def best_grid(start: int, end: int, fps: Fraction, steady: Sequence[tuple[Array, str]]) -> Array:
    """In the phase in which the `steady` streams, each with its method, slip least, and of those are freshest."""
    period, phases = round(SECOND / fps), {0}
    for times, _ in steady:
        offsets = np.sort(((times[(times >= start) & (times <= end)] - start) % float(SECOND / fps)).astype(np.int64))
        # Just after the latest of its samples, as they scatter within one period.
        phases |= {int(offsets[np.diff(offsets, append=offsets[0] + period).argmax()]) + 1} if len(offsets) else set()
        phases |= {period * step // _PHASES for step in range(_PHASES)}
    strides = [stride_of(times, fps) for times, _ in steady]

    def cost(grid: Array) -> tuple[int, float]:
        chosen = [(times, taken(times, grid, method)[0]) for times, method in steady]
        slipped = sum(sum(slips(rows, stride)) for (_, rows), stride in zip(chosen, strides, strict=True))
        return slipped, round(sum(float(np.abs(grid - times[rows]).mean()) for times, rows in chosen), -4)

    grids = (rows_between(start + (phase if period - phase > _SLACK else 0), end, fps) for phase in sorted(phases))
    return min((grid for grid in grids if len(grid)), key=cost)
