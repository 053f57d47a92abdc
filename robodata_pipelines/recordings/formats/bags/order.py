"""Puts a topic's messages in the order of their log times, where a bag stores them in another."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import IO

import numpy as np

from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.bags.files import Channel, Message

_OUT_OF_TURN = 2_000_000
"""Pairing lets this pass. Sorting such messages would change the identities of published episodes."""
_SECOND, _SHORTEST_RUN = 10**9, 10


def log_order(logged: Array, stamped: Array, is_misordered: bool = False) -> Array | None:
    """The messages' numbers by log time. None if they stay as stored: pairing then refuses a clock that steps back.

    A part of a topic cannot tell, so it is told whether the whole `is_misordered`.
    """
    if is_misordered:
        return np.argsort(logged, kind="stable")
    if not (np.maximum.accumulate(logged) - logged > _OUT_OF_TURN).any():
        return None
    stamps_confirm_it = stamped.all() and stamped[0] < stamped[-1] and (np.diff(stamped) >= 0).all()
    return None if stamps_confirm_it or _was_set_back(logged) else np.argsort(logged, kind="stable")


def _was_set_back(logged: Array) -> bool:
    """Misplaced messages fill a hole. After a clock was set back, they cover a time twice, or lie far off."""
    runs = np.split(logged, np.flatnonzero(np.diff(logged) < -_OUT_OF_TURN) + 1)
    if len(runs) > max(2, len(logged) // _SHORTEST_RUN):
        return False
    ordered = np.sort(logged)
    return any(_lie_apart(*pair, ordered) or _cover_twice(*pair, ordered) for pair in pairwise(runs))


def _lie_apart(before: Array, after: Array, ordered: Array) -> bool:
    longest = max(np.diff(run).max(initial=0) for run in (before, after))
    between = np.searchsorted(ordered, before[0]) - np.searchsorted(ordered, after[-1], "right")
    return bool(before[0] - after[-1] > max(_SECOND, 10 * longest) and not between)


def _cover_twice(before: Array, after: Array, ordered: Array) -> bool:
    start, end = max(before[0], after[0]), min(before[-1], after[-1])
    first, second = (run[(run >= start) & (run <= end)] for run in (before, after))
    if len(np.unique(np.searchsorted(first, second))) < 3:
        return False
    inside = np.searchsorted(ordered, end, "right") - np.searchsorted(ordered, start)
    if (outside := len(ordered) - inside) >= _SHORTEST_RUN:
        return bool(float(ordered[-1] - ordered[0] - (end - start)) / outside > 1.5 * float(end - start) / (inside - 1))
    # There is no usual rate to compare with. Messages that were dealt out in turn are evenly spaced once sorted.
    steps = np.diff(ordered)
    shorter, longer = sorted((np.median(steps[::2]), np.median(steps[1::2])))
    return bool(shorter < 0.8 * longer)


class SortedMessages:
    """Messages with their stamps, kept in a file so that memory holds one. They can be gone through more than once."""

    def __init__(self, messages: Iterable[tuple[Message, int]], file: IO[bytes], is_misordered: bool) -> None:
        self._file, self._ends, self._channels = file, array("q", [0]), list[Channel]()
        logged, stamped = array("q"), array("q")
        for message, stamp in messages:
            self._ends.append(self._ends[-1] + file.write(message.payload))
            self._channels.append(message.channel)
            logged.append(message.time)
            stamped.append(stamp)
        order = log_order(np.array(logged), np.array(stamped), is_misordered)
        self._logged, self._order = logged, range(len(logged)) if order is None else order

    def __iter__(self) -> Iterator[Message]:
        for number in self._order:
            self._file.seek(start := self._ends[number])
            yield Message(self._channels[number], self._logged[number], self._file.read(self._ends[number + 1] - start))
