"""Runs tasks on a Dask cluster."""

import importlib
import importlib.util
import multiprocessing
import socket
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from robodata_pipelines.deferred import distributed
from robodata_pipelines.errors import PassingError, missing_extra, some
from robodata_pipelines.release import release
from robodata_pipelines.startup import NoPandas
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.local import LocalWorkers
from robodata_pipelines.workers.tasks import Result, Task, Workers, given_read_seconds, read_seconds, time_limit

_CONNECT_SECONDS = 8
_NO_WORKER_SECONDS = 120
_STALL_SECONDS = 1800
"""How long other builds may keep a shared cluster from finishing any task of this one."""
_BATCH = 16
"""Neighbouring episodes share open files, and the scheduler spends milliseconds on each thing that it hands out."""
_thread = threading.local()


class ClusterWorkers(Workers):
    """The workers of a Dask cluster that somebody else has started. Each runs its tasks in a process of its own."""

    is_remote = True

    def __init__(self, address: str) -> None:
        # Dask looks for pandas.
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, NoPandas)]
        if importlib.util.find_spec("distributed") is None:
            raise missing_extra("dask", "A `scheduler`")
        self._address, self._session = address, uuid.uuid4().hex
        self._needed: tuple[Location, ...] = ()
        with ExitStack() as opened:
            try:
                with warnings.catch_warnings(action="ignore", category=distributed.versions.VersionMismatchWarning):
                    self._client: Any = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError) as error:
                raise PassingError(
                    f"Cannot reach the Dask scheduler at {address} ({error}). Check that it runs, and that the address "
                    "has the form tcp://HOST:PORT."
                ) from None
            opened.callback(self._client.close)
            self._check_workers()
            self._opened = opened.pop_all()

    def __exit__(self, *_: object) -> None:
        self._opened.close()
        super().__exit__()

    def _check_workers(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except TimeoutError:
            raise PassingError(f"The Dask cluster at {self._address} has no workers. Start some.") from None
        self.count = sum(self._client.nthreads().values())
        for worker, installed in self._client.run(release, on_error="return").items():
            if installed != release():
                version = "none that loads" if isinstance(installed, Exception) else installed
                raise _other_release(f"The Dask worker {worker}", version)

    def check_access(self, *locations: Location) -> None:
        self._needed += locations
        for location in locations:
            for worker, seen in self._client.run(location.exists, on_error="return").items():
                if seen is not True:
                    raise _cannot_see(worker, f"{location} ({seen})" if seen else location)

    def _run(self, tasks: Sequence[Task[Result]]) -> Iterator[tuple[int, Result]]:
        executor = self._client.get_executor(pure=False)
        check, seconds = _Check(release(), self._needed, self._session), read_seconds()
        pending, running = range(len(tasks)), dict[Future[list[Result]], range]()
        alive = moved = time.monotonic()
        while True:
            # A few at a time, so that the builds that share a cluster take turns.
            while pending and len(running) < 2 * self.count:
                size = max(1, min(_BATCH, len(pending) // (4 * self.count)))
                batch, pending = pending[:size], pending[size:]
                running[executor.submit(_run_in_process, check, [tasks[number] for number in batch], seconds)] = batch
            if not running:
                return
            done = wait(running, timeout=2, return_when=FIRST_COMPLETED).done
            if done or self._has_workers():
                alive = time.monotonic()
            elif time.monotonic() - alive > _NO_WORKER_SECONDS:
                raise self._lost("has no worker left that is not gone, or paused for lack of memory")
            moved = time.monotonic() if done else moved
            if (still := time.monotonic() - moved - _STALL_SECONDS) > 0 and all(
                still > sum(time_limit(tasks[number]) for number in batch) for batch in running.values()
            ):
                stuck = some((tasks[batch[0]].subject for batch in running.values()), 3)
                raise self._lost(f"has stalled on {stuck}. Restart its workers")
            for future in done:
                batch = running.pop(future)
                try:
                    yield from zip(batch, future.result(), strict=True)
                except distributed.KilledWorker:
                    raise self._lost(f"has lost several workers in a row, at {tasks[batch[0]].subject}") from None
                except CancelledError:
                    raise self._lost("dropped the work") from None
                except ImportError as error:
                    raise _other_release("The Dask scheduler or a worker", f"none that loads: {error}") from None

    def _has_workers(self) -> bool:
        try:
            self._client.nthreads()  # Unlike the next call, it fails when the scheduler is gone.
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
            threads = sum(worker["nthreads"] for worker in workers if worker["status"] == "running")
        except (OSError, RuntimeError, AttributeError):
            raise self._lost("no longer answers") from None
        self.count = threads or self.count
        return bool(threads)

    def _lost(self, what: str) -> PassingError:
        return PassingError(f"The Dask cluster at {self._address} {what}. Finished episodes are kept: run again.")


def _other_release(who: str, version: str) -> PassingError:
    return PassingError(
        f"{who} has another version of robodata-pipelines ({version}) than this machine ({release()}). Install the "
        "same one on the scheduler and every worker, and restart them."
    )


def _cannot_see(worker: str, what: object) -> PassingError:
    return PassingError(
        f"The Dask worker {worker} cannot see {what}. Mount the storage at the same path on every worker, or give "
        "them the bucket's credentials."
    )


@dataclass(frozen=True)
class _Check:
    """A worker may have joined after the first checks. A missing mount would then look like missing recordings."""

    release: str
    needed: tuple[Location, ...]
    session: str
    subject = "its first checks"

    def __call__(self) -> None:
        _check_once(self)


@lru_cache(64)
def _check_once(check: _Check) -> None:
    if release() != check.release:
        raise PassingError(
            f"A Dask worker has robodata-pipelines {release()}, not {check.release}. Install the same version."
        )
    for location in check.needed:
        if not location.exists():
            raise _cannot_see(f"on {socket.gethostname()}", location)


def _run_in_process(check: _Check, tasks: list[Task[Any]], seconds: float) -> list[Any]:
    """In a thread of a Dask worker. A recording that hangs or crashes costs only the thread's process, as locally."""
    if not hasattr(_thread, "workers"):
        # Dask's nanny makes its worker a daemon, which may start no process. Ours ends with its parent anyway.
        multiprocessing.current_process().daemon = False
        _thread.workers = LocalWorkers(1)
    given_read_seconds.set(seconds)
    results: list[Any] = _thread.workers.map([check, *tasks])
    return results[1:]
