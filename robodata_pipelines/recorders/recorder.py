"""What both recorders share: taking steps, checking them against the first, and holding only a few in memory."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.pixels import Array
from robodata_pipelines.settings.options import parse_rate

_CHUNK_BYTES = 2 << 20
StepSchema = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]


def chunk_rows(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return int(np.clip(_CHUNK_BYTES // (np.prod(shape, dtype=int) * dtype.itemsize), 1, 4096))


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RobodataError(f"The folder {path} cannot be made: {error.strerror}. Record to another path.") from error


class Recorder(ABC):
    """A take becomes an episode at `end_episode`. One that is open when the recorder closes is discarded."""

    def __init__(self, fps: float | str | None, task: str | None) -> None:
        try:
            rate = None if fps is None else parse_rate(fps)
        except ValueError as error:
            raise RobodataError(f"fps: {error}.") from None
        self._fps = rate and (int(rate) if rate.denominator == 1 else float(rate))
        self._task = task
        self._schema: StepSchema = {}
        self._pending: dict[str, list[Array]] = {}
        self._steps = 0
        self._closed = False

    @property
    @abstractmethod
    def n_episodes(self) -> int: ...

    @abstractmethod
    def _append(self, key: str, rows: Array, offset: int) -> None:
        """Stores rows of the take where no reader sees them yet."""

    @abstractmethod
    def _commit(self, steps: int, task: str | None, success: bool | None) -> None: ...

    @abstractmethod
    def _forget(self) -> None:
        """Drops what `_append` stored."""

    def add_step(self, step: Mapping[str, Any]) -> None:
        """Adds one value for each key. Nested dicts become groups."""
        self._add({key: _as_array(key, value)[None] for key, value in _flattened(step)})

    def add_episode(self, episode: Mapping[str, Any], task: str | None = None, success: bool | None = None) -> None:
        """Adds a whole episode: an array for each key, with time on the first axis."""
        if self._steps:
            raise RobodataError("An episode is in progress. Call `end_episode` or `discard_episode` first.")
        values = dict(_flattened(episode))
        arrays = {key: value if hasattr(value, "shape") else _as_array(key, value) for key, value in values.items()}
        lengths = {key: array.shape[0] if array.shape else 0 for key, array in arrays.items()}
        if len(set(lengths.values())) != 1:
            raise RobodataError(f"An episode's arrays must have equal lengths, but they have {lengths}.")
        try:
            for start in range(0, max(lengths.values()), 16):
                self._add({key: np.asarray(array[start : start + 16]) for key, array in arrays.items()})
        except BaseException:
            self.discard_episode()
            raise
        self.end_episode(task, success)

    def end_episode(self, task: str | None = None, success: bool | None = None) -> None:
        if not isinstance(task or self._task, str | None):
            raise RobodataError("`task` must be text. The episode is still open.")
        if not self._steps:
            raise RobodataError("The episode has no steps. Call `add_step` first.")
        try:
            for key in self._schema:
                self._flush(key)
            self._commit(self._steps, task or self._task, None if success is None else bool(success))
        finally:
            self.discard_episode()

    def discard_episode(self) -> None:
        """Drops the take in progress."""
        self._pending, self._steps = {}, 0
        self._forget()
        if not self.n_episodes:
            self._schema = {}

    def close(self) -> None:
        if not self._closed:
            self.discard_episode()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add(self, rows: dict[str, Array]) -> None:
        if self._closed:
            raise RobodataError("The recorder is closed. Open another.")
        schema = self._schema or {key: (block.shape[1:], block.dtype) for key, block in rows.items()}
        if set(rows) != set(schema) or not rows:
            keys = some(rows, 30) or "none"
            raise RobodataError(f"Every step needs the keys {some(schema, 30)}, but this has {keys}.")
        # Copies, because a control loop often fills the same buffers again.
        checked = {key: _conformed(key, block, *schema[key]) for key, block in rows.items()}
        self._schema = schema
        self._steps += len(next(iter(rows.values())))
        try:
            for key, block in checked.items():
                self._pending.setdefault(key, []).append(block)
                if len(self._pending[key]) * len(block) >= chunk_rows(*schema[key]):
                    self._flush(key)
        except BaseException:
            self.discard_episode()
            raise

    def _flush(self, key: str) -> None:
        if blocks := self._pending.pop(key, None):
            rows = np.concatenate(blocks)
            self._append(key, rows, self._steps - len(rows))


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if not isinstance(key, str) or not re.fullmatch(r"[^./\\][^/\\]*(/[^./\\][^/\\]*)*", key):
            raise RobodataError(
                f"{key!r} cannot be a key. Use text such as 'arm/qpos', where no name starts with a dot."
            )
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _as_array(key: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except ValueError:
        raise RobodataError(f"'{key}' holds lists of different lengths. Give an array of one shape.") from None


def _conformed(key: str, rows: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if rows.dtype.kind not in "biuf" or 0 in rows.shape:
        raise RobodataError(f"'{key}' must hold numbers, not {rows.dtype} of shape {rows.shape[1:]}.")
    if rows.shape[1:] != shape:
        raise RobodataError(f"'{key}' has shape {rows.shape[1:]}, but earlier steps have {shape}.")
    with np.errstate(all="ignore"):
        copy = rows.astype(dtype)
    if rows.dtype != dtype and not np.array_equal(copy, rows, equal_nan=True):
        raise RobodataError(
            f"'{key}' is {rows.dtype}, and the {dtype} of earlier steps would change it. Cast it first."
        )
    return copy
