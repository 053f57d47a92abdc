"""One pass over raw recordings: what to make, what waits, what is set aside, and what stays as published."""

import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from robodata_pipelines.build import order as roster
from robodata_pipelines.build.assembly import (
    Blueprint,
    DamageFoundError,
    features_key,
    number_tasks,
    stats_options,
)
from robodata_pipelines.build.loop import Build
from robodata_pipelines.build.pieces import DigestTask, Failure, Source
from robodata_pipelines.build.result import BuildResult, Move
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.inputs import folder as intake
from robodata_pipelines.inputs.folder import Intake
from robodata_pipelines.inputs.mapped import episodes_of
from robodata_pipelines.operations.stats import choose_features
from robodata_pipelines.published.manifest import EpisodeRecord
from robodata_pipelines.recordings.discovery import Listing, discover
from robodata_pipelines.recordings.mapping.columns import FourthChannelVariesError
from robodata_pipelines.recordings.mapping.kinds import fourth_varies
from robodata_pipelines.recordings.model import Rejection
from robodata_pipelines.recordings.survey import survey
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.store import current_root

_SHAPING = (
    *("fps", "rename", "drop", "features", "kinds", "cameras"),
    *("every_nth", "action_from_next_state", "codec", "quality"),
)


@dataclass(frozen=True)
class Request:
    origin: Location
    settings: DatasetSettings
    limit: int | None
    allow_removal: bool
    settle_seconds: float

    @property
    def name(self) -> str:
        return intake.dataset_name(self.origin)

    def listing(self) -> Listing:
        return intake.find_recordings(current_root(self.origin))


def convert_recordings(build: Build, listing: Listing, request: Request) -> BuildResult:
    if request.settings.keep_missing and not request.allow_removal and build.store.current() and not build.previous:
        raise RobodataError(
            f"Without its manifest, {build.store.location} can be built only from the recordings that are present, "
            "and archived episodes would be lost. Copy it away first, then run with `allow_removal`."
        )
    found = intake.survey_with_cache(listing, request.settings, build.store.cache, build.run.force)
    decisions = None
    while True:
        taken = intake.take_in(found, request.settings, request.name, build.previous, request.settle_seconds, decisions)
        try:
            return _Conversion(build, request, taken).run()
        except DamageFoundError:
            decisions = taken.plan.decisions
        except FourthChannelVariesError as error:
            decisions = fourth_varies(taken.plan.decisions, str(error))


class _Conversion:
    def __init__(self, build: Build, request: Request, taken: Intake) -> None:
        self._build, self._request, self._settings = build, request, request.settings
        self._survey, self._plan, self._waiting = taken.survey, taken.plan, taken.waiting
        self._rejected = list(taken.plan.rejected)
        self._recorded = self._settings.model_dump(mode="json", exclude={"crop"}) | {
            "stats": stats_options(self._settings.stats)
        }

    def run(self) -> BuildResult:
        build, plan, request = self._build, self._plan, self._request
        if not plan.episodes:
            return self._nothing_ready()
        if plan.fps is None:
            raise intake.no_rate(request.origin)
        self._refuse_if_strict()
        info, sources = episodes_of(plan, self._survey.listing.folder, self._settings)
        choose_features(info, self._settings.stats.features)
        build.ledger.take_digests(sources, build.workers, build.run.progress)
        lineup = self._lineup(sources)
        self._distrust_lost_chunks(lineup)
        seated = [seat.source for seat in lineup.seats if seat.source]
        # Before hours of encoding, find out whether the episodes without a source can stay.
        if self._records(lineup, None, sources, info) is None:
            return self._nothing_ready()
        outcomes = build.make(seated, self._settings.stats.video_frames_per_episode)
        self._sort_out(seated, outcomes)
        self._refuse_if_strict()
        found = self._records(lineup, outcomes, sources, info)
        if found is None or not outcomes:
            return self._nothing_ready()
        records, moved = found
        tasks, task_runs = number_tasks(records)
        blueprint = Blueprint(
            info=info,
            records=records,
            stats=self._settings.stats,
            settings=self._recorded,
            tasks=tasks,
            task_runs=task_runs,
            schema=plan.schema,
            decisions=plan.decisions,
            labels=[column.name for column in plan.columns if column.kind == "labels"],
        )
        if kept := [record.source for record in records if record.missing]:
            plan.notices.append(
                f"`keep_missing` keeps {len(kept)} episodes whose recordings are gone: {some(kept, 3)}."
            )
        held = {record.source for record in records}
        rejected = [
            replace(one, reason=f"{one.reason}. What was published of it stays") if one.source in held else one
            for one in self._rejected
        ]
        report = {"rejected": rejected, "waiting": self._waiting.sources, "moved": moved}
        return build.publish(blueprint, seated, request.name, notices=plan.notices, warnings=plan.warnings, **report)

    def _lineup(self, sources: Sequence[Source]) -> roster.Roster:
        build, request = self._build, self._request
        held_up = {*(one.source for one in self._rejected), *self._waiting.sources, *self._waiting.busy}
        unread = {
            path for path, contents in self._survey.contents.items() if not contents.episodes and contents.notices
        }
        folders = tuple(f"{path}/" for path in self._survey.listing.refused)

        def is_held_up(record: EpisodeRecord) -> bool:
            return bool({record.source, record.recording} & (held_up | unread)) or record.recording.startswith(folders)

        published = build.previous.episodes if build.previous else []
        lineup = roster.draw_up(
            published, sources, build.ledger, self._settings, self._plan.excluded, is_held_up, request.allow_removal
        )
        if request.limit is not None and request.limit < len(sources):
            first = {source.name for source in sources[: request.limit]}
            lineup.seats = [seat for seat in lineup.seats if seat.old or (seat.source and seat.source.name in first)]
            self._plan.notices.append(
                f"A trial of the first {request.limit} of {len(sources)} episodes; a full run reuses them."
            )
        return lineup

    def _distrust_lost_chunks(self, lineup: roster.Roster) -> None:
        """Zarr reads a missing chunk as zeros, so a half-finished copy would look like a changed episode."""
        for seat in lineup.seats:
            if not seat.source or not seat.old or self._build.run.force:
                continue
            lost = [key for key in seat.source.absent_chunks if key not in seat.old.absent_chunks]
            if lost and not self._build.ledger.twins(seat.source):
                reason = (
                    f"chunks of '{some(lost)}' are gone. Copy them again, or use `force` if they are meant as zeros"
                )
                self._rejected.append(Rejection(seat.source.name, reason))
                seat.source = None

    def _sort_out(self, sources: list[Source], outcomes: dict[str, EpisodeRecord | Failure]) -> None:
        """Leaves only good records in `outcomes`. What changed while it was read waits; what failed is set aside."""
        read = [one for one in sources if one.name in self._build.made or isinstance(outcomes[one.name], Failure)]
        for name in self._changed(read, outcomes):
            del outcomes[name]
            self._waiting.sources.append(name)
        for name, outcome in list(outcomes.items()):
            if isinstance(outcome, Failure):
                del outcomes[name]
                self._rejected.append(Rejection(name, outcome.reason))

    def _changed(self, read: list[Source], outcomes: dict[str, EpisodeRecord | Failure]) -> list[str]:
        if not read:
            return []
        listing = discover(current_root(self._request.origin))
        recordings = {source.recording for source in read}
        listing.recordings = [recording for recording in listing.recordings if recording.path in recordings]
        now = {episode.source: episode for episode in survey(listing, self._settings, self._survey.memo).episodes}
        before = {episode.source: episode for episode in self._survey.episodes}
        changed, doubtful, session = [], [], uuid.uuid4().hex
        for source in read:
            episode = now.get(source.name)
            if episode and episode.signature == source.signature:
                continue
            # A file that grows changes all the time, so there the content has to tell.
            if episode and episode.label and episode.streams == before[source.name].streams:
                doubtful.append(DigestTask(replace(source, session=session), list(source.recipes)))
            else:
                changed.append(source.name)
        for task, digests in zip(doubtful, self._build.workers.map(doubtful, light=True), strict=True):
            record = outcomes[task.source.name]
            if isinstance(record, EpisodeRecord) and digests != {
                name: one.digest for name, one in record.parts.items()
            }:
                changed.append(task.source.name)
        return changed

    def _records(
        self,
        lineup: roster.Roster,
        outcomes: Mapping[str, EpisodeRecord | Failure] | None,
        sources: Sequence[Source],
        info: Info,
    ) -> tuple[list[EpisodeRecord], list[Move]] | None:
        """The next version's episodes, and those whose index changes. Without `outcomes`, only a rehearsal.

        None if a published episode has to be made again, but is still being written.
        """
        previous = self._build.previous
        recipes = defaultdict(set)
        for source in sources:
            for part, recipe in source.recipes.items():
                recipes[part].add(recipe)
        same_shaping = (
            previous is not None
            and previous.features == features_key(info)
            and all(previous.settings.get(key) == self._recorded[key] for key in _SHAPING)
        )
        records: list[EpisodeRecord] = []
        moved, lost = list(lineup.removed), []
        for seat in lineup.seats:
            if seat.source and outcomes is None:
                continue
            record = outcomes.get(seat.source.name) if outcomes and seat.source else None
            if not isinstance(record, EpisodeRecord):
                record = seat.old and roster.carried_over(seat.old, recipes, same_shaping, self._build.ledger)
            if seat.old and record is None:
                if {seat.old.source, seat.old.recording} & {*self._waiting.sources, *self._waiting.busy}:
                    return None
                lost.append(seat.old.source)
                moved.append(Move(seat.old.source, seat.old_index, None))
            elif seat.old and record and seat.old_index != len(records):
                moved.append(Move(record.source, seat.old_index, len(records)))
            records += [record] if record else []
        if lost and not self._request.allow_removal:
            raise RobodataError(
                f"{some(lost, 3)} cannot be read now, and cannot stay as published, because the features or settings "
                "have changed or its files are damaged. Nothing was changed. Restore the recordings or the settings, "
                f"or run once with `allow_removal` (--allow-removal) to remove them. {intake.reasons(self._rejected)}"
            )
        return records, sorted(moved, key=lambda move: move.old)

    def _refuse_if_strict(self) -> None:
        if self._settings.strict and self._rejected:
            raise RobodataError(
                f"With `strict`, nothing is published while an episode is bad. {intake.reasons(self._rejected)}"
            )

    def _nothing_ready(self) -> BuildResult:
        if not self._waiting.sources:
            why = (
                intake.reasons(self._rejected) or " ".join(self._plan.notices) or "Its recordings hold no episodes yet."
            )
            raise RobodataError(f"{self._request.origin} has no usable episode, so nothing was published. {why}")
        return self._build.nothing_ready(self._request.name, self._waiting.sources, self._rejected)
