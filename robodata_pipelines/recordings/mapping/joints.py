"""Names the values of a joined feature, and puts the action's joints in the order of the state's."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings import arms
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.slices import KeySlice


@dataclass(frozen=True)
class Joint:
    """One value of a feature: its place in a stream, and the name that the recording gives it, if any."""

    stream: Stream
    place: int
    name: str

    @property
    def side(self) -> str:
        return arms.side_of(self.name, self.stream.key)

    @property
    def words(self) -> tuple[str, ...]:
        return self.side, *(word for word in arms.joint_words(self.name) if word != self.side)

    @property
    def is_gripper(self) -> bool:
        return bool(arms.GRIPPER.search(self.name or self.stream.key))


def names_of(joints: Sequence[Joint], is_joined: bool) -> tuple[str, ...]:
    """Values without a name are numbered. Two arms may call their joints alike, so each name says whose it is."""
    if not is_joined:
        return tuple(joint.name for joint in joints if joint.name)
    names = [joint.name or _numbered(joint) for joint in joints]
    if len({joint.side for joint in joints} - {""}) > 1:
        sides = (joint.side * (not arms.side_of(name)) for joint, name in zip(joints, names, strict=True))
        names = [f"{side}_{name}" if side else name for side, name in zip(sides, names, strict=True)]
    counts = Counter(names)
    paths = [re.split("[/.]", joint.stream.key) for joint in joints]
    alike = [path for path, name in zip(paths, names, strict=True) if counts[name] > 1]
    for place, (path, name) in enumerate(zip(paths, names, strict=True)):
        if path in alike:
            names[place] = "_".join([*(word for word in path if not all(word in other for other in alike)), name])
    return tuple(names)


def _numbered(joint: Joint) -> str:
    stream = joint.stream
    groups, _, leaf = stream.key.rpartition("/")
    if not stream.role or leaf not in ("data", "position", "positions"):
        return f"{leaf}_{joint.place}"
    return groups.replace("/", "_") + f"_{joint.place}" * (math.prod(stream.shape) > 1)


class Freedom(Enum):
    """How far the settings leave the order of the action's values open."""

    NONE = auto()
    WITHIN_KEYS = auto()
    ALL = auto()


@dataclass(frozen=True)
class Match:
    """The action as it is to be stored, and the state's place for each of its places, as far as that is known."""

    action: Column
    pairs: dict[int, int]
    is_moved: bool


def match(
    action: Column,
    commands: Sequence[Joint],
    state: Column,
    states: Sequence[Joint],
    found: Mapping[int, int],
    freedom: Freedom,
) -> Match:
    """`found` are the followers that the data shows. Names come first, then the data, and then the recorded order."""
    named = _by_name(commands, states)
    grippers = _by_order(commands, states, named, only_grippers=True)
    guessed = _by_order(commands, states, grippers) if len(commands) == len(states) else grippers
    found = {place: own for place, own in found.items() if place not in named and own not in named.values()}
    is_contradicted = sum(guessed.get(place) != own for place, own in found.items()) > 1
    pairs = _corrected(guessed, found, len(commands) == len(states)) if is_contradicted else guessed
    sure = {*grippers, *(pairs if found else ())}
    names = list(action.names) or [""] * len(commands)
    for place in (place for place in sure & pairs.keys() if state.names and not commands[place].name):
        is_own = commands[place].stream.role or (is_contradicted and not action.names)
        names[place] = state.names[pairs[place]] if is_own else names[place]
    order = list(range(len(commands)))
    if len(pairs) == len(commands) == len(states) and freedom is not Freedom.NONE:
        keys = [joint.stream.key if freedom is Freedom.WITHIN_KEYS else "" for joint in commands]
        order.sort(key=lambda place: (keys.index(keys[place]), pairs[place]))
    action = replace(action, names=tuple(names[place] for place in order) if all(names) else ())
    if is_moved := order != sorted(order):
        action = replace(action, inputs=_slices([commands[place] for place in order]))
    return Match(action, {new: pairs[old] for new, old in enumerate(order) if old in pairs}, is_moved)


def _by_name(commands: Sequence[Joint], states: Sequence[Joint]) -> dict[int, int]:
    counts = Counter(joint.words for joint in (*commands, *states) if joint.name)
    places = {joint.words: place for place, joint in enumerate(states) if joint.name and counts[joint.words] == 2}
    return {place: places[joint.words] for place, joint in enumerate(commands) if joint.name and joint.words in places}


def _by_order(
    commands: Sequence[Joint], states: Sequence[Joint], known: Mapping[int, int], only_grippers: bool = False
) -> dict[int, int]:
    """Pairs the values that are left in their order, each side by itself where both tell sides apart."""
    pairs = dict(known)
    has_sides = {joint.side for joint in commands} == {joint.side for joint in states}
    for place, joint in enumerate(commands):
        if place not in pairs and (joint.is_gripper or not only_grippers):
            free = [own for own in range(len(states)) if own not in pairs.values()]
            fitting = [own for own in free if states[own].side == joint.side or not has_sides]
            fitting = [own for own in fitting if states[own].is_gripper] if only_grippers else fitting or free
            pairs |= {place: fitting[0]} if fitting else {}
    return pairs


def _corrected(guessed: Mapping[int, int], found: Mapping[int, int], is_whole: bool) -> dict[int, int]:
    pairs = {place: own for place, own in guessed.items() if own not in found.values()} | dict(found)
    lost, free = guessed.keys() - pairs.keys(), {*guessed.values()} - {*pairs.values()}
    if is_whole and len(lost) > 1:
        raise BadEpisodeError(
            "the action's joints are in another order than the state's, and some move too little to tell which. List "
            'them in the state\'s order, as in `features: {action: {from: "KEY[2,1,0]"}}`, or give the action `names`'
        )
    return pairs | dict(zip(lost, free, strict=True)) if is_whole else pairs


def _slices(joints: Sequence[Joint]) -> tuple[KeySlice, ...]:
    slices = []
    for stream, run in itertools.groupby(joints, lambda joint: joint.stream):
        places = tuple(joint.place for joint in run)
        slices.append(KeySlice(stream.key, picks=() if places == tuple(range(math.prod(stream.shape))) else places))
    return tuple(slices)
