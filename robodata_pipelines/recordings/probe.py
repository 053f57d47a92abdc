"""Says what the rows of a stored array are: numbers, text, encoded pictures, or nothing that can be carried."""

import posixpath
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.facts import name_list, single_value, unit_of
from robodata_pipelines.recordings.formats.container import Stored, Tree
from robodata_pipelines.recordings.model import Omission, Stream
from robodata_pipelines.recordings.streams import StreamReader, row_bytes
from robodata_pipelines.recordings.topics import short_key

_SMALLEST_PICTURE_FILE = 60
_SENSOR_SIZES = ((480, 640), (720, 1280), (1080, 1920), (480, 848), (360, 640), (240, 320))


def probe(key: str, stored: Stored, tree: Tree, reader: StreamReader) -> dict[str, Stream | Omission]:
    """A stream for the array, or for each field of its records; or the reason why it is left out."""
    path = stored.path
    if not stored.shape:
        return {key: single_value(key)}
    attrs = tree.attrs.get(posixpath.dirname(path), {}) | tree.attrs.get(path, {})
    names = (name_list(tree.attrs.get(path, {}).get(name)) for name in ("names", "columns", "labels", "joint_names"))
    base = Stream(
        key,
        stored.file,
        stored.path,
        stored.rows,
        stored.shape[1:],
        "",
        chunk_bytes=stored.chunks[0] * stored.row_bytes if stored.chunks else 0,
        unwritten=stored.unwritten,
        names=next(filter(None, names), ()),
        unit=unit_of(attrs.get("unit") or attrs.get("units") or attrs.get("depth_unit")),
        role=tree.roles.get(path, ""),
        alias=short_key(key) if tree.roles.get(path) == "camera" else "",
        is_by_name=path in tree.by_name,
    )
    members = {replace(base, key=f"{key}/{name}", member=name): stored.dtype[name] for name in stored.dtype.names or ()}
    dtypes = members or {base: stored.dtype}
    typed = {stream.key: _typed(stream, dtype, stored, reader) for stream, dtype in dtypes.items()}
    return {name: Omission(outcome) if isinstance(outcome, str) else outcome for name, outcome in typed.items()}


def holds_video(stored: Stored, reader: StreamReader) -> bool:
    """Whether an array is one whole mp4: a row of bytes, or a single opaque value."""
    is_row = stored.dtype == np.uint8 and len(stored.shape) == 1 and stored.rows > _SMALLEST_PICTURE_FILE
    if is_row:
        return next(reader.container(stored.file).blocks(stored.path, 0, 8))[4:8].tobytes() == b"ftyp"
    is_opaque = stored.dtype.kind == "O" or stored.dtype.itemsize > _SMALLEST_PICTURE_FILE
    is_single = is_opaque and stored.shape in ((), (1,))
    with suppress(TypeError, ValueError):
        return is_single and reader.container(stored.file).content(stored.path)[4:8] == b"ftyp"
    return False


def _typed(stream: Stream, dtype: np.dtype[Any], stored: Stored, reader: StreamReader) -> Stream | str:
    shape, dtype = stream.shape + dtype.shape, dtype.base
    if 0 in shape:
        return "its rows are empty"
    padded = dtype == np.uint8 and len(shape) == 1 and shape[0] >= _SMALLEST_PICTURE_FILE
    if stored.rows and (padded or (dtype.kind in "OSV" and shape in ((), (1,)) and not dtype.names)):
        first = next(reader.blocks(stream, range(1)))
        # One damaged row must not turn a camera into something else.
        for row in dict.fromkeys((0, stored.rows // 2, stored.rows - 1)):
            block = next(reader.blocks(stream, range(row, row + 1)))
            if dtype.kind == "O" and not isinstance(block.flat[0], bytes | str | np.ndarray):
                return "it holds references or objects"
            if pixels.is_encoded(content := row_bytes(block)[0]):
                try:
                    shape, name = pixels.encoded_shape(content)
                except BadEpisodeError as error:
                    raise BadEpisodeError(f"'{stream.key}', row {row}: {error}") from None
                return replace(stream, shape=shape, dtype=name, form="encoded")
        if not padded:
            return _bytes_or_text(stream, first)
    if dtype.kind in "OSUT":
        is_single = shape in ((), (1,))
        return replace(stream, shape=(), dtype="object", form="text") if is_single else "it is a table of text"
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        return f"lerobot has no type for {dtype}"
    if len(shape) > 5:
        return "lerobot takes at most five axes in a row"
    return replace(stream, shape=shape, dtype=dtype.name)


def _bytes_or_text(stream: Stream, first: pixels.Array) -> Stream | str:
    content, row = row_bytes(first)[0], first.flat[0]
    shapes = [("uint16", 1), ("uint8", 1)] if "depth" in stream.key.lower() else [("uint8", 3)]
    for dtype, channels in shapes:
        for size in _SENSOR_SIZES:
            fits = len(content) == size[0] * size[1] * channels * np.dtype(dtype).itemsize
            if fits and (not isinstance(row, np.ndarray) or row.dtype.name in (dtype, "uint8")):
                return replace(stream, shape=(*size, channels), dtype=dtype, form="encoded")
    if isinstance(row, np.ndarray):
        return "its rows differ in length, and are neither JPEG, PNG nor the pixels of a common sensor size"
    try:
        content.decode()
    except UnicodeDecodeError:
        return "its rows are bytes that are neither UTF-8 text, JPEG nor PNG"
    return replace(stream, shape=(), dtype="object", form="text")
