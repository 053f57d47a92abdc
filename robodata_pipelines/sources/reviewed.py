"""Applies the decisions of a review to a plan."""

from dataclasses import replace

from robodata_pipelines.errors import counted
from robodata_pipelines.manifest.records import Dropped, Reviewed
from robodata_pipelines.recordings.mapping.attributes import attributes_of
from robodata_pipelines.recordings.mapping.plan import Plan
from robodata_pipelines.remarks import Level, concerned, notice, warning
from robodata_pipelines.settings.decisions import Review


def apply_review(plan: Plan, review: Review, keeps_missing: bool) -> Reviewed:
    """The episodes need their identities. What is dropped counts as left out by a setting, so no guard misses it."""
    if not review.decisions:
        return Reviewed()
    unusable = concerned(plan.remarks, Level.SET_ASIDE)
    identities = dict.fromkeys([*plan.excluded, *unusable], "")
    identities |= {one.raw.source: one.raw.identity for one in plan.episodes}
    recordings = {one.raw.recording for one in plan.episodes}
    decided, kept, dropped, corrected = review.by_episode(identities), [], [], []
    for episode in plan.episodes:
        raw, decision = episode.raw, decided.get(episode.raw.source)
        name = raw.original or raw.source
        if decision and decision.decision == "drop":
            plan.excluded[raw.source] = raw.signature
            dropped.append(
                Dropped(name, identities[raw.source], episode.length, episode.tasks[0][0], attributes_of(raw))
            )
        elif decision and decision.task:
            kept.append(replace(episode, tasks=((decision.task, episode.length),), task_from=decision.file))
            corrected.append(name)
        else:
            kept.append(episode)
    plan.episodes = kept
    gone = {name for name in unusable if name in decided and decided[name].decision == "drop"}
    plan.excluded |= dict.fromkeys(gone - plan.excluded.keys(), "")
    plan.remarks[:] = [one for one in plan.remarks if one.level != Level.SET_ASIDE or one.episodes[0] not in gone]
    if names := [*(one.source for one in dropped), *sorted(gone)]:
        plan.remarks.append(notice("dropped", f"The review drops {counted(len(names), 'episode')}.", names))
    for decision, found in review.matches(identities):
        name, is_change = decision.folder + decision.source, decision.decision == "drop" or decision.task
        if found or not is_change or name in decided:
            continue
        # Where recordings are archived, a name may be that of an episode which is only published now.
        remark = notice if keeps_missing else warning
        if not decision.content:
            text = f"{decision.file}, line {decision.lines.start + 1}: '{decision.source}' names no single recording."
            plan.remarks.append(remark("unused_entry", f"{text} Write its source as `robodata inspect` lists it."))
        elif identities.get(name) or (name not in identities and name in recordings):
            text = (
                f"Its actions have changed since the decision in {decision.file}, so that is not applied. If you "
                "recorded it again, delete the entry. If you changed its settings, review it again."
            )
            plan.remarks.append(remark("decision_lapsed", text, [name]))
    return Reviewed(tuple(dropped), tuple(corrected))
