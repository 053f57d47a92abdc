"""A copy of a v3.0 dataset with its cameras cropped and resized. Everything else stays as it is."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from robodata_pipelines.engine.build import build
from robodata_pipelines.engine.output import Output, RunOptions
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.manifest.root import V3
from robodata_pipelines.operations.remembered import noting, remembered
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import render
from robodata_pipelines.settings.files import resolve_settings
from robodata_pipelines.settings.layers import GivenSettings, Layer, arguments
from robodata_pipelines.settings.options import CropSettings, DatasetSettings
from robodata_pipelines.sources.lerobot import DatasetSource
from robodata_pipelines.steps.annotations import outdated_annotations
from robodata_pipelines.steps.crop import plan_crops
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import Place, locate
from robodata_pipelines.writers import WRITERS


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
        given = dict(arguments(roi_mode=roi_mode, crop_params=crop_params, task=task).values)
        given |= {} if isinstance(resize_size, _Unset) else {"resize_size": resize_size}
        above = arguments(crop=given or None, codec=codec)
        run = RunOptions(force, workers, scheduler, progress, dry_run=dry_run)
        return build_crop(origin, target, settings, run, above)


def build_crop(origin: Location, target: Location, given: GivenSettings, run: RunOptions, *above: Layer) -> BuildResult:
    source = DatasetSource(origin, f"{origin.name}_cropped", resolve_settings(None, given, *above), "crop")
    below = remembered("crop", origin, source.manifest)
    source.settings = resolve_settings(None, given, *above, below=below)
    if not source.pictures:
        raise RobodataError(f"{source.dataset.root} has no camera, so there is nothing to crop.")
    # A box that does not fit is refused before anything is created.
    shapes = {camera: picture.shape for camera, picture in source.pictures.items()}
    plan_crops(shapes, source.settings.crop or CropSettings(), ())
    (result,) = build(source, [Output(target, source.name, "crop", WRITERS[V3])], run)
    notes = [] if isinstance(given, DatasetSettings) else noting(below)
    return render(result, [*notes, *result._remarks, *outdated_annotations(source.dataset, set(result.boxes))])
