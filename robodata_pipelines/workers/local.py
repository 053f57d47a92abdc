"""Runs tasks in local processes, which share the machine's cores with other builds."""

import faulthandler
import gc
import importlib
import importlib.util
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, cast

import filelock

from robodata_pipelines.deferred import loky
from robodata_pipelines.storage.location import private_temp_folder
from robodata_pipelines.workers.tasks import Result, Task, Workers, lost_worker, time_limit

_FOR_BUILDS = ("robodata_pipelines.writers.packing", "robodata_pipelines.sources.mapped", "av", "cv2")
_BATCH_SECONDS = 0.2
"""Quick tasks go to a worker several at a time, since sending one and taking a core for it costs milliseconds."""
_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1") | {
    # Otherwise glibc hands each frame's buffers back to the kernel, and faults them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class LocalWorkers(Workers):
    """Each process has an executor of its own, which gives it neighbouring episodes and tells whose worker died.

    They come from loky because it does not run the caller's script again in each worker.
    """

    def __init__(self, count: int | None, modules: Sequence[str] = _FOR_BUILDS) -> None:
        """Each worker loads `modules` as it starts."""
        self._modules, self.count = modules, count or loky.cpu_count()
        # Without a set number, all builds on this machine share its cores.
        self._cores = 0 if count else self.count
        self._executors: dict[int, Any] = {}

    def __exit__(self, *_: object) -> None:
        while self._executors:
            self._executors.popitem()[1].shutdown(kill_workers=True)
        super().__exit__()

    def _executor(self, number: int) -> Executor:
        if number not in self._executors:
            self._executors[number] = loky.ProcessPoolExecutor(
                1, initializer=_start, initargs=(os.getpid(), self._modules), env=_ENVIRONMENT
            )
        return cast(Executor, self._executors[number])

    def warm_up(self) -> None:
        for number in {*range(min(self.count, 2))} - self._executors.keys():
            self._executor(number).submit(int)

    def _is_ready(self) -> bool:
        return bool(self._executors)

    def _run(self, tasks: Sequence[Task[Result]]) -> Iterator[tuple[int, Result]]:
        if not self._executors:
            # A later stage will want a second worker, and would otherwise wait for it to start.
            self.warm_up()
        count = min(self.count, len(tasks))
        queues = [deque(range(len(tasks) * n // count, len(tasks) * (n + 1) // count)) for n in range(count)]
        running: dict[Future[list[Result]], tuple[int, list[int], float]] = {}
        sizes, alone, repeated = [1] * count, set[int](), set[int]()

        def start(worker: int) -> None:
            queue = queues[worker]
            if not queue:
                longest = max(queues, key=len)
                queue.extendleft(longest.pop() for _ in range((len(longest) + 1) // 2))
            if queue:
                size = 1 if queue[0] in alone else max(1, min(sizes[worker], len(queue) // 4))
                numbers = [queue.popleft() for _ in range(size)]
                batch = [(tasks[number], time_limit(tasks[number])) for number in numbers]
                try:
                    future = self._executor(worker).submit(_on_a_core, batch, self._cores)
                except BrokenExecutor as error:
                    future = Future()
                    future.set_exception(error)
                running[future] = worker, numbers, time.monotonic()

        def start_idle() -> None:
            # Workers with tasks of their own go first, so that no other takes those away.
            idle = {*range(count)} - {worker for worker, _, _ in running.values()}
            for worker in sorted(idle, key=lambda worker: not queues[worker]):
                start(worker)

        # loky replaces a worker that has grown by 300 MB, as one holding a large chunk has, and warns of it.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning)
        start_idle()
        while running:
            for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                worker, numbers, started = running.pop(future)
                if not isinstance(error := future.exception(), BrokenExecutor):
                    results = future.result()
                    queues[worker].extendleft(reversed(numbers[len(results) :]))
                    del numbers[len(results) :]
                    fitting = _BATCH_SECONDS * len(numbers) / max(time.monotonic() - started, 1e-3)
                    sizes[worker] = min(int(fitting), 2 * len(numbers))
                else:
                    self._executors.pop(worker).shutdown(kill_workers=True)
                    # loky gives the signal only in its message.
                    was_late, task = signal.SIGALRM.name in str(error), tasks[numbers[0]]
                    if len(numbers) > 1 or not (was_late or numbers[0] in repeated):
                        # Only a task that runs alone can be blamed. And an earlier file may have corrupted the worker's
                        # memory, so a fresh one gets a try.
                        repeated.update(numbers if len(numbers) == 1 else ())
                        alone.update(numbers)
                        queues[worker].extendleft(reversed(numbers))
                        start_idle()
                        continue
                    results = [lost_worker(task, was_late)]
                start_idle()
                yield from zip(numbers, results, strict=True)


def skip_pandas() -> None:
    """For processes of our own. pyarrow imports pandas wherever it is installed, at 0.2 s and 40 MB, to no use."""
    sys.meta_path.insert(0, NoPandas())


def preload(*modules: str) -> None:
    """For processes of our own. The cycle collector would spend a seventh of the start on objects that all stay."""
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
        gc.freeze()
    finally:
        gc.enable()


class NoPandas:
    """An import hook that makes pandas look uninstalled."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("robodata's own processes do without pandas", name=name)


def _start(parent: int, modules: Sequence[str]) -> None:
    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    threading.Thread(target=follow_parent, daemon=True).start()
    skip_pandas()
    if hasattr(os, "fork"):
        # Blosc makes a lock. Only with this start method does it vanish with a killed worker, without a warning.
        multiprocessing.set_start_method("fork", force=True)
    preload(*modules)


def _on_a_core(batch: Sequence[tuple[Task[Result], float]], cores: int) -> list[Result]:
    """Each task comes with its time limit. If they prove slow, the rest are left undone, for any worker to take."""
    # loky turns it on after `_start`. A crash is reported as a sentence instead.
    faulthandler.disable()
    results = []
    with _take_core(cores) if cores else nullcontext():
        deadline = time.monotonic() + 5 * _BATCH_SECONDS
        try:
            for task, seconds in batch:
                # The alarm has no handler, so it ends the process even inside a C library.
                signal.setitimer(signal.ITIMER_REAL, seconds)
                results.append(task())
                if time.monotonic() > deadline:
                    break
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    return results


def _take_core(cores: int) -> AbstractContextManager[object]:
    """Waits for one of the machine's cores. The outer lock keeps a busy build from taking its core straight back."""
    folder = private_temp_folder()
    locks = [filelock.FileLock(folder / f"core-{number}.lock") for number in range(cores)]
    with filelock.FileLock(folder / "turnstile.lock").acquire(poll_interval=0.002):
        while True:
            for lock in locks:
                with suppress(filelock.Timeout):
                    return lock.acquire(timeout=0)
            time.sleep(0.01)
