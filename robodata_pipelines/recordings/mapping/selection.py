"""The settings that name episodes: which are left out, and which get another task."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.recordings.model import RawEpisode
from robodata_pipelines.remarks import Remark, notice, set_aside, warning
from robodata_pipelines.settings.options import DatasetSettings


def specificity(pattern: str) -> tuple[bool, int]:
    """Sorts the entries of a setting that apply to one thing, so that the last is the one that wins."""
    return "*" not in pattern, len(pattern)


def _naming(patterns: Iterable[str], episode: RawEpisode) -> list[str]:
    return [
        pattern
        for pattern in patterns
        if any(pattern == alias or fnmatchcase(alias, pattern) for alias in episode.aliases)
        or episode.recording.startswith(f"{pattern.rstrip('/')}/")
    ]


def is_excluded(episode: RawEpisode, settings: DatasetSettings) -> bool:
    return bool(_naming(settings.exclude, episode)) or (settings.only_successful and episode.facts.success is False)


def given_task(episode: RawEpisode, settings: DatasetSettings) -> str | None:
    """The task from the settings, if it outranks the episode's own."""
    if patterns := _naming(settings.tasks, episode):
        return settings.tasks[max(patterns, key=specificity)]
    return None if settings.inherited("task") and episode.facts.tasks else settings.task


def select(
    episodes: Sequence[RawEpisode], settings: DatasetSettings
) -> tuple[list[RawEpisode], dict[str, str], list[Remark]]:
    """The episodes to go on with; the signatures of those that the settings leave out; and what to tell the user."""
    wanted, excluded, remarks = [], {}, []
    for setting, patterns in (("exclude", settings.exclude), ("tasks", settings.tasks)):
        unused = set(patterns) - {pattern for episode in episodes for pattern in _naming(patterns, episode)}
        if unused and not settings.inherited(setting):
            sources = some((episode.source for episode in episodes), 3)
            text = f"`{setting}` names no episode with {some(sorted(unused))}. The episodes are {sources}."
            remarks.append(warning("unused_entry", text))
    readable = [episode for episode in episodes if episode.layout]
    if settings.only_successful and readable and all(one.facts.success is None for one in readable):
        raise RobodataError("`only_successful` is set, but the recordings do not say which succeeded. Use `exclude`.")
    for episode in episodes:
        if is_excluded(episode, settings):
            excluded[episode.source] = episode.signature
        elif episode.problem:
            remarks.append(set_aside("unreadable", episode.source, episode.problem))
        elif settings.only_successful and episode.facts.success is None:
            reason = "it does not say whether it succeeded, which `only_successful` needs"
            remarks.append(set_aside("success_unknown", episode.source, reason))
        else:
            wanted.append(episode)
    if excluded:
        remarks.append(notice("excluded", f"The settings leave out {len(excluded)} episodes.", sorted(excluded)))
    return wanted, excluded, remarks
