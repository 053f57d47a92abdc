"""`convert`, `crop` and `export`: each builds a dataset from one source, and makes only what is new or changed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

from robodata_pipelines.engine.build import build
from robodata_pipelines.engine.guards import ALLOW_REMOVAL
from robodata_pipelines.engine.output import Output
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.engine.run import RunOptions
from robodata_pipelines.engine.source import Source
from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.manifest.root import V2, V3
from robodata_pipelines.operations.recall import Asked, Recalled, recall
from robodata_pipelines.operations.saved_settings import saved_section
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import notice, render
from robodata_pipelines.settings.layers import GivenSettings, arguments, folder_layers
from robodata_pipelines.settings.merge_options import EXPORT_FORMAT
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import CropSettings
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.sources.lerobot import DatasetSource
from robodata_pipelines.steps.annotations import outdated_annotations
from robodata_pipelines.steps.crop import plan_crops
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import Place, locate
from robodata_pipelines.writers import WRITERS


def convert(
    source: Place,
    destination: Place,
    settings: GivenSettings = None,
    *,
    config: str | os.PathLike[str] | None = None,
    fps: float | str | None = None,
    task: str | None = None,
    codec: str | None = None,
    strict: bool | None = None,
    limit: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    allow_removal: bool = False,
    reset: bool = False,
    settle_seconds: float = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> BuildResult:
    """Converts a recording, or a folder of them, and publishes the result whole at `destination`.

    Settings come from the folder's dataset.yaml, then `settings`, then the file `config`, then the other arguments.
    The dataset remembers them, so what is left out stays as it was, unless `reset` forgets it.
    Episodes that cannot be used are listed in the result's `rejected`; with `strict`, they raise instead.
    With `dry_run`, the result's `changes` say what would happen, and nothing is encoded or written.
    """
    with storage_faults():
        origin, target = locate(source, storage_options), locate(destination, storage_options)
        flags = {"fps": fps, "task": task, "codec": codec, "strict": strict}
        recalled = recall(
            target, "convert", Asked(settings, config, flags, reset, folder_layers(origin), storage_options, origin)
        )
        run = RunOptions(force, workers, scheduler, progress, allow_removal, dry_run, limit)
        return build_convert(FolderSource(origin, recalled.settings, settle_seconds), target, recalled, run)


def build_convert(source: FolderSource, target: Location, recalled: Recalled, run: RunOptions) -> BuildResult:
    remedy = f"To have both, use `robodata merge`, or set `keep_missing: true`. To replace them, {ALLOW_REMOVAL}."
    return _build(source, Output(target, source.name, "convert", WRITERS[V3], remedy), recalled, run)


def _build(source: Source, output: Output, recalled: Recalled, run: RunOptions) -> BuildResult:
    (result,) = build(source, [output], replace(run, request=recalled.request))
    return render(result, [*recalled.remarks, *result._remarks])


class _Unset(Enum):
    """The default of an argument for which None means something else."""

    UNSET = "from the settings"


def crop(
    source: Place,
    destination: Place,
    settings: GivenSettings = None,
    *,
    roi_mode: str | None = None,
    crop_params: Mapping[str, Sequence[int]] | None = None,
    resize_size: Sequence[int] | Mapping[str, Sequence[int] | None] | _Unset | None = _Unset.UNSET,
    task: str | None = None,
    codec: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    allow_removal: bool = False,
    reset: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> BuildResult:
    """Crops each camera to a centre square, or those in `crop_params` to (top, left, height, width), then resizes.

    `resize_size` is (height, width), for all cameras or by camera. It defaults to (128, 128); None crops only.
    """
    with storage_faults():
        origin, target = locate(source, storage_options), locate(destination, storage_options)
        section = dict(arguments(roi_mode=roi_mode, crop_params=crop_params, task=task).values)
        section |= {} if isinstance(resize_size, _Unset) else {"resize_size": resize_size}
        asked = Asked(settings, None, {"crop": section or None, "codec": codec}, reset)
        return build_crop(
            origin, target, asked, RunOptions(force, workers, scheduler, progress, allow_removal, dry_run)
        )


def build_crop(origin: Location, target: Location, asked: Asked, run: RunOptions) -> BuildResult:
    source = DatasetSource(origin, f"{origin.name}_cropped", DatasetSettings(), "crop")
    below = saved_section("crop", origin, source.manifest)
    recalled = recall(target, "crop", replace(asked, files=[below]))
    source.settings = recalled.settings
    if not source.pictures:
        raise RobodataError(f"{source.dataset.root} has no camera, so there is nothing to crop.")
    # A box that does not fit is refused before anything is created.
    shapes = {camera: picture.shape for camera, picture in source.pictures.items()}
    plan_crops(shapes, source.settings.crop or CropSettings(), ())
    result = _build(source, Output(target, source.name, "crop", WRITERS[V3]), recalled, run)
    is_saved = below.values.get("crop") and not recalled.base
    notes = [notice("remembered", f"`crop` is taken from {below.origin}.")] if is_saved else []
    outdated = outdated_annotations(source.dataset, [shapes[camera] for camera in result.boxes])
    return render(result, [*notes, *result._remarks, *outdated])


def export(
    source: Place,
    destination: Place,
    settings: GivenSettings = None,
    *,
    format: str = EXPORT_FORMAT,
    config: str | os.PathLike[str] | None = None,
    force: bool = False,
    dry_run: bool = False,
    allow_removal: bool = False,
    reset: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> BuildResult:
    """Publishes a dataset as LeRobot v2.1, for openpi and GR00T. Every dataset setting applies."""
    if format.lower().removeprefix("v") != EXPORT_FORMAT.removeprefix("v"):
        raise RobodataError(f"The only format to export to is {EXPORT_FORMAT}, not '{format}'.")
    with storage_faults():
        origin, target = locate(source, storage_options), locate(destination, storage_options)
        run = RunOptions(force, workers, scheduler, progress, allow_removal, dry_run)
        return build_export(origin, target, Asked(settings, config, None, reset, (), storage_options), run)


def build_export(origin: Location, target: Location, asked: Asked, run: RunOptions) -> BuildResult:
    recalled = recall(target, "export", asked)
    source = DatasetSource(origin, target.name, recalled.settings, "export")
    result = _build(source, Output(target, target.name, "export", WRITERS[V2]), recalled, run)
    return render(result, [remark for remark in result._remarks if remark.kind != "untrainable"])
