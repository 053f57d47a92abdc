"""Episodes of a v3.0 dataset as sources for the builder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from robodata_pipelines.analysis.measuring import Pictures
from robodata_pipelines.build.pieces import Block, Source, Trace
from robodata_pipelines.dataset.features import INDEX_COLUMNS, Feature
from robodata_pipelines.dataset.tables import BLOCK_BYTES, TableReader, to_numpy
from robodata_pipelines.errors import RobodataError, StorageError
from robodata_pipelines.hashing import Hasher, fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.published.manifest import TABLE
from robodata_pipelines.storage.location import Location
from robodata_pipelines.transforms.crop import CameraCrop
from robodata_pipelines.workers.tasks import resident


@dataclass(frozen=True, kw_only=True)
class DerivedEpisode(Source):
    table: Location
    table_stamp: str
    first_row: int
    pictures: dict[str, Pictures]
    """The cameras that are cropped."""
    crops: dict[str, CameraCrop]

    def _blocks(self) -> Iterator[pa.Table]:
        reader = resident("table", (self.table, self.table_stamp), lambda: TableReader(self.table))
        return reader.read(self.first_row, self.length)

    def digest(self, part: str) -> str:
        if part != TABLE:
            pictures = self.pictures[part]
            assert pictures.span is not None
            digest = pictures.video().digest(pictures.span.start, self.length)
            _check_unchanged(pictures.file, pictures.stamp)
            return digest
        hashers: dict[str, Hasher] = {}
        for block in self._blocks():
            self._hash(block, hashers)
        return self._table_digest(hashers)

    def _hash(self, block: pa.Table, hashers: dict[str, Hasher]) -> None:
        """By value, so that neither the place in the file nor the grouping of rows matters."""
        for name in block.column_names:
            if name not in INDEX_COLUMNS:
                hasher = hashers.setdefault(name, Hasher(str(block[name].type).encode()))
                for content in _contents(block[name], self.features.get(name), name):
                    hasher.update(content)

    def _table_digest(self, hashers: dict[str, Hasher]) -> str:
        _check_unchanged(self.table, self.table_stamp)
        return fingerprint({name: hasher.hexdigest() for name, hasher in hashers.items()})

    def rows(self, trace: Trace) -> Iterator[Block]:
        hashers: dict[str, Hasher] = {}
        images = {name: pictures for name, pictures in self.pictures.items() if pictures.span is None}
        # Decoded pictures are far larger than the rows that they came in.
        size = max(1, BLOCK_BYTES // max(1, sum(4 * int(np.prod(self.crops[name].size)) for name in images)))
        frame = 0
        for table in self._blocks():
            self._hash(table, hashers)
            for start in range(0, table.num_rows, size):
                rows = table.slice(start, size)
                self._check_times(rows, frame)
                block: Block = dict(zip(rows.column_names, rows.columns, strict=True))
                for name, pictures in images.items():
                    cells = enumerate(rows[name].to_pylist(), frame)
                    block[name] = [self.crops[name].apply(pictures.decode(cell, n)).copy() for n, cell in cells]
                frame += rows.num_rows
                yield block
        trace.digest = self._table_digest(hashers)

    def _check_times(self, rows: pa.Table, frame: int) -> None:
        for encoding in list(self.encodings.values())[:1]:
            frames = to_numpy(rows["timestamp"], (), "timestamp").astype(np.float64) * float(encoding.fps)
            if not (np.abs(frames - np.arange(frame, frame + rows.num_rows)) < 0.5).all():
                raise RobodataError(
                    f"The timestamps of {self.name} in {self.table} are not frame_index / fps, so its rows and frames "
                    "cannot be paired. Write the source again."
                )

    def frames(self, camera: str, trace: Trace) -> Iterator[Array]:
        yield from self.frames_at(camera, range(self.length))
        trace.digest = self.digest(camera)

    def frames_at(self, camera: str, frames: Sequence[int]) -> Iterator[Array]:
        pictures = self.pictures[camera].at(frames)
        return map(self.crops[camera].apply, pictures) if camera in self.crops else pictures


def _contents(column: pa.ChunkedArray, feature: Feature | None, name: str) -> Iterator[bytes]:
    if feature and feature.is_number:
        yield to_numpy(column, feature.shape, name).tobytes()
        return
    for cell in column.to_pylist():
        is_image = isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes)
        yield cell["bytes"] if is_image else repr(cell).encode()


def _check_unchanged(file: Location, stamp: str) -> None:
    entry = file.entry()
    if entry is None or entry.version != stamp:
        raise StorageError(f"{file} changed while it was read, so nothing was published. Run again.")
