"""Decides which arrays have a row for each step, how many steps an episode has, and whether the last are padding."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, some
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.kinds import apparent_kind, holds_pictures, is_required
from robodata_pipelines.recordings.model import NOT_PER_STEP, Omission, Stream, Streams, UnsoundError
from robodata_pipelines.recordings.streams import StreamReader, row_bytes
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.settings.options import DatasetSettings

_FEW_ROWS = 5
_SHORTEST = 3
"""Without a camera to confirm it, a shorter run of zeros may be a robot at rest."""


@dataclass(frozen=True, slots=True)
class Aligned:
    """An episode's streams that have a row for each step, and the number of steps."""

    steps: int
    streams: tuple[Stream, ...]
    one_longer: tuple[str, ...]
    """Observations with T+1 rows."""
    trimmed: bool
    """Whether `length_tolerance` cut rows off."""
    misfits: tuple[str, ...] = ()
    """Keys that no policy needs, and that lack a row for each step."""


def step_count(streams: Streams) -> int:
    counted = [stream for stream in streams if not roles.is_clock_or_counter(stream.key, stream.dtype)] or streams
    return _steps_among(tuple((stream.key, stream.rows, apparent_kind(stream)) for stream in counted))


@lru_cache(4096)
def _steps_among(arrays: tuple[tuple[str, int, str], ...]) -> int:
    rows = {key: count for key, count, _ in arrays if not roles.STATIC.search(key)}
    pictures = {key: count for key, count, kind in arrays if kind == "camera" and count > 1}
    if pictures and not any(roles.is_core(key) or roles.role(key) == "action" for key in rows):
        rows = pictures
    return roles.step_count(rows or {key: count for key, count, _ in arrays})


def not_per_step(episodes: Sequence[Streams], tolerance: int) -> dict[str, Omission]:
    """The keys to leave out, with reasons. One episode cannot tell a calibration from a cut-off array; all can."""
    seen: dict[str, list[tuple[Stream, int]]] = defaultdict(list)
    for streams in filter(None, episodes):
        steps = step_count(streams)
        for stream in streams:
            seen[stream.key].append((stream, steps))
    reasons = {}
    for key, cases in seen.items():
        if key == "compress_len":
            reasons[key] = Omission("it only gives the sizes of the encoded pictures", is_expected=True)
        elif key.startswith("initial_state/") or not _is_per_step(cases, tolerance):
            reasons[key] = NOT_PER_STEP
    return reasons


def _is_per_step(cases: list[tuple[Stream, int]], tolerance: int) -> bool:
    first = cases[0][0]
    is_picture = holds_pictures(first)
    is_a_parts_signal = roles.is_signal(first.key) and roles.is_core(posixpath.basename(first.key))
    if roles.is_core(first.key) or ((is_picture or is_a_parts_signal) and any(stream.rows > 1 for stream, _ in cases)):
        return True
    fitting = sum(-tolerance <= stream.rows - steps <= max(tolerance, 1) for stream, steps in cases)
    is_fixed = len({stream.rows for stream, _ in cases}) == 1 and len({steps for _, steps in cases}) > 1
    if roles.STATIC.search(first.key) or is_fixed or first.form == "text":
        return fitting == len(cases) or (first.rows > 4 and 2 * fitting >= len(cases))
    return fitting > 0 or any(stream.rows > 1 and abs(stream.rows - steps) <= 0.2 * steps for stream, steps in cases)


def align(streams: Streams, static: Collection[str], tolerance: int, required: Collection[str] = ()) -> Aligned:
    """Only the `required` keys have to fit; without any, all do."""
    streams = [stream for stream in streams if stream.key not in static]
    if not streams:
        raise BadEpisodeError("it has no arrays with a row for each step. Record it again, or `exclude` it")
    steps = step_count(streams)
    if steps and all(stream.rows == steps for stream in streams):
        return Aligned(steps, tuple(streams), (), False)
    needed = [stream for stream in streams if stream.key in required]
    if needed and not any(-tolerance <= stream.rows - steps <= max(tolerance, 1) for stream in needed):
        steps = step_count(needed)
    longer = [stream.key for stream in streams if stream.rows == steps + 1]
    longer = [key for key in longer if roles.role(key) in ("observation", "extra")]
    rows = {stream.key: stream.rows - (stream.key in longer) for stream in streams}
    low, high = (end([steps, *(rows[stream.key] for stream in needed)]) for end in (min, max))
    optional = [key for key in rows if needed and key not in required]
    misfits = [key for key in optional if not high - tolerance <= rows[key] <= low + tolerance]
    rows = {key: count for key, count in rows.items() if key not in misfits}
    shortest, longest = min(rows.values()), max(rows.values())
    if longest - shortest > tolerance and (not needed or high - low > tolerance):
        usual = next((key for key, count in rows.items() if count == steps), "the steps")
        cause = "They seem to have rates of their own, so they cannot be paired row by row"
        remedy = f"{cause}. If their times are recorded, set `align: true`. Otherwise `drop` the key"
        if (gap := longest - shortest) <= min(_FEW_ROWS, shortest):
            remedy = f"Record it again, `drop` the key, or set `length_tolerance: {gap}` if the arrays start together"
        odd = some(f"'{key}' has {count}" for key, count in rows.items() if count != steps)
        raise BadEpisodeError(f"its arrays have unequal lengths: '{usual}' has {steps} rows, but {odd}. {remedy}")
    if not shortest:
        raise BadEpisodeError("it has no steps. Record it again, or `exclude` it")
    return Aligned(shortest, tuple(streams), tuple(longer), longest > shortest, tuple(misfits))


def check_padding(
    reader: StreamReader, streams: Sequence[Stream], source: str, settings: DatasetSettings
) -> Iterator[Remark]:
    """Raises if the pictures or a jump show that an episode's last rows were never written. Else it warns of zeros."""
    vectors = [stream for stream in streams if stream.form == "array" and len(stream.shape) < 2 and stream.rows]
    stored = [stream for stream in vectors if not stream.lacks_chunks and not stream.unwritten]
    signals = [stream for stream in stored if is_required(stream)]
    if not signals or not all(_is_blank(reader, stream, stream.rows - 1) for stream in signals):
        return
    written, rows = 0, min(stream.rows for stream in signals)
    for stream in signals:
        is_used = reader.values(stream, range(stream.rows)).reshape(stream.rows, -1).any(axis=1)
        written = max(written, int(np.flatnonzero(is_used).max(initial=-1)) + 1)
    cameras = [stream for stream in streams if apparent_kind(stream) == "camera" and stream.rows >= rows]
    blank = [stream for stream in cameras if _is_blank(reader, stream, rows - 1)]
    text = f"all zero from row {written} of {rows} on, as when a recorder stops early in arrays of a fixed size"
    if 0 < written < rows and any(not _is_blank(reader, stream, 0) for stream in blank):
        raise BadEpisodeError(f"its numbers and pictures are {text}. Cut the arrays to {written} rows, or `exclude` it")
    if rows - written >= _SHORTEST and len(signals) > 1 and len(blank) == len(cameras):
        if settings.missing_chunks != "zeros" and all(_jumps_to_zero(reader, stream, written) for stream in signals):
            remedy = (
                f"Cut the arrays to {written} rows, `exclude` it, or set `missing_chunks: zeros` if zeros are meant"
            )
            raise UnsoundError(f"its action and state are {text}. {remedy}")
        text = "The action and the state end in zeros, as when a recorder stops early in arrays of a fixed size."
        remark = warning("zero_tail", f"{text} If so, cut the arrays or `exclude` the episode.", [source])
        yield replace(remark, detail=f"from row {written} of {rows}")


def _jumps_to_zero(reader: StreamReader, stream: Stream, written: int) -> bool:
    """A robot that comes to rest at zero gets there in steps like its others."""
    if written < 2:
        return False
    values = reader.values(stream, range(written)).reshape(written, -1).astype(np.float64)
    is_command = roles.role(stream.key) == "action"
    return is_command or bool((np.abs(values[-1]) > 3 * np.abs(np.diff(values, axis=0)).max(axis=0)).any())


def _is_blank(reader: StreamReader, stream: Stream, row: int) -> bool:
    return not row_bytes(next(reader.blocks(stream, range(row, row + 1))))[0].strip(b"\0")
