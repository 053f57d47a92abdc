"""Which episodes the next version has, and in what order: published ones keep their places, and new ones follow."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from robodata_pipelines.engine.offer import Episode, Offer
from robodata_pipelines.engine.result import Move
from robodata_pipelines.engine.seating import Likeness, Seat, seat_episodes
from robodata_pipelines.manifest.records import Dropped, EpisodeRecord, Reviewed
from robodata_pipelines.recordings.mapping.selection import given_task, is_excluded
from robodata_pipelines.recordings.model import Facts, RawEpisode
from robodata_pipelines.remarks import Level, concerned
from robodata_pipelines.settings.decisions import Decision
from robodata_pipelines.settings.options import DatasetSettings

_RENAMED = re.compile(r" \(index \d+\)$")


@dataclass
class EpisodeOrder:
    """The places of the next version, and the published episodes that get none."""

    seats: list[Seat] = field(default_factory=list)
    removed: list[Move] = field(default_factory=list)
    vanished: list[str] = field(default_factory=list)
    """Those of the removed that no setting leaves out."""
    reviewed: Reviewed = field(default_factory=Reviewed)
    """What the review has changed among the published episodes that are not offered."""

    def follow(self, decision: Decision, old: EpisodeRecord) -> EpisodeRecord | None:
        name = old.original or old.source
        if decision.decision == "drop":
            self.reviewed += Reviewed((Dropped(name, old.identity, old.length, old.tasks[0][0], old.attributes),))
            return None
        self.reviewed += Reviewed(corrected=(name,) * bool(decision.task))
        return replace(old, tasks=((decision.task, old.length),)) if decision.task else old

    @property
    def episodes(self) -> list[Episode]:
        return [seat.episode for seat in self.seats if seat.episode]

    def fill(
        self, made: Mapping[str, EpisodeRecord], keep: Callable[[EpisodeRecord], EpisodeRecord | None]
    ) -> tuple[list[EpisodeRecord], list[Move]]:
        """The next version's episodes, and those whose index changes. `keep` is asked for a place without a new one."""
        records: list[EpisodeRecord] = []
        moved = list(self.removed)
        for seat in self.seats:
            record = (seat.episode and made.get(seat.episode.source)) or (seat.old and keep(seat.old))
            if seat.old and (record is None or seat.old_index != len(records)):
                moved.append(Move((record or seat.old).source, seat.old_index, len(records) if record else None))
            records += [record] if record else []
        return records, sorted(moved, key=lambda move: move.old)


def draw_up(
    published: Sequence[EpisodeRecord], before: DatasetSettings, offer: Offer, likeness: Likeness, is_other_source: bool
) -> EpisodeOrder:
    """`before` are the settings of the last build."""
    seats = [Seat(None, record, index) for index, record in enumerate(published)]
    new = seat_episodes(offer.episodes, seats, likeness, offer.settings.keep_missing, is_other_source)
    order, absentees = EpisodeOrder(), _Absentees(seats, before, offer, is_other_source)
    absent = [seat.old for seat in seats if seat.old and not seat.episode]
    decided = _decisions_on(absent, offer)
    for seat in seats:
        if (old := seat.old) and seat.episode is None:
            seat.old = absentees.fate(old, seat.old_index)
            if seat.old and (decision := decided.get(old.source)):
                seat.old = order.follow(decision, seat.old)
            if seat.old is None or (seat.old.missing and not offer.settings.keep_missing):
                order.removed.append(Move(old.source, seat.old_index, None))
                order.vanished += [old.source] if seat.old else []
                continue
        order.seats.append(seat)
    order.seats += [Seat(episode) for episode in new]
    if offer.is_ordered and all(seat.episode for seat in order.seats):
        places = {episode.source: place for place, episode in enumerate(offer.episodes)}
        order.seats.sort(key=lambda seat: places[seat.episode.source] if seat.episode else 0)
    return order


def _decisions_on(absent: Sequence[EpisodeRecord], offer: Offer) -> dict[str, Decision]:
    """The others take part, so that a decision on one of them does not pass to an absent copy."""
    if not (absent and offer.review.decisions):
        return {}
    identities = {one.source: one.lineage.identity for one in offer.episodes}
    identities |= {one.source: one.identity for one in offer.reviewed.dropped}
    return offer.review.by_episode(identities | {one.source: one.identity for one in absent})


class _Absentees:
    """Decides what becomes of the published episodes for which nothing is offered."""

    def __init__(self, seats: list[Seat], before: DatasetSettings, offer: Offer, is_other_source: bool) -> None:
        self._before, self._offer, self._keeps = before, offer, offer.settings.keep_missing
        self._is_other_source = is_other_source and self._keeps
        self._offered = {episode.source for episode in offer.episodes}
        self._is_split = {episode.recording: episode.source != episode.recording for episode in offer.episodes}
        self._has_moved = any(seat.old.source != seat.episode.source for seat in seats if seat.old and seat.episode)
        self._held_up = {
            *concerned(offer.remarks, Level.SET_ASIDE),
            *concerned(offer.remarks, Level.WAITING),
            *offer.busy,
        }
        self._dropped = {(one.source, one.identity) for one in offer.reviewed.dropped}
        self._unread = tuple(f"{path}/" for path in offer.unread)
        # When others have just gone, a name that is being written again most likely went with them.
        absent = (seat.old for seat in seats if seat.old and not seat.episode and seat.old.source not in offer.excluded)
        self._was_archived = self._keeps and any(not old.missing and self._is_gone(old) for old in absent)

    def _is_gone(self, old: EpisodeRecord) -> bool:
        """Rather than unusable for now."""
        return not {old.source, old.recording} & self._held_up and not f"{old.recording}/".startswith(self._unread)

    def _is_cut_anew(self, old: EpisodeRecord) -> bool:
        """Whether its recording is there, and now holds other episodes."""
        if old.missing or self._is_other_source or not self._is_gone(old) or old.recording not in self._is_split:
            return False
        cuts = {
            (one.split_on, one.episode_length)
            for one in (self._before.at(old.recording), self._offer.settings.at(old.recording))
        }
        return len(cuts) > 1 or self._is_split[old.recording] != (old.source != old.recording)

    def _is_left_out(self, old: EpisodeRecord) -> bool:
        """Where recordings are archived, an excluded one with the same name need not be the same take."""
        signature = self._offer.excluded.get(old.source)
        if signature is None or not self._keeps or signature == old.signature:
            return signature is not None
        return self._offer.is_numbered and not (old.missing or self._has_moved or self._is_other_source)

    def fate(self, old: EpisodeRecord, index: int) -> EpisodeRecord | None:
        """None if the settings leave it out. Otherwise its record, which says whether its source is gone."""
        settings, offer = self._offer.settings, self._offer
        is_gone = old.missing or self._is_other_source or self._was_archived or self._is_gone(old)
        has_lost_its_folder = any(
            old.recording.startswith(f"{one}/") for one in self._before._folders.keys() - settings._folders.keys()
        )
        is_detached = old.is_detached or (self._keeps and is_gone and (self._is_other_source or has_lost_its_folder))
        # Its name may mean another take by now. Then only a name of its own reaches it.
        is_shadowed = (old.missing or self._was_archived) and old.source in offer.excluded
        is_ambiguous = self._keeps and is_gone and (self._is_other_source or offer.is_numbered or is_shadowed)
        is_renamed = bool(_RENAMED.search(old.source))
        name = (
            f"{old.source} (index {index})"
            if old.source in self._offered or (is_ambiguous and not is_renamed)
            else old.source
        )
        label = old.source.removeprefix(old.recording).removeprefix(":")
        raw = RawEpisode(old.recording, label, "", (), "", facts=Facts(tasks=old.tasks, attributes=old.attributes))
        if is_ambiguous or is_renamed or (offer.is_numbered and self._keeps):
            raw = replace(raw, recording=name, label="", names=())
        is_dropped = self._dropped and (_RENAMED.sub("", old.original or old.source), old.identity) in self._dropped
        is_elsewhere = is_dropped or old.lineage.take in offer.elsewhere
        if is_elsewhere or self._is_left_out(old) or self._is_cut_anew(old) or is_excluded(raw, settings):
            return None
        task = given_task(raw, settings, by_name_only=is_detached)
        tasks = ((task, old.length),) if task else old.tasks
        return replace(old, source=name, tasks=tasks, missing=is_gone, is_detached=is_detached)
