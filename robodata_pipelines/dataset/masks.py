"""The columns that say which values of a feature are real, and which a merge has filled in."""

from collections.abc import Iterator, Mapping

import numpy as np

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.reader import Rows, RowSpans, read_feature
from robodata_pipelines.pixels import Array

_FLAG = "is_mask"
"""A mask says so itself, so that another writer's column of the same name is not taken for one."""


def mask_name(feature: str) -> str:
    return f"mask.{feature}"


def mask_for(feature: Feature) -> Feature:
    """A vector has a flag for each joint. Anything else has one."""
    if feature.is_number and len(feature.shape) == 1:
        return Feature("bool", feature.shape, list(feature.dimensions) or None, other={_FLAG: True})
    return Feature("bool", (1,), other={_FLAG: True})


def is_mask(feature: Feature) -> bool:
    return bool(feature.other.get(_FLAG))


def masks_among(features: Mapping[str, Feature]) -> dict[str, str]:
    """By feature: the name of its mask."""
    return {name: mask for name in features if (mask := mask_name(name)) in features and is_mask(features[mask])}


def real_values(runs: RowSpans, name: str, features: Mapping[str, Feature], blocks: Iterator[Array]) -> Iterator[Array]:
    """The blocks of a masked feature in floats, with NaN for what is filled."""
    flags = Rows(read_feature(runs, mask_name(name), features[mask_name(name)]))
    for block in blocks:
        is_real = flags.take_joined(len(block)).reshape(len(block), *[1] * (block.ndim - 2), -1)
        yield np.where(is_real, block.astype(np.float32 if block.dtype == np.float32 else np.float64), np.nan)
