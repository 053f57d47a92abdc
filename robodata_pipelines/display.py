"""From a decoded video frame to the picture that a player shows: in its tagged colours, and turned upright."""

from typing import Any

import numpy as np

from robodata_pipelines.deferred import av
from robodata_pipelines.pixels import Array

_MATRICES = {1: "bt709", 4: "fcc", 7: "smpte240m", 9: "bt2020", 10: "bt2020"}
"""By FFmpeg's number for a colour space. Any other is BT.601, which is what encoders write when they tag nothing."""
_FULL_RANGE = 2


class Display:
    """Converts the frames of one video. PyAV's own conversion heeds other tags in each version, and never turns."""

    def __init__(self, frame: Any) -> None:
        is_yuv = not frame.format.is_rgb and not frame.format.name.startswith("gray")
        matrix = _MATRICES.get(int(frame.colorspace), "bt601") if is_yuv else "bt601"
        is_full = is_yuv and int(frame.color_range) == _FULL_RANGE
        self._scale = f"in_color_matrix={matrix}:in_range={'pc' if is_full else 'tv'}" * (matrix != "bt601" or is_full)
        self._graph: Any = None
        turn = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(turn, np.int32)[:5].tolist() if turn else (1, 0, 0, 0, 1)
        self.is_on_its_side = abs(b) > abs(a)
        self._down, self._across = (-1 if sign < 0 else 1 for sign in ((b, c) if self.is_on_its_side else (d, a)))

    @property
    def tags(self) -> str:
        """What it heeds, for a recipe. Empty for a video that has no tags that matter."""
        turn = (self.is_on_its_side, self._down, self._across)
        return self._scale + f" {turn}" * (turn != (False, 1, 1))

    def __call__(self, frame: Any) -> Array:
        picture = np.asarray((self._converted(frame) if self._scale else frame).to_ndarray(format="rgb24"))
        return (picture.transpose(1, 0, 2) if self.is_on_its_side else picture)[:: self._down, :: self._across]

    def _converted(self, frame: Any) -> Any:
        if self._graph is None:
            self._graph = graph = av.filter.Graph()
            source = graph.add_buffer(
                width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base
            )
            steps = graph.add("scale", self._scale), graph.add("format", "rgb24"), graph.add("buffersink")
            graph.link_nodes(source, *steps).configure()
        self._graph.push(frame)
        return self._graph.pull()
