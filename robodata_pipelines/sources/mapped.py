"""What recordings and LeRobot datasets share as sources: both describe named arrays, to which one plan applies."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np

from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.source import ListedEpisode, Source, SourceContext, SourceEpisodes, State
from robodata_pipelines.errors import PassingError, counted, nearest, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.preprocessing import mapping_stage
from robodata_pipelines.manifest.root import IgnoredSettings, ManifestRoot, PublishedSchema
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.recordings.mapping.plan import Plan, PlannedEpisode
from robodata_pipelines.recordings.mapping.rewording import Rewording, joined_wordings, plain_text
from robodata_pipelines.recordings.mapping.selection import OTHER_SPLIT
from robodata_pipelines.recordings.model import RawEpisode
from robodata_pipelines.remarks import Level, Remark, concerned, notice, warning
from robodata_pipelines.settings.decisions import Review
from robodata_pipelines.settings.functions import digests_of
from robodata_pipelines.settings.labels import RATING
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.choosing import chosen
from robodata_pipelines.sources.cuts import Cuts
from robodata_pipelines.sources.incremental import MappedRecordings, WholePlan, keys_under, plan_all
from robodata_pipelines.sources.labels import labelled
from robodata_pipelines.sources.names import check_names
from robodata_pipelines.sources.old_identities import aliases_for, has_other_mapping, kept_identities
from robodata_pipelines.sources.old_recipes import old_recipes
from robodata_pipelines.sources.review import apply_review
from robodata_pipelines.sources.smoothness import Measured, measure_listed
from robodata_pipelines.steps import with_steps

_NOT_MAPPED = {"reword", "subtasks_as", "stats", "crop", "keep_versions", "license", "best"}


@dataclass
class MappedSource(Source):
    """`operation` says which steps apply, beside those that the settings ask for."""

    operation: str
    _known_identities: Mapping[str, str] = field(default_factory=dict, init=False)
    """Those that the source itself gives for others, once it has begun."""
    manifest: ManifestRoot | None = field(default=None, init=False)
    """The source's own, if robodata made it."""

    @abstractmethod
    def _begin(self, context: SourceContext) -> tuple[DatasetSettings, Review, Mapping[str, str]]:
        """The settings in effect, the review, and for each recording a fingerprint of its files or an empty text."""

    @abstractmethod
    def _map(self, names: Set[str], context: SourceContext, needs_identity: bool) -> MappedRecordings: ...

    def _complete(self, listed: SourceEpisodes, mapped: MappedRecordings) -> SourceEpisodes:
        """Adds what depends on all episodes, and raises if no dataset can be made of them."""
        return listed

    def planned(self, context: SourceContext) -> tuple[SourceEpisodes, WholePlan]:
        """As far as `inspect` needs them. The plan is kept for `mapped`."""
        settings, review, keys = self._begin(context)
        earlier = context.earlier
        is_known_again = earlier.was_reviewed or earlier.identities or earlier.unconfirmed or self._known_identities
        self._needs_identity = needs_identity = bool(
            settings.is_member
            or settings.keep_missing
            or any(each.reword for each in (settings, *settings._folders.values()))
            or review.decisions
            or is_known_again
        )
        layers = settings, *settings._folders.values()
        # A review finds its episodes by their identities, so `where` has to wait for the ratings.
        is_asked = any(name.casefold() == RATING for layer in layers for name in layer.where)
        self._undecided = (RATING,) * (is_asked and any(decision.rating for decision in review.decisions))
        # The order of globs matters, so these are taken as text.
        given = [layer.model_dump_json(exclude=_NOT_MAPPED) for layer in layers]
        inherited = [sorted(path for path in layer._inherited if path[0] not in _NOT_MAPPED) for layer in layers]
        named = sorted(settings.model_fields_set - _NOT_MAPPED)
        common = given, inherited, [*settings._folders], named, digests_of(settings), *self._undecided
        keys = keys_under((common, str(self.location), self.name, needs_identity), keys)
        whole = self._whole = plan_all(keys, context.cache, lambda names: self._map(names, context, needs_identity))
        mapped, remarks = whole.mapped, [*whole.remarks, *_on_selection(whole, settings)]
        self._context = replace(context, schema=mapped.common.schema)
        kept = kept_identities(whole.episodes, earlier, has_other_mapping(earlier, settings))
        kept = {**self._known_identities, **kept}
        episodes = [
            episode._replace(identity=kept[episode.identity]) if episode.identity in kept else episode
            for episode in whole.episodes
        ]
        self._kept_identities = {episode.source: episode.identity for episode in episodes} if kept else {}
        aliases = {**mapped.common.aliases, **aliases_for(review, episodes, earlier, kept)}
        review = review.translated(aliases)
        episodes, remarks, reviewed = apply_review(episodes, remarks, review)
        episodes, remarks = reworded(episodes, remarks, settings)
        originals = {raw.source: raw.original for raw in mapped.survey.episodes}
        unsound = mapped.plan.unsound
        for state, level in ((State.UNREADABLE, Level.SET_ASIDE), (State.WAITING, Level.WAITING)):
            names = concerned(remarks, level)
            episodes += [
                ListedEpisode(name, state, signature=unsound.get(name, ""), original=originals.get(name, ""))
                for name in names
            ]
        checked = check_names(settings, review, episodes, mapped.common, context)
        self._cuts = cuts = Cuts(review, settings, bool(self._undecided))
        episodes = cuts.applied(episodes)
        left_out = [episode.original or episode.source for episode in episodes if episode.state is State.EXCLUDED]
        examples = {tuple(episode.recipes.values()): episode for episode in reversed([*mapped.episodes.values()])}
        own = [(old, *new) for layer in layers for old, new in layer.reword.items()]
        wordings = joined_wordings(self.manifest.schema.wordings if self.manifest else (), own)
        listed = replace(
            mapped.common,
            episodes=[*episodes, *mapped.common.episodes],
            open=self._open,
            examples=[*examples.values()][::-1],
            remarks=[*remarks, *checked.remarks, *cuts.remarks],
            used={*mapped.common.used, *cuts.used},
            schema=replace(mapped.common.schema, named=checked.named, wordings=wordings),
            mistakes={**mapped.common.mistakes, **checked.mistakes, **cuts.mistakes},
            identities=kept,
            aliases=aliases,
            left_out=[*mapped.common.left_out, *left_out],
            review=review,
            reviewed=mapped.common.reviewed + replace(reviewed, unwanted=tuple(cuts.unwanted)),
        )
        # A merge chooses among all its members' episodes.
        return listed if settings.is_member else chosen(listed, context, self.smoothness), whole

    def smoothness(self, episodes: Sequence[ListedEpisode]) -> Measured:
        """Of episodes that the last listing has as ready."""
        return measure_listed(episodes, self.plans, self._context)

    def list_episodes(self, context: SourceContext) -> SourceEpisodes:
        listed, whole = self.planned(context)
        listed = self._complete(listed, whole.mapped) if listed.ready else listed
        listed = with_steps(listed, self.settings, self.operation)
        listed = replace(listed, old_recipes=old_recipes(listed)) if context.schema.has_old_recipes else listed
        # A merge gives all its members the same columns.
        is_whole = listed.ready and not self.settings.is_member
        return labelled(listed, context, as_spans=self.operation == "export") if is_whole else listed

    def uncut_source(self, source: str) -> str:
        """That of the episode which a review has cut this one from; or else its own."""
        return self._cuts.changed[source].uncut if source in self._cuts.changed else source

    def mapped(self, sources: Sequence[str]) -> MappedRecordings:
        """A plan that holds these episodes, which the last listing has as ready."""
        whole, wanted = self._whole, set(map(self.uncut_source, sources))
        if wanted <= {episode.raw.source for episode in whole.mapped.plan.episodes}:
            return whole.mapped
        names = {episode.recording for episode in whole.episodes if episode.source in wanted}
        mapped = self._map(names | whole.examples, self._context, self._needs_identity)
        if lost := wanted - {episode.raw.source for episode in mapped.plan.episodes}:
            raise PassingError(f"{some(sorted(lost))} in {self} could be used a moment ago, and cannot now. Run again.")
        return mapped

    def plans(self, sources: Sequence[str]) -> tuple[MappedRecordings, list[PlannedEpisode]]:
        """Of these episodes, with a review's cuts."""
        mapped = self.mapped(sources)
        uncut = {planned.raw.source: planned for planned in mapped.plan.episodes}
        return mapped, [self._cuts.planned(source, uncut[self.uncut_source(source)]) for source in sources]

    def as_recorded(self, source: str) -> Episode:
        """An episode with the frames that `trim` and a review cut away."""
        mapped, (planned,) = self.plans([source])
        assert mapped.make
        return mapped.make(planned.within(range(-planned.trimmed[0], planned.length + planned.trimmed[1])))

    def _open(self, sources: Sequence[str]) -> list[Episode]:
        (mapped, plans), episodes = self.plans(sources), []
        for source, planned in zip(sources, plans, strict=True):
            episode = mapped.make(planned) if planned.piece and mapped.make else mapped.episodes[planned.raw.source]
            episode = _with_identity(episode, self._kept_identities.get(planned.raw.source))
            episodes.append(self._cuts.opened(source, episode))
        return episodes


def reworded(
    episodes: list[ListedEpisode], remarks: list[Remark], settings: DatasetSettings
) -> tuple[list[ListedEpisode], list[Remark]]:
    layers = {id(each): Rewording(each.reword) for each in (settings, *settings._folders.values()) if each.reword}
    if not layers:
        return episodes, remarks
    texts = {text for episode in episodes for text, _ in episode.tasks}
    known = set(map(plain_text, texts))
    for old in (
        old for old in settings.reword if plain_text(old) not in known and not settings.inherited("reword", old)
    ):
        remarks = [
            *remarks,
            warning(
                "unused_entry", f"`reword` names '{old}', which is no episode's task. {nearest(old, texts)}".strip()
            ),
        ]
    rewordings = (layers.get(id(settings.at(episode.recording))) for episode in episodes)
    pairs = zip(episodes, rewordings, strict=True)
    return [
        each._replace(tasks=reword(each.tasks, each.identity)) if reword else each for each, reword in pairs
    ], remarks


def _with_identity(episode: Episode, identity: str | None) -> Episode:
    return replace(episode, lineage=replace(episode.lineage, identity=identity)) if identity else episode


def _on_selection(whole: WholePlan, settings: DatasetSettings) -> Iterator[Remark]:
    """What is counted over all episodes."""
    unusable, fps = set(concerned(whole.remarks, Level.SET_ASIDE)), whole.mapped.plan.fps
    unasked = {path for remark in whole.remarks if remark.kind == OTHER_SPLIT for path in remark.episodes}
    asked = (episode for episode in whole.episodes if episode.recording not in unasked)
    if excluded := {episode.source for episode in asked if episode.state is State.EXCLUDED} - unusable:
        yield notice("excluded", f"The settings leave out {counted(len(excluded), 'episode')}.", sorted(excluded))
    if fps and any(settings.at(episode.raw.recording).trim for episode in whole.mapped.plan.episodes):
        start, end = (sum(episode.trimmed[side] for episode in whole.episodes) for side in (0, 1))
        before = start + end + sum(episode.length for episode in whole.episodes)
        text = (
            f"`trim` cut {counted(start + end, 'idle frame')} of {before:,} ({(start + end) / before:.0%}, "
            f"{float((start + end) / fps):,.1f} s): {start:,} from the starts and {end:,} from the ends."
        )
        yield notice("trimmed", text if start + end else "`trim` found no idle frames to cut.")


def still_ignored(schema: PublishedSchema, folder: str, values: object) -> IgnoredSettings | None:
    """If the dataset was published without these settings, and they have not been edited since."""
    ignored, now = schema.ignored.get(folder), fingerprint(values)
    return replace(ignored, fingerprint=now) if ignored and ignored.fingerprint in ("", now) else None


def common_of(plan: Plan, settings: DatasetSettings, schema: PublishedSchema, state: str) -> SourceEpisodes:
    """All that a plan says of the whole, still without features and episodes. `schema` is the published one."""
    columns = plan.columns
    required = {source.key for column in columns if column.is_required for source in column.inputs}
    folders = {id(below): folder for folder, below in settings._folders.items()}
    # Within a folder, the newest episode is the most like the robot as it is now.
    latest = {folders.get(id(settings.at(episode.raw.recording)), ""): episode for episode in plan.episodes}
    cuts = {folder: each.cuts for folder, each in ({"": settings} | settings._folders).items() if any(each.cuts)}
    pictures = (column for column in columns if column.kind not in ("numeric", "text"))
    return SourceEpisodes(
        settings=settings,
        state=state,
        schema=replace(
            schema,
            key=plan.schema,
            choices=plan.choices,
            kept_features=plan.kept_features,
            labels=tuple(column.name for column in columns if column.kind == "labels"),
            sources={column.name: [source.key for source in column.inputs] for column in columns},
            cuts=fingerprint(cuts)[:16] if cuts else "",
            has_old_recipes=False,
        ),
        remarks=plan.remarks,
        used=plan.used,
        preprocessing={folder: (mapping_stage(last.columns, last.raw.streams),) for folder, last in latest.items()},
        keys={*plan.left_out, *(stream.key for episode in plan.episodes for stream in episode.raw.streams)},
        joints={column.name: _joints(column, plan.episodes[0].raw) for column in columns},
        optional={column.inputs[0].key: column.name for column in columns if column.inputs[0].key not in required},
        pictures={column.name: (column.shape, column.dtype) for column in pictures},
    )


def _joints(column: Column, raw: RawEpisode) -> tuple[str, ...]:
    names = {stream.key: np.array(stream.names) for stream in raw.streams if stream.names}
    parts = (names[source.key][source.index or slice(None)].tolist() for source in column.inputs if source.key in names)
    return tuple(name for part in parts for name in part)
