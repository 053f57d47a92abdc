"""Cuts the episodes of a LeRobot dataset as the settings say, and reads each piece's task and result."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from robodata_pipelines.dataset.masks import mask_name
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.errors import BadEpisodeError, RobodataError, suggest
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.events.by_row import ByRow
from robodata_pipelines.recordings.events.reading import EventReader
from robodata_pipelines.recordings.layouts.end_to_end import chosen_ends
from robodata_pipelines.recordings.model import RawEpisode, Stream, UnsoundError
from robodata_pipelines.recordings.streams import stream_for
from robodata_pipelines.recordings.timing.clocks import is_clock
from robodata_pipelines.recordings.timing.takes import Take
from robodata_pipelines.remarks import Remark, notice
from robodata_pipelines.settings.labels import uncut_name
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import KeySettings
from robodata_pipelines.sources.content import SUCCESS
from robodata_pipelines.sources.lerobot_content import DatasetReader

_EpisodeWithRows = tuple[RawEpisode, Stream]
"""An episode, and a stream that stands for its rows. A piece's `samples` count the rows up to the next piece."""


@dataclass
class Cutter:
    """For one dataset. `notices` say what was passed over in finding its takes."""

    dataset: Dataset
    reader: DatasetReader
    settings: DatasetSettings
    notices: list[Remark] = field(default_factory=list)

    def __post_init__(self) -> None:
        settings, features = self.settings, self.dataset.info.features
        flags = [name for name, feature in features.items() if feature.is_number and (feature.shape or (1,)) == (1,)]
        splitting = [] if settings.split_on in (None, ("none",)) else list(settings.split_on or ())
        if (unknown := [key for key in splitting if key not in flags]) and not settings.inherited("split_on"):
            raise RobodataError(f"`split_on` names '{unknown[0]}', which is no column. {suggest(unknown[0], flags)}")
        self._ends = set(splitting) - set(unknown)
        self._successes = [key for key in flags if roles.outcome(key) == SUCCESS][: settings.only_successful]

    def pieces(self, whole: RawEpisode, rows: Stream) -> Iterator[_EpisodeWithRows]:
        if whole.problem:
            yield whole, rows
            return
        settings = self._that_apply(whole)
        timeline = ByRow(whole.streams, self.reader, settings, self.dataset.info.fps)
        events = EventReader(whole.streams, self.reader, settings, timeline, whole.facts.attributes)
        try:
            takes = events.takes() if settings.events else [timeline.take_of(span) for span in self._spans(whole)]
        except BadEpisodeError as error:
            yield _refused(whole, error), rows
            return
        self.notices += [notice("takes", text, [whole.source]) for text in events.notes]
        for number, take in enumerate(takes):
            raw, own = whole, rows
            if settings.events or len(takes) > 1:
                raw = _cut(whole, str(number), timeline, take)
                span, following = timeline.rows_of(take)
                own = replace(self.reader.part(rows, span), samples=following - span.start)
            if settings.events:
                # A take is an episode of its own, where the other pieces share their episode's identity.
                # With a colon, its name would tell the build before to cut the recording too.
                raw = replace(raw, identity="", original=raw.original and f"{raw.original} (take {number})")
            try:
                if take.problem:
                    raise UnsoundError(take.problem)
                # Pieces of a fixed length are all of one attempt.
                raw = self._with_success(raw, whole if settings.episode_length else raw)
                yield replace(raw, facts=events.facts(raw.facts, raw.streams, take)) if settings.read_keys else raw, own
            except BadEpisodeError as error:
                yield _refused(raw, error), own

    def _that_apply(self, whole: RawEpisode) -> DatasetSettings:
        """Settings for many sources may name the topics of recordings, which a dataset no longer has."""
        settings, streams = self.settings, whole.streams
        if not (settings.read_keys or settings.events):
            return settings
        sources = {"task": settings.task, "success": settings.success}
        keys = {name: [each.source] for name, each in sources.items() if isinstance(each, KeySettings)}
        keys |= {"episodes": [*settings.events.keys.values()]} if settings.events else {}

        def is_present(key: str) -> bool:
            return bool(stream_for(key, streams, settings.rename)) or key.lower() in whole.facts.attributes

        fits = {name: all(map(is_present, own)) if own else any(map(is_clock, streams)) for name, own in keys.items()}
        shared = (name for name in keys if settings.is_shared(name) or settings.is_shared(name, "from"))
        return settings.model_copy(update={name: None for name in shared if not fits[name]})

    def _spans(self, whole: RawEpisode) -> list[range]:
        length, size = whole.streams[0].rows, self.settings.episode_length
        flags = (stream for stream in whole.streams if stream.key in self._ends)
        ends = {end for flag in flags for end in chosen_ends(flag.key, self.reader.values(flag, range(length)).ravel())}
        ends = set(range(0, length, size)) if size else ends
        return list(itertools.starmap(range, itertools.pairwise(sorted(ends | {0, length}))))

    def _with_success(self, raw: RawEpisode, attempt: RawEpisode) -> RawEpisode:
        if raw.facts.success is not None and raw.original != uncut_name(raw.original):
            # Only the last piece of a review's cut shows how the episode ended.
            return raw
        streams = {stream.key: stream.as_recorded for stream in attempt.streams}
        for flag in (streams[key] for key in self._successes if key in streams):
            # A flag that a merge has filled in is no failure.
            if (mask := streams.get(mask_name(flag.key))) and not self.reader.values(mask, range(mask.rows)).any():
                continue
            success = bool((self.reader.values(flag, range(flag.rows)) > 0).any())
            return replace(raw, facts=replace(raw.facts, success=success))
        return raw


def _cut(whole: RawEpisode, label: str, timeline: ByRow, take: Take) -> RawEpisode:
    rows, runs = timeline.rows_of(take)[0], whole.facts.tasks
    first = [(text, 0) for text, row in runs if row <= rows.start][-1:]
    tasks = (*first, *((text, row - rows.start) for text, row in runs if rows.start < row < rows.stop))
    return replace(
        whole,
        label=label,
        streams=tuple(timeline.streams_of(take)),
        signature=fingerprint(whole.signature, rows.start),
        facts=replace(whole.facts, tasks=tasks),
    )


def _refused(raw: RawEpisode, error: BadEpisodeError) -> RawEpisode:
    return replace(raw, problem=str(error), is_unsound=isinstance(error, UnsoundError))
