"""Finds the episodes that a merge reaches through several members, and chooses the copy that is published."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.engine.source import ListedEpisode, SourceContext, SourceEpisodes, State
from robodata_pipelines.errors import RobodataError, StorageError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import BY_INDEX
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.remarks import Remark, notice
from robodata_pipelines.settings.labels import NO_LABELS, Labels
from robodata_pipelines.sources.likeness import LikenessTask, Recorded
from robodata_pipelines.sources.members import Member, MemberNames, Members
from robodata_pipelines.splits import is_held_out
from robodata_pipelines.workers.tasks import Failure

_VERDICTS = "copies"
"""A choice of the merge's. By name: an episode's identity, and the first of those that were found to be the same."""


class _Role(Enum):
    """Where a copy is."""

    READY = auto()
    DROPPED = auto()
    ONLY_PUBLISHED = auto()


@dataclass(frozen=True, slots=True)
class _Copy:
    """`name` is the merge's for it. `key` changes when its content may have."""

    member: str
    name: str
    identity: str
    key: str
    role: _Role
    listed: ListedEpisode | None = None
    """As its member lists it."""
    place: tuple[int, int] | None = None
    """If it is published: its side of the holdout, and its index there."""

    @property
    def labels(self) -> Labels:
        return self.listed.labels if self.listed else NO_LABELS


@dataclass
class Duplicates:
    """`listings` and `names` are by member. With `only_compares`, every copy that is published stays."""

    members: Mapping[str, Member]
    listings: Members
    names: Mapping[str, MemberNames]
    context: SourceContext
    only_compares: bool = False
    _changes: dict[str, ListedEpisode] = field(default_factory=dict)
    _stand_ins: dict[tuple[str, str], str] = field(default_factory=dict)
    _spare: set[str] = field(default_factory=set)
    _remarks: list[Remark] = field(default_factory=list)

    def removed_from(self, merged: SourceEpisodes) -> SourceEpisodes:
        """With each episode once. Its schema has only the choices that were made here."""
        by_identity = defaultdict[str, list[_Copy]](list)
        for copy in self._copies():
            by_identity[copy.identity].append(copy)
        by_identity.pop("", None)
        suspects = [
            copies for copies in by_identity.values() if any(each.member != copies[0].member for each in copies)
        ]
        corrected = set(merged.reviewed.corrected)
        verdicts = {copy.name: [copy.identity, copy.name] for copies in suspects for copy in copies}
        for copies in self._same_episodes(suspects):
            self._choose(copies, corrected)
            verdicts |= {copy.name: [copy.identity, copies[0].name] for copy in copies}
        verdicts = self._follow_built_datasets(by_identity, verdicts)
        choices = {_VERDICTS: json.dumps(verdicts, sort_keys=True)} if verdicts else {}
        merged = replace(merged, schema=replace(merged.schema, choices=choices))
        if not (self._changes or self._stand_ins):
            return merged
        changes = self._changes
        return replace(
            merged,
            episodes=[
                changes.get(each.source, each) if each.state is State.READY else each for each in merged.episodes
            ],
            left_out=[*merged.left_out, *(name for name, each in changes.items() if each.state is State.EXCLUDED)],
            copies=[each for each in merged.ready if each.source in self._spare],
            stand_ins=self._stand_ins,
            remarks=[*merged.remarks, *self._remarks],
        )

    def _copies(self) -> Iterator[_Copy]:
        sides = enumerate(snapshot.entries for snapshot in self.context.published)
        published = ((old, (side, index)) for side, olds in sides for index, old in enumerate(olds))
        places = {(old.source, old.identity): place for old, place in published if not old.is_repeat}
        for member, listed in self.listings.items():
            for episode in listed.episodes:
                role = _Role.READY if episode.state is State.READY else _Role.DROPPED
                identity, key = episode.identity, episode.key
                if identity and key:
                    name = self.names[member](episode.source)
                    yield _Copy(member, name, identity, key, role, episode, places.pop((name, identity), None))
        for side, index in places.values():
            old = self.context.published[side].entries[index]
            yield _Copy(old.member, old.source, old.identity, old.content, _Role.ONLY_PUBLISHED, None, (side, index))

    def _same_episodes(self, suspects: Sequence[list[_Copy]]) -> Iterator[list[_Copy]]:
        table = self.context.cache.table("duplicates", list[list[int]])
        # A piece is looked for in the first of its group, so a whole episode comes first.
        ordered = (sorted(copies, key=lambda copy: (bool(copy.labels.ranges), copy.name)) for copies in suspects)
        groups = {fingerprint([(copy.name, copy.key) for copy in copies]): copies for copies in ordered}
        unknown = [key for key in groups if key not in table]
        opened = self._open([copy for key in unknown for copy in groups[key]])
        places = {key: [at for at, copy in enumerate(groups[key]) if id(copy) in opened] for key in unknown}
        tasks = {
            key: LikenessTask([opened[id(groups[key][at])] for at in places[key]]) for key in unknown if places[key]
        }
        for key, result in zip(tasks, self.context.workers.map(list(tasks.values())), strict=True):
            if not isinstance(result, Failure):
                table.put(key, [[places[key][at] for at in same] for same in result])
        table.save(groups)
        return ([copies[at] for at in same] for key, copies in groups.items() for same in table.get(key) or ())

    def _open(self, copies: Sequence[_Copy]) -> dict[int, Recorded]:
        """By the `id` of each copy that can be opened."""
        batches, opened = defaultdict[str, list[_Copy]](list), dict[int, Recorded]()
        for copy in (copy for copy in copies if copy.listed):
            batches[copy.member].append(copy)
        for member, batch in batches.items():
            listed = [copy.listed for copy in batch if copy.listed]
            episodes = {episode.source: episode for episode in self.listings[member].opened(listed)}
            pairs = zip(batch, (episodes.get(each.source) for each in listed), strict=True)
            opened |= {id(copy): Recorded.of(episode) for copy, episode in pairs if episode}
        for side, snapshot in enumerate(self.context.published):
            wanted = {
                each.place[1]: each for each in copies if not each.listed and each.place and each.place[0] == side
            }
            opened |= {id(wanted[index]): recorded for index, recorded in _published(snapshot, [*wanted])}
        return opened

    def _choose(self, copies: Sequence[_Copy], corrected: set[str]) -> None:
        """Copies within one member are that member's matter."""
        ready = [copy for copy in copies if copy.role is _Role.READY]
        holders = {copy.member for copy in ready}
        dropped = (copy for copy in copies if copy.role is _Role.DROPPED)
        if veto := next((copy for copy in dropped if copy.member not in holders), None):
            self._keep_out(ready, veto.name)
            return
        order, earlier = list(self.listings), [copy for copy in copies if copy.role is _Role.ONLY_PUBLISHED]

        def rank(copy: _Copy) -> tuple[object, ...]:
            # Its attribute keeps an episode that is declared as held out on that side.
            is_declared = bool(copy.listed and is_held_out(copy.listed.attributes))
            is_renamed = any(old.member == copy.member for old in earlier)
            place = not copy.place, copy.place, not is_renamed, copy.listed and order.index(copy.member)
            return not is_declared, not copy.labels, *place

        if not (ready or earlier):
            return
        kept = min(ready or earlier, key=rank)
        text = "Another member holds the same episode, so it is published once."
        for copy in (copy for copy in (*ready, *earlier) if copy.member != kept.member):
            if self.only_compares and copy.place:
                continue
            self._stand_ins |= {(copy.name, copy.identity): kept.name} if copy.place else {}
            self._remarks.append(replace(notice("published_once", text, [copy.name]), detail=f"as {kept.name}"))
            if copy.listed:
                self._change(copy, state=State.EXCLUDED)
                self._spare.add(copy.name)
            if copy.listed and kept.listed and copy.name in corrected and kept.name not in corrected:
                self._change(kept, tasks=((copy.listed.tasks[0][0], kept.listed.length),))

    def _follow_built_datasets(
        self, by_identity: Mapping[str, Sequence[_Copy]], verdicts: dict[str, list[str]]
    ) -> dict[str, list[str]]:
        """One that was built without an episode has no pictures of it. An earlier verdict counts, or else its name.

        It gives the verdicts to publish.
        """
        earlier: dict[str, list[str]] = json.loads(self.context.schema.choices.get(_VERDICTS, "{}"))
        needed = set()
        for member, name, identity in self._dropped():
            copies = by_identity.get(identity, ())
            if not any(copy.member == member and copy.listed for copy in copies):
                judged = {each for each in (name, *(copy.name for copy in copies)) if identity in earlier.get(each, ())}
                for copy in (copy for copy in copies if copy.role is _Role.READY):
                    is_judged = {name, copy.name} <= judged
                    if earlier[name] == earlier[copy.name] if is_judged else _may_be_one_file(copy.name, name):
                        self._keep_out([copy], name)
                needed.add(identity)
        kept = {name: verdict for name, verdict in earlier.items() if verdict[0] in needed}
        return {name: verdict for name, verdict in verdicts.items() if verdict[0] not in needed} | kept

    def _dropped(self) -> Iterator[tuple[str, str, str]]:
        """The member, name and identity of each episode that a review has dropped."""
        for member, listed in self.listings.items():
            yield from ((member, f"{member}/{each.source}", each.identity) for each in listed.reviewed.dropped)

    def _keep_out(self, copies: Sequence[_Copy], like: str) -> None:
        text = "A review drops the same episode in another member, so it is left out too."
        for copy in (copy for copy in copies if not (self.only_compares and copy.place)):
            self._change(copy, state=State.EXCLUDED)
            self._remarks.append(replace(notice("dropped_copy", text, [copy.name]), detail=f"like {like}"))

    def _change(self, copy: _Copy, **fields: Any) -> None:
        assert copy.listed
        self._changes[copy.name] = self.names[copy.member].listed(copy.listed)._replace(**fields)


def _may_be_one_file(first: str, second: str) -> bool:
    names = posixpath.basename(first), posixpath.basename(second)
    return names[0] == names[1] or any(map(BY_INDEX.fullmatch, names))


def _published(snapshot: Snapshot, indices: Sequence[int]) -> Iterator[tuple[int, Recorded]]:
    """None of them, if the output is damaged. The build deals with that."""
    try:
        dataset = Dataset(snapshot.folder, only=snapshot.episode_files(indices)) if indices else None
    except StorageError:
        raise
    except RobodataError:
        return
    positions = {number: position for position, number in enumerate(dataset.numbers)} if dataset else {}
    for index in indices:
        if dataset and index in positions:
            yield index, Recorded.published(dataset, positions[index], snapshot.record(index))
