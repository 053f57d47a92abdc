"""Divides episodes into a training side and a held-out side, each by its own content alone."""

from collections.abc import Set
from dataclasses import replace

from robodata_pipelines.engine.source import SourceEpisodes, State
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings.signals import take_of


def is_drawn(identity: str, fraction: float) -> bool:
    """A larger fraction holds out the same episodes, and more. Never change this: it would leak them into training."""
    if not identity:
        raise RobodataError(
            "`holdout` tells episodes apart by their recorded values, and these have none. Do not `drop` their action."
        )
    return int(fingerprint("holdout", take_of(identity))[:12], 16) < fraction * 16**12


def side(listed: SourceEpisodes, others: Set[str]) -> SourceEpisodes:
    """Without these sources, which are on the other side."""
    episodes = [
        episode._replace(state=State.OTHER_SIDE) if episode.source in others else episode for episode in listed.episodes
    ]
    return replace(listed, episodes=episodes, left_out=[*listed.left_out, *others])
