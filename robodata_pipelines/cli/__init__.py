"""The `robodata` command: arguments in, results out."""

import os
import signal
import sys

from robodata_pipelines.cli import data, lab, versions  # noqa: F401 (each adds its commands)
from robodata_pipelines.cli.shared import app as app
from robodata_pipelines.startup import start_command


def main() -> None:
    start_command()
    # Dask logs a traceback for each lost connection, ahead of our own sentence on it.
    os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # So that workers are stopped and the stage is removed, as on Ctrl-C.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(prog_name="robodata")
