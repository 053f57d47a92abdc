"""How far a piece of work has come, for the terminal and for Dagster's log."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Progress:
    """How far one stage of an operation has come. `total` is 0 for a stage whose steps are not counted."""

    stage: str
    done: int = 0
    total: int = 0
    reused: int = 0
    seconds_left: float | None = None

    @property
    def time_left(self) -> str:
        return f"{timedelta(seconds=round(self.seconds_left))} left" if self.seconds_left else ""

    def __str__(self) -> str:
        details = [f"{self.done}/{self.total}", f"{self.reused} reused" * bool(self.reused), self.time_left]
        return f"{self.stage}: {', '.join(filter(None, details))}" if self.total else self.stage


OnProgress = Callable[[Progress], None]


def throttled(write: Callable[[str], object], seconds: float) -> OnProgress:
    """Writes a line when a stage starts, every few seconds, and when it ends."""
    last = 0.0

    def report(progress: Progress) -> None:
        nonlocal last
        if progress.done in (0, progress.total) or time.monotonic() - last >= seconds:
            last = time.monotonic()
            write(str(progress))

    return report


class Meter:
    """Counts one stage's steps, and estimates the time left from the work in each.

    Steps with the same name in `items` count as one, which is done when all of them are.
    """

    def __init__(
        self, report: OnProgress | None, stage: str, work: list[int], reused: int = 0, items: Sequence[object] = ()
    ) -> None:
        self._report, self._stage, self._work, self._reused = report, stage, work, reused
        self._items = items or range(len(work))
        self._open = Counter(self._items)
        self._total, self._finished, self._done = sum(work), 0, 0
        self._started = time.monotonic()
        if report and work:
            report(Progress(stage, 0, len(self._open), reused))

    def finish(self, step: int) -> None:
        self._open[self._items[step]] -= 1
        self._done += not self._open[self._items[step]]
        self._finished += self._work[step]
        left = (time.monotonic() - self._started) * (self._total - self._finished) / max(self._finished, 1)
        if self._report and not self._open[self._items[step]]:
            self._report(Progress(self._stage, self._done, len(self._open), self._reused, left))
