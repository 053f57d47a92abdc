"""Reads a protobuf `Example`, which maps keys to flat lists of bytes, floats or integers.

The protobuf library needs the whole message, and copies it. This steps over what is not asked for.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.container import MAX_KEYS

Bytes = bytes | memoryview
Read = Callable[[int, int], Bytes]
BYTES, FLOATS, INTEGERS = 1, 2, 3
"""The fields of a `Feature`."""
MAX_STRINGS = 1_000_000
_VARINT, _SIZED, _FIXED = 0, 2, {1: 8, 5: 4}
_PIECE = 1 << 18


def _varint(content: Bytes, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(content[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("a number in it has no end")


def _fields(read: Read, start: int, stop: int, most: int) -> Iterator[tuple[int, int, int]]:
    """The number of each field of a message, and where its value starts and stops."""
    for _ in range(most):
        if start == stop:
            return
        head = read(start, min(start + 20, stop))
        tag, at = _varint(head, 0)
        if tag & 7 in (_VARINT, _SIZED):
            value, after = _varint(head, at)
            at, end = (at, after) if tag & 7 == _VARINT else (after, after + value)
        else:
            end = at + _FIXED.get(tag & 7, stop)
        if start + end > stop:
            raise ValueError("it is no protobuf `Example`")
        yield tag >> 3, start + at, start + end
        start += end
    if start < stop:
        raise ValueError(f"it has a list beyond the limit of {most:,} entries")


class Values:
    """One list of an `Example`. `kind` is 0 if it is empty."""

    def __init__(self, read: Read, kind: int, start: int, stop: int) -> None:
        self._read, self.kind, self._start, self.size = read, kind, start, stop - start

    @cached_property
    def _pieces(self) -> list[memoryview]:
        content = memoryview(self._read(self._start, self._start + self.size))
        fields = _fields(lambda start, stop: content[start:stop], 0, len(content), MAX_STRINGS)
        return [content[start:stop] for number, start, stop in fields if number == 1]

    @cached_property
    def _packed(self) -> Array:
        """Numbers are usually one field, but may come in several."""
        return np.frombuffer(self._pieces[0] if len(self._pieces) == 1 else b"".join(self._pieces), np.uint8)

    @cached_property
    def _counts(self) -> Array:
        """How many integers end before each piece, and in all. Decoded at once, they could take eight records."""
        starts = range(0, len(self._packed), _PIECE)
        return np.cumsum([0, *(np.count_nonzero(self._packed[at : at + _PIECE] < 0x80) for at in starts)])

    def __len__(self) -> int:
        if self.kind == INTEGERS:
            return int(self._counts[-1])
        return len(self._packed) // 4 if self.kind == FLOATS else len(self._pieces)

    def strings(self, start: int, stop: int) -> list[memoryview]:
        return self._pieces[start:stop]

    def numbers(self, start: int, stop: int) -> Array:
        """As float32 or int64."""
        if self.kind != INTEGERS:
            return self._packed[4 * start : 4 * stop].view("<f4")
        content = self._packed[self._offset(start) : self._offset(stop)]
        ends = np.flatnonzero(content < 0x80)
        lengths, values = np.diff(ends, prepend=-1), content[ends].astype(np.uint64)
        # Seven bits a byte, the lowest first.
        for back in range(1, min(10, lengths.max(initial=0))):
            longer = np.flatnonzero(lengths > back)
            values[longer] = values[longer] << np.uint64(7) | content[ends[longer] - back] & 0x7F
        return values.view(np.int64)

    def _offset(self, count: int) -> int:
        """Where this many integers end."""
        if not count:
            return 0
        piece = int(np.searchsorted(self._counts, count)) - 1
        ends = np.flatnonzero(self._packed[piece * _PIECE :][:_PIECE] < 0x80)
        return piece * _PIECE + int(ends[count - self._counts[piece] - 1]) + 1


def lists_in(read: Read, start: int, stop: int) -> dict[str, Values]:
    """By key. No value is read yet."""
    lists = {}
    for number, *features in _fields(read, start, stop, 8):
        # A key that has several axes of unknown size takes several entries.
        for _, *entry in _fields(read, features[0], features[1], 4 * MAX_KEYS) if number == 1 else ():
            spans = {field: (first, last) for field, first, last in _fields(read, entry[0], entry[1], 8)}
            first, last = spans.get(1, (0, 0))
            key = str(read(first, min(last, first + 4096)), "utf-8", "replace")
            lists[key] = Values(read, *next(_fields(read, *spans.get(2, (0, 0)), 8), (0, 0, 0)))
    return lists
