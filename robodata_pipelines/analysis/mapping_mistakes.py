"""Warns of an observation that seems to be a copy of the action."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from robodata_pipelines.dataset.features import ACTION, Feature
from robodata_pipelines.dataset.tables import to_numpy
from robodata_pipelines.pixels import Array
from robodata_pipelines.remarks import Remark, about, warning

_MOST_ROWS, _WIDEST = 1000, 256


class ActionLeakCheck:
    """Watches an episode for a copy of the same step's action. A policy learns to echo it, and fails on the robot."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        shapes = {name: feature.shape for name, feature in features.items() if feature.is_number}
        small = [name for name in shapes if math.prod(shapes[name]) <= _WIDEST]
        names = [name for name in small if ACTION in small and (name == ACTION or name.startswith("observation."))]
        self._shapes = {name: shapes[name] for name in names}
        self._blocks: dict[str, list[Array]] = defaultdict(list)

    def watch(self, block: Mapping[str, Any]) -> None:
        for name, shape in self._shapes.items():
            if room := _MOST_ROWS - sum(map(len, self._blocks[name])):
                self._blocks[name].append(to_numpy(block[name][:room], shape, name).reshape(-1, math.prod(shape)))

    def remarks(self) -> Iterator[Remark]:
        """Where one holds all the other's values that change, in any order. A joint at rest proves nothing."""
        moving = {name: _moving(np.concatenate(blocks)) for name, blocks in self._blocks.items()}
        action = moving.pop(ACTION, set())
        for name, values in moving.items():
            if values and action and (values <= action or action <= values):
                text = (
                    "equals the action of the same step, so a policy can copy it in place of learning. `rename` or "
                    "`drop` it, or set `action_from_next_state: true` if the action is only the measured state."
                )
                yield about(name, warning("echo", text, features=[name]))


def _moving(rows: Array) -> set[bytes]:
    with np.errstate(over="ignore"):
        joints = rows.T.astype(np.float32)
    return {joint.tobytes() for joint in joints[(joints[:, 1:] != joints[:, :-1]).any(axis=1) & (len(rows) > 2)]}
