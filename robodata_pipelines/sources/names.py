"""Finds the names in `exclude`, `tasks` and review.yaml that name no episode, and tells slips from leftovers."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from robodata_pipelines.engine.earlier import EarlierBuilds
from robodata_pipelines.engine.source import ListedEpisode, SourceContext, SourceEpisodes, State
from robodata_pipelines.errors import nearest
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import Dropped
from robodata_pipelines.recordings.mapping.selection import NAMING, entries_naming, own_entries
from robodata_pipelines.recordings.model import RawEpisode
from robodata_pipelines.recordings.signals import take_of
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.settings.decisions import Review
from robodata_pipelines.settings.options import DatasetSettings


@dataclass
class CheckedNames:
    """`named` is as the published schema has it, and `mistakes` as a source's episodes have them."""

    named: tuple[str, ...] = ()
    mistakes: dict[str, str] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)


@dataclass(frozen=True)
class _Entry:
    """A name as it was typed, and where."""

    setting: str
    name: str
    where: str
    is_used: bool

    @property
    def key(self) -> str:
        return f"{self.setting} {self.name}"


def check_names(
    settings: DatasetSettings,
    review: Review,
    episodes: Sequence[ListedEpisode],
    common: SourceEpisodes,
    context: SourceContext,
) -> CheckedNames:
    """A glob may be meant for later episodes. A name may be that of one which is archived, deleted or not ready."""
    present = {episode.source: episode.identity for episode in episodes}
    entries, checked = list(_entries(settings, review, present, common)), CheckedNames()
    named = {entry.key for entry in entries if entry.is_used or entry.key in context.schema.named}
    if unknown := [entry for entry in entries if entry.key not in named]:
        earlier = dict.fromkeys((*context.earlier.names(), *common.left_out), "")
        named |= {entry.key for entry in _entries(settings, review, earlier, None) if entry.is_used}
        # An older release did not note which had.
        named |= {entry.key for entry in unknown if context.earlier.is_upgrade}
    unusable = [episode for episode in (*episodes, *common.episodes) if episode.state is State.UNREADABLE]
    is_waiting = any(episode.state is State.WAITING for episode in (*episodes, *common.episodes))
    known = [episode.original or episode.source for episode in episodes] if unknown else []
    for entry in (entry for entry in unknown if entry.key not in named and not is_waiting):
        text = f"{entry.where} names no single episode with '{entry.name}'."
        if glob.has_magic(entry.name) or any(entry.name.startswith(episode.source) for episode in unusable):
            checked.remarks.append(warning("unused_entry", text))
        else:
            remedy = "Write it as `robodata inspect` lists it, or delete the entry."
            checked.mistakes[entry.key] = f"{text} {nearest(entry.name, known)}{remedy}"
            checked.remarks.append(warning("mistyped_name", checked.mistakes[entry.key]))
    checked.mistakes |= _cut_anew(review, episodes, settings, context.earlier)
    renumbered = _renumbered(episodes, settings, context.earlier)
    for entry in (entry for entry in entries if renumbered and entry.key in context.schema.named):
        if entry.name.rpartition(":")[0].removeprefix("./") in renumbered:
            checked.mistakes[entry.key] = (
                f"{entry.where} names '{entry.name}', but this build gives that recording's episodes other numbers. "
                "Restore the setting that cuts it. Or delete the entry, build, and name the episode anew."
            )
    checked.named = tuple(sorted(named))
    return checked


def _renumbered(episodes: Sequence[ListedEpisode], settings: DatasetSettings, earlier: EarlierBuilds) -> set[str]:
    """The recordings in which other settings have moved a known episode to another name."""
    split = {each.recording for each in episodes if each.source != each.recording}
    if not (recut := {recording for recording in split if _has_other_cuts(recording, settings, earlier)}):
        return set()
    known: list[IndexEntry | Dropped] = [*earlier.entries]
    known += [episode for root in earlier.roots for episode in root.reviewed.dropped]
    names = {take_of(old.identity): old.source.removeprefix(earlier.prefix) for old in known if old.identity}
    moved = (each for each in episodes if names.get(take_of(each.identity), each.source) != each.source)
    return recut & {each.recording for each in moved}


def _has_other_cuts(recording: str, settings: DatasetSettings, earlier: EarlierBuilds) -> bool:
    before = earlier.roots[0].made_with if earlier.roots else None
    return bool(before and before.at(earlier.prefix + recording).cuts != settings.at(recording).cuts)


def _cut_anew(
    review: Review, episodes: Sequence[ListedEpisode], settings: DatasetSettings, earlier: EarlierBuilds
) -> dict[str, str]:
    """A drop cannot follow an episode whose frames are now spread over others."""
    if not review.decisions:
        return {}
    is_whole = {episode.recording: episode.source == episode.recording for episode in episodes}

    def is_cut_anew(recording: str) -> bool:
        return recording in is_whole and (is_whole[recording] or _has_other_cuts(recording, settings, earlier))

    matches = review.matches({episode.source: episode.identity for episode in episodes})
    lapsed = (decision for decision, names in matches if decision.decision == "drop" and not names)
    return {
        f"review {decision.name}": f"{decision.file}, line {decision.lines.start + 1}, drops '{decision.source}', but "
        "this build cuts its recording otherwise. Give the same `episodes`, `split_on` or `episode_length`, or "
        "delete the entry."
        for decision in lapsed
        if is_cut_anew(decision.name.rpartition(":")[0])
    }


def _entries(
    settings: DatasetSettings, review: Review, identities: dict[str, str], planned: SourceEpisodes | None
) -> Iterator[_Entry]:
    """The `planned` episodes have been held against the settings already."""
    raws = [] if planned else [RawEpisode(*name.partition(":")[::2], "", (), "") for name in identities]
    for setting in NAMING:
        used = {name for raw in raws for name in entries_naming(setting, raw, settings)}
        for name in sorted(own_entries(setting, settings)):
            where = f"`{setting}`" + " in a folder above" * name.startswith("./")
            yield _Entry(setting, name, where, (setting, name) in planned.used if planned else name in used)
    typed = [decision for decision in review.decisions if decision.is_typed]
    for decision, names in Review(typed).matches(identities) if typed else ():
        if decision.is_change:
            yield _Entry("review", decision.name, f"{decision.file}, line {decision.lines.start + 1},", bool(names))
