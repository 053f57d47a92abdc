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


def keys_in(tables: Mapping[str, Table]) -> tuple[dict[str, tuple[Table, str]], dict[str, BadEpisodeError]]:
    """By key: a table, and one of its columns. And by place: the tables that repeat another's state or action.

    A table's place is part of a key only where it is needed.
    """
    keys, owners, repeats = dict[str, dict[str, str]](), dict[str, str](), dict[str, BadEpisodeError]()
    for place, table in tables.items():
        own = _keys_of(posixpath.splitext(place)[0], table)
        core = [key for key in own.values() if roles.is_core_signal(key)]
        if taken := next((key for key in core if key in owners), ""):
            remedy = f"If each is an episode, say so with `episodes: {{folders: GLOB}}`. Otherwise `drop` '{place}'"
            repeats[place] = BadEpisodeError(f"{owners[taken]} and {place} both hold its '{taken}'. {remedy}")
        else:
            keys[place], owners = own, owners | dict.fromkeys(core, place)
    counts = Counter(key for own in keys.values() for key in own.values())
    found: dict[str, tuple[Table, str]] = {}
    states = {key for key in owners if roles.role(key) == "observation"}
    for place, own in sorted(keys.items(), key=lambda item: states.isdisjoint(item[1].values())):
        is_shared, table = any(counts[key] > 1 for key in own.values()), tables[place]
        # The table of the state keeps its short keys, or else that of the action.
        if is_shared and (owners.keys().isdisjoint(own.values()) or not found.keys().isdisjoint(own.values())):
            own = {column: f"{posixpath.splitext(place)[0]}/{column}".rstrip("/") for column in own}
        for column, key in own.items():
            if (other := found.setdefault(key, (table, column))[0]) is not table:
                raise BadEpisodeError(f"{other.name} and {table.name} both hold its '{key}'. Rename one")
    return found, repeats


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
