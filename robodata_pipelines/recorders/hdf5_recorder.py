"""Records one HDF5 file an episode."""

import os
import re
import uuid
from pathlib import Path

import filelock
import h5py

from robodata_pipelines.pixels import Array
from robodata_pipelines.recorders.recorder import Recorder, chunk_rows, make_folder
from robodata_pipelines.recordings.layouts.base import ONE_EPISODE


class Hdf5Recorder(Recorder):
    """Writes `episode_<n>.hdf5` into a folder, going on from the highest number there.

    A take is written under a hidden name, and renamed once it is whole.
    """

    def __init__(self, path: str | os.PathLike[str], fps: float | str | None = None, task: str | None = None) -> None:
        super().__init__(fps, task)
        self._folder = Path(path).absolute()
        make_folder(self._folder)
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
