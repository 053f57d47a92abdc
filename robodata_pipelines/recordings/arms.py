"""Which streams are a robot's arms and which its grippers, and on which side each is."""

import math
import re
from collections.abc import Sequence

from robodata_pipelines.recordings.model import Stream

_SIDE = re.compile(r"left|right", re.IGNORECASE)
GRIPPER = re.compile(r"grip|finger|jaw|claw|knuckle|(?<![a-z])hand(?![a-z])", re.IGNORECASE)
_WANTED = {
    "observation.state": ("joint state", re.compile(r"follower|puppet|slave", re.IGNORECASE)),
    "action": ("joint command", re.compile(r"leader|master|gello", re.IGNORECASE)),
}
_OPENING = re.compile(r"/(data|position|pos|width|cmd|command|value)$")
_REPORT = re.compile(r"feedback|result|status|state|force|effort|speed|vel", re.IGNORECASE)
_ROLE_WORDS = re.compile(
    r"q?pos(itions?)?|targets?|goal|cmd|commands?|desired|actions?|states?|leader|follower|master|puppet|joints?"
)
"""They say where a value comes from, and not which joint it is."""


def side_of(*texts: str) -> str:
    """`left`, `right` or nothing, from the first text that says."""
    return next((side[0].lower() for text in texts if (side := _SIDE.search(text))), "")


def joint_words(name: str) -> list[str]:
    """Equal for two names of one joint, such as `waist.pos` and `waist_target`."""
    return [word for word in re.findall(r"[^\W\d_]+|\d+", name.lower()) if not _ROLE_WORDS.fullmatch(word)]


def is_gripper(stream: Stream) -> bool:
    if stream.names and stream.is_by_name and not GRIPPER.search(stream.key):
        return all(map(GRIPPER.search, stream.names))
    return bool(GRIPPER.search(stream.key)) and stream.form == "array" and len(stream.shape) < 2


def _preferred(feature: str, streams: list[Stream]) -> list[Stream]:
    return [stream for stream in streams if _WANTED[feature][1].search(stream.key)] or streams


def arm_topics(feature: str, streams: Sequence[Stream]) -> list[Stream]:
    """The follower's or the leader's; else the only one, or the only pair of a left and a right one. Else none."""
    joints = sorted((stream for stream in streams if stream.role == _WANTED[feature][0]), key=lambda stream: stream.key)
    arms = _preferred(feature, [stream for stream in joints if not is_gripper(stream)] or joints)
    return arms if len({_SIDE.sub("", stream.key) for stream in arms}) == 1 else []


def is_gripper_command(stream: Stream) -> bool:
    """Of a bag. Many are a single number, in a message of any type."""
    is_opening = stream.shape == (1,) and _OPENING.search(stream.key) and not _REPORT.search(stream.key)
    return is_gripper(stream) and (
        stream.role == "joint command" or (stream.role == "other command" and bool(is_opening))
    )


def grippers_for(feature: str, arm: Stream, streams: Sequence[Stream]) -> list[Stream]:
    """The topics that may be the gripper of an arm whose own topic lacks it."""
    if is_gripper(arm) or any(map(GRIPPER.search, arm.names)):
        return []
    if feature == "action":
        states = (state for state in arm_topics("observation.state", streams) if side_of(state.key) == side_of(arm.key))
        if any(state.shape == arm.shape and any(map(GRIPPER.search, state.names)) for state in states):
            return []
        found = list(filter(is_gripper_command, streams))
    else:
        found = [stream for stream in streams if stream.role == "joint state" and is_gripper(stream)]
    found = [stream for stream in found if side_of(arm.key) in ("", side_of(stream.key, *stream.names))]
    return sorted(_preferred(feature, found), key=lambda stream: stream.key)


def evident_topics(feature: str, streams: Sequence[Stream]) -> list[Stream]:
    """Each arm, followed by its gripper."""
    return [part for arm in arm_topics(feature, streams) for part in (arm, *grippers_for(feature, arm, streams))]


def own_state(command: Stream, states: Sequence[Stream]) -> tuple[Stream, tuple[int, ...]] | None:
    """The stream and the places in it that measure what a command moves: by their names, or as its side's gripper."""
    side, width = side_of(command.key, *command.names), math.prod(command.shape)
    for state in (state for state in states if side_of(state.key) in ("", side) or not side):
        names = state.names or (state.key,) * math.prod(state.shape)
        if command.names and {*command.names} <= {*state.names}:
            return state, tuple(map(state.names.index, command.names))
        places = [place for place, name in enumerate(names) if GRIPPER.search(name) or GRIPPER.search(state.key)]
        places = [place for place in places if side_of(state.key, names[place]) in ("", side) or not side]
        is_one = len({side_of(state.key, names[place]) for place in places}) == 1
        if is_gripper(command) and is_one and width in (1, len(places)):
            return state, tuple(places[:width])
    return None
