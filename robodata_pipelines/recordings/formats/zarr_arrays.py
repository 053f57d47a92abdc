"""Zarr v2 and v3 hierarchies, in a folder or a zip file."""

import json
import math
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache, cached_property, partial
from pathlib import PurePosixPath
from typing import Any, ClassVar

import numpy as np

from robodata_pipelines.deferred import image_codecs, numcodecs, zarr_store
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.container import MAX_NESTING, Container, SpanState, Stored, Tree, reading
from robodata_pipelines.recordings.model import NotARecordingError
from robodata_pipelines.storage.location import Entry, LocalLocation, Location, is_hidden

_GROUP_FILES = (".zgroup", "zarr.json")
_Json = dict[str, Any]
_ABSENT = 2**64 - 1
_CHUNK_NAME = re.compile(r"(?:c[./])?(\d+)(?:[./]\d+)*")


class ZarrContainer(Container):
    """A folder with one zarr group and all that is below it."""

    name = "zarr"
    folder_endings: ClassVar[tuple[str, ...]] = (".zarr",)
    has_chunk_files = is_usually_buffer = may_have_episode_videos = True

    @staticmethod
    def detect_folder(name: str, children: Collection[str]) -> bool:
        return any(marker in children for marker in _GROUP_FILES)

    @staticmethod
    def folder_state(location: Location, children: dict[str, Entry]) -> tuple[str, float, int]:
        entries = _metadata_entries(location, children, 0)
        signature = fingerprint({name: entry.signature for name, entry in entries.items()})
        return signature, max((entry.modified for entry in entries.values()), default=0), 0

    def _open_file(self) -> None:
        self._roots: tuple[str, ...] = ()
        self._metadata: dict[str, _Json] = {}
        self._arrays: dict[str, Any] = {}
        self._indices: dict[str, Array] = {}
        self._bands: dict[str, dict[int, list[str]]] = {}
        self._is_remote = self.has_chunk_files and not isinstance(self.folder, LocalLocation)

    def close(self) -> None:
        self._arrays.clear()

    def _get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        try:
            return (self.location / key).read_bytes(start, stop)
        except (FileNotFoundError, NotADirectoryError):
            return None

    @cached_property
    def _files(self) -> dict[str, str]:
        """The signature of each, which starts with its size."""
        files = self.location.walk()
        for path, entry in files.items():
            if entry.is_link and (entry.is_dir or not self.location.contains(self.location / path)):
                raise BadEpisodeError(f"'{path}' is a link, which is not followed. Copy its content in")
        return {path: entry.signature for path, entry in files.items()}

    def _json(self, key: str) -> _Json:
        return dict(json.loads(self._get(key) or b"{}"))

    def tree(self) -> Tree:
        tree = Tree(roots=() if {"data", "meta"} & {*self._roots} else self._roots)
        for file in sorted(self._files):
            path, name = posixpath.split(file)
            if name not in (".zarray", *_GROUP_FILES) or any(map(is_hidden, path.split("/"))):
                continue
            # Where a migration has left both kinds of metadata, zarr reads and updates only the new one.
            if name != "zarr.json" and posixpath.join(path, "zarr.json") in self._files:
                continue
            tree.check_room(path)
            with reading(f"'{file}'"):
                metadata, old_attrs = self._json(file), posixpath.join(path, ".zattrs")
                has_old_attrs = name != "zarr.json" and old_attrs in self._files
                tree.attrs[path] = self._json(old_attrs) if has_old_attrs else dict(metadata.get("attributes") or {})
            if _holds_objects(metadata):
                tree.skipped[path] = "it holds Python objects, and unpickling them could run code"
            elif name == ".zarray" or "shape" in metadata:
                tree.add(path, partial(self._stored, path))
        return tree

    def _metadata_of(self, path: str) -> _Json:
        metadata = self._json(posixpath.join(path, "zarr.json")) or self._json(posixpath.join(path, ".zarray"))
        if metadata.get("zarr_format") != 3 and len(metadata["shape"]) > 1:
            # Early writers of nested chunks did not note the separator, and zarr would then read every row as zeros.
            separator = metadata.get("dimension_separator") or "."
            first = posixpath.join(path, separator.join("0" * len(metadata["shape"])))
            # One look at the first chunk usually settles it, and spares a worker the listing.
            if not (self.has_chunk_files and (self.location / first).exists()) and (names := self._chunk_names[path]):
                separator = "/" if "/" in names[0] else "."
            metadata["dimension_separator"] = separator
        return metadata

    def _open(self, path: str) -> Any:
        if path not in self._arrays:
            self._metadata[path] = metadata = self._metadata_of(path)
            old = metadata if metadata.get("zarr_format") != 3 else {}
            if _holds_objects(metadata):
                raise BadEpisodeError(f"'{path}' holds Python objects. Store numbers or text instead")
            if "imagecodecs_" in json.dumps(metadata):
                image_codecs.register_codecs(verbose=False)

            def get(key: str, start: int = 0, stop: int | None = None) -> bytes | None:
                if key.endswith(".zarray"):
                    return json.dumps(metadata).encode()
                content = self._get(key, start, stop)
                if content is not None and _CHUNK_NAME.fullmatch(key[len(path) + 1 :]):
                    # Zarr takes an empty shard for none. Blosc trusts its header, and reads past a short chunk's end.
                    least = max(16, int.from_bytes(content[12:16], "little")) if ends_in_blosc else 1
                    if len(content) < least:
                        raise ValueError("a chunk is cut short")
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
        return Stored(self.file, path, array.shape, array.dtype, array.chunks or None).checked()

    def _slice(self, path: str, start: int, stop: int) -> Array:
        array = self._open(path)
        return np.asarray(array[start:stop] if array.shape else array[()])

    def span_state(self, path: str, start: int, stop: int) -> SpanState:
        array = self._open(path)
        if path not in self._bands:
            self._bands[path] = defaultdict(list)
            for name in self._chunk_names[path]:
                self._bands[path][int(re.findall(r"\d+", name)[0])].append(name)
        outer = array.shards or array.chunks
        bands = {band: self._bands[path].get(band, []) for band in range(start // outer[0], -(-stop // outer[0]))}
        per_band = math.prod(-(-side // chunk) for side, chunk in zip(array.shape[1:], outer[1:], strict=True))
        is_absent = any(len(names) < per_band for names in bands.values())
        for name in (name for names in bands.values() for name in names) if array.shards else ():
            with reading(f"'{path}/{name}'"):
                is_absent |= self._shard_lacks(path, name, start, stop)
        files = [[f"{name}={self._files[f'{path}/{name}']}" for name in names] for names in bands.values()]
        decoding = {key: value for key, value in self._metadata[path].items() if key not in ("shape", "attributes")}
        return SpanState(fingerprint(files, outer), fingerprint(decoding), is_absent, not self._bands[path])

    def _shard_lacks(self, path: str, name: str, start: int, stop: int) -> bool:
        """Whether a shard lacks a chunk of these rows. Raises if it is cut short, which zarr does not always notice."""
        array, file = self._open(path), f"{path}/{name}"
        if file not in self._indices:
            codecs = self._metadata[path]["codecs"]
            options = next(codec["configuration"] for codec in codecs if "shard" in codec["name"])
            grid = [shard // chunk for shard, chunk in zip(array.shards, array.chunks, strict=True)]
            size = 16 * math.prod(grid) + 4 * ("crc32c" in json.dumps(options["index_codecs"]))
            content = self._get(file, 0, size) if options.get("index_location") == "start" else self._get(file, -size)
            if not content or len(content) < size:
                raise ValueError("the shard is cut short")
            self._indices[file] = np.frombuffer(content, "<u8", 2 * math.prod(grid)).reshape(*grid, 2)
        corner = [int(number) * side for number, side in zip(re.findall(r"\d+", name), array.shards, strict=True)]
        ranges = zip((start, *[0] * len(corner[1:])), (stop, *array.shape[1:]), corner, array.chunks, strict=True)
        slices = tuple(slice(max(0, (a - at) // side), -(-(b - at) // side)) for a, b, at, side in ranges)
        wanted = self._indices[file][slices]
        stored = wanted[wanted[..., 0] != _ABSENT].astype(np.float64)
        if (stored.sum(axis=-1) > int(self._files[file].split(":")[0])).any():
            raise ValueError("the shard is cut short")
        return bool(2 * len(stored) < wanted.size)

    @cached_property
    def _chunk_names(self) -> dict[str, list[str]]:
        """By array."""
        nodes = {posixpath.dirname(file) for file in self._files if file.endswith((".zarray", "zarr.json"))}
        names = defaultdict(list)
        for file in sorted(self._files):
            folder = posixpath.dirname(file)
            while folder and folder not in nodes:
                folder = posixpath.dirname(folder)
            if _CHUNK_NAME.fullmatch(name := file[len(folder) + 1 :]):
                names[folder].append(name)
        return names


class ZipContainer(ZarrContainer):
    """One or more zarr groups in a zip file."""

    name, file_endings, known_as = "zip", (".zarr.zip", ".zip"), ".zarr.zip"
    folder_endings, has_chunk_files = (), False

    def _open_file(self) -> None:
        super()._open_file()
        with reading("the zip file", NotARecordingError):
            self._bytes = self.location.open()
            self._zip = zipfile.ZipFile(self._bytes)
        names = (name for name in self._zip.namelist() if not any(map(is_hidden, name.split("/")[:-1])))
        groups = {posixpath.dirname(name) for name in names if posixpath.basename(name) in _GROUP_FILES}
        if not groups:
            self.close()
            raise NotARecordingError("the zip file holds no zarr group")
        tops = [top for top in groups if not groups & {str(above).strip(".") for above in PurePosixPath(top).parents}]
        # Zipping the folder itself, rather than its content, puts its name in front.
        self._prefix = posixpath.join(posixpath.commonpath(tops), "")
        self._roots = tuple(top[len(self._prefix) :] for top in tops if len(tops) > 1)

    def close(self) -> None:
        self._zip.close()
        self._bytes.close()

    def _get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        return self._zip.read(self._prefix + key)[start:stop] if key in self._files else None

    @cached_property
    def _files(self) -> dict[str, str]:
        members = (member for member in self._zip.infolist() if member.filename.startswith(self._prefix))
        return {member.filename[len(self._prefix) :]: f"{member.file_size}:{member.CRC}" for member in members}


def _metadata_entries(group: Location, children: dict[str, Entry], depth: int) -> dict[str, Entry]:
    """The metadata files, `episode_ends`, and the array folders, whose times move as chunks land. No chunks."""
    entries = {name: entry for name, entry in children.items() if name in (".zattrs", *_GROUP_FILES)}
    for name, entry in children.items():
        if not entry.is_dir or entry.is_link or is_hidden(name) or depth > MAX_NESTING:
            continue
        child = group / name
        if name == "episode_ends":
            inner = child.walk()
        elif metadata := _array_metadata(child):
            # Zarr v3 keeps its chunks one folder further down.
            chunks = (child / "c").entry() if isinstance(child, LocalLocation) else None
            inner = {"": entry, "metadata": metadata} | ({"c": chunks} if chunks else {})
        elif any((child / marker).exists() for marker in _GROUP_FILES):
            inner = _metadata_entries(child, child.children(), depth + 1)
        else:
            inner = {"": entry}
        entries |= {f"{name}/{path}": inner_entry for path, inner_entry in inner.items()}
    return entries


def _array_metadata(folder: Location) -> Entry | None:
    if entry := (folder / ".zarray").entry():
        return (folder / "zarr.json").entry() or entry
    try:
        is_group = json.loads((folder / "zarr.json").read_if_present() or b"{}")["node_type"] == "group"
    except (ValueError, KeyError, TypeError):
        is_group = False
    return None if is_group else (folder / "zarr.json").entry()


def _holds_objects(metadata: _Json) -> bool:
    codecs = json.dumps([metadata.get(key) for key in ("filters", "compressor", "codecs")])
    return "pickle" in codecs or (metadata.get("dtype") == "|O" and not re.search("vlen-(utf8|bytes)", codecs))


class _PlainArray:
    """A v2 array of numbers that is chunked by rows only, as nearly every recording's is.

    Decoding such a chunk is one call to numcodecs. Going through zarr adds a copy of it, and 2 ms for every read.
    """

    shards = None

    def __init__(self, metadata: _Json, get: Callable[[str], bytes | None], general: Callable[[], Any]) -> None:
        self.shape, self.chunks = tuple(metadata["shape"]), tuple(metadata["chunks"])
        self.dtype = np.dtype(metadata["dtype"])
        self._codec = metadata["compressor"] and numcodecs.get_codec(metadata["compressor"])
        self._suffix = f"{metadata.get('dimension_separator') or '.'}0" * (len(self.shape) - 1)
        self._get, self._general = get, cache(general)

    @staticmethod
    def suits(metadata: _Json) -> bool:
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
