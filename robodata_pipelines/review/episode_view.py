"""What the page shows of one episode. The server decodes, so that frame n is frame n in every browser and codec."""

import io
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np
from PIL import Image

from robodata_pipelines.dataset.features import ACTION, STATE, Feature
from robodata_pipelines.dataset.pictures import Pictures
from robodata_pipelines.dataset.reader import read_feature
from robodata_pipelines.deferred import cv2
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.signals import signals_among
from robodata_pipelines.review.session import ReviewSession
from robodata_pipelines.serialization import load
from robodata_pipelines.steps.crop import CROP_PARAMS, plan_crops
from robodata_pipelines.storage.places import current_root

STRIP = 10
"""How many frames travel in one picture, one below the other."""
_LONGEST_SIDE, _THUMBNAIL_SIDE, _MOST_JOINTS = 640, 128, 40


def description(session: ReviewSession) -> dict[str, Any]:
    """The cameras and the plots of any episode. A plot's lines name their places among the columns of `numbers`."""
    features, pictures, boxes = session.dataset.info.features, session.dataset.info.pictures, _boxes(session)
    cameras = [{"name": name, "size": features[name].plain.shape[:2], "box": boxes.get(name)} for name in pictures]
    plots: dict[str, list[dict[str, Any]]] = {}
    signals, column = _signals(features), 0
    is_paired = len({features[name].shape for name in signals}) == 1
    named = next((features[name].dimensions for name in signals if features[name].dimensions), ())
    for name in signals:
        feature, short = features[name], name.removeprefix("observation.")
        for joint in range(min(feature.shape[0] if feature.shape else 1, _MOST_JOINTS)):
            names = feature.dimensions or (named if is_paired else ())
            is_unique = names and names.count(names[joint]) == 1
            title = names[joint] if is_unique else f"{'joint' if is_paired else short} {joint}"
            plots.setdefault(title, []).append({"feature": name, "label": short, "dimension": joint, "column": column})
            column += 1
    return {"cameras": cameras, "strip": STRIP, "plots": [{"title": key, "lines": plots[key]} for key in plots]}


def _signals(features: Mapping[str, Feature]) -> list[str]:
    vectors = {name: name for name, feature in features.items() if feature.is_number and len(feature.shape) <= 1}
    return [name for name in (ACTION, STATE) if name in vectors] or signals_among(vectors)[:2]


def _boxes(session: ReviewSession) -> dict[str, Sequence[int]]:
    """Those of its crop in a lab, or else those that its own settings ask for."""
    crop, manifest, info = session.target.crop, session.manifest, session.dataset.info
    if crop:
        return load((current_root(crop) / CROP_PARAMS).read_if_present(), dict[str, Sequence[int]]) or {}
    if manifest and manifest.operation == "convert" and "crop" in manifest.settings and manifest.made_with.crop:
        sized = {name: info.features[name].plain.shape for name in info.pictures}
        with suppress(RobodataError):
            return {name: plan.box for name, plan in plan_crops(sized, manifest.made_with.crop, ()).items()}
    return {}


def numbers(session: ReviewSession, index: int) -> bytes:
    """float64, one column after another."""
    dataset, columns = session.dataset, [np.empty(0)]
    episode = dataset.episodes[index]
    run = dataset.root / episode.data_file, dataset.row_starts[index], episode.length
    for name in _signals(dataset.info.features):
        with closing(read_feature([run], name, dataset.info.features[name])) as blocks:
            columns.append(np.concatenate(list(blocks))[:, :_MOST_JOINTS].T.ravel())
    return np.concatenate(columns).astype("<f8").tobytes()


def strip(session: ReviewSession, index: int, camera: str, number: int) -> bytes:
    length = session.dataset.episodes[index].length
    if camera not in session.dataset.info.pictures or not 0 <= number * STRIP < length:
        raise RobodataError("The episode has no such camera or frame.")
    return _jpeg(session, index, camera, range(number * STRIP, min(length, (number + 1) * STRIP)), _LONGEST_SIDE)


def thumbnail(session: ReviewSession, index: int) -> bytes:
    info = session.dataset.info
    if not (cameras := sorted(info.pictures, key=lambda name: info.features[name].is_depth)):
        raise RobodataError("The dataset has no camera.")
    return _jpeg(session, index, cameras[0], [session.dataset.episodes[index].length // 2], _THUMBNAIL_SIDE)


def _jpeg(session: ReviewSession, index: int, camera: str, frames: Sequence[int], longest: int) -> bytes:
    shown = []
    for picture in Pictures.of(session.dataset, camera, session.dataset.episodes[index]).at(frames):
        colours = _coloured(session, camera, picture)
        if (scale := longest / max(colours.shape[:2])) < 1:
            size = [max(1, round(side * scale)) for side in colours.shape[1::-1]]
            colours = cv2.resize(colours, size, interpolation=cv2.INTER_AREA)
        shown.append(colours)
    file = io.BytesIO()
    # With subsampled colour, one frame would bleed into the next.
    Image.fromarray(np.concatenate(shown)).save(file, "JPEG", quality=88, subsampling=0)
    return file.getvalue()


def _coloured(session: ReviewSession, camera: str, picture: Array) -> Array:
    """Depth goes from blue to red over the dataset's range, so that a distance has one colour throughout."""
    feature = session.dataset.info.features[camera]
    is_labels = session.manifest and camera in session.manifest.schema.labels
    if picture.dtype == np.uint8 and picture.shape[2] >= 3 and not is_labels:
        return np.ascontiguousarray(picture[..., :3])
    if picture.dtype == np.uint8 and not (is_labels or feature.is_depth):
        return np.repeat(picture[..., :1], 3, axis=2)
    values = (feature.depth_of(picture) if feature.is_depth_video else picture)[..., 0].astype(np.float32)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    stats = (session.dataset.stored_stats or {}).get(camera, {})
    low, high = (float(np.ravel(stats.get(key, end))[0]) for key, end in (("q01", values.min()), ("q99", values.max())))
    levels = values * 97 % 256 if is_labels else np.clip((values - low) / ((high - low) or 1), 0, 1) * 255
    colours = cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
    return np.asarray(colours * (values != 0)[..., None])
