"""From crop settings to a checked box and size for each camera."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from robodata_pipelines import pixels
from robodata_pipelines.errors import BadEpisodeError, RobodataError, suggest
from robodata_pipelines.pixels import Array
from robodata_pipelines.recipes import RecipeStep, step
from robodata_pipelines.settings.options import DEFAULT_CROP_SIZE, CropSettings


@dataclass(frozen=True)
class CameraCrop:
    """What is cut out of one camera's pictures, and the size that it is given."""

    box: tuple[int, int, int, int]
    """Top, left, height and width."""
    size: tuple[int, int]
    source_shape: tuple[int, ...]
    nearest: bool

    @property
    def step(self) -> RecipeStep:
        return step("crop", 1, self, "box", "size", "nearest")

    def apply(self, picture: Array) -> Array:
        if picture.shape != self.source_shape:
            raise RobodataError(
                f"A camera's pictures change from {self.source_shape} to {picture.shape}. Mend the source."
            )
        top, left, height, width = self.box
        resize = pixels.resize_nearest if self.nearest else pixels.resize_smooth
        return resize(picture[top : top + height, left : left + width], self.size)


def _camera(key: str, cameras: Iterable[str], what: str) -> str:
    names = list(cameras)
    matches = [key] if key in names else [name for name in names if name.endswith(f".{key}")]
    matches = [name for name in matches if name == f"observation.images.{key}"] or matches
    if len(matches) != 1:
        raise RobodataError(f"'{key}' is not one of the {what}. {suggest(key, names)}")
    return matches[0]


def plan_crops(pictures: Mapping[str, Array], settings: CropSettings, exact: Collection[str]) -> dict[str, CameraCrop]:
    """From a picture of each camera. The values of the `exact` ones are depth or classes, and must not be blended."""
    cameras = list(pictures)
    boxes = {_camera(key, cameras, "dataset's cameras"): box for key, box in settings.crop_params.items()}
    chosen = [camera for camera in cameras if camera in boxes or not boxes]
    sizes = dict.fromkeys(chosen, DEFAULT_CROP_SIZE if isinstance(settings.resize_size, dict) else settings.resize_size)
    if isinstance(settings.resize_size, dict):
        sizes |= {_camera(key, chosen, "cameras that are cropped"): size for key, size in settings.resize_size.items()}
    crops = {}
    for camera in chosen:
        picture = pictures[camera]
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
        crops[camera] = CameraCrop(box, size, picture.shape, picture.dtype != "uint8" or camera in exact)
    return crops
