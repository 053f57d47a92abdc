"""Crops and resizes cameras. Everything else stays as it is."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Self

import pyarrow as pa

from robodata_pipelines.dataset.pictures import decode_cell
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import BLOCK_BYTES
from robodata_pipelines.dataset.video_writer import Encoding, codec_notices
from robodata_pipelines.engine.offer import Block, Offer, Trace, Wrapped
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.manifest import format1
from robodata_pipelines.manifest.preparation import Stage, followed_by
from robodata_pipelines.manifest.records import TABLE
from robodata_pipelines.pixels import Array
from robodata_pipelines.recipes import recipe
from robodata_pipelines.remarks import about, notice
from robodata_pipelines.settings.layers import layer_of, overridden
from robodata_pipelines.settings.options import CropSettings, DatasetSettings
from robodata_pipelines.steps.annotations import spoiled_annotations
from robodata_pipelines.steps.boxes import CameraCrop, plan_crops

CROP_PARAMS = "meta/crop_params.json"


@dataclass(frozen=True)
class Crop:
    """The transform. Of the settings it uses `crop`, `codec` and `quality`."""

    crops: dict[str, CameraCrop]
    settings: DatasetSettings
    dataset: Dataset

    @classmethod
    def checked(
        cls, settings: DatasetSettings, dataset: Dataset, pictures: Mapping[str, Array], labels: Collection[str]
    ) -> Self:
        """Refuses a box that does not fit the real pictures, before any work is done."""
        if not pictures:
            raise RobodataError(f"{dataset.root} has no camera, so there is nothing to crop.")
        exact = [name for name in pictures if name in labels or dataset.info.features[name].is_depth]
        crops = plan_crops(pictures, settings.crop or CropSettings(), exact)
        return cls(crops, settings, dataset)

    @property
    def boxes(self) -> dict[str, tuple[int, int, int, int]]:
        return {camera: crop.box for camera, crop in self.crops.items()}

    def __call__(self, offer: Offer) -> Offer:
        crops, task = self.crops, self.settings.crop and self.settings.crop.task
        encodings = {name: self._encoding(name, offer) for name in offer.info.videos if name in crops}
        features = dict(offer.info.features)
        for name, crop in crops.items():
            video = encodings[name].info if name in encodings else None
            features[name] = features[name].remade((*crop.size, crop.source_shape[2]), video)
        images = {name: crop.step for name, crop in crops.items() if name not in encodings}

        @cache
        def recipe_of(part: str, base: str) -> str:
            if part in encodings:
                return recipe(base, crops[part].step, encodings[part].step)
            return recipe(base, images) if part == TABLE and images else base

        episodes = [
            replace(
                one,
                content=_Cropped(one.content, crops, one.source),
                features=features,
                tasks=((task, one.length),) if task else one.tasks,
                recipes={part: recipe_of(part, one.recipes.get(part, part)) for part in (*one.recipes, *encodings)},
                encodings=one.encodings | encodings,
                copies={name: copy for name, copy in one.copies.items() if name not in crops},
            )
            for one in offer.episodes
        ]
        former = format1.recipes_of_dataset({name: asdict(crop) for name, crop in crops.items()}, encodings)
        sizes = {name: crop.size for name, crop in crops.items()}
        applied = {"crop": {"crop_params": self.boxes, "resize_size": sizes, "task": task}}
        files = {path: file for path, file in offer.extras.files.items() if path != CROP_PARAMS}
        return replace(
            offer,
            settings=overridden(offer.settings, [layer_of(self.settings.only("codec", "quality")), layer_of(applied)]),
            info=replace(offer.info, features=features),
            episodes=episodes,
            remarks=[
                *offer.remarks,
                *codec_notices(encodings, self.settings.codec),
                *(
                    about(
                        name, notice("uncropped", "has no box, so it is neither cropped nor resized.", features=[name])
                    )
                    for name in offer.info.pictures
                    if name not in crops
                ),
                *spoiled_annotations(self.dataset, set(crops)),
            ],
            chains=followed_by(offer.chains, Stage(crops={name: asdict(crop) for name, crop in crops.items()})),
            tasks=() if task else offer.tasks,
            former_recipes=format1.renewed(former, episodes[0].recipes, encodings) if episodes else {},
            extras=replace(offer.extras, files=files, json_files=offer.extras.json_files | {CROP_PARAMS: self.boxes}),
        )

    def _encoding(self, camera: str, offer: Offer) -> Encoding:
        size, fps = self.crops[camera].size, offer.info.fps
        if offer.info.features[camera].is_depth_video:
            return Encoding.for_depth_codes(size, fps)
        return Encoding.choose(self.settings.codec, size, fps, self.settings.quality, offer.default_quality)


@dataclass(frozen=True)
class _Cropped(Wrapped):
    """An episode's content with its pictures cropped."""

    crops: dict[str, CameraCrop]
    source: str

    def rows(self, trace: Trace) -> Iterator[Block]:
        size = max(1, BLOCK_BYTES // sum(4 * math.prod(crop.size) for crop in self.crops.values()))
        for block in self.inner.rows(trace):
            images = [name for name in block if name in self.crops]
            # Decoded pictures are far larger than the rows that they came in.
            for start in range(0, len(block["frame_index"]), size) if images else ():
                rows = {name: column[start : start + size] for name, column in block.items()}
                yield rows | {
                    name: [self.picture(name, one).copy() for one in self._decoded(name, rows[name])] for name in images
                }
            yield from () if images else [block]

    def _decoded(self, name: str, column: "pa.ChunkedArray | list[Array]") -> Iterable[Array]:
        where = f"{self.source}, '{name}'"
        return column if isinstance(column, list) else (decode_cell(cell, where) for cell in column.to_pylist())

    def picture(self, camera: str, picture: Array) -> Array:
        return self.crops[camera].apply(picture) if camera in self.crops else picture
