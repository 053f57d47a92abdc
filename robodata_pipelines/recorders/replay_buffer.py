"""Any recording, in any layout, as arrays with all episodes end to end; and windows over them for training."""

import operator
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from robodata_pipelines.errors import BadEpisodeError, RobodataError, some, suggest
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.recordings.lengths import align, not_per_step
from robodata_pipelines.recordings.mapping.selection import is_other_split
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.survey import SurveyPlan
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import locate
from robodata_pipelines.workers.tasks import Workers


class _Files:
    """Open files do not survive a fork or a pickle, so each DataLoader worker opens its own."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._readers: dict[int, StreamReader] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Files, (self._folder,)

    def read(self, recording: str, stream: Stream, rows: range) -> Array:
        reader = self._readers.setdefault(os.getpid(), StreamReader(self._folder))
        reader.turn_to(recording)
        try:
            return reader.values(stream, rows)
        except BadEpisodeError as error:
            raise RobodataError(f"{recording}, '{stream.key}': {error}.") from None

    def close(self) -> None:
        self._readers.pop(os.getpid(), StreamReader(self._folder)).close()


class LazyArray:
    """Indexes like a numpy array, and reads only the rows that are asked for."""

    def __init__(self, files: _Files, streams: Sequence[tuple[str, Stream]], ends: Array) -> None:
        self._files, self._streams, self._ends = files, streams, ends
        self.shape = (int(ends[-1]), *streams[0][1].shape)
        self.dtype = np.dtype(streams[0][1].dtype)
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if first is Ellipsis or first is None or (isinstance(first, tuple) and not first):
            return self[:][index]
        if isinstance(first, slice):
            return self._take(np.arange(*first.indices(len(self))))[(slice(None), *rest)]
        rows = np.asarray(first, None if np.size(first) else int)
        rows = np.arange(len(self))[rows] if rows.dtype == bool else rows.astype(int, casting="same_kind")
        if ((rows < -len(self)) | (rows >= len(self))).any():
            raise IndexError(f"Row {first} is outside the {len(self)} that there are.")
        places = np.arange(rows.size).reshape(rows.shape)
        return self._take(rows.ravel() % len(self))[(places if rows.ndim else 0, *rest)]

    def _take(self, rows: Array) -> Array:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        episodes = np.searchsorted(self._ends, rows, side="right")
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(episodes) != 0)) + 1
        for start, stop in zip([0, *breaks], [*breaks, len(rows)], strict=True):
            if start < stop:
                episode = episodes[start]
                first = int(rows[start] - (self._ends[episode - 1] if episode else 0))
                recording, stream = self._streams[int(episode)]
                values[start:stop] = self._files.read(recording, stream, range(first, first + stop - start))
        return values


class ReplayBuffer(Mapping[str, Any]):
    """The recording's own keys and values. Encoded pictures are decoded, and a T+1th observation is left off."""

    def __init__(self, arrays: Mapping[str, Any], episode_ends: ArrayLike) -> None:
        self._arrays = dict(arrays)
        self.episode_ends: Array = np.asarray(episode_ends, np.int64)

    @classmethod
    def open(cls, path: str | os.PathLike[str], keys: Sequence[str] | None = None, in_memory: bool = False) -> Self:
        """Opens a recording or a folder of them. An episode that cannot be used is skipped, with a warning."""
        listing = discover(locate(path))
        trained = [each for each in listing.recordings if not is_other_split(each.path, DatasetSettings())]
        surveyed = SurveyPlan(listing, DatasetSettings(), {}, True).survey(trained or listing.recordings, Workers(), {})
        problems = [f"{name}: {contents.problem}" for name, contents in surveyed.contents.items() if contents.problem]
        static = not_per_step([episode.streams for episode in surveyed.episodes], 0)
        present = dict.fromkeys(stream.key for episode in surveyed.episodes for stream in episode.streams)
        valid = [key for key in present if key not in static]
        wanted = valid if keys is None else [keys] if isinstance(keys, str) else list(keys)
        if valid and (unknown := [key for key in wanted if key not in valid]):
            raise RobodataError(f"{path} has no key '{unknown[0]}'. {suggest(unknown[0], valid)}")
        usable: dict[object, list[tuple[str, str, int, dict[str, Stream]]]] = {}
        for episode in surveyed.episodes:
            try:
                if episode.problem:
                    raise BadEpisodeError(episode.problem)
                needed = [stream for stream in episode.streams if stream.key in wanted or roles.is_core(stream.key)]
                aligned = align(needed, static, 0)
            except BadEpisodeError as error:
                problems.append(f"{episode.source}: {error}")
                continue
            streams = {stream.key: stream for stream in aligned.streams if stream.key in wanted}
            schema = frozenset((key, stream.shape, stream.dtype) for key, stream in streams.items())
            usable.setdefault(schema, []).append((episode.source, episode.recording, aligned.steps, streams))
        if not usable:
            raise RobodataError(f"{path} has no usable episode. {some(problems, 3) or 'Record one first'}.")
        episodes = max(usable.values(), key=lambda group: (keys is not None and len(group[0][3]), len(group)))
        others = (source for group in usable.values() if group is not episodes for source, *_ in group)
        problems += [f"{source}: its keys, shapes or types are unlike the others'" for source in others]
        for problem in problems:
            warnings.warn(f"Skipped {problem}.", stacklevel=2)
        files, ends = _Files(surveyed.listing.folder), np.cumsum([steps for _, _, steps, _ in episodes])
        arrays: dict[str, Any] = {}
        for key in (key for key in wanted if key in episodes[0][3]):
            arrays[key] = LazyArray(files, [(recording, streams[key]) for _, recording, _, streams in episodes], ends)
        if in_memory:
            arrays = {key: array[:] for key, array in arrays.items()}
            files.close()
        return cls(arrays, ends)

    def __getitem__(self, key: str) -> Any:
        return self._arrays[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    @property
    def n_episodes(self) -> int:
        return len(self.episode_ends)

    @property
    def n_steps(self) -> int:
        return int(self.episode_ends[-1]) if self.n_episodes else 0

    def get_episode(self, index: int) -> dict[str, Array]:
        index = range(self.n_episodes)[index]
        start = int(self.episode_ends[index - 1]) if index else 0
        return {key: np.array(array[start : int(self.episode_ends[index])]) for key, array in self.items()}


class SequenceSampler:
    """Windows that never cross episodes. Padding repeats an episode's first or last step."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        sequence_length: int,
        pad_before: int = 0,
        pad_after: int = 0,
        episode_mask: ArrayLike | None = None,
    ) -> None:
        if sequence_length < 1 or min(pad_before, pad_after) < 0:
            raise RobodataError("`sequence_length` must be at least 1, and the pads at least 0.")
        mask = np.ones(buffer.n_episodes, bool) if episode_mask is None else np.asarray(episode_mask)
        if mask.shape != (buffer.n_episodes,) or not np.isin(mask, (0, 1)).all():
            raise RobodataError(f"`episode_mask` must be True or False for each of the {buffer.n_episodes} episodes.")
        self._buffer, self._length = buffer, sequence_length
        # Every window holds at least one real step.
        self._before, after = min(pad_before, sequence_length - 1), min(pad_after, sequence_length - 1)
        self._bounds = np.concatenate([[0], buffer.episode_ends])
        counts = np.maximum(np.diff(self._bounds) + self._before + after - sequence_length + 1, 0) * mask.astype(bool)
        self._firsts = np.concatenate([[0], np.cumsum(counts)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def sample_sequence(self, index: int) -> dict[str, Array]:
        index = range(len(self))[operator.index(index)]
        episode = int(np.searchsorted(self._firsts, index, side="right")) - 1
        start, stop = self._bounds[episode : episode + 2]
        first = start + index - self._firsts[episode] - self._before
        rows = np.clip(np.arange(first, first + self._length), start, stop - 1)
        return {key: np.asarray(array[rows[0] : rows[-1] + 1])[rows - rows[0]] for key, array in self._buffer.items()}
