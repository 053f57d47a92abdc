"""What a build does to one episode, and why. Guards, remarks, results and the commit all read a list of these."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from robodata_pipelines.engine.source import ListedEpisode
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import COPIED, TABLE, EpisodeRecord, Part
from robodata_pipelines.settings.decisions import Decision
from robodata_pipelines.settings.options import SHAPING, STEP_SETTINGS, DatasetSettings


class Kind(StrEnum):
    """The six things that can happen to an episode."""

    ADD = "add"
    REPLACE = "replace"
    RENAME = "rename"
    KEEP = "keep"
    ARCHIVE = "archive"
    REMOVE = "remove"


class Reason(StrEnum):
    """Why. The value is what users read, and `{}` stands for the episode's old name."""

    UNCHANGED = "Nothing has changed."
    NEW = "It is new."
    REPEAT = "Its member's `weight` repeats it."
    WEIGHT = "Its member's `weight` is lower now."
    RENAMED = "It was called {}."
    SOURCE_CHANGED = "Its source has changed."
    CORRECTED = "An earlier build stored it wrongly."
    SETTINGS = "The settings or the features have changed."
    TASK = "Its task has changed."
    CUT = "A review's cut has changed."
    LABELS = "A review's labels have changed."
    FORCED = "`force` makes it again."
    DAMAGED = "Its published files are damaged or missing."
    ARCHIVED = "Its recording is gone, and `keep_missing` keeps it."
    GONE = "Its source is gone."
    EXCLUDED = "The settings leave it out."
    DROPPED = "A review drops it."
    OTHER_SIDE = "It is on the other side of the holdout now."
    DUPLICATE = "Another member holds the same episode, and it is published once."
    CUT_ANEW = "Its recording is now cut into other episodes."
    UNSOUND = "Its recording shows that the published copy is wrong, and gives no right one."
    CANNOT_STAY = "Its source cannot be read, and the published copy is damaged or does not fit the settings."


@dataclass(frozen=True)
class Change:
    """A change as results list it. `episode` is the index, or for `remove` the one that it had."""

    change: str
    source: str
    episode: int
    reason: str


@dataclass(frozen=True)
class Move:
    """An episode whose index changed. `new` is None if it was removed."""

    source: str
    old: int
    new: int | None


@dataclass(slots=True, eq=False)
class EpisodeChange:
    """An episode that is published, that is ready in the source, or both."""

    listed: ListedEpisode | None
    old: IndexEntry | None = None
    old_index: int = -1
    kind: Kind = Kind.KEEP
    reason: Reason = Reason.UNCHANGED
    kept: IndexEntry | None = None
    """As it is to be published, if that is not from its source."""
    is_retake: bool = False
    """Whether the source's episode has only the name in common with the published one."""
    is_archived: bool = False
    """Whether the published episode's recording was put away, in the trust that `keep_missing` keeps it."""
    may_be_gone: bool = False
    """Whether nothing shows that the published episode's recording is still there."""
    loses_parts: bool = False
    """Whether it stays without its source, and without a camera that it had."""
    decision: Decision | None = None
    """The review's, where the source could not apply it."""
    lost_chunks: tuple[str, ...] = ()
    """The keys for whose sake the source's episode is not taken."""
    sampled_deltas: tuple[str, ...] = ()
    """The features for whose sake the published episode cannot stay without its source."""
    repeat_of: "EpisodeChange | None" = None

    @property
    def source(self) -> str:
        episode = self.listed or self.kept or self.old
        assert episode
        return episode.source

    @property
    def name(self) -> str:
        """As users know it: by its recording, if it has one."""
        entry = self.kept or self.old
        return entry.name if entry and not self.listed else (self.listed and self.listed.original) or self.source

    @property
    def is_loss(self) -> bool:
        """Whether recorded data leaves the dataset."""
        return self.kind is Kind.REMOVE or self.loses_parts or self.reason is Reason.SOURCE_CHANGED

    @property
    def is_last_copy(self) -> bool:
        """Whether that data may then be nowhere. A dataset of ours that it came through has kept its own."""
        return self.is_loss and bool(self.old and not self.old.original) and (self.may_be_gone or self.is_retake)

    def classify(self, replaced: Reason | None) -> None:
        """For a published episode that stays. `replaced` says why trainers read something else of it, if they do."""
        assert self.old
        if self.kept and self.kept.missing and not self.old.missing:
            self.kind, self.reason = Kind.ARCHIVE, Reason.ARCHIVED
        elif replaced:
            self.kind, self.reason = Kind.REPLACE, replaced
        elif self.source != self.old.source and self.name != self.old.name:
            self.kind, self.reason = Kind.RENAME, Reason.RENAMED
        else:
            self.kind, self.reason = Kind.KEEP, Reason.UNCHANGED


def with_indices(changes: Iterable[EpisodeChange]) -> Iterator[tuple[EpisodeChange, int | None]]:
    """Each with its index in the next version."""
    count = 0
    for change in changes:
        yield change, None if change.kind is Kind.REMOVE else count
        count += change.kind is not Kind.REMOVE


def reported(changes: Iterable[EpisodeChange]) -> list[Change]:
    """All but those that are simply kept."""
    return [
        Change(
            change.kind.value,
            change.name,
            change.old_index if index is None else index,
            change.reason.format(change.old and change.old.name),
        )
        for change, index in with_indices(changes)
        if change.kind is not Kind.KEEP
    ]


def moves(changes: Iterable[EpisodeChange]) -> list[Move]:
    moved = ((change, index) for change, index in with_indices(changes) if change.old and index != change.old_index)
    return sorted((Move(change.source, change.old_index, index) for change, index in moved), key=lambda move: move.old)


def shape_alike(first: DatasetSettings, second: DatasetSettings) -> bool:
    names = {*SHAPING, *STEP_SETTINGS, "trim", "length_tolerance"}
    return first.model_dump(include=names) == second.model_dump(include=names)


def why_replaced(
    old: EpisodeRecord, new: EpisodeRecord, others_changed: bool, has_same_settings: bool
) -> Reason | None:
    """None if trainers read the same of both.

    Another writer's video is known only by its file. If `others_changed`, that explains why the file has.
    """

    def is_same(before: Part | None, part: Part) -> bool:
        if before is None:
            return False
        if before.recipe == part.recipe == COPIED and not (before.digest and part.digest):
            return before.id == part.id or (others_changed and old.length == new.length)
        return before.id == part.id or (before.recipe, before.digest) == (part.recipe, part.digest)

    differing = [part for name, part in new.parts.items() if not is_same(old.parts.get(name), part)]
    is_untouched = old.signature == new.signature
    # The same file gives something else. So either the settings have changed, or the way in which it is read.
    if not is_untouched or (has_same_settings and not old.may_be_misread):
        cause = Reason.SOURCE_CHANGED
    else:
        cause = Reason.CORRECTED if has_same_settings else Reason.SETTINGS
    was, now = old.lineage.labels, new.lineage.labels
    if is_untouched and old.content != new.content and was.ranges != now.ranges:
        return Reason.CUT
    if is_untouched and old.content != new.content and (was.subtasks, was.marks) != (now.subtasks, now.marks):
        return Reason.LABELS
    if not differing and old.parts.keys() == new.parts.keys():
        if old.own_columns != new.own_columns:
            return cause
        return Reason.TASK if old.tasks != new.tasks else None
    if cause is Reason.CORRECTED and any(part is not new.parts[TABLE] for part in differing):
        return cause
    recipes = {part.recipe for part in old.parts.values()}
    made = {(part.recipe, part.digest or part.id) for part in old.parts.values()}
    if (is_untouched and old.lineage.trimmed != new.lineage.trimmed) or all(
        part.recipe not in recipes or (part.recipe, part.digest or part.id) in made for part in differing
    ):
        return Reason.SETTINGS
    return cause
