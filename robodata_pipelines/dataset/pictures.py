"""Reads the pictures of a finished dataset: the frames and packets of its videos, and the images in its tables."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.reader import Dataset, StoredEpisode, VideoSpan
from robodata_pipelines.dataset.tables import TableReader
from robodata_pipelines.deferred import av
from robodata_pipelines.errors import BadEpisodeError, RobodataError
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.pixels import Array, Display
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.workers.tasks import cached_handle, close_cached_handles

SCAN_LIMIT = 1024


def sample_indices(length: int, count: int) -> list[int]:
    """Evenly spaced frames, first and last included, each snapped down to the grid within a quarter frame."""
    return sorted({math.floor(place + 0.25) for place in np.linspace(0, length - 1, min(count, length)).tolist()})


class VideoReader(AbstractContextManager["VideoReader"]):
    """Finds frames in any writer's mp4 by time, as lerobot does. With `depth_codes` they are 12-bit values, not RGB."""

    def __init__(self, file: Location, fps: Fraction, depth_codes: bool = False, probes: bool = True) -> None:
        """Unless it `probes`, FFmpeg decodes nothing on opening, and learns the format from the first frame."""
        self.file, self._fps, self._depth_codes, self._probes = file, float(fps), depth_codes, probes
        self._open()

    def _open(self) -> None:
        with self._readable():
            source = str(self.file.path) if isinstance(self.file, LocalLocation) else self.file.open()
            form = "mp4" if self.file.name.endswith(".mp4") else None
            options = {"codec_whitelist": "none"} if form and not self._probes else {}
            self._container = av.open(source, "r", form, container_options=options)
            if not self._container.streams.video:
                raise RobodataError(f"{self.file} holds no video. Restore it, or write the dataset again.")
            self.stream = self._container.streams.video[0]
            self.stream.codec_context.thread_count = 1
            self._tick = float(self.stream.time_base or 1)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._container.close()

    @contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError | PermissionError):
                raise
            raise RobodataError(
                f"{self.file} cannot be decoded ({error.strerror}). Restore it, or write the dataset again."
            ) from None

    @cached_property
    def display(self) -> Display:
        with self._readable(), VideoReader(self.file, Fraction(self._fps), probes=False) as other:
            if (frame := next(other._container.decode(other.stream), None)) is None:
                raise RobodataError(f"{self.file} has no frame. Restore it, or write the dataset again.")
            return Display(frame)

    @property
    def size(self) -> tuple[int, ...]:
        """Height and width, as a player shows them."""
        codec = self.stream.codec_context
        return (codec.width, codec.height) if self.display.is_on_its_side else (codec.height, codec.width)

    def is_cut_short(self) -> bool:
        """An mp4 is a row of boxes that each start with their size. FFmpeg opens one that lacks the end of the last."""
        with self.file.open() as file:
            end, position = file.seek(0, os.SEEK_END), 0
            while position + 8 <= end:
                file.seek(position)
                head = file.read(16)
                size = int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4])
                position = position + size if size else end
            return position != end

    def _seek(self, time: float) -> None:
        self._container.seek(max(0, int((time + 0.25 / self._fps) / self._tick)), stream=self.stream)

    def _picture(self, frame: Any) -> Array:
        if self._depth_codes:
            plane = np.frombuffer(frame.planes[0], np.uint16).reshape(frame.height, -1)
            return plane[:, : frame.width, None].copy()
        return self.display(frame)

    def frames_at(self, times: Sequence[float], slack: float = 0.5) -> Iterator[Array]:
        with self._readable():
            yield from map(self._picture, self.decoded_at(times, slack))

    def decoded_at(self, times: Sequence[float], slack: float = 0.5) -> Iterator[Any]:
        """The frame at each rising time, within `slack` frames. It seeks unless decoding on is cheaper."""
        frames: Iterator[Any] = iter(())
        frame, reach = None, 2.5 / self._fps
        with self._readable():
            for time in times:
                if frame is None or time - frame.time > reach:
                    frame, frames = self._decode_from(time)
                    reach = max(reach, time - frame.time) if frame else reach
                while frame is not None and frame.time < time - 0.5 / self._fps:
                    frame = next(frames, None)
                if frame is None or frame.time > time + slack / self._fps:
                    raise RobodataError(
                        f"{self.file} has no frame at {time:.4f} s, where its metadata puts one. Check the dataset "
                        "with `robodata verify`, and write it again."
                    )
                if frame.pts == self.stream.start_time and "display" not in vars(self):
                    self.display = Display(frame)
                yield frame

    def _decode_from(self, time: float) -> tuple[Any, Iterator[Any]]:
        # With B-frames, a seek can land on a key frame that is shown after the wanted one.
        for back in (0, 1, time):
            self._seek(time - back)
            frames = self._container.decode(self.stream)
            frame = next(frames, None)
            if frame is not None and frame.time <= time + 0.5 / self._fps:
                break
        return frame, frames

    def sample(self, start: float, stop: float, length: int, count: int) -> tuple[list[Array], list[str]]:
        """Evenly spaced frames of a span, thinned, even if the video disagrees with it; and what was repaired."""
        rate, declared_fps, repairs = float(self.stream.average_rate or self._fps), self._fps, []
        if abs(rate / self._fps - 1) > 0.01:
            repairs.append(f"it runs at {rate:.4g} fps, not {self._fps:.4g}, so its own frame grid was used")
            length, self._fps = max(1, round(length * rate / self._fps)), rate
        origin = (self.stream.start_time or 0) * self._tick
        first = math.floor((start - origin) * self._fps + 0.25)
        last = min(first + length, max(first + 1, round((stop - origin) * self._fps))) - 1
        if abs((stop - start) * self._fps - length) > 0.75:
            repairs.append(f"the span {start:.3f}-{stop:.3f} s does not hold {length} frames; the shorter was used")
        elif abs((start - origin) * self._fps - first) > 0.25:
            repairs.append(f"the span starts between frames, at {start:.4f} s, and was moved back to the frame before")
        counts = (self.stream.frames, round((self.stream.duration or 0) * self._tick * self._fps))
        total = min(filter(None, counts), default=last + 1)
        if last >= total or first < 0:
            repairs.append(f"it has {total} frames, and the span {start:.3f}-{stop:.3f} s was clamped to them")
            first, last = min(max(first, 0), total - 1), max(min(last, total - 1), 0)
        times = [origin + (first + index) / self._fps for index in sample_indices(last - first + 1, count)]
        try:
            return [thin(picture) for picture in self.frames_at(times, slack=1)], repairs
        except RobodataError:
            repairs.append(f"seeking failed, so frames were sampled by index from at most {SCAN_LIMIT} decoded ones")
            return self._scan(first, last, count), repairs
        finally:
            self._fps = declared_fps

    def _scan(self, first: int, last: int, count: int) -> list[Array]:
        """Counts packets instead of trusting times, and decodes from the last key frame before the span."""
        self.close()
        self._open()
        backlog: list[Any] = []
        packets = (packet for packet in self._container.demux(self.stream) if packet.size)
        with self._readable():
            for packet in itertools.islice(packets, first + 1):
                if packet.is_keyframe:
                    backlog.clear()
                backlog.append(packet)
        lead = len(backlog) - 1
        wanted = {lead + index for index in sample_indices(max(1, min(last - first + 1, SCAN_LIMIT - lead)), count)}
        frames = (frame for packet in itertools.chain(backlog, packets, [None]) for frame in self.stream.decode(packet))
        pictures = []
        with suppress(av.FFmpegError):
            for index, frame in enumerate(itertools.islice(frames, min(max(wanted) + 1, SCAN_LIMIT))):
                if index in wanted:
                    pictures.append(thin(self._picture(frame)))
        if not pictures:
            raise RobodataError(f"{self.file} has no decodable frame from number {first} on. Restore it.")
        return pictures

    def _packets(self) -> Iterator[Any]:
        return (packet for packet in self._container.demux(self.stream) if packet.size and packet.pts is not None)

    def packets_from(self, time: float, count: int) -> Iterator[Any]:
        """In the order of decoding, from the one that shows the frame at this time."""
        with self._readable():
            self._seek(time)
            first = round(time * self._fps)
            packets = itertools.dropwhile(lambda packet: self.number(packet) < first, self._packets())
            yield from itertools.islice(packets, count)

    def is_on_the_grid(self, packet: Any, number: int) -> bool:
        return bool(abs(packet.pts * self._tick - number / self._fps) < 1e-4 and not packet.is_discard)

    def can_cut(self, spans: Sequence[tuple[float, int]]) -> bool:
        """Whether it holds more than these spans of (start, frames), and `packets_from` can take each out whole."""
        if len(self._container.streams) > 1 or self.stream.frames <= sum(length for _, length in spans):
            return False
        with self._readable():
            times, is_key = np.array([(packet.pts * self._tick, packet.is_keyframe) for packet in self._packets()]).T
        in_order = np.allclose(times, np.arange(len(times)) / self._fps, rtol=0, atol=1e-4)
        firsts = [(round(start * self._fps), start, length) for start, length in spans]
        return in_order and all(
            0 <= first <= len(times) - length and is_key[first] and abs(times[first] - start) < 1e-4
            for first, start, length in firsts
        )

    def joining_header(self) -> str:
        """What two whole files must share to be joined. Empty if this one cannot be."""
        with self._readable():
            self._seek(0)
            packets = list(itertools.islice(self._packets(), 16))
        first, codec = packets[0], self.stream.codec_context
        if len(self._container.streams) > 1 or not first.is_keyframe or any(packet.is_discard for packet in packets):
            return ""
        return f"{codec.name} {bytes(codec.extradata or b'').hex()} {self.display.tags} {self.delay(first)}"

    def number(self, packet: Any) -> int:
        """Of the frame that a packet shows."""
        return round(float(packet.pts) * self._tick * self._fps)

    def delay(self, packet: Any) -> int:
        """By how many frames decoding is ahead of showing, as it is with B-frames."""
        return 0 if packet.dts is None else round(float(packet.pts - packet.dts) * self._tick * self._fps)

    def frame_times(self) -> Array:
        """When each frame is shown, without decoding."""
        with self._readable():
            self._seek(0)
            return np.sort([packet.pts * self._tick for packet in self._packets() if not packet.is_discard])

    def digest(self, start: float, length: int) -> str:
        """Identifies a span's pictures by the packets that they are decoded from, wherever in a file they lie."""
        hasher = Hasher(bytes(self.stream.codec_context.extradata or b"") + self.display.tags.encode())
        with self._readable():
            self._seek(start)
            seen = 0
            for packet in self._packets():
                index = round((packet.pts * self._tick - start) * self._fps)
                hasher.update(b"%d" % index)
                hasher.update(packet)
                seen += 0 <= index < length
                if seen == length or index > length + 64:
                    break
        return hasher.hexdigest()


def thin(picture: Array) -> Array:
    """lerobot's downsampling for statistics: every nth pixel, down to about 150, once the long side reaches 300."""
    side = max(picture.shape[:2])
    step = side // 150 if side >= 300 else 1
    if step == 1:
        return picture.copy()
    return picture[::step].take(np.arange(0, picture.shape[1], step), axis=1)


@dataclass(frozen=True)
class Pictures:
    """One camera's pictures in one episode of a dataset, whether they are video or images."""

    name: str
    feature: Feature
    episode: int
    length: int
    file: Location
    stamp: str
    fps: Fraction
    span: VideoSpan | None
    first_row: int

    @classmethod
    def of(cls, dataset: Dataset, name: str, episode: StoredEpisode) -> "Pictures":
        span = episode.videos.get(name)
        path = span.file if span else episode.data_file
        file, stamp = dataset.root / path, dataset.files[path].link_signature
        first_row = 0 if span else dataset.row_starts[episode.index]
        feature = dataset.info.features[name]
        return cls(name, feature, episode.number, episode.length, file, stamp, dataset.info.fps, span, first_row)

    def video(self) -> VideoReader:
        """Stays open for the next episode, since opening a long mp4 reads its whole index."""
        arguments = self.file, self.fps, self.feature.is_depth_video
        return cached_handle(f"video {self.name}", (self.stamp, *arguments), lambda: VideoReader(*arguments))

    def at(self, frames: Sequence[int]) -> Iterator[Array]:
        """The frames with these rising numbers."""
        if self.span:
            yield from self.video().frames_at([self.span.start + frame / self.fps for frame in frames])
            return
        key = self.file, self.stamp
        reader = cached_handle(f"images {self.name}", key, lambda: TableReader(self.file, [self.name]))
        for frame in frames:
            for block in reader.read(self.first_row + frame, 1):
                where = f"{self.file}, '{self.name}', episode {self.episode}, frame {frame}"
                yield decode_cell(block[self.name][0].as_py(), where)


def decode_cell(cell: Mapping[str, bytes] | None, where: str) -> Array:
    """The picture in one row of an image column."""
    try:
        if not isinstance(cell, Mapping) or not cell.get("bytes"):
            raise BadEpisodeError("the picture is not embedded in the table")
        return pixels.decode(cell["bytes"])
    except BadEpisodeError as error:
        raise RobodataError(f"{where}: {error}. Write the dataset again.") from None


def picture_at(dataset: Dataset, camera: str, episode: int, frame: int) -> Array:
    """One picture, leaving no file open."""
    try:
        return next(Pictures.of(dataset, camera, dataset.episodes[episode]).at([frame]))
    finally:
        close_cached_handles()
