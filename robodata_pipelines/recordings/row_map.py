"""Every change of time is one row map, and each column's kind says how it follows the map.

Pairing, `resample`, `every_nth`, `trim`, a split, a cut and `action_from_next_state` all come down to this: row i of
the dataset takes the stored row `taken[i]`. Stored rows that no row takes belong to the last row before them, or else
to the first.
"""

import base64
import math
import re
import zlib
from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction
from functools import lru_cache
from typing import Self

import numpy as np

from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.roles import words_in

_WIDEST, _WIDEST_NEXT = 64, 1 << 14
"""In values a row. A column that follows otherwise than by sampling is held in memory."""
_SPARSE = 0.2
"""The largest share of the rows in which single pulses are set."""
_REWARD = re.compile(r"\b(rewards?|rews?)\b")
_NOT_OF_ONE_STEP = re.compile(
    r"\b(prev|previous|past|cum\w*|accum\w*|total|sum|returns?|to go|running|mean|avg|average|pred\w*|model|value"
    r"|prob\w*|rate|weights?|scale|count|time\w*|stamps?|t|ts)\b|(?<!is )\blast \w|\bepisode rew"
)
_OUTCOME = re.compile(
    r"\b(dones?|terminals?|terminated|terminations?|truncated|truncations?|timeouts?|success(es|ful)?|succeeded"
    r"|failed|failures?|is first|is last|episode (starts?|ends?)|end of episode)\b|^(extra )?first$"
)
_START = re.compile(r"first|start", re.IGNORECASE)
_EVENT = re.compile(r"\b(events?|collisions?|flags?|resets?|key ?frames?|markers?|clicks?)\b")
_ON_OFF = re.compile(r"\b(interventions?|pedal|buttons?)\b")


@dataclass(frozen=True, slots=True)
class RowMap:
    """A stream's `taken` rows after pairing. Packed, since a survey keeps one for every stream."""

    steps: str
    shares: str = ""

    @classmethod
    def of(cls, rows: Array, shares: Array | None = None) -> Self:
        """`rows` never fall, and are -1 before the first sample. A share says how far to go towards the next row."""
        steps = _packed(np.diff(rows, prepend=0).astype("<i4"))
        return cls(steps, "" if shares is None else _packed(shares.astype("<f8")))

    @property
    def rows(self) -> Array:
        return np.cumsum(np.frombuffer(_unpacked(self.steps), "<i4"), dtype=np.int64)

    @property
    def weights(self) -> Array:
        return np.frombuffer(_unpacked(self.shares), "<f8")


def _packed(values: Array) -> str:
    return base64.b64encode(zlib.compress(values.tobytes())).decode()


@lru_cache(16)
def _unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


@dataclass(frozen=True, slots=True)
class Grid:
    """A `range` of steps whose stride is no whole number. A frame between two steps takes the earlier one."""

    start: Fraction
    step: Fraction
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, frame: int) -> int:
        return math.floor(self.start + range(self.count)[frame] * self.step)

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        # In Python's integers, since a float that is a hair too small would take the step before.
        unit = math.lcm(self.start.denominator, self.step.denominator)
        places = int(self.start * unit) + np.arange(self.count, dtype=object) * int(self.step * unit)
        return np.asarray(places // unit, np.int64)

    @property
    def shares(self) -> Array:
        """How far each frame lies from its step towards the next."""
        return np.asarray(np.maximum(float(self.start) + np.arange(self.count) * float(self.step) - np.array(self), 0))


Steps = range | Grid


def steps_from(start: Fraction | int, stride: Fraction | int, count: int) -> Steps:
    if start.denominator == stride.denominator == 1:
        return range(int(start), int(start + count * stride), int(stride))
    return Grid(Fraction(start), Fraction(stride), count)


def steps_at(kept: Steps, frames: range, later: Fraction | int = 0) -> Steps:
    """The steps of these frames, which may reach beyond the `kept` ones; or those that are so many steps `later`."""
    return steps_from(kept.start + frames.start * kept.step + later, kept.step, len(frames))


class Follow(StrEnum):
    """What a column does with the stored rows that no row takes."""

    SAMPLE = "sample"
    """Nothing. Sensors and commands."""
    SUM = "sum"
    """Rewards are added up."""
    FLAG = "flag"
    """A flag or an event is set in the row that takes its place."""
    LEAST = "least"
    """A discount of 0 stays 0."""
    LAST = "last"
    """What came after a step, such as the next observation, is what came after the last of them."""
    LABEL = "label"
    """Texts and on/off values are held. One that would fall between two rows gets a row."""
    PULSE = "pulse"
    """The same for a policy's on/off input, but only for rare single pulses, and never a row early."""


@lru_cache(4096)
def follow_of(feature: str, key: str, dtype: str, shape: tuple[int, ...]) -> Follow:
    """From the name of a feature, or else of its source key."""
    otherwise = Follow.LAST if feature.startswith("next.") and math.prod(shape) <= _WIDEST_NEXT else Follow.SAMPLE
    if feature in ("action", "observation.state") or math.prod(shape) > _WIDEST:
        return otherwise
    is_input, is_whole = feature.startswith(("observation.", "action.")), not dtype.startswith("float")
    for name in (feature, key):
        words = words_in(name).lower()
        if _NOT_OF_ONE_STEP.search(words.replace("timeout", "done")):
            break
        if _REWARD.search(words) and dtype != "object":
            return Follow.FLAG if dtype == "bool" else Follow.SUM
        if _OUTCOME.search(words):
            return Follow.FLAG
        if re.search(r"\bdiscounts?$", words):
            return Follow.LEAST
        if _EVENT.search(words) and (is_whole or math.prod(shape) == 1):
            return Follow.PULSE if is_input else Follow.FLAG
        if _ON_OFF.search(words):
            return Follow.PULSE if is_input else Follow.LABEL
    if dtype in ("bool", "object"):
        return Follow.PULSE if is_input else Follow.LABEL
    return otherwise


def owners(taken: Array, stored: int) -> Array:
    """For each stored row: the row that takes it first, or that takes its place."""
    rows = np.arange(stored)
    first = np.searchsorted(taken, rows)
    is_taken = taken[np.minimum(first, len(taken) - 1)] == rows
    return np.asarray(np.where(is_taken, first, np.maximum(first - 1, 0)))


def followed(stored: Array, taken: Array, sampled: Array, follow: Follow) -> Array | None:
    """A column's rows, from all its `stored` ones and the `sampled` ones. None if they are just the sampled ones."""
    if follow is Follow.SAMPLE or not len(stored):
        return None
    values, rows = stored.reshape(len(stored), -1), sampled.reshape(len(taken), -1).copy()
    if follow is Follow.LAST:
        # The last row is one step long too, whatever is cut away after it.
        values = values[: max(1, taken[-1] + np.diff(taken[-2:]).max(initial=1))]
    places = owners(taken, len(values))
    if follow in (Follow.LABEL, Follow.PULSE):
        for column, target in zip(values.T, rows.T, strict=True):
            _keep_missed(column, target, taken, places, follow)
    else:
        starts = np.flatnonzero(np.diff(places, prepend=-1))
        folded = _folded(values, starts, follow)
        if follow in (Follow.SUM, Follow.FLAG):
            rows = np.full(rows.shape, "" if folded.dtype == object else 0, folded.dtype)
        rows[places[starts]] = folded
    made = rows.reshape(sampled.shape)
    return None if np.array_equal(made, sampled, equal_nan=made.dtype.kind == "f") else made


def upsampled(stored: Array, taken: Array, follow: Follow, name: str) -> Array:
    """A column's rows, where several take the same step. What came of that step comes once, in the last of them.

    An event, or a flag that starts something, is in the first. A flag that stays on has no gaps.
    """
    steps, places = np.unique(taken, return_inverse=True)
    once = followed(stored, steps, stored[steps], follow)
    once = stored[steps] if once is None else once
    if follow in (Follow.LABEL, Follow.PULSE):
        return np.asarray(once[places])
    words = re.sub(r"[\W\d_]+", " ", name.lower())
    is_early = follow is Follow.FLAG and bool(_START.search(words) or not _OUTCOME.search(words))
    rows, neighbours = once[places], places + (1 if is_early else -1)
    others = once[np.clip(neighbours, 0, len(once) - 1)]
    if follow in (Follow.SUM, Follow.FLAG):
        stays_on = (others == rows) & (follow is Follow.FLAG)
        stays_on[(neighbours < 0) | (neighbours == len(once))] = False
        others[~stays_on] = "" if rows.dtype == object else 0
    is_repeat = np.diff(places, prepend=-1) == 0 if is_early else np.diff(places, append=-1) == 0
    rows[is_repeat] = others[is_repeat]
    return np.asarray(rows)


@dataclass(frozen=True, slots=True)
class Piece:
    """Some `frames` of an episode that has `length`. It also takes the rewards and flags of the `owned` frames.

    The pieces of an episode own each frame once, so none of those is lost or doubled.
    """

    frames: range
    owned: range
    length: int

    def uncut(self, kept: Steps) -> Steps:
        """The steps of the whole episode's frames, from those of the piece's."""
        return steps_at(kept, range(-self.frames.start, self.length - self.frames.start))

    def rows(self, whole: Array, follow: Follow) -> Array:
        """A column's, from those of the whole episode. A held value or a next observation goes with its frame."""
        sampled, owned = whole[self.frames.start : self.frames.stop], whole[self.owned.start : self.owned.stop]
        if follow in (Follow.LABEL, Follow.PULSE, Follow.LAST):
            return sampled
        folded = followed(owned, np.array(self.frames) - self.owned.start, sampled, follow)
        return sampled if folded is None else folded


def _folded(values: Array, starts: Array, follow: Follow) -> Array:
    if follow is Follow.LAST:
        return np.asarray(values[np.append(starts[1:], len(values)) - 1])
    if values.dtype == object:
        groups = (dict.fromkeys(filter(None, texts)) for texts in np.split(values[:, 0], starts[1:]))
        return np.array([["; ".join(texts)] for texts in groups], object)
    if follow is Follow.SUM:
        is_float = values.dtype.kind == "f"
        sums = np.add.reduceat(values, starts, dtype=np.float64 if is_float else np.int64)
        return sums.astype(values.dtype) if is_float else sums
    low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    return low if follow is Follow.LEAST else np.where(high == 0, low, high)


def _keep_missed(values: Array, rows: Array, taken: Array, places: Array, follow: Follow) -> None:
    """Sets each run of a value that no row takes in one of the `rows`, if that is empty."""
    is_set = values.astype(bool)
    starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
    stops = np.r_[starts[1:], len(values)]
    starts, stops = starts[is_set[starts]], stops[is_set[starts]]
    following = np.searchsorted(taken, starts)
    is_missed = following == np.searchsorted(taken, stops)
    if len(starts) < is_set.sum() or len(starts) > max(1, _SPARSE * len(values)):
        # What was on for a while in a part that is cut away says nothing of the rows that stay.
        end = taken[-1] + np.diff(taken).max(initial=1)
        is_missed &= (follow is Follow.LABEL) & (starts > taken[0]) & (starts < end)
    targets = np.minimum(following, len(rows) - 1) if follow is Follow.PULSE else places[starts]
    for start, row in zip(starts[is_missed], targets[is_missed], strict=True):
        rows[row] = rows[row] or values[start]
