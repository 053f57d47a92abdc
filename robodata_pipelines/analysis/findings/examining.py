"""Reads the rows of the episodes whose traits are not known yet."""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from robodata_pipelines.analysis.findings import in_rows
from robodata_pipelines.analysis.findings.evidence import Examined, FindingInputs
from robodata_pipelines.dataset.features import BOOKKEEPING
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import TableReader, to_numpy
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.manifest.manifest import DamagedManifestError, read_manifest
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord, Manifest
from robodata_pipelines.manifest.traits import Anomaly, EpisodeSummary, pack
from robodata_pipelines.pixels import Array
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.recordings.identity import WIDEST, identity_of, signals_among
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers

_EPISODES_IN_A_TASK = 250


@dataclass(frozen=True)
class _TraitsTask:
    """For some episodes of one data file, each as its first row and its length."""

    info: Info
    file: Location
    spans: list[tuple[int, int]]

    @property
    def subject(self) -> str:
        return str(self.file)

    def __call__(self) -> list[EpisodeSummary]:
        names = [name for name, one in self.info.features.items() if one.is_number and name not in BOOKKEEPING]
        with ExitStack() as stack:
            readers = {name: stack.enter_context(closing(TableReader(self.file, [name]))) for name in names}
            return [self._traits(readers, *span) for span in self.spans]

    def _traits(self, readers: dict[str, TableReader], start: int, length: int) -> EpisodeSummary:
        hasher, small, oddities = Hasher(), dict[str, Array](), list[Anomaly]()
        for name, reader in readers.items():
            shape, kept, spoiled, position = self.info.features[name].shape or (1,), [], dict[int, int](), 0
            for block in (to_numpy(table[name], shape, name) for table in reader.read(start, length)):
                hasher.update(block.tobytes())
                spoiled = {at: position + row for at, row in in_rows.not_finite(block).items()} | spoiled
                kept += [block.reshape(len(block), -1)] if math.prod(shape) <= WIDEST else []
                position += len(block)
            oddities += [Anomaly("not_finite", name, "", row, at) for at, row in sorted(spoiled.items())[:10]]
            small |= {name: np.concatenate(kept)} if kept else {}
        signals = [small[name] for name in signals_among({name: name for name in small})]
        rows = in_rows.Numbers(small, self.info)
        with np.errstate(all="ignore"):
            oddities += [oddity for finder in in_rows.FINDERS for oddity in finder(rows)]
            packed = pack(in_rows.profile(rows))
        return EpisodeSummary(identity_of(signals) if signals else "", hasher.hexdigest()[:16], (*oddities,), packed)


def traits_of(
    dataset: Dataset, indices: Sequence[int], workers: Workers, progress: OnProgress | None = None
) -> dict[int, EpisodeSummary]:
    tasks = []
    for path, group in itertools.groupby(indices, lambda index: dataset.episodes[index].data_file):
        while some := list(itertools.islice(group, _EPISODES_IN_A_TASK)):
            spans = [(dataset.row_starts[index], dataset.episodes[index].length) for index in some]
            tasks.append(_TraitsTask(dataset.info, dataset.root / path, spans))
    meter = Meter(progress, "Looking for faults", [len(task.spans) for task in tasks])
    found = workers.map(tasks, meter, light=len(indices) <= _EPISODES_IN_A_TASK)
    return dict(zip(indices, itertools.chain(*found), strict=True))


def lacking_traits(records: Sequence[EpisodeRecord]) -> list[int]:
    return [index for index, record in enumerate(records) if record.parts[TABLE].traits is None]


def with_traits(
    records: Sequence[EpisodeRecord], dataset: Dataset, workers: Workers, progress: OnProgress | None = None
) -> list[EpisodeRecord]:
    updated = list(records)
    for index, traits in traits_of(dataset, lacking_traits(records), workers, progress).items():
        parts = records[index].parts
        updated[index] = replace(records[index], parts=parts | {TABLE: replace(parts[TABLE], traits=traits)})
    return updated


def true_manifest(dataset: Dataset) -> Manifest | None:
    """None if robodata did not make the dataset, or if another tool has changed its episodes since."""
    with suppress(DamagedManifestError):
        manifest = read_manifest(dataset.root)
        if manifest and [one.length for one in manifest.episodes] == [one.length for one in dataset.episodes]:
            return manifest
    return None


def examined(
    dataset: Dataset, workers: Workers, progress: OnProgress | None = None, manifest: Manifest | None = None
) -> FindingInputs:
    """Of a dataset from any writer. Its `manifest` need not be given."""
    stats = dataset.stored_stats or {}
    if manifest := manifest or true_manifest(dataset):
        records = with_traits(manifest.episodes, dataset, workers, progress)
        return FindingInputs.of(dataset.info, stats, records, manifest.labels)
    sound = [episode.index for episode in dataset.episodes if episode.index not in dataset.problems]
    tasks = [dataset.task_texts.get(int(own.flat[0]), "") for own in dataset.by_episode("task_index")]
    episodes = [
        Examined(index, dataset.name_of(index), dataset.episodes[index].length, tasks[index], traits)
        for index, traits in traits_of(dataset, sound, workers, progress).items()
    ]
    return FindingInputs(dataset.info, stats, episodes)
