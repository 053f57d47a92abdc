"""The numbers in a topic's messages, by the paths of their fields."""

import re
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.bags.files import Channel
from robodata_pipelines.recordings.formats.bags.order import log_order
from robodata_pipelines.recordings.formats.container import Times
from robodata_pipelines.recordings.model import TopicRole

JOINT_TYPES = ("JointState", "JointStates", "JointTrajectory")
WHOLE = "#whole"
"""Ends the path of the rows from a topic's first message on, where some joints come only later."""
_USUAL = re.compile(r"(Pose|Twist|Wrench)(Stamped|InFrame)?|(Float|U?Int)\d+MultiArray")
_COMMAND = re.compile(
    r"leader|master|cmd|command|gello|(?<![a-z])action|desired|setpoint|(target|goal)(?![_/]?(obj|marker|tag|cube))",
    re.IGNORECASE,
)
_NO_FIELDS = {"structure_needs_at_least_one_member", "seq", "frame_id", "child_frame_id"}
_BOOKKEEPING = ("header", "layout", "timestamp", "stamp")
_MOST_TEXTS, _LONGEST_TEXT = 10_000, 2_000
_WIDEST, _LONGEST_LIST, _DEEPEST = 4096, 16, 8


class Value(NamedTuple):
    """A field's numbers or text, or an encoded picture. `joints` name the numbers in this one message."""

    content: Array | bytes | str
    joints: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()


class Series:
    """One field over a whole bag. Numbers are kept packed, since there can be millions."""

    def __init__(self) -> None:
        self.logged, self.stamped = array("q"), array("q")
        self.first: Value | None = None
        self.groups: dict[tuple[str, ...], tuple[array[int], bytearray]] = {}
        """By the joints that a message names: the rows that have them, and their numbers."""
        self.texts: dict[str, int] = {}
        """A field of text holds a number for each of these."""

    def add(self, logged: int, stamped: int, value: Value | None = None) -> None:
        """Without a `value`, only the times are noted."""
        if value is not None and isinstance(value.content, str):
            if len(self.texts) > _MOST_TEXTS or len(value.content) > _LONGEST_TEXT:
                raise ValueError(f"it has more than {_MOST_TEXTS:,} texts, or one of over {_LONGEST_TEXT:,} characters")
            value = Value(np.array([self.texts.setdefault(value.content, len(self.texts))]))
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

    def sort(self, is_misordered: bool = False) -> bool:
        """Puts the messages in log order, and says whether they were stored in another."""
        logged, stamped = np.array(self.logged), np.array(self.stamped)
        if (order := log_order(logged, stamped, is_misordered)) is None:
            return False
        self.logged, self.stamped = array("q", logged[order].tobytes()), array("q", stamped[order].tobytes())
        places, groups = np.argsort(order), {}
        for joints, (rows, content) in self.groups.items():
            moved, numbers = places[np.array(rows)], np.frombuffer(content, np.uint8).reshape(len(rows), -1)
            groups[joints] = array("q", np.sort(moved).tobytes()), bytearray(numbers[np.argsort(moved)].tobytes())
        self.groups = dict(sorted(groups.items(), key=lambda group: group[1][0][0]))
        return True

    def tables(self, path: str) -> dict[str, tuple[Array, tuple[str, ...], Times]]:
        """By path: a row for each message, and the columns' names. Joints are in the order in which they first come.

        Where a message holds only some joints, the others keep their last values. Rows start when all have one.
        """
        names = tuple(dict.fromkeys(name for joints in self.groups for name in joints))
        assert self.first
        if self.texts:
            return {path: (np.array([*self.texts], object)[self._numbers(())[:, 0]], (), self.times())}
        if not names:
            return {path: (self._numbers(()), self.first.axes, self.times())}
        values, is_given = self._by_joint(names)
        if is_given.all():
            return {path: (values, names, self.times())}
        firsts, every, whole, tables = is_given.argmax(axis=0), self.times(), path + WHOLE, {}
        latest = np.maximum.accumulate(np.where(is_given, np.arange(len(values))[:, None], firsts))
        values = np.take_along_axis(values, latest, axis=0)
        for place, start in ((path, int(firsts.max())), (whole, 0)):
            by_name = zip(names, map(np.unique, latest[start:].T), strict=True)
            by_joint = {name: Times(every.logged[rows], every.stamped[rows], {}) for name, rows in by_name}
            tables[place] = values[start:], names, Times(every.logged[start:], every.stamped[start:], by_joint, whole)
        return tables

    def after(self, before: Mapping[str, float]) -> Array:
        """The rows of a part of the bag, given each joint's value before it."""
        values, is_given = self._by_joint(tuple(before))
        latest = np.maximum.accumulate(np.where(is_given, np.arange(len(values))[:, None], -1))
        return np.take_along_axis(np.vstack([values, [*before.values()]]), latest, axis=0)

    def _numbers(self, joints: tuple[str, ...]) -> Array:
        assert self.first
        rows, content = self.groups[joints]
        return np.frombuffer(content, np.asarray(self.first.content).dtype.newbyteorder("=")).reshape(len(rows), -1)

    def _by_joint(self, names: tuple[str, ...]) -> tuple[Array, Array]:
        """The values as (message, joint), and which of them were sent."""
        values, is_given = np.zeros((len(self.logged), len(names))), np.zeros((len(self.logged), len(names)), bool)
        for joints, (rows, _) in self.groups.items():
            places = np.ix_(np.array(rows), np.array([names.index(name) for name in joints]))
            values[places], is_given[places] = self._numbers(joints), True
        return values, is_given

    def times(self) -> Times:
        return Times(np.array(self.logged, np.int64), np.array(self.stamped, np.int64), {})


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


def is_plan(channel: Channel, message: dict[str, Any]) -> bool:
    """Whether it is a planner's whole move, rather than the command of one moment."""
    return channel.short_type == "JointTrajectory" and len(message["points"]) > 1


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
        point = message["points"][0] if len(message["points"]) == 1 else {}
        return _by_joint(point, ("positions", "velocities", "effort"), message["joint_names"])
    if kind == "JointState":
        return _by_joint(message, ("position", "velocity", "effort"), message.get("name", ()))
    fields = {key: value for key, value in message.items() if key not in _BOOKKEEPING}
    if not fields.keys() - _NO_FIELDS:
        return {"": Value(np.ones(1, bool))}
    texts = {key: Value(value) for key, value in fields.items() if isinstance(value, str) and key not in _NO_FIELDS}
    return dict(_flat(fields, "")) | ({} if is_usual(channel) else texts)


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
    elif isinstance(node, np.ndarray) and node.dtype == np.int8 and pixels.is_encoded(bytes(node[:12])):
        yield path, Value(bytes(node))
    elif isinstance(node[0] if isinstance(node, list) and node else node, int | float) or isinstance(node, np.ndarray):
        if 0 < (numbers := np.array(node, ndmin=1)).size <= _WIDEST and numbers.dtype.kind in "biuf":
            yield path, Value(numbers)
    elif isinstance(node, dict | list) and path.count("/") < _DEEPEST:
        for key, inner in node.items() if isinstance(node, dict) else enumerate(node[:_LONGEST_LIST]):
            yield from () if key == "header" else _flat(inner, f"{path}/{key}".lstrip("/"))
