"""Gives a source's rows the form that all members of a merge, or all files of an export, share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.features import BOOKKEEPING, Feature, task_columns
from robodata_pipelines.dataset.tables import IMAGE_TYPE, feature_column, frame_numbers, to_numpy
from robodata_pipelines.engine.offer import Block, Offer, Trace, Wrapped
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.manifest.preparation import Stage, followed_by
from robodata_pipelines.manifest.records import TABLE
from robodata_pipelines.recipes import recipe, step
from robodata_pipelines.recordings.mapping.columns import exact_cast


def joint_orders(own: Mapping[str, Feature], merged: Mapping[str, Feature]) -> dict[str, list[int]]:
    """For each feature whose joints are in another order: where each of the merged ones lies in the member's."""
    pairs = ((name, own[name].dimensions, one.dimensions) for name, one in merged.items() if one.is_number)
    return {name: list(map(mine.index, wanted)) for name, mine, wanted in pairs if mine and mine != wanted}


def conformed(offer: Offer, features: dict[str, Feature], tasks: Sequence[str]) -> Offer:
    """`tasks` are the merged dataset's, if a column holds numbers of tasks."""
    orders = joint_orders(offer.info.features, features)
    numbers = [tasks.index(text) for text in offer.tasks] if task_columns(features) else []
    table = cache(lambda base: recipe(base, step("conform", 1, None, orders=orders, tasks=numbers)))
    episodes = [
        replace(
            one,
            content=_Conformed(one.content, features, offer.info.fps, orders, numbers),
            features=features,
            traits=None if orders or numbers else one.traits,
            recipes=one.recipes | {TABLE: table(one.recipes[TABLE])},
        )
        for one in offer.episodes
    ]
    chains = followed_by(offer.chains, Stage(orders=orders)) if orders else offer.chains
    return replace(offer, info=replace(offer.info, features=features), episodes=episodes, chains=chains)


@dataclass(frozen=True)
class _Conformed(Wrapped):
    """Rows with the merged order of joints, and with one Arrow type for each feature, whoever wrote them."""

    features: dict[str, Feature]
    fps: Fraction
    orders: dict[str, list[int]]
    task_numbers: list[int]

    def rows(self, trace: Trace) -> Iterator[Block]:
        start, names = (
            0,
            [name for name, one in self.features.items() if one.dtype != "video" and name not in BOOKKEEPING],
        )
        for block in self.inner.rows(trace):
            frames = range(start, start := start + len(block["frame_index"]))
            own = {
                name: block[name] if isinstance(block[name], list) else self._column(name, block[name])
                for name in names
            }
            yield own | frame_numbers(frames, self.fps)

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
