"""Typed values as JSON, for the manifest and the cache."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

Value = TypeVar("Value")


adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def dump(value: object, kind: Any = None) -> bytes:
    """Fields at their defaults are left out."""
    return adapter(kind or type(value)).dump_json(value, exclude_defaults=True)


def load(content: bytes | None, kind: type[Value]) -> Value | None:
    """None for content that is absent or damaged."""
    try:
        value: Value = adapter(kind).validate_json(content or b"")
    except ValueError:
        return None
    return value
