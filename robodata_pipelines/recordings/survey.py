"""Opens each recording and lists its episodes, reading no more than structure and small arrays."""

import itertools
import json
import posixpath
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import layouts
from robodata_pipelines.recordings.discovery import SIDE_VIDEO, Listing, Recording, sidecar_paths
from robodata_pipelines.recordings.facts import SUCCESS_KEYS, TASK_KEYS, FactFinder
from robodata_pipelines.recordings.formats import side_videos
from robodata_pipelines.recordings.formats.container import MAX_KEYS, NotARecordingError, Stored, Tree
from robodata_pipelines.recordings.layouts.base import Cut, Opened, Split
from robodata_pipelines.recordings.model import DROPPED, Contents, Facts, Omission, RawEpisode, Stream
from robodata_pipelines.recordings.probe import probe
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.release import release
from robodata_pipelines.remarks import notice
from robodata_pipelines.settings.options import DatasetSettings

_MAX_SIDECAR_BYTES = 256 << 20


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


def survey(listing: Listing, settings: DatasetSettings, memo: Mapping[str, Contents] | None = None) -> Survey:
    found = Survey(listing)
    with StreamReader(listing.folder) as reader:
        for recording in listing.recordings:
            sidecars = {path: listing.files[path] for path in sidecar_paths(recording.path) if path in listing.files}
            key = fingerprint(
                release(),
                recording.path,
                recording.signature,
                {path: entry.signature for path, entry in sidecars.items()},
                [settings.split_on, settings.episode_length, settings.length_tolerance, settings.drop],
            )
            contents = (memo or {}).get(key) or _contents(recording, listing, settings, reader)
            found.contents[recording.path] = contents
            if recording.kind == "file" and not contents.linked_files and not contents.problem:
                found.memo[key] = contents
    for path in {path for contents in found.contents.values() for path in contents.linked_files}:
        found.contents.pop(path, None)
    return found


def _contents(recording: Recording, listing: Listing, settings: DatasetSettings, reader: StreamReader) -> Contents:
    reader.turn_to(recording.path)
    try:
        tree = reader.container(recording.path).tree()
        return _Surveyor(recording, listing, settings, reader, tree).contents()
    except BadEpisodeError as error:
        if isinstance(error, NotARecordingError) and ".zarr" not in recording.path.lower():
            return Contents(notices=(notice("not_a_recording", f"It was ignored: {error}.", [recording.path]),))
        return Contents(problem=str(error))


class _Surveyor:
    """Cuts one open recording into episodes, and describes each."""

    def __init__(
        self, recording: Recording, listing: Listing, settings: DatasetSettings, reader: StreamReader, tree: Tree
    ) -> None:
        self._recording, self._listing, self._settings = recording, listing, settings
        self._reader, self._tree = reader, tree
        self._notices: list[tuple[str, str]] = []
        self._probed: dict[tuple[str, str, str], dict[str, Stream | Omission]] = {}
        self._facts = FactFinder(recording.path, tree, self._read, self._sidecars())
        self._linked = sorted({stored.file for stored in tree.arrays.values()} - {recording.path})
        self._signature = fingerprint(recording.signature, [(listing.folder / file).entry() for file in self._linked])

    def _read(self, stored: Stored) -> Array:
        return self._reader.container(stored.file).whole(stored)

    def _sidecars(self) -> list[dict[str, Any]]:
        notes = []
        for path in sidecar_paths(self._recording.path):
            if path in self._listing.files and self._listing.files[path].size <= _MAX_SIDECAR_BYTES:
                try:
                    note = json.loads((self._listing.folder / path).read_if_present() or b"")
                except (ValueError, RecursionError):
                    self._notices.append(("bad_sidecar", f"{path} is not valid JSON, so nothing was taken from it."))
                    continue
                notes += [note] if isinstance(note, dict) else []
        return notes

    def contents(self) -> Contents:
        split = self._split()
        videos = self._side_videos() if split.has_side_videos else {}
        episodes = tuple(self._episode(cut, split.layout, videos.get(cut.label, {})) for cut in split.cuts)
        skipped = {path: Omission(reason) for path, reason in self._tree.skipped.items()}
        self._notices += [("layout", text) for text in split.notices]
        self._notices += [("left_out", f"'{path}' is left out: {why.reason}.") for path, why in skipped.items()][:20]
        notices = tuple(notice(kind, text, [self._recording.path]) for kind, text in self._notices)
        return Contents(episodes, split.left_out | skipped, notices, linked_files=tuple(self._linked))

    def _split(self) -> Split:
        try:
            return layouts.split(Opened(self._tree, self._read, self._settings))
        except BadEpisodeError:
            # The array that spoils the split may be one that the user has dropped.
            patterns = [form.format(one) for one in self._settings.drop for form in ("{}", "*/{}", "{}/*", "*/{}/*")]
            dropped = [path for path in self._tree.arrays if any(fnmatchcase(path, one) for one in patterns)]
            kept = {path: stored for path, stored in self._tree.arrays.items() if path not in dropped}
            split = layouts.split(Opened(replace(self._tree, arrays=kept), self._read, self._settings))
            return replace(split, left_out=split.left_out | dict.fromkeys(dropped, DROPPED))

    def _side_videos(self) -> dict[str, dict[str, str]]:
        folder = posixpath.dirname(self._recording.path)
        videos: dict[str, dict[str, str]] = defaultdict(dict)
        for path in sorted(self._listing.files):
            if (video := SIDE_VIDEO.search(path)) and path[: video.start()] == folder:
                videos[str(int(video[1]))][video[2]] = path
        if videos and sum(posixpath.dirname(other.path) == folder for other in self._listing.recordings) > 1:
            raise BadEpisodeError("it shares a 'videos' folder with another recording. Give each its own folder")
        return videos

    def _episode(self, cut: Cut, layout: str, videos: dict[str, str]) -> RawEpisode:
        shares_file = bool(cut.label) and self._recording.kind == "file"
        episode = RawEpisode(self._recording.path, cut.label, layout, (), self._signature, shares_file)
        try:
            if cut.problem:
                raise BadEpisodeError(cut.problem)
            if len(cut.arrays) > MAX_KEYS:
                raise BadEpisodeError(f"it has {len(cut.arrays):,} keys, beyond the limit of {MAX_KEYS:,}. Stack them")
            streams, left_out, states = self._streams(cut)
            if videos and cut.span:
                streams += self._videos(videos, streams, cut.span[1] - cut.span[0])
            facts = self._from_rows(self._facts.of(cut), streams)
        except BadEpisodeError as error:
            return replace(episode, problem=str(error))
        files = [self._listing.files[path].signature for path in videos.values()]
        signature = fingerprint(states or self._signature, cut.span, files)
        return replace(episode, streams=tuple(streams), signature=signature, facts=facts, left_out=left_out)

    def _streams(self, cut: Cut) -> tuple[list[Stream], dict[str, Omission], dict[str, str]]:
        streams, left_out, states = [], {}, {}
        for array_key, stored in cut.arrays.items():
            place = array_key, stored.file, stored.path
            if place not in self._probed:
                self._probed[place] = probe(array_key, stored, self._tree, self._reader)
            for key, stream in self._probed[place].items():
                if isinstance(stream, Omission):
                    left_out[key] = stream
                    continue
                start, stop = cut.span or (0, stream.rows)
                rows = max(0, min(stop, stream.rows) - start)
                state = self._reader.container(stream.file).span_state(stream.path, start, start + rows)
                if state:
                    states[key] = state[0]
                streams.append(replace(stream, start=start, rows=rows, lacks_chunks=bool(state and state[1])))
        return streams, left_out, states

    def _videos(self, videos: dict[str, str], streams: list[Stream], rows: int) -> list[Stream]:
        clocks = [one for one in streams if one.key == "timestamp" and one.dtype == "float64" and one.rows == rows]
        clock = self._reader.values(clocks[0], range(rows)).ravel()[:rows] if clocks else None
        folder, fps = self._listing.folder, self._settings.fps
        return [side_videos.describe(folder, path, camera, rows, clock, fps) for camera, path in videos.items()]

    def _from_rows(self, facts: Facts, streams: list[Stream]) -> Facts:
        """Success and the task may be stored with every step."""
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
                facts = replace(facts, tasks=tuple(next(run) for _, run in rows) or facts.tasks)
        return facts
