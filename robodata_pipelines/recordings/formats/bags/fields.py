"""The numbers in a message, by the paths of its fields, and what kind of topic it belongs to."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.bags.messages import Channel
from robodata_pipelines.recordings.model import TopicRole

_JOINTS = ("JointState", "JointStates", "JointTrajectory")
_USUAL = re.compile(r"(Pose|Twist|Wrench)(Stamped|InFrame)?|(Float|U?Int)\d+MultiArray")
_UNWANTED = {
    "Log": "it holds logs",
    **dict.fromkeys(("TFMessage", "tfMessage", "FrameTransform", "FrameTransforms"), "it holds tf's frames"),
    **dict.fromkeys(("PointCloud", "PointCloud2"), "it holds point clouds, whose sizes vary"),
}
_COMMAND = re.compile(
    r"leader|master|cmd|command|gello|(?<![a-z])action|desired|setpoint|(target|goal)(?![_/]?(obj|marker|tag|cube))",
    re.IGNORECASE,
)
_BOOKKEEPING = ("header", "layout", "timestamp", "stamp")
_WIDEST, _LONGEST_LIST, _DEEPEST = 4096, 16, 8


class Value(NamedTuple):
    """A field's numbers, or an encoded picture. `joints` name the numbers, and may differ in the next message."""

    content: Array | bytes
    joints: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()


class PlannedTrajectoryError(ValueError):
    """A trajectory has several points, so it says where to be later and not now."""


def unwanted(channel: Channel) -> str:
    """Why a topic is left out whatever it holds, or an empty text."""
    return _UNWANTED.get(channel.short_type, "")


def is_usual(channel: Channel) -> bool:
    """Whether its numbers become features unasked."""
    return channel.short_type in _JOINTS or bool(_USUAL.fullmatch(channel.short_type))


def role_of(channel: Channel, field: str) -> TopicRole:
    is_command = channel.short_type == "JointTrajectory" or bool(_COMMAND.search(channel.topic))
    if not is_usual(channel):
        return "other command" if is_command else "other"
    if is_command:
        is_joints = field in ("position", "positions") if channel.short_type in _JOINTS else field == "data"
        return "joint command" if is_joints else "command"
    return "joint state" if channel.short_type in _JOINTS and field == "position" else "sensor"


def stamp_of(message: dict[str, Any]) -> int:
    """In nanoseconds; 0 if it has none."""
    header = message.get("header")
    stamp = (header.get("stamp") if isinstance(header, dict) else None) or message.get("timestamp")
    if not isinstance(stamp, dict):
        return 0
    seconds = next((stamp[key] for key in ("sec", "secs", "seconds") if key in stamp), 0)
    return int(seconds) * 10**9 + int(
        next((stamp[key] for key in ("nanosec", "nsec", "nsecs", "nanos") if key in stamp), 0)
    )


def values_of(channel: Channel, message: dict[str, Any]) -> dict[str, Value]:
    kind = channel.short_type
    if kind == "JointStates":
        values = {}
        for field in ("position", "velocity", "effort"):
            if own := [joint for joint in message.get("joints", ()) if joint.get(field) is not None]:
                values[field] = Value(np.array([one[field] for one in own], float), tuple(one["name"] for one in own))
        return values
    if kind == "JointTrajectory":
        if len(message["points"]) > 1:
            raise PlannedTrajectoryError
        point = message["points"][0] if message["points"] else {}
        return _by_joint(point, ("positions", "velocities", "effort"), message["joint_names"])
    if kind == "JointState":
        return _by_joint(message, ("position", "velocity", "effort"), message.get("name", ()))
    return dict(_flat({key: one for key, one in message.items() if key not in _BOOKKEEPING}, ""))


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
    elif isinstance(node, int | float | np.ndarray) or (
        node and isinstance(node, list) and isinstance(node[0], int | float)
    ):
        if 0 < (numbers := np.array(node, ndmin=1)).size <= _WIDEST and numbers.dtype.kind in "biuf":
            yield path, Value(numbers)
    elif isinstance(node, dict | list) and path.count("/") < _DEEPEST:
        for key, inner in node.items() if isinstance(node, dict) else enumerate(node[:_LONGEST_LIST]):
            yield from () if key == "header" else _flat(inner, f"{path}/{key}".lstrip("/"))
