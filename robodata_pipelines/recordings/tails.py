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


def check_tail(reader: StreamReader, streams: Sequence[Stream], source: str) -> Iterator[Remark]:
    """Raises if the pictures confirm that an episode's last rows were never written, and warns if there are none."""
    signals = [one for one in streams if roles.is_signal(one.key) and one.form == "array" and len(one.shape) < 2]
    signals = [one for one in signals if one.rows and not one.lacks_chunks and not one.unwritten]
    if not signals or not all(_is_blank(reader, one, one.rows - 1) for one in signals):
        return
    used = (np.flatnonzero(reader.values(one, range(one.rows)).reshape(one.rows, -1).any(axis=1)) for one in signals)
    written, rows = max(int(one[-1]) + 1 if len(one) else 0 for one in used), min(one.rows for one in signals)
    cameras = [one for one in streams if apparent_kind(one) == "camera" and one.rows >= rows]
    blank = [one for one in cameras if _is_blank(reader, one, rows - 1)]
    text = f"all zero from row {written} of {rows} on, as when a recorder stops early in arrays of a fixed size"
    if 0 < written < rows and any(not _is_blank(reader, one, 0) for one in blank):
        raise BadEpisodeError(f"its numbers and pictures are {text}. Cut the arrays to {written} rows, or `exclude` it")
    if rows - written >= _SHORTEST and len(signals) > 1 and len(blank) == len(cameras):
        remark = warning(
            "zero_tail",
            "The action and the state end in zeros, as when a recorder stops early in arrays of a fixed size. If so, "
            "cut the arrays or `exclude` the episode.",
            [source],
        )
        yield replace(remark, detail=f"from row {written} of {rows}")


def _is_blank(reader: StreamReader, stream: Stream, row: int) -> bool:
    return not row_bytes(next(reader.blocks(stream, range(row, row + 1))))[0].strip(b"\0")
