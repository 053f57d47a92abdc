"""Finds the arrays in what a file holds: a column for each key of its steps, and notes for the rest."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats.container import MAX_KEYS, MAX_NESTING, plain
from robodata_pipelines.recordings.formats.folders import cells, names
from robodata_pipelines.recordings.formats.folders.documents import OnDisk, Unusable
from robodata_pipelines.recordings.formats.folders.pickles import Foreign
from robodata_pipelines.recordings.formats.folders.series import skips
from robodata_pipelines.recordings.ordering import natural

Column = Array | OnDisk | Unusable
CLOCK = "timestamp_ns"
"""The key of the times that names give."""
_LONGEST_NOTE = 32
_WRAPPER = re.compile(r"data|steps|frames|records|rows|samples|trajectory|transitions|episode|value|arr_0", re.I)
_NUMBERED = re.compile(r"(.*?[a-z].*?)[-_. \[]?(\d+)\]?([_.]\D*)?", re.IGNORECASE)
_PREFIXED = re.compile(rf"({names.SIGNAL.pattern})[_.](.+)", re.IGNORECASE)
_NO_JOINT = re.compile(r"(^|[_.])(type|mode|valid|mask|source|is_pad)$", re.IGNORECASE)
_USUAL_NAMES = {"joint": "joints", "j": "joints", "q": "qpos", "joint_angle": "joint_angles"}


@dataclass(frozen=True)
class Large:
    """Stands for a picture or another large value of one step, which `read` takes from its file again."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], Any]


def is_bookkeeping(key: str) -> bool:
    return roles.clock_owner(key) is not None or roles.is_bookkeeping(key, "float64")


@dataclass(eq=False)
class Table:
    """What one file holds, or one series of files. A key is empty if the file is just that array."""

    name: str
    columns: dict[str, Column] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, list[str]] = field(default_factory=dict)
    """For a vector that was joined from columns: their keys."""
    is_dated: bool = False
    """Whether its steps are named by their times."""

    def add(self, key: str, value: Any, depth: int = 0) -> None:
        """A value that is stored once in the file."""
        self._check_room(depth)
        name = posixpath.basename(key)
        if isinstance(value, dict):
            self._add_dict(key, value, depth)
        elif isinstance(value, np.ndarray) and value.dtype.names:
            self._add_dict(key, {member: value[member] for member in value.dtype.names}, depth)
        elif isinstance(value, Foreign | Unusable | OnDisk):
            self.columns[key] = _foreign(value) if isinstance(value, Foreign) else value
        elif isinstance(value, list | np.ndarray) and np.ndim(value if isinstance(value, np.ndarray) else [0]):
            is_text = len(value) and isinstance(value[0], str)
            if name and len(value) <= MAX_KEYS and (is_text or (len(value) == 1 and np.isscalar(value[0]))):
                self.notes.setdefault(name, plain(value))
            if not (
                name in self.notes and (len(value) == 1 or name.lower().endswith(("names", "instructions", "texts")))
            ):
                has_steps = len(value) and isinstance(value[0], dict) and _WRAPPER.fullmatch(name)
                self.add_steps(posixpath.dirname(key) if has_steps else key, value, depth)
        elif name and value is not None and not isinstance(value, bytes):
            self.notes.setdefault(name, plain(value))

    def _check_room(self, depth: int) -> None:
        if depth > MAX_NESTING or len(self.columns) > MAX_KEYS:
            limits = f"{MAX_NESTING} levels of nesting or {MAX_KEYS:,} keys"
            raise BadEpisodeError(
                f"{self.name} is beyond the limit of {limits}. Store a list of steps, or plain arrays"
            )

    def _add_dict(self, key: str, values: dict[str, Any], depth: int) -> None:
        times = [names.time_in(name) for name in values] if names.time_in(next(iter(values), "")) else [None]
        if len(values) > 1 and all(time and not time[1] for time in times):
            order = sorted(zip((time[0] for time in times if time), values, strict=True))
            self.add_steps(key, [values[name] for _, name in order], depth)
            self.add_clock(key, [time for time, _ in order])
        elif len(values) > 8 and all(re.fullmatch(r"[0-9]{1,18}", name) for name in values):
            # As pandas writes a column, with the numbers of its rows.
            self.add_steps(key, [values[name] for name in sorted(values, key=int)], depth)
            if skips(sorted(map(int, values))):
                self.add_steps("index", sorted(map(int, values)))
        elif _is_split(values):
            self._add_dict(
                key,
                dict(zip(map(str, values["columns"]), map(list, zip(*values["data"], strict=True)), strict=True)),
                depth + 1,
            )
        elif key and _is_note(posixpath.basename(key), values):
            note = {name: plain(value) for name, value in values.items()}
            self.notes |= {posixpath.basename(key): note} | ({"meta": note} if key == "info" else {})
        else:
            for name, value in values.items():
                self.add(_joined(key, name), value, depth + 1)

    def add_clock(self, key: str, times: Sequence[int]) -> None:
        """Unless the steps hold their own."""
        self.is_dated = True
        if not any(roles.clock_owner(other) == key for other in self.columns):
            self.columns[_joined(key, CLOCK)] = np.array(times, np.int64)

    def add_steps(self, key: str, steps: Sequence[Any] | Array, depth: int = 0) -> None:
        """One value for each step."""
        self._check_room(depth)
        if isinstance(steps, np.ndarray):
            if steps.size:
                self.columns[key] = _as_bookkeeping(key, _usable(steps))
        elif any(isinstance(step, dict) for step in steps):
            # A spreadsheet's empty row.
            steps = [step for step in steps if not (not key and isinstance(step, dict) and _is_blank(step))]
            inner = dict.fromkeys(name for step in steps if isinstance(step, dict) for name in step)
            for name in inner:
                values = [step.get(name) if isinstance(step, dict) else None for step in steps]
                self.add_steps(_joined(key, name), values, depth + 1)
        elif not all(map(_is_absent, steps)):
            self.columns[key] = _as_bookkeeping(key, _column(key, steps))
        elif steps and steps[0] is None and (vector := _vector_of(key)) and roles.is_core(vector):
            self.columns[key] = Unusable("has no value in any row", is_damage=True)

    def join_vectors(self, whole: str = "") -> None:
        """Makes one array of `joint_0` to `joint_6`, or of `action_x` and `action_y`.

        A table that is named like a `whole` signal, and holds no other, is one array.
        """
        singles = [key for key, column in self.columns.items() if _is_single_number(column) and not is_bookkeeping(key)]
        named = defaultdict[str, list[str]](list)
        for key in singles:
            named[_vector_of(key)].append(key)
        vectors = {name: keys for name, keys in named.items() if name and len(keys) > 1}
        parts = [key for key in singles if roles.role(key) in ("observation", "action")]
        has_others = any(
            roles.role(key) == "action" != roles.role(whole) or roles.is_core(key)
            for key in self.columns
            if not roles.outcome(key)
        )
        for name, keys in (
            {"": parts} if whole and parts[1:] and len(vectors) < 2 and not has_others else vectors
        ).items():
            self._join(name, keys)

    def _join(self, name: str, keys: list[str]) -> None:
        if len(set(map(names.family, keys))) == 1:
            keys = sorted(keys, key=natural)
        parts = {key: self.columns[key] for key in keys}
        arrays = [part for part in parts.values() if isinstance(part, np.ndarray)]
        if name in self.columns or len(set(map(len, arrays))) > 1:
            return
        faults = [
            Unusable(f"(column '{key}') {part.reason}", True)
            for key, part in parts.items()
            if isinstance(part, Unusable)
        ]
        self.columns = {key: column for key, column in self.columns.items() if key not in parts}
        self.columns[name] = faults[0] if faults else np.stack(arrays, axis=1)
        if not keys[0].startswith("column_"):
            self.labels[name] = [posixpath.basename(key) for key in keys]


def _is_split(values: dict[str, Any]) -> bool:
    """Whether a dict has the headings of a table apart from its rows, as pandas can write it."""
    headings, rows = values.get("columns"), values.get("data")
    if values.keys() - {"index"} != {"columns", "data"} or not (isinstance(headings, list) and isinstance(rows, list)):
        return False
    return bool(rows) and len(set(map(str, headings))) == len(headings)


def _is_note(name: str, values: dict[str, Any]) -> bool:
    """Whether a dict describes the episode, and holds no steps."""
    if name == "info" or roles.METADATA_GROUP.fullmatch(name):
        lists = (value for value in values.values() if isinstance(value, list | np.ndarray | OnDisk))
        return all(len(value) <= _LONGEST_NOTE for value in lists)
    return bool(values) and all(isinstance(value, str) for value in values.values())


def _joined(key: str, name: str) -> str:
    return f"{key}/{plain(name).strip('/')}".strip("/")


def _is_single_number(column: Column) -> bool:
    if isinstance(column, Unusable):
        return column.is_damage
    return isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iuf"


def _vector_of(key: str) -> str:
    """The vector that a column of single numbers belongs to by its name, if any."""
    group, name = posixpath.split(key)
    numbered, prefixed = _NUMBERED.fullmatch(name), _PREFIXED.fullmatch(name)
    is_rate = roles.role(name) != "action" and prefixed and re.search(r"vel|effort|torque", prefixed.groups()[-1])
    if prefixed and not _NO_JOINT.search(name) and not is_rate:
        vector = prefixed[1]
    elif numbered:
        vector = numbered[1] + (numbered[3] or "")
    else:
        return ""
    vector = _USUAL_NAMES.get(vector.lower(), vector)
    return posixpath.join(group, re.sub(r"^observation[._]", "", vector))


def _as_bookkeeping(key: str, column: Column) -> Column:
    """A spreadsheet may have changed the form of a clock or a counter, or have sorted the rows by something else."""
    if not (is_bookkeeping(key) and isinstance(column, np.ndarray) and column.ndim == 1):
        return column
    is_clock = roles.clock_owner(key) is not None
    if is_clock and isinstance(column[0], str):
        return Unusable(f"has '{column[0][:40]}', which is no number and no date like 2025-03-01 14:05:59.5", True)
    if not is_clock and column.dtype.kind == "f" and (np.abs(column) < 2**53).all() and (column % 1 == 0).all():
        column = column.astype(np.int64)
    if column.dtype.kind in "iuf":
        falls = column[1:] < column[:-1]
        counts_once = not is_clock and len(np.unique(column)) == len(column)
        if falls.sum() > (0 if counts_once else max(1, len(column) / 3)):
            return Unusable(f"goes back in row {falls.argmax() + 2}, so the rows are not in their order", True)
    return column


def _foreign(value: Foreign) -> Unusable:
    return Unusable(f"holds a {value.name}, and a pickle is never run to make one")


def _is_blank(step: dict[str, Any]) -> bool:
    return len(step) > 1 and all(isinstance(value, str) and not value for value in step.values())


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, list | str) and not value)


def _usable(values: Array) -> Array:
    if values.dtype.kind == "M":
        return values.astype("datetime64[ns]").astype(np.int64)
    if values.dtype.kind == "m":
        return np.asarray(values / np.timedelta64(1, "s"))
    if values.dtype.kind == "U":
        return values.astype(object)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def objects(values: Sequence[Any]) -> Array:
    array = np.empty(len(values), object)
    array[:] = values
    return array


def _column(key: str, steps: Sequence[Any]) -> Column:
    first = next(step for step in steps if not _is_absent(step))
    if foreign := next((step for step in steps if isinstance(step, Foreign)), None):
        return _foreign(foreign)
    if any(isinstance(step, str) for step in steps) and all(np.isscalar(step) or step is None for step in steps):
        texts = ["" if step is None else plain(str(step)).strip() for step in steps]
        try:
            steps = cells.values_of(texts, cells.has_decimal_commas([texts]))
        except cells.UnclearError as error:
            return Unusable(str(error), is_damage=True)
        if isinstance(first := next((step for step in steps if step is not None), ""), str):
            return objects(texts)
    absent = next((row for row, step in enumerate(steps, 1) if _is_absent(step)), 0)
    # A sensor may miss a step. What a policy learns from may not.
    is_optional = isinstance(first, int | float) and not (
        is_bookkeeping(key) or roles.is_signal(_vector_of(key) or key)
    )
    if absent and not is_optional:
        return Unusable(f"has no value in row {absent}", is_damage=True)
    if all(isinstance(step, Large) for step in steps):
        return _on_disk(steps)
    if all(isinstance(step, bytes) for step in steps) or (_is_encoded(first) and all(map(_is_encoded, steps))):
        return objects([bytes(step) for step in steps])
    try:
        values = np.array([np.nan if step is None else step for step in steps] if absent else steps)
    except (ValueError, OverflowError):
        return Unusable("has rows that differ in size", is_damage=True)
    with suppress(ValueError):
        values = values.astype(np.float64) if values.dtype.kind == "U" else values
    if values.dtype.kind not in "biufMm":
        return Unusable("holds lists of something other than numbers")
    while isinstance(first, list) and first:
        first = first[0]
    # Written as text, a joint that rests at 0 looks like a whole number.
    is_measured = type(first) is int and not is_bookkeeping(key) and np.abs(values).max() < 2**53
    return values.astype(np.float64) if is_measured else _usable(values)


def _is_encoded(step: Any) -> bool:
    """As `cv2.imencode` gives a picture."""
    is_bytes = isinstance(step, np.ndarray) and step.dtype == np.uint8 and step.shape in ((step.size,), (step.size, 1))
    return is_bytes and pixels.is_encoded(step[:12].tobytes())


def as_large(value: Any, read: Callable[[], Any]) -> Any:
    """The value of one step file, or what stands for it."""
    if isinstance(value, bytes) or _is_encoded(value):
        return Large((), np.dtype(object), lambda: bytes(read()))
    is_large = isinstance(value, np.ndarray) and value.size > 1024 and value.dtype.kind in "biuf"
    return Large(value.shape, value.dtype, read) if is_large else value


def _on_disk(steps: Sequence[Large]) -> Column:
    if len({(step.shape, step.dtype) for step in steps}) > 1:
        return Unusable("has rows that differ in size", is_damage=True)

    def rows(start: int, stop: int) -> Array:
        values = [step.read() for step in steps[start:stop]]
        return objects(values) if steps[0].dtype.kind == "O" else np.stack(values)

    return OnDisk((len(steps), *steps[0].shape), steps[0].dtype, rows)
