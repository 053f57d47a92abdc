"""From crop settings and a dataset to a checked box and size for each camera, before any work is done."""

from collections.abc import Iterable
from dataclasses import dataclass

from robodata_pipelines import pixels
from robodata_pipelines.analysis.measuring import Pictures
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.errors import BadEpisodeError, RobodataError, suggest
from robodata_pipelines.pixels import Array
from robodata_pipelines.settings.options import DEFAULT_CROP_SIZE, CropSettings
from robodata_pipelines.workers.tasks import release_residents


@dataclass(frozen=True)
class CameraCrop:
    box: tuple[int, int, int, int]
    """Top, left, height and width."""
    size: tuple[int, int]
    source_shape: tuple[int, ...]
    nearest: bool

    def apply(self, picture: Array) -> Array:
        if picture.shape != self.source_shape:
            raise RobodataError(
                f"A camera's pictures change from {self.source_shape} to {picture.shape}. Mend the source."
            )
        top, left, height, width = self.box
        resize = pixels.resize_nearest if self.nearest else pixels.resize_smooth
        return resize(picture[top : top + height, left : left + width], self.size)


def first_picture(dataset: Dataset, camera: str) -> Array:
    """Declared shapes come in both orders and are sometimes wrong, so sizes are taken from the pixels."""
    try:
        return next(Pictures.of(dataset, camera, dataset.episodes[0]).at([0]))
    finally:
        release_residents()


def _camera(key: str, cameras: Iterable[str], what: str) -> str:
    names = list(cameras)
    matches = [key] if key in names else [name for name in names if name.endswith(f".{key}")]
    matches = [name for name in matches if name == f"observation.images.{key}"] or matches
    if len(matches) != 1:
        raise RobodataError(f"'{key}' is not one of the {what}. {suggest(key, names)}")
    return matches[0]


def plan_crops(dataset: Dataset, settings: CropSettings, labels: Iterable[str] = ()) -> dict[str, CameraCrop]:
    """`labels` are the cameras whose values are classes, which must not be blended."""
    cameras = dataset.info.pictures
    if not cameras:
        raise RobodataError(f"{dataset.root} has no camera, so there is nothing to crop.")
    boxes = {_camera(key, cameras, "dataset's cameras"): box for key, box in settings.crop_params.items()}
    chosen = [camera for camera in cameras if camera in boxes or not boxes]
    sizes = dict.fromkeys(chosen, DEFAULT_CROP_SIZE if isinstance(settings.resize_size, dict) else settings.resize_size)
    if isinstance(settings.resize_size, dict):
        sizes |= {_camera(key, chosen, "cameras that are cropped"): size for key, size in settings.resize_size.items()}
    crops = {}
    for camera in chosen:
        picture = first_picture(dataset, camera)
        height, width = picture.shape[:2]
        side = min(height, width)
        box = boxes.get(camera) or ((height - side) // 2, (width - side) // 2, side, side)
        if box[0] + box[2] > height or box[1] + box[3] > width:
            raise RobodataError(
                f"The box {list(box)} (top, left, height, width) reaches outside the {height}×{width} pictures of "
                f"'{camera}'. Keep top + height within {height}, and left + width within {width}."
            )
        size = sizes[camera] or box[2:]
        try:
            pixels.check_size(*size)
        except BadEpisodeError:
            raise RobodataError(
                f"A resize to {size[0]}×{size[1]} is beyond the size limit. Choose a smaller one."
            ) from None
        nearest = dataset.info.features[camera].is_depth or picture.dtype != "uint8" or camera in labels
        crops[camera] = CameraCrop(box, size, picture.shape, nearest)
    return crops
