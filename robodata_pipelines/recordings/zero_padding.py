"""Finds the zeros that are left when a recorder creates its arrays at full size, and stops early."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.kinds import apparent_kind
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.streams import StreamReader, row_bytes
from robodata_pipelines.remarks import Remark, warning

_SHORTEST = 3
"""Without a camera to confirm it, a shorter run of zeros may be a robot at rest."""


def check_padding(reader: StreamReader, streams: Sequence[Stream], source: str) -> Iterator[Remark]:
    """Raises if the pictures confirm that an episode's last rows were never written, and warns if there are none."""
    vectors = [stream for stream in streams if stream.form == "array" and len(stream.shape) < 2 and stream.rows]
    stored = [stream for stream in vectors if not stream.lacks_chunks and not stream.unwritten]
    signals = [stream for stream in stored if roles.is_signal(stream.key)]
    if not signals or not all(_is_blank(reader, stream, stream.rows - 1) for stream in signals):
        return
    written, rows = 0, min(stream.rows for stream in signals)
    for stream in signals:
        is_used = reader.values(stream, range(stream.rows)).reshape(stream.rows, -1).any(axis=1)
        written = max(written, int(np.flatnonzero(is_used).max(initial=-1)) + 1)
    cameras = [stream for stream in streams if apparent_kind(stream) == "camera" and stream.rows >= rows]
    blank = [stream for stream in cameras if _is_blank(reader, stream, rows - 1)]
    text = f"all zero from row {written} of {rows} on, as when a recorder stops early in arrays of a fixed size"
    if 0 < written < rows and any(not _is_blank(reader, stream, 0) for stream in blank):
        raise BadEpisodeError(f"its numbers and pictures are {text}. Cut the arrays to {written} rows, or `exclude` it")
    if rows - written >= _SHORTEST and len(signals) > 1 and len(blank) == len(cameras):
        text = "The action and the state end in zeros, as when a recorder stops early in arrays of a fixed size."
        remark = warning("zero_tail", f"{text} If so, cut the arrays or `exclude` the episode.", [source])
        yield replace(remark, detail=f"from row {written} of {rows}")


def _is_blank(reader: StreamReader, stream: Stream, row: int) -> bool:
    return not row_bytes(next(reader.blocks(stream, range(row, row + 1))))[0].strip(b"\0")
