"""Decides whether an episode is paired by time, and gathers what that takes from its streams and the settings."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, suggest
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import arms, roles
from robodata_pipelines.recordings.formats.container import Times
from robodata_pipelines.recordings.kinds import apparent_kind, holds_pictures, is_required
from robodata_pipelines.recordings.lengths import align, not_per_step
from robodata_pipelines.recordings.model import DROPPED, Initial, Omission, Stream, UnsoundError
from robodata_pipelines.recordings.row_map import Follow, follow_of
from robodata_pipelines.recordings.signals import is_small
from robodata_pipelines.recordings.slices import parse_slice
from robodata_pipelines.recordings.streams import StreamReader, stream_for
from robodata_pipelines.recordings.timing import initial
from robodata_pipelines.recordings.timing.clocks import ClockFinder, TimeFiles, entry_for, in_nanoseconds, is_clock
from robodata_pipelines.recordings.timing.pairing import pair, ticking
from robodata_pipelines.recordings.timing.takes import Take, TakeTracks, recorded_part
from robodata_pipelines.recordings.timing.tracks import LEAST_MAX_AGE, SECOND, Kind, Track, in_order, period_of
from robodata_pipelines.remarks import Remark, about, notice, warning
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import AlignSettings

_A_CLOCK = Omission("it is a clock, by which the streams are paired", is_expected=True)
UNASKED = Omission("it is no known sensor or command. `rename` or `features` takes it in", is_expected=True)
_LABEL = re.compile(r"task|stage|phase|label|mode(?!l)|skill", re.IGNORECASE)
_STATE, _ACTION = "observation.state", "action"


def named_keys(settings: DatasetSettings) -> dict[str, str]:
    """The keys that the settings make features of, each with that feature. The action counts before any other."""
    named = {key: name for key, name in settings.rename.items() if name not in settings.drop}
    for name, feature in settings.features.items():
        for key in (form for text in feature.sources for form in (text, parse_slice(text).key)):
            named[key] = name if name == _ACTION else named.get(key, name)
    return named


@dataclass(frozen=True)
class Paired:
    """An episode's streams, now of one length."""

    streams: list[Stream]
    left_out: dict[str, Omission]
    remarks: list[Remark]
    first_row: int


@dataclass
class EpisodeTiming:
    """For one recording. `left_out` and `remarks` are what holds for all its episodes."""

    streams: Sequence[Stream]
    reader: StreamReader
    settings: DatasetSettings
    time_files: TimeFiles
    is_timed: bool
    fps: Fraction | None
    left_out: dict[str, Omission] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)
    measured: list[Stream] = field(default_factory=list)
    """With their timing, also if they cannot be paired."""

    @cached_property
    def _named(self) -> dict[str, str]:
        entries = named_keys(self.settings)
        matches = {stream.key: entry_for(stream, entries) for stream in self.streams}
        return {key: entries[entry] for key, entry in matches.items() if entry is not None}

    @cached_property
    def _initials(self) -> dict[str, Initial]:
        values = getattr(self.settings.align, "initial", {})
        return {entry: initial.given(value, self.streams) for entry, value in values.items() if self._is_meant(entry)}

    def _is_meant(self, entry: str) -> bool:
        """An entry for many datasets may be about a robot that this one is not."""
        is_there = any(self._entry(stream, [entry]) for stream in self.streams)
        return is_there or not self.settings.inherited("align", "initial", entry)

    @cached_property
    def _sources(self) -> set[str]:
        """The keys that `align.initial` takes values from."""
        return {given.stream.key for given in self._initials.values() if given.stream}

    @cached_property
    def _read(self) -> set[str]:
        """Those that `episodes`, `task` and `success` read."""
        streams = (stream_for(text, self.streams, self.settings.rename) for text in self.settings.read_keys)
        return {stream.key for stream in streams if stream}

    @cached_property
    def only_read(self) -> set[str]:
        """Those of them that become no feature."""
        streams = [stream for stream in self.streams if stream.key in self._read and stream.key not in self._required]
        return {stream.key for stream in streams if stream.role.startswith("other") or math.prod(stream.shape) == 1}

    @cached_property
    def _wanted(self) -> list[Stream]:
        dropped, named = dict.fromkeys(self.settings.drop), self._named.keys() | self._sources | self._read
        return [stream for stream in self.streams if stream.key in named or self._entry(stream, dropped) is None]

    @cached_property
    def _evident(self) -> dict[str, list[Stream]]:
        """By feature: the topics that the rules make it of."""
        return {name: arms.evident_topics(name, self._wanted) for name in (_STATE, _ACTION)}

    @cached_property
    def _grippers(self) -> set[str]:
        """The commands that only the rules add to an arm's."""
        added = {stream.key for stream in self._evident[_ACTION]} - self._named.keys()
        return added - {stream.key for stream in arms.arm_topics(_ACTION, self._wanted)}

    @cached_property
    def _required(self) -> set[str]:
        """What a policy may learn from. The episode lasts while all of these run."""
        keys, wanted = {*self._named, *self._sources}, {stream.key for stream in self._wanted}
        keys |= {stream.key for streams in self._evident.values() for stream in streams} - self._grippers
        keys |= {stream.key for stream in self._wanted if stream.role == "camera" and stream.twin_of not in wanted}
        arrays = (stream for stream in self._wanted if not stream.role and stream.rows > 1)
        return keys | {stream.key for stream in arrays if is_required(stream) and not is_clock(stream)}

    @cached_property
    def _fits_by_row(self) -> bool:
        """Whether only the clocks can speak for pairing by time."""
        if self.is_timed or self.settings.pairs_by_time is not None:
            return False
        try:
            tolerance = self.settings.length_tolerance
            static = not_per_step([self._wanted], tolerance).keys()
            align(self._wanted, static - self._named.keys(), tolerance, self._required)
        except BadEpisodeError:
            return False
        return True

    @cached_property
    def applies(self) -> bool:
        """Unless the settings say, arrays are paired by time where their lengths or their clocks disagree."""
        if self.is_timed or self.settings.pairs_by_time is not None or not self._has_clocks:
            return self.is_timed or bool(self.settings.pairs_by_time)
        if not self._fits_by_row:
            return True
        clocks = {stream: times for stream, times in self._by_clock.items() if stream.key in self._required}
        lengths = {stream.rows for stream in clocks}
        events = (stream for stream in self._by_clock if self._kind(stream) is Kind.EVENT or stream.key in self._read)
        if lengths and any(not min(lengths) - 1 <= stream.rows <= max(lengths) + 1 for stream in events):
            return True
        # Clocks that share no moment count from other starts, and say nothing of how equally many rows pair up.
        overlap = clocks and max(times[0] for times in clocks.values()) <= min(times[-1] for times in clocks.values())
        return self._drift > 0 and (bool(overlap) or len(lengths) > 1)

    @property
    def _has_clocks(self) -> bool:
        return any(self.time_files.values()) or sum(map(is_clock, self.streams)) > 1

    @cached_property
    def _by_clock(self) -> dict[Stream, Array]:
        """The times of the streams, as far as they are evident. For an episode that fits by row."""
        with suppress(BadEpisodeError):
            apart = replace(self, left_out={}, remarks=[])
            return {track.stream: track.times for track in apart._of_arrays(insists=False)}
        return {}

    @cached_property
    def _drift(self) -> float:
        """The seconds by which the clocks differ in a tenth of the rows, if that is more than a step and a half."""
        clocks = [times for stream, times in self._by_clock.items() if stream.key in self._required]
        rows = min(map(len, clocks), default=0)
        apart = float(np.quantile(np.ptp([times[:rows] for times in clocks], axis=0), 0.9)) if rows else 0
        return apart / SECOND if rows and apart > 1.5 * max(map(period_of, clocks)) else 0

    def remarks_if_by_row(self, source: str) -> Iterator[Remark]:
        """For an episode that is paired by row although it has clocks."""
        if self.settings.pairs_by_time is not None or not self._has_clocks:
            return
        if self._drift:
            text = "Its clocks share no moment, so it is paired by row. To pair it by time, set `align.offsets`."
            yield replace(warning("clocks_disagree", text, [source]), detail=f"by {self._drift:.2f} s")
        steps = [stream.rows for stream in self._by_clock if stream.key in self._required]
        for stream in (stream for stream in self._by_clock if steps and stream.rows > max(steps) + 1):
            yield about(stream.key, notice("own_clock", "has a clock of its own. `align: true` pairs it by time."))

    @cached_property
    def _tracks(self) -> list[Track]:
        self._check_entries()
        self.left_out |= {stream.key: DROPPED for stream in self.streams if stream not in self._wanted}
        tracks = self._with_own_states([*self._of_topics(), *self._of_arrays()])
        if all(track.stream.key in self.only_read for track in tracks):
            known = [key for key, why in self.left_out.items() if why is UNASKED]
            choice = f"Choose among its fields with `features`. {suggest('', known).rstrip('.')}"
            remedy = choice if known else "Check the recording"
            raise BadEpisodeError(f"it holds no joints, pictures or other streams with times. {remedy}")
        origin = min(track.start for track in tracks)
        self.measured = [replace(track.stream, timing=ticking(track, origin)) for track in tracks]
        return tracks

    @cached_property
    def _needed(self) -> list[Track]:
        tracks = [track for track in self._tracks if track.stream.key not in self.only_read]
        return [track for track in tracks if track.stream.key in self._required] or tracks

    @cached_property
    def extent(self) -> tuple[int, int]:
        return min(track.start for track in self._tracks), max(int(track.times[-1]) for track in self._needed) + 1

    def times_of(self, stream: Stream) -> Array:
        """As they were logged, and moved by the stream's own offset."""
        if stream.role:
            logged = self.reader.container(stream.file).times(stream.path).logged
            return np.asarray(in_order(stream.key, logged) + round(self._option("offsets", stream, 0) * SECOND))
        if track := next((track for track in self._tracks if track.stream.key == stream.key), None):
            return track.times
        if stream.rows == 1:
            return np.array(self.extent[:1])
        raise BadEpisodeError(f"'{stream.key}' has no clock with its {stream.rows} rows. Name one with `align.clocks`")

    def running(self) -> list[Array]:
        """Either arm may rest while the other is commanded."""
        steady = [track for track in self._needed if track.is_frequent and not track.initial]
        commands = [track.times for track in steady if track.kind is Kind.COMMAND]
        sensors = [track.times for track in steady if track.kind is Kind.SENSOR]
        return [*sensors, *([np.sort(np.concatenate(commands))] if commands else [])]

    def recorded(self, stream: Stream, take: Take | None) -> Stream:
        """Its samples within a take, which no offset moves."""
        if not take:
            return stream
        shifts = [round(self._option("offsets", each, 0) * SECOND) for each in (stream, *self._cutting)]
        moved = shifts[0] - sum(shifts[1:2])
        return recorded_part(stream, self.times_of(stream), take.start + moved, take.stop + moved)

    @cached_property
    def _cutting(self) -> list[Stream]:
        keys = self.settings.events.keys.values() if self.settings.events else ()
        return [stream for key in keys if (stream := stream_for(key, self.streams, self.settings.rename))]

    def paired(self, source: str, take: Take | None) -> Paired:
        tracks = [
            track for track in self._tracks if track.stream.key not in self.only_read or track.stream.form == "text"
        ]
        required, silent = {track.stream.key for track in self._needed}, list[Track]()
        if take:
            part = TakeTracks(self.reader, take.start, take.stop, take.following)
            part.cut(tracks)
            tracks, silent = part.tracks, part.silent
        for track in (track for track in silent if track.stream.key in required and not track.initial):
            raise UnsoundError(f"'{track.stream.key}' is silent throughout. Record it again, or `exclude` it")
        if not any(track.stream.key in required for track in tracks):
            raise UnsoundError("nothing was recorded in it. `exclude` it")
        bounds = (take.start, take.stop) if take else None
        streams, left_out, remarks, first_row = pair(
            tracks, required, self._grippers - required, self.settings.resample or self.fps, source, bounds
        )
        for track in silent:
            key = track.stream.key
            if track.initial or key in self._grippers:
                stream = initial.throughout(track.stream, streams[0].rows, track.initial or Initial((0,)))
                fault = "" if track.initial else initial.lacking(key, f"'{key}' has no message until the take ends")
                streams.append(replace(initial.with_paired_source(stream, streams), fault=fault))
            else:
                left_out[key] = Omission("it is silent throughout some episodes")
        order = {stream.key: place for place, stream in enumerate(self.streams)}
        streams.sort(key=lambda stream: order[stream.key])
        return Paired(streams, self.left_out | left_out, self.remarks + remarks, first_row)

    def span_of(self, signals: Sequence[Sequence[Stream]], take: Take | None, first_row: int) -> tuple[float, float]:
        """As `Facts` has it. An episode lasts as long as its take or its `signals`, which no setting moves."""
        keys = {stream.key for group in signals for stream in group}
        tracks = [track for track in self._tracks if track.stream.key in keys] or self._needed
        start = min(first_row, take.start if take else min(track.start for track in tracks))
        stop = take.stop if take else max(int(track.times[-1]) for track in tracks)
        return (first_row - start) / SECOND, (stop - start) / SECOND

    def _with_own_states(self, tracks: list[Track]) -> list[Track]:
        """Until a gripper gets its first command, it stays where it is."""
        states = {track.stream.key: track for track in tracks if track.is_signal and track.kind is Kind.SENSOR}
        for place, track in enumerate(tracks):
            is_gripper = arms.is_gripper(track.stream)
            if track.kind is Kind.COMMAND and track.is_signal and not track.initial and (is_gripper or track.by_joint):
                own = initial.own_state(track.stream, [state.stream for state in states.values()])
                if own and own.stream and initial.measures_alike(track, states[own.stream.key], own.places):
                    tracks[place] = replace(track, initial=own) if is_gripper else track
                elif own:
                    tracks[place] = replace(track, stream=replace(track.stream, is_unlike_state=True))
        return tracks

    def _check_entries(self) -> None:
        """An offset under a mistyped key would be lost without a word. A topic with an `initial` may be silent."""
        timed = [stream for stream in self.streams if stream.role or not is_clock(stream) or stream.key in self._named]
        for setting in (setting for setting in AlignSettings.model_fields if setting != "initial"):
            for pattern in getattr(self.settings.align, setting, {}):
                is_used = any(self._entry(stream, [pattern]) is not None for stream in timed)
                if not is_used and pattern != "*" and not self.settings.inherited("align", setting, pattern):
                    hint = suggest(pattern, [stream.key for stream in timed]).rstrip(".")
                    is_there = any(stream.key == pattern for stream in self.streams)
                    why = "is a clock, not a stream" if is_there else "it lacks"
                    raise BadEpisodeError(f"`align.{setting}` names '{pattern}', which {why}. {hint}")

    def _entry(self, stream: Stream, entries: Iterable[str]) -> str | None:
        """By its key, or else by the name that `rename` gives it."""
        if (entry := entry_for(stream, entries)) is not None and "*" not in entry:
            return entry
        name = self.settings.rename.get(entry_for(stream, self.settings.rename) or "", "")
        is_anothers = any(entry_for(other, [name]) for other in self.streams)
        return name if name in entries and not is_anothers else entry

    def _option(self, setting: str, stream: Stream, default: Any = None) -> Any:
        entries = getattr(self.settings.align, setting, {})
        return default if (entry := self._entry(stream, entries)) is None else entries[entry]

    def _of_topics(self) -> Iterator[Track]:
        for topic in (stream for stream in self._wanted if stream.role):
            if topic.role.startswith("other") and topic.key not in {*self._required, *self._grippers, *self._read}:
                self.left_out[topic.key] = UNASKED
                continue
            stream, topic_times, first_rows = self._with_early_commands(topic)
            is_stamped = self._option("time", stream) == "header"
            if is_stamped and not topic_times.stamped.all():
                text = "lacks header stamps, so its log time is used."
                self.remarks.append(about(stream.key, notice("log_time", text)))
            clock = attrgetter("stamped" if is_stamped and topic_times.stamped.all() else "logged")
            by_joint = {joint: clock(times) for joint, times in topic_times.by_joint.items()}
            stamps = topic_times.stamped if topic_times.stamped.all() and not is_stamped else None
            for track in self._track(stream, clock(topic_times), by_joint):
                yield replace(track, stamps=stamps, first_rows=first_rows)
        unasked = {key.rpartition("/")[0] for key, why in self.left_out.items() if why is UNASKED}
        unasked -= {stream.key.rpartition("/")[0] for stream in self._wanted if stream.key not in self.left_out}
        text = "has fields that become features only if `rename` or `features` names them."
        remark = notice("unusual_topic", f"{text} `robodata inspect` lists them.")
        outermost = sorted(key for key in unasked if key.rpartition("/")[0] not in unasked)
        self.remarks += [about(key, remark) for key in outermost]

    def _with_early_commands(self, stream: Stream) -> tuple[Stream, Times, tuple[int, ...]]:
        """A gripper that shares its arm's topic may get its first command long after the arm."""
        times_of = self.reader.container(stream.file).times
        times = times_of(stream.path)
        whole = times_of(times.whole or stream.path)
        if self._kind(stream) is not Kind.COMMAND or times.logged[0] - whole.logged[0] <= LEAST_MAX_AGE:
            return stream, times, ()
        first_rows = np.searchsorted(whole.logged, [joint.logged[0] for joint in whole.by_joint.values()])
        return replace(stream, path=times.whole, rows=len(whole.logged)), whole, tuple(first_rows.tolist())

    def _of_arrays(self, insists: bool = True) -> Iterator[Track]:
        options = self.settings.align or AlignSettings()
        finder, clocks = ClockFinder(self.streams, self.reader, options, self.time_files), {}
        for stream in (stream for stream in self._wanted if not stream.role):
            # An episode that fits by row has the features of those that are paired so.
            if stream.key in finder.keys and stream.key not in self._named and not (insists and self._fits_by_row):
                self.left_out[stream.key] = _A_CLOCK
                continue
            try:
                if not stream.rows:
                    raise BadEpisodeError(f"'{stream.key}' has no rows. Record it again, or `drop` it")
                clocks[stream] = clock = finder.of(stream, self._likely_owners(stream))
                if stream.key in self._required and finder.borrowed(stream, clock):
                    remedy = "If that is wrong, set `align.clocks`."
                    text = f"has no clock of its own, so it follows '{clock.name}'. {remedy}"
                    self.remarks.append(about(stream.key, warning("borrowed_clock", text)))
            except BadEpisodeError as error:
                if insists and (stream.key in self._required or (is_required(stream) and not stream.rows)):
                    raise
                self.left_out[stream.key] = Omission(str(error).partition(". ")[0].replace(f"'{stream.key}'", "it", 1))
        leading = [stream for stream in clocks if apparent_kind(stream) == "camera"]
        leading = leading or [stream for stream in clocks if stream.key in self._required]
        for stream, times in in_nanoseconds(clocks, leading, options, self.fps or self.settings.resample).items():
            yield from self._track(stream, times, {})

    def _likely_owners(self, stream: Stream) -> list[Stream]:
        """For numbers that fit several clocks: the signals that they were recorded with, the likeliest first."""
        is_lost_otherwise = stream.key not in self._required and self._kind(stream) is not Kind.SENSOR
        if holds_pictures(stream) or not (self._fits_by_row or is_lost_otherwise):
            return []
        signals = [other for other in self._wanted if other.key in self._required and not holds_pictures(other)]
        signals = [other for other in signals if other.rows == stream.rows and other is not stream]
        is_observed = roles.role(stream.key) == "observation"
        return sorted(signals, key=lambda other: (self._kind(other) is Kind.COMMAND) == is_observed)

    def _kind(self, stream: Stream) -> Kind:
        feature = self._named.get(stream.key, "")
        is_action = "action" in (roles.role(stream.key), roles.true_role(stream.key))
        is_command = stream.role.endswith("command") if stream.role else is_action
        if feature == _ACTION or (is_command and apparent_kind(stream) == "numeric" and not is_clock(stream)):
            return Kind.COMMAND
        follow = Follow.SAMPLE if holds_pictures(stream) else follow_of(feature, stream.key, stream.dtype, stream.shape)
        if follow in (Follow.SUM, Follow.FLAG):
            return Kind.EVENT
        is_numbered_label = _LABEL.search(f"{feature} {stream.key}") and stream.dtype.startswith(("int", "uint"))
        is_held = follow not in (Follow.SAMPLE, Follow.LAST) or is_numbered_label or self._entry(stream, self._initials)
        return Kind.HELD if is_held and not holds_pictures(stream) else Kind.SENSOR

    def _initial(self, stream: Stream, kind: Kind) -> Initial | None:
        if kind is not Kind.SENSOR and (entry := self._entry(stream, self._initials)):
            return initial.fitted(self._initials[entry], stream)
        return Initial(("",)) if stream.form == "text" else Initial((0.0,)) if kind is Kind.EVENT else None

    def _track(self, stream: Stream, times: Array, by_joint: Mapping[str, Array]) -> Iterator[Track]:
        offset = round(self._option("offsets", stream, 0) * SECOND)
        try:
            times = in_order(stream.key, times) + offset
            by_joint = {joint: in_order(stream.key, joint_clock) + offset for joint, joint_clock in by_joint.items()}
        except BadEpisodeError:
            if stream.key in self._required:
                raise
            self.left_out[stream.key] = Omission("its clock steps back")
            return
        kind, max_age = self._kind(stream), self._option("max_age", stream)
        method = self._option("method", stream, "previous") if kind in (Kind.SENSOR, Kind.COMMAND) else "previous"
        quaternions = self.reader.quaternions(stream) if method == "linear" and not holds_pictures(stream) else ()
        read = partial(self.reader.values, stream, range(stream.rows))
        track = Track(stream, times, read, kind, method, max_age, by_joint, quaternions)
        yield replace(track, initial=self._initial(stream, kind), is_signal=self._is_signal(stream))

    def _is_signal(self, stream: Stream) -> bool:
        if not is_small(stream) or stream.key not in {*self._required, *self._grippers}:
            return False
        is_evident = any(stream.key == other.key for streams in self._evident.values() for other in streams)
        return is_evident or roles.is_signal(stream.key) or self._named.get(stream.key) in (_STATE, _ACTION)
