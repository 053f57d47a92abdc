"""Zarr v2 and v3 hierarchies, in a folder or a zip file."""

import asyncio
import json
import math
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.container import Container, Stored, Tree, reading
from robodata_pipelines.recordings.discovery import ZARR_GROUP_FILES, is_hidden
from robodata_pipelines.storage.location import LocalLocation, Location

_CHUNK_NAME = re.compile(r"(?:c[./])?(\d+)(?:[./]\d+)*")


class NotZarrError(BadEpisodeError):
    """A zip file of something else."""


class ZarrContainer(Container):
    def __init__(self, folder: Location, name: str, zipped: bool) -> None:
        super().__init__()
        self._location, self._name = folder / name, name
        self._zip: zipfile.ZipFile | None = None
        self._prefix = ""
        self._arrays: dict[str, Any] = {}
        self._bands: dict[str, dict[int, list[str]]] = {}
        self._store = _ReadOnlyStore(self._get, threaded=not zipped and not isinstance(folder, LocalLocation))
        if zipped:
            self._open_zip()

    def _open_zip(self) -> None:
        with reading("the zip file"):
            self._bytes = self._location.open()
            self._zip = zipfile.ZipFile(self._bytes)
        groups = [name for name in self._zip.namelist() if posixpath.basename(name) in ZARR_GROUP_FILES]
        if not groups:
            self.close()
            raise NotZarrError("the zip file holds no zarr group")
        # Zipping the folder itself, rather than its content, puts its name in front.
        self._prefix = posixpath.join(posixpath.dirname(min(groups, key=lambda name: name.count("/"))), "")

    def close(self) -> None:
        if self._zip:
            self._zip.close()
            self._bytes.close()

    def _get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        try:
            if self._zip:
                return self._zip.read(self._prefix + key)[start:stop]
            return (self._location / key).read_bytes(start, stop)
        except (KeyError, FileNotFoundError, NotADirectoryError):
            return None

    @cached_property
    def _files(self) -> dict[str, str]:
        if self._zip:
            members = (member for member in self._zip.infolist() if member.filename.startswith(self._prefix))
            return {one.filename[len(self._prefix) :]: f"{one.file_size}:{one.CRC}" for one in members}
        files = self._location.walk()
        for path, entry in files.items():
            if entry.is_link and (entry.is_dir or not self._location.contains(self._location / path)):
                raise BadEpisodeError(f"'{path}' is a link, which is not followed. Copy its content in")
        return {path: entry.signature for path, entry in files.items()}

    def _json(self, key: str) -> dict[str, Any]:
        return dict(json.loads(self._get(key) or b"{}"))

    def tree(self) -> Tree:
        tree = Tree()
        for file in sorted(self._files):
            path, name = posixpath.split(file)
            if name not in (".zarray", *ZARR_GROUP_FILES) or any(map(is_hidden, path.split("/"))):
                continue
            tree.check_room(path)
            with reading(f"'{file}'"):
                metadata = self._json(file)
                has_attrs = posixpath.join(path, ".zattrs") in self._files
                attrs = self._json(posixpath.join(path, ".zattrs")) if has_attrs else metadata.get("attributes")
                tree.attrs[path] = dict(attrs or {})
                if "shape" not in metadata:
                    continue
                if _holds_objects(metadata):
                    tree.skipped[path] = "it holds Python objects, and unpickling them could run code"
                else:
                    tree.arrays[path] = self._stored(path)
        return tree

    def _open(self, path: str) -> Any:
        if path not in self._arrays:
            old = self._json(posixpath.join(path, ".zarray"))
            metadata = old or self._json(posixpath.join(path, "zarr.json"))
            if _holds_objects(metadata):
                raise BadEpisodeError(f"'{path}' holds Python objects. Store numbers or text instead")
            if "imagecodecs_" in json.dumps(metadata):
                from imagecodecs.numcodecs import register_codecs

                register_codecs(verbose=False)
            self._arrays[path] = zarr.open_array(self._store, path=path, mode="r", zarr_format=2 if old else 3)
        return self._arrays[path]

    def _stored(self, path: str) -> Stored:
        array = self._open(path)
        stored = Stored(self._name, path, array.shape, array.dtype, array.chunks or None)
        stored.check_limits()
        return stored

    def _slice(self, path: str, start: int, stop: int) -> Array:
        array = self._open(path)
        return np.asarray(array[start:stop] if array.shape else array[()])

    def span_state(self, path: str, start: int, stop: int) -> tuple[str, bool]:
        if path not in self._bands:
            self._bands[path] = defaultdict(list)
            for file in self._by_array[path]:
                if chunk := _CHUNK_NAME.fullmatch(file[len(path) + 1 :]):
                    self._bands[path][int(chunk[1])].append(f"{chunk[0]}={self._files[file]}")
        array = self._open(path)
        chunks = array.shards or array.chunks
        per_band = math.prod(-(-side // chunk) for side, chunk in zip(array.shape[1:], chunks[1:], strict=True))
        bands = [self._bands[path].get(band, []) for band in range(start // chunks[0], -(-stop // chunks[0]))]
        return fingerprint(bands, chunks), any(len(band) < per_band for band in bands)

    @cached_property
    def _by_array(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file in sorted(self._files):
            folder = posixpath.dirname(file)
            while folder and folder not in self._arrays:
                folder = posixpath.dirname(folder)
            files[folder].append(file)
        return files


def _holds_objects(metadata: dict[str, Any]) -> bool:
    codecs = json.dumps([metadata.get(key) for key in ("filters", "compressor", "codecs")])
    return "pickle" in codecs or (metadata.get("dtype") == "|O" and not re.search("vlen-(utf8|bytes)", codecs))


class _ReadOnlyStore(Store):
    """Lets zarr read through a function, so that disks, buckets and zip files all fail and retry alike."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, get: Callable[[str, int, int | None], bytes | None], threaded: bool) -> None:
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
