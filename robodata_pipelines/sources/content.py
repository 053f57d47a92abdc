"""From a plan's columns to an episode that can be read: its features, its recipes and its content."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from robodata_pipelines.dataset.features import PICTURE_AXES, Feature
from robodata_pipelines.dataset.tables import BLOCK_BYTES, feature_column, frame_numbers, to_arrow
from robodata_pipelines.dataset.video_writer import DefaultQuality, Encoding
from robodata_pipelines.engine.episodes import Block, Content, Episode, ReadReport
from robodata_pipelines.hashing import Hasher, fingerprint, recipe, step
from robodata_pipelines.manifest.migrations import sampled_digests
from robodata_pipelines.manifest.records import TABLE, Lineage, Timeline
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import formats
from robodata_pipelines.recordings.facts import SUCCESS_KEYS
from robodata_pipelines.recordings.mapping.columns import Column, Reading
from robodata_pipelines.recordings.mapping.holes import absent_chunks
from robodata_pipelines.recordings.mapping.plan import Plan, PlannedEpisode
from robodata_pipelines.recordings.mapping.selection import attributes_of
from robodata_pipelines.recordings.model import RawEpisode
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.remarks import notice, warning
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.workers.tasks import Result, SourceTask, cached_handle, extra_seconds

SUCCESS = "next.success"


def open_recording(folder: Location, session: str, recording: str, skims: bool = False) -> StreamReader:
    """In a worker. The files stay open for the next task of the same `session`."""
    reader = cached_handle("recordings", session, lambda: StreamReader(folder, skims))
    reader.turn_to(recording)
    return reader


@dataclass(frozen=True)
class MappedContent(Content):
    """Makes each feature from an episode's streams, as its column says."""

    folder: Location
    session: str
    """Names the pass over the recordings, so that a worker knows whether the files it holds open are current."""
    features: dict[str, Feature]
    fps: Fraction
    marks_success: bool
    """For where success is stored once for the episode. It then marks the last frame."""
    planned: PlannedEpisode

    @property
    def is_as_stored(self) -> bool:
        """Whether it is an episode of a LeRobot dataset in which no setting changes anything."""
        return False

    @property
    def moves(self) -> str:
        """What it moves to other rows or times, in any form that changes with that. Empty if it only samples."""
        piece = self.planned.piece
        return " folded" * self.planned.folds + (f" {piece}" if piece else "")

    def _reader(self) -> StreamReader:
        return open_recording(self.folder, self.session, self.planned.raw.recording)

    def _reading(self) -> Reading:
        return self.planned.reading(self._reader())

    def _columns(self, part: str) -> list[Column]:
        columns = self.planned.columns
        return [column for column in columns if (not column.is_video if part == TABLE else column.name == part)]

    def _digest(self, part: str, reading: Reading) -> str:
        success = self.planned.success if self.marks_success and part == TABLE else None
        return fingerprint(reading.digest(), success)

    def digest(self, part: str) -> str:
        reading = self._reading()
        for column in self._columns(part):
            reading.skim(column, range(self.planned.length))
        return self._digest(part, reading)

    def old_digests(self, part: str) -> list[str]:
        sample, length, of_pictures = self._reading(), self.planned.length, []
        for column in self._columns(part):
            if not column.picture:
                sample.skim(column, range(length))
                continue
            for frame in sampled_digests.sampled_frames(length):
                sample.skim(column, range(frame, frame + 1))
            self._reading().skim(column, range(length), hasher := Hasher())
            of_pictures.append(hasher.hexdigest())
        of_sample = self._digest(part, sample)
        return [of_sample, sampled_digests.joined(of_sample, fingerprint(of_pictures))]

    def rows(self, report: ReadReport) -> Iterator[Block]:
        reading, length = self._reading(), self.planned.length
        self.planned.expected.check(
            self.planned.uncut.reading(self._reader()), {column.name: column for column in self.planned.columns}
        )
        size = max(1, BLOCK_BYTES // (16 + sum(4 * math.prod(column.shape) for column in self._columns(TABLE))))
        for start in range(0, length, size):
            yield self._block(reading, range(start, min(start + size, length)))
        report.digest = self._digest(TABLE, reading)

    def _block(self, reading: Reading, frames: range) -> Block:
        block: Block = {}
        for column in (column for column in self._columns(TABLE) if not column.as_stored):
            feature = self.features[column.name]
            if feature.is_picture:
                block[column.name] = list(reading.pictures(column, frames))
            else:
                block[column.name] = feature_column(reading.values(column, frames), feature)
        if self.marks_success:
            is_last = np.arange(frames.start, frames.stop) == self.planned.length - 1
            block[SUCCESS] = to_arrow(is_last & bool(self.planned.success))
        return block | frame_numbers(frames, self.fps)

    def frames(self, camera: str, report: ReadReport) -> Iterator[Array]:
        reading = self._reading()
        yield from reading.pictures(self._columns(camera)[0], range(self.planned.length))
        report.digest = self._digest(camera, reading)


def encoding_of(column: Column, fps: Fraction, codec: str, defaults: DefaultQuality) -> Encoding:
    size = column.shape[0], column.shape[1]
    if column.kind == "depth":
        return Encoding.for_depth_codes(size, fps)
    return Encoding.choose(codec, size, fps, column.quality, defaults)


def meaning_of(column: Column) -> dict[str, object]:
    """What a numeric feature declares beyond its form."""
    declared = {"unit": column.unit, "delta": column.is_delta}
    return {key: value for key, value in declared.items() if value and column.kind == "numeric"}


def feature_of(column: Column, encoding: Encoding | None) -> Feature:
    if column.kind in ("numeric", "text"):
        return Feature(column.dtype, column.shape, list(column.names) or None, other=meaning_of(column))
    if encoding:
        return Feature("video", column.shape, PICTURE_AXES, encoding.info)
    info = {"is_depth_map": True} | ({"depth_unit": column.unit} if column.unit else {})
    return Feature("image", column.shape, PICTURE_AXES, info if column.kind == "depth" else {})


def recipes_of(
    columns: Sequence[Column], encodings: Mapping[str, Encoding], fps: Fraction, stride: Fraction, **table: bool
) -> dict[str, str]:
    """By part. A video's recipe leaves out its feature's name, so that renaming a camera keeps its video."""
    nth = int(stride) if stride.denominator == 1 else str(stride)
    rows = step("rows", 1, None, fps=fps, every_nth=nth != 1 and nth)
    steps = {column.name: column.step for column in columns}
    videos = {name: recipe(rows, steps[name], encoding.step) for name, encoding in encodings.items()}
    in_table = {column.name: steps[column.name] for column in columns if not column.is_video}
    return {TABLE: recipe(rows, step("table", 1, None, columns=in_table, **table))} | videos


def success_becomes_feature(plan: Plan, settings: DatasetSettings) -> bool:
    """Whether a success that is stored once for each episode becomes a feature. If not, the plan may say why."""
    known = {episode.raw.facts.success is not None for episode in plan.episodes}
    keys = {source.key.rsplit("/", 1)[-1] for column in plan.columns for source in column.inputs}
    if keys & {*SUCCESS_KEYS} or any(column.name == SUCCESS for column in plan.columns):
        return False
    if any(settings.at(episode.raw.recording).success for episode in plan.episodes):
        if unknown := [episode.raw.source for episode in plan.episodes if episode.raw.facts.success is None]:
            plan.remarks.append(warning("success_unknown", f"It has no result, so its '{SUCCESS}' is false.", unknown))
        known = {True}
    if len(known) > 1:
        text = f"Only some episodes say whether they succeeded, so there is no '{SUCCESS}'."
        plan.remarks.append(notice("success_unknown", text))
    return known == {True} and not {SUCCESS, *SUCCESS_KEYS} & {*settings.drop}


def seconds_for(raw: RawEpisode, folder: Location) -> float:
    return extra_seconds(sum(stream.rows * stream.row_bytes + stream.chunk_bytes for stream in raw.streams), folder)


@dataclass(frozen=True)
class PlannedTask(SourceTask[Result]):
    """A task that reads an episode of a plan, before any of its parts is made."""

    open_reader: Callable[[], StreamReader]
    episode: PlannedEpisode
    seconds_allowed: float

    @property
    def subject(self) -> str:
        return self.episode.raw.source

    @property
    def seconds(self) -> float:
        return self.seconds_allowed


def timeline_of(planned: PlannedEpisode, fps: Fraction) -> Timeline:
    """Of its steps, where it is a recorded episode. The rate that it stores counts before any that is given."""
    facts, rate = planned.raw.facts, fps * planned.stride
    step = float(1 / (Fraction(facts.fps) if facts.fps and not facts.paired_span else rate))
    start, seconds = facts.paired_span or (0, 0)
    steps = planned.steps + max(column.ahead for column in planned.columns)
    return Timeline(start, step, round(max(seconds, start + steps * step), 9))


def episode_of(
    content: MappedContent, recipes: dict[str, str], encodings: dict[str, Encoding], timeline: Timeline
) -> Episode:
    """`timeline` is that of its steps."""
    planned, raw, first = content.planned, content.planned.raw, content.planned.trimmed[0]
    success = str(planned.success) * content.marks_success
    # Its cameras lie interleaved, so each machine that took one would fetch them all.
    is_remote_bag = any(stream.role for stream in raw.streams) and not isinstance(content.folder, LocalLocation)
    return Episode(
        source=raw.source,
        recording=raw.recording,
        signature=raw.signature,
        length=planned.length,
        tasks=planned.tasks,
        attributes=attributes_of(raw),
        content=content,
        features=content.features,
        recipes=recipes,
        encodings=encodings,
        absent_chunks=absent_chunks(raw.streams, planned.columns),
        added_up=tuple(column.name for column in planned.columns if column.delta),
        reading=raw.reading + success + f" from {first}" * bool(first) + content.moves,
        lineage=Lineage(raw.identity, raw.original, trimmed=planned.uncut.trimmed, timeline=timeline.of(planned.kept)),
        seconds=seconds_for(raw, content.folder),
        is_read_whole=bool(formats.of_shard(raw.recording)) or is_remote_bag,
    )
