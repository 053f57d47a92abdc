"""Gives each episode of a merge its side, such that none is ever published on both."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from robodata_pipelines.engine.cuts import Recut, refuse_leftovers_across_sides
from robodata_pipelines.engine.guards import ALLOW_REMOVAL
from robodata_pipelines.engine.run import RunOptions
from robodata_pipelines.engine.source import ListedEpisode, SourceEpisodes
from robodata_pipelines.errors import RobodataError, counted, some
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.recordings.signals import take_of
from robodata_pipelines.remarks import Level, Remark, concerned, notice, warning
from robodata_pipelines.settings.merge_options import HoldoutSettings
from robodata_pipelines.sources.upstream import held_out_place
from robodata_pipelines.splits import SPLIT, is_held_out
from robodata_pipelines.steps.holdout import Chosen, side
from robodata_pipelines.storage.location import Location

_RULE = "holdout"
"""A choice of the training side's, where more than a share decides."""


class NeedsHeldOutSideError(Exception):
    """A member declares episodes as held out. The build goes again, with a place for them."""


@dataclass
class Holdout:
    """The fields after `training` are as of the last call of `divide`."""

    rule: HoldoutSettings
    is_chosen: bool
    """Whether the user has said what is to be held out, even if that is nothing."""
    run: RunOptions
    training: Location
    remarks: list[Remark] = field(default_factory=list)
    trained_members: set[str] = field(default_factory=set)
    has_withheld: bool = False
    """Whether episodes that come to the training side have to wait for another build."""

    def divide(self, listed: SourceEpisodes, published: Sequence[Snapshot | None]) -> list[SourceEpisodes]:
        """The training side, and then the held-out one if `published` has a place for it."""
        trained, held = ([*(snapshot.entries if snapshot else () for snapshot in published), ()])[:2]
        declared = [episode for episode in listed.ready if _is_declared(episode, listed)]
        # A merge of nothing else is a set for evaluation, and was asked for.
        is_waiting = bool(concerned(listed.remarks, Level.WAITING))
        if len(declared) == len(listed.ready) and all(map(_was_declared, trained)) and (trained or not is_waiting):
            declared = []
        if published[0] and has_holdout(published[0].root):
            self._require_choice()
        free = {episode.source for episode in listed.ready} - {episode.source for episode in declared}
        self.trained_members = _members(free)
        if len(published) == 1:
            if declared:
                raise NeedsHeldOutSideError
            return [listed]
        chosen = Chosen(self.rule, listed, trained, held, _choices(published[0]).get(_RULE, ""))
        takes = _takes(
            (*chosen.episodes, *declared, *(entry for entry in held if entry.missing and _was_declared(entry)))
        )
        leaving = _takes(listed.ready) & _takes(held) - takes - _takes(trained)
        coming = _takes(listed.ready) & _takes(trained) & takes - _takes(held)
        self._check(listed, published, takes, leaving)
        others = {episode.source for episode in listed.ready if _take(episode) in takes}
        crossed = [episode.source for episode in listed.ready if _take(episode) in leaving or _take(episode) in coming]
        self.remarks = list(self._remarks(declared, crossed, is_empty=bool(listed.ready) and not (others or held)))
        self.remarks += [*chosen.remarks, *self._members_without(listed, [*others, *(old.source for old in held)])]
        choices = listed.schema.choices | ({_RULE: chosen.note} if chosen.note else {})
        # The side that gives episodes is committed first. Where both do, the training side takes its own later.
        self.has_withheld = bool(leaving and coming) and not self.run.dry_run
        withheld = {episode.source for episode in listed.ready if self.has_withheld and _take(episode) in leaving}
        held_out = side(listed, {episode.source for episode in listed.ready} - others)
        return [
            replace(
                side(listed, others | withheld), holdout=self.rule.share, schema=replace(listed.schema, choices=choices)
            ),
            replace(held_out, is_held_out=True, is_side=True),
        ]

    def _require_choice(self) -> None:
        if not self.is_chosen:
            raise RobodataError(
                f"{self.training} was merged with a holdout, and this merge has no `holdout`, so held-out episodes "
                "would enter training. Nothing was changed. Give the same `holdout` (--holdout) again, or 0 to train "
                "on them."
            )

    def _check(
        self, listed: SourceEpisodes, published: Sequence[Snapshot | None], takes: Set[str], leaving: Set[str]
    ) -> None:
        has_archived = listed.settings.keep_missing and published[0] and _takes(published[0].entries) - takes
        is_empty = listed.ready and _takes(listed.ready) <= takes and not has_archived
        if is_empty and (published[0] or not concerned(listed.remarks, Level.WAITING)):
            raise RobodataError(
                f"The holdout takes all {counted(len(listed.ready), 'episode')}, so the training set would be empty. "
                "Nothing was published. Lower `holdout`, or add episodes."
            )
        # Format 2 did not store the share. Episodes that were only declared as held out are let in by `where`.
        held = published[1].entries if published[1] else ()
        if any(_take(entry) in leaving and not _was_declared(entry) for entry in held):
            self._require_choice()
        if listed.settings.keep_missing:
            refuse_leftovers_across_sides([old for each in published if each for old in each.entries], listed.ready)
        cut = dict(item for snapshot in published if snapshot for item in _cut_anew(snapshot, listed))
        if cut and self.rule.share and not self.rule.by and not self.run.allow_removal:
            if parts := [name for name, is_part in cut.items() if is_part]:
                raise RobodataError(
                    f"The parts of a split bag are now one episode, so frames of {some(parts, 3)} could change sides "
                    "between the training set and the held-out set. Nothing was changed. To draw that episode's side "
                    f"anew, {ALLOW_REMOVAL}, and evaluate only policies that are trained from then on."
                )
            raise RobodataError(
                f"`episodes`, `split_on` or `episode_length` now cuts {some(cut, 3)} into other episodes, so "
                "frames would change sides between the training set and the held-out set. Nothing was changed. "
                f"Restore the setting. To draw their sides anew, {ALLOW_REMOVAL}."
            )

    def _remarks(self, declared: Sequence[ListedEpisode], crossed: list[str], is_empty: bool) -> Iterator[Remark]:
        if declared:
            text = f"Its source declares it as held out, so it is in {held_out_place(self.training)}. To train on it,"
            names = [episode.source for episode in declared]
            yield notice("declared_split", f"{text} name its split under `where: {{{SPLIT}: [...]}}`.", names)
        if crossed:
            text = "It has changed sides, between the training set and the held-out set. Evaluate only policies that"
            yield warning("changed_sides", f"{text} are trained from now on.", crossed)
        if self.rule and is_empty:
            is_plain = not (self.rule.by or self.rule.where)
            rule, remedy = (f": {self.rule.share:g}", "Raise it") if is_plain else ("", "Change it")
            text = f"`holdout{rule}` takes none of the episodes that are there, so no episode is held out."
            yield warning("no_holdout", f"{text} {remedy}, or add episodes.")

    def _members_without(self, listed: SourceEpisodes, held: Sequence[str]) -> Iterator[Remark]:
        """Of a few episodes, a share may draw none. Groups and `where` are meant to leave members out."""
        lacking = _members(episode.source for episode in listed.ready) - _members(held)
        if held and lacking and self.rule.share and not (self.rule.by or self.rule.where):
            text = f"`holdout: {self.rule.share:g}` takes none of its episodes, so the evaluation leaves it out."
            yield notice("member_not_held_out", f"{text} Raise that, or add episodes.", sorted(lacking))


def _members(sources: Iterable[str]) -> set[str]:
    return {source.partition("/")[0] for source in sources}


def has_holdout(training: ManifestRoot) -> bool:
    return bool(training.holdout or _RULE in training.schema.choices)


def _choices(snapshot: Snapshot | None) -> Mapping[str, str]:
    return snapshot.root.schema.choices if snapshot else {}


def _is_declared(episode: ListedEpisode, listed: SourceEpisodes) -> bool:
    """Unless `where` has asked for its split."""
    return is_held_out(episode.attributes) and SPLIT not in map(
        str.casefold, listed.settings.at(episode.recording).where
    )


def _was_declared(entry: IndexEntry) -> bool:
    return is_held_out(entry.attributes)


def _take(episode: ListedEpisode | IndexEntry) -> str:
    """Copies of an episode share it, and so their side."""
    return take_of(episode.identity) or episode.source


def _takes(episodes: Iterable[ListedEpisode | IndexEntry]) -> set[str]:
    return set(map(_take, episodes))


def _cut_anew(snapshot: Snapshot, listed: SourceEpisodes) -> Iterator[tuple[str, bool]]:
    """The published episodes that give way to others of their recordings, and whether each is a part of a split bag."""
    takes, recut = _takes(listed.ready), Recut(snapshot.root.made_with, snapshot.root.schema, listed)
    for entry in (entry for entry in snapshot.entries if _take(entry) not in takes):
        if (is_part := bool(recut.whole_of(entry))) or recut.by_settings(entry):
            yield entry.source, is_part
