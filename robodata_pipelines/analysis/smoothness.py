"""How smoothly an episode moves, from 0 to 1. It is worked out when it is asked for, and no dataset stores it."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from robodata_pipelines.dataset.features import ACTION, STATE, Feature
from robodata_pipelines.dataset.reader import Rows, RowSpans, read_feature
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.signals import WIDEST

SIGNALS = (STATE, "state", ACTION, "actions")
"""The first of these in which something moves is measured. Datasets for openpi have the other names."""
WINDOW_SECONDS = 0.25
REVISION = 1
"""Raise it when the same rows now give another value."""


def is_measurable(shape: Sequence[int]) -> bool:
    return len(shape) <= 1 and sum(shape) <= WIDEST


def smoothness(signals: Iterable[Array], fps: float) -> float | None:
    """Of the first signal, as (row, joint), that has one. None if nothing moves, or if the rows are too few."""
    values = (_of_signal(signal, max(2, round(WINDOW_SECONDS * fps))) for signal in signals)
    return next((value for value in values if value is not None), None)


def _of_signal(signal: Array, window: int) -> float | None:
    """For each joint: the share of its squared speed that is left after a moving average. Shaking cancels in that."""
    # Many recorders start with a stale reading.
    joints = signal.reshape(len(signal), -1)[1:].astype(np.float64)
    if len(joints) <= window:
        return None
    joints = joints[:, np.isfinite(joints).all(axis=0)]
    low, high = joints.min(axis=0), joints.max(axis=0)
    # A gripper that is only ever open or shut has no way to be smooth.
    is_gradual = ((joints > low) & (joints < high)).any(axis=0)
    joints = joints[:, is_gradual] / (high - low)[is_gradual]
    steps = np.diff(joints, axis=0)
    # An angle that passes from half a turn to minus half a turn has moved about as in the steps beside.
    wraps = (np.abs(steps) > 0.9) & (np.abs(joints[1:] + joints[:-1]) < 0.1)
    around = np.pad(np.where(wraps, 0, steps), ((1, 1), (0, 0)))
    steps = np.where(wraps, (around[:-2] + around[2:]) / 2, steps)
    kept, whole = (_averaged(steps, window) ** 2).sum(axis=0), _averaged(steps**2, window).sum(axis=0)
    if not (moves := whole > 0).any():
        return None
    # A joint at rest has only its sensor's noise, which leaves its average in place. So it hardly counts.
    path = np.cumsum(np.insert(steps[:, moves], 0, 0, axis=0), axis=0)
    weights = (_averaged(path, window).var(axis=0) / path.var(axis=0)) ** 2 + 1e-12
    return round(float(np.average(kept[moves] / whole[moves], weights=weights)), 4)


def _averaged(values: Array, window: int) -> Array:
    sums = np.cumsum(np.insert(values, 0, 0, axis=0), axis=0)
    return np.asarray((sums[window:] - sums[:-window]) / window)


def smoothness_in_tables(episodes: RowSpans, features: Mapping[str, Feature], fps: float) -> list[float | None]:
    """Each span is one episode's rows. A feature is read only for the episodes that those before it have left open."""
    values: list[float | None] = [None] * len(episodes)
    for name in SIGNALS:
        if name in features and features[name].is_number and is_measurable(features[name].shape):
            places = [place for place, value in enumerate(values) if value is None and episodes[place][2]]
            rows = Rows(read_feature([episodes[place] for place in places], name, features[name]))
            for place in places:
                values[place] = smoothness([rows.take_joined(episodes[place][2])], fps)
    return values
