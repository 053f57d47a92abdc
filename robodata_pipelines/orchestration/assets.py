"""The assets, and their options in the Launchpad. Each has the lab do the work, and describes the result."""

from collections.abc import Iterator

import dagster as dg
from pydantic import Field

from robodata_pipelines.analysis import previews
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.source import SourceContext
from robodata_pipelines.lab.datasets import DatasetBuilder, Flags
from robodata_pipelines.lab.merges import LabMerge
from robodata_pipelines.lab.outputs import read_output
from robodata_pipelines.lab.staleness import ARCHIVED, CROPPED, LEROBOT, SKIPPED, STATS, merge_version
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.manifest.snapshot import open_ends, readable_root
from robodata_pipelines.operations.inspect import describe
from robodata_pipelines.orchestration import launchpad, metadata
from robodata_pipelines.orchestration.resources import Lab, builder_of, log, plain_failures, start_lerobot
from robodata_pipelines.orchestration.runs import DATASETS, MERGES, datasets, is_automatic, merges, prune
from robodata_pipelines.progress import throttled
from robodata_pipelines.remarks import render, warning
from robodata_pipelines.storage.places import cache_of, current_root
from robodata_pipelines.workers.pools import open_workers

GROUP = "robot_data"
_KINDS = {"parquet", "huggingface"}
Result = dg.MaterializeResult[None]


class BuildConfig(dg.Config):
    """Options for one build. They hold for this run alone."""

    force: bool = Field(default=False, description="Encode every episode again, and replace another tool's changes.")
    allow_removal: bool = Field(
        default=False, description="Remove episodes whose recordings are gone, even many or archived ones."
    )


class ConvertConfig(BuildConfig):
    """Options for one conversion. They hold for this run alone."""

    reset: bool = Field(
        default=False, description="Forget the flags of earlier commands, and follow the settings files."
    )


class ExportConfig(dg.Config):
    """Options for one export. They hold for this run alone."""

    force: bool = Field(default=False, description="Export every episode again, and replace another tool's changes.")


class _Overriding(dg.Config):
    """Options that lie over one section of the settings files."""

    reset: bool = Field(default=False, description="Forget an earlier run's options, and follow the settings files.")

    def flags(self) -> Flags:
        values = self.model_dump(exclude={"force", "reset"}, exclude_none=True)
        values |= {"resize_size": None} if values.get("resize_size") == [] else {}
        return values


class StatsConfig(_Overriding):
    """Options for the statistics. All but `force` hold for later runs too, until `reset` or a change of `stats`."""

    force: bool = Field(default=False, description="Sample the pictures of all episodes, not only of new ones.")
    features: list[str] | None = Field(default=None, description="Recompute only these features, such as [action].")
    video_frames_per_episode: int | None = Field(default=None, description="Frames sampled from each episode.")
    quantiles: str | None = Field(
        default=None, description="'merged', 'exact', or 'lerobot' for those of lerobot 0.4.4."
    )


class CropConfig(_Overriding):
    """Options for the crop. All but `force` hold for later runs too, until `reset` or a change of `crop`."""

    force: bool = Field(default=False, description="Crop every episode again.")
    roi_mode: str | None = Field(default=None, description="'center_square', or 'manual' with crop_params.")
    crop_params: dict[str, list[int]] | None = Field(
        default=None, description="For each camera, [top, left, height, width]. A camera without a box stays as it is."
    )
    resize_size: list[int] | None = Field(default=None, description="[height, width], or [] to crop only.")
    task: str | None = Field(default=None, description="Replaces every task.")


def _materialized(version: str, shown: metadata.Metadata) -> Result:
    return dg.MaterializeResult(data_version=dg.DataVersion(version), metadata=shown)


def skipped(context: dg.AssetExecutionContext, version: str, reason: str) -> Result:
    context.log.info(reason)
    return _materialized(version, {"status": "skipped", "reason": reason})


def _archived(builder: DatasetBuilder) -> str:
    return (
        f"Its recordings are gone from {builder.dataset.raw}, so whatever is published stays as it is. Put them back; "
        "or, to retire the dataset, delete its partition."
    )


@dg.asset(partitions_def=datasets, group_name=GROUP, kinds={"python"})
def raw_recordings(context: dg.AssetExecutionContext, lab: Lab) -> Result:
    """The episodes in the raw folder, and the feature that each key becomes."""
    with builder_of(context, lab) as builder:
        dataset = builder.dataset
        prune(context.instance, DATASETS, dataset.key, builder.lab.settings.keep_runs_days)
        if builder.is_archived:
            return skipped(context, ARCHIVED, _archived(builder))
        inputs, warnings = builder.listed()
        warnings += [warning("unused_section", text) for text in builder.lab.unused_sections()]
        previous, cache = readable_root(current_root(dataset.lerobot)), Cache(cache_of(dataset.lerobot))
        with open_workers(builder.lab.settings.workers, None) as workers:
            inspection, remarks, sheet = describe(builder.recordings, True, SourceContext.of(previous, workers, cache))
    return _materialized(inputs.fingerprint, metadata.of_recordings(render(inspection, [*remarks, *warnings]), sheet))


@dg.asset(partitions_def=datasets, deps=[raw_recordings], group_name=GROUP, kinds=_KINDS, output_required=False)
def lerobot_dataset(context: dg.AssetExecutionContext, config: ConvertConfig, lab: Lab) -> Iterator[Result]:
    """The recordings as a LeRobot v3.0 dataset. Only new or changed episodes are encoded."""
    with builder_of(context, lab, config.reset) as builder:
        dataset, result = builder.dataset, None
        if builder.is_archived:
            builder.check_archive()
            version = read_output(dataset.lerobot).version
            result = skipped(context, version, _archived(builder)) if version else None
        else:
            built = builder.convert(config.force, config.allow_removal)
            log(context, built)
            if built.version:
                start_lerobot(context)
                shown = metadata.of_build(built, open_ends(current_root(dataset.lerobot)))
                result = _materialized(built.version, shown | metadata.of_settings(LEROBOT, builder.recalled.settings))
    if result:
        yield result
    else:
        context.log.info("No episode is ready, so there is no dataset yet. The sensor will start another run.")


@dg.asset(partitions_def=datasets, deps=[lerobot_dataset], group_name=GROUP, kinds={"python", "parquet"})
def dataset_stats(context: dg.AssetExecutionContext, config: StatsConfig, lab: Lab) -> Result:
    """Statistics of every feature, recomputed from the published files."""
    with builder_of(context, lab) as builder:
        if builder.is_gone and not config.flags():
            return skipped(context, ARCHIVED, _archived(builder))
        result, applied = builder.stats(config.flags(), config.reset, config.force)
        log(context, result)
        shown = metadata.of_stats(result, open_ends(current_root(builder.dataset.lerobot)))
        shown |= metadata.of_applied(STATS, "stats", builder.dataset, applied)
        shown = launchpad.not_applied(context) | shown
    return _materialized(applied.inputs.fingerprint, shown)


@dg.asset(partitions_def=datasets, deps=[lerobot_dataset], group_name=GROUP, kinds=_KINDS)
def cropped_dataset(context: dg.AssetExecutionContext, config: CropConfig, lab: Lab) -> Result:
    """A copy with each camera cropped and resized: by default the centre square, at 128×128."""
    with builder_of(context, lab) as builder:
        dataset = builder.dataset
        if builder.is_gone and not config.flags():
            return skipped(context, read_output(dataset.cropped).version or SKIPPED, _archived(builder))
        if reason := builder.why_no_crop(config.flags()):
            outdated = f" The older crop at {dataset.cropped} no longer follows the dataset: delete it."
            return skipped(context, SKIPPED, reason + outdated * is_published(dataset.cropped))
        built, applied = builder.crop(config.flags(), config.reset, config.force)
        log(context, built)
        converted, cropped = (open_ends(current_root(place)) for place in (dataset.lerobot, dataset.cropped))
        shown = {"before_and_after": metadata.picture(previews.before_and_after(converted, cropped, built.boxes))}
        shown |= metadata.of_build(built, cropped) | metadata.of_applied(CROPPED, "crop", dataset, applied)
        shown = launchpad.not_applied(context) | shown
    return _materialized(built.version, shown | {"repo_id": built.repo_id})


@dg.asset(
    partitions_def=merges,
    deps=[dg.AssetDep(name, partition_mapping=dg.AllPartitionMapping()) for name in (LEROBOT, CROPPED)],
    group_name=GROUP,
    kinds=_KINDS,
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
                result = _materialized(merge_version(inputs, built.version), shown)
    if result:
        yield result


@dg.asset(partitions_def=merges, deps=[merged_dataset], group_name=GROUP, kinds=_KINDS)
def exported_dataset(context: dg.AssetExecutionContext, config: ExportConfig, lab: Lab) -> Result:
    """The merge as LeRobot v2.1, for openpi and GR00T, if it says `export: v2.1`."""
    with plain_failures(context):
        settings, key = lab.load(), context.partition_key
        if key not in settings.merges or not settings.merge(key).settings.export:
            return skipped(context, SKIPPED, "The merge does not say `export: v2.1`. An older export stays as it is.")
        built = LabMerge(settings, key).export(throttled(context.log.info, 5), config.force)
        log(context, built)
    return _materialized(built.version, metadata.of_export(built))
