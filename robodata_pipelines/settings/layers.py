"""Lays the settings from files and arguments over each other, and says on which line a mistake is."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.settings.options import DatasetSettings, UnknownKeyError

Model = TypeVar("Model", bound=BaseModel)
GivenSettings = DatasetSettings | Mapping[str, Any] | None
KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class Layer:
    """The settings from one place."""

    origin: str
    values: Mapping[str, Any]
    lines: Mapping[KeyPath, int] = field(default_factory=dict)
    is_default: bool = False
    faults: Mapping[KeyPath, RobodataError] = field(default_factory=dict)
    """Mistakes in one dataset's section, which are raised only for that dataset."""

    def section(self, *path: str, is_default: bool = False) -> "Layer":
        if path in self.faults:
            raise RobodataError(str(self.faults[path]))
        values: Any = self.values
        for key in path:
            values = values.get(key) or {}
        if not isinstance(values, Mapping):
            raise RobodataError(f"{self.where(path)}: {'.'.join(path)} must hold `key: value` pairs.")
        lines = {key[len(path) :]: line for key, line in self.lines.items() if key[: len(path)] == path}
        return Layer(self.origin, values, lines, is_default)

    def where(self, path: KeyPath) -> str:
        for size in range(len(path), -1, -1):
            if path[:size] in self.lines:
                return f"{self.origin}, line {self.lines[path[:size]]}"
        return self.origin


def arguments(**values: object) -> Layer:
    """The arguments that a caller gave, as the topmost layer."""
    return Layer("Arguments", {key: value for key, value in values.items() if value is not None})


def layer_of(settings: BaseModel | Mapping[str, Any] | None) -> Layer:
    if isinstance(settings, BaseModel):
        return Layer("Settings", settings.model_dump(exclude_unset=True, by_alias=True))
    return Layer("Settings", settings or {})


def validate(model: type[Model], layers: Sequence[Layer]) -> Model:
    """The layers, each over those before it, as one checked model."""
    values: dict[str, Any] = {}
    for layer in layers:
        values = laid_over(values, layer.values)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise RobodataError(_explain(error, layers)) from None


def dataset_settings(layers: Sequence[Layer]) -> DatasetSettings:
    settings = validate(DatasetSettings, layers)
    defaults = {path for layer in layers if layer.is_default for path in _paths(layer.values)}
    explicit = {path for layer in layers if not layer.is_default for path in _paths(layer.values)}
    settings._inherited = frozenset(defaults - explicit)
    return settings


def laid_over(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    # A mode and its boxes belong together: a layer that gives either replaces both.
    if "roi_mode" in above or "crop_params" in above:
        merged.pop("roi_mode", None)
        if above.get("roi_mode") != "manual" or "crop_params" in above:
            merged.pop("crop_params", None)
    for key, value in above.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = laid_over(merged[key], value) if nested else value
    return merged


def _paths(values: Mapping[str, Any], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    for key, value in values.items():
        yield (*prefix, str(key))
        if isinstance(value, Mapping):
            yield from _paths(value, (*prefix, str(key)))


_UNION_BRANCH = re.compile(r"(tuple|dict)\[|(str|bool|int|float)$")
_SHAPES = {
    "crop_params": "A box is [top, left, height, width], with offsets from 0 and sizes from 1.",
    "resize_size": "A size is [height, width], both from 1.",
    "resize": "A size is [height, width], both from 1.",
}


def _explain(error: ValidationError, layers: Sequence[Layer]) -> str:
    # Of the branches of a union, the one that got furthest is the one that was meant.
    problem = max(error.errors(), key=lambda item: len(item["loc"]))
    path = tuple(part for part in problem["loc"] if isinstance(part, str) and not _UNION_BRANCH.match(part))
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        path = (*path, cause.key)
    if isinstance(cause, ValueError):
        text = str(cause)
    elif problem["type"] == "missing":
        text = "a number is missing"
    elif problem["type"] in ("too_short", "too_long"):
        text = f"{problem['input']!r} has too {'few' if problem['type'] == 'too_short' else 'many'} values"
    elif problem["type"] in ("model_type", "dict_type"):
        switch = "true, false or " * (path in (("trim",), ("crop",), ("align",)))
        text = f"expected {switch}`key: value` pairs, not {problem['input']!r}"
    else:
        text = f"{problem['msg'].replace('Input', 'the value')}, but it is {problem['input']!r}"
    layer = next((layer for layer in reversed(layers) if path in set(_paths(layer.values))), layers[-1])
    shape = next((f" {hint}" for key, hint in _SHAPES.items() if key in path), "")
    return f"{layer.where(path)}: {'.'.join(path) + ': ' if path else ''}{text.rstrip('.')}.{shape}"


def overridden(settings: DatasetSettings, layers: Sequence[Layer]) -> DatasetSettings:
    """Finished settings with further layers on top. What came from `defaults` and is not replaced still does."""
    result = validate(DatasetSettings, [layer_of(settings), *layers])
    result._inherited = settings._inherited - {path for layer in layers for path in _paths(layer.values)}
    result._is_member = settings._is_member
    return result


def restored(values: Mapping[str, Any], inherited: Iterable[KeyPath] | None) -> DatasetSettings:
    """Settings as a manifest stores them. Without `inherited`, all count as coming from `defaults`."""
    settings = validate(DatasetSettings, [Layer("The settings in meta/robodata.json", values)])
    settings._inherited = frozenset(_paths(values) if inherited is None else inherited)
    return settings
