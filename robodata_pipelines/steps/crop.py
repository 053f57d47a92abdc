"""Crops and resizes cameras. Everything else stays as it is."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from robodata_pipelines import pixels
from robodata_pipelines.dataset.features import task_columns
from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import BadEpisodeError, RobodataError, suggest
from robodata_pipelines.hashing import RecipeStep, step
from robodata_pipelines.pixels import Array
from robodata_pipelines.remarks import about, notice
from robodata_pipelines.settings.layers import layer_of, overridden
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import DEFAULT_CROP_SIZE, CropSettings
from robodata_pipelines.steps.annotations import Window, WithMovedPlaces
from robodata_pipelines.steps.step import PictureStep, exact_cameras

CROP_PARAMS = "meta/crop_params.json"


@dataclass(frozen=True)
class CameraCrop:
    """What is cut out of one camera's pictures, and the size that it is given."""

    box: tuple[int, int, int, int]
    """Top, left, height and width."""
    size: tuple[int, int]
    source_shape: tuple[int, ...]
    nearest: bool

    @property
    def window(self) -> Window:
        (top, left, height, width), (rows, columns) = self.box, self.source_shape[:2]
        return left / columns, top / rows, width / columns, height / rows


@dataclass(frozen=True)
class Crop(PictureStep):
    """Of the settings it uses `crop`, `codec` and `quality`."""

    name = "crop"
    cameras: dict[str, CameraCrop]
    task: str | None = None
    encoding: dict[str, Any] = field(default_factory=dict)
    """`codec` and `quality`, as far as they were set."""

    @classmethod
    def of(cls, settings: DatasetSettings, listed: SourceEpisodes) -> Self:
        shapes, options = {name: shape for name, (shape, _) in listed.pictures.items()}, settings.crop or CropSettings()
        encoding = dict(layer_of(settings.only("codec", "quality")).values)
        return cls(plan_crops(shapes, options, exact_cameras(listed)), options.task, encoding)

    @property
    def parameters(self) -> dict[str, Any]:
        return {"cameras": super().parameters["cameras"]}

    def recipe_of(self, camera: str) -> RecipeStep:
        return step(self.name, self.revision, self.cameras[camera], "box", "size", "nearest")

    def size(self, camera: str, before: tuple[int, ...]) -> tuple[int, ...]:
        return self.cameras[camera].size

    def picture(self, camera: str, picture: Array) -> Array:
        crop = self.cameras[camera]
        if picture.shape != crop.source_shape:
            raise RobodataError(
                f"A camera's pictures change from {crop.source_shape} to {picture.shape}. Mend the source."
            )
        top, left, height, width = crop.box
        resize = pixels.resize_nearest if crop.nearest else pixels.resize_smooth
        return resize(picture[top : top + height, left : left + width], crop.size)

    def apply(self, episode: Episode, listed: SourceEpisodes) -> Episode:
        episode = super().apply(episode, listed)
        columns = [name for name, feature in listed.info.features.items() if feature.dtype == "language"]
        windows = {camera: crop.window for camera, crop in self.cameras.items() if crop.window != (0, 0, 1, 1)}
        if not (columns and windows):
            return episode
        moved = step("move places", 1, None, windows=windows)
        unnamed = [(None, window) for window in windows.values() if len(listed.pictures) == 1]
        content = WithMovedPlaces(episode.content, columns, dict([*windows.items(), *unnamed]), episode.source)
        return replace(episode, content=content, recipes=episode.recipes_with(moved))

    def schema(self, listed: SourceEpisodes) -> SourceEpisodes:
        boxes, sizes = ({name: getattr(crop, key) for name, crop in self.cameras.items()} for key in ("box", "size"))
        applied = self.encoding | {"crop": {"crop_params": boxes, "resize_size": sizes, "task": self.task}}
        listed = super().schema(replace(listed, settings=overridden(listed.settings, [layer_of(applied)])))
        if self.task:
            episodes = [episode._replace(tasks=((self.task, episode.length),)) for episode in listed.episodes]
            listed = replace(
                listed, episodes=episodes, tasks=listed.tasks if task_columns(listed.info.features) else ()
            )
        text, extras = "has no box, so it is neither cropped nor resized.", listed.extras
        uncropped = (
            about(name, notice("uncropped", text, features=[name])) for name in listed.pictures if name not in boxes
        )
        files = {path: file for path, file in extras.files.items() if path != CROP_PARAMS}
        extras = replace(extras, files=files, json_files=extras.json_files | {CROP_PARAMS: boxes})
        return replace(listed, remarks=[*listed.remarks, *uncropped], extras=extras, reported={"boxes": boxes})


def _camera(key: str, cameras: Iterable[str], what: str) -> str:
    names = list(cameras)
    matches = [key] if key in names else [name for name in names if name.endswith(f".{key}")]
    matches = [name for name in matches if name == f"observation.images.{key}"] or matches
    if len(matches) != 1:
        raise RobodataError(f"'{key}' is not one of the {what}. {suggest(key, names)}")
    return matches[0]


def plan_crops(
    shapes: Mapping[str, tuple[int, ...]], settings: CropSettings, exact: Collection[str]
) -> dict[str, CameraCrop]:
    """From the shape of each camera's pictures. Refuses a box that does not fit them."""
    boxes = {_camera(key, shapes, "dataset's cameras"): box for key, box in settings.crop_params.items()}
    chosen = [camera for camera in shapes if camera in boxes or not boxes]
    sizes = dict.fromkeys(chosen, DEFAULT_CROP_SIZE if isinstance(settings.resize_size, dict) else settings.resize_size)
    if isinstance(settings.resize_size, dict):
        sizes |= {_camera(key, chosen, "cameras that are cropped"): size for key, size in settings.resize_size.items()}
    crops = {}
    for camera in chosen:
        height, width = shapes[camera][:2]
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
        crops[camera] = CameraCrop(box, size, shapes[camera], camera in exact)
    return crops
