"""One local worker process: how it starts, and how it runs the batches that it is sent."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import filelock

from robodata_pipelines.deferred import loky
from robodata_pipelines.startup import ONE_THREAD, preload, skip_pandas
from robodata_pipelines.storage.location import private_temp_folder
from robodata_pipelines.workers.tasks import Task

BATCH_SECONDS = 0.2
"""Quick tasks go to a worker several at a time, since sending one and taking a core for it costs milliseconds."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
Batch = Sequence[tuple[Task[Any], float]]
"""Each task with its time limit."""


class WorkerProcess:
    """A fork has this process's imports for free. Otherwise it is loky's, which does not run the caller's script."""

    def __init__(self, modules: Sequence[str], cores: int, is_fork: bool) -> None:
        """It loads `modules` as it starts. With `cores`, it shares so many with the other builds on this machine."""
        context: Any = multiprocessing.get_context("fork") if is_fork else loky.backend.get_context("loky")
        self.connection, theirs = multiprocessing.Pipe()
        arguments, options = (theirs, os.getpid(), modules, cores), {} if is_fork else {"env": ONE_THREAD}
        self._process = context.Process(target=_serve, args=arguments, daemon=True, **options)
        with theirs:
            self._process.start()

    def send(self, batch: Batch) -> None:
        content = cloudpickle.dumps(batch)
        # If it has died, `receive` says so.
        with suppress(ConnectionError):
            self.connection.send_bytes(content)

    def receive(self) -> list[Any] | None:
        """The results of the batch's first tasks, or None if the process has died."""
        try:
            content = self.connection.recv_bytes()
        except (EOFError, OSError):
            return None
        answer: list[Any] | BaseException = cloudpickle.loads(content)
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def end(self) -> bool:
        """Whether it had ended at a task's time limit."""
        if self._process.is_alive():
            os.kill(self._process.pid, signal.SIGKILL)
        self._process.join()
        self.connection.close()
        return bool(self._process.exitcode == -signal.SIGALRM)


def _serve(connection: Connection, parent: int, modules: Sequence[str], cores: int) -> None:
    _set_up(parent)
    preload(*modules)
    with suppress(EOFError, ConnectionError):
        while True:
            content = connection.recv_bytes()
            try:
                answer = cloudpickle.dumps(_on_a_core(cloudpickle.loads(content), cores))
            except BaseException as error:
                error.add_note(f"In a worker:\n{traceback.format_exc()}")
                answer = cloudpickle.dumps(error)
            connection.send_bytes(answer)


def _set_up(parent: int) -> None:
    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    # A crash is reported as a sentence instead.
    faulthandler.disable()
    threading.Thread(target=follow_parent, daemon=True).start()
    skip_pandas()
    # A user's `function` may start processes of its own.
    multiprocessing.current_process().daemon = False
    # Blosc makes a lock. Only with this start method does it vanish with a killed worker, without a warning.
    multiprocessing.set_start_method("fork", force=True)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # Otherwise glibc hands each frame's buffers back to the kernel, and faults them in again for the next.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _on_a_core(batch: Batch, cores: int) -> list[Any]:
    """If the tasks prove slow, the rest are left undone, for any worker to take."""
    results = []
    with _take_core(cores) if cores else nullcontext():
        deadline = time.monotonic() + 5 * BATCH_SECONDS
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
