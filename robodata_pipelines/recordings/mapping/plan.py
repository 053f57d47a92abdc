"""From a survey and the settings to one schema, one rate, and the episodes that fit them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from fractions import Fraction

from robodata_pipelines.errors import BadEpisodeError, RobodataError, some, suggest
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.discovery import SUFFIX
from robodata_pipelines.recordings.layouts.base import SINGLE_VALUE
from robodata_pipelines.recordings.mapping.alignment import Aligned, align, not_per_step
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.recordings.mapping.kinds import Decisions, Sampler
from robodata_pipelines.recordings.mapping.mapper import Mapped, Mapper, names_stream, parse_input
from robodata_pipelines.recordings.model import RawEpisode, Rejection, Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.survey import Survey
from robodata_pipelines.settings.options import DatasetSettings


@dataclass(frozen=True)
class PlannedEpisode:
    raw: RawEpisode
    columns: tuple[Column, ...]
    length: int
    tasks: tuple[tuple[str, int], ...]
    """Each task text, and how many frames in a row have it."""


@dataclass
class Plan:
    episodes: list[PlannedEpisode] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)
    """The sources that the settings leave out, with their signatures."""
    fps: Fraction | None = None
    """The rate of the recordings, before `every_nth`."""
    robot_type: str | None = None
    schema: str = ""
    decisions: Decisions = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.episodes[0].columns if self.episodes else ()


@dataclass(frozen=True)
class _Candidate:
    raw: RawEpisode
    aligned: Aligned
    mapped: Mapped
    traits: dict[str, str]
    """What must be the same in all episodes, in words."""
    schema: str


def make_plan(
    survey: Survey, settings: DatasetSettings, name: str, decisions: Decisions | None = None, schema: str = ""
) -> Plan:
    """`decisions` and `schema` are those of the published dataset, which later episodes have to follow."""
    plan = Plan()
    episodes = _wanted(survey, settings, plan)
    with StreamReader(survey.listing.folder) as reader:
        candidates = _candidates(episodes, settings, reader, decisions or {}, plan)
    candidates = _fully_written(_alike(candidates, schema, plan), plan)
    candidates = _at_one_rate(candidates, settings, plan)
    if candidates:
        _report(candidates, settings, plan)
        _add_episodes(candidates, settings, name, plan)
    footage = [path for path in survey.listing.files if path.lower().endswith((".mp4", ".avi", ".mkv", ".svo"))]
    if footage and plan.episodes and not any(column.picture for column in plan.columns):
        plan.notices.append(
            f"There is no camera in the recordings, and the videos beside them are not read: {some(footage, 3)}."
        )
    order = {episode.source: number for number, episode in enumerate(episodes)}
    plan.rejected.sort(key=lambda rejection: order.get(rejection.source, -1))
    plan.notices, plan.warnings = list(dict.fromkeys(plan.notices)), list(dict.fromkeys(plan.warnings))
    return plan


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
        return settings.tasks[max(patterns, key=lambda pattern: ("*" not in pattern, len(pattern)))]
    return None if settings.inherited("task") and episode.facts.tasks else settings.task


def _wanted(survey: Survey, settings: DatasetSettings, plan: Plan) -> list[RawEpisode]:
    problems = {path: reason for path, reason in survey.listing.refused.items() if SUFFIX.search(path)}
    plan.warnings += [
        f"{path} was ignored: {why}." for path, why in survey.listing.refused.items() if path not in problems
    ]
    remarks: dict[str, list[str]] = defaultdict(list)
    for path, contents in survey.contents.items():
        if contents.problem:
            problems[path] = contents.problem
        plan.left_out |= contents.left_out
        if unread := [key for key, why in contents.left_out.items() if why != SINGLE_VALUE and "`drop`" not in why]:
            remarks[f"Left out, as no part of an episode's steps: {some(unread, 8)}."].append(path)
        for notice in contents.notices:
            remarks[notice].append(path)
    plan.notices += [f"{some(paths, 2)}: {notice}" for notice, paths in remarks.items()]
    episodes = [RawEpisode(path, "", "", (), "", problem=problem) for path, problem in problems.items()]
    episodes += survey.episodes
    for setting, patterns in (("exclude", settings.exclude), ("tasks", settings.tasks)):
        unused = set(patterns) - {pattern for episode in episodes for pattern in _naming(patterns, episode)}
        if unused and not settings.inherited(setting):
            plan.warnings.append(
                f"`{setting}` names no episode with {some(sorted(unused))}. The episodes are "
                f"{some((episode.source for episode in episodes), 3)}."
            )
    if settings.only_successful and survey.episodes and all(one.facts.success is None for one in survey.episodes):
        raise RobodataError("`only_successful` is set, but the recordings do not say which succeeded. Use `exclude`.")
    wanted = []
    for episode in episodes:
        if is_excluded(episode, settings):
            plan.excluded[episode.source] = episode.signature
        elif episode.problem or (settings.only_successful and episode.facts.success is None):
            reason = episode.problem or "it does not say whether it succeeded, which `only_successful` needs"
            plan.rejected.append(Rejection(episode.source, reason))
        else:
            wanted.append(episode)
    if plan.excluded:
        plan.notices.append(f"The settings leave out {len(plan.excluded)} episodes: {some(sorted(plan.excluded))}.")
    return wanted


def _candidates(
    episodes: list[RawEpisode], settings: DatasetSettings, reader: StreamReader, decisions: Decisions, plan: Plan
) -> list[_Candidate]:
    needed = {parse_input(text).key for feature in settings.features.values() for text in feature.sources}

    def is_dropped(stream: Stream) -> bool:
        return not {stream.key, stream.path} & needed and any(names_stream(one, stream) for one in settings.drop)

    kept = [[stream for stream in episode.streams if not is_dropped(stream)] for episode in episodes]
    static = not_per_step(kept, settings.length_tolerance)
    plan.left_out |= {stream.key: "`drop` names it" for one in episodes for stream in one.streams if is_dropped(stream)}
    plan.left_out |= static
    if surprising := [key for key in static if not roles.STATIC.search(key)]:
        plan.notices.append(f"Left out, as they have no row for each step: {some(surprising, 10)}.")

    def alike(like: Stream) -> list[tuple[str, Stream]]:
        streams = ((episode.recording, stream) for episode in episodes for stream in episode.streams)
        return [(file, one) for file, one in streams if (one.key, one.shape) == (like.key, like.shape) and one.rows]

    sampler = Sampler(reader, alike, decisions)
    mappings: dict[object, tuple[Mapped, dict[str, str], str]] = {}
    candidates = []
    for episode, streams in zip(episodes, kept, strict=True):
        try:
            aligned = align(streams, static, settings.length_tolerance)
            longer = () if settings.length_tolerance else aligned.one_longer
            shapes = tuple((one.key, one.shape, one.dtype, one.form, one.names, one.unit) for one in aligned.streams)
            key = (shapes, longer, tuple(episode.facts.names.items()), episode.facts.depth_unit)
            if key not in mappings:
                mapped = Mapper(aligned.streams, episode.facts, settings, sampler).run()
                traits = _traits(mapped, longer)
                mappings[key] = mapped, traits, fingerprint(traits)
            candidates.append(_Candidate(episode, aligned, *mappings[key]))
        except BadEpisodeError as error:
            plan.rejected.append(Rejection(episode.source, str(error)))
    plan.decisions = sampler.decisions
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
            plan.rejected.append(
                Rejection(candidate.raw.source, reason + "even them out with `drop`, `dtype` or `resize`")
            )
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
    fitting, doubtful = [], defaultdict(list)
    for candidate in candidates:
        pictures = {column.inputs[0].key for column in candidate.mapped.columns if column.picture}
        streams = candidate.aligned.streams
        holes = [one.key for one in streams if one.unwritten and (one.key in pictures or roles.is_core(one.key))]
        if written.intersection(holes):
            reason = f"part of '{some(holes)}' was never written, as after an interrupted save. Record it again"
            plan.rejected.append(Rejection(candidate.raw.source, reason))
            continue
        fitting.append(candidate)
        for key in (*holes, *absent_chunks(streams, candidate.mapped.columns)):
            doubtful[key].append(candidate.raw.source)
    plan.warnings += [
        f"Part of '{key}' is not stored, and reads as zeros, in {some(sources)}. If it is not meant to, copy it again."
        for key, sources in doubtful.items()
    ]
    return fitting


def _at_one_rate(candidates: list[_Candidate], settings: DatasetSettings, plan: Plan) -> list[_Candidate]:
    stored = Counter(Fraction(one.raw.facts.fps) for one in candidates if one.raw.facts.fps)
    if not stored or (settings.fps and not settings.inherited("fps")):
        plan.fps = settings.fps
        if others := [f"{float(rate):g}" for rate in stored if rate != settings.fps]:
            plan.warnings.append(f"The recordings store {some(others)} fps, but the {settings.fps} given is used.")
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
        plan.rejected.append(Rejection(candidate.raw.source, reason))
    return fitting


def _report(candidates: list[_Candidate], settings: DatasetSettings, plan: Plan) -> None:
    first = candidates[0]
    plan.left_out |= first.raw.left_out | first.mapped.left_out
    plan.notices += [*first.mapped.notices, *first.raw.facts.remarks]
    plan.warnings += first.mapped.warnings
    lost = first.raw.left_out | {key: why for key, why in first.mapped.left_out.items() if "`drop`" not in why}
    plan.notices += [f"'{key}' is left out: {why}." for key, why in lost.items() if why != SINGLE_VALUE]
    if longer := dict.fromkeys(key for one in candidates for key in one.aligned.one_longer):
        plan.notices.append(f"{some(longer)}: one row more than there are steps (T+1); the last is dropped.")
    if trimmed := [one.raw.source for one in candidates if one.aligned.trimmed]:
        plan.notices.append(f"`length_tolerance` cut {some(trimmed)} to the shortest array.")
    outcomes = [one.name for one in first.mapped.columns if roles.outcome(one.inputs[0].key)]
    if outcomes and (settings.every_nth > 1 or settings.action_from_next_state):
        plan.warnings.append(
            f"`every_nth` and `action_from_next_state` drop steps, often an episode's last. What {some(outcomes)} "
            "hold for those steps is dropped with them."
        )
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
            plan.rejected.append(Rejection(raw.source, "it has one step, so no next state to take the action from"))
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
        which = "" if len(untitled) == len(plan.episodes) else f" for {some(untitled)}"
        plan.notices.append(f"No task is stored or set{which}, so it is the dataset's name, '{name}'. Set `task`.")
