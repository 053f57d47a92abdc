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
from robodata_pipelines.recordings import roles, topics
from robodata_pipelines.recordings.kinds import apparent_kind, is_required
from robodata_pipelines.recordings.lengths import align, not_per_step
from robodata_pipelines.recordings.model import DROPPED, Omission, Stream
from robodata_pipelines.recordings.row_map import UNIT_SLACK
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.timing.clocks import ClockFinder, entry_for, in_nanoseconds, is_clock
from robodata_pipelines.recordings.timing.grid import SECOND, period_of
from robodata_pipelines.recordings.timing.pairing import Paired, Timed, in_order, pair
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
    """One episode. `time_files` are the paths of those beside each video, by its stream's key."""

    streams: Sequence[Stream]
    reader: StreamReader
    settings: DatasetSettings
    source: str
    time_files: Mapping[str, Sequence[str]]
    is_bag: bool
    fps: Fraction | None
    _left_out: dict[str, Omission] = field(default_factory=dict)
    _remarks: list[Remark] = field(default_factory=list)

    @cached_property
    def _options(self) -> AlignSettings:
        return self.settings.align or AlignSettings()

    @cached_property
    def _named(self) -> dict[str, bool]:
        entries = named_keys(self.settings)
        return {one.key: entries[entry] for one in self.streams if (entry := entry_for(one, entries)) is not None}

    @cached_property
    def _wanted(self) -> list[Stream]:
        dropped = dict.fromkeys(self.settings.drop)
        return [one for one in self.streams if one.key in self._named or entry_for(one, dropped) is None]

    @cached_property
    def _vital(self) -> set[str]:
        """What a policy may learn from. The episode lasts while all of these run."""
        evident = topics.evident_keys(self._wanted)
        return {
            one.key
            for one in self._wanted
            if one.key in self._named
            or (
                one.key in evident or one.role == "camera"
                if one.role
                else is_required(one) and one.rows > 1 and not is_clock(one)
            )
        }

    @property
    def applies(self) -> bool:
        """Unless the settings say, arrays are paired by time only where they have clocks and do not fit by row."""
        if self.is_bag or self.settings.align is not None:
            return self.is_bag or bool(self.settings.align)
        if not self._has_clocks:
            return False
        try:
            tolerance = self.settings.length_tolerance
            static = not_per_step([self._wanted], tolerance).keys()
            align(self._wanted, static - self._named.keys(), tolerance, self._vital)
        except BadEpisodeError:
            return True
        return len({one.rows for one in self._by_clock if one.key in self._vital}) > 1 and self._drift > 0

    @property
    def _has_clocks(self) -> bool:
        return any(self.time_files.values()) or sum(map(is_clock, self.streams)) > 1

    @cached_property
    def _by_clock(self) -> dict[Stream, Array]:
        """The times of the streams, as far as they are evident. For an episode that fits by row."""
        with suppress(BadEpisodeError):
            apart = replace(self, _left_out={}, _remarks=[])
            return {one.stream: one.times for one in apart._of_arrays(insists=False)}
        return {}

    @cached_property
    def _drift(self) -> float:
        """The seconds by which the clocks usually differ in one row, if that is more than a step and a half."""
        clocks = [times for one, times in self._by_clock.items() if one.key in self._vital]
        rows = min(map(len, clocks), default=0)
        apart = float(np.median(np.ptp([times[:rows] for times in clocks], axis=0))) if rows else 0
        return apart / SECOND if rows and apart > 1.5 * max(map(period_of, clocks)) else 0

    def doubts(self) -> Iterator[Remark]:
        """For an episode that is paired by row although it has clocks."""
        if self.settings.align is not None or not self._has_clocks:
            return
        if self._drift:
            text = "Its arrays are equally long, so it is paired by row, but its clocks disagree. Set `align: true`."
            yield replace(warning("clocks_disagree", text, [self.source]), detail=f"by {self._drift:.2f} s")
        steps = [one.rows for one in self._by_clock if one.key in self._vital]
        for one in (one for one in self._by_clock if steps and one.rows > max(steps) + 1):
            yield about(one.key, notice("own_clock", "has a clock of its own. `align: true` pairs it by time."))

    def paired(self) -> Paired:
        self._check_entries()
        self._left_out |= {one.key: DROPPED for one in self.streams if one not in self._wanted}
        timed = [*self._of_topics(), *self._of_arrays()]
        if not timed:
            known = [key for key, why in self._left_out.items() if why is _UNASKED]
            raise BadEpisodeError(
                "it holds no joints, pictures or other streams with times. "
                + (
                    f"Choose among its fields with `features`. {suggest('', known).rstrip('.')}"
                    if known
                    else "Check the recording"
                )
            )
        keys = {one.stream.key for one in timed}
        found = pair(timed, keys & self._vital or keys, self.fps, self.source)
        return Paired(found.streams, self._left_out | found.left_out, [*self._remarks, *found.remarks])

    def _check_entries(self) -> None:
        """An offset under a mistyped key would be lost without a word."""
        timed = [one for one in self.streams if one.role or not is_clock(one) or one.key in self._named]
        for setting in AlignSettings.model_fields:
            for pattern in getattr(self._options, setting):
                is_used = any(entry_for(one, {pattern: None}) is not None for one in timed)
                if not is_used and pattern != "*" and not self.settings.inherited("align", setting, pattern):
                    hint = suggest(pattern, [one.key for one in timed]).rstrip(".")
                    why = "is a clock, not a stream" if any(one.key == pattern for one in self.streams) else "it lacks"
                    raise BadEpisodeError(f"`align.{setting}` names '{pattern}', which {why}. {hint}")

    def _option(self, setting: str, stream: Stream, default: Any = None) -> Any:
        entries = getattr(self._options, setting)
        return default if (entry := entry_for(stream, entries)) is None else entries[entry]

    def _of_topics(self) -> Iterator[Timed]:
        for stream in (stream for stream in self._wanted if stream.role):
            if stream.role.startswith("other") and stream.key not in self._named:
                self._left_out[stream.key] = _UNASKED
                continue
            own = self.reader.container(stream.file).times(stream.path)
            is_stamped = self._option("time", stream) == "header"
            if is_stamped and not own.stamped.all():
                self._remarks.append(
                    about(stream.key, notice("log_time", "lacks header stamps, so its log time is used."))
                )
            clock = attrgetter("stamped" if is_stamped and own.stamped.all() else "logged")
            yield from self._timed(stream, clock(own), {joint: clock(one) for joint, one in own.heard.items()})
        unasked = {key.rpartition("/")[0] for key, why in self._left_out.items() if why is _UNASKED}
        unasked -= {one.key.rpartition("/")[0] for one in self._wanted if one.key not in self._left_out}
        text = (
            "has fields that become features only if `rename` or `features` names them. `robodata inspect` lists them."
        )
        self._remarks += [
            about(key, notice("unusual_topic", text))
            for key in sorted(unasked)
            if key.rpartition("/")[0] not in unasked
        ]

    def _of_arrays(self, insists: bool = True) -> Iterator[Timed]:
        finder, clocks = ClockFinder(self.streams, self.reader, self._options, self.time_files), {}
        for stream in (stream for stream in self._wanted if not stream.role):
            if stream.key in finder.keys and stream.key not in self._named:
                self._left_out[stream.key] = _A_CLOCK
                continue
            try:
                if not stream.rows:
                    raise BadEpisodeError(f"'{stream.key}' has no rows. Record it again, or `drop` it")
                clocks[stream] = clock = finder.of(stream)
                if stream.key in self._vital and finder.borrowed(stream, clock):
                    text = (
                        f"has no clock of its own, so it follows '{clock.name}'. If that is wrong, set `align.clocks`."
                    )
                    self._remarks.append(about(stream.key, warning("borrowed_clock", text)))
            except BadEpisodeError as error:
                if insists and (stream.key in self._vital or (is_required(stream) and not stream.rows)):
                    raise
                self._left_out[stream.key] = Omission(str(error).partition(". ")[0].replace(f"'{stream.key}'", "it", 1))
        leading = [one for one in clocks if apparent_kind(one) == "camera"] or [
            one for one in clocks if one.key in self._vital
        ]
        for stream, times in in_nanoseconds(clocks, leading, self._options, self.fps).items():
            yield from self._timed(stream, times, {})

    def _timed(self, stream: Stream, times: Array, heard: Mapping[str, Array]) -> Iterator[Timed]:
        offset = round(self._option("offsets", stream, 0) * SECOND)
        try:
            times = in_order(stream.key, times) + offset
            heard = {joint: in_order(stream.key, own) + offset for joint, own in heard.items()}
        except BadEpisodeError:
            if stream.key in self._vital:
                raise
            self._left_out[stream.key] = Omission("its clock steps back")
            return
        is_command = (
            stream.role.endswith("command")
            if stream.role
            else "action" in (roles.role(stream.key), roles.hindsight(stream.key))
        )
        is_command = (is_command and apparent_kind(stream) == "numeric") or self._named.get(stream.key, False)
        one = Timed(
            stream,
            times,
            is_command,
            self._option("method", stream, "previous"),
            self._option("max_age", stream),
            heard,
        )
        yield (
            replace(one, quaternions=self._quaternions(stream))
            if one.method == "linear" and not one.is_picture
            else one
        )

    def _quaternions(self, stream: Stream) -> tuple[int, ...]:
        """Where four values in a row mostly have the length 1, whatever they are called."""
        if stream.form != "array" or not 4 <= np.prod(stream.shape) <= 1024:
            return ()
        rows = self.reader.values(stream, range(0, stream.rows, -(-stream.rows // _SAMPLED_ROWS)))
        rows = rows.reshape(len(rows), -1).astype(np.float64)
        errors = dict[int, float]()
        for at in range(rows.shape[1] - 3):
            norms = np.linalg.norm(rows[:, at : at + 4], axis=1)
            # A tracker that has not started, or is lost, gives zeros or NaN.
            errors |= {at: np.quantile(np.abs(norms[norms > 0] - 1), 0.9)} if (norms > 0).any() else {}
        found: list[int] = []
        # Of two that overlap, the quaternion is the one that changes in more of its values.
        for at in sorted(
            (at for at in errors if errors[at] < UNIT_SLACK),
            key=lambda at: (round(errors[at], 5), -np.ptp(rows[:, at : at + 4], axis=0).astype(bool).sum()),
        ):
            found += [at] * all(abs(at - other) >= 4 for other in found)
        return tuple(sorted(found))
