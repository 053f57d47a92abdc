"""Applies the decisions of a review to a source's episodes."""

from collections.abc import Iterator, Mapping, Sequence

from robodata_pipelines.engine.source import ListedEpisode, State
from robodata_pipelines.errors import counted
from robodata_pipelines.manifest.records import Dropped, Reviewed
from robodata_pipelines.remarks import Level, Remark, concerned, notice, warning
from robodata_pipelines.settings.decisions import Decision, Review


def apply_review(
    episodes: Sequence[ListedEpisode], remarks: Sequence[Remark], review: Review
) -> tuple[list[ListedEpisode], list[Remark], Reviewed]:
    """The episodes need their identities. What is dropped counts as left out by a setting, so no guard misses it."""
    if not review.decisions:
        return list(episodes), list(remarks), Reviewed()
    unusable = concerned(remarks, Level.SET_ASIDE)
    identities = dict.fromkeys(unusable, "") | {episode.source: episode.identity for episode in episodes}
    decided, listed, dropped, corrected = review.by_episode(identities), [], [], []
    for episode in episodes:
        decision = decided.get(episode.source) if episode.state is State.READY else None
        if decision and decision.decision == "drop":
            dropped.append(as_dropped(episode))
            episode = episode._replace(state=State.EXCLUDED)
        elif decision and decision.task:
            corrected.append(episode.original or episode.source)
            episode = episode._replace(tasks=((decision.task, episode.length),), task_from=decision.file)
        listed.append(episode)
    gone = {name for name in unusable if name in decided and decided[name].decision == "drop"}
    listed += [ListedEpisode(name, State.EXCLUDED) for name in sorted(gone - {episode.source for episode in episodes})]
    rest = [remark for remark in remarks if remark.level != Level.SET_ASIDE or remark.episodes[0] not in gone]
    if names := [*(episode.source for episode in dropped), *sorted(gone)]:
        rest.append(notice("dropped", f"The review drops {counted(len(names), 'episode')}.", names))
    rest += _lapsed(review, identities, decided)
    return listed, rest, Reviewed(tuple(dropped), tuple(corrected))


def as_dropped(episode: ListedEpisode) -> Dropped:
    name, task = episode.original or episode.source, episode.tasks[0][0]
    return Dropped(name, episode.identity, episode.length, task, episode.attributes, episode.labels.rating)


def _lapsed(review: Review, identities: dict[str, str], decided: Mapping[str, Decision]) -> Iterator[Remark]:
    for decision, matched in review.matches(identities):
        name = decision.name
        if decision.content and decision.is_change and identities.get(name) and not matched and name not in decided:
            text = f"Its actions have changed since the decision in {decision.file}, so that is not applied."
            yield warning("decision_lapsed", f"{text} If you recorded it again, delete the entry.", [name])
