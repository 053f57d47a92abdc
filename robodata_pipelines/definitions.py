"""The Dagster code location."""

import dagster as dg

from robodata_pipelines.orchestration.assets import (
    cropped_dataset,
    dataset_stats,
    exported_dataset,
    lerobot_dataset,
    merged_dataset,
    raw_recordings,
)
from robodata_pipelines.orchestration.checks import CHECKS
from robodata_pipelines.orchestration.resources import Lab
from robodata_pipelines.orchestration.triggers import (
    build_dataset,
    build_merge,
    new_episodes_sensor,
    nightly_backfill,
    nightly_merges,
)

defs = dg.Definitions(
    assets=[raw_recordings, lerobot_dataset, dataset_stats, cropped_dataset, merged_dataset, exported_dataset],
    asset_checks=CHECKS,
    jobs=[build_dataset, build_merge],
    sensors=[new_episodes_sensor],
    schedules=[nightly_backfill, nightly_merges],
    resources={"lab": Lab()},
    # Episodes already run in parallel, and a process for each step would cost seconds of imports.
    executor=dg.in_process_executor,
)
