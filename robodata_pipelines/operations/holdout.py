"""Builds a merge's held-out side beside its training side, from the same offer and under the same lock."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from robodata_pipelines.engine.loop import RunOptions, build
from robodata_pipelines.engine.offer import Episode, Input, Offer, Precedent
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import RobodataError, counted, introduced, some
from robodata_pipelines.manifest.manifest import DamagedManifestError, read_manifest
from robodata_pipelines.manifest.records import EpisodeRecord, Origin
from robodata_pipelines.manifest.state import check_apart, refuse_foreign
from robodata_pipelines.remarks import Level, Remark, render, warning
from robodata_pipelines.settings.options import MergeSettings
from robodata_pipelines.sources.merged import MergeInput
from robodata_pipelines.steps.holdout import side
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root, open_store
from robodata_pipelines.workers.tasks import Workers


def held_out_place(training: Location) -> Location:
    return training.parent / f"{training.name}_val"


class Holdout:
    """The held-out side is published first, once the training side has passed its guards and is about to be."""

    def __init__(self, members: MergeInput, settings: MergeSettings, training: Location, run: RunOptions) -> None:
        fraction, is_chosen = settings.holdout, "holdout" in settings.model_fields_set
        self._members, self._fraction, self._place, self._run = members, fraction, held_out_place(training), run
        self._target, self._is_chosen = training, is_chosen
        self._offer: Offer | None = None
        self._training: Offer | None = None
        self._result: BuildResult | None = None
        self.run = replace(run, before_publishing=self._build)
        """For the training side."""
        if fraction:
            for location in members.locations:
                check_apart(location, self._place)
            refuse_foreign(open_store(self._place))

    def training_side(self, offer: Offer) -> Offer:
        self._offer = side(offer, self._fraction, held_out=True) if self._fraction else None
        self._training = side(offer, self._fraction, held_out=False) if self._fraction else offer
        if offer.episodes and not self._training.episodes:
            raise RobodataError(
                f"`holdout: {self._fraction:g}` takes all {counted(len(offer.episodes), 'episode')}, so the training "
                "set would be empty. Nothing was published. Lower `holdout`, or add episodes."
            )
        if not self._is_chosen:
            trained = {*_among(offer.episodes, _published(self._target))}
            if leaked := [name for name in _among(offer.episodes, _published(self._place)) if name not in trained]:
                raise RobodataError(
                    f"{self._place} holds out {some(leaked, 3)}, and this merge has no `holdout`, so they would enter "
                    "the training set. Nothing was changed. Give the same `holdout` (--holdout) as before, or 0 to "
                    "train on them."
                )
        return self._training

    def _build(self, workers: Workers) -> list[Remark]:
        assert self._training
        held = _published(self._place)
        if not (self._offer and self._offer.episodes):
            return self._about_no_side(held, self._training.episodes)
        crossed = _among(self._training.episodes, held) + _among(self._offer.episodes, _published(self._target))
        run = replace(self._run, pool=workers, basis=None)
        with introduced(f"For the held-out side, {self._place}"):
            self._result = build("merge", _Side(self._members, self._offer), [], self._place, run)
        new = (one for one in self._result._remarks if one.level not in (Level.NOTICE, Level.FINDING))
        remarks = [one for one in new if one not in self._offer.remarks]
        text = (
            "It has changed sides, between the training set and the held-out set. "
            "Evaluate only policies that are trained from now on."
        )
        return remarks + [warning("changed_sides", text, crossed)] * bool(crossed)

    def _about_no_side(self, held: Sequence[EpisodeRecord], training: Sequence[Episode]) -> list[Remark]:
        """A held-out side that is published stays, since it may be the only copy of archived episodes."""
        takes = {one.lineage.take for one in held} - {""}
        if shared := [one.source for one in training if one.lineage.take in takes]:
            text = f"It is now in the training set, but {self._place} still holds it. Do not evaluate with that."
            remarks = [warning("no_holdout", text, shared)]
        else:
            remarks = []
        dropped = {one.identity for one in self._training.reviewed.dropped} if self._training else set()
        if stale := [one.source for one in held if one.identity in dropped]:
            text = (
                f"A review drops it, but {self._place} cannot be empty and still holds it. Do not evaluate with that."
            )
            remarks.append(warning("no_holdout", text, stale))
        if self._fraction:
            outcome = f"{self._place} stays as it was" if held else "no episode is held out"
            text = f"`holdout: {self._fraction:g}` takes none of the episodes that are there, so {outcome}."
            remarks.append(warning("no_holdout", f"{text} Raise it, or add episodes."))
        return remarks

    def added_to(self, training: BuildResult) -> BuildResult:
        """The training side's result, with that of the held-out side."""
        if self._result is None:
            return training
        status = "written" if self._result.status == "written" else training.status
        findings = [one for one in self._result._remarks if one.level == Level.FINDING]
        return replace(training, status=status, holdout=render(self._result, findings))


def _published(place: Location) -> list[EpisodeRecord]:
    with suppress(DamagedManifestError):
        if (manifest := read_manifest(current_root(place))) and manifest.operation == "merge":
            return manifest.episodes
    return []


def _among(episodes: Sequence[Episode], records: Sequence[EpisodeRecord]) -> list[str]:
    """Those that are published there, under the same name or with the same content."""
    takes, names = {one.lineage.take for one in records}, {(one.source, one.signature) for one in records}
    return [one.source for one in episodes if one.lineage.take in takes or (one.source, one.signature) in names]


class _Side(Input):
    """Offers what it was given."""

    is_fixed = True

    def __init__(self, members: MergeInput, offer: Offer) -> None:
        super().__init__(members.location, f"{members.name}_val", members.settings)
        self._members, self._offer = members, offer

    def __str__(self) -> str:
        return str(self._members)

    def origins(self, output: Location, state: str) -> list[Origin]:
        return self._members.origins(output, state)

    def offer(self, precedent: Precedent, workers: Workers) -> Offer:
        return self._offer

    def vouch(self, episodes: Sequence[Episode], workers: Workers) -> None:
        self._members.vouch(episodes, workers)

    def changed(self, episodes: Sequence[Episode], workers: Workers) -> dict[str, bool]:
        return self._members.changed(episodes, workers)
