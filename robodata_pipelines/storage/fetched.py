"""Keeps blocks of remote files on this machine's disk, for formats that are read in several passes."""

import fcntl
import io
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.storage.location import Entry, LocalLocation, Location, private_temp_folder
from robodata_pipelines.storage.remote import RangedFile, RemoteLocation

_BLOCK, _MOST_BLOCKS, _MOST_SECONDS = 4 << 20, 2048, 600


@dataclass(frozen=True)
class FetchedFile(RemoteLocation):
    """One state of a file. The processes of a machine share its blocks."""

    state: Entry

    @property
    def parent(self) -> Any:
        return self._remote.parent

    @property
    def _remote(self) -> RemoteLocation:
        return RemoteLocation(self.protocol, self.path, self.options)

    def entry(self) -> Entry:
        return self.state

    def read_bytes(self, start: int = 0, stop: int | None = None) -> bytes:
        start, stop, _ = slice(start, stop).indices(self.state.size)
        blocks = range(start // _BLOCK * _BLOCK, stop, _BLOCK)
        return b"".join(self._in_block(first, max(start - first, 0), min(stop - first, _BLOCK)) for first in blocks)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(RangedFile(self.read_bytes, self.state.size, most_ahead=1 << 20))

    def _in_block(self, first: int, start: int, stop: int) -> bytes:
        block = LocalLocation(_folder() / fingerprint(str(self), self.options, self.state, first))
        with suppress(FileNotFoundError):
            if len(content := block.read_bytes(start, stop)) == stop - start:
                return content
        content = self._remote.read_exactly(first, min(first + _BLOCK, self.state.size))
        # Without room on the disk, it is fetched again.
        with suppress(OSError):
            block.write_bytes(content)
            _make_room()
            _expire_in_background()
        return content[start:stop]


def fetched_once(file: Location, state: Entry) -> Location:
    # An HTTP server may answer each request with the whole file.
    if isinstance(file, RemoteLocation) and not file.protocol.startswith(("http", "memory")):
        return FetchedFile(file.protocol, file.path, file.options, state)
    return file


@contextmanager
def keeping_fetched() -> Iterator[None]:
    """Builds share the blocks, so the last one to end on this machine removes them. The others remove old ones."""
    with (private_temp_folder() / "fetched.lock").open("a+") as lock:
        # Some file systems have no locks.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_SH)
        try:
            yield
        finally:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                forget_fetched(_MOST_SECONDS if isinstance(error, BlockingIOError) else 0)
            else:
                # A fork may still have the file open, and would keep the lock.
                fcntl.flock(lock, fcntl.LOCK_UN)
                forget_fetched()


def forget_fetched(older_than: float = 0) -> None:
    """Removes the blocks that were fetched over so many seconds ago. Whoever still needs one fetches it again."""
    with suppress(OSError):
        for block in _folder().iterdir():
            with suppress(FileNotFoundError):
                if time.time() - block.stat().st_mtime >= older_than:
                    block.unlink()


def _folder() -> Path:
    return private_temp_folder() / "fetched"


def _make_room() -> None:
    """They take at most a quarter of the room that there would be without them."""
    names = os.listdir(_folder())
    most = min(_MOST_BLOCKS, (shutil.disk_usage(_folder()).free // _BLOCK + len(names)) // 4)
    if len(names) > most:
        times = sorted(block.modified for block in LocalLocation(_folder()).children().values())
        forget_fetched(time.time() - times[-min(len(times), most * 7 // 8 + 1)] if times else 0)


@cache
def _expire_in_background() -> None:
    """For processes that outlive their work, such as a cluster's."""

    def expire() -> None:
        while True:
            time.sleep(_MOST_SECONDS / 4)
            forget_fetched(_MOST_SECONDS)

    threading.Thread(target=expire, daemon=True).start()
