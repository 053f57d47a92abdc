"""What an episode's action and state show of each other: which joint follows which, and in what units."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import permutations

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, some
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.mapping.columns import ACTION, STATE, Column, Reading
from robodata_pipelines.recordings.units import DEGREES, TO_RADIANS, comparable_extents, joint_extents

MOST_JOINTS = 128
MOST_ROWS, _FEWEST_ROWS = 3000, 10
_LAGS = (*range(12), 14, 17, 20, 25, 32, 40, 50)
"""In rows: how long a joint may take to get where it is told."""
_CLOSE, _APART = 0.35, 2.5
"""A follower stays within this share of its command's spread, and any other joint this many times further away."""
_LARGEST_ANGLE = 7


def signal(reading: Reading, column: Column) -> Array:
    """Its first rows, as (row, value)."""
    return reading.values(column, range(min(reading.length, MOST_ROWS))).astype(np.float64)


def followers(action: Array, state: Array) -> dict[int, int]:
    """By place in the action: the one value of the state that plainly follows it. Empty if fewer than two move so."""
    action, state = np.nan_to_num(action, posinf=0, neginf=0), np.nan_to_num(state, posinf=0, neginf=0)
    spreads = action.std(axis=0)
    if len(action) < _FEWEST_ROWS or state.shape[1] < 2 or not spreads.any():
        return {}
    # A joint at rest is known by where it rests.
    scales = np.maximum(spreads, 0.1 * np.median(spreads[spreads > 0]))
    by_lag = (
        _distances(action[: len(action) - lag], state[lag:]) / scales[:, None] for lag in _LAGS if lag < len(action) / 4
    )
    errors = min(by_lag, key=lambda errors: float(np.minimum(errors.min(axis=1), 1).sum()))
    found = {}
    for place, (best, second) in enumerate(np.argsort(errors, axis=1)[:, :2].tolist()):
        rivals = np.delete(errors[:, best], place).min(initial=np.inf)
        if errors[place, best] < _CLOSE and min(errors[place, second], rivals) > _APART * errors[place, best] + 0.05:
            found[place] = best
    return found if sum(spreads[place] == scales[place] for place in found) > 1 else {}


def is_delta(action: Array, state: Array) -> bool | None:
    """Whether the action goes with how far the state moves, and not with where it is. None if neither shows."""
    if len(action) < _FEWEST_ROWS or not (np.isfinite(action).all() and np.isfinite(state).all()):
        return None
    action, moves = action[:, np.ptp(action, axis=0) > 0], np.diff(state, axis=0)
    # What changes a velocity is a force.
    is_velocity = (_correlations(state[1:], moves) > 0.9) & (np.abs(_correlations(state, state)) < 0.5)
    if not action.size or not (moves := moves[:, ~is_velocity.any(axis=1) | is_velocity.any(axis=0)]).size:
        return None
    lags = [lag for lag in _LAGS if lag < len(action) / 4]
    with_moves = np.max([_correlations(action, moves[lag:]).max(axis=1) for lag in lags[:3]], axis=0)
    with_places = np.max([_correlations(action, state[lag:]).max(axis=1) for lag in lags[:8]], axis=0)
    deltas = int(((with_moves > 0.7) & (with_moves > with_places)).sum())
    return deltas >= max(min(2, len(with_moves)), len(with_moves) / 4)


def _correlations(first: Array, second: Array) -> Array:
    """Of each column of one with each of the other, over the rows that both have. 0 for one that is constant."""
    centred = [rows - rows.mean(axis=0) for rows in (first[: len(second)], second[: len(first)])]
    first, second = (rows / np.maximum(np.linalg.norm(rows, axis=0), 1e-9) for rows in centred)
    return np.asarray(first.T @ second)


def _distances(first: Array, second: Array) -> Array:
    """The root mean square between each column of one and each of the other."""
    means = first.mean(axis=0)[:, None] - second.mean(axis=0)
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    squares = (first**2).sum(axis=0)[:, None] + (second**2).sum(axis=0) - 2 * first.T @ second
    return np.asarray(np.sqrt(np.maximum(squares, 0) / len(first) + means**2))


def out_of_order(action: Array, state: Array, pairs: Mapping[int, int]) -> list[int]:
    """The places in the action that another value of the state follows than `pairs` says. One alone is chance."""
    told, measured = action[:, list(pairs)], state[:, list(pairs.values())]
    if (np.abs(told - measured).mean(axis=0) > _CLOSE * told.std(axis=0)).sum() < 2:
        return []
    wrong = [place for place, found in followers(action, state).items() if pairs.get(place, found) != found]
    return wrong if len(wrong) > 1 else []


def in_degrees(action: Array, state: Array, pairs: Mapping[int, int]) -> str:
    """The feature of which most joints, or three, move like the other's but 57 times as far. Else empty."""
    told, measured = action[:, list(pairs)], state[:, list(pairs.values())]
    spreads = told.std(axis=0), measured.std(axis=0)
    with np.errstate(all="ignore"):
        alike = ((told - told.mean(axis=0)) * (measured - measured.mean(axis=0))).mean(axis=0) / spreads[0] / spreads[1]
        ratios = np.log(spreads[0] / spreads[1])[alike > 0.8]
    for name, ratio in ((ACTION, DEGREES), (STATE, 1 / DEGREES)):
        count = int((np.abs(ratios - np.log(ratio)) < 0.25).sum())
        if len(action) >= _FEWEST_ROWS and count > np.clip(len(ratios) / 2, 1, 2):
            return name
    return ""


@dataclass(frozen=True)
class Expected:
    """What the dataset takes for granted of each episode."""

    pairs: dict[int, int] = field(default_factory=dict)
    """By place in the action: the place of its joint in the state."""
    extents: dict[str, list[list[float]]] = field(default_factory=dict)
    """By feature, where no unit is stated: the usual `joint_extents`."""

    def check(self, reading: Reading, columns: Mapping[str, Column]) -> None:
        names = {*self.extents, *((ACTION, STATE) if self.pairs else ())}
        rows = {name: signal(reading, columns[name]) for name in names}
        for name, usual in self.extents.items():
            if sizes := in_other_units(joint_extents(rows[name]), np.array(usual)):
                cause = f"its '{name}' reaches about {sizes[0]:.3g}, but that of other episodes {sizes[1]:.3g}"
                remedy = f"Move it to a subfolder with settings of its own, where {TO_RADIANS}"
                raise BadEpisodeError(
                    f"{cause}, as in another unit. {remedy}. {_unit_remedy(name, 'If the unit is the same')}"
                )
        if not self.pairs:
            return
        action, state = rows[ACTION], rows[STATE]
        if wrong := out_of_order(action, state, self.pairs):
            found, names_of = (
                followers(action, state),
                [columns[name].names or range(MOST_JOINTS) for name in (ACTION, STATE)],
            )
            pairs = some((f"{names_of[1][found[place]]} follows {names_of[0][place]}" for place in wrong), 3)
            remedy = (
                "Order its action with `from`, in the settings of a subfolder; or give the action `names` to accept it"
            )
            raise BadEpisodeError(f"its joints are in another order in the state than in the action: {pairs}. {remedy}")
        if not (columns[ACTION].unit or columns[STATE].unit) and (name := in_degrees(action, state, self.pairs)):
            other = STATE if name == ACTION else ACTION
            remedy = f"Under `features`, {TO_RADIANS}. {_unit_remedy(name, 'To keep them so', 'deg')}"
            raise BadEpisodeError(f"its '{name}' is in degrees, and its '{other}' in radians. {remedy}")


def in_other_units(first: Array, second: Array) -> list[float]:
    """Their sizes, if two `joint_extents` show other units."""
    pair = comparable_extents(first, second) or ()
    # Where the larger one could be radians or metres too, the smaller one may just have moved little.
    are_apart = any(large.dwarfs(small) and large.size > _LARGEST_ANGLE for large, small in permutations(pair, 2))
    return [extent.size for extent in pair if are_apart]


def _unit_remedy(name: str, lead: str, unit: str = "rad") -> str:
    return f"{lead}, state it: `features: {{{name}: {{unit: {unit}}}}}`"
