"""The one definition of every option. `files` reads them from YAML."""

import posixpath
import re
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    field_validator,
    model_validator,
)

from robodata_pipelines.errors import suggest
from robodata_pipelines.settings.patterns import Patterns

MAX_PICTURE_SIDE = 16_384
MAX_RATE = 10_000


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


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Rate = Annotated[Fraction, PlainValidator(parse_rate), PlainSerializer(str)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_listed)]
Numbers = Annotated[tuple[Annotated[float, Field(allow_inf_nan=False)], ...], BeforeValidator(_listed)]
Wanted = Annotated[tuple[str | bool | int | float, ...], BeforeValidator(_listed), Field(min_length=1)]
Side = Annotated[int, Field(gt=0, le=MAX_PICTURE_SIDE)]
Offset = Annotated[int, Field(ge=0)]
Size = tuple[Side, Side]
Box = tuple[Offset, Offset, Side, Side]
Quality = Annotated[int, Field(ge=1, le=51)]
Lowered = BeforeValidator(_lowered)
Codec = Annotated[Literal["h264", "av1"], Lowered]
GivenKind = Annotated[Literal["camera", "depth", "labels", "numeric"], Lowered]
Unit = Annotated[Literal["m", "mm"], Lowered]
NumberType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64"
]

ROTATIONS = ("quat_xyzw", "quat_wxyz", "rotvec", "euler_xyz", "matrix", "rot6d", "rot6d_rows")
EXPORT_FORMAT = "v2.1"
DEFAULT_CROP_SIZE = (128, 128)
SIZE_CAPS = ("data_files_size_in_mb", "video_files_size_in_mb")
SHAPING = (
    "fps",
    "rename",
    "drop",
    "features",
    "kinds",
    "cameras",
    "align",
    "every_nth",
    "action_from_next_state",
    "codec",
    "quality",
)
"""The dataset settings that shape an episode's parts."""
NAMING_FEATURES = ("rename", "drop", "features", "kinds", "action_from_next_state")
"""Those that can add or remove a feature."""


class Options(BaseModel):
    """A group of settings that refuses any key it does not know."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", populate_by_name=True, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, values: Any) -> Any:
        if values is None:
            return {}
        if isinstance(values, dict):
            valid = [field.alias or name for name, field in cls.model_fields.items()]
            for key in values:
                if key not in valid and key not in cls.model_fields:
                    raise UnknownKeyError(str(key), valid)
        return values


class UnknownKeyError(ValueError):
    """A settings key that does not exist. The message suggests the nearest one."""

    def __init__(self, key: str, valid: list[str]) -> None:
        hint = "Inside { }, put a value that holds a comma in quotes." if key.isdigit() else suggest(key, valid)
        super().__init__(f"unknown key. {hint}")
        self.key = key


class CameraSettings(Options):
    """One entry of `cameras`: how a camera's pictures are stored, and what to do to them."""

    color_order: Annotated[Literal["rgb", "bgr"], Lowered] = "rgb"
    flip: Annotated[Literal["none", "vertical", "horizontal", "both"], Lowered] = "none"
    resize: Size | None = None
    quality: Quality | None = None
    storage: Annotated[Literal["video", "image"], Lowered] = "video"
    pixel_range: int | None = None
    depth_unit: Unit | None = None

    @field_validator("pixel_range", mode="before")
    @classmethod
    def _top_of_range(cls, value: object) -> int | None:
        if value is None:
            return None
        top = re.fullmatch(r"(?:0(?:\.\.|-))?(1|255)(?:\.0)?", str(value).strip())
        if not top:
            raise ValueError("write 1 for pictures in 0..1, or 255 for pictures in 0..255")
        return int(top[1])


class RotationSettings(Options):
    """`rotation`: the form that a feature's rotation has, and the one that it gets."""

    source: str = Field(alias="from")
    to: str
    axes: str | None = None
    at: Offset | None = None

    @model_validator(mode="before")
    @classmethod
    def _known_forms(cls, values: Any) -> Any:
        """`euler` with `axes: xyz` is `euler_xyz`. The axes keep their case, which says whether they turn along."""
        if not isinstance(values, dict):
            return values
        forms = {}
        for key in ("source" if "source" in values else "from", "to"):
            text = str(values.get(key, "")).strip()
            euler = re.fullmatch(r"euler[_ :-]?([xyz]{3}|)", text, re.IGNORECASE)
            axes = euler and (euler[1] or str(values.get("axes") or ""))
            if euler and not re.fullmatch(r"(?!.*(.)\1)([xyz]{3}|[XYZ]{3})", axes or ""):
                raise ValueError("Euler angles need their axes: euler_xyz for fixed ones, euler_XYZ for moving ones")
            if not euler and text.lower() not in ROTATIONS:
                raise ValueError(f"`{key}` is {text!r}, which is no form of rotation. {suggest(text, ROTATIONS)}")
            forms[key] = f"euler_{axes}" if euler else text.lower()
        return values | forms


class FeatureSettings(Options):
    """One entry of `features`: the keys that a numeric feature is joined from, and what is done to its values."""

    sources: Texts = Field(default=(), alias="from")
    dtype: NumberType | None = None
    names: Texts | None = None
    scale: Numbers = ()
    offset: Numbers = ()
    rotation: RotationSettings | None = None
    function: str | None = None

    @property
    def by_place(self) -> list[str]:
        """Those of its keys whose meaning depends on the order of the joints."""
        lists = [key for key in ("scale", "offset") if len(set(getattr(self, key))) > 1]
        return lists + [key for key in ("names", "rotation", "function") if getattr(self, key)]

    @field_validator("function")
    @classmethod
    def _module_and_name(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", value):
            raise ValueError(f"write it as module:name, such as my_lab.filters:smooth, not {value!r}")
        return value


class TrimSettings(Options):
    """`trim`: which idle ends of an episode are cut, and how much of them stays."""

    start: bool = True
    end: bool = False
    margin_seconds: float = Field(default=0.2, ge=0, le=3600)


def _for_all(value: object) -> object:
    return value if isinstance(value, dict) else {"*": value}


ForAll = BeforeValidator(_for_all)
Seconds = Annotated[float, Field(ge=-1e9, le=1e9)]


class AlignSettings(Options):
    """`align`: how streams are paired by time. Each option is one value for all streams, or one by key."""

    clocks: Annotated[dict[str, Text], ForAll] = {}
    unit: Annotated[dict[str, Annotated[Literal["s", "ms", "us", "ns"], Lowered]], ForAll] = {}
    time: Annotated[dict[str, Annotated[Literal["log", "header"], Lowered]], ForAll] = {}
    method: Annotated[dict[str, Annotated[Literal["previous", "nearest", "linear"], Lowered]], ForAll] = {}
    max_age: Annotated[dict[str, Annotated[Seconds, Field(gt=0)]], ForAll] = {}
    offsets: dict[str, Seconds] = {}


class RelativeActions(Options):
    """`stats.relative_actions`: how long a policy's chunks are, and the words in the names of its absolute joints."""

    chunk_size: int = Field(gt=0, le=10_000)
    absolute: Texts = ("gripper",)

    @field_validator("absolute")
    @classmethod
    def _in_one_spelling(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({word.lower() for word in words}))


class Modality(Options):
    """`modality`: GR00T's groups of joints, each from its first value to the one after its last."""

    state: dict[str, tuple[Offset, Offset]] = {}
    action: dict[str, tuple[Offset, Offset]] = {}


class StatsSettings(Options):
    """`stats`: which features are measured, and how."""

    features: Texts | None = None
    video_frames_per_episode: int = Field(default=32, gt=0)
    quantiles: Annotated[Literal["merged", "exact", "lerobot"], Lowered] = "merged"
    relative_actions: RelativeActions | None = None

    @field_validator("relative_actions", mode="before")
    @classmethod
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
    crop_params: dict[str, Box] = {}
    resize_size: Size | dict[str, Size | None] | None = DEFAULT_CROP_SIZE
    task: Text | None = None

    @model_validator(mode="after")
    def _boxes_fit_the_mode(self) -> "CropSettings":
        if self.roi_mode == "manual" and not self.crop_params:
            raise ValueError("roi_mode 'manual' needs crop_params: for each camera, [top, left, height, width]")
        if self.roi_mode == "center_square" and self.crop_params:
            raise ValueError("roi_mode 'center_square' derives the boxes. Remove crop_params, or use 'manual'")
        return self


class DatasetSettings(Options):
    """How one dataset is converted, measured and cropped."""

    fps: Rate | None = None
    task: Text | None = None
    tasks: dict[str, Text] = {}
    robot_type: Text | None = None

    split_on: Texts | None = None
    episode_length: int | None = Field(default=None, gt=0)
    exclude: Texts = ()
    only_successful: bool = False
    where: dict[str, Wanted] = {}
    trim: TrimSettings | None = None
    strict: bool = False
    missing_chunks: Annotated[Literal["refuse", "zeros"], Lowered] = "refuse"

    rename: dict[str, Text] = {}
    drop: Texts = ()
    features: dict[str, FeatureSettings] = {}
    kinds: dict[str, GivenKind] = {}
    cameras: dict[str, CameraSettings] = {}
    depth_unit: Unit | None = None
    align: AlignSettings | Literal[False] | None = None
    every_nth: int = Field(default=1, gt=0)
    length_tolerance: int = Field(default=0, ge=0)
    action_from_next_state: bool = False

    codec: Codec = "h264"
    quality: Quality | None = None
    data_files_size_in_mb: float = Field(default=100, gt=0, allow_inf_nan=False)
    video_files_size_in_mb: float = Field(default=200, gt=0, allow_inf_nan=False)
    keep_missing: bool = False
    keep_versions: int | None = Field(default=None, gt=0)

    stats: StatsSettings = Field(default_factory=StatsSettings)
    crop: CropSettings | None = Field(default_factory=CropSettings)
    modality: Modality = Field(default_factory=Modality)

    _inherited: frozenset[tuple[str, ...]] = PrivateAttr(default=frozenset())
    _above: tuple[Any, ...] = PrivateAttr(default=())
    """The layers that outrank every dataset.yaml: `--config` and the flags."""
    _folders: dict[str, "DatasetSettings"] = PrivateAttr(default_factory=dict)
    """The settings for what lies below each subfolder that has a dataset.yaml."""

    _is_member: bool = PrivateAttr(default=False)

    @field_validator("split_on")
    @classmethod
    def _keywords_in_any_case(cls, value: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return value and tuple(one.lower() if one.lower() in ("none", "names") else one for one in value)

    @field_validator("crop", "trim", mode="before")
    @classmethod
    def _switch(cls, value: object) -> object:
        if isinstance(value, bool | str):
            return {"false": None, "no": None, "off": None, "true": {}, "yes": {}, "on": {}}.get(
                str(value).lower(), value
            )
        return value

    @field_validator("align", mode="before")
    @classmethod
    def _by_time_or_by_row(cls, value: object) -> object:
        """Validated here, so that a mistake in it is not reported as a failure to be `false`."""
        switched = cls._switch(value)
        return switched if value is None else False if switched is None else AlignSettings.model_validate(switched)

    def inherited(self, *path: str) -> bool:
        """Whether a value comes from `defaults`, which is written for many datasets and so binds less."""
        return path in self._inherited

    @property
    def is_member(self) -> bool:
        """Whether these are the settings of one member of a merge."""
        return self._is_member

    def is_shared(self, *path: str) -> bool:
        """Whether a value was written for all members of a merge, and so need not apply to this one."""
        return self._is_member and self.inherited(*path)

    def given(self, name: str) -> bool:
        """Whether a setting was written for this very dataset."""
        return name in self.model_fields_set and not self.inherited(name)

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


class MergeSettings(DatasetSettings):
    """One entry of `merges`: its own keys, and the dataset settings for all its members. `merges.py` reads `from`."""

    members: Any = Field(default=None, alias="from")
    cropped: bool = False
    holdout: float = Field(default=0, ge=0, lt=1)
    export: (
        Annotated[Literal["v2.1"], BeforeValidator(lambda value: "v" + str(value).lower().removeprefix("v"))] | None
    ) = None

    @field_validator("holdout", mode="before")
    @classmethod
    def _as_typed(cls, value: object) -> object:
        """Such as 0,1 or 10%."""
        typed = re.fullmatch(r"(\d*[.,]?\d+)\s*(%?)", value.strip()) if isinstance(value, str) else None
        return float(typed[1].replace(",", ".")) / (100 if typed[2] else 1) if typed else value


class LabSettings(Options):
    """robodata.yaml. Dataset settings stay unparsed here, so that one dataset's mistake stops no other."""

    raw: Text = "data/raw"
    output: Text = "data"
    settle_seconds: float = Field(default=30, ge=0, allow_inf_nan=False)
    max_failures: int = Field(default=3, gt=0)
    keep_runs_days: float = Field(default=30, gt=0, le=100_000)
    workers: int | None = Field(default=None, ge=0)
    scheduler: Text | None = None
    storage_options: dict[str, Any] = {}
    defaults: Any = None
    datasets: dict[str, Any] = {}
    merges: dict[str, Any] = {}
