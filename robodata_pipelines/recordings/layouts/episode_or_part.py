"""Tells whether like groups or numbered arrays are several episodes, or the parts of one, such as two arms."""

import itertools
import posixpath
import re
from collections.abc import Mapping

from robodata_pipelines.errors import BadEpisodeError, some
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats import stem
from robodata_pipelines.recordings.layouts.base import BY_NAMES, Arrays, OpenRecording

EPISODE_WORD = re.compile(
    r".*(demo|demonstration|traj|trajectory|episode|rollout|trial)|ep|run|take|seq|sequence|try", re.I
)
_PARTS = (
    "cam|camera|robot|arm|sensor|agent|hand|finger|joint|leg|grip|gripper|view|imu|left|right|index|leader|"
    "follower|body|gaze|head|neck|torso|waist|base|wrist|chassis|wheel|state|ee|eef|effector|drone|player|psm"
)
PART_WORD = re.compile(rf"(?<![a-z])({_PARTS}|obj|object)s?(?![a-z])|cam|robot|sensor|finger|view", re.IGNORECASE)
_ONLY_PARTS = re.compile(rf"(({_PARTS})s?[\W\d_]*)+", re.IGNORECASE)
_EPOCH = 1e8
"""A clock beyond this tells the time of day, in some unit. One below it may start again with every episode."""


def without_number(name: str) -> str | None:
    """None if the name does not end in a number."""
    numbered = re.fullmatch(r"(.*?)[\s_-]*\d+", name)
    return numbered[1] if numbered else None


def is_episode_name(name: str) -> bool:
    starts_so = EPISODE_WORD.fullmatch(name.split("_")[0]) and re.search(r"\d", name)
    return bool(EPISODE_WORD.fullmatch(without_number(name) or "") or starts_so)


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
    raise BadEpisodeError(
        f"{some(names, 3)} may be episodes, or parts of one episode, such as two arms. Set `split_on: names` if "
        "they are episodes, or `split_on: none` if they are parts"
    )


def _time_of_day(recording: OpenRecording, arrays: Arrays) -> tuple[float, float] | None:
    for key, array in arrays.items():
        if roles.is_clock(key) and array.rows > 1 and array.dtype.kind in "iuf" and array.row_bytes == 8:
            times = recording.read(array)
            return (float(times.min()), float(times.max())) if times.min() > _EPOCH else None
    return None
