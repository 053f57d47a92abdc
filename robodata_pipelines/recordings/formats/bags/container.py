"""A bag as a tree of arrays: one for each picture topic, and one for each numeric field of the other topics."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, some
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.bags import content, parts
from robodata_pipelines.recordings.formats.bags.cameras import PictureTopic, settle_twins
from robodata_pipelines.recordings.formats.bags.content import Series
from robodata_pipelines.recordings.formats.bags.decoding import UndecodableError
from robodata_pipelines.recordings.formats.bags.files import BagFiles, Channel, Message
from robodata_pipelines.recordings.formats.bags.message_types import PICTURE_TYPES, why_unwanted
from robodata_pipelines.recordings.formats.bags.pictures import Packing, picture_of
from robodata_pipelines.recordings.formats.bags.reader import (
    IRREGULAR,
    Fields,
    TopicReader,
    as_row,
    continuing,
    path_of,
)
from robodata_pipelines.recordings.formats.bags.windows import Window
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

_WINDOWS = 3
"""How many stay in memory, beside the newest."""


class BagContainer(Container):
    """The survey reads every message once. Later, an episode reads its own window of time."""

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
        self._whole = TopicReader(self._files)
        self._windows: dict[Window, TopicReader] = {}
        self._times: dict[str, Times] = {}
        self._pictures: dict[str, PictureTopic] = {}
        self._misordered: set[str] = set()
        self._by_turns: set[str] = set()
        """The paths whose messages name other joints in turn, so that a row depends on the messages before it."""
        self._parts: dict[str, tuple[str, int]] = {}
        """By the path of a part: that of the whole, and the first row of its window there."""

    def close(self) -> None:
        self._windows.clear()
        self._whole = TopicReader(self._files)
        self._files.close()

    def tree(self) -> Tree:
        tree, channels = Tree(attrs={"": dict(self._files.notes)}), dict[str, Channel]()
        numbers: dict[str, Fields] = defaultdict(lambda: defaultdict(Series))
        with reading("the bag"):
            for record in self._files.records():
                if isinstance(record, dict):
                    tree.attrs[""] |= record
                elif isinstance(record, Channel):
                    channels.setdefault(record.topic, record)
                    if len(channels) > MAX_KEYS:
                        raise BadEpisodeError(f"it has more than the limit of {MAX_KEYS:,} topics. Filter it")
                elif (topic := record.channel.topic) not in tree.skipped and topic not in tree.broken:
                    with self._whole.noting(tree, record.channel):
                        self._collect(record, numbers[topic])
            for topic, channel in channels.items():
                if topic not in tree.skipped and topic not in tree.broken:
                    with self._whole.noting(tree, channel):
                        if topic in self._pictures:
                            self._describe_pictures(tree, topic, self._pictures[topic])
                        else:
                            self._describe_fields(tree, self._whole.as_read.get(channel, channel), numbers.get(topic))
        settle_twins(tree, self._pictures, self._times)
        tree.remarks += self._remarks(tree)
        return tree

    def _remarks(self, tree: Tree) -> Iterator[Remark]:
        recording, later_parts = parts.split_name(self.file)
        if later_parts:
            text = "It is split into files that follow without a pause, and read as one. If that is wrong, rename them."
            yield replace(notice("joined_parts", text, [recording]), detail=f"{later_parts + 1} files")
        if unlisted := self._files.unlisted:
            text = f"Its folder has files that {parts.METADATA} does not list, so they are not read."
            yield replace(notice("unlisted_parts", text, [recording]), detail=some(unlisted, 3))
        with_losses = (topic for topic, pictures in self._pictures.items() if pictures.lost)
        for topic in (topic for topic in with_losses if topic in tree.arrays.keys() - tree.twins):
            text = "has lost video packets, so it has no pictures from each loss to the next key frame."
            yield about(topic, notice("lost_packets", text, [recording]))
        for topic in (topic for topic in self._whole.plans if topic not in tree.skipped):
            text = "has planned moves of several points among its single commands. Those moves are skipped."
            yield about(topic, notice("planned_moves", text, [recording]))

    def _collect(self, record: Message, by_field: Fields) -> None:
        if reason := why_unwanted(record.channel):
            raise UndecodableError(reason)
        channel, message = self._whole.decoded(record)
        if channel.short_type not in PICTURE_TYPES:
            self._whole.collect(record.time, channel, message, by_field)
            return
        if channel.topic not in self._pictures:
            packing = Packing.of(message)
            packing.refuse_preview(channel.topic)
            self._pictures[channel.topic] = PictureTopic(message, packing)
        self._pictures[channel.topic].add(record.time, message)

    def _describe_pictures(self, tree: Tree, topic: str, pictures: PictureTopic) -> None:
        times, packing = pictures.rows(), pictures.packing
        path = topic + IRREGULAR * pictures.is_irregular
        row = next(self._whole.pictures(path)) if packing.is_video else as_row(picture_of(pictures.first))
        self._times[path] = times
        tree.arrays[topic] = Stored(self.file, path, (len(times.logged), *row.shape[1:]), row.dtype)
        tree.attrs[topic], tree.roles[topic] = {"unit": packing.unit}, "camera"
        tree.bgr |= {topic} if packing.is_bgr else set()

    def _describe_fields(self, tree: Tree, channel: Channel, by_field: Fields | None) -> None:
        topic = channel.topic
        # A planner, too, sends a single point where the arm is at its goal already.
        if self._whole.plans[topic] >= max((len(series.logged) for series in (by_field or {}).values()), default=1):
            raise UndecodableError("it holds a planner's trajectories, of several points each")
        if not by_field:
            tree.skipped[topic] = NO_MESSAGES if by_field is None else "its messages hold no numbers or texts"
        for field, series in (by_field or {}).items():
            path, is_irregular = path_of(topic, field), series.sort()
            if path in self._whole.faults:
                tree.skipped[path] = self._whole.faults[path]
            elif not series.first:
                stored = Stored(self.file, path + IRREGULAR * is_irregular, (len(series.logged),), np.dtype(object))
                self._times[stored.path], tree.roles[path], tree.arrays[path] = series.times(), "camera", stored
            else:
                self._whole.tables |= (tables := series.tables(path))
                self._times |= {place: times for place, (_, _, times) in tables.items()}
                values, names, _ = tables[path]
                if values.dtype.kind == "f" and np.isnan(values).all():
                    tree.skipped[path] = "it holds only NaN"
                    continue
                tree.arrays[path] = Stored(self.file, path, values.shape, values.dtype)
                tree.attrs[path], tree.roles[path] = {"names": list(names)}, content.role_of(channel, field)
                tree.by_name |= {path} if series.first.joints else set()
                self._misordered |= {*tables} if is_irregular else set()
                self._by_turns |= {*tables} if len(series.groups) > 1 else set()

    def times(self, path: str) -> Times:
        return self._times[path]

    def part(self, path: str, rows: range, beside: Sequence[tuple[str, range]]) -> tuple[str, int]:
        if (topic := self._pictures.get(path.removesuffix(IRREGULAR))) and topic.packing.is_video:
            found = None if topic.is_irregular else topic.window_for(rows)
            return (found[0].on(path), found[1]) if found else (path, rows.start)
        spans = [self._times[other].logged[its.start : its.stop] for other, its in (*beside, (path, rows))]
        window = Window(min(int(span.min()) for span in spans), max(int(span.max()) for span in spans))
        whole = self._times[path].whole or path
        logged = self._times[whole].logged
        inside = np.flatnonzero((logged >= window.first) & (logged <= window.last))
        if inside[-1] - (first := int(inside[0])) + 1 != len(inside):
            return path, rows.start
        name = whole.removesuffix(content.WHOLE)
        if whole in self._by_turns:
            values, joints, _ = self._whole.tables[whole]
            name = continuing(name, dict(zip(joints, values[max(first - 1, 0)].tolist(), strict=True)))
        part = window.on(name + IRREGULAR * (whole in self._misordered))
        self._parts[part] = whole, first
        return part, rows.start + len(logged) - len(self._times[path].logged) - first

    def blocks(self, path: str, start: int, stop: int, slot: str = "") -> Iterator[Array]:
        whole, first = self._parts.get(path, ("", 0))
        if whole in self._whole.tables:
            # The survey has all numbers at hand.
            return self._whole.blocks(whole, first + start, first + stop)
        name, window = Window.split(path)
        if window and window not in self._windows:
            self._windows = dict([*self._windows.items()][-_WINDOWS:]) | {window: TopicReader(self._files, window)}
        return (self._windows[window] if window else self._whole).blocks(name, start, stop)

    def _stored(self, path: str) -> Stored:
        return Stored(self.file, path, self._whole.tables[path][0].shape, self._whole.tables[path][0].dtype)

    def _slice(self, path: str, start: int, stop: int) -> Array:
        return self._whole.tables[path][0][start:stop]
