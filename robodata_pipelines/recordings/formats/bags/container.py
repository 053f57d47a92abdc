"""A bag as a tree of arrays: one for each picture topic, and one for each numeric field of the other topics."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, some
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.bags import content, parts, video
from robodata_pipelines.recordings.formats.bags.cameras import PictureTopic, settle_twins
from robodata_pipelines.recordings.formats.bags.content import Series
from robodata_pipelines.recordings.formats.bags.decoding import UndecodableError, decoder_for
from robodata_pipelines.recordings.formats.bags.files import BagFiles, Channel, Message
from robodata_pipelines.recordings.formats.bags.message_types import PICTURE_TYPES, as_read, why_unwanted
from robodata_pipelines.recordings.formats.bags.order import SortedMessages
from robodata_pipelines.recordings.formats.bags.pictures import Packing, picture_of
from robodata_pipelines.recordings.formats.container import (
    MAX_KEYS,
    NO_MESSAGES,
    Container,
    Stored,
    Times,
    Tree,
    reading,
)
from robodata_pipelines.remarks import Remark, about, notice
from robodata_pipelines.storage.location import scratch_folder

_Fields = dict[str, Series]
_IRREGULAR = "#irregular"
"""Ends the stored path of pictures that are out of order or have gaps. Only those cost a reader a second pass."""


class BagContainer(Container):
    """Numbers are read in one pass and kept. Pictures are read as they are asked for, in a pass for each camera."""

    name, file_endings, known_as = "bag", (".mcap", ".bag", ".bag.active", ".db3"), ".mcap, .bag, rosbag2"
    is_one_episode = is_timed = is_sequential = True
    revision = 2
    detect_folder = staticmethod(parts.is_bag_folder)

    @staticmethod
    def parts_in(name: str, children: Collection[str]) -> list[str]:
        return parts.ros1_parts(name, children) or parts.ros2_parts(children)

    def _open_file(self) -> None:
        with reading("the bag"):
            self._files = BagFiles(self.location)
        self._tables: dict[str, tuple[Array, tuple[str, ...], Times]] = {}
        self._times: dict[str, Times] = {}
        self._cursors: dict[str, tuple[int, Array, Iterator[Array]]] = {}
        self._faults: dict[str, str] = {}
        self._as_read: dict[Channel, Channel] = {}
        self._plans = Counter[str]()

    def close(self) -> None:
        self._cursors.clear()
        self._files.close()

    def _records(self, is_wanted: Callable[[Channel], bool]) -> Iterator[Message]:
        return (record for record in self._files.records() if isinstance(record, Message) and is_wanted(record.channel))

    def _decoded(self, record: Message) -> tuple[Channel, dict[str, Any]]:
        """The channel has no type if its first message shows that it only shares a standard one's name."""
        message = decoder_for(record.channel)(record.payload)
        if (channel := self._as_read.get(record.channel)) is None:
            channel = self._as_read[record.channel] = as_read(record.channel, message)
        return channel, message

    def tree(self) -> Tree:
        tree, channels = Tree(attrs={"": dict(self._files.notes)}), dict[str, Channel]()
        shown: dict[str, PictureTopic] = {}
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
                    with self._noting(tree, record.channel):
                        self._take(record, shown, numbers[topic])
            for topic, channel in channels.items():
                if topic not in tree.skipped and topic not in tree.broken:
                    with self._noting(tree, channel):
                        if topic in shown:
                            self._describe_pictures(tree, topic, shown[topic])
                        else:
                            self._describe_fields(tree, self._as_read.get(channel, channel), numbers.get(topic))
        settle_twins(tree, shown, self._times)
        tree.remarks += self._remarks(tree, shown)
        return tree

    def _remarks(self, tree: Tree, shown: dict[str, PictureTopic]) -> Iterator[Remark]:
        recording, later_parts = parts.split_name(self.file)
        if later_parts:
            text = (
                "It is split into files that follow without a pause, and is one episode. If it is several, rename them."
            )
            yield replace(notice("joined_parts", text, [recording]), detail=f"{later_parts + 1} files")
        if unlisted := self._files.unlisted:
            text = f"Its folder has files that {parts.METADATA} does not list, so they are not read."
            yield replace(notice("unlisted_parts", text, [recording]), detail=some(unlisted, 3))
        for topic in (topic for topic in shown if shown[topic].lost and topic in tree.arrays.keys() - tree.twins):
            text = "has lost video packets, so it has no pictures from each loss to the next key frame."
            yield about(topic, notice("lost_packets", text, [recording]))
        for topic in (topic for topic in self._plans if topic not in tree.skipped):
            text = "has planned moves of several points among its single commands. Those moves are skipped."
            yield about(topic, notice("planned_moves", text, [recording]))

    @contextmanager
    def _noting(self, tree: Tree, channel: Channel) -> Iterator[None]:
        """A topic that cannot be read costs only itself, unless the survey finds that a policy needs it."""
        try:
            yield
        except UndecodableError as error:
            tree.skipped[channel.topic] = str(error)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # On damaged bytes, the decoders raise errors of any type.
            channel, topic = self._as_read.get(channel, channel), channel.topic
            reason = f"'{topic}' cannot be read ({error or type(error).__name__}). Record it again, or `drop` it"
            if channel.short_type in PICTURE_TYPES and (channel.short_type != "Packet" or "theora" in channel.type):
                tree.broken[topic], tree.roles[topic] = reason, "camera"
            elif channel.short_type in content.JOINT_TYPES:
                tree.broken[topic], tree.roles[topic] = reason, content.role_of(channel, "position")
            else:
                tree.skipped[topic] = reason

    def _take(self, record: Message, shown: dict[str, PictureTopic], by_field: _Fields) -> None:
        if reason := why_unwanted(record.channel):
            raise UndecodableError(reason)
        channel, message = self._decoded(record)
        if channel.short_type not in PICTURE_TYPES:
            self._collect(record.time, channel, message, by_field)
            return
        if channel.topic not in shown:
            packing = Packing.of(message)
            packing.refuse_preview(channel.topic)
            shown[channel.topic] = PictureTopic(message, packing)
        shown[channel.topic].add(record.time, message)

    def _collect(self, logged: int, channel: Channel, message: dict[str, Any], by_field: _Fields) -> None:
        stamp, is_json = content.stamp_of(message), channel.encoding == "json"
        if content.is_plan(channel, message):
            self._plans[channel.topic] += 1
        for field, value in content.values_of(channel, message).items():
            # JSON writes 1.0 as 1.
            is_whole = is_json and isinstance(value.content, np.ndarray) and value.content.dtype.kind == "i"
            try:
                value = value._replace(content=np.asarray(value.content, float)) if is_whole else value
                by_field[field].add(logged, stamp, value)
            except ValueError as error:
                self._faults[f"{channel.topic}/{field}"] = str(error)

    def _describe_pictures(self, tree: Tree, topic: str, pictures: PictureTopic) -> None:
        times, packing = pictures.rows(), pictures.packing
        path = topic + _IRREGULAR * pictures.is_irregular
        row = next(self._pictures(path)) if packing.is_video else _as_row(picture_of(pictures.first))
        self._times[path] = times
        tree.arrays[topic] = Stored(self.file, path, (len(times.logged), *row.shape[1:]), row.dtype)
        tree.attrs[topic], tree.roles[topic] = {"unit": packing.unit}, "camera"
        tree.bgr |= {topic} if packing.is_bgr else set()

    def _describe_fields(self, tree: Tree, channel: Channel, by_field: _Fields | None) -> None:
        topic = channel.topic
        # A planner, too, sends a single point where the arm is at its goal already.
        if self._plans[topic] >= max((len(series.logged) for series in (by_field or {}).values()), default=1):
            raise UndecodableError("it holds a planner's trajectories, of several points each")
        if not by_field:
            tree.skipped[topic] = NO_MESSAGES if by_field is None else "its messages hold no numbers"
        for field, series in (by_field or {}).items():
            path, is_irregular = f"{topic}/{field}", series.sort()
            if path in self._faults:
                tree.skipped[path] = self._faults[path]
            elif not series.first:
                stored = Stored(self.file, path + _IRREGULAR * is_irregular, (len(series.logged),), np.dtype(object))
                self._times[stored.path], tree.roles[path], tree.arrays[path] = series.times(), "camera", stored
            else:
                self._tables |= series.tables(path)
                values, names, _ = self._tables[path]
                if values.dtype.kind == "f" and np.isnan(values).all():
                    tree.skipped[path] = "it holds only NaN"
                    continue
                tree.arrays[path] = Stored(self.file, path, values.shape, values.dtype)
                tree.attrs[path], tree.roles[path] = {"names": list(names)}, content.role_of(channel, field)
                tree.by_name |= {path} if series.first.joints else set()

    def times(self, path: str) -> Times:
        return self._tables[path][2] if path in self._tables else self._times[path]

    def blocks(self, path: str, start: int, stop: int, slot: str = "") -> Iterator[Array]:
        name = path.removesuffix(_IRREGULAR)
        with reading(f"'{name}'"):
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
                        raise BadEpisodeError(f"'{name}' ends before message {wanted}. Copy or record it again")
                    if following.shape != row.shape or following.dtype != row.dtype:
                        raise BadEpisodeError(f"'{name}' changes its size or encoding. Record it again, or `drop` it")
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
            with self._noting(Tree(), record.channel):
                self._collect(record.time, *self._decoded(record), numbers[record.channel.topic])
        for topic, by_field in numbers.items():
            for field, series in ((field, series) for field, series in by_field.items() if series.first):
                series.sort()
                self._tables |= series.tables(f"{topic}/{field}")
        if path not in self._tables:
            raise BadEpisodeError(f"'{path}' is no longer in it. Run again")

    def _pictures(self, path: str) -> Iterator[Array]:
        """Nothing if the path is that of numbers."""
        name = path.removesuffix(_IRREGULAR)
        if (owner := self._owner_of_pictures(name)) is None:
            return
        topic, packing = owner
        records = self._records(lambda channel: channel.topic == topic)
        if name == path:
            yield from self._rows(records, name, packing, set())
            return
        messages = ((record, *self._decoded(record)) for record in records)
        shown = (
            (record, content.stamp_of(message))
            for record, channel, message in messages
            if packing or _field_at(name, channel, message)
        )
        with scratch_folder() as folder, (folder / "messages").open("w+b") as file:
            ordered, gaps = SortedMessages(shown, file), set[int]()
            if packing and packing.is_video:
                packets = (video.Packet.of(self._decoded(record)[1], packing.transport) for record in ordered)
                gaps = video.gaps_in(list(video.frames_of(packets, packing.transport)))
            yield from self._rows(ordered, name, packing, gaps)

    def _owner_of_pictures(self, path: str) -> tuple[str, Packing | None] | None:
        """Their topic; and their packing, unless they are only a field of its messages."""
        for record in self._records(lambda channel: _holds(channel, path)):
            with self._noting(Tree(), record.channel):
                channel, message = self._decoded(record)
                if channel.short_type in PICTURE_TYPES:
                    if channel.topic == path:
                        return path, Packing.of(message)
                elif value := _field_at(path, channel, message):
                    return (channel.topic, None) if isinstance(value.content, bytes) else None
        return None

    def _rows(self, records: Iterable[Message], path: str, packing: Packing | None, gaps: set[int]) -> Iterator[Array]:
        messages = map(self._decoded, records)
        if packing is None:
            return (_as_row(value.content) for decoded in messages if (value := _field_at(path, *decoded)))
        if packing.is_video:
            return (picture[None] for picture in video.pictures_of((message for _, message in messages), packing, gaps))
        return (_as_row(picture_of(message)) for _, message in messages)

    def _stored(self, path: str) -> Stored:
        return Stored(self.file, path, self._tables[path][0].shape, self._tables[path][0].dtype)

    def _slice(self, path: str, start: int, stop: int) -> Array:
        return self._tables[path][0][start:stop]


def _holds(channel: Channel, path: str) -> bool:
    return f"{path}/".startswith(f"{channel.topic}/") and not why_unwanted(channel)


def _field_at(path: str, channel: Channel, message: dict[str, Any]) -> content.Value | None:
    return content.values_of(channel, message).get(path[len(channel.topic) + 1 :])


def _as_row(picture: Array | bytes) -> Array:
    return np.array([picture], object) if isinstance(picture, bytes) else picture[None]
