"""Flat arrays that hold several episodes, told apart by flags, an index column or a set length: D4RL and the like."""

import itertools
import posixpath
import re

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, suggest
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.layouts.base import Arrays, Cut, OpenRecording, Split, below, main_group
from robodata_pipelines.recordings.model import Omission

_INDEX = re.compile(r"(episode|ep|traj|trajectory|demo)(s|_?(index|indices|idx|idxs|id|ids|num|number))?", re.I)
_STARTS = re.compile(r"(is_)?first|episode_starts?", re.IGNORECASE)
_ENDS = re.compile(r"is_last|episode_(terminals?|end|dones?)|end_of_episode", re.IGNORECASE)
_STEP = re.compile(r"(time_?)?steps?|(frame|step)(_?(index|idx|id))?", re.IGNORECASE)
_NOT_PER_STEP = Omission("it has no row for each step")


def split(recording: OpenRecording) -> Split | None:
    group = main_group(recording.tree)
    return split_arrays(recording, group, below(group, recording.tree.arrays))


def split_arrays(recording: OpenRecording, group: str, stored: Arrays) -> Split | None:
    settings = recording.settings
    arrays = {key: array for key, array in stored.items() if array.rows}
    if not arrays:
        return None
    total = roles.step_count({key: array.rows for key, array in arrays.items()})
    notices: list[str] = []
    if settings.episode_length:
        ends, how = set(range(settings.episode_length, total, settings.episode_length)), "at a set length"
    else:
        ends, how = _marked_ends(recording, arrays, total, notices)
    if not ends - {0, total}:
        return Split("one file an episode", [Cut("", group, stored)], notices=notices) if notices else None
    per_step = {}
    for key, array in arrays.items():
        has_last_observation = array.rows == total + 1 and roles.role(key) in ("observation", "extra")
        if array.rows == total or has_last_observation or abs(array.rows - total) <= settings.length_tolerance:
            per_step[key] = array
        elif roles.is_signal(key) or (len(array.shape) == 4 and array.rows > 1):
            raise BadEpisodeError(
                f"'{key}' has {array.rows} rows where the others have {total}, so its episodes cannot be told apart. "
                "Record it again, or `drop` it"
            )
    if longer := [key for key, array in per_step.items() if array.rows > total]:
        notices.append(f"{', '.join(longer)}: more rows than there are steps; the last are left out.")
    bounds = list(itertools.pairwise(sorted(ends | {0, total})))
    if total not in ends and not settings.episode_length and _is_blank(recording, per_step, bounds[-1][0]):
        notices.append(f"The last {total - bounds.pop()[0]} rows are all zero, as if preallocated, and are left out.")
    if single := sum(stop - start == 1 for start, stop in bounds):
        notices.append(
            f"Splitting {how} gives {single} episodes of one row. If those are no real episodes, choose other "
            "columns with `split_on`, or set `split_on: none`."
        )
    cuts = [Cut(str(number), group, per_step, span) for number, span in enumerate(bounds)]
    left_out = {posixpath.join(group, key): _NOT_PER_STEP for key in arrays if key not in per_step}
    return Split(f"flat arrays, split {how}", cuts, left_out, notices)


def _is_blank(recording: OpenRecording, arrays: Arrays, start: int) -> bool:
    keys = (key for key in arrays if roles.is_core(key) and not roles.outcome(key))
    signals = [arrays[key] for key in keys if arrays[key].row_bytes < 4096]
    return len(signals) > 1 and not any(recording.read(array)[start:].any() for array in signals)


def _marked_ends(recording: OpenRecording, arrays: Arrays, total: int, notices: list[str]) -> tuple[set[int], str]:
    numeric = {key: array for key, array in arrays.items() if array.rows == total and array.dtype.kind in "biuf"}
    columns = {key: array for key, array in numeric.items() if array.row_bytes == array.dtype.itemsize}
    if chosen := recording.split_columns:
        if unknown := [key for key in chosen if key not in columns]:
            hint = suggest(unknown[0], columns)
            raise BadEpisodeError(f"`split_on` names '{unknown[0]}', which is no column. {hint}")
        values = {key: recording.read(columns[key]).ravel() for key in chosen}
        ends = [chosen_ends(key, column) for key, column in values.items()]
        return set().union(*ends), f"on {', '.join(chosen)}"
    for key in columns:
        if _INDEX.fullmatch(posixpath.basename(key)):
            index = recording.read(columns[key]).ravel()
            if (index == np.floor(index)).all():
                return _changes(index), f"on {key}"
    if "observations/qpos" in arrays:
        return set(), ""  # ALOHA's recorders write one episode to a file, whatever flags were added to it.
    flags = {}
    for key in columns:
        if roles.outcome(key) in ("next.done", "next.truncated") or _STARTS.fullmatch(key) or _ENDS.fullmatch(key):
            flag = recording.read(columns[key]).ravel()
            if not _is_flag(flag):
                notices.append(f"'{key}' holds values other than 0 and 1, so it does not split episodes.")
            # A flag that stays set to the end says that one episode was finished early.
            elif flag.any() and not flag[flag.argmax() :].all():
                flags[key] = flag
    for key in (key for key in columns if not flags and (roles.is_clock(key) or _STEP.fullmatch(key))):
        if row := _restart(recording.read(columns[key]).ravel()):
            raise BadEpisodeError(
                f"'{key}' starts again at row {row}, so it may hold several episodes. Set `split_on: {key}` to split "
                "it there, or `split_on: none` if it is one episode"
            )
    return set().union(*(_flagged(key, flag) for key, flag in flags.items())), f"on {', '.join(flags)}"


def _restart(clock: Array) -> int:
    """The first row at which a rising clock or counter is back at its start, and rises again; or 0."""
    rises = clock[1:] > clock[:-1]
    rows = np.flatnonzero((clock[2:-1] <= clock[0]) & rises[:-2] & rises[2:]) + 2
    return int(rows[0]) if len(rows) and rises.mean() > 0.5 else 0


def chosen_ends(key: str, values: Array) -> set[int]:
    if _INDEX.fullmatch(key):
        return _changes(values)
    if _is_flag(values):
        return _flagged(key, values)
    # A counter or a clock that starts again.
    rises = values[1:] > values[:-1]
    return set((np.flatnonzero(~rises) + 1).tolist()) if rises.mean() > 0.5 else _changes(values)


def _is_flag(values: Array) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _flagged(key: str, flag: Array) -> set[int]:
    return set((np.flatnonzero(flag) + (0 if _STARTS.fullmatch(key) else 1)).tolist())


def _changes(index: Array) -> set[int]:
    return set((np.flatnonzero(index[1:] != index[:-1]) + 1).tolist())
