"""An episode that is opened for reading: its content, and the recipe of each part that is to be made of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from robodata_pipelines.dataset.features import INDEX_COLUMNS, Feature
from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.dataset.pictures import Pictures
from robodata_pipelines.dataset.tables import TableReader
from robodata_pipelines.dataset.video_writer import Encoding
from robodata_pipelines.hashing import RecipeStep, fingerprint, recipe
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord, EpisodeSummary, Lineage, Part, TaskRuns
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.model import Attributes
from robodata_pipelines.remarks import Remark
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import cached_handle

Block = dict[str, "pa.Array | pa.ChunkedArray | list[Array]"]
"""Some rows: Arrow columns, and lists of pictures for the image columns that are to be encoded."""


@dataclass
class ReadReport:
    """What reading a part found out, once it has been read to the end."""

    digest: str = ""
    warnings: list[Remark] = field(default_factory=list)


class Content(ABC):
    """Reads one episode's rows and pictures, in a worker. It holds locations and no data, so it pickles cheaply."""

    @abstractmethod
    def digest(self, part: str) -> str:
        """A fingerprint of the source data behind a part. Reading the part leaves the same one in the report."""

    def old_digests(self, part: str) -> list[str]:
        """What manifest formats 1 and 2 may have stored in place of `digest`: see `migrations.sampled_digests`."""
        return []

    def cut(self, camera: str, path: Path, report: ReadReport) -> "Copy | None":
        """Writes a camera's video from the source's own packets, if that is wanted and can be done."""
        return None

    @abstractmethod
    def rows(self, report: ReadReport) -> Iterator[Block]: ...

    @abstractmethod
    def frames(self, camera: str, report: ReadReport) -> Iterator[Array]: ...


@dataclass(frozen=True)
class Wrapped(Content):
    """Hands another content on as it is. A step overrides `rows`, or `picture` for the frames of videos."""

    inner: Content

    def picture(self, camera: str, picture: Array) -> Array:
        return picture

    def digest(self, part: str) -> str:
        return self.inner.digest(part)

    def old_digests(self, part: str) -> list[str]:
        return self.inner.old_digests(part)

    def rows(self, report: ReadReport) -> Iterator[Block]:
        return self.inner.rows(report)

    def frames(self, camera: str, report: ReadReport) -> Iterator[Array]:
        return (self.picture(camera, picture) for picture in self.inner.frames(camera, report))


@dataclass(frozen=True)
class PublishedContent(Content):
    """An episode of the output itself."""

    table: Location
    start: int
    length: int
    pictures: Mapping[str, Pictures]

    def digest(self, part: str) -> str:
        return ""

    def rows(self, report: ReadReport) -> Iterator[Block]:
        with closing(TableReader(self.table)) as reader:
            for block in reader.read(self.start, self.length):
                yield {name: block[name] for name in block.column_names}

    def frames(self, camera: str, report: ReadReport) -> Iterator[Array]:
        return self.pictures[camera].at(range(self.length))


@dataclass(frozen=True)
class SourceFile:
    """A file of the source that goes into the output as it is. `signature` changes whenever it may have."""

    location: Location
    signature: str
    checksum: str = ""
    """If its own manifest gives it."""
    is_shareable: bool = False
    """Whether the output may link to it. Only robodata is known never to rewrite a video in place."""

    @property
    def alias(self) -> str:
        """What a part calls it, until that is published."""
        return f"source/{self.signature}"


@dataclass(frozen=True, slots=True)
class Copy:
    """An episode's video that is copied: its file, and when it starts and stops there. See `Part` for the rest."""

    file: SourceFile
    start: float
    stop: float
    margins: tuple[int, int] = (0, 0)
    pictures: PictureSummary | None = None
    header: str = ""
    size: int = 0
    digest: str = ""


@dataclass(frozen=True, slots=True)
class StoredTable:
    """An episode's rows in a file of the source, with the `id` and `size` of the part that they were made as."""

    file: SourceFile
    start: int
    length: int
    id: str
    size: int

    def holds(self, rows: pa.Table) -> bool:
        """Whether these are all its rows, but for the columns that packing numbers."""
        reader = cached_handle("stored table", self.file, lambda: TableReader(self.file.location))
        stored = pa.concat_tables(reader.read(self.start, self.length))
        return bool(stored.select([name for name in stored.column_names if name not in INDEX_COLUMNS]).equals(rows))


@dataclass(frozen=True, kw_only=True, slots=True)
class Episode:
    """Its parts are its table and a video for each camera: made, or copied."""

    source: str
    recording: str
    signature: str
    length: int
    tasks: TaskRuns
    attributes: Attributes
    content: Content
    features: dict[str, Feature]
    recipes: dict[str, str]
    """For each part that is made. No two are equal, since a part is found again by its recipe."""
    encodings: dict[str, Encoding]
    copies: dict[str, Copy] = field(default_factory=dict)
    stored_table: StoredTable | None = None
    """If its rows come out as they are there, they are packed from there, and get no file of their own."""
    absent_chunks: tuple[str, ...] = ()
    added_up: tuple[str, ...] = ()
    """The features whose recorded rows are each a step's change, and are added up for the dataset's rate."""
    reading: str = ""
    lineage: Lineage = field(default_factory=Lineage)
    summary: EpisodeSummary | None = None
    """If its source knows it, and its numbers stay as they are there."""
    own_columns: dict[str, Any] = field(default_factory=dict)
    """What its source's writer has added to its row of meta/episodes."""
    seconds: float = 0
    """The time that reading all of it is allowed."""
    is_read_whole: bool = False
    """Whether making any part takes a read of all its data, so that one task has to make them all."""

    @property
    def key(self) -> str:
        """A fingerprint of all that its record follows from, but for its name and its tasks."""
        copies = {
            name: copy.digest or (copy.file.signature, copy.start, copy.stop) for name, copy in self.copies.items()
        }
        source = self.signature, self.reading, self.length, self.absent_chunks, self.attributes, self.own_columns
        return fingerprint(source, self.recipes, copies, repr(self.lineage))[:16]

    def recipes_with(self, table_step: RecipeStep) -> dict[str, str]:
        """For a step that changes its rows."""
        return self.recipes | {TABLE: recipe(self.recipes[TABLE], table_step)}

    def pixels(self, parts: Iterable[str]) -> int:
        """How many the videos among these parts hold."""
        videos = (self.encodings[part] for part in parts if part != TABLE)
        return self.length * sum(video.height * video.width for video in videos)

    def record(self, parts: dict[str, Part], warnings: Iterable[Remark]) -> EpisodeRecord:
        if self.summary and TABLE in parts:
            parts = parts | {TABLE: replace(parts[TABLE], summary=self.summary)}
        return EpisodeRecord(
            self.source,
            self.recording,
            self.signature,
            self.length,
            self.tasks,
            parts,
            warnings=tuple(warnings),
            absent_chunks=self.absent_chunks,
            attributes=self.attributes,
            reading=self.reading,
            lineage=self.lineage,
            own_columns=fingerprint(self.own_columns) if self.own_columns else "",
        )
