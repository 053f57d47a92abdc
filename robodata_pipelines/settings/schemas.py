"""The JSON Schemas of robodata.yaml and dataset.yaml, made from the models in `options`, for users' editors."""

import ast
import inspect
import json
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from robodata_pipelines.settings import options
from robodata_pipelines.settings.files import SCHEMA_FILES
from robodata_pipelines.settings.merges import FOR_THE_WHOLE
from robodata_pipelines.settings.options import DatasetSettings, LabSettings, MergeSettings

Schema = dict[str, Any]
# The newest draft that every release of the YAML language server knows.
_DRAFT = "http://json-schema.org/draft-07/schema#"
_REFERENCE = "#/definitions/{model}"
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_EXPORT = options.EXPORT_FORMAT.removeprefix("v")
_BLANK: Schema = {"type": "null"}


def pointer_line(file: str) -> str:
    """The first line of a settings file, by which an editor finds the schema beside it."""
    return f"# yaml-language-server: $schema={SCHEMA_FILES[file]}\n"


def schema_text(file: str) -> str:
    """For "robodata.yaml" or "dataset.yaml"."""
    if file == "robodata.yaml":
        models = _definitions(LabSettings, DatasetSettings, MergeSettings)
        _add_sections(models)
        root = models.pop(LabSettings.__name__)
    else:
        models = _definitions(DatasetSettings)
        root = models.pop(DatasetSettings.__name__)
    # A file that holds only comments is null.
    root["type"] = ["object", "null"]
    return json.dumps({"$schema": _DRAFT, "title": file, **root, "definitions": models}, indent=2) + "\n"


def _definitions(*models: type[BaseModel]) -> dict[str, Schema]:
    _, whole = models_json_schema(
        [(one, "validation") for one in models], ref_template=_REFERENCE, schema_generator=_AsTyped
    )
    return dict(whole["$defs"])


def _add_sections(models: dict[str, Schema]) -> None:
    """The models leave these unparsed, so that one dataset's mistake stops no other."""
    dataset, merge, member = (
        {"$ref": _REFERENCE.format(model=name)} for name in (DatasetSettings.__name__, MergeSettings.__name__, "Member")
    )
    lab, shared = models[LabSettings.__name__]["properties"], models[DatasetSettings.__name__]
    lab["defaults"] |= _either(dataset, _BLANK)
    lab["datasets"] |= _either(_by_key(dataset), _BLANK)
    lab["merges"] |= _either(_by_key(merge), _BLANK)
    path = {"type": ["string", "number"], "description": "A dataset of this lab by name or glob, or a path or URL."}
    own = {key: one for key, one in shared["properties"].items() if key not in FOR_THE_WHOLE}
    models["Member"] = shared | {"properties": {"path": path} | own, "required": ["path"]}
    item = _either(path, member)
    models[MergeSettings.__name__]["properties"]["from"] |= _either(item, {"type": "array", "items": item}, _BLANK)


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": [one for schema in schemas for one in (schema["anyOf"] if [*schema] == ["anyOf"] else [schema])]}


def _by_key(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": _either(value, _BLANK)}


def _text(pattern: str) -> Schema:
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$"}


def _in_any_case(words: Iterable[str]) -> str:
    """A schema's patterns take no flags."""
    return "|".join(re.sub("[a-z]", lambda found: f"[{found[0]}{found[0].upper()}]", re.escape(one)) for one in words)


def _words(schema: Schema) -> Schema:
    """The list is what an editor offers, and the pattern what it accepts."""
    return _either(schema, _text(_in_any_case(schema["enum"])))


def _rotation_forms(schema: Schema) -> Schema:
    euler = _text(_in_any_case(["euler"]) + "[_ :-]?([xyz]{3}|[XYZ]{3})?")
    for key in ("from", "to"):
        form = _either(_words({"enum": [*options.ROTATIONS]}), euler)
        schema["properties"][key] = {"description": schema["properties"][key]["description"]} | form
    return schema


_SWITCH = _either({"type": "boolean"}, _text(_in_any_case(options.SWITCHES)))
_OFF = _either({"enum": [False, 0]}, _text(_in_any_case(word for word, is_on in options.SWITCHES.items() if not is_on)))
_SHORTHANDS: dict[str, Callable[[Schema], Schema]] = {
    "_known_keys_only": lambda schema: schema,
    "_listed": lambda schema: _either(schema["items"], schema),
    "_lowered": _words,
    "_for_all": lambda schema: _either(schema["additionalProperties"], schema),
    "_switch": lambda schema: _either(_SWITCH, schema),
    "_by_time_or_by_row": lambda schema: _either(_SWITCH, schema),
    "_size_or_off": lambda schema: _either({"type": "integer", "minimum": 1}, _text(r"\d+"), _OFF, schema),
    "_top_of_range": lambda _: _either({"enum": [1, 255]}, _text(options.PIXEL_RANGE)),
    "_known_forms": _rotation_forms,
    "_as_typed": lambda schema: _either(schema, _text(options.SHARE)),
    "_with_v": lambda _: _either(
        {"enum": [options.EXPORT_FORMAT, float(_EXPORT)]}, _text(f"[vV]?{re.escape(_EXPORT)}")
    ),
    "parse_rate": lambda _: _either(
        {"type": "number", "exclusiveMinimum": 0, "maximum": options.MAX_RATE},
        _text(rf"({_NUMBER}|\d*,\d+|\d+\s*/\s*\d+)\s*({_in_any_case(['hz', 'fps'])})?"),
    ),
}
"""By the name of a validator in `options`: what it accepts, given the schema of the value that it hands on."""


def _descriptions(model: type) -> dict[str, str]:
    """The docstring under each field. pydantic can read them too, but would add 50 ms to the start of every process."""
    classes: list[Any] = [
        ast.parse(inspect.getsource(one)).body[0] for one in model.__mro__ if issubclass(one, options.Options)
    ]
    return {
        ast.unparse(field.target): ast.literal_eval(after.value)
        for one in classes
        for field, after in pairwise(one.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _validator(schema: Any) -> str:
    return getattr(schema["function"]["function"], "__name__", "")


class _AsTyped(GenerateJsonSchema):
    """Describes settings as people may type them: with shorthands, with quoted numbers, and with keys left blank."""

    def model_schema(self, schema: Any) -> Schema:
        # The docstrings of the classes are for developers.
        return {key: one for key, one in super().model_schema(schema).items() if key not in ("title", "description")}

    def model_fields_schema(self, schema: Any) -> Schema:
        found = super().model_fields_schema(schema)
        model = getattr(options, schema["model_name"])
        described = _descriptions(model)
        for name, field in model.model_fields.items():
            value = found["properties"][key := field.alias or name]
            default = {"default": one} if (one := value.pop("default", None)) not in (None, [], {}) else {}
            is_complete = field.is_required() or _BLANK in value.get("anyOf", ())
            found["properties"][key] = (
                {"description": described[name]} | (value if is_complete else _either(value, _BLANK)) | default
            )
        return found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        return value

    def function_before_schema(self, schema: Any) -> Schema:
        return _SHORTHANDS[_validator(schema)](self.generate_inner(schema["schema"]))

    def function_plain_schema(self, schema: Any) -> Schema:
        return _SHORTHANDS[_validator(schema)]({})

    def function_after_schema(self, schema: Any) -> Schema:
        if _validator(schema) == "_module_and_name":
            return _text(options.FUNCTION_NAME)
        return super().function_after_schema(schema)

    def dict_schema(self, schema: Any) -> Schema:
        value = super().dict_schema(schema).get("additionalProperties")
        return _by_key(value) if isinstance(value, dict) else {"type": "object"}

    def tuple_schema(self, schema: Any) -> Schema:
        return {"items" if key == "prefixItems" else key: one for key, one in super().tuple_schema(schema).items()}

    def str_schema(self, schema: Any) -> Schema:
        # `files` reads every scalar as text.
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def int_schema(self, schema: Any) -> Schema:
        return _either(super().int_schema(schema), _text(r"[-+]?\d+"))

    def float_schema(self, schema: Any) -> Schema:
        return _either(super().float_schema(schema), _text(_NUMBER))

    def bool_schema(self, schema: Any) -> Schema:
        return _either(_SWITCH, {"type": "integer", "minimum": 0, "maximum": 1})
