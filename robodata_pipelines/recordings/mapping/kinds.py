"""Tells cameras, depth and labels from numbers: by shape and name, and where those cannot tell, by a sample."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.model import RawEpisode, Stream
from robodata_pipelines.recordings.streams import StreamReader

Kind = Literal["camera", "depth", "labels", "numeric", "text"]
RANGE_MARGIN = 0.25
"""How far outside their range pixels may stray, as after a bicubic resize, before they count as something else."""
_PICTURE = re.compile(r"image|img|rgb|bgr|pixel|colou?r|gr[ae]y", re.IGNORECASE)
_CAMERA = re.compile(r"cam|view|frame|video|vision", re.IGNORECASE)
_DEPTH = re.compile(r"depth", re.IGNORECASE)
LABEL_WORDS = re.compile(r"seg|mask|label|instance|semantic|class", re.IGNORECASE)
_NUMBERS = re.compile(
    r"(?<!view)point|cloud|pcd|xyz|normals?($|_)|flow|intrinsic|extrinsic|matrix|pose$|position|cam2[a-z]|feat|embed|latent",
    re.I,
)
_SAMPLE_BYTES = 256 << 20


@dataclass(frozen=True)
class Geometry:
    """The sides and channels of a stored picture."""

    height: int
    width: int
    channels: int
    channels_first: bool = False


def geometry(shape: tuple[int, ...]) -> Geometry | None:
    if len(shape) == 2:
        return Geometry(*shape, 1)
    if len(shape) == 3 and shape[2] in (1, 3, 4):
        return Geometry(*shape)
    if len(shape) == 3 and shape[0] in (1, 3, 4):
        return Geometry(shape[1], shape[2], shape[0], channels_first=True)
    return None


def apparent_kind(stream: Stream) -> Kind:
    """From the name, shape and type. A camera that is not 8-bit colour still has to show it in a sample."""
    if stream.form == "text":
        return "text"
    picture = geometry(stream.shape)
    leaf = stream.key.rsplit("/", 1)[-1]
    if picture is None or (_NUMBERS.search(leaf) and stream.form == "array" and stream.dtype != "uint8"):
        return "numeric"
    side, is_bytes = min(picture.height, picture.width), stream.dtype == "uint8"
    if _DEPTH.search(stream.key) and picture.channels == 1 and side > 1 and not LABEL_WORDS.search(leaf):
        return "depth"
    has_channels = len(stream.shape) == 3
    if _PICTURE.search(stream.key):
        smallest = 1 if has_channels else 2 if is_bytes else 8
    else:
        smallest = 4 if is_bytes and has_channels else 8 if _CAMERA.search(stream.key) else 16
        if not has_channels and stream.dtype.startswith("float") and not _CAMERA.search(stream.key):
            return "numeric"
    if side < smallest and stream.form == "array":
        return "numeric"
    # Depth that is packed into colour channels needs every bit too.
    if LABEL_WORDS.search(stream.key) or _DEPTH.search(leaf) or stream.dtype == "bool":
        return "labels" if is_bytes or stream.dtype == "bool" else "numeric"
    return "camera"


Decisions = dict[str, str]
"""What samples showed, by key. The manifest keeps it, so that later episodes are read in the same way."""


class Sampler:
    """Looks at frames from across a dataset, once for each question."""

    def __init__(self, reader: StreamReader, known: Decisions) -> None:
        self._reader, self.decisions = reader, dict(known)
        self.episodes: Sequence[RawEpisode] = ()

    def _decide(self, question: str, stream: Stream, judge: Callable[[Iterator[Array]], str]) -> str:
        key = f"{question} of {stream.key}" + ("" if stream.dtype.startswith("float") else f" as {stream.dtype}")
        if key not in self.decisions:
            self.decisions[key] = judge(self._frames(stream))
        return self.decisions[key]

    def _frames(self, like: Stream) -> Iterator[Array]:
        every = ((episode.recording, stream) for episode in self.episodes for stream in episode.streams)
        streams = [(file, one) for file, one in every if (one.key, one.shape) == (like.key, like.shape) and one.rows]
        ends = np.cumsum([stream.rows for _, stream in streams])
        cost = max(like.chunk_bytes, int(np.prod(like.shape)) * np.dtype(like.dtype).itemsize)
        count = int(np.clip(_SAMPLE_BYTES // cost, 3, 64))
        for place in np.unique(np.linspace(0, ends[-1] - 1, count).astype(int)):
            index = int(np.searchsorted(ends, place, side="right"))
            recording, stream = streams[index]
            row = int(place - ends[index] + stream.rows)
            self._reader.turn_to(recording)
            try:
                yield self._reader.values(stream, range(row, row + 1))[0]
            except BadEpisodeError:
                continue  # Converting that episode will report it.

    def pixel_range(self, stream: Stream) -> int | None:
        """1 or 255; None if the values are no pixels."""
        verdict = self._decide("range", stream, _judge_range)
        return None if verdict == "none" else int(verdict)

    def looks_like_labels(self, stream: Stream) -> bool:
        """One channel with a handful of values, under a name that does not say 'camera'."""
        if _PICTURE.search(stream.key) or _CAMERA.search(stream.key) or stream.dtype.startswith("float"):
            return False
        return (
            self._decide("labels", stream, lambda frames: str(all(len(np.unique(f)) <= 32 for f in frames))) == "True"
        )

    def constant_fourth(self, stream: Stream, picture: Geometry) -> float | None:
        """The value of the fourth channel, if it has only one."""

        def judge(frames: Iterator[Array]) -> str:
            planes = (frame[3] if picture.channels_first else frame[..., 3] for frame in frames)
            values = {float(end) for plane in planes for end in (plane.min(), plane.max())}
            return str(values.pop()) if len(values) == 1 else "varies"

        verdict = self._decide("fourth channel", stream, judge)
        return None if verdict == "varies" else float(verdict)


def fourth_varies(decisions: Decisions, key: str) -> Decisions:
    """The decisions, corrected for a fourth channel that was constant only in the sample."""
    question = f"fourth channel of {key}"
    return {one: "varies" if one.split(" as ")[0] == question else old for one, old in decisions.items()}


def _judge_range(frames: Iterator[Array]) -> str:
    low, high, whole, broken, count = 0.0, 0.0, True, 0, 0
    for frame in frames:
        count += 1
        picture = geometry(frame.shape)
        if picture and picture.channels == 4:
            frame = frame[:3] if picture.channels_first else frame[..., :3]
        if not np.isfinite(frame).all():
            broken += 1
            continue
        if frame.dtype.kind != "f":
            if frame.min() < 0 or frame.max() > 255:
                return "none"
            high = 255
        low, high = min(low, float(frame.min())), max(high, float(frame.max()))
        whole = whole and (high > 16 or bool((frame == np.rint(frame)).all()))
    if broken * 2 > count or low < -0.05 * high or high > 255 * (1 + RANGE_MARGIN):
        return "none"
    if high <= 1 + RANGE_MARGIN:
        return "1"
    # Fractions that reach only a few units are metres or forces, rather than a very dark camera.
    return "255" if high > 16 or whole else "none"


def is_vital(stream: Stream) -> bool:
    """Pictures, actions and states: a policy learns from these, and no recorder leaves them all zero."""
    return apparent_kind(stream) in ("camera", "depth") or roles.is_core(stream.key)
