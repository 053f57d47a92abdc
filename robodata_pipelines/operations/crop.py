"""A copy of a v3.0 dataset with its cameras cropped and resized. Everything else stays as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

from robodata_pipelines.engine.loop import RunOptions, build
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import storage_faults
from robodata_pipelines.operations.remembered import noting, remembered
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import render
from robodata_pipelines.settings.files import resolve_settings
from robodata_pipelines.settings.layers import GivenSettings, Layer, arguments
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.lerobot import DatasetInput
from robodata_pipelines.steps.crop import Crop
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import Place, locate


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
        run = RunOptions(force, workers, scheduler, progress)
        return build_crop(origin, target, settings, run, above)


def build_crop(origin: Location, target: Location, given: GivenSettings, run: RunOptions, *above: Layer) -> BuildResult:
    dataset = DatasetInput.unchanged(origin, f"{origin.name}_cropped", resolve_settings(None, given, *above))
    below = remembered("crop", origin, dataset.manifest)
    settings = resolve_settings(None, given, *above, below=below)

    def cropping() -> Crop:
        """Asked again under the lock, since the source may have changed."""
        return Crop.checked(settings, dataset.dataset, dataset.pictures, dataset.labels)

    cropping()
    run = replace(run, allow_removal=run.force, follows_source=True)
    result = build("crop", dataset, [lambda offer: cropping()(offer)], target, run)
    notes = [] if isinstance(given, DatasetSettings) else noting(below)
    return render(replace(result, boxes=cropping().boxes), [*notes, *result._remarks])
