"""Looks closer at the episodes whose keys differ from the index's. No other is opened, and no other's list is read."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from robodata_pipelines.dataset.labels import labels_among, without_labels
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.engine.diff import Comparison
from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.parts import KnownParts
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.index import DIGEST_START, IndexEntry
from robodata_pipelines.manifest.integrity import Published
from robodata_pipelines.manifest.migrations.sampled_digests import SAMPLED
from robodata_pipelines.manifest.records import COPIED, TABLE, EpisodeRecord, Part
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.settings.functions import Function, digests_of
from robodata_pipelines.settings.options import SHAPING, STEP_SETTINGS, DatasetSettings
from robodata_pipelines.workers.tasks import Workers


def features_key(info: Info) -> str:
    return fingerprint({name: (feature.dtype, feature.shape) for name, feature in info.features.items()}, info.fps)


class RetentionPolicy:
    """Whether a published episode can stay without its source: its parts must be intact, and fit today's settings.

    An archived episode whose index entry has this `key` was found to fit before.
    """

    def __init__(self, listed: SourceEpisodes, published: Published | None, is_intact: Callable[[Part], bool]) -> None:
        self._settings, self._is_intact, previous = listed.settings, is_intact, published and published.root
        features, functions = features_key(listed.info), digests_of(listed.settings)
        # A published episode can be given other label columns without its source.
        as_before = without_labels(listed.info.features) | labels_among(published.features if published else {})
        has_same_features = previous and previous.features == features_key(replace(listed.info, features=as_before))
        self._before = previous.made_with if previous and has_same_features else None
        ran = previous.functions if previous else {}
        self._edited = {name for name in functions if not Function.find(name).matches(ran.get(name, ""))}
        self._shaping = {*SHAPING, *(name for name, step in STEP_SETTINGS.items() if not step.only_in)}
        self._parts = [*listed.examples[0].recipes, *listed.examples[0].copies]
        self._recipes = defaultdict[tuple[int, str], set[str]](set)
        self._added_up = {
            id(self._settings.at(each.recording)): each.added_up for each in listed.examples if each.added_up
        }
        for episode in listed.examples:
            for name, recipe in episode.recipes.items():
                self._recipes[id(self._settings.at(episode.recording)), name].add(recipe)
        self._is_alike: dict[tuple[int, int], bool] = {}
        recipes = sorted({recipe for episode in listed.examples for recipe in episode.recipes.values()})
        joints = {name: feature.dimensions for name, feature in listed.info.features.items() if feature.is_number}
        was = {name: feature.dimensions for name, feature in published.features.items()} if published else {}
        # Names that a setting gives move no value.
        self._is_reordered = any(
            was.get(name, now) != now and {*was[name]} == {*now} and listed.joints.get(name) == now
            for name, now in joints.items()
        )
        # A source that has become relative, or absolute, changes no setting here.
        before = published.features if published else {}
        self._is_otherwise_relative = any(
            feature.relative_to != before[name].relative_to
            or any(feature.relative_values.get(at, part) != part for at, part in before[name].relative_values.items())
            for name, feature in listed.info.features.items()
            if name in before
        )
        layers = {"": self._settings} | self._settings._folders
        shaping = {folder: settings.model_dump(include=self._shaping) for folder, settings in layers.items()}
        relative = [
            (each.relative_to, each.relative_parts) for each in listed.info.features.values() if each.relative_to
        ]
        self.key = fingerprint(features, functions, recipes, shaping, joints, *relative)[:16]

    def _has_same_shaping(self, before: DatasetSettings, now: DatasetSettings) -> bool:
        if (key := (id(before), id(now))) not in self._is_alike:
            self._is_alike[key] = before.model_dump(include=self._shaping) == now.model_dump(include=self._shaping)
        return self._is_alike[key]

    def _place(self, record: EpisodeRecord) -> str:
        # A member that is no longer listed has taken its own settings along.
        is_unlisted = record.lineage.member and record.lineage.member not in self._settings._folders
        return "" if record.is_detached or is_unlisted else record.recording

    def sampled_deltas(self, record: EpisodeRecord) -> tuple[str, ...]:
        """The features that are added up now, and of which an older release has kept only every nth row."""
        if not (record.may_be_misread and self._before and self._before.at(record.recording).every_nth > 1):
            return ()
        settings = id(self._settings.at(self._place(record)))
        return () if record.parts[TABLE].recipe in self._recipes[settings, TABLE] else self._added_up.get(settings, ())

    def retained(self, record: EpisodeRecord) -> EpisodeRecord | None:
        """With its parts under today's names."""
        if self.sampled_deltas(record):
            return None
        parts, place = {}, self._place(record)
        settings = self._settings.at(place)
        is_alike = self._before and self._has_same_shaping(self._before.at(place), settings)
        is_edited = any(feature.function in self._edited for feature in settings.features.values())
        for name in self._parts:
            wanted, named = self._recipes[id(settings), name], record.parts.get(name)
            fitting = (part for part in (named, *record.parts.values()) if part and part.recipe in wanted)
            part = next(fitting, named if is_alike and not (name == TABLE and is_edited) else None)
            if part is None or self._is_reordered or self._is_otherwise_relative or not self._is_intact(part):
                return None
            parts[name] = part
        return record if parts == record.parts else replace(record, parts=parts)


def compare(
    published: Published | None,
    listed: SourceEpisodes,
    parts: KnownParts,
    retention: RetentionPolicy,
    workers: Workers,
    progress: OnProgress | None,
) -> tuple[dict[str, Episode], Comparison]:
    """The episodes that it has opened, by source, and what the diff needs to know of them."""
    entries: Sequence[IndexEntry] = published.snapshot.entries if published else ()
    by_name = {entry.source: index for index, entry in enumerate(entries)}
    trusts_keys = not (parts.force or (published and published.damaged))
    settled, changed = {index for index, entry in enumerate(entries) if entry.is_repeat}, []
    for ready in listed.ready:
        index = by_name.get(ready.source, -1) if trusts_keys else -1
        if index >= 0 and entries[index].key == ready.key and entries[index].tasks == ready.tasks:
            settled.add(index)
        else:
            changed.append(ready)
    opened = {episode.source: episode for episode in listed.opened(changed)}
    absent = (index for index, entry in enumerate(entries) if entry.source not in opened)
    archived = {index for index in absent if trusts_keys and entries[index].key == retention.key}
    archived -= {index for index in archived if (entries[index].source, entries[index].identity) in listed.stand_ins}
    parts.load(index for index in range(len(entries)) if index not in settled and index not in archived)

    parts.take_digests([*opened.values()], {entries[index].length for index in archived}, workers, progress)
    digests = (digest for episode in opened.values() for digest in parts.digests(episode).values())
    if archived and (starts := {digest[:DIGEST_START] for digest in digests}):
        starts.add(SAMPLED)
        parts.load(index for index in sorted(archived) if not starts.isdisjoint(entries[index].digests.split()))
    parts.renew_sampled_digests(opened.values(), workers, progress)
    videos = (copy.file for episode in opened.values() for copy in episode.copies.values())
    tables = (episode.stored_table.file for episode in opened.values() if episode.stored_table)
    parts.take_checksums({*videos, *tables, *listed.extras.files.values()}, workers)

    index_of = {id(record): index for index, record in parts.records.items()}
    same_take, twins, shared = set(), {}, dict[int, list[int]]()
    # The copied videos of a built dataset tell an episode, even if its table has other labels now.
    by_videos = defaultdict[object, list[int]](list)
    for index, record in parts.records.items():
        copied = frozenset(part.digest for part in record.parts.values() if part.recipe == COPIED and part.digest)
        by_videos[record.identity, copied] += [index] if copied else []
    for episode in opened.values() if index_of else ():
        old = parts.records.get(by_name.get(episode.source, -1))
        if old and old.signature == episode.signature and not episode.absent_chunks:
            continue
        named, *others = parts.twins(episode)
        if old and (any(record is old for record in named) or _was_misread(old, episode, parts)):
            same_take.add(episode.source)
        for records in (records for records in others if id(records) not in shared):
            shared[id(records)] = [index_of[id(record)] for record in records if id(record) in index_of]
        of_its_name = [index_of[id(record)] for record in named if id(record) in index_of]
        twins[episode.source] = [of_its_name, *(shared[id(records)] for records in others if records)]
        copied = frozenset(copy.digest for copy in episode.copies.values())
        twins[episode.source].append(by_videos[episode.lineage.identity, copied])
    damaged = {index for index, record in parts.records.items() if not all(map(parts.is_intact, record.parts.values()))}
    return opened, Comparison(
        opened={source: _expected(episode, parts) for source, episode in opened.items()},
        records=parts.records,
        retained={index: retention.retained(record) for index, record in parts.records.items()},
        sampled_deltas={index: retention.sampled_deltas(record) for index, record in parts.records.items()},
        same_take=same_take,
        twins=twins,
        damaged=damaged,
        force=parts.force,
    )


def _expected(episode: Episode, parts: KnownParts) -> EpisodeRecord:
    record = parts.reusable(episode)
    unmade = {name: Part("", recipe, "", "") for name, recipe in episode.recipes.items() if name not in record.parts}
    return replace(record, parts=record.parts | unmade) if unmade else record


def _was_misread(old: EpisodeRecord, episode: Episode, parts: KnownParts) -> bool:
    """Its other parts show that it is the same take, if any shows anything."""
    if not (old.may_be_misread and episode.reading and old.length == episode.length):
        return False
    is_blank = bool(old.pictures) and all(summary.black == 1 for summary in old.pictures.values())
    return is_blank or parts.shares_a_part(episode, old)
