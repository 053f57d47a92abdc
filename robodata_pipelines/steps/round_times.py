"""Gives an export's rows times that do not lie before their frames."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from robodata_pipelines.dataset.tables import frame_numbers, to_arrow, to_numpy
from robodata_pipelines.dataset.v2 import export_times
from robodata_pipelines.engine.episodes import Block, Episode, ReadReport, Wrapped
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.steps.step import Step


@dataclass(frozen=True)
class RoundTimesUp(Step):
    """An episode whose times stay as they are keeps its recipe, and so its published table."""

    name = "round_times"

    def apply(self, episode: Episode, listed: SourceEpisodes) -> Episode:
        frames, fps = range(episode.length), listed.info.fps
        nearest = to_numpy(frame_numbers(frames, fps)["timestamp"], (), "timestamp")
        if np.array_equal(export_times(frames, fps), nearest):
            return episode
        return replace(episode, content=_RoundedUp(episode.content, fps), recipes=episode.recipes_with(self.recipe))


@dataclass(frozen=True)
class _RoundedUp(Wrapped):
    """An episode's content, with other times."""

    fps: Fraction

    def rows(self, report: ReadReport) -> Iterator[Block]:
        start = 0
        for block in self.inner.rows(report):
            frames = range(start, start := start + len(block["frame_index"]))
            yield block | {"timestamp": to_arrow(export_times(frames, self.fps))}
