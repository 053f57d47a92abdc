"""Gives each episode a video file of its own, cut out of its source by counting frames."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from robodata_pipelines.dataset import video_writer
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.pictures import VideoReader
from robodata_pipelines.dataset.video_writer import Encoding
from robodata_pipelines.engine.episodes import Copy, Episode, ReadReport, Wrapped
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.hashing import recipe, step
from robodata_pipelines.pixels import Array
from robodata_pipelines.remarks import notice
from robodata_pipelines.steps.step import Step
from robodata_pipelines.workers.tasks import cached_handle

_AGAIN = "does not start and end on key frames in its source's file, so its video was encoded again."


@dataclass(frozen=True)
class CutVideos(Step):
    """A video that was to be copied becomes a part that is made: from its packets, or else from its pictures."""

    name = "cut"

    def apply(self, episode: Episode, listed: SourceEpisodes) -> Episode:
        fps, keys = listed.info.fps, listed.schema.sources
        cuts = {name: recipe(step(self.name, self.revision, None, fps=fps, keys=keys[name])) for name in episode.copies}
        return replace(
            episode,
            content=_Cut(episode.content, episode.copies, episode.length, fps),
            recipes=episode.recipes | cuts,
            encodings={name: _encoding(listed.info.features[name], listed) for name in cuts} | episode.encodings,
            copies={},
        )


def _encoding(feature: Feature, listed: SourceEpisodes) -> Encoding:
    size, codec = feature.plain.shape, "av1" if feature.info.get("video.codec") == "av1" else "h264"
    if feature.is_depth_video:
        return Encoding.for_depth_codes((size[0], size[1]), listed.info.fps)
    return Encoding.choose(codec, (size[0], size[1]), listed.info.fps, None, listed.schema.default_quality)


@dataclass(frozen=True)
class _Cut(Wrapped):
    """An episode's content, with the places of its videos."""

    copies: dict[str, Copy]
    length: int
    fps: Fraction

    def cut(self, camera: str, path: Path, report: ReadReport) -> Copy | None:
        if not (copy := self.copies.get(camera)):
            return None
        video = cached_handle(f"cut {camera}", copy.file, lambda: VideoReader(copy.file.location, self.fps))
        if not video_writer.cut(path, video, copy.start, self.length, self.fps):
            return None
        report.digest = self.digest(camera)
        return copy

    def frames(self, camera: str, report: ReadReport) -> Iterator[Array]:
        yield from self.inner.frames(camera, report)
        if camera in self.copies:
            report.warnings = [*report.warnings, notice("encoded_again", f"It {_AGAIN}")]
