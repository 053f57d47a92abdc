"""The assets. Each calls one step of the lab, and describes its result."""

from collections.abc import Iterator
from contextlib import suppress

import dagster as dg

from robodata_pipelines.analysis import previews
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.source import SourceContext
from robodata_pipelines.lab.assets import CROPPED, LEROBOT, STATS
from robodata_pipelines.lab.merges import LabMerge
from robodata_pipelines.lab.outputs import read_output
from robodata_pipelines.lab.staleness import SKIPPED, merge_version
from robodata_pipelines.lab.steps import Steps
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.manifest.root import DamagedManifestError
from robodata_pipelines.manifest.snapshot import open_ends, read_root
from robodata_pipelines.operations.inspect import describe
from robodata_pipelines.orchestration import metadata
from robodata_pipelines.orchestration.history import is_automatic, prune
from robodata_pipelines.orchestration.partitions import DATASETS, MERGES, datasets, merges
from robodata_pipelines.orchestration.resources import Lab, log, plain_failures, steps_of
from robodata_pipelines.orchestration.run_config import BuildConfig, CropConfig, ExportConfig, StatsConfig
from robodata_pipelines.progress import throttled
from robodata_pipelines.remarks import warning
from robodata_pipelines.storage.places import cache_of, current_root
from robodata_pipelines.workers.startup import open_workers

GROUP = "robot_data"
Result = dg.MaterializeResult[None]


def skipped(context: dg.AssetExecutionContext, version: str, reason: str) -> Result:
    context.log.info(reason)
    return dg.MaterializeResult(data_version=dg.DataVersion(version), metadata={"status": "skipped", "reason": reason})


def _archived(steps: Steps) -> str:
    return (
        f"{steps.dataset.raw} is gone or holds no recordings, so whatever is published stays as it is. To retire the "
        "dataset, delete its partition."
    )


@dg.asset(partitions_def=datasets, group_name=GROUP, kinds={"python"})
def raw_recordings(context: dg.AssetExecutionContext, lab: Lab) -> Result:
    """The episodes in the raw folder, and the feature that each key becomes."""
    with steps_of(context, lab) as steps:
        dataset, previous = steps.dataset, None
        prune(context.instance, DATASETS, dataset.key, steps.lab.settings.keep_runs_days)
        if steps.is_archived:
            return skipped(context, "archived", _archived(steps))
        inputs, remarks = steps.listed()
        with suppress(DamagedManifestError):
            previous = read_root(current_root(dataset.lerobot))
        with open_workers(steps.lab.settings.workers, None) as workers:
            found = describe(
                steps.recordings, True, SourceContext.of(previous, workers, Cache(cache_of(dataset.lerobot)))
            )
        found.remarks.extend([*remarks, *(warning("unused_section", text) for text in steps.lab.unused_sections())])
    return dg.MaterializeResult(data_version=dg.DataVersion(inputs.fingerprint), metadata=metadata.of_recordings(found))


@dg.asset(
    partitions_def=datasets,
    deps=[raw_recordings],
    group_name=GROUP,
    kinds={"parquet", "huggingface"},
    output_required=False,
)
def lerobot_dataset(context: dg.AssetExecutionContext, config: BuildConfig, lab: Lab) -> Iterator[Result]:
    """The recordings as a LeRobot v3.0 dataset. Only new or changed episodes are encoded."""
    with steps_of(context, lab) as steps:
        dataset, result = steps.dataset, None
        if steps.is_archived:
            steps.check_archive()
            version = read_output(dataset.lerobot).version
            result = skipped(context, version, _archived(steps)) if version else None
        else:
            built = steps.convert(config.force, config.allow_removal)
            log(context, built)
            if built.version:
                shown = metadata.of_build(built, open_ends(current_root(dataset.lerobot)))
                shown |= metadata.of_settings(LEROBOT, dataset.settings)
                result = dg.MaterializeResult(data_version=dg.DataVersion(built.version), metadata=shown)
    if result:
        yield result
    else:
        context.log.info("No episode is ready, so there is no dataset yet. The sensor will start another run.")


@dg.asset(partitions_def=datasets, deps=[lerobot_dataset], group_name=GROUP, kinds={"python", "parquet"})
def dataset_stats(context: dg.AssetExecutionContext, config: StatsConfig, lab: Lab) -> Result:
    """Statistics of every feature, recomputed from the published files, with true quantiles."""
    with steps_of(context, lab) as steps:
        if steps.is_gone and not config.overrides():
            return skipped(context, "archived", _archived(steps))
        result, applied = steps.stats(config.overrides(), config.force)
        log(context, result)
        shown = metadata.of_stats(result, open_ends(current_root(steps.dataset.lerobot)))
        shown |= metadata.of_applied(STATS, "stats", steps.dataset, applied)
    return dg.MaterializeResult(data_version=dg.DataVersion(applied.inputs.fingerprint), metadata=shown)


@dg.asset(partitions_def=datasets, deps=[lerobot_dataset], group_name=GROUP, kinds={"parquet", "huggingface"})
def cropped_dataset(context: dg.AssetExecutionContext, config: CropConfig, lab: Lab) -> Result:
    """A copy with each camera cropped and resized: by default the centre square, at 128×128."""
    with steps_of(context, lab) as steps:
        dataset = steps.dataset
        if steps.is_gone and not config.overrides():
            return skipped(context, read_output(dataset.cropped).version or SKIPPED, _archived(steps))
        if reason := steps.no_crop(config.overrides()):
            outdated = f" The older crop at {dataset.cropped} no longer follows the dataset: delete it."
            return skipped(context, SKIPPED, reason + outdated * is_published(dataset.cropped))
        built, applied = steps.crop(config.overrides(), config.force)
        log(context, built)
        converted, cropped = (open_ends(current_root(place)) for place in (dataset.lerobot, dataset.cropped))
        shown = {"before_and_after": metadata.picture(previews.before_and_after(converted, cropped, built.boxes))}
        shown |= metadata.of_build(built, cropped) | metadata.of_applied(CROPPED, "crop", dataset, applied)
    return dg.MaterializeResult(data_version=dg.DataVersion(built.version), metadata=shown | {"repo_id": built.repo_id})


@dg.asset(
    partitions_def=merges,
    deps=[dg.AssetDep(one, partition_mapping=dg.AllPartitionMapping()) for one in (lerobot_dataset, cropped_dataset)],
    group_name=GROUP,
    kinds={"parquet", "huggingface"},
    output_required=False,
)
def merged_dataset(context: dg.AssetExecutionContext, config: BuildConfig, lab: Lab) -> Iterator[Result]:
    """A training set from the members that robodata.yaml lists under `merges`, and its held-out side."""
    with plain_failures(context):
        settings, key, result = lab.load(), context.partition_key, None
        prune(context.instance, MERGES, key, settings.settings.keep_runs_days)
        if key not in settings.merges:
            result = skipped(context, "retired", f"{settings.file} no longer has this merge. Its outputs stay.")
        else:
            merge, progress = LabMerge(settings, key), throttled(context.log.info, 5)
            built, inputs = merge.build(is_automatic(context.run), progress, config.force, config.allow_removal)
            log(context, built)
            if built.version:
                shown = metadata.of_merge(built, open_ends(current_root(merge.place)), merge.entry.settings)
                result = dg.MaterializeResult(
                    data_version=dg.DataVersion(merge_version(inputs, built.version)), metadata=shown
                )
    if result:
        yield result


@dg.asset(partitions_def=merges, deps=[merged_dataset], group_name=GROUP, kinds={"parquet", "huggingface"})
def exported_dataset(context: dg.AssetExecutionContext, config: ExportConfig, lab: Lab) -> Result:
    """The merge as LeRobot v2.1, for openpi and GR00T, if it says `export: v2.1`."""
    with plain_failures(context):
        settings, key = lab.load(), context.partition_key
        if key not in settings.merges or not settings.merge(key).settings.export:
            return skipped(context, SKIPPED, "The merge does not say `export: v2.1`. An older export stays as it is.")
        built = LabMerge(settings, key).export(throttled(context.log.info, 5), config.force)
        log(context, built)
    return dg.MaterializeResult(data_version=dg.DataVersion(built.version), metadata=metadata.of_export(built))
