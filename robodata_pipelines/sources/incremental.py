"""Plans only the recordings that have changed. The others are taken from the cache, once an example has confirmed them.

Some of a plan is decided over all episodes, such as the features that they share. So recordings that would sway those
decisions alike are of one `kind`, and the first and the last of each kind are planned again beside the changed ones.
If one of them comes out otherwise than before, so may the rest of its kind, and all recordings are planned.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.source import ListedEpisode, SourceEpisodes, State
from robodata_pipelines.hashing import fingerprint, text_digest
from robodata_pipelines.recordings.mapping.plan import Plan, PlannedEpisode
from robodata_pipelines.recordings.mapping.selection import NAMING, attributes_of, entries_naming
from robodata_pipelines.recordings.model import RawEpisode
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.survey import Survey
from robodata_pipelines.remarks import Level, Remark
from robodata_pipelines.settings.labels import NO_LABELS
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import Bounds


@dataclass(frozen=True)
class MappedRecordings:
    """The plan for some recordings. `common` is all that follows from it, but for the list of episodes."""

    survey: Survey
    plan: Plan
    reader: StreamReader
    common: SourceEpisodes
    episodes: Mapping[str, Episode] = field(default_factory=dict)
    """By source. There are none while the rate is unknown."""
    unsettled: Set[str] = frozenset()
    """The recordings that may give something else under the same key."""
    make: Callable[[PlannedEpisode], Episode] | None = None
    """What made the `episodes`. It also takes one of those with other frames."""


class PlannedRecording(NamedTuple):
    """What the plan has made of one recording. It is cached only if it has a `kind`."""

    kind: str
    episodes: tuple[ListedEpisode, ...]
    remarks: tuple[Remark, ...] = ()


@dataclass(frozen=True)
class WholePlan:
    """`mapped` holds the changed recordings and the `examples`. `episodes` and `remarks` are of all."""

    mapped: MappedRecordings
    examples: Set[str]
    episodes: list[ListedEpisode]
    remarks: list[Remark]


def plan_all(keys: Mapping[str, str], cache: Cache, map_some: Callable[[Set[str]], MappedRecordings]) -> WholePlan:
    """`keys` has a fingerprint of the files and the settings of each recording, in order; or an empty text."""
    table = cache.table("plans", PlannedRecording)
    known = {name: planned for name, key in keys.items() if key and (planned := table.get(key))}
    while True:
        examples = _examples(known)
        names = (keys.keys() - known.keys()) | examples
        mapped = map_some(names)
        fresh, remarks = _by_recording(mapped)
        if all(fresh.get(name) == known[name] for name in examples):
            break
        known = {}
    # A file that another recording links to is no recording of its own.
    for path in (path for contents in mapped.survey.contents.values() for path in contents.linked_files):
        known.pop(path, None)
    for name, planned in fresh.items():
        if planned.kind and keys.get(name) and name not in known:
            table.put(keys[name], planned)
    everything = known | fresh
    table.save(key for name, key in keys.items() if name in everything and everything[name].kind)
    ordered = [everything[name] for name in {**keys, **fresh} if name in everything]
    if len(names) < len(keys):
        # Its figures are of these alone.
        sources = tuple(episode.raw.source for episode in mapped.plan.episodes)
        remarks = [replace(remark, episodes=sources) if remark.kind == "paired" else remark for remark in remarks]
    episodes = [episode for planned in ordered for episode in planned.episodes]
    remarks += [remark for planned in ordered for remark in planned.remarks]
    examples = _examples({name: everything[name] for name in keys if name in everything})
    return WholePlan(mapped, examples, episodes, remarks)


def _examples(recordings: Mapping[str, PlannedRecording]) -> set[str]:
    first, last = dict[str, str](), dict[str, str]()
    for name, planned in recordings.items():
        first.setdefault(planned.kind, name)
        last[planned.kind] = name
    return {*first.values(), *last.values()}


def _by_recording(mapped: MappedRecordings) -> tuple[dict[str, PlannedRecording], list[Remark]]:
    """Also the remarks that concern no single recording, or an episode that cannot be used now."""
    plan, settings = mapped.plan, mapped.common.settings
    raws = {raw.source: raw for raw in mapped.survey.episodes}
    # A recording that cannot be read has no episode of its own, but can be excluded.
    for source, signature in plan.excluded.items():
        raws[source] = raws.get(source) or RawEpisode(source, "", "", (), signature)
    owners = {name: name for name in mapped.survey.contents} | {source: raw.recording for source, raw in raws.items()}
    general, unsettled, remarks = [], set(mapped.unsettled), defaultdict[str, list[Remark]](list)
    for remark in mapped.common.remarks:
        if remark.level in (Level.SET_ASIDE, Level.WAITING):
            unsettled.update(owners.get(source, source) for source in remark.episodes)
            general.append(remark)
        elif remark.episodes and all(source in owners for source in remark.episodes):
            for source in remark.episodes:
                remarks[owners[source]].append(replace(remark, episodes=(source,)))
        else:
            general.append(remark)
    planned = {episode.raw.source: episode for episode in plan.episodes}
    written = {recording.path: recording.modified for recording in mapped.survey.listing.recordings}
    episodes, kinds = defaultdict[str, list[ListedEpisode]](list), defaultdict[str, set[str]](set)
    for source, raw in raws.items():
        episode = mapped.episodes.get(source)
        if source in planned or source in plan.excluded:
            episodes[raw.recording].append(_listed(raw, planned.get(source), episode, written.get(raw.recording, 0)))
            kinds[raw.recording].add(_kind(raw, planned.get(source), episode, settings))
        if not (raw.layout and (episode or source in plan.excluded)):
            unsettled.add(raw.recording)
    recordings = {}
    for name in dict.fromkeys(owners.values()):
        left_out = mapped.survey.contents[name].left_out if name in mapped.survey.contents else {}
        aspects = *sorted(kinds[name]), *left_out, *sorted({remark.kind for remark in remarks[name]})
        kind = "" if name in unsettled else _hashed(aspects)
        recordings[name] = PlannedRecording(kind, (*episodes[name],), (*remarks[name],))
    return recordings, general


def _listed(raw: RawEpisode, planned: PlannedEpisode | None, episode: Episode | None, written: float) -> ListedEpisode:
    if planned is None:
        return ListedEpisode(raw.source, State.EXCLUDED, raw.recording, raw.signature, original=raw.original)
    named = raw.source, State.READY, raw.recording, raw.signature, episode.key if episode else ""
    lineage = planned.identity or planned.raw.identity, raw.original, planned.trimmed
    streams = planned.raw.streams
    since = (
        written * (not any(stream.initial for stream in streams)) if any(stream.row_map for stream in streams) else None
    )
    facts = planned.length, planned.tasks, planned.task_from
    reviewed = (episode.lineage.timeline, episode.lineage.labels) if episode else (None, NO_LABELS)
    return ListedEpisode(*named, *facts, *lineage, attributes_of(raw), planned.mapped_identity, since, *reviewed)


def _kind(raw: RawEpisode, planned: PlannedEpisode | None, episode: Episode | None, settings: DatasetSettings) -> str:
    """All that an episode brings to a decision over the whole dataset, and what has come of those for it."""
    applying, facts, steps = settings.at(raw.recording), raw.facts, planned.steps if planned else 0
    entries = (*applying.where.items(), *settings.where.items())
    asked = {name.casefold() for name, wanted in entries if not isinstance(wanted, Bounds)}
    folder = next((folder for folder, below in settings._folders.items() if below is applying), "")
    aspects: list[object] = [folder, raw.layout, bool(raw.label), *raw.left_out, not facts.tasks, *facts.names.items()]
    aspects += facts.fps, facts.success, facts.robot_type, facts.depth_unit, facts.simulated
    for stream in raw.streams:
        aspects += stream.key, stream.shape, stream.dtype, stream.form, stream.names, stream.unit, stream.role
        aspects += stream.unwritten, not stream.timing, max(-2, min(stream.rows - steps, 2))
        aspects += stream.is_by_joint, stream.is_unlike_state, stream.is_sparse
    aspects += [(name, value) if name.casefold() in asked else name for name, value in attributes_of(raw).items()]
    aspects += [(setting, *sorted(entries_naming(setting, raw, settings))) for setting in NAMING]
    return _hashed((*aspects, *episode.recipes.items(), *episode.copies) if episode else (*aspects,))


@lru_cache(256)
def _hashed(aspects: tuple[object, ...]) -> str:
    return fingerprint(aspects)[:16]


def keys_under(common: object, keys: Mapping[str, str]) -> dict[str, str]:
    """Each key that is not empty, joined with what all recordings depend on."""
    salt = fingerprint(common)
    return {name: key and text_digest(salt + key) for name, key in keys.items()}
