"""Keeps the start of robodata's own processes short. It loads no library, so that it can come before all."""

import gc
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
"""The environment of a worker, since there is one for each core."""


_is_command = False


def start_command() -> None:
    """For the process of the `robodata` command, before it loads any library."""
    global _is_command
    _is_command = True
    skip_pandas()
    os.environ.update(ONE_THREAD)
    # Arrow's own allocator holds on to tens of megabytes that a large append has long freed.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # pydantic would search every installed package for them.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")


def may_fork() -> bool:
    """Another's program may hold anything, and on macOS even the system's libraries do not survive a fork."""
    return _is_command and sys.platform == "linux" and threading.active_count() == 1


def skip_pandas() -> None:
    """pyarrow imports pandas wherever it is installed, at 0.2 s and 40 MB, to no use."""
    sys.meta_path.insert(0, NoPandas())


@contextmanager
def without_collections() -> Iterator[None]:
    """For making many objects that all stay. The cycle collector would spend a seventh of the time on them."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


@without_collections()
def preload(*modules: str) -> None:
    for module in modules:
        importlib.import_module(module)


class NoPandas:
    """An import hook that makes pandas look uninstalled."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("robodata's own processes do without pandas", name=name)
