"""Statistics of relative actions: each whole chunk of actions within an episode, minus the state at its start."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from robodata_pipelines.dataset.features import ACTION, STATE
from robodata_pipelines.dataset.metadata import STATS, Info
from robodata_pipelines.dataset.metadata_repair import RepairedDataset
from robodata_pipelines.dataset.number_stats import BATCH_VALUES
from robodata_pipelines.dataset.reader import Dataset, Rows, read_feature
from robodata_pipelines.errors import RobodataError, some, suggest
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.arms import joint_words
from robodata_pipelines.recordings.mapping import evidence
from robodata_pipelines.recordings.units import TO_RADIANS
from robodata_pipelines.settings.sections import RelativeActions
from robodata_pipelines.storage.location import Location

_OR_ABSOLUTE = "Or set `stats: {relative_actions: false}`."


def relative_joints(info: Info, options: RelativeActions) -> Array:
    """For each value of the action: whether the state's value at the same place is subtracted, as lerobot does."""
    action, state = (info.features.get(name) for name in (ACTION, STATE))
    if not (action and state and action.is_number and state.is_number and len(action.shape) == len(state.shape) == 1):
        raise RobodataError(
            f"Relative actions need '{ACTION}' and '{STATE}' as vectors. Define them under `features`, "
            "or set `stats: {relative_actions: false}`."
        )
    if action.relative_to:
        raise RobodataError(
            f"'{ACTION}' is stored as a difference already, so a trainer must not subtract the state from it. Build "
            f"without `relative_to`. {_OR_ABSOLUTE}"
        )
    names, words = action.joined_names, options.absolute
    mask = np.array([not any(word in name.lower() for word in words) for name in names] or [True] * action.shape[0])
    for word in () if options.absolute == RelativeActions.model_fields["absolute"].default else words:
        if not any(word in name.lower() for name in names):
            raise RobodataError(f"`absolute` names '{word}', which is in no name of the action. {suggest(word, names)}")
    # Only groups on both sides can tell a left arm's joints from a right one's of the same names.
    are_grouped = names != action.dimensions and state.joined_names != state.dimensions
    sides = (action.dimensions, state.dimensions) if are_grouped else (names, state.joined_names)
    pairs = zip(*sides, mask, strict=False)
    if state.shape[0] < action.shape[0] or any(
        is_relative and joint_words(a) != joint_words(b) for a, b, is_relative in pairs
    ):
        listed = [list(side.dimensions) or f"{side.shape[0]} values without names" for side in (action, state)]
        raise RobodataError(
            f"The action and the state cannot be paired value by value, so there are no relative actions. The action "
            f"has {listed[0]}, and the state has {listed[1]}. Give the state the action's joints first, with `from` "
            "or `names` under `features`."
        )
    return mask


def _check_values(action: Array, state: Array, mask: Array, info: Info) -> None:
    """Refuses an episode which shows that the state's values are of other joints, or in another unit."""
    action, state = (rows[: evidence.MOST_ROWS].astype(np.float64) for rows in (action, state))
    features, pairs = (
        [info.features[name] for name in (ACTION, STATE)],
        {at: at for at in np.flatnonzero(mask).tolist()},
    )
    is_named = all(feature.joined_names for feature in features)
    if (
        not is_named
        and state.shape[1] <= evidence.MOST_JOINTS
        and (wrong := evidence.out_of_order(action, state, pairs))
    ):
        found = evidence.followers(action, state)
        shown = some((f"the state's value {found[place]} follows the action's value {place}" for place in wrong), 3)
        raise RobodataError(
            f"The action's joints are in another order than the state's, so there are no relative actions: {shown}. "
            f"Convert with `from` under `features` to order them, or give both `names` to accept it. {_OR_ABSOLUTE}"
        )
    units = [feature.unit for feature in features]
    if not (units[0] and units[0] == units[1]) and (name := evidence.in_degrees(action, state, pairs)):
        raise RobodataError(
            f"'{name}' is in degrees and the other in radians, so there are no relative actions. Convert again: under "
            f"`features`, {TO_RADIANS}, and the same `unit` for both accepts them. {_OR_ABSOLUTE}"
        )


def check_relative(info: Info, options: RelativeActions, lengths: Sequence[int]) -> None:
    """Refuses joints that cannot be paired, and a chunk that no episode holds."""
    relative_joints(info, options)
    if (size := options.chunk_size) > (longest := max(lengths)):
        fault = f"No episode holds a chunk of {size} actions: the longest has {longest}."
        raise RobodataError(f"{fault} Lower `chunk_size`.")


def rows_of(lengths: Sequence[int], chunk_size: int) -> Array:
    """For each episode: how many relative actions its chunks hold."""
    return np.asarray(np.maximum(0, np.asarray(lengths, np.int64) - chunk_size + 1) * chunk_size)


def _paired(read: Callable[[str], Iterator[Array]], lengths: Sequence[int], size: int) -> Iterator[tuple[Array, Array]]:
    """For each episode that holds a chunk: its actions and its states."""
    actions, states = Rows(read(ACTION)), Rows(read(STATE))
    for length in lengths:
        action, state = actions.take_joined(length), states.take_joined(length)
        if length >= size:
            floats = np.result_type(action, state, np.float32)
            yield action.astype(floats), state.astype(floats)


def _at_starts(state: Array, action: Array, size: int) -> Array:
    """The action's joints, at the start of each chunk."""
    return state[: len(state) - size + 1, : action.shape[1]]


def relative_actions(
    read: Callable[[str], Iterator[Array]], lengths: Sequence[int], info: Info, options: RelativeActions
) -> Iterator[Array]:
    """In blocks whose size does not follow the chunk's. `read` gives the blocks of a feature."""
    mask = relative_joints(info, options)
    for action, states in _paired(read, lengths, options.chunk_size):
        _check_values(action, states, mask, info)
        state = _at_starts(states, action, options.chunk_size)
        by_step = sliding_window_view(action, len(state), axis=0).swapaxes(1, 2)
        steps = max(1, BATCH_VALUES // 4 // state.size)
        for step in range(0, options.chunk_size, steps):
            yield (by_step[step : step + steps] - np.where(mask, state, 0)).reshape(-1, len(mask))


def relative_in(dataset: Dataset, manifest: ManifestRoot | None) -> RelativeActions | None:
    """What the action's statistics in stats.json are of. lerobot does not say, but their count gives it away."""
    lengths, stored = [episode.length for episode in dataset.episodes], (dataset.stored_stats or {}).get(ACTION, {})
    count = next(iter(np.ravel(stored.get("count", []))), None)
    recorded = manifest.relative_actions if manifest else None
    written = manifest and manifest.files.get(STATS)
    if (recorded and count is None) or (stored and written and written.checksum == (dataset.root / STATS).checksum()):
        return recorded
    if count in (None, dataset.frames) or "mean" not in stored or STATE not in dataset.info.features:
        return None
    longest_first = np.sort(lengths)[::-1]
    sizes = np.arange(1, longest_first[0] + 1)
    holding = np.searchsorted(-longest_first, -sizes, side="right")
    counts = (np.cumsum(longest_first)[holding - 1] - holding * (sizes - 1)) * sizes
    matches = (_matching(dataset, int(size), np.ravel(stored["mean"])) for size in sizes[counts == count])
    return min(filter(None, matches), key=lambda match: match[0], default=(0, None))[1]


def has_other_joints(root: Location, info: Info, options: RelativeActions) -> bool:
    """Whether stats.json takes other joints for relative than it should, as it did while groups counted as no names."""
    action = info.features.get(ACTION)
    if not action or not action.dimensions or action.names == list(action.dimensions):
        return False
    dataset = RepairedDataset(root, needs_videos=False)
    mean = np.ravel((dataset.stored_stats or {}).get(ACTION, {}).get("mean", []))
    if mean.shape != action.shape:
        return False
    as_absolute, as_relative = _errors(dataset, options.chunk_size, mean)
    return bool((np.where(relative_joints(info, options), 1, -1) * (as_relative - as_absolute) > 1e-5).any())


def _errors(dataset: Dataset, size: int, mean: Array) -> Array:
    """How far each joint's stored mean is from that of its absolute chunks, and from that of its relative ones."""
    features = dataset.info.features
    lengths, runs = [episode.length for episode in dataset.episodes], dataset.runs()
    sums, scale = np.zeros((2, len(mean))), np.full(len(mean), 1e-9)
    for actions, all_states in _paired(lambda name: read_feature(runs, name, features[name]), lengths, size):
        states = _at_starts(all_states, actions, size)
        sums += np.convolve(np.ones(len(states)), np.ones(size)) @ actions, size * states.sum(axis=0, dtype=np.float64)
        scale = np.maximum(scale, np.abs(actions).max(axis=0))
    return np.asarray(np.abs(np.array([sums[0], sums[0] - sums[1]]) / rows_of(lengths, size).sum() - mean) / scale)


def _matching(dataset: Dataset, size: int, mean: Array) -> tuple[float, RelativeActions] | None:
    """If each joint's stored mean is that of its relative or its absolute chunks: the error, and those options."""
    action, state = (dataset.info.features[name] for name in (ACTION, STATE))
    if len(action.shape) != 1 or mean.shape != action.shape or (state.shape or (1,)) < action.shape:
        return None
    errors, names = _errors(dataset, size, mean), action.joined_names
    if errors.min(axis=0).max() > 1e-3:
        return None
    default = np.array(["gripper" in name.lower() for name in names] or [False] * len(mean))
    if (np.where(default, errors[0], errors[1]) <= errors.min(axis=0) + 1e-6).all():
        return float(errors.min(axis=0).sum()), RelativeActions(chunk_size=size)
    absolute = tuple(name for name, is_so in zip(names, errors[0] < errors[1], strict=False) if is_so)
    return float(errors.min(axis=0).sum()), RelativeActions(chunk_size=size, absolute=absolute)
