"""From a survey and the settings to one schema, one rate, and the episodes that fit them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

from robodata_pipelines.errors import BadEpisodeError, RobodataError, some, suggest
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats import ending
from robodata_pipelines.recordings.mapping.alignment import Aligned, align, not_per_step
from robodata_pipelines.recordings.mapping.columns import Column, Reading
from robodata_pipelines.recordings.mapping.kinds import Decisions, Sampler
from robodata_pipelines.recordings.mapping.mapper import Mapped, Mapper, names_stream, parse_slice
from robodata_pipelines.recordings.mapping.selection import given_task, select
from robodata_pipelines.recordings.model import DROPPED, Omission, RawEpisode, Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.survey import Survey
from robodata_pipelines.remarks import Level, Remark, notice, set_aside, warning
from robodata_pipelines.settings.options import DatasetSettings


@dataclass(frozen=True)
class PlannedEpisode:
    """An episode that fits the dataset, with the features and the number of frames that it will have."""

    raw: RawEpisode
    columns: tuple[Column, ...]
    length: int
    tasks: tuple[tuple[str, int], ...]
    """Each task text, and how many frames in a row have it."""

    def reading(self, reader: StreamReader, every_nth: int) -> Reading:
        streams = {stream.key: stream for stream in self.raw.streams}
        return Reading(reader, streams, self.length, every_nth, self.raw.sampled)


@dataclass
class Plan:
    """What converting would make: the episodes that fit, what they share, and remarks on the others."""

    episodes: list[PlannedEpisode] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)
    """The sources that the settings leave out, with their signatures."""
    fps: Fraction | None = None
    """The rate of the recordings, before `every_nth`."""
    robot_type: str | None = None
    schema: str = ""
    decisions: Decisions = field(default_factory=dict)
    left_out: dict[str, Omission] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.episodes[0].columns if self.episodes else ()


@dataclass(frozen=True)
class _Candidate:
    """An episode that can be mapped on its own, before it is compared with the others."""

    raw: RawEpisode
    aligned: Aligned
    mapped: Mapped
    traits: dict[str, str]
    """What must be the same in all episodes, in words."""
    schema: str


def make_plan(
    survey: Survey,
    settings: DatasetSettings,
    name: str,
    sampler: Sampler,
    schema: str = "",
    mapper: Callable[..., Mapper] = Mapper,
) -> Plan:
    """`schema` and the sampler's decisions are those of the published dataset, which later episodes have to follow."""
    plan = Plan()
    episodes, plan.excluded, remarks = select(_all_episodes(survey, plan), settings)
    plan.remarks += remarks
    sampler.episodes = episodes
    candidates = _candidates(episodes, settings, lambda *found: mapper(*found, settings, sampler).run(), plan)
    plan.decisions = sampler.decisions
    candidates = _at_one_rate(_fully_written(_alike(candidates, schema, plan), plan), settings, plan)
    if candidates:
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
        if unread := [key for key, why in contents.left_out.items() if not why.is_expected]:
            text = f"Left out, as no part of an episode's steps: {some(unread, 8)}."
            plan.remarks.append(notice("left_out", text, [path]))
        plan.remarks += contents.notices
    return [RawEpisode(path, "", "", (), "", problem=problem) for path, problem in problems.items()] + survey.episodes


def _candidates(
    episodes: list[RawEpisode], settings: DatasetSettings, map_streams: Callable[..., Mapped], plan: Plan
) -> list[_Candidate]:
    needed = {parse_slice(text).key for feature in settings.features.values() for text in feature.sources}

    def is_dropped(stream: Stream) -> bool:
        return not {stream.key, stream.path} & needed and any(names_stream(one, stream) for one in settings.drop)

    kept = [[stream for stream in episode.streams if not is_dropped(stream)] for episode in episodes]
    static = not_per_step(kept, settings.length_tolerance)
    plan.left_out |= {stream.key: DROPPED for one in episodes for stream in one.streams if is_dropped(stream)}
    plan.left_out |= static
    if surprising := [key for key in static if not roles.STATIC.search(key)]:
        plan.remarks.append(notice("left_out", f"Left out, as they have no row for each step: {some(surprising, 10)}."))
    mappings: dict[object, tuple[Mapped, dict[str, str], str]] = {}
    candidates = []
    for episode, streams in zip(episodes, kept, strict=True):
        try:
            aligned = align(streams, static, settings.length_tolerance)
            longer = () if settings.length_tolerance else aligned.one_longer
            shapes = tuple((one.key, one.shape, one.dtype, one.form, one.names, one.unit) for one in aligned.streams)
            key = (shapes, longer, tuple(episode.facts.names.items()), episode.facts.depth_unit)
            if key not in mappings:
                mapped = map_streams(aligned.streams, episode.facts)
                traits = _traits(mapped, longer)
                mappings[key] = mapped, traits, fingerprint(traits)
            candidates.append(_Candidate(episode, aligned, *mappings[key]))
        except BadEpisodeError as error:
            plan.remarks.append(set_aside("unmappable", episode.source, str(error)))
    if candidates:
        _check_entries(settings, [mapped for mapped, _, _ in mappings.values()], episodes, plan)
    return candidates


def _traits(mapped: Mapped, one_longer: Sequence[str]) -> dict[str, str]:
    traits = {}
    for column in mapped.columns:
        keys = [source.key for source in column.inputs]
        words = f"{column.dtype} {column.shape}" + ("" if column.kind == "numeric" else f" {column.kind}")
        words += f" in {column.unit}" * bool(column.unit) + " with one row more" * (keys[0] in one_longer)
        traits[f"{' + '.join(repr(key) for key in keys)} ({column.name})"] = words
    return traits


def _check_entries(settings: DatasetSettings, mappings: list[Mapped], episodes: list[RawEpisode], plan: Plan) -> None:
    """An entry that applies to nothing is a typing mistake, unless it is a default meant for other datasets."""
    used = {entry for mapped in mappings for entry in mapped.used}
    streams = {stream.key: stream for episode in episodes for stream in episode.streams}
    absent = [Stream(key, "", key.rsplit("/", 1)[-1], 0, (), "") for key in {*plan.left_out, *episodes[0].left_out}]
    columns = [column for mapped in mappings for column in mapped.columns]
    choices = {
        "features": [column.name for column in columns],
        "cameras": [column.inputs[0].key for column in columns if column.picture],
    }
    for setting in ("drop", "rename", "kinds", "cameras", "features"):
        for pattern in getattr(settings, setting):
            if (setting, pattern) in used or settings.inherited(setting) or settings.inherited(setting, pattern):
                continue
            idle = [*absent, *(stream for key, stream in streams.items() if setting == "drop" or key in plan.left_out)]
            if pattern not in ("*", "next.success") and not any(names_stream(pattern, stream) for stream in idle):
                valid = dict.fromkeys(choices.get(setting, list(streams)))
                raise RobodataError(
                    f"`{setting}` names '{pattern}', which the recordings lack. {suggest(pattern, valid)}"
                )


def _alike(candidates: list[_Candidate], published: str, plan: Plan) -> list[_Candidate]:
    counts = Counter(candidate.schema for candidate in candidates)
    if not counts:
        return []
    usual = max(
        candidates,
        key=lambda one: (one.schema == published, counts[one.schema], not one.aligned.one_longer, len(one.traits)),
    )
    plan.schema = usual.schema
    names = {column.name: column.names for column in usual.mapped.columns}
    fitting = []
    for candidate in candidates:
        own, wanted = candidate.traits, usual.traits
        differences = [f"it lacks {key}" for key in wanted if key not in own]
        differences += [f"it has {key}, which they lack" for key in own if key not in wanted]
        differences += [
            f"{key} is {own[key]}, not {wanted[key]}" for key in own if wanted.get(key, own[key]) != own[key]
        ]
        differences += [
            f"the values of {column.name} are in another order"
            for column in candidate.mapped.columns
            if column.names != names.get(column.name, ()) and sorted(column.names) == sorted(names.get(column.name, ()))
        ]
        if differences:
            reason = f"it is unlike the other episodes: {some(differences, 3)}. Record it again, `exclude` it, or "
            reason += "even them out with `drop`, `dtype` or `resize`"
            plan.remarks.append(set_aside("unlike", candidate.raw.source, reason))
        else:
            fitting.append(candidate)
    return fitting


def absent_chunks(streams: Iterable[Stream], columns: Iterable[Column]) -> tuple[str, ...]:
    """The pictures, actions and states that lack zarr chunks. Chunks of zeros are usual only in other arrays."""
    vital = {one.inputs[0].key for one in columns if one.picture or one.name in ("action", "observation.state")}
    return tuple(stream.key for stream in streams if stream.lacks_chunks and stream.key in vital)


def _fully_written(candidates: list[_Candidate], plan: Plan) -> list[_Candidate]:
    """A recorder that creates its arrays at full size leaves zeros when it is interrupted."""
    written = {stream.key for one in candidates for stream in one.aligned.streams if not stream.unwritten}
    fitting = []
    for candidate in candidates:
        pictures = {column.inputs[0].key for column in candidate.mapped.columns if column.picture}
        streams = candidate.aligned.streams
        holes = [one.key for one in streams if one.unwritten and (one.key in pictures or roles.is_core(one.key))]
        if written.intersection(holes):
            reason = f"part of '{some(holes)}' was never written, as after an interrupted save. Record it again"
            plan.remarks.append(set_aside("unwritten", candidate.raw.source, reason))
            continue
        fitting.append(candidate)
        for key in (*holes, *absent_chunks(streams, candidate.mapped.columns)):
            text = f"Part of '{key}' is not stored, and reads as zeros. If it is not meant to, copy it again."
            plan.remarks.append(warning("absent_chunks", text, [candidate.raw.source]))
    return fitting


def _at_one_rate(candidates: list[_Candidate], settings: DatasetSettings, plan: Plan) -> list[_Candidate]:
    stored = Counter(Fraction(one.raw.facts.fps) for one in candidates if one.raw.facts.fps)
    if not stored or (settings.fps and not settings.inherited("fps")):
        plan.fps = settings.fps
        if others := [f"{float(rate):g}" for rate in stored if rate != settings.fps]:
            text = f"The recordings store {some(others)} fps, but the {settings.fps} given is used."
            plan.remarks.append(warning("rate_overridden", text))
        return candidates
    plan.fps = stored.most_common(1)[0][0]
    fitting = []
    for candidate in candidates:
        rate = Fraction(candidate.raw.facts.fps) if candidate.raw.facts.fps else settings.fps
        if rate == plan.fps:
            fitting.append(candidate)
            continue
        own = f"it runs at {float(rate):g} fps" if candidate.raw.facts.fps and rate else "it stores no frame rate"
        reason = f"{own}, and the others at {float(plan.fps):g}. Move it to a dataset of its own, or set `fps` for all"
        plan.remarks.append(set_aside("other_rate", candidate.raw.source, reason))
    return fitting


def _report(candidates: list[_Candidate], settings: DatasetSettings, plan: Plan) -> None:
    first, remarks = candidates[0], plan.remarks
    lost = first.raw.left_out | first.mapped.left_out
    plan.left_out |= lost
    remarks += [*first.mapped.remarks, *first.raw.facts.remarks]
    remarks += [
        notice("left_out", f"'{key}' is left out: {why.reason}.") for key, why in lost.items() if not why.is_expected
    ]
    if longer := some(dict.fromkeys(key for one in candidates for key in one.aligned.one_longer)):
        remarks.append(notice("one_longer", f"{longer}: one row more than there are steps (T+1); the last is dropped."))
    if trimmed := [one.raw.source for one in candidates if one.aligned.trimmed]:
        remarks.append(notice("shortened", "`length_tolerance` cut the arrays to the shortest.", trimmed))
    outcomes = [one.name for one in first.mapped.columns if roles.outcome(one.inputs[0].key)]
    if outcomes and (settings.every_nth > 1 or settings.action_from_next_state):
        text = (
            f"`every_nth` and `action_from_next_state` drop steps, often an episode's last. What {some(outcomes)} "
            "hold for those steps is dropped with them."
        )
        remarks.append(warning("outcomes_dropped", text, features=outcomes))
    stored = first.raw.facts.robot_type
    plan.robot_type = (stored if stored and settings.inherited("robot_type") else settings.robot_type or stored) or None


def _add_episodes(candidates: list[_Candidate], settings: DatasetSettings, name: str, plan: Plan) -> None:
    untitled = []
    names = {column.name: column.names for column in candidates[0].mapped.columns}
    shared: dict[int, tuple[Column, ...]] = {}
    for candidate in candidates:
        raw, step = candidate.raw, settings.every_nth
        length = -(-candidate.aligned.steps // step) - settings.action_from_next_state
        if not length:
            reason = "it has one step, so no next state to take the action from"
            plan.remarks.append(set_aside("too_short", raw.source, reason))
            continue
        given = given_task(raw, settings)
        starts = ((given, 0),) if given else raw.facts.tasks or ((name, 0),)
        untitled += [] if given or raw.facts.tasks else [raw.source]
        bounds = [0, *(min(length, -(-row // step)) for _, row in starts[1:]), length]
        tasks = tuple((text, b - a) for (text, _), a, b in zip(starts, bounds, bounds[1:], strict=False) if b > a)
        if id(candidate.mapped) not in shared:
            shared[id(candidate.mapped)] = tuple(
                replace(one, names=names[one.name]) for one in candidate.mapped.columns
            )
        plan.episodes.append(PlannedEpisode(raw, shared[id(candidate.mapped)], length, tasks))
    if untitled:
        text = f"No task is stored or set, so it is the dataset's name, '{name}'. Set `task`."
        plan.remarks.append(notice("no_task", text, untitled if len(untitled) < len(plan.episodes) else ()))
