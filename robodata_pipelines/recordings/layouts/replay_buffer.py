"""Replay buffers: `data/<key>` holds all episodes end to end, and `meta/episode_ends` says where each stops."""

import posixpath
import re
from dataclasses import replace

from robodata_pipelines.errors import BadEpisodeError, some
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats import stem
from robodata_pipelines.recordings.formats.container import MAX_OBJECTS, Stored, Tree
from robodata_pipelines.recordings.layouts.base import Cut, OpenRecording, Split, below
from robodata_pipelines.recordings.layouts.episode_or_part import is_episode_name


def split(recording: OpenRecording) -> Split | None:
    tree = recording.tree
    paths = [path for path in tree.arrays if posixpath.basename(path) == "episode_ends"]
    if not paths:
        if "meta" in tree.attrs and "data" in tree.attrs and _looks_interrupted(recording):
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
        raise BadEpisodeError(
            f"it lists {len(ends)} episodes in '{paths[0]}', but has no arrays under 'data'. Copy the whole buffer"
        )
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
            notices.append(
                "Its arrays differ in length. Unless an episode is being appended, check that their rows line up."
            )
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
    """The group of each replay buffer. Buffers that lie inside each other count as one, which `split` refuses."""
    ends = (path for path in tree.arrays if posixpath.basename(path) == "episode_ends")
    roots = sorted({re.sub(r"(^|/)meta$", "", posixpath.dirname(path)) for path in ends})
    return roots[:1] if "" in roots else roots


def refuse_without_ends(recording: OpenRecording, group: str) -> None:
    """For what would be taken as one episode: a buffer that has lost `meta/` must not pass for a long one."""
    name = stem(posixpath.basename(recording.name))
    is_numbered = is_episode_name(name) or name.isdigit()
    is_buffer = (recording.format.is_usually_buffer or re.search("buffer|replay", name, re.I)) and not is_numbered
    if group == "data" and is_buffer and not (recording.is_one_episode or recording.settings.episode_length):
        raise BadEpisodeError(
            "it looks like a replay buffer without 'meta/episode_ends'. Restore that array, or set `split_on: none` "
            "if it is one episode"
        )


def _looks_interrupted(recording: OpenRecording) -> bool:
    """A recorder moves `episode_ends` away to rechunk it. The data must not pass for one long episode then."""
    meta = below("meta", recording.tree.arrays)
    groups = [path for path in below("data", recording.tree.attrs) if f"data/{path}" not in recording.tree.arrays]
    return not groups and set(meta) <= {"_temp"} and ("_temp" in meta or not recording.tree.attrs["meta"])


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
        if exact and (faster or one_more_each) and not (is_picture or roles.is_signal(key)):
            optional.append(key)
        elif exact and (faster or one_more_each):
            raise BadEpisodeError(
                f"'{key}' has {array.rows} rows and '{exact[0]}' has {total}, so they cannot be paired step by step. "
                "Store one row a step in every array, or `drop` this one"
            )
    return optional
