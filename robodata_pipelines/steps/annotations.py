"""Finds the annotations that refer to places in pictures, and so are wrong once those are cropped."""

import re
from collections.abc import Iterator

import pyarrow as pa

from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import TableReader
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.remarks import Remark, warning

_PIXEL_WORDS = re.compile(r"intrinsic|bbox|bounding|keypoints?_?2d|pixel|(^|[._])(uv|box|boxes)($|[._])|mask|seg", re.I)


def outdated_annotations(dataset: Dataset, cropped: set[str]) -> Iterator[Remark]:
    features = dataset.info.features
    if numbers := [name for name, feature in features.items() if feature.is_number and _PIXEL_WORDS.search(name)]:
        text = f"If {some(numbers)} refer to places in the pictures, they now refer to the uncropped ones."
        yield warning("outdated_annotations", text, features=numbers)
    for name in (name for name, feature in features.items() if feature.dtype == "language"):
        if cameras := _cameras_asked_about(Dataset(dataset.root) if dataset.is_partial else dataset, name) & cropped:
            text = (
                f"The boxes and points in the vqa annotations of '{name}' are fractions of the uncropped pictures of "
                f"{some(sorted(cameras))}, and are wrong for the cropped ones."
            )
            yield warning("outdated_annotations", text, features=[name])
    if scores := [path for path in dataset.files if path.startswith("scores/")]:
        text = f"{some(scores)} were computed on the uncropped pictures; lerobot refuses them under a new repo id."
        yield warning("outdated_annotations", text)


def _cameras_asked_about(dataset: Dataset, name: str) -> set[str]:
    cameras: set[str] = set()
    for file, start, count in dataset.runs():
        reader = TableReader(file, [name])
        try:
            for block in reader.read(start, count):
                notes = block[name].combine_chunks().flatten()
                styles, named = (notes.field(key).to_pylist() for key in ("style", "camera"))
                cameras |= {camera for style, camera in zip(styles, named, strict=True) if style == "vqa"}
        except (pa.ArrowException, KeyError, AttributeError):
            raise RobodataError(f"'{name}' in {file} does not hold language annotations. Write it again.") from None
        finally:
            reader.close()
    return cameras
