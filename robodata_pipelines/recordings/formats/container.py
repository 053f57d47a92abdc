"""What all file formats have in common: a tree of arrays with attributes, read a band of rows at a time."""

import errno
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.model import NO_CONVENTION, Convention, TopicRole, Video
from robodata_pipelines.remarks import Remark
from robodata_pipelines.settings.layers import SCHEMA_FILES
from robodata_pipelines.storage.location import Entry, Location, is_hidden

MAX_NESTING = 32
MAX_OBJECTS = 2_000_000
MAX_KEYS = 2_000
MAX_ROWS = 1_000_000_000
MAX_ROW_BYTES = 1 << 30
_LIMITS = {"rows": MAX_ROWS, "bytes in a row": MAX_ROW_BYTES, "bytes in a chunk": 16 << 30}
NO_MESSAGES = "it has no messages"
"""Why a topic is skipped."""
MEMBERS = "\0"
"""Joins a recording's path with those of the files and folders that it consists of."""
BLOCK_BYTES = 4 << 20
_BAND_BYTES = 128 << 20
_ABOUT_THE_FILE = (None, errno.ENOENT, errno.EACCES, errno.EPERM, errno.EINVAL, errno.EISDIR, errno.ELOOP)


@dataclass(frozen=True, slots=True)
class Stored:
    """An array as its container describes it."""

    file: str
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None = None
    unwritten: bool = False

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 0

    @property
    def row_bytes(self) -> int:
        # A row of variable length is usually a JPEG.
        return max(1, math.prod(self.shape[1:]) * (100_000 if self.dtype.kind == "O" else self.dtype.itemsize))

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize if self.chunks else 0

    def checked(self) -> Self:
        sizes = self.rows, self.row_bytes if self.dtype.kind != "O" else 0, self.chunk_bytes
        for size, (what, limit) in zip(sizes, _LIMITS.items(), strict=True):
            if size > limit:
                cause = f"'{self.path}' of shape {self.shape} has {size:,} {what}, beyond the limit of {limit:,}"
                raise BadEpisodeError(f"{cause}. If the file is not damaged, store it in smaller arrays or chunks")
        return self


@dataclass(frozen=True)
class SpanState:
    """The chunk files behind some rows: their signature, and a fingerprint of the metadata that decodes them."""

    signature: str = ""
    decoding: str = ""
    lacks_chunks: bool = False
    has_no_chunk: bool = False


@dataclass(frozen=True)
class Times:
    """Of an array's rows in a bag, in nanoseconds: when each was logged, and its header's stamp or 0."""

    logged: Array
    stamped: Array
    by_joint: dict[str, "Times"]
    """Where messages hold only some joints: for each joint, the times of those that bring the values in the rows."""
    whole: str = ""
    """Then also: the path of the same array from its first message on, where a joint has its first value early."""


@dataclass
class Tree:
    """The structure of one recording: its arrays, attributes, and the reasons why any were skipped, all by path."""

    arrays: dict[str, Stored] = field(default_factory=dict)
    attrs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For every group, '' being the root, and for the arrays that have any."""
    skipped: dict[str, str] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)
    """The arrays that could not be opened, and why."""
    roots: tuple[str, ...] = ()
    """For an archive of several recordings: the group of each."""
    roles: dict[str, TopicRole] = field(default_factory=dict)
    by_name: set[str] = field(default_factory=set)
    """For a bag: what each array or `broken` topic is, and the arrays that are matched by the names of joints."""
    bgr: set[str] = field(default_factory=set)
    """The pictures whose type names no colours, and by convention has blue first."""
    twins: dict[str, str] = field(default_factory=dict)
    """For pictures that another array shows too: that one, which is to be preferred."""
    remarks: list[Remark] = field(default_factory=list)
    layout: str = ""
    episodes: dict[str, dict[str, Stored] | str] = field(default_factory=dict)
    """Where the format is its own `layout`, by label: an episode's arrays by key, or why it cannot be read."""
    pictures: dict[str, tuple[tuple[int, ...], str]] = field(default_factory=dict)
    """The arrays of encoded pictures whose shape and type are declared, so that none has to be read for them."""
    convention: Convention = NO_CONVENTION
    faults: dict[str, BadEpisodeError] = field(default_factory=dict)
    """By key: what costs the recording, unless `drop` names it."""
    videos: list[Video] = field(default_factory=list)
    linked: list[str] = field(default_factory=list)
    """For a folder: its videos; and the files that it names, though its signature does not cover them."""
    is_paired_by_time: bool = False
    """Whether only its clocks can show a lost step, so that it goes by them unless `align` says otherwise."""

    def add(self, path: str, describe: Callable[[], Stored]) -> None:
        try:
            with reading(f"'{path}'"):
                self.arrays[path] = describe()
        except BadEpisodeError as error:
            self.broken[path] = str(error)

    def check_room(self, path: str) -> None:
        if path.count("/") >= MAX_NESTING:
            raise BadEpisodeError(f"its groups are nested beyond the limit of {MAX_NESTING} levels. Flatten them")
        if len(self.arrays) + len(self.attrs) > MAX_OBJECTS:
            raise BadEpisodeError(f"it holds more than the limit of {MAX_OBJECTS:,} arrays and groups. Split it")


@contextmanager
def reading(what: str, blame: type[BadEpisodeError] = BadEpisodeError) -> Iterator[None]:
    """Blames the recording for whatever a library raises, unless the storage itself has failed."""
    try:
        yield
    except (RobodataError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in _ABOUT_THE_FILE:
            raise
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error).strip()
        raise blame(f"{what} cannot be read ({cause or type(error).__name__}). Copy or record it again") from None


class Container(ABC):
    """A format, and as an instance one open recording. `open_other` opens another file, for links between files."""

    name: ClassVar[str]
    file_endings: ClassVar[tuple[str, ...]] = ()
    folder_endings: ClassVar[tuple[str, ...]] = ()
    """In lower case, the longest first where one ends in another."""
    file_pattern: ClassVar[re.Pattern[str] | None] = None
    """For an ending that varies."""
    known_as = ""
    """What a message lists it as, if not by all its endings."""
    magic = b""
    """The first bytes of a file, by which it is known under any ending."""
    has_chunk_files = False
    """Whether it is a folder whose signature and size leave out its chunks."""
    revision = 1
    """Raise it when the same file is now read otherwise. Published episodes are then compared with it again."""
    is_usually_buffer = False
    may_have_episode_videos = False
    """Whether a recorder may be writing `videos/<episode>/<camera>.mp4` beside it."""
    is_one_episode = False
    is_timed = False
    """Whether its arrays are topics, in which every row comes with its time."""
    is_sequential = False
    """Whether reaching a row may mean reading the whole recording."""
    is_sharded = False
    """Whether a recording is one of the numbered files of a dataset, in which each episode is read in one piece."""
    described_by: ClassVar[tuple[str, ...]] = ()
    """The files beside a shard that say what it holds."""
    has_only_flat_layouts = False
    """Whether its groups and numbered arrays are always parts of one episode."""
    more_sidecars: ClassVar[tuple[str, ...]] = ()
    """Beside the usual ones, from the folder that holds it."""
    skims = False
    """Of an instance: whether it may skip a checksum that would cost a read of the whole episode."""

    def __init__(self, folder: Location, file: str, open_other: Callable[[str], "Container"]) -> None:
        self.folder, self.file, self.location, self.open_other = folder, file, folder / file, open_other
        self._held: dict[str, tuple[str, int, Array]] = {}
        self._open_file()

    @staticmethod
    def detect_folder(name: str, children: Collection[str]) -> bool:
        """Whether a folder with these names in it is one recording."""
        return False

    @staticmethod
    def parts_in(name: str, children: Collection[str]) -> list[str]:
        """The files in its folder that would be recordings of their own, were they anywhere else."""
        return []

    @staticmethod
    def folder_state(location: Location, children: dict[str, Entry]) -> tuple[str, float, int]:
        """Its signature, which must change whenever the content may have; when it was last written; and its size."""
        files = {name: entry for name, entry in children.items() if not entry.is_dir and not is_ignored(name)}
        signature = fingerprint({name: entry.signature for name, entry in files.items()})
        modified = max((entry.modified for entry in files.values()), default=0)
        return signature, modified, sum(entry.size for entry in files.values())

    @staticmethod
    def sidecar(path: str, content: bytes, recording: str) -> Any:
        """What a sidecar says of a recording. Raises a ValueError if it is not valid."""
        return json.loads(content)

    @staticmethod
    def split_of(name: str) -> str:
        """The split that a shard's name gives, if any."""
        return ""

    @staticmethod
    def shards_in(folder: Location) -> list[str]:
        """The names of all that belong there."""
        return []

    @abstractmethod
    def _open_file(self) -> None: ...

    @abstractmethod
    def tree(self) -> Tree: ...

    @abstractmethod
    def _stored(self, path: str) -> Stored: ...

    @abstractmethod
    def _slice(self, path: str, start: int, stop: int) -> Array: ...

    @abstractmethod
    def close(self) -> None: ...

    def times(self, path: str) -> Times:
        """Only where `is_timed`, and after `tree`."""
        raise NotImplementedError

    def part(self, path: str, rows: range, beside: Sequence[tuple[str, range]]) -> tuple[str, int]:
        """A path under which these rows are quick to reach, and the first one's number there.

        `beside` are the rows of other arrays that will be read with them.
        """
        return path, rows.start

    def span_state(self, path: str, start: int, stop: int) -> SpanState | None:
        """For formats in which rows have files of their own."""
        return None

    def blocks(self, path: str, start: int, stop: int, slot: str = "") -> Iterator[Array]:
        """The rows in order. Each slot keeps its last block, so a chunk that two episodes share is read once."""
        while start < stop:
            held_path, first, block = self._held.get(slot or path, ("", 0, np.empty(0)))
            if held_path != path or not first <= start < first + len(block):
                del block
                self._held.pop(slot or path, None)
                with reading(f"'{path}' from row {start}"):
                    first, last = _block_around(self._stored(path), start, stop)
                    block = self._slice(path, first, last)
                if first + len(block) <= start:
                    raise BadEpisodeError(f"'{path}' ends before row {start}. Copy or record it again")
                self._held[slot or path] = (path, first, block)
            rows = block[start - first : stop - first]
            start += len(rows)
            if block.nbytes <= 8 * BLOCK_BYTES:
                yield rows
                continue
            # Copies, so that whoever still holds a row does not keep a large block alive beside the next.
            step = max(1, BLOCK_BYTES * len(block) // block.nbytes)
            for offset in range(0, len(rows), step):
                yield rows[offset : offset + step].copy()
            del rows

    def content(self, path: str) -> bytes:
        """Of an array that holds one file."""
        values = self.whole(self._stored(path))
        return bytes(values.flat[0]) if values.dtype.kind == "O" else values.tobytes()

    def whole(self, stored: Stored) -> Array:
        """For small arrays."""
        with reading(f"'{stored.path}'"):
            return self._slice(stored.path, 0, stored.rows)


def is_ignored(name: str) -> bool:
    """An editor's schema is JSON, but says nothing about the recordings."""
    return is_hidden(name) or name in SCHEMA_FILES.values()


def _block_around(stored: Stored, start: int, stop: int) -> tuple[int, int]:
    band = stored.chunks[0] if stored.chunks else 1
    if band * stored.row_bytes > max(_BAND_BYTES, stored.chunk_bytes):
        # Long, thin chunks, as h5py picks for a long episode: reading them more than once beats holding them all.
        band = max(1, max(_BAND_BYTES, stored.chunk_bytes) // stored.row_bytes)
    first = start // band * band
    size = max(1, BLOCK_BYTES // stored.row_bytes // band) * band
    return first, min(first + size, -(-stop // band) * band, stored.rows)


def plain(value: Any) -> Any:
    """An attribute as ordinary Python values."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist() if value.size <= MAX_KEYS else None
    if isinstance(value, bytes):
        return value.decode(errors="replace").rstrip("\0")
    if isinstance(value, str):
        # h5py gives bytes that are not UTF-8 as surrogates, which no file can hold.
        return value.encode(errors="replace").decode()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value
