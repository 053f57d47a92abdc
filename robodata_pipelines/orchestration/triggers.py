"""The job, and the sensor and schedule that request it."""

import time

import dagster as dg

from robodata_pipelines.lab.seen import ASSETS
from robodata_pipelines.orchestration.heartbeat import fail_dead_runs
from robodata_pipelines.orchestration.partitions import INPUT_TAG, JOB, datasets
from robodata_pipelines.orchestration.planner import BUDGET_SECONDS, Need, Planner
from robodata_pipelines.orchestration.resources import Lab, plain_failures

REQUESTS_PER_TICK = 25
"""Dagster takes a moment to create each run. The next tick goes on where this one stopped."""

build_dataset = dg.define_asset_job(
    JOB, dg.AssetSelection.assets(*ASSETS), description="Converts one dataset, then measures and crops it."
)


def _request(need: Need, run_key: str | None = None) -> dg.RunRequest:
    """A schedule needs run keys, and forgets them after the tick. A sensor would never request one again."""
    selection = None if need.assets == ASSETS else [dg.AssetKey(asset) for asset in need.assets]
    return dg.RunRequest(run_key, partition_key=need.key, asset_selection=selection, tags={INPUT_TAG: need.fingerprint})


@dg.sensor(job=build_dataset, minimum_interval_seconds=5, default_status=dg.DefaultSensorStatus.RUNNING)
def new_episodes_sensor(context: dg.SensorEvaluationContext, lab: Lab) -> dg.SensorResult:
    """Requests the datasets that are new, changed or failed, and frees those that a reboot left blocked."""
    for run_id in fail_dead_runs(context.instance):
        context.log.warning(f"Run {run_id} has lost its process, and was marked as failed.")
    with plain_failures():
        planner = Planner(lab.load(), context.instance)
        plan = planner.plan(context.cursor or "", REQUESTS_PER_TICK)
    new = [need.key for need in plan.needs if need.key not in planner.known]
    return dg.SensorResult(
        run_requests=[_request(need) for need in plan.needs],
        dynamic_partitions_requests=[datasets.build_add_request(new)] if new else [],
        skip_reason=None if plan.needs else " ".join(plan.notes) or "Every dataset is up to date, running or settling.",
        cursor=plan.resume_after or " ",
    )


@dg.schedule(job=build_dataset, cron_schedule="0 2 * * *", default_status=dg.DefaultScheduleStatus.RUNNING)
def nightly_backfill(context: dg.ScheduleEvaluationContext, lab: Lab) -> list[dg.RunRequest] | dg.SkipReason:
    """At 02:00 UTC, requests whatever the sensor would, and the datasets whose outputs have lost files."""
    fail_dead_runs(context.instance)
    with plain_failures():
        config = lab.load()
        planner = Planner(config, context.instance, thorough=True)
        # A schedule has no cursor. Should its time run out, starting elsewhere each night still reaches every dataset.
        keys = sorted(config.entries) or [""]
        plan = planner.plan(keys[int(time.time() // 86400) * 7919 % len(keys)], budget=2 * BUDGET_SECONDS)
    context.instance.add_dynamic_partitions(
        datasets.name or "", [one.key for one in plan.needs if one.key not in planner.known]
    )
    return [_request(need, need.key) for need in plan.needs] or dg.SkipReason(
        " ".join(plan.notes) or "Every dataset is up to date."
    )
