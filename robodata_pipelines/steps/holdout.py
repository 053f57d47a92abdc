"""Divides episodes into a training side and a held-out side, each by its own content alone."""

from dataclasses import replace

from robodata_pipelines.engine.offer import Episode, Offer
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import fingerprint


def is_held_out(episode: Episode, fraction: float) -> bool:
    """A larger fraction holds out the same episodes, and more. Never change this: it would leak them into training."""
    if not episode.lineage.identity:
        raise RobodataError(
            "`holdout` tells episodes apart by their recorded values, and these have none. Do not `drop` their action."
        )
    return int(fingerprint("holdout", episode.lineage.take)[:12], 16) < fraction * 16**12


def side(offer: Offer, fraction: float, held_out: bool) -> Offer:
    """The others count as left out by a setting, so that no guard misses them."""
    own = [is_held_out(episode, fraction) == held_out for episode in offer.episodes]
    others = {one.source: one.signature for one, is_own in zip(offer.episodes, own, strict=True) if not is_own}
    return replace(
        offer,
        episodes=[episode for episode in offer.episodes if episode.source not in others],
        excluded={**offer.excluded, **others},
        elsewhere={one.lineage.take for one in offer.episodes if one.source in others},
        left_out=[*offer.left_out, *others],
    )
