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
class Sight:
    """What was seen of a dataset when a run was asked for: the `input` and `quiet` of its verdict."""

    input: str
    quiet: str = ""
    is_blind: bool = False
    """Whether the dataset could not be looked at, because its storage failed or took too long."""


@dataclass(frozen=True)
class Attempt:
    """A finished run. `sight` is None if a person started it."""

    outcome: Outcome
    sight: Sight | None
    ended: float


def held_back(
    attempts: Sequence[Attempt], sight: Sight, now: float, max_failures: int, is_nightly: bool, is_repeat: bool = False
) -> str:
    """Why no run starts now, or an empty text. `attempts` are newest first.

    `is_repeat` says that the work is due although the last run may have succeeded on this very input.
    """
    last = attempts[0] if attempts else None
    is_stopped = last and last.outcome == Outcome.TERMINATED and not is_nightly
    if is_stopped and last and last.sight and (last.sight.input == sight.input or sight.is_blind):
        return "was terminated, and waits for the nightly run, or for its recordings or settings to change"
    # A failed run by hand says nothing of the settings files, since it may have had options of its own.
    counting = [one for one in attempts if one.sight or one.outcome == Outcome.SUCCESS]
    failed = list(takewhile(lambda one: one.sight == sight and one.outcome != Outcome.SUCCESS, counting))
    faults = [one.outcome == Outcome.INPUT for one in failed]
    if faults[:1] == [True] and sum(faults) >= max_failures:
        return f"is parked after {counted(max_failures, 'failure')}, until its recordings or settings change"
    pause = 0 if is_nightly else _after_faults(counting, sight) or _after_successes(counting, sight) * is_repeat
    left = counting[0].ended + pause - now if pause else 0
    return f"is tried again in {left:.0f} s" if left > 0 else ""


def _after_faults(attempts: Sequence[Attempt], sight: Sight) -> float:
    """A store that answers again is tried at once."""

    def is_alike(one: Attempt) -> bool:
        return one.outcome == Outcome.PASSING and one.sight is not None and one.sight.is_blind == sight.is_blind

    count = len(list(takewhile(is_alike, attempts)))
    return min(FIRST_PAUSE * 2.0 ** (count - 2), LONGEST_PAUSE) if count > 1 else 0


def _after_successes(attempts: Sequence[Attempt], sight: Sight) -> float:
    """A file that hangs every reader costs ever fewer runs. A slow folder has to be listed all the same."""
    count = len(list(takewhile(lambda one: one.sight == sight and one.outcome == Outcome.SUCCESS, attempts)))
    return 0 if not count else LONGEST_PAUSE if sight.is_blind else FIRST_PAUSE * 4.0**count
