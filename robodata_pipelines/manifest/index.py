"""The index: one parquet row for each episode, with all that a build needs of those that do not change."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import (
    FILLED,
    TABLE,
    Anomaly,
    EpisodeRecord,
    EpisodeSummary,
    TaskRuns,
    Timeline,
    recorded_name,
)
from robodata_pipelines.recordings.model import Attributes
from robodata_pipelines.remarks import Remark
from robodata_pipelines.serialization import adapter, dump
from robodata_pipelines.settings.labels import Labels, repeated_name

DIGEST_START, _BATCH_ROWS = 8, 2000
_PLAIN = {str: pa.string(), int: pa.int64(), bool: pa.bool_()}
"""A column of any other type holds JSON."""


class IndexEntry(NamedTuple):
    """An episode's record in short. Tuples, since there may be 100,000; and equal values are shared, so change none."""

    source: str
    recording: str
    signature: str
    key: str
    """Equal to its source's while nothing has changed. For an archived episode: of the settings that it fits."""
    content: str
    length: int
    tasks: TaskRuns
    files: dict[str, str]
    """By part."""
    digests: str
    """The start of each part's digest, by which an archived episode is known when it comes back."""
    missing: bool
    is_detached: bool
    identity: str
    of_rows: str
    """The identity that its rows here would give, if that is another."""
    original: str
    member: str
    attributes: Attributes
    warnings: tuple[Remark, ...]
    anomalies: tuple[Anomaly, ...]
    profile: str
    dead_cameras: dict[str, tuple[float, float]]
    """The shares of black and of frozen frames, for the cameras that have any."""
    numbers_and_pictures: str
    """Equal for duplicates. Empty if it has nothing to tell it apart by."""
    timeline: Timeline | None
    labels: Labels
    outlines: str = ""
    """Those of its cameras in the order of their names, with a space after each."""
    trimmed: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, record: EpisodeRecord, key: str) -> Self:
        summary, pictures = record.parts[TABLE].summary or EpisodeSummary("", ""), record.pictures
        filled = {anomaly.feature for anomaly in summary.anomalies if anomaly.kind == FILLED}
        real = {name: shown for name, shown in pictures.items() if name not in filled}
        return cls(
            record.source,
            record.recording,
            record.signature,
            key,
            record.content,
            record.length,
            record.tasks,
            {name: part.file for name, part in record.parts.items()},
            " ".join(part.digest[:DIGEST_START] for part in record.parts.values()),
            record.missing,
            record.is_detached,
            record.identity,
            summary.identity if summary.identity != record.identity else "",
            record.lineage.original,
            record.lineage.member,
            record.attributes,
            record.warnings,
            summary.anomalies,
            summary.profile,
            {name: (shown.black, shown.frozen) for name, shown in real.items() if shown.black or shown.frozen},
            _numbers_and_pictures(summary, record.length, pictures),
            record.lineage.timeline,
            record.lineage.labels,
            "".join(f"{pictures[name].outline} " for name in sorted(pictures)),
            record.lineage.trimmed,
        )

    @property
    def is_repeat(self) -> bool:
        """Whether a weight of this very merge has added it. A crop or an export holds its copy like any episode."""
        return repeated_name(self.source) != self.source

    @property
    def name(self) -> str:
        """As users know it: by its recording, if it has one."""
        if not self.original:
            return self.source
        return recorded_name(self.source, self.original, self.member) or self.source


_COLUMNS = IndexEntry.__annotations__.items()


def _numbers_and_pictures(summary: EpisodeSummary, length: int, pictures: Mapping[str, PictureSummary]) -> str:
    histograms = {name: shown.packed for name, shown in pictures.items()}
    return fingerprint(summary.digest, length, histograms)[:16] if summary.identity or pictures else ""


def encode_index(entries: Sequence[IndexEntry]) -> bytes:
    schema, file = pa.schema({name: _PLAIN.get(kind, pa.string()) for name, kind in _COLUMNS}), pa.BufferOutputStream()
    with pq.ParquetWriter(file, schema, compression="zstd", write_statistics=False) as writer:
        for start in range(0, len(entries), _BATCH_ROWS):
            columns: list[Sequence[Any]] = list(zip(*entries[start : start + _BATCH_ROWS], strict=True))
            for place, (_, kind) in enumerate(_COLUMNS):
                if kind not in _PLAIN:
                    distinct = {id(value): value for value in columns[place]}
                    texts = {key: dump(value, kind) for key, value in distinct.items()}
                    columns[place] = [texts[id(value)] for value in columns[place]]
            writer.write_table(pa.table(columns, schema=schema))
    return bytes(file.getvalue())


def decode_index(content: bytes) -> list[IndexEntry] | None:
    """None if it was written before one of the columns was added."""
    parsers = {name: cache(adapter(kind).validate_json) for name, kind in _COLUMNS if kind not in _PLAIN}
    entries: list[IndexEntry] = []
    file = pq.ParquetFile(pa.BufferReader(content))
    if not {name for name, _ in _COLUMNS} <= {*file.schema_arrow.names}:
        return None
    for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
        values = {name: batch[name].to_numpy(zero_copy_only=False).tolist() for name, _ in _COLUMNS}
        values |= {name: map(parse, values[name]) for name, parse in parsers.items()}
        entries += map(IndexEntry._make, zip(*values.values(), strict=True))
    return entries
