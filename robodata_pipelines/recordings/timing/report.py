"""Tells how well the streams of a dataset's episodes could be paired."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from robodata_pipelines.errors import counted, some
from robodata_pipelines.recordings.model import RawEpisode, Timing
from robodata_pipelines.remarks import Remark, notice, warning

_LATER_PART = re.compile(r"_\d{4}(-\d\d){5}_[1-9]\d*\.bag$")
"""As `rosbag record --split` names them."""


def timings(episodes: Sequence[RawEpisode]) -> dict[str, Timing]:
    """By key, over all episodes: means of what is usual, the worst of what is longest, and sums of the counts."""
    by_key: dict[str, list[Timing]] = defaultdict(list)
    for stream in (stream for episode in episodes for stream in episode.streams):
        by_key[stream.key] += [stream.timing] if stream.timing else []

    def pooled(group: list[Timing]) -> Timing:
        means = ("rate_hz", "jitter_ms", "offset_ms", "mean_age_ms")
        return Timing(
            **{name: round(sum(getattr(timing, name) for timing in group) / len(group), 3) for name in means},
            longest_gap_ms=max(timing.longest_gap_ms for timing in group),
            max_age_ms=max(timing.max_age_ms for timing in group),
            repeated=sum(timing.repeated for timing in group),
            skipped=sum(timing.skipped for timing in group),
        )

    return {key: pooled(group) for key, group in by_key.items() if group}


def remarks_on(
    episodes: Sequence[RawEpisode], required: Collection[str], pictures: Collection[str]
) -> Iterator[Remark]:
    if not (by_key := timings(episodes)):
        return
    told = []
    for key, timing in ((key, timing) for key, timing in by_key.items() if key in required):
        slips = f", {counted(timing.repeated, 'picture')} repeated and {timing.skipped:,} skipped" * (key in pictures)
        told.append(f"'{key}' {timing.mean_age_ms:.0f} ms (at most {timing.max_age_ms:,.0f}{slips})")
    ages = f" A row's sample is this old on average: {some(told, 20)}." * bool(told)
    yield notice("paired", f"The streams are paired by time.{ages}")
    if parts := [episode.source for episode in episodes if _LATER_PART.search(episode.recording)]:
        text = "It looks like a later part of a split bag. To join the parts, put them in a folder that ends in `.bag`."
        yield warning("split_bag", text, parts)
    if by_row := [episode.source for episode in episodes if not any(stream.timing for stream in episode.streams)]:
        text = "Its arrays happen to be equally long, so it is paired by row, unlike the others. Set `align: true`."
        yield warning("paired_by_row", text, by_row)
