"""Divides the state and the action into GR00T's groups, by their joints' names.

GR00T subtracts from a relative action the state's group of the same name, value by value. So joints that correspond
get the same group on both sides.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from robodata_pipelines.recordings.arms import joint_words, side_of

Groups = dict[str, tuple[int, int]]
"""By name: the first value, and the one after the last."""
_PARTS = {
    "gripper": "grip|finger",
    "hand": "hand",
    "base": "base_|wheel",
    "head": "head|neck",
    "leg": "leg|knee|ankle|hip",
}
_POSE = {"ee", "eef", "tcp", "pose"}
_NO_JOINT = re.compile(r"\d+|left|right|arms?|data|values?|ctrl|control(ler)?|forward|group|grip(per)?|hand")
"""A name that has only such words says where a value came from, as `left_joint_command_0` does."""


@dataclass(frozen=True)
class Joints:
    """The values of the state or the action. `whole` names their one group if they have no `names`."""

    whole: str
    names: tuple[str, ...]
    width: int

    @property
    def by_part(self) -> list[str]:
        """For each value: its side and body part."""
        return list(map(_part, self.names))

    @property
    def keys(self) -> list[str]:
        """For each value: the key that it was joined from, if those have given all values their names."""
        stems = [re.sub(r"_\d+$", "", name) for name in self.names]
        is_joined = len(set(stems)) > 1 and all(stem != name for stem, name in zip(stems, self.names, strict=True))
        return stems if is_joined else []

    @property
    def labels(self) -> list[str]:
        """For each value: its group, were there no other side."""
        if self.keys:
            # GR00T N1.5 refuses a name that has a dot.
            return [key.replace(".", "_") for key in self.keys]
        return self.by_part if len(set(self.by_part)) > 1 else ["arm" if self.names else self.whole] * self.width

    @property
    def are_numbered(self) -> bool:
        """Whether no name says which joint it is."""
        return all(_NO_JOINT.fullmatch(word) for name in self.names for word in joint_words(name))

    @property
    def may_be_joints(self) -> bool:
        """A pose is none, and neither is a row of arrays of other kinds. Numbered values do not go with those."""
        words = {word for name in self.names for word in joint_words(name)}
        return self.are_numbered or not (self.keys or {"x", "y", "z"} <= words or _POSE & words)


def _part(name: str) -> str:
    part = next((part for part, words in _PARTS.items() if re.search(words, name, re.IGNORECASE)), "arm")
    return f"{side}_{part}" if (side := side_of(name)) else part


def _runs(labels: Iterable[str | None], taken: Groups | None = None) -> Groups:
    """Neighbours with one label form a group. The values of the groups that are `taken` have none."""
    groups, end = dict(taken or {}), 0
    for label, run in itertools.groupby(labels):
        start, end = end, end + len(list(run))
        if label is not None:
            groups[f"{label}_{start}" if label in groups else label] = start, end
    return dict(sorted(groups.items(), key=lambda group: group[1]))


def groups_of(joints: Mapping[str, Joints], chosen: Mapping[str, Groups]) -> dict[str, Groups]:
    """For each side whose groups are not `chosen` already."""
    groups = {key: _runs(side.labels) for key, side in joints.items() if key not in chosen}
    if len(joints) < 2 or not groups:
        return groups
    # Chosen groups lead; else the side with real names, or with any; else the action.
    lead, other = sorted(joints, key=lambda key: (key in groups, joints[key].are_numbered, not joints[key].names, key))
    if lead in chosen or joints[lead].names:
        groups[other] = _following(joints[other], joints[lead], (groups | dict(chosen))[lead])
    return groups


def _following(joints: Joints, lead: Joints, groups: Groups) -> Groups:
    """The lead's `groups` wherever their joints are found, and groups of its own for the other values."""
    if _is_alike(joints, lead) and groups:
        return dict(groups)
    labels, found = list[str | None](joints.labels), Groups()
    for name, (start, end) in groups.items() if lead.names else ():
        if (first := _find(joints, lead.names[start:end], labels, lead.may_be_joints)) is not None:
            found[name] = first, first + end - start
            labels[first : first + end - start] = [None] * (end - start)
    return _runs(labels, found)


def _is_alike(joints: Joints, lead: Joints) -> bool:
    """Whether values that are only numbered go with the lead's, place by place."""
    if (
        joints.width != lead.width
        or not (joints.are_numbered and lead.may_be_joints)
        or (joints.names and not lead.names)
    ):
        return False
    pairs = zip(joints.names, lead.names, strict=False)
    return all(
        side_of(own) == side_of(led) and (_part(own) == _part(led) or _part(own).endswith("arm")) for own, led in pairs
    )


def _find(joints: Joints, wanted: Sequence[str], labels: Sequence[str | None], by_part: bool) -> int | None:
    """Where these joints lie among the values that still have a label: by name, or as numbered values `by_part`."""
    places = range(len(joints.names) - len(wanted) + 1)
    free = [first for first in places if None not in labels[first : first + len(wanted)]]
    own, keys = list(map(joint_words, joints.names)), list(map(joint_words, wanted))
    if named := [first for first in free if own[first : first + len(wanted)] == keys]:
        return named[0]
    for first, end in _runs(joints.by_part).values() if by_part else ():
        run = Joints("", joints.names[first:end], end - first)
        if first in free and run.are_numbered and run.by_part == list(map(_part, wanted)):
            return first
    return None


def reordered(state: Joints, action: Joints, groups: Mapping[str, Groups]) -> list[str]:
    """The groups that have the same joints on both sides, but in another order."""
    names = []
    for name in (name for name in groups["action"] if name in groups["state"]):
        of_state = list(map(joint_words, state.names[slice(*groups["state"][name])]))
        of_action = list(map(joint_words, action.names[slice(*groups["action"][name])]))
        if of_state != of_action and sorted(of_state) == sorted(of_action):
            names.append(name)
    return names
