"""Reads settings files as people type them."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import yaml

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.settings.functions import look_in
from robodata_pipelines.settings.layers import (
    GivenSettings,
    KeyPath,
    Layer,
    dataset_settings,
    laid_over,
    layer_of,
    overridden,
)
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import locate

SETTINGS_FILES = ("dataset.yaml", "dataset.yml")
SCHEMA_FILES = {"robodata.yaml": "robodata.schema.json", "dataset.yaml": "dataset.schema.json"}
"""By settings file: the JSON Schema that lies beside it. It is only for editors, and no build looks at it."""
MAX_VALUES = 1_000_000
MAX_DEPTH = 20
# Here an explicit null means something; elsewhere it is a key that was left blank.
_NULL_MATTERS = ("resize_size", "storage_options")
_MAY_REPEAT = ("datasets", "crop", "stats")
"""A run in Dagster offers these sections for pasting at the end of a file. There they lie over the earlier ones."""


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
    for layer in layers:
        features = layer.values.get("features")
        for name, feature in features.items() if isinstance(features, Mapping) else ():
            if isinstance(feature, Mapping) and "function" in feature:
                raise RobodataError(
                    f"{layer.where(('features', name, 'function'))}: `function` runs code, so it is never taken from "
                    "a file among recordings or inside a dataset. It belongs in robodata.yaml or in --config."
                )
    return layers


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
