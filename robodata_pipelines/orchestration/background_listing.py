"""Runs a tick's listings in threads. Dagster ends a tick after a minute, and a slow folder can take longer."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from robodata_pipelines.lab import steps

Listed = TypeVar("Listed")
_FRESH_SECONDS = 60
_listings: dict[Hashable, "PendingListing[Any]"] = {}
"""The last listing under each key. They outlive a tick, as long as Dagster keeps this process."""


@dataclass
class PendingListing(Generic[Listed]):
    """One listing, finished or not. `usual` is how long the one before it took."""

    answer: Future[Listed]
    started: float
    usual: float
    ended: float = 0
    is_used: bool = False

    @property
    def is_overdue(self) -> bool:
        return time.time() - self.started >= max(steps.SLOW_SECONDS, 2 * self.usual)


def list_in_background(key: Hashable, action: Callable[[], Listed]) -> PendingListing[Listed]:
    """Waits a few seconds at most. A listing that takes longer goes on, and a later tick gets its answer."""
    last = _listings.get(key)
    if last is None or (last.answer.done() and (last.is_used or time.time() - last.ended > _FRESH_SECONDS)):
        usual = last.ended - last.started if last and not last.answer.exception() else 0
        last = _listings[key] = PendingListing(Future(), time.time(), usual)
        # A daemon thread, since a dead mount may never answer.
        threading.Thread(target=_run, args=(last, action), daemon=True).start()
        wait([last.answer], timeout=0 if usual > steps.SLOW_SECONDS else steps.SLOW_SECONDS + 0.01)
    last.is_used = last.answer.done()
    return last


def _run(listing: PendingListing[Listed], action: Callable[[], Listed]) -> None:
    try:
        result = action()
    except Exception as error:
        listing.ended = time.time()
        listing.answer.set_exception(error)
    else:
        listing.ended = time.time()
        listing.answer.set_result(result)
