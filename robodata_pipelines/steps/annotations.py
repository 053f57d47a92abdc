"""Annotations that refer to places in pictures. Crops and flips move those in language columns."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.engine.episodes import Block, ReadReport, Wrapped
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.remarks import Remark, warning

_PIXEL_WORDS = re.compile(r"bbox|bounding|keypoints?_?2d|pixel|(^|[._])(uv|box|boxes)($|[._])", re.I)
_CAMERA_WORDS = re.compile(r"intrinsic", re.I)
_MAP_WORDS = re.compile(r"mask|seg", re.I)
_POINTS = ("point", "points", "keypoints", "trace")
Window = tuple[float, float, float, float]
"""Left, top, width and height, as fractions of the uncropped picture. A negative side mirrors it."""
FLIPS: dict[str, Window] = {"horizontal": (1, 0, -1, 1), "vertical": (0, 1, 1, -1), "both": (1, 1, -1, -1)}


class _OutsideError(Exception):
    """What an answer points to is not in the cropped picture."""


@dataclass(frozen=True)
class WithMovedPlaces(Wrapped):
    """lerobot's boxes and points are fractions of the picture of the note's `camera`."""

    columns: Sequence[str]
    windows: Mapping[str | None, Window]
    """Under None for a note without a camera, if there is only one."""
    source: str

    def rows(self, report: ReadReport) -> Iterator[Block]:
        for block in self.inner.rows(report):
            yield block | {
                name: with_moved_places(block[name], self.windows, name, self.source) for name in self.columns
            }


def with_moved_places(column: Any, windows: Mapping[str | None, Window], name: str, source: str) -> Any:
    rows = column.to_pylist()
    try:
        moved = [notes and _notes(notes, windows) for notes in rows]
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise RobodataError(
            f"'{name}' of {source} has places that cannot be moved with the picture ({error}). First "
            f"make a copy without it: `robodata convert` with `drop: [{name}]`."
        ) from None
    if moved == rows:
        return column
    # Arrow makes no extension type, such as lerobot's JSON, from nested Python values.
    return pa.array(moved, _storage(column.type)).cast(column.type)


def _notes(notes: list[dict[str, Any]], windows: Mapping[str | None, Window]) -> list[dict[str, Any]]:
    kept: list[dict[str, Any]] = []
    for note in notes:
        window = windows.get(note.get("camera")) if note.get("style") in ("vqa", "trace") else None
        try:
            kept.append(note | {"content": _moved_content(note, window)} if window else note)
        except _OutsideError:
            asked = "user", note["style"], note.get("camera")
            questions = [
                at for at, each in enumerate(kept) if (each.get("role"), each.get("style"), each.get("camera")) == asked
            ]
            kept = [each for at, each in enumerate(kept) if at not in questions[-1:]]
    return kept


def _storage(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_storage(each.type)) for each in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(kind.value_field.with_type(_storage(kind.value_type)))
    return getattr(kind, "storage_type", kind)


def _moved_content(note: Mapping[str, Any], window: Window) -> str | None:
    content: str | None = note.get("content")
    answer = None
    with suppress(ValueError):
        answer = json.loads(content or "null")
    if note["style"] == "trace" and note.get("role") != "user" and answer != {} and content:
        if isinstance(answer, list):
            return json.dumps(_points(answer, window))
        if not (isinstance(answer, dict) and answer.keys() & _POINTS):
            raise ValueError("a trace is no list of points")
    moved = _moved(answer, window)
    return content if moved == answer else json.dumps(moved, ensure_ascii=False)


def _moved(answer: Any, window: Window) -> Any:
    """Of a list, such as the detections, it keeps what can still be seen."""
    if isinstance(answer, list):
        seen = []
        for item in answer:
            with suppress(_OutsideError):
                seen.append(_moved(item, window))
        if answer and not seen:
            raise _OutsideError
        return seen
    if not isinstance(answer, dict):
        return answer
    moved = {
        key: _points(value, window) if key in _POINTS and value else _moved(value, window)
        for key, value in answer.items()
    }
    return moved | (
        {"bbox": _box(answer["bbox"], answer.get("bbox_format", "xyxy"), window)} if answer.get("bbox") else {}
    )


def _fractions(values: Any) -> Any:
    places = np.array(values, np.float64).reshape(-1, 2)
    if not ((places >= 0) & (places <= 1)).all():
        raise ValueError(f"{values} are no fractions of the picture")
    return places


def _points(values: Any, window: Window) -> Any:
    places = ((_fractions(values) - window[:2]) / window[2:]).round(4) + 0
    if ((places < 0) | (places > 1)).any():
        raise _OutsideError
    return places.reshape(np.shape(values)).tolist()


def _box(values: Any, form: str, window: Window) -> list[float]:
    if form not in ("xyxy", "xywh"):
        raise ValueError(f"a box has the format {form}")
    first, second = _fractions(values)
    corners = (np.array([first, second + first * (form == "xywh")]) - window[:2]) / window[2:]
    if (corners.min(axis=0) >= 1).any() or (corners.max(axis=0) <= 0).any():
        raise _OutsideError
    first, second = np.sort(corners.clip(0, 1), axis=0) + 0
    return list(np.concatenate([first, second - first * (form == "xywh")]).round(4).tolist())


def outdated_annotations(dataset: Dataset, shapes: Sequence[tuple[int, ...]]) -> Iterator[Remark]:
    """`shapes` are those of the cropped cameras before the crop. Nothing says which camera or axis a number is of."""
    if numbers := [name for name in dataset.info.features if shapes and _may_be_places(dataset, name, shapes)]:
        text = (
            f"If {some(numbers)} refer to places in the pictures, they refer to the uncropped ones, as they will on "
            "the robot. meta/crop_params.json has the boxes."
        )
        yield warning("outdated_annotations", text, features=numbers)
    if scores := [path for path in dataset.files if path.startswith("scores/")]:
        text = f"{some(scores)} were computed on the uncropped pictures; lerobot refuses them under a new repo id."
        yield warning("outdated_annotations", text)


def _may_be_places(dataset: Dataset, name: str, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Places come in pairs and lie near the picture, and a mask has two axes."""
    feature = dataset.info.features[name]
    if not feature.is_number or np.prod(feature.shape) < 2:
        return False
    if _CAMERA_WORDS.search(name) or (_MAP_WORDS.search(name) and len(feature.shape) > 1):
        return True
    stats, side = (dataset.stored_stats or {}).get(name, {}), max(max(shape[:2]) for shape in shapes)
    low, high = np.min(stats.get("min", 0)), np.max(stats.get("max", 0))
    return bool(_PIXEL_WORDS.search(name) and feature.dtype != "bool" and -side <= low and high <= 2 * side)
