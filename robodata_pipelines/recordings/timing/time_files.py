"""Reads the file of times beside a video, as JSON, CSV, npy or parquet."""

import csv
import io
import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.container import reading
from robodata_pipelines.storage.location import Location

MAX_BYTES = 256 << 20
_DATE = re.compile(
    r"(\d{4})[-/.]?(\d\d)[-/.]?(\d\d)[T _]+(\d\d?)[-:]?(\d\d)[-:]?(\d\d)(?:[.,_](\d+))?\s*(Z|[+-]\d\d:?\d\d)?", re.I
)
_COUNTER = re.compile(r"(frame|row|image)?[_ ]?(s|index|idx|id|num(ber)?|no|#)?|i|n|seq", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d[-+\d.,:/eETZ_ ]*")
_TIME = re.compile(r"time|stamp|clock|(^|[_ (\[])(t|ts|[num]?s|secs?|seconds)[)\]]?$", re.IGNORECASE)
_UNIT = re.compile(r"[(\[]?(-*|#|[num]?s|secs?|seconds)[)\]]?", re.IGNORECASE)


def columns_in(file: Location) -> dict[str, Array]:
    """Those that may be times, by their headings. Dates are datetime64, whole numbers int64, and others float64."""
    if (entry := file.entry()) and entry.size > MAX_BYTES:
        limit = f"the limit of {MAX_BYTES >> 20} MB"
        raise BadEpisodeError(f"{file.name} is larger than {limit}. Keep only the times in it")
    with reading(file.name):
        read = {"json": _json, "npy": _npy, "parquet": _parquet}.get(file.name.lower().rpartition(".")[2], _csv)
        columns = read(file.read_bytes())
        counters = [name for name in columns if name and _COUNTER.fullmatch(name)]
        named = list(filter(_TIME.search, columns)) or [name for name in columns if name not in counters]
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


def _npy(content: bytes) -> dict[str, Sequence[Any]]:
    values = np.load(io.BytesIO(content), allow_pickle=False)
    return {name: values[name] for name in values.dtype.names or ()} or {"": values.reshape(len(values))}


def _parquet(content: bytes) -> dict[str, Sequence[Any]]:
    table = pq.read_table(pa.BufferReader(content))
    return {name: table[name].combine_chunks().to_numpy(zero_copy_only=False) for name in table.column_names}


def _csv(content: bytes) -> dict[str, Sequence[Any]]:
    """The headings come before the first row with a number. A title may stand above them, and units below."""
    lines = [line for line in content.decode("utf-8-sig").splitlines() if line.strip(' \t,;|"')]
    separator = next((sign for sign in "\t;|," if lines and sign in lines[-1]), ",")
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
    first = next((number for number, row in enumerate(rows) if any(map(_NUMBER.fullmatch, row))), len(rows))
    width = max((max(place for place, cell in enumerate(row, 1) if cell) for row in rows[first:]), default=0)
    has_headings = first and len(rows[first - 1]) >= width
    headings = [cell.lstrip("# ") for cell in rows[first - 1]] if has_headings else [""] * width
    if first > 1 and len(rows[first - 2]) >= width and all(map(_UNIT.fullmatch, headings)):
        pairs = zip(rows[first - 2], headings, strict=False)
        headings = [f"{name} {unit}" if _TIME.search(unit) else name for name, unit in pairs]
    if separator == "," and width > 1 and not any(headings):
        remedy = "Give the columns headings, or use a decimal point"
        raise ValueError(f"its commas may separate columns or decimals. {remedy}")
    cells = [[row[place] if place < len(row) else "" for row in rows[first:]] for place in range(width)]
    kept = [place for place in range(width) if any(cells[place]) and (headings[place] or not any(headings))]
    return {headings[place] or f"column {place + 1}" * (width > 1): cells[place] for place in kept}


def _numbers(values: Sequence[Any], file: str) -> Array:
    if isinstance(values, np.ndarray) and values.dtype.kind in "iufM":
        return values
    texts = [str(value).strip() for value in values]
    if texts and all(dates := [_DATE.fullmatch(text) for text in texts]) and not texts[0].replace(".", "").isdecimal():
        return np.array([_nanoseconds(date) for date in dates if date], "datetime64[ns]")
    numbers = []
    for row, text in enumerate(texts, 1):
        try:
            numbers.append(Decimal(text.replace(",", ".")))
        except InvalidOperation:
            raise BadEpisodeError(
                f"entry {row} of {file}, '{text[:40]}', is no time. Write numbers, or dates like 2025-03-01 14:05:59"
            ) from None
    is_whole = all(number.is_finite() and number == int(number) for number in numbers)
    return np.array([int(number) for number in numbers], np.int64) if is_whole else np.array(numbers, np.float64)


def _nanoseconds(date: re.Match[str]) -> int:
    """A date without a zone counts as UTC, so that no machine reads it otherwise."""
    text = "{}-{}-{}T{:0>2}:{}:{}".format(*date.groups()[:6]) + (date[8] or "Z").upper()
    seconds = (datetime.fromisoformat(text) - datetime.fromtimestamp(0, UTC)) // timedelta(seconds=1)
    return seconds * 10**9 + int((date[7] or "").ljust(9, "0")[:9])
