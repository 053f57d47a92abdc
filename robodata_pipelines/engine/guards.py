"""What a build refuses to do to published episodes, and what it keeps of those whose sources it cannot use."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from robodata_pipelines.engine.blueprint import features_key
from robodata_pipelines.engine.offer import Offer
from robodata_pipelines.engine.order import EpisodeOrder
from robodata_pipelines.engine.seating import Likeness, Seat
from robodata_pipelines.errors import PassingError, RobodataError, some
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord, Manifest, Part
from robodata_pipelines.manifest.state import Published
from robodata_pipelines.remarks import INTERRUPTED, Level, Remark, concerned, reasons, set_aside, warning
from robodata_pipelines.settings.functions import digests_of
from robodata_pipelines.settings.options import NAMING_FEATURES, SHAPING, DatasetSettings


def distrust_lost_chunks(order: EpisodeOrder, likeness: Likeness) -> Iterator[Remark]:
    """Zarr reads a missing chunk as zeros, so a half-finished copy would look like a changed episode."""
    for seat in order.seats:
        if seat.episode and seat.old and seat.episode.absent_chunks:
            lost = some(key for key in seat.episode.absent_chunks if key not in seat.old.absent_chunks)
            if lost and not any(likeness.twins(seat.episode)):
                reason = f"chunks of '{lost}' are gone. Copy them again, or use `force` if they are meant as zeros"
                yield set_aside("lost_chunks", seat.episode.source, reason)
                seat.episode = None


def refuse_many_vanished(order: EpisodeOrder, published: int) -> None:
    """So many at once are more likely a lost mount or a slip than a decision."""
    if len(order.vanished) > 3 and len(order.vanished) * 5 > published:
        raise RobodataError(
            f"{len(order.vanished)} of the {published} published episodes have vanished from the recordings "
            f"({some(order.vanished, 3)}), so nothing was changed. Restore them; or run once with `allow_removal` "
            "(--allow-removal) to remove them; or set `keep_missing: true` if they were archived."
        )


def refuse_losing_archived(order: EpisodeOrder, previous: Manifest, keeps_missing: bool) -> None:
    """The dataset holds the only copy of these, so a forgotten `--config` must not remove or replace them."""
    if keeps_missing or not previous.made_with.keep_missing:
        return
    replaced = [seat.old.source for seat in order.seats if seat.old and seat.is_retake]
    if lost := order.vanished + replaced:
        raise RobodataError(
            f"The last build had `keep_missing: true`, and this one does not. It would delete the only copy of "
            f"{some(lost, 3)}, so nothing was changed. Set `keep_missing: true` again, or run once with "
            "`allow_removal` (--allow-removal)."
        )


_REMEDIES = {
    "convert": "To have both, use `robodata merge`, or set `keep_missing: true`. To replace them, run once with "
    "`allow_removal` (--allow-removal).",
    "merge": "List that member again, or set `keep_missing: true`. To remove its episodes, run once with "
    "`allow_removal` (--allow-removal).",
} | dict.fromkeys(("crop", "export"), "Choose another destination, or replace it with `force`.")


def refuse_other_source(order: EpisodeOrder, before: str, now: str, operation: str) -> None:
    """For a source in another place. `before` is empty if the manifest does not say where the last one was."""
    published = [seat for seat in order.seats if seat.old and not seat.old.missing]
    is_known = any(seat.episode and not seat.is_retake for seat in published)
    lost = order.vanished + [seat.old.source for seat in published if seat.old and (seat.is_retake or not is_known)]
    if lost and (before or not is_known):
        raise RobodataError(
            f"The output was built from {before or 'other recordings'}, and {now} lacks its episodes "
            f"{some(lost, 3)}. Nothing was changed. {_REMEDIES[operation]}"
        )


def refuse_lost_features(published: Published, offer: Offer, force: bool) -> None:
    """A feature goes only when a setting says so. `force` gives up numbers too, but no camera."""
    old, new = published.manifest, offer.settings
    lost = {name: one for name, one in published.features.items() if name not in offer.info.features}
    if not lost:
        return
    if _values(old.made_with, NAMING_FEATURES) != _values(new, NAMING_FEATURES):
        # The settings explain only those whose keys are still in the recordings.
        lost = {
            name: one for name, one in lost.items() if old.sources.get(name) and not offer.keys & {*old.sources[name]}
        }
    was_split = {record.recording: record.source != record.recording for record in old.episodes}
    if any(was_split.get(one.recording) == (one.source == one.recording) for one in offer.episodes):
        if lost and not force and old.made_with.split_on == new.split_on:
            raise RobodataError(
                "The recordings are now cut into other episodes, and so the dataset would lose "
                f"{some(map(repr, lost))}. "
                "Nothing was changed. `force` builds it anew."
            )
        return
    has_pictures = any(feature.is_picture for feature in lost.values())
    if lost and (has_pictures or not force):
        raise RobodataError(
            f"The dataset would lose {some(map(repr, lost))}, which the recordings no longer give. Nothing was "
            "changed. "
            f"Restore them, or run once with `allow_removal` (--allow-removal){'' if has_pictures else ' or `force`'}."
        )


def _values(settings: DatasetSettings, names: Collection[str]) -> list[dict[str, Any]]:
    """These settings, for the dataset and for each subfolder that has others."""
    root, *folders = (one.model_dump(include={*names}) for one in (settings, *settings._folders.values()))
    return [root, *(values for values in folders if values != root)]


def fault_of(remarks: Sequence[Remark]) -> type[RobodataError]:
    """The kind of error for a build that fails because episodes were set aside."""
    return PassingError if any(remark.kind == INTERRUPTED for remark in remarks) else RobodataError


def refuse_if_strict(settings: DatasetSettings, remarks: Sequence[Remark]) -> None:
    if settings.strict and reasons(remarks):
        raise fault_of(remarks)(f"With `strict`, nothing is published while an episode is bad. {reasons(remarks)}")


class Keeper:
    """Keeps a published episode without a usable source, if its parts are whole and fit the current settings."""

    def __init__(self, offer: Offer, previous: Manifest | None, is_intact: Callable[[Part], bool]) -> None:
        self._offer, self._is_sound = offer, is_intact
        self._before = previous.made_with if previous and previous.features == features_key(offer.info) else None
        was = previous.functions if previous else {}
        self._edited = {name for name, digest in digests_of(offer.settings).items() if was.get(name) != digest}

    @cached_property
    def _recipes(self) -> dict[tuple[int, str], set[str]]:
        """By the settings of a folder, and by part."""
        recipes = defaultdict(set)
        for episode in self._offer.episodes:
            for name, recipe in episode.recipes.items():
                recipes[id(self._offer.settings.at(episode.recording)), name].add(recipe)
        return recipes

    def __call__(self, record: EpisodeRecord) -> EpisodeRecord | None:
        parts, like, place = {}, self._offer.episodes[0], "" if record.is_detached else record.recording
        settings = self._offer.settings.at(place)
        same_shaping = self._before and _values(self._before.at(place), SHAPING)[0] == _values(settings, SHAPING)[0]
        for name in (*like.recipes, *like.copies):
            wanted = self._recipes[id(settings), name]
            own = record.parts.get(name)
            fitting = (part for part in (own, *record.parts.values()) if part and part.recipe in wanted)
            is_edited = name == TABLE and any(one.function in self._edited for one in settings.features.values())
            part = next(fitting, own if same_shaping and not is_edited else None)
            if part is None or not self._is_sound(part):
                return None
            parts[name] = part
        return replace(record, parts=parts)

    def trimmed_otherwise(self, records: Iterable[EpisodeRecord]) -> list[Remark]:
        before, now = self._before, self._offer.settings
        gone = [
            one.source
            for one in records
            if before and one.missing and before.at(one.recording).trim != now.at(one.recording).trim
        ]
        text = "Its recording is gone, so it keeps its length although `trim` has changed."
        return [warning("not_trimmed", text, gone)] * bool(gone)

    def must_wait(self, seats: Iterable[Seat], remarks: Sequence[Remark], allow_removal: bool) -> bool:
        """For places without a new episode: whether one that cannot stay is still being written. Raises on a loss."""
        lost = [seat.old for seat in seats if seat.old and not self(seat.old)]
        if {*concerned(remarks, Level.WAITING), *self._offer.busy} & {
            name for old in lost for name in (old.source, old.recording)
        }:
            return True
        if lost and not allow_removal:
            raise fault_of(remarks)(
                f"{some((old.source for old in lost), 3)} cannot be read now. The earlier copy cannot stay as "
                "published either, because the features or settings have changed, or its files are damaged. Nothing "
                "was changed. Restore the recordings or the settings, or remove it with `allow_removal` "
                "(--allow-removal). "
                f"{reasons(remarks)}"
            )
        return False
