"""How the streams of paired episodes tick, for `inspect` and for a build's result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import asdict
from typing import Any

from robodata_pipelines.errors import counted, some
from robodata_pipelines.recordings.model import RawEpisode, Timing
from robodata_pipelines.remarks import Remark, notice


def timings(episodes: Sequence[RawEpisode]) -> dict[str, Timing]:
    """By key, over all episodes: means of what is usual, the worst of what is longest, and sums of the counts."""
    by_key: dict[str, list[Timing]] = defaultdict(list)
    for stream in (stream for episode in episodes for stream in episode.streams):
        by_key[stream.key] += [stream.timing] if stream.timing else []
    return {key: _pooled(group) for key, group in by_key.items() if group}


def _pooled(group: list[Timing]) -> Timing:
    values = {name: [getattr(timing, name) for timing in group] for name in asdict(group[0])}
    pooled: dict[str, Any] = {name: round(sum(numbers) / len(group), 3) for name, numbers in values.items()}
    pooled |= {name: max(values[name]) for name in ("longest_gap_ms", "max_age_ms")}
    return Timing(**pooled | {name: sum(values[name]) for name in ("repeated", "skipped")})


def remarks_on(episodes: Sequence[RawEpisode], required: Set[str], pictures: Set[str]) -> Iterator[Remark]:
    if not (by_key := timings(episodes)):
        return
    told = []
    for key, timing in ((key, timing) for key, timing in by_key.items() if key in required):
        slips = f", {counted(timing.repeated, 'picture')} repeated and {timing.skipped:,} skipped" * (key in pictures)
        told.append(f"'{key}' {timing.mean_age_ms:.0f} ms (at most {timing.max_age_ms:,.0f}{slips})")
    ages = f" A row's sample is this old on average: {some(told, 20)}." * bool(told)
    yield notice("paired", f"The streams are paired by time.{ages}")
