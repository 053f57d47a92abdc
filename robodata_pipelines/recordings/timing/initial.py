"""What a command or an on/off value is before its first message: `align.initial`, or the gripper's own state."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, suggest
from robodata_pipelines.recordings import arms
from robodata_pipelines.recordings.model import Initial, Stream
from robodata_pipelines.recordings.row_map import RowMap
from robodata_pipelines.recordings.slices import parse_slice, with_picks
from robodata_pipelines.recordings.timing.tracks import Track
from robodata_pipelines.settings.sections import InitialValue

_REACH = 4
"""A gripper that holds something stops short of its command, but by less than this many times its own values."""


def given(value: InitialValue, streams: Sequence[Stream]) -> Initial:
    """From an entry of `align.initial`."""
    if not isinstance(value, str):
        return Initial(tuple(map(float, value if isinstance(value, tuple) else (value,))))
    source = parse_slice(value)
    key = source.key.strip("/")
    if not (stream := next((stream for stream in streams if stream.key == key and stream.form == "array"), None)):
        hint = suggest(key, [stream.key for stream in streams]).rstrip(".")
        raise BadEpisodeError(f"`align.initial` takes values from '{key}', which it lacks. {hint}")
    width = math.prod(stream.shape)
    source = source if source.part or source.key == value else with_picks(value, source, stream.names, width)
    return Initial(stream=stream, places=tuple(source.places(width)))


def fitted(initial: Initial, stream: Stream) -> Initial:
    count, width = len(initial.places or initial.values), math.prod(stream.shape)
    if count != width and (initial.stream or count != 1):
        raise BadEpisodeError(f"`align.initial` gives '{stream.key}' {count} values, but it has {width}. Correct it")
    if not stream.dtype.startswith("float") and stream.form == "array":
        with np.errstate(invalid="ignore"):
            is_held = np.array_equal(np.array(initial.values).astype(stream.dtype), initial.values)
        if not is_held or (initial.stream and not np.can_cast(initial.stream.dtype, stream.dtype)):
            cause = f"'{stream.key}' is {stream.dtype}, which cannot hold what `align.initial` gives it"
            raise BadEpisodeError(f"{cause}. Give it a value of that type")
    return initial


def own_state(command: Stream, states: Sequence[Stream]) -> Initial | None:
    found = arms.own_state(command, states) if command.dtype.startswith("float") else None
    return Initial(stream=found[0], places=found[1]) if found else None


def measures_alike(command: Track, state: Track, places: Sequence[int]) -> bool:
    """False if the state goes elsewhere than it is told to, as it does in another unit or direction."""
    told, measured = command.values, state.values[:, places]
    before = state.at(command.times)[:, places]
    settled = state.at(np.append(command.times[1:], state.times[-1]))[:, places]
    with np.errstate(invalid="ignore"):
        size, errors = np.abs(measured).max(axis=0), np.abs(settled - told)
        is_far = errors.max(axis=0) > _REACH * size
        is_far |= (np.ptp(told, axis=0) > 0) & (np.ptp(measured, axis=0) > _REACH * np.ptp(told, axis=0))
        goes_away = (errors - np.abs(before - told)).sum(axis=0) > 0.5 * np.ptp(measured, axis=0)
    return not ((np.ptp(measured, axis=0) > 0.05 * size) & (is_far | goes_away)).any()


def lacking(key: str, cause: str) -> str:
    return f"{cause}. Say what it is until then, with `align: {{initial: {{{key}: VALUE}}}}` or a key in place of VALUE"


def throughout(stream: Stream, rows: int, initial: Initial) -> Stream:
    """For a stream that has no sample in an episode."""
    row_map = RowMap.of(np.full(rows, -1))
    return replace(stream, rows=rows, samples=0, row_map=row_map, timing=None, fault="", initial=initial)


def with_paired_source(stream: Stream, paired: Sequence[Stream]) -> Stream:
    """Its initial values come from the rows of that stream, not from its samples."""
    if not (stream.initial and (source := stream.initial.stream)):
        return stream
    rows = next(other for other in paired if other.key == source.key)
    return replace(stream, initial=replace(stream.initial, stream=replace(rows, timing=None)))
