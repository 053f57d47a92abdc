"""Settles from a sample of the frames what shape and name cannot tell: pixel ranges, labels and fourth channels."""

import itertools
import json
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.kinds import RANGE_MARGIN, geometry, is_named_camera
from robodata_pipelines.recordings.mapping import evidence
from robodata_pipelines.recordings.mapping.columns import Column, Reading
from robodata_pipelines.recordings.model import RawEpisode, Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.units import joint_extents, usual_joint_extents
from robodata_pipelines.workers.tasks import Failure, SourceTask, Workers, extra_seconds

MappingChoices = dict[str, str]
"""What earlier builds have settled, by question. The manifest keeps it, so later episodes are read in the same way."""
SIGNALS = "signals: "
"""In front of a question on the action and the state. `force` asks those again."""
_SAMPLE_BYTES = 256 << 20
MOST_LABELS, _MOST_TRIALS, _SIGNAL_EPISODES = 32, 20, 5


@dataclass(frozen=True)
class _FrameSummary:
    """`low` and `high` leave out a fourth channel, whose own ends are `fourth`."""

    low: float
    high: float
    is_whole: bool
    has_few_values: bool
    fourth: tuple[float, ...] = ()

    @classmethod
    def of(cls, frame: Array) -> Self:
        picture = geometry(frame.shape)
        if picture and picture.channels == 4:
            frame = np.moveaxis(frame, 0, 2) if picture.channels_first else frame
            return replace(cls.of(frame[..., :3]), fourth=(float(frame[..., 3].min()), float(frame[..., 3].max())))
        few = frame.dtype.kind != "f" and len(np.unique(frame)) <= MOST_LABELS
        return cls(float(frame.min()), float(frame.max()), bool((frame == np.rint(frame)).all()), few)


@dataclass(frozen=True)
class _ReadTask(SourceTask[Any]):
    """Has a worker read from one recording, which `subject` names."""

    work: Callable[[StreamReader], Any]
    reader: StreamReader
    subject: str = ""
    seconds: float = 0

    def run(self) -> Any:
        with self.reader as reader:
            return self.work(reader)


def _summarize(rows: list[tuple[Stream, int]], reader: StreamReader) -> list[_FrameSummary]:
    frames = []
    for stream, row in rows:
        # Converting that episode will report it.
        with suppress(BadEpisodeError):
            frames.append(_FrameSummary.of(reader.values(stream, range(row, row + 1))[0]))
    return frames


def _try_function(column: Column, episode: RawEpisode, reader: StreamReader) -> str:
    streams = {stream.key: stream for stream in episode.streams}
    rows = min(streams[source.key].rows for source in column.inputs)
    values = Reading(reader, streams, range(rows)).changed(column, range(rows))
    return json.dumps([values.shape[1:], values.dtype.name])


def _judge_signals(
    judge: Callable[..., Any], columns: Sequence[Column], episode: RawEpisode, reader: StreamReader
) -> Any:
    streams = {stream.key: stream for stream in episode.streams}
    rows = min(streams[source.key].rows for column in columns for source in column.inputs)
    return judge(*(evidence.signal(Reading(reader, streams, range(rows)), column) for column in columns))


def _state(episode: RawEpisode) -> str:
    return fingerprint(episode.signature, episode.reading)[:16]


class Sampler:
    """Looks at frames from across a dataset, once for each question."""

    def __init__(self, reader: StreamReader, known: MappingChoices, workers: Workers) -> None:
        self._reader, self.choices, self._workers = reader, dict(known), workers
        self.episodes: Sequence[RawEpisode] = ()
        self.alike: Sequence[RawEpisode] = ()
        self.folder = ""
        """The episodes that the mapping under way is for, and the folder whose settings they have."""

    def _decide(self, question: str, stream: Stream, judge: Callable[[list[_FrameSummary]], str]) -> str:
        key = f"{question} of {stream.key}" + ("" if stream.dtype.startswith("float") else f" as {stream.dtype}")
        if key not in self.choices:
            self.choices[key] = judge(self._sample(stream))
        return self.choices[key]

    def _sample(self, like: Stream) -> list[_FrameSummary]:
        every = ((episode.recording, stream) for episode in self.episodes for stream in episode.streams if stream.rows)
        streams = [(file, stream) for file, stream in every if stream.key == like.key and stream.shape == like.shape]
        ends, rows = np.cumsum([stream.rows for _, stream in streams]), defaultdict(list)
        count = int(np.clip(_SAMPLE_BYTES // like.bytes_to_reach(0), 3, 64))
        for place in np.unique(np.linspace(0, ends[-1] - 1, count).astype(int)) if streams else ():
            index = int(np.searchsorted(ends, place, side="right"))
            recording, stream = streams[index]
            rows[recording].append((stream, int(place - ends[index] + stream.rows)))
        tasks = []
        for recording, wanted in rows.items():
            seconds = extra_seconds(sum(stream.bytes_to_reach(row) for stream, row in wanted), self._reader.folder)
            tasks.append(_ReadTask(partial(_summarize, wanted), self._reader, recording, seconds))
        return [frame for frames in self._workers.map(tasks) if not isinstance(frames, Failure) for frame in frames]

    def returned(self, column: Column) -> tuple[tuple[int, ...], str]:
        """The shape and the type of the rows that a column's function gives, from the first episode that it takes."""
        question = f"returned by {fingerprint(column.step)}"
        keys, failures, reader = {source.key for source in column.inputs}, [], self._reader
        fitting = (raw for raw in self.episodes if keys <= {stream.key for stream in raw.streams if stream.rows})
        for episode in () if question in self.choices else itertools.islice(fitting, _MOST_TRIALS):
            seconds = extra_seconds(sum(stream.rows * stream.row_bytes for stream in episode.streams), reader.folder)
            task = _ReadTask(partial(_try_function, column, episode), reader, episode.source, seconds)
            if isinstance(outcome := next(iter(self._workers.map([task]))), str):
                self.choices[question] = outcome
                break
            failures.append(outcome.reason)
        if question not in self.choices:
            raise BadEpisodeError(failures[0] if failures else f"'{column.name}' has no rows. Record it again")
        shape, dtype = json.loads(self.choices[question])
        return tuple(shape), dtype

    def _of_episodes(self, judge: Callable[..., Any], columns: Sequence[Column]) -> list[Any]:
        """What `judge` makes of these columns' values, in a few episodes from across those that are mapped alike."""
        keys = {source.key for column in columns for source in column.inputs}
        episodes = [
            episode for episode in self.alike if all(stream.rows for stream in episode.streams if stream.key in keys)
        ]
        tasks = []
        for place in np.unique(np.linspace(0, len(episodes) - 1, _SIGNAL_EPISODES).astype(int)) if episodes else ():
            episode = episodes[place]
            size = sum(stream.rows * stream.row_bytes + stream.chunk_bytes for stream in episode.streams)
            work = partial(_judge_signals, judge, columns, episode)
            reader = self._reader.skimming()
            tasks.append(_ReadTask(work, reader, episode.source, extra_seconds(size, reader.folder)))
        return [verdict for verdict in self._workers.map(tasks) if not isinstance(verdict, Failure)]

    def _settled(self, question: str, answer: Callable[[], Any], differ: Callable[[Any, Any], bool]) -> Any:
        """The stored answer. If the first episode behind it has been edited since, the recordings are asked again."""
        question = SIGNALS + question
        stored, source, state = json.loads(self.choices.get(question, '[null, "", ""]'))
        witness = next((episode for episode in self.alike if episode.source == source), None)
        if self.alike and (question not in self.choices or (witness and _state(witness) != state)):
            now = json.loads(json.dumps(answer()))
            if question not in self.choices or differ(stored, now):
                stored, self.choices[question] = now, json.dumps([now, self.alike[0].source, _state(self.alike[0])])
        return stored

    def followers(self, action: Column, state: Column) -> dict[int, int]:
        """By place in the action: the place in the state that follows it, in most episodes that show any."""

        def answer() -> list[tuple[int, int]]:
            shown, pairs = self._of_episodes(evidence.followers, (action, state)), dict[int, int]()
            for (place, own), _ in Counter(pair for found in shown for pair in found.items()).most_common():
                pairs |= {} if place in pairs or own in pairs.values() else {place: own}
            return sorted(pairs.items())

        def differ(old: Any, new: Any) -> bool:
            return any(dict(old).get(place, own) != own for place, own in new)

        question = f"followers {fingerprint(self.folder, action.step, state.step, state.names)[:16]}"
        return dict(self._settled(question, answer, differ) or ())

    def is_delta(self, action: Column, state: Column) -> bool:
        """Whether the action looks like a step's change, in at least half of the episodes that show anything."""

        def answer() -> bool:
            verdicts = self._of_episodes(evidence.is_delta, (action, state))
            return verdicts.count(True) >= max(1, verdicts.count(False))

        return bool(self._settled(f"delta {fingerprint(action.step, state.step)[:16]}", answer, operator.ne))

    def extents(self, column: Column) -> list[list[float]]:
        def answer() -> list[list[float]]:
            return usual_joint_extents(self._of_episodes(joint_extents, [column]))

        def differ(old: Any, new: Any) -> bool:
            return bool(evidence.in_other_units(np.array(old), np.array(new)))

        return list(self._settled(f"extents {fingerprint(column.step)[:16]}", answer, differ) or ())

    def pixel_range(self, stream: Stream) -> int | None:
        """1 or 255; None if the values are no pixels."""
        verdict = self._decide("range", stream, partial(_judge_range, stream.dtype.startswith("float")))
        return None if verdict == "none" else int(verdict)

    def looks_like_labels(self, stream: Stream) -> bool:
        """One channel with a handful of values, under a name that does not say 'camera'."""
        if is_named_camera(stream.key) or stream.dtype.startswith("float"):
            return False
        return self._decide("labels", stream, lambda seen: str(all(frame.has_few_values for frame in seen))) == "True"

    def constant_fourth(self, stream: Stream) -> float | None:
        """The value of the fourth channel, if it has only one."""
        verdict = self._decide("fourth channel", stream, _judge_fourth)
        return None if verdict == "varies" else float(verdict)


def fourth_varies(choices: MappingChoices, key: str) -> MappingChoices:
    """The choices, corrected for a fourth channel that was constant only in the sample."""
    question = re.compile(rf"(.*/)?fourth channel of {re.escape(key)}( as \w+)?")
    return {asked: "varies" if question.fullmatch(asked) else answer for asked, answer in choices.items()}


def _judge_fourth(seen: list[_FrameSummary]) -> str:
    values = {end for frame in seen for end in frame.fourth}
    return str(values.pop()) if len(values) == 1 else "varies"


def _judge_range(is_float: bool, seen: list[_FrameSummary]) -> str:
    finite = [frame for frame in seen if math.isfinite(frame.low) and math.isfinite(frame.high)]
    low, high = min([0, *(frame.low for frame in finite)]), max([0, *(frame.high for frame in finite)])
    if not is_float:
        return "255" if low >= 0 and high <= 255 else "none"
    if len(finite) * 2 < len(seen) or low < -0.05 * high or high > 255 * (1 + RANGE_MARGIN):
        return "none"
    if high <= 1 + RANGE_MARGIN:
        return "1"
    # Fractions that reach only a few units are metres or forces, rather than a very dark camera.
    return "255" if high > 16 or all(frame.is_whole for frame in finite) else "none"
