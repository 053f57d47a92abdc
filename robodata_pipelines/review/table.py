"""The table of episodes: its rows, and how they are filtered, searched and sorted."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import BaseModel, Field

from robodata_pipelines.hashing import text_digest
from robodata_pipelines.manifest.records import Timeline
from robodata_pipelines.recordings.model import Attributes
from robodata_pipelines.remarks import Finding, Remark
from robodata_pipelines.review.review_files import ReviewFile
from robodata_pipelines.settings.decisions import Decision
from robodata_pipelines.settings.labels import NO_LABELS, RATING, Labels

UNDECIDED = Decision("")
_OBVIOUS = ("task", "fps", "one_episode")
"""Attributes that say nothing new."""
_MILD = {"idle_start": 1, "outlying_length": 2, "outlying_motion": 2, "time_gap": 2, "at_limit": 3, "duplicate": 3}
"""How much a kind of finding weighs, where that is less than the others' 5."""


@dataclass(frozen=True, slots=True)
class Piece:
    """An episode of the dataset. Its `timeline` says where its frames lie in the episode as it was recorded."""

    index: int
    timeline: Timeline
    length: int
    findings: Sequence[Remark] = ()


@dataclass(eq=False, slots=True)
class Row:
    """A recorded episode. The dataset has it as one or more `pieces`, unless a review keeps it out."""

    source: str
    identity: str
    length: int
    task: str
    review_file: ReviewFile
    name: str
    """What its source calls it."""
    attributes: Attributes = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    built: Labels = NO_LABELS
    """The cuts and labels that the dataset has of it."""
    is_corrected: bool = False
    """Whether its task in the dataset comes from a review."""
    is_archived: bool = False
    """Whether its recording is gone, so that a build has the only copy."""
    is_unwanted: bool = False
    """Whether `where` leaves it out by its rating."""
    trimmed: tuple[int, int] = (0, 0)
    decided: Decision = UNDECIDED
    id: str = ""
    smoothness: float | None = None
    """The lowest of its pieces, once the session has measured them."""
    findings: Sequence[Remark] = ()
    """Those of all its pieces."""
    _words: str = ""

    def add(self, piece: Piece) -> None:
        self.pieces = sorted([*self.pieces, piece], key=lambda each: each.timeline.start) if self.pieces else [piece]
        self.length += piece.length
        if piece.findings:
            self.findings = [finding for each in self.pieces for finding in each.findings]

    @property
    def index(self) -> int | None:
        return self.pieces[0].index if self.pieces else None

    @property
    def is_from_source(self) -> bool:
        """Whether the page shows it from its source, since a review has taken frames from the dataset."""
        return not self.pieces or bool(self.built.ranges)

    @property
    def task_is_subtask(self) -> bool:
        """Whether `subtasks_as` has put one in the place of its task."""
        return any(subtask.text == self.task for subtask in self.built.subtasks or ())

    @property
    def is_pending(self) -> bool:
        """Whether the dataset does not follow its decision yet."""
        is_writable = not self.review_file.obstacle
        if self.is_unwanted:
            return is_writable and self.decided.rating != self.built.rating
        if (self.index is None) != (self.decided.decision == "drop"):
            return is_writable or self.decided is not UNDECIDED
        has_task = self.is_corrected if self.task_is_subtask else self.task == self.decided.task
        is_stale = not has_task if self.decided.task else self.is_corrected and is_writable
        wanted = NO_LABELS if self.decided is UNDECIDED else self.decided.labels
        if self.is_archived:
            # Without its recording it cannot be cut, and keeps the labels that nothing replaces.
            wanted = replace(wanted.over(self.built), ranges=self.built.ranges)
        has_other_labels = is_writable and wanted != self.built
        return self.index is not None and (is_stale or has_other_labels)

    @property
    def kinds(self) -> set[str]:
        return {finding.kind for finding in self.findings}

    @property
    def severity(self) -> int:
        return sum(_MILD.get(kind, 5) for kind in self.kinds) if self.findings else 0

    @property
    def words(self) -> str:
        if not self._words:
            attributes = (f"{name}={value}" for name, value in self.attributes.items())
            findings = (f"{finding.kind.replace('_', ' ')} {finding.text}" for finding in self.findings)
            self._words = "\n".join((self.source, self.task, *attributes, *findings)).casefold()
        return self._words

    def _shown_findings(self) -> Iterator[dict[str, Any]]:
        for number, piece in enumerate(self.pieces, 1):
            # A message counts the frames of its own piece.
            where = f"Piece {number}: " * bool(self.built.ranges)
            for remark, spot in ((remark, remark.spot) for remark in piece.findings if remark.spot):
                finding, timeline = Finding.of(remark), piece.timeline
                seconds = None if spot.frame is None else timeline.start + spot.frame * timeline.step
                shown = {"kind": remark.kind, "message": where + finding.message, "feature": finding.feature}
                yield shown | {"seconds": seconds, "dimension": spot.dimension}

    def to_json(self) -> dict[str, Any]:
        hidden = (*_OBVIOUS, RATING) if self.built.rating else _OBVIOUS
        plain = (
            "id",
            "index",
            "source",
            "length",
            "task",
            "trimmed",
            "smoothness",
            "is_pending",
            "is_archived",
            "is_unwanted",
        )
        return {name: getattr(self, name) for name in plain} | {
            "indices": [piece.index for piece in self.pieces],
            "attributes": {name: str(value) for name, value in self.attributes.items() if name not in hidden},
            "findings": list(self._shown_findings()),
            "decided": fields_of(self.decided),
            "obstacle": self.review_file.obstacle,
        }


_UNSET: dict[str, Any] = {
    "decision": "",
    "reason": "",
    "task": "",
    "ranges": [],
    "subtasks": None,
    "marks": {},
    "rating": 0,
}


def fields_of(decision: Decision) -> dict[str, Any]:
    """As the page gets them and sends them back."""
    written = decision.as_written()
    return {name: written.get(name, unset) for name, unset in _UNSET.items()}


SHOWN: dict[str, Callable[[Row], object]] = {
    "all": lambda row: True,
    "findings": lambda row: row.findings,
    "undecided": lambda row: not row.decided.decision and row.index is not None,
    "kept": lambda row: row.decided.decision == "keep",
    "dropped": lambda row: row.decided.decision == "drop" or row.index is None,
    "unlabelled": lambda row: row.decided.subtasks is None,
    "pending": lambda row: row.is_pending,
}
_ORDERS: dict[str, Callable[[Row], Any]] = {
    "worst": lambda row: -row.severity,
    "source": lambda row: 0,
    "length": lambda row: row.length,
    "task": lambda row: (row.decided.task or row.task).casefold(),
    "smoothness": lambda row: (row.smoothness is None, row.smoothness),
    "rating": lambda row: -row.decided.rating,
    "decision": lambda row: row.decided.decision or "~",
}


class Query(BaseModel):
    """Which rows the table shows, and in what order. An episode has to hold every word of `search`."""

    search: str = Field(default="", max_length=500)
    show: Literal["all", "findings", "undecided", "kept", "dropped", "unlabelled", "pending"] = "all"
    kind: str = ""
    rated: str = Field(default="", pattern="^([0-5]-[0-5])?$")
    """The lowest and the highest rating, where 0 is none."""
    sort: Literal["worst", "source", "length", "task", "smoothness", "rating", "decision"] = "worst"
    reverse: bool = False

    def of(self, rows: Iterable[Row]) -> list[Row]:
        rows = [row for row in rows if SHOWN[self.show](row) and (not self.kind or self.kind in row.kinds)]
        if self.rated:
            rows = [row for row in rows if int(self.rated[0]) <= row.decided.rating <= int(self.rated[-1])]
        for quoted, word in re.findall(r'"([^"]+)"|(\S+)', self.search.casefold()):
            fits = re.compile(rf"(?<!\w){re.escape(quoted)}(?!\w)" if quoted else re.escape(word)).search
            rows = [row for row in rows if fits(row.words) or fits(_words_of(row.decided))]
        return sorted(rows, key=_ORDERS[self.sort])[:: -1 if self.reverse else 1]


def _words_of(decision: Decision) -> str:
    labels = (*(subtask.text for subtask in decision.subtasks or ()), *(name for name, _ in decision.marks))
    return "\n".join((decision.reason, decision.task, *labels)).casefold()


def digest_of(rows: Iterable[Row]) -> str:
    """Changes when other episodes are shown, or when a decision on one of them does."""
    return text_digest(repr([(row.id, row.decided.decision, row.decided.reason, row.decided.task) for row in rows]))
