"""The unit of work: making the missing parts of one episode, as pieces that outlive a crash."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from robodata_pipelines.dataset import video_writer
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.picture_stats import Summary, summarise
from robodata_pipelines.dataset.tables import TableWriter, image_column
from robodata_pipelines.dataset.video_reader import sample_indices, thin
from robodata_pipelines.dataset.video_writer import Encoding
from robodata_pipelines.errors import BadEpisodeError, RobodataError
from robodata_pipelines.hashing import checksum
from robodata_pipelines.pixels import Array, encode_lossless
from robodata_pipelines.published.manifest import TABLE, EpisodeRecord, Part, dump
from robodata_pipelines.storage.location import Location

Block = dict[str, "pa.Array | pa.ChunkedArray | list[Array]"]
"""Some rows: Arrow columns, and lists of pictures for the image columns that are to be encoded."""


@dataclass
class Trace:
    """What reading a part found out, once it has been read to the end."""

    digest: str = ""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """Where one episode's rows and pictures come from. This is all that convert and crop differ in."""

    name: str
    recording: str
    signature: str
    length: int
    tasks: tuple[tuple[str, int], ...]
    recipes: dict[str, str]
    """For each part that has to be made, a fingerprint of the settings that shape it."""
    encodings: dict[str, Encoding]
    features: dict[str, Feature]
    session: str
    """Names the pass over the sources, so that a worker knows whether the files it holds open are current."""
    sampled: bool = False
    absent_chunks: tuple[str, ...] = ()

    def pixels(self, parts: Iterable[str]) -> int:
        """How many the videos among these parts hold."""
        videos = (self.encodings[part] for part in parts if part != TABLE)
        return self.length * sum(video.height * video.width for video in videos)

    @abstractmethod
    def digest(self, part: str) -> str: ...

    @abstractmethod
    def rows(self, trace: Trace) -> Iterator[Block]: ...

    @abstractmethod
    def frames(self, camera: str, trace: Trace) -> Iterator[Array]: ...

    @abstractmethod
    def frames_at(self, camera: str, frames: Sequence[int]) -> Iterator[Array]: ...


@dataclass(frozen=True)
class Failure:
    reason: str


@dataclass(frozen=True)
class DigestTask:
    source: Source
    parts: Sequence[str]

    @property
    def subject(self) -> str:
        return self.source.name

    def __call__(self) -> dict[str, str] | Failure:
        try:
            return {part: self.source.digest(part) for part in self.parts}
        except BadEpisodeError as error:
            return Failure(str(error))


@dataclass(frozen=True)
class ChecksumTask:
    file: Location

    @property
    def subject(self) -> str:
        return str(self.file)

    def __call__(self) -> str:
        return self.file.checksum()


@dataclass(frozen=True)
class PieceTask:
    source: Source
    parts: Sequence[str]
    folder: Location
    sample_frames: int

    @property
    def subject(self) -> str:
        return self.source.name

    def __call__(self) -> EpisodeRecord | Failure:
        # Every attempt has names of its own, since a cluster may run a task twice.
        source, attempt, warnings = self.source, uuid.uuid4().hex, []
        parts = {}
        try:
            for number, name in enumerate(self.parts):
                trace = Trace()
                parts[name] = self._make(name, f"{attempt}-{number}.{'parquet' if name == TABLE else 'mp4'}", trace)
                warnings += trace.warnings
        except BadEpisodeError as error:
            return Failure(str(error))
        record = EpisodeRecord(
            source.name, source.recording, source.signature, source.length, source.tasks, parts, warnings=(*warnings,)
        )
        (self.folder / f"{attempt}.json").write_bytes(dump(record))
        return record

    def _make(self, name: str, file: str, trace: Trace) -> Part:
        source = self.source
        samples: dict[str, _Sample] = {}
        with (self.folder / file).writing() as path:
            if name == TABLE:
                with TableWriter(path) as writer:
                    for block in source.rows(trace):
                        writer.write(pa.table({key: self._column(key, one, samples) for key, one in block.items()}))
                count, header = writer.rows, ""
            else:
                samples[""] = _Sample(source.features[name], source.length, self.sample_frames)
                pictures = samples[""].watch(source.frames(name, trace))
                count, header = video_writer.encode(path, pictures, source.encodings[name])
            if count != source.length:
                raise RobodataError(f"{source.name} gave {count} frames of {name}, not {source.length}. Run again.")
            with path.open("rb") as written:
                identity, size = checksum(written), written.tell()
        summaries = {key: sample.summary() for key, sample in samples.items()}
        return Part(identity, source.recipes[name], trace.digest, file, 0, size, header, summaries)

    def _column(self, name: str, values: "pa.Array | list[Array]", samples: dict[str, "_Sample"]) -> pa.Array:
        if not isinstance(values, list):
            return values
        if name not in samples:
            samples[name] = _Sample(self.source.features[name], self.source.length, self.sample_frames)
        return image_column([encode_lossless(picture) for picture in samples[name].watch(values)])


class _Sample:
    """Keeps thinned copies of the frames that statistics use, as they pass."""

    def __init__(self, feature: Feature, length: int, count: int) -> None:
        self._feature, self._wanted = feature, set(sample_indices(length, count))
        self._position = 0
        self._pictures: list[Array] = []

    def watch(self, pictures: Iterable[Array]) -> Iterator[Array]:
        for picture in pictures:
            if self._position in self._wanted:
                self._pictures.append(thin(picture))
            self._position += 1
            yield picture

    def summary(self) -> Summary:
        return summarise(self._feature, self._pictures, decoded=False)
