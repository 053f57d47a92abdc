"""Records a replay buffer that zarr 2 and Diffusion Policy read."""

import json
import os
from pathlib import Path
from typing import Any

import filelock
import numcodecs
import numpy as np
import zarr
from zarr.storage import LocalStore, StorePath

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recorders.recorder import Recorder, chunk_rows, make_folder
from robodata_pipelines.recordings.formats.container import MAX_ROWS
from robodata_pipelines.storage.location import LocalLocation

_ENDS = "meta/episode_ends"


class ZarrRecorder(Recorder):
    """Creates a zarr v2 buffer compressed with Blosc-zstd, or appends to one.

    A take's chunks are written past the arrays' declared ends. Only `end_episode` moves those, and `episode_ends` last.
    """

    def __init__(self, path: str | os.PathLike[str], fps: float | str | None = None, task: str | None = None) -> None:
        super().__init__(fps, task)
        self._root = LocalLocation(Path(path).absolute())
        make_folder(self._root.path)
        visible = [name for name in self._root.children() if not name.startswith(".")]
        if visible and not (self._root / ".zgroup").exists():
            raise RobodataError(f"{path} exists and is no zarr v2 buffer. Record to another path.")
        self._lock = filelock.FileLock(self._root.path / ".recorder.lock", thread_local=False)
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
        group = zarr.open_group(self._root.path, mode="a", zarr_format=2)
        data = group.require_group("data")
        group.require_group("meta")
        if _ENDS not in group:
            if list(data.keys()):
                raise RobodataError(f"{self._root} has data but no '{_ENDS}'. Restore it, or record to another path.")
            self._create(_ENDS, (), np.dtype(np.int64))
        self._ends: list[int] = zarr.open_array(self._root.path / _ENDS, mode="r")[:].tolist()  # type: ignore[union-attr]
        self._attrs: dict[str, Any] = dict(group.attrs)
        if self._fps and self._ends and self._attrs.get("fps", self._fps) != self._fps:
            raise RobodataError(
                f"{self._root} was recorded at {self._attrs['fps']} fps. Use that rate, or another path."
            )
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
        zarr.create_array(
            self._root.path,
            name=path,
            shape=(0, *shape),
            dtype=dtype,
            chunks=(chunk_rows(shape, dtype), *shape),
            compressors=numcodecs.Blosc("zstd", clevel=3, shuffle=numcodecs.Blosc.BITSHUFFLE),
            zarr_format=2,
        )

    def _metadata(self, path: str) -> dict[str, Any]:
        return dict(json.loads((self._root / path / ".zarray").read_bytes()))

    def _write(self, path: str, rows: Array, start: int) -> None:
        if path not in self._open_arrays:
            if not (self._root / path / ".zarray").exists():
                self._create(path, rows.shape[1:], rows.dtype)
            # The same array with an end far away, which exists only in this process.
            metadata: Any = self._metadata(path) | {"shape": (MAX_ROWS, *rows.shape[1:])}
            place = StorePath(LocalStore(self._root.path), path)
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
