"""The types of values that settings take, as people write them. A validator for a shorthand declares its schema."""

import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer
from pydantic.functional_validators import BeforeValidator, PlainValidator, model_validator
from pydantic_core import PydanticCustomError

from robodata_pipelines.errors import suggest

MAX_PICTURE_SIDE = 16_384
MAX_RATE = 10_000
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
SHARE = r"(\d*[.,]?\d+)\s*(%?)"
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
Schema = dict[str, Any]
_Validator = TypeVar("_Validator")


def accepts(widen: Callable[[Schema], Schema]) -> Callable[[_Validator], _Validator]:
    """Declares the JSON Schema of what a validator accepts, given that of the value which it hands on."""

    def declare(validator: _Validator) -> _Validator:
        vars(validator)["accepts"] = widen
        return validator

    return declare


def either(*schemas: Schema) -> Schema:
    return {"anyOf": [item for schema in schemas for item in (schema["anyOf"] if [*schema] == ["anyOf"] else [schema])]}


def spelled(pattern: str) -> Schema:
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$"}


def in_any_case(words: Iterable[str]) -> str:
    """A schema's patterns take no flags."""
    return re.sub("[a-z]", lambda match: f"[{match[0]}{match[0].upper()}]", "|".join(map(re.escape, words)))


def any_of_words(schema: Schema) -> Schema:
    """The list is what an editor offers, and the pattern what it accepts."""
    return either(schema, spelled(in_any_case(schema["enum"])))


SWITCH = either({"type": "boolean"}, spelled(in_any_case(SWITCHES)))
OFF = either({"enum": [False, 0]}, spelled(in_any_case(word for word, is_on in SWITCHES.items() if not is_on)))
_RATE_TEXT = spelled(rf"({NUMBER}|\d*,\d+|\d+\s*/\s*\d+)\s*({in_any_case(['hz', 'fps'])})?")


@accepts(lambda _: either({"type": "number", "exclusiveMinimum": 0, "maximum": MAX_RATE}, _RATE_TEXT))
def parse_rate(value: object) -> Fraction:
    """A rate as people write it: 30, 29.97, "29,97", "30000/1001" or "30 Hz"."""
    text = re.sub(r"\s*(hz|fps)$", "", str(value).strip().lower())
    try:
        # "1,000" may be one or a thousand.
        rate = Fraction(text if text.endswith(",000") else text.replace(",", ".")).limit_denominator(10_000)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"'{value}' is not a frame rate. Write it like 30, 29.97 or 30000/1001") from None
    if not 0 < rate <= MAX_RATE:
        raise ValueError(f"a frame rate must be above 0 and at most {MAX_RATE}, not {value}")
    return rate


@accepts(lambda schema: either(schema["items"], schema))
def as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


@accepts(any_of_words)
def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


@accepts(lambda schema: either(schema["additionalProperties"], schema))
def _for_all(value: object) -> object:
    return value if isinstance(value, dict) else {"*": value}


Rate = Annotated[Fraction, PlainValidator(parse_rate), PlainSerializer(str)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
Numbers = Annotated[tuple[Annotated[float, Field(allow_inf_nan=False)], ...], BeforeValidator(as_list)]
Wanted = Annotated[tuple[str | bool | int | float, ...], Field(min_length=1), BeforeValidator(as_list)]
Side = Annotated[int, Field(gt=0, le=MAX_PICTURE_SIDE)]
Offset = Annotated[int, Field(ge=0)]
Size = tuple[Side, Side]
Box = tuple[Offset, Offset, Side, Side]
Quality = Annotated[int, Field(ge=1, le=51)]
Seconds = Annotated[float, Field(ge=-1e9, le=1e9)]
Lowered = BeforeValidator(_lowered)
ForAll = BeforeValidator(_for_all)
SubtaskForm = Annotated[Literal["index", "language", "task"], Lowered]
Codec = Annotated[Literal["h264", "av1"], Lowered]
Unit = Annotated[Literal["m", "mm"], Lowered]
NumberType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64"
]


@accepts(lambda schema: either(schema, spelled(r"-?\d*,\d+|\d*[.,]?\d+\s*%")))
def typed_number(value: object) -> object:
    """Such as 0,7 or 70%. "1,000" may be one or a thousand."""
    typed = re.fullmatch(rf"(-?){SHARE}", value.strip()) if isinstance(value, str) else None
    if not typed or re.fullmatch(r"[1-9]\d{0,2},\d{3}", typed[2]):
        return value
    return float(Fraction(typed[1] + typed[2].replace(",", ".")) / (100 if typed[3] else 1))


class Options(BaseModel):
    """A group of settings that refuses any key it does not know."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", populate_by_name=True, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, values: Any) -> Any:
        valid = [field.alias or name for name, field in cls.model_fields.items()]
        for key in map(str, values if isinstance(values, dict) else ()):
            if key not in valid and key not in cls.model_fields:
                hint = "Inside { }, put a value that holds a comma in quotes." if key.isdigit() else suggest(key, valid)
                raise PydanticCustomError("unknown_key", "unknown key. {hint}", {"key": key, "hint": hint})
        return {} if values is None else values
