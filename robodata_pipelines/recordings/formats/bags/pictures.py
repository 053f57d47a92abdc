"""The picture in one message: raw, or as one of the plugins of ROS's image_transport has packed it."""

import base64
import re
import struct
import zlib
from typing import Any, NamedTuple, Self

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.deferred import zstandard
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.bags import encodings, rvl
from robodata_pipelines.recordings.formats.bags.decoding import UndecodableError
from robodata_pipelines.recordings.formats.container import MAX_ROW_BYTES
from robodata_pipelines.recordings.topics import names_depth

_CODECS = {"[hx][.]?264|avc": "h264", "[hx][.]?265|hevc": "hevc", "vp9": "vp9", "av1": "av1", "theora": "theora"}
_UNITS = {"32fc1": "m", "16uc1": "mm"}
_DEPTH_HEADER = struct.Struct("<iff")
_ZSTD_HEADER = struct.Struct("<II?II")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_WIDE = re.compile(r"(16|32|64)[usf]c1?|(mono|bayer_\w+)16")
_TRANSPORTS = ("raw", "zstd", "png", "tiff", "compresseddepth")
"""Those that lose nothing, the most faithful first. compressedDepth cuts off what is far away."""


class Packing(NamedTuple):
    """What a message says of its bytes. A `format` such as `rgb8; jpeg compressed bgr8` gives all three."""

    encoding: str
    """Of the camera's picture."""
    transport: str
    target: str = ""
    """The encoding that it was converted to, before it was packed."""

    @classmethod
    def of(cls, message: dict[str, Any]) -> Self:
        content = content_of(message["data"])
        words = str(message.get("format") or message.get("encoding") or "theora" * ("packetno" in message)).lower()
        codec = (
            "" if pixels.is_encoded(content) else next((_CODECS[key] for key in _CODECS if re.search(key, words)), "")
        )
        if codec:
            # ffmpeg_image_transport: the codec, its pixel format, the target and the camera's encoding.
            _, _, target, encoding = (*(word.strip() for word in words.split(";")), "", "", "")[:4]
            return cls(encoding, codec, target)
        if "height" in message and "encoding" in message and "pts" not in message:
            return cls(words, "raw")
        if "zstd" in words and not pixels.is_encoded(content):
            return cls(_zstd_header(content)[0], "zstd")
        encoding, _, rest = (part.strip() for part in words.partition(";"))
        # Home-made formats put the type anywhere.
        encoding = next((word for word in _UNITS if word in words), encoding)
        if "compresseddepth" in words:
            return cls(encoding, "compresseddepth", "rvl" if "rvl" in words else "png")
        transport = {b"\xff": "jpeg", b"\x89": "png", b"I": "tiff", b"M": "tiff"}.get(content[:1], rest.split(" ")[0])
        return cls(encoding, transport, rest.partition("compressed")[2].strip())

    @property
    def is_video(self) -> bool:
        return self.transport in _CODECS.values()

    @property
    def is_mosaic(self) -> bool:
        """Since ROS 2, the JPEG plugin turns a Bayer picture grey, and names that as its target."""
        return (self.target or self.encoding).startswith("bayer")

    @property
    def is_bgr(self) -> bool:
        """OpenCV writes a file as if blue came first. So a file has the wrong order where it was handed RGB."""
        if self.transport in ("raw", "zstd"):
            return encodings.names_no_colours(self.encoding)
        handed = self.target or (self.encoding if self.transport == "tiff" else "")
        return handed.startswith("rgb") and not self.is_video

    @property
    def unit(self) -> str:
        """ROS fixes it for depth in these two encodings."""
        return _UNITS.get(self.encoding, "")

    @property
    def loss(self) -> int:
        """A rank: 0 for the camera's own bytes."""
        return (*_TRANSPORTS, self.transport).index(self.transport) + self.is_video

    def refuse_preview(self, topic: str) -> None:
        """Eight bits cannot hold depth. Of wider types, only `mono16` and Bayer can be scaled down first."""
        is_scaled = self.target and not self.encoding[:1].isdigit() and not names_depth(topic)
        is_cut = _WIDE.fullmatch(self.encoding) and not is_scaled
        if is_cut and (self.transport == "jpeg" or self.is_video):
            cause = f"it is an 8-bit preview of {self.encoding} pictures, in {self.transport}"
            raise UndecodableError(f"{cause}. Record the raw topic, or its compressedDepth")


def content_of(value: Any) -> bytes:
    """JSON holds bytes as base64, or as a list."""
    return base64.b64decode(value) if isinstance(value, str) else bytes(value)


def picture_of(message: dict[str, Any]) -> Array | bytes:
    """Pixels, or the bytes of a JPEG or PNG."""
    message = message | {"data": (content := content_of(message["data"]))}
    packing = Packing.of(message)
    if packing.transport == "raw" and not ("jp" in packing.encoding and pixels.is_encoded(content)):
        height, width, step = (int(message.get(key) or 0) for key in ("height", "width", "step"))
        return encodings.unpack(content, packing.encoding, height, width, step, bool(message.get("is_bigendian")))
    if packing.transport == "zstd":
        return _from_zstd(content)
    if packing.transport == "compresseddepth":
        return _depth(content, packing)
    if not pixels.is_encoded(content):
        words = message.get("format") or message.get("encoding")
        raise ValueError(f"its format, '{words}', is not read" if content else "its messages are empty")
    if packing.is_mosaic and pixels.encoded_shape(content)[0][2] == 1:
        return encodings.in_colour(pixels.decode(content), packing.target or packing.encoding)
    return content


def _depth(content: bytes, packing: Packing) -> Array:
    packed = content if pixels.is_encoded(content) else content[_DEPTH_HEADER.size :]
    values = rvl.decode(packed) if packing.target == "rvl" else pixels.decode(packed)
    if packing.encoding != "32fc1":
        return encodings.in_colour(values.astype(np.uint16), packing.encoding)
    _, scale, shift = _DEPTH_HEADER.unpack_from(content)
    metres = np.zeros(values.shape, np.float32)
    np.divide(scale, values - np.float32(shift), metres, where=values > 0)
    return metres


def _zstd_header(content: bytes) -> tuple[str, int]:
    """The encoding, and where the packed pixels start."""
    end = _ZSTD_HEADER.size + _ZSTD_HEADER.unpack_from(content)[-1]
    return content[_ZSTD_HEADER.size : end][:64].decode(errors="replace").lower(), end


def _from_zstd(content: bytes) -> Array:
    """The plugin has also packed with gzip, in spite of its name. No more is unpacked than the picture can take."""
    height, width, is_bigendian, step, _ = _ZSTD_HEADER.unpack_from(content)
    encoding, start = _zstd_header(content)
    pixels.check_size(height, width)
    # Planar colours come on top of `step`.
    limit = 1 + min(3 * height * (step or width * encodings.MOST_PIXEL_BYTES), MAX_ROW_BYTES)
    if content.startswith(_ZSTD_MAGIC, start):
        unpacked = zstandard.ZstdDecompressor().stream_reader(content[start:]).read(limit)
    else:
        unpacked = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(content[start:], limit)
    if len(unpacked) == limit:
        raise ValueError(f"it unpacks to far more than {height}×{width} pixels")
    return encodings.unpack(unpacked, encoding, height, width, step, is_bigendian)
