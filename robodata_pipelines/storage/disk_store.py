"""A dataset on a disk: a plain folder, with its lock, versions and pins in a hidden one beside it."""

import ctypes
import errno
import os
import re
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.storage.location import LocalLocation, Location, clear_partial_files, flush
from robodata_pipelines.storage.store import SAFE_NAME, TABLE_FOLDERS, Store, link_or_copy

SIDE_SUFFIX = ".robodata"


class DiskStore(Store):
    """The dataset is a plain folder, which is exchanged for a staged one. All else lies in a hidden one beside it."""

    def __init__(self, location: LocalLocation) -> None:
        # If the place is a link, the folder that it leads to is the one to swap.
        self._root = Path(location.resolved())
        self.location = location
        self._side = LocalLocation(self._root.with_name(f".{self._root.name}{SIDE_SUFFIX}"))
        self.staged_parts, self.cache = self._side / "pieces", self._side / "cache"

    def current(self) -> Location | None:
        if self._root.is_dir() and not any(self._root.iterdir()):
            return None
        return self.location if self._root.exists() else None

    def kept(self) -> dict[str, Location]:
        return {**{name: self._side / "versions" / name for name in self._versions()}, **self.pins()}

    def pins(self) -> dict[str, Location]:
        pins = self._side / "pins"
        return {name: pins / name for name in pins.children() if SAFE_NAME.fullmatch(name)}

    def unpin(self, name: str) -> None:
        # Moved first, so that no half-deleted pin is ever listed.
        (self._side / "pins" / name).path.replace(str(self.stage()))
        self._tidy()

    def count_versions(self) -> int:
        return len(self._versions()) + 1

    def withdraw(self) -> None:
        self._root.replace(str(self.stage()))
        flush(self._root.parent)
        self._tidy()

    def _versions(self) -> list[str]:
        return sorted(name for name in (self._side / "versions").children() if re.fullmatch(r"\d{6,}-\w+", name))

    def stage(self) -> LocalLocation:
        # A fresh name each time: a worker of a killed build may still be writing to the last one.
        stage = self._side / "staging" / uuid.uuid4().hex
        stage.path.mkdir(parents=True)
        return stage

    def _swap(self, stage: Location, keep: int | None) -> None:
        """Afterwards the stage holds the version that was current, if there was one."""
        assert isinstance(stage, LocalLocation)
        _flush_tree(stage)
        if self._root.is_dir():
            stage.path.chmod(self._root.stat().st_mode)
        if self.current() is None:
            stage.path.replace(self._root)
        elif not exchange(stage.path, self._root):
            ready = self._side.path / "ready"
            stage.path.rename(ready)
            self._root.rename(stage.path)
            try:
                ready.rename(self._root)
            except OSError:
                # This one takes no new space, and brings the old version back.
                os.replace(stage.path, self._root)
                raise
        flush(self._root.parent)

    def _prune(self, stage: Location, keep: int | None) -> None:
        assert isinstance(stage, LocalLocation)
        self.staged_parts.remove()
        versions, names = self._side / "versions", self._versions()
        if keep and keep > 1 and stage.exists():
            self._detach(stage)
            number = int(names[-1].split("-")[0]) + 1 if names else 1
            names.append(f"{number:06d}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(stage.path.stat().st_mtime))}")
            versions.path.mkdir(exist_ok=True)
            stage.path.rename(versions.path / names[-1])
        for name in names[: max(0, len(names) + 1 - keep)] if keep else ():
            # Moved first, so that no half-deleted version is ever listed.
            (versions / name).path.rename((self._side / "staging" / name).path)
        self._tidy()

    def unshare_kept_versions(self) -> None:
        for old in self.kept().values():
            self._detach(old)
        self._tidy()

    def _detach(self, old: Location) -> None:
        """Gives a kept version tables of its own, since lerobot's tools rewrite the dataset's in place.

        A table that another kept version has already is linked from there, so each is copied once.
        """
        assert isinstance(old, LocalLocation)
        live = {(self._root / path).stat().st_ino for path in _tables(self.location)}
        others = [Path(str(other)) for other in self.kept().values()]
        for path in _tables(old):
            shared = (old.path / path).stat()
            if shared.st_ino not in live:
                continue
            copies = {other / path: (other / path).stat() for other in others if (other / path).exists()}
            twins = {(copy.st_size, copy.st_mtime_ns): file for file, copy in copies.items() if copy.st_ino not in live}
            partial = self._side / "staging" / uuid.uuid4().hex
            if twin := twins.get((shared.st_size, shared.st_mtime_ns)):
                LocalLocation(twin).share_with(partial)
            else:
                (old / path).copy_to(partial)
                flush(partial.path)
            os.utime(partial.path, ns=(shared.st_atime_ns, shared.st_mtime_ns))
            partial.path.replace(old.path / path)

    def pin(self, name: str) -> Location:
        pinned = self._side / "pins" / name
        if not pinned.exists():
            stage = self.stage()
            link_or_copy(self.location, stage, {path: path for path in self.location.walk()})
            self._detach(stage)
            _flush_tree(stage)
            pinned.path.parent.mkdir(exist_ok=True)
            stage.path.rename(pinned.path)
        return pinned

    def _lock_path(self) -> Path:
        if any(part.startswith(".") and part.endswith(SIDE_SUFFIX) for part in self._root.parts):
            raise RobodataError(f"{self.location} is a kept version, which never changes. Work on a copy of it.")
        mount_points = {disk.mountpoint for disk in psutil.disk_partitions(all=True)}
        if os.path.ismount(self._root) or str(self._root) in mount_points:
            raise RobodataError(
                f"{self.location} is a mount point, which cannot be exchanged for a new version. Give a folder "
                f"inside it, such as {self.location / 'dataset'}."
            )
        self._side.path.mkdir(parents=True, exist_ok=True)
        return self._side.path / "lock"

    def _begin(self) -> None:
        ready = self._side.path / "ready"
        if ready.exists() and self.current() is None:
            ready.replace(self._root)
        clear_partial_files(self.staged_parts)
        clear_partial_files(self.cache)
        # A reader on NFS may still hold a file of a pruned version.
        with suppress(OSError):
            self._tidy()

    def _tidy(self) -> None:
        for name in ("ready", "staging"):
            (self._side / name).remove()


def _tables(root: Location) -> list[str]:
    return [folder + path for folder in TABLE_FOLDERS for path in (root / folder).walk()]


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
    for folder, _, names in os.walk(root.path, topdown=False):
        # A file with several names was flushed when it was linked, or with the version that it is linked from.
        for file in (f"{folder}/{name}" for name in names):
            if os.stat(file).st_nlink == 1:
                flush(file)
        flush(folder)
