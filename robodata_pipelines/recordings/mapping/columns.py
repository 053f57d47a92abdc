"""How one feature is made, and the reading that turns a stream's rows into the feature's values."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from robodata_pipelines import pixels
from robodata_pipelines.deferred import cv2
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.hashing import Hasher, RecipeStep, fingerprint, step
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.kinds import RANGE_MARGIN, Geometry, Kind
from robodata_pipelines.recordings.mapping.deltas import ABSOLUTE, Delta
from robodata_pipelines.recordings.mapping.values import ValueChange
from robodata_pipelines.recordings.model import ChecksumError, Stream
from robodata_pipelines.recordings.row_map import Follow, Piece, Steps, follow_of, followed, steps_at, upsampled
from robodata_pipelines.recordings.slices import KeySlice
from robodata_pipelines.recordings.streams import StreamReader, decode_row, decoded, row_bytes, rows_for

STATE, ACTION = "observation.state", "action"
_POLICY_INPUT = re.compile(r"action|observation\.(state|environment_state|.*(point_?clouds?|pcd))")
_BATCH_BYTES = 1 << 20


@dataclass(frozen=True)
class Picture:
    """What is done to each stored picture on its way into the dataset."""

    geometry: Geometry
    fourth: bool = False
    """Whether this is the fourth channel, rather than the first three."""
    fourth_value: float | None = None
    """What the fourth channel holds throughout, if it is left out for that reason."""
    pixel_range: int = 255
    may_be_dark: bool = False
    """Whether the settings give the range, so that pictures which use little of it are believed."""
    bgr: bool = False
    flip: str = "none"
    size: tuple[int, int] | None = None

    @property
    def step(self) -> RecipeStep:
        """The size is declared by the column's shape, and the stored shape by the digest."""
        channels_first = self.geometry.channels_first
        return step("picture", 1, self, "fourth", "fourth_value", "pixel_range", "bgr", "flip", first=channels_first)


@dataclass(frozen=True)
class Column:
    """How one feature is made: from which keys, and into what shape and type."""

    name: str
    kind: Kind
    inputs: tuple[KeySlice, ...]
    shape: tuple[int, ...]
    dtype: str
    picture: Picture | None = None
    ahead: int = 0
    """Row i of the feature comes from step i + ahead."""
    is_video: bool = False
    quality: int | None = None
    names: tuple[str, ...] = field(default=(), compare=False)
    unit: str = ""
    as_stored: bool = False
    """Whether it is a feature of a LeRobot dataset whose values no setting changes."""
    is_named: bool = False
    """Whether `rename` or `features` names it."""
    change: ValueChange | None = None
    delta: Annotated[Delta | None, Field(exclude=True)] = field(default=None, compare=False)
    methods: Annotated[tuple[str, ...], Field(exclude=True)] = field(default=(), compare=False)
    """How it gets to another rate: added up, or by a method for each input. A robot needs neither."""
    is_delta: Annotated[bool, Field(exclude=True)] = field(default=False, compare=False)
    """Whether info.json is to say that it holds each step's change, since its name may not."""

    @property
    def unchanged(self) -> "Column":
        plain = replace(self, delta=None, methods=())
        return replace(plain, change=None, shape=self.change.source, dtype="float64") if self.change else plain

    def method(self, number: int = 0) -> str:
        return self.methods[number] if self.methods else "previous"

    def follow(self, stream: Stream, kept: Steps) -> Follow:
        """How one of its inputs follows the row map. Where the frames are just the recorded rows, nothing has to."""
        if self.picture or self.ahead or not (stream.row_map or len(kept) < stream.rows or kept.step != 1):
            return Follow.SAMPLE
        return follow_of(self.name, stream.key, stream.dtype, stream.shape)

    @cached_property
    def is_required(self) -> bool:
        """Whether a policy may learn from it. An episode that lacks any other column is still of use."""
        key = self.inputs[0].key
        is_command = roles.role(key) == "action" and roles.holds_signal(key, self.dtype)
        is_input = self.kind in ("camera", "depth") or bool(_POLICY_INPUT.fullmatch(self.name))
        return self.is_named or is_command or is_input

    @property
    def step(self) -> RecipeStep:
        """Names and units only label the data, so changing them makes nothing again."""
        keys = [(source.key, {"picks": source.picks} if source.picks else source.part) for source in self.inputs]
        steps = {"picture": self.picture and self.picture.step, "change": self.change and self.change.step}
        return step(
            "column",
            1,
            self,
            "kind",
            "shape",
            "dtype",
            "ahead",
            "as_stored",
            "methods",
            keys=keys,
            delta=self.delta and asdict(self.delta),
            **steps,
        )


class FourthChannelVariesError(Exception):
    """A fourth channel that was constant in the sample is not. The build goes again, and keeps it."""


class DarkPictureError(BadEpisodeError):
    """Pictures in 0..1 came where the others are in 0..255."""


@dataclass
class Reading:
    """Reads one episode's columns, and takes a digest of what it reads."""

    reader: StreamReader
    streams: Mapping[str, Stream]
    kept: Steps
    """The steps that become frames."""
    piece: Piece | None = None
    _hashers: dict[tuple[str, int], Hasher] = field(default_factory=dict)
    _episodes: dict[str, Array] = field(default_factory=dict)
    _sums: dict[str, Array] = field(default_factory=dict)
    _folds: dict[tuple[str, int], Array | None] = field(default_factory=dict)
    _brightest: dict[str, float] = field(default_factory=dict)
    _dim_scenes: set[str] = field(default_factory=set)
    """The cameras in 0..255 that have shown a whole scene within 0..1. Darkness is even, or noise."""

    @property
    def length(self) -> int:
        return len(self.kept)

    def _folded(self, column: Column, number: int) -> Array | None:
        """All frames of one input, if rows that no frame takes bring something to them."""
        if (column.name, number) not in self._folds:
            stream, folded = self.streams[column.inputs[number].key], None
            if (follow := column.follow(stream, self.kept)) is not Follow.SAMPLE:
                stored = self.reader.values(recorded := stream.as_recorded, range(recorded.rows))
                kept = self.piece.uncut(self.kept) if self.piece else self.kept
                taken, sampled = stream.taken(kept), self.reader.values(stream, kept)
                if kept.step < 1:
                    folded = upsampled(stored, taken, follow, f"{column.name} {stream.key}")
                else:
                    folded = followed(stored, taken, sampled, follow)
                if self.piece:
                    folded = self.piece.rows(decoded(stream, sampled) if folded is None else folded, follow)
            self._folds[column.name, number] = folded
        return self._folds[column.name, number]

    def _blocks(self, column: Column, number: int, frames: range) -> Iterator[Array]:
        stream, folded = self.streams[column.inputs[number].key], self._folded(column, number)
        hasher = self._hashers.setdefault((column.name, number), Hasher(f"{stream.dtype} {stream.shape}".encode()))
        if column.delta and not frames.start:
            _feed(hasher, self.reader.values(stream.as_recorded, range(stream.as_recorded.rows)))
        steps = steps_at(self.kept, frames, column.ahead * max(self.kept.step, 1))
        sampled = self.reader.sampled(stream, steps, column.method(number))
        for block in sampled if folded is None else [folded[frames.start : frames.stop]]:
            _feed(hasher, block)
            yield block

    def skim(self, column: Column, frames: range, copy_to: Hasher | None = None) -> None:
        """Reads for the digest alone."""
        for number in range(len(column.inputs)):
            for block in self._blocks(column, number, frames):
                if copy_to:
                    _feed(copy_to, block)

    def digest(self) -> str:
        """Free of the features' names, so that renaming a camera keeps its video."""
        return fingerprint([hasher.hexdigest() for hasher in self._hashers.values()])

    def values(self, column: Column, frames: range) -> Array:
        """A numeric or text column."""
        if column.picture:
            return np.stack(list(self.pictures(column, frames))).reshape(-1, *column.shape)
        if not column.change:
            return self._joined(column, frames, column.dtype).reshape(-1, *column.shape)
        if not column.change.function:
            return self._fitted(column, self.changed(column, frames))
        if column.name not in self._episodes:
            self._episodes[column.name] = self._fitted(column, self.changed(column, range(self.length)))
        return self._episodes[column.name][frames.start : frames.stop]

    def changed(self, column: Column, frames: range) -> Array:
        """In whatever type and shape the change leaves them."""
        assert column.change
        dtype = np.result_type(*(self.streams[source.key].dtype for source in column.inputs)).name
        return column.change(self._joined(column, frames, dtype), column.name)

    def _fitted(self, column: Column, values: Array) -> Array:
        if values.shape[1:] != column.shape:
            shapes = f"{list(values.shape[1:])}, but {list(column.shape)} in another episode"
            raise BadEpisodeError(f"the function gave '{column.name}' rows of shape {shapes}. Mend it")
        return exact_cast(values, column.dtype, column.name)

    def _joined(self, column: Column, frames: range, dtype: str) -> Array:
        if not column.delta:
            return self._sampled(column, frames, dtype)
        if column.name not in self._sums:
            self._sums[column.name] = self._added_up(column, column.delta)
        sums = self._sums[column.name][frames.start : frames.stop]
        return sums if column.change else exact_cast(sums, dtype, column.name)

    def _added_up(self, column: Column, delta: Delta) -> Array:
        """All frames, in the recorded units. Inputs with clocks of their own are each added up over their own rows."""
        rows = self._sampled(column, range(self.length), "float64").reshape(self.length, -1).copy()
        scale = np.array((column.change and column.change.scale) or 1.0)
        scale, offset = np.where(scale == 0, 1, scale), np.array((column.change and column.change.offset) or 0.0)
        by_clock, start = dict[object, tuple[Stream, Array, list[int]]](), 0
        for source in column.inputs:
            stream = self.streams[source.key]
            count = stream.as_recorded.rows
            values = self.reader.values(stream.as_recorded, range(count)).reshape(count, -1)
            values = values[:, source.index or slice(None)]
            _, stored, places = by_clock.setdefault((stream.row_map, count), (stream, np.tile(rows[0], (count, 1)), []))
            stored[:, start : start + values.shape[1]] = values
            places += range(start, start := start + values.shape[1])
        for stream, stored, places in by_clock.values():
            changes = delta.between(stored * scale + offset, self._bounds(column, stream, delta), column.name)
            added = [place for place in places if delta.parts[place] != ABSOLUTE]
            rows[:, added] = ((changes - offset) / scale)[:, added]
        return rows

    def _bounds(self, column: Column, stream: Stream, delta: Delta) -> Array:
        """Where each frame's change begins among the stored rows, and where the last one's ends."""
        if delta.is_backward:
            steps = steps_at(self.kept, range(-1, self.length), 1)
            if isinstance(steps, range) or "linear" not in column.methods:
                return rows_for(steps, column.method(), stream.rows + 1).clip(min=1)
            return np.asarray(np.array(steps) + steps.shares).clip(min=1)
        steps = steps_at(self.kept, range(self.length + 1))
        if stream.row_map:
            taken = np.append(
                stream.row_map.rows, stream.row_map.rows[-1] + np.diff(stream.row_map.rows).max(initial=1)
            )
            # The rows that take the same sample share its change.
            first, stop = np.searchsorted(taken, taken), np.searchsorted(taken, taken, "right")
            places = taken + (np.arange(len(taken)) - first) / (stop - first)
            return np.asarray(places[np.minimum(np.array(steps), len(places) - 1)])
        if isinstance(steps, range):
            return np.array(steps)
        if steps.step < 1 or "linear" in column.methods:
            return np.asarray(np.array(steps) + steps.shares)
        # Whole steps, so that a frame's change leads to the next frame's state.
        return rows_for(steps, column.method(), stream.rows + 1)

    def _sampled(self, column: Column, frames: range, dtype: str) -> Array:
        parts = []
        for number, source in enumerate(column.inputs):
            stream = self.streams[source.key]
            try:
                blocks, is_folded = self._blocks(column, number, frames), self._folded(column, number) is not None
                # A sum may need a wider type than the stream's.
                values = np.concatenate([block if is_folded else decoded(stream, block) for block in blocks])
            except BadEpisodeError as error:
                error.key = "" if isinstance(error, ChecksumError) else source.key
                raise
            if source.index:
                values = values.reshape(len(values), *(stream.shape or (1,)))[..., source.index]
            parts.append(values if column.kind == "text" else exact_cast(values, dtype, source.key))
        return np.hstack([part.reshape(len(part), -1) for part in parts]) if len(parts) > 1 else parts[0]

    def pictures(self, column: Column, frames: range) -> Iterator[Array]:
        stream = self.streams[column.inputs[0].key]
        first = frames.start
        for block in self._blocks(column, 0, frames):
            # Small pictures are converted several at a time, but few enough to stay in the processor's cache.
            size = 1 if stream.form == "encoded" else max(1, _BATCH_BYTES * len(block) // block.nbytes)
            for start in range(0, len(block), size):
                yield from self._batch(column, stream, block[start : start + size], first + start)
            first += len(block)
        if frames.stop == self.length and column.name in self._dim_scenes and self._brightest[column.name] <= 1:
            cause = f"'{stream.key}' is read as 0..255 but never exceeds 1, so it would be black"
            remedy = f"Scale it like the others or `exclude` it. If it is so dark, set `cameras: {{{stream.key}: "
            raise DarkPictureError(f"{cause}. {remedy}{{pixel_range: 255}}}}`")

    def _batch(self, column: Column, stream: Stream, rows: Array, first: int) -> list[Array]:
        try:
            if stream.form == "encoded":
                return self._converted(column, decode_row(stream, row_bytes(rows)[0], column.kind == "labels")[None])
            return self._converted(column, decoded(stream, rows))
        except BadEpisodeError as error:
            if len(rows) == 1:
                raise BadEpisodeError(f"'{stream.key}', row {self.kept[first]}: {error}") from None
        return [self._batch(column, stream, rows[row : row + 1], first + row)[0] for row in range(len(rows))]

    def _converted(self, column: Column, rows: Array) -> list[Array]:
        how = column.picture
        assert how is not None
        batch = np.moveaxis(rows, 1, 3) if how.geometry.channels_first else rows.reshape(*rows.shape[:3], -1)
        if how.fourth_value is not None and (batch[..., 3] != how.fourth_value).any():
            raise FourthChannelVariesError(column.inputs[0].key)
        batch = batch[..., 3:] if how.fourth else batch[..., :3]
        if column.kind == "camera":
            batch = self._as_bytes(column, batch, how)
        else:
            batch = exact_cast(batch, column.dtype, column.inputs[0].key)
        down, across = (-1 if how.flip in (axis, "both") else 1 for axis in ("vertical", "horizontal"))
        pictures = list(batch[:, ::down, ::across])
        if how.bgr and batch.shape[3] == 3:
            pictures = [cv2.cvtColor(np.ascontiguousarray(picture), cv2.COLOR_BGR2RGB) for picture in pictures]
        if how.size:
            resize = pixels.resize_smooth if column.kind == "camera" else pixels.resize_nearest
            pictures = [resize(picture, how.size) for picture in pictures]
        if batch.shape[3] == 1 and column.kind in ("camera", "labels"):
            pictures = [np.repeat(picture, 3, axis=2) for picture in pictures]
        return pictures

    def _as_bytes(self, column: Column, picture: Array, how: Picture) -> Array:
        if picture.dtype == np.uint8:
            return picture
        low, high, top = float(picture.min()), float(picture.max()), how.pixel_range
        if not -RANGE_MARGIN * top <= low <= high <= (1 + RANGE_MARGIN) * top:
            key, other = column.inputs[0].key, 255 if top == 1 else 1
            cause = f"it has values from {low:.4g} to {high:.4g}, but this camera's pictures are in 0..{top}"
            remedy = f"Correct the episode; or, if all are like it, set `cameras: {{{key}: {{pixel_range: {other}}}}}`"
            raise BadEpisodeError(f"{cause}. {remedy}, or `kinds: {{{key}: numeric}}` if they are no pixels")
        if top == 255 and picture.dtype.kind == "f" and not how.may_be_dark:
            self._brightest[column.name] = max(high, self._brightest.get(column.name, 0))
            if high <= 1 and high - low > 0.3 and np.abs(np.diff(picture, axis=2)).mean() < 0.15 * (high - low):
                self._dim_scenes.add(column.name)
        values = np.ascontiguousarray(np.maximum(picture, 0) if low < 0 else picture, dtype=np.float32)
        return cv2.convertScaleAbs(values.reshape(len(values), -1), alpha=255 / top).reshape(picture.shape)


def _feed(hasher: Hasher, rows: Array) -> None:
    if rows.dtype.kind in "OT":
        for content in row_bytes(rows):
            hasher.update(len(content).to_bytes(8, "little") + content)
    else:
        hasher.update(np.ascontiguousarray(rows, rows.dtype.newbyteorder("=")).reshape(-1).view(np.uint8).data)


def exact_cast(values: Array, dtype: str, key: str) -> Array:
    """Floats may be rounded to a narrower float. Any other change of a value is refused."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if values.dtype.kind == "f" and cast.dtype.kind == "f":
            changed = np.isinf(cast) & np.isfinite(values)
        else:
            changed = (cast.astype(values.dtype) != values) | ((cast < 0) != (values < 0))
    if changed.any():
        raise BadEpisodeError(f"'{key}' holds {values[changed][0]}, which {dtype} cannot. Choose a wider `dtype`")
    return cast
