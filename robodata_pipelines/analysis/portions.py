"""Measures features a run of episodes at a time, and pools the runs. A run that was measured before is not read."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from robodata_pipelines.analysis.stats_notes import StatsNotes
from robodata_pipelines.dataset import picture_stats, table_stats
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.dataset.reader import Dataset, read_feature
from robodata_pipelines.dataset.table_stats import FeatureStats, Portion
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers

MERGED_BEYOND_VALUES = 4_000_000
"""Up to here, sorting all of a feature's values again takes a fraction of a second."""
MERGED_DIMENSIONS = 256
"""For a wider feature, the sketches would take a good part of the memory that its values do."""
_RUN_EPISODES = 1000
_LIGHT_VALUES = 20_000_000


@dataclass(frozen=True)
class _TableTask:
    """Reads the numeric feature that `subject` names, in spans of (file, first row, count), and hands it to `how`."""

    subject: str
    feature: Feature
    spans: list[tuple[Location, int, int]]
    lengths: list[int]
    method: str
    how: Any

    @property
    def values(self) -> int:
        return sum(self.lengths) * math.prod(self.feature.shape)

    def __call__(self) -> Any:
        with closing(read_feature(self.spans, self.subject, self.feature)) as blocks:
            return self.how(blocks, self.feature.shape or (1,), self.lengths, self.method)


def _runs(dataset: Dataset) -> Iterator[range]:
    """Whole data files, as few as are worth a note. An append changes only the last run."""
    width = sum(math.prod(one.shape) for one in dataset.info.features.values() if one.is_number)
    first = stop = values = 0
    for _, episodes in itertools.groupby(dataset.episodes, lambda episode: episode.data_file):
        lengths = [episode.length for episode in episodes]
        stop, values = stop + len(lengths), values + width * sum(lengths)
        if values >= MERGED_BEYOND_VALUES or stop - first >= _RUN_EPISODES or stop == len(dataset.episodes):
            yield range(first, stop)
            first, values = stop, 0


def _is_merged(feature: Feature, frames: int, method: str) -> bool:
    is_large = frames * math.prod(feature.shape) > MERGED_BEYOND_VALUES
    return method == "merged" and is_large and (feature.shape or (1,))[-1] <= MERGED_DIMENSIONS


def measure_tables(
    dataset: Dataset,
    names: Sequence[str],
    method: str,
    workers: Workers,
    notes: StatsNotes,
    progress: OnProgress | None,
) -> dict[str, FeatureStats]:
    features, lengths = dataset.info.features, [episode.length for episode in dataset.episodes]
    runs, everything = list(_runs(dataset)) if names else [], dataset.runs() if names else []

    def run_all(tasks: Mapping[Any, _TableTask]) -> dict[Any, Any]:
        sizes = [task.values for task in tasks.values()]
        found = workers.map([*tasks.values()], Meter(progress, "Measuring tables", sizes), sum(sizes) < _LIGHT_VALUES)
        return dict(zip(tasks, found, strict=True))

    if len(runs) < 2:
        return run_all(
            {one: _TableTask(one, features[one], everything, lengths, method, table_stats.measure) for one in names}
        )
    known, keys, tasks = list[dict[str, Portion]](), list[object](), dict[object, _TableTask]()
    for number, run in enumerate(runs):
        spans, own = dataset.runs(run), lengths[run.start : run.stop]
        files = dict.fromkeys(dataset.episodes[index].data_file for index in run)
        shapes = {name: one.shape for name, one in features.items() if one.is_number}
        keys.append([[notes.checksums.get(one) for one in files], [one[1:] for one in spans], own, shapes, method])
        known.append(notes.read(keys[-1]) if run is not runs[-1] else {})
        for name in (name for name in names if name not in known[-1]):
            tasks[name, number] = _TableTask(name, features[name], spans, own, method, table_stats.measure_portion)
    for name in (
        name for name in names if method != "lerobot" and not _is_merged(features[name], dataset.frames, method)
    ):
        tasks[name] = _TableTask(name, features[name], everything, lengths, method, table_stats.exact_quantiles)
    found = run_all(tasks)
    for number, portions in enumerate(known):
        portions |= (new := {name: found.pop((name, number)) for name in names if name not in portions})
        if new and number < len(runs) - 1:
            notes.write(keys[number], portions)
    return {
        name: table_stats.pool([one.pop(name) for one in known], features[name].shape, lengths, method, found.get(name))
        for name in names
    }


def pool_pictures(
    summaries: Sequence[PictureSummary], lengths: Sequence[int], method: str, notes: StatsNotes
) -> FeatureStats:
    """Of one camera, from a summary of each episode."""
    portions = []
    for first in range(0, len(summaries), _RUN_EPISODES):
        run = slice(first, first + _RUN_EPISODES)
        content = Hasher(" ".join(f"{one.frames} {one.packed}" for one in summaries[run]).encode()).hexdigest()
        key, is_full = [content, lengths[run], method], run.stop < len(summaries)
        if not (portion := notes.read(key).get("") if is_full else None):
            portion = picture_stats.measure_portion(summaries[run], lengths[run], method)
            if is_full:
                notes.write(key, {"": portion})
        portions.append(portion)
    return picture_stats.pool(portions, summaries, lengths, method)
