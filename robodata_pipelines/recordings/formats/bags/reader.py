"""Reads the rows of a bag's topics: of the whole bag, or of one window of time."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.bags import content, video
from robodata_pipelines.recordings.formats.bags.content import Series
from robodata_pipelines.recordings.formats.bags.decoding import UndecodableError, decoder_for
from robodata_pipelines.recordings.formats.bags.files import BagFiles, Channel, Message
from robodata_pipelines.recordings.formats.bags.message_types import PICTURE_TYPES, as_read, why_unwanted
from robodata_pipelines.recordings.formats.bags.order import SortedMessages
from robodata_pipelines.recordings.formats.bags.pictures import Packing, picture_of
from robodata_pipelines.recordings.formats.bags.windows import Window
from robodata_pipelines.recordings.formats.container import (
    Times,
    Tree,
    reading,
)
from robodata_pipelines.storage.location import scratch_folder

Fields = dict[str, Series]
IRREGULAR = "#irregular"
"""Ends the stored path of pictures that are out of order or have gaps. Only those cost a reader a second pass.
In a window, it says that a topic is out of order."""
_BEFORE = "#before"

_SMALL_BYTES, _SMALL_COUNT = 1024, 20_000


@dataclasses.dataclass
class _SmallMessages:
    """Those of rare topics, such as a gripper's commands, so that no such topic costs a pass of its own."""

    messages: list[Message] = dataclasses.field(default_factory=list)
    others: set[Channel] = dataclasses.field(default_factory=set)
    """The channels of which `messages` lacks any."""

    def offer(self, record: Message) -> None:
        if record.channel in self.others:
            return
        if content.is_usual(record.channel) or len(record.payload) > _SMALL_BYTES or len(self.messages) > _SMALL_COUNT:
            self.others.add(record.channel)
        else:
            self.messages.append(record)


class TopicReader:
    """Numbers are read in one pass and kept. Pictures are read as they are asked for, in a pass for each camera."""

    def __init__(self, files: BagFiles, window: Window | None = None) -> None:
        self._files, self._window = files, window
        self.tables: dict[str, tuple[Array, tuple[str, ...], Times]] = {}
        self._cursors: dict[str, tuple[int, Array, Iterator[Array]]] = {}
        self._series: Fields = {}
        """By path, in a window. Only the stored path says how to make rows of one."""
        self.faults: dict[str, str] = {}
        self.as_read: dict[Channel, Channel] = {}
        self.plans = Counter[str]()
        self._small: _SmallMessages | None = None

    def _records(self, is_wanted: Callable[[Channel], bool]) -> Iterator[Message]:
        if self._small and not any(map(is_wanted, self._small.others)):
            return (record for record in self._small.messages if is_wanted(record.channel))
        return (record for record in self._pass() if is_wanted(record.channel))

    def _pass(self) -> Iterator[Message]:
        small = _SmallMessages()
        for record in self._files.records(self._window):
            if isinstance(record, Message):
                small.offer(record)
                yield record
        self._small = small

    def decoded(self, record: Message) -> tuple[Channel, dict[str, Any]]:
        """The channel has no type if its first message shows that it only shares a standard one's name."""
        message = decoder_for(record.channel)(record.payload)
        if (channel := self.as_read.get(record.channel)) is None:
            channel = self.as_read[record.channel] = as_read(record.channel, message)
        return channel, message

    @contextmanager
    def noting(self, tree: Tree, channel: Channel) -> Iterator[None]:
        """A topic that cannot be read costs only itself, unless the survey finds that a policy needs it."""
        try:
            yield
        except UndecodableError as error:
            tree.skipped[channel.topic] = str(error)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # On damaged bytes, the decoders raise errors of any type.
            channel, topic = self.as_read.get(channel, channel), channel.topic
            reason = f"'{topic}' cannot be read ({error or type(error).__name__}). Record it again, or `drop` it"
            if channel.short_type in PICTURE_TYPES and (channel.short_type != "Packet" or "theora" in channel.type):
                tree.broken[topic], tree.roles[topic] = reason, "camera"
            elif channel.short_type in content.JOINT_TYPES:
                tree.broken[topic], tree.roles[topic] = reason, content.role_of(channel, "position")
            else:
                tree.skipped[topic] = reason

    def collect(self, logged: int, channel: Channel, message: dict[str, Any], by_field: Fields) -> None:
        stamp, is_json = content.stamp_of(message), channel.encoding == "json"
        if content.is_plan(channel, message):
            self.plans[channel.topic] += 1
        for field, value in content.values_of(channel, message).items():
            # JSON writes 1.0 as 1.
            is_whole = is_json and isinstance(value.content, np.ndarray) and value.content.dtype.kind == "i"
            try:
                value = value._replace(content=np.asarray(value.content, float)) if is_whole else value
                by_field[field].add(logged, stamp, value)
            except ValueError as error:
                self.faults[path_of(channel.topic, field)] = str(error)

    def blocks(self, path: str, start: int, stop: int) -> Iterator[Array]:
        name = _name_in(path)
        with reading(f"'{name}'"):
            if path not in self.tables and path not in self._cursors:
                self._find(path)
            if path in self.tables:
                yield self.tables[path][0][start:stop]
                return
            if start < self._cursors[path][0]:
                self._find(path)
            for wanted in range(start, stop):
                position, row, rows = self._cursors[path]
                while position < wanted:
                    if (following := next(rows, None)) is None:
                        raise BadEpisodeError(f"'{name}' ends before message {wanted}. Copy or record it again")
                    if following.shape != row.shape or following.dtype != row.dtype:
                        raise BadEpisodeError(f"'{name}' changes its size or encoding. Record it again, or `drop` it")
                    position, row = position + 1, following
                    self._cursors[path] = position, row, rows
                yield row

    def _find(self, path: str) -> None:
        """Starts on the pictures at this path; or else reads its numbers."""
        if (name := _name_in(path)) not in self._series:
            rows = self.pictures(path)
            if (first := next(rows, None)) is not None:
                self._cursors[path] = 0, first, rows
                return
            self._read_numbers(name)
        if series := self._series.get(name):
            series.sort(is_misordered=path.endswith(IRREGULAR))
            before = json.loads(path.removesuffix(IRREGULAR).partition(_BEFORE)[2] or "{}")
            values, joints, times = series.tables(name)[name]
            self.tables[path] = series.after(before) if before else values, joints, times
        if path not in self.tables:
            raise BadEpisodeError(f"'{name}' is no longer in it. Run again")

    def _read_numbers(self, path: str) -> None:
        """The first time, the usual ones along with them."""
        numbers: dict[str, Fields] = defaultdict(lambda: defaultdict(Series))
        is_first = not self.tables
        for record in self._records(lambda channel: (is_first and content.is_usual(channel)) or _holds(channel, path)):
            # The survey has reported a topic that cannot be read.
            with self.noting(Tree(), record.channel):
                self.collect(record.time, *self.decoded(record), numbers[record.channel.topic])
        for topic, by_field in numbers.items():
            for field, series in ((field, series) for field, series in by_field.items() if series.first):
                if self._window:
                    self._series[path_of(topic, field)] = series
                else:
                    series.sort()
                    self.tables |= series.tables(path_of(topic, field))

    def pictures(self, path: str) -> Iterator[Array]:
        """Nothing if the path is that of numbers."""
        name = _name_in(path)
        if (owner := self._owner_of_pictures(name)) is None:
            return
        topic, packing = owner
        records = self._records(lambda channel: channel.topic == topic)
        if name == path:
            yield from self._rows(records, name, packing, set())
            return
        messages = ((record, *self.decoded(record)) for record in records)
        shown = (
            (record, content.stamp_of(message))
            for record, channel, message in messages
            if packing or _field_at(name, channel, message)
        )
        with scratch_folder() as folder, (folder / "messages").open("w+b") as file:
            ordered, gaps = SortedMessages(shown, file, bool(self._window)), set[int]()
            if packing and packing.is_video:
                packets = (video.Packet.of(self.decoded(record)[1], packing.transport) for record in ordered)
                gaps = video.gaps_in(list(video.frames_of(packets, packing.transport)))
            yield from self._rows(ordered, name, packing, gaps)

    def _owner_of_pictures(self, path: str) -> tuple[str, Packing | None] | None:
        """Their topic; and their packing, unless they are only a field of its messages."""
        for record in self._records(lambda channel: _holds(channel, path)):
            with self.noting(Tree(), record.channel):
                channel, message = self.decoded(record)
                if channel.short_type in PICTURE_TYPES:
                    if channel.topic == path:
                        return path, Packing.of(message)
                elif value := _field_at(path, channel, message):
                    return (channel.topic, None) if isinstance(value.content, bytes) else None
        return None

    def _rows(self, records: Iterable[Message], path: str, packing: Packing | None, gaps: set[int]) -> Iterator[Array]:
        messages = map(self.decoded, records)
        if packing is None:
            values = (_field_at(path, *decoded) for decoded in messages)
            return (as_row(value.content) for value in values if value and isinstance(value.content, bytes))
        if packing.is_video:
            return (picture[None] for picture in video.pictures_of((message for _, message in messages), packing, gaps))
        return (as_row(picture_of(message)) for _, message in messages)


def path_of(topic: str, field: str) -> str:
    """A message without fields is an event, and has just its topic's."""
    return f"{topic}/{field}".rstrip("/")


def continuing(path: str, before: Mapping[str, float]) -> str:
    """For a window of a topic whose messages name other joints in turn: its path with their values `before` that."""
    return path + _BEFORE + json.dumps(before)


def _name_in(path: str) -> str:
    return path.removesuffix(IRREGULAR).partition(_BEFORE)[0]


def _holds(channel: Channel, path: str) -> bool:
    return f"{path}/".startswith(f"{channel.topic}/") and not why_unwanted(channel)


def _field_at(path: str, channel: Channel, message: dict[str, Any]) -> content.Value | None:
    return content.values_of(channel, message).get(path[len(channel.topic) + 1 :])


def as_row(picture: Array | bytes) -> Array:
    return np.array([picture], object) if isinstance(picture, bytes) else picture[None]
