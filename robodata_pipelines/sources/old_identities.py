"""Formats 1 and 2 took an episode's identity from its mapped rows. The sides and decisions that hang on those stand.

A dataset that has such identities keeps them. Any other learns which episode an older decision means.
"""

from collections.abc import Mapping, Sequence

from robodata_pipelines.engine.earlier import EarlierBuilds
from robodata_pipelines.engine.source import ListedEpisode
from robodata_pipelines.recordings.signals import is_of_a_bag, take_of
from robodata_pipelines.settings.decisions import Review
from robodata_pipelines.settings.options import NAMING_FEATURES, DatasetSettings

_OF_MAPPED_ROWS = {*NAMING_FEATURES, "fps", "align", "length_tolerance"}


def has_other_mapping(earlier: EarlierBuilds, settings: DatasetSettings) -> bool:
    """Whether the mapped rows may differ from those that gave the stored identities."""
    before = earlier.settings if earlier.unconfirmed else None
    return bool(before and before.model_dump(include=_OF_MAPPED_ROWS) != settings.model_dump(include=_OF_MAPPED_ROWS))


def kept_identities(episodes: Sequence[ListedEpisode], earlier: EarlierBuilds, by_name: bool) -> dict[str, str]:
    """By the identity as recorded: the stored one. Where the mapped rows cannot tell, an episode goes `by_name`."""
    kept, stored = dict(earlier.identities), set(earlier.unconfirmed.values())
    unclaimed = stored - {form for episode in episodes for form in (episode.identity, episode.mapped_identity)}
    for episode in episodes if stored else ():
        if not episode.mapped_identity or episode.identity in stored:
            continue
        # Today's pairing may give a take other rows than it had. One that was recorded again is newer than the build.
        is_same_take = episode.paired_since is not None and episode.paired_since < earlier.roots[0].time
        if episode.mapped_identity in stored:
            kept.setdefault(episode.identity, episode.mapped_identity)
        elif (by_name or is_same_take) and (named := earlier.unconfirmed.get(episode.source)) in unclaimed:
            kept.setdefault(episode.identity, named)
    return kept


def aliases_for(
    review: Review, episodes: Sequence[ListedEpisode], earlier: EarlierBuilds, kept: Mapping[str, str]
) -> dict[str, str]:
    """By a decision's `content`: the identity that its episode has here, if that is another."""
    in_use = {episode.identity for episode in episodes} if review.decisions else set()
    unknown = [decision for decision in review.decisions if decision.content and decision.content not in in_use]
    if not unknown:
        return {}
    by_name, stored = {episode.source: episode for episode in episodes}, {*kept.values(), *earlier.unconfirmed.values()}
    known = {episode.mapped_identity: episode.identity for episode in episodes} | {**earlier.aliases, **kept}
    aliases = {}
    for decision in unknown:
        content, episode = decision.content, by_name.get(decision.name)
        if content in known:
            aliases[content] = known[content]
        elif episode and take_of(episode.mapped_identity) == take_of(content):
            aliases[content] = episode.identity
        elif episode and is_of_a_bag(episode.identity) and not is_of_a_bag(content):
            # Any other rate gave another identity. So the name decides, unless that one is known as another take's.
            aliases[content] = content if content in stored else episode.identity
    return aliases
