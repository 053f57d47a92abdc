"""Layouts in which each array holds all episodes end to end: replay buffers, and flat arrays."""

import itertools
import posixpath
import re
from dataclasses import replace

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, some, suggest
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats import stem
from robodata_pipelines.recordings.formats.container import MAX_OBJECTS, Stored, Tree
from robodata_pipelines.recordings.layouts.base import Arrays, Cut, OpenRecording, Split, below, main_group
from robodata_pipelines.recordings.model import NOT_PER_STEP
from robodata_pipelines.recordings.roles import is_episode_name

_INDEX = re.compile(r"(episode|ep|traj|trajectory|demo)(s|_?(index|indices|idx|idxs|id|ids|num|number))?", re.I)
_STARTS = re.compile(r"(is_)?first|episode_starts?", re.IGNORECASE)
_ENDS = re.compile(r"is_last|episode_(terminals?|end|dones?)|end_of_episode", re.IGNORECASE)
_STEP = re.compile(r"(time_?)?steps?|(frame|step)(_?(index|idx|id))?", re.IGNORECASE)


def split_buffer(recording: OpenRecording) -> Split | None:
    """`data/<key>` holds the rows, and `meta/episode_ends` says where each episode stops."""
    tree = recording.tree
    paths = [path for path in tree.arrays if posixpath.basename(path) == "episode_ends"]
    if not paths:
        # A recorder moves `episode_ends` away to rechunk it. The data must not pass for one long episode then.
        meta = below("meta", tree.arrays)
        is_moved = "meta" in tree.attrs and (set(meta) == {"_temp"} or not (meta or tree.attrs["meta"]))
        if is_moved and "data" in tree.attrs and all(f"data/{key}" in tree.arrays for key in below("data", tree.attrs)):
            refuse_without_ends(replace(recording, name="buffer"), "data")
        return None
    if len(paths) > 1:
        raise BadEpisodeError(f"it holds several replay buffers ({some(paths)}). Store each on its own")
    ends = _read_ends(recording, tree.arrays[paths[0]])
    (root,) = roots_of(tree)
    group = posixpath.join(root, "data") if below(posixpath.join(root, "data"), tree.arrays) else root
    arrays = {key: array for key, array in below(group, tree.arrays).items() if array.shape}
    arrays = {key: array for key, array in arrays.items() if key != "episode_ends" and not key.startswith("meta/")}
    if ends and not arrays:
        cause = f"it lists {len(ends)} episodes in '{paths[0]}', but has no arrays under 'data'"
        raise BadEpisodeError(f"{cause}. Copy the whole buffer")
    total = max(ends, default=0)
    arrays = {key: array for key, array in arrays.items() if not len(ends) == array.rows < total or roles.is_core(key)}
    inside = {id(array) for array in arrays.values()}
    beside = {key: array for key, array in below(root, tree.arrays).items() if id(array) not in inside}
    beside = {key: array for key, array in beside.items() if key not in paths}
    arrays |= {key: array for key, array in beside.items() if len(ends) < total == array.rows and key not in arrays}
    for key in _out_of_step(arrays, ends):
        del arrays[key]
    notices = []
    if longer := [f"'{key}' ({array.rows - total})" for key, array in arrays.items() if array.rows > total]:
        notices.append(f"Rows after the last episode end belong to no episode, and are left out: {some(longer)}.")
        if len({array.rows for array in arrays.values()}) > 1:
            remedy = "Unless an episode is being appended, check that their rows line up."
            notices.append(f"Its arrays differ in length. {remedy}")
    most = max((array.rows for array in arrays.values()), default=0)
    cuts, start = [], 0
    for number, end in enumerate(ends):
        problem = ""
        if end <= start:
            problem = f"'episode_ends' gives it no rows ({start} to {end}). Mend the buffer, or `exclude` it"
        elif end > most:
            problem = f"'episode_ends' ends it at row {end}, but the data ends at row {most}. Record it again"
        elif number and ends[number - 1] < start:
            problem = "'episode_ends' runs backwards before it, so its start is unknown. Mend the buffer"
        cuts.append(Cut(str(number), group, arrays, (start, max(start, end)), problem))
        start = max(start, end)
    return Split("replay buffer", cuts, notices=notices, has_side_videos=True)


def roots_of(tree: Tree) -> list[str]:
    """The group of each replay buffer. Buffers that lie inside each other count as one, which is refused."""
    ends = (path for path in tree.arrays if posixpath.basename(path) == "episode_ends")
    roots = sorted({re.sub(r"(^|/)meta$", "", posixpath.dirname(path)) for path in ends})
    return roots[:1] if "" in roots else roots


def refuse_without_ends(recording: OpenRecording, group: str) -> None:
    """For what would be taken as one episode: a buffer that has lost `meta/` must not pass for a long one."""
    name = stem(posixpath.basename(recording.name))
    is_numbered = is_episode_name(name) or name.isdigit()
    is_buffer = (recording.format.is_usually_buffer or re.search("buffer|replay", name, re.I)) and not is_numbered
    if group == "data" and is_buffer and not (recording.is_one_episode or recording.settings.episode_length):
        remedy = "Restore that array, or set `split_on: none` if it is one episode"
        raise BadEpisodeError(f"it looks like a replay buffer without 'meta/episode_ends'. {remedy}")


def _read_ends(recording: OpenRecording, stored: Stored) -> list[int]:
    if stored.rows > MAX_OBJECTS or stored.dtype.kind not in "iuf" or stored.row_bytes > 8:
        raise BadEpisodeError(f"'{stored.path}' must be a list of at most {MAX_OBJECTS:,} whole numbers. Mend it")
    ends = recording.read(stored).ravel().tolist()
    if not all(float(end).is_integer() for end in ends):
        raise BadEpisodeError(f"'{stored.path}' holds numbers that are not whole. Mend it")
    return [int(end) for end in ends]


def _out_of_step(arrays: dict[str, Stored], ends: list[int]) -> list[str]:
    """Extra rows are normal while a take is appended. These patterns of them mean that rows do not line up."""
    if not ends or ends[-1] < 1:
        return []
    total, optional = ends[-1], []
    exact = [key for key, array in arrays.items() if array.rows == total]
    only_results_fit = all(roles.role(key) in ("action", "outcome") for key in exact)
    for key, array in arrays.items():
        is_picture = len(array.shape) == 4
        faster = array.rows > total and array.rows % total == 0 and (is_picture or len(ends) > 1)
        one_more_each = len(ends) > 1 and array.rows == total + len(ends) and (is_picture or only_results_fit)
        if exact and (faster or one_more_each) and not (is_picture or roles.holds_signal(key, array.dtype.name)):
            optional.append(key)
        elif exact and (faster or one_more_each):
            cause = f"'{key}' has {array.rows} rows and '{exact[0]}' has {total}, so they cannot be paired step by step"
            raise BadEpisodeError(f"{cause}. Store one row a step in every array, or `drop` this one")
    return optional


def split_flat(recording: OpenRecording) -> Split | None:
    """By flags, an index column or a set length: D4RL and the like."""
    group = main_group(recording.tree)
    return split_arrays(recording, group, below(group, recording.tree.arrays))


def split_arrays(recording: OpenRecording, group: str, stored: Arrays) -> Split | None:
    settings = recording.settings
    arrays = {key: array for key, array in stored.items() if array.rows}
    if not arrays or (settings.events and not (recording.split_columns or settings.episode_length)):
        return None
    rows = {key: array.rows for key, array in arrays.items() if not roles.is_clock_or_counter(key, array.dtype.name)}
    total = roles.step_count(rows or {key: array.rows for key, array in arrays.items()})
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
        elif roles.holds_signal(key, array.dtype.name) or (len(array.shape) == 4 and array.rows > 1):
            cause = f"'{key}' has {array.rows} rows where the others have {total}, so its episodes cannot be told apart"
            raise BadEpisodeError(f"{cause}. Record it again, or `drop` it")
    if longer := [key for key, array in per_step.items() if array.rows > total]:
        notices.append(f"{', '.join(longer)}: more rows than there are steps; the last are left out.")
    bounds = list(itertools.pairwise(sorted(ends | {0, total})))
    core = (array for key, array in per_step.items() if roles.is_core_signal(key))
    signals = [array for array in core if array.row_bytes < 4096]
    may_be_padded = total not in ends and not settings.episode_length and len(signals) > 1
    if may_be_padded and not any(recording.read(array)[bounds[-1][0] :].any() for array in signals):
        notices.append(f"The last {total - bounds.pop()[0]} rows are all zero, as if preallocated, and are left out.")
    if single := sum(stop - start == 1 for start, stop in bounds):
        remedy = "If those are no real episodes, choose other columns with `split_on`, or set `split_on: none`."
        notices.append(f"Splitting {how} gives {single} episodes of one row. {remedy}")
    cuts = [Cut(str(number), group, per_step, span) for number, span in enumerate(bounds)]
    left_out = {posixpath.join(group, key): NOT_PER_STEP for key in arrays if key not in per_step}
    return Split(f"flat arrays, split {how}", cuts, left_out, notices)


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
            remedy = f"Set `split_on: {key}` to split it there, or `split_on: none` if it is one episode"
            raise BadEpisodeError(f"'{key}' starts again at row {row}, so it may hold several episodes. {remedy}")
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
    is_start, edges = _STARTS.fullmatch(key), np.diff(flag != 0, prepend=False, append=False).nonzero()[0]
    if np.count_nonzero(flag) <= len(edges):
        return set((np.flatnonzero(flag) + (0 if is_start else 1)).tolist())
    # It mostly stays set for several rows. A `done` then still ends one episode, but a pedal marks a whole one.
    if is_start or _ENDS.fullmatch(key) or roles.outcome(key):
        return set(edges[0 if is_start else 1 :: 2].tolist())
    cause = f"'{key}' stays set like a pedal, and `split_on` would end an episode at each such row"
    raise BadEpisodeError(
        f"{cause}. To take each time that it is held as an episode, set `episodes: {{while: {key}}}` in its place"
    )


def _changes(index: Array) -> set[int]:
    return set((np.flatnonzero(index[1:] != index[:-1]) + 1).tolist())
