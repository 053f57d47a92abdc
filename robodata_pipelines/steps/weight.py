"""Repeats or thins the episodes of a merge's members, each by its own identity alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from robodata_pipelines.engine.source import SourceEpisodes, State
from robodata_pipelines.recordings.signals import take_of
from robodata_pipelines.remarks import notice
from robodata_pipelines.steps.holdout import draw


def times_taken(identity: str, weight: float) -> int:
    """A weight of 2.5 takes an episode twice, or with even odds three times. A larger one takes none less often."""
    return int(weight) + (weight % 1 > 0 and draw("weight", take_of(identity)) < weight % 1)


def weighted(listed: SourceEpisodes, weights: Mapping[str, float], in_member: Callable[[str], int]) -> SourceEpisodes:
    """For a training side. `weights` are by member, and `in_member` counts how often a member holds an episode."""

    def times(source: str, identity: str) -> int | None:
        weight = weights.get(source.partition("/")[0])
        return None if weight is None else times_taken(identity or source, weight * in_member(source))

    thinned = [episode.source for episode in listed.ready if times(episode.source, episode.identity) == 0]
    if not thinned:
        return replace(listed, times_taken=times)
    names, text = set(thinned), "Its member's `weight` is below 1, and leaves it out."
    text += " The dataset has no copy of it, so keep its recording." * listed.settings.keep_missing
    return replace(
        listed,
        times_taken=times,
        episodes=[each._replace(state=State.EXCLUDED) if each.source in names else each for each in listed.episodes],
        left_out=[*listed.left_out, *thinned],
        remarks=[*listed.remarks, notice("thinned", text, thinned)],
    )
