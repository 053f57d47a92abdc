"""Gives a column that points into a table, such as that of the subtasks, the numbers of the table's new rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.tables import feature_column, to_numpy
from robodata_pipelines.engine.episodes import Block, Episode, ReadReport, Wrapped
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.hashing import step
from robodata_pipelines.recordings.mapping.columns import exact_cast
from robodata_pipelines.steps.step import Step


@dataclass(frozen=True)
class Renumber(Step):
    """`numbers` has, by feature, the new number for each old one. A negative one points to nothing, and stays."""

    name = "renumber"
    numbers: dict[str, dict[int, int]]

    def apply(self, episode: Episode, listed: SourceEpisodes) -> Episode:
        episode = replace(episode, content=_Renumbered(episode.content, episode.features, self.numbers))
        pairs = {name: [pair for pair in new.items() if pair[0] != pair[1]] for name, new in self.numbers.items()}
        if not any(pairs.values()):
            return episode
        moved = step(self.name, self.revision, None, moved=pairs)
        return replace(episode, summary=None, recipes=episode.recipes_with(moved))


@dataclass(frozen=True)
class _Renumbered(Wrapped):
    """An episode's content with the new numbers."""

    features: Mapping[str, Feature]
    numbers: Mapping[str, Mapping[int, int]]

    def rows(self, report: ReadReport) -> Iterator[Block]:
        for block in self.inner.rows(report):
            for name, numbers in self.numbers.items():
                feature = self.features[name].plain
                stored = to_numpy(block[name], feature.shape, name)
                olds, places = np.unique(stored, return_inverse=True)
                if unknown := [old for old in olds.tolist() if old >= 0 and old not in numbers]:
                    raise BadEpisodeError(
                        f"'{name}' holds the number {unknown[0]}, which its table lacks. Add that row, or `drop` it"
                    )
                values = np.array([numbers.get(old, old) for old in olds.tolist()])[places].reshape(stored.shape)
                if not np.array_equal(values, stored):
                    block[name] = feature_column(exact_cast(values, feature.dtype, name), feature)
            yield block
