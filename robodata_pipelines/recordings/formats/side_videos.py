"""Videos that are cameras of a recording, beside it or inside it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import IO, Any, NamedTuple, Self

import numpy as np

from robodata_pipelines.deferred import av
from robodata_pipelines.display import Display
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array, check_size
from robodata_pipelines.recordings.formats.container import reading
from robodata_pipelines.recordings.model import Stream

_ROUNDING_SECONDS = 0.0011
"""Many files keep a frame's time in whole milliseconds."""


class VideoFile(NamedTuple):
    """An mp4, in a file of its own or inside a recording. `name` is for messages."""

    name: str
    open: Callable[[], IO[bytes]]


@contextmanager
def _opened(file: VideoFile) -> Iterator[Any]:
    with reading(f"the video {file.name}"), file.open() as source:
        try:
            with av.open(source, "r", "mp4") as container:
                yield container
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from None


@dataclass(frozen=True)
class Frames:
    """A video as a stream with a row for each frame, and when a player shows each, in seconds."""

    stream: Stream
    shown: Array
    period: float

    @classmethod
    def of(cls, stream: Stream, file: VideoFile) -> Self:
        with _opened(file) as container:
            video = container.streams.video[0]
            check_size(video.codec_context.height, video.codec_context.width)
            stamps = np.sort([one.pts for one in container.demux(video) if one.size and not one.is_discard])
            shown = (stamps - stamps[0]) * float(video.time_base)
            period = float(np.median(np.diff(shown))) if len(shown) > 1 else 1 / float(video.average_rate or 30)
        shape = next(read_frames(file, stamps[:1].tolist())).shape
        return cls(replace(stream, rows=len(stamps), shape=shape, frame_stamps=tuple(stamps.tolist())), shown, period)


def video_stream(key: str, file: str, path: str = "") -> Stream:
    """Still without its frames. With a `path`, the video lies in that array of the file."""
    return Stream(key, file, path or key, 0, (), "uint8", "video", is_embedded=bool(path))


def as_played(frames: Frames, rows: int, clock: Array | None, fps: Fraction | None) -> Stream:
    """Gives each row the frame that a player shows at its time: from the recorded clock, or else from the rate."""
    file, shown, period, stamps = frames.stream.file, frames.shown, frames.period, np.array(frames.stream.frame_stamps)
    if clock is not None:
        times = clock - clock[0]
    else:
        times = np.arange(rows) * (float(1 / fps) if fps else period * max(1, round(len(shown) / rows)))
    if not (np.diff(times) >= 0).all():
        raise BadEpisodeError(f"its timestamps run backwards, so {file} cannot be matched to its rows. Mend them")
    step, seconds = max(period, times[-1] / max(rows - 1, 1)), shown[-1] + period
    if seconds - times[-1] > max(3 * step, 2, 0.25 * seconds):
        raise BadEpisodeError(
            f"{file} lasts {seconds:.2f} s, far longer than its rows, which last {times[-1]:.2f} s. Check `fps`"
        )
    # The video may stop within the last step; rows after that have no picture.
    covered = stamps[np.searchsorted(shown, times[times < seconds + step / 2] + _ROUNDING_SECONDS, "right") - 1]
    return replace(frames.stream, rows=len(covered), frame_stamps=tuple(covered.tolist()))


def read_frames(file: VideoFile, stamps: Sequence[int]) -> Iterator[Array]:
    """The frames with these rising presentation times, in the file's own ticks."""
    with _opened(file) as container:
        frames = container.decode(video=0)
        if (frame := next(frames, None)) is None:
            raise ValueError("it has no frame")
        display = Display(frame)
        for stamp in stamps:
            while frame is not None and frame.pts < stamp:
                frame = next(frames, None)
            if frame is None or frame.pts != stamp or frame.is_corrupt:
                raise ValueError("a frame is damaged")
            yield display(frame)
