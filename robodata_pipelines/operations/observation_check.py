"""Compares the robot's prepared observations with a dataset's baselines, for `Preprocessor.check`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from robodata_pipelines.dataset import outlines
from robodata_pipelines.dataset.picture_stats import BLACK
from robodata_pipelines.dataset.pictures import thin
from robodata_pipelines.manifest.baselines import Baseline, Range
from robodata_pipelines.pixels import Array

_FROZEN_CHECKS = 10
"""A control loop that is quicker than its camera sees each picture several times."""
_FIXED, _STEADY = 0.4, 0.75
"""A camera's usual likeness from which a shift can be told, and from which any other view is wrong."""
_FAR, _GAIN = 0.07, 0.12
"""A camera has moved if a shift by this share of its picture gains this much likeness."""


@dataclass(frozen=True)
class Problem:
    """One way in which an observation differs from the training data."""

    kind: Literal["not_finite", "out_of_range", "black_camera", "frozen_camera", "camera_changed"]
    feature: str
    message: str


def is_finite(value: Any) -> bool:
    return not isinstance(value, np.ndarray | np.floating) or value.dtype.kind != "f" or bool(np.isfinite(value).all())


def not_finite(feature: str) -> Problem:
    return Problem(
        "not_finite", feature, f"'{feature}' holds NaN or infinity, which no policy can take. Check its sensor."
    )


class ObservationCheck:
    """With several baselines, the one that gives the fewest problems counts. With none, it finds dead cameras."""

    def __init__(self, baselines: Sequence[Baseline]) -> None:
        self._comparisons = list(map(_Comparison, baselines))
        self._cameras = {name for baseline in baselines for name in baseline.cameras}
        self._last: dict[str, tuple[bytes, int]] = {}

    def __call__(self, values: Mapping[str, Any]) -> list[Problem]:
        problems, vectors = [], {}
        for name in (name for name, value in values.items() if self._is_camera(name, value)):
            picture = thin(values[name])
            content, (last, count) = picture.tobytes(), self._last.get(name, (b"", 0))
            self._last[name] = content, (count := count + 1 if content == last else 1)
            if picture.max() <= (BLACK if picture.dtype == np.uint8 else 0):
                problems.append(
                    Problem("black_camera", name, f"Camera '{name}' is black. Check its cable and its cap.")
                )
                continue
            if count >= _FROZEN_CHECKS:
                text = f"Camera '{name}' has given the same picture {count} times in a row. Restart its driver."
                problems.append(Problem("frozen_camera", name, text))
            if picture.dtype == np.uint8:
                vectors[name] = outlines.unit(outlines.outline(picture))
        found = []
        for comparison in self._comparisons:
            found.append([*comparison.ranges(values), *comparison.cameras(vectors)])
            if not found[-1]:
                break
        return problems + min(found, key=len, default=[])

    def _is_camera(self, name: str, value: Any) -> bool:
        return name in self._cameras if self._comparisons else name.startswith("observation.image") and value.ndim == 3


class _Comparison:
    """With one baseline."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._limits = {name: _limits(ends) for name, ends in baseline.ranges.items()}
        own = {name: outlines.unpack(camera.outlines) for name, camera in baseline.cameras.items() if camera.outlines}
        self._known = {name: outlines.known(own[name]) for name in own}
        self._pairs = {(a, b) for a, b in itertools.permutations(own, 2) if outlines.can_tell_apart(own[a], own[b])}

    def ranges(self, values: Mapping[str, Any]) -> Iterator[Problem]:
        for name in (name for name in self._limits if name in values):
            lowest, highest = self._limits[name]
            rows = np.reshape(values[name], (-1, len(lowest)))
            if places := np.argwhere((rows < lowest) | (rows > highest)).tolist():
                row, joint = places[0]
                low, high = (end[joint] for end in self._baseline.ranges[name])
                others = f" {len(places) - 1} more of its values are far out too." if places[1:] else ""
                text = (
                    f"'{name}' is {rows[row, joint]:.4g} in dimension {joint}, but was recorded from {low:.4g} to "
                    f"{high:.4g}.{others} Check the unit, the order of the joints and the robot's pose."
                )
                yield Problem("out_of_range", name, text)

    def cameras(self, vectors: Mapping[str, Array]) -> Iterator[Problem]:
        names = [name for name in self._known if name in vectors]
        likeness = np.array([[(self._known[other] @ vectors[name]).max() for other in names] for name in names])
        pairs = [(a, b) for a, b in np.ndindex(len(names), len(names)) if (names[a], names[b]) in self._pairs]
        partners = {first: second for first, second in pairs if outlines.are_swapped(likeness, first, second)}
        for place, name in enumerate(names):
            if place in partners:
                text = f"looks swapped with '{names[partners[place]]}'. Check which is plugged in where."
            else:
                text = self._movement(name, vectors[name], likeness[place, place])
            if text:
                yield Problem("camera_changed", name, f"Camera '{name}' {text}")

    def _movement(self, name: str, vector: Array, likeness: float) -> str:
        usual = self._baseline.cameras[name].likeness
        if usual < _FIXED or likeness >= usual:
            return ""
        scores = (outlines.shifted(vector) @ self._known[name].T).max(axis=1)
        shift = outlines.SHIFTS[scores.argmax()]
        if shift >= _FAR and scores.max() > max(likeness + _GAIN, usual / 2):
            return f"has moved by about {shift:.0%} of its picture since the recordings. Put it back."
        if usual >= _STEADY and scores.max() < usual / 3:
            return "shows another view than in the recordings. Check that it is the right camera, and where it points."
        return ""


def _limits(ends: Range) -> tuple[Array, Array]:
    """Half a joint's range beyond each end. One that hardly moved gets the room of its neighbours, or of its size."""
    low, high = np.array(ends, np.float64)
    spans = np.nan_to_num(high - low)
    least = np.maximum(np.median(spans[spans > 0]) / 2 if spans.any() else 1e-6, np.maximum(abs(low), abs(high)) / 10)
    margin = np.maximum(spans, least) / 2
    return low - margin, high + margin
