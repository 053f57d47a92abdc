"""The places where a dataset can lie, a disk or a bucket: from a path or URL to its location, and each one's store."""

import ctypes
import errno
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from robodata_pipelines.errors import RobodataError, StorageError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.storage.location import LocalLocation, Location, clear_partial_files, private_temp_folder
from robodata_pipelines.storage.remote import RemoteLocation, error_code
from robodata_pipelines.storage.store import SAFE_NAME, TABLE_FOLDERS, Store, link_or_copy

Place = str | os.PathLike[str] | Location
SIDE_SUFFIX = ".robodata"
POINTER, CACHE = "current.json", "cache"
FORMAT = 1
_NUMBERED = {"versions": re.compile(r"(\d{6,})-[0-9a-f]{12}"), "pieces": re.compile(r"(\d{6,})")}
_OURS = (*_NUMBERED, CACHE, "pins")


def locate(place: Place, options: Mapping[str, Any] | None = None, base: Path | None = None) -> Location:
    """A path or URL as a location. A relative path starts from `base`, or else the working directory."""
    if isinstance(place, Location):
        return place
    text = os.fspath(place).removeprefix("file://")
    if not text:
        raise RobodataError("A path is empty. Give a folder, a file or a URL.")
    if re.match(r"[a-z][a-z0-9+]+://", text, re.IGNORECASE):
        return RemoteLocation.parse(text, options or {})
    return LocalLocation(Path(os.path.abspath((base or Path()) / os.path.expanduser(text))))


def open_store(location: Location) -> Store:
    return DiskStore(location) if isinstance(location, LocalLocation) else BucketStore(location)


def cache_of(location: Location) -> Location:
    """The store's `cache`, without the requests that opening a bucket's store takes."""
    return DiskStore(location).cache if isinstance(location, LocalLocation) else location / CACHE


def current_root(location: Location) -> Location:
    """Where a reader finds the dataset at this place: in a bucket, behind its pointer."""
    content = None if isinstance(location, LocalLocation) else (location / POINTER).read_if_present()
    return location if content is None else location / "versions" / _history(content, location)[0]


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
        _flush(self._root.parent)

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
                _flush(partial.path)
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
        for name in ("ready", "retired", "staging"):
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
    files = [root.path / path for path in root.walk()]
    folders = {folder for file in files for folder in file.parents if folder.is_relative_to(root.path)}
    # A file with several names was flushed with the version that it is linked from.
    for path in (*(file for file in files if file.stat().st_nlink == 1), *folders):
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


def _history(content: bytes, location: Location) -> list[str]:
    """The versions that are kept, the current one first."""
    with suppress(ValueError, KeyError, TypeError):
        pointer = json.loads(content)
        if pointer["format"] > FORMAT:
            raise RobodataError(f"{location} was written by a newer robodata-pipelines. Upgrade this one.")
        history = [pointer["version"], *pointer["older"]]
        if all(map(_number, history)):
            return history
    raise RobodataError(f"{location / POINTER} is not a pointer that robodata wrote. Restore it, or use another URL.")


def _number(name: str, folder: str = "versions") -> int:
    """0 for a name that is not ours."""
    match = _NUMBERED[folder].fullmatch(name)
    return int(match[1]) if match else 0


class BucketStore(Store):
    """Each version is a whole tree under its own prefix, and a pointer names the current one.

    Builders on one machine take turns. Between machines, the conditional put lets only one win. Versions and staged
    parts carry the number of the publish that they are for. So a winner can delete what losers and crashed builds
    left, without touching the work of a build that started after it.
    """

    location: RemoteLocation

    def __init__(self, location: Location) -> None:
        if not isinstance(location, RemoteLocation) or location.protocol != "s3":
            raise RobodataError(
                f"Cannot publish to {location}: robodata can publish safely only to a disk or an s3:// URL. "
                "Choose one of those."
            )
        self.location, self.cache = location, location / CACHE
        self._begin()

    def _begin(self) -> None:
        # The tag is read first: should the pointer move in between, the publish is refused rather than wrong.
        entry = (self.location / POINTER).entry()
        self._tag = entry.stamp if entry else None
        self._history = _history((self.location / POINTER).read_bytes(), self.location) if entry else []
        self._next = _number(self._history[0]) + 1 if self._history else 1
        self.staged_parts = self.location / "pieces" / f"{self._next:06d}"

    def _lock_path(self) -> Path:
        if not self._history and (self.location / "meta/info.json").exists():
            raise RobodataError(
                f"{self.location} is a kept version or a plain copy, and has no {POINTER}. It is never changed: work "
                "on the dataset's own URL, or on a local copy."
            )
        return private_temp_folder() / f"{fingerprint(str(self.location))}.lock"

    def current(self) -> Location | None:
        if self._history:
            return self.location / "versions" / self._history[0]
        if not (names := set(self.location.children())):
            entry = self.location.entry()
            return self.location if entry and not entry.is_dir and entry.size else None
        inner = (_number(name, folder) for folder in _NUMBERED for name in (self.location / folder).children())
        return None if names.issubset(_OURS) and all(inner) else self.location

    def kept(self) -> dict[str, Location]:
        pins = self.pins()
        names = (*self._history, *(root.name for root in pins.values()))
        return {name: self.location / "versions" / name for name in names} | pins

    def stage(self) -> Location:
        probe = self.location / CACHE / "conditional-put"
        probe.write_bytes(b"probe")
        if put_if(probe, b"probe", None) or put_if(probe, b"probe", "0" * 32):
            raise RobodataError(
                f"The server behind {self.location} ignores conditional puts, so two builds could overwrite each "
                "other. Upgrade it, or write to another server."
            )
        return self.location / "versions" / f"{self._next:06d}-{uuid.uuid4().hex[:12]}"

    def _swap(self, stage: Location, keep: int | None) -> None:
        older = self._history[1:] if keep is None else self._history[: keep - 1]
        content = json.dumps({"format": FORMAT, "version": stage.name, "older": older}).encode()
        pointer = self.location / POINTER
        # A put whose reply was lost is refused when it is repeated, although it won.
        if not put_if(pointer, content, self._tag) and pointer.read_if_present() != content:
            stage.remove()
            raise self.overtaken()

    def _prune(self, stage: Location, keep: int | None) -> None:
        self._begin()
        kept = {stage.name, *(root.name for root in self.kept().values())}
        for folder in _NUMBERED:
            for name in (self.location / folder).children():
                if name not in kept and 0 < _number(name, folder) <= _number(stage.name):
                    (self.location / folder / name).remove()

    def is_overtaken(self) -> bool:
        entry = (self.location / POINTER).entry()
        return entry is not None and entry.stamp != self._tag

    def pin(self, name: str) -> Location:
        marker = self.location / "pins" / name
        if put_if(marker, self._history[0].encode(), None):
            pinned = self._history[0]
            self._begin()
            if pinned not in self._history:
                marker.remove()
                raise StorageError(f"{self.location} got a new version while it was being pinned. Pin it again.")
        return self.kept()[name]

    def pins(self) -> dict[str, Location]:
        pins = self.location / "pins"
        return {name: self.location / "versions" / (pins / name).read_bytes().decode() for name in pins.walk()}

    def unpin(self, name: str) -> None:
        root = self.pins()[name]
        (self.location / "pins" / name).remove()
        if _number(root.name) and root.parent == self.location / "versions" and root.name not in self.kept():
            root.remove()


def put_if(target: RemoteLocation, content: bytes, tag: str | None) -> bool:
    """Writes only if the object still has this ETag or, with None, does not exist."""
    bucket, key = target.path.split("/", 1)
    # The standard wants the tag in quotes, and Ceph without. Neither form can match another tag.
    conditions = [{"IfMatch": f'"{tag}"'}, {"IfMatch": tag}] if tag else [{"IfNoneMatch": "*"}]

    def put(condition: dict[str, str]) -> bool:
        try:
            target.fs.call_s3("put_object", Bucket=bucket, Key=key, Body=content, **condition)
        except OSError as error:
            if error_code(error) in ("PreconditionFailed", "NoSuchKey"):
                return False
            raise
        return True

    return any(target.request(partial(put, condition)) for condition in conditions)
