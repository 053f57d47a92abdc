"""Pairs the source's episodes with the published ones, and gives each one change and its reason. It reads no file."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache

from robodata_pipelines.engine.changes import EpisodeChange, Kind, Reason, shape_alike, why_replaced
from robodata_pipelines.engine.cuts import Recut, recut_by_review
from robodata_pipelines.engine.source import ListedEpisode, SourceEpisodes, State
from robodata_pipelines.engine.subtasks import subtask_runs, with_subtasks_as_tasks
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import EpisodeRecord
from robodata_pipelines.manifest.root import PublishedSchema
from robodata_pipelines.recordings.mapping.rewording import Rewording
from robodata_pipelines.recordings.mapping.selection import given_task, is_excluded, truth
from robodata_pipelines.recordings.model import Facts, RawEpisode
from robodata_pipelines.recordings.signals import take_of
from robodata_pipelines.settings.decisions import Decision
from robodata_pipelines.settings.labels import RATING, uncut_name
from robodata_pipelines.settings.options import DatasetSettings

_RENAMED = re.compile(r" \(index \d+\)$")


@dataclass(frozen=True)
class Comparison:
    """What was found out by looking closer at the episodes whose keys differ from the index's."""

    opened: Mapping[str, EpisodeRecord] = field(default_factory=dict)
    """By source, as each would be published. A part that has to be made has neither id nor file."""
    records: Mapping[int, EpisodeRecord] = field(default_factory=dict)
    """Published ones, by index."""
    retained: Mapping[int, EpisodeRecord | None] = field(default_factory=dict)
    """The same, as each could stay without its source; None if it could not."""
    sampled_deltas: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    """For the same: the features for whose sake it could not."""
    same_take: Set[str] = frozenset()
    """The sources whose content shows them to be the published episode of that name."""
    twins: Mapping[str, list[list[int]]] = field(default_factory=dict)
    """By source: the published episodes with its content. Thousands may be alike, so those share their lists."""
    damaged: Set[int] = frozenset()
    force: bool = False


def match(
    listed: SourceEpisodes, published: Sequence[IndexEntry], comparison: Comparison, is_other_source: bool
) -> list[EpisodeChange]:
    """Pairs each episode with where it was, or where its content was, or where its name was. The others follow."""
    pairs = [EpisodeChange(None, entry, index) for index, entry in enumerate(published)]
    by_name = {entry.source: index for index, entry in enumerate(published) if not entry.is_repeat}
    pieces: dict[str, list[int]] = {}
    for name in (name for name in by_name if name != uncut_name(name)):
        pieces.setdefault(uncut_name(name), []).append(by_name[name])
    originals: dict[tuple[str, str, int], list[int]] = {}
    for index, entry in enumerate(published if listed.is_numbered else ()):
        if entry.original and not entry.missing:
            originals.setdefault((entry.original, entry.identity, entry.length), []).append(index)
    queues: dict[int, Iterator[int]] = {}
    replaced: dict[str, list[int]] = {}
    for index, entry in enumerate(published if listed.stand_ins else ()):
        replaced.setdefault(listed.stand_ins.get((entry.source, entry.identity), ""), []).append(index)

    def unchanged(episode: ListedEpisode) -> list[int]:
        is_same_take = episode.source in comparison.same_take
        return [
            index for index in same_name(episode) if is_same_take or published[index].signature == episode.signature
        ]

    def cut_otherwise(episode: ListedEpisode) -> Iterator[int]:
        """The first piece takes the place of its episode, and the reverse."""
        name = uncut_name(episode.source)
        indices = [*([by_name[name]] if name in by_name else []), *pieces.get(name, ())]
        return (index for index in indices if published[index].signature == episode.signature)

    def same_content(episode: ListedEpisode) -> Iterator[int]:
        """A list that many episodes share is gone through once."""
        for twins in comparison.twins.get(episode.source, ()):
            yield from queues.setdefault(id(twins), iter(twins))

    def stood_in_for(episode: ListedEpisode) -> list[int]:
        return replaced.get(episode.source, [])

    def same_original(episode: ListedEpisode) -> list[int]:
        """A built dataset may renumber an episode and give it other columns at once, so that no part is the same."""
        return originals.get((episode.original, episode.identity, episode.length), [])

    def same_name(episode: ListedEpisode) -> list[int]:
        return [by_name[episode.source]] if episode.source in by_name else []

    def same_recording(episode: ListedEpisode) -> list[int]:
        """In a dataset, a name is only a number, and passes to the episode of another recording."""
        named = ((index, published[index]) for index in same_name(episode))
        return [index for index, old in named if not old.original or episode.original in ("", old.name)]

    def pair_by(
        candidates: Callable[[ListedEpisode], Iterable[int]], episodes: Iterable[ListedEpisode]
    ) -> list[ListedEpisode]:
        unpaired = []
        for episode in episodes:
            for index in candidates(episode):
                if pairs[index].listed is None:
                    pairs[index].listed, pairs[index].is_retake = episode, candidates in (same_recording, same_original)
                    break
            else:
                unpaired.append(episode)
        return unpaired

    rest = pair_by(cut_otherwise, pair_by(unchanged, listed.ready))
    rest = pair_by(same_original, pair_by(same_content, pair_by(stood_in_for, rest)))
    if listed.settings.keep_missing and rest:
        # After archiving, a recorder starts its numbers again. So a name counts only for the same take, or for the
        # last episode of a file that has only grown.
        free, takes = {episode.source: episode for episode in rest}, {}
        lasts = {old.recording: index for index, old in enumerate(published) if not (old.missing or old.is_repeat)}
        stayed = Counter(
            pair.old.recording for pair in pairs if pair.old and pair.listed and pair.source == pair.old.source
        )
        counts = Counter(old.recording for old in published if not (old.missing or old.is_repeat))
        for index, old in enumerate(published):
            if not old.missing and (new := free.get(old.source)):
                is_last = lasts[old.recording] == index and 0 < stayed[old.recording] == counts[old.recording] - 1
                has_grown = is_last and new.length > old.length and not is_other_source
                if has_grown or (new.identity and take_of(new.identity) == take_of(old.identity)):
                    takes[old.source] = index
        by_name = takes
    added = [EpisodeChange(episode) for episode in pair_by(same_recording, rest)]
    return [pair for pair, old in zip(pairs, published, strict=True) if not old.is_repeat] + added


def diff(
    published: Sequence[IndexEntry],
    before: DatasetSettings,
    listed: SourceEpisodes,
    comparison: Comparison,
    is_other_source: bool = False,
    schema: PublishedSchema | None = None,
) -> list[EpisodeChange]:
    """In the next version's order: published episodes keep their places, and new ones follow.

    `before` and `schema` are those of the last build. `is_other_source` says that it read another folder.
    """
    ready, settings = listed.ready, listed.settings
    changes = match(listed, published, comparison, is_other_source)
    others_changed = not all(change.listed and change.old and not change.is_retake for change in changes)
    absent = [(change, change.old) for change in changes if change.old and not change.listed]
    if absent:
        recut = Recut(before, schema or listed.schema, listed)
        _AbsentEpisodes(changes, before, listed, is_other_source, recut).decide(absent, comparison)
    layers = {id(each): each for top in (before, settings) for each in (top, *top._folders.values())}
    has_same_settings = cache(lambda old, new: shape_alike(layers[old], layers[new]))
    for change in changes:
        if change.listed and not change.old:
            change.kind, change.reason = Kind.ADD, Reason.NEW
        elif change.listed and change.source in comparison.opened:
            recording = change.listed.recording
            is_same = has_same_settings(id(before.at(recording)), id(settings.at(recording)))
            _compare(change, comparison, others_changed, is_same, settings.at(recording).missing_chunks == "zeros")
            change.is_archived = change.is_retake and before.keep_missing and not settings.keep_missing
    if listed.is_ordered and all(change.listed or change.kind is Kind.REMOVE for change in changes):
        places = {episode.source: place for place, episode in enumerate(ready)}
        changes.sort(key=lambda change: places[change.source] if change.listed else -1)
    return changes


def without(changes: Iterable[EpisodeChange], failed: Collection[str], comparison: Comparison) -> list[EpisodeChange]:
    """The changes once these sources have turned out to be unusable. Those that are published stay, if they can."""
    rest = [change for change in changes if change.old or change.source not in failed]
    for change in (change for change in rest if change.old and change.listed and change.source in failed):
        assert change.old
        _keep(change, change.old, comparison)
    return rest


def with_vanished_kept(changes: Iterable[EpisodeChange], comparison: Comparison) -> list[str]:
    """Keeps the episodes that were to go because their recordings have, and names them."""
    vanished = [(change, change.old) for change in changes if change.old and change.reason is Reason.GONE]
    for change, old in vanished:
        _keep(change, old, comparison)
    return [old.source for _, old in vanished]


def _compare(
    change: EpisodeChange, comparison: Comparison, others_changed: bool, has_same_settings: bool, accepts_zeros: bool
) -> None:
    """For a published episode whose source is ready."""
    assert change.old
    old, new = comparison.records[change.old_index], comparison.opened[change.source]
    lost = tuple(key for key in new.absent_chunks if key not in old.absent_chunks)
    # Zarr reads a missing chunk as zeros, so a half-finished copy would look like a changed episode.
    if lost and not (comparison.force or accepts_zeros or any(comparison.twins.get(new.source, ()))):
        change.lost_chunks = lost
        _keep(change, change.old, comparison)
        return
    reason = why_replaced(old, new, others_changed, has_same_settings)
    if comparison.force and not change.is_retake:
        reason = Reason.FORCED
    elif change.old_index in comparison.damaged and not change.is_retake:
        reason = Reason.DAMAGED
    change.classify(reason)


def _keep(change: EpisodeChange, kept: IndexEntry, comparison: Comparison) -> None:
    """For a published episode that is to stay without its source."""
    assert change.old
    index, change.listed, change.kept, change.may_be_gone = change.old_index, None, kept, True
    retained = comparison.retained.get(index)
    if index in comparison.retained and retained is None:
        change.kind, change.reason, change.kept = Kind.REMOVE, Reason.CANNOT_STAY, None
        change.sampled_deltas = comparison.sampled_deltas.get(index, ())
    elif retained and retained.content != comparison.records[index].content:
        change.loses_parts = len(retained.parts) < len(comparison.records[index].parts)
        change.classify(Reason.SETTINGS)
    else:
        change.classify(Reason.TASK if kept.tasks != change.old.tasks else None)


class _AbsentEpisodes:
    """Decides what becomes of the published episodes whose source is not ready."""

    def __init__(
        self,
        changes: list[EpisodeChange],
        before: DatasetSettings,
        listed: SourceEpisodes,
        is_other_source: bool,
        recut: Recut,
    ) -> None:
        self._recut, self._cut_otherwise = recut, recut_by_review(changes)
        self._before, self._listed, self._keeps = before, listed, listed.settings.keep_missing
        self._is_other_source = is_other_source and self._keeps
        ready, others = listed.ready, [episode for episode in listed.episodes if episode.state is not State.READY]
        self._identities = {episode.source: episode.identity for episode in ready}
        self._has_moved = any(change.source != change.old.source for change in changes if change.old)
        self._unusable = {episode.source for episode in others if episode.state in (State.WAITING, State.UNREADABLE)}
        left_out = (episode for episode in others if episode.state in (State.EXCLUDED, State.OTHER_SIDE))
        self._excluded = {episode.source: episode.signature for episode in left_out}
        self._unsound = {(episode.source, episode.signature) for episode in others if episode.state is State.UNREADABLE}
        self._other_side = {take_of(episode.identity) for episode in others if episode.state is State.OTHER_SIDE}
        self._dropped = {(episode.source, episode.identity) for episode in listed.reviewed.dropped}
        self._lost_folders = tuple(f"{folder}/" for folder in before._folders.keys() - listed.settings._folders.keys())
        # When others have just gone, a name that is being written again most likely went with them.
        absent = (change.old for change in changes if change.old and not change.listed and not change.old.missing)
        self._was_archived = self._keeps and any(
            self._exclusion(old) is None and self._is_gone(old) and old.source not in self._cut_otherwise
            for old in absent
        )

    def decide(self, absent: Sequence[tuple[EpisodeChange, IndexEntry]], comparison: Comparison) -> None:
        review, decisions = self._listed.review, {}
        if review.decisions:
            # The others take part, so that a decision on one of them does not pass to an absent copy.
            dropped = {episode.source: episode.identity for episode in self._listed.reviewed.dropped}
            decisions = review.by_episode(self._identities | dropped | {old.source: old.identity for _, old in absent})
        for change, old in absent:
            rating = decisions[old.source].rating if old.source in decisions else 0
            is_rated = rating and rating != old.attributes.get(RATING)
            rated = old._replace(attributes=old.attributes | {RATING: rating}) if is_rated else old
            outcome = self._outcome(rated, change.old_index)
            change.may_be_gone, is_gone = self._whereabouts(old, outcome)
            change.is_archived = is_gone and (self._keeps or self._before.keep_missing or old.missing)
            if isinstance(outcome, IndexEntry) and (decision := decisions.get(old.source)):
                change.decision = decision
                outcome = outcome._replace(tasks=((decision.task, old.length),)) if decision.task else outcome
                outcome = Reason.DROPPED if decision.decision == "drop" else outcome
            if isinstance(outcome, Reason):
                change.kind, change.reason = Kind.REMOVE, outcome
            elif outcome.missing and not self._keeps:
                change.kind, change.reason = Kind.REMOVE, Reason.GONE
            else:
                _keep(change, self._with_subtasks(outcome, change.decision), comparison)

    def _with_subtasks(self, kept: IndexEntry, decision: Decision | None) -> IndexEntry:
        """As its tasks, where the settings ask for that."""
        subtasks = (decision.labels.over(kept.labels) if decision else kept.labels).subtasks
        if not (subtasks and kept.timeline and "task" in self._listed.settings.at(kept.recording).subtasks_as):
            return kept
        tasks = with_subtasks_as_tasks(kept.tasks, subtask_runs(subtasks, kept.timeline, kept.length))
        return kept if tasks == kept.tasks else kept._replace(tasks=tasks)

    def _whereabouts(self, old: IndexEntry, outcome: IndexEntry | Reason) -> tuple[bool, bool]:
        """Whether its recording may be gone, and whether it is."""
        if outcome is Reason.DUPLICATE:
            return False, False
        if outcome is Reason.CUT:
            # Another take may have the same actions, so only the same file shows that nothing is lost.
            return self._keeps and self._cut_otherwise[old.source].signature != old.signature, False
        signature = self._exclusion(old)
        if signature == old.signature or outcome in (Reason.OTHER_SIDE, Reason.DROPPED, Reason.UNSOUND):
            return False, False
        if outcome is Reason.CUT_ANEW:
            return self._keeps, False
        if signature is None:
            return True, old.missing or self._is_other_source or self._was_archived or self._is_gone(old)
        # Its name is left out, and may be another take's by now.
        return True, old.missing or self._is_other_source or self._was_archived or bool(signature and not self._keeps)

    def _exclusion(self, old: IndexEntry) -> str | None:
        """The signature of the episode of its name, if that is left out."""
        return self._excluded.get(old.source, self._excluded.get(uncut_name(old.source)))

    def _is_gone(self, old: IndexEntry) -> bool:
        """Rather than unusable for now."""
        path = old.recording if self._unusable else ""
        while path and path not in self._unusable:
            path = posixpath.dirname(path)
        return not path and self._unusable.isdisjoint((old.source, uncut_name(old.source)))

    def _is_cut_anew(self, old: IndexEntry) -> bool:
        """Whether its recording is there, and now holds other episodes."""
        return not (old.missing or self._is_other_source) and self._is_gone(old) and self._recut.applies(old)

    def _is_left_out(self, old: IndexEntry) -> bool:
        """Where recordings are archived, an excluded one with the same name need not be the same take."""
        signature = self._exclusion(old)
        if signature is None or not self._keeps or signature == old.signature:
            return signature is not None
        # Without a signature, a build before has left it out.
        if not signature:
            return not (old.missing or self._was_archived)
        return self._listed.is_numbered and not (old.missing or self._has_moved or self._is_other_source)

    def _outcome(self, old: IndexEntry, index: int) -> IndexEntry | Reason:
        """Why it is left out; or else its next entry, which says whether its source is gone."""
        settings, is_numbered = self._listed.settings, self._listed.is_numbered
        name = _RENAMED.sub("", old.name) if self._dropped else ""
        if not self._dropped.isdisjoint(((name, old.identity), (uncut_name(name), old.identity))):
            return Reason.DROPPED
        if self._other_side and take_of(old.identity) in self._other_side:
            return Reason.OTHER_SIDE
        if old.signature and (uncut_name(old.source), old.signature) in self._unsound:
            return Reason.UNSOUND
        if old.source in self._cut_otherwise and self._exclusion(old) is None:
            return Reason.CUT
        if self._is_cut_anew(old):
            return Reason.CUT_ANEW
        if (old.source, old.identity) in self._listed.stand_ins:
            return Reason.DUPLICATE
        is_gone = old.missing or self._is_other_source or self._was_archived or self._is_gone(old)
        is_archived = self._keeps and is_gone
        has_lost_its_settings = self._is_other_source or old.recording.startswith(self._lost_folders)
        is_detached = old.is_detached or (is_archived and has_lost_its_settings)
        # Its name may mean another take by now. Then only a name of its own reaches it.
        is_shadowed = (old.missing or self._was_archived) and self._exclusion(old) is not None
        is_ambiguous = is_archived and (self._is_other_source or is_numbered or is_shadowed)
        is_renamed = bool(_RENAMED.search(old.source))
        needs_name = old.source in self._identities or (is_ambiguous and not is_renamed)
        name = f"{old.source} (index {index})" if needs_name else old.source
        facts = Facts(tasks=old.tasks, success=truth(old.attributes.get("success")), attributes=old.attributes)
        if is_ambiguous or is_renamed or (is_numbered and self._keeps):
            raw = RawEpisode(name, "", "", (), "", facts=facts, names=())
        else:
            label = uncut_name(old.source).removeprefix(old.recording).removeprefix(":")
            raw = RawEpisode(old.recording, label, "", (), "", facts=facts)
        if self._is_left_out(old) or is_excluded(raw, settings) or old.source in self._listed.unwanted:
            return Reason.EXCLUDED
        task = given_task(raw, settings, by_name_only=is_detached)
        tasks = ((task, old.length),) if task else old.tasks
        if (entries := settings.at(raw.recording).reword) and (
            task or entries != self._before.at(raw.recording).reword
        ):
            tasks = Rewording(entries)(tasks, old.identity)
        if (name, tasks, is_gone, is_detached) == (old.source, old.tasks, old.missing, old.is_detached):
            return old
        return old._replace(source=name, tasks=tasks, missing=is_gone, is_detached=is_detached)
