"""Zarr v2 and v3 hierarchies, in a folder or a zip file."""

import json
import math
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np

from robodata_pipelines.deferred import image_codecs, numcodecs
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats import zarr_store
from robodata_pipelines.recordings.formats.container import (
    Container,
    NotARecordingError,
    Stored,
    Tree,
    is_hidden,
    reading,
)
from robodata_pipelines.storage.location import LocalLocation

ZARR_GROUP_FILES = (".zgroup", "zarr.json")
_CHUNK_NAME = re.compile(r"(?:c[./])?(\d+)(?:[./]\d+)*")


class ZarrContainer(Container):
    """One zarr group with all that is below it."""

    def _open_file(self) -> None:
        zipped = self.name.lower().endswith(".zip")
        self._zip: zipfile.ZipFile | None = None
        self._prefix = ""
        self._arrays: dict[str, Any] = {}
        self._bands: dict[str, dict[int, list[str]]] = {}
        self._is_remote = not zipped and not isinstance(self.folder, LocalLocation)
        if zipped:
            self._open_zip()

    def _open_zip(self) -> None:
        with reading("the zip file", NotARecordingError):
            self._bytes = self.location.open()
            self._zip = zipfile.ZipFile(self._bytes)
        groups = [name for name in self._zip.namelist() if posixpath.basename(name) in ZARR_GROUP_FILES]
        if not groups:
            self.close()
            raise NotARecordingError("the zip file holds no zarr group")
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
            return (self.location / key).read_bytes(start, stop)
        except (KeyError, FileNotFoundError, NotADirectoryError):
            return None

    @cached_property
    def _files(self) -> dict[str, str]:
        if self._zip:
            members = (member for member in self._zip.infolist() if member.filename.startswith(self._prefix))
            return {one.filename[len(self._prefix) :]: f"{one.file_size}:{one.CRC}" for one in members}
        files = self.location.walk()
        for path, entry in files.items():
            if entry.is_link and (entry.is_dir or not self.location.contains(self.location / path)):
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
                image_codecs.register_codecs(verbose=False)

            def get(key: str, start: int = 0, stop: int | None = None) -> bytes | None:
                content = self._get(key, start, stop)
                if content is not None and ends_in_blosc and _CHUNK_NAME.fullmatch(key[len(path) + 1 :]):
                    _check_whole(content)
                return content

            def general() -> Any:
                return zarr_store.open_array(get, path, 2 if old else 3, self._is_remote)

            last = metadata.get("compressor") or (metadata.get("codecs") or [{}])[-1]
            ends_in_blosc = last.get("id", last.get("name")) == "blosc"
            # In a bucket, zarr fetches several chunks at once, which matters more.
            is_plain = old and not self._is_remote and _PlainArray.suits(old)
            self._arrays[path] = _PlainArray(old, lambda key: get(f"{path}/{key}"), general) if is_plain else general()
        return self._arrays[path]

    def _stored(self, path: str) -> Stored:
        array = self._open(path)
        stored = Stored(self.name, path, array.shape, array.dtype, array.chunks or None)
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


class _PlainArray:
    """A v2 array of numbers that is chunked by rows only, as nearly every recording's is.

    Decoding such a chunk is one call to numcodecs. Going through zarr adds a copy of it, and 2 ms for every read.
    """

    shards = None

    def __init__(
        self, metadata: dict[str, Any], get: Callable[[str], bytes | None], general: Callable[[], Any]
    ) -> None:
        self.shape, self.chunks = tuple(metadata["shape"]), tuple(metadata["chunks"])
        self.dtype = np.dtype(metadata["dtype"])
        self._codec = metadata["compressor"] and numcodecs.get_codec(metadata["compressor"])
        self._suffix = f"{metadata.get('dimension_separator') or '.'}0" * (len(self.shape) - 1)
        self._get, self._general = get, cache(general)

    @staticmethod
    def suits(metadata: dict[str, Any]) -> bool:
        shape, chunks = metadata["shape"], metadata["chunks"]
        by_rows = bool(shape) and shape[1:] == chunks[1:] and min(chunks) > 0
        is_plain = metadata["order"] == "C" and not metadata.get("filters")
        return by_rows and is_plain and bool(re.fullmatch(r"[<>|][biuf]\d+", str(metadata["dtype"])))

    def __getitem__(self, rows: slice) -> Array:
        size, parts = self.chunks[0], []
        for number in range(rows.start // size, -(-rows.stop // size)):
            start, stop = max(rows.start, number * size), min(rows.stop, (number + 1) * size)
            content = self._get(f"{number}{self._suffix}")
            if content is None:
                parts.append(self._general()[start:stop])  # The fill value.
                continue
            chunk = numcodecs.compat.ensure_contiguous_ndarray(self._codec.decode(content) if self._codec else content)
            parts.append(chunk.view(self.dtype).reshape(self.chunks)[start - number * size : stop - number * size])
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *parts])


def _check_whole(content: bytes) -> None:
    """Blosc trusts the length in its header, and reads past the end of a chunk that was cut short."""
    if len(content) < 16 or int.from_bytes(content[12:16], "little") > len(content):
        raise ValueError("a chunk is cut short")
