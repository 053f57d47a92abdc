"""Differences between actions: which values are added, which are rotations and so composed, and which stay absolute."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from robodata_pipelines.deferred import rotations
from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.mapping.values import read_rotations, rotation_names, written_rotations
from robodata_pipelines.settings.sections import ROTATIONS

ADDED, ABSOLUTE = "added", "absolute"
Parts = tuple[str, ...]
"""For each value of a vector: `ADDED`, `ABSOLUTE`, or the form of the rotation that it belongs to."""
_NAMED = [(form, rotation_names(form)) for form in ROTATIONS if form != "euler_xyz"]
_NAMED.sort(key=lambda entry: -len(entry[1]))
_NAMED += [("euler_xyz", ["roll", "pitch", "yaw"]), ("rotvec", ["axis_angle1", "axis_angle2", "axis_angle3"])]
_NAMED += [("rotvec", ["wx", "wy", "wz"])]
_NAMED += [(f"quat_{axes}", list(axes)) for axes in ("xyzw", "wxyz")]
JOINT = re.compile(r"joint|shoulder|elbow|wrist|waist|torso|hip|ankle|neck|head", re.IGNORECASE)
"""A humanoid has three motors called roll, pitch and yaw."""


def named_rotations(names: Sequence[str]) -> Parts:
    """With a rotation wherever the names show one, such as qx, qy, qz, qw."""
    parts, names = [ADDED] * len(names), [name.lower() for name in names]
    for form, endings in _NAMED:
        for start in range(len(names) - len(endings) + 1):
            stem, stop = names[start].removesuffix(endings[0]), start + len(endings)
            is_named = names[start:stop] == [stem + ending for ending in endings]
            is_named = is_named and not (endings[0] == "roll" and JOINT.search(stem))
            if is_named and {*parts[start:stop]} == {ADDED}:
                parts[start:stop] = [form] * len(endings)
    return tuple(parts)


def with_rotation(parts: Parts, form: str, at: int | None) -> Parts:
    start, size = at or 0, len(rotation_names(form))
    return (*parts[:start], *[form] * size, *parts[start + size :])


def with_absolute(parts: Parts, names: Sequence[str], entries: Sequence[str]) -> Parts:
    """Each entry is a place, or a word in some of the `names`."""
    places = set[int]()
    for entry in entries:
        if re.fullmatch(r"-?\d+", entry):
            found = {int(entry) % len(parts)} if -len(parts) <= int(entry) < len(parts) else set()
        else:
            found = {place for place, name in enumerate(names) if entry.lower() in name.lower()}
        if not found:
            hint = suggest(entry, names) if names else f"Its values have no names: give a place, 0 to {len(parts) - 1}."
            raise RobodataError(f"`absolute` names '{entry}', which is no value of the action. {hint}")
        places |= found
    return tuple(ABSOLUTE if place in places else part for place, part in enumerate(parts))


def rotations_in(parts: Parts) -> Iterator[tuple[slice, str]]:
    start = 0
    while start < len(parts):
        form, size = parts[start], 1
        if form not in (ADDED, ABSOLUTE):
            size = len(rotation_names(form))
            if parts[start : start + size] != (form,) * size:
                raise RobodataError(
                    f"Only a part of the action's rotation ({form}) is left, which cannot be composed. Take all its "
                    "values, in their order, with `from`; and name all or none of them under `absolute`."
                )
            yield slice(start, start + size), form
        start += size


def composed(turns: Any) -> Any:
    """The first rotation, the first two, and so on. Each turns about the fixed axes."""
    return rotations.Rotation.concatenate(list(accumulate(turns, lambda total, turn: turn * total)))


def written_turns(turns: Any, form: str) -> Array:
    """A quaternion gets w >= 0, so that a small turn always looks the same."""
    return written_rotations(rotations.Rotation.from_quat(turns.as_quat(canonical=True)), form)


@dataclass(frozen=True)
class Delta:
    """How the rows of a feature add up, where each is a step's change."""

    parts: Parts
    radians: float = 1
    """What 1 stands for in a rotation's values."""
    is_backward: bool = False
    """Whether a row is the change since the row before, and not that until the next."""

    def between(self, stored: Array, bounds: Array, name: str) -> Array:
        """The change from each bound to the next. A bound of 2.5 lies halfway through the stored row 2."""
        bounds = np.clip(bounds, 0, len(stored))
        rows = np.minimum(bounds.astype(np.int64), len(stored) - 1)
        shares = (bounds - rows)[:, None]

        def summed(values: Array) -> Array:
            return np.asarray(np.diff((np.cumsum(values, axis=0) - values)[rows] + shares * values[rows], axis=0))

        # A running sum would carry one NaN into all later rows.
        is_lost = ~np.isfinite(stored)
        changes = np.where(summed(is_lost * 1.0) > 0, np.nan, summed(np.where(is_lost, 0, stored)))
        for places, form in rotations_in(self.parts):
            turns = read_rotations(stored[:, places] * self.radians, form, name)
            rest = rotations.Rotation.from_rotvec(turns[rows].as_rotvec() * (shares - 1))
            reached = rest * composed(turns)[rows]
            changes[:, places] = written_turns(reached[1:] * reached[:-1].inv(), form) / self.radians
        return changes
