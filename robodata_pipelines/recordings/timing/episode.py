"""Decides whether an episode is paired by time, and gathers what that takes from its streams and the settings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, suggest
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.kinds import apparent_kind, holds_pictures, is_required
from robodata_pipelines.recordings.lengths import align, not_per_step
from robodata_pipelines.recordings.model import DROPPED, Omission, Stream
from robodata_pipelines.recordings.streams import UNIT_SLACK, StreamReader
from robodata_pipelines.recordings.timing.clocks import ClockFinder, TimeFiles, entry_for, in_nanoseconds, is_clock
from robodata_pipelines.recordings.timing.pairing import SECOND, Track, in_order, pair, period_of
from robodata_pipelines.remarks import Remark, about, notice, warning
from robodata_pipelines.settings.options import AlignSettings, DatasetSettings

_A_CLOCK = Omission("it is a clock, by which the streams are paired", is_expected=True)
_UNASKED = Omission("it is a field of an unusual message. `rename` or `features` takes it in", is_expected=True)
_SAMPLED_ROWS = 200


def named_keys(settings: DatasetSettings) -> dict[str, bool]:
    """The keys that the settings make features of, each with whether that feature is the action."""
    named = {key: name == "action" for key, name in settings.rename.items()}
    for name, feature in settings.features.items():
        for key in (form for text in feature.sources for form in (text, text.rpartition("[")[0].strip()) if form):
            named[key] = named.get(key, False) or name == "action"
    return named


@dataclass
class EpisodeTiming:
    """Pairing fills `left_out` and `remarks`."""

    streams: Sequence[Stream]
    reader: StreamReader
    settings: DatasetSettings
    source: str
    time_files: TimeFiles
    is_timed: bool
    fps: Fraction | None
    left_out: dict[str, Omission] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)

    @cached_property
    def _named(self) -> dict[str, bool]:
        entries = named_keys(self.settings)
        matches = {stream.key: entry_for(stream, entries) for stream in self.streams}
        return {key: entries[entry] for key, entry in matches.items() if entry is not None}

    @cached_property
    def _wanted(self) -> list[Stream]:
        dropped = dict.fromkeys(self.settings.drop)
        return [stream for stream in self.streams if stream.key in self._named or entry_for(stream, dropped) is None]

    @cached_property
    def _required(self) -> set[str]:
        """What a policy may learn from. The episode lasts while all of these run."""
        evident = (key for name in ("observation.state", "action") for key in roles.evident_topics(name, self._wanted))
        keys = {*self._named, *evident, *(stream.key for stream in self._wanted if stream.role == "camera")}
        arrays = (stream for stream in self._wanted if not stream.role and stream.rows > 1)
        return keys | {stream.key for stream in arrays if is_required(stream) and not is_clock(stream)}

    @property
    def applies(self) -> bool:
        """Unless the settings say, arrays are paired by time only where they have clocks and do not fit by row."""
        if self.is_timed or self.settings.align is not None or not self._has_clocks:
            return self.is_timed or bool(self.settings.align)
        try:
            tolerance = self.settings.length_tolerance
            static = not_per_step([self._wanted], tolerance).keys()
            align(self._wanted, static - self._named.keys(), tolerance, self._required)
        except BadEpisodeError:
            return True
        return len({stream.rows for stream in self._by_clock if stream.key in self._required}) > 1 and self._drift > 0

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
        """The seconds by which the clocks usually differ in one row, if that is more than a step and a half."""
        clocks = [times for stream, times in self._by_clock.items() if stream.key in self._required]
        rows = min(map(len, clocks), default=0)
        apart = float(np.median(np.ptp([times[:rows] for times in clocks], axis=0))) if rows else 0
        return apart / SECOND if rows and apart > 1.5 * max(map(period_of, clocks)) else 0

    def remarks_if_by_row(self) -> Iterator[Remark]:
        """For an episode that is paired by row although it has clocks."""
        if self.settings.align is not None or not self._has_clocks:
            return
        if self._drift:
            text = "Its arrays are equally long, so it is paired by row, but its clocks disagree. Set `align: true`."
            yield replace(warning("clocks_disagree", text, [self.source]), detail=f"by {self._drift:.2f} s")
        steps = [stream.rows for stream in self._by_clock if stream.key in self._required]
        for stream in (stream for stream in self._by_clock if steps and stream.rows > max(steps) + 1):
            yield about(stream.key, notice("own_clock", "has a clock of its own. `align: true` pairs it by time."))

    def paired(self) -> list[Stream]:
        self._check_entries()
        self.left_out |= {stream.key: DROPPED for stream in self.streams if stream not in self._wanted}
        tracks = [*self._of_topics(), *self._of_arrays()]
        if not tracks:
            known = [key for key, why in self.left_out.items() if why is _UNASKED]
            choice = f"Choose among its fields with `features`. {suggest('', known).rstrip('.')}"
            remedy = choice if known else "Check the recording"
            raise BadEpisodeError(f"it holds no joints, pictures or other streams with times. {remedy}")
        keys = {track.stream.key for track in tracks}
        streams, left_out, remarks = pair(tracks, keys & self._required or keys, self.fps, self.source)
        self.left_out |= left_out
        self.remarks += remarks
        return streams

    def _check_entries(self) -> None:
        """An offset under a mistyped key would be lost without a word."""
        timed = [stream for stream in self.streams if stream.role or not is_clock(stream) or stream.key in self._named]
        for setting in AlignSettings.model_fields:
            for pattern in getattr(self.settings.align, setting, {}):
                is_used = any(entry_for(stream, {pattern: None}) is not None for stream in timed)
                if not is_used and pattern != "*" and not self.settings.inherited("align", setting, pattern):
                    hint = suggest(pattern, [stream.key for stream in timed]).rstrip(".")
                    is_there = any(stream.key == pattern for stream in self.streams)
                    why = "is a clock, not a stream" if is_there else "it lacks"
                    raise BadEpisodeError(f"`align.{setting}` names '{pattern}', which {why}. {hint}")

    def _option(self, setting: str, stream: Stream, default: Any = None) -> Any:
        entries = getattr(self.settings.align, setting, {})
        return default if (entry := entry_for(stream, entries)) is None else entries[entry]

    def _of_topics(self) -> Iterator[Track]:
        for stream in (stream for stream in self._wanted if stream.role):
            if stream.role.startswith("other") and stream.key not in self._named:
                self.left_out[stream.key] = _UNASKED
                continue
            topic_times = self.reader.container(stream.file).times(stream.path)
            is_stamped = self._option("time", stream) == "header"
            if is_stamped and not topic_times.stamped.all():
                text = "lacks header stamps, so its log time is used."
                self.remarks.append(about(stream.key, notice("log_time", text)))
            clock = attrgetter("stamped" if is_stamped and topic_times.stamped.all() else "logged")
            by_joint = {joint: clock(times) for joint, times in topic_times.by_joint.items()}
            yield from self._track(stream, clock(topic_times), by_joint)
        unasked = {key.rpartition("/")[0] for key, why in self.left_out.items() if why is _UNASKED}
        unasked -= {stream.key.rpartition("/")[0] for stream in self._wanted if stream.key not in self.left_out}
        text = "has fields that become features only if `rename` or `features` names them."
        remark = notice("unusual_topic", f"{text} `robodata inspect` lists them.")
        outermost = sorted(key for key in unasked if key.rpartition("/")[0] not in unasked)
        self.remarks += [about(key, remark) for key in outermost]

    def _of_arrays(self, insists: bool = True) -> Iterator[Track]:
        options = self.settings.align or AlignSettings()
        finder, clocks = ClockFinder(self.streams, self.reader, options, self.time_files), {}
        for stream in (stream for stream in self._wanted if not stream.role):
            if stream.key in finder.keys and stream.key not in self._named:
                self.left_out[stream.key] = _A_CLOCK
                continue
            try:
                if not stream.rows:
                    raise BadEpisodeError(f"'{stream.key}' has no rows. Record it again, or `drop` it")
                clocks[stream] = clock = finder.of(stream)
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
        for stream, times in in_nanoseconds(clocks, leading, options, self.fps).items():
            yield from self._track(stream, times, {})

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
        is_action = "action" in (roles.role(stream.key), roles.true_role(stream.key))
        is_command = stream.role.endswith("command") if stream.role else is_action
        is_command = (is_command and apparent_kind(stream) == "numeric") or self._named.get(stream.key, False)
        method, max_age = self._option("method", stream, "previous"), self._option("max_age", stream)
        quaternions = self._quaternions(stream) if method == "linear" and not holds_pictures(stream) else ()
        yield Track(stream, times, is_command, method, max_age, by_joint, quaternions)

    def _quaternions(self, stream: Stream) -> tuple[int, ...]:
        """Where four values in a row mostly have the length 1, whatever they are called."""
        if stream.form != "array" or not 4 <= np.prod(stream.shape) <= 1024:
            return ()
        rows = self.reader.values(stream, range(0, stream.rows, -(-stream.rows // _SAMPLED_ROWS)))
        rows = rows.reshape(len(rows), -1).astype(np.float64)
        fits = []
        for at in range(rows.shape[1] - 3):
            norms = np.linalg.norm(rows[:, at : at + 4], axis=1)
            # A tracker that has not started, or is lost, gives zeros or NaN.
            if (norms > 0).any() and (error := np.quantile(np.abs(norms[norms > 0] - 1), 0.9)) < UNIT_SLACK:
                # Of two that overlap, the quaternion is the one that changes in more of its values.
                fits.append((round(error, 5), -np.count_nonzero(np.ptp(rows[:, at : at + 4], axis=0)), at))
        starts: list[int] = []
        for _, _, at in sorted(fits):
            starts += [at] * all(abs(at - other) >= 4 for other in starts)
        return tuple(sorted(starts))
