"""Reads the pictures of a finished dataset, whether they are video or images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from robodata_pipelines import pixels
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.reader import Dataset, StoredEpisode, VideoSpan
from robodata_pipelines.dataset.tables import TableReader
from robodata_pipelines.dataset.video_reader import VideoReader
from robodata_pipelines.errors import BadEpisodeError, RobodataError
from robodata_pipelines.pixels import Array
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import cached_handle, close_cached_handles


@dataclass(frozen=True)
class Pictures:
    """One camera's pictures in one episode of a dataset, whether they are video or images."""

    name: str
    feature: Feature
    episode: int
    length: int
    file: Location
    stamp: str
    fps: Fraction
    span: VideoSpan | None
    first_row: int

    @classmethod
    def of(cls, dataset: Dataset, name: str, episode: StoredEpisode) -> "Pictures":
        span = episode.videos.get(name)
        path = span.file if span else episode.data_file
        file, stamp, first_row = dataset.root / path, dataset.files[path].link_signature, 0
        if span is None:
            first_row = dataset.row_starts[episode.index]
        feature = dataset.info.features[name]
        return cls(name, feature, episode.number, episode.length, file, stamp, dataset.info.fps, span, first_row)

    def video(self) -> VideoReader:
        """Stays open for the next episode, since opening a long mp4 reads its whole index."""
        arguments = self.file, self.fps, self.feature.is_depth_video
        return cached_handle(f"video {self.name}", (self.stamp, *arguments), lambda: VideoReader(*arguments))

    def at(self, frames: Sequence[int]) -> Iterator[Array]:
        """The frames with these rising numbers."""
        if self.span:
            yield from self.video().frames_at([self.span.start + frame / self.fps for frame in frames])
            return
        key = self.file, self.stamp
        reader = cached_handle(f"images {self.name}", key, lambda: TableReader(self.file, [self.name]))
        for frame in frames:
            for block in reader.read(self.first_row + frame, 1):
                where = f"{self.file}, '{self.name}', episode {self.episode}, frame {frame}"
                yield decode_cell(block[self.name][0].as_py(), where)


def decode_cell(cell: Mapping[str, bytes] | None, where: str) -> Array:
    """The picture in one row of an image column."""
    try:
        if not isinstance(cell, Mapping) or not cell.get("bytes"):
            raise BadEpisodeError("the picture is not embedded in the table")
        return pixels.decode(cell["bytes"])
    except BadEpisodeError as error:
        raise RobodataError(f"{where}: {error}. Write the dataset again.") from None


def picture_at(dataset: Dataset, camera: str, episode: int, frame: int) -> Array:
    """One picture, leaving no file open."""
    try:
        return next(Pictures.of(dataset, camera, dataset.episodes[episode]).at([frame]))
    finally:
        close_cached_handles()
