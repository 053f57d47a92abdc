"""Reads the bytes of ROS 1 and ROS 2 messages by their definitions.

The libraries turn a definition into Python and run that. Here it is only ever data, so a recording cannot run anything.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from robodata_pipelines.recordings.formats.container import MAX_NESTING

Definitions = Mapping[str, tuple[Any, list[tuple[str, Any]]]]
"""As rosbags parses them: by type, its constants and its fields."""
_Read = Callable[[bytes, int], tuple[Any, int]]
_BASE, _NAME, _ARRAY = 1, 2, 3
_CODES = {"bool": "?", "byte": "B", "octet": "B", "char": "B", "float32": "f", "float64": "d"}
_CODES |= {f"int{bits}": code for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)}
_CODES |= {f"uint{bits}": code for bits, code in zip((8, 16, 32, 64), "BHIQ", strict=True)}
_CDR_HEADER = 4


class _Wire:
    """Builds a reader for each type. In CDR each number lies at a multiple of its size; in ROS 1 nothing is padded."""

    def __init__(self, definitions: Definitions, order: str, is_cdr: bool) -> None:
        self._definitions, self._order, self._is_cdr = definitions, order, is_cdr
        self._messages: dict[str, _Read] = {}
        self._count = self._number("uint32")

    def _padding(self, size: int) -> int:
        """What to add before rounding down to a multiple."""
        return size - 1 if self._is_cdr else 0

    def _number(self, kind: str) -> _Read:
        form = struct.Struct(self._order + _CODES[kind])
        unpack, size, mask = form.unpack_from, form.size, self._padding(form.size)

        def read(data: bytes, at: int) -> tuple[Any, int]:
            at += (_CDR_HEADER - at) & mask
            return unpack(data, at)[0], at + size

        return read

    def _text(self, data: bytes, at: int) -> tuple[str, int]:
        size, at = self._count(data, at)
        if at + size > len(data):
            raise ValueError("a text is cut short")
        return data[at : at + size].rstrip(b"\0").decode(errors="replace"), at + size

    def _list(self, item: Any, fixed: int | None, depth: int) -> _Read:
        is_numbers = item[0] == _BASE and item[1][0] != "string"
        dtype, one = np.dtype(self._order + _CODES[item[1][0]] if is_numbers else "B"), self._field(item, depth)
        mask, counter = self._padding(dtype.itemsize), self._count

        def read(data: bytes, at: int) -> tuple[Any, int]:
            count, at = counter(data, at) if fixed is None else (fixed, at)
            if count > len(data) - at:
                raise ValueError("a list is cut short")
            if is_numbers:
                at += (_CDR_HEADER - at) & mask if count else 0
                return np.frombuffer(data, dtype, count, at), at + count * dtype.itemsize
            values = []
            for _ in range(count):
                value, at = one(data, at)
                values.append(value)
            return values, at

        return read

    def _field(self, node: Any, depth: int) -> _Read:
        kind, detail = node
        if kind == _BASE:
            return self._text if detail[0] == "string" else self._number(detail[0])
        if kind == _NAME:
            return self.message(detail, depth + 1)
        return self._list(detail[0], detail[1] if kind == _ARRAY else None, depth)

    def message(self, name: str, depth: int = 0) -> _Read:
        if depth > MAX_NESTING:
            raise ValueError(f"its definition is nested beyond the limit of {MAX_NESTING} levels")
        if name not in self._messages:
            fields = [(key, self._field(node, depth)) for key, node in self._definitions[name][1]]
            # CDR gives an empty message one byte.
            spare = self._is_cdr and not fields

            def read(data: bytes, at: int) -> tuple[Any, int]:
                values = {}
                for key, one in fields:
                    values[key], at = one(data, at)
                return values, at + spare

            self._messages[name] = read
        return self._messages[name]


def ros1_decoder(definitions: Definitions, name: str) -> Callable[[bytes], dict[str, Any]]:
    """Spare bytes at the end are ignored, as ROS does."""
    read = _Wire(definitions, "<", False).message(name)
    return lambda payload: read(payload, 0)[0]


def cdr_decoder(definitions: Definitions, name: str) -> Callable[[bytes], dict[str, Any]]:
    by_header = {bytes([0, flag]): _Wire(definitions, order, True).message(name) for flag, order in enumerate("><")}
    return lambda payload: by_header[payload[:2]](payload, _CDR_HEADER)[0]
