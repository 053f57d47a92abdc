"""A copy of a v3.0 dataset with its cameras cropped and resized. Everything else stays as it is."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import pyarrow as pa

from robodata_pipelines.build.loop import RunOptions, open_build
from robodata_pipelines.build.result import BuildResult, OnProgress, storage_faults
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import TableReader
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.inputs.lerobot import Derivation
from robodata_pipelines.published.manifest import DamagedManifestError, read_manifest
from robodata_pipelines.published.state import check_apart
from robodata_pipelines.recordings.mapping.kinds import LABEL_WORDS
from robodata_pipelines.settings import layers as settings_files
from robodata_pipelines.settings.options import CropSettings, DatasetSettings
from robodata_pipelines.storage.location import Place, locate
from robodata_pipelines.storage.store import current_root
from robodata_pipelines.transforms.crop import plan_crops

_PIXEL_WORDS = re.compile(r"intrinsic|bbox|bounding|keypoints?_?2d|pixel|(^|[._])(uv|box|boxes)($|[._])|mask|seg", re.I)


class _Unset(Enum):
    UNSET = "from the settings"


def crop(
    source: Place,
    destination: Place,
    settings: DatasetSettings | Mapping[str, Any] | None = None,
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
        given = dict(settings_files.arguments(roi_mode=roi_mode, crop_params=crop_params, task=task).values)
        given |= {} if isinstance(resize_size, _Unset) else {"resize_size": resize_size}
        base = (
            settings
            if isinstance(settings, DatasetSettings)
            else settings_files.dataset_settings([settings_files.layer_of(settings)])
        )
        resolved = settings_files.overridden(base, [settings_files.arguments(crop=given or None, codec=codec)])
        check_apart(origin, target)
        run = RunOptions(force, workers, scheduler, progress, resolved.keep_versions)
        derivation = derivation_for(Dataset(current_root(origin)), resolved)
        with open_build(origin, target, "crop", run) as build:
            return derivation.publish(build, f"{origin.name}_cropped")


def derivation_for(dataset: Dataset, settings: DatasetSettings) -> Derivation:
    options = settings.crop or CropSettings()
    crops = plan_crops(dataset, options, _label_cameras(dataset))
    warnings = list(_spoiled_annotations(dataset, set(crops)))
    return Derivation(dataset, dataset.info, settings, crops, options.task, warnings=warnings)


def _label_cameras(dataset: Dataset) -> list[str]:
    try:
        manifest = read_manifest(dataset.root)
    except DamagedManifestError:
        manifest = None
    images = [name for name in dataset.info.pictures if name not in dataset.info.videos]
    return [name for name in images if LABEL_WORDS.search(name) or (manifest and name in manifest.labels)]


def _spoiled_annotations(dataset: Dataset, cropped: set[str]) -> list[str]:
    features = dataset.info.features
    warnings = []
    if numbers := [name for name, one in features.items() if one.is_number and _PIXEL_WORDS.search(name)]:
        warnings.append(f"If {some(numbers)} refer to places in the pictures, they now refer to the uncropped ones.")
    for name in (name for name, feature in features.items() if feature.dtype == "language"):
        if cameras := _cameras_asked_about(dataset, name) & cropped:
            warnings.append(
                f"The boxes and points in the vqa annotations of '{name}' are fractions of the uncropped pictures of "
                f"{some(sorted(cameras))}, and are wrong for the cropped ones."
            )
    if scores := [path for path in dataset.files if path.startswith("scores/")]:
        warnings.append(
            f"{some(scores)} were computed on the uncropped pictures; lerobot refuses them under a new repo id."
        )
    return warnings


def _cameras_asked_about(dataset: Dataset, name: str) -> set[str]:
    cameras: set[str] = set()
    for file, start, count in dataset.runs():
        reader = TableReader(file, [name])
        try:
            for block in reader.read(start, count):
                notes = block[name].combine_chunks().flatten()
                styles, named = (notes.field(key).to_pylist() for key in ("style", "camera"))
                cameras |= {camera for style, camera in zip(styles, named, strict=True) if style == "vqa"}
        except (pa.ArrowException, KeyError, AttributeError):
            raise RobodataError(f"'{name}' in {file} does not hold language annotations. Write it again.") from None
        finally:
            reader.close()
    return cameras
