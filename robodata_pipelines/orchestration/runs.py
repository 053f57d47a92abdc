"""Our runs in Dagster: their jobs and partitions, what its history says of them, and ending dead and old ones."""

import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

import dagster as dg
import psutil
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus

from robodata_pipelines.lab.retries import Attempt, InputState, Outcome
from robodata_pipelines.lab.staleness import ARCHIVED, ASSETS, CROPPED, EXPORTED, LEROBOT, MERGED, RAW

datasets, merges = (dg.DynamicPartitionsDefinition(name=name) for name in ("datasets", "merges"))
PARTITION_TAG = "dagster/partition"
INPUT_TAG = "robodata/input"
"""On the runs that the sensor and the schedule request: fingerprints of what they saw."""
FAULT_TAG = "robodata/fault"
"""On a failed run: `input` or `passing`."""
WHOLE = {"robodata/check": "whole"}
"""On the nightly runs, in which lerobot loads every shard."""
TRIGGER = {"robodata/trigger": "automatic"}
_STOPPED_AT = ".dagster/robodata_input"
"""On a run by hand that was terminated: what the next tick saw. The UI hides tags with this prefix."""
_DATA_VERSION = "dagster/data_version"
_Status, _Event = dg.DagsterRunStatus, dg.DagsterEventType
_FINISHED = [_Status.SUCCESS, _Status.FAILURE, _Status.CANCELED]
HEARTBEAT_TAG = ".dagster/robodata_heartbeat"
BEAT_SECONDS = 20
SILENT_SECONDS = 180
_ACTIVE = [_Status.STARTING, _Status.STARTED, _Status.CANCELING]


@dataclass(frozen=True)
class Pipeline:
    """A job, with the partitions that it takes, its assets in order, and the names of each asset's checks."""

    job: str
    partitions: dg.DynamicPartitionsDefinition
    assets: tuple[str, ...]
    checks: Mapping[str, tuple[str, ...]]

    @property
    def name(self) -> str:
        """Of its partitions."""
        return self.partitions.name or ""

    def has(self, run: dg.DagsterRun) -> bool:
        """Also a run that was launched from the asset graph, whose job has another name."""
        keys = (*(run.asset_selection or ()), *(check.asset_key for check in run.asset_check_selection or ()))
        is_selected = any(key.to_user_string() in self.assets for key in keys)
        return PARTITION_TAG in run.tags and (run.job_name == self.job or is_selected)


DATASETS = Pipeline(
    "build_dataset",
    datasets,
    ASSETS,
    {LEROBOT: ("episodes_complete", "loads_in_lerobot", "data_quality"), CROPPED: ("loads_in_lerobot",)},
)
MERGES = Pipeline("build_merge", merges, (MERGED, EXPORTED), {MERGED: ("episodes_complete", "loads_in_lerobot")})
PIPELINES = (DATASETS, MERGES)


def tags_of(state: InputState, reasons: Mapping[str, str]) -> dict[str, str]:
    seen = f"{state.input} {state.quiet}" + " blind" * state.is_unreadable
    return TRIGGER | {INPUT_TAG: seen} | {f"robodata/reason.{asset}": text for asset, text in reasons.items()}


def is_automatic(run: dg.DagsterRun) -> bool:
    """A re-execution has its parent's tags, but a person asked for it."""
    return INPUT_TAG in run.tags and not run.parent_run_id


def _parse_state(text: str) -> InputState:
    seen, _, rest = text.partition(" ")
    return InputState(seen, rest.removesuffix(" blind"), rest.endswith(" blind"))


class History:
    """For one tick."""

    def __init__(self, instance: dg.DagsterInstance, pipeline: Pipeline) -> None:
        self._instance, self._pipeline = instance, pipeline
        self.known = set(instance.get_dynamic_partitions(pipeline.name))
        # In this order, a backfill that has just launched its last run is not missed.
        self.in_flight = self._backfilled() | self._partitions(list({*_Status} - {*_FINISHED}))
        self.ended_badly = self._partitions([_Status.FAILURE, _Status.CANCELED], limit=200)
        """The partitions whose last run may have."""

    def _partitions(self, statuses: list[dg.DagsterRunStatus], limit: int | None = None) -> set[str]:
        runs = self._instance.get_runs(dg.RunsFilter(statuses=statuses), limit=limit)
        return {run.tags[PARTITION_TAG] for run in runs if self._pipeline.has(run)}

    def _backfilled(self) -> set[str]:
        """A backfill takes up to half a minute to launch its runs."""
        keys: set[str] = set()
        for backfill in self._instance.get_backfills(BulkActionsFilter(statuses=[BulkActionStatus.REQUESTED])):
            if not (data := backfill.asset_backfill_data):
                launched = self._instance.get_runs(dg.RunsFilter.for_backfill(backfill.backfill_id))
                waiting = {*(backfill.partition_names or ())} - {run.tags.get(PARTITION_TAG) for run in launched}
                keys.update(filter(None, waiting))
                continue
            for asset, subset in (data.target_subset - data.requested_subset).partitions_subsets_by_asset_key.items():
                keys.update(subset.get_partition_keys() if asset.to_user_string() in self._pipeline.assets else ())
        return keys

    @cached_property
    def _shown(self) -> dict[str, dict[str, str]]:
        """By asset and partition: the data version, if the latest attempt succeeded."""
        shown, storage = {}, self._instance.event_log_storage
        for asset in self._pipeline.assets:
            key, partitions = dg.AssetKey(asset), self._pipeline.partitions
            statuses = self._instance.get_status_by_partition(key, sorted(self.known), partitions) or {}
            tags = storage.get_latest_tags_by_partition(key, _Event.ASSET_MATERIALIZATION, [_DATA_VERSION])
            shown[asset] = {
                name: tags.get(name, {}).get(_DATA_VERSION, "")
                for name, status in statuses.items()
                if status and status.value == "MATERIALIZED"
            }
        return shown

    def behind(self, key: str, versions: Mapping[str, str]) -> dict[str, str]:
        """The assets that are current, but that the UI does not show so; each with a reason."""
        reasons = {}
        for asset, version in versions.items():
            if (shown := self._shown[asset].get(key)) is None:
                reasons[asset] = "Its last run failed, or it has had none."
            elif asset == RAW and (version == ARCHIVED) != (shown == ARCHIVED):
                reasons[asset] = "Its recordings are gone." if version == ARCHIVED else "Its recordings are back."
            elif version not in ("", shown):
                reasons[asset] = "It was built outside Dagster, or for another input."
        return reasons

    def _records(self, key: str, limit: int) -> list[dg.RunRecord]:
        records = self._instance.get_run_records(dg.RunsFilter(statuses=_FINISHED, tags={PARTITION_TAG: key}), limit)
        return [record for record in records if self._pipeline.has(record.dagster_run)]

    def attempts(self, key: str, now: InputState, modified: float, count: int) -> list[Attempt]:
        """At least the last few, newest first. `modified` is when a recording was last written."""
        attempts: list[Attempt] = []
        for record in self._records(key, count + 10) if key in self.known else ():
            run, ended = record.dagster_run, record.end_time or record.update_timestamp.timestamp()
            seen = run.tags[INPUT_TAG] if is_automatic(run) else ""
            if run.status == _Status.CANCELED and not attempts and (not seen or _parse_state(seen).is_unreadable):
                # Nothing says what that run saw. Unless a recording is newer, it is what is there now.
                seen = run.tags.get(f"{_STOPPED_AT}{run.run_id[:8]}", "")
                if not seen and not now.is_unreadable:
                    seen = now.input if modified < ended else "older"
                    self._instance.add_run_tags(run.run_id, {f"{_STOPPED_AT}{run.run_id[:8]}": seen})
            outcomes = {_Status.SUCCESS: Outcome.SUCCESS, _Status.CANCELED: Outcome.TERMINATED}
            fault = Outcome.INPUT if run.tags.get(FAULT_TAG) == Outcome.INPUT else Outcome.PASSING
            attempts.append(Attempt(outcomes.get(run.status, fault), _parse_state(seen) if seen else None, ended))
        return attempts

    def successes(self, key: str) -> list[float]:
        """When its last few successful runs ended."""
        return [record.end_time or 0 for record in self._records(key, 10) if record.dagster_run.is_success]

    def checked_whole(self, key: str) -> float:
        """When its last nightly run succeeded."""
        tags = WHOLE | {PARTITION_TAG: key}
        wanted = dg.RunsFilter(job_name=self._pipeline.job, statuses=[_Status.SUCCESS], tags=tags)
        return next((record.end_time or 0 for record in self._instance.get_run_records(wanted, limit=1)), 0)

    def left_only_checks(self, key: str) -> bool:
        """Whether the last run had materialized all its assets when it ended."""
        run_id = self._records(key, 10)[0].dagster_run.run_id
        planned, done = (
            {entry.get_dagster_event().asset_key for entry in self._instance.all_logs(run_id, of_type=kind)}
            for kind in (_Event.ASSET_MATERIALIZATION_PLANNED, _Event.ASSET_MATERIALIZATION)
        )
        return bool(done) and planned <= done


def prune(instance: dg.DagsterInstance, pipeline: Pipeline, key: str, days: float) -> None:
    """Deletes a partition's old automatic runs with their logs, but none whose materialization the UI still shows."""
    before = datetime.now(UTC) - timedelta(days)
    wanted = dg.RunsFilter(statuses=_FINISHED, tags=TRIGGER | {PARTITION_TAG: key}, created_before=before)
    old = {run.run_id for run in instance.get_runs(wanted, limit=50) if pipeline.has(run) and is_automatic(run)}
    for asset in pipeline.assets if old else ():
        latest = instance.fetch_materializations(dg.AssetRecordsFilter(dg.AssetKey(asset), [key]), limit=1)
        old -= {record.run_id for record in latest.records}
    for run_id in old:
        instance.compute_log_manager.delete_logs(prefix=[run_id])
        instance.delete_run(run_id)
        # SQLite has a file for each run, which Dagster only empties.
        if path_of := getattr(instance.event_log_storage, "path_for_shard", None):
            for ending in ("", "-wal", "-shm"):
                with suppress(FileNotFoundError):
                    Path(path_of(run_id) + ending).unlink()


@contextmanager
def heartbeat(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    process, stop = psutil.Process(), threading.Event()

    def beat() -> None:
        # The run's id is in it because a re-execution inherits its parent's tags.
        text = f"{run_id} {time.time():.0f} {process.pid} {process.create_time()} {socket.gethostname()}"
        instance.add_run_tags(run_id, {HEARTBEAT_TAG: text})

    def keep_beating() -> None:
        while not stop.wait(BEAT_SECONDS):
            # A busy database must not end the beat for good.
            with suppress(Exception):
                beat()

    beat()
    threading.Thread(target=keep_beating, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def end_dead_runs(instance: dg.DagsterInstance) -> list[str]:
    """Ends the runs that a reboot left STARTED, and returns their ids. Dagster's launcher never notices them."""
    records = instance.get_run_records(dg.RunsFilter(statuses=_ACTIVE))
    silent = (record.dagster_run for record in records if _is_dead(record))
    dead = [run for run in silent if HEARTBEAT_TAG in run.tags or any(pipeline.has(run) for pipeline in PIPELINES)]
    for run in dead:
        current = instance.get_run_by_id(run.run_id)
        if current and current.status == _Status.CANCELING:
            instance.report_run_canceled(current, "It was terminated, and its process is gone.")
        elif current and not current.is_finished:
            instance.report_run_failed(current, "Its process is gone, as after a reboot. The sensor requests it again.")
    return [run.run_id for run in dead]


def _is_dead(record: dg.RunRecord) -> bool:
    run_id, *beat = record.dagster_run.tags.get(HEARTBEAT_TAG, "").split(" ", 4)
    if run_id != record.dagster_run.run_id:
        return time.time() - record.update_timestamp.timestamp() > SILENT_SECONDS
    when, pid, created, host = beat
    if host != socket.gethostname():
        return time.time() - float(when) > SILENT_SECONDS
    try:
        process = psutil.Process(int(pid))
        # Setting the clock moves the creation time, so a fresh beat outweighs it.
        is_another = abs(process.create_time() - float(created)) > 2 and time.time() - float(when) > 3 * BEAT_SECONDS
        return is_another or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True
