"""The values of one key over time, whether they come as messages or as a column with a row for each step."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, suggest
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.slices import parse_slice, with_picks
from robodata_pipelines.recordings.timing.tracks import LEAST_MAX_AGE

_OFF = {"", "0", "0.0", "false", "no", "off", "none", "null", "idle", "stop", "stopped", "released", "up", "inactive"}
_START, _STOP, _DISCARD = (
    re.compile(
        rf"((episode|take|record|recording)[ _-]?)?({words})([ _-]?(episode|take|record|recording))?", re.IGNORECASE
    )
    for words in (
        "start|started|begin",
        "stop|stopped|end|ended|finish|finished|done|save|idle|success|failure",
        "discard|discarded|abort|aborted|cancel|cancell?ed|delete|deleted|redo|re-?record",
    )
)


@dataclass(frozen=True, eq=False)
class Samples:
    """One value for each of the `times`, which are nanoseconds and never fall."""

    key: str
    times: Array
    values: Array

    @cached_property
    def is_steady(self) -> bool:
        """Whether it repeats its value all the time, so that only a change is news."""
        steps = np.diff(self.times)
        return len(steps) > 5 and np.quantile(steps, 0.9) <= 4 * LEAST_MAX_AGE and self.changes.mean() < 0.6

    @cached_property
    def changes(self) -> Array:
        """For each sample: whether it differs from the one before."""
        return np.append(True, self.values[1:] != self.values[:-1])[: len(self.values)]

    @cached_property
    def is_on(self) -> Array:
        if self.values.dtype == object:
            return np.array([str(text).strip().lower() not in _OFF for text in self.values], bool)
        values = np.abs(np.nan_to_num(self.values.astype(np.float64)))
        # An analog pedal rests near zero.
        return np.asarray(values > (values.max(initial=0) / 2 if self.values.dtype.kind == "f" else 0))

    @cached_property
    def events(self) -> Array:
        """The times at which it is switched on. Of a topic that is sent only for an event, those of all messages."""
        if self.is_steady:
            return np.asarray(self.times[self.is_on & np.r_[True, ~self.is_on[:-1]]])
        is_switch = self.values.dtype == bool or len(set(self.values.tolist())) == 2
        return np.asarray(self.times[self.is_on] if is_switch and self.is_on.any() else self.times)

    @cached_property
    def starts_and_stops(self) -> tuple[Array, Array] | None:
        """If it sends words for both: their times. Other words, such as a gripper's events, may come between them."""
        starts, stops = self._saying(_START), self._saying(_STOP)
        return (starts, stops) if len(starts) and len(stops) else None

    @cached_property
    def discards(self) -> Array:
        """The times at which it says to throw the latest take away."""
        return self._saying(_DISCARD)

    def _saying(self, words: re.Pattern[str]) -> Array:
        if self.values.dtype != object:
            return self.times[:0]
        news = self.changes if self.is_steady else slice(None)
        says = np.array([bool(words.fullmatch(str(text).strip())) for text in self.values[news]], bool)
        return np.asarray(self.times[news][says])


def missing(setting: str, text: str, streams: Sequence[Stream]) -> BadEpisodeError:
    keys = [stream.key for stream in streams if len(stream.shape) < 2]
    return BadEpisodeError(f"`{setting}` names '{text}', which it lacks. {suggest(text, keys).rstrip('.')}")


def one_value(setting: str, text: str, stream: Stream, rows: Array) -> Array:
    """Of each row: the value that `text` picks, such as `joy/buttons[2]`."""
    width, source = math.prod(stream.shape), parse_slice(text)
    source = source if source.part or "[" not in text else with_picks(text, source, stream.names, width)
    if len(places := source.places(width)) != 1:
        remedy = f'Choose one, as in "{stream.key}[0]"'
        raise BadEpisodeError(f"`{setting}` needs one value, but '{text}' has {len(places)}. {remedy}")
    return np.asarray(rows.reshape(len(rows), width)[:, places[0]])
