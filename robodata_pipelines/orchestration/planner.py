"""Decides which assets of which datasets need a run. The sensor and the schedule both ask here."""

import bisect
import time
from dataclasses import dataclass, field

import dagster as dg

from robodata_pipelines.errors import RobodataError, some, storage_faults
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.seen import ASSETS, inputs_of, read_seen
from robodata_pipelines.lab.staleness import look_around, stale_assets
from robodata_pipelines.orchestration.heartbeat import is_ours
from robodata_pipelines.orchestration.partitions import INPUT_TAG, PARTITION_TAG, datasets

BUDGET_SECONDS = 15
"""Dagster ends a tick after 60."""
_FAILURE = dg.DagsterRunStatus.FAILURE
_FINISHED = (dg.DagsterRunStatus.SUCCESS, _FAILURE, dg.DagsterRunStatus.CANCELED)
_IN_FLIGHT = [status for status in dg.DagsterRunStatus if status not in _FINISHED]


@dataclass(frozen=True)
class Need:
    """The assets of one dataset that need a run, and a fingerprint of the input that they would be built from."""

    key: str
    assets: tuple[str, ...]
    fingerprint: str


@dataclass
class Requests:
    """What one tick found: the runs to request, and notes on the datasets that get none."""

    needs: list[Need] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    resume_after: str = ""
    """The last dataset looked at, if the time or the requests ran out before the end."""


class Planner:
    """Compares each dataset's state with Dagster's history of runs, for one tick."""

    def __init__(self, lab: LabConfig, instance: dg.DagsterInstance, thorough: bool = False) -> None:
        """`thorough` also looks into the outputs, which costs too much for every few seconds."""
        self._lab, self._instance, self._thorough = lab, instance, thorough
        self.known = set(instance.get_dynamic_partitions(datasets.name or ""))
        runs = instance.get_runs(dg.RunsFilter(statuses=_IN_FLIGHT))
        self._in_flight = {run.tags[PARTITION_TAG] for run in runs if is_ours(run)}
        runs = instance.get_runs(dg.RunsFilter(statuses=[_FAILURE]), limit=50)
        self._failed_lately = {run.tags[PARTITION_TAG] for run in runs if is_ours(run)}
        self._done = {asset: self._materialized(asset) for asset in ASSETS}

    def _materialized(self, asset: str) -> set[str]:
        """The partitions whose latest attempt succeeded."""
        statuses = self._instance.get_status_by_partition(dg.AssetKey(asset), sorted(self.known), datasets) or {}
        return {key for key, status in statuses.items() if status and status.value == "MATERIALIZED"}

    def plan(self, resume_after: str = "", most: int | None = None, budget: float = BUDGET_SECONDS) -> Requests:
        keys, deadline = sorted(self._lab.entries), time.monotonic() + budget
        if not keys:
            return Requests(notes=[f"{self._lab.raw} is missing or holds no datasets. Any outputs stay as they are."])
        plan = Requests(notes=self._lab.unused_sections())
        if gone := sorted(self.known - {*keys}):
            plan.notes.append(f"Gone from {self._lab.raw}, so their outputs stay as they are: {some(gone)}.")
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
            plan.notes.append(
                f"Stopped after {self._lab.settings.max_failures} failures on the same input: {some(stopped)}. A "
                "change to the recordings or settings, or a run by hand, starts them again."
            )
        if empty:
            plan.notes.append(f"No recordings in: {some(empty)}.")
        return plan

    def _need_or_fault(self, key: str) -> Need | None:
        try:
            with storage_faults():
                return self._need(key)
        except RobodataError as error:
            # The run fails with the same message, which is how the partition turns red in the UI.
            return Need(key, ASSETS, fingerprint(str(error)))

    def _need(self, key: str) -> Need | None:
        seen = read_seen(self._lab, key)
        now = look_around(self._lab.dataset(key), seen, self._lab.settings.settle_seconds, self._thorough)
        if now is None:
            return Need(key, (), "")
        assets = stale_assets(now, seen, [asset for asset in ASSETS if key in self._done[asset]])
        # A run can fail after its last asset, in a check.
        if (
            assets == ()
            and key in self._failed_lately
            and any(run.status == _FAILURE for run in self._runs(key, 1)[:1])
        ):
            assets = ASSETS
        return (
            Need(key, assets, fingerprint(inputs_of(now.settings, now.recordings, ""), now.quiet)[:16])
            if assets
            else None
        )

    def _runs(self, key: str, count: int) -> list[dg.DagsterRun]:
        """At least the last few of a dataset, newest first."""
        return list(
            filter(is_ours, self._instance.get_runs(dg.RunsFilter(tags={PARTITION_TAG: key}), limit=count + 10))
        )

    def _has_failed_enough(self, need: Need) -> bool:
        if need.key not in self.known:
            return False
        limit, failures = self._lab.settings.max_failures, 0
        for run in self._runs(need.key, limit):
            if run.is_success or run.tags.get(INPUT_TAG, need.fingerprint) != need.fingerprint:
                break
            failures += INPUT_TAG in run.tags
        return failures >= limit
