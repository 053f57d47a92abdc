"""Episodes from raw recordings."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from robodata_pipelines.analysis.measuring import choose_features
from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.video_writer import codec_notices
from robodata_pipelines.engine.offer import Episode, Input, Offer, Precedent
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest import format1
from robodata_pipelines.manifest.records import dump, load
from robodata_pipelines.recordings.discovery import Listing, look_again
from robodata_pipelines.recordings.facts import SUCCESS_KEYS
from robodata_pipelines.recordings.mapping.candidates import BY_ROW, Matching
from robodata_pipelines.recordings.mapping.mapper import Mapper
from robodata_pipelines.recordings.mapping.plan import Plan, make_plan
from robodata_pipelines.recordings.mapping.sampling import MappingChoices, Sampler
from robodata_pipelines.recordings.settling import INCOMPLETE, settle, watch_chunks
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.survey import Survey, survey
from robodata_pipelines.remarks import Remark, notice, still_written, warning
from robodata_pipelines.settings.decisions import Review
from robodata_pipelines.settings.folders import with_subfolders
from robodata_pipelines.settings.layers import Layer
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.mapped import (
    SUCCESS,
    Intake,
    MappedContent,
    encoding_of,
    episode_of,
    feature_of,
    offer_of,
    open_recording,
    recipes_of,
)
from robodata_pipelines.sources.prescan import with_gists
from robodata_pipelines.sources.reviewed import apply_review
from robodata_pipelines.sources.survey_note import read_memo, write_memo
from robodata_pipelines.workers.tasks import Workers


@dataclass
class RecordingsInput(Input):
    """The recordings in a listing. An episode waits until its recording has been quiet for `settle_seconds`."""

    listing: Listing
    settle_seconds: float = 0
    _survey: Survey | None = None
    _by_row: bool = False

    @property
    def has_shared_files(self) -> bool:
        return self._survey is not None and any(episode.label for episode in self._survey.episodes)

    @property
    def has_links(self) -> bool:
        """Whether a recording leads into another file, which no listing may hold."""
        return self._survey is not None and any(one.linked_files for one in self._survey.contents.values())

    def _apply_subfolders(self, precedent: Precedent) -> tuple[MappingChoices, list[Remark]]:
        """Format 1 ignored their settings. Where it published episodes, they stay so until they change, or `force`."""
        decisions = {key: one for key, one in precedent.decisions.items() if not key.startswith(format1.IGNORED_IN)}
        ignored = []

        def skip(folder: str, layer: Layer) -> bool:
            question, mark = format1.IGNORED_IN + folder, fingerprint(layer.values)
            was_ignored = any(path.startswith(f"{folder}/") for path in precedent.of_format_1)
            if is_skipped := not precedent.force and (was_ignored or precedent.decisions.get(question) == mark):
                decisions[question] = mark
                text = f"The dataset was published without {layer.origin}, and stays so. `force` or an edit applies it."
                ignored.append(warning("unapplied_settings", text))
            return is_skipped

        paths = [recording.path for recording in self.listing.recordings]
        self.settings, remarks = with_subfolders(self.settings, self.listing.folder, self.listing.files, paths, skip)
        return decisions, [*remarks, *ignored]

    def take_in(self, precedent: Precedent, workers: Workers) -> Intake:
        decisions, remarks = self._apply_subfolders(precedent)
        review = Review.read(self.listing.folder, self.listing.reviews)
        self._by_row = not precedent.force and bool(precedent.of_format_1 or BY_ROW in decisions)
        decisions |= {BY_ROW: "true"} if self._by_row else {}
        self._survey = self._survey or self._surveyed(precedent, workers)
        if unread := sorted(self.listing.files.keys() - self._survey.listing.files.keys()) + [
            one.path for one in self.listing.recordings if self._by_row and one.kind == "bag"
        ]:
            text = f"The dataset was published without reading {some(unread, 3)}, and stays so. `force` reads them."
            remarks.append(notice("older_mapping", text))
        ready, waiting, busy = settle(self._survey, self.settle_seconds)
        reader = StreamReader(self.listing.folder)
        sampler = Sampler(reader, decisions, workers.local)
        plan = make_plan(
            ready, self.name, Matching(self.settings, sampler, Mapper, precedent.schema, not precedent.force)
        )
        folder = self.listing.folder
        opening = partial(partial, open_recording, folder, uuid.uuid4().hex)
        cache = None if precedent.force else precedent.cache
        with_gists(
            plan,
            self.settings,
            lambda one: opening(one.raw.recording),
            folder,
            cache,
            workers,
            bool(review.decisions) or precedent.has_dropped,
        )
        reviewed = apply_review(plan, review, self.settings.keep_missing)
        plan.remarks += [*remarks, still_written(waiting)]
        return Intake(plan, self._survey.episodes, reader, review, reviewed, busy)

    def _surveyed(self, precedent: Precedent, workers: Workers) -> Survey:
        """Opens only the files that changed since the survey in the cache."""
        listing = self.listing.without_timed() if self._by_row else self.listing
        if precedent.cache is None:
            return survey(listing, self.settings, workers, None, self._by_row)
        memo, note = {} if precedent.force else read_memo(precedent.cache), precedent.cache / INCOMPLETE
        found = survey(listing, self.settings, workers, memo, self._by_row)
        write_memo(precedent.cache, found.memo, memo)
        before = load(note.read_if_present(), dict[str, float]) or {}
        found, first_seen = watch_chunks(found, before)
        if first_seen != before:
            note.write_bytes(dump(first_seen, dict[str, float]))
        return found

    def offer(self, precedent: Precedent, workers: Workers) -> Offer:
        taken, settings = self.take_in(precedent, workers), self.settings
        plan, fps = taken.plan, taken.plan.fps
        offer = offer_of(taken, settings, precedent, self.listing.signature)
        if not plan.episodes:
            return offer
        if fps is None:
            raise RobodataError(self.no_rate())
        kinds = {id(episode.columns): episode for episode in plan.episodes}
        quality = precedent.default_quality
        by_kind = {
            key: {one.name: encoding_of(one, fps, settings.codec, quality) for one in episode.columns if one.is_video}
            for key, episode in kinds.items()
        }
        encodings = by_kind[id(plan.columns)]
        features = {column.name: feature_of(column, encodings.get(column.name)) for column in plan.columns}
        marks_success = _marks_success(plan, settings)
        features |= ({SUCCESS: Feature("bool", (1,))} if marks_success else {}) | BOOKKEEPING
        info = Info(fps, features, plan.robot_type, settings.data_files_size_in_mb, settings.video_files_size_in_mb)
        choose_features(info, settings.stats.features)
        recipes, former = {}, dict[str, str | Remark]()
        for key, episode in kinds.items():
            columns, every_nth = episode.columns, episode.every_nth
            recipes[key] = recipes_of(columns, by_kind[key], fps, every_nth, marks_success=marks_success)
            old = format1.recipes_of_recordings(columns, by_kind[key], (fps, every_nth), marks_success)
            former |= format1.renewed(old, recipes[key], by_kind[key])
        content = partial(MappedContent, self.listing.folder, uuid.uuid4().hex, features, fps, marks_success)
        contents = self._survey.contents.items() if self._survey else ()
        return replace(
            offer,
            info=info,
            episodes=[
                episode_of(content(one), recipes[id(one.columns)], by_kind[id(one.columns)]) for one in plan.episodes
            ],
            remarks=[*plan.remarks, *codec_notices(encodings, settings.codec)],
            busy=taken.busy,
            unread=[*self.listing.refused, *(path for path, one in contents if one.notices and not one.episodes)],
            former_recipes=former,
        )

    def changed(self, episodes: Sequence[Episode], workers: Workers) -> dict[str, bool]:
        assert self._survey is not None
        listing = look_again(self._survey.listing, {episode.recording for episode in episodes})
        now = {
            episode.source: episode
            for episode in survey(listing, self.settings, workers, self._survey.memo, self._by_row).episodes
        }
        before, changed = {episode.source: episode for episode in self._survey.episodes}, {}
        for name in (episode.source for episode in episodes):
            if name not in now or now[name].signature != before[name].signature:
                # A file that grows changes all the time, so there the content has to tell.
                changed[name] = not (name in now and now[name].label and now[name].streams == before[name].streams)
        return changed

    def no_rate(self) -> str:
        return (
            f"The frame rate of {self.location.name} is not stored in its recordings, and is never guessed. Add "
            f"`fps: 30`, with the real rate, to dataset.yaml in its folder or under `datasets.{self.name}` in "
            "robodata.yaml, or pass --fps."
        )


def _marks_success(plan: Plan, settings: DatasetSettings) -> bool:
    """Whether a success that is stored once for each episode becomes a feature. If not, the plan may say why."""
    known = {episode.raw.facts.success is not None for episode in plan.episodes}
    keys = {source.key.rsplit("/", 1)[-1] for column in plan.columns for source in column.inputs}
    if keys & {*SUCCESS_KEYS} or any(column.name == SUCCESS for column in plan.columns):
        return False
    if len(known) > 1:
        text = f"Only some episodes say whether they succeeded, so there is no '{SUCCESS}'."
        plan.remarks.append(notice("success_unknown", text))
    return known == {True} and not {SUCCESS, *SUCCESS_KEYS} & {*settings.drop}
