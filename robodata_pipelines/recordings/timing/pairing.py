"""Gives every stream of an episode a row for each moment of one steady grid."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.kinds import apparent_kind
from robodata_pipelines.recordings.model import Omission, Stream, Timing
from robodata_pipelines.recordings.row_map import RowMap
from robodata_pipelines.recordings.timing import grid
from robodata_pipelines.recordings.timing.grid import SECOND
from robodata_pipelines.remarks import Remark, about, warning

_LEAST_MAX_AGE, _PERIODS, _LONGEST_STEP_BACK = 0.25, 5, 2_000_000
_PARTIAL = Omission("it covers only a part of the episode. Naming it under `rename` cuts the episode to that")
_FAULTY = Omission("it falls silent for longer than `align.max_age`, or cannot take its `align.method`")


@dataclass(frozen=True, eq=False)
class Track:
    """A stream with its times, and how it is to be paired. `by_joint` are each joint's own times, if they differ."""

    stream: Stream
    times: Array
    is_command: bool = False
    method: str = "previous"
    max_age: float | None = None
    by_joint: Mapping[str, Array] = field(default_factory=dict)
    quaternions: tuple[int, ...] = ()

    @property
    def is_picture(self) -> bool:
        return apparent_kind(self.stream) in ("camera", "depth", "labels")

    @cached_property
    def watched(self) -> dict[str, Array]:
        """The times of each thing that must not fall silent, by its name: the stream, or each of its joints."""
        key = self.stream.key
        return {f"'{joint}' in '{key}'": times for joint, times in self.by_joint.items()} or {f"'{key}'": self.times}

    def longest_silence(self, times: Array) -> float:
        return self.max_age * SECOND if self.max_age else max(_LEAST_MAX_AGE * SECOND, _PERIODS * grid.period_of(times))

    @cached_property
    def end(self) -> float:
        """A command that is sent only now and then holds for good. One that is sent steadily ends like a sensor."""
        if not self.is_command:
            return min(int(times[-1]) for times in self.watched.values())
        is_unbroken = self.is_frequent and np.diff(self.times).max() <= self.longest_silence(self.times)
        return int(self.times[-1]) if is_unbroken else math.inf

    @property
    def is_frequent(self) -> bool:
        return len(self.times) > _PERIODS and grid.period_of(self.times) <= _LEAST_MAX_AGE * SECOND


def in_order(key: str, times: Array) -> Array:
    """Two threads can log a moment out of turn. More than that is a clock that was set back."""
    highest = np.maximum.accumulate(times)
    if len(back := np.flatnonzero(highest - times > _LONGEST_STEP_BACK)):
        row = int(back[0])
        raise BadEpisodeError(
            f"the clock of '{key}' steps back by {(highest[row] - times[row]) / SECOND:.4g} s at sample {row}, "
            f"{(highest[row] - times[0]) / SECOND:.2f} s in. Choose another with `align`, or `exclude` it"
        )
    return highest


@dataclass
class Paired:
    """The streams, now of one length; those that could not take part, and why; and what to tell the user."""

    streams: list[Stream]
    left_out: dict[str, Omission]
    remarks: list[Remark]


def pair(tracks: Sequence[Track], required: Collection[str], fps: Fraction | None, source: str) -> Paired:
    """A fault of a `required` stream raises. Any other stream is left out for its fault."""
    needed = [track for track in tracks if track.stream.key in required]
    start, end = _overlap(needed)
    for fault in (fault for track in needed for fault in _faults(track, start, end)):
        raise BadEpisodeError(fault)
    remarks, left_out = list(_shortened(needed, start, end, source)), {}
    room = min(max(SECOND / 2, (end - start) / 10), (end - start) / 3)
    first, last = start, end
    for track in (track for track in tracks if track.stream.key not in required):
        if track.times[0] - start > room or end - track.end > room:
            left_out[track.stream.key] = _PARTIAL
        elif next(_faults(track, start, end), ""):
            left_out[track.stream.key] = _FAULTY
        else:
            first, last = max(first, int(track.times[0])), int(min(last, track.end))
    # Only `inspect` gets by without a rate.
    fps = fps or Fraction(max(1, round(min(SECOND / (grid.period_of(track.times) or SECOND) for track in needed))))
    cameras = [track for track in needed if track.is_picture]
    at_the_rate = [track for track in needed if abs(grid.period_of(track.times) * fps / SECOND - 1) < 0.05]
    rows = grid.best_grid(first, last, fps, [(track.times, track.method) for track in cameras or at_the_rate])
    origin = min(int(track.times[0]) for track in needed)
    streams = [_on(rows, stream, fps, origin) for stream in tracks if stream.stream.key not in left_out]
    text = "is sampled at each row's time like a sensor, so a reward or a flag that lasts for one sample can be lost."
    remarks += [about(stream.key, warning("outcomes_dropped", text)) for stream in streams if roles.outcome(stream.key)]
    return Paired(streams, left_out, remarks)


def _overlap(needed: Sequence[Track]) -> tuple[int, int]:
    """From when every stream has begun until the first one ends."""
    late, early = max(needed, key=lambda track: track.times[0]), min(needed, key=lambda track: track.end)
    start, end = int(late.times[0]), int(min(early.end, max(track.times[-1] for track in needed)))
    if end < start:
        raise BadEpisodeError(
            f"'{late.stream.key}' begins {(start - end) / SECOND:,.4g} s after '{early.stream.key}' has ended, so they "
            "have no moment in common. If their clocks differ, set `align.offsets` or `align.time`; else `drop` one"
        )
    return start, end


def _faults(track: Track, start: int, end: int) -> Iterator[str]:
    key = track.stream.key
    if track.method == "linear" and (track.is_picture or track.by_joint or not track.stream.dtype.startswith("float")):
        numbers = "other joints in each message" if track.by_joint else track.stream.dtype
        what = "pictures" if track.is_picture else numbers
        yield f"'{key}' holds {what}, and so cannot be `linear`. Set `align: {{method: {{{key}: previous}}}}`"
    for name, times in () if track.is_command else track.watched.items():
        silences = np.where((times[1:] > start) & (times[:-1] < end), np.minimum(times[1:], end) - times[:-1], 0)
        for row in np.flatnonzero(silences > track.longest_silence(times))[:1].tolist():
            yield (
                f"{name} is silent for {(times[row + 1] - times[row]) / SECOND:,.2f} s, from "
                f"{max(0, times[row] - start) / SECOND:.2f} s into the episode. Record it again, `exclude` it, or "
                f"allow that with `align: {{max_age: {{{key}: SECONDS}}}}`"
            )


def _shortened(needed: Sequence[Track], start: int, end: int, source: str) -> Iterator[Remark]:
    """A camera that dies halfway would otherwise cut the episode in silence."""
    longest = max(int(track.times[-1] - track.times[0]) for track in needed)
    earliest, latest = min(track.times[0] for track in needed), max(track.times[-1] for track in needed)
    for track in needed:
        losses = {
            "begins late, so the episode lacks its start.": (start - earliest) * (track.times[0] == start),
            "ends early, so the episode lacks its end.": (latest - end) * (track.end == end),
        }
        if track.is_frequent and (held := end - track.times[-1]) > max(SECOND, longest / 10):
            remark = warning("held_command", "stops early, so its last command is held to the end.", [source])
            yield replace(about(track.stream.key, remark), detail=f"{held / SECOND:,.1f} s")
        for (text, lost), edge, row in zip(losses.items(), (start, end), (0, -1), strict=True):
            if lost > max(SECOND, longest / 10):
                joints = [f", because of '{joint}'" for joint, times in track.by_joint.items() if times[row] == edge]
                remark = about(track.stream.key, warning("short_overlap", text, [source]))
                yield replace(remark, detail=f"{lost / SECOND:,.1f} s{''.join(joints[:1])}")


def _on(rows: Array, track: Track, fps: Fraction, origin: int) -> Stream:
    # A command holds until the next one, so nothing leads up to one that comes after a pause.
    taken, shares = grid.taken(track.times, rows, track.method)
    if track.is_command and track.method != "previous":
        held = grid.taken(track.times, rows, "previous")[0]
        is_pause = np.diff(track.times, append=track.times[-1])[held] > track.longest_silence(track.times)
        taken, shares = np.where(is_pause, held, taken), None if shares is None else np.where(is_pause, 0, shares)
    steps, ages = np.diff(track.times) / 1e6, np.abs(rows - track.times[taken]) / 1e6
    for times in track.by_joint.values():
        ages = np.maximum(ages, np.abs(rows - times[grid.taken(times, track.times[taken], "previous")[0]]) / 1e6)
    repeated, skipped = grid.slips(taken, grid.stride_of(track.times, fps)) if track.is_picture else (0, 0)
    timing = Timing(
        rate_hz=round(1000 / float(steps.mean()), 3) if steps.any() else 0,
        jitter_ms=round(float(np.abs(steps - np.median(steps)).mean()), 3) if len(steps) else 0,
        longest_gap_ms=round(float(steps.max(initial=0)), 3),
        offset_ms=round(int(track.times[0] - origin) / 1e6, 3),
        mean_age_ms=round(float(ages.mean()), 3),
        max_age_ms=round(float(ages.max()), 3),
        repeated=repeated,
        skipped=skipped,
    )
    paired = replace(track.stream, rows=len(rows), timing=timing)
    if paired.form == "video":
        return replace(paired, frame_stamps=tuple(np.array(paired.frame_stamps)[taken].tolist()))
    return replace(paired, row_map=RowMap.of(taken, shares), quaternions=track.quaternions)
