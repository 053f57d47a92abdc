"""A bag as a tree of arrays: one for each picture topic, and one for each numeric field of the other topics."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.bags import content
from robodata_pipelines.recordings.formats.bags.content import Series
from robodata_pipelines.recordings.formats.bags.decoding import UndecodableError, decoder_for
from robodata_pipelines.recordings.formats.bags.files import BagFiles, Channel, Message, is_bag_folder
from robodata_pipelines.recordings.formats.container import (
    MAX_KEYS,
    NO_MESSAGES,
    Container,
    Stored,
    Times,
    Tree,
    reading,
)

_Fields = dict[str, Series]
_Camera = tuple[Series, dict[str, Any]]
"""The times of a topic's pictures, and its first message."""


class BagContainer(Container):
    """Numbers are read in one pass and kept. Pictures are read as they are asked for, in a pass for each camera."""

    name, file_endings, known_as = "bag", (".mcap", ".bag", ".bag.active", ".db3"), ".mcap, .bag, rosbag2"
    is_one_episode = is_timed = is_sequential = True
    revision = 2
    detect_folder = staticmethod(is_bag_folder)

    def _open_file(self) -> None:
        with reading("the bag"):
            self._files = BagFiles(self.location)
        self._tables: dict[str, tuple[Array, tuple[str, ...], Times]] = {}
        self._times: dict[str, Times] = {}
        self._cursors: dict[str, tuple[int, Array, Iterator[Array]]] = {}
        self._faults: dict[str, str] = {}

    def close(self) -> None:
        self._cursors.clear()
        self._files.close()

    def _records(self, is_wanted: Callable[[Channel], bool]) -> Iterator[Message]:
        return (record for record in self._files.records() if isinstance(record, Message) and is_wanted(record.channel))

    def _messages(self, topic: str) -> Iterator[dict[str, Any]]:
        for record in self._records(lambda channel: channel.topic == topic):
            yield decoder_for(record.channel)(record.payload)

    def tree(self) -> Tree:
        tree, channels = Tree(attrs={"": dict(self._files.notes)}), dict[str, Channel]()
        shown: dict[str, _Camera] = {}
        numbers: dict[str, _Fields] = defaultdict(lambda: defaultdict(Series))
        with reading("the bag"):
            for record in self._files.records():
                if isinstance(record, dict):
                    tree.attrs[""] |= record
                elif isinstance(record, Channel):
                    channels.setdefault(record.topic, record)
                    if len(channels) > MAX_KEYS:
                        raise BadEpisodeError(f"it has more than the limit of {MAX_KEYS:,} topics. Filter it")
                elif (topic := record.channel.topic) not in tree.skipped and topic not in tree.broken:
                    with _noting(tree, record.channel):
                        self._take(record, shown, numbers[topic])
            for topic, channel in channels.items():
                if topic not in tree.skipped and topic not in tree.broken:
                    with _noting(tree, channel):
                        self._describe(tree, channel, shown.get(topic), numbers.get(topic))
        return tree

    def _take(self, record: Message, shown: dict[str, _Camera], by_field: _Fields) -> None:
        channel = record.channel
        if reason := content.UNWANTED.get(channel.short_type):
            raise UndecodableError(reason)
        message = decoder_for(channel)(record.payload)
        if content.is_picture(channel.short_type, message):
            shown.setdefault(channel.topic, (Series(), message))[0].add(record.time, content.stamp_of(message))
        else:
            self._collect(record, message, by_field)

    def _collect(self, record: Message, message: dict[str, Any], by_field: dict[str, Series]) -> None:
        stamp, is_json = content.stamp_of(message), record.channel.encoding == "json"
        for field, value in content.values_of(record.channel, message).items():
            # JSON writes 1.0 as 1.
            is_whole = is_json and isinstance(value.content, np.ndarray) and value.content.dtype.kind == "i"
            try:
                value = value._replace(content=np.asarray(value.content, float)) if is_whole else value
                by_field[field].add(record.time, stamp, value)
            except ValueError as error:
                self._faults[f"{record.channel.topic}/{field}"] = str(error)

    def _describe(self, tree: Tree, channel: Channel, shown: _Camera | None, by_field: _Fields | None) -> None:
        topic = channel.topic
        if shown:
            series, first = shown
            if channel.short_type not in content.VIDEO_TYPES:
                start, row = 0, _as_row(content.picture_of(first))
            elif key_frame := next(content.video_frames(self._messages(topic)), None):
                start, row = key_frame[0], key_frame[1][None]
            else:
                raise ValueError("its video has no key frame")
            self._times[topic] = series.times(start)
            tree.arrays[topic] = Stored(self.file, topic, (len(series.logged) - start, *row.shape[1:]), row.dtype)
            tree.attrs[topic] = {"unit": content.unit_of(first)}
            tree.roles[topic] = "camera"
        elif not by_field:
            tree.skipped[topic] = NO_MESSAGES if by_field is None else "its messages hold no numbers"
        for field, series in (by_field or {}).items():
            path = f"{topic}/{field}"
            if path in self._faults:
                tree.skipped[path] = self._faults[path]
            elif not series.first:
                self._times[path], tree.roles[path] = series.times(), "camera"
                tree.arrays[path] = Stored(self.file, path, (len(series.logged),), np.dtype(object))
            else:
                values, names, self._times[path] = self._tables[path] = series.table()
                if values.dtype.kind == "f" and np.isnan(values).all():
                    tree.skipped[path] = "it holds only NaN"
                    continue
                tree.arrays[path] = Stored(self.file, path, values.shape, values.dtype)
                tree.attrs[path], tree.roles[path] = {"names": list(names)}, content.role_of(channel, field)
                tree.by_name |= {path} if series.first.joints else set()

    def times(self, path: str) -> Times:
        return self._times[path]

    def blocks(self, path: str, start: int, stop: int, slot: str = "") -> Iterator[Array]:
        with reading(f"'{path}'"):
            if path not in self._tables and path not in self._cursors:
                self._find(path)
            if path in self._tables:
                yield self._slice(path, start, stop)
                return
            if start < self._cursors[path][0]:
                self._find(path)
            for wanted in range(start, stop):
                position, row, rows = self._cursors[path]
                while position < wanted:
                    if (following := next(rows, None)) is None:
                        raise BadEpisodeError(f"'{path}' ends before message {wanted}. Copy or record it again")
                    if following.shape != row.shape or following.dtype != row.dtype:
                        raise BadEpisodeError(f"'{path}' changes its size or encoding. Record it again, or `drop` it")
                    position, row = position + 1, following
                    self._cursors[path] = position, row, rows
                yield row

    def _find(self, path: str) -> None:
        """Starts on the pictures at this path; or else reads its numbers, and the usual ones along with them."""
        rows = self._pictures(path)
        if (first := next(rows, None)) is not None:
            self._cursors[path] = 0, first, rows
            return
        numbers: dict[str, _Fields] = defaultdict(lambda: defaultdict(Series))
        for record in self._records(lambda channel: content.is_usual(channel) or _holds(channel, path)):
            # The survey has reported a topic that cannot be read.
            with _noting(Tree(), record.channel):
                self._collect(record, decoder_for(record.channel)(record.payload), numbers[record.channel.topic])
        for topic, by_field in numbers.items():
            self._tables |= {f"{topic}/{field}": series.table() for field, series in by_field.items() if series.first}
        if path not in self._tables:
            raise BadEpisodeError(f"'{path}' is no longer in it. Run again")

    def _pictures(self, path: str) -> Iterator[Array]:
        """Nothing if the path is that of numbers."""
        owner = None
        for record in self._records(lambda channel: _holds(channel, path)):
            with _noting(Tree(), record.channel):
                message, channel = decoder_for(record.channel)(record.payload), record.channel
                is_whole = channel.topic == path and content.is_picture(channel.short_type, message)
                value = None if is_whole else content.values_of(channel, message).get(path[len(channel.topic) + 1 :])
                if is_whole or value:
                    owner = channel if is_whole or (value and isinstance(value.content, bytes)) else None
                    break
        if owner is None:
            return
        messages = self._messages(owner.topic)
        if owner.topic != path:
            values = (content.values_of(owner, message).get(path[len(owner.topic) + 1 :]) for message in messages)
            yield from (_as_row(value.content) for value in values if value)
        elif owner.short_type in content.VIDEO_TYPES:
            yield from (picture[None] for _, picture in content.video_frames(messages))
        else:
            yield from (_as_row(content.picture_of(message)) for message in messages)

    def _stored(self, path: str) -> Stored:
        return Stored(self.file, path, self._tables[path][0].shape, self._tables[path][0].dtype)

    def _slice(self, path: str, start: int, stop: int) -> Array:
        return self._tables[path][0][start:stop]


def _holds(channel: Channel, path: str) -> bool:
    return f"{path}/".startswith(f"{channel.topic}/") and channel.short_type not in content.UNWANTED


def _as_row(picture: Array | bytes) -> Array:
    return np.array([picture], object) if isinstance(picture, bytes) else picture[None]


@contextmanager
def _noting(tree: Tree, channel: Channel) -> Iterator[None]:
    """A topic that cannot be read costs only itself, unless the survey finds that a policy needs it."""
    try:
        yield
    except UndecodableError as error:
        tree.skipped[channel.topic] = str(error)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # On damaged bytes, the decoders raise errors of any type.
        is_needed = channel.short_type in (*content.PICTURE_TYPES, *content.JOINT_TYPES)
        reason = f"'{channel.topic}' cannot be read ({error or type(error).__name__}). Record it again, or `drop` it"
        (tree.broken if is_needed else tree.skipped)[channel.topic] = reason
