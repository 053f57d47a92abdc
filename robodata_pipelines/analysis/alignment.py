"""Aligns two episodes' motions in time, by dynamic time warping, to carry moments of one over to the other."""

from dataclasses import dataclass

import numpy as np

from robodata_pipelines.pixels import Array

_MOST_SAMPLES = 600
"""Of each motion in one pass. Longer ones are aligned coarsely, and then again around each moment."""
_MOST_JOINTS, _FEWEST_ROWS = 128, 8
_STRETCH_COST = 0.02
"""For each sample in which one motion waits for the other, as a share of the motions' variance."""
_SLOWEST = 0.03
"""Below this share of the mean squared speed, a motion stands still."""
_NEIGHBOURS = 20
"""How many coarse samples on each side of a moment are aligned again."""


@dataclass(frozen=True)
class Alignment:
    """Of two motions that match. `mismatch` is the lower, the better they do."""

    first: Array
    second: Array
    pairs: Array
    mismatch: float

    def row_for(self, row: float) -> int:
        """The row of the second motion at which it does what the first does at `row`."""
        return round(_follow(row, self.first, self.second, self.pairs)) if row > 0 else 0


def align(example: Array, other: Array) -> Alignment | None:
    """None if they do not match. Each is (row, joint). They may differ in length, rate, and a joint's unit and zero."""
    if example.shape[1] != other.shape[1] or not example.shape[1] or min(len(example), len(other)) < _FEWEST_ROWS:
        return None
    first, second = _comparable(example, other)
    pairs, mismatch = _pair(first, second)
    return Alignment(first, second, pairs, mismatch) if mismatch <= _most_mismatch(first) else None


def _comparable(example: Array, other: Array) -> tuple[Array, Array]:
    """Both with a variance of 1 over all joints. A joint counts by how much of its variance is not noise."""
    first, second = (np.ma.masked_invalid(motion.astype(np.float64)) for motion in (example, other))
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    # Noise does not last from one row to the next.
    lasting = (first[1:] * first[:-1]).mean(axis=0) + (second[1:] * second[:-1]).mean(axis=0)
    by_chance = min(0.5, 3 / np.sqrt(len(first) + len(second)))
    weights = ((lasting / (first.var(axis=0) + second.var(axis=0))).filled(0) - by_chance).clip(0, 1) ** 2
    joints = np.argsort(-weights, kind="stable")[:_MOST_JOINTS]
    scale = np.sqrt(weights[joints] / (weights[joints].sum() or 1))
    first, second = ((motion / motion.std(axis=0)).filled(0)[:, joints] * scale for motion in (first, second))
    return first, second


def _most_mismatch(motion: Array) -> float:
    """The fewer joints move, the better can any two motions be made to fit. Joints that move alike count as one."""
    moving = motion[:, motion.var(axis=0) > motion.var(axis=0).max() / 4]
    if moving.shape[1] < 2:
        return 0.03
    joints = (1 / (np.corrcoef(moving.T) ** 8).sum(axis=1)).sum()
    return float(max(0.03, 0.55 - 1 / joints))


def _sampled(motion: Array, count: int) -> tuple[Array, Array]:
    """`count` even samples, each the mean of the rows that it covers, and the rows where they lie."""
    edges = np.linspace(0, len(motion), count + 1)
    sums = np.vstack([np.zeros(motion.shape[1]), motion.cumsum(axis=0)])
    at_edges = np.column_stack([np.interp(edges, np.arange(len(sums)), column) for column in sums.T])
    return np.diff(at_edges, axis=0) * count / len(motion), (edges[1:] + edges[:-1] - 1) / 2


def _pair(first: Array, second: Array) -> tuple[Array, float]:
    """Pairs of rows that go together, in order, and the share of the variance that they leave."""
    count = min(_MOST_SAMPLES, max(len(first), len(second)))
    (left, left_rows), (right, right_rows) = _sampled(first, count), _sampled(second, count)
    costs = ((left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T) / 2
    down, across = _cheapest_path(costs).T
    left, right = left[down], right[across]
    spread = ((left**2).sum() + (right**2).sum()) / 2
    if spread < 0.1 * len(down):
        return np.array([[0, 0], [len(first) - 1, len(second) - 1]]), np.inf
    # A fit that took much stretching says little.
    mismatch = costs[down, across].sum() / spread + (len(down) / count - 1) ** 2
    # While both stand still, any pairing fits. So only pairs that move together are kept, and the two ends.
    speeds = np.pad(((left[4:] - left[:-4]) * (right[4:] - right[:-4])).sum(axis=1), 2)
    is_kept = speeds > _SLOWEST * speeds.mean()
    is_kept[[0, -1]] = True
    return np.column_stack([left_rows[down], right_rows[across]])[is_kept], float(mismatch)


def _cheapest_path(costs: Array) -> Array:
    """From the first corner to the last, as pairs of row and column."""
    totals = np.full((len(costs) + 1, len(costs) + 1), np.inf)
    totals[0, 0] = 0
    for row, own in enumerate(costs):
        entered = own + np.minimum(totals[row, :-1], totals[row, 1:] + _STRETCH_COST)
        # The steps along a row, all at once.
        along = np.cumsum(own + _STRETCH_COST)
        totals[row + 1, 1:] = along + np.minimum.accumulate(entered - along)
    path = [(len(costs), len(costs))]
    while path[-1] != (1, 1):
        row, column = path[-1]
        steps = {(row - 1, column - 1): 0, (row - 1, column): _STRETCH_COST, (row, column - 1): _STRETCH_COST}
        path.append(min(steps, key=lambda step: totals[step] + steps[step]))
    return np.asarray(np.subtract(path[::-1], 1))


def _follow(row: float, first: Array, second: Array, pairs: Array) -> float:
    if max(len(first), len(second)) <= _MOST_SAMPLES:
        return float(np.interp(row, *pairs.T))
    reach = _NEIGHBOURS * len(first) / _MOST_SAMPLES
    top, bottom = np.clip([row - reach, row + reach], 0, len(first) - 1).astype(int)
    left, right = np.interp([top, bottom], *pairs.T).round().astype(int)
    first, second = first[top : bottom + 1], second[left : right + 1]
    if min(len(first), len(second)) < _FEWEST_ROWS:
        return float(np.interp(row, *pairs.T))
    return int(left) + _follow(row - top, first, second, _pair(first, second)[0])
