"""What a survey of recordings finds, in terms that do not depend on the container or the layout."""

import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.row_map import RowMap, Steps
from robodata_pipelines.remarks import Remark

Streams = Sequence["Stream"]
StreamForm = Literal["array", "encoded", "text", "video"]
TopicRole = Literal["", "camera", "joint state", "joint command", "sensor", "command", "other", "other command"]
"""What a stream of a bag is, by its message's type and its topic's name. The last two are of unusual types."""
Attributes = dict[str, bool | int | float | str]
"""What is noted of an episode as a whole, such as who recorded it."""


@dataclass(frozen=True, slots=True)
class Omission:
    """Why an array becomes no feature."""

    reason: str
    is_expected: bool = False
    """Whether it goes without saying, so that a build gives no notice."""


DROPPED = Omission("`drop` names it", is_expected=True)
NOT_PER_STEP = Omission("it has no row for each step")


@dataclass(frozen=True, slots=True)
class Timing:
    """How a stream ticks, and how old its samples are in the rows. `offset_ms` is how late it begins."""

    rate_hz: float
    jitter_ms: float
    longest_gap_ms: float
    offset_ms: float
    mean_age_ms: float = 0
    max_age_ms: float = 0
    repeated: int = 0
    skipped: int = 0
    """Both count pictures, and are 0 for any other stream."""


@dataclass(frozen=True, slots=True)
class Initial:
    """What a stream holds before its first sample: these `values`, or those at some `places` of a paired stream."""

    values: tuple[bool | float | str, ...] = ()
    stream: "Stream | None" = None
    places: tuple[int, ...] = ()
    first_rows: tuple[int, ...] = ()
    """If its joints begin at different times: the first stored row of each."""


@dataclass(frozen=True, slots=True)
class Stream:
    """One array's rows in one episode."""

    key: str
    """Its name within the episode, which settings refer to."""
    file: str
    path: str
    rows: int
    shape: tuple[int, ...]
    """Of one row; for encoded pictures and video, once decoded."""
    dtype: str
    form: StreamForm = "array"
    start: int = 0
    member: str = ""
    """The field, if the array holds records."""
    chunk_bytes: int = 0
    unwritten: bool = False
    """HDF5: part of it was never stored, and reads as the fill value."""
    lacks_chunks: bool = False
    """Zarr: the same, or else those chunks hold only zeros, which zarr does not store."""
    has_no_chunk: bool = False
    """Zarr: nothing at all is stored of its array."""
    names: tuple[str, ...] = ()
    unit: str = ""
    frame_stamps: tuple[int, ...] = ()
    """For video: the presentation time of the frame that belongs to each row."""
    seconds: float = 0
    """For a video of a LeRobot dataset: the time of the first row in its file."""
    is_embedded: bool = False
    """For video: whether it lies as bytes in the array at `path`."""
    role: TopicRole = ""
    alias: str = ""
    """For a camera in a bag: its topic without the words that all such topics have."""
    is_by_name: bool = False
    """Whether its messages name their joints, so that the order of its values may change with each."""
    is_by_joint: bool = False
    """Whether a message may name only some of them."""
    is_bgr: bool = False
    """Whether blue comes first, unless `color_order` says otherwise."""
    is_unlike_state: bool = False
    """For a gripper's commands: whether its state goes elsewhere, as it does in another unit."""
    twin_of: str = ""
    """The key of a stream that shows the same camera, and is preferred."""
    timing: Timing | None = None
    row_map: RowMap | None = None
    quaternions: tuple[int, ...] = ()
    initial: Initial | None = None
    samples: int = 0
    """These five are set once it is paired by time. `rows` then counts the episode's, and `samples` its own."""
    fault: str = ""
    """Why no feature can be made of it. That costs its episode only if one is to be."""
    order: tuple[int, ...] = ()
    """If its `names` were put in the dataset's order: the stored place of each."""

    @property
    def short_key(self) -> str:
        return self.alias or self.key

    @property
    def is_sparse(self) -> bool:
        """Whether it is paired by time, and is sent only now and then."""
        return self.timing is not None and (self.samples <= 5 or self.timing.rate_hz < 4)

    @property
    def as_recorded(self) -> "Stream":
        """With its own rows, if it is paired."""
        return replace(self, rows=self.samples, row_map=None, initial=None) if self.row_map else self

    def taken(self, steps: Steps) -> Array:
        """The recorded rows at these steps of its episode."""
        return self.row_map.rows[np.array(steps, np.int64)] if self.row_map else np.array(steps, np.int64)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def bytes_to_reach(self, row: int) -> int:
        """How much has to be decoded for one row."""
        return max(self.chunk_bytes, self.row_bytes * (1 + row * (self.form == "video")))


@dataclass(frozen=True)
class Video:
    """A camera of a recording that holds one episode."""

    camera: str
    path: str
    time_files: tuple[str, ...]
    length: int = 0
    """How many frames its table says that it has, if it says."""
    lacks_rows: bool = False
    """Whether its table skips a step, so that one frame more than there are rows need not be the last."""

    @property
    def files(self) -> tuple[str, ...]:
        return self.path, *self.time_files

    @property
    def key(self) -> str:
        return f"videos/{self.camera if self.camera[0].isalpha() else f'camera_{self.camera}'}"


@dataclass(frozen=True, slots=True)
class Convention:
    """What is known of a public dataset's keys, though its files do not say. The settings outrank it."""

    name: str = ""
    fps: int = 0
    """Only for messages, and to check the `fps` that is given: a rate is never guessed."""
    state: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    bgr: tuple[str, ...] = ()
    success: tuple[str, str] | None = None
    """An attribute, and the text that it holds if the episode succeeded."""
    tasks: tuple[str, ...] = ()
    """The first of these that is not empty gives the task."""
    embeddings: tuple[str, ...] = ()
    turn: tuple[str, float] | None = None
    """If `action` is a step's move, its turn and a gripper: the turn's form, and the radians that 1 stands for."""


NO_CONVENTION = Convention()


@dataclass(frozen=True, slots=True)
class Facts:
    """What attributes and sidecars say of an episode."""

    fps: str = ""
    tasks: tuple[tuple[str, int], ...] = ()
    """Each task text, and the row from which it holds."""
    success: bool | None = None
    robot_type: str = ""
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Names of dimensions, for 'joint', 'state' or 'action' arrays."""
    depth_unit: str = ""
    simulated: bool = False
    remarks: tuple[Remark, ...] = ()
    attributes: Attributes = field(default_factory=dict)
    task_from: str = ""
    """Where its task was found, in words."""
    clock: tuple[str, float] | None = None
    """The key of a recorded clock, and its usual step in its own unit."""
    paired_span: tuple[float, float] | None = None
    """If it is paired by time: how many seconds after its start the first row lies, and how many it lasts."""
    convention: Convention = NO_CONVENTION
    relative: dict[str, tuple[str, tuple[str, ...]]] = field(default_factory=dict)
    """For a key that `relative_to` has made: that setting, and the `Parts` of its values."""
    deltas: tuple[str, ...] = ()
    """The keys that a dataset declares as each step's change."""


@dataclass(frozen=True, slots=True)
class RawEpisode:
    """One episode as it is stored. `problem` says why it cannot be used, if it cannot."""

    recording: str
    label: str
    """Its group or number in the recording; empty if it is the whole file."""
    layout: str
    streams: tuple[Stream, ...]
    signature: str
    """From file statistics: it changes whenever the content may have."""
    facts: Facts = Facts()
    left_out: dict[str, Omission] = field(default_factory=dict)
    problem: str = ""
    is_unsound: bool = False
    """Whether the `problem` lies in what was recorded, and not in reading it."""
    names: tuple[str, ...] | None = None
    """What settings may call it beside its source, if that does not follow from its file and label."""
    reading: str = ""
    """A fingerprint of whatever else decides what its files are read as, such as a zarr array's metadata."""
    identity: str = ""
    original: str = ""
    """As an `EpisodeRecord` has them, for an episode of one of our datasets. Pairing needs the identity first, too."""

    @property
    def source(self) -> str:
        return f"{self.recording}:{self.label}" if self.label else self.recording

    @property
    def aliases(self) -> set[str]:
        """The names by which settings may refer to it."""
        if self.names is not None:
            return {self.source, *self.names}
        file = posixpath.basename(self.recording)
        name = posixpath.basename(self.label) or posixpath.splitext(file)[0]
        number = name[len(name.rstrip("0123456789")) :]
        stems = (posixpath.splitext(path)[0] for path in (self.recording, file))
        names = {self.source, self.recording, file, *stems, self.label, name, number}
        return (names | {number and str(int(number))}) - {""}


@dataclass(frozen=True, slots=True)
class Contents:
    """All that is in one recording."""

    episodes: tuple[RawEpisode, ...] = ()
    left_out: dict[str, Omission] = field(default_factory=dict)
    notices: tuple[Remark, ...] = ()
    problem: str = ""
    linked_files: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()
    """Settings that would use its likely pedal, instruction or result, as lines of YAML."""
    is_held_open: bool = False
    """Whether its recorder has marked it as open for writing."""
    is_unfinished: bool = False
    """Whether the `problem` is that it was not closed, as is the case while it is recorded."""
    was_interrupted: bool = False
    """Whether the `problem` is that its worker died or ran out of time."""


class NotARecordingError(BadEpisodeError):
    """A file whose ending does not promise a recording, such as any .zip, holds none."""


class UnsoundError(BadEpisodeError):
    """An episode can be read, but its data shows that it would come out wrong."""


class ChecksumError(BadEpisodeError):
    """An episode is damaged as a whole, whichever of its arrays was asked for."""


class HeldOpenError(BadEpisodeError):
    """A file says that its recorder still has it open, so what is in it may not be whole."""


class UnfinishedError(BadEpisodeError):
    """A file lacks its end. It is still being written, or its recorder died."""
