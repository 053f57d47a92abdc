"""Whether a take succeeded, and what else held during it."""

import re

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.events.samples import Samples
from robodata_pipelines.recordings.timing.takes import Take
from robodata_pipelines.recordings.values import comparable
from robodata_pipelines.settings.sections import SuccessSettings

SUCCEEDED = re.compile(r"succe\w*|ok(ay)?|pass(ed)?|good|complete(d)?", re.IGNORECASE)
_FAILED = re.compile(r"fail\w*|unsucce\w*|abort\w*|bad|error|time_?out|discard\w*|cancel\w*", re.IGNORECASE)


def verdict(value: object, settings: SuccessSettings) -> bool:
    if settings.equals is not None:
        return comparable(value) in map(comparable, settings.equals)
    if (plain := comparable(value)) in (0, 1):
        return bool(plain)
    if not (SUCCEEDED.fullmatch(str(plain)) or _FAILED.fullmatch(str(plain))):
        cause = f"its result is '{str(value)[:80]}', which says neither yes nor no"
        raise BadEpisodeError(f"{cause}. Name the value that means success, with `equals` under `success`")
    return bool(SUCCEEDED.fullmatch(str(plain)))


def success_in(result: Samples, take: Take, settings: SuccessSettings) -> bool | None:
    """From the last message between its start and the next take's. None if there is none."""
    first, stop = (int(np.searchsorted(result.times, time)) for time in (take.start, min(take.following, 2**62)))
    if result.is_steady and result.values.dtype != object and first < stop:
        # A flag may be set for just a moment, or still be set from the take before.
        news = result.values[first:stop][result.changes[first:stop]]
        return any(verdict(value, settings) for value in (*news.tolist(), result.values[stop - 1].item()))
    told = (value for value in result.values[first:stop][::-1].tolist() if str(value).strip())
    return next((verdict(value, settings) for value in told), None)


def value_in(samples: Samples, take: Take) -> bool | int | float | str | None:
    """The one that holds for the longest time."""
    first = max(0, int(np.searchsorted(samples.times, take.start, "right")) - 1)
    stop = int(np.searchsorted(samples.times, take.stop))
    lasting = np.diff(np.maximum(samples.times[first:stop], take.start), append=take.stop)
    totals: dict[bool | int | float | str, int] = {}
    for value, time in zip(samples.values[first:stop].tolist(), lasting.tolist(), strict=True):
        if value != "" and value == value:
            totals[value] = totals.get(value, 0) + time
    return max(totals, key=totals.__getitem__, default=None)
