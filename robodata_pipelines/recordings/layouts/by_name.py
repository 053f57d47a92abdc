"""Layouts in which names tell episodes apart. Like names may also be the parts of one episode, such as two arms."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from robodata_pipelines.errors import BadEpisodeError, some
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats import stem
from robodata_pipelines.recordings.layouts.base import BY_NAMES, Arrays, Cut, OpenRecording, Split, below, main_group
from robodata_pipelines.recordings.layouts.end_to_end import split_arrays
from robodata_pipelines.recordings.ordering import natural
from robodata_pipelines.recordings.roles import is_episode_name, without_number

_STEP = re.compile(r"(time_?)?step|frame|t", re.IGNORECASE)
_NUMBER = re.compile(
    r"[_\-. ]?(?:(?<![a-z])(?P<word>episode|ep|demo|trajectory|traj|trial|rollout|take|run)[_\- ]?\d+"
    r"|(?<![^/])\d+(?=/)|\d+(?=[^/\d][^/]*$|$))",
    re.IGNORECASE,
)
"""In an array's own name any number counts. In a group's, only one that stands alone or after such a word."""
_PARTS = (
    "cam|camera|robot|arm|sensor|agent|hand|finger|joint|leg|grip|gripper|view|imu|left|right|index|leader|"
    "follower|body|gaze|head|neck|torso|waist|base|wrist|chassis|wheel|state|ee|eef|effector|drone|player|psm"
)
PART_WORD = re.compile(rf"(?<![a-z])({_PARTS}|obj|object)s?(?![a-z])|cam|robot|sensor|finger|view", re.IGNORECASE)
_ONLY_PARTS = re.compile(rf"(({_PARTS})s?[\W\d_]*)+", re.IGNORECASE)
_EPOCH = 1e8
"""A clock beyond this tells the time of day, in some unit. One below it may start again with every episode."""


def split_groups(recording: OpenRecording) -> Split | None:
    """One group an episode, under any prefix: robomimic, LIBERO, Isaac Lab, ManiSkill, Minari and home-made files."""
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
        inner = split_arrays(recording, group, episodes[group]) if may_be_flat else None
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
        if rest and not roles.names_content(name) and not roles.METADATA_GROUP.fullmatch(name):
            groups[name][rest] = array
    episodes: dict[str, Arrays] = {}
    for name, inner in list(groups.items()):
        is_episode = roles.EPISODE_WORD.fullmatch(without_number(name) or "")
        deeper = {} if is_episode else _episodes_in(recording, posixpath.join(parent, name), inner)
        if deeper and not _are_parts_of(recording, deeper, arrays):
            episodes |= deeper
            del groups[name]
    named = [name for name in groups if is_episode_name(name)]
    key_sets = {frozenset(groups[name]) for name in named}
    chosen = [name for name in groups if frozenset(groups[name]) in key_sets]
    chosen = chosen or _unnamed_episodes(recording, groups, arrays)
    return episodes | {posixpath.join(parent, name): groups[name] for name in chosen}


def _are_parts_of(recording: OpenRecording, groups: Mapping[str, Arrays], arrays: Arrays) -> bool:
    """Whether the steps lie above these groups, which then hold such things as bodies or agents."""
    steps = {array.rows for path, array in arrays.items() if roles.is_core(path) and array.rows > 1}
    if (
        not steps
        or recording.settings.split_on == BY_NAMES
        or any(is_episode_name(posixpath.basename(path)) for path in groups)
    ):
        return False
    actions = [array.rows for inner in groups.values() for key, array in inner.items() if roles.role(key) == "action"]
    return steps.issuperset(actions)


def _unnamed_episodes(recording: OpenRecording, groups: dict[str, Arrays], arrays: Arrays) -> list[str]:
    """Groups with other names are episodes if they are alike and no steps are stored beside them."""
    by_step = [name for name in groups if _STEP.fullmatch(without_number(name) or "")]
    if len(by_step) > 1:
        remedy = "Stack each key into one array, with time on the first axis"
        raise BadEpisodeError(f"it has one group for each step ({by_step[0]}, {by_step[1]}, ...). {remedy}")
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
    members = {name: groups[name] for name in with_action}
    return chosen if len(members) < 2 or are_episodes(recording, members) else []


def split_numbered(recording: OpenRecording) -> Split | None:
    """A number in the name of each array: `actions_0` and `states_0`, or `actions/episode_0`."""
    group = main_group(recording.tree)
    arrays = {key: array for key, array in below(group, recording.tree.arrays).items() if array.shape}
    return _by_number(recording, group, arrays, -1) or _by_number(recording, group, arrays, 0)


def _by_number(recording: OpenRecording, group: str, arrays: Arrays, place: int) -> Split | None:
    """`place` says which number in a name is meant, where it has several."""
    members: dict[int, Arrays] = defaultdict(dict)
    with_signal, beside = set(), set()
    is_told = recording.settings.split_on == BY_NAMES
    for path, array in arrays.items():
        if not (matches := list(_NUMBER.finditer(path))):
            beside |= set() if roles.STATIC.search(path) else {array.rows, array.rows + roles.is_core(path)}
            continue
        match = next((match for match in matches if match["word"]), matches[place])
        key = re.sub(r"/[/_\-. ]+", "/", path[: match.start()] + path[match.end() :]).strip("/_-. ")
        number = int(re.findall(r"\d+", match[0])[0])
        members[number][key] = array
        if roles.is_core_signal(key):
            with_signal.add(number)
            is_told |= bool(match["word"])
    signals = {f"the arrays numbered {number}": members[number] for number in sorted(with_signal)}
    if len(signals) < 2:
        return None
    rows = {array.rows for member in signals.values() for array in member.values()}
    # Arrays without a number that have a row for each step, or one value in each row, make these pieces of one vector.
    are_columns = all(len(array.shape) == 1 for member in signals.values() for array in member.values())
    if not is_told and len(rows) == 1 and (rows & beside or are_columns):
        return None
    if not is_told and not are_episodes(recording, signals, are_groups=False):
        return None
    return Split("numbered arrays", [Cut(str(number), group, members[number]) for number in sorted(members)])


def are_episodes(recording: OpenRecording, members: Mapping[str, Arrays], are_groups: bool = True) -> bool:
    """From the first evidence that decides. Raises where both readings fit."""
    names = list(members)
    if recording.settings.split_on == BY_NAMES or all(map(is_episode_name, names)):
        return True
    if all(map(_ONLY_PARTS.fullmatch, names)):
        return False
    spans = sorted(filter(None, (_time_of_day(recording, arrays) for arrays in members.values())))
    if len(spans) == len(names):
        return all(first[1] < second[0] for first, second in itertools.pairwise(spans))
    signals = ({key: arrays[key] for key in filter(roles.is_signal, arrays)} for arrays in members.values())
    forms = {frozenset((key, array.shape[1:]) for key, array in arrays.items()) for arrays in signals}
    are_alike = len(forms) < len(names)
    if len({max(array.rows for array in arrays.values()) for arrays in members.values()}) > 1:
        verdicts = {True} if are_alike else set()
    elif not are_alike:
        verdicts = {False}
    else:
        is_series = len(names) >= (3 if are_groups else 4) and all(re.search(r"\d", name) for name in names)
        are_whole = all(
            name[0].isdigit()
            or any(map(roles.outcome, arrays))
            or (are_groups and roles.has_observation_group([key for key in arrays if "/" in key]))
            for name, arrays in members.items()
        )
        names_parts = any(map(PART_WORD.search, names)) or is_episode_name(stem(posixpath.basename(recording.name)))
        verdicts = {verdict for verdict, holds in ((True, is_series or are_whole), (False, names_parts)) if holds}
    if len(verdicts) == 1:
        return verdicts.pop()
    remedy = "Set `split_on: names` if they are episodes, or `split_on: none` if they are parts"
    raise BadEpisodeError(f"{some(names, 3)} may be episodes, or parts of one episode, such as two arms. {remedy}")


def _time_of_day(recording: OpenRecording, arrays: Arrays) -> tuple[float, float] | None:
    for key, array in arrays.items():
        if roles.is_clock(key) and array.rows > 1 and array.dtype.kind in "iuf" and array.row_bytes == 8:
            times = recording.read(array)
            return (float(times.min()), float(times.max())) if times.min() > _EPOCH else None
    return None
