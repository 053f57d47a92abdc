"""Correct statistics for a v3.0 dataset from any writer."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from robodata_pipelines.analysis import measuring
from robodata_pipelines.analysis.measuring import Measurement, choose_features
from robodata_pipelines.analysis.relative import relative_in, relative_joints
from robodata_pipelines.analysis.stats_check import is_wrong_index
from robodata_pipelines.dataset.features import ACTION, INDEX_COLUMNS
from robodata_pipelines.dataset.metadata import STATS, Stats, with_episode_stats
from robodata_pipelines.dataset.metadata_repair import RepairedDataset
from robodata_pipelines.dataset.quantiles import QUANTILES
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.commit import commit
from robodata_pipelines.engine.plan import PlannedShard, VersionPlan
from robodata_pipelines.engine.statistics import ShardStatistics, Statistics
from robodata_pipelines.errors import RobodataError, some, storage_faults
from robodata_pipelines.manifest.integrity import Published, damaged_source, examine
from robodata_pipelines.manifest.records import TABLE
from robodata_pipelines.manifest.root import FORMAT, MANIFEST, BuildInputs, DamagedManifestError, ManifestRoot
from robodata_pipelines.manifest.snapshot import Snapshot, read_root
from robodata_pipelines.operations.remembered import remembered
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import Remark, about, notice, render, warning
from robodata_pipelines.settings.files import resolve_settings
from robodata_pipelines.settings.layers import GivenSettings, arguments
from robodata_pipelines.settings.options import RelativeActions, StatsSettings
from robodata_pipelines.storage.location import Location, clear_partial_files
from robodata_pipelines.storage.places import Place, current_root, locate, open_store
from robodata_pipelines.storage.store import Store
from robodata_pipelines.workers.startup import open_workers
from robodata_pipelines.workers.tasks import Workers
from robodata_pipelines.writers import WRITERS

_KEYS = ("min", "max", "mean", "std", "count", *QUANTILES)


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
    settings: GivenSettings = None,
    features: Sequence[str] | None = None,
    video_frames_per_episode: int | None = None,
    quantiles: str | None = None,
    relative_actions: int | Mapping[str, Any] | None = None,
    write: bool = True,
    force: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> StatsResult:
    """Computes stats.json and the per-episode `stats/*` columns. Without `force`, it adds only what is missing.

    `relative_actions` is a chunk size, or that setting as a mapping; 0 returns to absolute actions. Left out, the
    dataset's choice stands. With `write=False` it always computes, and changes nothing.
    """
    given = arguments(features=features, video_frames_per_episode=video_frames_per_episode, quantiles=quantiles)
    with storage_faults():
        location = locate(dataset, storage_options)
        opened, manifest = RepairedDataset(current_root(location), needs_videos=False), None
        with suppress(DamagedManifestError):
            manifest = read_root(opened.root)
        below = remembered("stats", location, manifest)
        is_size = type(relative_actions) is int and relative_actions > 0
        choice = arguments(relative_actions={"chunk_size": relative_actions} if is_size else relative_actions).values
        options = resolve_settings(None, settings, arguments(stats={**given.values, **choice}), below=below).stats
        job = StatsJob(location, options, workers, scheduler, progress, chooser="command" if choice else "settings")
        names = [name for name in choose_features(opened.info, options.features) if name not in opened.absent_videos]
        if not write:
            return job.result(opened, "computed", job.measure(opened, manifest=manifest))
        if force or not (stored := opened.stored_stats):
            return job.refresh(afresh=True, opened=opened)
        asked = resolve_settings(None, settings, arguments(stats=given.values)).stats
        chosen = {key: value for key, value in asked.method.items() if key in asked.model_fields_set}
        recorded = manifest.stats_options if manifest else {}
        if options.chooses_actions and options.relative_actions != relative_in(opened, manifest):
            job = replace(job, options=options.model_copy(update={**recorded, **chosen, "features": (ACTION,)}))
            result = job.refresh(afresh=False, opened=opened)
            result = replace(result, features=stored | result.features)
        else:
            result = _complete(job, opened, stored, names)
        unapplied = [
            f"`{key}` was not applied to the statistics that stayed. `--force` (force=True) recomputes them all."
            for key, value in chosen.items()
            if recorded.get(key) != value
        ]
        return replace(result, warnings=result.warnings + unapplied)


def _complete(job: "StatsJob", dataset: RepairedDataset, stored: Stats, names: Sequence[str]) -> StatsResult:
    """Adds the statistics that `stored` lacks for these features."""
    entries = {name: stored.get(name, {}) for name in names if name not in dataset.not_finite_stats}
    if missing := {name: entry for name, entry in entries.items() if not entry.keys() >= {*_KEYS}}:
        return replace(job, incomplete=missing).refresh(afresh=True, opened=dataset)
    text = f"{STATS} exists, and these are its values. `--force` (force=True) recomputes them."
    not_finite = _about_not_finite(dataset.not_finite_stats, "they are left out here. Mend them with `--force`")
    return job.result(dataset, "skipped", Measurement(remarks=[notice("stats_exist", text), *not_finite]))


def _about_not_finite(names: Sequence[str], outcome: str) -> list[Remark]:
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
    incomplete: Stats = field(default_factory=dict)
    """The stored entries that lack a statistic. If there are any, only those statistics are written."""
    inputs: BuildInputs | None = None
    """For a step of a lab's pipeline: what the manifest is to record of it."""
    chooser: str = "settings"
    """Where the options have `relative_actions` from, if they have."""

    def _choice(self, dataset: Dataset) -> tuple[RelativeActions | None, str]:
        """What the action's statistics are to be of, and who chose that."""
        if self.options.chooses_actions:
            return self.options.relative_actions, self.chooser
        manifest = None
        with suppress(DamagedManifestError):
            manifest = read_root(dataset.root)
        if self.inputs and manifest and manifest.relative_from == "settings":
            return None, ""
        found = relative_in(dataset, manifest)
        return found, manifest.relative_from if manifest and manifest.relative_actions == found else "command"

    def _is_new_choice(self, dataset: Dataset) -> bool:
        with suppress(DamagedManifestError):
            chosen = self.options.relative_actions
            return self.options.chooses_actions and chosen != relative_in(dataset, read_root(dataset.root))
        return False

    def _names(self, dataset: RepairedDataset) -> tuple[list[str], list[str]]:
        """Those that were asked for; and those that have to be measured with them."""
        names = list(self.incomplete) or choose_features(dataset.info, self.options.features)
        # These can be neither kept in valid JSON nor dropped.
        more = [
            name
            for name in dataset.not_finite_stats
            if name in measuring.measurable(dataset.info) and name not in names
        ]
        return names, more + [ACTION] * (ACTION not in names + more and self._is_new_choice(dataset))

    def _options_for(self, dataset: Dataset) -> StatsSettings:
        options = self.options.model_copy(update={"relative_actions": self._choice(dataset)[0]})
        if options.relative_actions:
            relative_joints(dataset.info, options.relative_actions)
        return options

    def _check_videos(self, dataset: Dataset, manifest: ManifestRoot | None, names: Sequence[str]) -> None:
        folders = tuple(f"videos/{name}/" for name in names)
        for path, file in manifest.files.items() if manifest else ():
            is_decoded = path.startswith(folders) and path in dataset.files and dataset.files[path].size == file.size
            if is_decoded and (dataset.root / path).checksum() != file.checksum:
                raise damaged_source(self.location, [path])

    def _completed(self, dataset: RepairedDataset, measurement: Measurement) -> Measurement:
        """With the stored values of the `incomplete` entries, and what else there is to say."""
        for name, entry in self.incomplete.items():
            measured = measurement.features[name]
            episodes = {key: values for key, values in measured.episodes.items() if key not in entry}
            whole = measured.whole | {key: np.array(values, object) for key, values in entry.items()}
            measurement.features[name] = replace(measured, whole=whole, episodes=episodes)
        text = "has no statistics from this run, because its videos are missing. Download them, and run again."
        measurement.remarks += [about(name, warning("no_videos", text)) for name in sorted(dataset.absent_videos)]
        unasked = [name for name in self._names(dataset)[1] if name in dataset.not_finite_stats]
        measurement.remarks += [*dataset.remarks, *_about_not_finite(unasked, "they were recomputed too")]
        return measurement

    def measure(self, dataset: RepairedDataset, manifest: ManifestRoot | None = None) -> Measurement:
        """Of a whole dataset. With a `manifest`, the videos are compared with its checksums first."""
        stored = {} if self.incomplete or self.options.features else dataset.stored_stats or {}
        indices = [name for name in INDEX_COLUMNS if name in stored and is_wrong_index(dataset, name, stored[name])]
        names = [name for name in itertools.chain(*self._names(dataset), indices) if name not in dataset.absent_videos]
        self._check_videos(dataset, manifest, names)
        options = self._options_for(dataset)
        with open_workers(self.workers, self.scheduler) as workers:
            workers.check_access(dataset.root)
            return self._completed(dataset, measuring.measure(dataset, names, options, workers, None, self.progress))

    def refresh(
        self, afresh: bool, keep_versions: int | None = None, opened: RepairedDataset | None = None
    ) -> StatsResult:
        """Recomputes and writes. Unless `afresh`, it measures only the shards that it has not before."""
        root = current_root(self.location)
        if not (root / MANIFEST).exists() or (opened and opened.absent_videos):
            return self._in_place(opened or RepairedDataset(root))
        store = open_store(self.location)
        with store.locked(self.progress):
            published = examine(Snapshot.require(current_root(self.location)))
            if damaged := published.damaged - {STATS}:
                raise damaged_source(self.location, damaged)
            if published.edited - {STATS}:
                text = "Another tool has changed this dataset, so it got no new version: it was updated in place."
                return self._in_place(RepairedDataset(published.folder), warning("updated_in_place", text))
            with open_workers(self.workers, self.scheduler) as workers:
                workers.check_access(published.folder)
                return self._new_version(store, published, Cache(store.cache, not afresh), keep_versions, workers)

    def _in_place(self, dataset: RepairedDataset, *remarks: Remark) -> StatsResult:
        if (chosen := self.options.relative_actions) and chosen.chunk_size == 1:
            raise RobodataError(
                "With a chunk size of 1, relative statistics look like absolute ones, and this dataset cannot record "
                "which they are. Make a copy with `robodata convert`, and compute them there."
            )
        measurement = self.measure(dataset)
        measurement.remarks += remarks
        clear_partial_files(dataset.root / "meta")
        measuring.write_stats(dataset, measurement, dataset.stored_stats or {})
        return self.result(dataset, "written", measurement)

    def _new_version(
        self, store: Store, published: Published, cache: Cache, keep: int | None, workers: Workers
    ) -> StatsResult:
        snapshot, root, folder = published.snapshot, published.root, published.folder
        dataset = RepairedDataset(folder, only=snapshot.episode_files([0]) if published.is_intact(STATS) else None)
        stored, options, is_subset = (
            dataset.stored_stats,
            self._options_for(dataset),
            self.options.features or self.incomplete,
        )
        asked = [*itertools.chain(*self._names(dataset))]
        # The same names as a build's, so that both share what is cached.
        names = [
            name
            for name in measuring.measurable(dataset.info)
            if name in asked or (name in INDEX_COLUMNS and not (is_subset and stored))
        ]
        self._check_videos(dataset, None if cache.reads else root, names)
        plan = VersionPlan.unchanged(WRITERS[root.writer], published, dataset.info)
        shards = ShardStatistics(plan, plan.shards(snapshot.shard_ranges), names, options, cache, decodes=True)
        stale = None
        if shards.stale:
            stale = plan.writer.open(folder, shards.stale if root.format == FORMAT else None)
            stale.row_starts = [plan.record(index).parts[TABLE].start for index in stale.numbers]
        statistics = shards.measure(stale, partial(Dataset, folder), stored or {}, workers, self.progress)
        measurement = self._completed(dataset, statistics.measurement)
        for episodes in statistics.episodes.values():
            episodes |= {
                name: {key: episodes[name][key] for key in episodes[name] if key not in entry}
                for name, entry in self.incomplete.items()
            }
        is_current = stored and published.is_intact(STATS) and not self._is_new_choice(dataset)
        if (
            stored
            and is_current
            and _is_stored(stored, measurement)
            and _are_episodes_stored(stale, shards.stale, statistics)
        ):
            measurement.remarks.append(
                notice("unchanged", "The values are unchanged, so no new version was published.")
            )
        else:
            method = {
                key: value
                for key, value in options.method.items()
                if not is_subset or root.stats_options.get(key) == value
            }
            plan.root = replace(
                root, stats_options=method, inputs=root.inputs | ({"stats": self.inputs} if self.inputs else {})
            )
            if ACTION in names:
                plan.root = replace(
                    plan.root, relative_actions=options.relative_actions, relative_from=self._choice(dataset)[1]
                )
            keep = keep or root.made_with.keep_versions
            measurement.remarks += commit(store, plan, statistics, keep, cache, workers, self.progress)[1]
        result = self.result(
            dataset, "written", replace(measurement, features={name: measurement.features[name] for name in asked})
        )
        stats_path = str(current_root(self.location) / STATS)
        return replace(result, stats_path=stats_path, episodes=len(snapshot.entries), frames=snapshot.frames)

    def result(self, dataset: Dataset, status: Any, measurement: Measurement) -> StatsResult:
        stored = (dataset.stored_stats or {}) if self.incomplete or status == "skipped" else {}
        result = StatsResult(
            status=status,
            path=str(self.location),
            stats_path="" if status == "computed" else str(dataset.root / STATS),
            episodes=len(dataset.episodes),
            frames=dataset.frames,
            features=stored | measurement.stats,
            recomputed=list(measurement.features),
            sampled=measurement.sampled,
            not_finite=measurement.not_finite,
        )
        return render(result, measurement.remarks)


def _is_stored(stored: Stats, measurement: Measurement) -> bool:
    pairs = (
        (values, stored.get(name, {}).get(key, []))
        for name, entry in measurement.stats.items()
        for key, values in entry.items()
    )
    return all(np.shape(new) == np.shape(old) and np.allclose(new, old, rtol=1e-12, atol=0) for new, old in pairs)


def _are_episodes_stored(dataset: Dataset | None, shards: Sequence[PlannedShard], statistics: Statistics) -> bool:
    """Whether meta/episodes holds what was measured of these shards."""
    paths = dataset.episode_files if dataset else []
    if len(paths) != len(shards):
        return False
    for path, shard in zip(paths, shards, strict=True):
        assert dataset
        table = read_table(dataset.root / path)
        if table.num_rows != len(shard.episodes):
            return False
        if (
            not with_episode_stats(table, statistics.episodes[shard.number], shard.episodes)
            .cast(table.schema)
            .equals(table)
        ):
            return False
    return True
