"""Has workers list the episodes in each recording that is new or changed."""

import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.hashing import fingerprint, text_digest
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import arms, layouts, model
from robodata_pipelines.recordings.discovery import Listing, Recording
from robodata_pipelines.recordings.episodes import EpisodeMaker
from robodata_pipelines.recordings.events.hints import Hints, as_yaml
from robodata_pipelines.recordings.facts import FactFinder, Note, single_value
from robodata_pipelines.recordings.formats.container import MAX_KEYS, SpanState, Stored, reading
from robodata_pipelines.recordings.kinds import is_required, may_be_required
from robodata_pipelines.recordings.layouts.base import Cut, OpenRecording, Split
from robodata_pipelines.recordings.model import DROPPED, Contents, Omission, RawEpisode, Stream, Video
from robodata_pipelines.recordings.probe import VideoStreams, holds_video, probe
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.timing.episode import named_keys
from robodata_pipelines.recordings.videos import SIDE_VIDEO
from robodata_pipelines.remarks import INTERRUPTED, Remark, notice, warning
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import AlignSettings, KeySettings
from robodata_pipelines.storage.location import Entry, Location
from robodata_pipelines.workers.tasks import Failure, SourceTask, Workers, extra_seconds

_FILE_BYTES = 10_000
"""What looking at one more file counts as, for the time limit."""
_SURVEYED = (
    "split_on",
    "episode_length",
    "length_tolerance",
    "drop",
    "fps",
    "resample",
    "align",
    "missing_chunks",
    "episodes",
    "success",
)
_MAX_SIDECAR_BYTES = 256 << 20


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
    has_problem = contents.problem or any(episode.problem and not episode.is_unsound for episode in contents.episodes)
    return not (has_problem or contents.is_held_open or contents.linked_files)


class SurveyPlan:
    """What the survey of each recording in a listing depends on. `defaults` hold where the settings are silent."""

    def __init__(self, listing: Listing, settings: DatasetSettings, defaults: Mapping[str, Any], videos: bool) -> None:
        """Without `videos`, none is read but a buffer's."""
        self.listing, self._settings, self._reads_videos = listing, settings, videos
        self._videos: dict[str, dict[str, Entry]] = defaultdict(dict)
        for path, entry in listing.files.items():
            if video := SIDE_VIDEO.search(path):
                self._videos[path[: video.start()]][path] = entry
        self._has_json = any(path.endswith((".json", ".yaml")) for path in listing.files)
        folders = (posixpath.dirname(recording.path) for recording in listing.recordings)
        self._neighbours = Counter(folders if self._videos else ())
        self._narrowed: dict[int, tuple[DatasetSettings, str]] = {}
        for local in (settings, *settings._folders.values()):
            silent = {name: value for name, value in defaults.items() if getattr(local, name) is None}
            # Of these, only the keys matter. So another task or value opens no recording again.
            task = {"task": local.task if isinstance(local.task, KeySettings) else local.task and "given"}
            names = {"where": dict.fromkeys(local.where, ("",)), "share_attributes": local.share_attributes}
            narrowed = local.only(*_SURVEYED, "rename", "features").model_copy(update=silent | task | names)
            values = narrowed.model_dump(mode="json", include={*_SURVEYED, *task, *names})
            key = fingerprint(local.given("fps"), named_keys(narrowed), narrowed.rename, values, videos)
            self._narrowed[id(local)] = narrowed, key
        chunked = (recording.path for recording in listing.recordings if recording.format.has_chunk_files)
        self._chunks = {path: (listing.folder / path).walk() for path in chunked}
        self.keys = {recording.path: self._key(recording) for recording in listing.recordings}
        """By path: a fingerprint of all that."""

    def _side_files(self, recording: Recording) -> tuple[dict[str, Entry], bool]:
        """Its own; and whether it shares a folder of videos with another."""
        path = recording.path
        files, folder = self.listing.files, posixpath.dirname(path) if self._videos else ""
        sidecars = {name: files[name] for name in recording.sidecars if name in files} if self._has_json else {}
        videos, is_shared = {} if recording.members else self._videos.get(folder, {}), self._neighbours[folder] > 1
        return sidecars | ({} if is_shared else videos) | self.listing.video_files(path), is_shared and bool(videos)

    def _key(self, recording: Recording) -> str:
        path, (files, shares_videos) = recording.path, self._side_files(recording)
        key = f"{self._narrowed[id(self._settings.at(path))][1]} {shares_videos} {recording.signature} {path}"
        if files or path in self._chunks:
            groups = files, self._chunks.get(path, {})
            key = fingerprint(key, [{name: entry.signature for name, entry in group.items()} for group in groups])
        return text_digest(key)

    def survey(self, recordings: list[Recording], workers: Workers, known: Mapping[str, Contents]) -> Survey:
        """Opens those whose keys are not among the `known`."""
        listing = replace(self.listing, recordings=recordings)
        # Whose they are depends on the other recordings too.
        listing.videos = self.listing.videos
        contents = {recording.path: known.get(self.keys[recording.path], Contents()) for recording in recordings}
        tasks = [self._task(recording) for recording in recordings if self.keys[recording.path] not in known]
        for task, outcome in zip(tasks, workers.map(tasks), strict=True):
            if isinstance(outcome, Failure):
                outcome = Contents(problem=outcome.reason, was_interrupted=outcome.kind == INTERRUPTED)
            contents[task.subject] = outcome
        linked = {path for surveyed in contents.values() for path in surveyed.linked_files}
        return Survey(listing, {path: surveyed for path, surveyed in contents.items() if path not in linked})

    def _task(self, recording: Recording) -> "_SurveyTask":
        path, folder, (files, shares_videos) = recording.path, self.listing.folder, self._side_files(recording)
        size = recording.size + sum(entry.size + _FILE_BYTES for entry in self._chunks.get(path, {}).values())
        seconds = extra_seconds(size + sum(entry.size for entry in files.values()), folder)
        settings, _ = self._narrowed[id(self._settings.at(path))]
        videos = self.listing.videos.get(path, []) if self._reads_videos else None
        return _SurveyTask(replace(recording, size=size), folder, files, settings, shares_videos, videos, path, seconds)


@dataclass(frozen=True)
class _SurveyTask(SourceTask[Contents]):
    """Surveys one recording. `files` are its own side files."""

    recording: Recording
    folder: Location
    files: dict[str, Entry]
    settings: DatasetSettings
    shares_videos: bool
    videos: list[Video] | None
    """None if no video is to be read but a buffer's."""
    subject: str = ""
    seconds: float = 0

    def run(self) -> Contents:
        path = self.recording.path
        try:
            with StreamReader(self.folder, skims=True) as reader, reading("the file"):
                return _Surveyor(self, reader).contents()
        except model.HeldOpenError as error:
            return Contents(notices=(warning("held_open", f"It waits, because {error}.", [path]),), is_held_open=True)
        except model.UnfinishedError as error:
            return Contents(problem=str(error), is_unfinished=True)
        except model.NotARecordingError as error:
            if ".zarr" in path.lower():
                raise
            return Contents(notices=(notice("not_a_recording", f"It was ignored: {error}.", [path]),))


class _Surveyor:
    """Cuts one recording into episodes, reading no more than its structure and a few small arrays."""

    def __init__(self, task: _SurveyTask, reader: StreamReader) -> None:
        self._task, self._recording, self._settings, self._reader = task, task.recording, task.settings, reader
        self._tree, self._format = reader.container(task.recording.file).tree(), task.recording.format
        self._notices = list(self._tree.remarks)
        self._hints: Hints = {}
        self._probed: dict[tuple[str, str, str], dict[str, Stream | Omission]] = {}
        self._facts = FactFinder(task.recording.path, self._tree, self._read, list(self._sidecars()))
        self._linked = sorted({stored.file for stored in self._tree.arrays.values()} - {task.recording.file})
        self._linked += self._tree.linked
        if self._tree.is_paired_by_time and task.settings.align is None:
            self._settings = task.settings.model_copy(update={"align": AlignSettings()})
        described = [entry for path, entry in sorted(task.files.items()) if self._describes_it(path)]
        linked = [(task.folder / file).entry() for file in self._linked]
        self._signature = fingerprint(task.recording.signature, linked + described)

    def _describes_it(self, path: str) -> bool:
        return posixpath.basename(path) in self._format.described_by

    def _read(self, stored: Stored) -> Array:
        return self._reader.container(stored.file).whole(stored)

    def _sidecars(self) -> Iterator[Note]:
        for path in self._recording.sidecars:
            if self._describes_it(path):
                continue
            if path in self._task.files and self._task.files[path].size <= _MAX_SIDECAR_BYTES:
                try:
                    content = (self._task.folder / path).read_if_present() or b""
                    if isinstance(note := self._format.sidecar(path, content, self._recording.path), dict):
                        yield Note(path, note)
                except (ValueError, RecursionError):
                    text = f"{path} is not valid {path.rpartition('.')[2].upper()}, so nothing was taken from it."
                    self._notices.append(notice("bad_sidecar", text, [self._recording.path]))

    def contents(self) -> Contents:
        tree = self._tree
        for key in (key for key in tree.faults if not self._is_dropped(key)):
            raise tree.faults[key]
        for path, problem in tree.broken.items():
            self._leave_out_or_refuse(path, problem)
        split = self._split()
        if split.has_side_videos and self._task.shares_videos:
            raise BadEpisodeError("it shares a 'videos' folder with another recording. Give each its own folder")
        videos: dict[str, dict[str, str]] = defaultdict(dict)
        for path in sorted(self._task.files) if split.has_side_videos else ():
            if video := SIDE_VIDEO.search(path):
                videos[str(int(video[1]))][video[2]] = path
        episodes = tuple(
            each for cut in split.cuts for each in self._episodes(cut, split.layout, videos.get(cut.label, {}))
        )
        self._notices += self._hint_remarks()
        notices = (*self._notices, *(notice("layout", text, [self._recording.path]) for text in split.notices))
        singles = {path for path, stored in tree.arrays.items() if math.prod(stored.shape) == 1}
        left_out = {path: single_value(path) if path in singles else why for path, why in split.left_out.items()}
        left_out |= {path: Omission(reason) for path, reason in (tree.skipped | tree.broken).items()}
        left_out |= dict.fromkeys(tree.faults, DROPPED)
        return Contents(
            episodes, left_out, notices, linked_files=tuple(self._linked), hints=tuple(as_yaml(self._hints))
        )

    def _hint_remarks(self) -> Iterator[Remark]:
        lines, path = "; ".join(f"`{line}`" for line in as_yaml(self._hints)), [self._recording.path]
        if "episodes" in self._hints:
            text = f"It seems to hold several takes, but is one episode. To cut it, set {lines}"
            yield warning("takes", f"{text}. If it is one, set `episodes: false`.", path)
        elif lines:
            yield notice("takes", f"It seems to record its task or result. To use that, set {lines}.", path)

    def _is_dropped(self, path: str) -> bool:
        forms = ("{}", "*/{}", "{}/*", "*/{}/*")
        return any(fnmatchcase(path, form.format(pattern)) for pattern in self._settings.drop for form in forms)

    def _leave_out_or_refuse(self, path: str, problem: str) -> Omission:
        """For an array that cannot be opened. It costs an episode only if a policy may need it."""
        simulated = any(re.search(r"(^|/)obs(ervations?)?/", other) for other in self._tree.arrays)
        is_needed = self._is_needed_topic(path) if self._format.is_timed else may_be_required(path, simulated)
        if is_needed and not self._is_dropped(path):
            raise BadEpisodeError(problem)
        return Omission(problem)

    def _is_needed_topic(self, topic: str) -> bool:
        """Of the topics with joints, only one that the settings name or that the rules may take."""
        tree, role = self._tree, self._tree.roles.get(topic)
        if role not in ("joint state", "joint command") or any(topic in key for key in named_keys(self._settings)):
            return True
        feature, key = "action" if role == "joint command" else "observation.state", f"{topic}/position"
        if feature in named_keys(self._settings).values():
            return False
        others = [Stream(path, "", path, 1, (2,), "float64", role=tree.roles[path]) for path in tree.arrays]
        with_it = arms.evident_topics(feature, [*others, Stream(key, "", key, 1, (1,), "float64", role=role)])
        return not with_it or any(stream.key == key for stream in with_it)

    def _split(self) -> Split:
        recording = OpenRecording(self._tree, self._read, self._settings, self._recording.path, self._format)
        try:
            return layouts.split(recording)
        except BadEpisodeError:
            # The array that spoils the split may be one that the user has dropped.
            dropped = set(filter(self._is_dropped, self._tree.arrays))
            kept = {path: stored for path, stored in self._tree.arrays.items() if path not in dropped}
            split = layouts.split(replace(recording, tree=replace(self._tree, arrays=kept)))
            return replace(split, left_out=split.left_out | dict.fromkeys(sorted(dropped), DROPPED))

    def _episodes(self, cut: Cut, layout: str, videos: dict[str, str]) -> Iterator[RawEpisode]:
        try:
            maker = self._maker(cut, layout, videos)
        except BadEpisodeError as error:
            yield RawEpisode(self._recording.path, cut.label, layout, (), self._signature, problem=str(error))
            return
        self._hints |= {} if cut.label else maker.hints()
        yield from maker.episodes()
        self._notices += maker.notices

    def _maker(self, cut: Cut, layout: str, videos: dict[str, str]) -> EpisodeMaker:
        if cut.problem:
            raise BadEpisodeError(cut.problem)
        if len(cut.arrays) > MAX_KEYS:
            raise BadEpisodeError(f"it has {len(cut.arrays):,} keys, beyond the limit of {MAX_KEYS:,}. Stack them")
        reader, settings, tree, facts = self._reader, self._settings, self._tree, self._facts.of(cut)
        may_hold_videos = self._task.videos is not None and not cut.span and not self._format.is_timed
        inside = {key: array for key, array in cut.arrays.items() if may_hold_videos and holds_video(array, reader)}
        arrays = {key: stored for key, stored in cut.arrays.items() if key not in inside}
        streams, left_out, states = self._streams(replace(cut, arrays=arrays))
        fps = settings.rate_for(facts.fps)
        video_streams = VideoStreams(reader, streams, fps, self._is_dropped)
        if videos and cut.span:
            streams += video_streams.of_a_buffer(videos, cut.span[1] - cut.span[0])
        if cut.label and (unread := [video for video in tree.videos if not self._is_dropped(video.key)]):
            remedy = f"Give each episode its own folder, or `drop` '{unread[0].key}'"
            raise BadEpisodeError(f"{unread[0].path} cannot be shared among the episodes of its table. {remedy}")
        beside = [] if cut.label else video_streams.cameras_among(self._task.videos or tree.videos)
        streams += video_streams.of_an_episode(beside, inside)
        left_out |= video_streams.left_out
        if self._format.is_timed:
            left_out |= {topic: Omission(why) for topic, why in (tree.skipped | tree.broken).items()}
        paths = [*videos.values(), *(path for video in beside if video not in tree.videos for path in video.files)]
        files = [self._task.files[path].signature for path in paths]
        chunks = {key: state.signature for key, state in states.items()}
        signature = fingerprint(chunks or self._signature, cut.span, files)
        whole = RawEpisode(self._recording.path, cut.label, layout, tuple(streams), signature, facts, left_out)
        time_files, size = (
            {video.key: video.time_files for video in beside},
            self._recording.size * self._format.is_sequential,
        )
        decodings = [state.decoding for state in states.values()]
        return EpisodeMaker(whole, reader, settings, self._format, fps, time_files, size, decodings)

    def _streams(self, cut: Cut) -> tuple[list[Stream], dict[str, Omission], dict[str, SpanState]]:
        streams, left_out, states = [], {}, {}
        for array_key, stored in cut.arrays.items():
            place = array_key, stored.file, stored.path
            if place not in self._probed:
                try:
                    self._probed[place] = probe(array_key, stored, self._tree, self._reader)
                except BadEpisodeError as error:
                    self._probed[place] = {array_key: self._leave_out_or_refuse(array_key, str(error))}
            for key, stream in self._probed[place].items():
                if isinstance(stream, Omission):
                    left_out[key] = stream
                    continue
                start, stop = cut.span or (0, stream.rows)
                rows = max(0, min(stop, stream.rows) - start)
                try:
                    state = self._reader.container(stream.file).span_state(stream.path, start, start + rows)
                except BadEpisodeError as error:
                    if is_required(stream):
                        raise
                    left_out[key] = Omission(str(error))
                    continue
                if state:
                    states[key] = state
                    stream = replace(stream, lacks_chunks=state.lacks_chunks, has_no_chunk=state.has_no_chunk)
                streams.append(replace(stream, start=start, rows=rows))
        return streams, left_out, states
