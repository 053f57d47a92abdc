"""Finds and edits the review.yaml of the source that an episode first came from, however many builds ago."""

import difflib
import posixpath
import re
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import filelock
import yaml

from robodata_pipelines.errors import RobodataError, some, storage_faults
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import BY_INDEX
from robodata_pipelines.recordings.formats import ending
from robodata_pipelines.settings import decisions
from robodata_pipelines.settings.decisions import REVIEW, Decision, Review, read_review, review_beside
from robodata_pipelines.settings.folders_above import FileAbove, above_a_dataset, decisions_above, files_above
from robodata_pipelines.settings.layers import SETTINGS_FILES
from robodata_pipelines.sources.upstream import first_sources, is_output
from robodata_pipelines.storage.location import LocalLocation, Location, is_hidden, private_temp_folder
from robodata_pipelines.storage.places import locate

_MOST_REQUESTS, _MOST_UNMATCHED = 20, 5
StorageOptions = Mapping[str, Any] | None
_HEADER = """\
# Decisions on episodes. `robodata review` writes this file, and every build follows it. You may edit it.
# `content` lets a decision follow a renamed recording. An entry without it goes by `source` alone.
"""
_LINE_ENDS = re.compile(r"(?<=[\n\x85\u2028\u2029])|(?<=\r)(?!\n)")


@dataclass(eq=False)
class ReviewFile:
    """The review.yaml of one source. `identities` has its episodes that the dataset knows of, by their names there."""

    source: Location
    identities: dict[str, str] = field(default_factory=dict)
    may_be_empty: bool = False
    """Whether a build keeps episodes whose recordings are archived."""
    paths: list[str] = field(default_factory=list)
    """The file that new decisions go to, and those that a review of a subfolder or of one recording has left."""
    above: list[FileAbove] = field(default_factory=list)
    aliases: Mapping[str, str] = field(default_factory=dict)
    """As `Review.translated` takes them."""
    obstacle: str = ""
    """Why no decision can be saved."""
    _is_tried: bool = False
    _next_search: float = 0

    @cached_property
    def _is_one_recording(self) -> bool:
        return bool(ending(self.source.name)) or not ((entry := self.source.entry()) is None or entry.is_dir)

    @property
    def folder(self) -> Location:
        return self.source.parent if self._is_one_recording else self.source

    @property
    def name(self) -> str:
        """Of the file that new decisions go to."""
        return review_beside(self.source.name) if self._is_one_recording else REVIEW

    def refresh(self) -> None:
        """Brings `obstacle` and `paths` up to date, as far as that is cheap enough to do every few seconds."""
        is_writable = self._is_tried and not self.obstacle
        self.obstacle, self._is_tried = self._find_obstacle(tries=not is_writable), True
        if (started := time.monotonic()) >= self._next_search:
            self.paths, above = self._find_paths(), files_above(self.source, self._is_one_recording)
            self.above = above_a_dataset(above) if all(map(BY_INDEX.fullmatch, self.identities)) else above
            # Among thousands of folders, the search gets a tenth of the time.
            self._next_search = started + 10 * (time.monotonic() - started - 0.1)

    def _find_paths(self) -> list[str]:
        recordings = {name.partition(":")[0] for name in self.identities if ":" in name}
        deepest = {name[: name.rfind("/") + 1] for name in self.identities}
        folders = {name[:end] for name in deepest for end, sign in enumerate(name, 1) if sign == "/"}
        others = [*map(review_beside, recordings), *(folder + REVIEW for folder in folders)]
        inside = [path for path in others if path == posixpath.normpath(path) and path[:1] not in "./"]
        if isinstance(self.folder, LocalLocation) or len(inside) <= _MOST_REQUESTS:
            return sorted({self.name, *(path for path in inside if (self.folder / path).exists())})
        return sorted({self.name, *(self.folder.walk().keys() & inside)})

    def _find_obstacle(self, tries: bool) -> str:
        try:
            with storage_faults():
                if not self.source.exists():
                    return f"Its source, {self.source}, is not there. Put it back, or start again with --source."
                if self._is_emptied():
                    return f"Its source, {self.source}, is empty. Mount its disk, or start again with --source."
                if tries and is_output(self.source):
                    return f"robodata made {self.source} from an unknown folder. Start again, and give it as --source."
                if tries:
                    self._target(self.name)
                    probe = self.folder / f".{uuid.uuid4().hex}.tmp"
                    probe.write_bytes(b"")
                    probe.remove()
        except RobodataError as error:
            return f"{self.folder / self.name} cannot be written. {error}"
        return ""

    def _is_emptied(self) -> bool:
        """As the mount point of a disk is, or a folder that a recorder has made anew after a rename."""
        if self.may_be_empty or self._is_one_recording:
            return False
        if any((self.folder / name.partition(":")[0]).exists() for name in islice(self.identities, 1)):
            return False
        return all(is_hidden(name) or name in (REVIEW, *SETTINGS_FILES) for name in self.folder.children())

    def _target(self, path: str) -> Location:
        """A link stays one."""
        file = self._file(path)
        if not (file.parent if path.startswith(".") else self.folder).contains(file):
            raise RobodataError(f"{file} is a link that leads out of its folder, which no build follows. Copy it in.")
        return locate(file.resolved()) if isinstance(file, LocalLocation) else file

    def _file(self, path: str) -> Location:
        return next((above.file for above in self.above if above.path == path), self.folder / path)

    def review(self) -> Review:
        above = [replace(above, entry=entry) for above in self.above if (entry := above.file.entry())]
        own = Review.read(self.folder, self.paths).decisions
        return Review([*own, *decisions_above(above)]).translated(self.aliases)

    def stamp(self) -> object:
        paths = (*self.paths, *(above.path for above in self.above))
        return [(path, (entry := self._file(path).entry()) and entry.signature) for path in paths]

    def unmatched(self, review: Review, left_out: Iterable[str]) -> Iterator[str]:
        """A sentence for each of the first entries whose `source` looks mistyped. One with `content` goes by that."""
        if all(decision.content for decision in review.decisions):
            return
        # A recording may be newer than the dataset, or on the other side of its holdout.
        known = dict.fromkeys((*left_out, *self.folder.children()), "") | self.identities
        unmatched = (decision for decision, names in review.matches(known) if decision.is_typed and not names)
        absent = (entry for entry in unmatched if not (self.folder / entry.name).exists())
        for decision in islice(absent, _MOST_UNMATCHED):
            nearest = difflib.get_close_matches(decision.name, self.identities, n=1)
            hint = f"Did you mean '{nearest[0].removeprefix(decision.folder)}'?" if nearest else "Mend or delete it."
            place = f"{self._file(decision.file)}, line {decision.lines.start + 1}"
            yield f"{place}: '{decision.source}' names no single episode of this dataset. {hint}"

    def change(self, edits: Mapping[str, Mapping[str, Any]]) -> dict[str, Decision]:
        """Sets these fields of these episodes, and returns what was decided before. The files are read afresh."""
        self.refresh()
        if self.obstacle:
            raise RobodataError(self.obstacle)
        with filelock.FileLock(private_temp_folder() / f"review-{fingerprint(self.folder.resolved())}.lock"):
            # Somebody may save the file in an editor meanwhile.
            while True:
                stamp, review = self.stamp(), self.review()
                before, texts = review.by_episode(self.identities), self._texts(review, edits)
                if stamp == self.stamp():
                    break
            for path, text in texts.items():
                self._target(path).write_bytes(text.encode())
        return before

    def _texts(self, review: Review, edits: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
        """An episode ends up with one entry, in the place of its first. One that it shares with a copy stays."""
        before, changes = review.by_episode(self.identities), dict[Decision, Decision | None]()
        places, shared = dict[str, Decision](), set[str]()
        for decision, names in review.matches(self.identities):
            if any(name in edits for name in names):
                changes[decision] = None
                places.setdefault(names[0], decision)
                shared.update(names)
            elif not names and decision.name in edits:
                # It was about an earlier take.
                changes[decision] = None
        counts, added = Counter(filter(None, self.identities.values())), []
        for name in {**edits, **dict.fromkeys(shared)}:
            identity, place = self.identities[name], places.get(name)
            entry = replace(before.get(name, Decision(name)), **edits.get(name, {}))
            source, reason = (
                (place.down or "") + name.removeprefix(place.folder) if place else name,
                entry.decision and entry.reason,
            )
            has_copies = counts[identity] > 1
            entry = replace(entry, source=source, content=identity, only_this_copy=has_copies, reason=reason)
            if place:
                changes[place] = entry if entry.decision or entry.is_change else None
            elif entry.decision or entry.is_change:
                added.append(entry)
        texts = {}
        for path in {old.file for old in changes} | ({self.name} if added else set()):
            in_file, file = {old: new for old, new in changes.items() if old.file == path}, self._file(path)
            texts[path] = _edited(read_review(file), in_file, added if path == self.name else [], str(file))
        return texts


def review_files_of(dataset: Location, source: Location | None, options: StorageOptions) -> dict[str, ReviewFile]:
    """`source` replaces the only source, or the known with its name."""
    sources = {prefix: locate(place, options) for prefix, place in first_sources(dataset, options or {}).items()}
    if source:
        if not source.exists():
            raise RobodataError(f"{source} does not exist. Give the folder that the dataset was made from.")
        prefixes = [prefix for prefix, known in sources.items() if len(sources) == 1 or known.name == source.name]
        if len(prefixes) != 1:
            raise RobodataError(f"{source} is none of this merge's sources, which are {some(sources.values())}.")
        sources[prefixes[0]] = source
    return {prefix: ReviewFile(place) for prefix, place in sources.items()}


def _edited(text: str, changes: Mapping[Decision, Decision | None], added: Sequence[Decision], origin: str) -> str:
    """Replaces the entries in `changes`, as read from this text. Other lines, and all comments, stay as they are."""
    old = list(decisions.parse_decisions(text, origin))
    places = {(entry.lines, entry.source): new for entry, new in changes.items()}
    text = text if text.strip() else _HEADER
    lines = _LINE_ENDS.split(text if text.endswith("\n") else f"{text}\n")
    first = lines[old[0].lines.start] if old else ""
    indent, end = first[: len(first) - len(first.lstrip(" "))], "\r\n" if "\r\n" in text else "\n"
    for before, after in changes.items():
        start, stop = before.lines.start, before.lines.stop
        new = [*_comments("".join(lines[start:stop])), *([_line(after)] if after else [])]
        lines[start:stop] = ["".join(indent + line + end for line in new), *[""] * (stop - start - 1)]
    result = "".join([*lines, *(indent + _line(entry) + end for entry in added)])
    wanted = [*filter(None, (places.get((entry.lines, entry.source), entry) for entry in old)), *added]
    with suppress(RobodataError):
        if list(map(_bare, decisions.parse_decisions(result, origin))) == list(map(_bare, wanted)):
            return result
    # Its entries do not each start a line, as in `[{...}, {...}]`.
    return "".join(line + end for line in (*_comments(text), *map(_line, wanted)))


def _bare(decision: Decision) -> Decision:
    return replace(decision, file="", lines=range(0), down=None)


def _line(decision: Decision) -> str:
    values = decision.as_written()
    style = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True, "width": 1 << 30}
    # The quick dumper writes emoji, and all else beyond 16 bits, as escapes.
    dumper = yaml.SafeDumper if re.search("[\U00010000-\U0010ffff]", repr(values)) else yaml.CSafeDumper
    return "- " + yaml.dump(values, Dumper=dumper, **style).strip()  # type: ignore[call-overload, no-any-return]


def _comments(text: str) -> list[str]:
    """Whatever starts with # outside a value."""
    if "#" not in text:
        return []
    outside, position = [], 0
    with suppress(yaml.YAMLError):
        for token in (token for token in yaml.scan(text) if isinstance(token, yaml.ScalarToken)):
            outside.append(text[position : token.start_mark.index])
            position = token.end_mark.index
    return [comment for part in (*outside, text[position:]) for comment in re.findall(r"#[^\r\n]*", part)]
