"""Decides which columns of subtasks and marks an output has, and gives them to all its episodes."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import pyarrow as pa

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.labels import (
    LANGUAGE,
    MARK,
    PROPORTIONS,
    STAGE_LISTS,
    SUBTASK_FEATURES,
    SUBTASK_INDEX,
    labels_among,
    mark_feature,
)
from robodata_pipelines.dataset.reader import declared_features
from robodata_pipelines.dataset.v2 import SUB_TASKS
from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.extras import joined_columns
from robodata_pipelines.engine.source import SourceContext, SourceEpisodes, State
from robodata_pipelines.engine.subtasks import subtask_runs, with_subtasks_as_tasks
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import TaskRuns
from robodata_pipelines.remarks import notice
from robodata_pipelines.settings.labels import uncut_name
from robodata_pipelines.sources.cuts import fault_in
from robodata_pipelines.sources.side_tables import UnitedTables, unite
from robodata_pipelines.steps.labels import LabelColumns
from robodata_pipelines.steps.language import with_one_language_type
from robodata_pipelines.steps.subtasks import in_columns, in_lists, subtask_texts
from robodata_pipelines.workers.tasks import close_cached_handles

_LIST = re.compile(rf"(sparse_)?subtask_(names|(start|end)_(frames|times))|{SUB_TASKS}")
_STAGES = pa.schema(zip(STAGE_LISTS, map(pa.list_, (pa.string(), pa.int64(), pa.int64())), strict=True))
_SPANS = pa.schema({SUB_TASKS: pa.list_(pa.struct({"start": pa.int64(), "end": pa.int64(), "text": pa.string()}))})


def labelled(listed: SourceEpisodes, context: SourceContext, as_spans: bool) -> SourceEpisodes:
    """For the only source of an output. With `as_spans`, subtasks are also listed as GR00T reads them."""
    plan = _LabelPlan({"": listed}, context, as_spans)
    if not plan.is_needed:
        return listed
    united = plan.applied(context.schema.choices | listed.schema.choices, ())
    listed = united.members[""]
    extras = replace(listed.extras, made_files=listed.extras.made_files | united.files)
    return replace(listed, extras=extras, schema=replace(listed.schema, choices=listed.schema.choices | united.choices))


def with_labels(
    members: Mapping[str, SourceEpisodes], context: SourceContext, archived: Collection[str]
) -> UnitedTables:
    """The members of a merge that have episodes ready, with the same label columns and with united tables."""
    plan, choices = _LabelPlan(members, context, as_spans=False), context.schema.choices
    return plan.applied(choices, archived) if plan.is_needed else unite(plan.ready, choices, archived)


@dataclass
class _LabelPlan:
    """Unless it `is_needed`, no label is written, and the output stays as it would be without a review."""

    members: Mapping[str, SourceEpisodes]
    context: SourceContext
    as_spans: bool

    def __post_init__(self) -> None:
        self.ready = {name: listed for name, listed in self.members.items() if listed.ready}
        self._published = [
            entry for snapshot in self.context.published for entry in snapshot.entries if not entry.is_repeat
        ]
        self._absent = list(self._staying_without_source())
        # Each labelled episode, with the settings that apply to it.
        labelled = [
            (episode.labels, listed.settings.at(episode.recording))
            for listed in self.ready.values()
            for episode in listed.ready
            if episode.labels
        ]
        for entry in (entry for entry in self._absent if entry.labels):
            listed = self.members.get(entry.member) or next(iter(self.ready.values()))
            labelled.append((entry.labels, listed.settings.at(entry.recording.removeprefix(f"{entry.member}/"))))
        held = [labels_among(listed.info.features) for listed in self.ready.values()]
        self._features = self._published_features() if self._absent else {}
        self._features |= {name: feature for features in reversed(held) for name, feature in features.items()}
        is_uneven = any(features.keys() != self._features.keys() for features in held)
        is_filled = is_uneven and not self._features.keys().isdisjoint((SUBTASK_INDEX, LANGUAGE))
        # A source's own subtasks take another form only where that is asked for.
        own = (listed.settings for listed in self.ready.values() if _has_subtasks(listed))
        asking = [settings for settings in own if "subtasks_as" in settings.model_fields_set]
        asking += [settings for labels, settings in labelled if labels.subtasks]
        for form in sorted({form for settings in asking for form in settings.subtasks_as} - {"task"}):
            self._features = SUBTASK_FEATURES[form] | self._features
        marks = {
            mark_feature(name)
            for labels, settings in labelled
            for name, spans in labels.marks
            if spans and not any(fnmatchcase(mark_feature(name), entry) for entry in settings.drop)
        }
        self._features |= {name: self._mark(name) for name in sorted(marks)}
        self._has_subtasks = bool(asking) or is_filled or any(labels.subtasks is not None for labels, _ in labelled)
        self.is_needed = self._has_subtasks or is_uneven or any(labels.marks for labels, _ in labelled)

    def _staying_without_source(self) -> Iterator[IndexEntry]:
        """The published episodes that may, with the labels that they are to have."""
        episodes = [episode for listed in self.members.values() for episode in listed.episodes]
        is_kept = any(listed.settings.keep_missing for listed in self.members.values())
        if not (
            self._published and (is_kept or any(each.state in (State.WAITING, State.UNREADABLE) for each in episodes))
        ):
            return
        present = {
            (uncut_name(episode.original or episode.source), episode.identity)
            for episode in episodes
            if episode.state in (State.READY, State.EXCLUDED)
        }
        names = {name for name, _ in present}
        for member in dict.fromkeys(entry.member for entry in self._published):
            prefix, listed = f"{member}/" * bool(member), self.members.get(member)
            own = ((entry.name.removeprefix(prefix), entry) for entry in self._published if entry.member == member)
            absent = {
                name: entry
                for name, entry in own
                if not (
                    listed and ((uncut_name(name), entry.identity) in present if is_kept else uncut_name(name) in names)
                )
            }
            identities = {name: entry.identity for name, entry in absent.items()}
            for decision, matched in listed.review.matches(identities) if listed and absent else ():
                for name in matched if decision.has_labels else ():
                    if (timeline := absent[name].timeline) and (fault := fault_in(decision, timeline)):
                        raise RobodataError(f"{fault} Nothing was changed.")
                    absent[name] = absent[name]._replace(labels=decision.labels.over(absent[name].labels))
            yield from absent.values()

    def _published_features(self) -> dict[str, Feature]:
        sides = (declared_features(snapshot.folder) for snapshot in self.context.published)
        return labels_among({name: feature for features in sides for name, feature in features.items()})

    def _mark(self, name: str) -> Feature:
        """A flag of that name that was recorded keeps its type."""
        held = (listed.info.features[name] for listed in self.ready.values() if name in listed.info.features)
        if not ((feature := next(held, MARK)).is_number and feature.plain.shape == (1,)):
            raise RobodataError(
                f"A review's mark would become '{name}', which is a recorded feature and no flag. Nothing was changed. "
                "Give the mark another name, or `rename` that feature."
            )
        return feature

    def applied(self, choices: Mapping[str, str], archived: Collection[str]) -> UnitedTables:
        runs = {member: self._subtasks(member) if self._has_subtasks else {} for member in self.ready}
        counted = [*(each for of_member in runs.values() for each in of_member.values()), *_runs_of(self._absent)]
        # A published episode keeps its labels if it cannot be made again.
        every = (*counted, *_runs_of(self._published))
        # lerobot takes the number -1 for the table's last row, so "no subtask" is a row too.
        texts = [*dict.fromkeys(text for each in every for text, _ in each if text), ""]
        has_index = self._has_subtasks and SUBTASK_INDEX in self._features
        united = unite(self.ready, choices, archived, texts if has_index else ())
        added = [_STAGES] * (has_index and any(counted)) + [_SPANS] * (self.as_spans and self._has_subtasks)
        if has_index and any(counted):
            united.files[PROPORTIONS] = json.dumps(_proportions(counted), indent=4).encode()
        for member, listed in united.members.items():
            unreviewed = (each.source for each in listed.ready if each.labels.subtasks is None)
            if any(counted) and (bare := [source for source in unreviewed if not runs[member].get(source)]):
                text = "It has no subtasks, though other episodes have. `robodata review` can propose them."
                listed = replace(listed, remarks=[*listed.remarks, notice("no_subtasks", text, bare)])
            united.members[member] = self._with_columns(listed, runs[member], added, united.subtasks)
        return united

    def _subtasks(self, member: str) -> dict[str, TaskRuns]:
        """By source, for every episode: a review's, or else its own. Only a changed episode is read for those."""
        listed, runs = self.ready[member], {}
        for episode in listed.ready:
            if episode.labels.subtasks is not None and episode.timeline:
                runs[episode.source] = subtask_runs(episode.labels.subtasks, episode.timeline, episode.length)
        if not _has_subtasks(listed):
            return runs
        texts, cache = subtask_texts(listed), self.context.cache
        table, salt = (cache.of_member(member) if member else cache).table("subtasks", TaskRuns), fingerprint(texts)
        keys = {each.source: fingerprint(each.key, salt) for each in listed.ready if each.source not in runs}
        unknown = [source for source, key in keys.items() if key not in table]
        try:
            for opened in listed.open(unknown) if unknown else ():
                table.put(keys[opened.source], in_columns(opened, texts, float(listed.info.fps)) or in_lists(opened))
        finally:
            close_cached_handles()
        table.save(keys.values())
        return {each.source: runs.get(each.source) or table.get(keys[each.source]) or () for each in listed.ready}

    def _with_columns(
        self,
        listed: SourceEpisodes,
        runs: Mapping[str, TaskRuns],
        added: Sequence[pa.Schema],
        numbers: Mapping[str, int],
    ) -> SourceEpisodes:
        listed, extras = with_one_language_type(listed) if self._has_subtasks else listed, listed.extras
        own = joined_columns([*filter(None, [extras.own_columns]), *added])
        lists = list(filter(_LIST.fullmatch, own.names)) if self._has_subtasks else []
        columns = LabelColumns(self._features, lists, numbers, listed.info.fps)
        features = listed.info.features | {
            name: each for name, each in self._features.items() if name not in listed.info.features
        }
        salt, episodes = fingerprint(list(self._features), lists), []
        for episode in listed.episodes:
            subtasks = runs.get(episode.source, ())
            if (
                subtasks
                and episode.labels.subtasks is None
                and "task" in listed.settings.at(episode.recording).subtasks_as
            ):
                episode = episode._replace(tasks=with_subtasks_as_tasks(episode.tasks, subtasks))
            key = fingerprint(episode.key, salt, subtasks, [numbers.get(text) for text, _ in subtasks or [("", 0)]])
            episodes.append(episode._replace(key=episode.key and key[:16]))

        def relabel(episode: Episode) -> Episode:
            subtasks, timeline = episode.lineage.labels.subtasks, episode.lineage.timeline
            if subtasks is None or not timeline:
                own = in_columns(episode, {number: text for text, number in numbers.items()}, float(listed.info.fps))
                return columns.apply(episode, own if all(text in numbers for text, _ in own) or not numbers else ())
            return columns.apply(episode, subtask_runs(subtasks, timeline, episode.length))

        files = {path: file for path, file in extras.files.items() if path != PROPORTIONS or _STAGES not in added}
        return replace(
            listed,
            info=replace(listed.info, features=features),
            episodes=episodes,
            open=lambda sources: [columns.apply(each, runs.get(each.source, ())) for each in listed.open(sources)],
            examples=[columns.apply(each, runs.get(each.source, ())) for each in listed.examples],
            extras=replace(extras, files=files, own_columns=own if own.names else None),
            relabel=relabel,
        )


def _runs_of(entries: Iterable[IndexEntry]) -> Iterator[TaskRuns]:
    for entry in entries:
        if entry.labels.subtasks and entry.timeline:
            yield subtask_runs(entry.labels.subtasks, entry.timeline, entry.length)


def _has_subtasks(listed: SourceEpisodes) -> bool:
    lists = listed.extras.own_columns.names if listed.extras.own_columns else ()
    return not {SUBTASK_INDEX, LANGUAGE, SUB_TASKS, STAGE_LISTS[0]}.isdisjoint((*listed.info.features, *lists))


def _proportions(episodes: Iterable[TaskRuns]) -> dict[str, float]:
    """Each subtask's mean share of the episodes that have it, scaled to sum to 1, in the order in which they come."""
    shares, places, counts = dict[str, float](), dict[str, float](), Counter[str]()
    for runs in episodes:
        total, start, seen = sum(count for text, count in runs if text), 0, set()
        for text, count in (run for run in runs if run[0]):
            shares[text] = shares.get(text, 0) + count / total
            if text not in seen:
                places[text] = places.get(text, 0) + start / total
            seen.add(text)
            start += count
        counts.update(seen)
    means = {text: shares[text] / counts[text] for text in sorted(shares, key=lambda text: places[text] / counts[text])}
    return {text: round(mean / sum(means.values()), 9) for text, mean in means.items()}
