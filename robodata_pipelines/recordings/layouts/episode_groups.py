"""One group an episode, under any prefix: robomimic, LIBERO, Isaac Lab, ManiSkill, Minari and home-made files."""

import posixpath
import re
from collections import defaultdict
from dataclasses import replace

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.discovery import natural
from robodata_pipelines.recordings.layouts import flat
from robodata_pipelines.recordings.layouts.base import BY_NAMES, Cut, Opened, Split
from robodata_pipelines.recordings.layouts.kinship import (
    EPISODE_WORD,
    PART_WORD,
    Arrays,
    are_episodes,
    is_episode_name,
    without_number,
)

_STEP = re.compile(r"(time_?)?step|frame|t", re.IGNORECASE)


def split(recording: Opened) -> Split | None:
    tree = recording.tree
    found = _episodes_in(recording, "", tree.arrays)
    # A take that was begun but has no arrays yet is an episode too, so that it is reported.
    families = {(posixpath.dirname(path), without_number(posixpath.basename(path))) for path in found}
    for path in tree.attrs:
        family = posixpath.dirname(path), without_number(posixpath.basename(path))
        if family in families and family[1] is not None and path not in tree.arrays:
            found.setdefault(path, {})
    if not found:
        return None
    _adopt_parallel_arrays(found, tree.arrays)
    cuts, notices = [], []
    for group in sorted(found, key=natural):
        # A group such as `train` may hold flat arrays of many episodes.
        settings, is_named = recording.settings, is_episode_name(posixpath.basename(group))
        may_be_flat = recording.split_columns or settings.episode_length or not (is_named or re.search(r"\d", group))
        inner = flat.split_arrays(recording, group, found[group]) if may_be_flat else None
        cuts += (
            [replace(cut, label=posixpath.join(group, cut.label).rstrip("/")) for cut in inner.cuts]
            if inner
            else [Cut(group, group, found[group])]
        )
        notices += inner.notices if inner else []
    return Split("one group an episode", cuts, notices=notices)


def _adopt_parallel_arrays(found: dict[str, Arrays], arrays: Arrays) -> None:
    """`images/demo_3/top` belongs to `data/demo_3`, under the key `images/top`."""
    homes = {posixpath.basename(group): group for group in found}
    if len(homes) < len(found):
        return
    for path, array in arrays.items():
        parts = path.split("/")
        for place, part in enumerate(parts[:-1]):
            if part in homes and "/".join(parts[: place + 1]) != homes[part]:
                found[homes[part]].setdefault("/".join(parts[:place] + parts[place + 1 :]), array)


def _episodes_in(recording: Opened, parent: str, arrays: Arrays) -> dict[str, Arrays]:
    groups: dict[str, Arrays] = defaultdict(dict)
    for path, array in arrays.items():
        name, _, rest = path.partition("/")
        if rest and not roles.is_telling(name) and not roles.METADATA_GROUP.fullmatch(name):
            groups[name][rest] = array
    found: dict[str, Arrays] = {}
    for name, inner in list(groups.items()):
        if not EPISODE_WORD.fullmatch(without_number(name) or "") and (
            deeper := _episodes_in(recording, posixpath.join(parent, name), inner)
        ):
            found |= deeper
            del groups[name]
    named = [name for name in groups if is_episode_name(name)]
    key_sets = {frozenset(groups[name]) for name in named}
    chosen = [name for name in groups if frozenset(groups[name]) in key_sets] or _unnamed_episodes(
        recording, groups, arrays
    )
    return found | {posixpath.join(parent, name): groups[name] for name in chosen}


def _unnamed_episodes(recording: Opened, groups: dict[str, Arrays], arrays: Arrays) -> list[str]:
    """Groups with other names are episodes if they are alike and no steps are stored beside them."""
    by_step = [name for name in groups if _STEP.fullmatch(without_number(name) or "")]
    if len(by_step) > 1:
        raise BadEpisodeError(
            f"it has one group for each step ({by_step[0]}, {by_step[1]}, ...). Stack each key into one array, with "
            "time on the first axis"
        )
    with_action = [name for name, inner in groups.items() if any(roles.role(key) == "action" for key in inner)]
    numbered = [name for name in groups if without_number(name) is not None]
    chosen = with_action or [name for name in numbered if not PART_WORD.search(name)]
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
    return (
        chosen if len(with_action) < 2 or are_episodes(recording, {name: groups[name] for name in with_action}) else []
    )
