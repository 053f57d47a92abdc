"""The settings that name episodes: which are left out, and which get another task."""

from collections.abc import Sequence

from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.recordings.discovery import natural
from robodata_pipelines.recordings.mapping.attributes import check_where, matches
from robodata_pipelines.recordings.model import RawEpisode
from robodata_pipelines.remarks import Remark, notice, set_aside, warning
from robodata_pipelines.settings.options import DatasetSettings


def specificity(pattern: str) -> tuple[bool, int]:
    """Sorts the entries of a setting that apply to one thing, so that the last is the one that wins."""
    return "*" not in pattern, len(pattern)


def entries_naming(setting: str, episode: RawEpisode, settings: DatasetSettings) -> set[str]:
    """The entries of `exclude` or `tasks` that name an episode."""
    patterns, parts = settings.at(episode.recording).naming[setting], episode.recording.split("/")
    return (
        patterns.fitting(episode.aliases, ("/".join(parts[:end]) for end in range(1, len(parts))))
        if patterns
        else set()
    )


def is_excluded(episode: RawEpisode, settings: DatasetSettings) -> bool:
    own = settings.at(episode.recording)
    has_failed = own.only_successful and episode.facts.success is False
    return has_failed or not matches(episode, own) or bool(entries_naming("exclude", episode, settings))


def given_task(episode: RawEpisode, settings: DatasetSettings, by_name_only: bool = False) -> str | None:
    """The task from the settings, if it outranks the episode's own."""
    own = settings.at(episode.recording)
    if patterns := entries_naming("tasks", episode, settings):
        tied = [one for one in patterns if specificity(one) == max(map(specificity, patterns))]
        return own.tasks[tied[0] if len(tied) == 1 else min(tied, key=list(own.tasks).index)]
    return None if by_name_only or (episode.facts.tasks and own.inherited("task")) else own.task


def select(
    episodes: Sequence[RawEpisode], settings: DatasetSettings
) -> tuple[list[RawEpisode], dict[str, str], list[Remark]]:
    """The episodes to go on with; the signatures of those that the settings leave out; and what to tell the user."""
    wanted, excluded, remarks = [], {}, list(check_where(episodes, settings))
    for setting in ("exclude", "tasks"):
        given = (one for one in (settings, *settings._folders.values()) if not one.inherited(setting))
        unused = {name for one in given for name in getattr(one, setting)} - set(
            getattr(settings, setting) if settings.inherited(setting) else ()
        )
        unused -= {name for episode in episodes for name in entries_naming(setting, episode, settings)}
        if unused:
            example = f" An episode is named like {episodes[0].source}." if episodes else ""
            text = f"`{setting}` names no episode with {some(sorted(unused))}.{example}"
            remarks.append(warning("unused_entry", text))
    sifted = [one for one in episodes if one.layout and settings.at(one.recording).only_successful]
    marks = {one.facts.success for one in sifted}
    unmarked = {one.source for one in sifted if one.facts.success is None and not one.problem}
    if marks == {None} and settings.is_shared("only_successful"):
        text = "No episode from its source says whether it succeeded, so `only_successful` keeps it."
        remarks.append(warning("success_unknown", text, sorted(unmarked, key=natural)))
    elif marks == {None}:
        raise RobodataError("`only_successful` is set, but the recordings do not say which succeeded. Use `exclude`.")
    elif unmarked and True not in marks:
        text = "Only failures are marked in the recordings, so `only_successful` keeps these, which have no mark."
        remarks.append(notice("success_unknown", text, sorted(unmarked, key=natural)))
    for episode in episodes:
        if is_excluded(episode, settings):
            excluded[episode.source] = episode.signature
        elif episode.problem:
            remarks.append(set_aside("unreadable", episode.source, episode.problem))
        elif episode.source in unmarked and True in marks:
            reason = "it does not say whether it succeeded, which `only_successful` needs"
            remarks.append(set_aside("success_unknown", episode.source, reason))
        else:
            wanted.append(episode)
    return wanted, excluded, remarks
