"""HDF5 files. They are read through a Python file, so the library takes no lock and follows no link by itself."""

import math
import os
import posixpath
import re
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from robodata_pipelines.deferred import h5py, hdf5plugin
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.container import MAX_NESTING, Container, Stored, Tree, plain, reading
from robodata_pipelines.recordings.model import HeldOpenError
from robodata_pipelines.storage.location import LocalLocation

_BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, 32000}
_MAX_REVISITS = 20_000
_SWMR_WRITER = re.compile(rb"\x89HDF\r\n\x1a\n\x03..[\x04\x05]", re.DOTALL)


class _DeadEndError(Exception):
    """A link that is not followed."""


class Hdf5Container(Container):
    """One HDF5 file. It follows links itself, so that none leads outside the dataset's folder."""

    name, file_endings, known_as, magic = "hdf5", (".hdf5", ".h5", ".hdf", ".he5"), ".hdf5, .h5", b"\x89HDF"

    def _open_file(self) -> None:
        self._datasets: dict[str, tuple[Any, Stored]] = {}
        with reading("the file"):
            self._bytes = self.location.open()
            try:
                # HDF5 heeds this flag of the superblock only when it opens the file itself.
                if _SWMR_WRITER.match(self._bytes.read(12)):
                    remedy = "If that recorder crashed, run `h5clear -s` on the file"
                    raise HeldOpenError(f"a recorder has it open in SWMR mode. {remedy}")
                self._h5 = h5py.File(self._bytes, "r", rdcc_nbytes=0)
            except BaseException:
                self._bytes.close()
                raise

    def close(self) -> None:
        self._h5.close()
        self._bytes.close()

    def tree(self) -> Tree:
        tree = Tree()
        with reading("the file's structure"):
            self._walk(tree, self._h5["/"], "", "", [], {})
        return tree

    def _walk(self, tree: Tree, group: Any, real: str, path: str, above: list[Any], visits: dict[Any, int]) -> None:
        """`real` is the group's path in this file, and `path` the one by which links led to it."""
        identity = (self.file, hash(group.id))
        if identity in above:
            tree.skipped[path] = "a link back to a group that holds it"
            return
        visits[identity] = visits.get(identity, 0) + 1
        visits[None] = visits.get(None, 0) + (visits[identity] > 1)
        if visits[None] > _MAX_REVISITS:
            raise BadEpisodeError(f"its links repeat groups beyond the limit of {_MAX_REVISITS:,} times. Remove them")
        tree.attrs[path] = _attributes(group)
        for name in group:
            child_path = posixpath.join(path, plain(name))
            tree.check_room(child_path)
            try:
                owner, child_real = self._follow(group, real, name, 0)
            except _DeadEndError as reason:
                tree.skipped[child_path] = str(reason)
                continue
            child = owner._h5[child_real or "/"]
            if isinstance(child, h5py.Group):
                owner._walk(tree, child, child_real, child_path, [*above, identity], visits)
            elif isinstance(child, h5py.Dataset):
                if child.is_virtual or child.external:
                    tree.skipped[child_path] = "its rows are in other files (virtual or external storage). Copy them in"
                    continue
                tree.add(child_path, partial(owner._describe, child, child_real))
                if attrs := _attributes(child):
                    tree.attrs[child_path] = attrs

    def _follow(self, group: Any, real: str, name: str, hops: int) -> tuple["Hdf5Container", str]:
        link = group.get(name, getlink=True) if isinstance(group, h5py.Group) else None
        if isinstance(link, h5py.HardLink):
            return self, posixpath.join(real, name)
        if link is None or hops > MAX_NESTING:
            raise _DeadEndError("a link that leads nowhere")
        owner, target = self, posixpath.join(real, link.path)
        if isinstance(link, h5py.ExternalLink):
            file = posixpath.normpath(posixpath.join(posixpath.dirname(self.file), link.filename))
            if file.startswith("/") and isinstance(self.folder, LocalLocation):
                file = os.path.relpath(os.path.realpath(file), self.folder.resolved())
            if file.startswith(("/", "..")) or not self.folder.contains(self.folder / file):
                raise _DeadEndError("a link that leads outside the dataset's folder, which is not followed")
            try:
                other = self.open_other(file)
            except BadEpisodeError as error:
                raise BadEpisodeError(f"'{name}' is a link into {file}, and {error}") from None
            if not isinstance(other, Hdf5Container):
                raise _DeadEndError("a link that leads nowhere")
            owner, target = other, link.path
        real = ""
        for part in filter(lambda part: part not in ("", "."), target.split("/")):
            owner, real = owner._follow(owner._h5[real or "/"], real, part, hops + 1)
        return owner, real

    def _describe(self, dataset: Any, path: str) -> Stored:
        shape, chunks = dataset.shape or (), dataset.chunks
        if chunks:
            needed = math.prod(-(-side // chunk) for side, chunk in zip(shape, chunks, strict=True))
            unwritten = dataset.id.get_num_chunks() < needed
        else:
            unwritten = bool(shape and math.prod(shape)) and not dataset.id.get_storage_size()
        return Stored(self.file, path, shape, dataset.dtype, chunks, unwritten).checked()

    def _stored(self, path: str) -> Stored:
        if path not in self._datasets:
            if len(self._datasets) > 256:
                self._datasets.clear()
            dataset = self._h5[path]
            layout = dataset.id.get_create_plist()
            if any(layout.get_filter(index)[0] not in _BUILT_IN_FILTERS for index in range(layout.get_nfilters())):
                hdf5plugin.get_filters()  # Importing it registers Blosc, zstd, LZ4 and others.
            stored = Stored(self.file, path, dataset.shape or (), dataset.dtype, dataset.chunks).checked()
            self._datasets[path] = dataset, stored
        return self._datasets[path][1]

    def _slice(self, path: str, start: int, stop: int) -> Array:
        stored, dataset = self._stored(path), self._datasets[path][0]
        return np.asarray(dataset[start:stop] if stored.shape else dataset[()])


def _attributes(node: Any) -> dict[str, Any]:
    attrs = {}
    for name in node.attrs if len(node.attrs) else ():
        # Such as MATLAB's references, which numpy has no type for.
        with suppress(TypeError, ValueError):
            attrs[plain(name)] = plain(node.attrs[name])
    return attrs
