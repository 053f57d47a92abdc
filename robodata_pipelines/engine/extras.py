"""What a source holds beside its episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.dataset.metadata import Stats
from robodata_pipelines.engine.episodes import SourceFile
from robodata_pipelines.manifest.integrity import Published
from robodata_pipelines.manifest.root import CARD, FileRecord
from robodata_pipelines.manifest.sharing import ignored_lines, is_description, read_licenses
from robodata_pipelines.storage.location import Location


@dataclass(frozen=True)
class Credits:
    """What a dataset says about itself. It is handed on, but is no part of a version id."""

    cards: dict[str, bytes] = field(default_factory=dict)
    """By path: its own card, and those of its members."""
    licenses: dict[str, str] = field(default_factory=dict)
    """Those of its members, by their public names."""
    ignored: Sequence[str] = ()
    """The lines of its .gitignore."""
    tasks: Sequence[str] = ()
    """Those that its card may list."""

    @classmethod
    def read(cls, folder: Location, paths: Sequence[str], tasks: Sequence[str] = ()) -> Self:
        cards = {path: (folder / path).read_if_present() for path in paths if is_description(path) and CARD in path}
        present = {path: content for path, content in cards.items() if content}
        return cls(present, read_licenses(folder), ignored_lines(folder), tasks)


@dataclass(frozen=True)
class Extras:
    """What a dataset holds beside its episodes, and hands on to the output."""

    files: dict[str, SourceFile] = field(default_factory=dict)
    json_files: dict[str, Any] = field(default_factory=dict)
    made_files: dict[str, bytes] = field(default_factory=dict)
    """By path: those that the source has made for this output, such as a united table of subtasks."""
    stats: Stats = field(default_factory=dict)
    own_columns: pa.Schema | None = None
    """Those that its writer has added to meta/episodes."""
    credits: Credits = field(default_factory=Credits)
    members: dict[str, str] = field(default_factory=dict)
    """For a merge: the public name of each member that could be read."""

    def with_unchanged_tables(self, published: Published | None) -> Self:
        """A parquet file names the pyarrow that wrote it. Another one's bytes must not make a new version."""
        kept = {}
        for path, made in self.made_files.items():
            if published and path.endswith(".parquet") and published.is_intact(path):
                old = (published.folder / path).read_bytes()
                is_whole = FileRecord.of(old).checksum == published.root.files[path].checksum
                if old != made and is_whole and _table(old).equals(_table(made), check_metadata=True):
                    kept[path] = old
        return replace(self, made_files=self.made_files | kept)


def _table(content: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)


def joined_columns(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """All their columns. One whose types do not go together holds text."""
    types: dict[str, pa.DataType] = {}
    for column in (column for schema in schemas for column in schema):
        both = [pa.schema({column.name: kind}) for kind in (types.get(column.name, column.type), column.type)]
        try:
            types[column.name] = pa.unify_schemas(both, promote_options="permissive").types[0]
        except pa.ArrowException:
            types[column.name] = pa.string()
    return pa.schema(types)
