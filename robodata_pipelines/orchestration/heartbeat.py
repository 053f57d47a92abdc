"""Finds the runs that a reboot left STARTED. Dagster's default launcher never notices, and they block a partition."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import dagster as dg
import psutil

from robodata_pipelines.orchestration.partitions import PIPELINES

TAG = ".dagster/robodata_heartbeat"
"""The UI hides tags with this prefix."""
BEAT_SECONDS = 20
SILENT_SECONDS = 180
_ACTIVE = [dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]


@contextmanager
def heartbeat(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    process, stop = psutil.Process(), threading.Event()

    def beat() -> None:
        # The run's id is in it because a re-execution inherits its parent's tags.
        text = f"{run_id} {time.time():.0f} {process.pid} {process.create_time()} {socket.gethostname()}"
        instance.add_run_tags(run_id, {TAG: text})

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
    """Returns their ids."""
    records = instance.get_run_records(dg.RunsFilter(statuses=_ACTIVE))
    dead = [record.dagster_run for record in records if _is_ours(record.dagster_run) and _is_dead(record)]
    for run in dead:
        current = instance.get_run_by_id(run.run_id)
        if current and current.status == dg.DagsterRunStatus.CANCELING:
            instance.report_run_canceled(current, "It was terminated, and its process is gone.")
        elif current and not current.is_finished:
            instance.report_run_failed(current, "Its process is gone, as after a reboot. The sensor requests it again.")
    return [run.run_id for run in dead]


def _is_ours(run: dg.DagsterRun) -> bool:
    return TAG in run.tags or any(pipeline.has(run) for pipeline in PIPELINES)


def _is_dead(record: dg.RunRecord) -> bool:
    run_id, *beat = record.dagster_run.tags.get(TAG, "").split(" ", 4)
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
