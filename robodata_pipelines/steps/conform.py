"""Gives a source's rows the form that all members of a merge, or all files of an export, share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.features import BOOKKEEPING, Feature, task_columns
from robodata_pipelines.dataset.tables import IMAGE_TYPE, feature_column, frame_numbers, to_numpy
from robodata_pipelines.engine.episodes import Block, Episode, ReadReport, Wrapped
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.mapping.columns import exact_cast
from robodata_pipelines.steps.step import Step, apply_step


def joint_orders(member: Mapping[str, Feature], merged: Mapping[str, Feature]) -> dict[str, list[int]]:
    """For each feature whose joints are in another order: where each of the merged ones lies in the member's."""
    pairs = (
        (name, member[name].dimensions, feature.dimensions) for name, feature in merged.items() if feature.is_number
    )
    return {name: list(map(stored.index, wanted)) for name, stored, wanted in pairs if stored and stored != wanted}


def conformed(listed: SourceEpisodes, features: dict[str, Feature], tasks: Sequence[str]) -> SourceEpisodes:
    """`tasks` are the merged dataset's, if a column holds numbers of tasks."""
    numbers = [tasks.index(text) for text in listed.tasks] if task_columns(features) else []
    conform = Conform(joint_orders(listed.info.features, features), numbers)
    return apply_step(replace(listed, info=replace(listed.info, features=features)), conform)


@dataclass(frozen=True)
class Conform(Step):
    """`orders` are as `joint_orders` gives them, and `tasks` has the new number of each task."""

    name = "conform"
    orders: dict[str, list[int]]
    tasks: list[int] = field(default_factory=list)

    @property
    def is_needed_on_the_robot(self) -> bool:
        return bool(self.orders)

    def apply(self, episode: Episode, listed: SourceEpisodes) -> Episode:
        features = listed.info.features
        return replace(
            episode,
            content=_Conformed(episode.content, features, listed.info.fps, self.orders, self.tasks),
            features=features,
            summary=None if self.orders or self.tasks else episode.summary,
            recipes=episode.recipes_with(self.recipe),
        )

    def observation(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | {name: values[name][..., order] for name, order in self.orders.items() if name in values}

    def invert(self, values: dict[str, Array]) -> dict[str, Array]:
        return values | {
            name: values[name][..., np.argsort(order)] for name, order in self.orders.items() if name in values
        }


@dataclass(frozen=True)
class _Conformed(Wrapped):
    """Rows with the merged order of joints, and with one Arrow type for each feature, whoever wrote them."""

    features: dict[str, Feature]
    fps: Fraction
    orders: dict[str, list[int]]
    task_numbers: list[int]

    def rows(self, report: ReadReport) -> Iterator[Block]:
        in_table = (name for name, feature in self.features.items() if feature.dtype != "video")
        names, start = [name for name in in_table if name not in BOOKKEEPING], 0
        for block in self.inner.rows(report):
            frames = range(start, start := start + len(block["frame_index"]))
            columns = {
                name: block[name] if isinstance(block[name], list) else self._column(name, block[name])
                for name in names
            }
            yield columns | frame_numbers(frames, self.fps)

    def _column(self, name: str, column: "pa.Array | pa.ChunkedArray") -> "pa.Array | pa.ChunkedArray":
        feature = self.features[name]
        if feature.dtype == "image":
            cells = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
            return pa.StructArray.from_arrays(
                [cells.field("bytes").cast(pa.binary()), pa.nulls(len(cells), pa.string())], fields=list(IMAGE_TYPE)
            )
        if not feature.is_number:
            return column.cast(pa.string()) if feature.dtype == "string" else column
        values = to_numpy(column, feature.shape, name)[..., self.orders.get(name, slice(None))]
        if self.task_numbers and task_columns({name: feature}):
            if not ((values >= 0) & (values < len(self.task_numbers))).all():
                raise BadEpisodeError(f"'{name}' holds a task number that its dataset does not list. `drop` it")
            values = np.array(self.task_numbers)[values.astype(np.int64)]
        return feature_column(exact_cast(values, feature.dtype, name), feature)
