"""Runs tasks in local processes, which share the machine's cores with other builds."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait

from robodata_pipelines.deferred import loky
from robodata_pipelines.workers.process import BATCH_SECONDS, WorkerProcess
from robodata_pipelines.workers.tasks import Result, Task, Workers, lost_worker, time_limit

_FOR_BUILDS = ("robodata_pipelines.writers.packing", "robodata_pipelines.sources.mapped", "av", "cv2")
_MOST_FORKS = 16
"""Each takes milliseconds, which a small job on a large machine would notice."""


class LocalWorkers(Workers):
    """Each process has a queue of its own, which gives it neighbouring episodes and tells whose worker died."""

    def __init__(self, count: int | None, modules: Sequence[str] = _FOR_BUILDS) -> None:
        """Each worker loads `modules` as it starts."""
        self._modules, self.count = modules, count or loky.cpu_count()
        # Without a set number, all builds on this machine share its cores.
        self._cores = 0 if count else self.count
        self._processes: dict[int, WorkerProcess] = {}

    def __exit__(self, *_: object) -> None:
        while self._processes:
            self._processes.popitem()[1].end()
        super().__exit__()

    def warm_up(self, count: int = 2) -> None:
        """A later stage will want a second worker, and would otherwise wait for it to start."""
        for number in {*range(min(self.count, count))} - self._processes.keys():
            self._processes[number] = WorkerProcess(self._modules, self._cores, is_fork=False)

    def fork(self) -> None:
        """Only for a process that has no threads, locks or open recordings yet, since a fork would inherit them."""
        for number in range(min(self.count, _MOST_FORKS)):
            self._processes[number] = WorkerProcess((), self._cores, is_fork=True)

    def _is_ready(self) -> bool:
        return bool(self._processes)

    def _run(self, tasks: Sequence[Task[Result]]) -> Iterator[tuple[int, Result]]:
        count = min(self.count, len(tasks))
        self.warm_up(max(count, 2))
        queues = [deque(range(len(tasks) * n // count, len(tasks) * (n + 1) // count)) for n in range(count)]
        running: dict[int, tuple[list[int], float]] = {}
        sizes, alone, repeated = [1] * count, set[int](), set[int]()

        def start(worker: int) -> None:
            queue = queues[worker]
            if not queue:
                longest = max(queues, key=len)
                queue.extendleft(longest.pop() for _ in range((len(longest) + 1) // 2))
            if queue:
                size = 1 if queue[0] in alone else max(1, min(sizes[worker], len(queue) // 4))
                numbers = [queue.popleft() for _ in range(size)]
                if worker not in self._processes:
                    self._processes[worker] = WorkerProcess(self._modules, self._cores, is_fork=False)
                running[worker] = numbers, time.monotonic()
                self._processes[worker].send([(tasks[number], time_limit(tasks[number])) for number in numbers])

        def start_idle() -> None:
            # Workers with tasks of their own go first, so that no other takes those away.
            for worker in sorted({*range(count)} - running.keys(), key=lambda worker: not queues[worker]):
                start(worker)

        def finish(worker: int) -> list[tuple[int, Result]]:
            results = self._processes[worker].receive()
            numbers, started = running.pop(worker)
            if results is not None:
                queues[worker].extendleft(reversed(numbers[len(results) :]))
                fitting = BATCH_SECONDS * len(results) / max(time.monotonic() - started, 1e-3)
                sizes[worker] = min(int(fitting), 2 * len(results))
                return list(zip(numbers, results, strict=False))
            was_late = self._processes.pop(worker).end()
            if len(numbers) == 1 and (was_late or numbers[0] in repeated):
                return [(numbers[0], lost_worker(tasks[numbers[0]], was_late))]
            # Only a task that runs alone can be blamed. And an earlier file may have corrupted the worker's memory, so
            # a fresh one gets a try.
            repeated.update(numbers if len(numbers) == 1 else ())
            alone.update(numbers)
            queues[worker].extendleft(reversed(numbers))
            return []

        try:
            start_idle()
            while running:
                connections = {self._processes[worker].connection: worker for worker in running}
                ready = wait(list(connections))
                done = [pair for each, worker in connections.items() if each in ready for pair in finish(worker)]
                start_idle()
                yield from done
        finally:
            # Their answers would be taken for those of later tasks.
            for worker in running.keys() & self._processes.keys():
                self._processes.pop(worker).end()
