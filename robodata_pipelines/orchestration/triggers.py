"""The jobs, and the sensor and schedules that request them."""

import time

import dagster as dg

from robodata_pipelines.orchestration.heartbeat import end_dead_runs
from robodata_pipelines.orchestration.history import WHOLE, tags_of
from robodata_pipelines.orchestration.partitions import DATASETS, MERGES, PIPELINES, Pipeline
from robodata_pipelines.orchestration.planner import BUDGET_SECONDS, Need, Planner
from robodata_pipelines.orchestration.resources import Lab, plain_failures

REQUESTS_PER_TICK = 25
"""Dagster takes a moment to create each run. The next tick goes on where this one stopped."""

build_dataset = dg.define_asset_job(
    DATASETS.job,
    dg.AssetSelection.assets(*DATASETS.assets),
    description="Converts one dataset, then measures and crops it.",
)
build_merge = dg.define_asset_job(
    MERGES.job, dg.AssetSelection.assets(*MERGES.assets), description="Builds one merge, then exports it."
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
        job_name=pipeline.job,
        asset_selection=None if is_whole else [dg.AssetKey(asset) for asset in need.reasons],
        asset_check_keys=None if is_whole else checks,
        tags=tags_of(need.state, need.reasons or {"checks": "Its checks have not all run on this version."})
        | (WHOLE if run_key else {}),
    )


def _new_keys(needs: list[Need], pipeline: Pipeline) -> list[str]:
    return [need.key for need in needs if need.is_new and need.pipeline is pipeline]


@dg.sensor(jobs=[build_dataset, build_merge], minimum_interval_seconds=5, default_status=dg.DefaultSensorStatus.RUNNING)
def new_episodes_sensor(context: dg.SensorEvaluationContext, lab: Lab) -> dg.SensorResult:
    """Requests the datasets and merges that are new, changed or failed, and frees those that a reboot left blocked."""
    for run_id in end_dead_runs(context.instance):
        context.log.warning(f"Run {run_id} has lost its process, and was ended.")
    with plain_failures():
        plan = Planner(lab.load, context.instance).plan(context.cursor or "", REQUESTS_PER_TICK)
    return dg.SensorResult(
        run_requests=[_request(need) for need in plan.needs],
        dynamic_partitions_requests=[
            one.partitions.build_add_request(new) for one in PIPELINES if (new := _new_keys(plan.needs, one))
        ],
        skip_reason=None if plan.needs else " ".join(plan.notes) or "Everything is up to date or running.",
        cursor=plan.resume_after or " ",
    )


def _nightly(
    context: dg.ScheduleEvaluationContext, lab: Lab, pipeline: Pipeline
) -> list[dg.RunRequest] | dg.SkipReason:
    end_dead_runs(context.instance)
    with plain_failures():
        planner = Planner(lab.load, context.instance, is_nightly=True, pipelines=[pipeline])
        # A schedule has no cursor. Should its time run out, starting elsewhere each night still reaches every dataset.
        names = list(planner.targets) or [""]
        plan = planner.plan(names[int(time.time() // 86400) * 7919 % len(names)], budget=2 * BUDGET_SECONDS)
    context.instance.add_dynamic_partitions(pipeline.name, _new_keys(plan.needs, pipeline))
    return [_request(need, need.key) for need in plan.needs] or dg.SkipReason(
        " ".join(plan.notes) or "Everything is up to date."
    )


@dg.schedule(job=build_dataset, cron_schedule="0 2 * * *", default_status=dg.DefaultScheduleStatus.RUNNING)
def nightly_backfill(context: dg.ScheduleEvaluationContext, lab: Lab) -> list[dg.RunRequest] | dg.SkipReason:
    """At 02:00 UTC, requests whatever the sensor would, what was terminated, and outputs that have lost files."""
    return _nightly(context, lab, DATASETS)


@dg.schedule(job=build_merge, cron_schedule="0 3 * * *", default_status=dg.DefaultScheduleStatus.RUNNING)
def nightly_merges(context: dg.ScheduleEvaluationContext, lab: Lab) -> list[dg.RunRequest] | dg.SkipReason:
    """The same for the merges, an hour later. A schedule can request only one job."""
    return _nightly(context, lab, MERGES)
