"""Versions on a disk: the dataset is a plain folder, and all else lives in a hidden folder beside it."""

import ctypes
import errno
import os
import sys
import time
import uuid
from pathlib import Path

from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.store import Store, check_name

SIDE_SUFFIX = ".robodata"


class DiskStore(Store):
    """Publishes by exchanging the dataset's folder for a staged one."""

    def __init__(self, location: LocalLocation) -> None:
        # If the place is a link, the folder that it leads to is the one to swap.
        self._root = Path(location.resolved())
        self.location = location
        self._side = LocalLocation(self._root.with_name(f".{self._root.name}{SIDE_SUFFIX}"))

    @property
    def pieces(self) -> Location:
        return self._side / "pieces"

    @property
    def cache(self) -> Location:
        return self._side / "cache"

    def current(self) -> Location | None:
        if self._root.is_dir() and not any(self._root.iterdir()):
            return None
        return self.location if self._root.exists() else None

    def version(self, name: str) -> Location:
        kept = {old: self._side / kind / old for kind in ("versions", "pins") for old in (self._side / kind).children()}
        if name not in kept:
            raise RobodataError(f"{self.location} has no version or pin '{name}'. {suggest(name, sorted(kept))}")
        return kept[name]

    def stage(self) -> Location:
        # A fresh name each time: a worker of a killed build may still be writing to the last one.
        stage = self._side / "staging" / uuid.uuid4().hex
        stage.path.mkdir(parents=True)
        return stage

    def publish(self, stage: Location, keep: int | None) -> None:
        assert isinstance(stage, LocalLocation)
        _flush_tree(stage)
        retired = stage.path
        if self._root.is_dir():
            stage.path.chmod(self._root.stat().st_mode)
        if self.current() is None:
            stage.path.replace(self._root)
        elif not exchange(stage.path, self._root):
            ready, retired = self._side.path / "ready", self._side.path / "retired"
            stage.path.rename(ready)
            self._root.rename(retired)
            try:
                ready.rename(self._root)
            except OSError:
                # This one takes no new space, and brings the old version back.
                os.replace(retired, self._root)
                raise
        _flush(self._root.parent)
        if keep is not None:
            self._retain(retired, keep - 1)
        self.pieces.remove()
        self._tidy()

    def _retain(self, retired: Path, count: int) -> None:
        versions = self._side / "versions"
        names = sorted(versions.children())
        if retired.exists():
            number = int(names[-1].split("-")[0]) + 1 if names else 1
            names.append(f"{number:06d}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(retired.stat().st_mtime))}")
            versions.path.mkdir(exist_ok=True)
            retired.rename(versions.path / names[-1])
        for name in names[: max(0, len(names) - count)]:
            # Moved first, so that no half-deleted version is ever listed.
            (versions / name).path.rename((self._side / "staging" / name).path)

    def pin(self, name: str) -> Location:
        check_name(name, "a pin's name")
        pinned = self._side / "pins" / name
        if not pinned.exists():
            stage = self.stage()
            assert isinstance(stage, LocalLocation)
            for path in self.location.walk():
                carry(self.location, stage, path)
            _flush_tree(stage)
            pinned.path.parent.mkdir(exist_ok=True)
            stage.path.rename(pinned.path)
        return pinned

    def _lock_path(self) -> Path:
        if any(part.startswith(".") and part.endswith(SIDE_SUFFIX) for part in self._root.parts):
            raise RobodataError(f"{self.location} is a kept version, which never changes. Work on a copy of it.")
        self._side.path.mkdir(parents=True, exist_ok=True)
        return self._side.path / "lock"

    def _begin(self) -> None:
        ready = self._side.path / "ready"
        if ready.exists() and self.current() is None:
            ready.replace(self._root)
        self._tidy()

    def _tidy(self) -> None:
        for name in ("staging", "ready", "retired"):
            (self._side / name).remove()


def carry(old: Location, new: Location, path: str, new_path: str | None = None) -> None:
    """Takes a file into another version. Only data and videos share bytes: tools rewrite the rest in place."""
    if path.startswith(("data/", "videos/")):
        (old / path).share_with(new / (new_path or path))
    else:
        (old / path).copy_to(new / (new_path or path))


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step. False where the system or the file system cannot."""
    if sys.platform not in ("linux", "darwin"):
        return False
    libc = ctypes.CDLL(None, use_errno=True)
    swap, working_directory = 2, -100  # RENAME_EXCHANGE and RENAME_SWAP; AT_FDCWD
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(working_directory, bytes(first), working_directory, bytes(second), swap)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(bytes(first), bytes(second), swap)
    else:
        return False
    code = ctypes.get_errno()
    if failed and code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code), str(second))
    return not failed


def _flush_tree(root: LocalLocation) -> None:
    """Without this, a power cut could leave the new names pointing at empty files."""
    files = [root.path / path for path in root.walk()]
    folders = {folder for file in files for folder in file.parents if folder.is_relative_to(root.path)}
    for path in (*files, *folders):
        _flush(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
