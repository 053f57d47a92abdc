"""Finds, for each offered episode, the published one that it is."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from robodata_pipelines.engine.offer import Episode
from robodata_pipelines.manifest.records import EpisodeRecord


class Likeness(Protocol):
    """Compares an offered episode with records of what was made before."""

    def twins(self, episode: Episode) -> list[list[EpisodeRecord]]:
        """The records made from the same content: those with its name, then all."""

    def shares_a_part(self, episode: Episode, record: EpisodeRecord) -> bool: ...


@dataclass(eq=False, slots=True)
class Seat:
    """A place in the next version: the episode that is offered for it, what was published there, or both."""

    episode: Episode | None
    old: EpisodeRecord | None = None
    old_index: int = -1
    is_retake: bool = False
    """Whether the episode has only the name in common with what was published."""


def seat_episodes(
    episodes: Sequence[Episode], seats: list[Seat], likeness: Likeness, keep_missing: bool, is_other_source: bool
) -> list[Episode]:
    """Seats each episode where it was, or where its content was, or where its name was. Returns the others."""
    by_name = {seat.old.source: seat for seat in seats if seat.old}
    by_record = {id(seat.old): seat for seat in seats}
    queues: dict[int, tuple[object, Iterator[Seat]]] = {}

    def unchanged(episode: Episode) -> list[Seat]:
        seat = by_name.get(episode.source)
        if seat is None or seat.old is None:
            return []
        if seat.old.signature == episode.signature or any(one is seat.old for one in likeness.twins(episode)[0]):
            return [seat]
        if not episode.reading or seat.old.reading or seat.old.length != episode.length:
            return []
        # Format 1 noted no `reading`, and misread some parts. The others show that it is the same take, if any is left.
        summaries = [summary for part in seat.old.parts.values() for summary in part.pictures.values()]
        is_blank = bool(summaries) and all(summary.black == 1 for summary in summaries)
        return [seat] if is_blank or likeness.shares_a_part(episode, seat.old) else []

    def same_content(episode: Episode) -> Iterator[Seat]:
        """A list that many episodes share is gone through once."""
        for group in likeness.twins(episode):
            found = (by_record[id(twin)] for twin in group if id(twin) in by_record)
            for seat in queues.setdefault(id(group), (group, found))[1]:  # noqa: UP028 (that would close the queue)
                yield seat

    def seat_by(
        candidates: Callable[[Episode], Iterable[Seat]], waiting: Iterable[Episode], is_retake: bool = False
    ) -> list[Episode]:
        unseated = []
        for episode in waiting:
            if seat := next((seat for seat in candidates(episode) if seat.episode is None), None):
                seat.episode, seat.is_retake = episode, is_retake
            else:
                unseated.append(episode)
        return unseated

    rest = seat_by(same_content, seat_by(unchanged, episodes))
    # After archiving, a recorder starts its numbers again. A retake is a lone change, or one inside a known file.
    present = [seat for seat in seats if seat.old and not seat.old.missing]
    free = [seat for seat in present if seat.episode is None]
    if keep_missing:
        is_lone = len(free) == 1 < len(present) and not is_other_source
        still_there = {seat.episode.recording for seat in seats if seat.episode and not is_other_source}
        by_name = {one.old.source: one for one in free if one.old and (is_lone or one.old.recording in still_there)}
    return seat_by(lambda episode: [by_name[episode.source]] if episode.source in by_name else [], rest, is_retake=True)
