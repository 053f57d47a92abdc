"""A stream with its times, which are whole nanoseconds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

import numpy as np

from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.model import Initial, Stream, UnsoundError

SECOND = 10**9
LEAST_MAX_AGE = SECOND // 4
_PERIODS, _LONGEST_STEP_BACK = 5, 2_000_000


class Kind(Enum):
    """What it means if a stream is silent."""

    SENSOR = auto()
    """Its value is unknown."""
    COMMAND = auto()
    HELD = auto()
    """Its last value holds. So it is for commands, texts and on/off values."""
    EVENT = auto()
    """Nothing has happened."""


@dataclass(frozen=True, eq=False)
class Track:
    """How a stream is to be paired. `by_joint` are each joint's own times, if they differ."""

    stream: Stream
    times: Array
    read: Callable[[], Array]
    kind: Kind = Kind.SENSOR
    method: str = "previous"
    max_age: float | None = None
    by_joint: Mapping[str, Array] = field(default_factory=dict)
    quaternions: tuple[int, ...] = ()
    stamps: Array | None = None
    """Those in its messages' headers, if it has any and they are not in use."""
    initial: Initial | None = None
    is_signal: bool = False
    """Whether it is a piece of the state or of the action."""
    first_rows: tuple[int, ...] = ()
    """For a command of which some joints begin late: the first sample of each."""

    @cached_property
    def values(self) -> Array:
        """As (sample, value)."""
        return self.read().reshape(len(self.times), -1).astype(np.float64)

    def at(self, times: Array) -> Array:
        return np.asarray(self.values[np.maximum(np.searchsorted(self.times, times, "right") - 1, 0)])

    @property
    def start(self) -> int:
        """From when it has all its values."""
        return int(self.times[0 if self.initial else min(max(self.first_rows, default=0), len(self.times) - 1)])

    @cached_property
    def watched(self) -> dict[str, Array]:
        """The times of each thing that must not fall silent, by its name: the stream, or each of its joints."""
        key = self.stream.key
        return {f"'{joint}' in '{key}'": times for joint, times in self.by_joint.items()} or {f"'{key}'": self.times}

    def longest_silence(self, times: Array) -> float:
        return self.max_age * SECOND if self.max_age else max(LEAST_MAX_AGE, _PERIODS * period_of(times))

    @cached_property
    def end(self) -> float:
        """A command that is sent only now and then holds for good. One that is sent steadily ends like a sensor."""
        if self.kind is Kind.SENSOR:
            return min(int(times[-1]) for times in self.watched.values())
        is_unbroken = self.is_frequent and np.diff(self.times).max() <= self.longest_silence(self.times)
        is_in_bursts = self.initial is not None or self.kind is not Kind.COMMAND
        return int(self.times[-1]) if is_unbroken and not is_in_bursts else math.inf

    @property
    def is_frequent(self) -> bool:
        return len(self.times) > _PERIODS and period_of(self.times) <= LEAST_MAX_AGE

    @property
    def allowing(self) -> str:
        """The setting that lets it be silent."""
        return f"`align: {{max_age: {{{self.stream.key}: SECONDS}}}}`"


def in_order(key: str, times: Array) -> Array:
    """Two threads can log a moment out of turn. More than that is a clock that was set back."""
    highest = np.maximum.accumulate(times)
    if len(back := np.flatnonzero(highest - times > _LONGEST_STEP_BACK)):
        row = int(back[0])
        step, into = (highest[row] - times[row]) / SECOND, (highest[row] - times[0]) / SECOND
        cause = f"the clock of '{key}' steps back by {step:.4g} s at sample {row}, {into:.2f} s in"
        raise UnsoundError(f"{cause}. Choose another with `align`, or `exclude` it")
    return highest


def period_of(times: Array) -> float:
    """The usual time between samples. Those of one batch may share a time, and 0 means that all do."""
    steps = np.diff(times)
    return float(np.median(steps[steps > 0])) if (steps > 0).any() else 0
