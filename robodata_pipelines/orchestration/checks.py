"""Checks that report on what is published. None blocks: a build verifies its version before it publishes."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks import asset_check_evaluation

from robodata_pipelines.analysis.findings import find_in_output
from robodata_pipelines.analysis.lerobot_check import load_in_lerobot
from robodata_pipelines.dataset.card import escape_markdown
from robodata_pipelines.engine.build import fewer_collections
from robodata_pipelines.errors import RobodataError, some, storage_faults
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.outputs import read_output
from robodata_pipelines.lab.staleness import CROPPED, LEROBOT, MERGED
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.orchestration import metadata
from robodata_pipelines.orchestration.resources import LEROBOT_OF_RUN, Lab, plain_failures
from robodata_pipelines.orchestration.runs import PIPELINES, WHOLE, Pipeline
from robodata_pipelines.remarks import Level, concerned, reasons, sentences
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root
from robodata_pipelines.storage.store import check_name

Target = asset_check_evaluation.AssetCheckEvaluationTargetMaterializationData
# Without a partitions definition, a check's results would not say which dataset they are about.
warnings.filterwarnings("ignore", ".*partitions_def on an AssetCheckSpec", dg.PreviewWarning)


@dataclass(frozen=True)
class _Result:
    """One check of one output."""

    passed: bool
    text: str
    shown: metadata.Metadata = field(default_factory=dict)
    only_warns: bool = False

    @property
    def fields(self) -> dict[str, Any]:
        severity = dg.AssetCheckSeverity.WARN if self.only_warns else dg.AssetCheckSeverity.ERROR
        text = escape_markdown(self.text)
        return {"passed": self.passed, "severity": severity, "description": text, "metadata": self.shown}


_Check = Callable[[Location, dg.DagsterRun | None], _Result]
"""Takes an output, and the run if that is for this partition alone."""
_NOTHING = _Result(True, "Nothing is published that could be checked.")


def episodes_complete(place: Location, run: dg.DagsterRun | None) -> _Result:
    """Fails if an episode was set aside."""
    inputs = next(iter(read_output(place, "convert", "merge").inputs.values()), None)
    bad, shown = inputs.set_aside if inputs else (), {}
    if bad:
        shown["set_aside"] = metadata.table(["Source", "Reason"], [(remark.episodes[0], remark.text) for remark in bad])
    if inputs and inputs.waiting:
        shown["waiting"] = metadata.bullets(inputs.waiting)
    if inputs and inputs.vanished:
        shown["vanished"] = metadata.bullets(inputs.vanished)
    return _Result(not bad, f"{len(bad)} set aside. {reasons(bad)}" if bad else "Every finished episode is in.", shown)


def loads_in_lerobot(place: Location, run: dg.DagsterRun | None) -> _Result:
    """Fails if the real LeRobotDataset cannot open it and read frames, offline and in another process."""
    whole = not run or WHOLE.items() <= run.tags.items()
    loaded = load_in_lerobot(current_root(place), whole, LEROBOT_OF_RUN[run.run_id] if run else None)
    shown = {"result": dg.MetadataValue.text(loaded.message)}
    return _Result(loaded.passed, loaded.message, shown, only_warns=not loaded.installed)


def data_quality(place: Location, run: dg.DagsterRun | None) -> _Result:
    """Warns of episodes that would spoil training: jumps, NaN, dead cameras, idle starts, duplicates and more."""
    remarks = find_in_output(current_root(place))
    findings, sources = sentences(remarks, Level.FINDING), list(dict.fromkeys(concerned(remarks, Level.FINDING)))
    shown: metadata.Metadata = {"count": len(findings)} | metadata.of_findings(str(place), remarks)
    if sources:
        shown["to_leave_them_out"] = dg.MetadataValue.text(f"exclude: {json.dumps(sources[:100], ensure_ascii=False)}")
    return _Result(not findings, " ".join(findings[:3]) or "Nothing odd was found.", shown, only_warns=True)


def _place(lab: LabConfig, asset: str, key: str) -> Location | None:
    check_name(key, "a partition key")
    place = lab.output / {LEROBOT: "lerobot", CROPPED: "cropped", MERGED: "merged"}[asset] / key
    is_unwanted = asset == CROPPED and key in lab.entries and not lab.dataset(key).settings.crop
    return place if not is_unwanted and is_published(place) else None


def _of_each(lab: LabConfig, asset: str, keys: Iterable[str], examine: _Check) -> dict[str, _Result]:
    """One partition's fault fails its own check, and no other."""
    outcomes: dict[str, _Result] = {}
    for key in keys:
        try:
            with storage_faults():
                outcomes |= {key: examine(place, None)} if (place := _place(lab, asset, key)) else {}
        except RobodataError as error:
            outcomes[key] = _Result(False, str(error))
    return outcomes


def _define(pipeline: Pipeline, asset: str, examine: _Check) -> dg.AssetChecksDefinition:
    spec = dg.AssetCheckSpec(
        examine.__name__, asset=asset, description=examine.__doc__, partitions_def=pipeline.partitions
    )

    # `can_subset` lets it end without a result, which Dagster takes only in a run with a partition.
    @dg.multi_asset_check(name=f"{asset}_{spec.name}", specs=[spec], can_subset=True)
    def check(
        context: dg.AssetCheckExecutionContext, lab: Lab
    ) -> Iterator[dg.AssetCheckResult | dg.AssetCheckEvaluation]:
        with plain_failures(context), fewer_collections():
            config = lab.load()
            place = _place(config, asset, context.partition_key) if context.has_partition_key else None
            outcome = examine(place, context.run) if place else _NOTHING
        if context.has_partition_key:
            others = _failing(context.instance, spec.key, pipeline, context.partition_key)
            # The Checks tab shows the worst status of all partitions beside the latest result of any.
            text = f" That is for {context.partition_key}. The check still fails for {some(others)}." * bool(others)
            yield dg.AssetCheckResult(**replace(outcome, text=outcome.text + text).fields)
            return
        outcomes = _of_each(config, asset, context.instance.get_dynamic_partitions(pipeline.name), examine)
        # The Checks tab launches a run without a partition. It is about all of them.
        for key, outcome in (*outcomes.items(), (None, _summary(outcomes))):
            target = _latest(context.instance, spec.asset_key, key)
            yield dg.AssetCheckEvaluation(
                spec.asset_key, spec.name, target_materialization_data=target, partition=key, **outcome.fields
            )

    return check


def _failing(instance: dg.DagsterInstance, check: dg.AssetCheckKey, pipeline: Pipeline, but_for: str) -> list[str]:
    """The other partitions whose last result of this check is a failure."""
    results = instance.event_log_storage.get_asset_check_partition_info([check])
    failed = {result.partition_key for result in results if result.latest_execution_status.value == "FAILED"}
    return sorted(key for key in instance.get_dynamic_partitions(pipeline.name) if key in failed and key != but_for)


def _summary(outcomes: dict[str, _Result]) -> _Result:
    if failed := [key for key, outcome in outcomes.items() if not outcome.passed]:
        return _Result(False, f"Failed for {some(failed)}.", {}, all(outcomes[key].only_warns for key in failed))
    return _Result(True, f"Passed for {some(outcomes)}.") if outcomes else _NOTHING


def _latest(instance: dg.DagsterInstance, asset: dg.AssetKey, key: str | None) -> Target | None:
    records = instance.fetch_materializations(dg.AssetRecordsFilter(asset, [key] if key else None), limit=1).records
    targets = (Target(storage_id=last.storage_id, run_id=last.run_id, timestamp=last.timestamp) for last in records)
    return next(targets, None)


_BY_NAME = {check.__name__: check for check in (episodes_complete, loads_in_lerobot, data_quality)}
CHECKS = [
    _define(pipeline, asset, _BY_NAME[name])
    for pipeline in PIPELINES
    for asset, names in pipeline.checks.items()
    for name in names
]
