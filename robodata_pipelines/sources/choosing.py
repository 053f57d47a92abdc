"""Leaves out episodes by what is known only once all are listed: a range of `smoothness`, and then `best`."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

from robodata_pipelines.engine.source import ListedEpisode, SourceContext, SourceEpisodes, State
from robodata_pipelines.errors import RobodataError, counted, suggest
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.recordings.mapping.rewording import TaskNames
from robodata_pipelines.recordings.mapping.selection import is_among, number_in
from robodata_pipelines.remarks import Level, Remark, concerned, notice, warning
from robodata_pipelines.settings.labels import uncut_name
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import SMOOTHNESS, BestSettings
from robodata_pipelines.sources.smoothness import Measured, measure_published
from robodata_pipelines.splits import is_held_out

Measure = Callable[[Sequence[ListedEpisode]], Measured]
_Episode = ListedEpisode | IndexEntry
_NOT_MEASURED = "It has no smoothness, since it is too short or nothing moves"


def lowest_kept(values: Sequence[float], share: float) -> float:
    """The count is rounded up. As floats, 0.07 of 100 would be just over 7."""
    return sorted(values, reverse=True)[math.ceil(Fraction(str(share)) * len(values)) - 1]


def chosen(listed: SourceEpisodes, context: SourceContext, measure: Measure) -> SourceEpisodes:
    layers = listed.settings, *listed.settings._folders.values()
    if not (context.chooses and listed.ready and any(layer.best or layer.smoothness_range for layer in layers)):
        return listed
    ready, absent = listed.ready, _staying_without_source(listed, context)
    measured = measure([each for each in ready if _needs_smoothness(each, listed.settings)])
    choice = _Choice(listed.settings, TaskNames(listed.schema.wordings), measured)
    published = list[IndexEntry]()
    for side, (snapshot, indices) in enumerate(zip(context.published, absent, strict=True)):
        needed = [index for index in indices if _needs_smoothness(snapshot.entries[index], listed.settings)]
        choice.published |= measure_published(snapshot, needed, context.cache, side)
        published += [snapshot.entries[index] for index in indices]
    # Resampled rows score lower than the recorded steps, by which they were let in.
    judged = [entry for entry in published if not listed.settings.at(entry.recording).resample]
    left_out, unwanted = choice.outside_range(ready), choice.outside_range(judged)
    staying = [episode for episode in ready if episode.source not in left_out]
    is_complete = not concerned(listed.remarks, Level.WAITING)
    left_out |= choice.below_best(staying, [each for each in published if each.source not in unwanted], is_complete)
    return replace(
        listed,
        episodes=[
            each._replace(state=State.EXCLUDED) if each.source in left_out and each.state is State.READY else each
            for each in listed.episodes
        ],
        left_out=[*listed.left_out, *(each.original or each.source for each in ready if each.source in left_out)],
        unwanted=unwanted,
        remarks=[*listed.remarks, *choice.remarks],
    )


def _needs_smoothness(episode: _Episode, settings: DatasetSettings) -> bool:
    local = settings.at(episode.recording)
    return bool(local.smoothness_range or (local.best and local.best.by.casefold() == SMOOTHNESS))


def _staying_without_source(listed: SourceEpisodes, context: SourceContext) -> list[list[int]]:
    """For each side: the published episodes that are archived, or whose recordings cannot be read for now."""
    unusable = {each.source for each in listed.episodes if each.state in (State.WAITING, State.UNREADABLE)}
    keeps = listed.settings.keep_missing
    if not (keeps or unusable):
        return [[] for _ in context.published]
    identities = {each.identity for each in listed.episodes if each.source not in unusable} - {""}
    files = {(each.source, each.signature) for each in listed.episodes if each.source not in unusable}
    ready, seen = {each.source for each in listed.ready}, set[object]()

    def stays(entry: IndexEntry) -> bool:
        if entry.identity in identities or (uncut_name(entry.source), entry.signature) in files:
            return False
        is_unusable = not unusable.isdisjoint((uncut_name(entry.source), *_upwards(entry.recording)))
        # One that is published several times counts once.
        is_first = (key := (entry.identity or entry.source, entry.timeline)) not in seen
        seen.add(key)
        return is_first and (keeps or (is_unusable and entry.source not in ready))

    return [[index for index, entry in enumerate(side.entries) if stays(entry)] for side in context.published]


def _upwards(path: str) -> Iterator[str]:
    while path:
        yield path
        path = posixpath.dirname(path)


@dataclass
class _Choice:
    """`listed` and `published` are the smoothness of the episodes that need it. A name may be in both."""

    settings: DatasetSettings
    task_of: TaskNames
    listed: Measured
    published: Measured = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)

    def _smoothness(self, episode: _Episode) -> Measured:
        return self.published if isinstance(episode, IndexEntry) else self.listed

    def outside_range(self, episodes: Sequence[_Episode]) -> set[str]:
        """One that cannot be read is not left out for that. The build says what is wrong with it."""
        outside, lacking = list[str](), list[str]()
        for episode in episodes:
            bounds, measured = self.settings.at(episode.recording).smoothness_range, self._smoothness(episode)
            if bounds and episode.source in measured and not is_among(value := measured[episode.source], bounds):
                (lacking if value is None else outside).append(episode.source)
        if outside:
            text = f"`where` leaves out {counted(len(outside), 'episode')} by their smoothness."
            self.remarks.append(notice("excluded", text, outside))
        if lacking:
            self.remarks.append(warning("no_attribute", f"{_NOT_MEASURED}, so `where` leaves it out.", lacking))
        return {*outside, *lacking}

    def below_best(self, ready: Sequence[ListedEpisode], absent: Sequence[IndexEntry], is_complete: bool) -> set[str]:
        """The `absent` ones are ranked too, and stay whatever their rank."""
        pools, left_out = defaultdict[tuple[str, BestSettings], list[_Episode]](list), set[str]()
        everything: list[_Episode] = [*ready, *absent]
        for episode in everything:
            if (best := self.settings.at(episode.recording).best) and best.share < 1:
                places = ("", *reversed([*_upwards(episode.recording)]))
                pools[next(path for path in places if self.settings.at(path).best == best), best].append(episode)
        for (_, best), episodes in pools.items():
            left_out |= self._ranked(episodes, best, is_complete)
        return left_out

    def _value(self, episode: _Episode, name: str) -> float | None:
        if name == SMOOTHNESS:
            return self._smoothness(episode).get(episode.source)
        return number_in(next((value for key, value in episode.attributes.items() if key.casefold() == name), None))

    def _ranked(self, episodes: Sequence[_Episode], best: BestSettings, is_complete: bool) -> set[str]:
        name, lacking = best.by.casefold(), list[str]()
        tasks = defaultdict[object, list[tuple[_Episode, float]]](list)
        for episode in episodes:
            if (value := self._value(episode, name)) is not None:
                # Ranked together, the episodes of a declared test set could crowd out all those for training.
                tasks[self.task_of(episode.tasks[0][0]), is_held_out(episode.attributes)].append((episode, value))
            elif isinstance(episode, ListedEpisode) and (episode.key or name != SMOOTHNESS):
                lacking.append(episode.source)
        if not tasks and name != SMOOTHNESS and is_complete:
            pairs = (pair for episode in episodes for pair in episode.attributes.items())
            known = sorted({SMOOTHNESS, *(key for key, value in pairs if number_in(value) is not None)})
            raise RobodataError(
                f"`best` goes by '{best.by}', for which no episode has a number. {suggest(name, known)}"
            )
        if lacking:
            cause = _NOT_MEASURED if name == SMOOTHNESS else f"It has no number as its '{best.by}'"
            self.remarks.append(warning("not_ranked", f"{cause}. So `best` cannot rank it, and keeps it.", lacking))
        below = set[str]()
        for ranked in tasks.values():
            lowest = lowest_kept([value for _, value in ranked], best.share)
            below.update(each.source for each, value in ranked if value < lowest and isinstance(each, ListedEpisode))
        if tasks:
            total = counted(sum(map(len, tasks.values())), "episode")
            text = f"`best` leaves out {len(below):,} of {total}, by their {best.by} within each task."
            text += " The dataset has no copy of them, so keep their recordings." * (
                self.settings.keep_missing and bool(below)
            )
            self.remarks.append(notice("not_best", text, [each.source for each in episodes if each.source in below]))
        return below
