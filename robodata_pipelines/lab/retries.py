"""Whether work that is due starts now, given how the last attempts ended. A pure function."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import takewhile

from robodata_pipelines.errors import counted

FIRST_PAUSE, LONGEST_PAUSE = 15, 600
"""In seconds. The first retry starts at once, and the pause doubles from the second on."""


class Outcome(StrEnum):
    """How an attempt ended. A failure of unknown cause, such as a killed process, counts as passing."""

    SUCCESS = "success"
    INPUT = "input"
    PASSING = "passing"
    TERMINATED = "terminated"


@dataclass(frozen=True)
class InputState:
    """What was seen of a dataset when a run was asked for: the `input` and `quiet` of its staleness."""

    input: str
    quiet: str = ""
    is_unreadable: bool = False
    """Whether the dataset could not be looked at, because its storage failed or took too long."""


@dataclass(frozen=True)
class Attempt:
    """A finished run. `seen` is None if a person started it."""

    outcome: Outcome
    seen: InputState | None
    ended: float


def held_back(
    attempts: Sequence[Attempt],
    seen: InputState,
    now: float,
    max_failures: int,
    is_nightly: bool,
    is_repeat: bool = False,
) -> str:
    """Why no run starts now, or an empty text. `attempts` are newest first.

    `is_repeat` says that the work is due although the last run may have succeeded on this very input.
    """
    last = attempts[0] if attempts else None
    is_stopped = last and last.outcome == Outcome.TERMINATED and not is_nightly
    if is_stopped and last and last.seen and (last.seen.input == seen.input or seen.is_unreadable):
        return "was terminated, and waits for the nightly run, or for its recordings or settings to change"
    # A failed run by hand says nothing of the settings files, since it may have had options of its own.
    counting = [attempt for attempt in attempts if attempt.seen or attempt.outcome == Outcome.SUCCESS]
    alike = takewhile(lambda attempt: attempt.seen == seen and attempt.outcome != Outcome.SUCCESS, counting)
    faults = [attempt.outcome == Outcome.INPUT for attempt in alike]
    if faults[:1] == [True] and sum(faults) >= max_failures:
        return f"is parked after {counted(max_failures, 'failure')}, until its recordings or settings change"
    pause = 0 if is_nightly else _after_faults(counting, seen) or _after_successes(counting, seen) * is_repeat
    left = counting[0].ended + pause - now if pause else 0
    return f"is tried again in {left:.0f} s" if left > 0 else ""


def _after_faults(attempts: Sequence[Attempt], seen: InputState) -> float:
    """A store that answers again is tried at once."""

    def is_alike(attempt: Attempt) -> bool:
        then = attempt.seen
        return attempt.outcome == Outcome.PASSING and then is not None and then.is_unreadable == seen.is_unreadable

    count = len(list(takewhile(is_alike, attempts)))
    return min(FIRST_PAUSE * 2.0 ** (count - 2), LONGEST_PAUSE) if count > 1 else 0


def _after_successes(attempts: Sequence[Attempt], seen: InputState) -> float:
    """A file that hangs every reader costs ever fewer runs. A slow folder has to be listed all the same."""
    count = len(list(takewhile(lambda run: run.seen == seen and run.outcome == Outcome.SUCCESS, attempts)))
    return 0 if not count else LONGEST_PAUSE if seen.is_unreadable else FIRST_PAUSE * 4.0**count
