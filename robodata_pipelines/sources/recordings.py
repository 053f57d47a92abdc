"""Episodes from raw recordings."""

import uuid
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, replace
from functools import partial

from robodata_pipelines.analysis.measuring import choose_features
from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.video_writer import codec_notices
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.source import ListedEpisode, SourceContext, SourceEpisodes, State
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.manifest.root import IgnoredSettings, PublishedSchema
from robodata_pipelines.recordings.discovery import Listing, look_again
from robodata_pipelines.recordings.formats import ending
from robodata_pipelines.recordings.formats.bags.files import Extent
from robodata_pipelines.recordings.joining import Joining
from robodata_pipelines.recordings.mapping.candidates import SchemaFinder
from robodata_pipelines.recordings.mapping.mapper import Mapper
from robodata_pipelines.recordings.mapping.plan import Plan, PlannedEpisode, make_plan
from robodata_pipelines.recordings.mapping.sampling import Sampler
from robodata_pipelines.recordings.model import Contents, RawEpisode
from robodata_pipelines.recordings.settling import INCOMPLETE, may_be_busy, settle, watch_chunks
from robodata_pipelines.recordings.sharded import ShardedFolders
from robodata_pipelines.recordings.signals import recorded_signals
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.survey import Survey, SurveyPlan, is_lasting
from robodata_pipelines.remarks import Remark, notice, still_written, warning
from robodata_pipelines.settings.decisions import Review
from robodata_pipelines.settings.folders_above import with_exclusions_above
from robodata_pipelines.settings.layers import Layer
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.subfolders import with_subfolders
from robodata_pipelines.sources.content import (
    SUCCESS,
    MappedContent,
    encoding_of,
    episode_of,
    feature_of,
    open_recording,
    recipes_of,
    success_becomes_feature,
    timeline_of,
)
from robodata_pipelines.sources.incremental import MappedRecordings
from robodata_pipelines.sources.joined_parts import named_parts
from robodata_pipelines.sources.mapped import MappedSource, common_of, still_ignored
from robodata_pipelines.sources.prescan import prescan
from robodata_pipelines.workers.tasks import Workers


@dataclass
class RecordingsSource(MappedSource):
    """The recordings in a listing. An episode waits until its recording has been quiet for `settle_seconds`."""

    listing: Listing
    settle_seconds: float = 0

    def __post_init__(self) -> None:
        self._surveyed: dict[str, Contents] = {}
        """What this build has found, by the survey's key."""
        self._seen: dict[str, RawEpisode] = {}
        self.has_shared_files = False
        """Whether a recording holds several episodes."""

    def _begin(self, context: SourceContext) -> tuple[DatasetSettings, Review, Mapping[str, str]]:
        schema, listing = context.schema, self.listing.without(context.schema.unread)
        self._remarks, self._ignored = list[Remark](), dict[str, IgnoredSettings]()

        def is_ignored(folder: str, layer: Layer) -> bool:
            if ignored := still_ignored(schema, folder, layer.values):
                self._ignored[folder] = ignored
                text = f"The dataset was published without {layer.origin}, and stays so. `force` or an edit applies it."
                self._remarks.append(warning("unapplied_settings", text))
            return bool(ignored)

        paths = [recording.path for recording in self.listing.recordings]
        self.settings = with_exclusions_above(self.settings, listing.above)
        self.settings = with_subfolders(self.settings, listing.folder, self.listing.files, paths, is_ignored)
        planned = {recording.path for recording in listing.recordings}
        if not self.settings.episode_folders:
            listing = listing.beside_archived(context.earlier.names())
        if tables := listing.passed_over():
            text = f"No episode has {some(tables, 3)}. If those are episodes, set `episodes: {{folders: GLOB}}`."
            self._remarks.append(notice("unread_tables", text))
        joining = Joining(listing, self.settings)
        listing = joining.joined(context.cache.run("extents", Extent, joining.tasks, context.workers.map))
        self._plan = SurveyPlan(listing, self.settings, schema.settings_in_effect, "video" not in schema.unread)
        sharded = ShardedFolders(listing)
        sharded.refuse_versions()
        if not ending(self.location.name):
            shards = context.cache.run("shards", list[str], sharded.tasks, context.workers.map)
            self._remarks += sharded.on_absent(shards, self.settings)
        unplanned = [path for path in paths if path not in planned]
        if unread := sorted(self.listing.files.keys() - listing.files) + unplanned:
            text = f"The dataset was published without reading {some(unread, 3)}, and stays so. `force` reads them."
            self._remarks.append(notice("older_mapping", text))
        keys = self._plan.keys | dict.fromkeys(may_be_busy(listing, self.settle_seconds), "")
        return self.settings, self.listing.review(), keys

    def _survey(self, names: Set[str], cache: Cache, workers: Workers) -> tuple[Survey, set[str]]:
        """Opens only the files that the cache does not know. Also gives those that lack chunks."""
        keys, table = self._plan.keys, cache.table("surveys", Contents)
        recordings = [recording for recording in self._plan.listing.recordings if recording.path in names]
        wanted = (keys[name] for name in names if keys[name] not in self._surveyed)
        self._surveyed |= {key: contents for key in wanted if (contents := table.get(key))}
        survey = self._plan.survey(recordings, workers, self._surveyed)
        for path, contents in survey.contents.items():
            if keys[path] not in self._surveyed and is_lasting(contents):
                table.put(keys[path], contents)
            self._surveyed[keys[path]] = contents
        table.save(keys.values())
        self._seen |= {episode.source: episode for episode in survey.episodes}
        self.has_shared_files |= any(episode.label for episode in survey.episodes)
        incomplete = cache.table(INCOMPLETE, float)
        watched, first_seen = watch_chunks(survey, {state: incomplete.get(state) or 0 for state in incomplete})
        for state in (state for state in first_seen if state not in incomplete):
            incomplete.put(state, first_seen[state])
        incomplete.save(first_seen)
        watched.listing.videos = survey.listing.videos
        redated = zip(watched.listing.recordings, recordings, strict=True)
        return watched, {recording.path for recording, listed in redated if recording is not listed}

    def _map(self, names: Set[str], context: SourceContext, needs_identity: bool) -> MappedRecordings:
        schema, workers, folder, settings = context.schema, context.workers, self.listing.folder, self.settings
        survey, incomplete = self._survey(names, context.cache, workers)
        ready, waiting, busy = settle(survey, self.settle_seconds)
        reader = StreamReader(folder)
        sampler = Sampler(reader, schema.choices, workers)
        finder = SchemaFinder(settings, sampler, Mapper, schema.key, not context.force, schema.kept_features)
        plan = make_plan(ready, self.name, finder, self._undecided)
        opening = partial(partial, open_recording, folder, uuid.uuid4().hex, skims=True)
        signals = {raw.source: (raw.streams, raw.facts.simulated) for raw in ready.episodes}
        prescan(
            plan,
            lambda name: recorded_signals(*signals[name]),
            settings,
            opening,
            folder,
            context.cache,
            workers,
            needs_identity,
        )
        plan.remarks += [*self._remarks, still_written(waiting)]
        unread = list(self.listing.refused)
        unread += [path for path, contents in survey.contents.items() if contents.notices and not contents.episodes]
        unusable = [ListedEpisode(path, State.WAITING) for path in busy]
        unusable += [ListedEpisode(path, State.UNREADABLE) for path in unread]
        common = common_of(plan, settings, replace(schema, ignored=self._ignored), self.listing.signature)
        common, make = self._episodes(plan, replace(common, episodes=unusable), schema)
        unsettled = {path for path, contents in survey.contents.items() if not is_lasting(contents)}
        episodes = {planned.raw.source: make(planned) for planned in plan.episodes} if make else {}
        return MappedRecordings(survey, plan, reader, common, episodes, {*unsettled, *incomplete, *busy, *unread}, make)

    def _episodes(
        self, plan: Plan, common: SourceEpisodes, schema: PublishedSchema
    ) -> tuple[SourceEpisodes, Callable[[PlannedEpisode], Episode] | None]:
        settings, fps = self.settings, plan.fps
        if not (plan.episodes and fps):
            return common, None
        marks_success, encodings, recipes = success_becomes_feature(plan, settings), {}, {}
        for key, planned in {id(episode.columns): episode for episode in plan.episodes}.items():
            columns, quality = planned.columns, schema.default_quality
            videos = (column for column in columns if column.is_video)
            encodings[key] = {video.name: encoding_of(video, fps, settings.codec, quality) for video in videos}
            recipes[key] = recipes_of(columns, encodings[key], fps, planned.stride, marks_success=marks_success)
        usual = encodings[id(plan.columns)]
        features = {column.name: feature_of(column, usual.get(column.name)) for column in plan.columns}
        features |= ({SUCCESS: Feature("bool", (1,))} if marks_success else {}) | BOOKKEEPING
        info = Info(fps, features, plan.robot_type, settings.data_files_size_in_mb, settings.video_files_size_in_mb)
        content = partial(MappedContent, self.listing.folder, uuid.uuid4().hex, features, fps, marks_success)

        def make(planned: PlannedEpisode) -> Episode:
            key = id(planned.columns)
            return episode_of(content(planned), recipes[key], encodings[key], timeline_of(planned, fps))

        return replace(common, info=info, remarks=[*plan.remarks, *codec_notices(usual, settings.codec)]), make

    def _complete(self, listed: SourceEpisodes, mapped: MappedRecordings) -> SourceEpisodes:
        if mapped.plan.fps is None:
            raise RobodataError(self.no_rate())
        choose_features(listed.info, self.settings.stats.features)
        parts = dict(named_parts(self._plan.listing, listed, self._context.earlier))
        return replace(listed, mistakes={**parts, **listed.mistakes})

    def changed(self, episodes: Collection[Episode], workers: Workers) -> dict[str, bool]:
        listing = look_again(self._plan.listing, {episode.recording for episode in episodes})
        schema = self._context.schema
        again = SurveyPlan(listing, self.settings, schema.settings_in_effect, "video" not in schema.unread)
        lasting = {key: contents for key, contents in self._surveyed.items() if is_lasting(contents)}
        now, changed = {raw.source: raw for raw in again.survey(listing.recordings, workers, lasting).episodes}, {}
        for name in (episode.source for episode in episodes):
            raw, seen = now.get(uncut := self.uncut_source(name)), self._seen[uncut]
            if not raw or raw.signature != seen.signature:
                # A file that grows changes all the time, so there the content has to tell.
                changed[name] = not (raw and raw.label and raw.streams == seen.streams)
        return changed

    def no_rate(self) -> str:
        in_a_lab = f"under `datasets.{self.name}` in robodata.yaml, or pass --fps"
        elsewhere = "beside its `path` under `from`, in the merge's --config" if self.settings.is_member else in_a_lab
        known = {raw.facts.convention.name: raw.facts.convention.fps for raw in self._seen.values() if raw.streams}
        rates = "".join(f"{name} is recorded at {fps} fps. " for name, fps in known.items() if fps)
        setting = f"`fps: {max(known.values())}`" if rates and len(known) == 1 else "`fps: 30`, with the real rate,"
        return (
            f"The frame rate of {self.name} is not stored in its recordings, and is never guessed. {rates}Add "
            f"{setting} to dataset.yaml in its folder or {elsewhere}."
        )
