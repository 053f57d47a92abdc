"""Applies the decisions of a review to a source's episodes."""

from collections.abc import Iterator, Mapping, Sequence

from robodata_pipelines.engine.source import ListedEpisode, State
from robodata_pipelines.errors import counted
from robodata_pipelines.manifest.records import Dropped, Reviewed
from robodata_pipelines.remarks import Level, Remark, concerned, notice, warning
from robodata_pipelines.settings.decisions import Decision, Review


def apply_review(
    episodes: Sequence[ListedEpisode], remarks: Sequence[Remark], review: Review, keeps_missing: bool
) -> tuple[list[ListedEpisode], list[Remark], Reviewed]:
    """The episodes need their identities. What is dropped counts as left out by a setting, so no guard misses it."""
    if not review.decisions:
        return list(episodes), list(remarks), Reviewed()
    unusable = concerned(remarks, Level.SET_ASIDE)
    identities = dict.fromkeys(unusable, "") | {episode.source: episode.identity for episode in episodes}
    decided, listed, dropped, corrected = review.by_episode(identities), [], [], []
    for episode in episodes:
        decision = decided.get(episode.source) if episode.state is State.READY else None
        name = episode.original or episode.source
        if decision and decision.decision == "drop":
            dropped.append(Dropped(name, episode.identity, episode.length, episode.tasks[0][0], episode.attributes))
            episode = episode._replace(state=State.EXCLUDED)
        elif decision and decision.task:
            corrected.append(name)
            episode = episode._replace(tasks=((decision.task, episode.length),), task_from=decision.file)
        listed.append(episode)
    gone = {name for name in unusable if name in decided and decided[name].decision == "drop"}
    listed += [ListedEpisode(name, State.EXCLUDED) for name in sorted(gone - {episode.source for episode in episodes})]
    rest = [remark for remark in remarks if remark.level != Level.SET_ASIDE or remark.episodes[0] not in gone]
    if names := [*(episode.source for episode in dropped), *sorted(gone)]:
        rest.append(notice("dropped", f"The review drops {counted(len(names), 'episode')}.", names))
    recordings = {episode.recording for episode in episodes if episode.state is State.READY}
    rest += _unapplied(review, identities, decided, recordings, keeps_missing)
    return listed, rest, Reviewed(tuple(dropped), tuple(corrected))


def _unapplied(
    review: Review,
    identities: dict[str, str],
    decided: Mapping[str, Decision],
    recordings: set[str],
    keeps_missing: bool,
) -> Iterator[Remark]:
    # Where recordings are archived, a name may be that of an episode which is only published now.
    remark = notice if keeps_missing else warning
    for decision, matched in review.matches(identities):
        name, is_change = decision.folder + decision.source, decision.decision == "drop" or decision.task
        if matched or not is_change or name in decided:
            continue
        if not decision.content:
            text = f"{decision.file}, line {decision.lines.start + 1}: '{decision.source}' names no single recording."
            yield remark("unused_entry", f"{text} Write its source as `robodata inspect` lists it.")
        elif identities.get(name) or (name not in identities and name in recordings):
            text = (
                f"Its actions have changed since the decision in {decision.file}, so that is not applied. If you "
                "recorded it again, delete the entry. If you changed its settings, review it again."
            )
            yield remark("decision_lapsed", text, [name])
