"""Reads the rows of streams, keeping the files in use open."""

import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from typing import IO, Any, NamedTuple, Self

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.deferred import av
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array, Display
from robodata_pipelines.recordings import formats, roles
from robodata_pipelines.recordings.formats.container import BLOCK_BYTES, MEMBERS, Container, plain, reading
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.row_map import Steps, steps_at
from robodata_pipelines.recordings.slices import parse_slice
from robodata_pipelines.storage.location import LocalLocation, Location

UNIT_SLACK = 0.01
"""How far a quaternion's length may be from 1."""
_SAMPLED_ROWS = 200


class VideoFile(NamedTuple):
    """An mp4, in a file of its own or inside a recording. `name` is for messages."""

    name: str
    open: Callable[[], IO[bytes]]


@contextmanager
def open_video(file: VideoFile) -> Iterator[Any]:
    with reading(f"the video {file.name}"), file.open() as source:
        try:
            with av.open(source, "r", "mp4") as container:
                yield container
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from None


def read_frames(file: VideoFile, stamps: Sequence[int]) -> Iterator[Array]:
    """The frames with these rising presentation times, in the file's own ticks."""
    with open_video(file) as container:
        if stamps and stamps[0] > (container.streams.video[0].start_time or 0):
            container.seek(stamps[0], stream=container.streams.video[0])
        frames = container.decode(video=0)
        if (frame := next(frames, None)) is None:
            raise ValueError("it has no frame")
        if stamps and frame.pts > stamps[0]:
            # With B-frames, a seek can land after the frame that it is asked for.
            container.seek(0)
            frame = next(frames := container.decode(video=0))
        display = Display(frame)
        for stamp in stamps:
            while frame is not None and frame.pts < stamp:
                frame = next(frames, None)
            if frame is None or frame.pts != stamp or frame.is_corrupt:
                raise ValueError("a frame is damaged")
            yield display(frame)


class StreamReader:
    """Opens the recordings in one folder as they are needed."""

    def __init__(self, folder: Location, skims: bool = False) -> None:
        """`skims` is for a first look, from which no part is made."""
        self.folder, self._skims = folder, skims
        self._open: dict[str, Container] = {}
        self._recording = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def skimming(self) -> "StreamReader":
        return StreamReader(self.folder, skims=True)

    def turn_to(self, recording: str) -> None:
        """Lets go of the files and blocks of any other recording."""
        if recording != self._recording:
            self.close()
            self._recording = recording

    def container(self, file: str) -> Container:
        if file not in self._open and (named := self._named_format(file)):
            # That saves a request, unless it is a folder with a file's ending.
            with suppress(BadEpisodeError):
                self._open[file] = named(self.folder, file, self.container)
        if file not in self._open:
            with reading("the file"):
                format = formats.of_recording(self.folder, file)
            self._open[file] = format(self.folder, file, self.container)
        self._open[file].skims = self._skims
        return self._open[file]

    def _named_format(self, file: str) -> formats.Format | None:
        return None if isinstance(self.folder, LocalLocation) or MEMBERS in file else formats.of_file(file)

    def blocks(self, stream: Stream, rows: range) -> Iterator[Array]:
        """The rows as they are stored, in blocks of a few megabytes."""
        if not rows:
            return
        if stream.form == "video":
            stamps = [stream.frame_stamps[row] for row in rows]
            yield from (frame[None] for frame in read_frames(self.video(stream), stamps))
            return
        if stream.order:
            yield from (block[:, stream.order] for block in self.blocks(replace(stream, order=()), rows))
            return
        if row_map := stream.row_map:
            taken = stream.taken(rows)
            if early := int(np.searchsorted(taken, 0)):
                yield self._initial(stream, rows[:early])
                yield from self.blocks(stream, rows[early:])
            elif stream.initial and (is_early := taken[:, None] < stream.initial.first_rows).any():
                stored = np.concatenate(list(self._taken(stream.as_recorded, taken)))
                # The joints that no message names come last.
                stored = np.pad(stored, ((0, 0), (0, is_early.shape[1] - stored.shape[1])))
                yield np.where(is_early, self._initial(stream, rows), stored)
            elif row_map.shares:
                shares = row_map.weights[rows.start : rows.stop : rows.step]
                before, after = (
                    np.concatenate(list(self._taken(stream.as_recorded, at))) for at in (taken, taken + (shares > 0))
                )
                yield _blended(before, after, shares, stream.quaternions)
            else:
                yield from self._taken(stream.as_recorded, taken)
            return
        position = 0
        start, stop = stream.start + rows[0], stream.start + rows[-1] + 1
        for block in self.container(stream.file).blocks(stream.path, start, stop, slot=stream.key):
            wanted = block[-position % rows.step :: rows.step]
            position += len(block)
            if len(wanted):
                yield wanted[stream.member] if stream.member else wanted

    def part(self, stream: Stream, rows: range, beside: Sequence[tuple[Stream, range]] = ()) -> Stream:
        """A stream of just these rows. Those `beside` it will be read with it."""
        if stream.form == "video":
            return replace(stream, rows=len(rows), frame_stamps=stream.frame_stamps[rows.start : rows.stop])
        container, stored = self.container(stream.file), range(stream.start + rows.start, stream.start + rows.stop)
        path, start = container.part(stream.path, stored, [(other.path, its) for other, its in beside if other.role])
        state = container.span_state(stream.path, stored.start, stored.stop)
        return replace(stream, path=path, start=start, rows=len(rows), lacks_chunks=bool(state and state.lacks_chunks))

    def video(self, stream: Stream) -> VideoFile:
        file = self.folder / stream.file
        if not stream.is_embedded:
            return VideoFile(f"{file.parent.name}/{file.name}", file.open)
        return VideoFile(f"'{stream.key}'", lambda: io.BytesIO(self.container(stream.file).content(stream.path)))

    def _initial(self, stream: Stream, rows: range) -> Array:
        initial = stream.initial
        assert initial
        if initial.stream:
            values = self.values(initial.stream, rows).reshape(len(rows), -1)[:, initial.places]
        else:
            values = np.broadcast_to(np.array(initial.values, object), (len(rows), math.prod(stream.shape)))
        return values.astype(stream.dtype).reshape(len(rows), *stream.shape)

    def _taken(self, stream: Stream, wanted: Array) -> Iterator[Array]:
        """The rows with these numbers, which never fall but may repeat."""
        position = int(wanted[0])
        for block in self.blocks(stream, range(position, int(wanted[-1]) + 1)):
            first, last = np.searchsorted(wanted, (position, position + len(block)))
            size = max(len(block), BLOCK_BYTES * len(block) // block.nbytes)
            yield from (block[wanted[at : min(at + size, last)] - position] for at in range(first, last, size))
            position += len(block)

    def sampled(self, stream: Stream, steps: Steps, method: str = "previous") -> Iterator[Array]:
        """As `blocks`, for frames that may lie between two steps. After the last step, that one holds."""
        if isinstance(steps, range):
            yield from self.blocks(stream, steps)
        elif method != "linear":
            yield from self._taken(stream, rows_for(steps, method, stream.rows))
        else:
            taken, shares = np.array(steps), steps.shares
            ends = taken, np.minimum(taken + 1, stream.rows - 1)
            before, after = (np.concatenate(list(self._taken(stream, at))) for at in ends)
            yield _blended(before, after, shares, self.quaternions(stream))

    def quaternions(self, stream: Stream) -> tuple[int, ...]:
        """Where four values in a row mostly have the length 1, whatever they are called."""
        if stream.form != "array" or not 4 <= np.prod(stream.shape) <= 1024:
            return ()
        rows = self.values(stream, range(0, stream.rows, -(-stream.rows // _SAMPLED_ROWS)))
        rows = rows.reshape(len(rows), -1).astype(np.float64)
        fits = []
        for at in range(rows.shape[1] - 3):
            norms = np.linalg.norm(rows[:, at : at + 4], axis=1)
            # A tracker that has not started, or is lost, gives zeros or NaN.
            if (norms > 0).any() and (error := np.quantile(np.abs(norms[norms > 0] - 1), 0.9)) < UNIT_SLACK:
                # Of two that overlap, the quaternion is the one that changes in more of its values.
                fits.append((round(error, 5), -np.count_nonzero(np.ptp(rows[:, at : at + 4], axis=0)), at))
        starts: list[int] = []
        for _, _, at in sorted(fits):
            starts += [at] * all(abs(at - other) >= 4 for other in starts)
        return tuple(sorted(starts))

    def values(self, stream: Stream, rows: Steps) -> Array:
        """The rows as one array, with pictures decoded and text as str."""
        blocks = [decoded(stream, block) for block in self.sampled(stream, rows)]
        return np.concatenate(blocks) if blocks else np.empty((0, *stream.shape), stream.dtype)


def rows_for(steps: Steps, method: str, rows: int) -> Array:
    """The row that each frame takes, of so many `rows`. Halfway between two, the earlier one is the `nearest`."""
    later = Fraction(1, 2) - Fraction(1, 10**30) if method == "nearest" else 0
    return np.asarray(np.minimum(np.array(steps_at(steps, range(len(steps)), later)), rows - 1))


def stream_for(text: str, streams: Sequence[Stream], renamed: Mapping[str, str]) -> Stream | None:
    """By its key or its feature's name. A topic is enough if it has just one field."""
    key = parse_slice(text).key.strip("/")
    keys = [key, *(old for old, new in renamed.items() if new == key)]
    named = [stream for stream in streams if stream.key in keys or roles.outcome(stream.key) == key]
    fields = [stream for stream in streams if stream.role and stream.key.rpartition("/")[0] == key]
    return named[0] if named else fields[0] if len(fields) == 1 else None


def row_bytes(block: Array) -> list[bytes]:
    """Each row's bytes. Indexing a fixed-length string would lose its trailing zeros."""
    if block.dtype.kind in "OT":
        rows = (row.tobytes() if isinstance(row, np.ndarray) else row for row in block.ravel())
        return [row.encode() if isinstance(row, str) else bytes(row) for row in rows]
    return [block[index : index + 1].tobytes() for index in range(len(block))]


def decoded(stream: Stream, block: Array) -> Array:
    if stream.form == "text":
        return np.array([plain(row) for row in block.ravel()], dtype=object)
    if stream.form == "encoded":
        return np.stack([decode_row(stream, content) for content in row_bytes(block)])
    return block.astype(stream.dtype, copy=False)


def decode_row(stream: Stream, content: bytes, labels: bool = False) -> Array:
    # RoboMIND stores some rows as bare pixels.
    if len(content) == stream.row_bytes and not pixels.is_encoded(content):
        if not content.strip(b"\0"):
            raise BadEpisodeError("the picture was never written")
        return np.frombuffer(content, stream.dtype).reshape(stream.shape)
    picture = pixels.decode(content, palette_indices=labels)
    if picture.shape != stream.shape or picture.dtype.type != np.dtype(stream.dtype).type:
        first = f"{stream.dtype} {stream.shape}"
        raise BadEpisodeError(f"the picture is {picture.dtype.name} {picture.shape}, but the first is {first}")
    return picture


def _blended(before: Array, after: Array, shares: Array, quaternions: tuple[int, ...]) -> Array:
    """Linear, but for the four values from each of `quaternions` on. Those turn the short way, at a steady speed."""
    first, second = (rows.reshape(len(rows), -1).astype(np.float64) for rows in (before, after))
    share = shares[:, None]
    with np.errstate(invalid="ignore"):
        values = np.where(share == 0, first, first + (second - first) * share)
    for start in quaternions:
        origin, other = first[:, start : start + 4], second[:, start : start + 4]
        norms = np.linalg.norm([origin, other], axis=2, keepdims=True)
        # Nothing lies between a rotation and the zeros or NaN of a tracker that has lost it.
        is_turn = (np.abs(norms - 1) < UNIT_SLACK).all(axis=0)
        product = (origin * other).sum(axis=1, keepdims=True)
        cosine = np.where(is_turn, product, 1) / np.where(is_turn, norms.prod(axis=0), 1)
        # In half turns. sinc stays finite where the two are equal.
        angle = np.arccos(np.minimum(np.abs(cosine), 1)) / np.pi
        weights = [part * np.sinc(part * angle) / np.sinc(angle) for part in (1 - share, share)]
        turned = weights[0] * origin + np.where(cosine < 0, -1, 1) * weights[1] * np.where(is_turn, other, 0)
        values[:, start : start + 4] = np.where(is_turn, turned, origin)
    return values.reshape(before.shape).astype(before.dtype)
