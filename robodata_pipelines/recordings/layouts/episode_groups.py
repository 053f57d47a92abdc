"""One group an episode, under any prefix: robomimic, LIBERO, Isaac Lab, ManiSkill, Minari and home-made files."""

import posixpath
import re
from collections import defaultdict

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.container import Stored
from robodata_pipelines.recordings.discovery import natural
from robodata_pipelines.recordings.layouts.base import Cut, Opened, Split

Arrays = dict[str, Stored]
_NUMBERED = re.compile(r"(.*?)[\s_-]*\d+")
_EPISODE = re.compile(
    r".*(demo|demonstration|traj|trajectory|episode|rollout|trial)|ep|run|take|seq|sequence|try", re.I
)
_STEP = re.compile(r"(time_?)?step|frame|t", re.IGNORECASE)
_PART = re.compile(
    r"cam|robot|arm|sensor|agent|hand|finger|joint|leg|grip|view|imu|obj|left|right|_index|leader|follower|master|puppet",
    re.IGNORECASE,
)


def split(recording: Opened) -> Split | None:
    tree = recording.tree
    found = _episodes_in("", tree.arrays)
    # A take that was begun but has no arrays yet is an episode too, so that it is reported.
    families = {(posixpath.dirname(path), _stem(posixpath.basename(path))) for path in found}
    for path in tree.attrs:
        family = posixpath.dirname(path), _stem(posixpath.basename(path))
        if family in families and family[1] is not None and path not in tree.arrays:
            found.setdefault(path, {})
    if not found:
        return None
    used = {f"{group}/{key}" for group, arrays in found.items() for key in arrays}
    left_out = {path: "it is outside the episodes' groups" for path in tree.arrays if path not in used}
    cuts = [Cut(group, group, found[group]) for group in sorted(found, key=natural)]
    return Split("one group an episode", cuts, left_out)


def _stem(name: str) -> str | None:
    numbered = _NUMBERED.fullmatch(name)
    return numbered[1] if numbered else None


def _episodes_in(parent: str, arrays: Arrays) -> dict[str, Arrays]:
    groups: dict[str, Arrays] = defaultdict(dict)
    for path, array in arrays.items():
        name, _, rest = path.partition("/")
        if rest and not roles.is_telling(name) and not roles.METADATA_GROUP.fullmatch(name):
            groups[name][rest] = array
    found: dict[str, Arrays] = {}
    for name, inner in list(groups.items()):
        if not _EPISODE.fullmatch(_stem(name) or "") and (deeper := _episodes_in(posixpath.join(parent, name), inner)):
            found |= deeper
            del groups[name]
    named = [name for name in groups if _EPISODE.fullmatch(_stem(name) or "") or _EPISODE.fullmatch(name.split("_")[0])]
    if len(named) == 1 and _stem(named[0]) is None and not re.search(r"\d", named[0]):
        named = []
    chosen = named or _unnamed_episodes(groups, arrays)
    return found | {posixpath.join(parent, name): groups[name] for name in chosen}


def _unnamed_episodes(groups: dict[str, Arrays], arrays: Arrays) -> list[str]:
    """Groups with other names are episodes if they are alike and no steps are stored beside them."""
    steps = [name for name in groups if _STEP.fullmatch(_stem(name) or "")]
    if len(steps) > 1:
        raise BadEpisodeError(
            f"it has one group for each step ({steps[0]}, {steps[1]}, ...). Stack each key into one array, with time "
            "on the first axis"
        )
    with_action = [name for name, inner in groups.items() if any(roles.role(key) == "action" for key in inner)]
    numbered = [name for name in groups if _stem(name) is not None]
    lengths = {max(array.rows for array in groups[name].values()) for name in with_action}
    # The parts of one robot have equal lengths, and names that say so.
    chosen = [name for name in with_action or numbered if len(lengths) > 1 or not _PART.search(name)]
    stems = {_stem(name) for name in chosen} - {None}
    chosen += [name for name in numbered if name not in chosen and _stem(name) in stems]
    beside = [path for path, array in arrays.items() if path.partition("/")[0] not in chosen and array.rows > 1]
    if any(roles.is_core(path) for path in beside) or (len(chosen) == 1 and (beside or not numbered)):
        return []
    return chosen
