"""Gives every stream of an episode a row for each moment of one steady grid. Times are whole nanoseconds."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.kinds import holds_pictures
from robodata_pipelines.recordings.model import Omission, Stream, Timing
from robodata_pipelines.recordings.row_map import RowMap
from robodata_pipelines.recordings.timing import initial
from robodata_pipelines.recordings.timing.span import Span, silence, unfit_method
from robodata_pipelines.recordings.timing.tracks import LEAST_MAX_AGE, SECOND, Kind, Track, period_of
from robodata_pipelines.remarks import Remark

_PARTIAL = Omission("it covers only a part of the episode. Naming it under `rename` cuts the episode to that")
_LATE = Omission("it begins late. `align.initial` can say what it is until then")
_FAULTY = Omission("it falls silent for longer than `align.max_age`, or cannot take its `align.method`")
_FAR = 60 * SECOND
"""An event that lies further from its episode is on another clock."""
MAX_FRAMES = 10_000_000
_SLACK = 500
"""A float64 holds today's date to about this."""
_PHASES = 16


def pair(
    tracks: Sequence[Track],
    required: Collection[str],
    grippers: Collection[str],
    fps: Fraction | None,
    source: str,
    bounds: tuple[int, int] | None,
) -> tuple[list[Stream], dict[str, Omission], list[Remark], int]:
    """The streams, now of one length; those that a fault leaves out; remarks; and the time of the first row.

    A `required` one's fault raises. The `grippers` never shorten the episode, and carry their fault with them.
    """
    needed = [track for track in tracks if track.stream.key in required]
    span, left_out = Span(needed, source, bounds), dict[str, Omission]()
    room = min(max(SECOND / 2, (span.end - span.start) / 10), (span.end - span.start) / 3)
    first, last = span.start, span.end
    for track in tracks:
        key = track.stream.key
        if track.kind is Kind.EVENT and not bounds:
            _check_events(track, span, key in required, left_out)
        if key in required or key in grippers or key in left_out:
            continue
        if track.start - span.start > room and not track.initial:
            left_out[key] = _PARTIAL if track.kind is Kind.SENSOR else _LATE
        elif span.end - track.end > room:
            left_out[key] = _PARTIAL
        elif unfit_method(track) or silence(track, span.start, span.end):
            left_out[key] = _FAULTY
        elif not track.initial or (track.is_frequent and track.start - span.start <= min(room, LEAST_MAX_AGE)):
            first, last = max(first, track.start), int(min(last, track.end))
    # Only `inspect` gets by without a rate.
    fps = fps or Fraction(max(1, round(min(SECOND / (period_of(track.times) or SECOND) for track in needed))))
    cameras = [track for track in needed if holds_pictures(track.stream)]
    at_the_rate = [track for track in needed if abs(period_of(track.times) * fps / SECOND - 1) < 0.05]
    rows = best_grid(first, last, fps, [(track.times, track.method) for track in cameras or at_the_rate])
    origin, streams = min(track.start for track in needed), []
    for track in (track for track in tracks if track.stream.key not in left_out):
        key = track.stream.key
        stream = _paired(
            rows, replace(track, initial=span.initials[key]) if key in span.initials else track, fps, origin
        )
        streams.append(replace(stream, fault=_gripper_fault(track, span)) if key in grippers else stream)
    return [initial.with_paired_source(stream, streams) for stream in streams], left_out, span.remarks, int(rows[0])


def _check_events(track: Track, span: Span, is_required: bool, left_out: dict[str, Omission]) -> None:
    distance = max(track.start - span.end, span.start - int(track.times[-1]))
    if distance > (LEAST_MAX_AGE if track.is_frequent else _FAR):
        cause = f"lies {distance / SECOND:,.4g} s outside the episode. If its clock differs, set `align.offsets`"
        if is_required:
            raise BadEpisodeError(f"'{track.stream.key}' {cause}")
        left_out[track.stream.key] = Omission(f"it {cause}")


def _gripper_fault(track: Track, span: Span) -> str:
    if not track.initial and (late := track.start - span.start) > LEAST_MAX_AGE:
        cause = f"the first message of '{track.stream.key}' comes {late / SECOND:,.2f} s in"
        return initial.lacking(track.stream.key, f"{cause}, and no state gives the gripper in the same unit")
    return unfit_method(track) or span.left_command(track)


def ticking(track: Track, origin: int) -> Timing:
    """As far as it goes without rows."""
    steps = np.diff(track.times) / 1e6
    return Timing(
        rate_hz=round(1000 / float(steps.mean()), 3) if steps.any() else 0,
        jitter_ms=round(float(np.abs(steps - np.median(steps)).mean()), 3) if len(steps) else 0,
        longest_gap_ms=round(float(steps.max(initial=0)), 3),
        offset_ms=round((track.start - origin) / 1e6, 3),
    )


def _paired(rows: Array, track: Track, fps: Fraction, origin: int) -> Stream:
    taken, shares = _samples_at(track.times, rows, "previous" if track.kind is Kind.EVENT else track.method)
    if track.kind is not Kind.SENSOR and track.method != "previous":
        # A command holds until the next one, so nothing leads up to one that comes after a pause.
        held = _samples_at(track.times, rows, "previous")[0]
        is_pause = np.diff(track.times, append=track.times[-1])[held] > track.longest_silence(track.times)
        taken, shares = np.where(is_pause, held, taken), None if shares is None else np.where(is_pause, 0, shares)
    is_early = rows + _SLACK < track.start
    ages = np.abs(rows - track.times[taken]) / 1e6
    for times in track.by_joint.values():
        ages = np.maximum(ages, np.abs(rows - times[_samples_at(times, track.times[taken], "previous")[0]]) / 1e6)
    ages[is_early] = 0
    repeated, skipped = _slips(taken, _samples_per_row(track.times, fps)) if holds_pictures(track.stream) else (0, 0)
    mean, most = round(float(ages.mean()), 3), round(float(ages.max()), 3)
    timing = replace(ticking(track, origin), mean_age_ms=mean, max_age_ms=most, repeated=repeated, skipped=skipped)
    paired = replace(track.stream, rows=len(rows), samples=track.stream.rows, timing=timing)
    paired = replace(paired, is_by_joint=bool(track.by_joint))
    if paired.form == "video":
        return replace(paired, frame_stamps=tuple(np.array(paired.frame_stamps)[taken].tolist()))
    if track.initial and (is_early.any() or track.first_rows):
        paired = replace(paired, initial=replace(track.initial, first_rows=track.first_rows))
        taken = np.where(is_early, -1, taken)
    return replace(paired, row_map=RowMap.of(taken, shares), quaternions=track.quaternions)


def _rows_between(start: int, end: int, fps: Fraction) -> Array:
    count = max(0, (end + _SLACK - start) * fps // SECOND + 1)
    if count > MAX_FRAMES:
        cause = f"it would last {(end - start) / SECOND:,.0f} s, beyond the limit of {MAX_FRAMES:,} rows"
        raise BadEpisodeError(f"{cause}. Check its clocks")
    return np.asarray(start + np.rint(np.arange(count) * float(SECOND / fps)).astype(np.int64))


def _samples_at(times: Array, grid: Array, method: str) -> tuple[Array, Array | None]:
    """Each row's sample; and for `linear`, how far the row lies from that towards the next."""
    before = np.maximum(np.searchsorted(times, grid + _SLACK, "right") - 1, 0)
    if method == "previous":
        return before, None
    after = np.minimum(before + 1, len(times) - 1)
    if method == "nearest":
        return np.where(times[after] - grid < grid - times[before], after, before), None
    spans = times[after] - times[before]
    return before, np.where(spans > 0, np.maximum(grid - times[before], 0) / np.maximum(spans, 1), 0)


def _slips(rows: Array, stride: int) -> tuple[int, int]:
    """How many samples are repeated, and how many are skipped beyond those that a faster stream has to lose."""
    steps = np.diff(rows)
    return int((steps == 0).sum()), int(np.maximum(steps - stride, 0).sum())


def _samples_per_row(times: Array, fps: Fraction) -> int:
    return max(1, int(np.ceil(SECOND / fps / (period_of(times) or SECOND) - 0.1)))


def best_grid(start: int, end: int, fps: Fraction, steady: Sequence[tuple[Array, str]]) -> Array:
    """In the phase in which the `steady` streams, each with its method, slip least, and of those are freshest."""
    period, phases = round(SECOND / fps), {0}
    for times, _ in steady:
        offsets = np.sort(((times[(times >= start) & (times <= end)] - start) % float(SECOND / fps)).astype(np.int64))
        # Just after the latest of its samples, as they scatter within one period.
        phases |= {int(offsets[np.diff(offsets, append=offsets[0] + period).argmax()]) + 1} if len(offsets) else set()
        phases |= {period * step // _PHASES for step in range(_PHASES)}
    strides = [_samples_per_row(times, fps) for times, _ in steady]

    def cost(grid: Array) -> tuple[int, float]:
        chosen = [(times, _samples_at(times, grid, method)[0]) for times, method in steady]
        slipped = sum(sum(_slips(rows, stride)) for (_, rows), stride in zip(chosen, strides, strict=True))
        return slipped, round(sum(float(np.abs(grid - times[rows]).mean()) for times, rows in chosen), -4)

    grids = (_rows_between(start + (phase if period - phase > _SLACK else 0), end, fps) for phase in sorted(phases))
    return min((grid for grid in grids if len(grid)), key=cost)
