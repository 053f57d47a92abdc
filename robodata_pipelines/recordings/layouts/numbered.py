"""An episode's number in the name of each of its arrays: `actions_0` and `states_0`, or `actions/episode_0`."""

import re
from collections import defaultdict

from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.layouts.base import BY_NAMES, Arrays, Cut, OpenRecording, Split, below, main_group
from robodata_pipelines.recordings.layouts.episode_or_part import are_episodes

_NUMBER = re.compile(
    r"[_\-. ]?(?:(?<![a-z])(?P<word>episode|ep|demo|trajectory|traj|trial|rollout|take|run)[_\- ]?\d+"
    r"|(?<![^/])\d+(?=/)|\d+(?=[^/\d][^/]*$|$))",
    re.IGNORECASE,
)
"""In an array's own name any number counts. In a group's, only one that stands alone or after such a word."""


def split(recording: OpenRecording) -> Split | None:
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
        if roles.is_core(key) and not roles.outcome(key):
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
