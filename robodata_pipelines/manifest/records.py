"""What a manifest holds of each episode. Users store these, so a change to a field needs a new FORMAT."""

import base64
import binascii
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.model import Attributes
from robodata_pipelines.recordings.row_map import Steps
from robodata_pipelines.remarks import Remark
from robodata_pipelines.settings.labels import NO_LABELS, Labels

TABLE = "/table"
"""The name of the part that holds an episode's rows. No feature has a slash in its name."""
BY_INDEX = re.compile(r"(episode )?\d+(:\d+)?( \(piece \d+\))?")
"""The name of an episode of a LeRobot dataset."""
COPIED = "copied"
"""The recipe of a video that was taken from another dataset without encoding."""
PROFILE = ("low", "high", "mean", "std", "gap", "gap_frame")
"""Of each joint of the action. `gap` is the furthest that the state stays from it, and `gap_frame` is when."""
FILLED = "filled"
"""The kind of anomaly that is no fault: a merge has filled in that feature, or that dimension of it."""
TaskRuns = tuple[tuple[str, int], ...]
"""Each task text, and how many frames in a row have it."""
SLACK_SECONDS = 0.001
"""A review gives the time of a frame to a millisecond."""


@dataclass(frozen=True, slots=True)
class Anomaly:
    """Something that may be wrong in one feature of an episode."""

    kind: str
    feature: str
    detail: str = ""
    frame: int | None = None
    dimension: int | None = None


@dataclass(frozen=True, slots=True)
class EpisodeSummary:
    """What is worked out once from an episode's rows. `identity` is of these very rows, and `digest` of all numbers."""

    identity: str
    digest: str
    anomalies: tuple[Anomaly, ...] = ()
    profile: str = ""


def pack_profile(profile: Array) -> str:
    return base64.b64encode(profile.astype("<f4").tobytes()).decode()


def unpack_profiles(packed: Sequence[str]) -> Array:
    """As (episode, entry of PROFILE, joint)."""
    values = np.frombuffer(b"".join(map(binascii.a2b_base64, packed)), "<f4")
    return values.reshape(len(packed), len(PROFILE), -1)


@dataclass(frozen=True, slots=True)
class Part:
    """An episode's rows, or one camera's video of it."""

    id: str
    """The checksum of the file that it was first written as."""
    recipe: str
    """What shaped it: see `recipes`."""
    digest: str
    """Of the source data that it was made from. Empty for a copy of another writer's video."""
    file: str
    start: int = 0
    size: int = 0
    header: str = ""
    """Videos with the same one can share a file. A copied video without one stays in its own."""
    pictures: dict[str, PictureSummary] = field(default_factory=dict)
    """By feature for pictures in a table, and under '' for a video."""
    span: tuple[float, float] | None = None
    """For a copied video: when it starts and stops in its file, in seconds."""
    margins: tuple[int, int] = (0, 0)
    """For a copied video: the episode's unused frames before and after the span. A cut takes them along."""
    summary: EpisodeSummary | None = None
    """For a table that is published."""

    @property
    def is_staged(self) -> bool:
        """Whether it was made, but is not published yet."""
        return "/" not in self.file

    @property
    def packs_with(self) -> str:
        """Equal for parts that can share a file. Empty if nothing can be added to its file."""
        return f"made {self.header}" if self.recipe != COPIED else self.header and f"{COPIED} {self.header}"


@dataclass(frozen=True, slots=True)
class Timeline:
    """Frame i lies `start + i * step` seconds into the episode as it was recorded, which lasts `seconds`."""

    start: float
    step: float
    seconds: float

    @classmethod
    def plain(cls, length: int, trimmed: tuple[int, int], fps: float) -> Self:
        """For an episode that has none stored."""
        return cls(trimmed[0] / fps, 1 / fps, (length + sum(trimmed)) / fps)

    def of(self, frames: Steps) -> "Timeline":
        """For an episode of only these frames."""
        return Timeline(round(self.start + frames.start * self.step, 9), self.step * frames.step, self.seconds)

    def frame(self, seconds: float, length: int) -> int:
        """The first at or after that time; or the `length`, if there is none."""
        slack = min(SLACK_SECONDS, self.step / 2)
        return min(max(0, math.ceil((seconds - slack - self.start) / self.step)), length)


@dataclass(frozen=True, slots=True)
class Lineage:
    """What is known of an episode's past. Each build hands it on to the next."""

    identity: str = ""
    """A fingerprint of its action and state as they were recorded. Empty if its rows here are still those."""
    original: str = ""
    """Its source in the build before, where that was robodata's too."""
    member: str = ""
    """In a merge: the member that it came from."""
    trimmed: tuple[int, int] = (0, 0)
    """How many frames this build's `trim` has cut from its start and from its end."""
    timeline: Timeline | None = None
    """None if an older release has made the episode."""
    labels: Labels = NO_LABELS
    """Those of the reviews that it follows, here or in a build before."""


def recorded_name(source: str, original: str, member: str) -> str:
    """The name of an episode's recording, however many builds ago. Empty if it only ever had a number."""
    name = source if member else original or source
    return "" if BY_INDEX.fullmatch(name) else name


@dataclass(frozen=True, slots=True)
class EpisodeRecord:
    """One episode: where it came from, and its parts by name."""

    source: str
    recording: str
    signature: str
    length: int
    tasks: TaskRuns
    parts: dict[str, Part]
    missing: bool = False
    """Its source is gone, and `keep_missing` keeps it."""
    warnings: tuple[Remark, ...] = ()
    absent_chunks: tuple[str, ...] = ()
    """The keys that were read as zeros in part, because zarr chunks were not stored."""
    attributes: Attributes = field(default_factory=dict)
    is_detached: bool = False
    """It is kept from another source, or from a subfolder whose settings are gone. So it keeps its task."""
    reading: str = ""
    """With the signature, it covers all that the parts were made from."""
    lineage: Lineage = Lineage()
    own_columns: str = ""
    """A fingerprint of what its source's writer had added to its row of meta/episodes."""
    may_be_misread: bool = False
    """A release with known faults in reading made it, and it has not been compared with its source since."""

    @property
    def original(self) -> str:
        return recorded_name(self.source, self.lineage.original, self.lineage.member)

    @property
    def identity(self) -> str:
        summary = self.parts[TABLE].summary
        return self.lineage.identity or (summary.identity if summary else "")

    def timeline(self, fps: float) -> Timeline:
        return self.lineage.timeline or Timeline.plain(self.length, self.lineage.trimmed, fps)

    @property
    def content(self) -> str:
        """A fingerprint of all that a trainer reads of it."""
        return fingerprint({name: part.id for name, part in self.parts.items()}, self.tasks, self.own_columns)[:16]

    @property
    def pictures(self) -> dict[str, PictureSummary]:
        """By camera."""
        return {key or name: summary for name, part in self.parts.items() for key, summary in part.pictures.items()}

    def with_part(self, name: str, part: Part) -> Self:
        return self if self.parts[name] == part else replace(self, parts=self.parts | {name: part})


@dataclass(frozen=True, slots=True)
class Dropped:
    """An episode that a review keeps out, as far as the review page needs it to offer it again."""

    source: str
    identity: str
    length: int
    task: str
    attributes: Attributes = field(default_factory=dict)
    rating: int = 0


@dataclass(frozen=True)
class Reviewed:
    """What reviews have changed, here or in a build before. `corrected` are the sources that got another task."""

    dropped: tuple[Dropped, ...] = ()
    corrected: tuple[str, ...] = ()
    unwanted: tuple[Dropped, ...] = ()
    """Those that `where` leaves out by their rating, or for lack of one."""

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.dropped + other.dropped, self.corrected + other.corrected, self.unwanted + other.unwanted
        )

    def below(self, member: str) -> Self:
        dropped, unwanted = (
            tuple(replace(episode, source=f"{member}/{episode.source}") for episode in episodes)
            for episodes in (self.dropped, self.unwanted)
        )
        return type(self)(dropped, tuple(f"{member}/{source}" for source in self.corrected), unwanted)
