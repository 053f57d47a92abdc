"""Gives every stream of an episode a row for each moment of one steady grid. Times are whole nanoseconds."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, counted, some
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.kinds import holds_pictures
from robodata_pipelines.recordings.model import Omission, RawEpisode, RowMap, Stream, Timing
from robodata_pipelines.remarks import Remark, about, notice, warning

_LEAST_MAX_AGE, _PERIODS, _LONGEST_STEP_BACK = 0.25, 5, 2_000_000
_PARTIAL = Omission("it covers only a part of the episode. Naming it under `rename` cuts the episode to that")
_FAULTY = Omission("it falls silent for longer than `align.max_age`, or cannot take its `align.method`")
SECOND = 10**9
MAX_ROWS = 10_000_000
_SLACK = 500
"""A float64 holds today's date to about this."""
_PHASES = 16
_LATER_PART = re.compile(r"_\d{4}(-\d\d){5}_[1-9]\d*\.bag$")
"""As `rosbag record --split` names them."""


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

    @cached_property
    def watched(self) -> dict[str, Array]:
        """The times of each thing that must not fall silent, by its name: the stream, or each of its joints."""
        key = self.stream.key
        return {f"'{joint}' in '{key}'": times for joint, times in self.by_joint.items()} or {f"'{key}'": self.times}

    def longest_silence(self, times: Array) -> float:
        return self.max_age * SECOND if self.max_age else max(_LEAST_MAX_AGE * SECOND, _PERIODS * period_of(times))

    @cached_property
    def end(self) -> float:
        """A command that is sent only now and then holds for good. One that is sent steadily ends like a sensor."""
        if not self.is_command:
            return min(int(times[-1]) for times in self.watched.values())
        is_unbroken = self.is_frequent and np.diff(self.times).max() <= self.longest_silence(self.times)
        return int(self.times[-1]) if is_unbroken else math.inf

    @property
    def is_frequent(self) -> bool:
        return len(self.times) > _PERIODS and period_of(self.times) <= _LEAST_MAX_AGE * SECOND


def in_order(key: str, times: Array) -> Array:
    """Two threads can log a moment out of turn. More than that is a clock that was set back."""
    highest = np.maximum.accumulate(times)
    if len(back := np.flatnonzero(highest - times > _LONGEST_STEP_BACK)):
        row = int(back[0])
        step, into = (highest[row] - times[row]) / SECOND, (highest[row] - times[0]) / SECOND
        cause = f"the clock of '{key}' steps back by {step:.4g} s at sample {row}, {into:.2f} s in"
        raise BadEpisodeError(f"{cause}. Choose another with `align`, or `exclude` it")
    return highest


def pair(
    tracks: Sequence[Track], required: Collection[str], fps: Fraction | None, source: str
) -> tuple[list[Stream], dict[str, Omission], list[Remark]]:
    """The streams, now of one length; those that a fault leaves out; and remarks. A `required` one's fault raises."""
    needed = [track for track in tracks if track.stream.key in required]
    # From when every stream has begun until the first one ends.
    late, early = max(needed, key=lambda track: track.times[0]), min(needed, key=lambda track: track.end)
    start, end = int(late.times[0]), int(min(early.end, max(track.times[-1] for track in needed)))
    if end < start:
        gap = f"'{late.stream.key}' begins {(start - end) / SECOND:,.4g} s after '{early.stream.key}' has ended"
        remedy = "If their clocks differ, set `align.offsets` or `align.time`; else `drop` one"
        raise BadEpisodeError(f"{gap}, so they have no moment in common. {remedy}")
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
    fps = fps or Fraction(max(1, round(min(SECOND / (period_of(track.times) or SECOND) for track in needed))))
    cameras = [track for track in needed if holds_pictures(track.stream)]
    at_the_rate = [track for track in needed if abs(period_of(track.times) * fps / SECOND - 1) < 0.05]
    rows = best_grid(first, last, fps, [(track.times, track.method) for track in cameras or at_the_rate])
    origin = min(int(track.times[0]) for track in needed)
    streams = [_on(rows, track, fps, origin) for track in tracks if track.stream.key not in left_out]
    text = "is sampled at each row's time like a sensor, so a reward or a flag that lasts for one sample can be lost."
    remarks += [about(stream.key, warning("outcomes_dropped", text)) for stream in streams if roles.outcome(stream.key)]
    return streams, left_out, remarks


def _faults(track: Track, start: int, end: int) -> Iterator[str]:
    key, is_picture = track.stream.key, holds_pictures(track.stream)
    if track.method == "linear" and (is_picture or track.by_joint or not track.stream.dtype.startswith("float")):
        numbers = "other joints in each message" if track.by_joint else track.stream.dtype
        what = "pictures" if is_picture else numbers
        yield f"'{key}' holds {what}, and so cannot be `linear`. Set `align: {{method: {{{key}: previous}}}}`"
    for name, times in () if track.is_command else track.watched.items():
        silences = np.where((times[1:] > start) & (times[:-1] < end), np.minimum(times[1:], end) - times[:-1], 0)
        for row in np.flatnonzero(silences > track.longest_silence(times))[:1].tolist():
            gap, into = (times[row + 1] - times[row]) / SECOND, max(0, times[row] - start) / SECOND
            remedy = f"Record it again, `exclude` it, or allow that with `align: {{max_age: {{{key}: SECONDS}}}}`"
            yield f"{name} is silent for {gap:,.2f} s, from {into:.2f} s into the episode. {remedy}"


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
    taken, shares = samples_at(track.times, rows, track.method)
    if track.is_command and track.method != "previous":
        held = samples_at(track.times, rows, "previous")[0]
        is_pause = np.diff(track.times, append=track.times[-1])[held] > track.longest_silence(track.times)
        taken, shares = np.where(is_pause, held, taken), None if shares is None else np.where(is_pause, 0, shares)
    steps, ages = np.diff(track.times) / 1e6, np.abs(rows - track.times[taken]) / 1e6
    for times in track.by_joint.values():
        ages = np.maximum(ages, np.abs(rows - times[samples_at(times, track.times[taken], "previous")[0]]) / 1e6)
    repeated, skipped = slips(taken, stride_of(track.times, fps)) if holds_pictures(track.stream) else (0, 0)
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


def period_of(times: Array) -> float:
    """The usual time between samples. Those of one batch may share a time, and 0 means that all do."""
    steps = np.diff(times)
    return float(np.median(steps[steps > 0])) if (steps > 0).any() else 0


def rows_between(start: int, end: int, fps: Fraction) -> Array:
    count = max(0, (end + _SLACK - start) * fps // SECOND + 1)
    if count > MAX_ROWS:
        cause = f"it would last {(end - start) / SECOND:,.0f} s, beyond the limit of {MAX_ROWS:,} rows"
        raise BadEpisodeError(f"{cause}. Check its clocks")
    return np.asarray(start + np.rint(np.arange(count) * float(SECOND / fps)).astype(np.int64))


def samples_at(times: Array, grid: Array, method: str) -> tuple[Array, Array | None]:
    """Each row's sample; and for `linear`, how far the row lies from that towards the next."""
    before = np.maximum(np.searchsorted(times, grid + _SLACK, "right") - 1, 0)
    if method == "previous":
        return before, None
    after = np.minimum(before + 1, len(times) - 1)
    if method == "nearest":
        return np.where(times[after] - grid < grid - times[before], after, before), None
    spans = times[after] - times[before]
    return before, np.where(spans > 0, np.maximum(grid - times[before], 0) / np.maximum(spans, 1), 0)


def slips(rows: Array, stride: int) -> tuple[int, int]:
    """How many samples are repeated, and how many are skipped beyond those that a faster stream has to lose."""
    steps = np.diff(rows)
    return int((steps == 0).sum()), int(np.maximum(steps - stride, 0).sum())


def stride_of(times: Array, fps: Fraction) -> int:
    return max(1, int(np.ceil(SECOND / fps / (period_of(times) or SECOND) - 0.1)))


def best_grid(start: int, end: int, fps: Fraction, steady: Sequence[tuple[Array, str]]) -> Array:
    """In the phase in which the `steady` streams, each with its method, slip least, and of those are freshest."""
    period, phases = round(SECOND / fps), {0}
    for times, _ in steady:
        offsets = np.sort(((times[(times >= start) & (times <= end)] - start) % float(SECOND / fps)).astype(np.int64))
        # Just after the latest of its samples, as they scatter within one period.
        phases |= {int(offsets[np.diff(offsets, append=offsets[0] + period).argmax()]) + 1} if len(offsets) else set()
        phases |= {period * step // _PHASES for step in range(_PHASES)}
    strides = [stride_of(times, fps) for times, _ in steady]

    def cost(grid: Array) -> tuple[int, float]:
        chosen = [(times, samples_at(times, grid, method)[0]) for times, method in steady]
        slipped = sum(sum(slips(rows, stride)) for (_, rows), stride in zip(chosen, strides, strict=True))
        return slipped, round(sum(float(np.abs(grid - times[rows]).mean()) for times, rows in chosen), -4)

    grids = (rows_between(start + (phase if period - phase > _SLACK else 0), end, fps) for phase in sorted(phases))
    return min((grid for grid in grids if len(grid)), key=cost)


def timings(episodes: Sequence[RawEpisode]) -> dict[str, Timing]:
    """By key, over all episodes: means of what is usual, the worst of what is longest, and sums of the counts."""
    by_key: dict[str, list[Timing]] = defaultdict(list)
    for stream in (stream for episode in episodes for stream in episode.streams):
        by_key[stream.key] += [stream.timing] if stream.timing else []
    return {key: _pooled(group) for key, group in by_key.items() if group}


def _pooled(group: list[Timing]) -> Timing:
    values = {name: [getattr(timing, name) for timing in group] for name in asdict(group[0])}
    pooled: dict[str, Any] = {name: round(sum(numbers) / len(group), 3) for name, numbers in values.items()}
    pooled |= {name: max(values[name]) for name in ("longest_gap_ms", "max_age_ms")}
    return Timing(**pooled | {name: sum(values[name]) for name in ("repeated", "skipped")})


def remarks_on(episodes: Sequence[RawEpisode], required: Set[str], pictures: Set[str]) -> Iterator[Remark]:
    if not (by_key := timings(episodes)):
        return
    told = []
    for key, timing in ((key, timing) for key, timing in by_key.items() if key in required):
        slips = f", {counted(timing.repeated, 'picture')} repeated and {timing.skipped:,} skipped" * (key in pictures)
        told.append(f"'{key}' {timing.mean_age_ms:.0f} ms (at most {timing.max_age_ms:,.0f}{slips})")
    ages = f" A row's sample is this old on average: {some(told, 20)}." * bool(told)
    yield notice("paired", f"The streams are paired by time.{ages}")
    if parts := [episode.source for episode in episodes if _LATER_PART.search(episode.recording)]:
        text = "It looks like a later part of a split bag. To join the parts, put them in a folder that ends in `.bag`."
        yield warning("split_bag", text, parts)
    if by_row := [episode.source for episode in episodes if not any(stream.timing for stream in episode.streams)]:
        text = "Its arrays happen to be equally long, so it is paired by row, unlike the others. Set `align: true`."
        yield warning("paired_by_row", text, by_row)
