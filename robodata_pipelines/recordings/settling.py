"""Holds back the episodes that may still be being written."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings.discovery import Listing
from robodata_pipelines.recordings.kinds import is_required
from robodata_pipelines.recordings.model import Contents, RawEpisode
from robodata_pipelines.recordings.survey import Survey
from robodata_pipelines.recordings.videos import SIDE_VIDEO

INCOMPLETE = "incomplete"
"""The table in an output's cache that holds what `watch_chunks` returned last."""
_UNFINISHED_SECONDS = 20
"""A bag without its end counts as being recorded until it has been quiet for this long."""


def is_quiet(modified: float, seconds: float, now: float) -> bool:
    # A time far in the future is a wrong clock, and would never pass.
    return abs(now - modified) >= seconds


def quiet_part(listing: Listing, seconds: float) -> tuple[str, bool]:
    """A fingerprint of the files that are quiet, and whether any other is still busy."""
    now, times = listing.taken, listing.times
    # A review is saved whole, and whoever has just decided wants to build now.
    reviews = tuple(f"{path} " for path in listing.reviews)
    quiet = sorted(name for name in times if name.startswith(reviews) or is_quiet(times[name], seconds, now))
    return fingerprint(quiet), len(quiet) < len(times)


def may_be_busy(listing: Listing, seconds: float) -> set[str]:
    """The recordings that `settle` may leave for later, as far as the listing tells."""
    now, written = time.time(), _write_times(listing) if seconds else ()
    return {path for path, times in written if not all(is_quiet(modified, seconds, now) for modified in times)}


def _write_times(listing: Listing) -> Iterator[tuple[str, list[float]]]:
    """Each recording's path, with when it and each of its videos were last written."""
    episode_videos = [entry.modified for path, entry in listing.files.items() if SIDE_VIDEO.search(path)]
    for recording in listing.recordings:
        times = [recording.modified, *(entry.modified for entry in listing.video_files(recording.path).values())]
        yield recording.path, times + (episode_videos if recording.format.may_have_episode_videos else [])


def settle(survey: Survey, seconds: float) -> tuple[Survey, list[str], set[str]]:
    """The survey without the episodes that have to wait; those episodes; and the recordings that are not quiet."""
    now, waiting, busy, ready = time.time(), [], set(), dict(survey.contents)
    for path, times in _write_times(survey.listing):
        contents = ready.get(path)
        patience = max(seconds, _UNFINISHED_SECONDS) if contents and contents.is_unfinished else seconds
        if not contents or (not contents.is_held_open and all(is_quiet(modified, patience, now) for modified in times)):
            continue
        complete = [number for number, episode in enumerate(contents.episodes) if _looks_complete(episode)]
        settled = set(complete[:-1])
        busy.add(path)
        later = [episode.source for number, episode in enumerate(contents.episodes) if number not in settled]
        waiting += later or [path]
        episodes = tuple(contents.episodes[number] for number in sorted(settled))
        ready[path] = replace(contents, episodes=episodes) if episodes or contents.is_held_open else Contents()
    return replace(survey, contents=ready), waiting, busy


def watch_chunks(survey: Survey, first_seen: Mapping[str, float]) -> tuple[Survey, dict[str, float]]:
    """Dates each buffer that lacks chunks by when it was first seen as it is now, and returns those times too.

    It may be half copied, and no file's time tells: a copy can keep the times, and a bucket's folders have none.
    """
    recordings, times = [], {}
    for recording in survey.listing.recordings:
        episodes = survey.contents.get(recording.path, Contents()).episodes if recording.format.has_chunk_files else ()
        if any(stream.lacks_chunks and is_required(stream) for episode in episodes for stream in episode.streams):
            state = fingerprint(recording.path, recording.signature, [episode.signature for episode in episodes])
            times[state] = first_seen.get(state, time.time())
            recording = replace(recording, modified=times[state])
        recordings.append(recording)
    return replace(survey, listing=replace(survey.listing, recordings=recordings)), times


def _looks_complete(episode: RawEpisode) -> bool:
    required = list(filter(is_required, episode.streams))
    rows = [stream.rows for stream in required]
    if episode.problem or not episode.streams or any(stream.lacks_chunks for stream in required):
        return False
    return not rows or (min(rows) > 0 and max(rows) - min(rows) <= max(1, 0.05 * max(rows)))
