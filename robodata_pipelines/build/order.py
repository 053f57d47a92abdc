"""Which episodes the next version has, and in what order: published ones keep their places, and new ones follow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from robodata_pipelines.build.offer import Episode, Offer
from robodata_pipelines.build.result import Move
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.published.records import EpisodeRecord
from robodata_pipelines.recordings.mapping.selection import given_task, is_excluded
from robodata_pipelines.recordings.model import Facts, RawEpisode
from robodata_pipelines.remarks import Level, concerned

Twins = Callable[[Episode], list[EpisodeRecord]]
"""Gives the records that were made from the same content as an episode."""


@dataclass(eq=False)
class Seat:
    """A place in the next version: the episode that is offered for it, what was published there, or both."""

    episode: Episode | None
    old: EpisodeRecord | None = None
    old_index: int = -1


@dataclass
class EpisodeOrder:
    """The places of the next version, and the published episodes that get none."""

    seats: list[Seat] = field(default_factory=list)
    removed: list[Move] = field(default_factory=list)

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


def draw_up(published: Sequence[EpisodeRecord], offer: Offer, twins: Twins, allow_removal: bool) -> EpisodeOrder:
    settings, excluded = offer.settings, offer.excluded
    seats = [Seat(None, record, index) for index, record in enumerate(published)]
    new = _seat(offer.episodes, seats, twins, settings.keep_missing)
    order, vanished = EpisodeOrder(), []
    places = {episode.source: place for place, episode in enumerate(offer.episodes)}
    held_up = {*concerned(offer.remarks, Level.SET_ASIDE), *concerned(offer.remarks, Level.WAITING), *offer.busy}
    unread = tuple(f"{path}/" for path in offer.unread)

    def is_gone(old: EpisodeRecord) -> bool:
        """Rather than unusable for now."""
        return not {old.source, old.recording} & held_up and not f"{old.recording}/".startswith(unread)

    # When others have just gone, a name that is being written again most likely went with them.
    absent = (seat.old for seat in seats if seat.old and not seat.episode and seat.old.source not in excluded)
    was_archived = settings.keep_missing and any(not old.missing and is_gone(old) for old in absent)
    for seat in seats:
        if (old := seat.old) and seat.episode is None:
            label = old.source.removeprefix(old.recording).removeprefix(":")
            raw = RawEpisode(old.recording, label, "", (), "", facts=Facts(tasks=old.tasks))
            # Where recordings are archived, a file with the same name need not be the same take.
            failed = excluded.get(old.source) == old.signature if settings.keep_missing else old.source in excluded
            unwanted = failed or is_excluded(raw, settings)
            gone = not unwanted and (old.missing or was_archived or is_gone(old))
            if unwanted or (gone and not settings.keep_missing):
                order.removed.append(Move(old.source, seat.old_index, None))
                vanished += [old.source] * gone
                continue
            name = f"{old.source} (index {seat.old_index})" if old.source in places else old.source
            task = given_task(raw, settings)
            seat.old = replace(old, source=name, tasks=((task, old.length),) if task else old.tasks, missing=gone)
        order.seats.append(seat)
    # So many at once are more likely a lost mount or a slip than a decision.
    if len(vanished) > 3 and len(vanished) * 5 > len(published) and not allow_removal:
        raise RobodataError(
            f"{len(vanished)} of the {len(published)} published episodes have vanished from the recordings "
            f"({some(vanished, 3)}), so nothing was changed. Restore them; or run once with `allow_removal` "
            "(--allow-removal) to remove them; or set `keep_missing: true` if they were archived."
        )
    order.seats += [Seat(episode) for episode in new]
    if offer.is_ordered and all(seat.episode for seat in order.seats):
        order.seats.sort(key=lambda seat: places[seat.episode.source] if seat.episode else 0)
    return order


def _seat(episodes: Sequence[Episode], seats: list[Seat], twins: Twins, keep_missing: bool) -> list[Episode]:
    """Seats each episode where it was, or where its content was, or where its name was. Returns the others."""
    by_name = {seat.old.source: seat for seat in seats if seat.old}
    by_record = {id(seat.old): seat for seat in seats}

    def unchanged(episode: Episode) -> list[Seat]:
        seat = by_name.get(episode.source)
        if seat is None or seat.old is None:
            return []
        return [seat] if seat.old.signature == episode.signature or seat in same_content(episode) else []

    def same_content(episode: Episode) -> list[Seat]:
        return [by_record[id(twin)] for twin in twins(episode) if id(twin) in by_record]

    def same_name(episode: Episode) -> list[Seat]:
        seat = by_name.get(episode.source)
        return [seat] if seat and seat.old and (not keep_missing or is_correction(seat)) else []

    def is_correction(seat: Seat) -> bool:
        """After archiving, a recorder starts its numbers again. Only a lone change among the others is a retake."""
        present = [one for one in seats if one.old and not one.old.missing]
        return len(present) > 1 and [one for one in present if one.episode is None] == [seat]

    for candidates in (unchanged, same_content, same_name):
        unseated = []
        for episode in episodes:
            if seat := next((seat for seat in candidates(episode) if seat.episode is None), None):
                seat.episode = episode
            else:
                unseated.append(episode)
        episodes = unseated
    return list(episodes)
