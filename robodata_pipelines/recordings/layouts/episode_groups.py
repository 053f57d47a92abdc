"""One group an episode, under any prefix: robomimic, LIBERO, Isaac Lab, ManiSkill, Minari and home-made files."""

import posixpath
import re
from collections import defaultdict
from dataclasses import replace

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.discovery import natural
from robodata_pipelines.recordings.layouts import episode_or_part, flat
from robodata_pipelines.recordings.layouts.base import BY_NAMES, Arrays, Cut, OpenRecording, Split
from robodata_pipelines.recordings.layouts.episode_or_part import are_episodes, is_episode_name, without_number

_STEP = re.compile(r"(time_?)?step|frame|t", re.IGNORECASE)


def split(recording: OpenRecording) -> Split | None:
    tree = recording.tree
    episodes = _episodes_in(recording, "", tree.arrays)
    # A take that was begun but has no arrays yet is an episode too, so that it is reported.
    families = {(posixpath.dirname(path), without_number(posixpath.basename(path))) for path in episodes}
    for path in tree.attrs:
        family = posixpath.dirname(path), without_number(posixpath.basename(path))
        if family in families and family[1] is not None and path not in tree.arrays:
            episodes.setdefault(path, {})
    if not episodes:
        return None
    _adopt_parallel_arrays(episodes, tree.arrays)
    cuts, notices = [], []
    for group in sorted(episodes, key=natural):
        # A group such as `train` may hold flat arrays of many episodes.
        settings, is_named = recording.settings, is_episode_name(posixpath.basename(group))
        may_be_flat = recording.split_columns or settings.episode_length or not (is_named or re.search(r"\d", group))
        inner = flat.split_arrays(recording, group, episodes[group]) if may_be_flat else None
        if inner:
            cuts += [replace(cut, label=posixpath.join(group, cut.label).rstrip("/")) for cut in inner.cuts]
            notices += inner.notices
        else:
            cuts.append(Cut(group, group, episodes[group]))
    return Split("one group an episode", cuts, notices=notices)


def _adopt_parallel_arrays(episodes: dict[str, Arrays], arrays: Arrays) -> None:
    """`images/demo_3/top` belongs to `data/demo_3`, under the key `images/top`."""
    by_name = {posixpath.basename(group): group for group in episodes}
    if len(by_name) < len(episodes):
        return
    for path, array in arrays.items():
        parts = path.split("/")
        for place, part in enumerate(parts[:-1]):
            if part in by_name and "/".join(parts[: place + 1]) != by_name[part]:
                episodes[by_name[part]].setdefault("/".join(parts[:place] + parts[place + 1 :]), array)


def _episodes_in(recording: OpenRecording, parent: str, arrays: Arrays) -> dict[str, Arrays]:
    groups: dict[str, Arrays] = defaultdict(dict)
    for path, array in arrays.items():
        name, _, rest = path.partition("/")
        if rest and not roles.is_telling(name) and not roles.METADATA_GROUP.fullmatch(name):
            groups[name][rest] = array
    episodes: dict[str, Arrays] = {}
    for name, inner in list(groups.items()):
        is_episode = episode_or_part.EPISODE_WORD.fullmatch(without_number(name) or "")
        if not is_episode and (deeper := _episodes_in(recording, posixpath.join(parent, name), inner)):
            episodes |= deeper
            del groups[name]
    named = [name for name in groups if is_episode_name(name)]
    key_sets = {frozenset(groups[name]) for name in named}
    chosen = [name for name in groups if frozenset(groups[name]) in key_sets]
    chosen = chosen or _unnamed_episodes(recording, groups, arrays)
    return episodes | {posixpath.join(parent, name): groups[name] for name in chosen}


def _unnamed_episodes(recording: OpenRecording, groups: dict[str, Arrays], arrays: Arrays) -> list[str]:
    """Groups with other names are episodes if they are alike and no steps are stored beside them."""
    by_step = [name for name in groups if _STEP.fullmatch(without_number(name) or "")]
    if len(by_step) > 1:
        raise BadEpisodeError(
            f"it has one group for each step ({by_step[0]}, {by_step[1]}, ...). Stack each key into one array, with "
            "time on the first axis"
        )
    with_action = [name for name, inner in groups.items() if any(roles.role(key) == "action" for key in inner)]
    numbered = [name for name in groups if without_number(name) is not None]
    chosen = with_action or [name for name in numbered if not episode_or_part.PART_WORD.search(name)]
    if recording.settings.split_on == BY_NAMES:
        return with_action or numbered or list(groups)
    stems = {without_number(name) for name in chosen} - {None}
    chosen += [name for name in numbered if name not in chosen and without_number(name) in stems]
    beside = [path for path, array in arrays.items() if path.partition("/")[0] not in chosen and array.rows > 1]
    steps = {array.rows for name in chosen for array in groups[name].values()}
    beside_steps = any(roles.is_core(path) or arrays[path].rows in steps for path in beside)
    # Numbered groups without actions, all of one length, are cameras or sensors.
    is_devices = not with_action and len(steps) == 1 and any(map(without_number, chosen))
    if beside_steps or is_devices or (len(chosen) == 1 and (beside or not numbered)):
        return []
    members = {name: groups[name] for name in with_action}
    return chosen if len(members) < 2 or are_episodes(recording, members) else []
