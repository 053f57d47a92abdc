"""The recorders. They take steps, check them against the first, and hold only a few in memory."""

import json
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import filelock
import h5py
import numpy as np

from robodata_pipelines.deferred import numcodecs, zarr
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.container import MAX_ROWS
from robodata_pipelines.recordings.layouts.base import ONE_EPISODE
from robodata_pipelines.settings.option_types import parse_rate
from robodata_pipelines.storage.location import LocalLocation

_CHUNK_BYTES = 2 << 20
StepSchema = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]
_ENDS = "meta/episode_ends"


def chunk_rows(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return int(np.clip(_CHUNK_BYTES // (np.prod(shape, dtype=int) * dtype.itemsize), 1, 4096))


class Recorder(ABC):
    """A take becomes an episode at `end_episode`. One that is open when the recorder closes is discarded."""

    def __init__(self, path: str | os.PathLike[str], fps: float | str | None, task: str | None) -> None:
        try:
            rate = None if fps is None else parse_rate(fps)
        except ValueError as error:
            raise RobodataError(f"fps: {error}.") from None
        self._fps = rate and (int(rate) if rate.denominator == 1 else float(rate))
        self._folder, self._task = Path(path).absolute(), task
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = f"The folder {self._folder} cannot be made: {error.strerror}"
            raise RobodataError(f"{cause}. Record to another path.") from error
        self._schema: StepSchema = {}
        self._pending: dict[str, list[Array]] = {}
        self._steps, self._closed = 0, False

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
            remedy = "Use text such as 'arm/qpos', where no name starts with a dot."
            raise RobodataError(f"{key!r} cannot be a key. {remedy}")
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
        remedy = "Cast it first."
        raise RobodataError(f"'{key}' is {rows.dtype}, and the {dtype} of earlier steps would change it. {remedy}")
    return copy


class Hdf5Recorder(Recorder):
    """Writes `episode_<n>.hdf5` into a folder, going on from the highest number there.

    A take is written under a hidden name, and renamed once it is whole.
    """

    def __init__(self, path: str | os.PathLike[str], fps: float | str | None = None, task: str | None = None) -> None:
        super().__init__(path, fps, task)
        self._partial = self._folder / f".take-{uuid.uuid4().hex}"
        self._file: h5py.File | None = None

    def _numbers(self) -> list[int]:
        matches = (re.fullmatch(r"episode_(\d+)\.hdf5", name) for name in os.listdir(self._folder))
        return [int(match[1]) for match in matches if match]

    @property
    def n_episodes(self) -> int:
        return len(self._numbers())

    def _append(self, key: str, rows: Array, offset: int) -> None:
        if self._file is None:
            self._file = h5py.File(self._partial, "w")
        shape = rows.shape[1:]
        if key not in self._file:
            chunks = (min(chunk_rows(shape, rows.dtype), 256), *shape)
            self._file.create_dataset(key, (0, *shape), rows.dtype, maxshape=(None, *shape), chunks=chunks)
        self._file[key].resize(offset + len(rows), axis=0)
        self._file[key][offset:] = rows

    def _commit(self, steps: int, task: str | None, success: bool | None) -> None:
        assert self._file is not None
        facts = {"fps": self._fps, "task": task, "success": success, ONE_EPISODE: True}
        self._file.attrs.update({name: value for name, value in facts.items() if value is not None})
        self._file.close()
        with self._partial.open("r+b") as file:
            os.fsync(file.fileno())
        with filelock.FileLock(self._folder / ".recorder.lock"):
            self._partial.rename(self._folder / f"episode_{max(self._numbers(), default=-1) + 1}.hdf5")

    def _forget(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None
        self._partial.unlink(missing_ok=True)


class ZarrRecorder(Recorder):
    """Creates or appends to a Blosc-zstd buffer in zarr v2, which zarr 2 and Diffusion Policy read.

    A take's chunks are written past the arrays' declared ends. Only `end_episode` moves those, and `episode_ends` last.
    """

    def __init__(self, path: str | os.PathLike[str], fps: float | str | None = None, task: str | None = None) -> None:
        super().__init__(path, fps, task)
        self._root = LocalLocation(self._folder)
        visible = [name for name in self._root.children() if not name.startswith(".")]
        if visible and not (self._root / ".zgroup").exists():
            raise RobodataError(f"{path} exists and is no zarr v2 buffer. Record to another path.")
        self._lock = filelock.FileLock(self._folder / ".recorder.lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise RobodataError(f"Another recorder is writing to {path}. Close it, or use another path.") from None
        self._open_arrays: dict[str, Any] = {}
        try:
            self._resume()
        except BaseException:
            self._lock.release()
            raise

    def _resume(self) -> None:
        group = zarr.open_group(self._folder, mode="a", zarr_format=2)
        data = group.require_group("data")
        group.require_group("meta")
        if _ENDS not in group:
            if list(data.keys()):
                raise RobodataError(f"{self._root} has data but no '{_ENDS}'. Restore it, or record to another path.")
            self._create(_ENDS, (), np.dtype(np.int64))
        self._ends: list[int] = zarr.open_array(self._folder / _ENDS, mode="r")[:].tolist()
        self._attrs: dict[str, Any] = dict(group.attrs)
        if self._fps and self._ends and self._attrs.get("fps", self._fps) != self._fps:
            remedy = "Use that rate, or another path."
            raise RobodataError(f"{self._root} was recorded at {self._attrs['fps']} fps. {remedy}")
        for key, array in data.members(max_depth=None) if self._ends else ():
            if isinstance(array, zarr.Array):
                if array.shape[0] < self._rows:
                    raise RobodataError(f"'{key}' in {self._root} is shorter than its episodes. Use another path.")
                self._schema[key] = array.shape[1:], array.dtype
        self._forget()

    @property
    def n_episodes(self) -> int:
        return len(self._ends)

    @property
    def _rows(self) -> int:
        return self._ends[-1] if self._ends else 0

    def _create(self, path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        blosc = numcodecs.Blosc("zstd", clevel=3, shuffle=numcodecs.Blosc.BITSHUFFLE)
        layout = {"shape": (0, *shape), "dtype": dtype, "chunks": (chunk_rows(shape, dtype), *shape)}
        zarr.create_array(self._folder, name=path, **layout, compressors=blosc, zarr_format=2)

    def _metadata(self, path: str) -> dict[str, Any]:
        return dict(json.loads((self._root / path / ".zarray").read_bytes()))

    def _write(self, path: str, rows: Array, start: int) -> None:
        if path not in self._open_arrays:
            if not (self._root / path / ".zarray").exists():
                self._create(path, rows.shape[1:], rows.dtype)
            # The same array with an end far away, which exists only in this process.
            metadata: Any = self._metadata(path) | {"shape": (MAX_ROWS, *rows.shape[1:])}
            place = zarr.storage.StorePath(zarr.storage.LocalStore(self._folder), path)
            self._open_arrays[path] = zarr.Array(zarr.AsyncArray(metadata, place, {"write_empty_chunks": True}))
        self._open_arrays[path][start : start + len(rows)] = rows

    def _declare(self, path: str, rows: int) -> None:
        metadata = self._metadata(path)
        if metadata["shape"][0] != rows:
            metadata["shape"][0] = rows
            (self._root / path / ".zarray").write_bytes(json.dumps(metadata, indent=2).encode())

    def _append(self, key: str, rows: Array, offset: int) -> None:
        self._write(f"data/{key}", rows, self._rows + offset)

    def _commit(self, steps: int, task: str | None, success: bool | None) -> None:
        count, end = len(self._ends), self._rows + steps
        for name, value in (("episode_tasks", task), ("episode_success", success)):
            if value is not None or name in self._attrs:
                self._attrs[name] = [*(self._attrs.get(name, []) + [None] * count)[:count], value]
        self._attrs |= {"fps": self._fps} if self._fps else {}
        (self._root / ".zattrs").write_bytes(json.dumps(self._attrs).encode())
        self._write(_ENDS, np.array([end]), count)
        for key in self._schema:
            self._declare(f"data/{key}", end)
        self._declare(_ENDS, count + 1)
        self._ends.append(end)

    def _forget(self) -> None:
        # The next take writes over the chunks. A first take must not fix the keys, though.
        if not self._ends:
            self._open_arrays.clear()
            for name, entry in (self._root / "data").children().items():
                if entry.is_dir:
                    (self._root / "data" / name).remove()
            return
        for key in self._schema:
            self._declare(f"data/{key}", self._rows)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._lock.release()
