"""Correct statistics for a v3.0 dataset from any writer."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from robodata_pipelines.analysis import measuring
from robodata_pipelines.analysis.measuring import Measurement, choose_features
from robodata_pipelines.analysis.relative import has_other_joints, relative_in, relative_joints
from robodata_pipelines.analysis.stats_check import is_wrong_index
from robodata_pipelines.dataset.features import ACTION, INDEX_COLUMNS
from robodata_pipelines.dataset.metadata import STATS, Stats, with_episode_stats
from robodata_pipelines.dataset.metadata_repair import RepairedDataset
from robodata_pipelines.dataset.number_stats import QUANTILES
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.commit import commit
from robodata_pipelines.engine.plan import PlannedShard, VersionPlan
from robodata_pipelines.engine.statistics import ShardStatistics, Statistics
from robodata_pipelines.errors import RobodataError, some, storage_faults
from robodata_pipelines.manifest.integrity import Published, damaged_source, examine
from robodata_pipelines.manifest.records import TABLE
from robodata_pipelines.manifest.root import FORMAT, MANIFEST, BuildInputs, ManifestRoot
from robodata_pipelines.manifest.snapshot import Snapshot, readable_root
from robodata_pipelines.operations.saved_settings import saved_section
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import Remark, about, notice, render, warning
from robodata_pipelines.settings.layers import GivenSettings, Layer, arguments, resolve_settings
from robodata_pipelines.settings.request import Request
from robodata_pipelines.settings.sections import StatsSettings
from robodata_pipelines.storage.location import Location, clear_partial_files
from robodata_pipelines.storage.places import Place, current_root, locate, open_store
from robodata_pipelines.storage.store import Store
from robodata_pipelines.workers.pools import open_workers
from robodata_pipelines.workers.tasks import Workers
from robodata_pipelines.writers import WRITERS

_KEYS = {"min", "max", "mean", "std", "count", *QUANTILES}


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
    method = arguments(features=features, video_frames_per_episode=video_frames_per_episode, quantiles=quantiles).values
    is_size = type(relative_actions) is int and relative_actions > 0
    choice = arguments(relative_actions={"chunk_size": relative_actions} if is_size else relative_actions).values
    with storage_faults():
        location = locate(dataset, storage_options)
        opened = RepairedDataset(current_root(location), needs_videos=False)
        manifest = readable_root(opened.root)
        saved = saved_section("stats", location, manifest)
        request = manifest.request if manifest else Request()
        flags = {key: value for key, value in method.items() if key != "features"}
        remembered = Layer("What the dataset remembers", {"stats": request.flags.get("stats", {})})
        options = resolve_settings(None, settings, remembered, arguments(stats={**method, **choice}), below=saved).stats
        job = StatsJob(location, options, workers, scheduler, progress, chooser="command" if choice else "settings")
        if flags and force and not features:
            job = replace(job, remember=lambda request: request.with_flags({"stats": flags}, None))
        selection = job.select(opened)
        if not write:
            return job.result(opened, "computed", job.measure(opened, manifest))
        if force or not (stored := opened.stored_stats):
            return job.refresh(afresh=True, opened=opened)
        asked = resolve_settings(None, settings, arguments(stats=method)).stats
        chosen = {key: value for key, value in asked.method.items() if key in asked.model_fields_set}
        recorded = manifest.stats_options if manifest else {}
        names = [name for name in selection.names if name not in opened.absent_videos]
        if selection.changes_actions:
            job = replace(job, options=options.model_copy(update={**recorded, **chosen, "features": (ACTION,)}))
            result = job.refresh(afresh=False, opened=opened)
        elif incomplete := {name: stored.get(name, {}) for name in names if _KEYS - stored.get(name, {}).keys()}:
            result = replace(job, incomplete=incomplete).refresh(afresh=True, opened=opened)
        else:
            text = f"{STATS} exists, and these are its values. `--force` (force=True) recomputes them."
            not_finite = _about_not_finite(opened.not_finite_stats, "they are left out here. They cannot be measured")
            result = job.result(opened, "skipped", Measurement(remarks=[notice("stats_exist", text), *not_finite]))
    text = "was not applied to the statistics that stayed. `--force` (force=True) recomputes them all."
    unapplied = [f"`{key}` {text}" for key, value in chosen.items() if recorded.get(key) != value]
    return replace(result, features=stored | result.features, warnings=result.warnings + unapplied)


def _about_not_finite(names: Sequence[str], outcome: str) -> list[Remark]:
    text = f"{STATS} has NaN or infinity for {some(names)}, so {outcome}."
    return [warning("spoiled_stats", text, features=names)] if names else []


@dataclass(frozen=True)
class _Selection:
    """What a job measures of one dataset. Of its `names`, those in `repaired` were not asked for."""

    names: list[str]
    repaired: list[str]
    options: StatsSettings
    """Their `relative_actions` is what the action's statistics are to be of, and `relative_from` who chose that."""
    relative_from: str
    changes_actions: bool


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
    """In a lab: what the manifest is to record of this job."""
    chooser: str = "settings"
    """Where the options have `relative_actions` from, if they have."""
    remember: Callable[[Request], Request] = lambda request: request
    """Adds this job's flags to what the dataset remembers."""

    def select(self, dataset: RepairedDataset) -> _Selection:
        names = list(self.incomplete) or choose_features(dataset.info, self.options.features)
        manifest, measurable = readable_root(dataset.root), measuring.measurable(dataset.info)
        relative, chooser, changes_actions = relative_in(dataset, manifest), "command", False
        if self.options.chooses_actions:
            changes_actions = relative != self.options.relative_actions
            relative, chooser = self.options.relative_actions, self.chooser
        elif self.inputs and manifest and manifest.relative_from == "settings":
            # The lab's settings had chosen them, and no longer do.
            relative, chooser = None, ""
        elif manifest and manifest.relative_actions == relative:
            chooser = manifest.relative_from
        if relative and manifest and not changes_actions:
            changes_actions = has_other_joints(dataset.root, dataset.info, relative)
        # These can be neither kept in valid JSON nor dropped.
        repaired = [name for name in dataset.not_finite_stats if name in measurable and name not in names]
        names = list(dict.fromkeys([*names, *repaired, *[ACTION] * changes_actions]))
        options = self.options.model_copy(update={"relative_actions": relative})
        return _Selection(names, repaired, options, chooser, changes_actions)

    def _check(self, dataset: Dataset, names: list[str], options: StatsSettings, manifest: ManifestRoot | None) -> None:
        """Refuses joints that cannot be paired, and videos that differ from the checksums of a `manifest`."""
        if options.relative_actions:
            relative_joints(dataset.info, options.relative_actions)
        folders = tuple(f"videos/{name}/" for name in names)
        for path, file in manifest.files.items() if manifest else ():
            is_decoded = path.startswith(folders) and path in dataset.files and dataset.files[path].size == file.size
            if is_decoded and (dataset.root / path).checksum() != file.checksum:
                raise damaged_source(self.location, [path])

    def _completed(self, dataset: RepairedDataset, selection: _Selection, measurement: Measurement) -> Measurement:
        """With the stored values of the `incomplete` entries, and what else there is to say."""
        for name, entry in self.incomplete.items():
            measurement.features[name] |= {key: np.array(values, object) for key, values in entry.items()}
            episodes = measurement.episodes.get(name, {})
            measurement.episodes[name] = {key: values for key, values in episodes.items() if key not in entry}
        text = "has no statistics from this run, because its videos are missing. Download them, and run again."
        measurement.remarks += [about(name, warning("no_videos", text)) for name in sorted(dataset.absent_videos)]
        spoiled = [name for name in dataset.not_finite_stats if name in (*selection.repaired, *self.incomplete)]
        measurement.remarks += [*dataset.remarks, *_about_not_finite(spoiled, "they were recomputed too")]
        return measurement

    def measure(self, dataset: RepairedDataset, manifest: ManifestRoot | None = None) -> Measurement:
        """Of a whole dataset. With a `manifest`, the videos are compared with its checksums first."""
        selection = self.select(dataset)
        stored = {} if self.incomplete or self.options.features else dataset.stored_stats or {}
        indices = [name for name in INDEX_COLUMNS if name in stored and is_wrong_index(dataset, name, stored[name])]
        names = [name for name in (*selection.names, *indices) if name not in dataset.absent_videos]
        self._check(dataset, names, selection.options, manifest)
        with open_workers(self.workers, self.scheduler) as workers:
            workers.check_access(dataset.root)
            measurement = measuring.measure(dataset, names, selection.options, workers, None, self.progress)
        return self._completed(dataset, selection, measurement)

    def refresh(self, afresh: bool, keep: int | None = None, opened: RepairedDataset | None = None) -> StatsResult:
        """Recomputes, writes and keeps `keep` versions. Unless `afresh`, it measures only shards that are new to it."""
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
                return self._new_version(store, published, Cache(store.cache, not afresh), keep, workers)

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
        selection, stored = self.select(dataset), dataset.stored_stats or {}
        options, is_subset = selection.options, self.options.features or self.incomplete
        # The same names as a build's, so that both share what is cached.
        wanted = {*selection.names, *(() if is_subset and stored else INDEX_COLUMNS)}
        names = [name for name in measuring.measurable(dataset.info) if name in wanted]
        self._check(dataset, names, options, None if cache.reads else root)
        plan = VersionPlan.unchanged(WRITERS[root.writer], published, dataset.info)
        shards = ShardStatistics(plan, plan.shards(snapshot.shard_ranges), names, options, cache, decodes=True)
        stale = None
        if shards.stale:
            stale = plan.writer.open(folder, shards.stale if root.format == FORMAT else None)
            stale.row_starts = [plan.record(index).parts[TABLE].start for index in stale.numbers]
        statistics = shards.measure(stale, partial(Dataset, folder), stored, workers, self.progress)
        measurement = self._completed(dataset, selection, statistics.measurement)
        for episodes, (name, entry) in itertools.product(statistics.episodes.values(), self.incomplete.items()):
            episodes[name] = {key: values for key, values in episodes[name].items() if key not in entry}
        request = self.remember(root.request)
        is_current = stored and published.is_intact(STATS) and not selection.changes_actions
        is_current = is_current and request.flags == root.request.flags
        if is_current and _is_stored(stored, measurement) and _are_episodes_stored(stale, shards.stale, statistics):
            text = "The values are unchanged, so no new version was published."
            measurement.remarks.append(notice("unchanged", text))
        else:
            before, inputs = root.stats_options, root.inputs | ({"stats": self.inputs} if self.inputs else {})
            method = {key: value for key, value in options.method.items() if not is_subset or before.get(key) == value}
            if ACTION in names:
                root = replace(root, relative_actions=options.relative_actions, relative_from=selection.relative_from)
            plan.root = replace(root, stats_options=method, inputs=inputs, request=request)
            keep = keep or root.made_with.keep_versions
            measurement.remarks += commit(store, plan, statistics, keep, cache, workers, self.progress)[1]
        features = {name: measurement.features[name] for name in selection.names}
        result = self.result(dataset, "written", replace(measurement, features=features))
        stats_path = str(current_root(self.location) / STATS)
        return replace(result, stats_path=stats_path, episodes=len(snapshot.entries), frames=snapshot.frames)

    def result(self, dataset: Dataset, status: Any, measurement: Measurement) -> StatsResult:
        result = StatsResult(
            status=status,
            path=str(self.location),
            stats_path="" if status == "computed" else str(dataset.root / STATS),
            episodes=len(dataset.episodes),
            frames=dataset.frames,
            features=measurement.stats,
            recomputed=list(measurement.features),
            sampled=measurement.sampled,
            not_finite=measurement.not_finite,
        )
        return render(result, measurement.remarks)


def _is_stored(stored: Stats, measurement: Measurement) -> bool:
    stats = measurement.stats
    pairs = ((values, stored.get(name, {}).get(key, [])) for name in stats for key, values in stats[name].items())
    return all(np.shape(new) == np.shape(old) and np.allclose(new, old, rtol=1e-12, atol=0) for new, old in pairs)


def _are_episodes_stored(dataset: Dataset | None, shards: Sequence[PlannedShard], statistics: Statistics) -> bool:
    """Whether meta/episodes holds what was measured of these shards."""
    files = [dataset.root / path for path in dataset.episode_files] if dataset else []

    def holds(file: Location, shard: PlannedShard) -> bool:
        if (table := read_table(file)).num_rows != len(shard.episodes):
            return False
        measured = with_episode_stats(table, statistics.episodes[shard.number], shard.episodes)
        return bool(measured.cast(table.schema).equals(table))

    return len(files) == len(shards) and all(map(holds, files, shards))
