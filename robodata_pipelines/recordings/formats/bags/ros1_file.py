"""ROS 1 bags, read from front to back. The libraries trust the index and the hashes, which real files get wrong."""

import bz2
import io
import struct
from collections.abc import Iterator
from typing import IO

from robodata_pipelines.deferred import lz4_frame
from robodata_pipelines.recordings.formats.bags.messages import Channel, Message, Record
from robodata_pipelines.recordings.formats.container import MAX_ROW_BYTES, NotARecordingError, UnfinishedError
from robodata_pipelines.storage.location import Location

_MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _CHUNK, _CONNECTION = b"\2", b"\5", b"\7"


def check_finished(file: Location, size: int) -> None:
    """A recorder notes where the index starts only when it closes the bag."""
    with file.open() as content:
        if not _MAGIC.startswith(content.read(len(_MAGIC))):
            raise NotARecordingError("it is no ROS bag of version 2.0")
        index = int.from_bytes(_fields(_sized(content))[b"index_pos"], "little") if size > 100 else 0
    if not 0 < index <= size or file.name.endswith(".active"):
        raise UnfinishedError(f"{file.name} was cut off before it was closed. `rosbag reindex` saves what it holds")


def _sized(file: IO[bytes], head: bytes = b"") -> bytes:
    (size,) = struct.unpack("<I", head or file.read(4))
    if size > MAX_ROW_BYTES or len(content := file.read(size)) != size:
        raise ValueError("a record is cut short")
    return content


def _fields(header: bytes) -> dict[bytes, bytes]:
    file, fields = io.BytesIO(header), {}
    while head := file.read(4):
        name, _, value = _sized(file, head).partition(b"=")
        fields[name] = value
    return fields


def _walk(file: IO[bytes], is_chunk: bool = False) -> Iterator[tuple[dict[bytes, bytes], bytes]]:
    while head := file.read(4):
        header, content = _fields(_sized(file, head)), _sized(file)
        if header[b"op"] == _CHUNK and not is_chunk:
            kind = header[b"compression"]
            unpacker = (
                None
                if kind == b"none"
                else {b"bz2": bz2.BZ2Decompressor, b"lz4": lz4_frame.LZ4FrameDecompressor}[kind]()
            )
            yield from _walk(io.BytesIO(unpacker.decompress(content, MAX_ROW_BYTES) if unpacker else content), True)
        else:
            yield header, content


def records(file: IO[bytes]) -> Iterator[Record]:
    channels: dict[bytes, Channel] = {}
    file.read(len(_MAGIC))
    for header, content in _walk(file):
        if header[b"op"] == _MESSAGE:
            seconds, nanoseconds = struct.unpack("<II", header[b"time"])
            yield Message(channels[header[b"conn"]], seconds * 10**9 + nanoseconds, content)
        elif header[b"op"] == _CONNECTION and header[b"conn"] not in channels:
            about, topic = _fields(content), header[b"topic"].decode().strip("/")
            channels[header[b"conn"]] = Channel(
                topic, about[b"type"].decode(), "ros1", about[b"message_definition"], "ros1msg"
            )
            yield channels[header[b"conn"]]
