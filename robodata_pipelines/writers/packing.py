"""Decides which episodes share a file, and joins their parts without encoding anything again."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset import metadata, video_writer
from robodata_pipelines.dataset.labels import labels_among
from robodata_pipelines.dataset.metadata import Info, file_path
from robodata_pipelines.dataset.pictures import VideoReader
from robodata_pipelines.dataset.tables import BLOCK_BYTES, TableReader, TableWriter, hub_metadata, numpy_type, to_arrow
from robodata_pipelines.engine.plan import OutputFile, VersionPlan
from robodata_pipelines.engine.tasks import CopyTask, changed_while_copied
from robodata_pipelines.hashing import checksum, fingerprint, unlabelled
from robodata_pipelines.manifest.records import COPIED, TABLE
from robodata_pipelines.manifest.root import FileRecord, Packing
from robodata_pipelines.settings.options import SIZE_CAPS
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Task

Span = tuple[Location, int, int]
"""A file, the first row or frame in it, and how many."""


@dataclass(frozen=True)
class Numbering:
    """The values of the index columns in one data file. `tasks` are runs of (task number, rows)."""

    first_episode: int
    first_index: int
    lengths: list[int]
    tasks: list[tuple[int, int]]
    last_columns: Sequence[str] = ()
    """A review's are added at several stages, and are to have one order in all files."""


@dataclass
class Group:
    """The episodes of one output file: those that stay in the published file `base`, and then those that are added."""

    base: str = ""
    staying: list[int] = field(default_factory=list)
    added: list[int] = field(default_factory=list)

    @property
    def episodes(self) -> list[int]:
        return self.staying + self.added


class Packer:
    """For the table, or for one camera. It reads the records of only those episodes whose parts get another place."""

    def __init__(self, plan: VersionPlan, name: str) -> None:
        self._plan, self._name, self._info, published = plan, name, plan.info, plan.published
        self._files = published.root.files if published else {}
        self._by_content = {
            file.content: path for path, file in self._files.items() if published and published.is_intact(path)
        }
        self._published = plan.published_files(name)

    def groups(self) -> list[Group]:
        """Published files keep their episodes, so that a change spreads no further. A new part joins the last file."""
        plan, name = self._plan, self._name
        caps = {cap: getattr(self._info, cap) for cap in SIZE_CAPS}
        keeps_breaks = all(plan.published_info.get(cap, size) == size for cap, size in caps.items())
        runs: list[list[int]] = []
        by_file, last = dict[str, list[int]](), dict[str, list[int]]()
        for index, file in enumerate(self._published):
            if name != TABLE and index in plan.repeats:
                continue
            if file:
                packs_with = packing.packs_with if (packing := self._files[file].packing) else ""
            else:
                part = plan.record(index).parts[name]
                packs_with, file = part.packs_with, "" if part.packs_with else part.file
            run = by_file.get(file) if file and (keeps_breaks or not packs_with) else last.get(packs_with)
            # The rows of a data file are consecutive.
            if run is None or (name == TABLE and run is not runs[-1]):
                runs.append(run := [])
            run.append(index)
            by_file[file] = last[packs_with] = run
        old = plan.published.snapshot.entries if plan.published and keeps_breaks else []
        sizes = Counter(entry.files.get(name) for entry in old if name == TABLE or not entry.is_repeat)
        return sorted((group for run in runs for group in self._fill(run, sizes)), key=lambda group: group.episodes[0])

    def _fill(self, run: list[int], sizes: Counter[str | None]) -> Iterator[Group]:
        """Divides a run into files within the limits. A published file that begins it, whole, is not looked into."""
        plan, is_table, group, size, frames = self._plan, self._name == TABLE, Group(), 0, 0
        base = self._published[run[0]]
        head = run[: sizes[base]]
        is_whole = base and len(head) == sizes[base] > 0 and all(self._published[index] == base for index in head)
        if is_whole and (not is_table or (head == run and all(plan.keeps_numbers[index] for index in run))):
            group, run, packing = Group(base, head), run[len(head) :], self._files[base].packing
            size, frames = (packing.size, packing.frames) if packing else (0, 0)
        most_bytes = (self._info.data_files_size_in_mb if is_table else self._info.video_files_size_in_mb) * 2**20
        for index in run:
            part = plan.record(index).parts[self._name]
            length = plan.entries[index].length + sum(part.margins)
            if is_table:
                is_full = len(group.added) >= metadata.EPISODES_PER_FILE
            else:
                is_full = frames + length > video_writer.MAX_FILE_SECONDS * self._info.fps
            if (group.staying or group.added) and part.packs_with and (is_full or size + part.size > most_bytes):
                yield group
                group, size, frames = Group(), 0, 0
            group.added.append(index)
            size, frames = size + part.size, frames + length
        yield group

    def output(self, group: Group, path: str) -> OutputFile:
        """The file for a group. The plan is told the place of each part that moves."""
        plan, name, fps = self._plan, self._name, self._info.fps
        for index in group.staying if path != group.base else ():
            plan.place(index, name, replace(plan.record(index).parts[name], file=path))
        if not group.added:
            return OutputFile(path, group.base)
        assert plan.locate
        parts = [plan.record(index).parts[name] for index in group.added]
        lengths = [plan.entries[index].length for index in group.added]
        before = (group.base and self._files[group.base].packing) or Packing(parts[0].packs_with)
        spans, start = [(plan.locate(group.base)[0], 0, before.frames)] if group.base else [], before.frames
        for part, length in zip(parts, lengths, strict=True):
            first = round(part.span[0] * fps) - part.margins[0] if part.span else part.start
            _extend(spans, (plan.locate(part.file)[0], first, length + sum(part.margins)))
        size, frames = before.size + sum(part.size for part in parts), sum(span[2] for span in spans)
        packing = Packing(before.packs_with, size, frames) if before.packs_with else None
        read = list(dict.fromkeys(filter(None, (group.base, *(part.file for part in parts)))))
        numbering = self._numbering(group.added, lengths) if name == TABLE else None
        stamps = (numbering.first_episode, numbering.first_index, numbering.tasks) if numbering else None
        content = fingerprint([part.id for part in parts], self._files[group.base].checksum if group.base else stamps)
        is_copied = parts[0].recipe == COPIED
        is_new_copy = is_copied and not group.base and len(read) == 1 and content not in self._by_content
        is_whole = is_new_copy and not self._must_cut(group, read[0])
        source, source_checksum = plan.locate(read[0])
        published = self._by_content.get(source_checksum if is_whole else content)
        for index, part, length in zip(group.added, parts, lengths, strict=True):
            start += part.margins[0]
            span = part.span if is_whole or not part.span else (float(start / fps), float((start + length) / fps))
            placed = replace(part, file=path, start=start, span=span)
            # The episodes of a new file are checked, even if their places stay.
            if placed != part or not published:
                plan.place(index, name, placed)
            start += length + part.margins[1]
        if published:
            return OutputFile(path, published)
        sources = [
            (file, known) for file, known in map(plan.locate, [at for at in read if at not in self._files]) if known
        ]
        links, record = any(file in plan.shareable for file, _ in sources), FileRecord(0, "", "", content, packing)
        pack = partial(PackTask, spans, self._info, numbering, sources, record, links=links)
        task: Callable[[Location], Task[FileRecord]] = (
            partial(CopyTask, source, source_checksum, packing, links=links) if is_whole else pack
        )
        repacks, is_steady = [file for file in read if file in self._files], is_whole and links and bool(packing)
        return OutputFile(path, "", task, repacks, frames - sum(lengths), is_steady)

    def _numbering(self, episodes: list[int], lengths: list[int]) -> Numbering:
        plan = self._plan
        tasks = [(plan.tasks[text], rows) for index in episodes for text, rows in plan.entries[index].tasks]
        # The columns may outlast the last label, while episodes are archived.
        recipe = plan.record(episodes[-1]).parts[self._name].recipe
        is_labelled = plan.root.review_labels or unlabelled(recipe) != recipe
        labels = sorted(labels_among(self._info.features)) if is_labelled else []
        return Numbering(episodes[0], plan.first_frames[episodes[0]], lengths, tasks, labels)

    def _must_cut(self, group: Group, file: str) -> bool:
        """A video that cannot be cut between its episodes is copied whole, with the frames that no episode uses."""
        plan, fps = self._plan, self._info.fps
        assert plan.locate
        parts = [(plan.entries[index].length, plan.record(index).parts[self._name]) for index in group.added]
        spans = [
            (part.span[0] - part.margins[0] / fps, length + sum(part.margins)) for length, part in parts if part.span
        ]
        frames = sum(count for _, count in spans)
        with VideoReader(plan.locate(file)[0], fps) as video:
            if parts[0][1].header:
                return len({start for start, _ in spans}) < len(spans) or video.stream.frames > frames
            return video.can_cut(spans)


def pack(plan: VersionPlan, name: str) -> list[tuple[Group, OutputFile]]:
    """The files of the table or of one camera, numbered as v3.0 has them."""
    packer, camera = Packer(plan, name), None if name == TABLE else name
    files = [(group, packer.output(group, file_path(camera, number))) for number, group in enumerate(packer.groups())]
    for index, first in plan.repeats.items() if camera else ():
        if index in plan.records or first in plan.records:
            own, shared = (plan.record(at).parts[name] for at in (index, first))
            if own != (placed := replace(shared, pictures=own.pictures)):
                plan.place(index, name, placed)
    return files


def _extend(spans: list[Span], span: Span) -> None:
    if spans and spans[-1][0] == span[0] and spans[-1][1] + spans[-1][2] == span[1]:
        spans[-1] = span[0], spans[-1][1], spans[-1][2] + span[2]
    else:
        spans.append(span)


@dataclass(frozen=True)
class PackTask:
    """Writes one output file from spans. `sources` are the source's files among those, each with its checksum."""

    spans: list[Span]
    info: Info
    numbering: Numbering | None
    sources: Sequence[tuple[Location, str]]
    record: FileRecord
    """Still without its size and checksum."""
    target: Location
    links: bool = False
    """Whether a source that the file comes out equal to takes its place, as a member's last video does in an append."""

    @property
    def subject(self) -> str:
        return str(self.target)

    def __call__(self) -> FileRecord:
        with self.target.writing() as path:
            if self.numbering:
                self._join_tables(path, self.numbering)
            else:
                video_writer.join(path, self.spans, Fraction(self.info.fps))
            for file, expected in self.sources:
                if file.checksum() != expected:
                    raise changed_while_copied(file)
            with path.open("rb") as written:
                record = replace(self.record, checksum=checksum(written), size=written.tell())
        for file, expected in self.sources if self.links else ():
            if expected == record.checksum and file.link_to(self.target) and self.target.checksum() != expected:
                raise changed_while_copied(file)
        return record

    def _join_tables(self, path: Path, numbering: Numbering) -> None:
        episode_ends = np.cumsum(numbering.lengths)
        task_indices, task_lengths = np.array(numbering.tasks, np.int64).T
        task_ends = np.cumsum(task_lengths)
        with TableWriter(path, hub_metadata(self.info.features)) as writer:
            for block in _blocks(self.spans):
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
                last = {name: columns.pop(name) for name in numbering.last_columns if name in columns}
                writer.write(pa.table(columns | last))


def _blocks(spans: Sequence[Span]) -> Iterator[pa.Table]:
    """Their rows. Those of short episodes come together, since each block costs as much as thousands of rows."""
    held, size = list[pa.Table](), 0
    for file, own in itertools.groupby(spans, lambda span: span[0]):
        with closing(TableReader(file)) as reader:
            for block in (block for _, start, count in own for block in reader.read(start, count)):
                if held and (size >= BLOCK_BYTES // 8 or not block.schema.equals(held[0].schema)):
                    yield pa.concat_tables(held)
                    held, size = [], 0
                held.append(block)
                size += block.nbytes
    yield pa.concat_tables(held)
