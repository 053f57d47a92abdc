"""The groups of options inside a dataset's settings, such as `cameras`, `align` and `stats`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, WithJsonSchema
from pydantic.functional_validators import BeforeValidator, field_validator, model_validator

from robodata_pipelines.errors import suggest
from robodata_pipelines.settings.option_types import (
    NUMBER,
    OFF,
    SWITCHES,
    Box,
    ForAll,
    Lowered,
    Numbers,
    NumberType,
    Offset,
    Options,
    Quality,
    Seconds,
    Size,
    Text,
    Texts,
    Unit,
    Wanted,
    accepts,
    any_of_words,
    either,
    in_any_case,
    spelled,
    typed_number,
)

PIXEL_RANGE = r"(?:0(?:\.\.|-))?(1|255)(?:\.0)?"
FUNCTION_NAME = r"\w+(\.\w+)*:\w+(\.\w+)*"
ROTATIONS = ("quat_xyzw", "quat_wxyz", "rotvec", "euler_xyz", "matrix", "rot6d", "rot6d_rows")
_EULER = spelled(in_any_case(["euler"]) + "[_ :-]?([xyz]{3}|[XYZ]{3})?")
RotationForm = Annotated[str, WithJsonSchema(either(any_of_words({"enum": [*ROTATIONS]}), _EULER))]
SMOOTHNESS = "smoothness"
DEFAULT_CROP_SIZE = (128, 128)


@accepts(lambda _: either({"enum": [1, 255]}, spelled(PIXEL_RANGE)))
def _top_of_range(value: object) -> int:
    if not (top := re.fullmatch(PIXEL_RANGE, str(value).strip())):
        raise ValueError("write 1 for pictures in 0..1, or 255 for pictures in 0..255")
    return int(top[1])


class CameraSettings(Options):
    """One entry of `cameras`: how a camera's pictures are stored, and what to do to them."""

    color_order: Annotated[Literal["rgb", "bgr"], Lowered] = "rgb"
    """The order in which the colours were recorded: `bgr` exchanges red and blue."""
    flip: Annotated[Literal["none", "vertical", "horizontal", "both"], Lowered] = "none"
    """Mirrors the pictures: `vertical` exchanges top and bottom, and `horizontal` left and right."""
    resize: Size | None = None
    """Resizes the pictures to [height, width]."""
    quality: Quality | None = None
    """This camera's video quality, from 1 (best) to 51 (smallest)."""
    storage: Annotated[Literal["video", "image"], Lowered] = "video"
    """Whether the pictures are stored as `video`, or each as a lossless PNG `image`."""
    pixel_range: Annotated[int, BeforeValidator(_top_of_range)] | None = None
    """The value of white, 1 or 255, for pictures that were not recorded as uint8."""
    depth_unit: Unit | None = None
    """The unit in which this camera's depth was recorded."""


class RotationSettings(Options):
    """`rotation`: the form that a feature's rotation has, and the one that it gets."""

    source: RotationForm = Field(alias="from")
    """The form in which the rotation was recorded, such as quat_xyzw."""
    to: RotationForm = ""
    """The form that the rotation gets in the dataset, such as rot6d, if that is another."""
    axes: str | None = None
    """The axes of the form `euler`: small letters such as xyz for fixed ones, and capitals for moving ones."""
    at: Offset | None = None
    """Where the rotation starts among the feature's values, such as 3 after a position."""

    @model_validator(mode="before")
    @classmethod
    def _known_forms(cls, values: Any) -> Any:
        """`euler` with `axes: xyz` is `euler_xyz`. The axes keep their case, which says whether they turn along."""
        if not isinstance(values, dict):
            return values
        forms = {}
        for key in ("source" if "source" in values else "from", *["to"] * bool(values.get("to"))):
            text = str(values.get(key, "")).strip()
            euler = re.fullmatch(r"euler[_ :-]?([xyz]{3}|)", text, re.IGNORECASE)
            axes = euler and (euler[1] or str(values.get("axes") or ""))
            if euler and not re.fullmatch(r"(?!.*(.)\1)([xyz]{3}|[XYZ]{3})", axes or ""):
                raise ValueError("Euler angles need their axes: euler_xyz for fixed ones, euler_XYZ for moving ones")
            if not euler and text.lower() not in ROTATIONS:
                raise ValueError(f"`{key}` is {text!r}, which is no form of rotation. {suggest(text, ROTATIONS)}")
            forms[key] = f"euler_{axes}" if euler else text.lower()
        return values | forms


def _module_and_name(value: str) -> str:
    if not re.fullmatch(FUNCTION_NAME, value):
        raise ValueError(f"write it as module:name, such as my_lab.filters:smooth, not {value!r}")
    return value


class FeatureSettings(Options):
    """One entry of `features`: the keys that a numeric feature is joined from, and what is done to its values."""

    sources: Texts = Field(default=(), alias="from")
    """The recorded arrays to join, each whole or cut like `qpos[0:3]` or `qpos[waist,elbow]`."""
    dtype: NumberType | None = None
    """The type that the values are cast to."""
    names: Texts | None = None
    """A name for each value, such as the names of the joints."""
    unit: Text | None = None
    """The unit of the values in the dataset, such as rad, which robodata then does not doubt."""
    scale: Numbers = ()
    """Multiplies the values by one number, or each by its own: 0.0174533 turns degrees into radians."""
    offset: Numbers = ()
    """Adds one number to the values, or its own to each, after `scale`."""
    rotation: RotationSettings | None = None
    """Writes a rotation in another form, such as {from: quat_xyzw, to: rot6d}."""
    function: Annotated[str, AfterValidator(_module_and_name), WithJsonSchema(spelled(FUNCTION_NAME))] | None = None
    """Your own `module:name` that changes each episode's array, allowed only in robodata.yaml and --config."""
    delta: bool | None = None
    """Whether each recorded row is a step's change, which `resample` and `every_nth` then add up."""
    relative_to: Annotated[Literal["state", "previous"], Lowered] | None = None
    """Stores the action as its difference from the `state`, or from the `previous` action."""
    absolute: Texts = ()
    """The values that `delta` and `relative_to` leave as they are, by a word of their name or by their place."""

    @model_validator(mode="after")
    def _each_has_its_effect(self) -> Self:
        if self.delta and self.relative_to:
            raise ValueError("with `delta: true` it is a difference already. Remove `relative_to`")
        if self.absolute and not (self.delta or self.relative_to):
            raise ValueError("`absolute` needs `relative_to`, or `delta: true`")
        return self

    @property
    def by_place(self) -> list[str]:
        """Those of its keys whose meaning depends on the order of the joints."""
        lists = [key for key in ("scale", "offset") if len(set(getattr(self, key))) > 1]
        lists += ["absolute"] * any(entry.lstrip("-").isdigit() for entry in self.absolute)
        return lists + [key for key in ("names", "rotation", "function") if getattr(self, key)]


class TrimSettings(Options):
    """`trim`: which idle ends of an episode are cut, and how much of them stays."""

    start: bool = True
    """Whether the frames before the robot starts to move are cut."""
    end: bool = False
    """Whether the frames after the robot has stopped are cut."""
    margin_seconds: float = Field(default=0.2, ge=0, le=3600)
    """How many idle seconds stay, next to the motion."""


class Bounds(Options):
    """A range in `where`. Both ends belong to it."""

    min: Annotated[float, Field(allow_inf_nan=False), BeforeValidator(typed_number)] | None = None
    """The lowest value that is kept."""
    max: Annotated[float, Field(allow_inf_nan=False), BeforeValidator(typed_number)] | None = None
    """The highest value that is kept."""

    @model_validator(mode="after")
    def _holds_something(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a range needs `min`, `max` or both, such as {min: 4}")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"`min` is {self.min:g}, which is above `max`. Exchange them")
        return self


@accepts(lambda schema: schema)
def _range_or_values(value: object) -> object:
    """Validated here, so that a mistake in a range is not reported as a failure to be a list."""
    return Bounds.model_validate(value) if isinstance(value, dict) else value


Conditions = dict[str, Annotated[Wanted | Bounds, BeforeValidator(_range_or_values)]]


class BestSettings(Options):
    """`best`: which share of each task's episodes is kept."""

    share: Annotated[float, Field(gt=0, le=1), BeforeValidator(typed_number)]
    """The share of each task's episodes that is kept, such as 0.7."""
    by: Text = SMOOTHNESS
    """What ranks them, the highest first: `smoothness`, `rating`, or any attribute that is a number."""


@accepts(lambda schema: schema)
def _typed_value(value: object) -> object:
    """Any other text is a key."""
    text = value.strip().lower() if isinstance(value, str) else ""
    return float(text.replace(",", ".")) if re.fullmatch(rf"{NUMBER}|-?\d+,\d+", text) else SWITCHES.get(text, value)


Finite = Annotated[float, Field(allow_inf_nan=False)]
InitialValue = Annotated[bool | Finite | tuple[Finite, ...] | Text, BeforeValidator(_typed_value)]


class AlignSettings(Options):
    """`align`: how streams are paired by time. Each option is one value for all streams, or one by key."""

    clocks: Annotated[dict[str, Text], ForAll] = {}
    """The key or file that holds a stream's times, where its name does not make that evident."""
    unit: Annotated[dict[str, Annotated[Literal["s", "ms", "us", "ns"], Lowered]], ForAll] = {}
    """The unit of the recorded times, where that is not evident."""
    time: Annotated[dict[str, Annotated[Literal["log", "header"], Lowered]], ForAll] = {}
    """Which time of a bag's message counts: when it was logged (`log`), or the stamp in its `header`."""
    method: Annotated[dict[str, Annotated[Literal["previous", "nearest", "linear"], Lowered]], ForAll] = {}
    """Whether a frame takes a stream's `previous` sample, its `nearest` one, or a `linear` blend of two."""
    max_age: Annotated[dict[str, Annotated[Seconds, Field(gt=0)]], ForAll] = {}
    """How many seconds a sensor may be silent before its episode is left out as bad."""
    initial: dict[str, InitialValue] = {}
    """What a command or an on/off value is before its first message: a value, or a key such as `qpos[gripper]`."""
    offsets: dict[str, Seconds] = {}
    """Seconds to add to a stream's times, by key, such as {top: -0.04} for a camera that lags."""


class EpisodeSettings(Options):
    """`episodes`: which folders are episodes, and one way in which the takes of a long recording are marked."""

    folders: Text | None = None
    """The folders of pictures and tables that are each an episode, as a glob such as "*/traj*"."""
    held: Text | None = Field(default=None, alias="while")
    """A key that is on during each take, such as a pedal."""
    start: Text | None = None
    """A key whose events each start a take, which the next event of `stop` ends."""
    stop: Text | None = None
    """A key whose events each end a take."""
    toggle: Text | None = None
    """A key whose events start and end takes in turn."""
    on_change: Text | None = None
    """A key that has another value in each take, such as a counter."""
    gap_seconds: Annotated[Seconds, Field(gt=0)] | None = None
    """Takes lie between the times in which the robot's streams are silent for longer than this."""
    debounce_seconds: Annotated[Seconds, Field(ge=0)] | None = None
    """A press, a release or a value that lasts less than this is a bounce, and is passed over."""
    unfinished: Annotated[Literal["refuse", "keep"], Lowered] = "refuse"
    """Whether a take that has no end of its own is set aside (`refuse`), or becomes an episode (`keep`)."""

    @property
    def keys(self) -> dict[str, str]:
        """By option."""
        keys = {"while": self.held, "start": self.start, "stop": self.stop, "toggle": self.toggle}
        return {option: key for option, key in (keys | {"on_change": self.on_change}).items() if key}

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        given = [*self.keys, *["gap_seconds"] * bool(self.gap_seconds)]
        is_one = given == ["start", "stop"] or (len(given) == 1 and not {"start", "stop"} & {*given})
        if not (is_one or (self.folders and not given)):
            raise ValueError(
                "give one of `while`, `toggle`, `on_change` and `gap_seconds`, both `start` and `stop`, or `folders`"
            )
        return self


class KeySettings(Options):
    """A value that is read from the recordings."""

    source: Text = Field(alias="from")
    """The topic, array or attribute that holds it."""


class SuccessSettings(KeySettings):
    """`success`: where the result of each episode is recorded."""

    equals: Wanted | None = None
    """The value that means success, or a list of them."""


class RelativeActions(Options):
    """`stats.relative_actions`: how long a policy's chunks are, and the words in the names of its absolute joints."""

    chunk_size: int = Field(gt=0, le=10_000)
    """How many actions the policy predicts at once."""
    absolute: Annotated[Texts, AfterValidator(lambda words: tuple(sorted({*map(str.lower, words)})))] = ("gripper",)
    """A joint stays absolute if its name holds one of these words."""


class Modality(Options):
    """`modality`: GR00T's groups of joints, each from its first value to the one after its last."""

    state: dict[str, tuple[Offset, Offset]] = {}
    """The groups of the state's values by name, such as {arm: [0, 6], gripper: [6, 7]}."""
    action: dict[str, tuple[Offset, Offset]] = {}
    """The groups of the action's values by name, such as {arm: [0, 6], gripper: [6, 7]}."""


class StatsSettings(Options):
    """`stats`: which features are measured, and how."""

    features: Texts | None = None
    """The features whose statistics are computed again, if not all."""
    video_frames_per_episode: int = Field(default=32, gt=0)
    """How many frames of each episode are sampled for a camera's statistics."""
    quantiles: Annotated[Literal["merged", "exact", "lerobot"], Lowered] = "merged"
    """Use `merged` for quick appends, `exact` to sort every value, or `lerobot` to match a checkpoint from 0.4.4."""
    relative_actions: RelativeActions | None = None
    """Measures the action minus the state, for a policy that predicts this many relative actions at once."""

    @field_validator("relative_actions", mode="before")
    @classmethod
    @accepts(lambda schema: either({"type": "integer", "minimum": 1}, spelled(r"\d+"), OFF, schema))
    def _size_or_off(cls, value: object) -> object:
        if str(value).lower() in ("true", "yes", "on"):
            raise ValueError("write the policy's chunk size, such as 50")
        if isinstance(value, bool | int | str):
            return None if str(value).lower() in ("false", "no", "off", "0") else {"chunk_size": value}
        return value

    @property
    def chooses_actions(self) -> bool:
        """Whether `relative_actions` is written, also as false. If not, the choice that was made before stands."""
        return "relative_actions" in self.model_fields_set

    @property
    def method(self) -> dict[str, Any]:
        """The options that change the values, as a manifest stores them beside `relative_actions`."""
        return self.model_dump(exclude={"features", "relative_actions"})


class CropSettings(Options):
    """`crop`: a box and a size for each camera."""

    roi_mode: Annotated[Literal["center_square", "manual"], Lowered] | None = None
    """Whether every camera keeps its `center_square`, or the `manual` box in `crop_params`."""
    crop_params: dict[str, Box] = {}
    """The box to keep of each camera, in pixels, as [top, left, height, width]."""
    resize_size: Size | dict[str, Size | None] | None = DEFAULT_CROP_SIZE
    """The [height, width] after cropping, for all cameras or by camera, or null to crop without resizing."""
    task: Text | None = None
    """Replaces the task of every episode in the cropped copy."""

    @model_validator(mode="after")
    def _boxes_fit_the_mode(self) -> "CropSettings":
        if self.roi_mode == "manual" and not self.crop_params:
            raise ValueError("roi_mode 'manual' needs crop_params: for each camera, [top, left, height, width]")
        if self.roi_mode == "center_square" and self.crop_params:
            raise ValueError("roi_mode 'center_square' takes no boxes. Remove crop_params, or use 'manual'")
        return self


def is_measured(name: str, wanted: object) -> bool:
    """Whether an entry of `where` is a range of smoothness. Plain values mean a recorded attribute of that name."""
    return isinstance(wanted, Bounds) and name.casefold() == SMOOTHNESS
