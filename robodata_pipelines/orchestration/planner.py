"""Decides which assets of which datasets need a run. The sensor and the schedule both ask here."""

import bisect
import itertools
import time
from dataclasses import dataclass, field

import dagster as dg

from robodata_pipelines.build.result import storage_faults
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.seen import conversion_key, inputs_of, published_version, read_seen
from robodata_pipelines.orchestration.heartbeat import is_ours
from robodata_pipelines.orchestration.partitions import (
    ASSETS,
    CROPPED,
    INPUT_TAG,
    LEROBOT,
    PARTITION_TAG,
    RAW,
    STATS,
    datasets,
)
from robodata_pipelines.published.manifest import MANIFEST, read_manifest
from robodata_pipelines.published.state import CARD
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.recordings.settling import quiet_part
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.store import current_root

BUDGET_SECONDS = 15
"""Dagster ends a tick after 60."""
_FINISHED = (dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED)
_IN_FLIGHT = [status for status in dg.DagsterRunStatus if status not in _FINISHED]


@dataclass(frozen=True)
class Need:
    key: str
    assets: tuple[str, ...]
    fingerprint: str


@dataclass
class Plan:
    needs: list[Need] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    resume_after: str = ""
    """The last dataset looked at, if the time or the requests ran out before the end."""


class Planner:
    def __init__(self, lab: LabConfig, instance: dg.DagsterInstance, thorough: bool = False) -> None:
        """`thorough` also looks into the outputs, which costs too much for every few seconds."""
        self._lab, self._instance, self._thorough = lab, instance, thorough
        self.known = set(instance.get_dynamic_partitions(datasets.name or ""))
        runs = instance.get_runs(dg.RunsFilter(statuses=_IN_FLIGHT))
        self._in_flight = {run.tags[PARTITION_TAG] for run in runs if is_ours(run)}
        runs = instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.FAILURE]), limit=50)
        self._failed_lately = {run.tags[PARTITION_TAG] for run in runs if is_ours(run)}
        self._done = {asset: self._materialized(asset) for asset in ASSETS}

    def _materialized(self, asset: str) -> set[str]:
        """The partitions whose latest attempt succeeded."""
        statuses = self._instance.get_status_by_partition(dg.AssetKey(asset), sorted(self.known), datasets) or {}
        return {key for key, status in statuses.items() if status and status.value == "MATERIALIZED"}

    def plan(self, resume_after: str = "", most: int | None = None, budget: float = BUDGET_SECONDS) -> Plan:
        keys, deadline = sorted(self._lab.entries), time.monotonic() + budget
        if not keys:
            return Plan(remarks=[f"{self._lab.raw} is missing or holds no datasets. Any outputs stay as they are."])
        plan = Plan(remarks=self._lab.unused_sections())
        if gone := sorted(self.known - {*keys}):
            plan.remarks.append(f"Gone from {self._lab.raw}, so their outputs stay as they are: {some(gone)}.")
        first = bisect.bisect(keys, resume_after)
        stopped, empty = [], []
        for key in keys[first:] + keys[:first]:
            need = None if key in self._in_flight else self._need_or_fault(key)
            if need and not need.assets:
                empty.append(key)
            elif need and self._has_failed_enough(need):
                stopped.append(key)
            elif need:
                plan.needs.append(need)
            if time.monotonic() > deadline or len(plan.needs) == most:
                plan.resume_after = key
                break
        if stopped:
            plan.remarks.append(
                f"Stopped after {self._lab.settings.max_failures} failures on the same input: {some(stopped)}. A "
                "change to the recordings or settings, or a run by hand, starts them again."
            )
        if empty:
            plan.remarks.append(f"No recordings in: {some(empty)}.")
        return plan

    def _need_or_fault(self, key: str) -> Need | None:
        try:
            with storage_faults():
                return self._need(key)
        except RobodataError as error:
            # The run fails with the same message, which is how the partition turns red in the UI.
            return Need(key, ASSETS, fingerprint(str(error)))

    def _need(self, key: str) -> Need | None:
        dataset, seen = self._lab.dataset(key), read_seen(self._lab, key)
        listing = discover(dataset.raw)
        if listing.is_empty and not listing.refused and (not seen.version or dataset.settings.keep_missing):
            return Need(key, (), "")
        version = published_version(dataset.lerobot, seen)
        inputs = inputs_of(dataset.settings, listing.signature, version)
        quiet, busy = quiet_part(listing, self._lab.settings.settle_seconds)
        has_settled = quiet != seen.quiet or not busy
        stale = {asset for asset in ASSETS if seen.inputs.get(asset) != inputs[asset] or key not in self._done[asset]}
        changed = seen.inputs.get(LEROBOT) != inputs[LEROBOT]
        # A file that holds one episode gives nothing until it is quiet.
        if changed and not has_settled and not seen.shared_files and seen.settings == conversion_key(dataset.settings):
            return None
        if seen.waiting and not changed and not has_settled and not seen.version:
            return None
        if (seen.waiting and has_settled) or not version or (self._thorough and _is_doubtful(dataset.lerobot)):
            stale.add(LEROBOT)
        if seen.has_crop and (not _is_published(dataset.cropped) or (self._thorough and _is_doubtful(dataset.cropped))):
            stale.add(CROPPED)
        if not stale and key in self._failed_lately and self._lost_its_checks(key):
            stale.add(LEROBOT)
        if stale & {RAW, LEROBOT}:
            stale |= {STATS, CROPPED, LEROBOT, RAW}
        assets = tuple(asset for asset in ASSETS if asset in stale)
        return (
            Need(key, assets, fingerprint(inputs_of(dataset.settings, listing.signature, ""), quiet)[:16])
            if assets
            else None
        )

    def _lost_its_checks(self, key: str) -> bool:
        """A run can fail after its last asset."""
        runs = filter(is_ours, self._instance.get_runs(dg.RunsFilter(tags={PARTITION_TAG: key}), limit=5))
        return any(run.status == dg.DagsterRunStatus.FAILURE for run in itertools.islice(runs, 1))

    def _has_failed_enough(self, need: Need) -> bool:
        if need.key not in self.known:
            return False
        limit = self._lab.settings.max_failures
        runs = self._instance.get_runs(dg.RunsFilter(tags={PARTITION_TAG: need.key}), limit=limit + 10)
        failures = 0
        for run in filter(is_ours, runs):
            if run.is_success or run.tags.get(INPUT_TAG, need.fingerprint) != need.fingerprint:
                break
            failures += INPUT_TAG in run.tags
        return failures >= limit


def _is_published(location: Location) -> bool:
    return (current_root(location) / MANIFEST).exists()


def _is_doubtful(location: Location) -> bool:
    """Whether files are lost or have another size, or the recordings lacked zarr chunks that may have come since."""
    root = current_root(location)
    manifest, sizes = read_manifest(root), {path: entry.size for path, entry in root.walk().items()}
    return (
        manifest is None
        or any(sizes.get(path) != file.size for path, file in manifest.files.items() if path != CARD)
        or any(episode.absent_chunks and not episode.missing for episode in manifest.episodes)
    )
