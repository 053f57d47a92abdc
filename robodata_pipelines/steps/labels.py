"""Writes an episode's subtasks and marks into its rows. A review gives them in seconds of the recording."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.labels import LANGUAGE, SUBTASK_INDEX, mark_feature, without_labels
from robodata_pipelines.dataset.tables import feature_column
from robodata_pipelines.dataset.v2 import SUB_TASKS
from robodata_pipelines.engine.episodes import Block, Episode, ReadReport, Wrapped
from robodata_pipelines.hashing import step, with_label_step
from robodata_pipelines.manifest.records import SLACK_SECONDS, TABLE, TaskRuns, Timeline
from robodata_pipelines.settings.labels import Labels, Span
from robodata_pipelines.steps.language import typed_notes
from robodata_pipelines.steps.subtasks import spans_of


def marked_frames(spans: Sequence[Span], labels: Labels, timeline: Timeline, length: int) -> list[tuple[int, int]]:
    """Each first frame and the one after the last. A span between two frames gets the frame that takes its place."""
    own = (span for span in labels.ranges if timeline.frame(span[1], length))
    low, high = next(own, (timeline.start, np.inf))
    low, high = max(low, timeline.start - timeline.step), min(high, timeline.start + length * timeline.step)
    frames = []
    for start, end in (span for span in spans if span[1] - SLACK_SECONDS > low and span[0] + SLACK_SECONDS < high):
        first, stop = timeline.frame(start, length), timeline.frame(end, length)
        frames.append((first, stop) if first < stop else (max(first - 1, 0), max(first, 1)))
    return frames


@dataclass(frozen=True)
class LabelColumns:
    """The label `features` that all episodes get, their `lists` in meta/episodes, and each subtask's number."""

    features: dict[str, Feature]
    lists: Sequence[str]
    numbers: Mapping[str, int]
    fps: Fraction

    def apply(self, episode: Episode, runs: TaskRuns) -> Episode:
        """`runs` are its subtasks. A review's replace what it has, and its own only fill the columns that it lacks."""
        labels, timeline = episode.lineage.labels, episode.lineage.timeline
        assert timeline
        is_reviewed, features = labels.subtasks is not None, without_labels(episode.features) | self.features
        features = {
            name: episode.features.get(name, features[name]) for name in episode.features | features if name in features
        }
        marks = {
            mark_feature(name): marked_frames(spans, labels, timeline, episode.length) for name, spans in labels.marks
        }
        marks = {name: frames for name, frames in marks.items() if name in features}
        replaced = {*marks, *((SUBTASK_INDEX, LANGUAGE) if is_reviewed else ())}
        made = {name: features[name] for name in self.features if name in replaced or name not in episode.features}
        removed = [name for name in episode.features if name not in features]
        own = episode.own_columns
        lists = self._lists(runs) if is_reviewed or runs else {}
        lists = {name: lists[name] for name in lists if is_reviewed or own.get(name) is None}
        episode = replace(episode, features=features, own_columns=own | lists)
        if not (made or removed):
            return episode
        runs = (runs or (("", episode.length),)) if made.keys() & {SUBTASK_INDEX, LANGUAGE} else ()
        numbers = [self.numbers[text] for text, _ in runs] if SUBTASK_INDEX in made else []
        columns = {name: feature.dtype for name, feature in made.items()}
        declared = step("labels", 1, None, columns=columns, removed=removed, runs=runs, numbers=numbers, marks=marks)
        return replace(
            episode,
            content=_Labelled(episode.content, made, removed, runs, numbers, marks, self.fps),
            recipes=episode.recipes | {TABLE: with_label_step(episode.recipes[TABLE], declared)},
            summary=None,
        )

    def _lists(self, runs: TaskRuns) -> dict[str, Any]:
        """SARM counts a stage's end frame as one of its own, and takes a missing list for no stages."""
        spans, lists = spans_of(runs), {}
        stages = {
            "names": [span["text"] for span in spans],
            "start_frames": [span["start"] for span in spans],
            "end_frames": [span["end"] - 1 for span in spans],
            "start_times": [float(span["start"] / self.fps) for span in spans],
            "end_times": [float(span["end"] / self.fps) for span in spans],
        }
        for name in self.lists:
            lists[name] = spans if name == SUB_TASKS else stages.get(name.partition("subtask_")[2]) or None
        return lists


@dataclass(frozen=True)
class _Labelled(Wrapped):
    """An episode's content with the columns that are `made`. `numbers` go with the `runs` of its subtasks."""

    made: Mapping[str, Feature]
    removed: Sequence[str]
    runs: TaskRuns
    numbers: Sequence[int]
    marks: Mapping[str, Sequence[tuple[int, int]]]
    fps: Fraction

    def rows(self, report: ReadReport) -> Iterator[Block]:
        start = 0
        for block in self.inner.rows(report):
            frames = range(start, start := start + len(block["frame_index"]))
            kept = {name: column for name, column in block.items() if name not in self.removed}
            yield kept | {name: self._column(name, frames, block.get(name)) for name in self.made}

    def _column(self, name: str, frames: range, stored: Any) -> pa.Array:
        feature, rows = self.made[name].plain, np.array(frames)
        if feature.dtype == "language":
            subtasks = self._notes() if name == LANGUAGE else []
            given = [[]] * len(frames) if stored is None else stored.to_pylist()
            others = ([note for note in notes or () if note.get("style") != "subtask"] for notes in given)
            return typed_notes(name, [[*notes, *subtasks] for notes in others])
        if name == SUBTASK_INDEX:
            ends = np.cumsum([count for _, count in self.runs])
            values = np.array(self.numbers)[np.searchsorted(ends, rows, "right")]
        else:
            values = np.zeros(len(rows), bool)
            for first, stop in self.marks.get(name, ()):
                values |= (rows >= first) & (rows < stop)
        column = feature_column(values.astype(feature.dtype), feature)
        return column if stored is None or pa.types.is_nested(stored.type) else column.cast(stored.type)

    def _notes(self) -> list[dict[str, Any]]:
        """A subtask lasts until the next, so an empty one ends it."""
        notes, frame = [], 0
        for text, count in self.runs:
            if text or frame:
                note = {"role": "assistant", "content": text, "style": "subtask"}
                notes.append(note | {"timestamp": frame * self.fps.denominator / self.fps.numerator})
            frame += count
        return notes
