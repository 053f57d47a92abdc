"""From a survey and the settings to one schema, one rate, and the episodes that fit them."""

import posixpath
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

from robodata_pipelines.errors import RobodataError, some, suggest
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats import ending
from robodata_pipelines.recordings.mapping.absence import fully_stored
from robodata_pipelines.recordings.mapping.attributes import attributes_of
from robodata_pipelines.recordings.mapping.candidates import Candidate, SchemaFinder
from robodata_pipelines.recordings.mapping.columns import Column, Reading
from robodata_pipelines.recordings.mapping.mapper import ACTION, STATE, KeptFeatures, Mapped, names_stream
from robodata_pipelines.recordings.mapping.rates import at_one_rate
from robodata_pipelines.recordings.mapping.sampling import MappingChoices
from robodata_pipelines.recordings.mapping.selection import given_task, select
from robodata_pipelines.recordings.model import Omission, RawEpisode, Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.survey import Survey
from robodata_pipelines.recordings.timing.report import remarks_on
from robodata_pipelines.remarks import INTERRUPTED, Level, Remark, about, notice, set_aside, warning
from robodata_pipelines.settings.options import DatasetSettings

_RATE = "rate"
"""A choice: the published rate, which no number of later episodes outvotes."""


@dataclass(frozen=True, slots=True)
class PlannedEpisode:
    """An episode that fits the dataset, with the features and the number of frames that it will have."""

    raw: RawEpisode
    columns: tuple[Column, ...]
    length: int
    tasks: tuple[tuple[str, int], ...]
    """Each task text, and how many frames in a row have it."""
    every_nth: int
    task_from: str
    steps: int
    """How many frames it would have without `every_nth` and `trim`."""
    trimmed: tuple[int, int] = (0, 0)
    """How many frames `trim` has cut from its start and from its end."""

    def reading(self, reader: StreamReader) -> Reading:
        streams = {stream.key: stream for stream in self.raw.streams}
        return Reading(reader, streams, self.length, self.every_nth, self.raw.sampled, self.trimmed[0])


@dataclass
class Plan:
    """What converting would make: the episodes that fit, what they share, and remarks on the others."""

    episodes: list[PlannedEpisode] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)
    """The sources that the settings leave out, with their signatures."""
    fps: Fraction | None = None
    """After `every_nth`."""
    robot_type: str | None = None
    schema: str = ""
    choices: MappingChoices = field(default_factory=dict)
    kept_features: KeptFeatures = field(default_factory=dict)
    left_out: dict[str, Omission] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)
    used: set[tuple[str, str]] = field(default_factory=set)
    """The entries of the settings that applied to something, each as its setting and its key."""

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.episodes[0].columns if self.episodes else ()


def make_plan(survey: Survey, name: str, finder: SchemaFinder) -> Plan:
    plan, settings, sampler = Plan(), finder.settings, finder.sampler
    episodes, plan.excluded, remarks = select(_all_episodes(survey, plan), settings)
    sampler.episodes = episodes
    lost = {(path,) for path, contents in survey.contents.items() if contents.was_interrupted}
    remarks = [
        replace(one, kind=INTERRUPTED) if one.kind == "unreadable" and one.episodes in lost else one for one in remarks
    ]

    def screen(candidates: list[Candidate]) -> tuple[list[Candidate], list[Remark]]:
        candidates, absent = fully_stored(candidates)
        candidates, plan.fps, rates = at_one_rate(candidates, sampler.choices.get(_RATE))
        return candidates, [*absent, *rates]

    candidates, plan.choices = finder.run(episodes, screen), sampler.choices
    plan.choices |= {_RATE: str(plan.fps)} if plan.fps else {}
    plan.left_out, plan.kept_features = plan.left_out | finder.left_out, finder.kept_features
    for folder, own in {"": settings, **settings._folders}.items():
        below = [one for one in episodes if one.recording.startswith(f"{folder}/".lstrip("/"))]
        inside = {id(settings.at(one.recording)) for one in below}
        if mappings := [mapped for used, mapped in finder.mappings.values() if id(used) in inside]:
            _check_entries(own, settings.at(posixpath.dirname(folder)) if folder else None, mappings, below, plan)
    plan.remarks += [*remarks, *finder.remarks]
    asked = {name.casefold() for name in settings.where}
    for key, value in ((key.casefold(), one) for raw in survey.episodes for key, one in attributes_of(raw).items()):
        plan.used |= {("attribute", key), *[(f"where {key}", str(value))] * (key in asked)}
    if candidates:
        plan.schema = finder.usual.schema
        _report(candidates, settings, plan)
        _add_episodes(candidates, settings, name, plan)
    footage = [path for path in survey.listing.files if path.lower().endswith((".mp4", ".avi", ".mkv", ".svo"))]
    if footage and plan.episodes and not any(column.picture for column in plan.columns):
        text = f"There is no camera in the recordings, and the videos beside them are not read: {some(footage, 3)}."
        plan.remarks.append(notice("unread_videos", text))
    order = {episode.source: number for number, episode in enumerate(episodes)}
    plan.remarks.sort(key=lambda one: order.get(one.episodes[0], -1) if one.level == Level.SET_ASIDE else -1)
    return plan


def _all_episodes(survey: Survey, plan: Plan) -> list[RawEpisode]:
    """A recording that cannot be read counts as one episode with a problem, so that `exclude` can name it."""
    refused = survey.listing.refused
    problems = {path: reason for path, reason in refused.items() if ending(path)}
    plan.remarks += [
        warning("ignored", f"{path} was ignored: {refused[path]}.") for path in refused if not ending(path)
    ]
    for path, contents in survey.contents.items():
        problems |= {path: contents.problem} if contents.problem else {}
        plan.left_out |= contents.left_out
        plan.remarks += contents.notices
    return [RawEpisode(path, "", "", (), "", problem=problem) for path, problem in problems.items()] + survey.episodes


def _report(candidates: list[Candidate], settings: DatasetSettings, plan: Plan) -> None:
    first, remarks = candidates[0], plan.remarks
    mappings = list({id(one.form.mapped): one.form.mapped for one in candidates}.values())
    for lost in (*(one.raw.left_out for one in candidates), *(mapped.left_out for mapped in mappings)):
        plan.left_out |= lost
    remarks += [remark for mapped in mappings for remark in mapped.remarks]
    remarks += [remark for one in candidates for remark in one.raw.facts.remarks]
    unexpected = ((key, why.reason) for key, why in plan.left_out.items() if not why.is_expected)
    remarks += [about(key, notice("left_out", f"is left out: {reason}.")) for key, reason in unexpected]
    if longer := some(dict.fromkeys(key for one in candidates for key in one.aligned.one_longer)):
        remarks.append(notice("one_longer", f"{longer}: one row more than there are steps (T+1); the last is dropped."))
    if trimmed := [one.raw.source for one in candidates if one.aligned.trimmed]:
        remarks.append(notice("shortened", "`length_tolerance` cut the arrays to the shortest.", trimmed))
    outcomes = [one.name for one in first.form.columns.values() if roles.outcome(one.inputs[0].key)]
    if outcomes and any(one.settings.every_nth > 1 or one.settings.action_from_next_state for one in candidates):
        text = (
            f"`every_nth` and `action_from_next_state` drop steps, often an episode's last. What {some(outcomes)} "
            "hold for those steps is dropped with them."
        )
        remarks.append(warning("outcomes_dropped", text, features=outcomes))
    vital = [one for one in first.form.columns.values() if one.is_required]
    keys, pictures = (
        {source.key for one in own for source in one.inputs} for own in (vital, [one for one in vital if one.picture])
    )
    remarks += remarks_on([one.raw for one in candidates], keys, pictures)
    remarks += _doubtful_order(first.form.columns, first.form.mapped.by_name)
    stored = first.raw.facts.robot_type
    plan.robot_type = (stored if stored and settings.inherited("robot_type") else settings.robot_type or stored) or None


def _doubtful_order(columns: Mapping[str, Column], by_name: Collection[str]) -> Iterator[Remark]:
    """A bag's joints are sorted by name. That keeps the state in step with the action only if both have those names."""
    if not (state := columns.get(STATE)) or not (action := columns.get(ACTION)) or state.shape != action.shape:
        return
    keys = [one.key for column in (state, action) for one in column.inputs if one.key in by_name and not one.picks]
    ends = [[name.rpartition("_")[2] for name in column.names] for column in (state, action)]
    if keys and ends[0] != ends[1] and state.shape > (1,):
        orders = [some(column.names, 16) or "values without names" for column in (state, action)]
        text = (
            f"Joints are sorted by name. The state has {orders[0]}, and the action has {orders[1]}. If those orders "
            f'differ, list the joints under `features`, as in `from: "{keys[0]}[first,second]"`.'
        )
        yield warning("joint_order", text, features=[STATE, ACTION])


def _add_episodes(candidates: list[Candidate], settings: DatasetSettings, name: str, plan: Plan) -> None:
    untitled = []
    names = {column.name: column.names for column in candidates[0].form.columns.values()}
    shared: dict[int, tuple[Column, ...]] = {}
    for candidate in candidates:
        raw, step = candidate.raw, candidate.settings.every_nth
        length = -(-candidate.aligned.steps // step) - candidate.settings.action_from_next_state
        if not length:
            reason = "it has one step, so no next state to take the action from"
            plan.remarks.append(set_aside("too_short", raw.source, reason))
            continue
        given = given_task(raw, settings)
        starts = ((given, 0),) if given else raw.facts.tasks or ((name, 0),)
        untitled += [] if given or raw.facts.tasks else [raw.source]
        bounds = [0, *(min(length, -(-row // step)) for _, row in starts[1:]), length]
        tasks = tuple((text, b - a) for (text, _), a, b in zip(starts, bounds, bounds[1:], strict=False) if b > a)
        if id(candidate.form) not in shared:
            shared[id(candidate.form)] = tuple(
                replace(one, names=names[one.name]) for one in candidate.form.columns.values()
            )
        origin = "the settings" if given else raw.facts.task_from if raw.facts.tasks else "the dataset's name"
        steps = candidate.aligned.steps - candidate.settings.action_from_next_state
        plan.episodes.append(PlannedEpisode(raw, shared[id(candidate.form)], length, tasks, step, origin, steps))
    if untitled:
        text = f"No task is stored or set, so it is the dataset's name, '{name}'. Set `task`."
        plan.remarks.append(notice("no_task", text, untitled if len(untitled) < len(plan.episodes) else ()))


def _check_entries(
    settings: DatasetSettings,
    above: DatasetSettings | None,
    mappings: list[Mapped],
    episodes: list[RawEpisode],
    plan: Plan,
) -> None:
    """An entry that applies to nothing is a typing mistake, unless it is a default meant for other datasets."""
    used = {entry for mapped in mappings for entry in mapped.used}
    # A starter file has these with nothing filled in, which must change nothing.
    blank = {name for name, one in settings.features.items() if not one.model_dump(exclude_defaults=True)}
    used |= {("features", name) for name in blank & {STATE, ACTION}}
    plan.used |= used
    streams = {stream.key: stream for episode in episodes for stream in episode.streams}
    absent = [Stream(key, "", key.rsplit("/", 1)[-1], 0, (), "") for key in {*plan.left_out, *episodes[0].left_out}]
    columns = [column for mapped in mappings for column in mapped.columns]
    choices = {
        "features": [column.name for column in columns],
        "cameras": [column.inputs[0].key for column in columns if column.picture],
    }
    for setting in ("drop", "rename", "kinds", "cameras", "features"):
        for pattern in getattr(settings, setting):
            if (setting, pattern) in used or pattern in getattr(above, setting, ()):
                continue
            idle = [*absent, *(stream for key, stream in streams.items() if setting == "drop" or key in plan.left_out)]
            if pattern in ("*", "next.success") or any(names_stream(pattern, stream) for stream in idle):
                plan.used.add((setting, pattern))
            elif not (settings.inherited(setting) or settings.inherited(setting, pattern)):
                valid = dict.fromkeys(choices.get(setting, list(streams)))
                raise RobodataError(
                    f"`{setting}` names '{pattern}', which the recordings lack. {suggest(pattern, valid)}"
                )
