"""What the workers do for a build: read digests, copy files, and make an episode's parts, which outlive a crash."""

import itertools
import math
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from robodata_pipelines.analysis.mapping_mistakes import ActionLeakCheck
from robodata_pipelines.dataset import video_writer
from robodata_pipelines.dataset.picture_stats import PictureSummary, summarise
from robodata_pipelines.dataset.pictures import sample_indices, thin
from robodata_pipelines.dataset.tables import TableWriter, image_column
from robodata_pipelines.engine.episodes import Episode, ReadReport
from robodata_pipelines.errors import RobodataError, StorageError
from robodata_pipelines.hashing import checksum
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord, Part
from robodata_pipelines.manifest.root import FileRecord, Packing
from robodata_pipelines.pixels import Array, encode_lossless
from robodata_pipelines.serialization import dump
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Result, SourceTask, close_cached_handles, extra_seconds


@dataclass(frozen=True)
class EpisodeTask(SourceTask[Result]):
    """A task that reads one episode's source."""

    episode: Episode

    @property
    def subject(self) -> str:
        return self.episode.source

    @property
    def seconds(self) -> float:
        return self.episode.seconds


@dataclass(frozen=True)
class DigestTask(EpisodeTask[dict[str, str]]):
    """Reads the source data behind some parts, to tell whether it has changed. `afresh` reopens the files."""

    parts: Sequence[str]
    afresh: bool = False

    def run(self) -> dict[str, str]:
        if self.afresh:
            close_cached_handles()
        return {part: self.episode.content.digest(part) for part in self.parts}


@dataclass(frozen=True)
class OldDigestTask(EpisodeTask[dict[str, list[str]]]):
    """Reads the source data behind some parts, to compare it with what an older manifest format stored."""

    parts: Sequence[str]

    def run(self) -> dict[str, list[str]]:
        return {part: self.episode.content.old_digests(part) for part in self.parts}


@dataclass(frozen=True)
class ChecksumTask:
    """Reads a whole file for its checksum."""

    file: Location

    @property
    def subject(self) -> str:
        return str(self.file)

    def __call__(self) -> str:
        return self.file.checksum()


@dataclass(frozen=True)
class CopyTask:
    """Takes over a file as it is. With `links`, both names get the same bytes on the disk if they can."""

    source: Location
    checksum: str
    packing: Packing | None
    target: Location
    links: bool = False

    @property
    def subject(self) -> str:
        return str(self.source)

    def __call__(self) -> FileRecord:
        if not (self.links and self.source.link_to(self.target)):
            self.source.copy_to(self.target)
        with self.target.open() as copy:
            if checksum(copy) != self.checksum:
                raise changed_while_copied(self.source)
            return FileRecord(copy.tell(), "", self.checksum, self.checksum, self.packing)


def changed_while_copied(file: Location) -> StorageError:
    return StorageError(
        f"{file} is damaged, or changed while it was copied. If robodata made it, first rebuild its dataset with "
        "`force`. Then run this command again with `force`."
    )


@dataclass(frozen=True)
class PartTask(EpisodeTask[EpisodeRecord]):
    """Makes some parts of one episode as files in `folder`, and then a record that says they are whole."""

    parts: Sequence[str]
    folder: Location
    sample_frames: int

    @property
    def seconds(self) -> float:
        return self.episode.seconds + extra_seconds(3 * self.episode.pixels(self.parts), self.folder)

    def run(self) -> EpisodeRecord:
        # Every attempt has names of its own, since a cluster may run a task twice.
        attempt, parts, warnings = uuid.uuid4().hex, {}, []
        for number, name in enumerate(self.parts):
            report = ReadReport()
            parts[name] = self._make(name, f"{attempt}-{number}.{'parquet' if name == TABLE else 'mp4'}", report)
            warnings += report.warnings
        record = self.episode.record(parts, warnings)
        if any(part.is_staged for part in parts.values()):
            (self.folder / f"{attempt}.json").write_bytes(dump(record))
        return record

    def _make(self, name: str, file: str, report: ReadReport) -> Part:
        episode = self.episode
        samples: dict[str, _Sample] = {}
        copy, blocks = None, self._blocks(report, samples)
        if name == TABLE and (stored := episode.stored_table):
            first = list(itertools.islice(blocks, 2))
            if len(first) == 1 and stored.length == episode.length and stored.holds(first[0]) and not samples:
                alias = stored.file.alias
                return Part(stored.id, episode.recipes[name], report.digest, alias, stored.start, stored.size)
            blocks = itertools.chain(first, blocks)
        with (self.folder / file).writing() as path:
            if name == TABLE:
                with TableWriter(path) as writer:
                    for block in blocks:
                        writer.write(block)
                count, header = writer.rows, ""
            elif copy := episode.content.cut(name, path, report):
                count, header = episode.length, ""
            else:
                samples[""] = _Sample(episode, name, self.sample_frames)
                pictures = samples[""].watch(episode.content.frames(name, report))
                count, header = video_writer.encode(path, pictures, episode.encodings[name])
            if count != episode.length:
                raise RobodataError(f"{episode.source} gave {count} frames of {name}, not {episode.length}. Run again.")
            with path.open("rb") as written:
                identity, size = checksum(written), written.tell()
        summaries = {key: sample.summary() for key, sample in samples.items()}
        summaries |= {"": copy.pictures} if copy and copy.pictures else {}
        return Part(identity, episode.recipes[name], report.digest, file, 0, size, header, summaries)

    def _blocks(self, report: ReadReport, samples: dict[str, "_Sample"]) -> Iterator[pa.Table]:
        leak_check = ActionLeakCheck(self.episode.features)
        for block in self.episode.content.rows(report):
            leak_check.watch(block)
            yield pa.table({key: self._column(key, block[key], samples) for key in block})
        report.warnings = [*report.warnings, *leak_check.remarks()]

    def _column(self, name: str, values: "pa.Array | list[Array]", samples: dict[str, "_Sample"]) -> pa.Array:
        if not isinstance(values, list):
            return values
        if name not in samples:
            samples[name] = _Sample(self.episode, name, self.sample_frames)
        return image_column([encode_lossless(picture) for picture in samples[name].watch(values)])


class _Sample:
    """Keeps thinned copies of the frames that statistics use, as they pass."""

    def __init__(self, episode: Episode, camera: str, count: int) -> None:
        self._feature, self._wanted = episode.features[camera], set(sample_indices(episode.length, count))
        self._seconds = episode.length * timeline.step if (timeline := episode.lineage.timeline) else math.inf
        self._position = 0
        self._pictures: list[Array] = []

    def watch(self, pictures: Iterable[Array]) -> Iterator[Array]:
        for picture in pictures:
            if self._position in self._wanted:
                self._pictures.append(thin(picture))
            self._position += 1
            yield picture

    def summary(self) -> PictureSummary:
        return summarise(self._feature, self._pictures, decoded=False, seconds=self._seconds)
