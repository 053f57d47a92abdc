"""What the loop is given: an input offers episodes, and each transform turns that offer into another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar, Self

import pyarrow as pa

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.metadata import Info, Stats
from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.dataset.video_writer import DefaultQuality, Encoding
from robodata_pipelines.manifest.preparation import Chains
from robodata_pipelines.manifest.records import (
    TABLE,
    EpisodeRecord,
    Lineage,
    Manifest,
    ManifestRoot,
    Origin,
    Part,
    Reviewed,
)
from robodata_pipelines.manifest.traits import EpisodeSummary
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.mapping.candidates import LEFT_OUT, RULES
from robodata_pipelines.recordings.mapping.sampling import MappingChoices
from robodata_pipelines.recordings.model import Attributes
from robodata_pipelines.remarks import Remark
from robodata_pipelines.settings.decisions import Review
from robodata_pipelines.settings.options import DatasetSettings, RelativeActions, StatsSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers

Block = dict[str, "pa.Array | pa.ChunkedArray | list[Array]"]
"""Some rows: Arrow columns, and lists of pictures for the image columns that are to be encoded."""


@dataclass
class Trace:
    """What reading a part found out, once it has been read to the end."""

    digest: str = ""
    whole_digest: str = ""
    warnings: list[Remark] = field(default_factory=list)


class Content(ABC):
    """Reads one episode's rows and pictures, in a worker. It holds locations and no data, so it pickles cheaply."""

    @abstractmethod
    def digest(self, part: str) -> str:
        """A fingerprint of the source data behind a part. Reading the part leaves the same one in the trace."""

    def whole_digest(self, part: str) -> str:
        """For an episode that is `sampled`: a fingerprint of all the pictures behind a part."""
        return ""

    def cut(self, camera: str, path: Path, trace: Trace) -> "Copy | None":
        """Writes a camera's video from the source's own packets, if that is wanted and can be done."""
        return None

    @abstractmethod
    def rows(self, trace: Trace) -> Iterator[Block]: ...

    @abstractmethod
    def frames(self, camera: str, trace: Trace) -> Iterator[Array]: ...

    @abstractmethod
    def frames_at(self, camera: str, frames: Sequence[int]) -> Iterator[Array]: ...


@dataclass(frozen=True)
class Wrapped(Content):
    """Hands another content on as it is. A transform overrides `rows`, or `picture` for the frames of videos."""

    inner: Content

    def picture(self, camera: str, picture: Array) -> Array:
        return picture

    def digest(self, part: str) -> str:
        return self.inner.digest(part)

    def whole_digest(self, part: str) -> str:
        return self.inner.whole_digest(part)

    def rows(self, trace: Trace) -> Iterator[Block]:
        return self.inner.rows(trace)

    def frames(self, camera: str, trace: Trace) -> Iterator[Array]:
        return (self.picture(camera, one) for one in self.inner.frames(camera, trace))

    def frames_at(self, camera: str, frames: Sequence[int]) -> Iterator[Array]:
        return (self.picture(camera, one) for one in self.inner.frames_at(camera, frames))


@dataclass(frozen=True)
class SourceFile:
    """A file of the input that goes into the output as it is. `signature` changes whenever it may have."""

    location: Location
    signature: str
    checksum: str = ""
    """If its own manifest gives it."""


@dataclass(frozen=True, slots=True)
class Copy:
    """An episode's video that is copied: its file, and when it starts and stops there. See `Part` for the rest."""

    file: SourceFile
    start: float
    stop: float
    margins: tuple[int, int] = (0, 0)
    summary: PictureSummary | None = None
    header: str = ""
    """Only if the file holds this episode alone. Such files are joined."""
    size: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Episode:
    """An episode that is offered. Its parts are its table and a video for each camera: made, or copied."""

    source: str
    recording: str
    signature: str
    length: int
    tasks: tuple[tuple[str, int], ...]
    attributes: Attributes
    content: Content
    features: dict[str, Feature]
    recipes: dict[str, str]
    """For each part that is made. No two are equal, since the cache finds a part by its recipe."""
    encodings: dict[str, Encoding]
    copies: dict[str, Copy] = field(default_factory=dict)
    sampled: bool = False
    absent_chunks: tuple[str, ...] = ()
    reading: str = ""
    lineage: Lineage = field(default_factory=Lineage)
    traits: EpisodeSummary | None = None
    """If its source knows them, and its numbers stay as they are there."""
    seconds: float = 0
    """The time that reading all of it is allowed."""

    def pixels(self, parts: Iterable[str]) -> int:
        """How many the videos among these parts hold."""
        videos = (self.encodings[part] for part in parts if part != TABLE)
        return self.length * sum(video.height * video.width for video in videos)

    def record(self, parts: dict[str, Part], warnings: Iterable[Remark]) -> EpisodeRecord:
        if self.traits and TABLE in parts:
            parts = parts | {TABLE: replace(parts[TABLE], traits=self.traits)}
        known = self.source, self.recording, self.signature, self.length, self.tasks
        return EpisodeRecord(
            *known,
            parts,
            False,
            tuple(warnings),
            self.absent_chunks,
            self.attributes,
            reading=self.reading,
            lineage=self.lineage,
        )


@dataclass(frozen=True)
class Extras:
    """What a dataset holds beside its episodes, and hands on to the output."""

    files: dict[str, SourceFile] = field(default_factory=dict)
    json_files: dict[str, Any] = field(default_factory=dict)
    stats: Stats = field(default_factory=dict)
    splits: object = None
    episode_columns: pa.Table | None = None
    indices: dict[str, int] = field(default_factory=dict)
    """For every episode of that dataset, by name: its row in `episode_columns`, and its number in `splits`."""


@dataclass(frozen=True, kw_only=True)
class Offer:
    """The episodes that are ready, what they have in common, and what the input says of the others."""

    settings: DatasetSettings
    """As they were applied. The manifest records them."""
    state: str = ""
    info: Info = field(default_factory=lambda: Info(Fraction(1), {}))
    episodes: Sequence[Episode] = ()
    remarks: Sequence[Remark] = ()
    excluded: Mapping[str, str] = field(default_factory=dict)
    """The sources that the settings leave out, with their signatures."""
    left_out: Collection[str] = ()
    """As the manifest has it."""
    review: Review = field(default_factory=Review)
    reviewed: Reviewed = field(default_factory=Reviewed)
    """The decisions, which also hold for published episodes that are not offered; and what they have changed."""
    originals: Mapping[str, str] = field(default_factory=dict)
    """For the episodes of a dataset that robodata made: the names of their recordings."""
    used: Set[tuple[str, str]] = frozenset()
    """The entries of the settings that applied to something, and the attributes that the episodes have."""
    busy: Collection[str] = ()
    unread: Collection[str] = ()
    """Recordings that are still being written; and recordings or folders that could not be looked into."""
    is_ordered: bool = False
    """Whether the output follows this order. If not, published episodes keep their places."""
    is_numbered: bool = False
    """Whether an episode's name is its place in the source, and so passes to another when one is removed."""
    tasks: Sequence[str] = ()
    """Tasks that keep their numbers."""
    schema: str = ""
    decisions: MappingChoices = field(default_factory=dict)
    default_quality: DefaultQuality = field(default_factory=DefaultQuality)
    labels: Sequence[str] = ()
    sources: dict[str, list[str]] = field(default_factory=dict)
    keys: Set[str] = frozenset()
    """The source keys of each feature; and every key that was found, used or not."""
    joints: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The names that the source gives each feature's values, before any setting renames them."""
    elsewhere: Set[str] = frozenset()
    """The episodes on the other side of a holdout, each as its lineage's `take`. None of them is kept on this one."""
    spare: Mapping[str, str] = field(default_factory=dict)
    """By source key: the features that no policy needs."""
    former_recipes: Mapping[str, str | Remark] = field(default_factory=dict)
    """Recipes of older releases. Each has the one that stands for the same part today, or why that part is wrong."""
    extras: Extras = field(default_factory=Extras)
    relative_actions: RelativeActions | None = None
    relative_from: str = ""
    """As the manifest has them. An input gives those of its source, and the loop settles them."""
    chains: Chains = field(default_factory=dict)
    """What has been done to the features since they were recorded."""

    @property
    def stats(self) -> StatsSettings:
        return self.settings.stats.model_copy(update={"relative_actions": self.relative_actions})


@dataclass(frozen=True)
class Precedent:
    """What earlier builds have settled, and an input has to follow. `cache` holds notes to save time."""

    schema: str = ""
    decisions: MappingChoices = field(default_factory=dict)
    default_quality: DefaultQuality = field(default_factory=DefaultQuality)
    cache: Location | None = None
    force: bool = False
    has_dropped: bool = False
    """Whether a review had dropped episodes, which are then to be known again."""
    of_format_1: Collection[str] = ()
    """The published recordings, while the manifest is still of that format."""

    @classmethod
    def of(cls, root: ManifestRoot | None, cache: Location | None = None, force: bool = False) -> Self:
        quality = root.default_quality if root and not force else DefaultQuality()
        decisions = root.decisions if root else {}
        renewed = (RULES, LEFT_OUT) if force else ()
        kept = {question: answer for question, answer in decisions.items() if not question.startswith(renewed)}
        old = {one.recording for one in root.episodes} if isinstance(root, Manifest) and root.format == 1 else ()
        return cls(root.schema if root else "", kept, quality, cache, force, bool(root and root.reviewed.dropped), old)


@dataclass
class Input(ABC):
    """Where a build's episodes come from. `name` becomes the repo id, and the task where no other is known."""

    location: Location
    name: str
    settings: DatasetSettings
    is_fixed: ClassVar[bool] = False
    """Whether it makes the same offer whatever the precedent."""

    def __str__(self) -> str:
        return str(self.location)

    @property
    def locations(self) -> list[Location]:
        """All that it reads."""
        return [self.location]

    def origins(self, output: Location, state: str) -> list[Origin]:
        return [Origin(self.location.seen_from(output), state)]

    @abstractmethod
    def offer(self, precedent: Precedent, workers: Workers) -> Offer: ...

    def mark(self) -> str:
        """A fingerprint of the settings and of the statistics of every file that it may read. Empty if it has none."""
        return ""

    @property
    def is_all_marked(self) -> bool:
        """After an offer: whether that has read nothing that the mark leaves out."""
        return False

    def reopen(self) -> bool:
        """If the source has published another version since it was opened, turns to that one, and says so."""
        return False

    def vouch(self, episodes: Sequence[Episode], workers: Workers) -> None:  # noqa: B027
        """Raises if it can tell that the files behind these episodes are damaged."""

    def changed(self, episodes: Sequence[Episode], workers: Workers) -> dict[str, bool]:
        """Those whose sources are no longer as offered: True if that is certain, False if only a digest can tell."""
        return {}


Transform = Callable[[Offer], Offer]
