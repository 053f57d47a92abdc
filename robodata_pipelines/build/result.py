"""What the operations report, while they run and when they end."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

from robodata_pipelines.errors import RobodataError, StorageError
from robodata_pipelines.recordings.model import Rejection


@dataclass(frozen=True)
class Progress:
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
    """Writes a line when a stage starts and then every few seconds, and when the encoding ends."""
    last = 0.0

    def report(progress: Progress) -> None:
        nonlocal last
        is_encoded = progress.done == progress.total and progress.stage.startswith("Encoding")
        if not progress.done or is_encoded or time.monotonic() - last >= seconds:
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


@dataclass(frozen=True)
class Move:
    """An episode whose index changed. `new` is None if it was removed."""

    source: str
    old: int
    new: int | None


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    """Of `convert` and `crop`."""

    status: Literal["written", "skipped"]
    path: str
    repo_id: str
    version: str = ""
    """Changes when frames, rows or tasks do, and not when only statistics do. Empty if nothing is published."""
    episodes: int = 0
    frames: int = 0
    converted: int = 0
    converted_frames: int = 0
    reused: int = 0
    fps: float = 0
    size_bytes: int = 0
    seconds: float = 0
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    rejected: list[Rejection] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    moved: list[Move] = field(default_factory=list)
    boxes: dict[str, tuple[int, int, int, int]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    train_command: str | None = None


@dataclass(frozen=True, kw_only=True)
class StatsResult:
    status: Literal["written", "skipped", "computed"]
    path: str
    stats_path: str
    episodes: int
    frames: int
    features: dict[str, dict[str, Any]]
    """Each feature's statistics, as stats.json has them."""
    recomputed: list[str] = field(default_factory=list)
    sampled: dict[str, int] = field(default_factory=dict)
    """The features whose quantiles come from a sample, and its rows."""
    not_finite: dict[str, int] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    path: str
    episodes: int
    frames: int
    checks: list[str]
    warnings: list[str]


class VerificationError(RobodataError):
    def __init__(self, message: str, problems: list[str] | None = None) -> None:
        super().__init__(message)
        self.problems = problems or []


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
