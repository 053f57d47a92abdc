"""MCAP files, read from front to back. So no index is needed, and memory holds one chunk."""

from collections.abc import Iterator
from typing import IO, Any

from robodata_pipelines.deferred import mcap_records, mcap_stream
from robodata_pipelines.recordings.formats.bags.messages import Channel, Message, Record
from robodata_pipelines.recordings.formats.container import UnfinishedError
from robodata_pipelines.storage.location import Location

_MAGIC = b"\x89MCAP0\r\n"


def check_finished(file: Location, size: int) -> None:
    if size < 2 * len(_MAGIC) or (file.read_bytes(0, len(_MAGIC)) == _MAGIC != file.read_bytes(-len(_MAGIC))):
        raise UnfinishedError(f"{file.name} was cut off before it was closed. `mcap recover` saves what it holds")


def records(file: IO[bytes]) -> Iterator[Record]:
    schemas: dict[int, Any] = {}
    channels: dict[int, Channel] = {}
    message, schema, channel, metadata = (
        getattr(mcap_records, name) for name in ("Message", "Schema", "Channel", "Metadata")
    )
    for record in mcap_stream.StreamReader(file, validate_crcs=True).records:
        if isinstance(record, message):
            yield Message(channels[record.channel_id], record.log_time, record.data)
        elif isinstance(record, schema):
            schemas[record.id] = record
        elif isinstance(record, channel) and record.id not in channels:
            own = schemas.get(record.schema_id)
            described = (
                (own.name, record.message_encoding, own.data, own.encoding) if own else ("", record.message_encoding)
            )
            channels[record.id] = Channel(record.topic.strip("/"), *described)
            yield channels[record.id]
        elif isinstance(record, metadata) and record.name != "rosbag2":
            yield dict(record.metadata)
