"""Reads the episodes of a LeRobot v3.0 dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.features import BOOKKEEPING, INDEX_COLUMNS, Feature
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.pictures import Pictures
from robodata_pipelines.dataset.reader import VideoSpan
from robodata_pipelines.dataset.tables import TableReader, to_arrow, to_numpy
from robodata_pipelines.engine.episodes import Block, ReadReport
from robodata_pipelines.errors import BadEpisodeError, RobodataError, StorageError
from robodata_pipelines.hashing import Hasher, fingerprint
from robodata_pipelines.manifest.records import TABLE
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.mapping.columns import Column, Reading, exact_cast
from robodata_pipelines.recordings.mapping.plan import PlannedEpisode
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.row_map import Follow, Steps, followed, steps_at, upsampled
from robodata_pipelines.recordings.streams import StreamReader, rows_for
from robodata_pipelines.sources.content import MappedContent
from robodata_pipelines.sources.lerobot_times import TimeShift, has_times, moved_events, shifted_notes, with_cameras
from robodata_pipelines.steps.annotations import FLIPS, Window, with_moved_places
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import cached_handle, close_cached_handles


class DatasetReader(StreamReader):
    """Reads features as streams. `signatures` are those of its files when the dataset was opened."""

    def __init__(self, folder: Location, info: Info, signatures: Mapping[str, str]) -> None:
        super().__init__(folder)
        self.info, self._signatures = info, signatures

    def close(self) -> None:
        close_cached_handles()

    def skimming(self) -> StreamReader:
        return self

    def turn_to(self, recording: str) -> None:
        """Episodes share files, so those stay open."""

    def pictures(self, stream: Stream) -> Pictures:
        feature, signature = self.info.features[stream.key], self._signatures[stream.file]
        span = VideoSpan(stream.file, stream.seconds, 0)
        return Pictures(
            stream.key, feature, 0, stream.rows, self.folder / stream.file, signature, self.info.fps, span, 0
        )

    def tables(self, slot: str, table: Stream, rows: Steps, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Each slot reads on from where it stopped, so a file's episodes cost one pass."""
        key = self.folder / table.file, self._signatures[table.file], columns
        reader = cached_handle(f"table {slot}", key, lambda: TableReader(self.folder / table.file, columns))
        position, wanted = rows[0], np.array(rows)
        for block in reader.read(table.start + rows[0], rows[-1] + 1 - rows[0]):
            first, stop = np.searchsorted(wanted, (position, position + block.num_rows))
            yield block.take(to_arrow(wanted[first:stop] - position)) if rows.step != 1 else block
            position += block.num_rows

    def blocks(self, stream: Stream, rows: range) -> Iterator[Array]:
        key, feature = stream.key, self.info.features[stream.key]
        if feature.dtype == "video":
            yield from (picture[None] for picture in self.pictures(stream).at(rows))
            return
        for column in (table[key] for table in self.tables(f"column {key}", stream, rows, [key]) if table.num_rows):
            if feature.is_number:
                yield exact_cast(to_numpy(column, stream.shape, key), stream.dtype, key)
            elif feature.dtype == "string":
                yield np.array([text or "" for text in column.to_pylist()], object)
            else:
                yield np.array(list(_contents(column, feature, key)), object)

    def part(self, stream: Stream, rows: range, beside: Sequence[tuple[Stream, range]] = ()) -> Stream:
        start, seconds = stream.start + rows.start, stream.seconds + rows.start / float(self.info.fps)
        return replace(stream, rows=len(rows), start=start, seconds=seconds)

    def check_unchanged(self, path: str) -> None:
        entry = (self.folder / path).entry()
        if entry is None or entry.link_signature != self._signatures[path]:
            raise StorageError(f"{self.folder / path} changed while it was read, so nothing was published. Run again.")


@dataclass(frozen=True)
class DatasetContent(MappedContent):
    """Hands on the columns that no setting changes, with their writer's types. `table` stands for its rows."""

    reader: DatasetReader
    table: Stream
    is_retimed: bool
    is_by_row: bool = False
    """Whether row n goes with frame n, whatever its timestamp."""

    _moved_columns: dict[str, pa.Array] = field(default_factory=dict, compare=False)
    """While its rows are read."""

    def rows(self, report: ReadReport) -> Iterator[Block]:
        try:
            yield from super().rows(report)
        finally:
            self._moved_columns.clear()

    @property
    def is_as_stored(self) -> bool:
        columns = {(column.name, column.as_stored) for column in self.planned.columns}
        return not (self.is_retimed or self.marks_success or self.planned.piece) and columns == {
            (stream.key, True) for stream in self.planned.raw.streams
        }

    @property
    def shift(self) -> TimeShift | None:
        """None if each row stays at its time."""
        before, kept = self.reader.info.fps, self.planned.kept
        first = round(self.table.seconds * before)
        is_same = len(kept) == self.table.rows and before == self.fps and not self.planned.raw.label
        return None if is_same else TimeShift(steps_at(kept, range(len(kept)), first), before, self.fps)

    @property
    def _languages(self) -> list[Column]:
        features = self.reader.info.features
        return [column for column in self._columns(TABLE) if features[column.inputs[0].key].dtype == "language"]

    @property
    def _cameras(self) -> dict[str, str | None]:
        """Those that get another name, or are left out."""
        names = {column.inputs[0].key: column.name for column in reversed(self.planned.columns) if column.picture}
        return {key: names.get(key) for key in self.reader.info.pictures if names.get(key) != key}

    @property
    def _flips(self) -> dict[str | None, Window]:
        """By the source's name of each camera; and under None, if it is the only one."""
        flips = {column.inputs[0].key: column.picture.flip for column in self.planned.columns if column.picture}
        windows = [(key, FLIPS[flip]) for key, flip in flips.items() if flip in FLIPS]
        return dict([*windows, *((None, window) for _, window in windows if len(self.reader.info.pictures) == 1)])

    @property
    def moves(self) -> str:
        language = self._languages and (self.shift or self._cameras or self._flips)
        return super().moves + (f" {self.shift} {self._cameras} {self._flips}" if language else "")

    def _reader(self) -> StreamReader:
        return self.reader

    def _digest(self, part: str, reading: Reading) -> str:
        return self.digest(part)

    def digest(self, part: str) -> str:
        first, whole = self.planned.trimmed[0], self._of_all_rows(part)
        whole = fingerprint(whole, self.moves) if part == TABLE and self.moves else whole
        whole = fingerprint(whole, self.planned.success) if part == TABLE and self.marks_success else whole
        return fingerprint(whole, first) if first else whole

    def old_digests(self, part: str) -> list[str]:
        return []

    def _of_all_rows(self, part: str) -> str:
        """By value, so that neither the place in the file nor the grouping of rows matters."""
        reader, features, digests = self.reader, self.reader.info.features, {}
        keys = {source.key for column in self._columns(part) for source in column.inputs}
        streams = (stream for stream in self.planned.raw.streams if stream.key in keys)
        for stream in (stream for stream in streams if features[stream.key].dtype == "video"):
            digests[stream.key] = reader.pictures(stream).video().digest(stream.seconds, stream.rows)
            reader.check_unchanged(stream.file)
            if part != TABLE:
                return digests[stream.key]
        hashers: dict[str, Hasher] = {}
        columns = None if part == TABLE else [*keys]
        for block in reader.tables(f"digest {part}", self.table, range(self.table.rows), columns):
            for name in (name for name in block.column_names if name not in INDEX_COLUMNS):
                hasher = hashers.setdefault(name, Hasher(str(block[name].type).encode()))
                for content in _contents(block[name], features.get(name), name):
                    hasher.update(content)
        for stream in (stream for stream in self.planned.raw.streams if stream.row_map and stream.key in hashers):
            hashers[stream.key].update(repr(reader.values(stream, range(stream.samples)).tolist()).encode())
        reader.check_unchanged(self.table.file)
        return fingerprint(digests | {name: hasher.hexdigest() for name, hasher in hashers.items()})

    def _block(self, reading: Reading, frames: range) -> Block:
        rows = steps_at(self.planned.kept, frames)
        stored, info = pa.concat_tables(self.reader.tables("rows", self.table, rows)), self.reader.info
        is_timed = info.videos and not self.is_by_row
        times = to_numpy(stored["timestamp"], (), "timestamp") - self.table.seconds if is_timed else None
        if times is not None and not (np.abs(times.astype(np.float64) * float(info.fps) - np.array(rows)) < 0.5).all():
            raise RobodataError(
                f"The timestamps of {self.planned.raw.source} in {self.folder / self.table.file} are not frame_index / "
                "fps, so its rows and frames cannot be paired. Write the source again."
            )
        names = {column.inputs[0].key: column.name for column in self._columns(TABLE) if column.as_stored}
        # A column that info.json does not declare goes on too, for the build's checks to name.
        names |= {key: key for key in stored.column_names if key in BOOKKEEPING or key not in info.features}
        if self.is_by_row:
            # Each episode has a file of its own, whose columns need not be those of the others.
            if absent := [key for key in names if key not in stored.column_names]:
                raise BadEpisodeError(f"{self.table.file} has no column '{absent[0]}'. `exclude` it, or `drop` that")
            names = {key: name for key, name in names.items() if key in info.features and key not in BOOKKEEPING}
        made = super()._block(reading, frames)
        block = {names[key]: stored[key] for key in stored.column_names if key in names}
        block |= {name: column for name, column in made.items() if self.is_retimed or name not in BOOKKEEPING}
        if self.planned.piece and not self.is_retimed:
            block |= {name: made[name].cast(stored[name].type) for name in made if name in BOOKKEEPING}  # type: ignore[union-attr]
        return block | {name: column[frames.start : frames.stop] for name, column in self._moved(reading).items()}

    def _moved(self, reading: Reading) -> dict[str, pa.Array]:
        """All frames of the columns that no setting changes, and that have more to do than to give up rows."""
        columns, kept, languages = self._moved_columns, self.planned.kept, self._languages if self.moves else ()
        for column in (column for column in self._columns(TABLE) if column.as_stored and column.name not in columns):
            stream = reading.streams[column.inputs[0].key]
            follow = column.follow(stream, kept)
            if follow is Follow.SAMPLE and column not in languages and not column.methods:
                continue
            tables = self.reader.tables(f"column {stream.key}", stream, range(stream.as_recorded.rows), [stream.key])
            stored = pa.concat_tables(tables)[stream.key].combine_chunks()
            if column in languages:
                columns[column.name] = self._moved_language(stored, stream.key)
            elif column.methods:
                columns[column.name] = stored.take(rows_for(kept, column.method(), stream.rows))
            else:
                feature = self.reader.info.features[stream.key]
                columns[column.name] = _followed(stored, feature, self.planned, follow, stream, column.name)
        return columns

    def _moved_language(self, stored: pa.Array, key: str) -> pa.Array:
        if has_times(stored):
            notes = stored.take(np.array(self.planned.kept))
            notes = shifted_notes(notes, self.shift) if self.shift else notes
        else:
            # An event is about its own picture, so a review's cut takes it away with that.
            first = self.planned.piece.frames.start if self.planned.piece else 0
            notes = moved_events(stored, self.planned.uncut.kept)[first : first + self.planned.length]
        notes = with_moved_places(notes, self._flips, key, self.planned.raw.source) if self._flips else notes
        return with_cameras(notes, self._cameras)

    def frames(self, camera: str, report: ReadReport) -> Iterator[Array]:
        column, reading, frames = self._columns(camera)[0], self._reading(), range(self.planned.length)
        if column.as_stored:
            pictures = self.reader.pictures(reading.streams[column.inputs[0].key])
            yield from pictures.at(rows_for(self.planned.kept, column.method(), pictures.length).tolist())
        else:
            yield from reading.pictures(column, frames)
        report.digest = self.digest(camera)


def _followed(
    column: pa.Array, feature: Feature, planned: PlannedEpisode, follow: Follow, stream: Stream, name: str
) -> pa.Array:
    """In its writer's own type."""
    taken, uncut = np.array(planned.kept), np.array(planned.uncut.kept)
    if not (feature.is_number or feature.dtype == "string"):
        return column.take(taken)
    values = to_numpy(column, stream.shape, stream.key) if feature.is_number else np.array(column.to_pylist(), object)
    is_upsampled, name = planned.stride < 1, f"{name} {stream.key}"
    rows = upsampled(values, uncut, follow, name) if is_upsampled else followed(values, uncut, values[uncut], follow)
    if planned.piece:
        rows = planned.piece.rows(values[uncut] if rows is None else rows, follow)
    if rows is None or np.array_equal(rows, values[taken]):
        return column.take(taken)
    rows = exact_cast(rows, values.dtype.name, stream.key)
    return to_arrow(rows if pa.types.is_nested(column.type) else rows.ravel()).cast(column.type)


def _contents(column: pa.ChunkedArray, feature: Feature | None, name: str) -> Iterator[bytes]:
    if feature and feature.is_number:
        yield to_numpy(column, feature.shape, name).tobytes()
        return
    for cell in column.to_pylist():
        is_image = isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes)
        yield cell["bytes"] if is_image else repr(cell).encode()
