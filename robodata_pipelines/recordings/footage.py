"""Makes streams of the videos beside an episode's arrays, and of those inside them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats.container import Stored
from robodata_pipelines.recordings.formats.side_videos import Frames, as_played, video_stream
from robodata_pipelines.recordings.kinds import apparent_kind
from robodata_pipelines.recordings.model import DROPPED, Omission, Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.videos_beside import Video


@dataclass
class Footage:
    """For one episode, whose arrays are `streams`."""

    reader: StreamReader
    streams: Sequence[Stream]
    fps: Fraction | None
    is_dropped: Callable[[str], bool]
    left_out: dict[str, Omission] = field(default_factory=dict)

    def _frames(self, stream: Stream) -> Frames:
        return Frames.of(stream, self.reader.video(stream))

    def of_a_buffer(self, videos: Mapping[str, str], rows: int) -> list[Stream]:
        """Diffusion Policy's, by camera. They start with the episode, and run at a rate of their own."""
        clocks = [one for one in self.streams if one.key == "timestamp" and one.dtype == "float64" and one.rows == rows]
        clock = self.reader.values(clocks[0], range(rows)).ravel()[:rows] if clocks else None
        streams = (video_stream(Video(camera, path, ()).key, path) for camera, path in videos.items())
        return [as_played(self._frames(stream), rows, clock, self.fps) for stream in streams]

    def cameras_among(self, videos: Sequence[Video]) -> list[Video]:
        """One that is named like a camera in the recording is a preview of it."""
        inside = {roles.camera_name(one.short_key) for one in self.streams if apparent_kind(one) == "camera"}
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
        embedded = (video_stream(key, one.file, one.path) for key, one in inside.items() if key not in self.left_out)
        streams = [self._frames(stream).stream for stream in embedded]
        lengths = {one.key: one.rows for one in self.streams}
        for video in beside:
            frames, rows = (
                self._frames(video_stream(video.key, video.path)),
                roles.step_count(lengths) if lengths else 0,
            )
            step = max(frames.period, float(1 / self.fps)) if self.fps else 0
            lasts_as_long = self.fps and abs(frames.shown[-1] + frames.period - rows / self.fps) <= 2 * step
            has_own_rate = (
                self.fps and abs(frames.period * self.fps - 1) > 0.1 and frames.stream.rows not in lengths.values()
            )
            is_played = lasts_as_long and has_own_rate and not video.time_files
            streams.append(as_played(frames, rows, None, self.fps) if is_played else frames.stream)
        return streams
