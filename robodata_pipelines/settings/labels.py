"""The cuts and labels of an entry in review.yaml. Times are seconds from the start of the episode as recorded."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from robodata_pipelines.errors import RobodataError

Span = tuple[float, float]
"""A start and an end, which is left out."""
Marks = tuple[tuple[str, tuple[Span, ...]], ...]
"""Each name with its spans, in the order of the names."""
TIME = r"(?:(\d{1,4}):)?((?:\d{1,9}\.?\d*|\.\d+)(?:e-\d+)?) ?s?"
MARK_NAME = r"\w[\w -]{0,63}"
RATING, MAX_RATING = "rating", 5
_PIECE = re.compile(r" \(piece \d+\)")
_REPEAT, _REPEAT_END = " (repeat ", " by weight)"


class Subtask(NamedTuple):
    """It lasts until the next one. An empty text says that none holds from here on."""

    at: float
    text: str


@dataclass(frozen=True, slots=True)
class Labels:
    """As a `Decision` has them."""

    ranges: tuple[Span, ...] = ()
    subtasks: tuple[Subtask, ...] | None = None
    marks: Marks = ()
    rating: int = 0

    def __bool__(self) -> bool:
        return self.has_times or bool(self.rating)

    @property
    def has_times(self) -> bool:
        return bool(self.ranges or self.subtasks is not None or self.marks)

    def over(self, other: "Labels") -> "Labels":
        """Each mark counts by itself."""
        subtasks = other.subtasks if self.subtasks is None else self.subtasks
        marks = tuple(sorted((dict(other.marks) | dict(self.marks)).items()))
        return Labels(self.ranges or other.ranges, subtasks, marks, self.rating or other.rating)


NO_LABELS = Labels()


def piece_name(name: str, number: int) -> str:
    """For one of the several episodes that `ranges` makes of an episode."""
    return f"{name} (piece {number})"


def uncut_name(name: str) -> str:
    """The name of the episode that a piece was cut from, or that a repeat is of. Any other name stays."""
    return repeated_name(_PIECE.sub("", name) if " (piece " in name else name)


def repeat_name(name: str, number: int) -> str:
    return f"{name}{_REPEAT}{number}{_REPEAT_END}"


def repeated_name(name: str) -> str:
    """The name of the episode that a repeat is of. Any other name stays."""
    return name.rpartition(_REPEAT)[0] if name.endswith(_REPEAT_END) else name


def as_ranges(written: Any) -> tuple[Span, ...]:
    if written in ([], ()):
        raise RobodataError("`ranges` is empty. Delete it to keep the whole episode, or write `decision: drop`.")
    return _spans(written, "`ranges`")


def as_subtasks(written: Any) -> tuple[Subtask, ...]:
    subtasks = []
    for item in written if isinstance(written, list | tuple) else [written]:
        fields = item._asdict() if isinstance(item, Subtask) else item
        fields = {key.lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}
        if fields.keys() != {"at", "text"} or not isinstance(fields["text"], str):
            raise RobodataError(
                "write `subtasks` like `[{at: 0, text: reach}, {at: 2.1, text: place}]`. Put text that holds a comma "
                "in quotes."
            )
        subtasks.append(Subtask(_seconds(fields["at"], "`subtasks`"), fields["text"].strip()))
    for first, second in pairwise(subtasks := sorted(subtasks)):
        if first.at == second.at:
            raise RobodataError(f"'{first.text}' and '{second.text}' both start at {first.at:g} s. Move one of them.")
    return tuple(subtasks)


def as_marks(written: Any) -> Marks:
    if not isinstance(written, dict):
        raise RobodataError("write `marks` like `{intervention: [[2.0, 3.0]]}`.")
    marks: dict[str, tuple[Span, ...]] = {}
    for typed, spans in written.items():
        # lerobot expects a picture in a feature with "image" in its name.
        if not re.fullmatch(MARK_NAME, name := typed.strip().removeprefix("extra.")) or "image" in name.lower():
            remedy = "Use up to 64 letters, digits, spaces, _ and -, without the word 'image'"
            raise RobodataError(f"'{typed[:80]}' cannot name a mark. {remedy}.")
        if (name := re.sub("[ -]+", "_", name.lower())) in marks:
            raise RobodataError(f"the mark '{name}' is given twice. Put its spans in one list.")
        marks[name] = _spans(spans or [], f"the mark '{name}'")
    return tuple(sorted(marks.items()))


def as_rating(written: Any) -> int:
    if not re.fullmatch(rf"[1-{MAX_RATING}](\.0*)?", str(written)):
        raise RobodataError(f"the rating is '{str(written)[:80]}'. Write a whole number from 1 to {MAX_RATING}.")
    return int(str(written)[0])


def shown(span: Span) -> str:
    return f"[{span[0]:g}, {span[1]:g}]"


def _spans(written: Any, what: str) -> tuple[Span, ...]:
    is_one_pair = isinstance(written, list | tuple) and written and not isinstance(written[0], list | tuple)
    pairs = [written] if is_one_pair or not isinstance(written, list | tuple) else written
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise RobodataError(f"write {what} as pairs of seconds with a decimal point, like `[[1.0, 3.0], [4.5, 9.0]]`.")
    spans = sorted((_seconds(start, what), _seconds(end, what)) for start, end in pairs)
    for span in spans:
        if span[1] <= span[0]:
            raise RobodataError(f"{shown(span)} in {what} does not end after its start. Write the start first.")
    for first, second in pairwise(spans):
        if second[0] < first[1]:
            raise RobodataError(f"{shown(first)} and {shown(second)} in {what} overlap. Join them, or shorten one.")
    return tuple(spans)


def _seconds(written: Any, what: str) -> float:
    if not (match := re.fullmatch(TIME, str(written).strip())):
        raise RobodataError(
            f"'{str(written)[:80]}' in {what} is no time. Write the seconds from the episode's start, such as 2.5."
        )
    return round(60 * int(match[1] or 0) + float(match[2]), 9)
