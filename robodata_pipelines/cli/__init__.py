"""The `robodata` command: arguments in, results out."""

import os
import signal
import sys

from robodata_pipelines.cli import data, lab, versions  # noqa: F401 (each adds its commands)
from robodata_pipelines.cli.shared import app as app
from robodata_pipelines.deferred import local_workers


def main() -> None:
    # Loading the workers' module would take a third of the time that the help needs.
    if sys.argv[1:] and sys.argv[-1] != "--help":
        local_workers.skip_pandas()
    # Dask logs a traceback for each lost connection, ahead of our own sentence on it.
    os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")
    # Arrow's own allocator holds on to tens of megabytes that a large append has long freed.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # So that workers are stopped and the stage is removed, as on Ctrl-C.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(prog_name="robodata")
