"""Settles from a sample of the frames what shape and name cannot tell: pixel ranges, labels and fourth channels."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.kinds import RANGE_MARGIN, geometry, is_named_camera
from robodata_pipelines.recordings.mapping.columns import Column, Reading
from robodata_pipelines.recordings.model import RawEpisode, Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.workers.tasks import Failure, SourceTask, Workers, extra_seconds

MappingChoices = dict[str, str]
"""What earlier builds have settled, by question. The manifest keeps it, so later episodes are read in the same way."""
_SAMPLE_BYTES = 256 << 20
MOST_LABELS, _MOST_TRIALS = 32, 20


@dataclass(frozen=True)
class _Glance:
    """What one frame holds. `low` and `high` leave out a fourth channel, whose own ends are `fourth`."""

    low: float
    high: float
    is_whole: bool
    has_few_values: bool
    fourth: tuple[float, ...] = ()

    @classmethod
    def at(cls, frame: Array) -> Self:
        picture = geometry(frame.shape)
        if picture and picture.channels == 4:
            frame = np.moveaxis(frame, 0, 2) if picture.channels_first else frame
            return replace(cls.at(frame[..., :3]), fourth=(float(frame[..., 3].min()), float(frame[..., 3].max())))
        few = frame.dtype.kind != "f" and len(np.unique(frame)) <= MOST_LABELS
        return cls(float(frame.min()), float(frame.max()), bool((frame == np.rint(frame)).all()), few)


@dataclass(frozen=True)
class _SampleTask(SourceTask[list[_Glance]]):
    """Looks at some rows of one recording."""

    reader: StreamReader
    recording: str
    rows: list[tuple[Stream, int]]

    @property
    def subject(self) -> str:
        return self.recording

    @property
    def seconds(self) -> float:
        return extra_seconds(sum(stream.bytes_to_reach(row) for stream, row in self.rows), self.reader.folder)

    def run(self) -> list[_Glance]:
        glances = []
        with self.reader as reader:
            for stream, row in self.rows:
                # Converting that episode will report it.
                with suppress(BadEpisodeError):
                    glances.append(_Glance.at(reader.values(stream, range(row, row + 1))[0]))
        return glances


@dataclass(frozen=True)
class _TrialTask(SourceTask[str]):
    """Runs a user's function on one episode, to learn the type and the shape of the rows that it returns."""

    reader: StreamReader
    episode: RawEpisode
    column: Column

    @property
    def subject(self) -> str:
        return self.episode.source

    @property
    def seconds(self) -> float:
        return extra_seconds(sum(one.rows * one.row_bytes for one in self.episode.streams), self.reader.folder)

    def run(self) -> str:
        streams = {stream.key: stream for stream in self.episode.streams}
        rows = min(streams[source.key].rows for source in self.column.inputs)
        with self.reader as reader:
            values = Reading(reader, streams, rows, 1, False).changed(self.column, range(rows))
        return json.dumps([values.shape[1:], values.dtype.name])


class Sampler:
    """Looks at frames from across a dataset, once for each question."""

    def __init__(self, reader: StreamReader, known: MappingChoices, workers: Workers) -> None:
        self._reader, self.choices, self._workers = reader, dict(known), workers
        self.episodes: Sequence[RawEpisode] = ()

    def _decide(self, question: str, stream: Stream, judge: Callable[[list[_Glance]], str]) -> str:
        key = f"{question} of {stream.key}" + ("" if stream.dtype.startswith("float") else f" as {stream.dtype}")
        if key not in self.choices:
            self.choices[key] = judge(self._glances(stream))
        return self.choices[key]

    def _glances(self, like: Stream) -> list[_Glance]:
        every = ((episode.recording, stream) for episode in self.episodes for stream in episode.streams)
        streams = [(file, one) for file, one in every if (one.key, one.shape) == (like.key, like.shape) and one.rows]
        ends, rows = np.cumsum([stream.rows for _, stream in streams]), defaultdict(list)
        count = int(np.clip(_SAMPLE_BYTES // like.bytes_to_reach(0), 3, 64))
        for place in np.unique(np.linspace(0, ends[-1] - 1, count).astype(int)) if streams else ():
            index = int(np.searchsorted(ends, place, side="right"))
            recording, stream = streams[index]
            rows[recording].append((stream, int(place - ends[index] + stream.rows)))
        found = self._workers.map([_SampleTask(self._reader, *one) for one in rows.items()])
        return [glance for glances in found if not isinstance(glances, Failure) for glance in glances]

    def returned(self, column: Column) -> tuple[tuple[int, ...], str]:
        """The shape and the type of the rows that a column's function gives, from the first episode that it takes."""
        question = f"returned by {fingerprint(column.step)}"
        keys, failures = {source.key for source in column.inputs}, []
        fitting = (one for one in self.episodes if keys <= {stream.key for stream in one.streams if stream.rows})
        for episode in () if question in self.choices else itertools.islice(fitting, _MOST_TRIALS):
            (found,) = self._workers.map([_TrialTask(self._reader, episode, column)])
            if isinstance(found, str):
                self.choices[question] = found
                break
            failures.append(found.reason)
        if question not in self.choices:
            raise BadEpisodeError(failures[0] if failures else f"'{column.name}' has no rows. Record it again")
        shape, dtype = json.loads(self.choices[question])
        return tuple(shape), dtype

    def pixel_range(self, stream: Stream) -> int | None:
        """1 or 255; None if the values are no pixels."""
        verdict = self._decide("range", stream, partial(_judge_range, stream.dtype.startswith("float")))
        return None if verdict == "none" else int(verdict)

    def looks_like_labels(self, stream: Stream) -> bool:
        """One channel with a handful of values, under a name that does not say 'camera'."""
        if is_named_camera(stream.key) or stream.dtype.startswith("float"):
            return False
        return self._decide("labels", stream, lambda seen: str(all(one.has_few_values for one in seen))) == "True"

    def constant_fourth(self, stream: Stream) -> float | None:
        """The value of the fourth channel, if it has only one."""

        def judge(seen: list[_Glance]) -> str:
            values = {end for one in seen for end in one.fourth}
            return str(values.pop()) if len(values) == 1 else "varies"

        verdict = self._decide("fourth channel", stream, judge)
        return None if verdict == "varies" else float(verdict)


def fourth_varies(choices: MappingChoices, key: str) -> MappingChoices:
    """The choices, corrected for a fourth channel that was constant only in the sample."""
    question = re.compile(rf"(.*/)?fourth channel of {re.escape(key)}( as \w+)?")
    return {one: "varies" if question.fullmatch(one) else old for one, old in choices.items()}


def _judge_range(is_float: bool, seen: list[_Glance]) -> str:
    finite = [one for one in seen if math.isfinite(one.low) and math.isfinite(one.high)]
    low, high = min([0, *(one.low for one in finite)]), max([0, *(one.high for one in finite)])
    if not is_float:
        return "255" if low >= 0 and high <= 255 else "none"
    if len(finite) * 2 < len(seen) or low < -0.05 * high or high > 255 * (1 + RANGE_MARGIN):
        return "none"
    if high <= 1 + RANGE_MARGIN:
        return "1"
    # Fractions that reach only a few units are metres or forces, rather than a very dark camera.
    return "255" if high > 16 or all(one.is_whole for one in finite) else "none"
