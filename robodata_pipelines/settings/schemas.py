"""The JSON Schemas of robodata.yaml, dataset.yaml and review.yaml, for users' editors."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from robodata_pipelines.settings.decisions import REVIEW
from robodata_pipelines.settings.lab_options import LabSettings
from robodata_pipelines.settings.labels import MAX_RATING, TIME
from robodata_pipelines.settings.layers import SCHEMA_FILES
from robodata_pipelines.settings.merge_options import MemberSettings, MergeSettings
from robodata_pipelines.settings.merges import FOR_THE_WHOLE
from robodata_pipelines.settings.option_types import NUMBER, SWITCH, Options, Schema, either, spelled
from robodata_pipelines.settings.options import DatasetSettings

# The newest draft that every release of the YAML language server knows.
_DRAFT = "http://json-schema.org/draft-07/schema#"
_REFERENCE = "#/definitions/{model}"
_BLANK: Schema = {"type": "null"}


def pointer_line(file: str) -> str:
    """The first line of a settings file, by which an editor finds the schema beside it."""
    return f"# yaml-language-server: $schema={SCHEMA_FILES[file]}\n"


def schema_text(file: str) -> str:
    """For "robodata.yaml", "dataset.yaml" or "review.yaml". The first two are made from the settings' models."""
    if file == REVIEW:
        return json.dumps({"$schema": _DRAFT, "title": file, **_review()}, indent=2) + "\n"
    classes = (
        [LabSettings, DatasetSettings, MergeSettings, MemberSettings] if file == "robodata.yaml" else [DatasetSettings]
    )
    inputs: list[Any] = [(model, "validation") for model in classes]
    models = models_json_schema(inputs, ref_template=_REFERENCE, schema_generator=_AsTyped)[1]["$defs"]
    if LabSettings in classes:
        _add_sections(models)
    root = models.pop(classes[0].__name__)
    # A file that holds only comments is null.
    root["type"] = ["object", "null"]
    return json.dumps({"$schema": _DRAFT, "title": file, **root, "definitions": models}, indent=2) + "\n"


def _review() -> Schema:
    def listed(item: Schema, **limits: int) -> Schema:
        return {"type": "array", "items": item, **limits}

    def record(properties: dict[str, Schema], *required: str) -> Schema:
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    text, time = {"type": ["string", "number", "boolean"]}, either({"type": "number", "minimum": 0}, spelled(TIME))
    span = listed(time, minItems=2, maxItems=2)
    subtask = record({"at": time, "text": either(text, _BLANK)}, "at", "text")
    keys = {
        "source": (text, "The episode, as `robodata inspect` names it."),
        "decision": (either({"enum": ["keep", "drop"]}, spelled("[Kk]eep|[Dd]rop|KEEP|DROP")), "Whether it stays."),
        "reason": (text, "Why it is kept or dropped."),
        "task": (text, "The task that replaces its own."),
        "ranges": (either(listed(span, minItems=1), span), "What to keep, as [start, end] in seconds."),
        "subtasks": (either(listed(subtask), subtask), "Each subtask, and the second from which it holds."),
        "marks": (_by_key(either(listed(span), span)), "For each flag by name: when it is true, as [start, end]."),
        "rating": ({"type": "integer", "minimum": 1, "maximum": MAX_RATING}, f"From 1 to {MAX_RATING}."),
        "content": (text, "The fingerprint by which the entry follows a renamed recording."),
        "only_this_copy": (SWITCH, "Keeps the entry from passing to a copy of the episode."),
    }
    entry = record({key: {"description": why} | either(value, _BLANK) for key, (value, why) in keys.items()}, "source")
    return {"type": ["array", "null"], "items": entry}


def _add_sections(models: dict[str, Schema]) -> None:
    """The models leave these unparsed, so that one dataset's mistake stops no other."""
    names = DatasetSettings.__name__, MergeSettings.__name__, "Member"
    dataset, merge, member = ({"$ref": _REFERENCE.format(model=name)} for name in names)
    lab, shared = models[LabSettings.__name__]["properties"], models.pop(MemberSettings.__name__)
    lab["defaults"] |= either(dataset, _BLANK)
    lab["datasets"] |= either(_by_key(dataset), _BLANK)
    lab["merges"] |= either(_by_key(merge), _BLANK)
    path = {"type": ["string", "number"], "description": "A dataset of this lab by name or glob, or a path or URL."}
    settings = {key: schema for key, schema in shared["properties"].items() if key not in FOR_THE_WHOLE}
    models["Member"] = shared | {"properties": {"path": path} | settings, "required": ["path"]}
    item = either(path, member)
    models[MergeSettings.__name__]["properties"]["from"] |= either(item, {"type": "array", "items": item}, _BLANK)


def _by_key(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": either(value, _BLANK)}


def _derived(model: type[Options]) -> Iterator[type[Options]]:
    for derived in model.__subclasses__():
        yield from (derived, *_derived(derived))


def _descriptions(model: type) -> dict[str, str]:
    """The docstring under each field. pydantic can read them too, but would add 50 ms to the start of every process."""
    texts = {}
    for base in (base for base in model.__mro__ if issubclass(base, Options)):
        definition: Any = ast.parse(inspect.getsource(base)).body[0]
        for field, after in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                texts[ast.unparse(field.target)] = ast.literal_eval(after.value)
    return texts


class _AsTyped(GenerateJsonSchema):
    """Describes settings as people may type them: with shorthands, with quoted numbers, and with keys left blank."""

    def model_schema(self, schema: Any) -> Schema:
        # The docstrings of the classes are for developers.
        return {key: part for key, part in super().model_schema(schema).items() if key not in ("title", "description")}

    def model_fields_schema(self, schema: Any) -> Schema:
        model = next(model for model in _derived(Options) if model.__name__ == schema["model_name"])
        result, described = super().model_fields_schema(schema), _descriptions(model)
        for name, field in model.model_fields.items():
            value = result["properties"][key := field.alias or name]
            default = value.pop("default", None)
            if not field.is_required() and _BLANK not in value.get("anyOf", ()):
                value = either(value, _BLANK)
            result["properties"][key] = {"description": described[name]} | value
            if default not in (None, [], {}):
                result["properties"][key]["default"] = default
        return result

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        return value

    def function_before_schema(self, schema: Any) -> Schema:
        handed_on = self.generate_inner(schema["schema"]) if "schema" in schema else {}
        accepts = getattr(schema["function"]["function"], "accepts", None)
        return accepts(handed_on) if accepts else handed_on

    function_plain_schema = function_before_schema

    def dict_schema(self, schema: Any) -> Schema:
        value = super().dict_schema(schema).get("additionalProperties")
        return _by_key(value) if isinstance(value, dict) else {"type": "object"}

    def tuple_schema(self, schema: Any) -> Schema:
        return {"items" if key == "prefixItems" else key: part for key, part in super().tuple_schema(schema).items()}

    def str_schema(self, schema: Any) -> Schema:
        # `layers` reads every scalar as text.
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def int_schema(self, schema: Any) -> Schema:
        return either(super().int_schema(schema), spelled(r"[-+]?\d+"))

    def float_schema(self, schema: Any) -> Schema:
        return either(super().float_schema(schema), spelled(NUMBER))

    def bool_schema(self, schema: Any) -> Schema:
        return either(SWITCH, {"type": "integer", "minimum": 0, "maximum": 1})
