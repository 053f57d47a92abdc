"""Opens a zarr array with zarr itself, over a function that gives the bytes of a key."""

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn

import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

Get = Callable[[str, int, int | None], bytes | None]


def open_array(get: Get, path: str, version: Any, threaded: bool) -> Any:
    return zarr.open_array(_ReadOnlyStore(get, threaded), path=path, mode="r", zarr_format=version)


class _ReadOnlyStore(Store):
    """Lets zarr read through a function, so that disks, buckets and zip files all fail and retry alike."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, get: Get, threaded: bool) -> None:
        super().__init__(read_only=True)
        self._fetch, self._threaded = get, threaded

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        span: tuple[int, int | None] = (0, None)
        if isinstance(byte_range, RangeByteRequest):
            span = byte_range.start, byte_range.end
        elif byte_range is not None:
            span = byte_range.offset if isinstance(byte_range, OffsetByteRequest) else -byte_range.suffix, None
        content = await asyncio.to_thread(self._fetch, key, *span) if self._threaded else self._fetch(key, *span)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return self._fetch(key, 0, None) is not None

    def _unsupported(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("Recordings are only read, and never listed through zarr.")

    set = delete = list = list_dir = list_prefix = _unsupported
