"""Has the workers look into each recording that is new or changed. This process never opens one."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from robodata_pipelines.hashing import fingerprint, text_digest
from robodata_pipelines.recordings.discovery import Listing, Recording, sidecar_paths
from robodata_pipelines.recordings.formats.container import (
    HeldOpenError,
    NotARecordingError,
    UnfinishedError,
    reading,
)
from robodata_pipelines.recordings.model import Contents, RawEpisode
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.surveyor import Surveyor
from robodata_pipelines.recordings.timing.episode import named_keys
from robodata_pipelines.recordings.videos_beside import SIDE_VIDEO, Video
from robodata_pipelines.remarks import INTERRUPTED, notice, warning
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Entry
from robodata_pipelines.workers.tasks import Failure, SourceTask, Workers, extra_seconds

_FILE_BYTES = 10_000
"""What looking at one more file counts as, for the time limit."""
_SURVEYED = ("split_on", "episode_length", "length_tolerance", "drop", "fps", "align")


@dataclass
class Survey:
    """Some recordings, and the contents of each, by path."""

    listing: Listing
    contents: dict[str, Contents] = field(default_factory=dict)

    @property
    def episodes(self) -> list[RawEpisode]:
        return [episode for contents in self.contents.values() for episode in contents.episodes]


def is_lasting(contents: Contents) -> bool:
    """Whether another survey under the same key is sure to find the same."""
    has_problem = contents.problem or any(episode.problem for episode in contents.episodes)
    return not (has_problem or contents.is_held_open or contents.linked_files)


class SurveyPlan:
    """What the survey of each recording in a listing depends on. `defaults` hold where the settings are silent."""

    def __init__(
        self,
        listing: Listing,
        settings: DatasetSettings,
        defaults: Mapping[str, Any] | None = None,
        reads_videos: bool = True,
    ) -> None:
        self.listing, self._settings, self._reads_videos = listing, settings, reads_videos
        self._videos: dict[str, dict[str, Entry]] = defaultdict(dict)
        for path, entry in listing.files.items():
            if video := SIDE_VIDEO.search(path):
                self._videos[path[: video.start()]][path] = entry
        self._has_json = any(path.endswith(".json") for path in listing.files)
        self._neighbours = Counter(
            posixpath.dirname(recording.path) for recording in listing.recordings if self._videos
        )
        self._narrowed: dict[int, tuple[DatasetSettings, str]] = {}
        for each in (settings, *settings._folders.values()):
            silent = {name: value for name, value in (defaults or {}).items() if getattr(each, name) is None}
            narrowed = each.only(*_SURVEYED, "rename", "features").model_copy(update=silent)
            values = narrowed.model_dump(mode="json", include={*_SURVEYED})
            self._narrowed[id(each)] = (
                narrowed,
                fingerprint(each.given("fps"), named_keys(narrowed), values, reads_videos),
            )
        self._chunks = {
            r.path: (listing.folder / r.path).walk() for r in listing.recordings if r.format.has_chunk_files
        }
        self.keys = {recording.path: self._key(recording) for recording in listing.recordings}
        """By path: a fingerprint of all that."""

    def _side_files(self, path: str) -> tuple[dict[str, Entry], bool]:
        """A recording's own; and whether it shares a folder of videos with another."""
        files, folder = self.listing.files, posixpath.dirname(path) if self._videos else ""
        sidecars = (
            {sidecar: files[sidecar] for sidecar in sidecar_paths(path) if sidecar in files} if self._has_json else {}
        )
        videos, is_shared = self._videos.get(folder, {}), self._neighbours[folder] > 1
        return sidecars | ({} if is_shared else videos) | self.listing.footage(path), is_shared and bool(videos)

    def _key(self, recording: Recording) -> str:
        path, (files, shares_videos) = recording.path, self._side_files(recording.path)
        key = f"{self._narrowed[id(self._settings.at(path))][1]} {shares_videos} {recording.signature} {path}"
        if files or path in self._chunks:
            key = fingerprint(
                key, [{name: e.signature for name, e in group.items()} for group in (files, self._chunks.get(path, {}))]
            )
        return text_digest(key)

    def survey(self, recordings: list[Recording], workers: Workers, known: Mapping[str, Contents]) -> Survey:
        """Opens those whose keys are not among the `known`."""
        listing, tasks = replace(self.listing, recordings=recordings), []
        # Whose they are depends on the other recordings too.
        listing.videos = self.listing.videos
        found = Survey(
            listing, {recording.path: known.get(self.keys[recording.path], Contents()) for recording in recordings}
        )
        for recording in (recording for recording in recordings if self.keys[recording.path] not in known):
            path, (files, shares_videos) = recording.path, self._side_files(recording.path)
            size = recording.size + sum(entry.size + _FILE_BYTES for entry in self._chunks.get(path, {}).values())
            alone, settings = (
                Listing(listing.folder, [recording], files),
                self._narrowed[id(self._settings.at(path))][0],
            )
            videos = listing.videos.get(path, []) if self._reads_videos else None
            tasks.append(_SurveyTask(replace(recording, size=size), alone, settings, shares_videos, videos))
        for task, outcome in zip(tasks, workers.local.map(tasks), strict=True):
            if isinstance(outcome, Failure):
                outcome = Contents(problem=outcome.reason, was_interrupted=outcome.kind == INTERRUPTED)
            found.contents[task.subject] = outcome
        for path in {path for contents in found.contents.values() for path in contents.linked_files}:
            found.contents.pop(path, None)
        return found


def survey(listing: Listing, settings: DatasetSettings, workers: Workers) -> Survey:
    return SurveyPlan(listing, settings).survey(listing.recordings, workers, {})


@dataclass(frozen=True)
class _SurveyTask(SourceTask[Contents]):
    """Surveys one recording. `listing` holds only its own side files."""

    recording: Recording
    listing: Listing
    settings: DatasetSettings
    shares_videos: bool
    videos: list[Video] | None
    """None if no video is to be read but a buffer's."""

    @property
    def subject(self) -> str:
        return self.recording.path

    @property
    def seconds(self) -> float:
        return extra_seconds(
            self.recording.size + sum(file.size for file in self.listing.files.values()), self.listing.folder
        )

    def run(self) -> Contents:
        path = self.recording.path
        try:
            with StreamReader(self.listing.folder) as reader, reading("the file"):
                tree = reader.container(path).tree()
                return Surveyor(self.recording, self.listing, self.settings, reader, tree, self.videos).contents(
                    self.shares_videos
                )
        except HeldOpenError as error:
            return Contents(notices=(warning("held_open", f"It waits, because {error}.", [path]),), is_held_open=True)
        except UnfinishedError as error:
            return Contents(problem=str(error), is_unfinished=True)
        except NotARecordingError as error:
            if ".zarr" in path.lower():
                raise
            return Contents(notices=(notice("not_a_recording", f"It was ignored: {error}.", [path]),))
