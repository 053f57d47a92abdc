"""The settings that a merge and its members have, beside those of a dataset."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field
from pydantic.functional_serializers import model_serializer
from pydantic.functional_validators import BeforeValidator, field_validator, model_validator

from robodata_pipelines.settings.option_types import (
    SHARE,
    SWITCH,
    SWITCHES,
    Options,
    Text,
    Texts,
    accepts,
    either,
    spelled,
    typed_number,
)
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import Conditions

EXPORT_FORMAT = "v2.1"
MAX_WEIGHT = 100


@accepts(lambda _: either({"enum": [EXPORT_FORMAT, 2.1]}, spelled(r"[vV]?2\.1")))
def _with_v(value: object) -> str:
    return "v" + str(value).lower().removeprefix("v")


class HoldoutSettings(Options):
    """Which episodes a merge keeps out of training."""

    share: Annotated[float, Field(ge=0, lt=1), BeforeValidator(typed_number)] = 0
    """The share of the episodes that is held out, or with `by` the share of the groups."""
    by: Text | None = None
    """The attribute, or `task` or `member`, whose values form the groups that each stay on one side."""
    where: Conditions = {}
    """Holds out the episodes whose attributes have these values, such as {scene: kitchen, day: {min: 20}}."""

    @model_validator(mode="after")
    def _groups_need_a_share(self) -> Self:
        if self.by and "share" not in self.model_fields_set:
            raise ValueError(f"`by` needs a `share`, such as {{share: 0.1, by: {self.by}}}")
        return self

    def __bool__(self) -> bool:
        return bool(self.share or self.where)

    @model_serializer(mode="wrap")
    def _as_written(self, dump: Callable[[Self], Any]) -> Any:
        """A plain share stays a number, whose fingerprint a lab has stored."""
        return dump(self) if self.by or self.where else self.share


class MemberSettings(DatasetSettings):
    """The settings inside one item of a merge's `from`."""

    weight: Annotated[float, Field(gt=0, le=MAX_WEIGHT), BeforeValidator(typed_number)] = 1
    """How often the training set holds each episode of this member: 3 repeats each twice, and 0.5 takes about half."""


class MergeSettings(DatasetSettings):
    """One entry of `merges`: its own keys, and the dataset settings for all its members. `merges.py` reads `from`."""

    members: Any = Field(default=None, alias="from")
    """The datasets and folders to join, each as a name, glob, path or URL, or as {path: ...} with settings."""
    cropped: bool = False
    """Takes the cropped copies of this lab's datasets, instead of the full ones."""
    holdout: HoldoutSettings = Field(default_factory=HoldoutSettings)
    """What is kept out of training, and goes into <name>_val: a share such as 0.1, groups, or a condition."""
    fill: bool | Texts = False
    """Lets the members differ in all features (`true`) or in these: what one lacks is black or zero, with a mask."""
    export: Annotated[Literal["v2.1"], BeforeValidator(_with_v)] | None = None
    """Also writes a copy in this LeRobot format, for openpi and GR00T."""

    @field_validator("holdout", mode="before")
    @classmethod
    @accepts(lambda schema: either(schema, {"type": "number", "minimum": 0, "exclusiveMaximum": 1}, spelled(SHARE)))
    def _share_alone(cls, value: object) -> object:
        return value if isinstance(value, dict | HoldoutSettings) else {"share": value}

    @field_validator("fill", mode="before")
    @classmethod
    @accepts(lambda schema: either(SWITCH, schema))
    def _all_or_some(cls, value: object) -> object:
        return SWITCHES.get(value.strip().lower(), value) if isinstance(value, str) else value
