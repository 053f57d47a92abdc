"""Finds each stream's clock and its unit: in an array, or in a JSON, CSV, npy or parquet file beside a video."""

import io
import json
import math
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.errors import BadEpisodeError, some, suggest
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats.container import reading
from robodata_pipelines.recordings.formats.folders import delimited, documents
from robodata_pipelines.recordings.formats.folders.names import DATE, nanoseconds
from robodata_pipelines.recordings.kinds import apparent_kind
from robodata_pipelines.recordings.model import Stream, Streams
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.timing.tracks import SECOND, period_of
from robodata_pipelines.settings.sections import AlignSettings
from robodata_pipelines.storage.location import Location

TimeFiles = Mapping[str, Sequence[str]]
"""The paths of those beside each video, by its stream's key."""
UNITS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
_UNIT_WORD = re.compile(
    r"[_ (\[](?:(?P<s>s|secs?|seconds)|(?P<ms>ms|msecs?|millis\w*)"
    r"|(?P<us>[uµ]s|usecs?|micros\w*)|(?P<ns>ns|nsecs?|nanos\w*))[)\]]?$",
    re.I,
)
_EPOCH = 9e8, 5e9
"""In seconds: from 1998 to 2128."""
MAX_BYTES = 256 << 20
_COUNTER = re.compile(r"(frame|row|image)?[_ ]?(s|index|idx|id|num(ber)?|no|#)?|i|n|seq", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Clock:
    """Times as they are stored, under the key or the file that holds them."""

    name: str
    values: Array


def entry_for(stream: Stream, entries: Iterable[str]) -> str | None:
    """The most specific entry that names a stream: by its key, a group above it, a glob, or as a camera."""
    names = (stream.key, roles.camera_name(stream.short_key)) if len(stream.shape) > 1 else (stream.key,)
    fitting = []
    for pattern in entries:
        if any(f"{name}/".startswith(f"{pattern.strip('/')}/") or fnmatchcase(name, pattern) for name in names):
            fitting.append(pattern)
    return max(fitting, key=roles.specificity, default=None)


def is_clock(stream: Stream) -> bool:
    is_column = stream.form == "array" and stream.shape in ((), (1,)) and stream.dtype != "bool"
    return is_column and roles.clock_owner(stream.key) is not None


class ClockFinder:
    """Finds which clock each stream of one episode follows."""

    def __init__(self, streams: Streams, reader: StreamReader, settings: AlignSettings, time_files: TimeFiles) -> None:
        self._reader, self._settings, self._files = reader, settings, time_files
        self._streams = by_key = {stream.key: stream for stream in streams}
        self.keys = {stream.key for stream in streams if is_clock(stream) and not stream.role}
        """Of the streams that are clocks."""
        self.keys |= by_key.keys() & settings.clocks.values()
        self._read = cache(lambda key: Clock(key, reader.values(by_key[key], range(by_key[key].rows)).ravel()))

    def of(self, stream: Stream, likely_owners: Streams = ()) -> Clock:
        """Raises if there is none; or several, and none of the `likely_owners` has one."""
        if stream.key in self.keys:
            return self._read(stream.key)
        files, entry = self._files.get(stream.key, ()), entry_for(stream, self._settings.clocks)
        lacking = f"'{stream.key}' has no clock with its {stream.rows} rows"
        if entry is not None:
            clocks = self._given(self._settings.clocks[entry], files)
        elif files:
            clocks = self._beside(stream, files)
        elif stream.form == "video" and not stream.is_embedded and not self._usual(stream):
            name = posixpath.splitext(posixpath.basename(stream.file))[0]
            remedy = f"Put a time for each frame into {name}_timestamps.csv beside it, name a key with `align.clocks`"
            raise BadEpisodeError(f"{lacking}. {remedy}, or `drop` it")
        else:
            clocks = [self._read(key) for key in self._usual(stream)]
        remedy = f"`align: {{clocks: {{{stream.key}: {clocks[0].name if clocks else 'KEY'}}}}}`"
        if not clocks:
            raise BadEpisodeError(f"{lacking}. Name one with {remedy}, or `drop` it")
        if any(not np.array_equal(clock.values, clocks[0].values) for clock in clocks):
            for owner in likely_owners:
                with suppress(BadEpisodeError):
                    return self.of(owner)
            names = some(clock.name for clock in clocks)
            raise BadEpisodeError(f"'{stream.key}' may follow {names}. Choose one, as in {remedy}")
        if len(clocks[0].values) != stream.rows:
            raise BadEpisodeError(
                f"'{stream.key}' has {stream.rows} rows, but its clock '{clocks[0].name}' has {len(clocks[0].values)}. "
                "Record it again, or `exclude` it"
            )
        return clocks[0]

    def _beside(self, stream: Stream, files: Sequence[str]) -> list[Clock]:
        """A file with the video's bare name may hold something else, such as its calibration."""
        named = [path for path in files if re.search(r"time|stamp|(\b|_)ts\b", posixpath.basename(path), re.I)]
        if not (clocks := [clock for path in named or files for clock in self._in_file(path)]):
            raise BadEpisodeError(f"{some(named or files)} holds no times. Give it a column with one for each frame")
        # RH20T keeps the times of color.mp4 and of depth.mp4 in one file.
        own = [clock for clock in clocks if clock.name.endswith(f".npy:{posixpath.basename(stream.file)[:-4]}")]
        return own or [clock for clock in clocks if len(clock.values) == stream.rows] or clocks

    def _in_file(self, path: str) -> list[Clock]:
        columns, name = columns_in(self._reader.folder / path), posixpath.basename(path)
        return [Clock(f"{name}:{heading}" if heading else name, values) for heading, values in columns.items()]

    def _given(self, name: str, files: Sequence[str]) -> list[Clock]:
        """A key; or a file beside the video, a heading in it, or both with a colon between."""
        if name in self._streams and math.prod(self._streams[name].shape) == 1:
            return [self._read(name)]
        clocks = [clock for path in files for clock in self._in_file(path)]
        forms = {clock: (clock.name, *clock.name.split(":", 1)) for clock in clocks}
        if matching := [clock for clock in clocks if any(fnmatchcase(form, name) for form in forms[clock])]:
            return matching
        columns = [key for key, stream in self._streams.items() if math.prod(stream.shape) == 1]
        hint = suggest(name, [clock.name for clock in clocks] + columns).rstrip(".")
        raise BadEpisodeError(f"`align.clocks` names '{name}', which is no column of times. {hint}")

    def _usual(self, stream: Stream) -> list[str]:
        """The clocks that bear its name; else those of its length, in the nearest group that has any."""
        owners = {key: roles.clock_owner(key) or "" for key in sorted(self.keys)}
        names = {stream.key, posixpath.basename(stream.key), roles.camera_name(stream.key)}
        aliases = {name for name in names if name not in self._streams or name in self.keys}
        named = [key for key, owner in owners.items() if owner == stream.key]
        if named := named or [key for key, owner in owners.items() if owner in aliases]:
            return named
        is_picture = apparent_kind(stream) in ("camera", "depth")
        # Two cameras may have as many frames, and yet other times.
        fitting = [key for key in owners if self._streams[key].rows == stream.rows]
        free = [key for key in fitting if not (is_picture and self._is_taken(owners[key]))]
        group = stream.key
        while group:
            group = posixpath.dirname(group)
            if near := [key for key in free if posixpath.dirname(key).removesuffix("timestamps").rstrip("/") == group]:
                named_for_it = [key for key in near if (word := posixpath.basename(owners[key])) and word in stream.key]
                return named_for_it or [key for key in near if not self._is_taken(owners[key])] or near
        return []

    def borrowed(self, stream: Stream, clock: Clock) -> bool:
        """Whether the clock is named for another stream, and only has the right length."""
        owner = roles.clock_owner(clock.name) or ""
        is_own = owner in (stream.key, posixpath.basename(stream.key)) or entry_for(stream, self._settings.clocks)
        return clock.name in self.keys and self._is_taken(owner) and not is_own

    def _is_taken(self, owner: str) -> bool:
        return bool(owner) and any(owner in (key, posixpath.basename(key)) for key in self._streams)


def in_nanoseconds(
    clocks: Mapping[Stream, Clock], leading: Collection[Stream], settings: AlignSettings, fps: Fraction | None
) -> dict[Stream, Array]:
    """Units come from the settings, a clock's name, or its size as a date; else from a leading stream's rate.

    The other clocks then get the unit in which they last about as long.
    """
    units: dict[Clock, int] = {}
    for stream, clock in clocks.items():
        values = clock.values
        if not (is_known := np.isfinite(values)).all():
            raise BadEpisodeError(f"its clock '{clock.name}' has no time in row {is_known.argmin()}. Mend it")
        is_float = values.dtype.kind == "f" and len(values) > 1
        if is_float and np.spacing(np.abs(values).max()) > 0.1 * np.ptp(values) / len(values):
            remedy = "Record it as int64 or float64"
            raise BadEpisodeError(f"its clock '{clock.name}' is {values.dtype}, too coarse for such times. {remedy}")
        entry = entry_for(stream, settings.unit)
        if unit := UNITS[settings.unit[entry]] if entry is not None else _evident_unit(clock):
            units[clock] = unit
    leaders = {clocks[stream] for stream in leading}
    for clock in sorted(dict.fromkeys(clocks.values()), key=lambda clock: (clock not in leaders, len(clock.values))):
        if clock not in units:
            known = [_span(clock) * unit for clock, unit in units.items() if _span(clock)]
            units[clock] = _guessed_unit(clock, float(np.median(known)) if known else 0, fps)
    scaled = {clock: _scaled(clock.values, unit) for clock, unit in units.items()}
    for clock, times in scaled.items():
        steps = np.diff(times)
        if (steps == 0).sum() > len(steps) / 3 and (tick := steps[steps > 0].min(initial=2**62)) > SECOND / (fps or 20):
            size = f"moves in steps of {tick / SECOND:.3g} s" if steps.any() else "never moves"
            raise BadEpisodeError(f"its clock '{clock.name}' {size}, so many rows share a time. Record finer times")
    return {stream: scaled[clock] for stream, clock in clocks.items()}


def _span(clock: Clock) -> float:
    return float(np.ptp(clock.values.view(np.int64) if clock.values.dtype.kind == "M" else clock.values))


def _evident_unit(clock: Clock) -> int | None:
    if clock.values.dtype.kind == "M":
        return int(np.timedelta64(1, np.datetime_data(clock.values.dtype)[0]) // np.timedelta64(1, "ns"))  # type: ignore[call-overload]
    if word := _UNIT_WORD.search(clock.name if ":" in clock.name else posixpath.splitext(clock.name)[0]):
        return UNITS[str(word.lastgroup)]
    middle, span = float(np.median(clock.values)), _span(clock)
    # Nanoseconds since the start soon look like seconds since 1970, but do not stay so close together.
    dates = (unit for unit in UNITS.values() if _EPOCH[0] < middle * unit / SECOND < _EPOCH[1])
    return next(dates, None) if span < middle / 1e4 else None


def _guessed_unit(clock: Clock, others: float, fps: Fraction | None) -> int:
    """Each range is narrower than the factor between two units, so at most one fits."""
    step, rate = period_of(clock.values), float(fps or 20)
    is_counter = step == 1 and bool((np.diff(clock.values) == 1).all())
    # What steps by exactly 1 may just count the rows, so it has to fit closely.
    slack = 1.25 if is_counter else 20
    for unit in UNITS.values() if step else ():
        if others and 1 / slack < _span(clock) * unit / others < slack:
            return unit
        if not others and not is_counter and rate / 4 < SECOND / unit / step < rate * 40:
            return unit
    remedy = "Set `align: {unit: ms}`, with s, ms, us or ns"
    raise BadEpisodeError(f"the unit of its clock '{clock.name}' is not evident: it steps by {step:.4g}. {remedy}")


def _scaled(values: Array, unit: int) -> Array:
    if values.dtype.kind != "M" and float(np.abs(values).max()) * unit > 2**62:
        remedy = "Correct `align.unit`"
        raise BadEpisodeError(f"a clock reaches {values.max():.4g}, which is centuries in that unit. {remedy}")
    if values.dtype.kind != "f":
        return values.astype(np.int64) * unit
    whole = np.floor(values.astype(np.float64))
    return np.asarray(whole.astype(np.int64) * unit + np.rint((values - whole) * unit).astype(np.int64))


def columns_in(file: Location) -> dict[str, Array]:
    """Those that may be times, by their headings. Dates are datetime64, whole numbers int64, and others float64."""
    if (entry := file.entry()) and entry.size > MAX_BYTES:
        limit = f"the limit of {MAX_BYTES >> 20} MB"
        raise BadEpisodeError(f"{file.name} is larger than {limit}. Keep only the times in it")
    with reading(file.name):
        read = {"json": _json, "npy": _npy, "parquet": _parquet}.get(file.name.lower().rpartition(".")[2])
        columns = read(file.read_bytes()) if read else delimited.read(file.read_bytes(), file.name)[0]
        columns = {name: column for name, column in columns.items() if read or any(column)}
        counters = [name for name in columns if name and _COUNTER.fullmatch(name)]
        named = list(filter(delimited.TIME.search, columns)) or [name for name in columns if name not in counters]
        for name in counters:
            if name not in named and (np.diff(_numbers(columns[name], file.name)) != 1).any():
                remedy = "Give each a row, in order"
                raise BadEpisodeError(f"'{name}' in {file.name} does not count the frames one by one. {remedy}")
        return {name: _numbers(columns[name], file.name) for name in named}


def _json(content: bytes) -> dict[str, Sequence[Any]]:
    document = json.loads(content, parse_float=Decimal)
    entries = document if isinstance(document, dict) else {"": document}
    lists = {key: value for key, value in entries.items() if isinstance(value, list)}
    columns: dict[str, Sequence[Any]] = {}
    for name, rows in lists.items():
        has_records = rows and isinstance(rows[0], dict)
        columns |= {key: [row[key] for row in rows] for key in rows[0]} if has_records else {name: rows}
    return columns


def _npy(content: bytes) -> dict[str, Any]:
    with ExitStack() as opened:
        values = documents.in_memory(documents.npy(lambda: io.BytesIO(content), len(content), "the file", opened))
    if isinstance(values, dict):
        return {name: column for name, column in values.items() if isinstance(column, list | np.ndarray)}
    values = np.asarray(values)
    return {name: values[name] for name in values.dtype.names or ()} or {"": values.reshape(len(values))}


def _parquet(content: bytes) -> dict[str, Sequence[Any]]:
    table = pq.read_table(pa.BufferReader(content))
    return {name: table[name].combine_chunks().to_numpy(zero_copy_only=False) for name in table.column_names}


def _numbers(values: Sequence[Any], file: str) -> Array:
    if isinstance(values, np.ndarray) and values.dtype.kind in "iufM":
        return values
    texts = [str(value).strip() for value in values]
    if texts and all(dates := [DATE.fullmatch(text) for text in texts]) and not texts[0].replace(".", "").isdecimal():
        return np.array([nanoseconds(date) for date in dates if date], "datetime64[ns]")
    numbers = []
    for row, text in enumerate(texts, 1):
        try:
            numbers.append(Decimal(text.replace(",", ".")))
        except InvalidOperation:
            remedy = "Write numbers, or dates like 2025-03-01 14:05:59"
            raise BadEpisodeError(f"entry {row} of {file}, '{text[:40]}', is no time. {remedy}") from None
    is_whole = all(number.is_finite() and number == int(number) for number in numbers)
    return np.array([int(number) for number in numbers], np.int64) if is_whole else np.array(numbers, np.float64)
