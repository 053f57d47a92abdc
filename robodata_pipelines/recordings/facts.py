"""Finds the rate, task, success, names and other notes in attributes, small arrays and JSON sidecars."""

import itertools
import json
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats.container import MAX_KEYS, Stored, Tree, plain
from robodata_pipelines.recordings.layouts.base import Cut
from robodata_pipelines.recordings.model import Attributes, Facts
from robodata_pipelines.remarks import notice
from robodata_pipelines.settings.options import parse_rate

Note = Mapping[str, Any]
_CONTROL_RATES = ("control_freq", "control_hz", "control_frequency", "control_rate")
# Deep in a configuration, these could be the rate of a camera, a renderer or the physics.
_PLAIN_RATES = ("fps", "frame_rate", "framerate", "record_fps", "frequency", "freq", "hz", "rate", "rate_hz")
TASK_KEYS = (
    *("language_instruction", "instruction", "instructions", "lang", "language_raw", "language"),
    *("task_description", "current_task", "prompt", "task", "seen", "task_name"),
)
SUCCESS_KEYS = ("success", "is_success", "successful")
_NAMES = {"joint": "joint_names", "state": "state_names", "action": "action_names"}
_WANTED = {*_CONTROL_RATES, *_PLAIN_RATES, *TASK_KEYS, *SUCCESS_KEYS, *_NAMES.values(), "robot_type", "depth_unit"}
_UNITS = {"m": r"m|met(er|re)s?", "mm": r"mm|millimet(er|re)s?"}
_UPSIDE_DOWN = notice(
    "upside_down",
    "The recording says that its pictures are stored bottom row first. They are kept so; "
    '`cameras: {"*": {flip: vertical}}` turns them upright.',
)
_MOST_ATTRIBUTES, _LONGEST_ATTRIBUTE = 200, 500


class FactFinder:
    """For one recording. What is said nearer to an episode outranks what is said of the file."""

    def __init__(self, recording: str, tree: Tree, read: Callable[[Stored], Array], sidecars: Sequence[Note]) -> None:
        self._recording, self._tree, self._read, self._sidecars = recording, tree, read, sidecars
        self._small: dict[str, dict[str, Stored]] = defaultdict(dict)
        for path, stored in tree.arrays.items():
            group, name = posixpath.split(path)
            is_list = name.endswith("_names") and stored.rows <= MAX_KEYS and len(stored.shape) == 1
            if name.lower() in _WANTED and (stored.shape in ((), (1,)) or is_list):
                self._small[group][name] = stored
        self._asides: dict[str, list[str]] = defaultdict(list)
        for path in tree.attrs:
            if roles.METADATA_GROUP.fullmatch(posixpath.basename(path)):
                self._asides[posixpath.dirname(path)].append(path)
        self._notes: dict[str, list[Note]] = {}
        self._facts: dict[str, Facts] = {}
        lists = (sidecar["episodes"] for sidecar in sidecars if isinstance(sidecar.get("episodes"), list))
        self._listed = {str(one.get("episode_id")): one for listed in lists for one in listed if isinstance(one, dict)}

    @cached_property
    def _by_episode(self) -> dict[str, list[Any]]:
        """A buffer's arrays with a value for each episode."""
        ends = self._tree.arrays.get("meta/episode_ends")
        stored = {key: self._tree.arrays.get(f"meta/{key}") for key in (*SUCCESS_KEYS, *TASK_KEYS)}
        return {
            key: plain(self._read(one).tolist())
            for key, one in stored.items()
            if one and ends and one.shape == ends.shape
        }

    def of(self, cut: Cut) -> Facts:
        if cut.group not in self._facts:
            self._facts[cut.group] = self._combine(self._notes_from(cut.group))
        facts = self._facts[cut.group]
        number = re.search(r"\d+$", cut.label)
        if not number:
            return facts
        own = dict(self._listed.get(str(int(number[0])), {}))
        # ZarrRecorder keeps a list with an entry for each episode.
        for key, name in (("task", "episode_tasks"), ("success", "episode_success")):
            values = self._tree.attrs.get("", {}).get(name)
            if cut.span and isinstance(values, list) and int(number[0]) < len(values):
                own[key] = values[int(number[0])]
        for key, values in self._by_episode.items() if cut.span else ():
            own |= {key: values[int(number[0])]} if int(number[0]) < len(values) else {}
        success = facts.success if _success([own]) is None else _success([own])
        attributes = facts.attributes | scalars(_lowered(own))
        return replace(facts, tasks=_tasks([own]) or facts.tasks, success=success, attributes=attributes)

    def _notes_from(self, group: str) -> list[Note]:
        if group not in self._notes:
            own = [
                _lowered(self._tree.attrs.get(path, {}))
                | {name.lower(): plain(self._read(stored)) for name, stored in self._small.get(path, {}).items()}
                for path in (group, *self._asides[group])
            ]
            packed = (_parsed(one) for note in own for key, one in note.items() if roles.METADATA_GROUP.fullmatch(key))
            own += [_lowered(note) for note in packed if isinstance(note, dict)]
            above = self._notes_from(posixpath.dirname(group)) if group else list(map(_lowered, self._sidecars))
            self._notes[group] = [*own, *above]
        return self._notes[group]

    def _combine(self, notes: list[Note]) -> Facts:
        folders = self._recording.split("/")[:-1]
        success = _success(notes)
        if success is None and re.search(r"(^|/)(failure|failed_episodes)/|_failed\.\w+$", self._recording):
            success = False
        elif success is None and {"success", "success_episodes"} & set(folders):
            success = True
        tasks = _tasks(notes)
        # RoboMIND names the task only in the folder above these.
        for above, folder in itertools.pairwise(folders):
            if not tasks and folder in ("success_episodes", "failed_episodes"):
                tasks = ((above.replace("_", " "), 0),)
        names = {kind: name_list(_first(notes, (key,))) for kind, key in _NAMES.items()}
        robot = _first(notes, ("robot_type", "robot_name", "robot"))
        return Facts(
            _rate(notes),
            tasks,
            success,
            robot if isinstance(robot, str) else "",
            {kind: found for kind, found in names.items() if found},
            unit_of(_first(notes, ("depth_unit", "depth_units"))),
            _first(notes, ("env_args", "env_info", "model_file")) is not None,
            (_UPSIDE_DOWN,) if _first(notes, ("macros_image_convention",)) == "opengl" else (),
            {key: value for note in reversed(notes) for key, value in scalars(note).items()},
        )


def scalars(note: Note) -> Attributes:
    """The single numbers and short texts of a note. Long ones are whole documents, such as a simulator's scene."""
    found: Attributes = {}
    for key, value in zip(note, map(_single, note.values()), strict=True):
        is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
        if len(found) < _MOST_ATTRIBUTES and (
            is_number or (isinstance(value, str) and len(value) <= _LONGEST_ATTRIBUTE)
        ):
            found[plain(key)] = plain(value)
    return found


def _lowered(note: Note) -> dict[str, Any]:
    return {key.lower(): value for key, value in note.items()}


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and value[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _nested(notes: Sequence[Note], depth: int = 0) -> Iterator[Note]:
    """Each note, followed by the JSON objects inside it."""
    for note in notes:
        yield note
        if depth < 3:
            yield from _nested([inner for inner in map(_parsed, note.values()) if isinstance(inner, dict)], depth + 1)


def _first(notes: Sequence[Note], keys: Sequence[str]) -> Any:
    return next((_single(note[key]) for note in notes for key in keys if note.get(key) not in (None, "")), None)


def _rate(notes: Sequence[Note]) -> str:
    for top in notes:
        for note in _nested([top]):
            candidates = [_single(note.get(key)) for key in _CONTROL_RATES + (_PLAIN_RATES if note is top else ())]
            with suppress(KeyError, TypeError, ZeroDivisionError):
                candidates.append(1 / (note["control_dt"] if "control_dt" in note else note["dt"] * note["decimation"]))
            for candidate in candidates:
                # A float32 attribute of 29.97 reads as 29.969999313.
                with suppress(ValueError):
                    return str(parse_rate(f"{candidate:.7g}" if isinstance(candidate, float) else candidate))
    return ""


def _tasks(notes: Sequence[Note]) -> tuple[tuple[str, int], ...]:
    for keys, where in ((TASK_KEYS[:-1], notes), (TASK_KEYS[:3] + ("lang",), _nested(notes)), (TASK_KEYS[-1:], notes)):
        for note in where:
            for key in keys:
                if text := _text(note.get(key)):
                    return ((text, 0),)
    return ()


def _text(value: Any) -> str:
    """Of several wordings, the first."""
    value = _parsed(value)
    if isinstance(value, dict):
        return _text(value.get("seen"))
    if isinstance(value, list):
        return _text(value[0]) if value else ""
    return str(plain(value)).strip() if isinstance(value, str) else ""


def _success(notes: Sequence[Note]) -> bool | None:
    value = str(_first(notes, SUCCESS_KEYS)).lower()
    return True if value in ("true", "1", "1.0") else False if value in ("false", "0", "0.0") else None


def name_list(value: Any) -> tuple[str, ...]:
    value = _parsed(value)
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",")]
    return tuple(value) if isinstance(value, list) and all(isinstance(name, str) for name in value) else ()


def unit_of(value: Any) -> str:
    return next((unit for unit, words in _UNITS.items() if re.fullmatch(words, str(value).lower())), "")
