"""What a manifest holds of the whole dataset. Users store it, so a change to a field needs a new FORMAT."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from robodata_pipelines.dataset.video_writer import DefaultQuality
from robodata_pipelines.errors import PassingError
from robodata_pipelines.hashing import Hasher, fingerprint
from robodata_pipelines.manifest.records import Reviewed
from robodata_pipelines.recordings.mapping.candidates import LEFT_OUT
from robodata_pipelines.recordings.mapping.mapper import KeptFeatures
from robodata_pipelines.recordings.mapping.rewording import Wordings
from robodata_pipelines.recordings.mapping.sampling import SIGNALS, MappingChoices
from robodata_pipelines.remarks import Level, Remark, concerned
from robodata_pipelines.settings.layers import restored
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.request import Request
from robodata_pipelines.settings.sections import RelativeActions
from robodata_pipelines.storage.location import Location

FORMAT = 3
MANIFEST, MANIFEST_FOLDER = "meta/robodata.json", "meta/robodata/"
CARD = "README.md"
V3, V2 = "v3.0", "v2.1"
VANISHED = "vanished"
"""The kind of the remark on episodes that `waits_for_vanished` has kept."""


class DamagedManifestError(PassingError):
    """A manifest is not as it was written, so nothing that it says is believed."""

    @classmethod
    def at(cls, file: Location) -> Self:
        return cls(
            f"{file} is damaged, so the episodes' order and sources are unknown. Restore it from a backup, or build "
            "everything again from the sources with `force`."
        )


@dataclass(frozen=True, slots=True)
class Packing:
    """How full a table or a video is, and the `packs_with` of the parts that may be added to it."""

    packs_with: str
    size: int = 0
    frames: int = 0


@dataclass(frozen=True, slots=True)
class FileRecord:
    """One published file, as it was written."""

    size: int
    stamp: str
    checksum: str
    content: str = ""
    """For a file that was packed or copied: equal in two versions when one can take it over from the other."""
    packing: Packing | None = None

    @classmethod
    def of(cls, content: bytes) -> Self:
        return cls(len(content), "", Hasher(content).hexdigest())


@dataclass(frozen=True, slots=True)
class Shard:
    """Consecutive episodes that share a data file, a file in meta/episodes and an episode list."""

    episodes: int
    episode_list: str = ""
    episode_file: str = ""
    """Empty in a v2.1 dataset, and before an older format has been written again."""
    measured: str = ""
    """A fingerprint of the rows and pictures that its statistics are of."""
    is_decoded: bool = False
    """Whether all those pictures were decoded from the published files."""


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
class Vanished:
    """An episode that was removed because its recording had gone. `place` counts the episodes and those like it."""

    source: str
    length: int
    place: int
    time: float


@dataclass(frozen=True)
class IgnoredSettings:
    """Settings that a dataset was published without: these `names`, or all of a file. An edit to them ends that."""

    names: tuple[str, ...] = ()
    fingerprint: str = ""
    """Of their values. Empty until a build has seen them."""


@dataclass(frozen=True)
class PublishedSchema:
    """What earlier builds have settled, and later episodes have to follow."""

    key: str = ""
    """A fingerprint of the features, and of the keys that they are made from."""
    choices: MappingChoices = field(default_factory=dict)
    default_quality: DefaultQuality = field(default_factory=DefaultQuality)
    labels: tuple[str, ...] = ()
    """The image features whose values are classes."""
    sources: dict[str, list[str]] = field(default_factory=dict)
    """The source keys of each feature."""
    members: dict[str, "PublishedSchema"] = field(default_factory=dict)
    kept_features: KeptFeatures = field(default_factory=dict)
    """Features that stay as they are published, though the mapping rules would make others."""
    settings_in_effect: dict[str, Any] = field(default_factory=dict)
    """They hold wherever no settings file says otherwise."""
    ignored: dict[str, IgnoredSettings] = field(default_factory=dict)
    """By the subfolder of their dataset.yaml; under '' for a source that is a LeRobot dataset."""
    unread: tuple[str, ...] = ()
    """The formats of recording, or "video" for videos beside recordings, that the dataset does without."""
    cuts: str = ""
    """A fingerprint of the settings that cut recordings into episodes, here and in the builds before, if any do."""
    named: tuple[str, ...] = ()
    """The entries of `exclude`, `tasks` and reviews that have named an episode, and so are no typing mistakes."""
    wordings: Wordings = ()
    """Those of `reword`, here and in the builds before."""
    has_old_recipes: bool = False
    """Until the first build after a migration, which alone can tell today's."""

    def for_force(self) -> "PublishedSchema":
        """`force` keeps only what was learnt from the data itself."""
        choices = {
            question: answer
            for question, answer in self.choices.items()
            if not question.startswith((LEFT_OUT, SIGNALS))
        }
        members = {name: member.for_force() for name, member in self.members.items()}
        return PublishedSchema(
            self.key, choices, members=members, named=self.named, has_old_recipes=self.has_old_recipes
        )


@dataclass(frozen=True)
class BuildInputs:
    """What one step of a lab's pipeline was done on. The step is stale when the source or the settings differ."""

    source: str
    """The signature of the recordings' listing, or the version of the dataset that was read."""
    settings: dict[str, str]
    """A fingerprint of each setting in the settings files that the step depends on."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """The remembered flags that lay over those."""
    entry: str = ""
    """The name in the raw root."""
    quiet: str = ""
    """A fingerprint of the files that had settled."""
    chunks: str = ""
    """A fingerprint of the recordings' chunk files, which the listing leaves out."""
    may_grow: bool = False
    """Whether a recording holds several episodes, and so has finished ones while it is written."""
    waiting: tuple[str, ...] = ()
    is_settling: bool = False
    """Whether time alone can make one of the `waiting` episodes ready."""
    vanished: tuple[str, ...] = ()
    """The episodes that stay without their recordings until the folder is quiet."""
    set_aside: tuple[Remark, ...] = ()
    has_holdout: bool = False
    is_handed_on: bool = False
    """Whether an older release or a command has made the version, so that Dagster's history is not held to it."""

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.source, self.settings, self.overrides)[:16]

    def with_outcome(self, remarks: Sequence[Remark]) -> Self:
        waiting = concerned((remark for remark in remarks if remark.kind != VANISHED), Level.WAITING)
        vanished = tuple(source for remark in remarks if remark.kind == VANISHED for source in remark.episodes)
        # Closing a file changes it, which a listing shows. Until then, another build would find the same.
        held = {source for remark in remarks if remark.kind == "held_open" for source in remark.episodes}
        set_aside = tuple(remark for remark in remarks if remark.level == Level.SET_ASIDE)
        is_settling = bool({*waiting} - held)
        return replace(self, waiting=tuple(waiting), is_settling=is_settling, vanished=vanished, set_aside=set_aside)


@dataclass(frozen=True, kw_only=True)
class ManifestRoot:
    """All of a manifest but its episodes. `format` is the one in which it was stored."""

    format: int = FORMAT
    tool: str = ""
    operation: str
    writer: str = V3
    version: str = ""
    time: float = 0
    """When it was published, in seconds since 1970."""
    origins: list[Origin]
    settings: dict[str, Any]
    inherited: list[tuple[str, ...]] | None
    """The settings that came from `defaults`; None if that is not known."""
    request: Request = field(default_factory=lambda: Request(is_known=False))
    folders: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The settings below each subfolder that has a dataset.yaml."""
    steps: tuple[str, ...] = ()
    """The settings whose steps were applied."""
    stats_options: dict[str, Any]
    """Those behind stats.json. An option is absent if the features were not all measured with the same value of it."""
    relative_actions: RelativeActions | None = None
    relative_from: str = ""
    """What the action's statistics are of, and who chose that: `settings`, `command` or `source`."""
    features: str
    """A fingerprint of the rate, and of the features' types and shapes."""
    schema: PublishedSchema
    functions: dict[str, str] = field(default_factory=dict)
    """The digest of each `function` that the settings name."""
    left_out: list[str] = field(default_factory=list)
    """The episodes that settings have left out, here or in a build before, by their original sources."""
    reviewed: Reviewed = field(default_factory=Reviewed)
    review_labels: str = ""
    """A fingerprint of its episodes' labels, if they have any. A rating alone gives no other `version`."""
    vanished: list[Vanished] = field(default_factory=list)
    holdout: float = 0
    """For the training side of a merge: the share that is held out."""
    is_held_out: bool = False
    """Whether it is the held-out side of a merge, or is made from one."""
    is_side: bool = False
    """Whether it is that side itself."""
    identities: dict[str, str] = field(default_factory=dict)
    """By an episode's identity as recorded: the one that an older release gave it, and that it keeps here."""
    aliases: dict[str, str] = field(default_factory=dict)
    """By the `content` of a decision that was made on another dataset: the identity that its episode has here."""
    inputs: dict[str, BuildInputs] = field(default_factory=dict)
    """By step of a lab's pipeline."""
    index: str = ""
    shards: list[Shard] = field(default_factory=list)
    files: dict[str, FileRecord] = field(default_factory=dict)

    @cached_property
    def made_with(self) -> DatasetSettings:
        settings = restored(self.settings, self.inherited)
        settings._folders = {folder: restored(values, self.inherited) for folder, values in self.folders.items()}
        return settings

    def settings_of(self, member: str, trusted: Callable[[dict[str, Any]], dict[str, Any]]) -> DatasetSettings:
        """Of a merge's member, or else of the whole, as defaults: an entry that applies to nothing is no error."""
        start, values = (f"{member}/", self.folders.get(member, {})) if member else ("", self.settings)
        settings, below = restored(trusted(values), None), (name for name in self.folders if name.startswith(start))
        settings._folders = {
            name.removeprefix(start): restored(trusted(self.folders[name]), self.inherited) for name in below
        }
        return settings

    def inputs_after_a_change(self) -> dict[str, BuildInputs]:
        """For the next version, if its content differs. Its statistics are its build's."""
        return {
            step: replace(inputs, source="") if step == "stats" else replace(inputs, is_handed_on=True)
            for step, inputs in self.inputs.items()
        }

    def read(self, folder: Location, path: str) -> bytes:
        """One of the manifest's own files, in the version at `folder`."""
        content = (folder / path).read_if_present() if path in self.files else None
        if content is None or Hasher(content).hexdigest() != self.files[path].checksum:
            raise DamagedManifestError.at(folder / path)
        return content
