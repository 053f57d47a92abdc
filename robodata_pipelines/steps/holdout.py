"""Divides episodes into a training side and a held-out side, by their content or their attributes."""

import json
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any

from robodata_pipelines.engine.source import ListedEpisode, SourceEpisodes, State
from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.recordings.mapping.rewording import TaskNames
from robodata_pipelines.recordings.mapping.selection import is_among, unused_values
from robodata_pipelines.recordings.signals import take_of
from robodata_pipelines.recordings.values import comparable
from robodata_pipelines.remarks import Level, Remark, concerned, notice, warning
from robodata_pipelines.settings.merge_options import HoldoutSettings
from robodata_pipelines.settings.sections import Bounds

_Episode = ListedEpisode | IndexEntry
TASK = "task"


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
        self._task_of = TaskNames(listed.schema.wordings)
        self._where = {
            name: wanted if isinstance(wanted, Bounds) else self._unreworded(name, wanted)
            for name, wanted in rule.where.items()
        }
        if not concerned(listed.remarks, Level.WAITING):
            self._check_names([*ready, *trained])
        noted = json.loads(before or "[]")
        is_same_rule = noted[:1] == [self._by]
        self._sides: dict[str, bool] = noted[1] if is_same_rule else {}
        self._group_of: dict[str, str] = noted[2] if is_same_rule and noted[2:] else {}
        """By a task's text: the one under which it is drawn, since it was reworded."""
        if self._by == TASK:
            self._join_wordings(ready, [*trained, *held] if is_same_rule else ())
        self._sides |= self._exception(ready, trained, is_same_rule) if self._by else {}
        note = [self._by, self._sides, *filter(None, [self._group_of])]
        self.note = json.dumps(note) if self._by or rule.where else ""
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
        if self._by == TASK and (leaked := self._also_trained_on(ready)):
            text = "It stays held out as it was published, but other wordings of its task are trained on."
            self.remarks.append(warning("task_on_both_sides", f"{text} Merge into a new folder to part them.", leaked))

    def _join_wordings(self, ready: Sequence[_Episode], published: Sequence[_Episode]) -> None:
        """Makes one group of a task's wordings. What is published decides its name, so that nothing changes sides."""
        known, tasks = {*self._group_of, *map(_group, _texts(published))}, defaultdict[str, set[str]](set)
        for text in (text for text in _texts([*ready, *published]) if text in self._task_of):
            tasks[self._task_of(text)] |= {_group(text), _group(self._task_of(text))}
        for task, texts in sorted(tasks.items()):
            drawn = {text: self._group_of.get(text, text) for text in texts & known}
            group = min(drawn.values(), key=lambda group: (self._is_held(group), group), default=_group(task))
            apart = {text: old for text, old in drawn.items() if self._is_held(old) != self._is_held(group)}
            self._group_of |= dict.fromkeys(sorted(texts), group) | apart

    def _also_trained_on(self, ready: Sequence[ListedEpisode]) -> list[str]:
        sides = {text: self._is_held(self._group_of[_group(text)]) for text in _texts(ready) if text in self._task_of}
        trained = {self._task_of(text) for text, is_held in sides.items() if not is_held}
        leaked = {text for text, is_held in sides.items() if is_held and self._task_of(text) in trained}
        return [episode.source for episode in self.episodes if leaked and leaked & _texts([episode])]

    def _check_names(self, episodes: Sequence[_Episode]) -> None:
        known = sorted({name for episode in episodes for name in _attributes(episode)})
        for name in filter(None, (self._rule.by, *self._rule.where)) if episodes else ():
            if name.casefold() not in known:
                raise RobodataError(
                    f"`holdout` names '{name}', an attribute that no episode has. {suggest(name, known)}"
                )
        for name, wanted in self._where.items():
            values = (value for episode in episodes for value in self._values(episode, name))
            self.remarks += unused_values(name, () if isinstance(wanted, Bounds) else wanted, values)

    def _exception(self, ready: Sequence[_Episode], trained: Sequence[_Episode], is_same_rule: bool) -> dict[str, bool]:
        """By group: whether it is held out. Of a few, a share may draw none or all. Then the nearest crosses."""
        groups = self._groups(*ready)
        held = set(filter(self._is_held, groups))
        if held and held == groups and not (is_same_rule and trained):
            return {max(held, key=self._draw): False}
        # An append takes no group out of training.
        free = groups - self._groups(*trained) if is_same_rule else groups
        if len(groups) > 1 and free and not held and not any(self._sides.values()):
            return {min(free, key=self._draw): True}
        return {}

    def _draw(self, group: str) -> float:
        return draw("holdout", self._by, group)

    def _is_held(self, group: str) -> bool:
        return self._sides.get(group, self._draw(group) < self._rule.share)

    def _groups(self, *episodes: _Episode) -> set[str]:
        groups = {_group(value) for episode in episodes for value in _attributes(episode).get(self._by, ())}
        return {self._group_of.get(group, group) for group in groups}

    def _is_drawn(self, episode: _Episode) -> bool:
        if not self._by:
            return bool(self._rule.share) and is_drawn(episode.identity, self._rule.share)
        return any(map(self._is_held, self._groups(episode)))

    def _matches(self, episode: _Episode) -> bool:
        return bool(self._where) and all(
            any(is_among(value, wanted) for value in self._values(episode, name))
            for name, wanted in self._where.items()
        )

    def _values(self, episode: _Episode, name: str) -> tuple[Any, ...]:
        return self._unreworded(name, _attributes(episode).get(name.casefold(), ()))

    def _unreworded(self, name: str, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self._task_of(str(value)) if name.casefold() == TASK else value for value in values)


def _group(value: object) -> str:
    return str(comparable(value))


def _texts(episodes: Sequence[_Episode]) -> set[str]:
    return {text for episode in episodes for text, _ in episode.tasks}


def _attributes(episode: _Episode) -> dict[str, Sequence[object]]:
    """The tasks are all those that a policy would be given, whatever an attribute `task` says."""
    own: dict[str, Sequence[object]] = {name.casefold(): [value] for name, value in episode.attributes.items()}
    return own | {"member": [episode.source.partition("/")[0]], TASK: [text for text, _ in episode.tasks]}


def side(listed: SourceEpisodes, others: Set[str]) -> SourceEpisodes:
    """Without these sources, which are on the other side."""
    episodes = [
        episode._replace(state=State.OTHER_SIDE) if episode.source in others else episode for episode in listed.episodes
    ]
    return replace(listed, episodes=episodes, left_out=[*listed.left_out, *others])
