"""Gives each episode a video file of its own, cut out of its source by counting frames."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from robodata_pipelines.dataset import video_writer
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.video_reader import VideoReader
from robodata_pipelines.dataset.video_writer import Encoding
from robodata_pipelines.engine.offer import Copy, Offer, Trace, Wrapped
from robodata_pipelines.pixels import Array
from robodata_pipelines.recipes import recipe, step
from robodata_pipelines.remarks import notice
from robodata_pipelines.workers.tasks import cached_handle

_AGAIN = "does not start and end on key frames in its source's file, so its video was encoded again."


def one_video_each(offer: Offer) -> Offer:
    """A video that was to be copied becomes a part that is made: from its packets, or else from its pictures."""
    fps, features = offer.info.fps, offer.info.features
    encodings = {name: _encoding(features[name], offer) for name in offer.info.videos}
    cuts = {name: recipe(step("cut", 1, None, fps=fps, keys=offer.sources[name])) for name in offer.info.videos}
    episodes = [
        replace(
            one,
            content=_Cut(one.content, one.copies, one.length, fps),
            recipes=one.recipes | {name: cuts[name] for name in one.copies},
            encodings={name: encodings[name] for name in one.copies} | one.encodings,
            copies={},
        )
        for one in offer.episodes
    ]
    return replace(offer, episodes=episodes)


def _encoding(feature: Feature, offer: Offer) -> Encoding:
    size, codec = feature.plain.shape, "av1" if feature.info.get("video.codec") == "av1" else "h264"
    if feature.is_depth_video:
        return Encoding.for_depth_codes((size[0], size[1]), offer.info.fps)
    return Encoding.choose(codec, (size[0], size[1]), offer.info.fps, None, offer.default_quality)


@dataclass(frozen=True)
class _Cut(Wrapped):
    """An episode's content, with the places of its videos."""

    copies: dict[str, Copy]
    length: int
    fps: Fraction

    def cut(self, camera: str, path: Path, trace: Trace) -> Copy | None:
        if not (copy := self.copies.get(camera)):
            return None
        video = cached_handle(f"cut {camera}", copy.file, lambda: VideoReader(copy.file.location, self.fps))
        if not video_writer.cut(path, video, copy.start, self.length, self.fps):
            return None
        trace.digest = self.digest(camera)
        return copy

    def frames(self, camera: str, trace: Trace) -> Iterator[Array]:
        yield from self.inner.frames(camera, trace)
        trace.warnings = (
            [*trace.warnings, notice("encoded_again", f"It {_AGAIN}")] if camera in self.copies else trace.warnings
        )
