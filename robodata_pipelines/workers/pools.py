"""Opens the workers of a build: in this process, in local ones, or on a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.startup import may_fork
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.cluster import ClusterWorkers
from robodata_pipelines.workers.local import LocalWorkers
from robodata_pipelines.workers.tasks import Workers

_prestarted: list[LocalWorkers] = []


def open_workers(count: int | None, scheduler: str | None, *sources: Location) -> Workers:
    """No other process can see a source that lies in this one's memory."""
    count = 0 if any(str(source).startswith("memory://") for source in sources) else count
    if count is not None and count < 0:
        raise RobodataError(f"`workers` must be 0 (this process) or more, not {count}.")
    if scheduler:
        return ClusterWorkers(scheduler)
    return Workers() if count == 0 else _prestarted.pop() if _prestarted else LocalWorkers(count)


@contextmanager
def prestarted(count: int | None) -> Iterator[None]:
    """For whoever is about to ask for these workers. They start before it has opened or locked anything."""
    workers = LocalWorkers(count)
    with workers:
        if may_fork():
            workers.fork()
        else:
            workers.warm_up()
        _prestarted.append(workers)
        try:
            yield
        finally:
            _prestarted.clear()
