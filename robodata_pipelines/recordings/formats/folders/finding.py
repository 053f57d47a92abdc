"""Tells from paths alone which folders and files are episodes."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from operator import attrgetter

from robodata_pipelines.hashing import text_digest
from robodata_pipelines.recordings.formats.folders import names
from robodata_pipelines.recordings.formats.folders.names import EPISODE, PICTURES, TABLES, VIDEOS, has_ending, stem
from robodata_pipelines.settings.decisions import REVIEW
from robodata_pipelines.settings.layers import SETTINGS_FILES
from robodata_pipelines.storage.location import Entry

PICTURE_FILES, STEP_FILES = "*.jpg", "*.pkl"
"""In a listing, each stands for all such files in one folder, and may follow a prefix that they share.

A step file holds one step, and is named by its time.
"""
READ = (*PICTURES, *VIDEOS, *TABLES, ".txt", ".yaml", ".yml")
_LONGEST_STEP, _MOST_CAMERAS = 2 * 10**9, 4
_STATE = attrgetter("size", "stamp", "ctime")


def in_short(files: dict[str, Entry]) -> dict[str, Entry]:
    """One folder's files, with one entry for all its pictures and one for all its step files. There may be millions."""
    pictures = {name: entry for name, entry in files.items() if name.lower().endswith(PICTURES)}
    if len(pictures) > 1:
        short = {prefix + PICTURE_FILES: _as_one(group) for prefix, group in _by_prefix(pictures).items()}
        files = {name: files[name] for name in files.keys() - pictures.keys()} | short
    dated = {name: entry for name, entry in files.items() if name[0].isdigit() and has_ending(name, TABLES)}
    first, last = (names.time_in(end(map(stem, dated), default="")) for end in (min, max))
    if first and last and 0 < last[0] - first[0] < _LONGEST_STEP * (len(dated) - 1):
        files = {name: files[name] for name in files.keys() - dated.keys()} | {STEP_FILES: _as_one(dated)}
    return files


def _by_prefix(pictures: dict[str, Entry]) -> dict[str, dict[str, Entry]]:
    """Pictures of several episodes may share a folder, and begin with `episode_3_` or `run3_`."""
    groups = defaultdict[str, dict[str, Entry]](dict)
    for name, entry in pictures.items():
        groups[names.prefix_of(name)][name] = entry
    return groups if len(pictures) > _MOST_CAMERAS * len(groups) else {"": pictures}


def _as_one(files: dict[str, Entry]) -> Entry:
    order, entries = sorted(files), files.values()
    stamp = text_digest(repr((order, [_STATE(files[name]) for name in order])))
    return Entry(sum(entry.size for entry in entries), max(entry.modified for entry in entries), stamp)


def is_read(path: str) -> bool:
    """Whether a file in an episode may have a say in what it is."""
    name = posixpath.basename(path)
    return has_ending(name, READ) and name not in SETTINGS_FILES and not name.endswith(REVIEW)


def is_media(path: str) -> bool:
    return path.endswith(PICTURE_FILES) or has_ending(path, VIDEOS)


def _is_table(path: str) -> bool:
    return names.is_table(path) and not names.is_note(path) and not names.TIMES.fullmatch(stem(path))


@dataclass
class Found:
    """An episode. `members` are the files and folders that it consists of, if that is more than its `path`."""

    path: str
    files: list[str]
    """Those that speak for it."""
    is_evident: bool = True
    members: list[str] = field(default_factory=list)

    @property
    def has_table(self) -> bool:
        return any(map(_is_table, self.files))

    @property
    def is_whole(self) -> bool:
        has_steps = any(path.endswith(STEP_FILES) for path in self.files)
        return has_steps or (self.has_table and any(map(is_media, self.files)))


@dataclass
class _Folder:
    """The paths of its own files, and the folders in it by name."""

    files: list[str] = field(default_factory=list)
    folders: dict[str, "_Folder"] = field(default_factory=dict)

    @property
    def all_files(self) -> list[str]:
        return [*self.files, *(path for inner in self.folders.values() for path in inner.all_files)]


def find(files: Iterable[str], glob: str = "") -> list[Found]:
    """`files` are as a listing has them. The episode that is the whole folder has an empty path."""
    top = _Folder()
    for path in sorted(files):
        if names.is_table(path) or is_media(path):
            folder, above = top, path.split("/")[:-1]
            for name in above:
                folder = folder.folders.get(name) or folder.folders.setdefault(name, _Folder())
            folder.files.append(path)
    if glob:
        found = list(_matching(top, "", glob.strip("/").removeprefix("./").split("/")))
        taken = {path for episode in found for path in episode.files}
        return _with_media(found, [path for path in top.all_files if path not in taken])
    found, rest = _visit(top, "")
    found = _with_media(_joined(found), rest)
    if evident := {_kind(episode) for episode in found if episode.is_evident and episode.has_table}:
        return [episode for episode in found if episode.is_evident or _kind(episode) in evident]
    return found if any(episode.has_table for episode in found) else []


def _kind(episode: Found) -> str:
    return names.family(posixpath.basename(episode.path))


def _matching(folder: _Folder, path: str, patterns: list[str]) -> Iterator[Found]:
    if patterns in ([], ["."]):
        yield Found(path, folder.all_files)
        return
    if patterns[0] == "**" and patterns[1:]:
        here = list(_matching(folder, path, patterns[1:]))
        yield from here
        taken = {episode.path for episode in here}
        below = {posixpath.join(path, name): inner for name, inner in folder.folders.items()}
        yield from (found for at in below if at not in taken for found in _matching(below[at], at, patterns))
        return
    for name, inner in folder.folders.items():
        if fnmatchcase(name, patterns[0]):
            yield from _matching(inner, posixpath.join(path, name), patterns[1:])
    tables = (file for file in folder.files if len(patterns) == 1 and has_ending(file, TABLES) and "*" not in file)
    # `*` means the folders, and not a list of them that lies beside them.
    if has_ending(patterns[0], TABLES) or not folder.folders:
        yield from (Found(file, [file]) for file in tables if fnmatchcase(posixpath.basename(file), patterns[0]))


def _visit(folder: _Folder, path: str) -> tuple[list[Found], list[str]]:
    """The episodes in a folder, and the files that are left for a folder above it."""
    above, name = posixpath.split(path)
    present = set(folder.files)
    found, rest = list[Found](), [file for file in folder.files if not names.is_stray_file(file, present)]
    for inner_name, inner in folder.folders.items():
        if not names.is_stray_folder(inner_name) or _holds_episodes(inner):
            inner_found, inner_rest = _visit(inner, posixpath.join(path, inner_name))
            found, rest = found + inner_found, rest + inner_rest
    labels = {file: label[0] for file in rest if _is_table(file) and (label := EPISODE.search(stem(file)))}
    is_named = EPISODE.search(name) or (name.isdigit() and posixpath.basename(above).lower() == "episodes")
    others = {label for label in labels.values() if not label.startswith(f"{name}_")}
    if is_named and len(others) < 2 and not _holds_episodes(folder):
        return [Found(path, folder.all_files)] if folder.all_files else [], []
    whole = Found(path, rest)
    has_own_media = any(is_media(file) and not EPISODE.search(file[len(path) :]) for file in rest)
    if labels and (len({*labels.values()}) > 1 or found or not has_own_media):
        return found + [Found(file, [file]) for file in labels], [file for file in rest if file not in labels]
    if _is_part(name) and path:
        return found, rest
    if any(episode.is_evident or episode.is_whole for episode in found):
        return _with_siblings(found, rest, path)
    if numbered := _numbered_episodes(rest, path):
        return found + [Found(file, [file], False) for file in numbered], [
            each for each in rest if each not in numbered
        ]
    if whole.is_whole:
        return [Found(path, folder.all_files)], []
    is_telling = any(names.SIGNAL.fullmatch(stem(file)) for file in rest) or any(map(str.isdigit, name))
    if whole.has_table and is_telling and not found:
        return [Found(path, folder.all_files, False)], []
    return found, [file for file in rest if not (found and _is_table(file))]


def _is_part(name: str) -> bool:
    """`data` and `camera_1` lie within an episode, but `data_1` is one."""
    return names.is_part(name) and not re.match(r"(data|log).*\d", name, re.IGNORECASE)


def _holds_episodes(folder: _Folder) -> bool:
    return any(EPISODE.search(name) or _holds_episodes(inner) for name, inner in folder.folders.items())


def _numbered_episodes(files: list[str], folder: str) -> dict[str, None]:
    """Tables such as `0001.json`. Beside pictures that are not named after them, each is only a step."""
    tables = [file for file in files if _is_table(file) and re.search(r"\d", stem(file)) and not _is_part(stem(file))]
    counts, stems = Counter(names.family(stem(file)) for file in tables), set(map(stem, tables))
    media = [file for file in files if is_media(file)]
    are_theirs = [bool(stems & _names_in(file[len(folder) :])) for file in media]
    if (media and not any(are_theirs)) or (not media and len(tables) < sum(map(_is_table, files)) - len(tables)):
        return {}
    return {file: None for file in tables if counts[names.family(stem(file))] == max(counts.values())}


def _with_siblings(found: list[Found], files: list[str], folder: str) -> tuple[list[Found], list[str]]:
    """A folder that is named or laid out like the episodes beside it is one too, though it has no table yet."""
    beside = [episode for episode in found if posixpath.dirname(episode.path) == folder]
    kinds = set(map(_kind, beside))
    places = {file[len(episode.path) + 1 :] for episode in beside for file in episode.files} - {"", PICTURE_FILES}
    siblings, rest = defaultdict[str, list[str]](list), []
    for file in files:
        name, _, inside = file[len(folder) :].lstrip("/").partition("/")
        if inside and (names.family(name) in kinds or (inside in places and not names.is_content(name))):
            siblings[posixpath.join(folder, name)].append(file)
        elif not _is_table(file):
            rest.append(file)
    return found + [Found(path, inside) for path, inside in siblings.items()], rest


def label_of(path: str) -> str:
    """`episode_3` for `episode_3_actions.npy`, `actions_episode_3.npy` and `episode_3_images`."""
    name = stem(path) if (is_file := has_ending(path, READ)) else posixpath.basename(path)
    if not (label := EPISODE.search(name)):
        return name
    before, after = name[: label.start()].strip("_-. "), name[label.end() :].strip("_-. ")
    start = label.start() if names.is_content(before) and before == names.family(before) else 0
    return name[start : label.end() if is_file or names.is_content(after) else None]


def _place(path: str) -> tuple[str, ...]:
    """Equal for `states/val/episode_3.csv` and `images/val/episode_3`."""
    return *(name for name in path.split("/")[:-1] if not names.is_content(name)), label_of(path)


def _joined(found: list[Found]) -> list[Found]:
    """Files and folders that bear one name are one episode, unless each has both tables and pictures."""
    groups = defaultdict[tuple[str, ...], list[Found]](list)
    for episode in found:
        groups[_place(episode.path)].append(episode)
    joined, media = list[Found](), list[Found]()
    for group in groups.values():
        first = next((episode for episode in group if episode.has_table), None)
        if first is None:
            media += group
        elif len(group) == 1 or sum(episode.is_whole for episode in group) > 1 or _are_alike(group):
            joined += group
        else:
            files, members = [file for each in group for file in each.files], [each.path for each in group]
            joined.append(Found(first.path, files, first.is_evident, members))
    owners = _Owners(joined)
    return joined + [episode for episode in media if not owners.give(episode.path, episode.files)]


def _are_alike(group: list[Found]) -> bool:
    """As `data1/episode_0.npy` and `data2/episode_0.npy` are."""
    tables = [episode.path for episode in group if episode.has_table]
    return len(tables) > 1 == len(set(map(names.family, tables))) < len(set(map(posixpath.dirname, tables)))


def _with_media(found: list[Found], files: list[str]) -> list[Found]:
    """Gives each episode the pictures, videos, times and notes that lie elsewhere under its name."""
    owners = _Owners(found)
    for file in (file for file in files if not _is_table(file)):
        steps = file.split("/")
        any(owners.give("/".join(steps[:end]), [file]) for end in range(1, len(steps) + 1))
    return found


def _names_in(path: str) -> set[str]:
    """`0001` is among those of `0001/top.mp4`, and of `0001_top.mp4`."""
    name = stem(path)
    return {
        *path.split("/")[:-1],
        name,
        label_of(path),
        *(name[: sign.start()] for sign in re.finditer(r"[_\-.]", name)),
    }


def _unpadded(label: str) -> str:
    """A bare `0` may be a camera's, and so is not `000`."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", label) if EPISODE.search(label) else label


class _Owners:
    """The episodes that may have files outside their own path."""

    def __init__(self, found: Collection[Found]) -> None:
        self._whole = {episode.path for episode in found if episode.is_whole}
        self._by_label = defaultdict[str, list[Found]](list)
        for episode in found:
            if episode.path:
                self._by_label[_unpadded(label_of(episode.path))].append(episode)

    def give(self, path: str, files: list[str]) -> bool:
        """To the one episode of that name; or among several, to the one that lies in the same place."""
        name = posixpath.basename(path)
        labels = sorted(_names_in(name), key=len, reverse=True) if has_ending(name, READ) else [label_of(name)]
        named = next((self._by_label[label] for label in map(_unpadded, labels) if label in self._by_label), [])
        named = [episode for episode in named if label_of(episode.path) in labels] or named
        near = [
            episode for episode in named if _place(episode.path)[:-1] == _place(path)[: len(_place(episode.path)) - 1]
        ]
        # What lies far from an episode that has its pictures is a preview.
        if len(near) != 1 or (
            near[0].path in self._whole and posixpath.dirname(near[0].path) != posixpath.dirname(path)
        ):
            return False
        near[0].files += files
        near[0].members = [*dict.fromkeys([*(near[0].members or [near[0].path]), path])]
        return True


def beside_others(
    found: list[Found], recordings: Mapping[str, str], videos: Collection[str], are_named: bool
) -> list[Found]:
    """Those that are plainly no side files of the `recordings`, which are given with their stems."""
    folders = Counter(folder for path in recordings for folder in folders_of(path))
    taken = {posixpath.basename(name) for name in recordings.values()}

    def is_apart(episode: Found) -> bool:
        if are_named:
            return not folders[episode.path]
        name, above = posixpath.basename(episode.path), filter(None, folders_of(episode.path))
        is_in_one = any(folders[folder] == 1 for folder in above)
        has_pictures = any(file.endswith(PICTURE_FILES) for file in episode.files) and episode.has_table
        is_shared = episode.members or folders[episode.path] or any(file in videos for file in episode.files)
        return bool(has_pictures and EPISODE.search(name) and name not in taken and not is_in_one and not is_shared)

    return list(filter(is_apart, found))


def passed_over(files: Iterable[str], members: Collection[str]) -> list[str]:
    """The tables that lie in no episode."""
    tables = (path for path in files if _is_table(path) and not any(at in members for at in (path, *folders_of(path))))
    return sorted(tables)


def folders_of(path: str) -> Iterator[str]:
    """From its own up to the top."""
    while path:
        yield (path := posixpath.dirname(path))
