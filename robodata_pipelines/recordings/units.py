"""Tells from the values alone that two sets of episodes measure their joints in other units."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from robodata_pipelines.pixels import Array

DEGREES = 180 / math.pi
TO_RADIANS = "`scale: 0.0174533` turns degrees into radians"
_SIZE_FACTOR, _RANGE_FACTOR = 15, 8
"""Between units. Two tasks on one robot differ by less, though more in how far they move than in where they are."""


@dataclass(frozen=True)
class Extent:
    """Of the median joint that moves: how far it gets from zero, and how far it travels."""

    size: float
    travel: float

    @classmethod
    def of(cls, rows: Array) -> Self | None:
        """For one episode, as (row, joint). None if nothing moves."""
        joints = [known for joint in rows.T.astype(np.float64) if len(known := joint[np.isfinite(joint)])]
        if not (moving := [joint for joint in joints if np.ptp(joint) > 0]):
            return None
        sizes, travels = [np.abs(joint).max() for joint in moving], [np.ptp(joint) for joint in moving]
        return cls(float(np.median(sizes)), float(np.median(travels)))

    @classmethod
    def usual(cls, extents: Sequence["Extent | None"]) -> Self | None:
        if not (known := [(extent.size, extent.travel) for extent in extents if extent]):
            return None
        return cls(*sorted(known)[(len(known) - 1) // 2])

    def dwarfs(self, other: "Extent") -> bool:
        return self.size > _SIZE_FACTOR * other.size and self.travel > _RANGE_FACTOR * other.travel


def joint_extents(rows: Array) -> Array:
    """For one episode, as (row, joint): the size of each joint, and then the travel of each. NaN counts as unknown."""
    is_known = np.isfinite(rows)
    low, high = rows.min(axis=0, where=is_known, initial=np.inf), rows.max(axis=0, where=is_known, initial=-np.inf)
    return np.where(is_known.any(axis=0), [np.maximum(-low, high), high - low], 0)


def usual_joint_extents(episodes: Sequence[Array]) -> list[list[float]]:
    """Each joint's lower median, among the episodes in which it is not zero."""
    shapes = [each.shape for each in episodes]
    alike = [each for each in episodes if each.shape == statistics.mode(shapes)]
    by_joint = np.stack(alike, axis=-1).tolist() if alike else []
    return [[statistics.median_low([*filter(None, joint)] or [0.0]) for joint in kind] for kind in by_joint]


def comparable_extents(first: Array, second: Array) -> tuple[Extent, Extent] | None:
    """From two `joint_extents`, over the same joints: each may have a unit of its own, and rest in some episodes."""
    if first.shape != second.shape or not first.size or not (both := (first[1] > 0) & (second[1] > 0)).any():
        return None
    placed = ((first[1] > 0) | (second[1] > 0)) & (first[0] > 0) & (second[0] > 0)
    own, other = (
        Extent(float(np.median(each[0, placed])), float(np.median(each[1, both]))) for each in (first, second)
    )
    return own, other
