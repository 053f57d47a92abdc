"""Makes streams of the videos beside an episode's arrays, and of those inside them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array, check_size
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats.container import Stored
from robodata_pipelines.recordings.kinds import apparent_kind
from robodata_pipelines.recordings.model import DROPPED, Omission, Stream
from robodata_pipelines.recordings.streams import StreamReader, open_video, read_frames
from robodata_pipelines.recordings.videos_beside import Video

_ROUNDING_SECONDS = 0.0011
"""Many files keep a frame's time in whole milliseconds."""


@dataclass(frozen=True)
class Frames:
    """A video as a stream with a row for each frame, and when a player shows each, in seconds."""

    stream: Stream
    shown: Array
    period: float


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


@dataclass
class VideoStreams:
    """For one episode, whose arrays are `streams`."""

    reader: StreamReader
    streams: Sequence[Stream]
    fps: Fraction | None
    is_dropped: Callable[[str], bool]
    left_out: dict[str, Omission] = field(default_factory=dict)

    def _frames(self, key: str, name: str, path: str = "") -> Frames:
        """With a `path`, the video lies in that array of the file."""
        stream = Stream(key, name, path or key, 0, (), "uint8", "video", is_embedded=bool(path))
        file = self.reader.video(stream)
        with open_video(file) as container:
            video = container.streams.video[0]
            check_size(video.codec_context.height, video.codec_context.width)
            stamps = np.sort([packet.pts for packet in container.demux(video) if packet.size and not packet.is_discard])
            shown = (stamps - stamps[0]) * float(video.time_base)
            period = float(np.median(np.diff(shown))) if len(shown) > 1 else 1 / float(video.average_rate or 30)
        shape = next(read_frames(file, stamps[:1].tolist())).shape
        stream = replace(stream, rows=len(stamps), shape=shape, frame_stamps=tuple(stamps.tolist()))
        return Frames(stream, shown, period)

    def of_a_buffer(self, videos: Mapping[str, str], rows: int) -> list[Stream]:
        """Diffusion Policy's, by camera. They start with the episode, and run at a rate of their own."""
        clocks = [stream for stream in self.streams if stream.key == "timestamp" and stream.dtype == "float64"]
        clocks = [stream for stream in clocks if stream.rows == rows]
        clock = self.reader.values(clocks[0], range(rows)).ravel()[:rows] if clocks else None
        cameras = (self._frames(Video(camera, path, ()).key, path) for camera, path in videos.items())
        return [as_played(frames, rows, clock, self.fps) for frames in cameras]

    def cameras_among(self, videos: Sequence[Video]) -> list[Video]:
        """One that is named like a camera in the recording is a preview of it."""
        inside = {roles.camera_name(stream.short_key) for stream in self.streams if apparent_kind(stream) == "camera"}
        for video in videos:
            if self.is_dropped(video.key):
                self.left_out[video.key] = DROPPED
            elif video.camera in inside:
                self.left_out[video.key] = Omission("the recording holds a camera of that name")
        cameras: dict[str, Video] = {}
        for video in (video for video in videos if video.key not in self.left_out):
            if (first := cameras.setdefault(video.key, video)) is not video:
                raise BadEpisodeError(f"{first.path} and {video.path} are both its camera '{video.camera}'. Remove one")
        return list(cameras.values())

    def of_an_episode(self, beside: Sequence[Video], inside: Mapping[str, Stored]) -> list[Stream]:
        """With a row for each frame. One at another rate that lasts as long, and has no times, goes as played."""
        self.left_out |= {key: DROPPED for key in inside if self.is_dropped(key)}
        kept = {key: stored for key, stored in inside.items() if key not in self.left_out}
        streams = [self._frames(key, stored.file, stored.path).stream for key, stored in kept.items()]
        lengths = {stream.key: stream.rows for stream in self.streams}
        for video in beside:
            frames, rows = self._frames(video.key, video.path), roles.step_count(lengths) if lengths else 0
            step = max(frames.period, float(1 / self.fps)) if self.fps else 0
            lasts_as_long = self.fps and abs(frames.shown[-1] + frames.period - rows / self.fps) <= 2 * step
            fits_rows = frames.stream.rows in lengths.values()
            has_own_rate = self.fps and abs(frames.period * self.fps - 1) > 0.1 and not fits_rows
            is_played = lasts_as_long and has_own_rate and not video.time_files
            streams.append(as_played(frames, rows, None, self.fps) if is_played else frames.stream)
        return streams
