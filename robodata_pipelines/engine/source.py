"""What the engine asks of a source: a short entry for each episode, and then the episodes that have changed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from enum import StrEnum
from fractions import Fraction
from typing import Any, NamedTuple, Self

from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.earlier import EarlierBuilds
from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.extras import Extras
from robodata_pipelines.manifest.preprocessing import Preprocessing
from robodata_pipelines.manifest.records import Reviewed, TaskRuns, Timeline
from robodata_pipelines.manifest.root import ManifestRoot, Origin, PublishedSchema
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.recordings.model import Attributes
from robodata_pipelines.remarks import Remark
from robodata_pipelines.settings.decisions import Review
from robodata_pipelines.settings.labels import NO_LABELS, Labels
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import RelativeActions, StatsSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers


class State(StrEnum):
    """Of an episode in its source. One that the source does not list at all is gone."""

    READY = "ready"
    WAITING = "waiting"
    UNREADABLE = "unreadable"
    EXCLUDED = "excluded"
    OTHER_SIDE = "on the other side of the holdout"


class ListedEpisode(NamedTuple):
    """An episode in short. One that is waiting or unreadable may stand for a whole recording or folder."""

    source: str
    state: State
    recording: str = ""
    signature: str = ""
    """An unreadable one has it only if the fault lies in what was recorded."""
    key: str = ""
    """A fingerprint of all that opening it would give, but for its tasks."""
    length: int = 0
    tasks: TaskRuns = ()
    task_from: str = ""
    identity: str = ""
    original: str = ""
    trimmed: tuple[int, int] = (0, 0)
    attributes: Attributes = {}  # noqa: RUF012 (nothing changes it)
    mapped_identity: str = ""
    """What its identity would be, were that taken from its mapped rows. Empty where it comes from a manifest."""
    paired_since: float | None = None
    """If it is paired by time: when its recording was last written. 0 if rows were filled with initial values."""
    timeline: Timeline | None = None
    """None while the rate is unknown."""
    labels: Labels = NO_LABELS


@dataclass(frozen=True, kw_only=True)
class SourceEpisodes:
    """A source as it is now: its episodes in order, and what they have in common."""

    settings: DatasetSettings
    """As they were applied. The manifest records them."""
    state: str = ""
    info: Info = field(default_factory=lambda: Info(Fraction(1), {}))
    schema: PublishedSchema = field(default_factory=PublishedSchema)
    episodes: Sequence[ListedEpisode] = ()
    open: Callable[[Sequence[str]], list[Episode]] = lambda sources: []
    """Takes the sources of episodes that are ready."""
    examples: Sequence[Episode] = ()
    """One for each set of recipes. There is none if no episode fits the settings."""
    remarks: Sequence[Remark] = ()
    left_out: Sequence[str] = ()
    """As the manifest has it."""
    review: Review = field(default_factory=Review)
    reviewed: Reviewed = field(default_factory=Reviewed)
    """The decisions, which also hold for published episodes that are gone; and what they have changed."""
    relabel: Callable[[Episode], Episode] = lambda episode: episode
    """For a published episode that stays without its source: gives its rows the labels in its lineage."""
    identities: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Both as the manifest has them."""
    copies: Sequence[ListedEpisode] = ()
    """In a merge: the episodes that are left out because another member holds the same."""
    stand_ins: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """By the source and the identity of a published episode: the other source that gives the same episode now."""
    unwanted: Set[str] = frozenset()
    """The published episodes without a source that the settings leave out for what their rows show."""
    mistakes: Mapping[str, str] = field(default_factory=dict)
    """By entry of the settings or of a review: why it is taken for a typing mistake."""
    is_ordered: bool = False
    """Whether the output follows this order. If not, published episodes keep their places."""
    is_numbered: bool = False
    """Whether an episode's name is its place in the source, and so passes to another when one is removed."""
    holdout: float = 0
    is_held_out: bool = False
    is_side: bool = False
    """These three as the manifest has them."""
    times_taken: Callable[[str, str], int | None] | None = None
    """For a training side: how often it holds the episode of this source and identity. None if no weight says."""
    declares_splits: bool = False
    """Whether info.json is to declare the episodes' attribute `split`."""
    tasks: Sequence[str] = ()
    """Tasks that keep their numbers."""
    used: Set[tuple[str, str]] = frozenset()
    """The entries of the settings that applied to something, and the attributes that the episodes have."""
    keys: Set[str] = frozenset()
    """Every key that was found, used or not."""
    optional: Mapping[str, str] = field(default_factory=dict)
    """By source key: the features that no policy needs."""
    joints: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The names that the source gives each feature's values, before any setting renames them."""
    pictures: Mapping[str, tuple[tuple[int, ...], str]] = field(default_factory=dict)
    """The true shape and type of each camera's pictures."""
    old_recipes: Mapping[str, str | Remark] = field(default_factory=dict)
    """For a migration: each has the recipe that stands for the same part today, or why that part is wrong."""
    extras: Extras = field(default_factory=Extras)
    relative_actions: RelativeActions | None = None
    relative_from: str = ""
    """As the manifest has them. A source gives its own, and the build settles them."""
    preprocessing: Preprocessing = field(default_factory=dict)
    steps: tuple[str, ...] = ()
    """The settings whose steps were applied."""
    reported: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the build's result."""

    @property
    def ready(self) -> list[ListedEpisode]:
        return [episode for episode in self.episodes if episode.state is State.READY]

    @property
    def stats(self) -> StatsSettings:
        return self.settings.stats.model_copy(update={"relative_actions": self.relative_actions})

    def opened(self, episodes: Sequence[ListedEpisode]) -> list[Episode]:
        """With the tasks that they are listed with."""
        pairs = zip(self.open([episode.source for episode in episodes]) if episodes else [], episodes, strict=True)
        return [replace(episode, tasks=listed.tasks) for episode, listed in pairs]


@dataclass(frozen=True)
class SourceContext:
    """What a source is told of the output that it is listed for."""

    workers: Workers
    schema: PublishedSchema = field(default_factory=PublishedSchema)
    cache: Cache = field(default_factory=Cache)
    force: bool = False
    earlier: EarlierBuilds = field(default_factory=EarlierBuilds)
    published: Sequence[Snapshot] = ()
    chooses: bool = True
    """Whether `best` and a range of smoothness apply. What is published is not ranked again to be verified."""

    @classmethod
    def of(cls, root: ManifestRoot | None, workers: Workers, cache: Cache | None = None, force: bool = False) -> Self:
        schema, earlier = root.schema if root else PublishedSchema(), EarlierBuilds.of([root] if root else [])
        return cls(workers, schema.for_force() if force else schema, cache or Cache(), force, earlier)


@dataclass
class Source(ABC):
    """Where a build's episodes come from. `name` becomes the repo id, and the task where no other is known."""

    location: Location
    name: str
    settings: DatasetSettings

    def __str__(self) -> str:
        return str(self.location)

    @property
    def locations(self) -> list[Location]:
        """All that it reads."""
        return [self.location]

    def origins(self, output: Location, state: str) -> list[Origin]:
        return [Origin(self.location.seen_from(output), state)]

    @abstractmethod
    def list_episodes(self, context: SourceContext) -> SourceEpisodes: ...

    def reopen(self) -> bool:
        """If the source has published another version since it was opened, turns to that one, and says so."""
        return False

    def verify_files(self, episodes: Sequence[Episode], workers: Workers) -> None:  # noqa: B027
        """Raises if it can tell that the files behind these episodes are damaged."""

    def changed(self, episodes: Collection[Episode], workers: Workers) -> dict[str, bool]:
        """Those whose sources are no longer as listed: True if that is certain, False if only a digest can tell."""
        return {}
