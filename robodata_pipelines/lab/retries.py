"""Whether work that is due starts now, given how the last attempts ended. A pure function."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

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
    """Whether the dataset could not be looked at, because that failed or took too long."""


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
    if last and last.outcome == Outcome.TERMINATED and last.sight and not is_nightly:
        is_same = last.sight.input == sight.input or sight.is_blind
        if is_same:
            return "was terminated, and waits for a change or the nightly tick"
    # A failed run by hand says nothing of the settings files, since it may have had options of its own.
    counting = [one for one in attempts if one.sight or one.outcome == Outcome.SUCCESS]
    same = list(itertools.takewhile(lambda one: one.sight == sight and one.outcome != Outcome.SUCCESS, counting))
    if same and same[0].outcome == Outcome.INPUT and sum(one.outcome == Outcome.INPUT for one in same) >= max_failures:
        return f"is parked after {counted(max_failures, 'failure')}, until its recordings or settings change"
    if is_nightly or not counting:
        return ""

    def is_alike(one: Attempt) -> bool:
        """A store that answers again is tried at once."""
        return one.outcome == Outcome.PASSING and one.sight is not None and one.sight.is_blind == sight.is_blind

    failures = len(list(itertools.takewhile(is_alike, counting)))
    pause = min(FIRST_PAUSE * 2 ** (failures - 2), LONGEST_PAUSE) if failures > 1 else 0
    if repeats := is_repeat and len(list(itertools.takewhile(lambda one: one.sight == sight, counting))):
        # A file that hangs every reader costs ever fewer runs. A slow folder has to be listed all the same.
        pause = pause if failures else LONGEST_PAUSE if sight.is_blind else FIRST_PAUSE * 4**repeats
    left = counting[0].ended + pause - now
    return f"is tried again in {left:.0f} s" if pause and left > 0 else ""
