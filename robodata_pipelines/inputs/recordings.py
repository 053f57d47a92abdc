"""Episodes from raw recordings."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from robodata_pipelines.analysis.measuring import choose_features
from robodata_pipelines.build.offer import Episode, Input, Offer, Precedent
from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.video_writer import codec_notices
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.inputs.mapped import (
    SUCCESS,
    Intake,
    MappedContent,
    encoding_of,
    episode_of,
    feature_of,
    offer_of,
    recipes_of,
)
from robodata_pipelines.published import format1
from robodata_pipelines.published.records import dump, load
from robodata_pipelines.recordings.discovery import Listing, look_again
from robodata_pipelines.recordings.facts import SUCCESS_KEYS
from robodata_pipelines.recordings.mapping.kinds import Sampler
from robodata_pipelines.recordings.mapping.plan import Plan, make_plan
from robodata_pipelines.recordings.model import Contents
from robodata_pipelines.recordings.settling import settle, watch_chunks
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.survey import Survey, survey
from robodata_pipelines.remarks import Remark, notice, still_written
from robodata_pipelines.settings.options import DatasetSettings


@dataclass
class RecordingsInput(Input):
    """The recordings in a listing. An episode waits until its recording has been quiet for `settle_seconds`."""

    listing: Listing
    settle_seconds: float = 0
    _survey: Survey | None = None

    def take_in(self, precedent: Precedent) -> Intake:
        self._survey = self._survey or self._surveyed(precedent)
        ready, waiting, busy = settle(self._survey, self.settle_seconds)
        with StreamReader(self.listing.folder) as reader:
            plan = make_plan(ready, self.settings, self.name, Sampler(reader, precedent.decisions), precedent.schema)
        plan.remarks.append(still_written(waiting))
        return Intake(plan, self._survey.episodes, reader, busy)

    def _surveyed(self, precedent: Precedent) -> Survey:
        """Opens only the files that changed since the survey in the cache."""
        if precedent.cache is None:
            return survey(self.listing, self.settings)
        file, note = precedent.cache / "survey.json", precedent.cache / "incomplete.json"
        memo = None if precedent.force else load(file.read_if_present(), dict[str, Contents])
        found = survey(self.listing, self.settings, memo)
        if found.memo.keys() != (memo or {}).keys():
            file.write_bytes(dump(found.memo, dict[str, Contents]))
        before = load(note.read_if_present(), dict[str, float]) or {}
        found, first_seen = watch_chunks(found, before)
        if first_seen != before:
            note.write_bytes(dump(first_seen, dict[str, float]))
        return found

    def offer(self, precedent: Precedent) -> Offer:
        taken, settings = self.take_in(precedent), self.settings
        plan, every_nth = taken.plan, settings.every_nth
        offer = offer_of(plan, settings, precedent, self.listing.signature)
        if not plan.episodes:
            return offer
        if plan.fps is None:
            raise RobodataError(self.no_rate())
        fps, videos = plan.fps / every_nth, (column for column in plan.columns if column.is_video)
        encodings = {one.name: encoding_of(one, fps, settings.codec, precedent.default_quality) for one in videos}
        features = {column.name: feature_of(column, encodings.get(column.name)) for column in plan.columns}
        marks_success = _marks_success(plan, settings)
        features |= ({SUCCESS: Feature("bool", (1,))} if marks_success else {}) | BOOKKEEPING
        info = Info(fps, features, plan.robot_type, settings.data_files_size_in_mb, settings.video_files_size_in_mb)
        choose_features(info, settings.stats.features)
        recipes, former = {}, dict[str, str | Remark]()
        for key, columns in {id(episode.columns): episode.columns for episode in plan.episodes}.items():
            recipes[key] = recipes_of(columns, encodings, fps, every_nth, marks_success=marks_success)
            old = format1.recipes_of_recordings(columns, encodings, (fps, every_nth), marks_success)
            former |= format1.renewed(old, recipes[key], encodings)
        content = partial(MappedContent, self.listing.folder, uuid.uuid4().hex, features, fps, every_nth, marks_success)
        contents = self._survey.contents.items() if self._survey else ()
        return replace(
            offer,
            info=info,
            episodes=[episode_of(content(one), recipes[id(one.columns)], encodings) for one in plan.episodes],
            remarks=[*plan.remarks, *codec_notices(encodings, settings.codec)],
            busy=taken.busy,
            unread=[*self.listing.refused, *(path for path, one in contents if one.notices and not one.episodes)],
            former_recipes=former,
        )

    def changed(self, episodes: Sequence[Episode]) -> dict[str, bool]:
        assert self._survey is not None
        listing = look_again(self.listing, {episode.recording for episode in episodes})
        now = {episode.source: episode for episode in survey(listing, self.settings, self._survey.memo).episodes}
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
