"""Makes episodes of the streams that a layout has found: one, or one for each take of a long recording."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings.events.by_row import ByRow
from robodata_pipelines.recordings.events.hints import Hints, hints_for
from robodata_pipelines.recordings.events.reading import EventReader
from robodata_pipelines.recordings.facts import with_rows
from robodata_pipelines.recordings.formats import Format
from robodata_pipelines.recordings.lengths import check_padding
from robodata_pipelines.recordings.model import Omission, RawEpisode, UnsoundError
from robodata_pipelines.recordings.signals import read_identity, recorded_signals
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.timing.clocks import TimeFiles
from robodata_pipelines.recordings.timing.episode import EpisodeTiming
from robodata_pipelines.recordings.timing.takes import Take
from robodata_pipelines.remarks import Remark, notice
from robodata_pipelines.settings.options import DatasetSettings

_ONLY_READ = Omission("`episodes`, `task`, `success` or `where` reads it. `rename` takes it in", is_expected=True)


@dataclass
class EpisodeMaker:
    """`whole` has all streams as they are stored, and `size` is what reaching one row of a bag may cost."""

    whole: RawEpisode
    reader: StreamReader
    settings: DatasetSettings
    format: Format
    fps: Fraction | None
    time_files: TimeFiles
    size: int
    decodings: Sequence[str]
    """What else decides how its arrays are read."""

    def __post_init__(self) -> None:
        self.notices: list[Remark] = []
        whole, timed = self.whole, self.format.is_timed
        self._timing = EpisodeTiming(whole.streams, self.reader, self.settings, self.time_files, timed, self.fps)
        self._by_row = ByRow(whole.streams, self.reader, self.settings, self.fps)

    @cached_property
    def _events(self) -> EventReader:
        timeline = self._timing if self._timing.applies else self._by_row
        return EventReader(self.whole.streams, self.reader, self.settings, timeline, self.whole.facts.attributes)

    def hints(self) -> Hints:
        with suppress(BadEpisodeError):
            return hints_for(self.whole.streams, self._events.of_stream, self.settings)
        return {}

    def episodes(self) -> Iterator[RawEpisode]:
        try:
            takes = self._events.takes() if self.settings.events else None
        except BadEpisodeError as error:
            yield self._refused(self.whole, error)
            return
        self.notices += [notice("takes", text, [self.whole.source]) for text in self._events.notes] if takes else []
        for number, take in enumerate(takes or [None]):
            label = f"{self.whole.label}/{number}".lstrip("/") if take else self.whole.label
            episode = replace(
                self.whole,
                label=label,
                layout="takes of a long recording" if take else self.whole.layout,
                signature=fingerprint(self.whole.signature, take.start) if take else self.whole.signature,
            )
            try:
                if take and take.problem:
                    raise UnsoundError(take.problem)
                yield self._finished(episode, take)
            except BadEpisodeError as error:
                yield self._refused(episode, error)

    def _refused(self, episode: RawEpisode, error: BadEpisodeError) -> RawEpisode:
        named = episode.recording, episode.label, episode.layout
        is_unsound = isinstance(error, UnsoundError)
        return RawEpisode(
            *named, tuple(self._timing.measured), episode.signature, problem=str(error), is_unsound=is_unsound
        )

    def _finished(self, episode: RawEpisode, take: Take | None) -> RawEpisode:
        facts, reader, timing = episode.facts, self.reader, self._timing
        if timing.applies:
            groups = recorded_signals(episode.streams, facts.simulated)
            # A setting may yet leave out what cannot be read.
            with suppress(BadEpisodeError):
                parts = ([timing.recorded(stream, take) for stream in group] for group in groups)
                signals = [sent for group in parts if (sent := [stream for stream in group if stream.rows])]
                episode = replace(episode, identity=read_identity(signals, reader))
            paired = timing.paired(episode.source, take)
            size = (
                self.size * (take.stop - take.start) // max(1, timing.extent[1] - timing.extent[0])
                if take
                else self.size
            )
            streams = [replace(stream, chunk_bytes=max(stream.chunk_bytes, size)) for stream in paired.streams]
            left_out, remarks = paired.left_out, paired.remarks
            if not take:
                # An array of texts without a clock is left out, but still gives the task.
                facts = with_rows(facts, episode.streams, reader)
                facts = replace(facts, tasks=tuple((text, 0) for text, _ in facts.tasks[:1]))
            span = timing.span_of(groups, take, paired.first_row)
            facts = replace(with_rows(facts, streams, reader), clock=None, paired_span=span)
        else:
            streams = list(self._by_row.streams_of(take) if take else episode.streams)
            left_out = self._by_row.left_out() if take else {}
            remarks, facts = list(timing.remarks_if_by_row(episode.source)), with_rows(facts, streams, reader)
            if self.format.is_sharded:
                # Its signals are at hand now, and a later read would cost requests of its own.
                with suppress(BadEpisodeError):
                    identity = read_identity(recorded_signals(streams, facts.simulated), reader)
                    episode = replace(episode, identity=identity)
        if self.settings.read_keys or self.format.is_timed:
            facts = self._events.facts(facts, streams, take)
            unnamed = timing.only_read
            streams = [stream for stream in streams if stream.key not in unnamed]
            left_out = left_out | dict.fromkeys(unnamed, _ONLY_READ)
        remarks += check_padding(reader, streams, episode.source, self.settings)
        how = [*self.decodings, *(str(stream.frame_stamps) for stream in streams if stream.frame_stamps)]
        how += [f"{stream.key} {stream.row_map}" for stream in streams if stream.row_map]
        how += [f"{stream.key} {stream.initial}" for stream in streams if stream.initial]
        how += [f"revision {self.format.revision}"] * (self.format.revision > 1) + [str(take)] * bool(take)
        facts = replace(facts, remarks=(*facts.remarks, *remarks))
        episode = replace(episode, streams=tuple(streams), facts=facts, left_out=episode.left_out | left_out)
        return replace(episode, reading=fingerprint(how) if how else "")
