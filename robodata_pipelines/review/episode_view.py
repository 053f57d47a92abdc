"""What the page shows of one episode. The server decodes, so that frame n is frame n in every browser and codec."""

import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from robodata_pipelines.dataset.features import ACTION, STATE, Feature
from robodata_pipelines.dataset.labels import SUBTASK_INDEX
from robodata_pipelines.dataset.pictures import Pictures
from robodata_pipelines.dataset.reader import read_feature
from robodata_pipelines.dataset.tables import to_numpy
from robodata_pipelines.deferred import cv2
from robodata_pipelines.engine.episodes import ReadReport
from robodata_pipelines.engine.subtasks import runs_of
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.manifest.records import Timeline
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.signals import signals_among
from robodata_pipelines.review.recorded import NoRecordingError, as_subtasks, pictures_of
from robodata_pipelines.review.session import ReviewSession
from robodata_pipelines.review.table import Row
from robodata_pipelines.serialization import load
from robodata_pipelines.settings.labels import Subtask
from robodata_pipelines.steps.crop import CROP_PARAMS, plan_crops
from robodata_pipelines.storage.places import current_root
from robodata_pipelines.workers.tasks import close_cached_handles

STRIP = 10
"""How many frames travel in one picture, one below the other."""
_LONGEST_SIDE, _THUMBNAIL_SIDE, _MOST_JOINTS = 640, 128, 40


@dataclass(frozen=True)
class ShownEpisode:
    """An episode of the dataset, or a dropped or cut one as its source has it."""

    session: ReviewSession
    features: Mapping[str, Feature]
    length: int
    values: Callable[[Sequence[str]], list[Array]]
    """Of these features, each as (row, dimension)."""
    pictures: Callable[[str, range], Iterator[Array]]
    timeline: Timeline
    lacks_cuts: bool = False
    """Whether a review has cut frames away that cannot be shown, since the source is gone."""

    @property
    def signals(self) -> list[str]:
        vectors = {name: name for name, each in self.features.items() if each.is_number and len(each.shape) <= 1}
        return [name for name in (ACTION, STATE) if name in vectors] or signals_among(vectors)[:2]

    @property
    def cameras(self) -> list[str]:
        return [name for name, feature in self.features.items() if feature.is_picture]


@contextmanager
def open_episode(session: ReviewSession, row: Row) -> Iterator[ShownEpisode]:
    if not row.is_from_source:
        yield _published(session, row)
        return
    try:
        try:
            episode = _recorded(session, row)
        except NoRecordingError:
            if not row.pieces:
                raise
            episode = replace(_published(session, row), lacks_cuts=True)
        yield episode
    finally:
        # An open recording would keep its disk from being unmounted.
        close_cached_handles()


def _published(session: ReviewSession, row: Row) -> ShownEpisode:
    """Between its pieces there are no numbers, and black pictures."""
    dataset, timeline = session.dataset, row.pieces[0].timeline
    firsts = {piece.index: round((piece.timeline.start - timeline.start) / timeline.step) for piece in row.pieces}
    places = {piece.index: range(firsts[piece.index], firsts[piece.index] + piece.length) for piece in row.pieces}
    features, length = dataset.info.features, max(place.stop for place in places.values())

    def column(name: str) -> Array:
        values = np.full((length, math.prod(features[name].shape)), np.nan)
        for index, place in places.items():
            run = dataset.root / dataset.episodes[index].data_file, dataset.row_starts[index], len(place)
            with closing(read_feature([run], name, features[name])) as blocks:
                values[place.start : place.stop] = np.concatenate(list(blocks))
        return values

    def pictures(camera: str, frames: range) -> Iterator[Array]:
        shown = dict.fromkeys(frames, np.zeros((*features[camera].plain.shape[:2], 3), np.uint8))
        for index, place in places.items():
            if shared := range(max(frames.start, place.start), min(frames.stop, place.stop)):
                own = range(shared.start - place.start, shared.stop - place.start)
                shown.update(zip(shared, Pictures.of(dataset, camera, dataset.episodes[index]).at(own), strict=True))
        return iter(shown.values())

    return ShownEpisode(session, features, length, lambda names: [*map(column, names)], pictures, timeline)


def _recorded(session: ReviewSession, row: Row) -> ShownEpisode:
    episode = session.recorded.open(row)

    def values(names: Sequence[str]) -> list[Array]:
        columns: dict[str, list[Array]] = {name: [] for name in names}
        for block in episode.content.rows(ReadReport()):
            for name, parts in columns.items():
                parts.append(to_numpy(block[name], episode.features[name].shape or (1,), name))
        return [np.concatenate(parts) for parts in columns.values()]

    pictures, timeline = partial(pictures_of, episode), episode.lineage.timeline
    assert timeline
    return ShownEpisode(session, episode.features, episode.length, values, pictures, timeline)


def own_subtasks(session: ReviewSession, row: Row) -> list[Subtask]:
    """Those that it has without a review. If its source is gone, the dataset has their only copy."""
    if not session.may_have_subtasks(row):
        return []
    with suppress(NoRecordingError):
        return session.recorded.subtasks(row)
    if not row.pieces or row.built.subtasks is not None:
        return []
    if SUBTASK_INDEX not in session.dataset.info.features:
        raise RobodataError(
            f"The subtasks of {row.source} cannot be read without {row.review_file.source}. Restore it."
        )
    episode = _published(session, row)
    texts = (session.subtask_texts.get(number, "") for number in episode.values([SUBTASK_INDEX])[0].ravel().tolist())
    return as_subtasks(runs_of(texts), episode.timeline)


def description(episode: ShownEpisode) -> dict[str, Any]:
    """Its cameras and its plots. A plot's lines name their places among the columns of `numbers`."""
    features, pictures, boxes = episode.features, episode.cameras, _boxes(episode.session)
    cameras = [{"name": name, "size": features[name].plain.shape[:2], "box": boxes.get(name)} for name in pictures]
    plots: dict[str, list[dict[str, Any]]] = {}
    signals, column = episode.signals, 0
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
    titled = [{"title": title, "lines": lines} for title, lines in plots.items()]
    timeline = episode.timeline
    clock = {"length": episode.length, "fps": 1 / timeline.step, "start": timeline.start, "seconds": timeline.seconds}
    return clock | {"lacks_cuts": episode.lacks_cuts, "cameras": cameras, "strip": STRIP, "plots": titled}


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


def numbers(episode: ShownEpisode) -> bytes:
    """float64, one column after another."""
    columns = (values[:, :_MOST_JOINTS].T.ravel() for values in episode.values(episode.signals))
    return np.concatenate([np.empty(0), *columns]).astype("<f8").tobytes()


def strip(episode: ShownEpisode, camera: str, number: int) -> bytes:
    if camera not in episode.cameras or not 0 <= number * STRIP < episode.length:
        raise RobodataError("The episode has no such camera or frame.")
    return _jpeg(episode, camera, range(number * STRIP, min(episode.length, (number + 1) * STRIP)), _LONGEST_SIDE)


def thumbnail(session: ReviewSession, row: Row) -> bytes:
    """Of its first piece in the dataset, so that a table opens no recording."""
    if not row.pieces:
        raise RobodataError("The dataset has dropped this episode.")
    episode = _published(session, replace(row, pieces=row.pieces[:1]))
    if not (cameras := sorted(episode.cameras, key=lambda name: episode.features[name].is_depth)):
        raise RobodataError("The dataset has no camera.")
    middle = episode.length // 2
    return _jpeg(episode, cameras[0], range(middle, middle + 1), _THUMBNAIL_SIDE)


def _jpeg(episode: ShownEpisode, camera: str, frames: range, longest: int) -> bytes:
    shown = []
    for picture in episode.pictures(camera, frames):
        colours = _coloured(episode, camera, picture)
        if (scale := longest / max(colours.shape[:2])) < 1:
            size = [max(1, round(side * scale)) for side in colours.shape[1::-1]]
            colours = cv2.resize(colours, size, interpolation=cv2.INTER_AREA)
        shown.append(colours)
    file = io.BytesIO()
    # With subsampled colour, one frame would bleed into the next.
    Image.fromarray(np.concatenate(shown)).save(file, "JPEG", quality=88, subsampling=0)
    return file.getvalue()


def _coloured(episode: ShownEpisode, camera: str, picture: Array) -> Array:
    """Depth goes from blue to red over the dataset's range, so that a distance has one colour throughout."""
    session, feature = episode.session, episode.features[camera]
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
