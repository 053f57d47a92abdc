"""Reads settings as people type them, lays the files over each other, and says on which line a mistake is."""

import codecs
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.settings.options import DatasetSettings, UnknownKeyError

Model = TypeVar("Model", bound=BaseModel)
KeyPath = tuple[str, ...]
MAX_VALUES = 1_000_000
MAX_DEPTH = 20
# Here an explicit null means something; elsewhere it is a key that was left blank.
CONFIG_VARIABLE = "ROBODATA_CONFIG"
CONFIG_FILE = "robodata.yaml"
_NULL_MATTERS = ("resize_size", "storage_options")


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


def config_path() -> Path:
    return Path(os.environ.get(CONFIG_VARIABLE) or CONFIG_FILE).expanduser().absolute()


def arguments(**values: object) -> Layer:
    """The arguments that a caller gave, as the topmost layer."""
    return Layer("Arguments", {key: value for key, value in values.items() if value is not None})


def layer_of(settings: BaseModel | Mapping[str, Any] | None) -> Layer:
    if isinstance(settings, BaseModel):
        return Layer("Settings", settings.model_dump(exclude_unset=True, by_alias=True))
    return Layer("Settings", settings or {})


def parse(content: bytes, origin: str) -> Layer:
    text = _decode(content, origin)
    try:
        node = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        unclosed = error.context_mark and re.search("flow|quoted|simple key", error.context or "")
        mark = error.context_mark if unclosed else error.problem_mark
        line = mark.line + 1 if mark else 1
        raise RobodataError(
            f"{origin}, line {line}: this is not valid YAML ({error.problem}). Write `key: value`, indent with "
            "spaces rather than tabs, and put text that holds a colon or starts with * in quotes."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RobodataError(f"{origin}, line {line}: remove the control character U+{error.character:04X}.") from None
    except RecursionError:
        raise RobodataError(f"{origin}: the settings are nested too deeply. Flatten them.") from None
    reader = _NodeReader(origin)
    values = None if node is None else reader.read(node, ())
    if not isinstance(values, dict | None):
        raise RobodataError(f"{origin}, line 1: expected `key: value` pairs, with a space after each colon.")
    return Layer(origin, values or {}, reader.lines, faults=reader.faults)


def _decode(content: bytes, origin: str) -> str:
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise RobodataError(f"{origin}, line {line}: the file is not UTF-8. Save it as UTF-8.") from None
    # Text copied from a web page has no-break spaces, and editors leave tabs at the ends of lines.
    return re.sub(r"[ \t]+(?=\r|\n|$)", "", text.replace("\u00a0", " "))


class _NodeReader:
    """Keeps every scalar as text for pydantic to convert, since YAML reads `no` as false and `010` as 8."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.lines: dict[KeyPath, int] = {}
        self.faults: dict[KeyPath, RobodataError] = {}
        self.count = 0

    def read(self, node: yaml.Node, path: KeyPath) -> Any:
        self.count += 1
        if self.count > MAX_VALUES or len(path) > MAX_DEPTH:
            raise self._error(node, "the settings are too large or refer to themselves. Write them out plainly")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*path, str(index))) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if node.tag.endswith(":null"):
            return None
        if path[:1] == ("storage_options",) and node.tag.endswith((":bool", ":int", ":float")):
            return yaml.safe_load(node.value)
        return node.value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        values: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            if not isinstance(key, str):
                raise self._error(key_node, "a key must be plain text")
            if key in values:
                error = self._error(key_node, f"'{key}' is given twice. Keep one")
                if path[:1] != ("datasets",):
                    raise error
                self.faults[(*path, key)[:2]] = error
            if key_node.tag.endswith(":merge"):
                bases = self.read(value_node, (*path, key))
                for base in reversed(bases if isinstance(bases, list) else [bases]):
                    if not isinstance(base, dict):
                        raise self._error(key_node, "`<<` must refer to `key: value` pairs")
                    merged |= base
                continue
            self.lines[(*path, key)] = key_node.start_mark.line + 1
            values[key] = self.read(value_node, (*path, key))
        return {
            key: value
            for key, value in (merged | values).items()
            if value is not None or key.isdigit() or any(part in _NULL_MATTERS for part in (*path, key))
        }

    def _error(self, node: yaml.Node, problem: str) -> RobodataError:
        return RobodataError(f"{self.origin}, line {node.start_mark.line + 1}: {problem}.")


def validate(model: type[Model], layers: Sequence[Layer]) -> Model:
    """The layers, each over those before it, as one checked model."""
    values: dict[str, Any] = {}
    for layer in layers:
        values = _merge(values, layer.values)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise RobodataError(_explain(error, layers)) from None


def dataset_settings(layers: Sequence[Layer]) -> DatasetSettings:
    settings = validate(DatasetSettings, layers)
    defaults = {path for layer in layers if layer.is_default for path in _paths(layer.values)}
    own = {path for layer in layers if not layer.is_default for path in _paths(layer.values)}
    settings._inherited = frozenset(defaults - own)
    return settings


def _merge(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    # A mode and its boxes belong together: a layer that gives either replaces both.
    if "roi_mode" in above or "crop_params" in above:
        merged.pop("roi_mode", None)
        if above.get("roi_mode") != "manual" or "crop_params" in above:
            merged.pop("crop_params", None)
    for key, value in above.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merge(merged[key], value) if nested else value
    return merged


def _paths(values: Mapping[str, Any], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    for key, value in values.items():
        yield (*prefix, str(key))
        if isinstance(value, Mapping):
            yield from _paths(value, (*prefix, str(key)))


_SHAPES = {
    "crop_params": "A box is [top, left, height, width], with offsets from 0 and sizes from 1.",
    "resize_size": "A size is [height, width], both from 1.",
    "resize": "A size is [height, width], both from 1.",
}


def _explain(error: ValidationError, layers: Sequence[Layer]) -> str:
    # Of the branches of a union, the one that got furthest is the one that was meant.
    problem = max(error.errors(), key=lambda item: len(item["loc"]))
    path = tuple(part for part in problem["loc"] if isinstance(part, str) and not re.match(r"(tuple|dict)\[", part))
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        path = (*path, cause.key)
    if isinstance(cause, ValueError):
        text = str(cause)
    elif problem["type"] == "missing":
        text = "a number is missing"
    elif problem["type"] in ("model_type", "dict_type"):
        text = f"expected `key: value` pairs, not {problem['input']!r}"
    else:
        text = f"{problem['msg'].replace('Input', 'the value')}, but it is {problem['input']!r}"
    layer = next((layer for layer in reversed(layers) if path in set(_paths(layer.values))), layers[-1])
    shape = next((f" {hint}" for key, hint in _SHAPES.items() if key in path), "")
    return f"{layer.where(path)}: {'.'.join(path) + ': ' if path else ''}{text.rstrip('.')}.{shape}"


def overridden(settings: DatasetSettings, layers: Sequence[Layer]) -> DatasetSettings:
    """Finished settings with further layers on top. What came from `defaults` and is not replaced still does."""
    result = validate(DatasetSettings, [layer_of(settings), *layers])
    result._inherited = settings._inherited - {path for layer in layers for path in _paths(layer.values)}
    return result
