"""Reads pickles without running them. No name in a pickle is ever looked up: each becomes a note of what was asked."""

import io
import math
import pickle
import pickletools
import re
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.formats.container import MAX_KEYS, MAX_NESTING

MAX_VALUES = 20_000_000
MAX_GROWTH, _LEAST_BYTES = 100, 64 << 20
"""A pickle can refer to one value many times. It may grow by this factor, or to this size."""
_TYPE = re.compile(r"b1|[iu][1248]|f[248]|[SU]\d{1,6}|O[48]?|[Mm]8")
_MULTIARRAY = re.compile(r"numpy\._?core\.(multiarray|numeric)\.")


@dataclass(frozen=True)
class Foreign:
    """Stands for a value that only running the pickle could make."""

    name: str


class _Request:
    """What a pickle asks of one name: the arguments to call it with, and what to put into the result."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any
    pairs: list[tuple[Any, Any]]
    items: list[Any]

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        request = super().__new__(cls)
        request.arguments, request.state, request.pairs, request.items = arguments, None, [], []
        return request

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)


class _Unpickler(pickle.Unpickler):
    """Answers every name with a kind of `_Request`."""

    def __init__(self, content: bytes) -> None:
        # Python 2 stored an array's bytes as text.
        super().__init__(io.BytesIO(content), encoding="latin1")
        self._kinds: dict[str, type[_Request]] = {}

    def find_class(self, module: str, name: str) -> type[_Request]:
        if (full := f"{module}.{name}") not in self._kinds:
            if len(self._kinds) >= MAX_KEYS:
                raise ValueError(f"it names more than {MAX_KEYS:,} classes")
            self._kinds[full] = type("Request", (_Request,), {"name": _MULTIARRAY.sub("numpy.", full)[:100]})
        return self._kinds[full]


def load(content: bytes, name: str) -> Any:
    """Dicts, lists, numbers, texts, bytes, numpy arrays and `Foreign`s. Pickles that follow each other form a list."""
    file, values, maker, count = io.BytesIO(content), list[Any](), _ValueBuilder(len(content), name), 0
    while (start := file.tell()) < len(content) or not values:
        for number, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            # The unpickler would allocate a table of that size, or use classes that other code has registered.
            if ("PUT" in opcode.name and not 0 <= (argument or 0) <= number + 1) or opcode.name.startswith("EXT"):
                raise ValueError(f"its instruction {opcode.name} is not valid there")
            if (count := count + 1) > MAX_VALUES:
                raise maker.beyond(f"{MAX_VALUES:,} values")
        values.append(maker.made(_Unpickler(content[start : file.tell()]).load(), 0))
    return values[0] if len(values) == 1 else values


class _ValueBuilder:
    """Makes the values that are admitted."""

    def __init__(self, size: int, name: str) -> None:
        self._name, self._room, self._count = name, max(_LEAST_BYTES, MAX_GROWTH * size), 0

    def beyond(self, limit: str) -> BadEpisodeError:
        return BadEpisodeError(f"{self._name} is beyond the limit of {limit}. If it is not damaged, store plain arrays")

    def _spend(self, size: int) -> None:
        self._room, self._count = self._room - size, self._count + 1
        if self._room < 0 or self._count > MAX_VALUES:
            raise self.beyond(f"{MAX_VALUES:,} values, or {MAX_GROWTH} times its own size")

    def made(self, value: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise self.beyond(f"{MAX_NESTING} levels of nesting")
        self._spend(len(value) if isinstance(value, str | bytes | bytearray) else 64)
        if value is None or isinstance(value, int | float | str | bytes):
            return value
        if isinstance(value, bytearray | memoryview):
            return bytes(value)
        if isinstance(value, list | tuple):
            return [self.made(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return self._dict(list(value.items()), depth)
        if isinstance(value, _Request):
            return self._requested(value, depth + 1)
        return Foreign(getattr(value, "name", type(value).__name__))

    def _dict(self, pairs: list[tuple[Any, Any]], depth: int) -> dict[str, Any]:
        return {str(self.made(key, depth + 1)): self.made(item, depth + 1) for key, item in pairs}

    def _requested(self, request: _Request, depth: int) -> Any:
        match request.name, request.arguments, request.state:
            case "numpy._reconstruct", _, (_, shape, dtype, is_fortran, content):
                return self._array(content, dtype, shape, "F" if is_fortran else "C", depth)
            case "numpy._frombuffer", (content, dtype, shape, "C" | "F" as order), _:
                return self._array(content, dtype, shape, order, depth)
            case "numpy.scalar", (dtype, content), _:
                array = self._array(content, dtype, (), "C", depth)
                return array[()] if isinstance(array, np.ndarray) else array
            case "_codecs.encode", (str() as text, "latin1"), _:
                return self.made(text.encode("latin1"), depth)
            case "__builtin__.bytes", (), _:
                return b""
            case ("collections.OrderedDict", (), _) | ("collections.defaultdict", _, _):
                return self._dict(request.pairs, depth)
            case "collections.deque", () | ((), _), _:
                return self.made(request.items, depth)
        return Foreign(request.name)

    def _array(self, content: Any, described: Any, shape: Any, order: Any, depth: int) -> Any:
        if (dtype := _dtype(described)) is None:
            return Foreign("numpy array of records or another unusual type")
        if not isinstance(shape, tuple) or len(shape) > 8 or not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError("an array has no valid shape")
        content = self.made(content, depth)
        if dtype.kind == "O":
            if not isinstance(content, list) or len(content) != math.prod(shape) or (shape and 0 in shape[1:]):
                raise ValueError(f"an array of shape {shape} lacks its values")
            for side in reversed(shape[1:]):
                content = [content[start : start + side] for start in range(0, len(content), side)]
            return content if shape else content[0]
        content = content.encode("latin1") if isinstance(content, str) else content
        if not isinstance(content, bytes) or len(content) != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"an array of shape {shape} lacks its bytes")
        return np.frombuffer(content, dtype).reshape(shape, order=order) if content else []


def _dtype(request: Any) -> np.dtype[Any] | None:
    """Only from its code and byte order. The flags that a pickle gives could make numpy take numbers for pointers."""
    if not isinstance(request, _Request) or request.name != "numpy.dtype":
        return None
    match request.arguments, request.state:
        case (str() as code, *_), (_, "<" | ">" | "|" | "=" as order, None, None, None, *rest) if _TYPE.fullmatch(code):
            match rest:
                case [*_, (_, (unit, 1, *_))] if code[0] in "Mm":
                    # Before protocol 3, bytes are a text with the request to encode it.
                    unit = unit.arguments[0].encode() if isinstance(unit, _Request) else unit
                    return np.dtype(f"{order}{code}[{unit.decode()}]") if re.fullmatch(rb"[num]?s", unit) else None
            return None if code[0] in "Mm" else np.dtype("O" if code[0] == "O" else order + code)
    return None
