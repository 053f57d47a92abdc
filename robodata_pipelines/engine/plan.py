"""The next version on paper, and what the engine asks of the writer that lays it out as files."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import pyarrow as pa

from robodata_pipelines.analysis.relative import has_other_joints
from robodata_pipelines.dataset.metadata import INFO, STATS, Info, Stats
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.engine.extras import Extras, joined_columns
from robodata_pipelines.engine.side_files import SideFiles
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.hashing import Hasher, fingerprint
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.integrity import Published
from robodata_pipelines.manifest.records import EpisodeRecord, Part
from robodata_pipelines.manifest.root import FORMAT, FileRecord, ManifestRoot, Shard
from robodata_pipelines.manifest.sharing import is_description
from robodata_pipelines.pixels import Array
from robodata_pipelines.serialization import load
from robodata_pipelines.settings.labels import repeated_name
from robodata_pipelines.splits import declared_splits, split_of
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Task

EpisodeStats = dict[str, dict[str, Array]]
"""Feature, then statistic, then a row for each episode of a shard."""


@dataclass
class OutputFile:
    """A table, a video or a side file of the next version: a `published` one, or else what `task` writes."""

    path: str
    published: str = ""
    task: Callable[[Location], Task[FileRecord]] | None = None
    """Takes the file to write."""
    repacks: Sequence[str] = ()
    """The published files that the task reads."""
    other_frames: int = 0
    """How many of a new video's frames are margins, or belong to episodes that stay in place."""
    is_steady: bool = False
    """Whether it has the checksum of a video that an earlier build found to have one frame at each tick."""


@dataclass
class PlannedShard:
    """One shard of the next version. `old` is the published one, if that has the same number and range."""

    number: int
    episodes: range
    old: Shard | None
    is_changed: bool


class Writer(ABC):
    """One layout of files, such as LeRobot v3.0."""

    name: ClassVar[str]

    def prepare(self, listed: SourceEpisodes) -> SourceEpisodes:
        """Applies the steps that this layout needs."""
        return listed

    def check_values(self, plan: "VersionPlan", not_finite: Collection[str]) -> None:  # noqa: B027
        """Raises if its trainers cannot take the features that hold NaN or infinity."""

    def declare_stats(self, stats: Stats) -> Stats:
        """The content of stats.json."""
        return stats

    def stats_fault(self, published: Published, info: Info) -> str:
        """A sentence on what an earlier release got wrong in the published stats.json, if anything."""
        relative = published.root.relative_actions
        if relative and has_other_joints(published.folder, info, relative):
            return f"{STATS} had relative statistics for joints that stay absolute."
        return ""

    @abstractmethod
    def declare(self, info: Info, episodes: int, frames: int, tasks: int) -> dict[str, Any]:
        """The content of info.json."""

    @abstractmethod
    def read_tasks(self, folder: Location) -> list[str]:
        """Empty if their file is damaged."""

    def read_own_columns(self, published: Published) -> pa.Schema:
        """The source's own columns, for a layout in which all shards must have the same."""
        return pa.schema([])

    @abstractmethod
    def describe(self, plan: "VersionPlan") -> dict[str, bytes]:
        """By path: the card, and the other files that only describe the dataset."""

    @abstractmethod
    def lay_out(self, plan: "VersionPlan") -> tuple[list[OutputFile], list[range]]:
        """The tables and videos, and the shards. It tells the plan the place of every part that gets another."""

    @abstractmethod
    def write_metadata(self, stage: Location, plan: "VersionPlan") -> None:
        """What trainers read of the whole dataset, but for info.json and stats.json."""

    @abstractmethod
    def write_shards(
        self,
        stage: Location,
        plan: "VersionPlan",
        shards: Sequence[PlannedShard],
        stats: Mapping[int, EpisodeStats] | None,
    ) -> dict[int, str]:
        """Describes these shards' episodes, and returns each shard's own file, if it has one.

        It is called before they are checked, without `stats`, and again with those of the shards that were measured.
        """

    @abstractmethod
    def open(self, folder: Location, shards: Sequence[PlannedShard] | None) -> Dataset:
        """The episodes of these shards, or all."""


@dataclass
class VersionPlan:
    """The episodes in their final order. Only those that differ from the published ones have `records`."""

    writer: Writer
    published: Published | None
    root: ManifestRoot
    """Still without its version, shards and files."""
    info: Info
    entries: list[IndexEntry]
    old_indices: Sequence[int]
    """-1 for an episode that is new."""
    preprocessing: bytes | None = None
    """None leaves that file as it is."""
    records: dict[int, EpisodeRecord] = field(default_factory=dict)
    own_columns: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    """For the episodes that were opened."""
    relabelled: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    """For others: the values that replace some of their published own columns."""
    given_tasks: Sequence[str] = ()
    extras: Extras = field(default_factory=Extras)
    locate: Callable[[str], tuple[Location, str]] | None = None
    shareable: Collection[Location] = ()
    """Both as `KnownParts` has them."""
    declares_splits: bool = False
    is_same: bool = False
    """Whether only the manifest changes, and perhaps statistics that were measured already."""

    @classmethod
    def unchanged(cls, writer: Writer, published: Published, info: Info) -> Self:
        """For a version that gets only other statistics."""
        entries, tasks = list(published.snapshot.entries), writer.read_tasks(published.folder)
        indices = range(len(entries))
        return cls(writer, published, published.root, info, entries, indices, given_tasks=tasks, is_same=True)

    def record(self, index: int) -> EpisodeRecord:
        if index in self.records or not self.published:
            return self.records[index]
        return self.published.snapshot.record(self.old_indices[index])

    def place(self, index: int, name: str, part: Part) -> None:
        self.records[index] = self.record(index).with_part(name, part)

    def published_files(self, name: str) -> list[str]:
        """For each episode: the file of this part, or an empty text if it is not the published one in its place."""
        files = [entry.files[name] for entry in self.entries]
        snapshot = self.published.snapshot if self.published else None
        for index, record in self.records.items():
            part, old_index = record.parts[name], self.old_indices[index]
            old = snapshot.record(old_index).parts.get(name) if snapshot and old_index >= 0 else None
            if not old or (old.id, old.file, old.start) != (part.id, part.file, part.start):
                files[index] = ""
        return files

    @cached_property
    def repeats(self) -> dict[int, int]:
        """By the index of each repeat: that of its episode, whose frames and own columns it has."""
        names = {index: repeated_name(entry.source) for index, entry in enumerate(self.entries) if entry.is_repeat}
        indices = {entry.source: index for index, entry in enumerate(self.entries if names else ())}
        return {index: indices[name] for index, name in names.items()}

    @cached_property
    def first_frames(self) -> list[int]:
        """Of each episode, and last the number of all."""
        return list(itertools.accumulate((entry.length for entry in self.entries), initial=0))

    @cached_property
    def tasks(self) -> dict[str, int]:
        """Those that are given, then the others by first appearance, so that an append renumbers none."""
        used = (text for runs in dict.fromkeys(entry.tasks for entry in self.entries) for text, _ in runs)
        return {text: number for number, text in enumerate(dict.fromkeys((*self.given_tasks, *used)))}

    @cached_property
    def published_tasks(self) -> list[str]:
        return self.writer.read_tasks(self.published.folder) if self.published else []

    @cached_property
    def published_info(self) -> dict[str, Any]:
        return (self.published and load((self.published.folder / INFO).read_if_present(), dict[str, Any])) or {}

    @cached_property
    def keeps_numbers(self) -> list[bool]:
        """For each episode: whether its index columns hold what they do in the published version."""
        old = self.published.snapshot.entries if self.published else []
        same = {text for number, text in enumerate(self.published_tasks) if self.tasks.get(text) == number}
        stable = {runs for runs in {entry.tasks for entry in old} if all(text in same for text, _ in runs)}
        firsts = itertools.accumulate((entry.length for entry in old), initial=0)
        rows = enumerate(zip(self.entries, old, self.first_frames, firsts, strict=False))
        return [
            self.old_indices[index] == index and first == was_first and entry.tasks == was.tasks and was.tasks in stable
            for index, (entry, was, first, was_first) in rows
        ] + [False] * (len(self.entries) - len(old))

    @cached_property
    def json_files(self) -> dict[str, Any]:
        declared = self.writer.declare(self.info, len(self.entries), self.first_frames[-1], len(self.tasks))
        if self.declares_splits:
            declared["splits"] = declared_splits(split_of(entry.attributes) for entry in self.entries)
        return self.extras.json_files | {INFO: declared}

    @cached_property
    def side_files(self) -> SideFiles:
        return SideFiles(self.published, self.root, self.entries, self.extras, self.locate)

    @cached_property
    def descriptions(self) -> dict[str, bytes]:
        return self.writer.describe(self)

    @cached_property
    def _published_own_schema(self) -> pa.Schema:
        return self.writer.read_own_columns(self.published) if self.published else pa.schema([])

    @cached_property
    def own_schema(self) -> pa.Schema:
        """The source's own columns, in types that also hold the values of the episodes that were not opened."""
        given = self.extras.own_columns or pa.schema([])
        old = self._published_own_schema if len(self.own_columns) < len(self.entries) else ()
        staying = [column for column in old if self.side_files.archived or column.name in given.names]
        return joined_columns([pa.schema(staying), given])

    @cached_property
    def has_same_content(self) -> bool:
        """Whether trainers read the same as from the published version, statistics aside."""
        if not self.published:
            return False
        old, folder, files = self.published.snapshot.entries, self.published.folder, self.published.root.files
        copied = self.side_files.copied
        return (
            [entry.content for entry in old] == [entry.content for entry in self.entries]
            and list(self.tasks) == self.published_tasks
            and self.side_files.published_paths <= copied.keys()
            and all(path in files and files[path].checksum == now for path, (_, now) in copied.items())
            and all((folder / path).read_if_present() == made for path, made in self.extras.made_files.items())
            and all(
                load((folder / path).read_if_present(), dict[str, Any]) == json.loads(json.dumps(content))
                for path, content in self.json_files.items()
            )
        )

    @cached_property
    def is_described(self) -> bool:
        """Whether the published files that only describe the dataset, such as its card, are up to date."""
        if not self.published:
            return False
        folder, root, now = self.published.folder, self.published.root, self.root.made_with
        return (
            (root.made_with.license, root.made_with.share_attributes) == (now.license, now.share_attributes)
            and set(filter(is_description, root.files)) <= self.descriptions.keys()
            and all((folder / path).read_if_present() == content for path, content in self.descriptions.items())
        )

    @cached_property
    def version(self) -> str:
        """Dagster's history holds it, so it stays for as long as the content does."""
        if self.published and (self.is_same or self.has_same_content):
            return self.published.root.version
        episodes = Hasher("".join(entry.content for entry in self.entries).encode()).hexdigest()
        side_files = {path: checksum for path, (_, checksum) in self.side_files.copied.items()}
        side_files |= {path: Hasher(made).hexdigest() for path, made in self.extras.made_files.items()}
        return fingerprint(episodes, list(self.tasks), self.json_files, side_files)[:16]

    def shards(self, ranges: Sequence[range]) -> list[PlannedShard]:
        snapshot = self.published.snapshot if self.published and self.published.root.format == FORMAT else None
        old = snapshot.shard_ranges if snapshot else []
        shards, has_same_columns = [], self.is_same or self.own_schema == self._published_own_schema
        for number, episodes in enumerate(ranges):
            same = snapshot.root.shards[number] if snapshot and old[number : number + 1] == [episodes] else None
            is_kept = same and all(self.keeps_numbers[index] and index not in self.records for index in episodes)
            shards.append(PlannedShard(number, episodes, same, not (is_kept and has_same_columns)))
        return shards

    def shard_record(self, shard: PlannedShard) -> Shard:
        """Still without its files."""
        if shard.old and not shard.is_changed:
            return shard.old
        records = [self.record(index) for index in shard.episodes]
        pictures = [summary for record in records for summary in record.pictures.values()]
        rows = [(record.content, [self.tasks[text] for text, _ in record.tasks]) for record in records]
        first = shard.episodes.start
        measured = fingerprint(first, self.first_frames[first], rows, [summary.packed for summary in pictures])
        return Shard(len(records), measured=measured, is_decoded=all(summary.decoded for summary in pictures))
