"""Encodes an episode's pictures, and joins episodes into shared files without encoding again."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import numpy as np

from robodata_pipelines.dataset.features import plain_number
from robodata_pipelines.dataset.pictures import VideoReader
from robodata_pipelines.deferred import av, cv2
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import RecipeStep, fingerprint, step
from robodata_pipelines.pixels import Array
from robodata_pipelines.remarks import Remark, notice
from robodata_pipelines.storage.location import Location

MAX_FILE_SECONDS = 1000
"""lerobot 0.4.4 compares times in float32, and misses frames further into a file."""
SMALL_PICTURE = 160 * 160
_BATCH_PIXELS = 200_000
_ENCODERS = {"h264": "libx264", "av1": "libsvtav1", "hevc": "libx265"}
# Limited-range BT.601, which swscale assumes in both of lerobot's decoders. The third row is unused.
_CHROMA = np.array([[-37.797, -74.203, 112, 128 * 255], [112, -93.786, -18.214, 128 * 255], [0] * 4], np.float32) / 255


@dataclass(frozen=True)
class DefaultQuality:
    """For where the settings give none. Each dataset keeps those that it began with, so better ones redo nothing."""

    h264: int = 23
    small_h264: int = 21
    """A small picture has no detail to spare, and costs few bytes at any quality."""
    av1: int = 30


@dataclass(frozen=True)
class Encoding:
    """Everything that shapes a camera's video."""

    codec: str
    height: int
    width: int
    fps: Fraction
    pix_fmt: str
    quality: int
    gop: int

    @classmethod
    def choose(
        cls, codec: str, size: tuple[int, int], fps: Fraction, quality: int | None, defaults: DefaultQuality
    ) -> Self:
        """The wanted codec if it can keep this size, else H.264."""
        odd = bool(size[0] % 2 or size[1] % 2)
        # SVT-AV1 kills the process on thin pictures, and refuses high rates.
        if codec == "av1" and not odd and min(size) >= 32 and max(size) <= min(8 * min(size), 8192) and 1 <= fps <= 240:
            return cls("av1", *size, fps, "yuv420p", quality or defaults.av1, 2)
        default = defaults.small_h264 if size[0] * size[1] <= SMALL_PICTURE else defaults.h264
        return cls("h264", *size, fps, "yuv444p" if odd else "yuv420p", quality or default, 4)

    @classmethod
    def for_depth_codes(cls, size: tuple[int, int], fps: Fraction) -> Self:
        if min(size) < 16:
            raise RobodataError(f"Depth video cannot be {size[0]}×{size[1]}: HEVC needs 16 a side. Crop it larger.")
        return cls("hevc", *size, fps, "gray12le", 0, 2)

    @property
    def step(self) -> RecipeStep:
        return step("encode", 1, self, "codec", "height", "width", "fps", "quality")

    @property
    def options(self) -> dict[str, str]:
        # No B-frames, so packets are in showing order and episodes can be joined by counting.
        common = {"g": str(self.gop), "bf": "0"}
        if self.codec == "hevc":
            return common | {"x265-params": "lossless=1:bframes=0:open-gop=0:ctu=16:pools=none:log-level=none"}
        if self.codec == "av1":
            return {"g": str(self.gop), "crf": str(self.quality), "preset": "12", "svtav1-params": "lp=1"}
        # A constant quantiser needs no look-ahead, and without CABAC a frame decodes so fast that groups of four
        # are read as quickly as lerobot's groups of two.
        tuning = f"qp={self.quality}:cabac=0:scenecut=0:weightp=0:stitchable=1"
        # In large pictures, the finer searches take a fifth of the time and gain 0.05 dB. The header stays the same.
        tuning += ":subme=0:partitions=none" * (self.height * self.width > SMALL_PICTURE)
        return common | {"preset": "superfast", "tune": "psnr", "x264-params": tuning}

    @property
    def info(self) -> dict[str, Any]:
        """The keys of lerobot 0.4.4, whose merge wants them equal. 0.7.1 reconciles them with its own."""
        depth = self.codec == "hevc"
        return {
            "video.height": self.height,
            "video.width": self.width,
            "video.codec": self.codec,
            "video.pix_fmt": self.pix_fmt,
            "video.is_depth_map": depth,
            "video.fps": plain_number(self.fps),
            "video.channels": 1 if depth else 3,
            "has_audio": False,
        }


def _open_mp4(path: Path, fps: Fraction) -> Any:
    # A frame lasts a whole number of ticks, so that a fractional rate stays exact. Doubling up to 10,000 is what
    # FFmpeg does for lerobot's files, and lerobot's merge needs the same ticks in all.
    scale = str(fps.numerator << (9_999 // fps.numerator).bit_length())
    return av.open(str(path), "w", "mp4", options={"video_track_timescale": scale, "movie_timescale": scale})


def encode(path: Path, pictures: Iterable[Array], encoding: Encoding) -> tuple[int, str]:
    """Returns the number of frames written, and a digest of the codec header, which joined videos must share."""
    os.environ.setdefault("SVT_LOG", "1")
    count, tick = 0, 1 / encoding.fps
    with _open_mp4(path, encoding.fps) as output:
        stream = output.add_stream(_ENCODERS[encoding.codec], encoding.fps, options=encoding.options)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = encoding.height, encoding.width, encoding.pix_fmt
        codec.thread_count = 1
        if encoding.codec != "hevc":
            codec.colorspace, codec.color_range = 5, 1  # BT.601, limited
        frames = _yuv420_frames(pictures, encoding) if encoding.pix_fmt == "yuv420p" else map(_other_frame, pictures)
        for index, frame in enumerate(itertools.chain(frames, [None])):  # None flushes the encoder.
            if frame is not None:
                frame.pts = index
            for packet in stream.encode(frame):
                _mux(output, packet, stream, count, tick, count)
                count += 1
        return count, fingerprint(bytes(codec.extradata or b"").hex(), encoding.info)


def _other_frame(picture: Array) -> Any:
    if picture.dtype == np.uint8:
        return av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24").reformat(format="yuv444p")
    frame: Any = av.VideoFrame(picture.shape[1], picture.shape[0], "gray12le")
    np.frombuffer(frame.planes[0], np.uint16).reshape(picture.shape[0], -1)[:, : picture.shape[1]] = picture[..., 0]
    return frame


def _yuv420_frames(pictures: Iterable[Array], encoding: Encoding) -> Iterator[Any]:
    """Through OpenCV, which is several times faster than swscale. Small pictures go as one tall one."""
    height, width, pictures = encoding.height, encoding.width, iter(pictures)
    # Encoders read whole vectors, past the end of a row. Other widths are copied into padded memory, or they crash.
    # Without a copy, PyAV also rounds the height down to a multiple of four, and so misreads the colour planes.
    wrap = av.VideoFrame.from_ndarray if width % 32 or height % 4 else av.VideoFrame.from_numpy_buffer
    while batch := list(itertools.islice(pictures, max(1, _BATCH_PIXELS // (height * width)))):
        tall = np.concatenate(batch) if len(batch) > 1 else np.ascontiguousarray(batch[0])
        planes: Array = cv2.cvtColor(tall, cv2.COLOR_RGB2YUV_I420)
        luma, colours = planes[: len(tall)], planes[len(tall) :].reshape(2, -1, width // 2)
        # OpenCV takes each block's colour from one pixel. The block's mean gains 1.4 dB at 96×96, but 0.1 at 480×640.
        if height * width <= _BATCH_PIXELS:
            means = cv2.resize(tall, (width // 2, len(tall) // 2), interpolation=cv2.INTER_AREA)
            colours[:] = np.moveaxis(cv2.transform(means, _CHROMA)[..., :2], 2, 0)
        if len(batch) > 1:
            planes = np.hstack([plane.reshape(len(batch), -1) for plane in (luma, *colours)])
        for frame in planes.reshape(len(batch), -1, width):
            yield wrap(frame, format="yuv420p")


def _mux(output: Any, packet: Any, stream: Any, index: int, tick: Fraction, decoded: int) -> None:
    packet.stream, packet.time_base = stream, tick
    packet.pts, packet.dts, packet.duration = index, decoded, 1
    output.mux_one(packet)


def join(path: Path, spans: Iterable[tuple[Location, int, int]], fps: Fraction) -> None:
    """Copies spans of (file, first frame, count) that start on a key frame. With B-frames, each is a whole file."""
    count, delay, stream, tick = 0, 0, None, 1 / fps
    with _open_mp4(path, fps) as output:
        for file, first, length in spans:
            with VideoReader(file, fps) as video:
                if stream is None:
                    stream = output.add_stream_from_template(video.stream, opaque=True)
                start, stop = count, count + length
                for packet in video.packets_from(float(first / fps), length):
                    delay = delay if count else video.delay(packet)
                    _mux(output, packet, stream, start + video.number(packet) - first, tick, count - delay)
                    count += 1
            if count != stop:
                raise RobodataError(f"{file} lacks frames that it had when it was written. Run again with `force`.")


def cut(path: Path, video: VideoReader, start: float, length: int, fps: Fraction) -> bool:
    """Copies just these frames into a file that starts at time 0. False if they cannot be decoded without others."""
    first, numbers, delay, tick = round(start * fps), list[int](), 0, 1 / fps
    with _open_mp4(path, fps) as output:
        stream = output.add_stream_from_template(video.stream, opaque=True)
        for packet in video.packets_from(start, length):
            number = video.number(packet)
            if not video.is_on_the_grid(packet, number) or not (numbers or (packet.is_keyframe and number == first)):
                return False
            numbers.append(number - first)
            delay = video.delay(packet) if len(numbers) == 1 else delay
            if not max(0, len(numbers) - 1 - delay) <= numbers[-1] < length:
                return False
            _mux(output, packet, stream, numbers[-1], tick, len(numbers) - 1 - delay)
    return sorted(numbers) == list(range(length))


def codec_notices(encodings: Mapping[str, Encoding], wanted: str) -> Iterator[Remark]:
    for name, encoding in encodings.items():
        if wanted == "av1" and encoding.codec == "h264":
            text = f"'{name}' is H.264, since the AV1 encoder is not safe at {encoding.height}×{encoding.width}."
            yield notice("codec_fallback", text, features=[name])
