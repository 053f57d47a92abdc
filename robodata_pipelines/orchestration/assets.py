"""The four assets. Each calls one operation, and describes its result."""

from collections.abc import Iterator
from contextlib import suppress

import dagster as dg

from robodata_pipelines.analysis import previews
from robodata_pipelines.build.loop import RunOptions, build
from robodata_pipelines.build.offer import Precedent
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.seen import CROPPED, LEROBOT, RAW, STATS, conversion_key
from robodata_pipelines.operations.crop import crop
from robodata_pipelines.operations.inspect import look
from robodata_pipelines.operations.stats import StatsJob
from robodata_pipelines.orchestration import metadata
from robodata_pipelines.orchestration.checks import EPISODES_COMPLETE, episodes_complete
from robodata_pipelines.orchestration.partitions import datasets
from robodata_pipelines.orchestration.resources import Lab
from robodata_pipelines.orchestration.run_config import BuildConfig, CropConfig, StatsConfig
from robodata_pipelines.orchestration.step import step_of
from robodata_pipelines.published.manifest import DamagedManifestError, read_root
from robodata_pipelines.published.state import is_published
from robodata_pipelines.settings.layers import Layer, overridden
from robodata_pipelines.storage.places import current_root, open_store
from robodata_pipelines.workers.startup import open_workers

GROUP = "robot_data"


@dg.asset(partitions_def=datasets, group_name=GROUP, kinds={"python"})
def raw_recordings(context: dg.AssetExecutionContext, lab: Lab) -> dg.MaterializeResult[None]:
    """The HDF5 and zarr episodes in the raw folder, and the feature that each key becomes."""
    with step_of(context, lab) as step:
        dataset, previous = step.dataset, None
        with suppress(DamagedManifestError):
            previous = read_root(current_root(dataset.lerobot))
        with open_workers(step.lab.settings.workers, None) as workers:
            found = look(step.recordings, True, Precedent.of(previous, open_store(dataset.lerobot).cache), workers)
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
        run = RunOptions(config.force, allow_removal=config.allow_removal, **step.where)
        built = build("convert", step.recordings, [], step.dataset.lerobot, run)
        step.log(built)
        shown = metadata.of_build(built, Dataset(current_root(step.dataset.lerobot))) if built.version else None
        # Closing a file changes it, which the sensor sees. Until then, another run would find the same.
        held = {source for one in built._remarks if one.kind == "held_open" for source in one.episodes}
        step.record(LEROBOT, version=built.version, waiting=bool({*built.waiting} - held))
    if shown:
        yield dg.MaterializeResult(data_version=dg.DataVersion(built.version), metadata=shown)
    else:
        context.log.info("Every episode is still being written, so there is no dataset yet. The sensor comes back.")
    if context.selected_asset_check_keys:
        yield episodes_complete(built)


@dg.asset(partitions_def=datasets, deps=[lerobot_dataset], group_name=GROUP, kinds={"python", "parquet"})
def dataset_stats(context: dg.AssetExecutionContext, config: StatsConfig, lab: Lab) -> dg.MaterializeResult[None]:
    """Statistics of every feature, recomputed from the published files, with true quantiles."""
    with step_of(context, lab) as step:
        dataset, overrides = step.dataset, step.overrides(STATS, config.overrides())
        converted = Dataset(current_root(dataset.lerobot))
        settings = overridden(dataset.settings, [Layer("The Launchpad", {"stats": overrides})])
        result = StatsJob(dataset.lerobot, settings.stats, **step.where).refresh(config.force, settings.keep_versions)
        step.log(result)
        step.record(STATS)
        shown = metadata.of_stats(result, converted) | metadata.make_permanent(dataset, "stats", overrides)
    return dg.MaterializeResult(data_version=dg.DataVersion(fingerprint(result.features)[:16]), metadata=shown)


@dg.asset(partitions_def=datasets, deps=[lerobot_dataset], group_name=GROUP, kinds={"parquet", "huggingface"})
def cropped_dataset(context: dg.AssetExecutionContext, config: CropConfig, lab: Lab) -> dg.MaterializeResult[None]:
    """A copy with each camera cropped and resized: by default the centre square, at 128×128."""
    with step_of(context, lab) as step:
        dataset, overrides = step.dataset, step.overrides(CROPPED, config.overrides())
        converted = Dataset(current_root(dataset.lerobot))
        settings = overridden(dataset.settings, [Layer("The Launchpad", {"crop": overrides} if overrides else {})])
        if settings.crop is None or not converted.info.pictures:
            reason = "The settings say `crop: false`." if settings.crop is None else "The dataset has no camera."
            if is_published(dataset.cropped):
                reason += f" The older crop at {dataset.cropped} no longer follows the dataset: delete it."
                context.log.warning(reason)
            step.record(CROPPED, has_crop=False)
            return dg.MaterializeResult(
                data_version=dg.DataVersion("skipped"), metadata={"status": "skipped", "reason": reason}
            )
        built = crop(dataset.lerobot, dataset.cropped, settings, force=config.force, **step.where)
        step.log(built)
        cropped = Dataset(current_root(dataset.cropped))
        shown = {"before_and_after": metadata.picture(previews.before_and_after(converted, cropped, built.boxes))}
        shown |= metadata.of_build(built, cropped) | metadata.make_permanent(dataset, "crop", overrides)
        step.record(CROPPED, has_crop=True)
    return dg.MaterializeResult(data_version=dg.DataVersion(built.version), metadata=shown | {"repo_id": built.repo_id})
