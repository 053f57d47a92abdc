"""Correct statistics for a v3.0 dataset from any writer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from robodata_pipelines.analysis import measuring
from robodata_pipelines.analysis.measuring import Measurement
from robodata_pipelines.build.assembly import seal, stats_options
from robodata_pipelines.build.loop import lock
from robodata_pipelines.build.result import OnProgress, StatsResult, storage_faults
from robodata_pipelines.dataset.features import INDEX_COLUMNS
from robodata_pipelines.dataset.metadata import EPISODES, STATS, Info, Stats, with_episode_stats
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.errors import RobodataError, some, suggest
from robodata_pipelines.published.manifest import MANIFEST, read_manifest
from robodata_pipelines.published.state import Published, examine
from robodata_pipelines.settings import layers as settings_files
from robodata_pipelines.settings.options import StatsSettings
from robodata_pipelines.storage.disk_store import carry
from robodata_pipelines.storage.location import Location, Place, locate
from robodata_pipelines.storage.store import Store, current_root, open_store
from robodata_pipelines.workers.tasks import open_workers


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
    given = settings_files.arguments(
        features=features, video_frames_per_episode=video_frames_per_episode, quantiles=quantiles
    )
    options = settings_files.validate(StatsSettings, [given])
    with storage_faults():
        job = StatsJob(locate(dataset, storage_options), options, workers, scheduler, progress)
        opened = Dataset(current_root(job.location))
        choose_features(opened.info, options.features)
        if not write:
            return job.result(opened, "computed", job.measure(opened))
        if not force and opened.stored_stats():
            notice = f"{STATS} exists, and these are its values. `--force` (force=True) recomputes them."
            warnings = _about_spoiled(opened.spoiled_stats(), "they are left out here. Mend them with `--force`")
            return replace(job.result(opened, "skipped", Measurement()), notices=[notice], warnings=warnings)
        return job.refresh(all_pictures=True)


def choose_features(info: Info, wanted: Sequence[str] | None) -> list[str]:
    valid = [
        name for name, one in info.features.items() if (one.is_number or one.is_picture) and name not in INDEX_COLUMNS
    ]
    if wanted is not None and not wanted:
        raise RobodataError(f"`features` is empty. Leave it out for all, or choose from: {some(valid, 40)}.")
    for name in wanted or ():
        if name not in valid:
            why = "gets no statistics of its own" if name in info.features else "is not a feature of this dataset"
            raise RobodataError(f"'{name}' {why}. {suggest(name, valid)}")
    return [name for name in valid if wanted is None or name in wanted]


def _about_spoiled(names: Sequence[str], outcome: str) -> list[str]:
    return [f"{STATS} has NaN or infinity for {some(names)}, so {outcome}."] if names else []


class StatsJob:
    def __init__(
        self,
        location: Location,
        options: StatsSettings,
        workers: int | None,
        scheduler: str | None,
        progress: OnProgress | None,
    ) -> None:
        self.location, self._options = location, options
        self._workers, self._scheduler, self._progress = workers, scheduler, progress

    def measure(self, dataset: Dataset, known: measuring.Summaries | None = None) -> Measurement:
        names = choose_features(dataset.info, self._options.features)
        # These can be neither kept in valid JSON nor dropped.
        spoiled = [name for name in dataset.spoiled_stats() if name in measuring.measurable(dataset)]
        extra = [name for name in spoiled if name not in names]
        with open_workers(self._workers, self._scheduler) as workers:
            workers.check_access(dataset.root)
            measurement = measuring.measure(dataset, names + extra, self._options, workers, known, self._progress)
        measurement.warnings.extend(_about_spoiled(extra, "they were recomputed too"))
        return measurement

    def refresh(self, all_pictures: bool, keep_versions: int | None = None) -> StatsResult:
        """Recomputes and writes. Unless `all_pictures`, it decodes only the episodes that it has not before."""
        root = current_root(self.location)
        if not (root / MANIFEST).exists():
            return self._in_place(Dataset(root))
        store = open_store(self.location)
        with lock(store, self._progress):
            dataset = Dataset(current_root(self.location))
            manifest = read_manifest(dataset.root)
            assert manifest is not None
            published = examine(dataset.root, manifest)
            if damaged := published.damaged - {STATS}:
                raise RobodataError(
                    f"{self.location} has damaged files ({some(sorted(damaged))}). Build it again first."
                )
            if published.edited - {STATS}:
                result = self._in_place(dataset)
                warning = "Another tool has changed this dataset, so it got no new version: it was updated in place."
                return replace(result, warnings=[*result.warnings, warning])
            known = measuring.summaries_in(manifest.episodes)
            measurement = self.measure(
                dataset, {key: one for key, one in known.items() if one.decoded and not all_pictures}
            )
            return self._new_version(store, dataset, published, measurement, keep_versions)

    def _in_place(self, dataset: Dataset) -> StatsResult:
        measurement = self.measure(dataset)
        measuring.write_stats(dataset, dataset.root, measurement, dataset.stored_stats() or {})
        return self.result(dataset, "written", measurement)

    def _new_version(
        self, store: Store, dataset: Dataset, published: Published, measurement: Measurement, keep: int | None
    ) -> StatsResult:
        manifest, stored = published.manifest, dataset.stored_stats()
        if stored and published.is_sound(STATS) and _is_stored(dataset, stored, measurement):
            result = self.result(dataset, "written", measurement)
            return replace(
                result, notices=[*result.notices, "The values are unchanged, so no new version was published."]
            )
        if stored is None:
            with open_workers(0, None) as workers:
                stored = measuring.measure(dataset, INDEX_COLUMNS, self._options, workers).stats
        stage = store.stage()
        kept = {path: one for path, one in manifest.files.items() if path != STATS and not path.startswith(EPISODES)}
        for path in kept:
            carry(dataset.root, stage, path)
        measuring.write_stats(dataset, stage, measurement, stored)
        records = measuring.with_summaries(manifest.episodes, measurement.summaries)
        seal(
            stage,
            replace(manifest, files=kept, episodes=records, stats_options=stats_options(self._options)),
            published,
        )
        store.publish(stage, keep or manifest.settings.get("keep_versions"))
        return self.result(Dataset(current_root(self.location)), "written", measurement)

    def result(self, dataset: Dataset, status: Any, measurement: Measurement) -> StatsResult:
        return StatsResult(
            status=status,
            path=str(self.location),
            stats_path="" if status == "computed" else str(dataset.root / STATS),
            episodes=len(dataset.episodes),
            frames=dataset.frames,
            features=measurement.stats or dataset.stored_stats() or {},
            recomputed=list(measurement.features),
            sampled=measurement.sampled,
            not_finite=measurement.not_finite,
            notices=measurement.notices,
            warnings=measurement.warnings,
        )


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
