"""A review's subtasks as runs of frames, and as an episode's tasks."""

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from robodata_pipelines.manifest.records import TaskRuns, Timeline
from robodata_pipelines.settings.labels import Subtask


def runs_of(texts: Iterable[str]) -> TaskRuns:
    """From a text for each frame."""
    return tuple((text, len(list(frames))) for text, frames in groupby(texts))


def subtask_runs(subtasks: Sequence[Subtask], timeline: Timeline, length: int) -> TaskRuns:
    """Each text, and how many frames in a row have it. Frames without a subtask have an empty one."""
    bounds = pairwise([0, *(timeline.frame(subtask.at, length) for subtask in subtasks), length])
    spans = zip(("", *(subtask.text for subtask in subtasks)), bounds, strict=True)
    return tuple((text, stop - start) for text, (start, stop) in spans if stop > start)


def with_subtasks_as_tasks(tasks: TaskRuns, subtasks: TaskRuns) -> TaskRuns:
    """A frame without a subtask keeps its task."""
    own, given = ([text for text, count in runs for _ in range(count)] for runs in (tasks, subtasks or tasks))
    return runs_of(subtask or task for task, subtask in zip(own, given, strict=True))
