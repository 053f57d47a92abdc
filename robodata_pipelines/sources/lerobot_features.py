"""Maps the features of a LeRobot dataset, and declares the output's. Each stays as it is, unless a setting names it."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from types import MappingProxyType
from typing import Any

import numpy as np

from robodata_pipelines.analysis.checks import declares
from robodata_pipelines.dataset.features import BOOKKEEPING, PICTURE_AXES, Feature, plain_number
from robodata_pipelines.dataset.masks import mask_for, mask_name, masks_among
from robodata_pipelines.dataset.video_writer import Encoding
from robodata_pipelines.errors import BadEpisodeError, RobodataError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.kinds import LABEL_WORDS, Geometry, Kind, is_named_camera
from robodata_pipelines.recordings.mapping.columns import ACTION, Column, Picture
from robodata_pipelines.recordings.mapping.deltas import ABSOLUTE, ADDED
from robodata_pipelines.recordings.mapping.mapper import Mapper
from robodata_pipelines.recordings.mapping.plan import Plan
from robodata_pipelines.recordings.mapping.sampling import MOST_LABELS
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.slices import KeySlice
from robodata_pipelines.remarks import about, warning
from robodata_pipelines.settings.sections import CameraSettings
from robodata_pipelines.sources.content import feature_of, meaning_of


class DeclaredMapper(Mapper):
    """For streams whose keys are features already, so that nothing has to be guessed."""

    SIGNALS: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, features: Mapping[str, Feature], labels: Collection[str], *given: Any) -> None:
        super().__init__(*given)
        self._features, self._labels = features, labels

    def _role(self, key: str) -> roles.Role:
        return roles.role(key, self._simulated)

    def _is_used_up(self, key: str, name: str) -> bool:
        return key == name

    def _found_kind(self, stream: Stream) -> Kind:
        feature = self._features[stream.key]
        if not feature.is_picture:
            return "numeric" if feature.is_number else "text"
        if stream.dtype != "uint8" or (feature.is_depth and stream.shape[2] == 1):
            return "depth"
        return "labels" if feature.is_depth or stream.key in self._labels else "camera"

    def _camera_settings(self, stream: Stream, **values: Any) -> CameraSettings:
        storage = "image" if self._features[stream.key].dtype == "image" else "video"
        return super()._camera_settings(stream, storage=storage, color_order="rgb")

    def _camera_name(self, key: str, renamed: str | None) -> str:
        return key if renamed == key else super()._camera_name(key, renamed)

    def _carry(self, stream: Stream, kind: Kind, name: str | None) -> None:
        key, settings = stream.key, self._settings
        is_taken = key in self._columns or (key == ACTION and settings.action_from_next_state)
        name = name or (f"extra.{key}" if is_taken else key)
        column = Column(name, kind, (KeySlice(key),), stream.shape, stream.dtype, names=stream.names, as_stored=True)
        if self._features[key].is_picture:
            column = self._with_camera_settings(column, stream)
        if self._features[key].is_depth_video and (kind != "depth" or not column.is_video):
            raise BadEpisodeError(f"'{key}' is depth video, and can only stay so. Remove it from `kinds` and `storage`")
        if kind != self._found_kind(stream) or not (column.as_stored or self._features[key].is_depth_video):
            super()._carry(stream, kind, name)
        elif name == key:
            self._columns[name] = column  # Whatever its name, lerobot has written it.
        else:
            self._add(replace(column, name=self._camera_name(key, name)) if kind == "camera" else column)

    def _with_camera_settings(self, column: Column, stream: Stream) -> Column:
        settings, options, feature = self._settings, self._camera_settings(stream), self._features[stream.key]
        height, width, channels = stream.shape
        size, is_video = options.resize or stream.shape[:2], options.storage == "video"
        how = Picture(Geometry(height, width, channels), flip=options.flip, size=options.resize)
        changes = [options.flip != "none", size != stream.shape[:2], is_video != (feature.dtype == "video")]
        if column.kind == "camera":
            # A codec or quality under `defaults` says how to encode, not that video has to be encoded again.
            codec = (feature.other.get("video_info") or feature.info).get("video.codec")
            has_other_codec = settings.given("codec") and settings.codec != codec
            recoded = options.quality or settings.given("quality") or has_other_codec
            changes += [options.color_order == "bgr", is_video and bool(recoded)]
        return replace(
            column,
            shape=(*size, channels),
            picture=how,
            is_video=is_video,
            quality=options.quality or settings.quality,
            unit=self._unit(stream, options) if column.kind == "depth" and not is_video else "",
            as_stored=not any(changes),
        )


def features_of(
    declared: Mapping[str, Feature], plan: Plan, encodings: Mapping[str, Encoding], fps: Fraction, is_retimed: bool
) -> dict[str, Feature]:
    """In the source's order. A feature that is not made anew keeps all that its writer declared."""
    features = {}
    order = {key: place for place, key in enumerate(declared)}
    for column in plan.columns:
        name, key, encoding = column.name, column.inputs[0].key, encodings.get(column.name)
        feature = declared[key]
        if encoding and feature.is_depth_video:
            feature = feature.remade(column.shape, encoding.info)
        elif encoding or not column.as_stored:
            feature = replace(feature_of(column, encoding), other=_declared_unit(column, declared))
        elif column.names != feature.dimensions and feature.is_number:
            feature = replace(feature, names=list(column.names))
        elif feature.is_picture and not (feature.names and declares(feature, column.shape[:2])):
            sides = {"video.height": column.shape[0], "video.width": column.shape[1]}
            info = {key: sides.get(key, value) for key, value in feature.info.items()}
            feature = replace(feature, shape=column.shape, names=PICTURE_AXES, info=info)
            text = "had no axis names or a wrong size in info.json, which crashes training. That is mended."
            plan.remarks.append(about(name, warning("mended", text, features=[name])))
        if column.unit and column.kind == "depth":
            feature = replace(feature, info=feature.info | {"depth_unit": column.unit})
        features[name] = _still_relative(replace(feature, other=feature.other | meaning_of(column)), column, declared)
        order.setdefault(name, order[key])
    features |= {mask_name(name): mask_for(features[name].plain) for name in _still_masked(declared, plan.columns)}
    renewed = ("timestamp", "frame_index") if is_retimed else ()
    features |= {name: BOOKKEEPING[name] if name in renewed else declared[name] for name in BOOKKEEPING}
    for name in (name for name, feature in features.items() if is_retimed and "fps" in feature.other):
        features[name] = replace(features[name], other=features[name].other | {"fps": plain_number(fps)})
    return {name: features[name] for name in sorted(features, key=order.__getitem__)}


def _still_relative(feature: Feature, column: Column, declared: Mapping[str, Feature]) -> Feature:
    """Says which of its values `relative_to` has made. Raises if a setting would take those for absolute."""
    sources = [(declared[source.key].plain, source.index or slice(None)) for source in column.inputs]
    if not (to := next((own.relative_to for own, _ in sources if own.relative_parts), "")):
        return feature
    parts = np.concatenate(
        [np.array(own.relative_parts or [ABSOLUTE] * math.prod(own.shape))[at] for own, at in sources]
    )
    if change := column.change:
        is_shifted = (parts != ABSOLUTE) & (np.array(change.offset or 0) != 0)
        is_scaled_turn = ~np.isin(parts, (ABSOLUTE, ADDED)) & (np.array(change.scale or 1) != 1)
        if change.rotation or change.function or is_shifted.any() or is_scaled_turn.any():
            raise RobodataError(
                f"'{column.name}' is relative already, and `features` would change it as if it were absolute. Give "
                "those settings to the build that sets `relative_to`."
            )
    return feature.relative(to, parts.tolist())


def _still_masked(declared: Mapping[str, Feature], columns: Sequence[Column]) -> Iterator[str]:
    """The columns of a filled merge that keep a mask. Raises if one would part from it, unless that is dropped."""
    masks, by_name = masks_among(declared), {column.name: column for column in columns}
    used = {source.key for column in columns for source in column.inputs}
    for column in columns:
        if key := next((source.key for source in column.inputs if masks.get(source.key) in used), None):
            mask, wanted = (
                by_name.get(mask_name(column.name)),
                [replace(each, key=mask_name(each.key)) for each in column.inputs],
            )
            shape = column.shape if column.kind == "numeric" and len(column.shape) == 1 else (1,)
            if not (mask and [*mask.inputs] == wanted and mask.shape == shape and mask.dtype == "bool"):
                raise RobodataError(
                    f"'{key}' is filled in some episodes, and '{masks[key]}' would not fit the '{column.name}' that "
                    "the settings make of it. Give those settings to the merge's members, or make "
                    f"'{mask_name(column.name)}' in the same way. With `drop: [{masks[key]}]`, filled values count."
                )
            yield column.name


def is_laid_as_stored(column: Column, name: str) -> bool:
    is_turned = column.change and (column.change.rotation or column.change.function)
    return column.name == name and column.inputs == (KeySlice(name),) and not is_turned


def has_same_numbers(columns: Sequence[Column], declared: Mapping[str, Feature]) -> bool:
    made = [(column.name, column.inputs[0].key, column.as_stored) for column in columns if column.kind == "numeric"]
    numbers = (name for name, feature in declared.items() if feature.is_number and name not in BOOKKEEPING)
    return made == [(name, name, True) for name in numbers]


def _declared_unit(column: Column, declared: Mapping[str, Feature]) -> dict[str, object]:
    """The unit that its sources declare, as long as no setting changes the values. A merge compares it."""
    units: list[object] = []
    for source in column.inputs if column.kind == "numeric" and not column.change else ():
        unit = declared[source.key].unit
        is_cut = source.index and isinstance(unit, list) and (len(unit),) == declared[source.key].shape
        units.append(np.array(unit)[source.index].tolist() if is_cut else unit)
    return {"unit": units[0] if units.count(units[0]) == len(units) else units} if units and all(units) else {}


def is_labels(name: str, feature: Feature, picture: Array) -> bool:
    """By name; or a lossless grey image with a handful of values, under a name that does not say 'camera'."""
    is_grey = feature.dtype == "image" and picture.dtype == np.uint8 and bool((picture == picture[..., :1]).all())
    has_classes = is_grey and 1 < len(np.unique(picture)) <= MOST_LABELS
    return bool(LABEL_WORDS.search(name)) or (has_classes and not is_named_camera(name.rpartition(".")[2]))
