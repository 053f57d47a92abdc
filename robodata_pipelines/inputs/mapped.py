"""Raw episodes as sources for the builder, and the features that their columns become."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction

import numpy as np

from robodata_pipelines.build.pieces import Block, Source, Trace
from robodata_pipelines.dataset.features import BOOKKEEPING, PICTURE_AXES, Feature
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.tables import BLOCK_BYTES, feature_column, to_arrow
from robodata_pipelines.dataset.video_writer import Encoding
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.published.manifest import TABLE
from robodata_pipelines.recordings.facts import SUCCESS_KEYS
from robodata_pipelines.recordings.mapping.columns import Column, Reading
from robodata_pipelines.recordings.mapping.plan import Plan, absent_chunks
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import resident

SUCCESS = "next.success"


@dataclass(frozen=True, kw_only=True)
class RecordedEpisode(Source):
    folder: Location
    streams: tuple[Stream, ...]
    columns: tuple[Column, ...]
    step: int
    fps: Fraction
    success: bool | None
    """Set where success is stored once for the episode. It then marks the last frame."""

    def _reading(self) -> Reading:
        reader = resident("recordings", self.session, lambda: StreamReader(self.folder))
        reader.turn_to(self.recording)
        return Reading(reader, {stream.key: stream for stream in self.streams}, self.length, self.step, self.sampled)

    def _columns(self, part: str) -> list[Column]:
        return [one for one in self.columns if (not one.is_video if part == TABLE else one.name == part)]

    def _digest(self, part: str, reading: Reading) -> str:
        return fingerprint(reading.digest(), self.success if part == TABLE else None)

    def digest(self, part: str) -> str:
        reading = self._reading()
        for column in self._columns(part):
            reading.skim(column)
        return self._digest(part, reading)

    def rows(self, trace: Trace) -> Iterator[Block]:
        reading, columns = self._reading(), self._columns(TABLE)
        size = max(1, BLOCK_BYTES // (16 + sum(4 * math.prod(column.shape) for column in columns)))
        for start in range(0, self.length, size):
            frames = range(start, min(start + size, self.length))
            block: Block = {}
            for column in columns:
                feature = self.features[column.name]
                if feature.is_picture:
                    block[column.name] = list(reading.pictures(column, frames))
                else:
                    block[column.name] = feature_column(reading.values(column, frames), feature)
            numbers = np.arange(frames.start, frames.stop, dtype=np.int64)
            if self.success is not None:
                block[SUCCESS] = to_arrow((numbers == self.length - 1) & self.success)
            times = numbers * self.fps.denominator / self.fps.numerator
            yield block | {"timestamp": to_arrow(times.astype(np.float32)), "frame_index": to_arrow(numbers)}
        trace.digest, trace.warnings = self._digest(TABLE, reading), reading.warnings

    def frames(self, camera: str, trace: Trace) -> Iterator[Array]:
        reading = self._reading()
        yield from reading.pictures(self._columns(camera)[0], range(self.length))
        trace.digest, trace.warnings = self._digest(camera, reading), reading.warnings

    def frames_at(self, camera: str, frames: Sequence[int]) -> Iterator[Array]:
        reading = self._reading()
        return (next(reading.pictures(self._columns(camera)[0], range(frame, frame + 1))) for frame in frames)


def episodes_of(plan: Plan, folder: Location, settings: DatasetSettings) -> tuple[Info, list[RecordedEpisode]]:
    """Notices on the choices made here go into the plan."""
    assert plan.fps is not None
    fps = plan.fps / settings.every_nth
    videos = [column for column in plan.columns if column.is_video]
    encodings = {
        one.name: Encoding.choose(settings.codec, (one.shape[0], one.shape[1]), fps, one.quality) for one in videos
    }
    plan.notices += codec_notices(encodings, settings.codec)
    features = {column.name: _feature(column, encodings.get(column.name)) for column in plan.columns}
    known = [episode.raw.facts.success is not None for episode in plan.episodes]
    keys = {source.key.rsplit("/", 1)[-1] for column in plan.columns for source in column.inputs}
    stored_by_step = SUCCESS in features or bool(keys & {*SUCCESS_KEYS})
    marks_success = not stored_by_step and all(known) and not {SUCCESS, *SUCCESS_KEYS} & {*settings.drop}
    if marks_success:
        features[SUCCESS] = Feature("bool", (1,))
    elif not stored_by_step and any(known) and not all(known):
        plan.notices.append(f"Only some episodes say whether they succeeded, so there is no '{SUCCESS}'.")
    features |= BOOKKEEPING
    info = Info(fps, features, plan.robot_type, settings.data_files_size_in_mb, settings.video_files_size_in_mb)
    session = uuid.uuid4().hex
    variants = {id(episode.columns): episode.columns for episode in plan.episodes}
    recipes = {key: _recipes(one, encodings, (fps, settings.every_nth), marks_success) for key, one in variants.items()}
    return info, [
        RecordedEpisode(
            name=episode.raw.source,
            recording=episode.raw.recording,
            signature=episode.raw.signature,
            length=episode.length,
            tasks=episode.tasks,
            recipes=recipes[id(episode.columns)],
            encodings=encodings,
            features=features,
            session=session,
            sampled=episode.raw.sampled,
            absent_chunks=absent_chunks(episode.raw.streams, episode.columns),
            folder=folder,
            streams=episode.raw.streams,
            columns=episode.columns,
            step=settings.every_nth,
            fps=fps,
            success=episode.raw.facts.success if marks_success else None,
        )
        for episode in plan.episodes
    ]


def codec_notices(encodings: dict[str, Encoding], wanted: str) -> list[str]:
    return [
        f"'{name}' is H.264, since the AV1 encoder is not safe at {encoding.height}×{encoding.width}."
        for name, encoding in encodings.items()
        if wanted == "av1" and encoding.codec == "h264"
    ]


def _feature(column: Column, encoding: Encoding | None) -> Feature:
    if column.kind in ("numeric", "text"):
        return Feature(column.dtype, column.shape, list(column.names) or None)
    if encoding:
        return Feature("video", column.shape, PICTURE_AXES, encoding.info)
    info = {"is_depth_map": True} | ({"depth_unit": column.unit} if column.unit else {})
    return Feature("image", column.shape, PICTURE_AXES, info if column.kind == "depth" else {})


def _recipes(
    columns: Sequence[Column], encodings: dict[str, Encoding], timing: object, marks_success: bool
) -> dict[str, str]:
    """What only labels the data, such as names and units, is left out: changing it makes nothing again."""

    def shaping(column: Column, *labels: str) -> dict[str, object]:
        return {key: value for key, value in asdict(column).items() if key not in ("names", "unit", *labels)}

    table = fingerprint([shaping(column) for column in columns if not column.is_video], timing, marks_success)
    videos = (column for column in columns if column.is_video)
    return {TABLE: table} | {
        one.name: fingerprint(shaping(one, "name"), asdict(encodings[one.name]), timing) for one in videos
    }
