"""Finds the recordings in a folder from file statistics alone. The sensor reads nothing more than this."""

import json
import posixpath
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from natsort import natsort_keygen, ns

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings.formats import CONTAINERS, ending, stem
from robodata_pipelines.recordings.formats.bags.container import BagContainer
from robodata_pipelines.recordings.formats.bags.parts import is_bag_folder
from robodata_pipelines.recordings.formats.zarr_arrays import ZARR_GROUP_FILES
from robodata_pipelines.recordings.videos_beside import SIDE_VIDEO, Video, videos_beside
from robodata_pipelines.settings.decisions import is_review, review_beside
from robodata_pipelines.settings.files import SCHEMA_FILES, SETTINGS_FILES
from robodata_pipelines.storage.location import Entry, LocalLocation, Location, is_hidden

MAX_FOLDER_DEPTH = 32
_LEROBOT_INFO = "meta/info.json"
_HDF5_MAGIC = b"\x89HDF"
_NOT_UTF8 = "its name is not valid UTF-8, so the dataset cannot record it. Rename it"
_natural = natsort_keygen(alg=ns.IGNORECASE)


def natural(name: str) -> tuple[object, ...]:
    """Sorts episode_2 before episode_10."""
    return tuple(_natural(part) for part in name.split("/")), name


@dataclass(frozen=True, slots=True)
class Recording:
    """A file or folder that may hold episodes. Its signature changes whenever its content may have."""

    path: str
    kind: Literal["file", "zarr", "zip", "bag"]
    signature: str
    modified: float
    size: int = 0
    """In bytes; 0 for a zarr folder, whose chunks are not listed."""


@dataclass
class Listing:
    """The recordings and other files in a folder, at the time `taken`."""

    folder: Location
    """Paths start from here. For a lone recording it is the folder around it."""
    recordings: list[Recording] = field(default_factory=list)
    files: dict[str, Entry] = field(default_factory=dict)
    """Every file that is not part of a recording."""
    lerobot_roots: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    """Links that were not followed, and names that cannot be stored."""
    taken: float = field(default_factory=time.time)
    seconds: float = 0
    """How long listing took, where that was measured."""

    @property
    def is_empty(self) -> bool:
        return not (self.recordings or self.lerobot_roots)

    @property
    def reviews(self) -> list[str]:
        """The files with decisions."""
        beside = {review_beside(one.path) for one in self.recordings}
        return [path for path in self.files if is_review(path) or path in beside]

    @cached_property
    def videos(self) -> dict[str, list[Video]]:
        """By recording: those that are its cameras, if it holds one episode."""
        return videos_beside([one.path for one in self.recordings], self.files)

    def footage(self, recording: str) -> dict[str, Entry]:
        """Those videos, and their files of times."""
        return {
            path: self.files[path] for one in self.videos.get(recording, ()) for path in (one.path, *one.time_files)
        }

    def without_timed(self) -> "Listing":
        """As it was seen before bags, and videos beside any recording, were read."""
        footage = {one.path for own in self.videos.values() for one in own}
        files = {path: entry for path, entry in self.files.items() if path not in footage}
        return replace(self, recordings=[one for one in self.recordings if one.kind != "bag"], files=files)

    def _side_files(self) -> dict[str, Entry]:
        known = {*self.reviews, *(path for recording in self.videos for path in self.footage(recording))}
        roots = tuple(f"{root}/".lstrip("/") for root in self.lerobot_roots)
        return {
            path: entry
            for path, entry in self.files.items()
            if path not in SETTINGS_FILES
            and (
                path.lower().endswith((".json", *(f"/{name}" for name in SETTINGS_FILES)))
                or SIDE_VIDEO.search(path)
                or path.startswith(roots)
                or path in known
            )
        }

    @property
    def signature(self) -> str:
        recordings = {recording.path: recording.signature for recording in self.recordings}
        return fingerprint(recordings, {path: e.signature for path, e in self._side_files().items()}, self.refused)

    @property
    def times(self) -> dict[str, float]:
        """When each recording and side file was last written, by its path and signature."""
        recordings = {f"{one.path} {one.signature}": one.modified for one in self.recordings}
        return recordings | {f"{path} {one.signature}": one.modified for path, one in self._side_files().items()}


def _is_ignored(name: str) -> bool:
    """An editor's schema is JSON, but says nothing about the recordings."""
    return is_hidden(name) or name in SCHEMA_FILES.values()


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def require(source: Location) -> Entry:
    entry = source.entry()
    if entry is None:
        raise RobodataError(f"{source} does not exist. Check the path, and that its disk is mounted.")
    if (printable := _printable(source.name)) != source.name:
        raise RobodataError(f"{printable}: {_NOT_UTF8}.")
    return entry


def discover(source: Location) -> Listing:
    """`source` is a recording or a folder of them."""
    entry = require(source)
    children = source.children() if entry.is_dir else {}
    if entry.is_dir and not _is_zarr(source.name, children) and not is_bag_folder(source.name, children):
        listing = Listing(source)
        _Search(listing).enter("", children, {source.resolved()})
        listing.recordings.sort(key=lambda recording: natural(recording.path))
        return listing
    listing = Listing(source.parent)
    if entry.is_dir:
        listing.recordings.append(_folder_recording(source.name, source, children))
        videos = {f"videos/{path}": video for path, video in (source.parent / "videos").walk().items()}
        listing.files |= {path: video for path, video in videos.items() if not video.is_link}
    elif ending(source.name) or source.read_bytes(0, 4) == _HDF5_MAGIC:
        listing.recordings.append(_file_recording(source.name, entry))
    for path in (*sidecar_paths(source.name), review_beside(source.name)):
        if ".." not in path and (sidecar := (source.parent / path).entry()):
            listing.files[path] = sidecar
    around, own = source.parent.children(), stem(source.name)
    files = {name: one for name, one in around.items() if not one.is_dir and name.startswith(own) and not ending(name)}
    files |= {f"{own}/{path}": one for path, one in (source.parent / own).walk().items()} if own != source.name else {}
    neighbours = Listing(source.parent, [Recording(name, "file", "", 0) for name in around if ending(name)], files)
    listing.files |= {path: one for path, one in neighbours.footage(source.name).items() if not one.is_link}
    return listing


def look_again(listing: Listing, paths: Collection[str]) -> Listing:
    """Some of a listing's recordings and their side files as they are now, without listing the folder again."""
    folder, recordings = listing.folder, []
    for old in (recording for recording in listing.recordings if recording.path in paths):
        if (entry := (folder / old.path).entry()) and entry.is_dir:
            recordings.append(_folder_recording(old.path, folder / old.path, (folder / old.path).children()))
        elif entry:
            recordings.append(_file_recording(old.path, entry))
    sidecars = {sidecar for path in paths for sidecar in (*sidecar_paths(path), *listing.footage(path))}
    files = {path: (folder / path).entry() for path in listing.files if path in sidecars or SIDE_VIDEO.search(path)}
    again = Listing(folder, recordings, {path: entry for path, entry in files.items() if entry})
    # Whose they are depends on the other recordings too.
    again.videos = {
        path: [one for one in listing.videos.get(path, ()) if {one.path, *one.time_files} <= again.files.keys()]
        for path in paths
    }
    return again


def sidecar_paths(recording: str) -> list[str]:
    """Where JSON about a recording may be, the most specific first."""
    folder, name = posixpath.split(recording)
    names = (f"{stem(name)}.json", f"../instructions/{stem(name)}.json", "metadata.json", "meta.json", "info.json")
    return [posixpath.normpath(posixpath.join(folder, name)) for name in names]


def _is_zarr(name: str, children: dict[str, Entry]) -> bool:
    if any(marker in children for marker in ZARR_GROUP_FILES):
        return True
    return name.lower().endswith(".zarr") and not any(ending(child) for child in children)


def _file_recording(path: str, entry: Entry) -> Recording:
    is_bag, is_zip = CONTAINERS.get(ending(path)) is BagContainer, path.lower().endswith(".zip")
    return Recording(
        path, "bag" if is_bag else "zip" if is_zip else "file", entry.signature, entry.modified, entry.size
    )


def _folder_recording(path: str, location: Location, children: dict[str, Entry]) -> Recording:
    if is_bag_folder(location.name, children):
        parts = [(name, one) for name, one in children.items() if not one.is_dir and not _is_ignored(name)]
        signature, size = fingerprint({name: one.signature for name, one in parts}), sum(one.size for _, one in parts)
        return Recording(path, "bag", signature, max(one.modified for _, one in parts), size)
    entries = _zarr_metadata(location, children, 0)
    signature = fingerprint({name: entry.signature for name, entry in entries.items()})
    return Recording(path, "zarr", signature, max((entry.modified for entry in entries.values()), default=0))


def _zarr_metadata(group: Location, children: dict[str, Entry], depth: int) -> dict[str, Entry]:
    """The metadata files, `episode_ends`, and the array folders, whose times move as chunks land. No chunks."""
    entries = {name: entry for name, entry in children.items() if name in (".zattrs", *ZARR_GROUP_FILES)}
    for name, entry in children.items():
        if not entry.is_dir or entry.is_link or is_hidden(name) or depth > MAX_FOLDER_DEPTH:
            continue
        child = group / name
        if name == "episode_ends":
            inner = child.walk()
        elif metadata := _array_metadata(child):
            # Zarr v3 keeps its chunks one folder further down.
            chunks = (child / "c").entry() if isinstance(child, LocalLocation) else None
            inner = {"": entry, "metadata": metadata} | ({"c": chunks} if chunks else {})
        elif any((child / marker).exists() for marker in ZARR_GROUP_FILES):
            inner = _zarr_metadata(child, child.children(), depth + 1)
        else:
            inner = {"": entry}
        entries |= {f"{name}/{path}": found for path, found in inner.items()}
    return entries


def _array_metadata(folder: Location) -> Entry | None:
    if entry := (folder / ".zarray").entry():
        return (folder / "zarr.json").entry() or entry
    try:
        is_group = json.loads((folder / "zarr.json").read_if_present() or b"{}")["node_type"] == "group"
    except (ValueError, KeyError, TypeError):
        is_group = False
    return None if is_group else (folder / "zarr.json").entry()


class _Search:
    """Walks a folder, and adds what it finds to a listing."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._known: dict[str, dict[str, Entry]] = {}

    def enter(self, folder: str, children: dict[str, Entry], above: set[str]) -> None:
        listing = self._listing
        folders = [name for name, entry in children.items() if entry.is_dir and not is_hidden(name)]
        if self._is_lerobot(folder, folders):
            listing.lerobot_roots.append(folder.rstrip("/"))
            for name, entry in (listing.folder / folder.rstrip("/")).walk().items():
                if (
                    not name.startswith(".")
                    and name not in SCHEMA_FILES.values()
                    and self._may_follow(folder + name, entry)
                ):
                    listing.files[folder + name] = entry
            return
        zarr_seen = False
        for name, entry in children.items():
            path = folder + name
            if _is_ignored(name) or not self._may_follow(path, entry):
                continue
            if (printable := _printable(path)) != path:
                if entry.is_dir or ending(name):
                    listing.refused[printable] = _NOT_UTF8
                continue
            if not entry.is_dir:
                if ending(name) and not name.lower().endswith(".zarr"):
                    listing.recordings.append(_file_recording(path, entry))
                else:
                    listing.files[path] = entry
                continue
            location = listing.folder / path
            if location.resolved() in above or len(above) > MAX_FOLDER_DEPTH:
                listing.refused[path] = f"it leads in a circle or more than {MAX_FOLDER_DEPTH} folders deep"
                continue
            inner = self._known[path] if path in self._known else location.children()
            before = len(listing.recordings)
            if _is_zarr(name, inner) or is_bag_folder(name, inner):
                listing.recordings.append(_folder_recording(path, location, inner))
            else:
                self.enter(f"{path}/", inner, above | {location.resolved()})
            zarr_seen = zarr_seen or any(found.kind == "zarr" for found in listing.recordings[before:])
            if len(folders) > 8 and not zarr_seen and len(listing.recordings) > before:
                self._list_at_once(folder)

    def _is_lerobot(self, folder: str, folders: list[str]) -> bool:
        content = "meta" in folders and (self._listing.folder / (folder + _LEROBOT_INFO)).read_if_present()
        return bool(content and b'"codebase_version"' in content)

    def _may_follow(self, path: str, entry: Entry) -> bool:
        listing = self._listing
        if entry.is_link and (entry.is_broken_link or not listing.folder.contains(listing.folder / path)):
            listing.refused[path] = "it is a link that leads outside the dataset's folder, or nowhere. Copy the file in"
            return False
        return True

    def _list_at_once(self, folder: str) -> None:
        """In a bucket, a request for each of thousands of episode folders costs far more than one listing."""
        if isinstance(self._listing.folder, LocalLocation) or folder.rstrip("/") in self._known:
            return
        for name, entry in (self._listing.folder / folder.rstrip("/")).walk().items():
            path = folder + name
            while len(path) > len(folder):
                path, child = posixpath.split(path)
                self._known.setdefault(path, {})[child] = entry
                entry = Entry(0, 0, "", is_dir=True)
