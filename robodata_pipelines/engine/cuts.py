"""Tells when a recording is still there, but is cut into other episodes than those that are published."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from robodata_pipelines.engine.changes import EpisodeChange, Reason
from robodata_pipelines.engine.guards import ALLOW_REMOVAL
from robodata_pipelines.engine.source import ListedEpisode, SourceEpisodes, State
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.root import PublishedSchema
from robodata_pipelines.recordings.formats.bags.parts import LAST_PART, PartName, beside, is_among_parts, ros2_parts
from robodata_pipelines.recordings.signals import take_of
from robodata_pipelines.settings.labels import uncut_name
from robodata_pipelines.settings.options import DatasetSettings

_NUMBERED = re.compile(r":\d+$")


class JoinedBags:
    """The parts of a split bag were episodes in an older release, and are while its later parts have yet to land."""

    def __init__(self, present: Sequence[ListedEpisode]) -> None:
        self._names = {episode.original or episode.source for episode in present}
        self._last_parts = defaultdict[str, dict[str, str]](dict)
        for episode in (episode for episode in present if LAST_PART in episode.attributes):
            if part := PartName.of(name := without_take(episode.original or episode.source)):
                self._last_parts[part.prefix][name] = str(episode.attributes[LAST_PART])

    def whole_of(self, old: IndexEntry) -> str:
        folder, file = posixpath.split(old.name)
        if folder in self._names and ros2_parts([file]):
            return folder
        name = without_take(old.name)
        part, old_last = PartName.of(name), str(old.attributes.get(LAST_PART, posixpath.basename(name)))
        for first, last in self._last_parts[part.prefix].items() if part else ():
            is_inside = all(is_among_parts(path, first, last) for path in (name, beside(name, old_last)))
            if is_inside and (name, old_last) != (first, last):
                return first
        return ""


def refuse_doubtful_parts(changes: Sequence[EpisodeChange], listed: SourceEpisodes) -> None:
    """After archiving, a recorder uses a name without a date again. A part of that name may then be the only copy."""
    cut = [change.old for change in changes if change.old and change.reason is Reason.CUT_ANEW]
    undated = [old for old in cut if (part := PartName.of(without_take(old.name))) and not part.date]
    joined = JoinedBags(_present(listed) if undated and listed.settings.keep_missing else [])
    if names := [old.name for old in undated if joined.whole_of(old) not in ("", posixpath.dirname(old.name))]:
        raise RobodataError(
            f"The published {some(names, 3)} would give way to one episode that joins the parts of a split bag. "
            f"Nothing was changed. If those are the same files, {ALLOW_REMOVAL}. If the published ones were "
            "archived, give the new files another name before their numbers."
        )


def refuse_leftover_parts(changes: Sequence[EpisodeChange]) -> None:
    """A split bag that is half archived would have some of its frames in the dataset twice."""
    _refuse_leftovers(
        _last_parts(each.listed for each in changes if each.listed and not each.old),
        (each.old for each in changes if each.old and each.listed and not each.is_retake),
        (each.old for each in changes if each.old and each.kept and each.kept.missing),
    )


def refuse_leftovers_across_sides(published: Sequence[IndexEntry], ready: Sequence[ListedEpisode]) -> None:
    """A take that is archived may be on one side of a holdout, and what is left of it be drawn for the other."""
    joined = [old for old in published if LAST_PART in old.attributes and not old.missing]
    if not joined:
        return
    before, now = ({take_of(each.identity) for each in episodes} for episodes in (published, ready))
    added = _last_parts(each for each in ready if take_of(each.identity) not in before)
    absent = (old for old in joined if take_of(old.identity) not in now and not _is_whole(old, added))
    _refuse_leftovers(added, (old for old in joined if take_of(old.identity) in now), absent)


def _last_parts(episodes: Iterable[ListedEpisode]) -> dict[str, str]:
    """By each of their numbered files: the name of the last one that is joined to it, if any."""
    files = ((without_take(each.original or each.source), each) for each in episodes)
    return {file: str(each.attributes.get(LAST_PART, "")) for file, each in files if PartName.of(file)}


def _span(old: IndexEntry) -> tuple[str, str]:
    return without_take(old.name.partition(" (index ")[0]), str(old.attributes[LAST_PART])


def _is_whole(old: IndexEntry, last_parts: Mapping[str, str]) -> bool:
    first, last = _span(old)
    return is_among_parts(beside(first, last), first, last_parts.get(first, ""))


def _refuse_leftovers(added: Mapping[str, str], staying: Iterable[IndexEntry], archived: Iterable[IndexEntry]) -> None:
    if not added:
        return
    stayed = {without_take(old.name) for old in staying}
    for old in (old for old in archived if LAST_PART in old.attributes):
        first, last = _span(old)
        is_dated = bool((part := PartName.of(first)) and part.date)
        # Without a date, the names may be those of a new recording. They are not, if one of its takes is still there.
        is_shortened = first in stayed and not _is_whole(old, added)
        if is_dated or not (old.missing or (first in added and not is_shortened)):
            for name in (name for name in added if is_among_parts(name, first, last)):
                raise RobodataError(
                    f"{name} is a part of the published recording {first}, of which other parts are gone. Nothing was "
                    "changed. Archive all parts, or bring them all back."
                )


def recut_by_review(changes: Sequence[EpisodeChange]) -> dict[str, ListedEpisode]:
    """By the source of each published episode that gives way to other pieces of itself: one of those."""
    absent = [change.old for change in changes if change.old and not change.listed and change.old.identity]
    present = defaultdict[str, list[EpisodeChange]](list)
    for change in changes if absent else ():
        if change.listed:
            present[change.listed.identity].append(change)
    successors = {}
    for old in absent:
        for change in present.get(old.identity, ()):
            assert change.listed
            was, now = change.old.labels.ranges if change.old else old.labels.ranges, change.listed.labels.ranges
            if uncut_name(change.name) == uncut_name(old.name):
                is_successor = now != old.labels.ranges or (bool(now) and old.signature == change.listed.signature)
            else:
                # It has been renamed, or its name is only a number. An archived one may be another take.
                is_member = not old.member or change.source.startswith(f"{old.member}/")
                is_successor = was == old.labels.ranges != now and is_member and not old.missing
            if is_successor:
                successors[old.source] = change.listed
    return successors


class Recut:
    """`before` and `schema` are those of the last build."""

    def __init__(self, before: DatasetSettings, schema: PublishedSchema, listed: SourceEpisodes) -> None:
        self._before, self._now = before, listed.settings
        present = _present(listed)
        self._joined = JoinedBags(present)
        files = ((_file(episode.source, episode.recording), uncut_name(episode.source)) for episode in present)
        self._is_split = {file: source != file for file, source in files}
        members = () if schema.has_old_recipes else listed.schema.members.items()
        self._members = {name for name, now in members if schema.members.get(name, now).cuts != now.cuts}

    def by_settings(self, old: IndexEntry) -> bool:
        """Its own, or those of a dataset that it came through."""
        has_other_cuts = self._before.at(old.recording).cuts != self._now.at(old.recording).cuts
        return _file(old.source, old.recording) in self._is_split and (has_other_cuts or old.member in self._members)

    def whole_of(self, old: IndexEntry) -> str:
        """The episode that it is now only a part of, if any."""
        return "" if old.missing else self._joined.whole_of(old)

    def applies(self, old: IndexEntry) -> bool:
        was_split = uncut_name(old.source) != (file := _file(old.source, old.recording))
        return self.by_settings(old) or bool(self.whole_of(old)) or self._is_split.get(file, was_split) != was_split


def _present(listed: SourceEpisodes) -> list[ListedEpisode]:
    return [episode for episode in listed.episodes if episode.state in (State.READY, State.OTHER_SIDE)]


def _file(source: str, recording: str) -> str:
    """In a merge, an episode of one of our datasets has its recording only in its name."""
    source, recording = uncut_name(source), uncut_name(recording)
    return recording if source != recording else without_take(source)


def without_take(name: str) -> str:
    return _NUMBERED.sub("", uncut_name(name))
