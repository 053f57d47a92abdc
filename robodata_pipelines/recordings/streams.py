"""Reads the rows of streams, keeping the files in use open."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats import CONTAINERS, ending
from robodata_pipelines.recordings.formats.bags.parts import is_bag_folder
from robodata_pipelines.recordings.formats.container import Container, plain
from robodata_pipelines.recordings.formats.side_videos import VideoFile, read_frames
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.row_map import RowMap, blended
from robodata_pipelines.storage.location import Location

_BLOCK_BYTES = 4 << 20


class StreamReader:
    """Opens the recordings in one folder as they are needed."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._open: dict[str, Container] = {}
        self._recording = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def turn_to(self, recording: str) -> None:
        """Lets go of the files and blocks of any other recording."""
        if recording != self._recording:
            self.close()
            self._recording = recording

    def container(self, file: str) -> Container:
        if file not in self._open:
            # Whatever its name, any other folder is zarr, and a file that discovery took for its first bytes is HDF5.
            location = self.folder / file
            is_folder = (entry := location.entry()) and entry.is_dir
            is_bag = is_folder and is_bag_folder(location.name, location.children())
            kind = CONTAINERS[".db3" if is_bag else ".zarr" if is_folder else ending(file) or ".hdf5"]
            self._open[file] = kind(self.folder, file, self.container)
        return self._open[file]

    def blocks(self, stream: Stream, rows: range) -> Iterator[Array]:
        """The rows as they are stored, in blocks of a few megabytes."""
        if not rows:
            return
        if stream.form == "video":
            stamps = [stream.frame_stamps[row] for row in rows]
            yield from (frame[None] for frame in read_frames(self.video(stream), stamps))
            return
        if stream.row_map:
            yield from self._paired(stream, stream.row_map, rows)
            return
        position = 0
        start, stop = stream.start + rows[0], stream.start + rows[-1] + 1
        for block in self.container(stream.file).blocks(stream.path, start, stop, slot=stream.key):
            wanted = block[-position % rows.step :: rows.step]
            position += len(block)
            if len(wanted):
                yield wanted[stream.member] if stream.member else wanted

    def video(self, stream: Stream) -> VideoFile:
        file = self.folder / stream.file
        if not stream.is_embedded:
            return VideoFile(f"{file.parent.name}/{file.name}", file.open)
        return VideoFile(f"'{stream.key}'", lambda: io.BytesIO(self.container(stream.file).content(stream.path)))

    def _paired(self, stream: Stream, row_map: RowMap, rows: range) -> Iterator[Array]:
        wanted = row_map.rows[rows.start : rows.stop : rows.step]
        if not row_map.shares:
            yield from self._taken(stream, wanted)
            return
        shares = row_map.weights[rows.start : rows.stop : rows.step]
        before, after = (np.concatenate(list(self._taken(stream, one))) for one in (wanted, wanted + (shares > 0)))
        yield blended(before, after, shares, stream.quaternions)

    def _taken(self, stream: Stream, wanted: Array) -> Iterator[Array]:
        """The stored rows with these numbers, which never fall but may repeat."""
        position, stored = int(wanted[0]), replace(stream, row_map=None)
        for block in self.blocks(stored, range(position, int(wanted[-1]) + 1)):
            first, last = np.searchsorted(wanted, (position, position + len(block)))
            size = max(len(block), _BLOCK_BYTES * len(block) // block.nbytes)
            yield from (block[wanted[at : min(at + size, last)] - position] for at in range(first, last, size))
            position += len(block)

    def values(self, stream: Stream, rows: range) -> Array:
        """The rows as one array, with pictures decoded and text as str."""
        blocks = [decoded(stream, block) for block in self.blocks(stream, rows)]
        return np.concatenate(blocks) if blocks else np.empty((0, *stream.shape), stream.dtype)


def row_bytes(block: Array) -> list[bytes]:
    """Each row's bytes. Indexing a fixed-length string would lose its trailing zeros."""
    if block.dtype.kind in "OT":
        return [_bytes_of(row) for row in block.ravel()]
    return [block[index : index + 1].tobytes() for index in range(len(block))]


def _bytes_of(row: Any) -> bytes:
    return row.encode() if isinstance(row, str) else row.tobytes() if isinstance(row, np.ndarray) else bytes(row)


def decoded(stream: Stream, block: Array) -> Array:
    if stream.form == "text":
        return np.array([plain(row) for row in block.ravel()], dtype=object)
    if stream.form == "encoded":
        return np.stack([decode_row(stream, content) for content in row_bytes(block)])
    return block.astype(stream.dtype, copy=False)


def decode_row(stream: Stream, content: bytes, labels: bool = False) -> Array:
    # RoboMIND stores some rows as bare pixels.
    if len(content) == np.prod(stream.shape) * np.dtype(stream.dtype).itemsize and not pixels.is_encoded(content):
        if not content.strip(b"\0"):
            raise BadEpisodeError("the picture was never written")
        return np.frombuffer(content, stream.dtype).reshape(stream.shape)
    picture = pixels.decode(content, palette_indices=labels)
    if picture.shape != stream.shape or picture.dtype.name != stream.dtype:
        raise BadEpisodeError(
            f"the picture is {picture.dtype.name} {picture.shape}, but the first is {stream.dtype} {stream.shape}"
        )
    return picture
