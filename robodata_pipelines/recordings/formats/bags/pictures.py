"""The pictures in messages: raw, compressed, compressed depth, and video."""

import base64
import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.deferred import av, cv2
from robodata_pipelines.display import Display
from robodata_pipelines.pixels import Array

VIDEO_TYPES = ("CompressedVideo", "FFMPEGPacket")
TYPES = ("Image", "RawImage", "CompressedImage", *VIDEO_TYPES)
_RAW = {"rgb8": ("u1", 3), "rgba8": ("u1", 4), "bgr8": ("u1", 3), "bgra8": ("u1", 4), "8uc3": ("u1", 3)}
_RAW |= {"mono8": ("u1", 1), "8uc1": ("u1", 1), "mono16": ("u2", 1), "16uc1": ("u2", 1), "32fc1": ("f4", 1)}
_CONVERTED = {"yuv422": "YUV2RGB_UYVY", "uyvy": "YUV2RGB_UYVY", "yuv422_yuy2": "YUV2RGB_YUY2", "yuyv": "YUV2RGB_YUY2"}
# OpenCV names a pattern by its second row, from the second column on.
_BAYER = {"rggb": "BG", "bggr": "RG", "gbrg": "GR", "grbg": "GB"}
_CONVERTED |= {f"bayer_{ros}8": f"Bayer{opencv}2RGB" for ros, opencv in _BAYER.items()}
_CODECS = {"h264|x264|avc": "h264", "h265|x265|hevc": "hevc", "vp9": "vp9", "av1": "libdav1d"}
_DEPTH_HEADER = 12


def content_of(value: Any) -> bytes:
    """JSON holds bytes as base64, or as a list."""
    return base64.b64decode(value) if isinstance(value, str) else bytes(value)


def is_picture(kind: str, message: dict[str, Any]) -> bool:
    """Home-made types reuse these names with other fields."""
    needed = {"height", "width", "encoding"} if kind in ("Image", "RawImage") else set()
    return kind in TYPES and {"data", *needed} <= message.keys()


def picture_of(message: dict[str, Any]) -> Array | bytes:
    """Pixels, or the bytes of a JPEG or PNG."""
    content, words = content_of(message["data"]), str(message.get("format", "")).lower()
    if "height" in message and "encoding" in message:
        return _raw(message, content)
    if "compresseddepth" not in words:
        if not pixels.is_encoded(content):
            raise ValueError(f"its format, '{words}', is no JPEG, PNG, TIFF or WebP")
        return content
    if "rvl" in words:
        raise ValueError("its depth is packed with RVL. Record it as PNG")
    values = pixels.decode(content if pixels.is_encoded(content) else content[_DEPTH_HEADER:])
    if "32fc1" not in words:
        return values.astype(np.uint16)
    _, scale, shift = struct.unpack_from("<iff", content)
    metres = np.zeros(values.shape, np.float32)
    np.divide(scale, values - np.float32(shift), metres, where=values > 0)
    return metres


def unit_of(message: dict[str, Any]) -> str:
    """ROS fixes it for these two encodings."""
    words = f"{message.get('encoding')} {message.get('format')}".lower()
    return "m" if "32fc1" in words else "mm" if "16uc1" in words else ""


def _raw(message: dict[str, Any], content: bytes) -> Array:
    encoding, height, width = str(message["encoding"]).lower(), int(message["height"]), int(message["width"])
    if encoding not in _RAW and encoding not in _CONVERTED:
        raise ValueError(f"its encoding, '{encoding}', is not read")
    pixels.check_size(height, width)
    code, channels = _RAW.get(encoding) or ("u1", 1 if encoding.startswith("bayer") else 2)
    dtype = np.dtype((">" if message.get("is_bigendian") else "<") + code)
    used = width * channels * dtype.itemsize
    step = int(message.get("step") or used)
    if step < used or len(content) < step * height:
        raise ValueError(f"it has {len(content):,} bytes, too few for {height}×{width} pixels of {encoding}")
    rows = np.frombuffer(content, np.uint8, step * height).reshape(height, step)[:, :used]
    picture = np.ascontiguousarray(rows).view(dtype).reshape(height, width, channels).astype(code, copy=False)
    if conversion := _CONVERTED.get(encoding) or {"bgr8": "BGR2RGB", "bgra8": "BGRA2RGBA"}.get(encoding):
        return np.asarray(cv2.cvtColor(picture, getattr(cv2, f"COLOR_{conversion}")))
    return picture


def video_frames(messages: Iterable[dict[str, Any]]) -> Iterator[tuple[int, Array]]:
    """Each with its message's number, from the first key frame on. What comes before that cannot be shown."""
    expected, display = None, None
    for frame in _decoded(messages):
        if expected is None and not frame.key_frame:
            continue
        if expected not in (None, frame.pts) or frame.is_corrupt:
            raise ValueError(f"its video loses or reorders frames at message {expected}")
        display, expected = display or Display(frame), frame.pts + 1
        yield frame.pts, display(frame)


def _decoded(messages: Iterable[dict[str, Any]]) -> Iterator[Any]:
    codec: Any = None
    has_begun = False
    for number, message in enumerate(messages):
        if codec is None:
            words = str(message.get("format") or message.get("encoding")).lower()
            if not (name := next((decoder for known, decoder in _CODECS.items() if re.search(known, words)), "")):
                raise ValueError(f"its codec, '{words}', is not read")
            codec = av.CodecContext.create(name, "r")
            codec.thread_count = 1
        packet = av.Packet(content_of(message["data"]))
        packet.pts = number
        try:
            frames = codec.decode(packet)
        except av.FFmpegError:
            if has_begun:
                raise ValueError(f"its video is damaged at message {number}") from None
            continue
        has_begun = has_begun or bool(frames)
        yield from frames
    yield from codec.decode(None) if codec else ()
