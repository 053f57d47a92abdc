"""The times of streams that have a row for each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.kinds import is_required
from robodata_pipelines.recordings.lengths import not_per_step, step_count
from robodata_pipelines.recordings.model import DROPPED, NOT_PER_STEP, Omission, Stream
from robodata_pipelines.recordings.row_map import Follow, RowMap, follow_of
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.timing.clocks import Clock, entry_for, in_nanoseconds, is_clock
from robodata_pipelines.recordings.timing.takes import Take
from robodata_pipelines.recordings.timing.tracks import SECOND, in_order
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import AlignSettings


@dataclass
class ByRow:
    """Rows lie 1/fps apart. Only gaps need a recorded clock."""

    streams: Sequence[Stream]
    reader: StreamReader
    settings: DatasetSettings
    fps: Fraction | None

    @cached_property
    def steps(self) -> int:
        return step_count(self.streams)

    @cached_property
    def _times(self) -> Array:
        if not (self.settings.events and self.settings.events.gap_seconds):
            # Only `inspect` gets by without a rate.
            return np.asarray(np.rint(np.arange(self.steps) * float(SECOND / (self.fps or 30))), np.int64)
        if not (clocks := [stream for stream in self.streams if is_clock(stream) and stream.rows >= self.steps]):
            raise BadEpisodeError("`episodes.gap_seconds` needs a clock, such as an array `timestamp`. Cut it by a key")
        clock = Clock(clocks[0].key, self.reader.values(clocks[0], range(self.steps)).ravel())
        options = self.settings.align or AlignSettings()
        return in_order(clock.name, in_nanoseconds({clocks[0]: clock}, clocks[:1], options, self.fps)[clocks[0]])

    @property
    def extent(self) -> tuple[int, int]:
        return (int(self._times[0]), int(self._times[-1]) + 1) if self.steps else (0, 0)

    def _fits(self, stream: Stream) -> bool:
        return abs(stream.rows - self.steps) <= max(1, self.settings.length_tolerance)

    def _misfit(self, stream: Stream) -> str:
        return f"'{stream.key}' has {stream.rows} rows and no clock, where the recording has {self.steps} steps"

    def times_of(self, stream: Stream) -> Array:
        if stream.rows == 1:
            return self._times[:1]
        if not self._fits(stream):
            raise BadEpisodeError(f"{self._misfit(stream)}. Give it a row for each step, or a clock")
        return self._times[: stream.rows]

    def running(self) -> list[Array]:
        return [self._times]

    def rows_of(self, take: Take) -> tuple[range, int]:
        """Its own, and the first of the next take."""
        start, stop, following = np.searchsorted(self._times, (take.start, take.stop, int(min(take.following, 2**62))))
        return range(start, stop), int(following)

    def take_of(self, rows: range) -> Take:
        stop = int(self._times[rows.stop]) if rows.stop < self.steps else self.extent[1]
        return Take(int(self._times[rows.start]), stop, stop)

    def left_out(self) -> dict[str, Omission]:
        """The streams that cannot be cut into takes. Raises if a policy would learn from one."""
        static, left_out = not_per_step([self.streams], self.settings.length_tolerance), {}
        for stream in (stream for stream in self.streams if not self._fits(stream)):
            if entry_for(stream, self.settings.drop) is not None:
                left_out[stream.key] = DROPPED
            elif is_required(stream) and stream.key not in static:
                raise BadEpisodeError(f"{self._misfit(stream)}. Record it again, or `drop` it")
            else:
                left_out[stream.key] = static.get(stream.key, NOT_PER_STEP)
        return left_out

    def streams_of(self, take: Take) -> Iterator[Stream]:
        """A reward or a flag that comes before the next take is still this one's."""
        rows, following = self.rows_of(take)
        for stream in filter(self._fits, self.streams):
            own = range(rows.start, min(rows.stop, stream.rows))
            name = self.settings.rename.get(stream.key, "")
            follow = follow_of(name, stream.key, stream.dtype, stream.shape) if stream.form == "array" else None
            if follow in (Follow.SUM, Follow.FLAG) and own.stop < (stop := min(following, stream.rows)):
                part = self.reader.part(stream, range(own.start, stop))
                yield replace(part, rows=len(own), samples=part.rows, row_map=RowMap.of(np.arange(len(own))))
            else:
                yield self.reader.part(stream, own)
