"""What a build refuses to do to published episodes, and what it keeps of those whose sources it cannot use."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from robodata_pipelines.build.blueprint import features_key
from robodata_pipelines.build.offer import Offer
from robodata_pipelines.build.order import EpisodeOrder, Seat, Twins
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.published.records import COPIED, EpisodeRecord, Manifest, Part
from robodata_pipelines.remarks import Level, Remark, concerned, reasons, set_aside
from robodata_pipelines.settings.options import SHAPING, DatasetSettings


def distrust_lost_chunks(order: EpisodeOrder, twins: Twins) -> Iterator[Remark]:
    """Zarr reads a missing chunk as zeros, so a half-finished copy would look like a changed episode."""
    for seat in order.seats:
        if seat.episode and seat.old:
            lost = some(key for key in seat.episode.absent_chunks if key not in seat.old.absent_chunks)
            if lost and not twins(seat.episode):
                reason = f"chunks of '{lost}' are gone. Copy them again, or use `force` if they are meant as zeros"
                yield set_aside("lost_chunks", seat.episode.source, reason)
                seat.episode = None


def refuse_if_strict(settings: DatasetSettings, remarks: Sequence[Remark]) -> None:
    if settings.strict and reasons(remarks):
        raise RobodataError(f"With `strict`, nothing is published while an episode is bad. {reasons(remarks)}")


class Keeper:
    """Keeps a published episode without a usable source, if its parts are whole and fit the current settings."""

    def __init__(self, offer: Offer, previous: Manifest | None, is_sound: Callable[[Part], bool]) -> None:
        self._offer, self._is_sound = offer, is_sound
        self._recipes: dict[str, set[str]] = defaultdict(set, {name: set() for name in offer.episodes[0].copies})
        for name, recipe in {pair for episode in offer.episodes for pair in episode.recipes.items()}:
            self._recipes[name].add(recipe)
        self._same_shaping = (
            previous is not None
            and previous.features == features_key(offer.info)
            and _shaping(previous.made_with) == _shaping(offer.settings)
        )

    def __call__(self, record: EpisodeRecord) -> EpisodeRecord | None:
        parts = {}
        for name, wanted in self._recipes.items():
            own = record.parts.get(name)
            fitting = (part for part in (own, *record.parts.values()) if part and part.recipe in wanted)
            part = next(fitting, own if self._same_shaping else None)
            # A camera is copied in all episodes or in none.
            if part is None or not self._is_sound(part) or (part.recipe == COPIED if wanted else not part.span):
                return None
            parts[name] = part
        return replace(record, parts=parts)

    def must_wait(self, seats: Iterable[Seat], remarks: Sequence[Remark], allow_removal: bool) -> bool:
        """For places without a new episode: whether one that cannot stay is still being written. Raises on a loss."""
        lost = [seat.old for seat in seats if seat.old and not self(seat.old)]
        if {*concerned(remarks, Level.WAITING), *self._offer.busy} & {
            name for old in lost for name in (old.source, old.recording)
        }:
            return True
        if lost and not allow_removal:
            raise RobodataError(
                f"{some((old.source for old in lost), 3)} cannot be read now, and cannot stay as published, because "
                "the features or settings have changed or its files are damaged. Nothing was changed. Restore the "
                "recordings or the settings, or run once with `allow_removal` (--allow-removal) to remove them. "
                f"{reasons(remarks)}"
            )
        return False


def _shaping(settings: DatasetSettings) -> dict[str, Any]:
    return settings.model_dump(include={*SHAPING})
