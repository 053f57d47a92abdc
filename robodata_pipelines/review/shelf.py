"""The datasets that a server offers: one, or all of a lab's."""

import gc
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.manifest.state import is_published
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.review.board import Board, Subject
from robodata_pipelines.storage.store import SAFE_NAME

_KINDS, _MOST_OPEN = ("lerobot", "merged", "cropped"), 4


def in_lab(file: Path) -> dict[str, Subject]:
    """By their paths from the output root."""
    lab, subjects = LabConfig.load(file), {}
    for kind in _KINDS:
        for key in sorted(filter(SAFE_NAME.fullmatch, (lab.output / kind).children())):
            place, crop = lab.output / kind / key, lab.output / "cropped" / key if kind == "lerobot" else None
            source = lab.raw / lab.entries[key] if kind != "merged" and key in lab.entries else None
            name = key.removesuffix("_val") if kind == "merged" and key not in lab.merges else key
            if is_published(place):
                subjects[f"{kind}/{key}"] = Subject(place, source, lab.settings.storage_options, crop, name)
    return subjects


def _exempt_from_collections() -> None:
    """A board lives long. Each search of a large one for cycles would stall the page for over half a second."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


class Shelf:
    """Keeps the boards that were asked for last, each at the version that is published now."""

    def __init__(self, subjects: Callable[[], dict[str, Subject]]) -> None:
        self.subjects = subjects
        self._boards: dict[str, Board] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    @contextmanager
    def open(self, key: str, progress: OnProgress | None = None) -> Iterator[Board]:
        """Nobody else uses the board meanwhile."""
        with storage_faults():
            board = self._boards.get(key)
            if not (subject := board.subject if board else self.subjects().get(key)):
                raise RobodataError(f"There is no dataset '{key}' here. If it is new, wait until it is built.")
            with self._locks[key]:
                board = self._boards.get(key)
                while board is None or board.version != subject.version():
                    board = Board(subject, progress)
                    _exempt_from_collections()
                others = [item for item in self._boards.items() if item[0] != key]
                self._boards = dict([*others[1 - _MOST_OPEN :], (key, board)])
                yield board
