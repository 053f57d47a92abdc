"""Turns a message of any encoding into plain dicts, lists and arrays.

The ROS libraries turn a definition into Python and run that. Here it is only data, so a recording cannot run anything.
"""

import json
import re
import struct
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from robodata_pipelines.deferred import descriptor_pb2, descriptor_pool, message_factory, ros_types
from robodata_pipelines.recordings.formats.bags.files import Channel
from robodata_pipelines.recordings.formats.container import MAX_NESTING

Decoder = Callable[[bytes], dict[str, Any]]
Definitions = Mapping[str, tuple[Any, list[tuple[str, Any]]]]
"""As rosbags parses them: by type, its constants and its fields."""
_Read = Callable[[bytes, int], tuple[Any, int]]
_BASE, _NAME, _ARRAY = 1, 2, 3
_CODES = {"bool": "?", "byte": "B", "octet": "B", "char": "B", "float32": "f", "float64": "d"}
_CODES |= {f"int{bits}": code for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)}
_CODES |= {f"uint{bits}": code for bits, code in zip((8, 16, 32, 64), "BHIQ", strict=True)}
_ROS1_CODES = _CODES | {"byte": "b"}
_ROS1_TIMES: Definitions = {
    f"builtin_interfaces/msg/{name}": ([], [(field, (_BASE, (kind, 0))) for field in ("sec", "nanosec")])
    for name, kind in (("Time", "uint32"), ("Duration", "int32"))
}
"""rosbags gives `time` and `duration` the types of ROS 2, whose signs differ."""
_CDR_HEADER = 4
_LONGEST_DEFINITION = 1 << 20


class UndecodableError(Exception):
    """No message of a channel can be read. Its text says why."""


@lru_cache(1024)
def decoder_for(channel: Channel) -> Decoder:
    if channel.encoding not in ("cdr", "ros1", "protobuf", "json"):
        raise UndecodableError(f"its encoding, '{channel.encoding}', is not read")
    if len(channel.definition) > _LONGEST_DEFINITION:
        raise UndecodableError(f"its definition is beyond the limit of {_LONGEST_DEFINITION:,} bytes")
    if channel.encoding == "json":
        return lambda payload: value if isinstance(value := json.loads(payload), dict) else {"data": value}
    try:
        return _protobuf(channel) if channel.encoding == "protobuf" else _ros(channel)
    except KeyError as error:
        raise UndecodableError(f"the bag does not define the type {error}. Record it as MCAP, which does") from None
    except Exception as error:  # The parsers raise errors of any type.
        raise UndecodableError(f"its definition cannot be read ({str(error)[:200]})") from None


@lru_cache(1)
def _standard() -> Definitions:
    return dict(ros_types.get_typestore(ros_types.Stores.ROS2_HUMBLE).fielddefs)


def _ros(channel: Channel) -> Decoder:
    package, *_, short = channel.type.split("/")
    name = channel.type if channel.type.count("/") > 1 else f"{package}/msg/{short}"
    text = channel.definition.decode(errors="replace")
    defined: dict[str, Any] = {}
    if channel.language == "ros2idl":
        for part in filter(str.strip, re.split(r"={80}\s*IDL:.*", text)):
            defined |= ros_types.get_types_from_idl(part)
    elif text.strip() or channel.encoding == "ros1":
        defined = ros_types.get_types_from_msg(text, name)
    definitions = {**_standard(), **defined}
    if channel.encoding == "ros1":
        # Extra bytes at the end are ignored, as ROS does.
        read = _RosDecoder({**definitions, **_ROS1_TIMES}, "<", False).message(name)
        return lambda payload: read(payload, 0)[0]
    by_header = {
        bytes([0, flag]): _RosDecoder(definitions, order, True).message(name) for flag, order in enumerate("><")
    }
    return lambda payload: by_header[payload[:2]](payload, _CDR_HEADER)[0]


def _protobuf(channel: Channel) -> Decoder:
    files = {file.name: file for file in descriptor_pb2.FileDescriptorSet.FromString(channel.definition).file}
    pool = descriptor_pool.DescriptorPool()

    def add(name: str) -> None:
        if file := files.pop(name, None):
            for other in file.dependency:
                add(other)
            pool.Add(file)

    while files:
        add(next(iter(files)))
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(channel.type))
    return lambda payload: _as_dict(kind.FromString(payload))


def _as_dict(message: Any) -> dict[str, Any]:
    """A field that can be absent, and is, stays out. It would read as zeros."""
    values: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        is_map = field.message_type and field.message_type.GetOptions().map_entry
        if is_map or (field.has_presence and not message.HasField(field.name)):
            continue
        value = getattr(message, field.name)
        if field.message_type:
            value = _as_dict(value) if field.has_presence else [_as_dict(item) for item in value]
        elif not isinstance(value, str | bytes | int | float):
            value = list(value) if field.type in (field.TYPE_STRING, field.TYPE_BYTES) else np.array(value)
        values[field.name] = value
    return values


class _RosDecoder:
    """Builds a reader for each type. In CDR each number lies at a multiple of its size; in ROS 1 nothing is padded."""

    def __init__(self, definitions: Definitions, order: str, is_cdr: bool) -> None:
        self._definitions, self._order, self._is_cdr = definitions, order, is_cdr
        self._codes = _CODES if is_cdr else _ROS1_CODES
        self._messages: dict[str, _Read] = {}
        self._count = self._number("uint32")

    def _number(self, kind: str) -> _Read:
        form = struct.Struct(self._order + self._codes[kind])
        unpack, size, mask = form.unpack_from, form.size, form.size - 1 if self._is_cdr else 0

        def read(data: bytes, at: int) -> tuple[Any, int]:
            at += (_CDR_HEADER - at) & mask
            return unpack(data, at)[0], at + size

        return read

    def _text(self, data: bytes, at: int) -> tuple[str, int]:
        size, at = self._count(data, at)
        if at + size > len(data):
            raise ValueError("a text is cut short")
        return data[at : at + size].rstrip(b"\0").decode(errors="replace"), at + size

    def _list(self, item: Any, fixed: int | None, depth: int) -> _Read:
        is_numbers = item[0] == _BASE and item[1][0] != "string"
        dtype, read_item = (
            np.dtype(self._order + self._codes[item[1][0]] if is_numbers else "B"),
            self._field(item, depth),
        )
        mask, counter = dtype.itemsize - 1 if self._is_cdr else 0, self._count

        def read(data: bytes, at: int) -> tuple[Any, int]:
            count, at = counter(data, at) if fixed is None else (fixed, at)
            if count > len(data) - at:
                raise ValueError("a list is cut short")
            if is_numbers:
                at += (_CDR_HEADER - at) & mask if count else 0
                return np.frombuffer(data, dtype, count, at), at + count * dtype.itemsize
            values = []
            for _ in range(count):
                value, at = read_item(data, at)
                values.append(value)
            return values, at

        return read

    def _field(self, node: Any, depth: int) -> _Read:
        kind, detail = node
        if kind == _BASE:
            return self._text if detail[0] == "string" else self._number(detail[0])
        if kind == _NAME:
            return self.message(detail, depth + 1)
        return self._list(detail[0], detail[1] if kind == _ARRAY else None, depth)

    def message(self, name: str, depth: int = 0) -> _Read:
        if depth > MAX_NESTING:
            raise ValueError(f"its definition is nested beyond the limit of {MAX_NESTING} levels")
        if name not in self._messages:
            fields = [(key, self._field(node, depth)) for key, node in self._definitions[name][1]]
            # CDR gives an empty message one byte.
            padding = self._is_cdr and not fields

            def read(data: bytes, at: int) -> tuple[Any, int]:
                values = {}
                for key, read_field in fields:
                    values[key], at = read_field(data, at)
                return values, at + padding

            self._messages[name] = read
        return self._messages[name]
