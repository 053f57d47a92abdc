"""Tells the standard types of messages from others that only share their names, as dynamixel_msgs/JointState does."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from robodata_pipelines.recordings.formats.bags.files import Channel

PICTURE_TYPES = ("Image", "RawImage", "CompressedImage", "CompressedVideo", "FFMPEGPacket", "Packet")
_STANDARD = re.compile(r"((std|sensor|geometry|trajectory|rosgraph|tf2|foxglove)_msgs|tf|rcl_interfaces|foxglove)[/.:]")
_UNWANTED = {
    "Log": "it holds logs",
    **dict.fromkeys(("TFMessage", "tfMessage", "FrameTransform", "FrameTransforms"), "it holds tf's frames"),
    **dict.fromkeys(("PointCloud", "PointCloud2"), "it holds point clouds, whose sizes vary"),
}
_FIELDS = {
    "Pose": {"position", "orientation"},
    "Twist": {"linear", "angular"},
    "Wrench": {"force", "torque"},
    **{f"{name}{form}": {name.lower()} for name in ("Pose", "Twist", "Wrench") for form in ("Stamped", "InFrame")},
}


def why_unwanted(channel: Channel) -> str:
    """Why a topic is left out whatever it holds. Empty for most."""
    return _UNWANTED[channel.short_type] if channel.short_type in _UNWANTED and _STANDARD.match(channel.type) else ""


def as_read(channel: Channel, message: dict[str, Any]) -> Channel:
    """Without its type, if the message lacks the fields of the standard type of that name."""
    return (
        channel
        if _fits(channel.short_type, message, bool(_STANDARD.match(channel.type)))
        else replace(channel, type="")
    )


def _fits(kind: str, message: dict[str, Any], is_standard: bool) -> bool:
    """JSON and protobuf leave fields out, so a standard package vouches for those that are absent."""
    if kind in PICTURE_TYPES:
        needed = {"height", "width", "encoding"} if kind in ("Image", "RawImage") else set()
        needed |= {"granulepos", "packetno"} if kind == "Packet" else set()
        data = message.get("data")
        is_bytes = data.itemsize == 1 if isinstance(data, np.ndarray) else isinstance(data, bytes | str | list)
        return is_bytes and needed <= message.keys()
    if kind == "JointState":
        fields = (message[key] for key in ("name", "position", "velocity", "effort") if key in message)
        return all(map(_is_list, fields)) and (is_standard or "position" in message)
    if kind == "JointStates":
        return is_standard or _has_items(message.get("joints"), "name")
    if kind == "JointTrajectory":
        return _is_list(message.get("joint_names")) and (is_standard or _has_items(message.get("points"), "positions"))
    if kind.endswith("MultiArray"):
        return is_standard or _is_list(message.get("data"))
    return is_standard or all(isinstance(message.get(key), dict) for key in _FIELDS.get(kind, ()))


def _is_list(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, list) and not (value and isinstance(value[0], dict)))


def _has_items(value: Any, key: str) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and key in item for item in value)
