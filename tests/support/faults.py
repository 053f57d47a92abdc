"""Runs a conversion that is killed, or finds the disk full, at its nth change to the file system.

    python -m tests.support.faults kill|full exchange|renames SOURCE DESTINATION

A SOURCE of the form A+B is merged.
It forks for each n that it reads from stdin, and answers with the exit status, so that imports are paid once.
"""

import errno
import itertools
import os
import shutil
import subprocess
import sys

import av  # noqa: F401
import cv2  # noqa: F401
import h5py  # noqa: F401

from robodata_pipelines import RobodataError, convert, merge
from robodata_pipelines.startup import preload
from robodata_pipelines.storage import disk_store

CHANGES = {"os.rename", "os.link", "os.mkdir", "os.remove", "os.rmdir", "os.chmod", "swap"}


def build(fault, point, source, destination):
    remaining = point

    def count(event, arguments):
        nonlocal remaining
        writes = event == "open" and "swap" in CHANGES and isinstance(arguments[1], str) and "w" in arguments[1]
        # Most such calls find the folder there already, or the temporary file gone, and change nothing.
        if (
            event in ("os.mkdir", "os.remove")
            and os.path.isabs(arguments[0])
            and os.path.exists(arguments[0]) == (event == "os.mkdir")
        ):
            return
        if (event in CHANGES or writes) and not (fault == "full" and event in ("os.remove", "os.rmdir")):
            remaining -= 1
            if remaining < 0 and fault == "kill":
                os.kill(os.getpid(), 9)
            if remaining < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(count)
    try:
        if "+" in source:
            merge(source.split("+"), destination, {"keep_versions": 2, "fps": 30}, holdout=0.5, workers=0)
        else:
            convert(source, destination, {"keep_versions": 2}, fps=30, workers=0)
    except RobodataError as error:
        return 1 if "No space left" in str(error) else 2
    return 0


def with_faults(fault, swap, source, destination, home, step=1):
    """For each point in turn: restores `home`, runs a build that meets the fault there, and yields."""
    saved = shutil.copytree(home, home.with_name("saved"))
    script = [sys.executable, "-m", __name__, fault, swap, source, destination]
    with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as builds:
        for point in itertools.count(0, step):
            shutil.rmtree(home)
            shutil.copytree(saved, home)
            print(point, file=builds.stdin)
            status = int(builds.stdout.readline())
            assert status in (0, -9 if fault == "kill" else 1)
            yield point
            if status == 0:
                break
    assert point >= 15


if __name__ == "__main__":
    fault, swap, source, destination = sys.argv[1:]
    exchange = disk_store.exchange
    # The other steps are the same as with an exchange.
    CHANGES = {"os.rename"} if swap == "renames" else CHANGES

    def audited_exchange(*paths):
        sys.audit("swap")
        return swap == "exchange" and exchange(*paths)

    disk_store.exchange = audited_exchange
    preload("av", "cv2", "h5py", "pandas")
    for line in sys.stdin:
        if not (child := os.fork()):
            status = 3
            try:
                status = build(fault, int(line), source, destination)
            finally:
                os._exit(status)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
