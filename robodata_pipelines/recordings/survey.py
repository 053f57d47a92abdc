"""Has the workers look into each recording that is new or changed. This process never opens one."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from robodata_pipelines.hashing import fingerprint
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
from robodata_pipelines.release import release
from robodata_pipelines.remarks import INTERRUPTED, notice, warning
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Entry
from robodata_pipelines.workers.tasks import Failure, SourceTask, Workers, allowance

_FILE_BYTES = 10_000
"""What looking at one more file counts as, for the time limit."""
_SURVEYED = ("split_on", "episode_length", "length_tolerance", "drop", "fps", "align")


@dataclass
class Survey:
    """A listing, and the contents of each recording in it, by path."""

    listing: Listing
    contents: dict[str, Contents] = field(default_factory=dict)
    memo: dict[str, Contents] = field(default_factory=dict)
    """The contents that a later survey may take over, by a fingerprint of all that they depend on."""

    @property
    def episodes(self) -> list[RawEpisode]:
        return [episode for contents in self.contents.values() for episode in contents.episodes]


def survey(
    listing: Listing,
    settings: DatasetSettings,
    workers: Workers,
    memo: Mapping[str, Contents] | None = None,
    by_row: bool = False,
) -> Survey:
    """`by_row` is for a dataset from before streams were paired by time. It stays so unless `align` is set."""
    found, keys, tasks = Survey(listing), {}, []
    videos: dict[str, dict[str, Entry]] = defaultdict(dict)
    for path, entry in listing.files.items():
        if video := SIDE_VIDEO.search(path):
            videos[path[: video.start()]][path] = entry
    has_json = any(path.endswith(".json") for path in listing.files)
    neighbours = Counter(posixpath.dirname(recording.path) for recording in listing.recordings)
    narrowed = {id(one): one.only(*_SURVEYED, "rename", "features") for one in (settings, *settings._folders.values())}
    if by_row:
        narrowed = {key: one if one.align else one.model_copy(update={"align": False}) for key, one in narrowed.items()}
    marks = {
        id(one): fingerprint(one.given("fps"), named_keys(one), one.model_dump(mode="json", include={*_SURVEYED}))
        for one in narrowed.values()
    }
    for recording in listing.recordings:
        folder, own = posixpath.dirname(recording.path), narrowed[id(settings.at(recording.path))]
        sidecars = sidecar_paths(recording.path) if has_json else ()
        files = {path: listing.files[path] for path in sidecars if path in listing.files}
        files |= videos[folder] if neighbours[folder] == 1 else {}
        files |= listing.footage(recording.path)
        chunks = (listing.folder / recording.path).walk() if recording.kind == "zarr" else {}
        shares_videos = neighbours[folder] > 1 and bool(videos[folder])
        signatures = [{path: entry.signature for path, entry in group.items()} for group in (files, chunks)]
        key = fingerprint(
            release(),
            recording.path,
            recording.signature,
            signatures,
            shares_videos,
            by_row,
            marks[id(own)],
        )
        keys[recording.path], known = key, (memo or {}).get(key)
        found.contents[recording.path] = known or Contents()
        if not known:
            size = recording.size + sum(entry.size + _FILE_BYTES for entry in chunks.values())
            alone, beside = Listing(listing.folder, [recording], files), listing.videos.get(recording.path, [])
            tasks.append(
                _SurveyTask(replace(recording, size=size), alone, own, shares_videos, None if by_row else beside)
            )
    for task, outcome in zip(tasks, workers.local.map(tasks), strict=True):
        if isinstance(outcome, Failure):
            outcome = Contents(problem=outcome.reason, was_interrupted=outcome.kind == INTERRUPTED)
        found.contents[task.subject] = outcome
    for recording in listing.recordings:
        contents = found.contents[recording.path]
        is_intact = not (contents.problem or contents.is_held_open or any(one.problem for one in contents.episodes))
        if not contents.linked_files and is_intact:
            found.memo[keys[recording.path]] = contents
    for path in {path for contents in found.contents.values() for path in contents.linked_files}:
        found.contents.pop(path, None)
    return found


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
        return allowance(
            self.recording.size + sum(one.size for one in self.listing.files.values()), self.listing.folder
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
