"""Reads settings from files and arguments, lays them over each other, and says on which line a mistake is."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.settings.functions import look_in
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import locate

Model = TypeVar("Model", bound=BaseModel)
GivenSettings = DatasetSettings | Mapping[str, Any] | None
KeyPath = tuple[str, ...]
SETTINGS_FILES = ("dataset.yaml", "dataset.yml")
SCHEMA_FILES = {
    "robodata.yaml": "robodata.schema.json",
    "dataset.yaml": "dataset.schema.json",
    "review.yaml": "review.schema.json",
}
"""By settings file: the JSON Schema that lies beside it. It is only for editors, and no build looks at it."""
MAX_VALUES = 1_000_000
MAX_DEPTH = 20
# Here an explicit null means something; elsewhere it is a key that was left blank.
_NULL_MATTERS = ("resize_size", "storage_options")
_MAY_REPEAT = ("datasets", "merges", "crop", "stats")
"""A run in Dagster offers these sections for pasting at the end of a file. There they lie over the earlier ones."""
_UNION_BRANCH = re.compile(r"(tuple|dict|function-\w+)\[|(str|bool|int|float)$")
_SHAPES = {"crop_params": "A box is [top, left, height, width], with offsets from 0 and sizes from 1."}
_SHAPES |= dict.fromkeys(("resize_size", "resize"), "A size is [height, width], both from 1.")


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
        # The ways to cut episodes exclude each other.
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping) and key != "episodes"
        merged[key] = laid_over(merged[key], value) if nested else value
    return merged


def _paths(values: Mapping[str, Any], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    for key, value in values.items():
        yield (*prefix, str(key))
        if isinstance(value, Mapping):
            yield from _paths(value, (*prefix, str(key)))


def _explain(error: ValidationError, layers: Sequence[Layer]) -> str:
    # Of the branches of a union, the one that got furthest is the one that was meant.
    problem = max(error.errors(), key=lambda item: len(item["loc"]))
    path = tuple(part for part in problem["loc"] if isinstance(part, str) and not _UNION_BRANCH.match(part))
    cause = problem.get("ctx", {}).get("error")
    if problem["type"] == "unknown_key":
        path, text = (*path, problem["ctx"]["key"]), problem["msg"]
    elif isinstance(cause, ValueError):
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


def as_text(content: bytes) -> str:
    """Forgives the no-break spaces in text copied from a web page, and the tabs that editors leave at line ends."""
    text = yaml.reader.Reader(content).buffer.removesuffix("\0").removeprefix("\ufeff")
    return re.sub(r"(?<![ \t])[ \t]+(?=[\r\n]|\Z)", "", text.replace("\u00a0", " "))


@contextmanager
def yaml_faults(content: bytes, origin: str) -> Iterator[None]:
    """Turns the parser's errors into sentences with a line number."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        unclosed = error.context_mark and re.search("flow|quoted|simple key", error.context or "")
        mark = error.context_mark if unclosed else error.problem_mark
        line = mark.line + 1 if mark else 1
        raise RobodataError(
            f"{origin}, line {line}: this is not valid YAML ({error.problem}). Write `key: value`, indent with "
            "spaces rather than tabs, and put text that holds a colon or starts with * in quotes."
        ) from None
    except yaml.reader.ReaderError as error:
        problem, position = "the file is not UTF-8. Save it as UTF-8", error.position
        if error.encoding == "unicode":
            problem = f"remove the control character U+{error.character:04X}"
            position = content.find(chr(error.character).encode())
        line = content.count(b"\n", 0, position) + 1
        raise RobodataError(f"{origin}, line {line}: {problem}.") from None
    except RecursionError:
        raise RobodataError(f"{origin}: the settings are nested too deeply. Flatten them.") from None


def parse(content: bytes, origin: str) -> Layer:
    with yaml_faults(content, origin):
        node = yaml.compose(as_text(content), yaml.SafeLoader)
    reader = _NodeReader(origin)
    values = None if node is None else reader.read(node, ())
    if not isinstance(values, dict | None):
        raise RobodataError(f"{origin}, line 1: expected `key: value` pairs, with a space after each colon.")
    return Layer(origin, values or {}, reader.lines, faults=reader.faults)


class _NodeReader:
    """Keeps every scalar as text for pydantic to convert, since YAML reads `no` as false and `010` as 8."""

    def __init__(self, origin: str) -> None:
        self.origin, self.count = origin, 0
        self.lines: dict[KeyPath, int] = {}
        self.faults: dict[KeyPath, RobodataError] = {}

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
            is_pasted = not path and key in _MAY_REPEAT and key in values
            if key in values and not is_pasted:
                error = self._error(key_node, f"'{key}' is given twice. Keep one")
                if path[:1] not in (("datasets",), ("merges",)):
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
            value = self.read(value_node, (*path, key))
            if not is_pasted:
                values[key] = value
            elif value is not None:
                values = laid_over(values, {key: value})
        return {
            key: value
            for key, value in (merged | values).items()
            if value is not None or key.isdigit() or any(part in _NULL_MATTERS for part in (*path, key))
        }

    def _error(self, node: yaml.Node, problem: str) -> RobodataError:
        return RobodataError(f"{self.origin}, line {node.start_mark.line + 1}: {problem}.")


def folder_layers(source: Location) -> list[Layer]:
    """The dataset.yaml in a dataset's folder, if it has one."""
    files = [(source / name, content) for name in SETTINGS_FILES if (content := (source / name).read_if_present())]
    if len(files) > 1:
        raise RobodataError(f"{source} has both {' and '.join(SETTINGS_FILES)}. Keep one.")
    layers = [parse(content, str(file)) for file, content in files]
    return [without_code(layer) for layer in layers]


def without_code(layer: Layer) -> Layer:
    """For settings that may come from anybody."""
    features = layer.values.get("features")
    for name, feature in features.items() if isinstance(features, Mapping) else ():
        if isinstance(feature, Mapping) and "function" in feature:
            raise RobodataError(
                f"{layer.where(('features', name, 'function'))}: `function` runs code, so it is never taken from "
                "a file among recordings or inside a dataset. It belongs in robodata.yaml or in --config."
            )
    return layer


def config_layers(path: str | os.PathLike[str] | None, options: Mapping[str, Any] | None) -> list[Layer]:
    """The file that `--config` names, if it names one."""
    if not path:
        return []
    file = locate(path, options)
    if (content := file.read_if_present()) is None:
        raise RobodataError(f"The settings file {path} does not exist. Check the path.")
    if isinstance(file, LocalLocation):
        look_in(file.path.parent)
    return [parse(content, str(path))] if content else []


def resolve_settings(
    source: Location | None, base: GivenSettings, *above: Layer, below: Layer | None = None
) -> DatasetSettings:
    """A `DatasetSettings` is taken as complete. A mapping lies over the folder's dataset.yaml."""
    if not isinstance(base, DatasetSettings):
        above = (layer_of(base), *above)
        settings = dataset_settings([*filter(None, [below]), *(folder_layers(source) if source else ()), *above])
    else:
        settings = overridden(base, above)
    settings._above = above
    return settings
