"""Makes streams of stored arrays and of videos, by finding out what their rows are: numbers, text or pictures."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.errors import BadEpisodeError, introduced
from robodata_pipelines.pixels import Array, check_size
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.facts import name_list, single_value, unit_of
from robodata_pipelines.recordings.formats.container import Stored, Tree
from robodata_pipelines.recordings.kinds import apparent_kind
from robodata_pipelines.recordings.model import DROPPED, Omission, Stream, Video
from robodata_pipelines.recordings.streams import StreamReader, open_video, read_frames, row_bytes

_SMALLEST_PICTURE_FILE = 60
_SENSOR_SIZES = ((480, 640), (720, 1280), (1080, 1920), (480, 848), (360, 640), (240, 320))
_Frames = tuple[Stream, Array, float]
"""A video as a stream with a row for each frame; when a player shows each; and the usual step. In seconds."""
_ROUNDING_SECONDS = 0.0011
"""Many files keep a frame's time in whole milliseconds."""


def probe(key: str, stored: Stored, tree: Tree, reader: StreamReader) -> dict[str, Stream | Omission]:
    """A stream for the array, or for each field of its records; or the reason why it is left out."""
    # A bag describes an array under its key, and may add to its stored path how it has to be read.
    path = key if key in tree.roles else stored.path
    if not stored.shape:
        return {key: single_value(key)}
    attrs = tree.attrs.get(posixpath.dirname(path), {}) | tree.attrs.get(path, {})
    names = (name_list(tree.attrs.get(path, {}).get(name)) for name in ("names", "columns", "labels", "joint_names"))
    unit = unit_of(attrs.get("unit") or attrs.get("units") or attrs.get("depth_unit"))
    chunk_bytes, shape = stored.chunks[0] * stored.row_bytes if stored.chunks else 0, stored.shape[1:]
    base = Stream(
        key, stored.file, stored.path, stored.rows, shape, "", chunk_bytes=chunk_bytes, unwritten=stored.unwritten
    )
    base = replace(base, names=next(filter(None, names), ()), unit=unit, is_by_name=path in tree.by_name)
    base = replace(base, is_bgr=path in tree.bgr, twin_of=tree.twins.get(path, ""))
    if role := tree.roles.get(path):
        base = replace(base, role=role, alias=roles.short_key(key.removesuffix("/zstd")) if role == "camera" else "")
    if declared := tree.pictures.get(path):
        return {key: replace(base, shape=declared[0], dtype=declared[1], form="encoded")}
    members = {replace(base, key=f"{key}/{name}", member=name): stored.dtype[name] for name in stored.dtype.names or ()}
    dtypes = members or {base: stored.dtype}
    typed = {stream.key: _typed(stream, dtype, stored, reader) for stream, dtype in dtypes.items()}
    return {name: Omission(outcome) if isinstance(outcome, str) else outcome for name, outcome in typed.items()}


def holds_video(stored: Stored, reader: StreamReader) -> bool:
    """Whether an array is one whole mp4: a row of bytes, or a single opaque value."""
    is_row = stored.dtype == np.uint8 and len(stored.shape) == 1 and stored.rows > _SMALLEST_PICTURE_FILE
    if is_row:
        return next(reader.container(stored.file).blocks(stored.path, 0, 8))[4:8].tobytes() == b"ftyp"
    is_opaque = stored.dtype.kind == "O" or stored.dtype.itemsize > _SMALLEST_PICTURE_FILE
    is_single = is_opaque and stored.shape in ((), (1,))
    with suppress(TypeError, ValueError):
        return is_single and reader.container(stored.file).content(stored.path)[4:8] == b"ftyp"
    return False


def _typed(stream: Stream, dtype: np.dtype[Any], stored: Stored, reader: StreamReader) -> Stream | str:
    shape, dtype = stream.shape + dtype.shape, dtype.base
    if 0 in shape:
        return "its rows are empty"
    padded = dtype == np.uint8 and len(shape) == 1 and shape[0] >= _SMALLEST_PICTURE_FILE
    if stored.rows and (padded or (dtype.kind in "OSV" and shape in ((), (1,)) and not dtype.names)):
        first = next(reader.blocks(stream, range(1)))
        # One damaged row must not turn a camera into something else.
        for row in dict.fromkeys((0, stored.rows // 2, stored.rows - 1)):
            block = next(reader.blocks(stream, range(row, row + 1)))
            if dtype.kind == "O" and not isinstance(block.flat[0], bytes | str | np.ndarray):
                return "it holds references or objects"
            if pixels.is_encoded(content := row_bytes(block)[0]):
                with introduced(f"'{stream.key}', row {row}"):
                    shape, name = pixels.encoded_shape(content)
                return replace(stream, shape=shape, dtype=name, form="encoded")
        if not padded:
            return _bytes_or_text(stream, first)
    if dtype.kind in "OSUT":
        is_single = shape in ((), (1,))
        return replace(stream, shape=(), dtype="object", form="text") if is_single else "it is a table of text"
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        return f"lerobot has no type for {dtype}"
    if len(shape) > 5:
        return "lerobot takes at most five axes in a row"
    return replace(stream, shape=shape, dtype=dtype.name)


def _bytes_or_text(stream: Stream, first: pixels.Array) -> Stream | str:
    content, row = row_bytes(first)[0], first.flat[0]
    shapes = [("uint16", 1), ("uint8", 1)] if "depth" in stream.key.lower() else [("uint8", 3)]
    for dtype, channels in shapes:
        for size in _SENSOR_SIZES:
            fits = len(content) == size[0] * size[1] * channels * np.dtype(dtype).itemsize
            if fits and (not isinstance(row, np.ndarray) or row.dtype.name in (dtype, "uint8")):
                return replace(stream, shape=(*size, channels), dtype=dtype, form="encoded")
    if isinstance(row, np.ndarray):
        return "its rows differ in length, and are neither JPEG, PNG nor the pixels of a common sensor size"
    try:
        content.decode()
    except UnicodeDecodeError:
        return "its rows are bytes that are neither UTF-8 text, JPEG nor PNG"
    return replace(stream, shape=(), dtype="object", form="text")


def _as_played(frames: _Frames, rows: int, clock: Array | None, fps: Fraction | None) -> Stream:
    """Gives each row the frame that a player shows at its time: from the recorded clock, or else from the rate."""
    video, shown, period = frames
    file, stamps = video.file, np.array(video.frame_stamps)
    if clock is not None:
        times = clock - clock[0]
    else:
        times = np.arange(rows) * (float(1 / fps) if fps else period * max(1, round(len(shown) / rows)))
    if not (np.diff(times) >= 0).all():
        raise BadEpisodeError(f"its timestamps run backwards, so {file} cannot be matched to its rows. Mend them")
    step, seconds = max(period, times[-1] / max(rows - 1, 1)), shown[-1] + period
    if seconds - times[-1] > max(3 * step, 2, 0.25 * seconds):
        cause = f"{file} lasts {seconds:.2f} s, far longer than its rows, which last {times[-1]:.2f} s"
        raise BadEpisodeError(f"{cause}. Check `fps`")
    # The video may stop within the last step; rows after that have no picture.
    covered = stamps[np.searchsorted(shown, times[times < seconds + step / 2] + _ROUNDING_SECONDS, "right") - 1]
    return replace(video, rows=len(covered), frame_stamps=tuple(covered.tolist()))


@dataclass
class VideoStreams:
    """For one episode, whose arrays are `streams`."""

    reader: StreamReader
    streams: Sequence[Stream]
    fps: Fraction | None
    is_dropped: Callable[[str], bool]
    left_out: dict[str, Omission] = field(default_factory=dict)

    def _frames(self, key: str, name: str, path: str = "") -> _Frames:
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
        return replace(stream, rows=len(stamps), shape=shape, frame_stamps=tuple(stamps.tolist())), shown, period

    def of_a_buffer(self, videos: Mapping[str, str], rows: int) -> list[Stream]:
        """Diffusion Policy's, by camera. They start with the episode, and run at a rate of their own."""
        clocks = [stream for stream in self.streams if stream.key == "timestamp" and stream.dtype == "float64"]
        clocks = [stream for stream in clocks if stream.rows == rows]
        clock = self.reader.values(clocks[0], range(rows)).ravel()[:rows] if clocks else None
        cameras = (self._frames(Video(camera, path, ()).key, path) for camera, path in videos.items())
        return [_as_played(frames, rows, clock, self.fps) for frames in cameras]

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
        streams = [self._frames(key, stored.file, stored.path)[0] for key, stored in kept.items()]
        lengths = {stream.key: stream.rows for stream in self.streams}
        rows = roles.step_count(lengths) if lengths and beside else 0
        for video in beside:
            stream, shown, period = self._frames(video.key, video.path)
            if video.lacks_rows and stream.rows == rows + 1 and not video.time_files:
                raise BadEpisodeError(
                    f"its table skips a step that {video.path} shows. Restore that row, or `exclude` it"
                )
            if video.length == rows == stream.rows - 1:
                stream = self.reader.part(stream, range(rows))
            step = max(period, float(1 / self.fps)) if self.fps else 0
            lasts_as_long = self.fps and abs(shown[-1] + period - rows / self.fps) <= 2 * step
            has_own_rate = self.fps and abs(period * self.fps - 1) > 0.1 and stream.rows not in lengths.values()
            is_played = lasts_as_long and has_own_rate and not video.time_files
            streams.append(_as_played((stream, shown, period), rows, None, self.fps) if is_played else stream)
        return streams
