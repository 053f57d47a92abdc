"""A merge's two sides, and what to tell the user when an episode is on the wrong one."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from robodata_pipelines.engine.source import ListedEpisode, SourceEpisodes, State
from robodata_pipelines.errors import RobodataError, counted, some
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.root import DamagedManifestError
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.recordings.identity import take_of
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.settings.options import MergeSettings
from robodata_pipelines.steps.holdout import side
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root


def held_out_place(training: Location) -> Location:
    return training.parent / f"{training.name}_val"


class Holdout:
    """`remarks` are from the last time that the training side was selected."""

    def __init__(self, settings: MergeSettings, training: Location) -> None:
        self._fraction, self._is_chosen = settings.holdout, "holdout" in settings.model_fields_set
        self._training, self._place, self.remarks = training, held_out_place(training), list[Remark]()

    def held_out_side(self, listed: SourceEpisodes) -> SourceEpisodes:
        return side(listed, self._fraction, held_out=True)

    def training_side(self, listed: SourceEpisodes) -> SourceEpisodes:
        training = side(listed, self._fraction, held_out=False) if self._fraction else listed
        others = [episode for episode in training.episodes if episode.state is State.OTHER_SIDE]
        if others and not training.ready:
            raise RobodataError(
                f"`holdout: {self._fraction:g}` takes all {counted(len(others), 'episode')}, so the training set would "
                "be empty. Nothing was published. Lower `holdout`, or add episodes."
            )
        held = _published(self._place)
        trained = _published(self._training) if others or (held and not self._is_chosen) else []
        leaving = _among(training.ready, held)
        if not self._is_chosen and (leaked := sorted({*leaving} - {*_among(training.ready, trained)})):
            raise RobodataError(
                f"{self._place} holds out {some(leaked, 3)}, and this merge has no `holdout`, so they would enter the "
                "training set. Nothing was changed. Give the same `holdout` (--holdout) as before, or 0 to train on them."
            )
        if not others:
            self.remarks = list(self._about_no_side(held, training, leaving))
        else:
            crossed = leaving + _among(others, trained)
            text = "It has changed sides, between the training set and the held-out set. Evaluate only policies that"
            self.remarks = [warning("changed_sides", f"{text} are trained from now on.", crossed)] * bool(crossed)
        return training

    def _about_no_side(
        self, held: Sequence[IndexEntry], training: SourceEpisodes, shared: list[str]
    ) -> Iterator[Remark]:
        """A held-out side that is published stays, since it may be the only copy of archived episodes."""
        if shared:
            text = f"It is now in the training set, but {self._place} still holds it. Do not evaluate with that."
            yield warning("no_holdout", text, shared)
        dropped = {episode.identity for episode in training.reviewed.dropped}
        if stale := [entry.source for entry in held if entry.identity in dropped]:
            text = (
                f"A review drops it, but {self._place} cannot be empty and still holds it. Do not evaluate with that."
            )
            yield warning("no_holdout", text, stale)
        if self._fraction and training.ready:
            outcome = f"{self._place} stays as it was" if held else "no episode is held out"
            text = f"`holdout: {self._fraction:g}` takes none of the episodes that are there, so {outcome}."
            yield warning("no_holdout", f"{text} Raise it, or add episodes.")


def _published(place: Location) -> list[IndexEntry]:
    with suppress(DamagedManifestError):
        if (snapshot := Snapshot.open(current_root(place))) and snapshot.root.operation == "merge":
            return snapshot.entries
    return []


def _among(episodes: Sequence[ListedEpisode], entries: Sequence[IndexEntry]) -> list[str]:
    """Those that are published there, under the same name or with the same content."""
    takes, names = (
        {take_of(entry.identity) for entry in entries} - {""},
        {(entry.source, entry.signature) for entry in entries},
    )
    return (
        [e.source for e in episodes if take_of(e.identity) in takes or (e.source, e.signature) in names]
        if entries
        else []
    )
