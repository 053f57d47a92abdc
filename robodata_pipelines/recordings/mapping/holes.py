"""Finds the parts of arrays that were never stored, and read as zeros."""

import math
from collections.abc import Iterable, Iterator

from robodata_pipelines.errors import some
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.kinds import is_required
from robodata_pipelines.recordings.mapping.columns import ACTION, STATE, Column
from robodata_pipelines.recordings.mapping.feature_set import Candidate
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.remarks import Remark, about, set_aside, warning


def absent_chunks(streams: Iterable[Stream], columns: Iterable[Column]) -> tuple[str, ...]:
    """The pictures, actions and states that lack zarr chunks."""
    used = {source.key for column in columns for source in column.inputs}
    return tuple(stream.key for stream in streams if stream.lacks_chunks and stream.key in used and is_required(stream))


def check_stored(candidates: list[Candidate]) -> Iterator[Remark]:
    """HDF5 and zarr read what was never stored as zeros. Sets an episode aside where they cannot be meant, or warns."""
    written = {stream.key for candidate in candidates for stream in candidate.aligned.streams if not stream.unwritten}
    for candidate in candidates:
        if not (holes := [stream for stream in candidate.aligned.streams if stream.unwritten or stream.lacks_chunks]):
            continue
        columns = sorted(
            candidate.features.columns.values(), key=lambda column: (column.is_required, column.name in (STATE, ACTION))
        )
        used = {part.key: column for column in columns for part in column.inputs}
        source, holes = candidate.raw.source, [hole for hole in holes if hole.key in used]
        blank = [hole.key for hole in holes if hole.unwritten and hole.key in written and used[hole.key].is_required]
        lost = [hole.key for hole in holes if _is_lost(hole, used[hole.key])]
        if blank:
            reason = f"part of '{some(blank)}' was never written, as after an interrupted save. Record it again"
            yield set_aside("unwritten", source, reason)
        elif lost and candidate.settings.missing_chunks != "zeros":
            remedy = "Copy them again, or set `missing_chunks: zeros` if zeros are meant"
            yield set_aside("lost_chunks", source, f"chunks of '{some(lost)}' are missing. {remedy}")
        else:
            for hole in holes:
                # Rewards and flags are zero in most chunks.
                if hole.has_no_chunk or not (roles.outcome(hole.key) or hole.dtype == "bool"):
                    text = f"{'has no chunk' if hole.has_no_chunk else 'is in part not'} stored, and reads as zeros."
                    remedy = "If zeros are not meant, copy the recording again."
                    yield about(hole.key, warning("absent_chunks", f"{text} {remedy}", [source]))


def _is_lost(stream: Stream, column: Column) -> bool:
    """Zarr stores no chunk that is all zero. A gripper can be so for long, an arm for a step, and a camera hardly."""
    is_arm = column.name in (STATE, ACTION) and (stream.shape == column.shape or math.prod(stream.shape) > 2)
    is_lost = (is_arm and stream.chunk_bytes > stream.row_bytes) or column.kind in ("camera", "depth")
    return stream.lacks_chunks and not stream.has_no_chunk and is_lost
