"""Checks that report on what is published. None blocks: a build verifies its version before it publishes."""

import warnings

import dagster as dg

from robodata_pipelines.analysis.findings import find_oddities
from robodata_pipelines.analysis.lerobot_check import load_in_lerobot
from robodata_pipelines.build.card import as_text
from robodata_pipelines.build.result import BuildResult
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.lab.seen import CROPPED, LEROBOT, read_seen
from robodata_pipelines.orchestration import metadata
from robodata_pipelines.orchestration.partitions import datasets
from robodata_pipelines.orchestration.resources import Lab, plain_failures
from robodata_pipelines.remarks import Level, lines, sentences
from robodata_pipelines.storage.places import current_root

# Without a partitions definition, a check's results would not say which dataset they are about.
warnings.filterwarnings("ignore", ".*partitions_def on an AssetCheckSpec", dg.PreviewWarning)

EPISODES_COMPLETE = dg.AssetCheckSpec(
    "episodes_complete", asset=LEROBOT, partitions_def=datasets, description="No episode was set aside."
)


def episodes_complete(build: BuildResult) -> dg.AssetCheckResult:
    reasons = " ".join([text for level, text in lines(build) if level == Level.SET_ASIDE][:3])
    return dg.AssetCheckResult(
        check_name=EPISODES_COMPLETE.name,
        passed=not build.rejected,
        description=as_text(f"{len(build.rejected)} set aside. {reasons}")
        if reasons
        else "Every finished episode is in.",
        metadata={key: value for key, value in metadata.of_remarks(build).items() if key in ("set_aside", "waiting")},
    )


def _loads_in_lerobot(asset: str) -> dg.AssetChecksDefinition:
    @dg.asset_check(asset=asset, name="loads_in_lerobot", partitions_def=datasets)
    def check(context: dg.AssetCheckExecutionContext, lab: Lab) -> dg.AssetCheckResult:
        """The real LeRobotDataset opens it and reads frames, offline and in another process."""
        with plain_failures():
            config = lab.load()
            dataset = config.dataset(context.partition_key)
            if asset == CROPPED and not read_seen(config, dataset.key).has_crop:
                return dg.AssetCheckResult(passed=True, description="There is no crop to load.")
            verdict = load_in_lerobot(Dataset(current_root(dataset.cropped if asset == CROPPED else dataset.lerobot)))
        return dg.AssetCheckResult(
            passed=verdict.passed,
            severity=dg.AssetCheckSeverity.ERROR if verdict.installed else dg.AssetCheckSeverity.WARN,
            description=as_text(verdict.message),
            metadata={"result": dg.MetadataValue.text(verdict.message)},
        )

    return check


@dg.asset_check(asset=LEROBOT, partitions_def=datasets)
def data_quality(context: dg.AssetCheckExecutionContext, lab: Lab) -> dg.AssetCheckResult:
    """Warns of NaN, constant dimensions, frozen or black cameras, zero tails, gaps, duplicates and odd lengths."""
    with plain_failures():
        dataset = Dataset(current_root(lab.load().dataset(context.partition_key).lerobot))
        findings = sentences(find_oddities(dataset), Level.FINDING)
    return dg.AssetCheckResult(
        passed=not findings,
        severity=dg.AssetCheckSeverity.WARN,
        description=as_text(" ".join(findings[:3]) or "Nothing odd was found."),
        metadata={"count": len(findings)} | ({"findings": metadata.bullets(findings)} if findings else {}),
    )


CHECKS = [_loads_in_lerobot(LEROBOT), _loads_in_lerobot(CROPPED), data_quality]
