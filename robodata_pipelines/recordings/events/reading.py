"""Reads the keys that `episodes`, `task` and `success` name, from any kind of recording or dataset."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.events import results
from robodata_pipelines.recordings.events.samples import Samples, missing, one_value
from robodata_pipelines.recordings.events.takes import Takes
from robodata_pipelines.recordings.facts import scalars, task_runs
from robodata_pipelines.recordings.model import Attributes, Facts, Stream, UnsoundError
from robodata_pipelines.recordings.streams import StreamReader, stream_for
from robodata_pipelines.recordings.timing.takes import Take
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import KeySettings


class Timeline(Protocol):
    """When a recording's samples were taken, in nanoseconds."""

    @property
    def extent(self) -> tuple[int, int]: ...

    def times_of(self, stream: Stream) -> Array: ...

    def running(self) -> Sequence[Array]:
        """The times of what runs steadily during every take."""


@dataclass
class EventReader:
    """For one recording. `noted` are its attributes, which a key may name too."""

    streams: Sequence[Stream]
    reader: StreamReader
    settings: DatasetSettings
    timeline: Timeline
    noted: Mapping[str, object]
    notes: list[str] = field(default_factory=list)
    """What was passed over in finding the takes."""
    _read: dict[str, Samples] = field(default_factory=dict)

    def _stream(self, text: str) -> Stream | None:
        return stream_for(text, self.streams, self.settings.rename)

    def of_stream(self, stream: Stream) -> Samples:
        return self._samples("", stream.key)

    def _samples(self, setting: str, text: str) -> Samples:
        if text not in self._read:
            if not (stream := self._stream(text)) or len(stream.shape) > 1:
                raise missing(setting, text, self.streams)
            times = self.timeline.times_of(stream)
            values = one_value(setting, text, stream, self.reader.values(stream, range(len(times))))
            self._read[text] = Samples(text, times, values)
        return self._read[text]

    def takes(self) -> list[Take]:
        assert self.settings.events
        finder = Takes(self.settings.events, *self.timeline.extent, notes=self.notes)
        if not (takes := finder.find(self._samples, self.timeline.running)):
            raise UnsoundError("`episodes` finds no take in it. Check that setting, or `exclude` the recording")
        return takes

    def facts(self, facts: Facts, rows: Sequence[Stream], take: Take | None) -> Facts:
        """`rows` are the take's streams, with a row for each step. Without a take, the recording is one."""
        first, last = self.timeline.extent
        take = take or Take(first, last)
        if isinstance(task := self.settings.task, KeySettings):
            facts = replace(facts, tasks=self._tasks(task.source, rows), task_from=f"'{task.source}'")
        if self.settings.success:
            facts = replace(facts, success=self._success(take))
        return replace(facts, attributes=facts.attributes | self._attributes(take))

    def _tasks(self, text: str, rows: Sequence[Stream]) -> tuple[tuple[str, int], ...]:
        if not (stream := self._stream(text)):
            if isinstance(noted := self.noted.get(text.lower()), str) and noted.strip():
                return task_runs([noted])
            raise missing("task.from", text, self.streams)
        if stream.form != "text":
            raise BadEpisodeError(f"`task.from` names '{text}', which holds numbers. Name a key that holds texts")
        own = (
            next((other for other in rows if other.key == stream.key), None)
            if stream.role or stream.rows > 1
            else stream
        )
        if not (own and (runs := task_runs(self.reader.values(own, range(own.rows))))):
            raise UnsoundError(f"'{text}' gives it no task. Send one before the take ends, or `exclude` it")
        return runs

    def _success(self, take: Take) -> bool | None:
        settings = self.settings.success
        assert settings
        if self._stream(text := settings.source):
            return results.success_in(self._samples("success.from", text), take, settings)
        if (noted := self.noted.get(text.lower())) is not None:
            return results.verdict(noted, settings)
        # A topic that was never sent is not in the bag.
        keys = [stream.key for stream in self.streams]
        if not any(stream.role for stream in self.streams) or difflib.get_close_matches(text, keys, cutoff=0.8):
            raise missing("success.from", text, self.streams)
        return None

    def _attributes(self, take: Take) -> Attributes:
        """Of the texts and on/off topics that the settings name."""
        names = {name: name for name in (*self.settings.where, *self.settings.share_attributes)}
        names |= {name.rpartition(".")[2]: key for key, name in self.settings.rename.items()}
        values = {}
        for name, key in names.items():
            stream = self._stream(key)
            if (
                stream
                and stream.role
                and stream.dtype in ("object", "bool")
                and len(stream.shape) < 2
                and stream.form != "encoded"
            ):
                values[name.lower()] = results.value_in(self._samples("where", key), take)
        return scalars(values)
