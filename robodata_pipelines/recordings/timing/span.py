"""When an episode starts and ends. It refuses one that a stream's silence would make wrong."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings import arms
from robodata_pipelines.recordings.kinds import holds_pictures
from robodata_pipelines.recordings.model import Initial, UnsoundError
from robodata_pipelines.recordings.signals import moving_joints
from robodata_pipelines.recordings.timing import initial
from robodata_pipelines.recordings.timing.tracks import LEAST_MAX_AGE, SECOND, Kind, Track, period_of
from robodata_pipelines.remarks import Remark, about, warning

_MOTION, _ASTRAY = 0.1, 0.25
"""Shares of a joint's range: how far it has to go to count as moving, and as having left its command."""
_END_MARGIN = 1000
"""More than the slack with which a row takes a sample."""
_SETTLING = 3 * SECOND // 10


@dataclass
class Span:
    """From when every `needed` stream has a value until the first one ends."""

    needed: Sequence[Track]
    source: str
    bounds: tuple[int, int] | None = None
    """For a take of a long recording: its start, and the first time after it."""
    start: int = 0
    end: int = 0
    initials: dict[str, Initial] = field(default_factory=dict)
    """For the commands that begin late, and stand for their own state until then."""
    remarks: list[Remark] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._timed = [track for track in self.needed if track.kind is not Kind.EVENT] or list(self.needed)
        self._states = [track for track in self._timed if track.is_signal and track.kind is Kind.SENSOR]
        may_start = [track for track in self._timed if not track.initial or track.first_rows]
        firm = self._without_late_commands(may_start or self._timed)
        begun = max([*(track.start for track in firm), *(self.bounds or ())[:1]])
        soon = [track for track in self._timed if track.is_frequent and track.start - begun <= LEAST_MAX_AGE]
        late, ends = max([*firm, *soon], key=lambda track: track.start), self._ends()
        early, self._latest = min(ends, key=ends.__getitem__), max(int(track.times[-1]) for track in self._timed)
        self._earliest = min(track.start for track in self._timed)
        if self.bounds:
            self._earliest, self._latest = self.bounds[0], self.bounds[1] - _END_MARGIN
        self.start, self.end = max(late.start, self._earliest), int(min(ends[early], self._latest))
        if self.end < self.start:
            gap = f"'{late.stream.key}' begins {(self.start - self.end) / SECOND:,.4g} s after '{early.stream.key}'"
            remedy = "If their clocks differ, set `align.offsets` or `align.time`; else `drop` one"
            raise BadEpisodeError(f"{gap} has ended, so they have no moment in common. {remedy}")
        for track in self.needed:
            if fault := unfit_method(track):
                raise BadEpisodeError(fault)
            if fault := silence(track, self.start, self.end) or self.left_command(track):
                raise UnsoundError(fault)
        self._check_ends(late, early)

    def _moves(self, start: float, stop: float, tracks: Sequence[Track]) -> bool | None:
        """None if no signal can tell."""
        verdicts = []
        for track in (track for track in tracks if track.start < stop and track.times[-1] > start):
            first, last = np.searchsorted(track.times, (start, stop), "right")
            for joint in moving_joints(track.values, SECOND / (period_of(track.times) or SECOND)):
                verdicts.append(np.ptp(joint[max(first - 1, 0) : last]) > _MOTION * np.ptp(joint))
        return any(verdicts) if verdicts else None

    def _own_state(self, command: Track) -> tuple[Track, tuple[int, ...]] | None:
        by_key = {track.stream.key: track for track in self._states}
        if found := arms.own_state(command.stream, [track.stream for track in self._states]):
            return by_key[found[0].key], found[1]
        side, shape = arms.side_of(command.stream.key), command.stream.shape
        alike = [state for key, state in by_key.items() if arms.side_of(key) == side and state.stream.shape == shape]
        return (alike[0], tuple(range(alike[0].values.shape[1]))) if len(alike) == 1 else None

    def _without_late_commands(self, tracks: list[Track]) -> list[Track]:
        """The episode may start with the first steady command. No other may cut off what the robot does before it."""
        sensors = [track.start for track in tracks if track.kind is Kind.SENSOR] + [*(self.bounds or ())[:1]]
        steady = [track for track in tracks if track.kind is Kind.COMMAND and track.is_frequent]
        first = min((int(track.times[0]) for track in steady if not arms.is_gripper(track.stream)), default=None)
        begun, firm = max([*sensors, *([] if first is None else [first])], default=None), []
        for track in tracks:
            if (
                begun is None
                or track.start - begun <= LEAST_MAX_AGE
                or not self._moves(begun, track.start, self._states)
            ):
                firm.append(track)
            elif not track.initial:
                self.initials[track.stream.key] = own = self._initial_state(track, begun)
                firm += [replace(track, initial=own)] * bool(track.times[0] - begun <= LEAST_MAX_AGE)
        return firm

    def _initial_state(self, track: Track, begun: int) -> Initial:
        own = self._own_state(track) if track.kind is Kind.COMMAND and track.stream.names else None
        if not own or not initial.measures_alike(track, *own):
            cause = f"the first message of {_name_at(track, 0)} comes {(track.start - begun) / SECOND:,.2f} s in"
            raise UnsoundError(initial.lacking(track.stream.key, f"{cause}, and the robot moves before that"))
        return Initial(stream=own[0].stream, places=own[1])

    def _ends(self) -> Mapping[Track, float]:
        """A command that the robot leaves after its last message has ended there."""
        ends, last = {track: track.end for track in self._timed}, max(track.times[-1] for track in self._timed)
        for track in (track for track in self._timed if track.kind is Kind.COMMAND and track.end > last):
            if last - track.times[-1] > track.longest_silence(track.times) and self._leaves(track, -1, last):
                ends[track] = int(track.times[-1])
        return ends

    def _leaves(self, command: Track, sample: int, until: int) -> bool:
        """Whether a joint that has followed the command moves away from it, while that is silent."""
        if not command.is_signal or not command.is_frequent or not (own := self._own_state(command)):
            return False
        state, places = own
        first, last = np.searchsorted(state.times, (command.times[sample], until), "right")
        errors = np.abs(state.values[max(first - 1, 0) : max(last, 1), places] - command.values[sample])
        ranges = np.ptp(state.values[:, places], axis=0)
        is_astray = (errors[0] < _ASTRAY * ranges) & (errors.max(axis=0) - errors[0] > _ASTRAY * ranges)
        return bool((is_astray & (ranges > _MOTION * np.median(ranges)) & (np.ptp(command.values, axis=0) > 0)).any())

    def left_command(self, track: Track) -> str:
        """The fault, if a command is silent within the episode while something else moves the robot."""
        times = track.times
        is_silent = (np.diff(times) > track.longest_silence(times)) & (times[1:] > self.start) & (times[:-1] < self.end)
        for sample in np.flatnonzero(is_silent).tolist() if track.kind is Kind.COMMAND else ():
            if self._leaves(track, sample, times[sample + 1]):
                gap, into = (times[sample + 1] - times[sample]) / SECOND, max(0, times[sample] - self.start) / SECOND
                cause = f"'{track.stream.key}' is silent for {gap:,.2f} s, from {into:.2f} s into the episode"
                return f"{cause}, and the robot moves away from its last command. {_remedy(track)}"
        return ""

    def _check_ends(self, late: Track, early: Track) -> None:
        """A camera that dies halfway would otherwise cut the episode in silence."""
        longest = max(int(track.times[-1] - track.times[0]) for track in self._timed)
        longest = self._latest - self._earliest if self.bounds else longest
        usual, kept = max(SECOND, longest / 10), self.end - self.start
        signals, earliest = [track for track in self._timed if track.is_signal], self._earliest
        lost, moments = self._latest - self.end, f"{(self._latest - earliest) / SECOND:,.1f} s"
        most = longest / 4 if early.kind is Kind.COMMAND else min(usual, 5 * SECOND, longest / 3)
        # One that lasts as long as the others has not died, but lies apart from them.
        if min(lost, longest - (self.end - early.start)) > max(most, early.longest_silence(early.times)):
            goes_on = self._moves(self.end + _SETTLING, self._latest, signals) is not False
            if goes_on or (lost > kept and self._moves(self.end - _SETTLING, self.end, signals)):
                cause = f"{_name_at(early, -1)} stops after {(self.end - earliest) / SECOND:,.1f} s of {moments}"
                remedy = f"Record it again, `exclude` it, or end the episode there with {early.allowing}"
                raise UnsoundError(f"{cause}, before the robot does. {remedy}")
        missed = self.start - earliest
        is_most = late.kind is Kind.SENSOR and missed > max(kept, late.longest_silence(late.times))
        if is_most and self._moves(earliest, self.start, signals) is not False:
            cause = f"{_name_at(late, 0)} begins after {missed / SECOND:,.1f} s of {moments}"
            remedy = f"Record it again, `exclude` it, or start the episode there with {late.allowing}"
            raise UnsoundError(f"{cause}, and the robot moves before that. {remedy}")
        self.remarks += self._warnings(late, early, missed, lost, usual)

    def _warnings(self, late: Track, early: Track, missed: int, lost: int, usual: float) -> Iterator[Remark]:
        for track, kind, text, seconds in (
            (late, "short_overlap", "begins late, and the episode starts with it.", missed),
            (early, "short_overlap", "ends early, and the episode ends with it.", lost),
            *(
                (track, "held_command", "stops early, so its last command is held.", self.end - track.times[-1])
                for track in self._timed
                if track.kind is Kind.COMMAND and track.is_frequent and not track.initial
            ),
        ):
            if seconds > usual:
                remark = about(track.stream.key, warning(kind, text, [self.source]))
                yield replace(remark, detail=f"{seconds / SECOND:,.1f} s")


def _name_at(track: Track, sample: int) -> str:
    """Of the joint that begins last or ends first, if its joints have times of their own."""
    return (min if sample else max)(track.watched, key=lambda name: track.watched[name][sample])


def _remedy(track: Track) -> str:
    stamps = track.stamps
    if stamps is not None and 0 <= np.diff(stamps).min() <= np.diff(stamps).max() <= track.longest_silence(stamps):
        return "Its header stamps have no such gap, so the recorder has stalled. Set `align: {time: header}`"
    return f"Record it again, `exclude` it, or allow that with {track.allowing}"


def unfit_method(track: Track) -> str:
    key, is_picture = track.stream.key, holds_pictures(track.stream)
    if track.method != "linear" or not (is_picture or track.by_joint or not track.stream.dtype.startswith("float")):
        return ""
    what = "pictures" if is_picture else "other joints in each message" if track.by_joint else track.stream.dtype
    return f"'{key}' holds {what}, and so cannot be `linear`. Set `align: {{method: {{{key}: previous}}}}`"


def silence(track: Track, start: int, end: int) -> str:
    """The fault, if a sensor is silent for too long between these times."""
    for name, times in track.watched.items() if track.kind is Kind.SENSOR else ():
        silences = np.where((times[1:] > start) & (times[:-1] < end), np.minimum(times[1:], end) - times[:-1], 0)
        for row in np.flatnonzero(silences > track.longest_silence(times))[:1].tolist():
            gap, into = (times[row + 1] - times[row]) / SECOND, max(0, times[row] - start) / SECOND
            return f"{name} is silent for {gap:,.2f} s, from {into:.2f} s into the episode. {_remedy(track)}"
    return ""
