"""Typed values as JSON, for the manifest and the cache."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

Value = TypeVar("Value")
adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def dump(value: object, kind: Any = None) -> bytes:
    """Fields at their defaults are left out."""
    return adapter(kind or type(value)).dump_json(value, exclude_defaults=True)


def load(content: bytes | None, kind: type[Value]) -> Value | None:
    """None for content that is absent or damaged."""
    with suppress(ValueError):
        return cast(Value, adapter(kind).validate_json(content or b""))
    return None
