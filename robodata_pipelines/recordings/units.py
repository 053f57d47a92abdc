"""Tells from the values alone that two sets of episodes measure their joints in other units."""

import math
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
