"""Runs the server until it is stopped."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.lab.config import CONFIG_FILE, LabConfig, config_path
from robodata_pipelines.lab.listening import address, listen
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.review.app import application
from robodata_pipelines.review.board import Subject
from robodata_pipelines.review.shelf import Shelf, in_lab
from robodata_pipelines.storage.places import locate


def shelf_for(
    dataset: str | None, source: str | None, options: Mapping[str, Any] | None, progress: OnProgress
) -> Shelf:
    """One dataset is read now, so that its faults end the command and its table is there at once."""
    if dataset is None:
        if source or not config_path().is_file():
            raise RobodataError(f"Give a dataset, or run this without --source in a folder with a {CONFIG_FILE}.")
        return Shelf(partial(in_lab, LabConfig.load().file))
    place = locate(dataset, options)
    known = in_lab(config_path()).values() if config_path().is_file() and not source else ()
    subject = next((one for one in known if one.place == place), None)
    subject = subject or Subject(place, locate(source, options) if source else None, options)
    shelf = Shelf(lambda: {place.name: subject})
    with shelf.open(place.name, progress) as board:
        board.refresh()
    return shelf


def serve(shelf: Shelf, host: str, port: int | None, announce: Callable[[str], None], parent: int | None) -> None:
    """With a `parent`, it ends when that process does."""
    config = uvicorn.Config(
        application(shelf, host), log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=2
    )
    server = uvicorn.Server(config)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        server.should_exit = True

    with listen(host, port, "--port", usual=3001) as socket, suppress(KeyboardInterrupt):
        announce(address(host, socket.getsockname()[1]))
        if parent:
            threading.Thread(target=watch, daemon=True).start()
        server.run([socket])
