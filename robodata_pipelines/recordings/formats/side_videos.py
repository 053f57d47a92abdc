"""Diffusion Policy's real-robot footage: `videos/<episode>/<camera>.mp4` beside a buffer, at a rate of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import numpy as np

from robodata_pipelines.deferred import av
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array, check_size
from robodata_pipelines.recordings.formats.container import reading
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.storage.location import Location


@contextmanager
def _opened(file: Location) -> Iterator[Any]:
    with reading(f"the video {file.parent.name}/{file.name}"), file.open() as source:
        try:
            with av.open(source, "r", "mp4") as container:
                yield container
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from None


def describe(folder: Location, file: str, camera: str, rows: int, clock: Array | None, fps: Fraction | None) -> Stream:
    """Gives each row the frame nearest to its time: from the recorded clock, or else from the rate."""
    with _opened(folder / file) as container:
        video = container.streams.video[0]
        frames, rate = video.frames, float(video.average_rate)
        shape = video.codec_context.height, video.codec_context.width, 3
    check_size(*shape[:2])
    if clock is not None:
        times = clock - clock[0]
    else:
        times = np.arange(rows) / (float(fps) if fps else rate / max(1, round(frames / rows)))
    numbers = np.rint(times * rate).astype(np.int64)
    if (np.diff(numbers) < 0).any():
        raise BadEpisodeError(f"its timestamps run backwards, so {file} cannot be matched to its rows. Mend them")
    step = max(1, numbers[-1] / max(rows - 1, 1))
    if frames - numbers[-1] > max(3 * step, 2 * rate, 0.25 * frames):
        raise BadEpisodeError(
            f"{file} lasts {frames / rate:.2f} s, far longer than its rows, which last {times[-1]:.2f} s. Check `fps`"
        )
    # The video may stop within the last step; rows after that have no picture.
    covered = np.minimum(numbers[numbers < frames + step / 2], frames - 1)
    key = f"videos/{camera if camera[0].isalpha() else f'camera_{camera}'}"
    return Stream(key, file, key, len(covered), shape, "uint8", "video", frame_numbers=tuple(covered.tolist()))


def read_frames(file: Location, numbers: Sequence[int]) -> Iterator[Array]:
    with _opened(file) as container:
        frames = enumerate(container.decode(video=0))
        position, frame = -1, None
        for number in numbers:
            while position < number:
                position, frame = next(frames, (number, None))
            if frame is None:
                raise ValueError(f"it ends before frame {number}")
            yield frame.to_ndarray(format="rgb24")
