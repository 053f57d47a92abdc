"""What a task is, and how tasks run in this process. Tasks take paths, never frames."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar, cast

from robodata_pipelines.errors import BadEpisodeError, PassingError
from robodata_pipelines.progress import Meter
from robodata_pipelines.remarks import INTERRUPTED
from robodata_pipelines.storage.fetched import keeping_fetched
from robodata_pipelines.storage.location import LocalLocation, Location, retry_seconds, seconds_from

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)
_held = threading.local()
given_read_seconds = ContextVar[float]("read_seconds")
"""On a cluster, the environment of the build counts, and not the worker's."""


class Task(Protocol[Result_co]):
    """A piece of work that can be pickled and sent to another process."""

    @property
    def subject(self) -> str:
        """What it works on, for when its worker dies."""

    def __call__(self) -> Result_co: ...


@dataclass(frozen=True)
class Failure:
    """A task's answer when its episode cannot be used. `key` names the array, if the fault is in just that one."""

    reason: str
    key: str = ""
    kind: str = "failed"
    """Of the remark that sets the episode aside."""


class SourceTask(Task[Result | Failure]):
    """A task that opens recordings. A damaged one can hang or crash a C library, and then costs only this task."""

    @property
    @abstractmethod
    def seconds(self) -> float:
        """Its `extra_seconds`, which is added to the time that every such task gets."""

    @abstractmethod
    def run(self) -> Result: ...

    def __call__(self) -> Result | Failure:
        try:
            return self.run()
        except BadEpisodeError as error:
            return Failure(str(error), error.key)
        except MemoryError:
            close_cached_handles()
            reason = "reading it takes more memory than there is. If it is not damaged, use fewer workers"
            return Failure(reason, kind=INTERRUPTED)


def extra_seconds(size: int, place: Location) -> float:
    """A second for each megabyte that a task works through, and time for a server to come back."""
    return size / 1e6 + (0 if isinstance(place, LocalLocation) else 5 * retry_seconds())


def read_seconds() -> float:
    return given_read_seconds.get(seconds_from("ROBODATA_READ_SECONDS", 30))


def time_limit(task: Task[Any]) -> float:
    """In seconds; 0 for none."""
    if not isinstance(task, SourceTask):
        return 0
    return read_seconds() + min(task.seconds, 1e6)


def lost_worker(task: Task[Any], was_late: bool = False) -> Any:
    """The answer of a task whose worker has run out of time, or has died on it more than once."""
    if was_late:
        cause = f"reading it took over {time_limit(task):.0f} s, as a damaged file can. Copy or record it again."
        return Failure(f"{cause} If the storage is just slow, raise ROBODATA_READ_SECONDS", kind=INTERRUPTED)
    if isinstance(task, SourceTask):
        cause = "the process that read it crashed, and did so again. If the file is damaged, copy or record it again."
        return Failure(f"{cause} If memory ran out, use fewer workers", kind=INTERRUPTED)
    raise PassingError(
        f"A worker died while it worked on {task.subject}: a codec crashed, or it was killed, perhaps for lack of "
        "memory. Finished episodes are kept, so run again with fewer workers."
    )


def cached_handle(slot: str, key: object, factory: Callable[[], Result]) -> Result:
    """Something with a `close` that stays open from one task to the next, such as a file and its last chunk."""
    slots: dict[str, tuple[object, Any]] = _held.__dict__
    if slot in slots and slots[slot][0] != key:
        slots.pop(slot)[1].close()
    if slot not in slots:
        slots[slot] = key, factory()
    return cast(Result, slots[slot][1])


def close_cached_handles() -> None:
    while _held.__dict__:
        _held.__dict__.popitem()[1][1].close()


class Workers(AbstractContextManager["Workers"]):
    """Does all work in this process. Subclasses spread it."""

    count = 1
    is_remote = False

    @cached_property
    def _claims(self) -> ExitStack:
        return ExitStack()

    def __enter__(self) -> Self:
        self._claims.enter_context(keeping_fetched())
        return self

    def __exit__(self, *_: object) -> None:
        close_cached_handles()
        self._claims.close()

    def check_access(self, *locations: Location) -> None:
        """Refuses to go on if a worker cannot see these."""

    def map(self, tasks: Sequence[Task[Result]], meter: Meter | None = None, light: bool = False) -> list[Result]:
        """The results, in order. `light` says that the work is not worth starting a process for."""
        results: dict[int, Result] = {}
        inline = not tasks or (light and not isinstance(tasks[0], SourceTask) and not self._is_ready())
        for number, result in Workers._run(self, tasks) if inline else self._run(tasks):
            results[number] = result
            if meter:
                meter.finish(number)
        return [results[number] for number in range(len(tasks))]

    def _is_ready(self) -> bool:
        return True

    def _run(self, tasks: Sequence[Task[Result]]) -> Iterator[tuple[int, Result]]:
        return ((number, task()) for number, task in enumerate(tasks))
