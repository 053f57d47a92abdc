"""A version's statistics: the shards that have changed are measured, and pooled with what is cached of the others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from robodata_pipelines.analysis.measuring import Measurement, Measurer
from robodata_pipelines.dataset.metadata import Stats
from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.plan import EpisodeStats, PlannedShard, VersionPlan
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import TABLE
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.settings.sections import StatsSettings
from robodata_pipelines.workers.tasks import Workers


@dataclass(frozen=True)
class Statistics:
    """`episodes` are by the number of each shard that was measured. `kept` are the other entries of stats.json."""

    measurement: Measurement
    episodes: Mapping[int, EpisodeStats]
    kept: Stats


class ShardStatistics:
    """With `decodes`, pictures count only as they are decoded from the published files."""

    def __init__(
        self,
        plan: VersionPlan,
        shards: Sequence[PlannedShard],
        names: Sequence[str],
        options: StatsSettings,
        cache: Cache,
        decodes: bool = False,
    ) -> None:
        self._plan, self._shards = plan, shards
        self._decodes, self._afresh = decodes and not {*names}.isdisjoint(plan.info.pictures), not cache.reads
        self._measurer = Measurer(plan.info, names, options, [entry.length for entry in plan.entries], len(shards))
        self._method = self._measurer.key()
        self._table = cache.table(f"statistics-{fingerprint(names)[:8]}", bytes)
        published = plan.published
        is_current = published and not published.damaged and published.root.stats_options == options.method
        self.stale = [shard for shard in shards if not (is_current and self._is_known(shard))]
        """Those that have to be measured."""

    def _is_known(self, shard: PlannedShard) -> bool:
        old = shard.old
        if not old or (self._decodes and not old.is_decoded) or self._plan.shard_record(shard).measured != old.measured:
            return False
        return self._method + old.measured in self._table

    def measure(
        self,
        dataset: Dataset | None,
        open_all: Callable[[], Dataset],
        kept: Stats,
        workers: Workers,
        progress: OnProgress | None,
    ) -> Statistics:
        """`dataset` holds at least the stale shards. The plan's records get the summaries of the decoded pictures."""
        plan, episodes, remarks = self._plan, {}, []
        if dataset and self.stale:
            positions = {index: position for position, index in enumerate(dataset.numbers)}
            known = {
                (camera, positions[index]): summary
                for shard in self.stale
                for index in shard.episodes
                for camera, summary in plan.record(index).pictures.items()
                if not self._decodes or (summary.decoded and not self._afresh)
            }
            ranges = [range(positions[shard.episodes[0]], positions[shard.episodes[-1]] + 1) for shard in self.stale]
            results = self._measurer.measure(dataset, ranges, workers, known, progress)
            for shard, measured in zip(self.stale, results, strict=True):
                for (camera, position), summary in measured.pictures.items():
                    if summary is not known.get((camera, position)):
                        self._note_pictures(dataset.numbers[position], camera, summary)
                shard.is_changed, episodes[shard.number] = True, measured.episodes
                self._table.put(self._key(shard), measured.packed)
                remarks += measured.remarks
        keys = [self._key(shard) for shard in self._shards]
        packed = [self._table.get(key) or b"" for key in keys]
        self._table.save(keys)
        pooled = self._measurer.pool(packed, lambda: open_all().runs(), workers)
        pooled.remarks[:0] = remarks
        return Statistics(pooled, episodes, kept)

    def _key(self, shard: PlannedShard) -> str:
        return self._method + self._plan.shard_record(shard).measured

    def _note_pictures(self, index: int, camera: str, summary: PictureSummary) -> None:
        parts = self._plan.record(index).parts
        name, key = (camera, "") if camera in parts else (TABLE, camera)
        if old := parts[name].pictures.get(key):
            # Repeated frames are certain only before a lossy codec, so that finding outlives a new sample.
            summary = replace(summary, frozen=old.frozen)
        self._plan.place(index, name, replace(parts[name], pictures=parts[name].pictures | {key: summary}))
