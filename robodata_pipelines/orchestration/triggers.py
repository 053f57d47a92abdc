"""The job, and the sensor and schedule that request it."""

import time

import dagster as dg

from robodata_pipelines.orchestration.heartbeat import end_dead_runs
from robodata_pipelines.orchestration.history import tags_of
from robodata_pipelines.orchestration.partitions import DATASETS, datasets
from robodata_pipelines.orchestration.planner import BUDGET_SECONDS, Need, Planner
from robodata_pipelines.orchestration.resources import Lab, plain_failures

REQUESTS_PER_TICK = 25
"""Dagster takes a moment to create each run. The next tick goes on where this one stopped."""

build_dataset = dg.define_asset_job(
    DATASETS.job,
    dg.AssetSelection.assets(*DATASETS.assets),
    description="Converts one dataset, then measures and crops it.",
)


def _request(need: Need, run_key: str | None = None) -> dg.RunRequest:
    """A schedule needs run keys, and forgets them after the tick. A sensor would never request one again."""
    pipeline, is_whole = need.pipeline, len(need.reasons) == len(need.pipeline.assets)
    checked = (asset for asset in pipeline.checks if need.all_checks or asset in need.reasons)
    checks = [dg.AssetCheckKey(dg.AssetKey(asset), name) for asset in checked for name in pipeline.checks[asset]]
    return dg.RunRequest(
        run_key,
        # The UI has every event. On the server's terminal they would pile up for weeks.
        run_config={"loggers": {"console": {"config": {"log_level": "WARNING"}}}},
        partition_key=need.key,
        asset_selection=None if is_whole else [dg.AssetKey(asset) for asset in need.reasons],
        asset_check_keys=None if is_whole else checks,
        tags=tags_of(need.sight, need.reasons or {"checks": "The last run ended before they did."}),
    )


@dg.sensor(job=build_dataset, minimum_interval_seconds=5, default_status=dg.DefaultSensorStatus.RUNNING)
def new_episodes_sensor(context: dg.SensorEvaluationContext, lab: Lab) -> dg.SensorResult:
    """Requests the datasets that are new, changed or failed, and frees those that a reboot left blocked."""
    for run_id in end_dead_runs(context.instance):
        context.log.warning(f"Run {run_id} has lost its process, and was ended.")
    with plain_failures():
        planner = Planner(lab.load, context.instance)
        plan = planner.plan(context.cursor or "", REQUESTS_PER_TICK)
    new = [need.key for need in plan.needs if need.key not in planner.history.known]
    return dg.SensorResult(
        run_requests=[_request(need) for need in plan.needs],
        dynamic_partitions_requests=[datasets.build_add_request(new)] if new else [],
        skip_reason=None if plan.needs else " ".join(plan.notes) or "Every dataset is up to date or running.",
        cursor=plan.resume_after or " ",
    )


@dg.schedule(job=build_dataset, cron_schedule="0 2 * * *", default_status=dg.DefaultScheduleStatus.RUNNING)
def nightly_backfill(context: dg.ScheduleEvaluationContext, lab: Lab) -> list[dg.RunRequest] | dg.SkipReason:
    """At 02:00 UTC, requests whatever the sensor would, what was terminated, and outputs that have lost files."""
    end_dead_runs(context.instance)
    with plain_failures():
        planner = Planner(lab.load, context.instance, is_nightly=True)
        # A schedule has no cursor. Should its time run out, starting elsewhere each night still reaches every dataset.
        keys = planner.keys or [""]
        plan = planner.plan(keys[int(time.time() // 86400) * 7919 % len(keys)], budget=2 * BUDGET_SECONDS)
    new = [need.key for need in plan.needs if need.key not in planner.history.known]
    context.instance.add_dynamic_partitions(datasets.name or "", new)
    return [_request(need, need.key) for need in plan.needs] or dg.SkipReason(
        " ".join(plan.notes) or "Every dataset is up to date."
    )
