"""Finds the records in a TFRecord file. Each is a length, its checksum, a payload, and the payload's checksum."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from robodata_pipelines.deferred import crc32c
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.model import ChecksumError
from robodata_pipelines.storage.location import Location

MAX_RECORD_BYTES = 2 << 30
"""Protobuf writes no larger message."""
_AGAIN = "Fetch the shard again"
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_MAYBE_HEADER = re.compile(rb"\0\0\0\0(?=....\n)", re.DOTALL)
"""The upper half of a length, and after its checksum the first byte of an `Example`."""
_BLOCK, _HELD_BLOCKS, _PIECE = 32 << 10, 1024, 16 << 20


@dataclass(frozen=True)
class Record:
    """Where a payload lies in its file."""

    start: int
    stop: int


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class RecordFile:
    """Reads by ranges, so a file behind a URL is never downloaded."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._block = lru_cache(_HELD_BLOCKS)(lambda n: location.read_bytes(n * _BLOCK, (n + 1) * _BLOCK))

    def close(self) -> None:
        self._block.cache_clear()

    def read(self, start: int, stop: int) -> bytes:
        """Unchecked bytes. Small ranges share the blocks around them, since a request costs more than those do."""
        if stop - start > 8 * _BLOCK:
            return self._location.read_bytes(start, stop)
        blocks = b"".join(map(self._block, range(start // _BLOCK, -(-stop // _BLOCK))))
        return blocks[start % _BLOCK :][: stop - start]

    def payload(self, record: Record) -> memoryview:
        """The whole of it, if its checksum is right."""
        size = record.stop - record.start
        if size > MAX_RECORD_BYTES:
            cause = f"its record has {size:,} bytes, beyond the limit of {MAX_RECORD_BYTES:,}"
            raise BadEpisodeError(f"{cause}. Write shorter episodes")
        content, crc = np.zeros(size + _FOOTER.size, np.uint8).data, 0
        for at in range(0, len(content), _PIECE):
            piece = self._location.read_bytes(record.start + at, record.start + min(at + _PIECE, len(content)))
            content[at : at + len(piece)] = piece
            crc = crc32c.extend(crc, piece[: max(0, size - at)])
        if (_masked(crc),) != _FOOTER.unpack(content[size:]):
            raise ChecksumError(f"its record is damaged: the checksum does not match. {_AGAIN}")
        return content[:size]

    def records(self, size: int, expected: int) -> list[Record | str]:
        """In order, with a reason in the place of each that is lost. So damage changes no other record's number."""
        found, gaps = list[Record | str](), dict[int, int]()
        for each in self._walk(size):
            if isinstance(each, Record):
                found.append(each)
            else:
                gaps[len(found)] = each
        # Only the count in dataset_info.json tells how many records the gaps have held.
        lost, places = max(0, expected - len(found)), sorted(gaps, key=lambda place: -gaps[place])
        counts = dict.fromkeys(places[:lost], 1)
        rest = len(found) if len(found) in gaps or not gaps else places[0]
        counts[rest] = counts.get(rest, 0) + lost - len(counts)
        end = len(found)
        for place in sorted(counts, reverse=True):
            why = "the shard is cut short, or damaged at its end" if place == end else "its record's length is damaged"
            found[place:place] = [f"{why}. {_AGAIN}"] * counts[place]
        return found

    def _walk(self, size: int) -> Iterator[Record | int]:
        """Each record, and the size of each gap in which none starts."""
        at = search_from = 0
        while at < size:
            if not (record := _record(self.read(at, min(at + _HEADER.size, size)), at, size)):
                # If the record before has lost bytes, the next one starts inside it.
                record = next(self._search(search_from, size), None)
                if (gap := (record.start - _HEADER.size if record else size) - at) > 0:
                    yield gap
                if not record:
                    return
            yield record
            at, search_from = record.stop + _FOOTER.size, record.start

    def _search(self, start: int, size: int) -> Iterator[Record]:
        for at in range(start, size, _PIECE // 16):
            piece = self._location.read_bytes(at, min(at + _PIECE // 16 + _HEADER.size, size))
            for place in (match.start() - 4 for match in _MAYBE_HEADER.finditer(piece, 4)):
                if record := _record(piece[place : place + _HEADER.size], at + place, size):
                    yield record


def _record(header: bytes, at: int, size: int) -> Record | None:
    """None unless the header is intact, and its record ends within the file."""
    if len(header) < _HEADER.size:
        return None
    (length, check), start = _HEADER.unpack(header), at + _HEADER.size
    is_whole = check == _masked(crc32c.value(header[:8])) and start + length + _FOOTER.size <= size
    return Record(start, start + length) if is_whole else None
