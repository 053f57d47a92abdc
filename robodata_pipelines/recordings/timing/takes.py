"""Cuts the tracks of a long recording down to one take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import arms
from robodata_pipelines.recordings.model import Initial, Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.timing.tracks import Kind, Track


@dataclass(frozen=True)
class Take:
    """From `start` to just before `stop`. `following` is when the next one starts."""

    start: int
    stop: int
    following: float = math.inf
    problem: str = ""


@dataclass
class TakeTracks:
    """`silent` are the tracks that have no sample between `start` and `stop`, each with what holds all that time."""

    reader: StreamReader
    start: int
    stop: int
    following: float
    tracks: list[Track] = field(default_factory=list)
    silent: list[Track] = field(default_factory=list)

    def cut(self, whole: Sequence[Track]) -> None:
        spans = {track: self._rows(track) for track in whole}
        shared = [(track.stream, rows) for track, rows in spans.items() if rows and not _is_sparse(track)]
        for track, rows in spans.items():
            first_rows = tuple(max(0, row - rows.start) for row in track.first_rows)
            initial = track.initial if any(first_rows) else self._initial(track, rows)
            if not rows:
                self.silent.append(replace(track, initial=initial))
                continue
            stream = self.reader.part(track.stream, rows, [] if track.kind is Kind.EVENT else shared)
            by_joint = {joint: times[self._around(track, times, True)] for joint, times in track.by_joint.items()}
            part = slice(rows.start, rows.stop)
            stamps = None if track.stamps is None else track.stamps[part]
            read = partial(self.reader.values, track.stream, rows)
            self.tracks.append(
                replace(
                    track,
                    stream=stream,
                    times=track.times[part],
                    read=read,
                    by_joint=by_joint,
                    stamps=stamps,
                    initial=initial,
                    first_rows=first_rows if any(first_rows) else (),
                )
            )

    def _around(self, track: Track, times: Array, keeps_stale: bool = False) -> slice:
        """With the samples just before and after, which show that the stream runs throughout."""
        first, stop = int(np.searchsorted(times, self.start, "right")), int(np.searchsorted(times, self.stop))
        limit = track.longest_silence(times)
        first -= first > 0 and (keeps_stale or self.start - times[first - 1] <= limit)
        stop += first < stop < len(times) and times[stop] - times[stop - 1] <= limit
        return slice(int(first), max(int(stop), keeps_stale))

    def _rows(self, track: Track) -> range:
        if track.kind is Kind.EVENT:
            return range(*np.searchsorted(track.times, (self.start, int(min(self.following, 2**62)))).tolist())
        if _is_sparse(track):
            return range(*np.searchsorted(track.times, (self.start, self.stop)).tolist())
        around = self._around(track, track.times)
        return range(around.start, around.stop)

    def _initial(self, track: Track, rows: range) -> Initial | None:
        """What was sent before the take still holds. But an arm with steady commands waits for its next one."""
        before = int(np.searchsorted(track.times, self.start, "right")) - 1
        is_steady_arm = track.kind is Kind.COMMAND and track.is_frequent and not arms.is_gripper(track.stream)
        if track.kind in (Kind.SENSOR, Kind.EVENT) or before < 0 or (is_steady_arm and rows):
            return track.initial
        return Initial(tuple(self.reader.values(track.stream, range(before, before + 1)).ravel().tolist()))


def _is_sparse(track: Track) -> bool:
    """Whether its samples may lie far from a take, which then need not read them."""
    return track.kind is Kind.EVENT or (track.kind is not Kind.SENSOR and not (track.is_frequent or track.by_joint))


def recorded_part(stream: Stream, times: Array, start: int, stop: int) -> Stream:
    """Its samples from `start` to just before `stop`."""
    first, last = np.searchsorted(times, (start, stop)).tolist()
    return replace(stream, start=stream.start + first, rows=last - first)
