"""A feature as info.json declares it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Self

import numpy as np

from robodata_pipelines.pixels import Array

PICTURE_AXES = ["height", "width", "channels"]
ACTION, STATE = "action", "observation.state"
_DEPTH_CODES = 4095
_SHARES_FRAMES = "shares_frames"
_ENCODER_KEY = re.compile(r"video\.(?!.*(depth|shift|log))")


@dataclass(frozen=True)
class Feature:
    """A column or a camera of a dataset: its type, the shape of one row, and the names of its axes or values."""

    dtype: str
    shape: tuple[int, ...]
    names: Any = None
    info: dict[str, Any] = field(default_factory=dict)
    other: dict[str, Any] = field(default_factory=dict)
    """Keys that another writer added."""

    @classmethod
    def from_json(cls, declared: dict[str, Any]) -> Self:
        other = {key: value for key, value in declared.items() if key not in ("dtype", "shape", "names", "info")}
        shape = tuple(int(side) for side in declared["shape"])
        return cls(str(declared["dtype"]), shape, declared.get("names"), declared.get("info") or {}, other)

    def to_json(self) -> dict[str, Any]:
        declared = {"dtype": self.dtype, "shape": list(self.shape), "names": self.names}
        return declared | ({"info": self.info} if self.info else {}) | self.other

    @property
    def is_picture(self) -> bool:
        return self.dtype in ("video", "image")

    @property
    def is_number(self) -> bool:
        return self.dtype == "bool" or self.dtype.startswith(("int", "uint", "float"))

    @property
    def video_info(self) -> dict[str, Any]:
        """Older writers put `info` under this name."""
        return dict(self.other.get("video_info") or {}) | self.info

    @property
    def is_depth(self) -> bool:
        return bool(self.video_info.get("is_depth_map") or self.video_info.get("video.is_depth_map"))

    @property
    def is_depth_video(self) -> bool:
        """lerobot 0.7.1's 12-bit codes. Older datasets flag ordinary RGB video as depth."""
        return self.is_depth and self.dtype == "video" and "video.depth_max" in self.info

    @property
    def shares_frames(self) -> bool:
        """Whether episodes with the very same span in a video are repeats. Elsewhere that is a fault."""
        return bool(self.other.get(_SHARES_FRAMES))

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of a vector's values, if it has one for each. Groups that repeat a name put their own in front."""
        names = self.joined_names
        if isinstance(self.names, dict) and len(self.names) > 1 and len(set(names)) < len(names):
            prefixed = tuple(f"{group}_{name}" for group, inner in self.names.items() for name in _joined(inner))
            return prefixed if len(prefixed) == len(names) else names
        return names

    @property
    def joined_names(self) -> tuple[str, ...]:
        """The names of a vector's values as lerobot reads them, whether they are listed, grouped or numbered."""
        # A first group that names every value is followed by something else, such as their units.
        first = next(iter(self.names.values()), None) if isinstance(self.names, dict) else None
        candidates = _joined(self.names), _joined(first) if isinstance(first, list) else []
        return next((tuple(names) for names in candidates if (len(names),) == self.shape), ())

    @property
    def unit(self) -> object:
        """As its writer declared it: one for all values, one for each, or None."""
        declared = self.info | self.other
        return declared.get("unit") or declared.get("units")

    @property
    def relative_to(self) -> str:
        """That setting, if it has made the feature."""
        return str(self.other.get("relative_to", ""))

    @property
    def relative_values(self) -> dict[str, str]:
        """By a value's name, or else its place: `added`, `absolute`, or the form of its rotation."""
        return dict(self.other.get("relative_values") or {})

    @property
    def relative_parts(self) -> tuple[str, ...]:
        """The same in the values' order. A joint that a merge has filled in counts as absolute."""
        parts = self.relative_values
        return tuple(parts.get(label, "absolute") for label in self._labels) if parts else ()

    @property
    def _labels(self) -> Sequence[str]:
        names, width = self.dimensions, self.plain.shape[0]
        return names if len({*names}) == width else list(map(str, range(width)))

    def relative(self, to: str, parts: Sequence[str]) -> Self:
        declared = {"relative_to": to, "relative_values": dict(zip(self._labels, parts, strict=True))}
        return replace(self, other=self.other | declared)

    @property
    def plain(self) -> Self:
        """Writers declare a picture's shape in either order. This has its channels last."""
        shape = self.shape or (1,)
        if not self.is_picture or len(shape) != 3:
            return replace(self, shape=shape)
        has_channels_first = shape[0] in (1, 3) and shape[2] > 4
        return replace(self, shape=(*shape[1:], shape[0]) if has_channels_first else shape, names=PICTURE_AXES)

    def dimension(self, index: int) -> str:
        """A readable name for one place on the last axis."""
        return f"{index} ({self.dimensions[index]})" if self.dimensions else str(index)

    def remade(self, shape: tuple[int, ...], video: dict[str, Any] | None) -> Self:
        """A camera whose pictures are written anew. `video` is what its new encoding declares, if it is a video."""
        # What the source's encoder was set to no longer holds. What its values mean still does.
        info = {key: value for key, value in self.video_info.items() if not _ENCODER_KEY.match(key)}
        info |= video | ({"video.is_depth_map": True} if self.is_depth else {}) if video else {}
        other = {key: value for key, value in self.other.items() if key != "video_info"}
        return replace(self, shape=shape, names=PICTURE_AXES, info=info, other=other)

    def depth_of(self, codes: Array) -> Array:
        """The codes of a depth video as distances, in the feature's own unit."""
        near, far, shift = (float(self.info.get(f"video.{key}", 0)) for key in ("depth_min", "depth_max", "shift"))
        share = codes / _DEPTH_CODES
        if self.info.get("video.use_log", True):
            metres = (near + shift) * ((far + shift) / (near + shift)) ** share - shift
        else:
            metres = near + (far - near) * share
        return np.asarray(metres if self.info.get("depth_unit") == "m" else metres * 1000, dtype=np.float32)


def _joined(names: object) -> list[str]:
    if isinstance(names, dict):
        if all(type(place) is int for place in names.values()):
            return sorted(names, key=names.__getitem__) if {*names.values()} == {*range(len(names))} else []
        places = list(map(str, range(len(names))))
        names = [names[key] for key in (places if {*places} == {*names} else names)]
    if isinstance(names, list):
        return [name for inner in names for name in _joined(inner)]
    return [] if names is None else [str(names)]


INDEX_COLUMNS = ("episode_index", "index", "task_index")
"""These depend on an episode's place in the dataset, so they are set when it is packed."""
BOOKKEEPING = {"timestamp": Feature("float32", (1,))}
BOOKKEEPING |= {name: Feature("int64", (1,)) for name in ("frame_index", *INDEX_COLUMNS)}


def with_shared_frames(features: Mapping[str, Feature]) -> dict[str, Feature]:
    videos = {name: feature for name, feature in features.items() if feature.dtype == "video"}
    return {**features} | {
        name: replace(each, other=each.other | {_SHARES_FRAMES: True}) for name, each in videos.items()
    }


def plain_number(value: Fraction | float) -> int | float:
    return int(value) if value == int(value) else float(value)


def task_columns(features: Mapping[str, Feature]) -> list[str]:
    """GR00T's annotations. Their values are numbers of tasks, so those must keep their meaning."""
    return [name for name, feature in features.items() if name.startswith("annotation.") and "int" in feature.dtype]
