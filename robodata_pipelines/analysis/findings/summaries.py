"""Reads the rows of the episodes whose summaries are not known yet."""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from robodata_pipelines.analysis.findings import in_rows
from robodata_pipelines.analysis.findings.inputs import ExaminedEpisode, FindingInputs
from robodata_pipelines.dataset.features import BOOKKEEPING
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import TableReader, to_numpy
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import TABLE, Anomaly, EpisodeRecord, EpisodeSummary, Part, pack_profile
from robodata_pipelines.manifest.root import DamagedManifestError
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.pixels import Array
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.recordings.identity import WIDEST, identity_of, signals_among
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers

_EPISODES_IN_A_TASK = 250


@dataclass(frozen=True)
class _SummaryTask:
    """For some episodes of feature data file, each as its first row and its length."""

    info: Info
    file: Location
    spans: list[tuple[int, int]]

    @property
    def subject(self) -> str:
        return str(self.file)

    def __call__(self) -> list[EpisodeSummary]:
        names = [name for name, feature in self.info.features.items() if feature.is_number and name not in BOOKKEEPING]
        with ExitStack() as stack:
            readers = {name: stack.enter_context(closing(TableReader(self.file, [name]))) for name in names}
            return [self._summary(readers, *span) for span in self.spans]

    def _summary(self, readers: dict[str, TableReader], start: int, length: int) -> EpisodeSummary:
        hasher, small, anomalies = Hasher(), dict[str, Array](), list[Anomaly]()
        for name, reader in readers.items():
            shape, kept, not_finite, position = self.info.features[name].shape or (1,), [], dict[int, int](), 0
            for block in (to_numpy(table[name], shape, name) for table in reader.read(start, length)):
                hasher.update(block.tobytes())
                not_finite = {at: position + row for at, row in in_rows.not_finite(block).items()} | not_finite
                kept += [block.reshape(len(block), -1)] if math.prod(shape) <= WIDEST else []
                position += len(block)
            anomalies += [Anomaly("not_finite", name, "", row, at) for at, row in sorted(not_finite.items())[:10]]
            small |= {name: np.concatenate(kept)} if kept else {}
        signals = [small[name] for name in signals_among({name: name for name in small})]
        rows = in_rows.Numbers(small, self.info)
        with np.errstate(all="ignore"):
            anomalies += [anomaly for finder in in_rows.FINDERS for anomaly in finder(rows)]
            packed = pack_profile(in_rows.profile(rows))
        return EpisodeSummary(identity_of(signals) if signals else "", hasher.hexdigest()[:16], (*anomalies,), packed)


def summarize(
    dataset: Dataset, positions: Sequence[int], workers: Workers, progress: OnProgress | None = None
) -> dict[int, EpisodeSummary]:
    tasks = []
    for path, group in itertools.groupby(positions, lambda position: dataset.episodes[position].data_file):
        while batch := list(itertools.islice(group, _EPISODES_IN_A_TASK)):
            spans = [(dataset.row_starts[position], dataset.episodes[position].length) for position in batch]
            tasks.append(_SummaryTask(dataset.info, dataset.root / path, spans))
    meter = Meter(progress, "Looking for faults", [len(task.spans) for task in tasks])
    summaries = workers.map(tasks, meter, light=len(positions) <= _EPISODES_IN_A_TASK)
    return dict(zip(positions, itertools.chain(*summaries), strict=True))


def true_manifest(dataset: Dataset) -> Snapshot | None:
    """None if robodata did not make the dataset, or if another tool has changed its episodes since."""
    with suppress(DamagedManifestError):
        snapshot = Snapshot.open(dataset.root, with_records=True)
        if snapshot and [entry.length for entry in snapshot.entries] == [
            episode.length for episode in dataset.episodes
        ]:
            return snapshot
    return None


def examined(
    dataset: Dataset, workers: Workers, progress: OnProgress | None = None, snapshot: Snapshot | None = None
) -> FindingInputs:
    """Of a dataset from any writer. Its `true_manifest` need not be given."""
    if snapshot := snapshot or true_manifest(dataset):
        records = dict(enumerate(snapshot.records()))
    else:
        records, rows = {}, {TABLE: Part("", "", "", "")}
        for episode, tasks in zip(dataset.episodes, dataset.by_episode("task_index"), strict=True):
            name, task = dataset.name_of(episode.index), dataset.task_texts.get(int(tasks.flat[0]), "")
            if episode.index not in dataset.problems:
                records[episode.index] = EpisodeRecord(name, name, "", episode.length, ((task, episode.length),), rows)
    lacking = [index for index, record in records.items() if not record.parts[TABLE].summary]
    for index, summary in summarize(dataset, lacking, workers, progress).items():
        records[index] = records[index].with_part(TABLE, replace(records[index].parts[TABLE], summary=summary))
    entries = (
        snapshot.entries if snapshot and not lacking else [IndexEntry.of(record, "") for record in records.values()]
    )
    episodes = list(map(ExaminedEpisode, records, entries))
    return FindingInputs(
        dataset.info, dataset.stored_stats or {}, episodes, snapshot.root.schema.labels if snapshot else ()
    )
