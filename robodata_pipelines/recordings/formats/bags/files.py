"""Reads the records in a bag's files: MCAP, SQLite or ROS 1. A whole file is read without its index."""

import bz2
import io
import posixpath
import shutil
import sqlite3
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import yaml

from robodata_pipelines.deferred import lz4_frame, mcap_data, mcap_reader, mcap_records, mcap_stream, zstandard
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.formats.bags import parts
from robodata_pipelines.recordings.formats.bags.parts import METADATA
from robodata_pipelines.recordings.formats.bags.windows import Chunk, Window, chunks_in
from robodata_pipelines.recordings.formats.container import MAX_ROW_BYTES
from robodata_pipelines.recordings.model import NotARecordingError, UnfinishedError
from robodata_pipelines.storage.fetched import fetched_once
from robodata_pipelines.storage.location import LocalLocation, Location, scratch_folder

_MCAP_MAGIC, _ROS1_MAGIC = b"\x89MCAP0\r\n", b"#ROSBAG V2.0\n"
_MCAP_RECORD_HEAD = 9
_MESSAGE, _CHUNK, _CHUNK_INFO, _CONNECTION = b"\2", b"\5", b"\6", b"\7"


@dataclass(frozen=True)
class Channel:
    """A topic, without its first slash, and how its messages are written. `definition` may be empty."""

    topic: str
    type: str
    encoding: str
    definition: bytes = b""
    language: str = ""
    """Of the definition, such as ros2msg."""

    @property
    def short_type(self) -> str:
        return self.type.replace(".", "/").rpartition("/")[2]


class Message(NamedTuple):
    """`time` is when it was logged, in nanoseconds."""

    channel: Channel
    time: int
    payload: bytes


Record = Message | Channel | dict[str, str]
"""A reader yields these in the order of the file. A dict holds notes on the recording."""


def _check_mcap(file: Location, size: int) -> None:
    length = len(_MCAP_MAGIC)
    if size < 2 * length or file.read_bytes(0, length) == _MCAP_MAGIC != file.read_bytes(-length):
        raise UnfinishedError(f"{file.name} was cut off before it was closed. `mcap recover` saves what it holds")


def _read_mcap(file: IO[bytes]) -> Iterator[Record]:
    """Memory holds one chunk."""
    schemas: dict[int, Any] = {}
    channels: dict[int, Channel] = {}
    message = mcap_records.Message
    for record in mcap_stream.StreamReader(file, validate_crcs=True).records:
        if isinstance(record, message):
            yield Message(channels[record.channel_id], record.log_time, record.data)
        elif isinstance(record, mcap_records.Schema):
            schemas[record.id] = record
        elif isinstance(record, mcap_records.Channel) and record.id not in channels:
            channels[record.id] = _mcap_channel(record, schemas.get(record.schema_id))
            yield channels[record.id]
        elif isinstance(record, mcap_records.Metadata) and record.name != "rosbag2":
            yield dict(record.metadata)


class _Index(NamedTuple):
    """A file's channels by their numbers, and its chunks. Without chunks, the file has to be read whole."""

    channels: dict[Any, Channel]
    chunks: list[Chunk]


def _mcap_channel(record: Any, schema: Any) -> Channel:
    kind, definition, language = (schema.name, schema.data, schema.encoding) if schema else ("", b"", "")
    return Channel(record.topic.strip("/"), kind, record.message_encoding, definition, language)


def _mcap_index(file: IO[bytes]) -> _Index:
    if not (summary := mcap_reader.SeekingReader(file).get_summary()):
        return _Index({}, [])
    channels = {key: _mcap_channel(each, summary.schemas.get(each.schema_id)) for key, each in summary.channels.items()}
    chunks = [
        Chunk(
            start := each.chunk_start_offset, start + each.chunk_length, each.message_start_time, each.message_end_time
        )
        for each in summary.chunk_indexes
    ]
    is_whole = channels and all(
        not each.schema_id or each.schema_id in summary.schemas for each in summary.channels.values()
    )
    return _Index(channels, chunks if is_whole else [])


def _in_mcap_chunk(content: IO[bytes], channels: Mapping[Any, Channel]) -> Iterator[Message]:
    content.seek(_MCAP_RECORD_HEAD, io.SEEK_CUR)
    for record in mcap_stream.breakup_chunk(
        mcap_records.Chunk.read(mcap_data.ReadDataStream(content)), validate_crc=True
    ):
        if isinstance(record, mcap_records.Message):
            yield Message(channels[record.channel_id], record.log_time, record.data)


def _check_sqlite(file: Location, size: int) -> None:
    journals = ((file.parent / f"{file.name}-{kind}").entry() for kind in ("wal", "journal"))
    if not size or any(entry and entry.size for entry in journals):
        remedy = "`ros2 bag reindex` mends it"
        raise UnfinishedError(f"{file.name} was not closed, and its last messages are in a journal beside it. {remedy}")


def _read_sqlite(path: Path, window: Window | None) -> Iterator[Record]:
    """The file is opened as unchanging, so no lock is taken and nothing is written beside it."""
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as database:
        database.execute("PRAGMA trusted_schema = OFF")
        # Up to Humble, a bag holds no definitions.
        has_definitions = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'message_definitions'").fetchone()
        query = "SELECT topic_type, encoded_message_definition, encoding FROM message_definitions"
        rows = database.execute(query) if has_definitions else ()
        definitions, channels = {kind: (text.encode(), language) for kind, text, language in rows}, {}
        query = "SELECT id, name, type, serialization_format FROM topics"
        for number, topic, kind, encoding in database.execute(query):
            channels[number] = Channel(topic.strip("/"), kind, encoding, *definitions.get(kind, ()))
        yield from channels.values()
        within = "WHERE id IN (SELECT id FROM messages WHERE timestamp BETWEEN ? AND ?)" if window else ""
        query = f"SELECT topic_id, timestamp, data FROM messages {within} ORDER BY id"
        for number, time, payload in database.execute(query, window or ()):
            yield Message(channels[number], time, payload)


def _check_ros1(file: Location, size: int) -> None:
    with file.open() as content:
        if not _index_start(content, size) or file.name.endswith(".active"):
            remedy = "`rosbag reindex` saves what it holds"
            raise UnfinishedError(f"{file.name} was cut off before it was closed. {remedy}")


def _index_start(file: IO[bytes], size: int) -> int:
    """0 if it has none. A recorder notes it only when it closes the bag."""
    if not _ROS1_MAGIC.startswith(file.read(len(_ROS1_MAGIC))):
        raise NotARecordingError("it is no ROS bag of version 2.0")
    start = int.from_bytes(_fields(_sized(file))[b"index_pos"], "little") if size > 100 else 0
    return start if start <= size else 0


def _nanoseconds(time: bytes) -> int:
    seconds, nanoseconds = struct.unpack("<II", time)
    return int(seconds * 10**9 + nanoseconds)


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
            if kind != b"none":
                unpacker = {b"bz2": bz2.BZ2Decompressor, b"lz4": lz4_frame.LZ4FrameDecompressor}[kind]()
                content = unpacker.decompress(content, MAX_ROW_BYTES)
            yield from _walk(io.BytesIO(content), True)
        else:
            yield header, content


def _ros1_channel(header: Mapping[bytes, bytes], content: bytes) -> Channel:
    about, topic = _fields(content), header[b"topic"].decode().strip("/")
    return Channel(topic, about[b"type"].decode(), "ros1", about[b"message_definition"], "ros1msg")


def _ros1_index(file: IO[bytes], size: int) -> _Index:
    """Real files get it wrong, so it counts only if its first chunk follows the header."""
    end = _index_start(file, size)
    _sized(file)
    position, channels, starts = file.tell(), {}, {}
    file.seek(end)
    for header, content in _walk(file):
        if header[b"op"] == _CONNECTION:
            channels[header[b"conn"]] = _ros1_channel(header, content)
        elif header[b"op"] == _CHUNK_INFO:
            times = _nanoseconds(header[b"start_time"]), _nanoseconds(header[b"end_time"])
            starts[int.from_bytes(header[b"chunk_pos"], "little")] = times
    bounds = [*sorted(starts), end]
    chunks = [Chunk(start, stop, *starts[start]) for start, stop in pairwise(bounds)]
    return _Index(channels, chunks if bounds[0] == position else [])


def _in_ros1_chunk(content: IO[bytes], channels: Mapping[Any, Channel]) -> Iterator[Message]:
    for header, payload in _walk(content):
        if header[b"op"] == _MESSAGE:
            yield Message(channels[header[b"conn"]], _nanoseconds(header[b"time"]), payload)


def _read_ros1(file: IO[bytes]) -> Iterator[Record]:
    """The libraries trust the index and the hashes, which real files get wrong."""
    channels: dict[bytes, Channel] = {}
    file.read(len(_ROS1_MAGIC))
    for header, content in _walk(file):
        if header[b"op"] == _MESSAGE:
            yield Message(channels[header[b"conn"]], _nanoseconds(header[b"time"]), content)
        elif header[b"op"] == _CONNECTION and header[b"conn"] not in channels:
            channels[header[b"conn"]] = _ros1_channel(header, content)
            yield channels[header[b"conn"]]


@dataclass(frozen=True)
class Extent:
    """The first and the last log time in a bag, and how many messages it has."""

    start: int = 0
    end: int = 0
    messages: int = 0


def extent_of(file: Location) -> Extent:
    if _suffix(file) != ".mcap":
        return _ros1_extent(file)
    with file.open() as content:
        summary = mcap_reader.SeekingReader(content).get_summary()
    if not (counts := summary and summary.statistics):
        return Extent()
    return Extent(counts.message_start_time, counts.message_end_time, counts.message_count)


def _ros1_extent(file: Location) -> Extent:
    """From its index. A bag that is not closed has none, and gives only its first message."""
    entry = file.entry()
    with file.open() as content:
        if not (index := _index_start(content, entry.size if entry else 0)):
            content.seek(0)
            first = next((record for record in _read_ros1(content) if isinstance(record, Message)), None)
            return Extent(first.time, first.time, 1) if first else Extent()
        content.seek(index)
        chunks = [(header, counts) for header, counts in _walk(content) if header[b"op"] == _CHUNK_INFO and counts]
    times = [_nanoseconds(header[field]) for header, _ in chunks for field in (b"start_time", b"end_time")]
    messages = sum(count for _, counts in chunks for _, count in struct.iter_unpack("<II", counts))
    return Extent(min(times, default=0), max(times, default=0), messages)


def _suffix(file: Location) -> str:
    return posixpath.splitext(file.name.lower().removesuffix(".zstd"))[1]


def _opened(file: Location) -> IO[bytes]:
    """Closing the unpacked stream closes the file too."""
    return zstandard.open(file.open(), closefd=True) if file.name.endswith(".zstd") else file.open()


def _unpacked(payload: bytes) -> bytes:
    unpacked = bytearray()
    for piece in zstandard.ZstdDecompressor().read_to_iter(payload):
        unpacked += piece
        if len(unpacked) > MAX_ROW_BYTES:
            raise ValueError(f"a message unpacks to more than the limit of {MAX_ROW_BYTES:,} bytes")
    return bytes(unpacked)


class BagFiles:
    """It raises at once if the bag is not whole. `notes` are its attributes, such as the custom data of a rosbag2."""

    def __init__(self, location: Location) -> None:
        self.notes: dict[str, str] = {}
        self._files, self._packs_messages = [location], False
        self._indices: dict[Location, _Index] = {}
        self._copies: dict[Location, Path] = {}
        self._scratch = ExitStack()
        self.unlisted: list[str] = []
        """The files in a rosbag2's folder that its metadata.yaml does not name."""
        first, later_parts = parts.split_name(location.name)
        own = None if later_parts else location.entry()
        if later_parts:
            self._files = [location.parent / name for name in self._series(location.parent, first, later_parts)]
        elif own and own.is_dir:
            self._files = [location / name for name in self._listed(location)]
        for place, file in enumerate(self._files):
            if not (entry := (file == location and own) or file.entry()):
                raise UnfinishedError(f"its part {file.name} is missing. Copy the whole folder again")
            # The survey, the numbers and each camera take a pass of their own.
            self._files[place] = fetched = fetched_once(file, entry)
            if not file.name.endswith(".zstd"):
                {".mcap": _check_mcap, ".db3": _check_sqlite}.get(_suffix(file), _check_ros1)(fetched, entry.size)

    def _series(self, folder: Location, first: str, later_parts: int) -> list[str]:
        names, following = [first], dict(parts.successive(folder.children()))
        for _ in range(later_parts):
            if names[-1] not in following:
                raise UnfinishedError(f"its part after {names[-1]} is missing. Copy it again")
            names.append(following[names[-1]])
        self.notes = {parts.LAST_PART: names[-1]}
        return names

    def _listed(self, folder: Location) -> list[str]:
        if of_ros1 := parts.ros1_parts(folder.name, children := folder.children()):
            return of_ros1
        present = parts.ros2_parts(children)
        if (content := (folder / METADATA).read_if_present()) is None:
            if len(present) == 1 and present[0].endswith(".mcap"):
                return present
            advice = "`ros2 bag reindex` writes one. If each file in it is an episode of its own, rename the files"
            raise UnfinishedError(f"it has no {METADATA}, so its recorder did not finish. {advice}")
        about = yaml.safe_load(content)
        if not isinstance(about := isinstance(about, dict) and about.get("rosbag2_bagfile_information"), dict):
            remedy = "If each file in it is an episode, rename that file"
            raise BadEpisodeError(f"its {METADATA} is not rosbag2's. {remedy}")
        self._packs_messages = str(about.get("compression_mode")).lower() == "message"
        self.notes = {str(key): str(value) for key, value in (about.get("custom_data") or {}).items()}
        # Early versions put the folder's name in front.
        listed = [posixpath.basename(name) for name in about["relative_file_paths"]]
        self.unlisted = [name for name in present if not {name, name.removesuffix(".zstd"), f"{name}.zstd"} & {*listed}]
        return [f"{name}.zstd" if name not in present and f"{name}.zstd" in present else name for name in listed]

    def records(self, window: Window | None = None) -> Iterator[Record]:
        """With a `window`, only the messages in it."""
        for file in self._files:
            for record in self._records_in(file, window):
                if not isinstance(record, Message):
                    yield record
                elif not window or window.holds(record.time):
                    yield record._replace(payload=_unpacked(record.payload)) if self._packs_messages else record

    def _records_in(self, file: Location, window: Window | None) -> Iterator[Record]:
        is_mcap = _suffix(file) == ".mcap"
        if _suffix(file) == ".db3":
            yield from _read_sqlite(self._on_disk(file), window)
        elif window and (index := self._index(file)).chunks:
            for chunk in chunks_in(file, index.chunks, window):
                yield from (_in_mcap_chunk if is_mcap else _in_ros1_chunk)(chunk, index.channels)
        else:
            with _opened(file) as content:
                yield from _read_mcap(content) if is_mcap else _read_ros1(content)

    def _index(self, file: Location) -> _Index:
        if file not in self._indices:
            self._indices[file], entry = _Index({}, []), file.entry()
            if entry and not file.name.endswith(".zstd"):
                with file.open() as content, suppress(ValueError, KeyError, struct.error):
                    is_mcap = _suffix(file) == ".mcap"
                    self._indices[file] = _mcap_index(content) if is_mcap else _ros1_index(content, entry.size)
        return self._indices[file]

    def _on_disk(self, file: Location) -> Path:
        """SQLite reads only plain files."""
        if isinstance(file, LocalLocation) and not file.name.endswith(".zstd"):
            return file.path
        if file not in self._copies:
            path = self._scratch.enter_context(scratch_folder()) / "part.db3"
            with _opened(file) as content, path.open("wb") as copy:
                shutil.copyfileobj(content, copy, 4 << 20)
            self._copies[file] = path
        return self._copies[file]

    def close(self) -> None:
        self._scratch.close()
