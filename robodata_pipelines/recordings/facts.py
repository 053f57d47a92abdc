"""Finds the rate, task, success, names and other notes in attributes, small arrays and JSON sidecars."""

import itertools
import json
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats.container import MAX_KEYS, Stored, Tree, plain
from robodata_pipelines.recordings.layouts.base import Cut, below
from robodata_pipelines.recordings.model import Attributes, Facts, Omission, Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.remarks import Remark, about, notice
from robodata_pipelines.settings.option_types import parse_rate
from robodata_pipelines.splits import SPLIT


class Note(dict[str, Any]):
    """Attributes, single values or a JSON object, with their keys in lower case. `place` says where they were found."""

    def __init__(self, place: str, values: Mapping[str, Any]) -> None:
        super().__init__({key.lower(): value for key, value in values.items()})
        self.place = place


_CONTROL_RATES = ("control_freq", "control_hz", "control_frequency", "control_rate")
# Deep in a configuration, these could be the rate of a camera, a renderer or the physics.
_PLAIN_RATES = ("fps", "frame_rate", "framerate", "record_fps", "frequency", "freq", "hz", "rate", "rate_hz")
TASK_KEYS = (
    *("language_instruction", "instruction", "instructions", "lang", "language_raw", "language"),
    *("task_description", "current_task", "prompt", "task", "seen", "task_name"),
)
SUCCESS_KEYS = ("success", "is_success", "successful")
_NAMES = {"joint": "joint_names", "state": "state_names", "action": "action_names"}
NOTED_KEYS = {*_CONTROL_RATES, *_PLAIN_RATES, *TASK_KEYS, *SUCCESS_KEYS, *_NAMES.values(), "robot_type", "depth_unit"}
_NO_INSTRUCTION = re.compile(
    r"none|null|nan|n/?a|unknown|(en|de|fr|es|zh|ja|ko)([-_]\w+)?|english|chinese|python", re.I
)
_UNITS = {"m": r"m|met(er|re)s?", "mm": r"mm|millimet(er|re)s?"}
_CLOCK_ROWS = 100
_MOST_ATTRIBUTES, _LONGEST_ATTRIBUTE = 200, 500


class FactFinder:
    """For one recording. What is said nearer to an episode outranks what is said of the file."""

    def __init__(self, recording: str, tree: Tree, read: Callable[[Stored], Array], sidecars: Sequence[Note]) -> None:
        self._recording, self._tree, self._read, self._sidecars = recording, tree, read, sidecars
        self._small: dict[str, dict[str, Stored]] = defaultdict(dict)
        for path, stored in tree.arrays.items():
            group, name = posixpath.split(path)
            is_list = name.endswith("_names") and stored.rows <= MAX_KEYS and len(stored.shape) == 1
            if name.lower() in NOTED_KEYS and (stored.shape in ((), (1,)) or is_list):
                self._small[group][name] = stored
        self._metadata_groups: dict[str, list[str]] = defaultdict(list)
        for path in tree.attrs:
            if roles.METADATA_GROUP.fullmatch(posixpath.basename(path)):
                self._metadata_groups[posixpath.dirname(path)].append(path)
        self._notes, self._facts, self._lists = cache(self._notes_from), cache(self._combine), cache(self._by_episode)
        lists = (sidecar["episodes"] for sidecar in sidecars if isinstance(sidecar.get("episodes"), list))
        entries = (entry for listed in lists for entry in listed if isinstance(entry, dict))
        self._listed = {str(entry.get("episode_id")): entry for entry in entries}

    def _by_episode(self, root: str) -> dict[str, list[Any]]:
        """What a buffer notes for each episode: in arrays, or as ZarrRecorder does, in lists among its attributes."""
        attrs, meta = self._tree.attrs.get(root, {}), below(posixpath.join(root, "meta"), self._tree.arrays)
        lists = {"task": attrs.get("episode_tasks"), "success": attrs.get("episode_success")}
        for key in (key for key in (*SUCCESS_KEYS, *TASK_KEYS) if key in meta and "episode_ends" in meta):
            if meta[key].shape == meta["episode_ends"].shape:
                lists[key] = plain(self._read(meta[key]).tolist())
        return {key: values for key, values in lists.items() if isinstance(values, list)}

    @cached_property
    def _held_out(self) -> dict[str, str]:
        """By episode: its split, if robomimic's group `mask` lists it as not for training."""
        masks = below("mask", self._tree.arrays)
        lists = {name: masks[name] for name in ("val", "valid", "validation", "test") if name in masks}
        names = {split: self._read(stored).tolist() for split, stored in lists.items() if len(stored.shape) == 1}
        return {str(plain(name)): split for split, listed in names.items() for name in listed}

    def of(self, cut: Cut) -> Facts:
        facts, number = self._facts(cut.group), re.search(r"\d+$", cut.label)
        if split := self._held_out.get(posixpath.basename(cut.label)):
            facts = replace(facts, attributes=facts.attributes | {SPLIT: split})
        if not number:
            return facts
        index = int(number[0])
        lists = self._lists(cut.root).items() if cut.span else ()
        values = self._listed.get(str(index), {}) | {key: column[index] for key, column in lists if index < len(column)}
        listed = [Note("the list of episodes", values)]
        task, place = _task(listed)
        facts = replace(facts, tasks=((task, 0),), task_from=place) if task else facts
        success = facts.success if _success(listed) is None else _success(listed)
        return replace(facts, success=success, attributes=facts.attributes | scalars(listed[0]))

    def _notes_from(self, group: str) -> list[Note]:
        notes, packed = [], []
        for path in (group, *self._metadata_groups[group]):
            small = {name: plain(self._read(stored)) for name, stored in self._small.get(path, {}).items()}
            note = Note(f"the group /{path}" if path else "the file", self._tree.attrs.get(path, {}) | small)
            notes.append(note)
            packed += [(note.place, _parsed(note[key])) for key in note if roles.METADATA_GROUP.fullmatch(key)]
        notes += [Note(place, inner) for place, inner in packed if isinstance(inner, dict)]
        above = self._notes(posixpath.dirname(group)) if group else self._sidecars
        return [*notes, *above]

    def _combine(self, group: str) -> Facts:
        notes, folders = self._notes(group), self._recording.split("/")[:-1]
        success = _success(notes)
        if success is None and re.search(r"(^|/)(failure|failed_episodes)/|_failed\.\w+$", self._recording):
            success = False
        elif success is None and {"success", "success_episodes"} & set(folders):
            success = True
        task, place = _task(notes)
        # RoboMIND names the task only in the folder above these.
        for above, folder in itertools.pairwise(folders):
            if not task and folder in ("success_episodes", "failed_episodes"):
                task, place = above.replace("_", " "), "the folder's name"
        names = {kind: listed for kind, key in _NAMES.items() if (listed := name_list(_first(notes, (key,))))}
        robot = _first(notes, ("robot_type", "robot_name", "robot"))
        unit = unit_of(_first(notes, ("depth_unit", "depth_units")))
        simulated = _first(notes, ("env_args", "env_info", "model_file")) is not None
        attributes = {key: value for note in reversed(notes) for key, value in scalars(note).items()}
        tasks, robot, remarks = ((task, 0),) if task else (), robot if isinstance(robot, str) else "", _remarks(notes)
        facts = Facts(_rate(notes), tasks, success, robot, names, unit, simulated, tuple(remarks), attributes, place)
        return replace(facts, convention=self._tree.convention)


def _remarks(notes: Sequence[Note]) -> Iterator[Remark]:
    if _first(notes, ("macros_image_convention",)) == "opengl":
        text = "The recording says that its pictures are stored bottom row first. They are kept so"
        yield notice("upside_down", f'{text}; `cameras: {{"*": {{flip: vertical}}}}` turns them upright.')
    for key, text in ((key, _text(note.get(key))) for note in notes for key in TASK_KEYS):
        if _NO_INSTRUCTION.fullmatch(text):
            yield about(key, notice("no_instruction", f"holds '{text}', which is no instruction and so not the task."))


def scalars(note: Mapping[str, Any]) -> Attributes:
    """The single numbers and short texts of a note. Long ones are whole documents, such as a simulator's scene."""
    attributes: Attributes = {}
    for key, value in zip(note, map(_single, note.values()), strict=True):
        is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
        is_short_text = isinstance(value, str) and len(value) <= _LONGEST_ATTRIBUTE
        if len(attributes) < _MOST_ATTRIBUTES and (is_number or is_short_text):
            attributes[plain(key)] = plain(value)
    return attributes


def single_value(path: str) -> Omission:
    """Why an array of one value is no feature."""
    if posixpath.basename(path).lower() in NOTED_KEYS:
        return Omission("it is a note on the episode, such as its rate or task", is_expected=True)
    return Omission("it is a single value, not one for each step")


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
            inner = ((f"'{key}' in {note.place}", _parsed(value)) for key, value in note.items())
            yield from _nested([Note(place, parsed) for place, parsed in inner if isinstance(parsed, dict)], depth + 1)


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


def _task(notes: Sequence[Note]) -> tuple[str, str]:
    """The task, and where it was found. Both are empty if there is none."""
    for keys, where in ((TASK_KEYS[:-1], notes), (TASK_KEYS[:3] + ("lang",), _nested(notes)), (TASK_KEYS[-1:], notes)):
        for note in where:
            for key in keys:
                if (text := _text(note.get(key))) and not _NO_INSTRUCTION.fullmatch(text):
                    return text, f"'{key}' in {note.place}"
    return "", ""


def _text(value: Any) -> str:
    """Of several wordings, the first."""
    value = _parsed(value)
    if isinstance(value, dict):
        return _text(value.get("seen"))
    if isinstance(value, list):
        return _text(value[0]) if value else ""
    return str(plain(value)).strip() if isinstance(value, str) else ""


def _success(notes: Sequence[Note]) -> bool | None:
    truth = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    success, failure = (truth.get(str(_first(notes, keys)).lower()) for keys in (SUCCESS_KEYS, ("failure", "failed")))
    return False if success is None and failure else success


def name_list(value: Any) -> tuple[str, ...]:
    value = _parsed(value)
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",")]
    return tuple(value) if isinstance(value, list) and all(isinstance(name, str) for name in value) else ()


def unit_of(value: Any) -> str:
    return next((unit for unit, words in _UNITS.items() if re.fullmatch(words, str(value).lower())), "")


def task_runs(texts: Iterable[object]) -> tuple[tuple[str, int], ...]:
    """Each text, and the row from which it holds. An empty one changes nothing."""
    rows = ((text, row) for row, value in enumerate(texts) if (text := str(value or "").strip()))
    return tuple(next(run) for _, run in itertools.groupby(rows, lambda pair: pair[0]))


def with_rows(facts: Facts, streams: Sequence[Stream], reader: StreamReader) -> Facts:
    """Success, the task and the time may be stored with every step."""
    # Of several tasks the last one counts, so the convention's first choice comes last.
    ranks = {key: rank for rank, key in enumerate(reversed(facts.convention.tasks))}
    for stream in sorted(streams, key=lambda stream: ranks.get(stream.key, -1)):
        name = posixpath.basename(stream.key).lower()
        is_flag = stream.form == "array" and stream.shape in ((), (1,))
        if name in SUCCESS_KEYS and is_flag and facts.success is None and not (stream.role and not stream.row_map):
            recorded = stream.as_recorded
            facts = replace(facts, success=bool(np.any(reader.values(recorded, range(recorded.rows)) > 0)))
        elif (name in TASK_KEYS or stream.key in ranks) and stream.form == "text" and stream.rows and not stream.role:
            texts = [str(text).strip() for text in reader.values(stream, range(stream.rows))]
            if stream.rows not in {other.rows for other in streams if other.form != "text"}:
                texts = texts[:1]
            if tasks := task_runs(texts):
                facts = replace(facts, tasks=tasks, task_from=f"the array '{stream.key}'")
        elif is_flag and roles.clock_owner(stream.key) is not None and stream.rows > 2 and not facts.clock:
            with suppress(BadEpisodeError):
                times = reader.values(stream, range(min(stream.rows, _CLOCK_ROWS))).ravel()
                step = float(np.median(np.diff(times.astype(np.float64))))
                facts = replace(facts, clock=(stream.key, step) if 0 < step < math.inf else None)
    return facts
