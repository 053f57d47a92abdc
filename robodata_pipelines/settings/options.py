"""A dataset's settings, which `layers` reads from YAML. The docstring under a field is what an editor shows for it."""

import posixpath
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr
from pydantic.functional_validators import BeforeValidator, field_validator, model_validator

from robodata_pipelines.settings.option_types import (
    OFF,
    SWITCH,
    SWITCHES,
    Codec,
    Lowered,
    Options,
    Quality,
    Rate,
    SubtaskForm,
    Text,
    Texts,
    Unit,
    accepts,
    as_list,
    either,
)
from robodata_pipelines.settings.patterns import Patterns
from robodata_pipelines.settings.sections import (
    AlignSettings,
    BestSettings,
    Bounds,
    CameraSettings,
    Conditions,
    CropSettings,
    EpisodeSettings,
    FeatureSettings,
    KeySettings,
    Modality,
    StatsSettings,
    SuccessSettings,
    TrimSettings,
    is_measured,
)

SIZE_CAPS = ("data_files_size_in_mb", "video_files_size_in_mb")
NAMING_FEATURES = ("rename", "drop", "features", "kinds", "action_from_next_state")
"""The dataset settings that can add or remove a feature."""
SHAPING = (*NAMING_FEATURES, "fps", "cameras", "align", "every_nth", "resample", "codec", "quality")
"""Those that shape an episode's parts."""


@dataclass(frozen=True)
class AppliedBy:
    """Marks a dataset setting as that of a step, given as `module.Class` in the package `steps`."""

    step: str
    only_in: str = ""
    """The one operation that always applies it. Otherwise it applies wherever the setting is set."""


def _keywords_in_any_case(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(word.lower() if word.lower() in ("none", "names") else word for word in words)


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
    subtasks_as: Annotated[tuple[SubtaskForm, ...], Field(min_length=1), BeforeValidator(as_list)] = ("index",)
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
    @accepts(lambda schema: either(SWITCH, schema))
    def _switch(cls, value: object) -> object:
        if isinstance(value, bool | str) and (word := str(value).lower()) in SWITCHES:
            return {} if SWITCHES[word] else None
        return value

    @field_validator("align", mode="before")
    @classmethod
    @accepts(lambda schema: either(SWITCH, schema))
    def _by_time_or_by_row(cls, value: object) -> object:
        """Validated here, so that a mistake in it is not reported as a failure to be `false`."""
        switched = cls._switch(value)
        return switched if value is None else False if switched is None else AlignSettings.model_validate(switched)

    @field_validator("episodes", mode="before")
    @classmethod
    @accepts(lambda schema: either(OFF, schema))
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
