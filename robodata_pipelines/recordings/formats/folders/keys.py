"""Gives the columns of an episode's tables their keys."""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats.folders import names
from robodata_pipelines.recordings.formats.folders.columns import Table, is_bookkeeping

_TELLING = re.compile(
    r"(?<![a-z])(obs|observations?|actions?|states?|left|right|arms?|hands?|grippers?|leader|follower|master|puppet"
    r"|commands?|cmd|targets?|cam|cameras?|imu|force|transformed)(?![a-z])",
    re.IGNORECASE,
)
"""In the path of a table: the words without which its columns would mean something else."""
_TIME_UNIT = re.compile(r"_[num]?s$")


def keys_in(tables: Mapping[str, Table]) -> dict[str, tuple[Table, str]]:
    """By key: a table, and one of its columns. The table's place is part of a key only where it is needed."""
    keys = {place: _keys_of(posixpath.splitext(place)[0], table) for place, table in tables.items()}
    counts = Counter(key for new in keys.values() for key in new.values())
    found: dict[str, tuple[Table, str]] = {}
    for place, table in tables.items():
        shared = [key for key in keys[place].values() if counts[key] > 1]
        if shared and not any(roles.is_core(key) and not roles.outcome(key) for key in shared):
            keys[place] = {column: f"{posixpath.splitext(place)[0]}/{column}".rstrip("/") for column in keys[place]}
        for column, key in keys[place].items():
            if (other := found.setdefault(key, (table, column))[0]) is not table:
                remedy = "If each is an episode, say so with `episodes: {folders: GLOB}`. Otherwise remove one"
                raise BadEpisodeError(f"{other.name} and {table.name} both hold its '{key}'. {remedy}")
    return found


def _keys_of(place: str, table: Table) -> dict[str, str]:
    """It also joins the table's vectors."""
    *folders, name = place.split("/")
    name = folders.pop() if name == "data" and folders else name
    name = re.sub(r"_(dict|data|log)$", "", name)
    is_signal, is_bare = names.SIGNAL.fullmatch(name), all(key.startswith("column_") for key in table.columns)
    table.join_vectors(name if is_signal or is_bare else "")
    data = [key for key in table.columns if not is_bookkeeping(key)]
    if names.TIMES.fullmatch(name) and data in ([], [""]):
        clocks = [key for key in table.columns if roles.clock_owner(key) is not None or not key]
        unit = _TIME_UNIT.search("".join(clocks)) if not _TIME_UNIT.search(name) else None
        return {
            key: posixpath.join(*folders, key if clocks[1:] else name + (unit[0] if unit else "")) for key in clocks
        }
    steps = [*folders, name]
    start = next((at for at, step in enumerate(steps) if _TELLING.search(step)), len(steps))
    if data in ([""], ["value"]):
        own = posixpath.join(*steps[min(start, len(folders)) :])
        return {key: own if key in data else f"{own}/{key}" for key in table.columns}
    # `states.csv` may hold the state under its own name, and the actions too.
    meanings = {roles.role(key) for key in table.columns if roles.is_core(key)}
    is_repeated = is_signal and start == len(folders) and meanings & {roles.role(name), "action"}
    return {key: posixpath.join(*([] if is_repeated else steps[start:]), key).rstrip("/") for key in table.columns}
