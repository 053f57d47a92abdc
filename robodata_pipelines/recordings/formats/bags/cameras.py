"""A topic of pictures as a survey sees it, and which of several topics of one camera is to be read."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.bags import video
from robodata_pipelines.recordings.formats.bags.content import Series, stamp_of
from robodata_pipelines.recordings.formats.bags.order import log_order
from robodata_pipelines.recordings.formats.bags.pictures import Packing
from robodata_pipelines.recordings.formats.bags.windows import Window
from robodata_pipelines.recordings.formats.container import Times, Tree
from robodata_pipelines.recordings.topics import camera_topic

_COMPLETE = 0.9
"""A topic with a smaller share of its camera's pictures is throttled, or covers only a part of the bag."""


@dataclass
class PictureTopic:
    """`first` is a whole message. Of the others, only the times and a video's headers are kept."""

    first: dict[str, Any]
    packing: Packing
    series: Series = field(default_factory=Series)
    packets: list[video.Packet] = field(default_factory=list)
    is_irregular: bool = False
    """Whether a reader has to see all its messages, before it can tell which is the next row."""
    lost: int = 0
    """How many frames of a video cannot be shown, after the first that can. `rows` sets these two."""
    _shown: list[video.Shown] = field(default_factory=list)

    def add(self, logged: int, message: dict[str, Any]) -> None:
        self.series.add(logged, stamp_of(message))
        if self.packing.is_video:
            self.packets.append(video.Packet.of(message, self.packing.transport))

    def rows(self) -> Times:
        times = self.series.times()
        order = log_order(times.logged, times.stamped)
        self.is_irregular, taken = order is not None, np.arange(len(times.logged)) if order is None else order
        if self.packing.is_video:
            frames = list(video.frames_of((self.packets[number] for number in taken), self.packing.transport))
            gaps = video.gaps_in(frames)
            self._shown = list(video.shown_of(frames, gaps))
            if not (rows := [shown.frame.message for shown in self._shown if shown.is_row]):
                raise ValueError("its video has no key frame")
            self.is_irregular, taken = self.is_irregular or bool(gaps), taken[rows]
            self.lost = sum(frame.message >= rows[0] for frame in frames) - len(rows)
        return Times(times.logged[taken], times.stamped[taken], {})

    def window_for(self, rows: range) -> tuple[Window, int] | None:
        """For a regular video: from the key frame before these rows to the last, and the first one's number there."""
        logged, codec = self.series.times().logged, self.packing.transport
        messages = [shown.frame.message for shown in self._shown if shown.is_row][rows.start : rows.stop]
        before = [shown for shown in self._shown if shown.frame.message <= messages[0]]
        key = max(place for place, shown in enumerate(before) if shown.is_start or shown.frame.header.recovery == 0)
        first = before[key - 1].frame.message + 1 if key else 0
        window = Window(int(logged[first : messages[-1] + 1].min()), int(logged[first : messages[-1] + 1].max()))
        inside = np.flatnonzero((logged >= window.first) & (logged <= window.last))
        # It cannot start there if its settings were sent only once.
        frames = video.frames_of((self.packets[number] for number in inside), codec)
        found = [int(inside[shown.frame.message]) for shown in video.shown_of(frames, ()) if shown.is_row]
        start = found.index(messages[0]) if messages[0] in found else 0
        return (window, start) if found[start : start + len(messages)] == messages else None


def settle_twins(tree: Tree, topics: Mapping[str, PictureTopic], times: Mapping[str, Times]) -> None:
    """image_transport offers each camera in several forms, and `record -a` takes them all."""
    by_camera = defaultdict(list)
    for topic in sorted(topic for topic in topics if topic in tree.arrays):
        by_camera[camera_topic(topic)].append(topic)
    preferred = {}
    for camera, twins in by_camera.items():
        moments = {topic: times[tree.arrays[topic].path].logged for topic in twins}
        complete = [topic for topic in twins if _is_complete(moments[topic], [*moments.values()])]
        preferred[camera] = best = min(complete or twins, key=lambda topic: topics[topic].packing.loss)
        tree.twins |= {topic: best for topic in twins if topic != best}
    for topic in [topic for topic in tree.broken if tree.roles[topic] == "camera" and camera_topic(topic) in preferred]:
        del tree.broken[topic], tree.roles[topic]
        tree.skipped[topic] = f"it cannot be read, and '{preferred[camera_topic(topic)]}' shows the same camera"


def _is_complete(logged: Array, twins: list[Array]) -> bool:
    """Whether it has nearly as many pictures as any, and no silence that is much longer than it need be."""
    start, end = min(times.min() for times in twins), max(times.max() for times in twins)
    silence, *others = (np.diff(times, prepend=start, append=end).max() for times in (logged, *twins))
    return bool(len(logged) >= _COMPLETE * max(map(len, twins)) and silence <= max(200_000_000, 2 * min(others)))
