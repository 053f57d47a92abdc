"""One small interface over local paths and fsspec URLs."""

import errno
import os
import re
import shutil
import stat
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self, TypeVar

import filelock

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import checksum

Answer = TypeVar("Answer")


@dataclass(frozen=True, slots=True)
class Entry:
    """What a listing says of a file or folder."""

    size: int
    modified: float
    stamp: str
    """Changes when the content does: the mtime on a disk, the ETag in a bucket."""
    is_dir: bool = False
    is_link: bool = False
    ctime: int = 0

    @property
    def is_broken_link(self) -> bool:
        return self.is_link and not self.stamp

    @property
    def link_signature(self) -> str:
        """For published files, whose ctime moves whenever another version links to them."""
        return f"{self.size}:{self.stamp}"

    @property
    def signature(self) -> str:
        """Stricter than the stamp: it also sees a rewrite that restored the mtime."""
        return f"{self.size}:{self.stamp}:{self.ctime}"


class Location(ABC):
    """A file or folder. Locations can be pickled, and their text holds no credentials."""

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def __truediv__(self, relative: str) -> Self: ...

    @abstractmethod
    def entry(self) -> Entry | None: ...

    @abstractmethod
    def children(self) -> dict[str, Entry]:
        """The files and folders directly inside; none if the folder is missing."""

    @abstractmethod
    def walk(self) -> dict[str, Entry]:
        """Every file below, by relative path. A link to a folder is listed, not entered."""

    @abstractmethod
    def read_bytes(self, start: int = 0, stop: int | None = None) -> bytes:
        """A negative start counts from the end."""

    @abstractmethod
    def open(self) -> IO[bytes]: ...

    @abstractmethod
    def writing(self) -> AbstractContextManager[Path]:
        """A local path to write to. The file appears here, whole, when the block ends without an error."""

    @abstractmethod
    def remove(self) -> None:
        """Removes the file or the whole folder, if it is there."""

    def resolved(self) -> str:
        """The text of this location with links followed, for comparing."""
        return str(self)

    def exists(self) -> bool:
        return self.entry() is not None

    def read_if_present(self) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return self.read_bytes()
        return None

    def write_bytes(self, content: bytes) -> None:
        with self.writing() as path:
            path.write_bytes(content)

    def checksum(self) -> str:
        with self.open() as file:
            return checksum(file)

    def copy_to(self, target: "Location") -> None:
        with self.open() as source, target.writing() as path, path.open("wb") as copy:
            if isinstance(self, LocalLocation) and hasattr(os, "copy_file_range"):
                # On Btrfs, XFS and ZFS, both then use the same blocks until one of them is changed.
                with suppress(OSError):
                    while os.copy_file_range(source.fileno(), copy.fileno(), 1 << 30):
                        pass
            shutil.copyfileobj(source, copy, 4 << 20)

    def share_with(self, target: "Location") -> None:
        """Like `copy_to`, for a file that will never change, so that both may use the same bytes."""
        if isinstance(self, LocalLocation) and isinstance(target, LocalLocation):
            target.path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                return os.link(self.path, target.path)
        return self.copy_to(target)

    def link_to(self, target: "Location") -> bool:
        """Makes `target` a hard link to it, if the disk can, and flushes it, which publishing leaves out for links."""
        if isinstance(self, LocalLocation) and isinstance(target, LocalLocation):
            with suppress(OSError), target.writing() as path:
                os.link(self.resolved(), path)
                flush(path)
                return True
        return False

    def seen_from(self, other: "Location") -> str:
        """Its text, for storing at `other`. Between folders it is relative, so it holds no user's name and can move."""
        are_local = isinstance(self, LocalLocation) and isinstance(other, LocalLocation)
        return os.path.relpath(self.resolved(), other.resolved()) if are_local else str(self)

    def follow(self, text: str) -> str:
        """The path or URL that another location's `seen_from(self)` stands for."""
        return text if "://" in text or text.startswith("/") else os.path.normpath(f"{self.resolved()}/{text}")

    def contains(self, other: "Location") -> bool:
        return f"{other.resolved()}/".startswith(f"{self.resolved().rstrip('/')}/")


@dataclass(frozen=True)
class LocalLocation(Location):
    """A file or folder on this machine, or on a disk that it has mounted."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def parent(self) -> Self:
        return type(self)(self.path.parent)

    def __truediv__(self, relative: str) -> Self:
        return type(self)(self.path / relative)

    def entry(self) -> Entry | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return _entry(self.path.stat(), is_link=False)
        return None

    def children(self) -> dict[str, Entry]:
        return _scan(str(self.path))

    def walk(self) -> dict[str, Entry]:
        files: dict[str, Entry] = {}
        pending = [""]
        while pending:
            folder = pending.pop()
            for name, entry in _scan(f"{self.path}/{folder}").items():
                if entry.is_dir and not entry.is_link:
                    pending.append(f"{folder}{name}/")
                else:
                    files[folder + name] = entry
        return files

    def read_bytes(self, start: int = 0, stop: int | None = None) -> bytes:
        with self.path.open("rb") as file:
            if start:
                file.seek(start, os.SEEK_END if start < 0 else os.SEEK_SET)
            return file.read(-1 if stop is None else stop - start)

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # The ending keeps the file out of lerobot's `*.parquet` glob.
        partial = self.path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            yield partial
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self) -> None:
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)

    def resolved(self) -> str:
        return os.path.realpath(self.path)


def for_each(place: Location, action: Callable[[str], Answer], names: Iterable[str]) -> list[Answer]:
    """The answers in order. Behind a URL each is a request, which mostly waits, so several run at once."""
    if isinstance(place, LocalLocation):
        return list(map(action, names))
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(action, names))


def private_temp_folder() -> Path:
    """Where this user's processes on this machine meet, for fetched blocks and for locks that belong to no dataset."""
    folder = Path(tempfile.gettempdir()) / f"robodata-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise RobodataError(
            f"{folder} belongs to another user, who could read or change what robodata keeps there. Have it removed, "
            "or set TMPDIR to a folder of your own."
        )
    return folder


def seconds_from(variable: str, default: float) -> float:
    """A time that the environment may set."""
    text = os.environ.get(variable) or str(default)
    with suppress(ValueError):
        if 0 <= float(text) < 1e7:
            return float(text)
    raise RobodataError(f"{variable} is {text!r}. Set it to a number of seconds, such as {default}.")


def retry_seconds() -> float:
    """How long a failing request to a server is repeated."""
    return seconds_from("ROBODATA_RETRY_SECONDS", 120)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "lost+found", "$RECYCLE.BIN", "@eaDir")


def is_stray_file(path: str) -> bool:
    """Whether a file server or a desktop has left it, or a write that was cut off."""
    return bool(re.search(r"(^|/)(@eaDir/|\.nfs[0-9a-f]+$|\.DS_Store$|Thumbs\.db$)|\.tmp$", path))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. Its lock tells `clear_scratch` whether its process still lives."""
    temporary = tempfile.TemporaryDirectory(prefix="scratch-", dir=private_temp_folder())
    with temporary as folder, filelock.FileLock(f"{folder}/lock"):
        (inner := Path(folder) / "files").mkdir()
        yield inner


def clear_scratch() -> None:
    """Removes the temporary folders of killed processes."""
    for inner in private_temp_folder().glob("scratch-*/files"):
        with suppress(OSError), filelock.FileLock(inner.with_name("lock"), timeout=0):
            shutil.rmtree(inner.parent)


def clear_partial_files(folder: Location) -> None:
    """Removes what `writing` left below a folder when its process was killed."""
    for path in folder.walk() if isinstance(folder, LocalLocation) else ():
        if re.search(r"(^|/)\.[0-9a-f]{32}\.tmp$", path):
            (folder / path).remove()


def flush(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _entry(status: os.stat_result, is_link: bool) -> Entry:
    is_dir = stat.S_ISDIR(status.st_mode)
    return Entry(status.st_size, status.st_mtime, str(status.st_mtime_ns), is_dir, is_link, status.st_ctime_ns)


def _scan(folder: str) -> dict[str, Entry]:
    entries = {}
    try:
        listing = os.scandir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    for item in listing:
        try:
            status = item.stat()
        except OSError as error:
            if item.is_symlink():
                entries[item.name] = Entry(0, 0, "", is_link=True)
            elif not isinstance(error, FileNotFoundError):
                raise
            continue
        # Opening a pipe or a device would hang.
        if stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode):
            entries[item.name] = _entry(status, item.is_symlink())
    return entries
