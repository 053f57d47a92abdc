"""What a task is, and how tasks run in this process. Tasks take paths, never frames."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Self, TypeVar

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.progress import Meter
from robodata_pipelines.storage.location import Location

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)
_held = threading.local()


class Task(Protocol[Result_co]):
    """A piece of work that can be pickled and sent to another process."""

    @property
    def subject(self) -> str:
        """What it works on, for when its worker dies."""

    def __call__(self) -> Result_co: ...


def resident(slot: str, key: object, factory: Callable[[], Result]) -> Result:
    """Something with a `close` that stays open from one task to the next, such as a file and its last chunk."""
    slots: dict[str, tuple[object, Any]] = _held.__dict__
    if slot in slots and slots[slot][0] != key:
        slots.pop(slot)[1].close()
    if slot not in slots:
        slots[slot] = key, factory()
    held: Result = slots[slot][1]
    return held


def release_residents() -> None:
    while _held.__dict__:
        _held.__dict__.popitem()[1][1].close()


def worker_died(subject: str) -> RobodataError:
    return RobodataError(
        f"A worker died while it worked on {subject}: a codec crashed, or it was killed, perhaps for lack of memory. "
        "Finished episodes are kept, so run again. If it dies there again, use fewer workers or `exclude` the episode."
    )


class Workers:
    """Does all work in this process. Subclasses spread it."""

    count = 1
    is_remote = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        release_residents()

    def check_access(self, *locations: Location) -> None:
        """Refuses to go on if a worker cannot see these."""

    def map(self, tasks: Sequence[Task[Result]], meter: Meter | None = None, light: bool = False) -> list[Result]:
        """The results, in order. `light` says that the work is not worth starting a process for."""
        results: dict[int, Result] = {}
        inline = not tasks or (light and not self._is_ready())
        for number, result in Workers._run(self, tasks) if inline else self._run(tasks):
            results[number] = result
            if meter:
                meter.finish(number)
        return [results[number] for number in range(len(tasks))]

    def _is_ready(self) -> bool:
        return True

    def _run(self, tasks: Sequence[Task[Result]]) -> Iterator[tuple[int, Result]]:
        return ((number, task()) for number, task in enumerate(tasks))
