"""Decides which episodes share a file, and joins their parts without encoding anything again."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset import video_writer
from robodata_pipelines.dataset.metadata import EPISODES_PER_FILE, Info, file_path
from robodata_pipelines.dataset.tables import TableReader, TableWriter, hub_metadata, numpy_type, to_arrow
from robodata_pipelines.engine.part_cache import PartCache
from robodata_pipelines.errors import StorageError
from robodata_pipelines.hashing import checksum, fingerprint
from robodata_pipelines.manifest.records import COPIED, TABLE, EpisodeRecord, FileRecord
from robodata_pipelines.storage.location import Location

TaskRuns = list[tuple[int, int]]
Span = tuple[Location, int, int]


@dataclass(frozen=True)
class Numbering:
    """The values of the index columns in one data file."""

    first_episode: int
    first_index: int
    lengths: list[int]
    tasks: TaskRuns


@dataclass(frozen=True)
class Bundle:
    """The episodes that share one output file."""

    part: str
    number: int
    episodes: Sequence[int]
    content: str
    numbering: Numbering | None = None
    origins: tuple[tuple[Location, str], ...] = ()
    """For video that is copied: the files that it comes from, each with its checksum."""
    own_path: str = ""
    """In an export, whose files are not numbered as v3.0's."""

    @property
    def path(self) -> str:
        return self.own_path or file_path(None if self.part == TABLE else self.part, self.number)


def fill_files(
    part: str, records: Sequence[EpisodeRecord], chosen: Iterable[int], info: Info, keep_breaks: bool
) -> list[list[int]]:
    """Fills files in order, so an append changes only the last. Old breaks keep a change from spreading further.

    Videos with different headers cannot share a file, so each header has its own last file.
    """
    most_bytes = (info.data_files_size_in_mb if part == TABLE else info.video_files_size_in_mb) * 2**20
    most_frames = float("inf") if part == TABLE else video_writer.MAX_FILE_SECONDS * info.fps // 1
    most_episodes = EPISODES_PER_FILE if part == TABLE else float("inf")
    files: list[list[int]] = []
    last: dict[str, tuple[list[int], int, int]] = {}
    for index in chosen:
        own = records[index].parts[part]
        episodes, size, frames = last.get(own.header, ([], 0, 0))
        length = records[index].length + sum(own.margins)
        began_a_file = keep_breaks and not own.is_piece and own.start == 0
        is_full = size + own.size > most_bytes or frames + length > most_frames or len(episodes) >= most_episodes
        if not episodes or began_a_file or is_full:
            episodes, size, frames = [], 0, 0
            files.append(episodes)
        episodes.append(index)
        last[own.header] = episodes, size + own.size, frames + length
    return files


def bundle(
    part: str, records: Sequence[EpisodeRecord], tasks: Sequence[TaskRuns], info: Info, keep_breaks: bool
) -> list[Bundle]:
    """For the episodes whose part was made."""
    made = (index for index, record in enumerate(records) if record.parts[part].recipe != COPIED)
    bundles, first_index = [], 0
    for number, episodes in enumerate(fill_files(part, records, made, info, keep_breaks)):
        lengths = [records[index].length for index in episodes]
        runs = [run for index in episodes for run in tasks[index]]
        numbering = Numbering(episodes[0], first_index, lengths, runs) if part == TABLE else None
        stamps = (episodes[0], first_index, runs) if numbering else None
        content = fingerprint([records[index].parts[part].id for index in episodes], stamps)
        bundles.append(Bundle(part, number, episodes, content, numbering))
        first_index += sum(lengths)
    return bundles


def bundle_copies(camera: str, records: Sequence[EpisodeRecord], info: Info, cache: PartCache) -> list[Bundle]:
    """For the episodes whose video is copied. Those that share a file stay together, and files of one are joined."""
    by_file, alone = defaultdict[str, list[int]](list), list[int]()
    for index, record in enumerate(records):
        if (part := record.parts[camera]).recipe == COPIED:
            (alone if part.header and cache.is_input(part.file) else by_file[part.file]).append(index)
    bundles = []
    for number, episodes in enumerate(sorted([*by_file.values(), *fill_files(camera, records, alone, info, False)])):
        parts = [records[index].parts[camera] for index in episodes]
        origins = tuple(cache.locate(file) for file in dict.fromkeys(part.file for part in parts))
        bundles.append(Bundle(camera, number, episodes, fingerprint([part.id for part in parts]), origins=origins))
    return bundles


def spans_of(bundle: Bundle, records: Sequence[EpisodeRecord], cache: PartCache, fps: Fraction) -> list[Span]:
    spans: list[Span] = []
    for record in (records[index] for index in bundle.episodes):
        part = record.parts[bundle.part]
        file, count = cache.locate(part.file)[0], record.length + sum(part.margins)
        start = round(part.span[0] * fps) - part.margins[0] if part.span else part.start
        if spans and spans[-1][0] == file and sum(spans[-1][1:]) == start:
            spans[-1] = file, spans[-1][1], spans[-1][2] + count
        else:
            spans.append((file, start, count))
    return spans


@dataclass(frozen=True)
class PackTask:
    """Writes one output file from spans of (file, first row or frame, count)."""

    target: Location
    bundle: Bundle
    spans: list[Span]
    info: Info

    @property
    def subject(self) -> str:
        return self.bundle.path

    def __call__(self) -> FileRecord:
        with self.target.writing() as path:
            if self.bundle.numbering:
                self._join_tables(path, self.bundle.numbering)
            else:
                video_writer.join(path, self.spans, Fraction(self.info.fps))
            for file, expected in self.bundle.origins:
                if file.checksum() != expected:
                    raise _changed(file)
            with path.open("rb") as written:
                digest = checksum(written)
                return FileRecord(written.tell(), "", digest, self.bundle.content)

    def _join_tables(self, path: Path, numbering: Numbering) -> None:
        episode_ends = np.cumsum(numbering.lengths)
        task_indices, task_lengths = np.array(numbering.tasks, np.int64).T
        task_ends = np.cumsum(task_lengths)
        with TableWriter(path, hub_metadata(self.info.features)) as writer:
            for file, start, count in self.spans:
                with closing(TableReader(file)) as reader:
                    for block in reader.read(start, count):
                        rows = np.arange(writer.rows, writer.rows + block.num_rows)
                        numbers = {
                            "episode_index": numbering.first_episode + np.searchsorted(episode_ends, rows, "right"),
                            "index": numbering.first_index + rows,
                            "task_index": task_indices[np.searchsorted(task_ends, rows, "right")],
                        }
                        columns = dict(zip(block.column_names, block.columns, strict=True))
                        for name, values in numbers.items():
                            # A copy of another writer's dataset keeps that writer's types.
                            dtype = numpy_type(columns[name].type) if name in columns else "int64"
                            columns[name] = to_arrow(values.astype(dtype))
                        writer.write(pa.table(columns))


@dataclass(frozen=True)
class CopyTask:
    """Takes over a file of the source as it is."""

    source: Location
    target: Location
    content: str

    @property
    def subject(self) -> str:
        return str(self.source)

    def __call__(self) -> FileRecord:
        self.source.copy_to(self.target)
        with self.target.open() as copy:
            if checksum(copy) != self.content:
                raise _changed(self.source)
            return FileRecord(copy.tell(), "", self.content, self.content)


def _changed(file: Location) -> StorageError:
    return StorageError(
        f"{file} is damaged, or changed while it was copied. If robodata made it, first rebuild its dataset with "
        "`force`. Then run this command again with `force`."
    )
