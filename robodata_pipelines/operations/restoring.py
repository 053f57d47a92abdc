"""Takes a policy's action back through the stages that made a dataset's, to the keys and units of the robot."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from robodata_pipelines.dataset.features import ACTION
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.manifest.preprocessing import Stage
from robodata_pipelines.pixels import Array
from robodata_pipelines.steps import step_of


def restored_action(stages: Sequence[Stage], action: Any) -> dict[str, Any]:
    last = next(stage for stage in reversed(stages) if stage.columns)
    shapes = {column.name: column.shape for column in last.columns}
    # openpi's name for it.
    feature = ACTION if ACTION in shapes else "actions"
    if not (shape := shapes.get(feature)):
        raise RobodataError("The dataset has no action to restore.")
    try:
        given = np.asarray(action, np.float64)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RobodataError(f"The action is no array of numbers ({error}).") from None
    if given.shape[-len(shape) :] != shape or not given.size:
        raise RobodataError(f"An action has the shape {list(shape)}. This has {list(given.shape)}.")
    if not np.isfinite(given).all():
        raise RobodataError("The action holds NaN or infinity, which no robot may be sent. Check the policy.")
    values = {feature: given.reshape(-1, *shape)}
    for stage in reversed(stages):
        if stage.columns:
            values = _sources(stage, values)
        elif step := step_of(stage):
            values = step.invert(values)
    first, lead = next(stage for stage in stages if stage.columns), given.shape[: -len(shape)]
    restored = {
        key: _as_recorded(key, rows, first.sources[key][1]).reshape(*lead, *first.sources[key][0])
        for key, rows in values.items()
    }
    return {
        key: dict(zip(first.joints[key], np.moveaxis(rows, -1, 0), strict=True)) if key in first.joints else rows
        for key, rows in restored.items()
    }


def _sources(stage: Stage, values: dict[str, Array]) -> dict[str, Array]:
    """Each array is (row, ...)."""
    keys: dict[str, Array] = {}
    if unknown := values.keys() - {column.name for column in stage.columns}:
        raise RobodataError(
            f"The action cannot be restored. It is made from {some(sorted(unknown))}, which no recorded array gives."
        )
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
    if dtype == "bool":
        return values > 0.5
    limits, values = (np.finfo(dtype), values) if dtype.startswith("float") else (np.iinfo(dtype), np.rint(values))
    # A cast would wrap around, and send the robot to the other end of its range.
    if (values < limits.min).any() or (values > limits.max).any():
        raise RobodataError(f"The action gives '{key}' a value outside the {dtype} that it was recorded as. Clip it.")
    return values.astype(dtype)
