"""Finds the entries of a review or of `exclude` that name one file of a split bag, which cannot go by itself."""

import posixpath
from collections.abc import Iterator

from robodata_pipelines.engine.cuts import without_take
from robodata_pipelines.engine.earlier import EarlierBuilds
from robodata_pipelines.engine.source import SourceEpisodes, State
from robodata_pipelines.errors import some
from robodata_pipelines.recordings.discovery import Listing, Recording
from robodata_pipelines.recordings.mapping.selection import entries_naming
from robodata_pipelines.recordings.model import RawEpisode


def named_parts(listing: Listing, listed: SourceEpisodes, earlier: EarlierBuilds) -> Iterator[tuple[str, str]]:
    """As `SourceEpisodes.mistakes`. Such entries stem from when the parts were episodes of their own."""
    if not (joined := [recording for recording in listing.recordings if len(recording.parts) > 1]):
        return
    states = {without_take(episode.source): episode.state for episode in listed.episodes}
    states |= {without_take(episode.source): State.READY for episode in listed.ready}
    published = {without_take(old.source.removeprefix(earlier.prefix)) for old in earlier.entries if not old.missing}
    naming = _naming([part for recording in joined for part in recording.parts], listed)
    naming |= _naming_takes([part for each in joined for part in each.parts if part != each.path], listed)
    for recording in joined:
        whole, state = recording.path, states.get(recording.path)
        named = [part for part in recording.parts if part in naming]
        if state is State.READY and named:
            cause = f"{naming[named[0]]} leaves out {named[0]}, but that file is now only a part of the episode {whole}"
            is_cut = listed.settings.at(whole).events
            change = "Name its takes as `robodata inspect` lists them" if is_cut else "Delete the entry"
            remedy = f"{change}. Or keep the files as episodes: {_how_to_part(recording)}"
            yield f"part {named[0]}", f"{cause}. {remedy}."
        lost = [part for part in recording.parts if part in published and part not in naming and part != whole]
        if state is State.EXCLUDED and whole in naming and lost:
            cause = f"{naming[whole]} leaves out {whole}, which now includes the published {some(lost, 3)}"
            yield f"part {whole}", f"{cause}. Name those too. Or keep the files as episodes: {_how_to_part(recording)}."


def _how_to_part(recording: Recording) -> str:
    if recording.path in recording.parts:
        return "end their names in something other than a number"
    return "move each into a folder of its own"


def _naming_takes(parts: list[str], listed: SourceEpisodes) -> dict[str, str]:
    """The later parts of which `exclude` names a take. Their takes have since got the first part's name."""
    naming = {}
    for part in parts:
        for entry in listed.settings.at(part).exclude:
            name = entry.removeprefix("./")
            is_its_take = name != without_take(name) and without_take(name) in (part, posixpath.basename(part))
            if is_its_take and not any(f"/{each.source}".endswith(f"/{name}") for each in listed.episodes):
                naming[part] = f"`exclude`, with '{entry}',"
    return naming


def _naming(parts: list[str], listed: SourceEpisodes) -> dict[str, str]:
    """By part: where it is left out."""
    naming = {}
    for part in parts:
        # The number at the end of a rosbag2 part's name is the second in which it began.
        name = posixpath.basename(part)
        names = None if part.endswith(".bag") else (name, *(posixpath.splitext(path)[0] for path in (name, part)))
        if entries_naming("exclude", RawEpisode(part, "", "", (), "", names=names), listed.settings):
            naming[part] = "`exclude`"
    typed, paths = listed.review.by_episode(dict.fromkeys(parts, "")), set(parts)
    by_content = {
        decision.name: decision for decision in listed.review.decisions if decision.content and decision.decision
    }
    for part, decision in (by_content | typed).items():
        if part in paths and decision.decision == "drop":
            naming[part] = f"{decision.file}, line {decision.lines.start + 1},"
    return naming
