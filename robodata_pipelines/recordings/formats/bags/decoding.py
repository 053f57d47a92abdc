"""Turns a message of any encoding into plain dicts, lists and arrays."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from robodata_pipelines.deferred import descriptor_pb2, descriptor_pool, message_factory, ros_types
from robodata_pipelines.recordings.formats.bags.messages import Channel
from robodata_pipelines.recordings.formats.bags.ros_wire import Definitions, cdr_decoder, ros1_decoder

Decoder = Callable[[bytes], dict[str, Any]]
_LONGEST_DEFINITION = 1 << 20


class UndecodableError(Exception):
    """No message of a channel can be read. Its text says why."""


@lru_cache(1024)
def decoder_for(channel: Channel) -> Decoder:
    if channel.encoding not in ("cdr", "ros1", "protobuf", "json"):
        raise UndecodableError(f"its encoding, '{channel.encoding}', is not read")
    if len(channel.definition) > _LONGEST_DEFINITION:
        raise UndecodableError(f"its definition is beyond the limit of {_LONGEST_DEFINITION:,} bytes")
    try:
        return {"json": _json, "protobuf": _protobuf}.get(channel.encoding, _ros)(channel)
    except KeyError as error:
        raise UndecodableError(f"the bag does not define the type {error}. Record it as MCAP, which does") from None
    except Exception as error:  # The parsers raise errors of any type.
        raise UndecodableError(f"its definition cannot be read ({str(error)[:200]})") from None


def _json(channel: Channel) -> Decoder:
    return lambda payload: found if isinstance(found := json.loads(payload), dict) else {"data": found}


@lru_cache(1)
def _standard() -> Definitions:
    """From the library itself."""
    return dict(ros_types.get_typestore(ros_types.Stores.ROS2_HUMBLE).fielddefs)


def _ros(channel: Channel) -> Decoder:
    package, *_, short = channel.type.split("/")
    name, text = (
        channel.type if channel.type.count("/") > 1 else f"{package}/msg/{short}",
        channel.definition.decode(errors="replace"),
    )
    own: dict[str, Any] = {}
    if channel.language == "ros2idl":
        for part in filter(str.strip, re.split(r"={80}\s*IDL:.*", text)):
            own |= ros_types.get_types_from_idl(part)
    elif text.strip() or channel.encoding == "ros1":
        own = ros_types.get_types_from_msg(text, name)
    return (cdr_decoder if channel.encoding == "cdr" else ros1_decoder)({**_standard(), **own}, name)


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
        if (field.has_presence and not message.HasField(field.name)) or (
            field.message_type and field.message_type.GetOptions().map_entry
        ):
            continue
        value = getattr(message, field.name)
        if field.message_type:
            value = _as_dict(value) if field.has_presence else [_as_dict(one) for one in value]
        elif not isinstance(value, str | bytes | int | float):
            value = list(value) if field.type in (field.TYPE_STRING, field.TYPE_BYTES) else np.array(value)
        values[field.name] = value
    return values
