"""Builds a merge's held-out side beside its training side, from the same offer and under the same lock."""

from collections.abc import Sequence
from dataclasses import replace

from robodata_pipelines.build.loop import RunOptions, build
from robodata_pipelines.build.offer import Episode, Input, Offer, Precedent
from robodata_pipelines.build.result import BuildResult
from robodata_pipelines.errors import RobodataError, counted
from robodata_pipelines.inputs.merged import MergeInput
from robodata_pipelines.published.records import Origin
from robodata_pipelines.published.state import check_apart, is_published, refuse_foreign
from robodata_pipelines.remarks import Level, Remark, render, warning
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import open_store
from robodata_pipelines.transforms.holdout import side
from robodata_pipelines.workers.tasks import Workers


def held_out_place(training: Location) -> Location:
    return training.parent / f"{training.name}_val"


class Holdout:
    """The held-out side is published first, once the training side has passed its guards and is about to be."""

    def __init__(self, members: MergeInput, fraction: float, training: Location, run: RunOptions) -> None:
        self._members, self._fraction, self._place, self._run = members, fraction, held_out_place(training), run
        self._offer: Offer | None = None
        self._result: BuildResult | None = None
        self.run = replace(run, before_publishing=self._build)
        """For the training side."""
        if fraction:
            for location in members.locations:
                check_apart(location, self._place)
            refuse_foreign(open_store(self._place))

    def training_side(self, offer: Offer) -> Offer:
        if not self._fraction:
            return offer
        self._offer, training = side(offer, self._fraction, held_out=True), side(offer, self._fraction, held_out=False)
        if offer.episodes and not training.episodes:
            raise RobodataError(
                f"`holdout: {self._fraction:g}` takes all {counted(len(offer.episodes), 'episode')}, so the training "
                "side is empty and nothing was published. Lower it, or add episodes."
            )
        return training

    def _build(self, workers: Workers) -> list[Remark]:
        if not (self._offer and self._offer.episodes):
            return self._about_no_side()
        run = replace(self._run, pool=workers, basis=None)
        self._result = build("merge", _Side(self._members, self._offer), [], self._place, run)
        return [one for one in self._result._remarks if one.level != Level.NOTICE and one not in self._offer.remarks]

    def _about_no_side(self) -> list[Remark]:
        texts = [
            f"`holdout: {self._fraction:g}` takes no episode, so the held-out side is empty. Raise it, or add episodes."
        ]
        texts = texts if self._fraction else []
        if is_published(self._place):
            texts.append(f"{self._place} no longer follows this merge, which may now train on its episodes. Delete it.")
        return [warning("no_holdout", text) for text in texts]

    def added_to(self, training: BuildResult) -> BuildResult:
        """The training side's result, with that of the held-out side."""
        if self._result is None:
            return training
        status = "written" if self._result.status == "written" else training.status
        return replace(training, status=status, holdout=render(self._result, []))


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
