"""Arrays of which a part was never stored. HDF5 and zarr read that as zeros, without a word."""

from collections.abc import Iterable

from robodata_pipelines.errors import some
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.kinds import is_required
from robodata_pipelines.recordings.mapping.candidates import Candidate
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.recordings.mapping.mapper import STATE
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.remarks import Remark, about, set_aside, warning


def absent_chunks(streams: Iterable[Stream], columns: Iterable[Column]) -> tuple[str, ...]:
    """The pictures, actions and states that lack zarr chunks."""
    used = {source.key for column in columns for source in column.inputs}
    return tuple(stream.key for stream in streams if stream.lacks_chunks and stream.key in used and is_required(stream))


def fully_stored(candidates: list[Candidate]) -> tuple[list[Candidate], list[Remark]]:
    """Sets an episode aside where zeros cannot be meant, and says so where they may be."""
    written = {stream.key for one in candidates for stream in one.aligned.streams if not stream.unwritten}
    fitting, remarks = [], []
    for candidate in candidates:
        source, holes = (
            candidate.raw.source,
            [one for one in candidate.aligned.streams if one.unwritten or one.lacks_chunks],
        )
        columns = candidate.form.columns.values() if holes else ()
        used = {one.key: column for column in sorted(columns, key=lambda one: one.is_required) for one in column.inputs}
        holes = [stream for stream in holes if stream.key in used]
        unwritten = [one.key for one in holes if one.unwritten and one.key in written and used[one.key].is_required]
        lost = [
            one.key for one in holes if candidate.settings.missing_chunks != "zeros" and _is_lost(one, used[one.key])
        ]
        if unwritten:
            reason = f"part of '{some(unwritten)}' was never written, as after an interrupted save. Record it again"
            remarks.append(set_aside("unwritten", source, reason))
        elif lost:
            reason = (
                f"chunks of '{some(lost)}' are missing. Copy them again, or set `missing_chunks: zeros` if zeros are "
                "meant"
            )
            remarks.append(set_aside("lost_chunks", source, reason))
        else:
            fitting.append(candidate)
            remarks += filter(None, (_remark_on(stream, source) for stream in holes))
    return fitting, remarks


def _is_lost(stream: Stream, column: Column) -> bool:
    """Zarr stores no chunk that is all zero. An action can be so for long, a state for a step, and a camera hardly."""
    is_state = column.name == STATE and stream.chunk_bytes > stream.row_bytes and stream.shape == column.shape
    return stream.lacks_chunks and not stream.has_no_chunk and (is_state or column.kind in ("camera", "depth"))


def _remark_on(stream: Stream, source: str) -> Remark | None:
    advice = "and reads as zeros. If zeros are not meant, copy the recording again."
    if stream.has_no_chunk:
        return about(stream.key, warning("absent_chunks", f"has no chunk stored, {advice}", [source]))
    # Rewards and flags are zero in most chunks.
    if roles.outcome(stream.key) or stream.dtype == "bool":
        return None
    return about(stream.key, warning("absent_chunks", f"is in part not stored, {advice}", [source]))
