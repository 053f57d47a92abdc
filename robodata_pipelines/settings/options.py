"""The one definition of every option. `layers` reads them from YAML.

The docstring under a field is what an editor shows for it. A validator that takes a shorthand declares its schema.
"""

import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer, PrivateAttr, WithJsonSchema
from pydantic.functional_serializers import model_serializer
from pydantic.functional_validators import BeforeValidator, PlainValidator, field_validator, model_validator
from pydantic_core import PydanticCustomError

from robodata_pipelines.errors import suggest
from robodata_pipelines.settings.patterns import Patterns

MAX_PICTURE_SIDE = 16_384
MAX_RATE = 10_000
MAX_WEIGHT = 100
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
PIXEL_RANGE = r"(?:0(?:\.\.|-))?(1|255)(?:\.0)?"
FUNCTION_NAME = r"\w+(\.\w+)*:\w+(\.\w+)*"
SHARE = r"(\d*[.,]?\d+)\s*(%?)"
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
Schema = dict[str, Any]
_Validator = TypeVar("_Validator")


def _accepts(widen: Callable[[Schema], Schema]) -> Callable[[_Validator], _Validator]:
    """Declares the JSON Schema of what a validator accepts, given that of the value which it hands on."""

    def declare(validator: _Validator) -> _Validator:
        vars(validator)["accepts"] = widen
        return validator

    return declare


def either(*schemas: Schema) -> Schema:
    return {"anyOf": [item for schema in schemas for item in (schema["anyOf"] if [*schema] == ["anyOf"] else [schema])]}


def spelled(pattern: str) -> Schema:
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$"}


def _in_any_case(words: Iterable[str]) -> str:
    """A schema's patterns take no flags."""
    return re.sub("[a-z]", lambda match: f"[{match[0]}{match[0].upper()}]", "|".join(map(re.escape, words)))


def _words(schema: Schema) -> Schema:
    """The list is what an editor offers, and the pattern what it accepts."""
    return either(schema, spelled(_in_any_case(schema["enum"])))


SWITCH = either({"type": "boolean"}, spelled(_in_any_case(SWITCHES)))
_OFF = either({"enum": [False, 0]}, spelled(_in_any_case(word for word, is_on in SWITCHES.items() if not is_on)))
_RATE_TEXT = spelled(rf"({NUMBER}|\d*,\d+|\d+\s*/\s*\d+)\s*({_in_any_case(['hz', 'fps'])})?")


@_accepts(lambda _: either({"type": "number", "exclusiveMinimum": 0, "maximum": MAX_RATE}, _RATE_TEXT))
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


@_accepts(lambda schema: either(schema["items"], schema))
def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


@_accepts(_words)
def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


@_accepts(lambda schema: either(schema["additionalProperties"], schema))
def _for_all(value: object) -> object:
    return value if isinstance(value, dict) else {"*": value}


Rate = Annotated[Fraction, PlainValidator(parse_rate), PlainSerializer(str)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_listed)]
Numbers = Annotated[tuple[Annotated[float, Field(allow_inf_nan=False)], ...], BeforeValidator(_listed)]
Wanted = Annotated[tuple[str | bool | int | float, ...], Field(min_length=1), BeforeValidator(_listed)]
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

ROTATIONS = ("quat_xyzw", "quat_wxyz", "rotvec", "euler_xyz", "matrix", "rot6d", "rot6d_rows")
_EULER = spelled(_in_any_case(["euler"]) + "[_ :-]?([xyz]{3}|[XYZ]{3})?")
RotationForm = Annotated[str, WithJsonSchema(either(_words({"enum": [*ROTATIONS]}), _EULER))]
EXPORT_FORMAT = "v2.1"
SMOOTHNESS = "smoothness"
DEFAULT_CROP_SIZE = (128, 128)
SIZE_CAPS = ("data_files_size_in_mb", "video_files_size_in_mb")
NAMING_FEATURES = ("rename", "drop", "features", "kinds", "action_from_next_state")
"""The dataset settings that can add or remove a feature."""
SHAPING = (*NAMING_FEATURES, "fps", "cameras", "align", "every_nth", "resample", "codec", "quality")
"""Those that shape an episode's parts."""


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


@_accepts(lambda _: either({"enum": [1, 255]}, spelled(PIXEL_RANGE)))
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


@_accepts(lambda schema: either(schema, spelled(r"-?\d*,\d+|\d*[.,]?\d+\s*%")))
def _typed_number(value: object) -> object:
    """Such as 0,7 or 70%. "1,000" may be one or a thousand."""
    typed = re.fullmatch(rf"(-?){SHARE}", value.strip()) if isinstance(value, str) else None
    if not typed or re.fullmatch(r"[1-9]\d{0,2},\d{3}", typed[2]):
        return value
    return float(Fraction(typed[1] + typed[2].replace(",", ".")) / (100 if typed[3] else 1))


class Bounds(Options):
    """A range in `where`. Both ends belong to it."""

    min: Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_typed_number)] | None = None
    """The lowest value that is kept."""
    max: Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_typed_number)] | None = None
    """The highest value that is kept."""

    @model_validator(mode="after")
    def _holds_something(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a range needs `min`, `max` or both, such as {min: 4}")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"`min` is {self.min:g}, which is above `max`. Exchange them")
        return self


@_accepts(lambda schema: schema)
def _range_or_values(value: object) -> object:
    """Validated here, so that a mistake in a range is not reported as a failure to be a list."""
    return Bounds.model_validate(value) if isinstance(value, dict) else value


Conditions = dict[str, Annotated[Wanted | Bounds, BeforeValidator(_range_or_values)]]


class BestSettings(Options):
    """`best`: which share of each task's episodes is kept."""

    share: Annotated[float, Field(gt=0, le=1), BeforeValidator(_typed_number)]
    """The share of each task's episodes that is kept, such as 0.7."""
    by: Text = SMOOTHNESS
    """What ranks them, the highest first: `smoothness`, `rating`, or any attribute that is a number."""


@_accepts(lambda schema: schema)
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
    @_accepts(lambda schema: either({"type": "integer", "minimum": 1}, spelled(r"\d+"), _OFF, schema))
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


@dataclass(frozen=True)
class AppliedBy:
    """Marks a dataset setting as that of a step, given as `module.Class` in the package `steps`."""

    step: str
    only_in: str = ""
    """The one operation that always applies it. Otherwise it applies wherever the setting is set."""


def _keywords_in_any_case(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(word.lower() if word.lower() in ("none", "names") else word for word in words)


def is_measured(name: str, wanted: object) -> bool:
    """Whether an entry of `where` is a range of smoothness. Plain values mean a recorded attribute of that name."""
    return isinstance(wanted, Bounds) and name.casefold() == SMOOTHNESS


class DatasetSettings(Options):
    """How one dataset is converted, measured and cropped."""

    fps: Rate | None = None
    """The frame rate of the recordings, such as 30, 29.97 or 30000/1001, needed if they store none."""
    relabel_fps: bool = False
    """Uses `fps` although the recordings show another rate, so that they play faster or slower."""
    task: Text | KeySettings | None = None
    """What the robot does in every episode, in words; or {from: KEY} for the text that holds at each row."""
    reword: dict[str, Annotated[Texts, Field(min_length=1)]] = {}
    """For a task's text: the text that replaces it, or several that its episodes share among them."""
    success: SuccessSettings | None = None
    """Where each episode's result is recorded, such as {from: result/data, equals: success}."""
    tasks: dict[str, Text] = {}
    """The tasks of single episodes, such as {episode_2: Put it down.}."""
    subtasks_as: Annotated[tuple[SubtaskForm, ...], Field(min_length=1), BeforeValidator(_listed)] = ("index",)
    """How subtasks are written: as a column of numbers (`index`), as lerobot's `language`, or as a frame's `task`."""
    robot_type: Text | None = None
    """The kind of robot, which is written into the dataset's info.json."""

    episodes: EpisodeSettings | Literal[False] | None = None
    """Cuts long recordings into episodes by their events, such as {while: pedal/data}, or names their `folders`."""
    split_on: Annotated[Texts, AfterValidator(_keywords_in_any_case)] | None = None
    """The columns that split arrays into episodes; `none` makes each file one episode, and `names` each group."""
    episode_length: int | None = Field(default=None, gt=0)
    """Splits long arrays into episodes of this many rows."""
    exclude: Texts = ()
    """The episodes to leave out, by name, number or glob."""
    only_successful: bool = False
    """Leaves out the episodes that were recorded as failed."""
    where: Conditions = {}
    """Keeps only the episodes whose attributes have these values, such as {operator: [ann, bo], rating: {min: 4}}."""
    best: BestSettings | None = None
    """Keeps only the best share of each task's episodes, such as {share: 0.7, by: smoothness}."""
    trim: TrimSettings | None = None
    """Cuts the idle frames at an episode's ends: `true` cuts those before the robot starts to move."""
    strict: bool = False
    """Fails the build if any episode is bad, instead of leaving that episode out."""
    missing_chunks: Annotated[Literal["refuse", "zeros"], Lowered] = "refuse"
    """Whether an episode with missing zarr chunks is left out (`refuse`), or read with `zeros` in their place."""

    rename: dict[str, Text] = {}
    """The feature that a recorded array becomes, such as {observations/qvel: observation.velocity}."""
    drop: Texts = ()
    """The recorded arrays to leave out, by key, group or glob."""
    features: dict[str, FeatureSettings] = {}
    """For each numeric feature by name: the arrays that it is joined from, and how its values are changed."""
    kinds: dict[str, Annotated[Literal["camera", "depth", "labels", "numeric"], Lowered]] = {}
    """What a recorded array holds, by key, where robodata detects it wrongly."""
    cameras: dict[str, CameraSettings] = {}
    """Options for each camera, by its key, its name or a glob."""
    depth_unit: Unit | None = None
    """The unit in which depth was recorded."""
    align: AlignSettings | Literal[False] | None = None
    """Pairs the recorded streams by their times (`true`, or options), or by their row numbers (`false`)."""
    every_nth: int = Field(default=1, gt=0)
    """Keeps only every nth step, which divides the frame rate by n."""
    resample: Rate | None = None
    """The frame rate that the dataset gets, above or below that of the recordings."""
    length_tolerance: int = Field(default=0, ge=0)
    """By how many rows an episode's arrays may differ in length, in which case all are cut to the shortest."""
    action_from_next_state: bool = False
    """Uses the next step's state as the action, which costs each episode its last frame."""

    codec: Codec = "h264"
    """The codec of the videos."""
    quality: Quality | None = None
    """The video quality, from 1 (best) to 51 (smallest)."""
    data_files_size_in_mb: float = Field(default=100, gt=0, allow_inf_nan=False)
    """The size in MB at which a new parquet file is begun."""
    video_files_size_in_mb: float = Field(default=200, gt=0, allow_inf_nan=False)
    """The size in MB at which a new video file is begun."""
    keep_missing: bool = False
    """Keeps episodes in the dataset after their recordings are gone, so that you can archive those."""
    keep_versions: int | None = Field(default=None, gt=0)
    """How many versions of the dataset are kept, counting the current one."""

    license: Text | None = None
    """The dataset's licence as the Hugging Face Hub names it, such as cc-by-4.0."""
    share_attributes: Texts = ()
    """The attributes of episodes that may be uploaded, and are shown in the card."""

    stats: StatsSettings = Field(default_factory=StatsSettings)
    """How the statistics in meta/stats.json are computed."""
    crop: Annotated[CropSettings | None, AppliedBy("crop.Crop", only_in="crop")] = Field(default_factory=CropSettings)
    """How the cropped copy of the dataset is made, or `false` for no such copy."""
    modality: Annotated[Modality, AppliedBy("modality.JointGroups", only_in="export")] = Field(default_factory=Modality)
    """GR00T's groups of joints for an export, each as [start, end], counted from 0 and without the end."""

    _inherited: frozenset[tuple[str, ...]] = PrivateAttr(default=frozenset())
    _above: tuple[Any, ...] = PrivateAttr(default=())
    """The layers that outrank every dataset.yaml: `--config` and the flags."""
    _folders: dict[str, "DatasetSettings"] = PrivateAttr(default_factory=dict)
    """The settings for what lies below each subfolder that has a dataset.yaml."""
    _is_member: bool = PrivateAttr(default=False)

    @field_validator("crop", "trim", mode="before")
    @classmethod
    @_accepts(lambda schema: either(SWITCH, schema))
    def _switch(cls, value: object) -> object:
        if isinstance(value, bool | str) and (word := str(value).lower()) in SWITCHES:
            return {} if SWITCHES[word] else None
        return value

    @field_validator("align", mode="before")
    @classmethod
    @_accepts(lambda schema: either(SWITCH, schema))
    def _by_time_or_by_row(cls, value: object) -> object:
        """Validated here, so that a mistake in it is not reported as a failure to be `false`."""
        switched = cls._switch(value)
        return switched if value is None else False if switched is None else AlignSettings.model_validate(switched)

    @field_validator("episodes", mode="before")
    @classmethod
    @_accepts(lambda schema: either(_OFF, schema))
    def _events_or_off(cls, value: object) -> object:
        if value is None or not SWITCHES.get(str(value).lower(), value != 0):
            return None if value is None else False
        return EpisodeSettings.model_validate(value)

    @model_validator(mode="after")
    def _one_new_rate(self) -> Self:
        if self.resample and self.every_nth > 1:
            raise ValueError("`resample` and `every_nth` both set the rate. Remove `every_nth`, or set it to 1")
        return self

    @model_validator(mode="after")
    def _only_the_action_is_relative(self) -> Self:
        if names := [name for name, feature in self.features.items() if feature.relative_to and name != "action"]:
            raise ValueError(f"`relative_to` is for the feature `action`, and not for '{names[0]}'")
        return self

    @property
    def pairs_by_time(self) -> bool | None:
        """None if the recordings decide. Beside `resample`, a `method` alone only says how to resample."""
        if self.align is None or (
            self.align and self.resample and self.align == AlignSettings(method=self.align.method) != AlignSettings()
        ):
            return None
        return bool(self.align)

    @property
    def events(self) -> EpisodeSettings | None:
        """`episodes`, if it cuts recordings."""
        return self.episodes if self.episodes and (self.episodes.keys or self.episodes.gap_seconds) else None

    @property
    def smoothness_range(self) -> Bounds | None:
        """What `where` asks of the smoothness that is measured."""
        ranges = (wanted for name, wanted in self.where.items() if is_measured(name, wanted))
        return next((wanted for wanted in ranges if isinstance(wanted, Bounds)), None)

    @property
    def episode_folders(self) -> str:
        return (self.episodes and self.episodes.folders) or ""

    @property
    def read_keys(self) -> list[str]:
        """Those that are read to tell episodes apart, or to describe them."""
        sources = [each.source for each in (self.task, self.success) if isinstance(each, KeySettings)]
        return [*(self.episodes.keys.values() if self.episodes else ()), *sources]

    def inherited(self, *path: str) -> bool:
        """Whether a value comes from `defaults`, which is written for many datasets and so binds less."""
        return path in self._inherited

    @property
    def is_member(self) -> bool:
        """Whether these are the settings of one member of a merge."""
        return self._is_member

    @property
    def cuts(self) -> tuple[object, ...]:
        """Equal for settings that cut a recording into the same episodes."""
        return (self.split_on, self.episode_length, *([self.episodes] if self.episodes else []))

    def is_shared(self, *path: str) -> bool:
        """Whether a value was written for all members of a merge, and so need not apply to this one."""
        return self._is_member and self.inherited(*path)

    def given(self, name: str) -> bool:
        """Whether a setting was written for this very dataset."""
        return name in self.model_fields_set and not self.inherited(name)

    def rate_for(self, stored: str) -> Fraction | None:
        """For a recording that stores this rate, or none. An `fps` from `defaults` does not outrank it."""
        return Fraction(stored) if stored and not (self.fps and self.given("fps")) else self.fps

    def only(self, *names: str) -> Self:
        """These settings as they are, and all others at their defaults."""
        kept = type(self).model_validate({name: getattr(self, name) for name in self.model_fields_set & {*names}})
        kept._inherited = frozenset(path for path in self._inherited if path[0] in names)
        kept._is_member = self._is_member
        return kept

    def at(self, path: str) -> "DatasetSettings":
        """The settings for a recording: those of the nearest folder above it."""
        # Asked several times for each episode, and pydantic is slow to find a private attribute.
        folders: dict[str, DatasetSettings] = (self.__pydantic_private__ or {})["_folders"]
        while folders and path and path not in folders:
            path = posixpath.dirname(path)
        return folders.get(path, self)

    @cached_property
    def naming(self) -> dict[str, Patterns]:
        """The entries of the settings that name episodes, ready to be looked up."""
        return {"exclude": Patterns(self.exclude), "tasks": Patterns(self.tasks)}


STEP_SETTINGS = {
    name: step
    for name, field in DatasetSettings.model_fields.items()
    for step in field.metadata
    if isinstance(step, AppliedBy)
}


@_accepts(lambda _: either({"enum": [EXPORT_FORMAT, 2.1]}, spelled(r"[vV]?2\.1")))
def _with_v(value: object) -> str:
    return "v" + str(value).lower().removeprefix("v")


class HoldoutSettings(Options):
    """Which episodes a merge keeps out of training."""

    share: Annotated[float, Field(ge=0, lt=1), BeforeValidator(_typed_number)] = 0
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

    weight: Annotated[float, Field(gt=0, le=MAX_WEIGHT), BeforeValidator(_typed_number)] = 1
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
    @_accepts(lambda schema: either(schema, {"type": "number", "minimum": 0, "exclusiveMaximum": 1}, spelled(SHARE)))
    def _share_alone(cls, value: object) -> object:
        return value if isinstance(value, dict | HoldoutSettings) else {"share": value}

    @field_validator("fill", mode="before")
    @classmethod
    @_accepts(lambda schema: either(SWITCH, schema))
    def _all_or_some(cls, value: object) -> object:
        return SWITCHES.get(value.strip().lower(), value) if isinstance(value, str) else value


class LabSettings(Options):
    """robodata.yaml. Dataset settings stay unparsed here, so that one dataset's mistake stops no other."""

    raw: Text = "data/raw"
    """The path or URL of the recordings, in which each folder or recording becomes one dataset."""
    output: Text = "data"
    """The path or s3:// URL under which the datasets are written."""
    settle_seconds: float = Field(default=30, ge=0, allow_inf_nan=False)
    """How many seconds a recording must stay unchanged before an automatic run takes its last episode."""
    max_failures: int = Field(default=3, gt=0)
    """How many automatic runs may fail on bad input before the dataset waits for you to change something."""
    keep_runs_days: float = Field(default=30, gt=0, le=100_000)
    """How many days Dagster keeps automatic runs and their logs."""
    workers: int | None = Field(default=None, ge=0)
    """How many processes each run uses, if not one for each core."""
    scheduler: Text | None = None
    """The address of a Dask cluster that does the work, as tcp://HOST:PORT."""
    storage_options: dict[str, Any] = {}
    """The fsspec options for every URL, such as `endpoint_url`, but never credentials."""
    defaults: Any = None
    """The dataset settings for all datasets."""
    datasets: dict[str, Any] = {}
    """The settings of single datasets, by name, which win over `defaults`."""
    merges: dict[str, Any] = {}
    """The training sets that are joined from several datasets, by name."""
