"""Raw pixels, by the names in ROS's `sensor_msgs/image_encodings` and in Foxglove's `RawImage`."""

import re

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.deferred import av, cv2
from robodata_pipelines.pixels import Array

_NAMED = re.compile(r"(mono|rgba?|bgra?|bayer_(?:rggb|bggr|gbrg|grbg))(8|16)")
_OPENCV_TYPE = re.compile(r"(8u|8s|16u|16s|32s|32f|64f)c([1-4]?)")
_CHANNELS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}
_TO_RGB = {"bgr": "BGR2RGB", "bgra": "BGRA2RGBA"}
# OpenCV names a pattern by its second row, from the second column on.
_BAYER = {"rggb": "BG", "bggr": "RG", "gbrg": "GR", "grbg": "GB"}
_TO_RGB |= {f"bayer_{ros}": f"Bayer{opencv}2RGB" for ros, opencv in _BAYER.items()}
_PACKED_YUV = {"yuv422": "UYVY", "uyvy": "UYVY", "yuv422_yuy2": "YUY2", "yuyv": "YUY2", "yuy2": "YUY2", "yvyu": "YVYU"}
_PLANAR_YUV = {"nv12": "NV12", "nv21": "NV21", "yuv420": "I420", "yuv420p": "I420", "i420": "I420", "yv12": "YV12"}
MOST_PIXEL_BYTES = 32


def names_no_colours(encoding: str) -> bool:
    """Whether it is one of OpenCV's types with three or four channels, of which blue is by convention the first."""
    return bool((match := _OPENCV_TYPE.fullmatch(encoding)) and match[2] in ("3", "4"))


def unpack(content: bytes, encoding: str, height: int, width: int, step: int, is_bigendian: bool) -> Array:
    """Named colours become 8-bit RGB. Other values stay as they are. A `step` of 0 means that rows have no padding."""
    pixels.check_size(height, width)
    if encoding in _PLANAR_YUV or encoding == "nv24":
        return _planar(content, encoding, height, width, step)
    if named := _NAMED.fullmatch(encoding):
        code, channels = f"u{int(named[2]) // 8}", _CHANNELS.get(named[1], 1)
    elif typed := _OPENCV_TYPE.fullmatch(encoding):
        code, channels = f"{typed[1][-1].replace('s', 'i')}{int(typed[1][:-1]) // 8}", int(typed[2] or 1)
    elif encoding in _PACKED_YUV:
        code, channels = "u1", 2
    else:
        raise ValueError(f"its encoding, '{encoding}', is not read")
    dtype = np.dtype((">" if is_bigendian else "<") + code)
    used = width * channels * dtype.itemsize
    picture = _rows(content, 0, height, used, step or used).view(dtype).reshape(height, width, channels)
    return in_colour(picture.astype(code, copy=False), encoding)


def in_colour(picture: Array, encoding: str) -> Array:
    if encoding in _PACKED_YUV:
        return _converted(picture, f"YUV2RGB_{_PACKED_YUV[encoding]}")
    if not (named := _NAMED.fullmatch(encoding)) or named[1] == "mono":
        return picture
    picture = _converted(picture, _TO_RGB[named[1]]) if named[1] in _TO_RGB else picture
    # As cv_bridge scales them.
    return picture if picture.dtype == np.uint8 else np.asarray(cv2.convertScaleAbs(picture, alpha=255 / 65535))


def _converted(picture: Array, conversion: str) -> Array:
    return np.asarray(cv2.cvtColor(picture, getattr(cv2, f"COLOR_{conversion}")))


def _rows(content: bytes, start: int, count: int, used: int, step: int) -> Array:
    """Without the padding at their ends."""
    if not count or not 0 < used <= step or len(content) < start + step * count:
        raise ValueError(f"its {len(content):,} bytes do not fit its height, width, step and encoding")
    return np.ascontiguousarray(np.frombuffer(content, np.uint8, step * count, start).reshape(count, step)[:, :used])


def _planar(content: bytes, encoding: str, height: int, width: int, step: int) -> Array:
    """The brightness of all pixels, and then their colours."""
    bytes_a_pixel = 3 if encoding == "nv24" else 1.5
    # Some drivers count the colours into `step`, so that it times the height is the size.
    if not step or (step >= width * bytes_a_pixel and len(content) < step * height * bytes_a_pixel):
        step = int(step / bytes_a_pixel) or width
    brightness = _rows(content, 0, height, width, step)
    if encoding == "nv24":
        colours = _rows(content, step * height, height, 2 * width, 2 * step)
        planes = np.stack([brightness, colours[:, ::2], colours[:, 1::2]])
        return np.asarray(av.VideoFrame.from_ndarray(planes, format="yuv444p").to_ndarray(format="rgb24"))
    if height % 2 or width % 2:
        raise ValueError(f"{encoding} needs even sides, and its pictures are {height}×{width}")
    rows = (height // 2, width, step) if encoding.startswith("nv") else (height, width // 2, step // 2)
    colours = _rows(content, step * height, *rows).reshape(-1, width)
    return _converted(np.vstack([brightness, colours]), f"YUV2RGB_{_PLANAR_YUV[encoding]}")
