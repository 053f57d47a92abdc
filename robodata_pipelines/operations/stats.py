"""Correct statistics for a v3.0 dataset from any writer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from robodata_pipelines.analysis import measuring
from robodata_pipelines.analysis.measuring import Measurement, choose_features
from robodata_pipelines.dataset.features import INDEX_COLUMNS
from robodata_pipelines.dataset.metadata import EPISODES, STATS, Stats, with_episode_stats
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.errors import RobodataError, some, storage_faults
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.published.manifest import EPISODE_LISTS, MANIFEST, read_manifest
from robodata_pipelines.published.state import Published, examine, seal
from robodata_pipelines.remarks import Remark, notice, render, warning
from robodata_pipelines.settings.layers import arguments, validate
from robodata_pipelines.settings.options import StatsSettings
from robodata_pipelines.storage.disk_store import carry
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import Place, current_root, locate, open_store
from robodata_pipelines.storage.store import Store
from robodata_pipelines.workers.startup import open_workers


@dataclass(frozen=True, kw_only=True)
class StatsResult:
    """What `stats` returns: the statistics, and whether they were written."""

    status: Literal["written", "skipped", "computed"]
    path: str
    stats_path: str
    episodes: int
    frames: int
    features: dict[str, dict[str, Any]]
    """Each feature's statistics, as stats.json has them."""
    recomputed: list[str] = field(default_factory=list)
    sampled: dict[str, int] = field(default_factory=dict)
    """The features whose quantiles come from a sample, and its rows."""
    not_finite: dict[str, int] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def stats(
    dataset: Place,
    *,
    features: Sequence[str] | None = None,
    video_frames_per_episode: int | None = None,
    quantiles: str | None = None,
    write: bool = True,
    force: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> StatsResult:
    """Computes stats.json and the per-episode `stats/*` columns. Existing statistics stay unless `force` is set.

    With `write=False` it always computes, and changes nothing.
    """
    given = arguments(features=features, video_frames_per_episode=video_frames_per_episode, quantiles=quantiles)
    options = validate(StatsSettings, [given])
    with storage_faults():
        job = StatsJob(locate(dataset, storage_options), options, workers, scheduler, progress)
        opened = Dataset(current_root(job.location))
        choose_features(opened.info, options.features)
        if not write:
            return job.result(opened, "computed", job.measure(opened))
        if not force and opened.stored_stats:
            text = f"{STATS} exists, and these are its values. `--force` (force=True) recomputes them."
            spoiled = _about_spoiled(opened.spoiled_stats, "they are left out here. Mend them with `--force`")
            return job.result(opened, "skipped", Measurement(remarks=[notice("stats_exist", text), *spoiled]))
        return job.refresh(all_pictures=True)


def _about_spoiled(names: Sequence[str], outcome: str) -> list[Remark]:
    text = f"{STATS} has NaN or infinity for {some(names)}, so {outcome}."
    return [warning("spoiled_stats", text, features=names)] if names else []


@dataclass(frozen=True)
class StatsJob:
    """Measures the dataset at one place, and writes the result: as a new version if robodata made it, else in place."""

    location: Location
    options: StatsSettings
    workers: int | None
    scheduler: str | None
    progress: OnProgress | None

    def measure(self, dataset: Dataset, known: measuring.Summaries | None = None) -> Measurement:
        names = choose_features(dataset.info, self.options.features)
        # These can be neither kept in valid JSON nor dropped.
        spoiled = [name for name in dataset.spoiled_stats if name in measuring.measurable(dataset)]
        extra = [name for name in spoiled if name not in names]
        with open_workers(self.workers, self.scheduler) as workers:
            workers.check_access(dataset.root)
            measurement = measuring.measure(dataset, names + extra, self.options, workers, known, self.progress)
        measurement.remarks.extend(_about_spoiled(extra, "they were recomputed too"))
        return measurement

    def refresh(self, all_pictures: bool, keep_versions: int | None = None) -> StatsResult:
        """Recomputes and writes. Unless `all_pictures`, it decodes only the episodes that it has not before."""
        root = current_root(self.location)
        if not (root / MANIFEST).exists():
            return self._in_place(Dataset(root))
        store = open_store(self.location)
        with store.locked(self.progress):
            dataset = Dataset(current_root(self.location))
            manifest = read_manifest(dataset.root)
            assert manifest is not None
            published = examine(dataset.root, manifest)
            if damaged := published.damaged - {STATS}:
                raise RobodataError(
                    f"{self.location} has damaged files ({some(sorted(damaged))}). Build it again first."
                )
            if published.edited - {STATS}:
                text = "Another tool has changed this dataset, so it got no new version: it was updated in place."
                return self._in_place(dataset, warning("updated_in_place", text))
            known = measuring.summaries_in(manifest.episodes)
            measurement = self.measure(
                dataset, {key: one for key, one in known.items() if one.decoded and not all_pictures}
            )
            return self._new_version(store, dataset, published, measurement, keep_versions)

    def _in_place(self, dataset: Dataset, *remarks: Remark) -> StatsResult:
        measurement = self.measure(dataset)
        measurement.remarks += remarks
        measuring.write_stats(dataset, dataset.root, measurement, dataset.stored_stats or {})
        return self.result(dataset, "written", measurement)

    def _new_version(
        self, store: Store, dataset: Dataset, published: Published, measurement: Measurement, keep: int | None
    ) -> StatsResult:
        manifest, stored = published.manifest, dataset.stored_stats
        if stored and published.is_sound(STATS) and _is_stored(dataset, stored, measurement):
            measurement.remarks.append(
                notice("unchanged", "The values are unchanged, so no new version was published.")
            )
            return self.result(dataset, "written", measurement)
        if stored is None:
            with open_workers(0, None) as workers:
                stored = measuring.measure(dataset, INDEX_COLUMNS, self.options, workers).stats
        stage = store.stage()
        kept = {
            path: one for path, one in manifest.files.items() if not path.startswith((STATS, EPISODES, EPISODE_LISTS))
        }
        for path in kept:
            carry(dataset.root, stage, path)
        measuring.write_stats(dataset, stage, measurement, stored)
        records = measuring.with_summaries(manifest.episodes, measurement.summaries)
        seal(stage, replace(manifest, files=kept, episodes=records, stats_options=self.options.method), published)
        store.publish(stage, keep or manifest.made_with.keep_versions)
        return self.result(Dataset(current_root(self.location)), "written", measurement)

    def result(self, dataset: Dataset, status: Any, measurement: Measurement) -> StatsResult:
        result = StatsResult(
            status=status,
            path=str(self.location),
            stats_path="" if status == "computed" else str(dataset.root / STATS),
            episodes=len(dataset.episodes),
            frames=dataset.frames,
            features=measurement.stats or dataset.stored_stats or {},
            recomputed=list(measurement.features),
            sampled=measurement.sampled,
            not_finite=measurement.not_finite,
        )
        return render(result, measurement.remarks)


def _is_stored(dataset: Dataset, stored: Stats, measurement: Measurement) -> bool:
    def close(first: Any, second: Any) -> bool:
        return np.shape(first) == np.shape(second) and np.allclose(first, second, rtol=1e-12, atol=0)

    measured = measurement.stats
    if not all(
        close(one, stored.get(name, {}).get(key, [])) for name in measured for key, one in measured[name].items()
    ):
        return False
    episodes, start = {name: one.episodes for name, one in measurement.features.items()}, 0
    for path in dataset.episode_files:
        table = read_table(dataset.root / path)
        if not with_episode_stats(table, episodes, start).cast(table.schema).equals(table):
            return False
        start += table.num_rows
    return True
