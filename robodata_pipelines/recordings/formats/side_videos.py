"""Diffusion Policy's real-robot footage: `videos/<episode>/<camera>.mp4` beside a buffer, at a rate of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import numpy as np

from robodata_pipelines.deferred import av
from robodata_pipelines.display import Display
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array, check_size
from robodata_pipelines.recordings.formats.container import reading
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.storage.location import Location

_ROUNDING_SECONDS = 0.0011
"""Many files keep a frame's time in whole milliseconds."""


@contextmanager
def _opened(file: Location) -> Iterator[Any]:
    with reading(f"the video {file.parent.name}/{file.name}"), file.open() as source:
        try:
            with av.open(source, "r", "mp4") as container:
                yield container
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from None


def describe(folder: Location, file: str, camera: str, rows: int, clock: Array | None, fps: Fraction | None) -> Stream:
    """Gives each row the frame that a player shows at its time: from the recorded clock, or else from the rate."""
    with _opened(folder / file) as container:
        video = container.streams.video[0]
        check_size(video.codec_context.height, video.codec_context.width)
        stamps = np.sort([one.pts for one in container.demux(video) if one.size and not one.is_discard])
        shown = (stamps - stamps[0]) * float(video.time_base)
        period = float(np.median(np.diff(shown))) if len(shown) > 1 else 1 / float(video.average_rate or 30)
    shape = next(read_frames(folder / file, stamps[:1].tolist())).shape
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
    key = f"videos/{camera if camera[0].isalpha() else f'camera_{camera}'}"
    return Stream(key, file, key, len(covered), shape, "uint8", "video", frame_stamps=tuple(covered.tolist()))


def read_frames(file: Location, stamps: Sequence[int]) -> Iterator[Array]:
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
