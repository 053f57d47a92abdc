"""A seekable file over ranged requests, made for the way that HDF5, zip and parquet are read."""

import io
import os
from collections.abc import Callable
from typing import Any

from robodata_pipelines.deferred import fsspec

_BLOCK = 1 << 20
_SMALL = 64 << 10
_MOST_AHEAD = 16 << 20


class RangedFile(io.RawIOBase):
    """Small reads share cached blocks, as scattered metadata needs. A run of large ones reads ahead."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0
        self._blocks = fsspec.caching.BlockCache(_BLOCK, lambda start, stop: fetch(start, min(stop, size)), size, 16)
        self._window, self._window_start, self._consumed = b"", 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(view), self._size)
        if start >= stop:
            return 0
        content = self._read(start, stop)
        view[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _read(self, start: int, stop: int) -> bytes | memoryview:
        if not self._window_start <= start <= stop <= self._window_start + len(self._window):
            if stop - start < _SMALL:
                return bytes(self._blocks._fetch(start, stop))
            follows = abs(start - self._consumed) <= _SMALL
            size = max(stop - start + _SMALL, min(2 * len(self._window), _MOST_AHEAD) if follows else 0)
            self._window = b""
            self._window, self._window_start = self._fetch(start, min(start + size, self._size)), start
        self._consumed = stop
        return memoryview(self._window)[start - self._window_start : stop - self._window_start]
