"""Reads only the messages that were logged within some time, through a bag's index."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from robodata_pipelines.storage.location import Location

_RUN_BYTES = 4 << 20


class Window(NamedTuple):
    """From the `first` log time to the `last`, both included. A stored path may end in one."""

    first: int
    last: int

    def on(self, path: str) -> str:
        return f"{path}#{self.first}..{self.last}"

    @classmethod
    def split(cls, path: str) -> tuple[str, Self | None]:
        name, _, ending = path.rpartition("#")
        first, _, last = ending.partition("..")
        return (name, cls(int(first), int(last))) if name and first.isdecimal() and last.isdecimal() else (path, None)

    def holds(self, time: int) -> bool:
        return self.first <= time <= self.last


class Chunk(NamedTuple):
    """Where a chunk lies in its file, and when its messages were logged."""

    start: int
    stop: int
    first: int
    last: int


def chunks_in(file: Location, chunks: Sequence[Chunk], window: Window) -> Iterator[io.BytesIO]:
    """The bytes of each chunk that reaches into the window. Neighbours are fetched together."""
    wanted = sorted(chunk for chunk in chunks if chunk.first <= window.last and chunk.last >= window.first)
    while wanted:
        count = 1
        while count < len(wanted) and wanted[count].stop - wanted[0].start <= _RUN_BYTES:
            if wanted[count].start - wanted[count - 1].stop > _RUN_BYTES // 4:
                break
            count += 1
        run, wanted = wanted[:count], wanted[count:]
        content, start = file.read_bytes(run[0].start, run[-1].stop), run[0].start
        yield from (io.BytesIO(content[chunk.start - start : chunk.stop - start]) for chunk in run)
