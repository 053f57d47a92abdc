"""Turns the flat lists of one record into rows, by the encoding that features.json declares."""

import math
import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.rlds.description import Feature
from robodata_pipelines.recordings.formats.rlds.example import BYTES, FLOATS, INTEGERS, Values

MAX_VALUE_BYTES = 64 << 20
"""Of one step of a tensor, once it is unpacked."""
_NUMBERS = {"bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}
_UNEVEN = "its size differs from step to step, which lerobot has no type for"


class NoArrayError(Exception):
    """Why a feature of an intact record makes no array."""


class Rows:
    """One feature in one record. `count` is the number of steps, or 1 for a value of the whole episode."""

    def __init__(self, feature: Feature, lists: Mapping[str, Values], count: int) -> None:
        self._feature, self._lists, self.count = feature, lists, count
        self._depth = max(0, feature.sequences - 1)
        self._is_packed = feature.kind != "image" and feature.encoding != "none"
        self._is_float_picture = feature.kind == "image" and feature.dtype == "float32"
        self._is_string = feature.kind == "image" or feature.dtype == "string"
        # Language Table pads the bytes of its instruction with zeros.
        self._is_spelled = (feature.key, feature.shape, feature.dtype) == ("observation/instruction", (512,), "int32")
        self._has_shapes = self._is_packed and feature.shape.count(-1) > 1
        is_known = feature.kind and (self._is_string or feature.dtype in _NUMBERS)
        if not is_known or (self._is_packed and feature.encoding not in ("bytes", "zlib")):
            raise NoArrayError("its type is none of tensor, image and text, or holds no plain numbers")
        if self._depth and feature.kind == "image":
            raise NoArrayError("it has several pictures a step")
        self._values = self._list("/value" * self._has_shapes + "/ragged_flat_values" * bool(self._depth))

    def _list(self, ending: str) -> Values:
        if (values := self._lists.get(self._feature.path + ending)) is not None:
            return values
        if self._feature.is_optional:
            raise NoArrayError("the episode has no value for it")
        raise BadEpisodeError(f"its record lacks '{self._feature.path}'. Check that features.json is this dataset's")

    def _same(self, ending: str, width: int) -> tuple[int, ...]:
        """The sizes that a list holds for each step, if they never change."""
        values = self._list(ending)
        sizes = values.numbers(0, len(values)).reshape(-1, width)
        if (sizes != sizes[:1]).any():
            raise NoArrayError(_UNEVEN)
        return tuple(sizes[0].tolist()) if len(sizes) else (0,) * width

    @cached_property
    def _outer(self) -> tuple[int, ...]:
        """The lengths of the sequences within a step."""
        prefix = "/value" * self._has_shapes
        return tuple(self._same(f"{prefix}/ragged_row_lengths_{level}", 1)[0] for level in range(self._depth))

    @cached_property
    def _inner(self) -> tuple[int, ...]:
        """The shape of one tensor."""
        shape, tensors = self._feature.shape, self.count * math.prod(self._outer)
        if self._feature.kind == "image" and not self._is_float_picture:
            return ()
        if -1 not in shape or not tensors:
            return tuple(max(0, size) for size in shape)
        if self._is_float_picture:
            return *pixels.encoded_shape(bytes(self._values.strings(0, 1)[0]))[0][:2], 1
        if self._has_shapes:
            return self._same("/shape" + "/ragged_flat_values" * bool(self._depth), len(shape))
        if self._is_packed:
            sizes = {len(self._unpacked(content)) for content in self._values.strings(0, tensors)}
            size, rest = min(sizes) // np.dtype(self._feature.dtype).itemsize, len(sizes) - 1
        else:
            size, rest = divmod(len(self._values), tensors)
        if rest:
            raise NoArrayError(_UNEVEN)
        return tuple(size // max(1, -math.prod(shape)) if side < 0 else side for side in shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row. A picture in its JPEG or PNG is a single value."""
        shape = () if self._is_spelled else (*self._outer, *self._inner)
        if math.prod(shape) * self.dtype.itemsize > MAX_VALUE_BYTES:
            raise self._too_large()
        return shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """Floats in a list are float32, whatever is declared."""
        if self._is_spelled or (self._is_string and not self._is_float_picture):
            return np.dtype(object)
        is_listed_float = self._feature.dtype.startswith("float") and not self._is_packed
        return np.dtype("float32" if is_listed_float else self._feature.dtype)

    @property
    def width(self) -> int:
        """How many values of its list make a row."""
        return math.prod(self._outer) * (1 if self._is_packed or self._is_float_picture else math.prod(self._inner))

    def read(self, start: int, stop: int) -> Array:
        """A copy, which does not keep the record alive."""
        values, width, dtype = self._values, self.width, self.dtype
        kind = BYTES if self._is_string or self._is_packed else FLOATS if dtype.kind == "f" else INTEGERS
        if len(values) != self.count * width or (len(values) and values.kind != kind):
            cause = f"'{self._feature.path}' does not hold {self.count} rows of the declared type and shape"
            raise BadEpisodeError(f"{cause}. Check that features.json is this dataset's")
        span = start * width, stop * width
        if self._is_spelled:
            spelled = values.numbers(*span).astype(np.uint8).reshape(-1, width)
            rows = np.array([row.tobytes().partition(b"\0")[0] for row in spelled], object)
        elif kind != BYTES:
            rows = values.numbers(*span).astype(dtype)
        elif self._is_float_picture:
            rows = np.stack([pixels.decode(bytes(content)) for content in values.strings(*span)]).view("<f4")
        elif self._is_packed:
            shape = math.prod(self._inner)
            rows = np.array(
                [np.frombuffer(self._unpacked(each), dtype).reshape(shape) for each in values.strings(*span)]
            )
        else:
            rows = np.array([bytes(content) for content in values.strings(*span)], object)
        return rows.reshape(stop - start, *self.shape)

    def _unpacked(self, content: memoryview) -> bytes | memoryview:
        if self._feature.encoding == "bytes":
            return content
        stream = zlib.decompressobj()
        unpacked = stream.decompress(content, MAX_VALUE_BYTES + 1)
        if len(unpacked) > MAX_VALUE_BYTES:
            raise self._too_large()
        if not stream.eof:
            raise ValueError("a compressed value is cut short")
        return unpacked

    def _too_large(self) -> BadEpisodeError:
        cause = f"one step of '{self._feature.key}' is beyond the limit of {MAX_VALUE_BYTES >> 20} MiB"
        return BadEpisodeError(f"{cause}. If the dataset is not damaged, store it in smaller tensors")


def step_count(features: list[Feature], lists: Mapping[str, Values]) -> int:
    """From the smallest list that has a known number of values for each step."""
    plain = (each for each in features if each.is_per_step and each.sequences == 1 and each.path in lists)
    for feature in sorted(plain, key=lambda feature: lists[feature.path].size):
        is_single = feature.kind == "image" or feature.encoding != "none"
        if feature.kind and (is_single or min(feature.shape, default=1) > 0):
            return len(lists[feature.path]) // (1 if is_single else math.prod(feature.shape))
    raise BadEpisodeError("its record holds none of the steps' features. Check that features.json is this dataset's")
