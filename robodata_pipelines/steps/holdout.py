"""Divides episodes into a training side and a held-out side, by their content or their attributes."""

import json
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any

from robodata_pipelines.engine.source import ListedEpisode, SourceEpisodes, State
from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.recordings.mapping.selection import is_among, unused_values
from robodata_pipelines.recordings.signals import take_of
from robodata_pipelines.recordings.values import comparable
from robodata_pipelines.remarks import Level, Remark, concerned, notice, warning
from robodata_pipelines.settings.options import Bounds, HoldoutSettings

_Episode = ListedEpisode | IndexEntry


def draw(*keys: str) -> float:
    """A number from 0 to 1 that follows from the keys alone. Never change this: episodes would change sides."""
    return int(fingerprint(*keys)[:12], 16) / 16**12


def is_drawn(identity: str, fraction: float) -> bool:
    """A larger fraction holds out the same episodes, and more."""
    if not identity:
        raise RobodataError(
            "`holdout` tells episodes apart by their recorded values, and these have none. Do not `drop` their action."
        )
    return draw("holdout", take_of(identity)) < fraction


class Chosen:
    """The `episodes` that a rule holds out. `note` is for the next build, which passes it in as `before`."""

    def __init__(
        self,
        rule: HoldoutSettings,
        listed: SourceEpisodes,
        trained: Sequence[IndexEntry],
        held: Sequence[IndexEntry],
        before: str,
    ) -> None:
        # The copy that is published may lack the attribute that holds an episode out.
        self._rule, self.remarks, ready = rule, list[Remark](), [*listed.ready, *listed.copies]
        self._by = rule.by.casefold() if rule.by and rule.share else ""
        if not concerned(listed.remarks, Level.WAITING):
            self._check_names([*ready, *trained])
        self._sides = self._exceptions(ready, trained, json.loads(before or "[]")) if self._by else {}
        self.note = json.dumps([self._by, self._sides]) if self._by or rule.where else ""
        self.episodes = [episode for episode in ready if self._matches(episode) or self._is_drawn(episode)]
        grouped = {episode.identity for episode in ready if self._by and self._groups(episode)}
        if self._by and (lacking := [episode.source for episode in listed.ready if episode.identity not in grouped]):
            text = f"It has no attribute '{rule.by}', so it is in none of the holdout's groups."
            self.remarks.append(notice("no_attribute", text, lacking))
        present = (
            {episode.source for episode in listed.episodes} if self.note and listed.settings.keep_missing else None
        )
        archived = (old for old in trained if present is not None and old.source not in present and not old.is_repeat)
        if stuck := [old.source for old in archived if self._matches(old) or (self._by and self._is_drawn(old))]:
            text = "`holdout` takes it, but its recording is gone, so it stays in the training set. Bring that back."
            self.remarks.append(warning("not_held_out", text, stuck))
        archived = (old for old in held if present is not None and old.source not in present)
        in_training = self._groups(*listed.ready) - self._groups(*self.episodes) if self._by else set()
        if stuck := [old.source for old in archived if self._groups(old) & in_training]:
            text = f"Its '{rule.by}' is trained on, but its recording is gone, so it stays held out. Bring that back."
            self.remarks.append(warning("still_held_out", text, stuck))

    def _check_names(self, episodes: Sequence[_Episode]) -> None:
        known = sorted({name for episode in episodes for name in _attributes(episode)})
        for name in filter(None, (self._rule.by, *self._rule.where)) if episodes else ():
            if name.casefold() not in known:
                raise RobodataError(
                    f"`holdout` names '{name}', an attribute that no episode has. {suggest(name, known)}"
                )
        for name, wanted in self._rule.where.items():
            values = (value for episode in episodes for value in _attributes(episode).get(name.casefold(), ()))
            self.remarks += unused_values(name, () if isinstance(wanted, Bounds) else wanted, values)

    def _exceptions(self, ready: Sequence[_Episode], trained: Sequence[_Episode], before: list[Any]) -> dict[str, bool]:
        """By group: whether it is held out. Of a few, a share may draw none or all. Then the nearest crosses."""
        is_same_rule = before[:1] == [self._by]
        earlier: dict[str, bool] = before[1] if is_same_rule else {}
        groups = self._groups(*ready)
        held = {group for group in groups if earlier.get(group, self._draw(group) < self._rule.share)}
        if held and held == groups and not (is_same_rule and trained):
            return earlier | {max(held, key=self._draw): False}
        # An append takes no group out of training.
        free = groups - self._groups(*trained) if is_same_rule else groups
        if len(groups) > 1 and free and not held and not any(earlier.values()):
            return earlier | {min(free, key=self._draw): True}
        return earlier

    def _draw(self, group: str) -> float:
        return draw("holdout", self._by, group)

    def _groups(self, *episodes: _Episode) -> set[str]:
        return {str(comparable(value)) for episode in episodes for value in _attributes(episode).get(self._by, ())}

    def _is_drawn(self, episode: _Episode) -> bool:
        if not self._by:
            return bool(self._rule.share) and is_drawn(episode.identity, self._rule.share)
        return any(self._sides.get(group, self._draw(group) < self._rule.share) for group in self._groups(episode))

    def _matches(self, episode: _Episode) -> bool:
        if not (where := self._rule.where):
            return False
        values = _attributes(episode)
        return all(
            any(is_among(value, wanted) for value in values.get(name.casefold(), ())) for name, wanted in where.items()
        )


def _attributes(episode: _Episode) -> dict[str, Sequence[object]]:
    """The tasks are all those that a policy would be given, whatever an attribute `task` says."""
    own: dict[str, Sequence[object]] = {name.casefold(): [value] for name, value in episode.attributes.items()}
    return own | {"member": [episode.source.partition("/")[0]], "task": [text for text, _ in episode.tasks]}


def side(listed: SourceEpisodes, others: Set[str]) -> SourceEpisodes:
    """Without these sources, which are on the other side."""
    episodes = [
        episode._replace(state=State.OTHER_SIDE) if episode.source in others else episode for episode in listed.episodes
    ]
    return replace(listed, episodes=episodes, left_out=[*listed.left_out, *others])
