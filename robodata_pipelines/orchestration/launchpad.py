"""Says so when options from the Launchpad did not take hold, since the sensor then builds without them."""

import json
from typing import Any

import dagster as dg

from robodata_pipelines.orchestration.runs import PARTITION_TAG

_FOR_ONE_RUN = ("force", "allow_removal")


def _options(run: dg.DagsterRun, asset: str) -> dict[str, Any]:
    """Those that would hold for later runs too."""
    config: Any = run.run_config
    given = ((config.get("ops") or {}).get(asset) or {}).get("config") or {}
    return {key: value for key, value in given.items() if key not in _FOR_ONE_RUN and value not in (None, False)}


def refusal(context: dg.AssetExecutionContext) -> str:
    """For a step that fails. Empty if it has no such options."""
    if not (options := _options(context.run, context.asset_key.to_user_string())):
        return ""
    return (
        f"The Launchpad's options were not applied: {json.dumps(options, ensure_ascii=False)}. The sensor goes on with "
        "the settings from before. To apply them, mend the cause and launch again."
    )


def not_applied(context: dg.AssetExecutionContext) -> dict[str, Any]:
    """Metadata on the last run since the asset's latest materialization whose options did not get that far."""
    instance, key, asset = context.instance, context.partition_key, context.asset_key.to_user_string()
    if _options(context.run, asset):
        return {}
    latest = instance.fetch_materializations(dg.AssetRecordsFilter(context.asset_key, [key]), limit=1).records
    for run in instance.get_runs(dg.RunsFilter(tags={PARTITION_TAG: key}), limit=50):
        if latest and run.run_id == latest[0].run_id:
            break
        if run.is_finished and not run.is_success and (options := _options(run, asset)):
            text = (
                f"The Launchpad's options were not applied, because the run {run.run_id[:8]} "
                f"{'failed' if run.is_failure else 'was terminated'}: {json.dumps(options, ensure_ascii=False)}. "
                "This is built with the settings from before."
            )
            context.log.warning(text)
            return {"not_applied": dg.MetadataValue.text(text)}
    return {}
