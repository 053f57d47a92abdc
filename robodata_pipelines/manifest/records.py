"""What a manifest holds. Users store these, so a change to a field needs a new FORMAT and a migration."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter

from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.dataset.video_writer import DefaultQuality
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.traits import EpisodeSummary
from robodata_pipelines.recordings.identity import take_of
from robodata_pipelines.recordings.mapping.sampling import MappingChoices
from robodata_pipelines.recordings.model import Attributes
from robodata_pipelines.remarks import Level, Remark, concerned
from robodata_pipelines.settings.layers import restored
from robodata_pipelines.settings.options import DatasetSettings, RelativeActions

Stored = TypeVar("Stored")
FORMAT = 2
TABLE = "/table"
"""The name of the part that holds an episode's rows. No feature has a slash in its name."""
BY_INDEX = re.compile(r"(episode )?\d+(:\d+)?")
"""The name of an episode of a LeRobot dataset."""
COPIED = "copied"
"""The recipe of a video that was taken from another dataset without encoding."""


@dataclass(frozen=True, slots=True)
class Part:
    """An episode's rows, or one camera's video of it."""

    id: str
    """The checksum of the piece that it was made as."""
    recipe: str
    """What shaped it: see `recipes`."""
    digest: str
    """Of the source data that it was made from."""
    file: str
    start: int
    size: int
    header: str = ""
    pictures: dict[str, PictureSummary] = field(default_factory=dict)
    """By feature for pictures in a table, and under '' for a video."""
    span: tuple[float, float] | None = None
    """For a copied video: when it starts and stops in its file, in seconds."""
    margins: tuple[int, int] = (0, 0)
    """For a copied video: the episode's unused frames before and after the span. A cut takes them along."""
    whole_digest: str = ""
    """Of all its source's pictures, where `digest` covers only a sample."""
    traits: EpisodeSummary | None = None
    """For a table that is published."""

    @property
    def is_piece(self) -> bool:
        """Whether it was made, but is not published yet."""
        return "/" not in self.file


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

    @property
    def take(self) -> str:
        return take_of(self.identity)


@dataclass(frozen=True, slots=True)
class EpisodeRecord:
    """One episode: where it came from, and its parts by name."""

    source: str
    recording: str
    signature: str
    length: int
    tasks: tuple[tuple[str, int], ...]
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
    lineage: Lineage = field(default_factory=Lineage)

    @property
    def original(self) -> str:
        """The name of its recording, however many builds ago. Empty if it only ever had a number."""
        name = self.source if self.lineage.member else self.lineage.original or self.source
        return "" if BY_INDEX.fullmatch(name) else name

    @property
    def identity(self) -> str:
        """Of its content as it was recorded."""
        traits = self.parts[TABLE].traits
        return self.lineage.identity or (traits.identity if traits else "")


@dataclass(frozen=True, slots=True)
class Dropped:
    """An episode that a review has dropped, as far as the review page needs it to offer it again."""

    source: str
    identity: str
    length: int
    task: str
    attributes: Attributes = field(default_factory=dict)


@dataclass(frozen=True)
class Reviewed:
    """What reviews have changed, here or in a build before. `corrected` are the sources that got another task."""

    dropped: tuple[Dropped, ...] = ()
    corrected: tuple[str, ...] = ()

    def __add__(self, other: Self) -> Self:
        return type(self)(self.dropped + other.dropped, self.corrected + other.corrected)

    def below(self, member: str) -> Self:
        dropped = tuple(replace(one, source=f"{member}/{one.source}") for one in self.dropped)
        return type(self)(dropped, tuple(f"{member}/{one}" for one in self.corrected))


@dataclass(frozen=True, slots=True)
class FileRecord:
    """One published file, as it was written."""

    size: int
    stamp: str
    checksum: str
    content: str = ""
    """Equal in two versions when one can take the file over from the other."""


@dataclass(frozen=True)
class Origin:
    """What an output was made from: its URL or its path from the output, and a fingerprint of its state then."""

    place: str
    state: str
    member: str = ""
    """Its name in a merge."""
    home: str = ""
    """For a lab's dataset in a merge: where it is converted to. Its crop counts as the same source."""


@dataclass(frozen=True)
class BuildInputs:
    """What one step of a lab's pipeline was done on. The step is stale when the source or the settings differ."""

    source: str
    """The signature of the recordings' listing, or the version of the dataset that was read."""
    settings: dict[str, str]
    """A fingerprint of each setting in the settings files that the step depends on."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """The Launchpad's options, which lay over those."""
    entry: str = ""
    """The name in the raw root."""
    quiet: str = ""
    """A fingerprint of the files that had settled."""
    may_grow: bool = False
    """Whether a recording holds several episodes, and so has finished ones while it is written."""
    waiting: tuple[str, ...] = ()
    is_settling: bool = False
    """Whether time alone can make one of the `waiting` episodes ready."""
    set_aside: tuple[Remark, ...] = ()
    has_holdout: bool = False
    is_handed_on: bool = False
    """Whether an older release or a command has made the version, so that Dagster's history is not held to it."""

    @property
    def mark(self) -> str:
        return fingerprint(self.source, self.settings, self.overrides)[:16]

    def with_outcome(self, remarks: Sequence[Remark]) -> Self:
        waiting = concerned(remarks, Level.WAITING)
        # Closing a file changes it, which a listing shows. Until then, another build would find the same.
        held = {source for one in remarks if one.kind == "held_open" for source in one.episodes}
        set_aside = tuple(one for one in remarks if one.level == Level.SET_ASIDE)
        return replace(self, waiting=tuple(waiting), is_settling=bool({*waiting} - held), set_aside=set_aside)


@dataclass(frozen=True, kw_only=True)
class ManifestRoot:
    """All of a manifest but its episodes. `format` is the one in which it was stored."""

    format: int = FORMAT
    tool: str
    operation: str
    version: str
    time: float = 0
    """When it was published, in seconds since 1970; 0 if that is not known."""
    origins: list[Origin]
    settings: dict[str, Any]
    inherited: list[tuple[str, ...]] | None
    """The settings that came from `defaults`; None if that is not known."""
    folders: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The settings below each subfolder that has a dataset.yaml."""
    stats_options: dict[str, Any]
    """Those behind stats.json, which `robodata stats` may have changed since the build.

    An option is absent if the features were not all measured with the same value of it.
    """
    relative_actions: RelativeActions | None = None
    relative_from: str = ""
    """What the action's statistics are of, and who chose that: `settings`, `command` or `source`."""
    features: str
    schema: str
    decisions: MappingChoices
    default_quality: DefaultQuality
    labels: list[str]
    """The image features whose values are classes."""
    sources: dict[str, list[str]] = field(default_factory=dict)
    """The source keys of each feature."""
    functions: dict[str, str] = field(default_factory=dict)
    """The digest of each `function` that the settings name."""
    left_out: list[str] = field(default_factory=list)
    """The episodes that settings have left out, here or in a build before, by their original sources."""
    reviewed: Reviewed = Reviewed()
    bases: dict[str, BuildInputs] = field(default_factory=dict)
    """By step of a lab's pipeline. A build by command hands them on as they are."""
    episode_lists: list[str] = field(default_factory=list)
    files: dict[str, FileRecord]

    @cached_property
    def made_with(self) -> DatasetSettings:
        settings = restored(self.settings, self.inherited)
        settings._folders = {folder: restored(values, self.inherited) for folder, values in self.folders.items()}
        return settings


@dataclass(frozen=True, kw_only=True)
class Manifest(ManifestRoot):
    """Where each episode of an output came from, how it was made, where it lies, and each file's checksum."""

    episodes: list[EpisodeRecord]
    listed: dict[str, list[EpisodeRecord]] = field(default_factory=dict, compare=False, repr=False)
    """What each of the `episode_lists` held when it was read."""


@cache
def adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def dump(value: object, kind: Any = None) -> bytes:
    kind = kind or type(value)
    return adapter(kind).dump_json(value)


def load(content: bytes | None, kind: type[Stored]) -> Stored | None:
    """None for content that is absent or damaged."""
    try:
        value: Stored = adapter(kind).validate_json(content or b"")  # type: ignore[arg-type]
    except ValueError:
        return None
    return value
