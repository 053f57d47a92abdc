"""Single pictures, as (height, width[, channels]): decoding, lossless encoding, resizing, and video frames as shown."""

import io
import struct
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robodata_pipelines.deferred import Image, av, imagecodecs, simplejpeg
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.settings.option_types import MAX_PICTURE_SIDE

Array = NDArray[Any]
MAX_PICTURE_PIXELS = 64_000_000
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP")
_MATRICES = {1: "bt709", 4: "fcc", 7: "smpte240m", 9: "bt2020", 10: "bt2020"}
"""By FFmpeg's number for a colour space. Any other is BT.601, which is what encoders write when they tag nothing."""
FULL_RANGE = 2


def check_size(height: int, width: int) -> None:
    if max(height, width) > MAX_PICTURE_SIDE or height * width > MAX_PICTURE_PIXELS:
        raise BadEpisodeError(
            f"pictures of {height}×{width} are beyond the limit of {MAX_PICTURE_SIDE} a side and "
            f"{MAX_PICTURE_PIXELS // 10**6} megapixels. Record smaller ones, or leave them out with `drop`"
        )


def is_encoded(content: bytes) -> bool:
    return content.startswith((_JPEG, _PNG, b"II*\0", b"MM\0*")) or content[:4] + content[8:12] == b"RIFFWEBP"


def encoded_shape(content: bytes) -> tuple[tuple[int, int, int], str]:
    """The shape and type that `decode` would give, from the header alone."""
    with _open(content) as image:
        channels = 3 if image.mode in ("P", "CMYK") else len(image.getbands())
        dtype = {"F": "float32", "I": "int32", "I;16": "uint16", "I;16B": "uint16"}.get(image.mode, "uint8")
        return (image.height, image.width, channels), dtype


def decode(content: bytes, palette_indices: bool = False) -> Array:
    """Decodes a picture, ignoring padding after it, and refusing one that is cut short or corrupt."""
    try:
        if content.startswith(_JPEG):
            return _decode_jpeg(content)
        with _open(content) as image:
            if image.mode == "P" and palette_indices:
                return np.repeat(np.asarray(image)[..., None], 3, axis=2)
            picture = np.asarray(image.convert({"P": "RGB", "CMYK": "RGB", "1": "L"}.get(image.mode, image.mode)))
    except (BadEpisodeError, MemoryError):
        raise
    except Exception as error:  # On damaged bytes, the decoders raise errors of any type.
        raise BadEpisodeError(f"the picture cannot be decoded ({error})") from None
    return picture.reshape(*picture.shape[:2], -1)


def _open(content: bytes) -> "Image.Image":
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Exception as error:
        cause = error if isinstance(error, Image.DecompressionBombError) else "it has no valid header"
        raise BadEpisodeError(f"the picture cannot be decoded ({cause})") from None
    check_size(image.height, image.width)
    return image


def _decode_jpeg(content: bytes) -> Array:
    # Pillow and OpenCV fill the rest of a damaged JPEG with grey, without an error.
    height, width, colours, _ = simplejpeg.decode_jpeg_header(content, strict=False)
    check_size(int(height), int(width))
    space = "GRAY" if colours == "Gray" else "RGB"
    try:
        return np.asarray(simplejpeg.decode_jpeg(content, space))
    except ValueError as error:
        # Many webcams pad their frames in front of a marker, which harms nothing.
        if "extraneous bytes" not in str(error) or content.rfind(b"\xff\xd9") < content.rfind(b"\xff\xda"):
            raise
        return np.asarray(simplejpeg.decode_jpeg(content, space, strict=False))


def encode_lossless(picture: Array) -> bytes:
    """PNG for 8 and 16 bits. TIFF for wider types: as float32, both lerobot versions read depth exactly."""
    flat = picture[..., 0] if picture.ndim == 3 and picture.shape[2] == 1 else picture
    if picture.dtype.itemsize > 2:
        return _encode_tiff(np.ascontiguousarray(flat, "<f4" if flat.dtype.kind == "f" else "<i4"))
    file = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(flat)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _encode_tiff(picture: Array) -> bytes:
    """One strip of deflated differences, which every Pillow wheel reads; older ones lack zstd.

    The TIFF writers of Pillow and imagecodecs deflate with zlib, which at its fastest takes three times as long.
    """
    (height, width), words = picture.shape, picture.view("<u4")
    differences = words.copy()
    differences[:, 1:] -= words[:, :-1]
    strip = imagecodecs.deflate_encode(differences, level=1)
    # A picture with little in it takes no longer at a higher level.
    strip = imagecodecs.deflate_encode(differences, level=6) if 16 * len(strip) < picture.nbytes else strip
    padded, kind = bytes(strip) + bytes(len(strip) % 2), 3 if picture.dtype.kind == "f" else 2
    # Width, height, bits, deflate, grey, the strip's place, channels, its rows and size, predictor, float or integer.
    tags = {256: width, 257: height, 258: 32, 259: 8, 262: 1, 273: 8, 277: 1, 278: height, 279: len(strip), 317: 2}
    tags[339] = kind
    entries = [struct.pack("<HHII", tag, 3 if value < 2**16 else 4, 1, value) for tag, value in tags.items()]
    header = struct.pack("<2sHI", b"II", 42, 8 + len(padded))
    return b"".join([header, padded, struct.pack("<H", len(entries)), *entries, bytes(4)])


def resize_smooth(picture: Array, size: tuple[int, int]) -> Array:
    """torchvision's antialiased bilinear, rounded. OpenCV's and swscale's differ, and Pillow's takes twice as long."""
    if picture.shape[:2] == size:
        return picture
    columns_first = _resize_first_axis(picture, size[0]).transpose(1, 2, 0)
    return np.ascontiguousarray((_resize_first_axis(columns_first, size[1]) + 0.5).astype(np.uint8).transpose(2, 0, 1))


def _resize_first_axis(values: Array, size: int) -> Array:
    resized = np.empty((size, values[0].size), np.float32)
    for first, start, weights in _bands(len(values), size):
        rows = values[start : start + weights.shape[1]].astype(np.float32, order="C")
        np.matmul(weights, rows.reshape(len(rows), -1), out=resized[first : first + len(weights)])
    return resized.reshape(size, *values.shape[1:])


@lru_cache(64)
def _bands(old: int, new: int) -> list[tuple[int, int, Array]]:
    """The triangle filter as a matrix, in blocks that leave out its zeros: first new row, first old row, weights."""
    scale, bands = old / new, []
    for first in range(0, new, 16):
        centres = (np.arange(first, min(first + 16, new))[:, None] + 0.5) * scale
        weights = np.maximum(1 - abs(np.arange(old) + 0.5 - centres) / max(scale, 1), 0)
        used = np.flatnonzero(weights.any(axis=0))
        weights = weights[:, used[0] : used[-1] + 1] / weights.sum(axis=1, keepdims=True)
        bands.append((first, int(used[0]), weights.astype(np.float32)))
    return bands


def resize_nearest(picture: Array, size: tuple[int, int]) -> Array:
    """For depth and labels, where a blend of two values is neither. Picks the pixels that torchvision picks."""
    rows, columns = (
        np.minimum((np.arange(new, dtype=np.float32) * (np.float32(old) / np.float32(new))).astype(int), old - 1)
        for old, new in zip(picture.shape[:2], size, strict=True)
    )
    return np.asarray(picture[rows[:, None], columns])


class Display:
    """Shows a video's frames as a player does. PyAV's conversion heeds other tags in each version, and never turns."""

    def __init__(self, frame: Any) -> None:
        is_yuv = not frame.format.is_rgb and not frame.format.name.startswith("gray")
        matrix = _MATRICES.get(int(frame.colorspace), "bt601") if is_yuv else "bt601"
        is_full = is_yuv and int(frame.color_range) == FULL_RANGE
        self._scale = f"in_color_matrix={matrix}:in_range={'pc' if is_full else 'tv'}" * (matrix != "bt601" or is_full)
        self._graph: Any = None
        # Left to itself, each frame would set up a converter of its own.
        self._reformatter = av.video.reformatter.VideoReformatter()  # type: ignore[attr-defined]
        turn = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(turn, np.int32)[:5].tolist() if turn else (1, 0, 0, 0, 1)
        self.is_on_its_side = abs(b) > abs(a)
        self._down, self._across = (-1 if sign < 0 else 1 for sign in ((b, c) if self.is_on_its_side else (d, a)))

    @property
    def tags(self) -> str:
        """What it heeds, for a recipe. Empty for a video that has no tags that matter."""
        turn = (self.is_on_its_side, self._down, self._across)
        return self._scale + f" {turn}" * (turn != (False, 1, 1))

    def __call__(self, frame: Any) -> Array:
        rgb = self._converted(frame) if self._scale else self._reformatter.reformat(frame, format="rgb24")
        picture = np.asarray(rgb.to_ndarray())
        return (picture.transpose(1, 0, 2) if self.is_on_its_side else picture)[:: self._down, :: self._across]

    def _converted(self, frame: Any) -> Any:
        if self._graph is None:
            self._graph = graph = av.filter.Graph()
            source = graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=frame.time_base)
            steps = graph.add("scale", self._scale), graph.add("format", "rgb24"), graph.add("buffersink")
            graph.link_nodes(source, *steps).configure()
        self._graph.push(frame)
        return self._graph.pull()
