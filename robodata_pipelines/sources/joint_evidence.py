"""Refuses a merge whose members' values show other units, or another order of the joints."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.units import DEGREES, TO_RADIANS, Extent
from robodata_pipelines.sources.joint_ranges import Ranges

_FACTORS = (DEGREES, 100, 1000)
_ALIKE = 3
"""Two tasks may differ by this factor in anything."""
_FAR = 8
_EXTREMES = 3
_RATE = re.compile(r"vel|speed|effort|torque|force", re.IGNORECASE)
Declared = Mapping[str, Mapping[str, Feature]]
"""By member: its features before they were merged."""


@dataclass(frozen=True)
class _Motion:
    """One feature in one member. Each array has a value for each joint, which is 0 for one that never moves."""

    member: str
    whole: Extent
    size: Array
    travel: Array
    roughness: Array

    @classmethod
    def of(cls, member: str, ranges: Array) -> Self | None:
        if not (whole := Extent.usual([Extent.of(episode[:2]) for episode in ranges])):
            return None
        travel = ranges[:, 1] - ranges[:, 0]
        widest, joints = travel.argmax(axis=0), np.arange(travel.shape[1])
        return cls(member, whole, np.abs(ranges[:, :2]).max(axis=(0, 1)), travel.max(axis=0), ranges[widest, 2, joints])

    def joints_in_smaller_units(self, other: "_Motion", is_rate: Array) -> list[int]:
        """Those whose numbers here are far larger than the other's, in a way that no other task explains."""
        moving = np.flatnonzero((self.travel > 0) & (other.travel > 0))
        sizes, travels = self.size[moving] / other.size[moving], self.travel[moving] / other.travel[moving]
        # A smaller motion about the same pose also makes the joints that stand near zero look small.
        if 4 * ((sizes < _ALIKE) & (travels > _FAR)).sum() > len(moving):
            return []
        is_far: Array = np.array([self._extent(at).dwarfs(other._extent(at)) for at in moving.tolist()], np.bool_)
        # A slow task has speeds as near to zero as it likes.
        is_far &= ~is_rate[moving] | _is_near(sizes, DEGREES)
        if self.whole.dwarfs(other.whole) and 2 * is_far.sum() >= len(moving):
            return list(moving[is_far].tolist())
        # A joint that rests near zero is small too, but all noise.
        is_far &= ~(other.roughness[moving] > _ALIKE * self.roughness[moving])
        # A unit scales the size and the travel alike. A counter or a far origin does not.
        is_far &= sizes < _ALIKE * _FAR * travels
        if not is_far.any() or (not is_far.all() and np.median(travels[~is_far]) > _FAR):
            return []
        largest = Extent(float(other.size[moving].max()), 0)
        is_beyond = np.array([self._extent(joint).dwarfs(largest) for joint in moving.tolist()])
        fits = (is_far & _is_near(sizes, factor) & _is_near(travels, factor) for factor in _FACTORS)
        is_clear = (is_far & is_beyond).any() or any(fit.sum() >= 3 for fit in fits)
        return list(moving[is_far].tolist()) if is_clear else []

    def _extent(self, joint: int) -> Extent:
        return Extent(float(self.size[joint]), float(self.travel[joint]))


def _is_near(ratios: Array, factor: float) -> Array:
    return np.asarray((ratios > factor / _ALIKE) & (ratios < factor * _ALIKE))


def refuse_other_units(ranges: Ranges, features: Mapping[str, Feature], declared: Declared) -> None:
    """Members that declare a unit have declared the same one, and are believed."""
    lines = {name: next(_other_units(name, features[name], ranges[name], declared), "") for name in ranges}
    if names := [name for name, line in lines.items() if line]:
        stated = ", ".join(f"{name}: {{unit: UNIT}}" for name in names)
        raise RobodataError(
            "The members seem to use different units, so nothing was merged:"
            + "".join(f"\n- {lines[name]}" for name in names)
            + f"\nGive one member a `scale` under `features`, as one number or one for each joint: {TO_RADIANS}, and "
            f"`scale: 0.001` millimetres into metres. If the units are equal, say so for all members: "
            f"`features: {{{stated}}}`."
        )


def _other_units(name: str, feature: Feature, ranges: Mapping[str, Array], declared: Declared) -> Iterator[str]:
    motions = list(filter(None, itertools.starmap(_Motion.of, ranges.items())))
    # An archived member has to follow what the others declare.
    stated = {each.member for each in motions if declared.get(each.member, {name: feature})[name].unit}
    is_rate = np.array([bool(_RATE.search(feature.dimension(joint))) for joint in range(feature.shape[0])])
    for large, small in itertools.product(motions, _smallest(motions, stated)):
        if not {large.member, small.member} <= stated and (joints := large.joints_in_smaller_units(small, is_rate)):
            which = f" in its values {some(map(feature.dimension, joints), 8)}" * (len(joints) < feature.shape[0])
            high, low = (np.median(each.size[joints]) for each in (large, small))
            yield f"'{name}' reaches about {high:.3g} in {large.member}, but {low:.3g} in {small.member}{which}."


def _smallest(motions: Sequence[_Motion], stated: set[str]) -> list[_Motion]:
    """A merge may have thousands of members, so not every pair is compared."""
    groups = (
        [each for each in motions if each.member in stated],
        [each for each in motions if each.member not in stated],
    )
    by_size = (sorted(group, key=lambda each: float(np.log(each.size + 1e-3).sum())) for group in groups)
    return [each for group in by_size for each in group[:_EXTREMES]]


def refuse_other_orders(ranges: Ranges, features: Mapping[str, Feature], declared: Declared) -> None:
    """A member without names is taken to be in the others' order, unless its values show another."""
    for name, members in ranges.items():
        unnamed = [member for member in members if not declared[member][name].dimensions]
        first = next((member for member in members if member not in unnamed), next(iter(members)))
        for member in unnamed:
            if order := _order_like(members[member], members[first]):
                names = [features[name].dimensions[place] for place in order if features[name].dimensions]
                remedy = f"Give {member} the names in its true order" if names else "Name the joints of both"
                raise RobodataError(
                    f"'{name}' has no names in {member}, and its values 0 to {len(order) - 1} lie where {first} has "
                    f"its values {order}. So the joints seem to be in another order, and nothing was merged. "
                    f"{remedy}: `features: {{{name}: {{names: [{', '.join(names) or '...'}]}}}}`."
                )


def _order_like(ranges: Array, others: Array) -> list[int]:
    """For each joint, the other's that it is; if that is beyond doubt, and not the same order."""
    (low, high), (other_low, other_high) = (
        (each[:, 0].min(axis=0), each[:, 1].max(axis=0)) for each in (ranges, others)
    )
    distance = np.abs(low[:, None] - other_low) + np.abs(high[:, None] - other_high)
    overlaps = (low[:, None] <= other_high) & (other_low <= high[:, None])
    if (~overlaps.diagonal()).sum() < 2:
        return []
    order = list(range(len(low)))
    waiting, free = set(order), set(order)
    # Among joints that are alike, each keeps its place.
    costs = distance / (1 + (_ALIKE - 1) * np.eye(len(low)))
    for joint, other in zip(*np.unravel_index(np.argsort(costs, axis=None, kind="stable"), costs.shape), strict=True):
        if joint in waiting and other in free:
            order[joint] = int(other)
            waiting.remove(joint)
            free.remove(other)
    chosen = np.arange(len(order)), order
    return order if overlaps[chosen].all() and _ALIKE * distance[chosen].sum() < distance.trace() else []
