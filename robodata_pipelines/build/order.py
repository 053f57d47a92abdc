"""Which episodes the next version has, and in what order: published ones keep their places, and new ones follow."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from robodata_pipelines.build.part_cache import Ledger
from robodata_pipelines.build.pieces import Source
from robodata_pipelines.build.result import Move
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.published.manifest import EpisodeRecord, Part
from robodata_pipelines.recordings.mapping.plan import given_task, is_excluded
from robodata_pipelines.recordings.model import Facts, RawEpisode
from robodata_pipelines.settings.options import DatasetSettings


@dataclass(eq=False)
class Seat:
    """A place in the next version: its source, what was published there, or both."""

    source: Source | None
    old: EpisodeRecord | None = None
    old_index: int = -1


@dataclass
class Roster:
    seats: list[Seat]
    removed: list[Move] = field(default_factory=list)


def _as_raw(record: EpisodeRecord) -> RawEpisode:
    label = record.source.removeprefix(record.recording).removeprefix(":")
    return RawEpisode(record.recording, label, "", (), "", facts=Facts(tasks=record.tasks))


def draw_up(
    published: Sequence[EpisodeRecord],
    sources: Sequence[Source],
    ledger: Ledger,
    settings: DatasetSettings,
    excluded: Mapping[str, str],
    is_held_up: Callable[[EpisodeRecord], bool],
    allow_removal: bool,
) -> Roster:
    """`is_held_up` tells a source that cannot be used now from one that is gone. `excluded` gives signatures."""
    seats = [Seat(None, record, index) for index, record in enumerate(published)]
    new = _seat(sources, seats, ledger, settings.keep_missing)
    roster = Roster([])
    vanished = []
    names = {source.name for source in sources}
    # When others have just gone, a name that is being written again most likely went with them.
    absent = (seat.old for seat in seats if seat.old and not seat.source and seat.old.source not in excluded)
    was_archived = settings.keep_missing and any(not old.missing and not is_held_up(old) for old in absent)
    for seat in seats:
        assert seat.old is not None
        if seat.source is None:
            # Where recordings are archived, a file with the same name need not be the same take.
            signature = excluded.get(seat.old.source)
            failed = signature == seat.old.signature if settings.keep_missing else signature is not None
            unwanted = failed or is_excluded(_as_raw(seat.old), settings)
            gone = not unwanted and (seat.old.missing or was_archived or not is_held_up(seat.old))
            if unwanted or (gone and not settings.keep_missing):
                roster.removed.append(Move(seat.old.source, seat.old_index, None))
                vanished += [seat.old.source] * gone
                continue
            name = f"{seat.old.source} (index {seat.old_index})" if seat.old.source in names else seat.old.source
            task = given_task(_as_raw(seat.old), settings)
            tasks = ((task, seat.old.length),) if task else seat.old.tasks
            seat.old = replace(seat.old, source=name, tasks=tasks, missing=gone)
        roster.seats.append(seat)
    check_removal(vanished, len(published), allow_removal)
    roster.seats += [Seat(source) for source in new]
    return roster


def check_removal(vanished: Sequence[str], published: int, allowed: bool) -> None:
    """So many at once are more likely a lost mount or a slip than a decision."""
    if len(vanished) > 3 and len(vanished) * 5 > published and not allowed:
        raise RobodataError(
            f"{len(vanished)} of the {published} published episodes have vanished from the recordings "
            f"({some(vanished, 3)}), so nothing was changed. Restore them; or run once with `allow_removal` "
            "(--allow-removal) to remove them; or set `keep_missing: true` if they were archived."
        )


def _seat(sources: Sequence[Source], seats: list[Seat], ledger: Ledger, keep_missing: bool) -> list[Source]:
    """Seats each source where it was, or where its content was, or where its name was. Returns the others."""
    by_name = {seat.old.source: seat for seat in seats if seat.old}
    by_record = {id(seat.old): seat for seat in seats}

    def unchanged(source: Source) -> list[Seat]:
        seat = by_name.get(source.name)
        if seat is None or seat.old is None:
            return []
        return [seat] if seat.old.signature == source.signature or seat in same_content(source) else []

    def same_content(source: Source) -> list[Seat]:
        return [by_record[id(twin)] for twin in ledger.twins(source) if id(twin) in by_record]

    def same_name(source: Source) -> list[Seat]:
        seat = by_name.get(source.name)
        return [seat] if seat and seat.old and (not keep_missing or is_correction(seat)) else []

    def is_correction(seat: Seat) -> bool:
        """After archiving, a recorder starts its numbers again. Only a lone change among the others is a retake."""
        present = [one for one in seats if one.old and not one.old.missing]
        return len(present) > 1 and [one for one in present if one.source is None] == [seat]

    for candidates in (unchanged, same_content, same_name):
        unseated = []
        for source in sources:
            if seat := next((seat for seat in candidates(source) if seat.source is None), None):
                seat.source = source
            else:
                unseated.append(source)
        sources = unseated
    return list(sources)


def carried_over(
    record: EpisodeRecord, recipes: Mapping[str, Collection[str]], same_shaping: bool, ledger: Ledger
) -> EpisodeRecord | None:
    """A published episode without a usable source, if its parts are whole and fit the current settings."""
    parts: dict[str, Part] = {}
    for name, wanted in recipes.items():
        own = record.parts.get(name)
        fitting = (part for part in (own, *record.parts.values()) if part and part.recipe in wanted)
        part = next(fitting, own if same_shaping else None)
        if part is None or not ledger.is_sound(part):
            return None
        parts[name] = part
    return replace(record, parts=parts)
