"""Finds the takes of a long recording, each of which becomes an episode. Times are nanoseconds."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.events.samples import Samples
from robodata_pipelines.recordings.timing.takes import Take
from robodata_pipelines.recordings.timing.tracks import SECOND
from robodata_pipelines.settings.sections import EpisodeSettings

_BOUNCE, _BOUNCE_SHARE = 0.35 * SECOND, 0.15
"""Unless the settings say, a change is a bounce if it lasts less than both this time and this share of a usual take."""
_NO_TAKE = {"", "-1", "-1.0", "nan", "none", "null", "idle"}
_REMEDY = "`exclude` it, or keep such takes with `unfinished: keep` under `episodes`"
_Span = tuple[int, int]


class _Events(NamedTuple):
    """One kind of event, of a key that sends several."""

    key: str
    events: Array


@dataclass
class Takes:
    """Those of one recording, which lasts from `first` to `last`. `notes` say what was passed over."""

    settings: EpisodeSettings
    first: int
    last: int
    found: list[Take] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def find(self, samples_of: Callable[[str, str], Samples], clocks: Callable[[], Sequence[Array]]) -> list[Take]:
        """`samples_of` takes an option and its key. `clocks` gives the times of what runs during every take."""
        samples = [samples_of(f"episodes.{option}", key) for option, key in self.settings.keys.items()]
        if self.settings.gap_seconds:
            self._between_gaps(clocks(), self.settings.gap_seconds * SECOND)
        elif self.settings.on_change:
            self._by_value(*samples)
        elif samples[0].key == samples[-1].key and (words := samples[0].starts_and_stops):
            self._started(_Events(f"{samples[0].key}: start", words[0]), _Events(f"{samples[0].key}: stop", words[1]))
            self._discard(samples[0])
        elif self.settings.held:
            self.while_held(*samples)
        elif self.settings.toggle:
            self._toggled(*samples)
        else:
            self._started(*samples)
        starts = [take.start for take in self.found[1:]]
        return [replace(take, following=start) for take, start in zip(self.found, [*starts, math.inf], strict=False)]

    def _bounce(self, lengths: Sequence[int] | Array) -> float:
        if (given := self.settings.debounce_seconds) is not None:
            return given * SECOND
        ordered = np.sort(lengths)
        usual = ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() / 2)] if len(ordered) else 0
        return min(_BOUNCE, _BOUNCE_SHARE * float(usual))

    def _note(self, key: str, what: str, times: Sequence[int]) -> None:
        if times:
            moments = ", ".join(f"{(time - self.first) / SECOND:,.1f} s" for time in times[:5]) + ", …" * (
                len(times) > 5
            )
            self.notes.append(f"'{key}' {what}, at {moments}.")

    def _add(self, start: int, stop: int, lacks: str = "") -> None:
        """`lacks` says why it has no end of its own."""
        cause, problem = f"starts {(start - self.first) / SECOND:,.1f} s into the recording, and is unfinished", ""
        if lacks and self.settings.unfinished == "keep":
            self.notes.append(f"A take {cause}: {lacks}.")
        elif lacks:
            problem = f"it {cause}: {lacks}. {_REMEDY}"
        self.found.append(Take(start, stop, problem=problem))

    def while_held(self, pedal: Samples) -> None:
        edges = pedal.times[np.diff(pedal.is_on, prepend=False)].tolist()
        is_open = len(edges) % 2 == 1
        edges += [max(self.last, edges[-1])] if is_open else []
        held = list(zip(edges[::2], edges[1::2], strict=True))
        bounce, spans, bounces = self._bounce([stop - start for start, stop in held]), list[_Span](), []
        for start, stop in held:
            if spans and start - spans[-1][1] < bounce:
                bounces.append(spans[-1][1])
                start = spans.pop()[0]
            spans.append((start, stop))
        self._note(pedal.key, "bounces, which ends no take", bounces)
        self._note(pedal.key, "is only tapped, which starts no take", [a for a, b in spans if b - a < max(bounce, 1)])
        for span in (span for span in spans if span[1] - span[0] >= max(bounce, 1)):
            self._add(*span, f"the recording ends while '{pedal.key}' is on" * (is_open and span == spans[-1]))

    def _presses(self, button: Samples | _Events, bounce: float) -> list[int]:
        times = button.events
        is_new = np.diff(times, prepend=times[:1] - round(bounce) - 1) > bounce
        self._note(button.key, "bounces, which counts once", times[~is_new].tolist())
        return list(times[is_new].tolist())

    def _toggled(self, button: Samples) -> None:
        presses = self._presses(button, self._bounce(np.diff(button.events)))
        for start, stop in zip(presses[::2], presses[1::2], strict=False):
            self._add(start, stop)
        if len(presses) % 2:
            lacks = f"'{button.key}' is not pressed again. If an earlier press was missed, later takes are pauses"
            self._add(presses[-1], max(self.last, presses[-1]), lacks)

    def _started(self, starts: Samples | _Events, stops: Samples | _Events) -> None:
        bounce = self._bounce(np.diff(np.sort([*starts.events, *stops.events])))
        events = [
            (time, is_start) for is_start, key in enumerate((stops, starts)) for time in self._presses(key, bounce)
        ]
        begun, strays = None, []
        for time, is_start in sorted(events):
            if begun is not None:
                self._add(begun, time, f"'{starts.key}' comes again before any '{stops.key}'" * is_start)
            elif not is_start:
                strays.append(time)
            begun = time if is_start else None
        if begun is not None:
            self._add(begun, max(self.last, begun), f"the recording ends before any '{stops.key}'")
        self._note(stops.key, "comes without a start, and is passed over", strays)

    def _discard(self, signal: Samples) -> None:
        """Such a word may come during a take, or in the pause after it."""
        starts = [take.start for take in self.found]
        for time in signal.discards.tolist() if self.settings.unfinished != "keep" else ():
            if (place := bisect_left(starts, time) - 1) >= 0:
                cause = f"'{signal.key}' says to discard it, {(time - self.first) / SECOND:,.1f} s into the recording"
                self.found[place] = replace(self.found[place], problem=f"{cause}. {_REMEDY}")

    def _by_value(self, signal: Samples) -> None:
        texts = [str(value).strip() for value in signal.values[signal.changes].tolist()]
        bounds = [*signal.times[signal.changes].tolist(), max(self.last, *signal.times[-1:].tolist())]
        runs = [(text, *span) for text, span in zip(texts, pairwise(bounds), strict=True)]
        bounce, kept = self._bounce([stop - start for _, start, stop in runs]), list[tuple[str, int, int]]()
        self._note(signal.key, "flickers, which starts no take", [a for _, a, b in runs if b - a < max(bounce, 1)])
        for text, start, stop in (run for run in runs if run[2] - run[1] >= max(bounce, 1)):
            kept.append((text, kept.pop()[1] if kept and kept[-1][0] == text else start, stop))
        for _, start, stop in (run for run in kept if run[0].lower() not in _NO_TAKE):
            self._add(start, stop)

    def _between_gaps(self, clocks: Sequence[Array], gap: float) -> None:
        spans = [(self.first, self.last)]
        for times in clocks:
            breaks = np.flatnonzero(np.diff(times) > gap)
            running = list(
                zip(times[np.r_[0, breaks + 1]].tolist(), (times[np.r_[breaks, -1]] + 1).tolist(), strict=True)
            )
            spans = list(_overlaps(spans, running))
        bounce = self._bounce([stop - start for start, stop in spans])
        self._note("episodes.gap_seconds", "leaves only a moment", [a for a, b in spans if b - a < max(bounce, 2)])
        for start, stop in (span for span in spans if span[1] - span[0] >= max(bounce, 2)):
            self._add(start, stop)


def _overlaps(first: Sequence[_Span], second: Sequence[_Span]) -> Iterator[_Span]:
    place = 0
    for start, stop in first:
        while place < len(second) and second[place][1] <= start:
            place += 1
        for other in (second[later] for later in range(place, len(second))):
            if other[0] >= stop:
                break
            yield max(start, other[0]), min(stop, other[1])
