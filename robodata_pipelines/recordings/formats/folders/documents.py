"""Reads one file into dicts, lists, numbers, texts and arrays, whatever its format."""

import io
import json
import math
import re
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.container import BLOCK_BYTES, MAX_KEYS, reading
from robodata_pipelines.recordings.formats.folders import cells, delimited, pickles
from robodata_pipelines.recordings.model import UnfinishedError
from robodata_pipelines.storage.location import Location

MAX_TEXT_BYTES, MAX_BYTES = 256 << 20, 2 << 30
"""Of what has to be read whole: CSV and JSON; and pickles and parquet."""
_TEXTS = ("csv", "tsv", "txt", "json", "jsonl", "ndjson")
_UNIT = re.compile(r"[\s_]*[(\[]([^\d)\]][^)\]]*)[)\]]$")


@dataclass(frozen=True)
class OnDisk:
    """An array that is read a few rows at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rows: Callable[[int, int], Array]

    def __len__(self) -> int:
        return self.shape[0]


@dataclass(frozen=True)
class Unusable:
    """Stands for a column that gives no array. `is_damage` says that it was meant to."""

    reason: str
    is_damage: bool = False


def read(file: Location, size: int, name: str, opened: ExitStack) -> Any:
    """`name` is for messages. Files that large arrays are still to be read from stay `opened`."""
    kind = name.lower().rpartition(".")[2]
    with reading(name, UnfinishedError):
        if kind == "npy":
            return npy(file.open, size, name, opened)
        if kind == "npz":
            archive = opened.enter_context(zipfile.ZipFile(opened.enter_context(file.open())))
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")][: MAX_KEYS + 1]
            return {
                member.filename[:-4]: npy(partial(archive.open, member), member.file_size, name, opened)
                for member in members
            }
        check_size(size, MAX_TEXT_BYTES if kind in _TEXTS else MAX_BYTES, name)
        content = file.read_bytes()
        if kind == "parquet":
            return _parquet(content, name)
        if kind in ("pkl", "pickle"):
            return pickles.load(content, name)
        return _json(content) if "json" in kind else _csv(content, name)


def in_memory(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: in_memory(item) for key, item in value.items()}
    if isinstance(value, OnDisk):
        check_size(math.prod(value.shape) * value.dtype.itemsize, MAX_BYTES, "an array")
    return value.rows(0, len(value)) if isinstance(value, OnDisk) else value


def check_size(size: int, limit: int, name: str) -> None:
    if size > limit:
        remedy = "Store large arrays as npy, and pictures as files"
        raise BadEpisodeError(f"{name} holds more than the limit of {limit >> 20:,} MB. {remedy}")


def _json(content: bytes) -> Any:
    """Values that follow each other, as in JSON lines, form a list."""
    text, values, end = content.decode(json.detect_encoding(content)).rstrip(), list[Any](), 0
    decode, start = json.JSONDecoder().raw_decode, re.compile(r"\S")
    while (sign := start.search(text, end)) or not values:
        value, end = decode(text, sign.start() if sign else 0)
        values.append(value)
    return values[0] if len(values) == 1 else values


def _csv(content: bytes, name: str) -> dict[str, Any]:
    texts, separator = delimited.read(content, name)
    decimal_commas, columns = cells.has_decimal_commas(texts.values(), separator), dict[str, Any]()
    for heading, column in texts.items():
        unit = _UNIT.search(heading)
        time_unit = unit and re.fullmatch(r"[numµ]?s|secs?", unit[1]) and delimited.TIME.search(heading[: unit.start()])
        key = re.sub(r"\s+", "_", _UNIT.sub(r"_\1" if time_unit else "", heading).lower().replace("µ", "u"))
        if key in columns:
            raise BadEpisodeError(f"{name} has two columns named '{key}'. Rename one")
        try:
            columns[key] = cells.values_of(column, decimal_commas)
        except cells.UnclearError as error:
            columns[key] = Unusable(str(error), is_damage=True)
    return columns


def npy(open_file: Callable[[], IO[bytes]], size: int, name: str, opened: ExitStack) -> Any:
    with open_file() as file:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.hasobject:
            check_size(size, MAX_BYTES, name)
            return pickles.load(file.read(size), name)
        start, length = file.tell(), math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or length > size - start:
            raise ValueError(f"it ends before its array of shape {shape} does")
        if not length:
            return []
        if length < size - start:
            file.seek(start + length)
            if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
                raise BadEpisodeError(f"{name} holds several arrays in a row. Stack them, and save them as one")
            file.seek(start)
        if length <= BLOCK_BYTES or is_fortran or not shape or dtype.kind not in "biuf":
            check_size(length, MAX_BYTES, name)
            return np.frombuffer(file.read(length), dtype).reshape(shape, order="F" if is_fortran else "C")[()]
    kept_open, row_bytes = cache(lambda: opened.enter_context(open_file())), length // shape[0]

    def rows(first: int, stop: int) -> Array:
        kept_open().seek(start + first * row_bytes)
        return np.frombuffer(kept_open().read((stop - first) * row_bytes), dtype).reshape(stop - first, *shape[1:])

    return OnDisk(shape, dtype, rows)


def _parquet(content: bytes, name: str) -> dict[str, Any]:
    file = pq.ParquetFile(io.BytesIO(content))
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    values = sum(group.column(place).num_values for group in groups for place in range(group.num_columns))
    check_size(max(8 * values, sum(group.total_byte_size for group in groups)), MAX_BYTES, name)
    table = file.read(use_threads=False)
    table.validate(full=True)
    columns = zip(table.column_names, table.columns, strict=True)
    return {key.replace("__index_level_0__", "index"): _from_arrow(column.combine_chunks()) for key, column in columns}


def _from_arrow(column: Any) -> Any:
    """An array in the column's own type, where that holds every value."""
    if pa.types.is_struct(column.type):
        fields = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        # The `datasets` library stores a picture so.
        is_picture = fields.keys() == {"bytes", "path"}
        return (
            _from_arrow(fields["bytes"]) if is_picture else {key: _from_arrow(field) for key, field in fields.items()}
        )
    shape, values = [len(column)], column
    while hasattr(values, "value_lengths") and len(values) and not values.null_count:
        if len(lengths := values.value_lengths().unique()) > 1:
            break
        shape, values = [*shape, lengths[0].as_py()], values.flatten()
    if pa.types.is_primitive(values.type) and not values.null_count:
        return values.to_numpy(zero_copy_only=False).reshape(shape)
    return column.to_pylist()
