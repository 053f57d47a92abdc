"""Takes a policy's action back through the stages that made a dataset's, to the keys and units of the robot."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from robodata_pipelines.dataset.features import ACTION
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.pixels import Array
from robodata_pipelines.published.preparation import Stage


def restored_action(stages: Sequence[Stage], action: Any) -> dict[str, Array]:
    last = next(stage for stage in reversed(stages) if stage.columns)
    if not (shape := next((column.shape for column in last.columns if column.name == ACTION), None)):
        raise RobodataError("The dataset has no action to restore.")
    try:
        given = np.asarray(action, np.float64)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RobodataError(f"The action is no array of numbers ({error}).") from None
    if given.shape[-len(shape) :] != shape or not np.isfinite(given).all():
        raise RobodataError(f"An action has finite numbers in the shape {list(shape)}. This has {list(given.shape)}.")
    values = {ACTION: given.reshape(-1, *shape)}
    for stage in reversed(stages):
        values |= {name: values[name][..., np.argsort(order)] for name, order in stage.orders.items() if name in values}
        values = _sources(stage, values) if stage.columns else values
    recorded, lead = next(stage for stage in stages if stage.columns).sources, given.shape[: -len(shape)]
    return {
        key: _as_recorded(key, one, recorded[key][1]).reshape(*lead, *recorded[key][0]) for key, one in values.items()
    }


def _sources(stage: Stage, values: dict[str, Array]) -> dict[str, Array]:
    """Each array is (row, ...)."""
    keys: dict[str, Array] = {}
    if unknown := values.keys() - {column.name for column in stage.columns}:
        raise RobodataError(f"The action is made from {some(sorted(unknown))}, which no source key gives.")
    for column in (column for column in stage.columns if column.name in values):
        rows = column.change.undone(values[column.name], column.name) if column.change else values[column.name]
        flat, start = rows.reshape(len(rows), -1), 0
        for source in column.inputs:
            whole = keys.setdefault(source.key, np.full((len(rows), *(stage.sources[source.key][0] or (1,))), np.nan))
            index = source.index or slice(None)
            stop = start + math.prod(whole[..., index].shape[1:])
            whole[..., index], start = flat[:, start:stop].reshape(whole[..., index].shape), stop
    for key, whole in keys.items():
        if lost := np.flatnonzero(np.isnan(whole).reshape(-1, whole.shape[-1]).any(axis=0)).tolist():
            raise RobodataError(
                f"'{key}' cannot be restored, because the action leaves out its values {some(lost, 20)}. Take all of "
                "them into the action, or fill the key yourself."
            )
    return keys


def _as_recorded(key: str, values: Array, dtype: str) -> Array:
    if dtype.startswith("float"):
        return values.astype(dtype)
    if dtype == "bool":
        return values > 0.5
    # A cast would wrap around, and send the robot to the other end of its range.
    if ((rounded := np.rint(values)) < np.iinfo(dtype).min).any() or (rounded > np.iinfo(dtype).max).any():
        raise RobodataError(f"The action gives '{key}' a value outside the {dtype} that it was recorded as. Clip it.")
    return rounded.astype(dtype)
