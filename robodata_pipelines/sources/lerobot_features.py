"""The features that a LeRobot dataset has once the settings are applied."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from robodata_pipelines.analysis.checks import declares
from robodata_pipelines.dataset.features import BOOKKEEPING, PICTURE_AXES, Feature, plain_number
from robodata_pipelines.dataset.video_writer import Encoding
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.kinds import LABEL_WORDS, is_named_camera
from robodata_pipelines.recordings.mapping.columns import Column, KeySlice
from robodata_pipelines.recordings.mapping.plan import Plan
from robodata_pipelines.recordings.mapping.sampling import MOST_LABELS
from robodata_pipelines.remarks import about, warning
from robodata_pipelines.sources.content import feature_of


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
            feature = replace(feature_of(column, encoding), other=_unit_of(column, declared))
        elif column.names != feature.dimensions and feature.is_number:
            feature = replace(feature, names=list(column.names))
        elif feature.is_picture and not (feature.names and declares(feature, column.shape[:2])):
            sides = {"video.height": column.shape[0], "video.width": column.shape[1]}
            info = {key: sides.get(key, value) for key, value in feature.info.items()}
            feature = replace(feature, shape=column.shape, names=PICTURE_AXES, info=info)
            text = "had no axis names or a wrong size in info.json, which crashes training. That is mended."
            plan.remarks.append(about(name, warning("mended", text, features=[name])))
        features[name] = replace(feature, info=feature.info | {"depth_unit": column.unit}) if column.unit else feature
        order.setdefault(name, order[key])
    renewed = ("timestamp", "frame_index") if is_retimed else ()
    features |= {name: BOOKKEEPING[name] if name in renewed else declared[name] for name in BOOKKEEPING}
    for name in (name for name, feature in features.items() if is_retimed and "fps" in feature.other):
        features[name] = replace(features[name], other=features[name].other | {"fps": plain_number(fps)})
    return {name: features[name] for name in sorted(features, key=order.__getitem__)}


def is_laid_as_stored(column: Column, name: str) -> bool:
    is_turned = column.change and (column.change.rotation or column.change.function)
    return column.name == name and column.inputs == (KeySlice(name),) and not is_turned


def has_same_numbers(columns: Sequence[Column], declared: Mapping[str, Feature]) -> bool:
    made = [(c.name, c.inputs[0].key, c.as_stored) for c in columns if c.kind == "numeric"]
    return made == [
        (name, name, True) for name, feature in declared.items() if feature.is_number and name not in BOOKKEEPING
    ]


def _unit_of(column: Column, declared: Mapping[str, Feature]) -> dict[str, object]:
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
    has_classes = (
        is_grey and 1 < len(np.unique(picture)) <= MOST_LABELS and not is_named_camera(name.rpartition(".")[2])
    )
    return bool(LABEL_WORDS.search(name)) or has_classes
