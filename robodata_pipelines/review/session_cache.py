"""The datasets that a server offers: one, or all of a lab's."""

import gc
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.lab.config import CONFIG_FILE, LabConfig, config_path
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.review.review_files import StorageOptions
from robodata_pipelines.review.session import ReviewSession, ReviewTarget
from robodata_pipelines.storage.places import locate
from robodata_pipelines.storage.store import SAFE_NAME

_KINDS, _MOST_OPEN = ("lerobot", "merged", "cropped"), 4


def lab_targets(file: Path) -> dict[str, ReviewTarget]:
    """By their paths from the output root."""
    lab, targets = LabConfig.load(file), {}
    for kind in _KINDS:
        for key in sorted(filter(SAFE_NAME.fullmatch, (lab.output / kind).children())):
            place, crop = lab.output / kind / key, lab.output / "cropped" / key if kind == "lerobot" else None
            source = lab.raw / lab.entries[key] if kind != "merged" and key in lab.entries else None
            name = key.removesuffix("_val") if kind == "merged" and key not in lab.merges else key
            if is_published(place):
                targets[f"{kind}/{key}"] = ReviewTarget(place, source, lab.settings.storage_options, crop, name)
    return targets


def _exempt_from_collections() -> None:
    """A session lives long. Each search of a large one for cycles would stall the page for over half a second."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


class SessionCache:
    """Keeps the sessions that were asked for last, each at the version that is published now."""

    def __init__(self, targets: Callable[[], dict[str, ReviewTarget]]) -> None:
        self.targets = targets
        self._sessions: dict[str, ReviewSession] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    @contextmanager
    def open(self, key: str, progress: OnProgress | None = None) -> Iterator[ReviewSession]:
        """Nobody else uses the session meanwhile."""
        with storage_faults():
            session = self._sessions.get(key)
            if not (target := session.target if session else self.targets().get(key)):
                raise RobodataError(f"There is no dataset '{key}' here. If it is new, wait until it is built.")
            with self._locks[key]:
                session = self._sessions.get(key)
                while session is None or session.version != target.version():
                    session = ReviewSession(target, progress)
                    _exempt_from_collections()
                others = [item for item in self._sessions.items() if item[0] != key]
                self._sessions = dict([*others[1 - _MOST_OPEN :], (key, session)])
                yield session


def open_sessions(
    dataset: str | None, source: str | None, options: StorageOptions, progress: OnProgress
) -> SessionCache:
    """One dataset is read now, so that its faults end the command and its table is there at once."""
    if dataset is None:
        if source or not config_path().is_file():
            raise RobodataError(f"Give a dataset, or run this without --source in a folder with a {CONFIG_FILE}.")
        return SessionCache(partial(lab_targets, LabConfig.load().file))
    place = locate(dataset, options)
    known = lab_targets(config_path()).values() if config_path().is_file() and not source else ()
    target = next((target for target in known if target.place == place), None)
    target = target or ReviewTarget(place, locate(source, options) if source else None, options)
    sessions = SessionCache(lambda: {place.name: target})
    with sessions.open(place.name, progress) as session:
        session.refresh()
    return sessions
