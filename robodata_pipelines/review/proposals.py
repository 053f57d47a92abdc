"""Proposes an episode's subtasks from another episode of its task, by aligning their motions. It saves nothing."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from robodata_pipelines.analysis.alignment import Alignment, align
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.manifest.records import Timeline
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.mapping.rewording import TaskNames, plain_text
from robodata_pipelines.review.episode_view import open_episode, own_subtasks
from robodata_pipelines.review.recorded import time_of
from robodata_pipelines.review.session import ReviewSession
from robodata_pipelines.review.table import Row
from robodata_pipelines.settings.labels import Subtask

_MOST_EXAMPLES, _MOST_READ = 5, 50


@dataclass(frozen=True)
class Motion:
    """The action and the state in the frames that a review keeps, which are these `frames` of the `timeline`."""

    values: Array
    frames: Array
    timeline: Timeline


def propose(session: ReviewSession, row: Row, only_new: bool) -> dict[str, Any]:
    """`subtasks` and their `example`, or else `why_not`. With `only_new`, neither for an episode that has some."""
    try:
        if only_new and _subtasks(session, row):
            return {"subtasks": [], "why_not": ""}
        motion = _motion(session, row)
    except RobodataError as error:
        return {"subtasks": [], "why_not": f"{row.source} cannot be read. {error}"}
    examples = list(islice(_examples(session, row), _MOST_EXAMPLES))
    if not examples:
        return {
            "subtasks": [],
            "why_not": f"No other episode of “{_task(session, row)}” has subtasks. Label one first.",
        }
    aligned = ((align(example.motion.values, motion.values), example) for example in examples)
    if not (matches := [(alignment, example) for alignment, example in aligned if alignment]):
        names = some([example.source for example in examples], 3)
        return {"subtasks": [], "why_not": f"The motion of {row.source} does not match that of {names}."}
    alignment, example = min(matches, key=lambda match: match[0].mismatch)
    subtasks = [{"at": at, "text": text} for at, text in _carried_over(example, alignment, motion).items()]
    return {"subtasks": subtasks, "example": example.source, "why_not": ""}


@dataclass(frozen=True)
class _Example:
    """An episode whose subtasks can be proposed for others."""

    source: str
    subtasks: Sequence[Subtask]
    motion: Motion


def _examples(session: ReviewSession, row: Row) -> Iterator[_Example]:
    """First those that a review has labelled, and among them those of the most similar length."""
    names = TaskNames(texts for build in session.builds.all for texts in build.manifest.schema.wordings)

    def task_of(episode: Row) -> str:
        return plain_text(names(_task(session, episode)))

    task = task_of(row)
    labelled = (
        other
        for other in session.rows.values()
        if other.decided.subtasks or (other.decided.subtasks is None and session.may_have_subtasks(other))
    )
    others = [
        other for other in labelled if other is not row and other.decided.decision != "drop" and task_of(other) == task
    ]
    others.sort(key=lambda other: (not other.decided.subtasks, abs(other.length - row.length)))
    for other in others[:_MOST_READ]:
        with suppress(RobodataError):
            if subtasks := _subtasks(session, other):
                yield _Example(other.source, subtasks, _motion(session, other))


def _task(session: ReviewSession, row: Row) -> str:
    return row.decided.task or (session.recorded.task(row) if row.task_is_subtask else row.task)


def _subtasks(session: ReviewSession, row: Row) -> Sequence[Subtask]:
    subtasks = own_subtasks(session, row) if row.decided.subtasks is None else row.decided.subtasks
    return subtasks if any(subtask.text for subtask in subtasks) else ()


def _motion(session: ReviewSession, row: Row) -> Motion:
    if not (known := session.motions.pop(row.id, None)):
        with open_episode(session, row) as episode:
            known = np.hstack([np.empty((episode.length, 0)), *episode.values(episode.signals)]), episode.timeline
    session.motions = dict([*session.motions.items()][-2 * _MOST_EXAMPLES :]) | {row.id: known}
    (values, timeline), length = known, len(known[0])
    kept = [np.arange(timeline.frame(start, length), timeline.frame(end, length)) for start, end in row.decided.ranges]
    frames = np.concatenate(kept) if kept else np.arange(length)
    return Motion(values[frames], frames, timeline)


def _carried_over(example: _Example, alignment: Alignment, motion: Motion) -> dict[float, str]:
    """Texts by their times. Of those that fall on one frame, as in a part that is cut away, the last holds."""
    texts, row, frames = {}, 0, example.motion.frames
    for at, text in example.subtasks:
        if (frame := example.motion.timeline.frame(at, frames[-1] + 1)) <= frames[-1]:
            row = max(row, alignment.row_for(int(np.searchsorted(frames, frame))))
            # The first subtask also covers a start that is cut away now, and is brought back later.
            texts[time_of(motion.timeline, motion.frames[row]) if row else 0.0] = text
    return texts
