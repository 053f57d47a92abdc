"""Moves the times inside a LeRobot dataset's columns along with its rows: language, and lists of subtasks."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.metadata_repair import TOLERANCE_SECONDS
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.row_map import Steps, owners

_SPAN_LIST = re.compile(r"(.*)start_(frames|times)")
_SPAN_KEYS = (("start", "end"), ("start_frame", "end_frame"))


@dataclass(frozen=True)
class TimeShift:
    """`kept` are the rows of the source's episode that stay. `before` and `fps` are the two rates."""

    kept: Steps
    before: Fraction
    fps: Fraction

    def frame(self, row: float) -> int:
        """The first frame at or after a row of the source; or their number, if there is none."""
        return min(max(0, math.ceil((row - self.kept.start) / self.kept.step)), len(self.kept))

    def seconds(self, times: Array) -> Array:
        """A time on a frame becomes that frame's own, since lerobot compares the two exactly."""
        frames = (times.astype(np.float64) * float(self.before) - float(self.kept.start)) / float(self.kept.step)
        slack = (TOLERANCE_SECONDS + np.abs(times) * 2.0**-23) * float(self.before) / float(self.kept.step)
        frames = np.where(np.abs(frames - np.rint(frames)) <= slack, np.rint(frames), frames)
        return np.asarray(frames * self.fps.denominator / self.fps.numerator)


def _fields(column: pa.Array) -> set[str]:
    item = getattr(column.type, "value_type", pa.null())
    return {field.name for field in item} if pa.types.is_struct(item) else set()


def has_times(column: pa.Array) -> bool:
    """Whether each note says from when it holds. If not, it is an event of its own row."""
    return "timestamp" in _fields(column)


def _with_field(notes: pa.StructArray, name: str, values: Any) -> pa.StructArray:
    fields = list(notes.type)
    columns = [pa.array(values, field.type) if field.name == name else notes.field(field.name) for field in fields]
    return pa.StructArray.from_arrays(columns, fields=fields)


def _in_rows(notes: pa.Array, rows: Array, count: int, like: pa.DataType) -> pa.Array:
    offsets = np.searchsorted(rows, np.arange(count + 1)).astype(np.int32)
    # Arrow's cast spoils a field that is null throughout, so a plain list gets its type at once.
    lists = pa.ListArray.from_arrays(offsets, notes, like if pa.types.is_list(like) else None)
    return lists if lists.type == like else lists.cast(like)


def _notes(column: pa.Array) -> tuple[pa.StructArray, Array]:
    """All of them, and the row of each."""
    counts = column.value_lengths().fill_null(0).to_numpy()
    return column.flatten(), np.repeat(np.arange(len(column)), counts)


def shifted_notes(column: pa.Array, shift: TimeShift) -> pa.Array:
    """Of the notes from before the first frame, the last of each kind holds from there. Those after the end go."""
    notes, rows = _notes(column)
    times = shift.seconds(notes.field("timestamp").to_numpy(zero_copy_only=False))
    names = [name for name in ("style", "role", "camera") if name in _fields(column)]
    early = np.flatnonzero(times <= 0)
    kinds = list(zip(rows[early].tolist(), *(notes.field(name).take(early).to_pylist() for name in names), strict=True))
    latest: dict[object, float] = {}
    for kind, time in zip(kinds, times[early].tolist(), strict=True):
        latest[kind] = max(time, latest.get(kind, time))
    stays = ~(times >= float(len(shift.kept) / shift.fps))
    stays[early] = times[early] == [latest[kind] for kind in kinds]
    notes = _with_field(notes, "timestamp", np.maximum(times, 0).astype(np.float32))
    return _in_rows(notes.filter(stays), rows[stays], len(column), column.type)


def moved_events(column: pa.Array, kept: Steps) -> pa.Array:
    """From all rows to the `kept` ones. Each event goes to the row that takes its place."""
    if not _fields(column):
        return column.take(np.array(kept))
    notes, rows = _notes(column)
    return _in_rows(notes, owners(np.array(kept), len(column))[rows], len(kept), column.type)


def with_cameras(column: pa.Array, names: Mapping[str, str | None]) -> pa.Array:
    """With the new name of each camera. A note on a camera that has none goes with it."""
    if not names or "camera" not in _fields(column):
        return column
    notes, rows = _notes(column)
    cameras = notes.field("camera").to_pylist()
    stays = np.array([names.get(camera, "") is not None for camera in cameras], bool)
    notes = _with_field(notes, "camera", [names.get(camera, camera) for camera in cameras])
    return _in_rows(notes.filter(stays), rows[stays], len(column), column.type)


def shifted_spans(columns: Mapping[str, Any], shift: TimeShift) -> dict[str, Any]:
    """For an episode's own columns: SARM's lists side by side, and lists of spans such as GR00T's `sub_tasks`."""
    moved = {name: _of_records(value, shift) if isinstance(value, list) else value for name, value in columns.items()}
    for prefix in {match[1] for name in columns if (match := _SPAN_LIST.fullmatch(name))}:
        lists = {name: value for name, value in moved.items() if name.startswith(prefix) and isinstance(value, list)}
        stays: list[bool] = []
        for unit in ("times", "frames"):
            starts, ends = (lists.get(f"{prefix}{side}_{unit}") for side in ("start", "end"))
            if starts and ends and len(starts) == len(ends) and all(map(_is_number, (*starts, *ends))):
                spans = [_span(*pair, shift, unit) for pair in zip(starts, ends, strict=True)]
                lists[f"{prefix}start_{unit}"], lists[f"{prefix}end_{unit}"] = map(list, zip(*spans, strict=True))
                stays = [new[0] < new[1] or start == end for new, start, end in zip(spans, starts, ends, strict=True)]
        for name, values in lists.items():
            if len(values) == len(stays):
                moved[name] = [value for value, is_kept in zip(values, stays, strict=True) if is_kept]
    return moved


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _span(start: float, end: float, shift: TimeShift, unit: str) -> tuple[float, float]:
    if unit == "frames":
        return shift.frame(start), shift.frame(end)
    first, last = np.clip(shift.seconds(np.array([start, end])), 0, float(len(shift.kept) / shift.fps)).tolist()
    return first, last


def _of_records(records: list[Any], shift: TimeShift) -> list[Any]:
    for start, end in _SPAN_KEYS:
        values = [record.get(key) if isinstance(record, dict) else None for record in records for key in (start, end)]
        if values and all(map(_is_number, values)):
            unit = "frames" if all(isinstance(value, int) for value in values) else "times"
            spans = ((record, _span(record[start], record[end], shift, unit)) for record in records)
            return [record | {start: first, end: last} for record, (first, last) in spans if first < last]
    return records
