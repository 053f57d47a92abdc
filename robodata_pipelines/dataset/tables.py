"""Parquet tables: numpy in and out, reading a span of rows, and writing in bounded memory."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.pixels import Array
from robodata_pipelines.storage.location import LocalLocation, Location

BLOCK_BYTES = 8 << 20
IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def to_arrow(values: Array, fixed: bool = True) -> pa.Array:
    """One row for each place on the first axis, and a list for each further axis."""
    if values.dtype.kind in "OU":
        return pa.array(values.ravel().tolist(), pa.string())
    # From buffers, because `pa.array` imports pandas where it is installed, which costs every worker 0.2 s.
    flat = np.ascontiguousarray(values).reshape(-1)
    data = np.packbits(flat, bitorder="little") if flat.dtype == bool else flat
    array = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(data)])
    for size in reversed(values.shape[1:]):
        if fixed:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:
            array = pa.ListArray.from_arrays(to_arrow(np.arange(0, len(array) + 1, size, dtype=np.int32)), array)
    return array


def feature_column(values: Array, feature: Feature) -> pa.Array:
    """lerobot wants shape [1] as a plain scalar, and casts only variable lists to its N-d types."""
    if feature.shape == (1,):
        return to_arrow(values.reshape(-1))
    return to_arrow(values.reshape(-1, *feature.shape), fixed=len(feature.shape) == 1)


def frame_numbers(frames: range, fps: Fraction) -> dict[str, pa.Array]:
    """The columns that count an episode's rows."""
    numbers = np.arange(frames.start, frames.stop, dtype=np.int64)
    times = numbers * fps.denominator / fps.numerator
    return {"timestamp": to_arrow(times.astype(np.float32)), "frame_index": to_arrow(numbers)}


def image_column(encoded: Sequence[bytes]) -> pa.Array:
    return pa.array([{"bytes": content, "path": None} for content in encoded], IMAGE_TYPE)


def to_numpy(column: pa.Array | pa.ChunkedArray, shape: tuple[int, ...], name: str) -> Array:
    """A numeric column, however its writer nested it, as (rows, *shape). Nulls become NaN."""
    array = column
    if isinstance(column, pa.ChunkedArray):
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    rows, ragged = len(array), False
    while isinstance(array, pa.ExtensionArray) or pa.types.is_nested(array.type):
        if pa.types.is_struct(array.type):
            raise RobodataError(f"Column '{name}' holds records, but info.json declares numbers. Correct info.json.")
        if pa.types.is_list(array.type) and len(array):
            offsets = np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, array.offset * 4)
            ragged = ragged or bool(np.ptp(np.diff(offsets)))
        array = array.storage if isinstance(array, pa.ExtensionArray) else array.flatten()
    values: Array = array.to_numpy(zero_copy_only=False)
    if ragged or values.size != rows * math.prod(shape) or values.dtype.kind not in "biuf":
        raise RobodataError(
            f"Column '{name}' does not hold numbers of shape {list(shape)} in every row, as info.json declares. "
            "Correct info.json, or write the dataset again."
        )
    return values.reshape(rows, *shape)


def numpy_type(kind: pa.DataType) -> str:
    """Of a number. Arrow's own method needs pandas in older versions."""
    return f"float{kind.bit_width}" if pa.types.is_floating(kind) else str(kind)


def hub_metadata(features: Mapping[str, Feature]) -> dict[str, str]:
    """Marks picture columns for `datasets`. It infers the rest, and its versions disagree on how to spell lists."""
    images = {name: {"_type": "Image"} for name, feature in features.items() if feature.dtype == "image"}
    return {"huggingface": json.dumps({"info": {"features": images}})} if images else {}


@contextmanager
def readable(file: Location) -> Iterator[None]:
    """Turns Arrow's complaints about a file's content into ours. A fault of the storage passes through."""
    try:
        yield
    except FileNotFoundError:
        raise RobodataError(f"{file} is missing. Restore it, or write the dataset again.") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise RobodataError(
            f"{file} is not a whole parquet file ({str(error).strip()}). If lerobot is still recording, wait until "
            "it finishes; if it stopped without `finalize()`, the file has to be written again."
        ) from None


def open_parquet(file: Location) -> pq.ParquetFile:
    source = str(file.path) if isinstance(file, LocalLocation) else file.open()
    return pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def read_table(file: Location, columns: Sequence[str] | None = None) -> pa.Table:
    with readable(file), open_parquet(file) as parquet:
        return parquet.read(columns, use_threads=False)


def read_scalars(file: Location, names: Sequence[str]) -> list[Array]:
    """Whole columns that hold a number in each row, as floats."""
    with closing(TableReader(file, names)) as reader:
        blocks = list(reader.read(0, reader.rows))
    return [np.concatenate([[], *(to_numpy(block[name], (), name) for block in blocks)]) for name in names]


class TableReader:
    """Reads spans of one file's rows. Spans asked for in order cost one pass, however the rows are grouped."""

    def __init__(self, file: Location, columns: Sequence[str] | None = None) -> None:
        self.file, self._columns = file, columns
        with readable(file):
            self._parquet = open_parquet(file)
            self.schema: pa.Schema = self._parquet.schema_arrow
        if absent := [name for name in columns or () if name not in self.schema.names]:
            raise RobodataError(f"{file} has no column '{absent[0]}', which info.json declares. Write it again.")
        groups = [self._parquet.metadata.row_group(index) for index in range(self._parquet.num_row_groups)]
        self._starts = np.cumsum([0, *(group.num_rows for group in groups)])
        self.rows = int(self._starts[-1])
        self._batch_rows = self._rows_per_block(max(groups, key=lambda group: group.num_rows, default=None))
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: pa.RecordBatch = None
        self._first = self._next = -1

    def _rows_per_block(self, group: Any) -> int:
        if group is None or not group.num_rows:
            return 1
        prefixes = tuple(f"{name}." for name in self._columns or ())
        chunks = [group.column(index) for index in range(group.num_columns)]
        wanted = [chunk for chunk in chunks if not prefixes or f"{chunk.path_in_schema}.".startswith(prefixes)]
        size = sum(max(chunk.total_uncompressed_size, chunk.num_values * 8) for chunk in wanted)
        return int(np.clip(BLOCK_BYTES * group.num_rows // max(size, 1), 1, 1 << 16))

    def read(self, start: int, count: int) -> Iterator[pa.Table]:
        stop = start + count
        if stop > self.rows:
            raise RobodataError(f"{self.file} has {self.rows} rows, too few for its episodes. Write it again.")
        group = int(np.searchsorted(self._starts, start, side="right")) - 1
        with readable(self.file):
            if start < self._first or self._starts[group] > self._next:
                groups = range(group, len(self._starts) - 1)
                self._batches = self._parquet.iter_batches(self._batch_rows, groups, self._columns, use_threads=False)
                self._first = self._next = int(self._starts[group])
            while start < stop:
                while start >= self._next:
                    self._batch = next(self._batches, None)
                    if self._batch is None:
                        raise pa.ArrowInvalid("it holds fewer rows than its footer says")
                    self._first, self._next = self._next, self._next + self._batch.num_rows
                size = min(stop, self._next) - start
                yield pa.Table.from_batches([self._batch.slice(start - self._first, size)])
                start += size

    def close(self) -> None:
        self._parquet.close(force=True)


class TableWriter(AbstractContextManager["TableWriter"]):
    """Collects blocks into row groups of a few megabytes. The first block fixes the schema."""

    def __init__(self, path: Path, metadata: Mapping[str, str] | None = None) -> None:
        self._path, self._metadata = path, metadata
        self._writer: pq.ParquetWriter | None = None
        self._pending: list[pa.Table] = []
        self._pending_bytes = self.rows = 0

    def write(self, block: pa.Table) -> None:
        if self._writer is None:
            schema = block.schema.with_metadata(self._metadata or {})
            self._writer = pq.ParquetWriter(self._path, schema, use_dictionary=False, write_page_checksum=True)
        schema = self._writer.schema
        self._pending.append(block if block.schema.equals(schema) else block.select(schema.names).cast(schema))
        self._pending_bytes += block.nbytes
        self.rows += block.num_rows
        if self._pending_bytes >= BLOCK_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._writer and self._pending:
            self._writer.write_table(pa.concat_tables(self._pending))
        self._pending, self._pending_bytes = [], 0

    def __exit__(self, kind: object, *_: object) -> None:
        with self._writer or nullcontext():
            if kind is None:
                self._flush()
