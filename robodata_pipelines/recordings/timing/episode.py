"""Decides whether an episode is paired by time, and gathers what that takes from its streams and the settings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, suggest
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles, topics
from robodata_pipelines.recordings.kinds import apparent_kind, is_vital
from robodata_pipelines.recordings.lengths import align, not_per_step
from robodata_pipelines.recordings.model import DROPPED, Omission, Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.timing.clocks import ClockFinder, entry_for, in_nanoseconds, is_clock
from robodata_pipelines.recordings.timing.grid import SECOND
from robodata_pipelines.recordings.timing.pairing import Paired, Timed, in_order, pair
from robodata_pipelines.remarks import Remark, about, notice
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
                else is_vital(one) and one.rows > 1 and not is_clock(one)
            )
        }

    @property
    def applies(self) -> bool:
        """Unless the settings say, arrays are paired by time only where they have clocks and do not fit by row."""
        if self.is_bag or self.settings.align is not None:
            return self.is_bag or bool(self.settings.align)
        if not any(self.time_files.values()) and sum(map(is_clock, self.streams)) < 2:
            return False
        try:
            tolerance = self.settings.length_tolerance
            static = not_per_step([self._wanted], tolerance).keys()
            align(self._wanted, static - self._named.keys(), tolerance, self._vital)
        except BadEpisodeError:
            return True
        return False

    def paired(self, fps: Fraction | None) -> Paired:
        self._check_entries()
        self._left_out |= {one.key: DROPPED for one in self.streams if one not in self._wanted}
        timed = [*self._of_topics(), *self._of_arrays(fps)]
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
        found = pair(timed, keys & self._vital or keys, fps, self.source)
        return Paired(found.streams, self._left_out | found.left_out, [*self._remarks, *found.remarks])

    def _check_entries(self) -> None:
        """An offset under a mistyped key would be lost without a word."""
        for setting in AlignSettings.model_fields:
            for pattern in getattr(self._options, setting):
                is_used = any(entry_for(one, {pattern: None}) is not None for one in self.streams)
                if not is_used and pattern != "*" and not self.settings.inherited("align", setting, pattern):
                    hint = suggest(pattern, [one.key for one in self.streams]).rstrip(".")
                    raise BadEpisodeError(f"`align.{setting}` names '{pattern}', which it lacks. {hint}")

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
            yield from self._timed(stream, own.stamped if is_stamped and own.stamped.all() else own.logged, own.heard)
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

    def _of_arrays(self, fps: Fraction | None) -> Iterator[Timed]:
        finder, clocks = ClockFinder(self.streams, self.reader, self._options, self.time_files), {}
        for stream in (stream for stream in self._wanted if not stream.role):
            if stream.key in finder.keys and stream.key not in self._named:
                self._left_out[stream.key] = _A_CLOCK
                continue
            try:
                if not stream.rows:
                    raise BadEpisodeError(f"'{stream.key}' has no rows. Record it again, or `drop` it")
                clocks[stream] = finder.of(stream)
            except BadEpisodeError as error:
                if stream.key in self._vital or (is_vital(stream) and not stream.rows):
                    raise
                self._left_out[stream.key] = Omission(str(error).partition(". ")[0].replace(f"'{stream.key}'", "it", 1))
        leading = [one for one in clocks if apparent_kind(one) == "camera"] or [
            one for one in clocks if one.key in self._vital
        ]
        for stream, times in in_nanoseconds(clocks, leading, self._options, fps).items():
            yield from self._timed(stream, times, {})

    def _timed(self, stream: Stream, times: Array, heard: Mapping[str, Array]) -> Iterator[Timed]:
        try:
            times = in_order(stream.key, times) + round(self._option("offsets", stream, 0) * SECOND)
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
        """Where four values in a row always have the length 1, whatever they are called."""
        if stream.form != "array" or not 4 <= np.prod(stream.shape) <= 1024:
            return ()
        rows = self.reader.values(stream, range(0, stream.rows, -(-stream.rows // _SAMPLED_ROWS)))
        rows = rows.reshape(len(rows), -1).astype(np.float64)
        errors = {at: np.abs(np.linalg.norm(rows[:, at : at + 4], axis=1) - 1).max() for at in range(rows.shape[1] - 3)}
        found: list[int] = []
        # Of two that overlap, the quaternion is the one that changes in more of its values.
        for at in sorted(
            (at for at in errors if errors[at] < 1e-2),
            key=lambda at: (round(errors[at], 5), -np.ptp(rows[:, at : at + 4], axis=0).astype(bool).sum()),
        ):
            found += [at] * all(abs(at - other) >= 4 for other in found)
        return tuple(sorted(found))
