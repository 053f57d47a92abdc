"""A topic of video packets. After a lost or damaged one, it has no pictures until the stream can start again."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.deferred import av
from robodata_pipelines.pixels import Array, Display
from robodata_pipelines.recordings.formats.bags import encodings
from robodata_pipelines.recordings.formats.bags.headers import READERS, DamagedError, Header
from robodata_pipelines.recordings.formats.bags.pictures import Packing, content_of

_REORDERS = "its video has B-frames, which come out of order. Set the encoder's `max_b_frames` to 0"
_DAMAGED = "its video is damaged at message {}"
_B_FRAME = 3
"""FFmpeg's number."""
_DECODERS = {"av1": "libdav1d", "vp9": "libvpx-vp9"}
"""FFmpeg's own needs a GPU for AV1, and overlooks a VP9 packet that is cut short."""
_TICK = Fraction(1)


class Packet(NamedTuple):
    """One message. A survey keeps all of a topic's, and so leaves out the `content`."""

    heads: tuple[bytes, ...]
    pts: int | None
    """As the publisher gives it, which may be as a count of the frames."""
    content: bytes = b""

    @classmethod
    def of(cls, message: dict[str, Any], codec: str, keeps_content: bool = False) -> Self:
        content, count = content_of(message["data"]), message.get("pts", message.get("packetno"))
        return cls(READERS[codec].heads(content), count if isinstance(count, int) else None, content * keeps_content)


@dataclass
class Frame:
    """The packets of one picture, with any before it that hold none. `message` is the number of the last."""

    header: Header
    message: int
    pts: int | None
    is_whole: bool = True
    follows_loss: bool = False
    settings: bytes = b""
    contents: list[bytes] = field(default_factory=list)


class Shown(NamedTuple):
    """A frame that is decoded. One that only builds up the picture, as intra refresh does, is no row."""

    frame: Frame
    is_start: bool
    is_row: bool


def frames_of(packets: Iterable[Packet], codec: str) -> Iterator[Frame]:
    reader, frame, waiting, has_lost = READERS[codec](), None, list[bytes](), False
    for message, packet in enumerate(packets):
        try:
            headers = reader.read(packet.heads)
        except DamagedError:
            has_lost = True
            continue
        # Theora's settings are no part of its stream.
        waiting += [packet.content] if headers or codec != "theora" else []
        if not headers:
            continue
        header = headers[0]
        if header.is_first_slice or header.follows_loss or has_lost or frame is None:
            yield from [frame] if frame else ()
            frame = Frame(header, message, packet.pts, header.is_first_slice, has_lost or header.follows_loss)
            if header.recovery is not None:
                frame.settings = b"".join(unit for _, unit in sorted(reader.settings.items()))
        frame.contents += waiting
        frame.message, waiting, has_lost = message, [], False
    yield from [frame] if frame else ()


def gaps_in(frames: Sequence[Frame]) -> set[int]:
    """The frames before which the numbers jump. Only the whole stream shows by how much they usually rise."""
    gaps = set[int]()
    numbers = [(place, frame.header.number, frame.header.modulus) for place, frame in enumerate(frames)]
    counts = [(place, frame.pts, 1 << 64) for place, frame in enumerate(frames)]
    for series in (numbers, counts):
        known, steps = ((place, number, modulus) for place, number, modulus in series if number is not None), {}
        for (before, earlier, _), (place, number, modulus) in pairwise(known):
            if frames[place].header.recovery != 0:
                steps[before + 1] = ((number - earlier + modulus // 2) % modulus - modulus // 2) / (place - before)
        if sum(step < 0 for step in steps.values()) > max(2, len(steps) / 5):
            raise ValueError(_REORDERS)
        usual, times = Counter(steps.values()).most_common(1)[0] if steps else (0, 0)
        # A `pts` in other steps is a time, which also jumps where the camera skipped a picture.
        if 2 * times > len(steps) and (usual == 1 or series is numbers):
            gaps |= {place for place, step in steps.items() if step != usual}
    return gaps


def shown_of(frames: Iterable[Frame], gaps: Collection[int]) -> Iterator[Shown]:
    incomplete: int | None = None
    for place, frame in enumerate(frames):
        if frame.follows_loss or not frame.is_whole or place in gaps:
            incomplete = None
        recovery = frame.header.recovery if frame.is_whole else None
        is_start = recovery is not None and (incomplete is None or (incomplete > 0 and recovery == 0))
        incomplete = recovery if is_start else incomplete
        if incomplete is not None:
            yield Shown(frame, is_start, not incomplete)
            incomplete = max(0, incomplete - 1)


def pictures_of(messages: Iterable[dict[str, Any]], packing: Packing, gaps: Collection[int]) -> Iterator[Array]:
    """One for each row."""
    codec, rows, display = packing.transport, deque[int](), None
    packets = (Packet.of(message, codec, keeps_content=True) for message in messages)
    for picture in _decoded(shown_of(frames_of(packets, codec), gaps), codec, rows):
        if picture.pts not in rows:
            continue
        if picture.pts != rows[0] or picture.is_corrupt:
            raise ValueError(_REORDERS if picture.pict_type == _B_FRAME else _DAMAGED.format(rows[0]))
        rows.popleft()
        pixels.check_size(picture.height, picture.width)
        if codec == "theora":
            # ROS's plugin uses the whole range, which Theora cannot declare.
            picture.color_range = pixels.FULL_RANGE
        display = display or Display(picture)
        yield _demosaiced(picture, packing.target) if packing.target.startswith("bayer") else display(picture)


def _demosaiced(picture: Any, encoding: str) -> Array:
    plane = picture.planes[0]
    mosaic = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: picture.height, : picture.width]
    return encodings.in_colour(np.ascontiguousarray(mosaic), encoding)


def _decoded(frames: Iterable[Shown], codec: str, rows: deque[int]) -> Iterator[Any]:
    """Each picture has its message's number as `pts`. Those that are rows are noted in `rows` on their way in."""
    decoder: Any = None
    latest: list[Any] = []
    for frame, is_start, is_row in frames:
        if is_start:
            yield from decoder.decode(None) if decoder else ()
            decoder = _decoder(codec, frame.settings)
        content = b"".join([frame.settings * (is_start and codec != "theora"), *frame.contents])
        rows.extend([frame.message] * is_row)
        if not content:
            latest[-1].pts = frame.message
            yield latest[-1]
            continue
        packet = av.Packet(content)
        packet.pts, packet.time_base = frame.message, _TICK
        try:
            yield from (latest := decoder.decode(packet))
        except av.FFmpegError:
            if is_row:
                raise ValueError(_DAMAGED.format(frame.message)) from None
    yield from decoder.decode(None) if decoder else ()


def _decoder(codec: str, settings: bytes) -> Any:
    decoder: Any = av.CodecContext.create(_DECODERS.get(codec, codec), "r")
    decoder.thread_count, decoder.options = 1, {"max_pixels": str(pixels.MAX_PICTURE_PIXELS)}
    if codec == "hevc":
        # It would hide a damaged slice, and not mark the picture.
        decoder.options |= {"err_detect": "explode"}
    if codec == "theora":
        decoder.extradata = settings
    return decoder
