"""What a topic's messages hold: numbers, by the paths of their fields; and raw, compressed or video pictures."""

import base64
import re
import struct
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.deferred import av, cv2
from robodata_pipelines.pixels import Array, Display
from robodata_pipelines.recordings.formats.bags.decoding import UndecodableError
from robodata_pipelines.recordings.formats.bags.files import Channel
from robodata_pipelines.recordings.formats.container import Times
from robodata_pipelines.recordings.model import TopicRole

JOINT_TYPES = ("JointState", "JointStates", "JointTrajectory")
_USUAL = re.compile(r"(Pose|Twist|Wrench)(Stamped|InFrame)?|(Float|U?Int)\d+MultiArray")
UNWANTED = {
    "Log": "it holds logs",
    **dict.fromkeys(("TFMessage", "tfMessage", "FrameTransform", "FrameTransforms"), "it holds tf's frames"),
    **dict.fromkeys(("PointCloud", "PointCloud2"), "it holds point clouds, whose sizes vary"),
}
"""By type: why a topic is left out whatever it holds."""
_COMMAND = re.compile(
    r"leader|master|cmd|command|gello|(?<![a-z])action|desired|setpoint|(target|goal)(?![_/]?(obj|marker|tag|cube))",
    re.IGNORECASE,
)
_BOOKKEEPING = ("header", "layout", "timestamp", "stamp")
_WIDEST, _LONGEST_LIST, _DEEPEST = 4096, 16, 8
VIDEO_TYPES = ("CompressedVideo", "FFMPEGPacket")
PICTURE_TYPES = ("Image", "RawImage", "CompressedImage", *VIDEO_TYPES)
_RAW = {"rgb8": ("u1", 3), "rgba8": ("u1", 4), "bgr8": ("u1", 3), "bgra8": ("u1", 4), "8uc3": ("u1", 3)}
_RAW |= {"mono8": ("u1", 1), "8uc1": ("u1", 1), "mono16": ("u2", 1), "16uc1": ("u2", 1), "32fc1": ("f4", 1)}
_CONVERTED = {"yuv422": "YUV2RGB_UYVY", "uyvy": "YUV2RGB_UYVY", "yuv422_yuy2": "YUV2RGB_YUY2", "yuyv": "YUV2RGB_YUY2"}
# OpenCV names a pattern by its second row, from the second column on.
_BAYER = {"rggb": "BG", "bggr": "RG", "gbrg": "GR", "grbg": "GB"}
_CONVERTED |= {f"bayer_{ros}8": f"Bayer{opencv}2RGB" for ros, opencv in _BAYER.items()}
_CODECS = {"h264|x264|avc": "h264", "h265|x265|hevc": "hevc", "vp9": "vp9", "av1": "libdav1d"}
_DEPTH_HEADER = 12


class Value(NamedTuple):
    """A field's numbers, or an encoded picture. `joints` name the numbers, and may differ in the next message."""

    content: Array | bytes
    joints: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()


class Series:
    """One field over a whole bag. Numbers are kept packed, since there can be millions."""

    def __init__(self) -> None:
        self.logged, self.stamped = array("q"), array("q")
        self.first: Value | None = None
        self.groups: dict[tuple[str, ...], tuple[array[int], bytearray]] = {}
        """By the joints that a message names: the rows that have them, and their numbers."""

    def add(self, logged: int, stamped: int, value: Value | None = None) -> None:
        """Without a `value`, only the times are noted."""
        if value is not None and isinstance(value.content, np.ndarray):
            self.first = self.first or value
            like = np.asarray(self.first.content)
            is_resized = not value.joints and like.shape != value.content.shape
            if is_resized or bool(value.joints) != bool(self.first.joints):
                raise ValueError(f"its messages differ: one has {like.size} values, and another {value.content.size}")
            rows, content = self.groups.setdefault(value.joints, (array("q"), bytearray()))
            rows.append(len(self.logged))
            content += value.content.astype(like.dtype.newbyteorder("="), casting="same_kind", copy=False).tobytes()
        self.logged.append(logged)
        self.stamped.append(stamped)

    def table(self) -> tuple[Array, tuple[str, ...], Times]:
        """A row for each message, and the names of the columns. Joints are in the order in which they first come.

        Where a message holds only some joints, the others keep their last values. Rows start when all have one.
        """
        names = tuple(dict.fromkeys(name for joints in self.groups for name in joints))
        assert self.first
        parts, dtype = {}, np.asarray(self.first.content).dtype.newbyteorder("=")
        for joints, (indices, content) in self.groups.items():
            parts[joints] = np.array(indices), np.frombuffer(content, dtype).reshape(len(indices), -1)
        if not names:
            return parts[()][1], self.first.axes, self.times()
        values, is_given = np.zeros((len(self.logged), len(names))), np.zeros((len(self.logged), len(names)), bool)
        for joints, (rows, numbers) in parts.items():
            places = np.ix_(rows, np.array([names.index(name) for name in joints]))
            values[places], is_given[places] = numbers, True
        if is_given.all():
            return values, names, self.times()
        latest = np.maximum.accumulate(np.where(is_given, np.arange(len(values))[:, None], -1))
        start = int(is_given.argmax(axis=0).max())
        every, by_joint = self.times(), {}
        for name, rows in zip(names, map(np.unique, latest[start:].T), strict=True):
            by_joint[name] = Times(every.logged[rows], every.stamped[rows], {})
        return np.take_along_axis(values, latest[start:], axis=0), names, self.times(start, by_joint)

    def times(self, start: int = 0, by_joint: dict[str, Times] | None = None) -> Times:
        return Times(np.array(self.logged[start:], np.int64), np.array(self.stamped[start:], np.int64), by_joint or {})


def is_usual(channel: Channel) -> bool:
    """Whether its numbers become features unasked."""
    return channel.short_type in JOINT_TYPES or bool(_USUAL.fullmatch(channel.short_type))


def role_of(channel: Channel, field: str) -> TopicRole:
    is_command = channel.short_type == "JointTrajectory" or bool(_COMMAND.search(channel.topic))
    if not is_usual(channel):
        return "other command" if is_command else "other"
    if is_command:
        is_joints = field in ("position", "positions") if channel.short_type in JOINT_TYPES else field == "data"
        return "joint command" if is_joints else "command"
    return "joint state" if channel.short_type in JOINT_TYPES and field == "position" else "sensor"


def stamp_of(message: dict[str, Any]) -> int:
    """In nanoseconds; 0 if it has none."""
    header = message.get("header")
    stamp = (header.get("stamp") if isinstance(header, dict) else None) or message.get("timestamp")
    if not isinstance(stamp, dict):
        return 0
    seconds = next((stamp[key] for key in ("sec", "secs", "seconds") if key in stamp), 0)
    nanoseconds = next((stamp[key] for key in ("nanosec", "nsec", "nsecs", "nanos") if key in stamp), 0)
    return int(seconds) * 10**9 + int(nanoseconds)


def values_of(channel: Channel, message: dict[str, Any]) -> dict[str, Value]:
    kind = channel.short_type
    if kind == "JointStates":
        values = {}
        for field in ("position", "velocity", "effort"):
            if joints := [joint for joint in message.get("joints", ()) if joint.get(field) is not None]:
                names = tuple(joint["name"] for joint in joints)
                values[field] = Value(np.array([joint[field] for joint in joints], float), names)
        return values
    if kind == "JointTrajectory":
        if len(message["points"]) > 1:
            raise UndecodableError("it holds a planner's trajectories, of several points each")
        point = message["points"][0] if message["points"] else {}
        return _by_joint(point, ("positions", "velocities", "effort"), message["joint_names"])
    if kind == "JointState":
        return _by_joint(message, ("position", "velocity", "effort"), message.get("name", ()))
    return dict(_flat({key: value for key, value in message.items() if key not in _BOOKKEEPING}, ""))


def _by_joint(message: dict[str, Any], fields: tuple[str, ...], names: Any) -> dict[str, Value]:
    values = {}
    for field in (field for field in fields if len(message.get(field, ()))):
        # A velocity that lacks some joints cannot be matched to them, and no policy needs it.
        if not names or len(names) == len(set(names)) == len(message[field]):
            values[field] = Value(np.asarray(message[field], float), tuple(names))
        elif field == fields[0]:
            raise ValueError(f"a message has {len(message[field])} positions for the joints {list(names)}")
    return values


def _flat(node: Any, path: str) -> Iterator[tuple[str, Value]]:
    if isinstance(node, dict) and node.keys() in ({*"xyz"}, {*"xyzw"}):
        axes = tuple(axis for axis in "xyzw" if axis in node)
        yield path, Value(np.array([node[axis] for axis in axes], float), axes=axes)
    elif isinstance(node, bytes) or (isinstance(node, np.ndarray) and node.dtype == np.uint8 and len(node) > 60):
        yield from [(path, Value(bytes(node)))] if pixels.is_encoded(bytes(node[:12])) else ()
    elif isinstance(node[0] if isinstance(node, list) and node else node, int | float) or isinstance(node, np.ndarray):
        if 0 < (numbers := np.array(node, ndmin=1)).size <= _WIDEST and numbers.dtype.kind in "biuf":
            yield path, Value(numbers)
    elif isinstance(node, dict | list) and path.count("/") < _DEEPEST:
        for key, inner in node.items() if isinstance(node, dict) else enumerate(node[:_LONGEST_LIST]):
            yield from () if key == "header" else _flat(inner, f"{path}/{key}".lstrip("/"))


def content_of(value: Any) -> bytes:
    """JSON holds bytes as base64, or as a list."""
    return base64.b64decode(value) if isinstance(value, str) else bytes(value)


def is_picture(kind: str, message: dict[str, Any]) -> bool:
    """Home-made types reuse these names with other fields."""
    needed = {"height", "width", "encoding"} if kind in ("Image", "RawImage") else set()
    return kind in PICTURE_TYPES and {"data", *needed} <= message.keys()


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
