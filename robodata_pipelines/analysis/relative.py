"""Statistics of relative actions: each whole chunk of actions within an episode, minus the state at its start."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from robodata_pipelines.dataset import table_stats
from robodata_pipelines.dataset.features import ACTION, STATE
from robodata_pipelines.dataset.metadata import STATS, Info
from robodata_pipelines.dataset.reader import Dataset, Rows, read_feature
from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.manifest.records import ManifestRoot
from robodata_pipelines.pixels import Array
from robodata_pipelines.settings.options import RelativeActions
from robodata_pipelines.storage.location import Location

_ROLE_WORDS = re.compile(
    r"q?pos(itions?)?|targets?|goal|cmd|commands?|desired|actions?|states?|leader|follower|joints?"
)
"""They say which side a value comes from, and not which joint it is."""


def relative_joints(info: Info, options: RelativeActions) -> Array:
    """For each value of the action: whether the state's value at the same place is subtracted, as lerobot does."""
    action, state = (info.features.get(name) for name in (ACTION, STATE))
    if not (action and state and action.is_number and state.is_number and len(action.shape) == len(state.shape) == 1):
        raise RobodataError(
            f"Relative actions need '{ACTION}' and '{STATE}' as vectors. Define them under `features`, "
            "or set `stats: {relative_actions: false}`."
        )
    names, words = action.dimensions, options.absolute
    mask = np.array([not any(word in name.lower() for word in words) for name in names] or [True] * action.shape[0])
    for word in () if options.absolute == RelativeActions.model_fields["absolute"].default else words:
        if not any(word in name.lower() for name in names):
            raise RobodataError(f"`absolute` names '{word}', which is in no name of the action. {suggest(word, names)}")
    pairs = zip(names, state.dimensions, mask, strict=False)
    if state.shape[0] < action.shape[0] or any(is_relative and _joint(a) != _joint(b) for a, b, is_relative in pairs):
        listed = [list(one.dimensions) or f"{one.shape[0]} values without names" for one in (action, state)]
        raise RobodataError(
            f"The action and the state cannot be paired value by value, so there are no relative actions. The action "
            f"has {listed[0]}, and the state has {listed[1]}. Give the state the action's joints first, with `from` "
            "or `names` under `features`."
        )
    return mask


def _joint(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W\d_]+|\d+", name.lower()) if not _ROLE_WORDS.fullmatch(word)]


def rows_of(lengths: list[int], chunk_size: int) -> list[int]:
    """For each episode: how many relative actions its chunks hold."""
    return [max(0, length - chunk_size + 1) * chunk_size for length in lengths]


@dataclass(frozen=True)
class RelativeTask:
    """Measures the relative actions, of which it holds only one episode's worth at a time."""

    info: Info
    runs: list[tuple[Location, int, int]]
    lengths: list[int]
    options: RelativeActions

    @property
    def subject(self) -> str:
        return "the relative actions"

    def episodes(self) -> Iterator[tuple[Array, Array]]:
        """The action and the paired state of each episode that holds a chunk."""
        features = self.info.features
        with (
            closing(read_feature(self.runs, ACTION, features[ACTION])) as actions,
            closing(read_feature(self.runs, STATE, features[STATE])) as states,
        ):
            streams = Rows(actions), Rows(states)
            for length in self.lengths:
                action, state = (np.concatenate(list(rows.take(length))) for rows in streams)
                if length >= self.options.chunk_size:
                    floats = np.result_type(action, state, np.float32)
                    yield (
                        action.astype(floats),
                        state[: length - self.options.chunk_size + 1, : action.shape[1]].astype(floats),
                    )

    def __call__(self) -> table_stats.FeatureStats:
        size, mask = self.options.chunk_size, relative_joints(self.info, self.options)
        if not (counts := [count for count in rows_of(self.lengths, size) if count]):
            raise RobodataError(
                f"No episode holds a chunk of {size} actions: the longest has {max(self.lengths)}. Lower `chunk_size`."
            )
        blocks = (
            action[step : step + len(state)] - np.where(mask, state, 0)
            for action, state in self.episodes()
            for step in range(size)
        )
        return table_stats.measure(blocks, (len(mask),), counts, "exact")


def relative_in(dataset: Dataset, manifest: ManifestRoot | None) -> RelativeActions | None:
    """What the action's statistics in stats.json are of. lerobot does not note that, but their count gives it away."""
    lengths, stored = [episode.length for episode in dataset.episodes], (dataset.stored_stats or {}).get(ACTION, {})
    count = next(iter(np.ravel(stored.get("count", []))), None)
    noted = manifest.relative_actions if manifest else None
    sealed = manifest and manifest.files.get(STATS)
    if noted and (count is None or (sealed and sealed.checksum == (dataset.root / STATS).checksum())):
        return noted
    if count in (None, dataset.frames) or "mean" not in stored or STATE not in dataset.info.features:
        return None
    longest_first = np.sort(lengths)[::-1]
    sizes = np.arange(1, longest_first[0] + 1)
    holding = np.searchsorted(-longest_first, -sizes, side="right")
    counts = (np.cumsum(longest_first)[holding - 1] - holding * (sizes - 1)) * sizes
    found = (_matching(dataset, int(size), np.ravel(stored["mean"])) for size in sizes[counts == count])
    return min(filter(None, found), key=lambda one: one[0], default=(0, None))[1]


def _matching(dataset: Dataset, size: int, mean: Array) -> tuple[float, RelativeActions] | None:
    """If each joint's stored mean is that of its relative or its absolute chunks: the error, and those options."""
    action, state = (dataset.info.features[name] for name in (ACTION, STATE))
    if len(action.shape) != 1 or mean.shape != action.shape or (state.shape or (1,)) < action.shape:
        return None
    lengths = [episode.length for episode in dataset.episodes]
    sums, scale = np.zeros((2, len(mean))), np.full(len(mean), 1e-9)
    for actions, states in RelativeTask(
        dataset.info, dataset.runs(), lengths, RelativeActions(chunk_size=size)
    ).episodes():
        sums += np.convolve(np.ones(len(states)), np.ones(size)) @ actions, size * states.sum(axis=0, dtype=np.float64)
        scale = np.maximum(scale, np.abs(actions).max(axis=0))
    errors = np.abs(np.array([sums[0], sums[0] - sums[1]]) / sum(rows_of(lengths, size)) - mean) / scale
    if errors.min(axis=0).max() > 1e-3:
        return None
    default = np.array(["gripper" in name.lower() for name in action.dimensions] or [False] * len(mean))
    if (np.where(default, errors[0], errors[1]) <= errors.min(axis=0) + 1e-6).all():
        return float(errors.min(axis=0).sum()), RelativeActions(chunk_size=size)
    absolute = tuple(name for name, is_so in zip(action.dimensions, errors[0] < errors[1], strict=False) if is_so)
    return float(errors.min(axis=0).sum()), RelativeActions(chunk_size=size, absolute=absolute)
