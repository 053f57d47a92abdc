"""The settings that pick episodes by name or attribute: which are left out, and which get another task."""

import math
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from robodata_pipelines.errors import RobodataError, some, suggest
from robodata_pipelines.recordings import formats
from robodata_pipelines.recordings.model import Attributes, RawEpisode
from robodata_pipelines.recordings.ordering import natural
from robodata_pipelines.recordings.roles import specificity
from robodata_pipelines.recordings.values import comparable
from robodata_pipelines.remarks import Remark, notice, set_aside, warning
from robodata_pipelines.settings.option_types import Wanted
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import Bounds, is_measured
from robodata_pipelines.splits import SPLIT, TRAIN

OTHER_SPLIT = "other_split"
"""The kind of the notice on recordings that are left out though no setting says so."""
NAMING = ("exclude", "tasks")
"""The settings whose entries name episodes."""


def entries_naming(setting: str, episode: RawEpisode, settings: DatasetSettings) -> set[str]:
    """The entries of `exclude` or `tasks` that name an episode."""
    if not (patterns := settings.at(episode.recording).naming[setting]):
        return set()
    parts = episode.recording.split("/")
    folders = ["/".join(parts[:end]) for end in range(1, len(parts))]
    # After ./ a name is a path from the top, and no file of that name further down.
    paths = [f"./{path}" for path in (episode.source, episode.recording, posixpath.splitext(episode.recording)[0])]
    anchored = patterns.fitting(paths, [f"./{folder}" for folder in folders]) if episode.names is None else ()
    return patterns.fitting(episode.aliases, folders) | {name for name in anchored if name.startswith("./")}


def own_entries(setting: str, settings: DatasetSettings) -> set[str]:
    """The entries of `exclude` or `tasks` that were written for these very recordings."""
    layers = (layer for layer in (settings, *settings._folders.values()) if not layer.inherited(setting))
    shared = (
        name for name in getattr(settings, setting) if settings.inherited(setting) or settings.inherited(setting, name)
    )
    return {name for layer in layers for name in getattr(layer, setting)}.difference(shared)


def _split_of(recording: str) -> str:
    sharded = formats.of_shard(recording)
    return sharded.split_of(recording) if sharded else ""


def _wanted_splits(settings: DatasetSettings) -> tuple[object, ...]:
    wanted = next((wanted for name, wanted in settings.where.items() if name.casefold() == SPLIT), ())
    return () if isinstance(wanted, Bounds) else wanted


def is_other_split(recording: str, settings: DatasetSettings) -> bool:
    """Whether it is a shard of a split that is not asked for. Its name tells, so this holds for damaged ones too."""
    split = _split_of(recording)
    return bool(split) and comparable(split) not in map(comparable, _wanted_splits(settings) or (TRAIN,))


def _where(episode: RawEpisode, settings: DatasetSettings, undecided: Collection[str]) -> dict[str, Wanted | Bounds]:
    where = settings.at(episode.recording).where.items()
    return {name: wanted for name, wanted in where if not (name.casefold() in undecided or is_measured(name, wanted))}


def is_excluded(episode: RawEpisode, settings: DatasetSettings, undecided: Collection[str] = ()) -> bool:
    local = settings.at(episode.recording)
    has_failed = local.only_successful and episode.facts.success is False
    is_unwanted = has_failed or is_other_split(episode.recording, local) or not is_wanted(episode, settings, undecided)
    return is_unwanted or bool(entries_naming("exclude", episode, settings))


def is_wanted(episode: RawEpisode, settings: DatasetSettings, undecided: Collection[str] = ()) -> bool:
    """By `where`."""
    # An episode that cannot be read has no attributes, and is not left out for that.
    where = {} if episode.problem else _where(episode, settings, undecided)
    values = _by_name(episode) if where else {}
    return all(is_among(values.get(name.casefold()), wanted) for name, wanted in where.items())


def is_among(value: object, wanted: Wanted | Bounds) -> bool:
    """None stands for an attribute that the episode lacks."""
    if not isinstance(wanted, Bounds):
        return value is not None and comparable(value) in map(comparable, wanted)
    number, low, high = (number_in(each) for each in (value, wanted.min, wanted.max))
    return number is not None and (low is None or low <= number) and (high is None or number <= high)


def number_in(value: object) -> float | None:
    """An attribute's value as a number, also where it was stored as text. True is 1."""
    text = str(value)
    number = comparable(text.replace(",", ".") if re.fullmatch(r"\s*-?(0,\d+|\d+,(\d\d?|\d{4,}))\s*", text) else text)
    return number if isinstance(number, int) or (isinstance(number, float) and math.isfinite(number)) else None


def given_task(episode: RawEpisode, settings: DatasetSettings, by_name_only: bool = False) -> str | None:
    """The task from the settings, if it outranks the episode's own."""
    local = settings.at(episode.recording)
    if patterns := entries_naming("tasks", episode, settings):
        tied = [pattern for pattern in patterns if specificity(pattern) == max(map(specificity, patterns))]
        return local.tasks[tied[0] if len(tied) == 1 else min(tied, key=list(local.tasks).index)]
    is_outranked = by_name_only or (episode.facts.tasks and local.inherited("task"))
    return local.task if isinstance(local.task, str) and not is_outranked else None


def select(
    episodes: Sequence[RawEpisode], settings: DatasetSettings, undecided: Collection[str] = ()
) -> tuple[list[RawEpisode], dict[str, str], list[Remark]]:
    """The episodes to go on with; the signatures of those that the settings leave out; and what to tell the user."""
    wanted, excluded, remarks = [], {}, list(check_where(episodes, settings, undecided))
    filtered = [episode for episode in episodes if episode.layout and settings.at(episode.recording).only_successful]
    successes = {episode.facts.success for episode in filtered}
    unknown = {episode.source for episode in filtered if episode.facts.success is None and not episode.problem}
    if successes == {None} and settings.is_shared("only_successful"):
        text = "No episode from its source says whether it succeeded, so `only_successful` keeps it."
        remarks.append(warning("success_unknown", text, sorted(unknown, key=natural)))
    elif successes == {None}:
        raise RobodataError("`only_successful` is set, but the recordings do not say which succeeded. Use `exclude`.")
    elif unknown and True not in successes:
        text = "Only failures are marked in the recordings, so `only_successful` keeps these, which have no mark."
        remarks.append(notice("success_unknown", text, sorted(unknown, key=natural)))
    for episode in episodes:
        if is_excluded(episode, settings, undecided):
            excluded[episode.source] = episode.signature
            local = settings.at(episode.recording)
            if is_other_split(episode.recording, local) and not _wanted_splits(local):
                split = _split_of(episode.recording)
                text = f"The split '{split}' is left out. To take it too, set `where: {{{SPLIT}: [{TRAIN}, {split}]}}`."
                remarks.append(notice(OTHER_SPLIT, text, [episode.recording]))
        elif episode.problem:
            remarks.append(set_aside("unreadable", episode.source, episode.problem))
        elif episode.source in unknown and True in successes:
            reason = "it does not say whether it succeeded, which `only_successful` needs"
            remarks.append(set_aside("success_unknown", episode.source, reason))
        else:
            wanted.append(episode)
    return wanted, excluded, remarks


def attributes_of(episode: RawEpisode) -> Attributes:
    return episode.facts.attributes | ({} if episode.facts.success is None else {"success": episode.facts.success})


def truth(value: object) -> bool | None:
    """None for a value that says neither yes nor no."""
    return bool(plain) if value is not None and (plain := comparable(value)) in (0, 1) else None


def _by_name(episode: RawEpisode) -> dict[str, object]:
    return {SPLIT: TRAIN} | {name.casefold(): value for name, value in attributes_of(episode).items()}


def check_where(
    episodes: Sequence[RawEpisode], settings: DatasetSettings, undecided: Collection[str] = ()
) -> Iterator[Remark]:
    """Warns of episodes that lack an attribute, and of values that none has."""
    readable = (episode for episode in episodes if not episode.problem)
    asked = [(raw.source, where, _by_name(raw)) for raw in readable if (where := _where(raw, settings, undecided))]
    for name in dict.fromkeys(name for _, where, _ in asked for name in where):
        cases = [(source, where[name], noted.get(name.casefold())) for source, where, noted in asked if name in where]
        lacking = [source for source, _, value in cases if value is None]
        if len(lacking) == len(cases) and not settings.is_shared("where", name):
            raise unknown_attribute(name, sorted({key for _, _, noted in asked for key in noted} - {SPLIT}))
        if lacking:
            yield warning("no_attribute", f"It has no attribute '{name}', so `where` leaves it out.", lacking)
        ranged = ((source, value) for source, wanted, value in cases if isinstance(wanted, Bounds))
        if texts := [source for source, value in ranged if value is not None and number_in(value) is None]:
            yield warning("no_attribute", f"Its '{name}' is no number, so the range in `where` leaves it out.", texts)
        if not settings.is_shared("where", name):
            values = (value for _, _, value in cases if value is not None)
            lists = (wanted for _, wanted, _ in cases if not isinstance(wanted, Bounds))
            yield from unused_values(name, (value for wanted in lists for value in wanted), values)


def unused_values(name: str, wanted: Iterable[object], present: Iterable[object]) -> Iterator[Remark]:
    values = {comparable(value): value for value in present}
    if values and (unused := {str(value) for value in wanted if comparable(value) not in values}):
        text = f"No episode has {some(sorted(unused))} as its '{name}'. They have: {some(values.values(), 20)}."
        yield warning("unused_entry", text)


def unknown_attribute(name: str, known: Sequence[str]) -> RobodataError:
    return RobodataError(f"`where` names '{name}', an attribute that no episode has. {suggest(name, known)}")
