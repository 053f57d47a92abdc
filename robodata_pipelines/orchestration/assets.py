"""The four assets. Each calls one operation, and describes its result."""

from collections.abc import Iterator
from contextlib import suppress

import dagster as dg

from robodata_pipelines.analysis import previews
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.seen import conversion_key
from robodata_pipelines.operations.convert import convert
from robodata_pipelines.operations.crop import crop
from robodata_pipelines.operations.inspect import look
from robodata_pipelines.operations.stats import StatsJob
from robodata_pipelines.orchestration import metadata
from robodata_pipelines.orchestration.checks import EPISODES_COMPLETE, episodes_complete
from robodata_pipelines.orchestration.partitions import CROPPED, LEROBOT, RAW, STATS, datasets
from robodata_pipelines.orchestration.resources import Lab
from robodata_pipelines.orchestration.run_config import BuildConfig, CropConfig, StatsConfig
from robodata_pipelines.orchestration.step import step_of
from robodata_pipelines.published.manifest import MANIFEST, DamagedManifestError, read_manifest
from robodata_pipelines.settings import layers as settings_files
from robodata_pipelines.settings.layers import Layer
from robodata_pipelines.storage.store import current_root, open_store

GROUP = "robot_data"


@dg.asset(partitions_def=datasets, group_name=GROUP, kinds={"python"})
def raw_recordings(context: dg.AssetExecutionContext, lab: Lab) -> dg.MaterializeResult[None]:
    """The HDF5 and zarr episodes in the raw folder, and the feature that each key becomes."""
    with step_of(context, lab) as step:
        dataset, previous = step.dataset, None
        step.look_at_recordings()
        with suppress(DamagedManifestError):
            previous = read_manifest(current_root(dataset.lerobot))
        found = look(
            dataset.raw, dataset.settings, True, open_store(dataset.lerobot).cache, previous, step.settle_seconds
        )
        step.record(RAW, shared_files=found.shared_files)
    version = fingerprint(found.fingerprint, conversion_key(dataset.settings))[:16]
    return dg.MaterializeResult(data_version=dg.DataVersion(version), metadata=metadata.of_recordings(found))


@dg.asset(
    partitions_def=datasets,
    deps=[raw_recordings],
    group_name=GROUP,
    kinds={"parquet", "huggingface"},
    check_specs=[EPISODES_COMPLETE],
    output_required=False,
)
def lerobot_dataset(
    context: dg.AssetExecutionContext, config: BuildConfig, lab: Lab
) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
    """The recordings as a LeRobot v3.0 dataset. Only new or changed episodes are encoded."""
    with step_of(context, lab) as step:
        dataset = step.dataset
        step.look_at_recordings()
        options = {"force": config.force, "allow_removal": config.allow_removal, "settle_seconds": step.settle_seconds}
        build = convert(dataset.raw, dataset.lerobot, dataset.settings, **options, **step.where)  # type: ignore[arg-type]
        step.log(build)
        shown = metadata.of_build(build, step.converted[0]) if build.version else None
        step.record(LEROBOT, build.version, waiting=bool(build.waiting))
    if shown:
        yield dg.MaterializeResult(data_version=dg.DataVersion(build.version), metadata=shown)
    else:
        context.log.info("Every episode is still being written, so there is no dataset yet. The sensor comes back.")
    if context.selected_asset_check_keys:
        yield episodes_complete(build)


@dg.asset(partitions_def=datasets, deps=[lerobot_dataset], group_name=GROUP, kinds={"python", "parquet"})
def dataset_stats(context: dg.AssetExecutionContext, config: StatsConfig, lab: Lab) -> dg.MaterializeResult[None]:
    """Statistics of every feature, recomputed from the published files, with true quantiles."""
    with step_of(context, lab) as step:
        dataset, (converted, version) = step.dataset, step.converted
        overrides = step.overrides(STATS, config.overrides())
        settings = settings_files.overridden(dataset.settings, [Layer("The Launchpad", {"stats": overrides})])
        result = StatsJob(dataset.lerobot, settings.stats, **step.where).refresh(config.force, settings.keep_versions)
        step.log(result)
        step.record(STATS, version)
        shown = metadata.of_stats(result, converted) | metadata.make_permanent(dataset, "stats", overrides)
    return dg.MaterializeResult(data_version=dg.DataVersion(fingerprint(result.features)[:16]), metadata=shown)


@dg.asset(partitions_def=datasets, deps=[lerobot_dataset], group_name=GROUP, kinds={"parquet", "huggingface"})
def cropped_dataset(context: dg.AssetExecutionContext, config: CropConfig, lab: Lab) -> dg.MaterializeResult[None]:
    """A copy with each camera cropped and resized: by default the centre square, at 128×128."""
    with step_of(context, lab) as step:
        dataset, (converted, version), overrides = (
            step.dataset,
            step.converted,
            step.overrides(CROPPED, config.overrides()),
        )
        settings = settings_files.overridden(
            dataset.settings, [Layer("The Launchpad", {"crop": overrides} if overrides else {})]
        )
        if settings.crop is None or not converted.info.pictures:
            reason = "The settings say `crop: false`." if settings.crop is None else "The dataset has no camera."
            if (current_root(dataset.cropped) / MANIFEST).exists():
                reason += f" The older crop at {dataset.cropped} no longer follows the dataset: delete it."
                context.log.warning(reason)
            step.record(CROPPED, version, has_crop=False)
            return dg.MaterializeResult(
                data_version=dg.DataVersion("skipped"), metadata={"status": "skipped", "reason": reason}
            )
        build = crop(dataset.lerobot, dataset.cropped, settings, force=config.force, **step.where)
        step.log(build)
        cropped = Dataset(current_root(dataset.cropped))
        shown = {"before_and_after": metadata.picture(previews.before_and_after(converted, cropped, build.boxes))}
        shown |= metadata.of_build(build, cropped) | metadata.make_permanent(dataset, "crop", overrides)
        step.record(CROPPED, version, has_crop=True)
    return dg.MaterializeResult(data_version=dg.DataVersion(build.version), metadata=shown | {"repo_id": build.repo_id})
