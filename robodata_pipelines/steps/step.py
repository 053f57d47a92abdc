"""What a step is, and the kind of step that changes pictures."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from robodata_pipelines.dataset.pictures import decode_cell
from robodata_pipelines.dataset.tables import BLOCK_BYTES
from robodata_pipelines.dataset.video_writer import Encoding, codec_notices
from robodata_pipelines.engine.episodes import Block, Episode, ReadReport, Wrapped
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.hashing import RecipeStep, fingerprint, recipe, step, text_digest
from robodata_pipelines.manifest.preprocessing import Stage, followed_by
from robodata_pipelines.manifest.records import TABLE
from robodata_pipelines.pixels import Array
from robodata_pipelines.serialization import adapter
from robodata_pipelines.settings.options import STEP_SETTINGS, DatasetSettings


@dataclass(frozen=True)
class Step:
    """Its fields are plain values. The `Preprocessor` stores them, and makes the same step of them on the robot."""

    name: ClassVar[str]
    """That of its setting."""
    revision: ClassVar[int] = 1
    """Raise it when the same fields now give another output."""

    @classmethod
    def of(cls, settings: DatasetSettings, listed: SourceEpisodes) -> Self:
        """Raises if the settings do not fit these episodes."""
        return cls()

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(adapter(type(self)).dump_python(self, mode="json"))

    @property
    def recipe(self) -> RecipeStep:
        return step(self.name, self.revision, None, **self.parameters)

    @property
    def is_needed_on_the_robot(self) -> bool:
        return False

    def schema(self, listed: SourceEpisodes) -> SourceEpisodes:
        """Changes what the episodes have in common, such as their features."""
        return listed

    def apply(self, episode: Episode, listed: SourceEpisodes) -> Episode:
        """Wraps its content, and adds to the recipe of each part that this changes. `listed` is from `schema`."""
        return episode

    def observation(self, values: dict[str, Any]) -> dict[str, Any]:
        """Does the same to one row on the robot."""
        return values

    def shapes(self, before: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """The shapes that it gives numeric features."""
        return before

    def invert(self, values: dict[str, Array]) -> dict[str, Array]:
        """Undoes it for a policy's actions, each as (row, ...)."""
        return values


def apply_step(before: SourceEpisodes, applied: Step) -> SourceEpisodes:
    listed, stage = applied.schema(before), Stage(step=applied.name, parameters=applied.parameters)
    salt = fingerprint(applied.recipe, listed.settings.codec, listed.settings.quality, listed.schema.default_quality)
    return replace(
        listed,
        episodes=[episode._replace(key=text_digest(salt + episode.key)) for episode in listed.episodes],
        open=lambda sources: [applied.apply(episode, listed) for episode in before.open(sources)],
        examples=[applied.apply(episode, listed) for episode in before.examples],
        preprocessing=followed_by(listed.preprocessing, stage)
        if applied.is_needed_on_the_robot
        else listed.preprocessing,
        steps=(*listed.steps, applied.name) if applied.name in STEP_SETTINGS else listed.steps,
    )


@dataclass(frozen=True)
class PictureStep(Step):
    """Changes every picture of some `cameras`, by default all but depth and labels. A subclass has `picture`."""

    cameras: tuple[str, ...] | dict[str, Any]

    @classmethod
    def of(cls, settings: DatasetSettings, listed: SourceEpisodes) -> Self:
        exact = exact_cameras(listed)
        return cls(tuple(camera for camera in listed.pictures if camera not in exact))

    def picture(self, camera: str, picture: Array) -> Array:
        raise NotImplementedError

    def size(self, camera: str, before: tuple[int, ...]) -> tuple[int, ...]:
        """The height and width that a camera's pictures get."""
        return before

    def recipe_of(self, camera: str) -> RecipeStep:
        return self.recipe

    @property
    def is_needed_on_the_robot(self) -> bool:
        return True

    def schema(self, listed: SourceEpisodes) -> SourceEpisodes:
        pictures, features = dict(listed.pictures), dict(listed.info.features)
        for camera in self.cameras:
            shape, dtype = pictures[camera]
            pictures[camera] = (*self.size(camera, shape[:2]), shape[2]), dtype
        encodings = self._encodings(listed.examples[0], replace(listed, pictures=pictures))
        for camera in self.cameras:
            video = encodings[camera].info if camera in encodings else None
            features[camera] = features[camera].remade(pictures[camera][0], video)
        remarks = [*listed.remarks, *codec_notices(encodings, listed.settings.codec)]
        return replace(listed, info=replace(listed.info, features=features), pictures=pictures, remarks=remarks)

    def _encodings(self, episode: Episode, listed: SourceEpisodes) -> dict[str, Encoding]:
        encodings, settings, fps = {}, listed.settings, listed.info.fps
        for camera in (camera for camera in listed.info.videos if camera in self.cameras):
            height, width = listed.pictures[camera][0][:2]
            if (before := episode.encodings.get(camera)) and (before.height, before.width) == (height, width):
                encodings[camera] = before
            elif listed.info.features[camera].is_depth_video:
                encodings[camera] = Encoding.for_depth_codes((height, width), fps)
            else:
                quality = settings.quality, listed.schema.default_quality
                encodings[camera] = Encoding.choose(settings.codec, (height, width), fps, *quality)
        return encodings

    def apply(self, episode: Episode, listed: SourceEpisodes) -> Episode:
        encodings, recipes = self._encodings(episode, listed), dict(episode.recipes)
        for camera, encoding in encodings.items():
            recipes[camera] = recipe(recipes.get(camera, camera), self.recipe_of(camera), encoding.step)
        if images := {camera: self.recipe_of(camera) for camera in self.cameras if camera not in encodings}:
            recipes[TABLE] = recipe(recipes[TABLE], images)
        pixels = sum(math.prod(listed.pictures[camera][0][:2]) for camera in self.cameras)
        return replace(
            episode,
            content=_WithPictures(episode.content, self, episode.source, max(1, BLOCK_BYTES // (4 * pixels + 1))),
            features=listed.info.features,
            recipes=recipes,
            encodings=episode.encodings | encodings,
            copies={camera: copy for camera, copy in episode.copies.items() if camera not in self.cameras},
        )

    def observation(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | {camera: self.picture(camera, values[camera]) for camera in self.cameras if camera in values}


def exact_cameras(listed: SourceEpisodes) -> Collection[str]:
    """Those whose values are depth or classes, and must not be blended."""
    features, labels = listed.info.features, listed.schema.labels
    return [
        name
        for name, (_, dtype) in listed.pictures.items()
        if dtype != "uint8" or name in labels or features[name].is_depth
    ]


@dataclass(frozen=True)
class _WithPictures(Wrapped):
    """Decoded pictures are far larger than the rows that they came in, so a block gets at most `block_rows`."""

    step: PictureStep
    source: str
    block_rows: int

    def picture(self, camera: str, picture: Array) -> Array:
        return self.step.picture(camera, picture) if camera in self.step.cameras else picture

    def rows(self, report: ReadReport) -> Iterator[Block]:
        for block in self.inner.rows(report):
            images = [name for name in block if name in self.step.cameras]
            if not images:
                yield block
                continue
            for start in range(0, len(block["frame_index"]), self.block_rows):
                rows = {name: column[start : start + self.block_rows] for name, column in block.items()}
                yield rows | {name: self._changed(name, rows[name]) for name in images}

    def _changed(self, camera: str, column: Any) -> list[Array]:
        where = f"{self.source}, '{camera}'"
        pictures = column if isinstance(column, list) else (decode_cell(cell, where) for cell in column.to_pylist())
        return [self.picture(camera, picture).copy() for picture in pictures]
