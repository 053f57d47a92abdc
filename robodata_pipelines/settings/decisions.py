"""Reads review.yaml, and finds the episodes that its decisions are about."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import yaml

from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.settings import labels
from robodata_pipelines.settings.labels import Labels, Marks, Span, Subtask, uncut_name
from robodata_pipelines.settings.layers import as_text, yaml_faults
from robodata_pipelines.storage.location import Location

REVIEW = "review.yaml"
MAX_BYTES = 64 << 20
LABELS = {
    "ranges": labels.as_ranges,
    "subtasks": labels.as_subtasks,
    "marks": labels.as_marks,
    "rating": labels.as_rating,
}
"""Each checks a value as YAML or JSON gives it, and returns the field of a `Decision`."""
KEYS = ("source", "decision", "reason", "task", *LABELS, "content", "only_this_copy")
_MAX_DEPTH = 3
_EXAMPLE = "- {source: episode_3.hdf5, decision: drop, reason: The cube fell.}"


@dataclass(frozen=True, slots=True)
class Decision:
    """One entry. `content` is its episode's identity. An entry without one goes by the name alone."""

    source: str
    decision: str = ""
    reason: str = ""
    task: str = ""
    content: str = ""
    only_this_copy: bool = False
    """Whether other episodes had the same content, so that it must not pass to one of them."""
    file: str = ""
    """The path of its review.yaml, from the source."""
    lines: range = range(0)
    down: str | None = None
    """If its file lies above the source: the way from there to where the source's names start."""
    ranges: tuple[Span, ...] = ()
    """What to keep. Each becomes an episode. With none, the episode stays whole."""
    subtasks: tuple[Subtask, ...] | None = None
    """They replace the source's own, even if there are none. None leaves those as they are."""
    marks: Marks = ()
    rating: int = 0
    where: str = field(default="", compare=False)
    """Its file and line, for messages."""

    @property
    def folder(self) -> str:
        """What the names of its episodes start with."""
        return self.file[: self.file.rfind("/") + 1].replace("../", "").removesuffix("./")

    @property
    def name(self) -> str:
        """Its episode's, as the source has it."""
        if self.down and not self.source.startswith(self.down):
            return f"{self.folder}../{self.source}"
        return self.folder + self.source.removeprefix(self.down or "")

    @property
    def is_typed(self) -> bool:
        """Whether it goes by its name alone, and is meant for this source. The review page gives each a `content`."""
        return not self.content and (self.down is None or bool(self.down and self.source.startswith(self.down)))

    @property
    def is_change(self) -> bool:
        return self.decision == "drop" or bool(self.task) or self.has_labels

    @property
    def has_labels(self) -> bool:
        return bool(self.labels)

    @property
    def labels(self) -> Labels:
        return Labels(self.ranges, self.subtasks, self.marks, self.rating)

    def with_labels(self, given: Labels) -> Self:
        return replace(self, ranges=given.ranges, subtasks=given.subtasks, marks=given.marks, rating=given.rating)

    def as_written(self) -> dict[str, Any]:
        """The keys that it sets, with plain lists and mappings for YAML or JSON."""
        values = {key: getattr(self, key) for key in KEYS}
        values["ranges"] = [list(span) for span in self.ranges]
        values["subtasks"] = [subtask._asdict() for subtask in self.subtasks or ()]
        values["marks"] = {name: [list(span) for span in spans] for name, spans in self.marks}
        return {key: value for key, value in values.items() if value or (key == "subtasks" and self.subtasks == ())}

    def over(self, other: Self | None) -> Self:
        if other is None:
            return self
        verdict = self if self.decision else other
        joined = replace(self, decision=verdict.decision, reason=verdict.reason, task=self.task or other.task)
        return joined.with_labels(self.labels.over(other.labels))


@dataclass(frozen=True)
class Review:
    """The decisions for one source. Later ones win."""

    decisions: Sequence[Decision] = ()

    @classmethod
    def read(cls, folder: Location, files: Iterable[str]) -> Self:
        """A file further up outranks one further down."""
        decisions: list[Decision] = []
        for path in sorted(files, key=lambda path: (-path.count("/"), path)):
            if entry := (folder / path).entry():
                decisions += read_decisions(folder / path, path, entry.signature)
        return cls(decisions)

    def below(self, folder: str) -> "Review":
        return Review([replace(decision, file=f"{folder}/{decision.file}") for decision in self.decisions])

    def translated(self, aliases: Mapping[str, str]) -> "Review":
        """With each `content` as the identity that a dataset knows that episode by."""
        contents = ((decision, aliases.get(decision.content)) for decision in self.decisions)
        return Review([replace(decision, content=alias) if alias else decision for decision, alias in contents])

    def matches(self, identities: dict[str, str]) -> Iterator[tuple[Decision, list[str]]]:
        """Each decision with the names of its episodes. `identities` has every episode's, by its name.

        A decision on an episode is about all its pieces.
        """
        uncut = {name: identity for name, identity in identities.items() if name == uncut_name(name)}
        pieces = defaultdict(list)
        for name in identities if len(uncut) < len(identities) else ():
            # After archiving, the name of a piece's episode may be another take's.
            whole = uncut_name(name) if uncut.get(uncut_name(name), identities[name]) == identities[name] else name
            uncut[whole] = identities[name]
            pieces[whole].append(name)
        for decision, names in self._matches(uncut):
            if decision.name != uncut_name(decision.name):
                is_it = decision.name in identities and decision.content in ("", identities[decision.name])
                yield decision, [decision.name] * is_it
            else:
                yield decision, [piece for name in names for piece in pieces.get(name, [name])]

    def _matches(self, identities: dict[str, str]) -> Iterator[tuple[Decision, list[str]]]:
        by_identity, by_name = defaultdict(list), defaultdict(list)
        contents = {decision.content for decision in self.decisions}
        for name, identity in identities.items():
            if identity in contents:
                by_identity[identity].append(name)
        for name in identities if "" in contents else ():
            file = posixpath.basename(name)
            for alias in {name, file, *(posixpath.splitext(path)[0] for path in (name, file) if ":" not in file)}:
                by_name[alias.casefold()].append(name)
        pieces = defaultdict(list)
        for name in (name for name in identities if ":" in name):
            pieces[name.rpartition(":")[0]].append(name)
        named = {(decision.name, decision.content) for decision in self.decisions}
        for decision in self.decisions:
            name = decision.name
            # Under its own name the first word is enough, so that another choice of state ends no decision.
            if name in identities and decision.content.partition("-")[0] in ("", identities[name].partition("-")[0]):
                yield decision, [name]
            elif name in pieces and name not in identities and decision.content not in by_identity:
                yield decision, pieces[name]
            elif decision.content:
                # An episode without an identity here is left out or unusable, and has not been renamed.
                renamed = by_identity.get(decision.content, []) if identities.get(name) != "" else []
                if decision.only_this_copy:
                    file = posixpath.basename(name)
                    renamed = [new for new in renamed if name not in identities and posixpath.basename(new) == file]
                renamed = [new for new in renamed if new.startswith(decision.folder)]
                yield decision, [new for new in renamed if (new, decision.content) not in named]
            else:
                alike = {*by_name[name.casefold()], *by_name[decision.source.casefold()]}
                names = [other for other in alike if other.startswith(decision.folder)]
                yield decision, names if len(names) == 1 else []

    def by_episode(self, identities: dict[str, str]) -> dict[str, Decision]:
        decided: dict[str, Decision] = {}
        for decision, names in self.matches(identities):
            decided |= {name: decision.over(decided.get(name)) for name in names}
        return decided


def review_beside(recording: str) -> str:
    """The file for a source that is one recording. Nothing is written into a recording."""
    return f"{recording}.{REVIEW}"


def is_review(path: str) -> bool:
    return posixpath.basename(path) == REVIEW


@lru_cache(64)
def read_decisions(file: Location, path: str, signature: str) -> tuple[Decision, ...]:
    return tuple(parse_decisions(read_review(file), str(file), path))


def read_review(file: Location) -> str:
    """Its text, which is empty if there is no such file."""
    if (entry := file.entry()) and entry.size > MAX_BYTES:
        raise RobodataError(f"{file} is larger than {MAX_BYTES >> 20} MB. Remove the entries that say `keep`.")
    with yaml_faults(content := file.read_if_present() or b"", str(file)):
        return as_text(content)


def parse_decisions(text: str, origin: str, path: str = REVIEW) -> Iterator[Decision]:
    """From the parser's events, which is quick for 50,000 entries and stops at the first that is nested too deeply."""
    # What each open list and mapping holds so far: the file's list, an entry, and those in its values.
    opened: list[list[Any]] = []
    start = end = 0
    with yaml_faults(text.encode(), origin):
        for event in yaml.parse(text, yaml.CSafeLoader):
            assert event.start_mark
            assert event.end_mark
            line, last = event.start_mark.line, event.end_mark.line - (event.end_mark.column == 0)
            if isinstance(event, yaml.ScalarEvent) and len(opened) > 1:
                is_null = not event.style and event.value in ("~", "null")
                opened[-1].append("" if is_null else event.value.strip())
                end = max(end, last)
            elif isinstance(event, yaml.CollectionStartEvent) and _may_open(event, opened):
                opened.append([])
                start, end = (line, line) if len(opened) == 2 else (start, end)
            elif isinstance(event, yaml.CollectionEndEvent):
                # A closing bracket is part of the entry. The end of a block is where the next one starts.
                end = line if event.end_mark.index > event.start_mark.index else end
                items, where = opened.pop(), f"{origin}, line {start + 1}"
                if len(opened) == 1:
                    yield _decision(items, where, path, range(start, end + 1))
                elif opened:
                    opened[-1].append(_mapping(items, where) if isinstance(event, yaml.MappingEndEvent) else items)
            elif isinstance(event, yaml.NodeEvent) and (opened or getattr(event, "value", True)):
                raise RobodataError(
                    f"{origin}, line {line + 1}: expected a list of entries such as `{_EXAMPLE}`. If another program "
                    "wrote this file, rename it."
                )


def _may_open(event: yaml.Event, opened: Sequence[list[Any]]) -> bool:
    if len(opened) < 2:
        return isinstance(event, (yaml.SequenceStartEvent, yaml.MappingStartEvent)[len(opened)])
    is_value = len(opened[1]) % 2 == 1
    return is_value and len(opened) < 2 + _MAX_DEPTH and opened[1][-1].lower() not in KEYS - LABELS.keys()


def _mapping(items: list[Any], where: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in zip(map(str, items[::2]), items[1::2], strict=True):
        if values.setdefault(key, value) != value:
            raise RobodataError(f"{where}: '{key}' is given twice. Start each item of a list with a dash.")
    return values


def _decision(items: list[Any], where: str, path: str, lines: range) -> Decision:
    values: dict[str, Any] = {}
    for written, value in zip(items[::2], items[1::2], strict=True):
        if (key := written.lower()) not in KEYS:
            hint = suggest(key, KEYS) if value else "Inside { }, put text that holds a comma in quotes."
            raise RobodataError(f"{where}: unknown key '{written}'. {hint}")
        if values.setdefault(key, value) != value:
            raise RobodataError(f"{where}: '{key}' is given twice. Start each entry with a dash.")
    verdict, is_bound = values.pop("decision", "").lower(), values.pop("only_this_copy", "").lower()
    if verdict not in ("", "keep", "drop"):
        raise RobodataError(f"{where}: the decision is '{verdict}'. Write keep or drop.")
    if not values.get("source"):
        raise RobodataError(f"{where}: the entry has no `source`. Write it like `{_EXAMPLE}`.")
    if values.get("reason") and not verdict:
        raise RobodataError(f"{where}: the entry has a reason, but no `decision`. Write keep or drop.")
    try:
        values = {key: LABELS.get(key, str)(value) for key, value in values.items() if value != ""}
    except RobodataError as error:
        raise RobodataError(f"{where}: {error}") from None
    content, is_alone = values.pop("content", "").lower(), is_bound in ("true", "yes", "on", "1")
    values |= {"file": path, "lines": lines, "where": where}
    return Decision(**values, decision=verdict, content=content, only_this_copy=is_alone)
