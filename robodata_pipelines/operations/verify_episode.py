"""For `verify --source`: compares every number and every picture of one published episode with its source."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from robodata_pipelines import pixels
from robodata_pipelines.dataset import video_writer
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.pictures import Pictures, VideoReader
from robodata_pipelines.dataset.tables import TableReader, to_numpy
from robodata_pipelines.dataset.video_writer import Encoding
from robodata_pipelines.engine.episodes import ReadReport
from robodata_pipelines.engine.tasks import EpisodeTask
from robodata_pipelines.manifest.migrations.sampled_digests import SAMPLED
from robodata_pipelines.manifest.records import Part
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.mapping.columns import FourthChannelVariesError
from robodata_pipelines.storage.location import LocalLocation, Location, scratch_folder

_COARSE = 16
_MEAN_ERROR, _BLOCK_ERROR = 10, 60
"""In levels of 255, between pictures reduced to 16×16, which averages a codec's noise away."""


@dataclass(frozen=True)
class EpisodeComparison(EpisodeTask[list[str]]):
    """A task that compares one published episode with the one that its source gives now."""

    index: int
    length: int
    table: tuple[Location, int]
    features: dict[str, Feature]
    pictures: dict[str, Pictures]
    parts: dict[str, Part]
    """As the manifest has them, if there is one."""

    def run(self) -> list[str]:
        if self.episode.length != self.length:
            return [f"it has {self.length} frames, not {self.episode.length}"]
        try:
            return list(dict([*self._numbers(), *self._pictures()]).values())
        except FourthChannelVariesError as error:
            return [f"the fourth channel of '{error}' is no longer constant"]

    def _numbers(self) -> Iterator[tuple[str, str]]:
        stored = [name for name, feature in self.features.items() if feature.dtype != "video"] or ["frame_index"]
        frame, reported = 0, set()
        with closing(TableReader(self.table[0], stored)) as reader:
            for block in self.episode.content.rows(ReadReport()):
                count = len(block["frame_index"])
                rows = pa.concat_tables(reader.read(self.table[1] + frame, count))
                for name in (name for name in self.features if name in block and name not in reported):
                    if (row := self._first_difference(name, rows[name], block[name])) is not None:
                        reported.add(name)
                        yield name, f"'{name}' is not the same in frame {frame + row}"
                frame += count

    def _first_difference(self, name: str, stored: pa.ChunkedArray, wanted: "pa.Array | list[Array]") -> int | None:
        feature = self.features[name]
        if isinstance(wanted, list):
            pairs = zip((cell["bytes"] for cell in stored.to_pylist()), wanted, strict=True)
            same = [_alike(pixels.decode(cell), picture, exactly=cell[:2] != b"\xff\xd8") for cell, picture in pairs]
        elif feature.is_number:
            ours = to_numpy(stored, feature.shape, name).reshape(len(stored), -1)
            theirs = to_numpy(wanted, self.episode.features[name].shape, name).reshape(len(stored), -1)
            if ours.shape != theirs.shape:
                return 0
            # Other converters narrow float64.
            theirs = theirs.astype(ours.dtype) if ours.dtype.kind == "f" else theirs
            same = ((ours == theirs) | ((ours != ours) & (theirs != theirs))).all(axis=1).tolist()
        else:
            same = [ours == theirs for ours, theirs in zip(stored.to_pylist(), wanted.to_pylist(), strict=True)]
        return same.index(False) if False in same else None

    def _pictures(self) -> Iterator[tuple[str, str]]:
        for name, pictures in self.pictures.items():
            if self.episode.features[name].dtype != "video":
                continue
            # Under another name, since the source may be a dataset too, and each camera's name has one open file.
            stored = replace(pictures, name=f"published {name}") if pictures.span else pictures
            report = ReadReport()
            pairs = zip(stored.at(range(self.length)), self.episode.content.frames(name, report), strict=True)
            for frame, (picture, wanted) in enumerate(pairs):
                if not _alike(picture, wanted, picture.dtype != np.uint8, self.episode.encodings.get(name)):
                    yield name, f"'{name}' shows another picture in frame {frame}"
                    break
            else:
                if self._has_other_digest(name, report.digest):
                    yield name, f"'{name}' was encoded from other pictures than the source has now"

    def _has_other_digest(self, camera: str, digest: str) -> bool:
        """It shows an edit that is too small to tell from the codec's loss."""
        part = self.parts.get(camera)
        if not part or part.recipe != self.episode.recipes.get(camera):
            return False
        stored = part.digest.removeprefix(SAMPLED)
        return stored != digest and stored not in self.episode.content.old_digests(camera)


def _alike(stored: Array, wanted: Array, exactly: bool, encoding: Encoding | None = None) -> bool:
    """Noise and a low quality lose more than usual. Then it counts what `encoding` does to this very picture."""
    if exactly or stored.shape != wanted.shape:
        return stored.shape == wanted.shape and np.array_equal(stored, wanted, equal_nan=True)
    error, usual = _error(stored, wanted), np.array([_MEAN_ERROR, _BLOCK_ERROR])
    if (error <= usual).all() or encoding is None:
        return bool((error <= usual).all())
    with scratch_folder() as folder:
        video_writer.encode(folder / "frame.mp4", [wanted], encoding)
        with VideoReader(LocalLocation(folder / "frame.mp4"), encoding.fps) as video:
            return bool((error <= usual + 2 * _error(next(video.frames_at([0])), wanted)).all())


def _error(first: Array, second: Array) -> Array:
    size = max(1, min(_COARSE, first.shape[0] // 4)), max(1, min(_COARSE, first.shape[1] // 4))
    error = np.abs(pixels.resize_smooth(first, size).astype(np.int16) - pixels.resize_smooth(second, size))
    return np.array([error.mean(), error.max()])
