"""Opens one recording and lists its episodes, reading no more than its structure and a few small arrays."""

import itertools
import json
import math
import posixpath
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from fractions import Fraction

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import layouts, roles
from robodata_pipelines.recordings.discovery import Listing, Recording, sidecar_paths
from robodata_pipelines.recordings.facts import SUCCESS_KEYS, TASK_KEYS, FactFinder, Note, single_value
from robodata_pipelines.recordings.formats.container import MAX_KEYS, SpanState, Stored, Tree
from robodata_pipelines.recordings.kinds import is_required, may_be_required
from robodata_pipelines.recordings.layouts.base import Cut, OpenRecording, Split
from robodata_pipelines.recordings.model import DROPPED, Contents, Facts, Omission, RawEpisode, Stream
from robodata_pipelines.recordings.probe import holds_video, probe
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.timing.episode import EpisodeTiming
from robodata_pipelines.recordings.video_streams import VideoStreams
from robodata_pipelines.recordings.videos_beside import SIDE_VIDEO, Video
from robodata_pipelines.recordings.zero_padding import check_padding
from robodata_pipelines.remarks import notice
from robodata_pipelines.settings.options import DatasetSettings

_MAX_SIDECAR_BYTES = 256 << 20
_CLOCK_ROWS = 100


class Surveyor:
    """Cuts one open recording into episodes, and describes each."""

    def __init__(
        self,
        recording: Recording,
        listing: Listing,
        settings: DatasetSettings,
        reader: StreamReader,
        tree: Tree,
        videos: list[Video] | None,
    ) -> None:
        self._beside = videos
        self._recording, self._listing, self._settings = recording, listing, settings
        self._reader, self._tree, self._format = reader, tree, recording.format
        self._notices: list[tuple[str, str]] = []
        self._probed: dict[tuple[str, str, str], dict[str, Stream | Omission]] = {}
        self._facts = FactFinder(recording.path, tree, self._read, self._sidecars())
        self._linked = sorted({stored.file for stored in tree.arrays.values()} - {recording.path})
        self._signature = fingerprint(recording.signature, [(listing.folder / file).entry() for file in self._linked])

    def _read(self, stored: Stored) -> Array:
        return self._reader.container(stored.file).whole(stored)

    def _sidecars(self) -> list[Note]:
        notes = []
        for path in sidecar_paths(self._recording.path):
            if path in self._listing.files and self._listing.files[path].size <= _MAX_SIDECAR_BYTES:
                try:
                    note = json.loads((self._listing.folder / path).read_if_present() or b"")
                except (ValueError, RecursionError):
                    self._notices.append(("bad_sidecar", f"{path} is not valid JSON, so nothing was taken from it."))
                    continue
                notes += [Note(path, note)] if isinstance(note, dict) else []
        return notes

    def contents(self, shares_videos: bool) -> Contents:
        tree = self._tree
        for path, problem in tree.broken.items():
            self._leave_out_or_refuse(path, problem)
        split = self._split()
        if split.has_side_videos and shares_videos:
            raise BadEpisodeError("it shares a 'videos' folder with another recording. Give each its own folder")
        videos = self._side_videos() if split.has_side_videos else {}
        episodes = tuple(self._episode(cut, split.layout, videos.get(cut.label, {})) for cut in split.cuts)
        self._notices += [("layout", text) for text in split.notices]
        notices = tuple(notice(kind, text, [self._recording.path]) for kind, text in self._notices)
        singles = {path for path, stored in tree.arrays.items() if math.prod(stored.shape) == 1}
        left_out = {path: single_value(path) if path in singles else why for path, why in split.left_out.items()}
        left_out |= {path: Omission(reason) for path, reason in (tree.skipped | tree.broken).items()}
        return Contents(episodes, left_out, notices, linked_files=tuple(self._linked))

    def _is_dropped(self, path: str) -> bool:
        forms = ("{}", "*/{}", "{}/*", "*/{}/*")
        return any(fnmatchcase(path, form.format(pattern)) for pattern in self._settings.drop for form in forms)

    def _leave_out_or_refuse(self, path: str, problem: str) -> Omission:
        """For an array that cannot be opened. It costs an episode only if a policy may need it."""
        simulated = any(re.search(r"(^|/)obs(ervations?)?/", other) for other in self._tree.arrays)
        if (self._format.is_timed or may_be_required(path, simulated)) and not self._is_dropped(path):
            raise BadEpisodeError(problem)
        return Omission(problem)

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

    def _side_videos(self) -> dict[str, dict[str, str]]:
        videos: dict[str, dict[str, str]] = defaultdict(dict)
        for path in sorted(self._listing.files):
            if video := SIDE_VIDEO.search(path):
                videos[str(int(video[1]))][video[2]] = path
        return videos

    def _episode(self, cut: Cut, layout: str, videos: dict[str, str]) -> RawEpisode:
        shares_file = bool(cut.label) and not self._format.has_row_signatures
        episode = RawEpisode(self._recording.path, cut.label, layout, (), self._signature, shares_file)
        try:
            if cut.problem:
                raise BadEpisodeError(cut.problem)
            if len(cut.arrays) > MAX_KEYS:
                raise BadEpisodeError(f"it has {len(cut.arrays):,} keys, beyond the limit of {MAX_KEYS:,}. Stack them")
            inside = self._videos_inside(cut)
            arrays = {key: stored for key, stored in cut.arrays.items() if key not in inside}
            streams, left_out, states = self._streams(replace(cut, arrays=arrays))
            facts = self._from_rows(self._facts.of(cut), streams)
            is_set = self._settings.fps and (self._settings.given("fps") or not facts.fps)
            fps = self._settings.fps if is_set else Fraction(facts.fps) if facts.fps else None
            footage = VideoStreams(self._reader, streams, fps, self._is_dropped)
            if videos and cut.span:
                streams += footage.of_a_buffer(videos, cut.span[1] - cut.span[0])
            beside = [] if cut.label else footage.cameras_among(self._beside or [])
            streams += footage.of_an_episode(beside, inside)
            left_out |= footage.left_out
            time_files, is_timed = {video.key: video.time_files for video in beside}, self._format.is_timed
            timing = EpisodeTiming(streams, self._reader, self._settings, episode.source, time_files, is_timed, fps)
            if timing.applies:
                streams, unpaired, facts = self._paired(timing, facts)
                left_out |= unpaired
            else:
                facts = replace(facts, remarks=(*facts.remarks, *timing.remarks_if_by_row()))
            facts = replace(facts, remarks=(*facts.remarks, *check_padding(self._reader, streams, episode.source)))
        except BadEpisodeError as error:
            return replace(episode, problem=str(error))
        paths = [*videos.values(), *(path for video in beside for path in video.files)]
        files = [self._listing.files[path].signature for path in paths]
        chunks = {key: state.signature for key, state in states.items()}
        signature = fingerprint(chunks or self._signature, cut.span, files)
        how = [state.decoding for state in states.values()]
        how += [str(stream.frame_stamps) for stream in streams if stream.frame_stamps]
        how += [f"{stream.key} {stream.row_map}" for stream in streams if stream.row_map]
        episode = replace(episode, signature=signature, reading=fingerprint(how) if how else "")
        return replace(episode, streams=tuple(streams), facts=facts, left_out=left_out)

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

    def _videos_inside(self, cut: Cut) -> dict[str, Stored]:
        is_read = self._beside is not None and not cut.span and not self._format.is_timed
        return {key: stored for key, stored in cut.arrays.items() if is_read and holds_video(stored, self._reader)}

    def _paired(self, timing: EpisodeTiming, facts: Facts) -> tuple[list[Stream], dict[str, Omission], Facts]:
        paired = timing.paired()
        size = self._recording.size if self._format.is_sequential else 0
        streams = [replace(stream, chunk_bytes=max(stream.chunk_bytes, size)) for stream in paired.streams]
        # Where tasks change within the episode, their rows are others now.
        facts = self._from_rows(replace(facts, tasks=tuple((text, 0) for text, _ in facts.tasks[:1])), streams)
        return streams, paired.left_out, replace(facts, clock=None, remarks=(*facts.remarks, *paired.remarks))

    def _from_rows(self, facts: Facts, streams: list[Stream]) -> Facts:
        """Success, the task and the time may be stored with every step."""
        for stream in streams:
            name = posixpath.basename(stream.key).lower()
            is_flag = stream.form == "array" and stream.shape in ((), (1,))
            if name in SUCCESS_KEYS and is_flag and facts.success is None:
                facts = replace(facts, success=bool(np.any(self._reader.values(stream, range(stream.rows)) > 0)))
            elif name in TASK_KEYS and stream.form == "text" and stream.rows:
                texts = [str(text).strip() for text in self._reader.values(stream, range(stream.rows))]
                if stream.rows not in {other.rows for other in streams if other.form != "text"}:
                    texts = texts[:1]
                rows = itertools.groupby(((text, row) for row, text in enumerate(texts) if text), lambda pair: pair[0])
                if tasks := tuple(next(run) for _, run in rows):
                    facts = replace(facts, tasks=tasks, task_from=f"the array '{stream.key}'")
            elif is_flag and roles.clock_owner(stream.key) is not None and stream.rows > 2 and not facts.clock:
                with suppress(BadEpisodeError):
                    times = self._reader.values(stream, range(min(stream.rows, _CLOCK_ROWS))).ravel()
                    step = float(np.median(np.diff(times.astype(np.float64))))
                    facts = replace(facts, clock=(stream.key, step) if 0 < step < math.inf else None)
        return facts
