"""Correct statistics for a v3.0 dataset from any writer."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from robodata_pipelines.analysis import measuring
from robodata_pipelines.analysis.measuring import Measurement, choose_features
from robodata_pipelines.analysis.relative import relative_in, relative_joints
from robodata_pipelines.analysis.stats_check import is_wrong_index
from robodata_pipelines.analysis.stats_notes import StatsNotes
from robodata_pipelines.dataset.features import ACTION, INDEX_COLUMNS
from robodata_pipelines.dataset.metadata import EPISODES, STATS, Stats, with_episode_stats
from robodata_pipelines.dataset.metadata_repair import RepairedDataset
from robodata_pipelines.dataset.quantiles import QUANTILES
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.errors import RobodataError, some, storage_faults
from robodata_pipelines.manifest.manifest import (
    EPISODE_LISTS,
    MANIFEST,
    DamagedManifestError,
    read_manifest,
    read_root,
)
from robodata_pipelines.manifest.records import BuildInputs, ManifestRoot
from robodata_pipelines.manifest.state import Published, damaged_source, examine, seal
from robodata_pipelines.operations.remembered import remembered
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import Remark, about, notice, render, warning
from robodata_pipelines.settings.files import resolve_settings
from robodata_pipelines.settings.layers import GivenSettings, arguments
from robodata_pipelines.settings.options import RelativeActions, StatsSettings
from robodata_pipelines.storage.disk_store import link_or_copy
from robodata_pipelines.storage.location import Location, clear_partial_files
from robodata_pipelines.storage.places import Place, current_root, locate, open_store
from robodata_pipelines.storage.store import Store
from robodata_pipelines.workers.startup import open_workers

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
            return job.refresh(all_pictures=True, opened=opened)
        asked = resolve_settings(None, settings, arguments(stats=given.values)).stats
        chosen = {key: value for key, value in asked.method.items() if key in asked.model_fields_set}
        recorded = manifest.stats_options if manifest else {}
        if options.chooses_actions and options.relative_actions != relative_in(opened, manifest):
            job = replace(job, options=options.model_copy(update={**recorded, **chosen, "features": (ACTION,)}))
            result = job.refresh(all_pictures=False, opened=opened)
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
    entries = {name: stored.get(name, {}) for name in names if name not in dataset.spoiled_stats}
    if missing := {name: entry for name, entry in entries.items() if not entry.keys() >= {*_KEYS}}:
        return replace(job, incomplete=missing).refresh(all_pictures=True, opened=dataset)
    text = f"{STATS} exists, and these are its values. `--force` (force=True) recomputes them."
    spoiled = _about_spoiled(dataset.spoiled_stats, "they are left out here. Mend them with `--force`")
    return job.result(dataset, "skipped", Measurement(remarks=[notice("stats_exist", text), *spoiled]))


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
    incomplete: Stats = field(default_factory=dict)
    """The stored entries that lack a statistic. If there are any, only those statistics are written."""
    basis: BuildInputs | None = None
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
        if self.basis and manifest and manifest.relative_from == "settings":
            return None, ""
        found = relative_in(dataset, manifest)
        return found, manifest.relative_from if manifest and manifest.relative_actions == found else "command"

    def _is_new_choice(self, dataset: Dataset) -> bool:
        with suppress(DamagedManifestError):
            chosen = self.options.relative_actions
            return self.options.chooses_actions and chosen != relative_in(dataset, read_root(dataset.root))
        return False

    def measure(
        self,
        dataset: RepairedDataset,
        known: measuring.PictureSummaries | None = None,
        manifest: ManifestRoot | None = None,
        notes: StatsNotes | None = None,
    ) -> Measurement:
        """With a `manifest`, the videos are compared with its checksums first."""
        names = list(self.incomplete) or choose_features(dataset.info, self.options.features)
        # These can be neither kept in valid JSON nor dropped.
        extra = [name for name in dataset.spoiled_stats if name in measuring.measurable(dataset) and name not in names]
        stored = {} if self.incomplete or self.options.features else dataset.stored_stats or {}
        indices = [name for name in INDEX_COLUMNS if name in stored and is_wrong_index(dataset, name, stored[name])]
        extra += [ACTION] * (ACTION not in names + extra and self._is_new_choice(dataset))
        names = [name for name in names + extra + indices if name not in dataset.absent_videos]
        for path, file in manifest.files.items() if manifest else ():
            is_decoded = path in dataset.files and path.startswith(tuple(f"videos/{name}/" for name in names))
            if (
                is_decoded
                and dataset.files[path].size == file.size
                and (dataset.root / path).checksum() != file.checksum
            ):
                raise damaged_source(self.location, [path])
        options = self.options.model_copy(update={"relative_actions": self._choice(dataset)[0]})
        if options.relative_actions:
            relative_joints(dataset.info, options.relative_actions)
        with open_workers(self.workers, self.scheduler) as workers:
            workers.check_access(dataset.root)
            measurement = measuring.measure(dataset, names, options, workers, known, self.progress, notes)
        for name, entry in self.incomplete.items():
            found = measurement.features[name]
            episodes = {key: values for key, values in found.episodes.items() if key not in entry}
            whole = found.whole | {key: np.array(values, object) for key, values in entry.items()}
            measurement.features[name] = replace(found, whole=whole, episodes=episodes)
        text = "has no statistics from this run, because its videos are missing. Download them, and run again."
        measurement.remarks += [about(name, warning("no_videos", text)) for name in sorted(dataset.absent_videos)]
        measurement.remarks += [
            *dataset.remarks,
            *_about_spoiled([one for one in extra if one in dataset.spoiled_stats], "they were recomputed too"),
        ]
        return measurement

    def refresh(
        self, all_pictures: bool, keep_versions: int | None = None, opened: RepairedDataset | None = None
    ) -> StatsResult:
        """Recomputes and writes. Unless `all_pictures`, it decodes only the episodes that it has not before."""
        root = current_root(self.location)
        if not (root / MANIFEST).exists() or (opened and opened.absent_videos):
            return self._in_place(opened or RepairedDataset(root))
        store = open_store(self.location)
        with store.locked(self.progress):
            dataset = RepairedDataset(current_root(self.location))
            manifest = read_manifest(dataset.root)
            assert manifest is not None
            published = examine(dataset.root, manifest)
            if damaged := published.damaged - {STATS}:
                raise damaged_source(self.location, damaged)
            if published.edited - {STATS}:
                text = "Another tool has changed this dataset, so it got no new version: it was updated in place."
                return self._in_place(dataset, warning("updated_in_place", text))
            known = measuring.summaries_in(manifest.episodes)
            known = {key: one for key, one in known.items() if one.decoded and not all_pictures}
            notes = StatsNotes.of(store, manifest.files, afresh=all_pictures)
            measurement = self.measure(dataset, known, manifest if all_pictures else None, notes)
            return self._new_version(store, dataset, published, measurement, keep_versions)

    def _in_place(self, dataset: RepairedDataset, *remarks: Remark) -> StatsResult:
        if (chosen := self.options.relative_actions) and chosen.chunk_size == 1:
            raise RobodataError(
                "With a chunk size of 1, relative statistics look like absolute ones, and this dataset cannot record "
                "which they are. Make a copy with `robodata convert`, and compute them there."
            )
        measurement = self.measure(dataset)
        measurement.remarks += remarks
        clear_partial_files(dataset.root / "meta")
        measuring.write_stats(dataset, dataset.root, measurement, dataset.stored_stats or {})
        return self.result(dataset, "written", measurement)

    def _new_version(
        self, store: Store, dataset: Dataset, published: Published, measurement: Measurement, keep: int | None
    ) -> StatsResult:
        manifest, stored = published.manifest, dataset.stored_stats
        if (
            stored
            and published.is_intact(STATS)
            and not self._is_new_choice(dataset)
            and _is_stored(dataset, stored, measurement)
        ):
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
            link_or_copy(dataset.root, stage, path)
        kept |= measuring.write_stats(dataset, stage, measurement, stored, published)
        records = measuring.with_summaries(manifest.episodes, measurement.summaries)
        manifest = replace(manifest, bases=manifest.bases | ({"stats": self.basis} if self.basis else {}))
        if ACTION in measurement.features:
            relative, chooser = self._choice(dataset)
            manifest = replace(manifest, relative_actions=relative, relative_from=chooser)
        method = self.options.method
        if self.options.features or self.incomplete:
            method = {key: value for key, value in method.items() if manifest.stats_options.get(key) == value}
        seal(stage, replace(manifest, files=kept, episodes=records, stats_options=method), published)
        measurement.remarks += store.publish(stage, keep or manifest.made_with.keep_versions)
        return self.result(Dataset(current_root(self.location)), "written", measurement)

    def result(self, dataset: Dataset, status: Any, measurement: Measurement) -> StatsResult:
        result = StatsResult(
            status=status,
            path=str(self.location),
            stats_path="" if status == "computed" else str(dataset.root / STATS),
            episodes=len(dataset.episodes),
            frames=dataset.frames,
            features=((dataset.stored_stats or {}) if self.incomplete or status == "skipped" else {})
            | measurement.stats,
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
    episodes = {name: one.episodes for name, one in measurement.features.items()}
    for path in dataset.episode_files:
        table = read_table(dataset.root / path)
        if not with_episode_stats(table, episodes, dataset.numbers).cast(table.schema).equals(table):
            return False
    return True
