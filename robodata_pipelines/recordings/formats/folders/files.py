"""The files of one episode, and those that its tables name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.container import is_ignored, reading
from robodata_pipelines.recordings.formats.folders import columns, documents, finding, names
from robodata_pipelines.recordings.formats.folders.documents import OnDisk
from robodata_pipelines.recordings.formats.folders.names import PICTURES, VIDEOS, has_ending
from robodata_pipelines.recordings.model import UnfinishedError
from robodata_pipelines.storage.location import Entry, Location, for_each

MAX_PICTURE_BYTES = 256 << 20
_STEP_FOLDER = re.compile(r"(?:step|frame|t)?[_-]?(\d+)/([^/]+)(\.\w+)", re.IGNORECASE)
AGAIN = "Restore it, record the episode again, or `exclude` it"


class EpisodeFiles:
    """A `path` starts from the dataset's folder. A `place` is a path within the episode, and equal in all episodes."""

    def __init__(self, folder: Location, episode: str, members: Sequence[str]) -> None:
        self._folder, self.entries = folder, dict[str, Entry]()
        self.paths: dict[str, str] = {}
        """By place: those that may be data."""
        self.named: set[str] = set()
        self.elsewhere: set[str] = set()
        """The paths that tables have named, and those of them that lie outside the episode."""
        above, label = [member.split("/")[:-1] for member in members], finding.label_of(episode)
        for member in members:
            own = [name for name in member.split("/")[:-1] if not all(name in names_above for names_above in above)]
            self.entries |= (found := dict(self._below(member)))
            places = {path: posixpath.join(*own, _place(path, member, label)) for path in sorted(found)}
            for path, place in _without_step_folders(places).items():
                is_stray = names.is_stray_file(path, self.entries) or any(
                    map(names.is_stray_folder, place.split("/")[:-1])
                )
                if (path == episode or not is_stray) and self.paths.setdefault(place, path) != path:
                    raise BadEpisodeError(f"{self.paths[place]} and {path} are both its {place}. Remove one")

    def _below(self, member: str, follows_links: bool = True) -> Iterator[tuple[str, Entry]]:
        if member.endswith(finding.PICTURE_FILES):
            member, prefix = posixpath.split(member.removesuffix(finding.PICTURE_FILES))
            near = (self._folder / member).children().items()
            found = {name: file for name, file in near if name.startswith(prefix) and has_ending(name, PICTURES)}
        else:
            entry = (self._folder / member).entry()
            found = (self._folder / member).walk() if entry and entry.is_dir else {"": entry} if entry else {}
        for name, file in found.items():
            path = posixpath.join(member, name).rstrip("/")
            if any(map(is_ignored, name.split("/"))) or path.encode(errors="replace").decode() != path:
                continue
            if file.is_link and (file.is_broken_link or not self._folder.contains(self._folder / path)):
                continue
            if file.is_dir:
                yield from self._below(path, False) if follows_links else ()
            elif finding.is_read(path):
                yield path, file

    def content(self, place: str) -> bytes:
        return (self._folder / self.paths[place]).read_bytes()

    def document(self, place: str, opened: ExitStack) -> Any:
        path = self.paths[place]
        return documents.read(self._folder / path, self.entries[path].size, posixpath.basename(path), opened)

    def step(self, place: str) -> Any:
        """What a step file holds, without its large values."""

        def light(value: Any, keys: tuple[str, ...]) -> Any:
            if isinstance(value, dict):
                return {key: light(item, (*keys, key)) for key, item in value.items()}
            return columns.as_large(value, partial(self._in_step, place, keys))

        with reading(place):
            step = self._in_step(place, ())
            if has_ending(place, (".csv", ".tsv")) and all(
                isinstance(each, list) and len(each) == 1 for each in step.values()
            ):
                return {key: column[0] for key, column in step.items()}
            return light(step, ())

    def _in_step(self, place: str, keys: tuple[str, ...]) -> Any:
        with ExitStack() as opened:
            value = self.document(place, opened)
            for key in keys:
                value = value[key]
            return documents.in_memory(value)

    def pictures(self, paths: Sequence[str]) -> OnDisk:
        for path in paths:
            documents.check_size(self.entries[path].size, MAX_PICTURE_BYTES, path)
            if not self.entries[path].size:
                raise UnfinishedError(f"the picture {path} is empty. {AGAIN}")

        def read(path: str) -> bytes:
            with reading(path):
                return (self._folder / path).read_bytes(0, self.entries[path].size)

        def rows(start: int, stop: int) -> Array:
            return columns.objects(for_each(self._folder, read, paths[start:stop]))

        return OnDisk((len(paths),), np.dtype(object), rows)

    def named_by(self, text: str, table: str) -> str:
        """The file that a table means, or nothing. It may give a path from a folder above, or on another machine."""
        steps = [step for step in text.replace("\\", "/").split("/") if step not in ("", ".")]
        nearby = [posixpath.normpath(posixpath.join(folder, *steps)) for folder in finding.folders_of(table)]
        path = next((path for path in nearby if path in self.entries), "") or self._ending_in(steps)
        for other in (other for other in nearby if steps and not path and not other.startswith("..")):
            entry = (file := self._folder / other).entry()
            if entry and not entry.is_dir and self._folder.contains(file):
                path, self.entries[other] = other, entry
                self.elsewhere.add(path)
        self.named.add(path)
        return path

    def homes_of(self, texts: Sequence[str]) -> set[str]:
        """The names of the folders that hold files of these bare names."""
        return {posixpath.basename(posixpath.dirname(path)) for text in texts for path in self._by_name.get(text, ())}

    def _ending_in(self, steps: list[str]) -> str:
        """A folder of that name decides, so that no camera's picture stands in for another's."""
        fitting = self._by_name.get(steps[-1], []) if steps else []
        for count in range(2, len(steps) + 1):
            if len(fitting) > 1 or (count == 2 and steps[-2] in self._folder_names):
                fitting = [path for path in fitting if path.split("/")[-count:] == steps[-count:]]
        homes = self._folder_names
        return fitting[0] if len(fitting) == 1 and (len(homes) == 1 or not homes.isdisjoint(steps[-2:-1])) else ""

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict[str, list[str]](list)
        for path in (path for path in self.paths.values() if has_ending(path, PICTURES + VIDEOS)):
            by_name[posixpath.basename(path)].append(path)
        return by_name

    @cached_property
    def _folder_names(self) -> set[str]:
        return {posixpath.basename(posixpath.dirname(path)) for paths in self._by_name.values() for path in paths}


def _place(path: str, member: str, label: str) -> str:
    """`episode_3_actions.npy` is `actions.npy`, `episode_3.csv` is `data.csv`, and `rgb_episode_3/` is `rgb/`."""
    label = finding.label_of(member) if names.EPISODE.search(posixpath.basename(member)) else label

    def without_label(name: str) -> str:
        return "".join(name.partition(label)[::2]).strip("_-. ") if re.search(r"\d", label) else name

    if path == member or member.endswith(finding.PICTURE_FILES):
        name, ending = posixpath.splitext(posixpath.basename(path))
        return (without_label(name) or "data") + ending
    own = without_label(name) if label != (name := posixpath.basename(member)) else ""
    return posixpath.join(own, path[len(member) :].lstrip("/"))


def _without_step_folders(places: dict[str, str]) -> dict[str, str]:
    """Where each step has a folder, `step_3/top.jpg` is `top/3.jpg`. A few numbered folders are cameras."""
    steps = {path: match for path, place in places.items() if (match := _STEP_FOLDER.fullmatch(place))}
    if len({match[1] for match in steps.values()}) <= max(4, len({match[2] for match in steps.values()})):
        return places
    return places | {path: match.expand(r"\2/\1\3") for path, match in steps.items()}
