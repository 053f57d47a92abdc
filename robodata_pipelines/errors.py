"""The errors that users see. Each message gives the cause and the remedy."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class RobodataError(Exception):
    """Something that a user can put right: bad input, bad settings, or storage that fails."""


class BadEpisodeError(RobodataError):
    """One episode cannot be used. The others can. `key` names the array, if the fault is in just that one."""

    key = ""


class PassingError(RobodataError):
    """A fault that can end while the recordings and settings stay as they are. So the same build is worth a retry."""


class StorageError(PassingError):
    """The storage failed, which says nothing about the data on it."""


class UnreachableError(StorageError):
    """A server did not answer, or refused, after every retry."""


class VerificationError(RobodataError):
    """A dataset failed its checks. `problems` has a sentence for each fault."""

    def __init__(self, message: str, problems: list[str] | None = None) -> None:
        super().__init__(message)
        self.problems = problems or []


class RefusedError(RobodataError):
    """A build stopped before it wrote anything. `changes` is what it would have done to the episodes."""

    def __init__(self, message: str, changes: list[Any] | None = None) -> None:
        super().__init__(message)
        self.changes: list[Any] = changes or []


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that names the nearest valid choice and lists them all."""
    choices = list(valid)
    if not choices:
        return "There are none to choose from."
    return f"{nearest(name, choices)}Valid: {some(choices, 40)}."


def nearest(name: str, valid: Iterable[str]) -> str:
    """A question that names the nearest valid choice, with a space after it. Empty if none is near."""
    close = difflib.get_close_matches(name, list(valid), n=1, cutoff=0.4)
    return f"Did you mean '{close[0]}'? " if close else ""


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def printable(text: object) -> str:
    """Users' text with its control characters spelled out, so that none moves a cursor or rings a bell."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", str(text))


def missing_extra(extra: str, purpose: str) -> RobodataError:
    return RobodataError(
        f"{purpose} needs the '{extra}' extra. Install it with `pip install \".[{extra}]\"` in a clone of the "
        f'project, or with `pip install "robodata-pipelines[{extra}] @ git+URL"`.'
    )


@contextmanager
def storage_faults() -> Iterator[None]:
    """Gives a failing disk the same kind of error as any other fault that a user can put right."""
    try:
        yield
    except OSError as error:
        where = f" at {error.filename}" if error.filename else ""
        raise StorageError(
            f"The storage failed{where}: {error.strerror or error}. Nothing published was harmed. Check its space, "
            "permissions and mount, then run again: finished episodes are kept."
        ) from error


@contextmanager
def introduced(words: str) -> Iterator[None]:
    """Puts in front of an error what it is about."""
    try:
        yield
    except RobodataError as error:
        error.args = (f"{words}: {error}",)
        raise
