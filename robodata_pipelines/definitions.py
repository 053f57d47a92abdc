"""The Dagster code location."""

import dagster as dg

from robodata_pipelines.orchestration import assets, triggers
from robodata_pipelines.orchestration.checks import CHECKS
from robodata_pipelines.orchestration.resources import Lab

defs = dg.Definitions(
    assets=dg.load_assets_from_modules([assets]),
    asset_checks=CHECKS,
    jobs=[triggers.build_dataset, triggers.build_merge],
    sensors=[triggers.new_episodes_sensor],
    schedules=[triggers.nightly_backfill, triggers.nightly_merges],
    resources={"lab": Lab()},
    # Episodes already run in parallel, and a process for each step would cost seconds of imports.
    executor=dg.in_process_executor,
)
