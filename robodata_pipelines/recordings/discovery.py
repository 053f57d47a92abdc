"""Finds the recordings in a folder, and their videos, from file statistics alone. The sensor reads nothing more."""

import posixpath
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings import formats
from robodata_pipelines.recordings.formats import FOLDER, Format, ending, stem
from robodata_pipelines.recordings.formats.bags.parts import joined_name
from robodata_pipelines.recordings.formats.container import MAX_NESTING, MEMBERS, is_ignored
from robodata_pipelines.recordings.formats.folders import finding
from robodata_pipelines.recordings.formats.folders.names import EPISODE, TABLES, has_ending
from robodata_pipelines.recordings.model import Video
from robodata_pipelines.recordings.ordering import natural
from robodata_pipelines.recordings.videos import SIDE_VIDEO, videos_beside
from robodata_pipelines.settings.decisions import Review, is_review, review_beside
from robodata_pipelines.settings.folders_above import FileAbove, decisions_above, files_above, review_of_dataset
from robodata_pipelines.settings.layers import SCHEMA_FILES, SETTINGS_FILES
from robodata_pipelines.storage.location import Entry, LocalLocation, Location, for_each, is_hidden

_NOT_UTF8 = "its name is not valid UTF-8, so the dataset cannot record it. Rename it"
_SIDE_FILE_ENDINGS = (".json", *(f"/{name}" for name in SETTINGS_FILES))


@dataclass(frozen=True, slots=True)
class Recording:
    """A file or folder that may hold episodes. Its signature changes whenever its content may have."""

    path: str
    format: Format
    signature: str
    modified: float
    size: int = 0
    """In bytes; 0 where the format has chunk files, which are not listed."""
    parts: tuple[str, ...] = ()
    """The paths of the files that a split bag consists of."""
    members: tuple[str, ...] = ()
    """The files and folders that an episode of pictures and tables consists of."""

    @classmethod
    def of_parts(cls, files: Sequence[Self]) -> Self:
        """Files beside each other, as one recording under the path of the first."""
        if len(files) == 1:
            return files[0]
        paths, size = tuple(file.path for file in files), sum(file.size for file in files)
        signature = fingerprint(paths[1:], [file.signature for file in files])
        return cls(paths[0], files[0].format, signature, max(file.modified for file in files), size, paths)

    @property
    def file(self) -> str:
        """What a reader opens."""
        if self.members:
            return MEMBERS.join((self.path, *self.members))
        return joined_name(self.path, len(self.parts) - 1) if self.path in self.parts else self.path

    @property
    def sidecars(self) -> list[str]:
        more = (posixpath.join(posixpath.dirname(self.path), name) for name in self.format.more_sidecars)
        return [*sidecar_paths(self.path), *map(posixpath.normpath, more)]


@dataclass
class Listing:
    """The recordings and other files in a folder, at the time `taken`."""

    folder: Location
    """Paths start from here. For a lone recording it is the folder around it."""
    recordings: list[Recording] = field(default_factory=list)
    files: dict[str, Entry] = field(default_factory=dict)
    """Every file that is not part of a bag or a buffer. One entry stands for all the pictures in a folder."""
    lerobot_roots: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    """Links that were not followed, and names that cannot be stored."""
    above: list[FileAbove] = field(default_factory=list)
    taken: float = field(default_factory=time.time)
    seconds: float = 0
    """How long listing took, where that was measured."""

    @property
    def is_empty(self) -> bool:
        return not (self.recordings or self.lerobot_roots)

    def review(self) -> Review:
        """A dataset's episodes have no folders in their names, so there each file counts as lying at the top."""
        if not self.lerobot_roots:
            return Review([*Review.read(self.folder, self.reviews).decisions, *decisions_above(self.above)])
        folders = dict.fromkeys((self.folder / self.lerobot_roots[0], self.folder))
        return review_of_dataset([*folders], self.above)

    @cached_property
    def reviews(self) -> list[str]:
        """The files with decisions."""
        beside = {review_beside(recording.path) for recording in self.recordings}
        return [path for path in self.files if is_review(path) or path in beside]

    @cached_property
    def videos(self) -> dict[str, list[Video]]:
        """By recording: those that are its cameras, if it holds one episode."""
        return videos_beside([each.path for each in self.recordings if not each.members], self.files)

    def video_files(self, recording: str) -> dict[str, Entry]:
        """Those videos, and their files of times."""
        return {path: self.files[path] for video in self.videos.get(recording, ()) for path in video.files}

    def without(self, unread: Collection[str]) -> "Listing":
        """Without the recordings in the formats of these names. "video" names the videos beside recordings."""
        if not unread:
            return self
        hidden = {video.path for videos in self.videos.values() for video in videos} if "video" in unread else ()
        recordings = [recording for recording in self.recordings if recording.format.name not in unread]
        files = {path: entry for path, entry in self.files.items() if path not in hidden}
        return replace(self, recordings=recordings, files=files)

    @property
    def has_only_folders(self) -> bool:
        return bool(self.recordings) and all(recording.members for recording in self.recordings)

    def beside_archived(self, published: Iterable[str]) -> "Listing":
        """Without the tables and pictures that were only side files of the published episodes of other formats."""
        sources = published if self.has_only_folders else ()
        if not (recordings := set(filter(ending, {source.partition(":")[0] for source in sources}))):
            return self
        stems = {path: stem(path) for path in recordings}
        apart = {episode.path for episode in finding.beside_others(finding.find(self.files), stems, (), False)}
        return replace(self, recordings=[each for each in self.recordings if each.path in apart])

    def passed_over(self) -> list[str]:
        """Where all recordings are pictures and tables: the tables that lie in none."""
        if not self.has_only_folders:
            return []
        return finding.passed_over(self.files, {member for each in self.recordings for member in each.members})

    @cached_property
    def _side_files(self) -> dict[str, Entry]:
        known = {*self.reviews, *(path for recording in self.videos for path in self.video_files(recording))}
        roots = tuple(f"{root}/".lstrip("/") for root in self.lerobot_roots)
        folders = [recording for recording in self.recordings if recording.members]
        known |= {path for recording in folders for path in recording.sidecars}
        # A table may name pictures and videos anywhere.
        known |= set(filter(finding.is_media, self.files)) if folders else set()
        side_files = {}
        for path, entry in self.files.items():
            is_known = path in known or path.lower().endswith(_SIDE_FILE_ENDINGS) or path.startswith(roots)
            if path not in SETTINGS_FILES and (is_known or SIDE_VIDEO.search(path)):
                side_files[path] = entry
        return side_files

    @cached_property
    def signature(self) -> str:
        recordings = {recording.path: recording.signature for recording in self.recordings}
        side_files = {path: entry.signature for path, entry in self._side_files.items()}
        side_files |= {above.path: above.entry.signature for above in self.above}
        return fingerprint(recordings, side_files, self.refused)

    def chunk_signature(self) -> str:
        """Of the chunk files, which takes a look at each. Empty if no recording has any."""
        paths = [recording.path for recording in self.recordings if recording.format.has_chunk_files]
        files = {path: {name: file.signature for name, file in (self.folder / path).walk().items()} for path in paths}
        return fingerprint(files) if files else ""

    @property
    def times(self) -> dict[str, float]:
        """When each recording and side file was last written, by its path and signature."""
        times = {f"{recording.path} {recording.signature}": recording.modified for recording in self.recordings}
        return times | {f"{path} {entry.signature}": entry.modified for path, entry in self._side_files.items()}


def require(source: Location) -> Entry:
    entry = source.entry()
    if entry is None:
        raise RobodataError(f"{source} does not exist. Check the path, and that its disk is mounted.")
    if (printable := source.name.encode(errors="backslashreplace").decode()) != source.name:
        raise RobodataError(f"{printable}: {_NOT_UTF8}.")
    return entry


def discover(source: Location, folders: str = "") -> Listing:
    """`source` is a recording or a folder of them. `folders` is that of the setting `episodes`."""
    entry = require(source)
    children = source.children() if entry.is_dir else {}
    format = formats.of_folder(source.name, children) if entry.is_dir else formats.detect(source)
    if entry.is_dir and not format:
        listing = Listing(source, above=files_above(source, is_recording=False))
        (search := _Search(listing)).enter("", children, {source.resolved()})
        listing.recordings += search.folder_recordings(folders)
        listing.recordings.sort(key=lambda recording: natural(recording.path))
        return listing
    if not format and has_ending(source.name, TABLES):
        return _of_a_table(source)
    folder, files = source.parent, dict[str, Entry]()
    if entry.is_dir:
        files |= {f"videos/{path}": video for path, video in (folder / "videos").walk().items() if not video.is_link}
    for path in (*sidecar_paths(source.name), review_beside(source.name)):
        if ".." not in path and (sidecar := (folder / path).entry()):
            files[path] = sidecar
    recordings = [_recording(source.name, format, source, entry, children)] if format else []
    # The videos beside it, and their files of times. Its neighbours may own some of them.
    around, base = folder.children(), stem(source.name)
    near = {name: file for name, file in around.items() if not (file.is_dir or ending(name)) and name.startswith(base)}
    if base != source.name:
        near |= {f"{base}/{path}": file for path, file in (folder / base).walk().items()}
    videos = videos_beside(list(filter(ending, around)), near).get(source.name, ())
    files |= {path: near[path] for video in videos for path in video.files if not near[path].is_link}
    return Listing(folder, recordings, files, above=files_above(source, is_recording=True))


def _of_a_table(source: Location) -> Listing:
    """With the pictures and videos that bear its name."""
    listing, label = Listing(source.parent, above=files_above(source, is_recording=True)), finding.label_of(source.name)
    wanted = {*sidecar_paths(source.name), review_beside(source.name)}
    near = {name: entry for name, entry in source.parent.children().items() if label in name or name in wanted}
    (search := _Search(listing)).enter("", near, {source.parent.resolved()})
    found = [episode for episode in finding.find(listing.files) if source.name in episode.members]
    listing.recordings = search.described([finding.Found(source.name, [], members=found[0].members if found else [])])
    return listing


def _recording(path: str, format: Format, location: Location, entry: Entry, children: dict[str, Entry]) -> Recording:
    if entry.is_dir:
        parts = tuple(f"{path}/{name}" for name in format.parts_in(location.name, children))
        return Recording(path, format, *format.folder_state(location, children), parts)
    return Recording(path, format, entry.signature, entry.modified, entry.size)


def _entries_now(listing: Listing, paths: list[str]) -> dict[str, Entry]:
    """Of those that are still there. Behind a URL, one request can list a folder's worth of them."""
    folder, listed = listing.folder, dict[str, Entry]()
    fewest = max(4, (len(listing.recordings) + len(listing.files)) // 200)
    for parent, count in () if isinstance(folder, LocalLocation) else Counter(map(posixpath.dirname, paths)).items():
        children = (folder / parent).children() if count >= fewest else {}
        listed |= {posixpath.join(parent, name): entry for name, entry in children.items()}
    others = [path for path in paths if path not in listed]
    asked = dict(zip(others, for_each(folder, lambda path: (folder / path).entry(), others), strict=True))
    return {path: entry for path in paths if (entry := listed.get(path) or asked[path])}


def look_again(listing: Listing, paths: Collection[str]) -> Listing:
    """Some of a listing's recordings and their side files as they are now, without listing the folder again."""
    folder, wanted = listing.folder, [old for old in listing.recordings if old.path in paths]
    recordings = _Search(Listing(folder)).again([old for old in wanted if old.members])
    own = {old.path: old.parts if old.path in old.parts else [old.path] for old in wanted if not old.members}
    entries = _entries_now(listing, [path for paths in own.values() for path in paths])
    folders = [path for path, entry in entries.items() if entry.is_dir]
    inside = dict(zip(folders, for_each(folder, lambda path: (folder / path).children(), folders), strict=True))
    for old in (old for old in wanted if not old.members):
        there = (path for path in own[old.path] if path in entries)
        now = [_recording(path, old.format, folder / path, entries[path], inside.get(path, {})) for path in there]
        recordings += [Recording.of_parts(now)] if now else []
    sidecars = {sidecar for old in wanted for sidecar in (*old.sidecars, *listing.video_files(old.path))}
    files = [path for path in listing.files if path in sidecars or SIDE_VIDEO.search(path)]
    again = Listing(folder, recordings, _entries_now(listing, files))
    # Whose they are depends on the other recordings too.
    again.videos, present = {}, again.files.keys()
    for path in paths:
        again.videos[path] = [video for video in listing.videos.get(path, ()) if {*video.files} <= present]
    return again


def sidecar_paths(recording: str) -> list[str]:
    """Where JSON about a recording may be, the most specific first."""
    folder, name = posixpath.split(recording)
    names = (f"{stem(name)}.json", f"../instructions/{stem(name)}.json", "metadata.json", "meta.json", "info.json")
    if format := formats.of_shard(name):
        return [posixpath.join(folder, file) for file in (*format.described_by, *names[2:])]
    return [posixpath.normpath(posixpath.join(folder, name)) for name in names]


class _Search:
    """Walks a folder, and adds what it finds to a listing."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._known: dict[str, dict[str, Entry]] = {}
        self._written: dict[str, float] = {}
        """By folder: when a file last came or went. A copy may keep the times of the files themselves."""

    def folder_recordings(self, glob: str) -> list[Recording]:
        """The episodes among the files that are no other format's."""
        listing = self._listing
        others = [*(recording.path for recording in listing.recordings), *filter(ending, listing.refused)]
        # Beside other recordings, only a folder of pictures is worth a look.
        may_have_any = glob or not others or any(path.endswith(finding.PICTURE_FILES) for path in listing.files)
        found = finding.find(listing.files, glob) if may_have_any and not listing.lerobot_roots else []
        if others and found:
            videos = {video.path for videos in videos_beside(others, listing.files).values() for video in videos}
            found = finding.beside_others(found, {path: stem(path) for path in others}, videos, bool(glob))
        return self.described(found)

    def described(self, found: Sequence[finding.Found]) -> list[Recording]:
        members = [episode.members or [episode.path] for episode in found]
        owners = {member: number for number, paths in enumerate(members) for member in paths}
        files, times = [dict[str, Entry]() for _ in found], [[0.0] for _ in found]
        for path, entry in self._listing.files.items() if found else ():
            owner = next((owners[at] for at in (path, *finding.folders_of(path)) if at in owners), None)
            if owner is not None and finding.is_read(path):
                files[owner][path] = entry
                times[owner] += entry.modified, self._written.get(posixpath.dirname(path), 0) * (path not in owners)
        recordings = []
        for episode, paths, own, written in zip(found, members, files, times, strict=True):
            signature = fingerprint({path: entry.signature for path, entry in own.items()})
            path, size = episode.path or self._listing.folder.name, sum(entry.size for entry in own.values())
            recordings.append(Recording(path, FOLDER, signature, max(written), size, members=tuple(paths)))
        return recordings

    def again(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Episodes of pictures and tables as they are now."""
        members = [member for recording in recordings for member in recording.members]
        for folder in {posixpath.dirname(member) for member in members if member.endswith(finding.PICTURE_FILES)}:
            files = {name: file for name, file in (self._listing.folder / folder).children().items() if not file.is_dir}
            self.enter(f"{folder}/".lstrip("/"), files, set())
        for member in members:
            location = self._listing.folder / member
            if (entry := location.entry()) and entry.is_dir:
                self.enter(f"{member}/".lstrip("/"), location.children(), {location.resolved()})
            elif entry:
                self._listing.files[member] = entry
        return self.described([finding.Found(each.path, [], members=list(each.members)) for each in recordings])

    def enter(self, folder: str, children: dict[str, Entry], above: set[str]) -> None:
        listing = self._listing
        folders = [name for name, entry in children.items() if entry.is_dir and not is_hidden(name)]
        info = "meta" in folders and (listing.folder / f"{folder}meta/info.json").read_if_present()
        if info and b'"codebase_version"' in info:
            listing.lerobot_roots.append(folder.rstrip("/"))
            for name, entry in (inside := (listing.folder / folder.rstrip("/")).walk()).items():
                is_wanted = not name.startswith(".") and name not in SCHEMA_FILES.values()
                if is_wanted and self._may_follow(folder + name, entry):
                    # A merge that links to one of our videos moves its ctime.
                    is_shared = name.startswith("videos/") and "meta/robodata.json" in inside
                    listing.files[folder + name] = replace(entry, ctime=0) if is_shared else entry
            return
        has_chunks = False
        plain = {
            name: entry
            for name, entry in children.items()
            if not (entry.is_dir or name[0] == ".") and (not entry.is_link or self._may_follow(folder + name, entry))
        }
        if (short := finding.in_short(plain)) is not plain:
            children = short | {name: children[name] for name in children.keys() - plain.keys()}
            children = dict(sorted(children.items()))
        for name, entry in children.items():
            path = folder + name
            if is_ignored(name) or not self._may_follow(path, entry):
                continue
            if not path.isascii() and (printable := path.encode(errors="backslashreplace").decode()) != path:
                if entry.is_dir or ending(name):
                    listing.refused[printable] = _NOT_UTF8
                continue
            if not entry.is_dir:
                if format := formats.of_file(name):
                    listing.recordings.append(Recording(path, format, entry.signature, entry.modified, entry.size))
                else:
                    listing.files[path] = entry
                continue
            location = listing.folder / path
            if location.resolved() in above or len(above) > MAX_NESTING:
                listing.refused[path] = f"it leads in a circle or more than {MAX_NESTING} folders deep"
                continue
            inner = self._known[path] if path in self._known else location.children()
            before, files = len(listing.recordings), len(listing.files)
            if format := formats.of_folder(name, inner):
                listing.recordings.append(_recording(path, format, location, entry, inner))
            else:
                self._written[path] = entry.modified
                self.enter(f"{path}/", inner, above | {location.resolved()})
            has_chunks = has_chunks or any(added.format.has_chunk_files for added in listing.recordings[before:])
            is_episode = len(listing.recordings) > before or (EPISODE.search(name) and len(listing.files) > files)
            if len(folders) > 8 and not has_chunks and is_episode:
                self._list_at_once(folder)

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
