"""From a survey and the settings to one schema, one rate, and the episodes that fit them."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate, pairwise

from robodata_pipelines.errors import RobodataError, some, suggest
from robodata_pipelines.recordings.formats import ending
from robodata_pipelines.recordings.mapping.candidates import SchemaFinder
from robodata_pipelines.recordings.mapping.columns import ACTION, STATE, Column, Reading
from robodata_pipelines.recordings.mapping.evidence import Expected
from robodata_pipelines.recordings.mapping.feature_set import Candidate
from robodata_pipelines.recordings.mapping.mapper import KeptFeatures, names_stream
from robodata_pipelines.recordings.mapping.rates import stride_of
from robodata_pipelines.recordings.mapping.resampling import resampled
from robodata_pipelines.recordings.mapping.sampling import MappingChoices, Sampler
from robodata_pipelines.recordings.mapping.selection import NAMING, attributes_of, entries_naming, given_task, select
from robodata_pipelines.recordings.model import Omission, RawEpisode, Stream
from robodata_pipelines.recordings.row_map import Follow, Piece, Steps, steps_from
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.survey import Survey
from robodata_pipelines.recordings.timing.pairing import MAX_FRAMES
from robodata_pipelines.recordings.timing.report import remarks_on
from robodata_pipelines.remarks import INTERRUPTED, Level, Remark, about, notice, set_aside, warning
from robodata_pipelines.settings.options import DatasetSettings


@dataclass(frozen=True, slots=True)
class PlannedEpisode:
    """An episode that fits the dataset, with the features and the number of frames that it will have."""

    raw: RawEpisode
    columns: tuple[Column, ...]
    length: int
    tasks: tuple[tuple[str, int], ...]
    """Each task text, and how many frames in a row have it."""
    stride: Fraction
    """How many steps lie between two frames."""
    task_from: str
    steps: int
    """How many frames it would have without `resample`, `every_nth` and `trim`."""
    expected: Expected
    trimmed: tuple[int, int] = (0, 0)
    """How many frames `trim` has cut from its start and from its end."""
    identity: str = ""
    mapped_identity: str = ""
    """As a `ListedEpisode` has them, if it has been read."""
    piece: Piece | None = None
    """If a review cuts it. `trimmed` then counts the frames that are cut away too."""

    def within(self, frames: range) -> "PlannedEpisode":
        """With these of its frames, which may reach into those that are cut away."""
        trimmed = self.trimmed[0] + frames.start, self.trimmed[1] + self.length - frames.stop
        return replace(self, length=len(frames), tasks=runs_within(self.tasks, frames), trimmed=trimmed, piece=None)

    @property
    def uncut(self) -> "PlannedEpisode":
        piece = self.piece
        return self.within(range(-piece.frames.start, piece.length - piece.frames.start)) if piece else self

    @property
    def success(self) -> bool | None:
        """As its last frame is to show it. Only the last piece ends as the episode did."""
        return self.raw.facts.success and not (self.piece and self.piece.owned.stop < self.piece.length)

    @property
    def kept(self) -> Steps:
        """The steps that become its frames."""
        return steps_from(self.trimmed[0] * self.stride, self.stride, self.length)

    @property
    def folds(self) -> bool:
        """Whether any column takes in rows that no frame shows."""
        streams, kept = {stream.key: stream for stream in self.raw.streams}, self.kept
        inputs = ((column, streams[source.key]) for column in self.columns for source in column.inputs)
        return any(column.follow(stream, kept) is not Follow.SAMPLE for column, stream in inputs)

    def reading(self, reader: StreamReader) -> Reading:
        streams = {stream.key: stream for stream in self.raw.streams}
        return Reading(reader, streams, self.kept, self.piece)


def runs_within(runs: tuple[tuple[str, int], ...], frames: range) -> tuple[tuple[str, int], ...]:
    """Each text, and how many of these frames have it. The first and the last text reach beyond the episode."""
    ends = [min(max(end, frames.start), frames.stop) for end in accumulate(count for _, count in runs[:-1])]
    spans = zip(runs, pairwise([frames.start, *ends, frames.stop]), strict=True)
    return tuple((text, stop - start) for (text, _), (start, stop) in spans if stop > start)


@dataclass
class Plan:
    """What converting would make: the episodes that fit, what they share, and remarks on the others."""

    episodes: list[PlannedEpisode] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)
    """The sources that the settings leave out, with their signatures."""
    unsound: dict[str, str] = field(default_factory=dict)
    """The same for those that are set aside because their own data shows that they would be wrong."""
    fps: Fraction | None = None
    """After `resample` or `every_nth`."""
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


def make_plan(survey: Survey, name: str, finder: SchemaFinder, undecided: Collection[str] = ()) -> Plan:
    """`where` is not asked about the `undecided` attributes."""
    plan, settings = Plan(), finder.settings
    found = _all_episodes(survey, plan)
    episodes, plan.excluded, remarks = select(found, settings, undecided)
    plan.used |= {(key, name) for key in NAMING for raw in found for name in entries_naming(key, raw, settings)}
    candidates = finder.run(episodes)
    plan.fps, plan.schema, plan.choices = finder.fps, finder.schema if candidates else "", finder.sampler.choices
    plan.left_out, plan.kept_features = plan.left_out | finder.left_out, finder.kept_features
    for folder in ("", *settings._folders):
        _check_entries(folder, finder, episodes, plan, [raw for raw in found if raw.problem])
    interrupted = {(path,) for path, contents in survey.contents.items() if contents.was_interrupted}
    for remark in remarks:
        is_interrupted = remark.kind == "unreadable" and remark.episodes in interrupted
        plan.remarks.append(replace(remark, kind=INTERRUPTED) if is_interrupted else remark)
    plan.remarks += finder.remarks
    spoiled = {remark.episodes[0] for remark in finder.remarks if remark.kind == "lost_chunks"}
    plan.unsound = {raw.source: raw.signature for raw in found if raw.is_unsound or raw.source in spoiled}
    asked = {name.casefold() for name in settings.where}
    for key, value in ((key.casefold(), value) for raw in survey.episodes for key, value in attributes_of(raw).items()):
        plan.used |= {("attribute", key), *[(f"where {key}", str(value))] * (key in asked)}
    if candidates:
        _report(candidates, settings, plan)
        _add_episodes(candidates, settings, name, plan, finder.sampler)
    videos = [path for path in survey.listing.files if path.lower().endswith((".mp4", ".avi", ".mkv", ".svo"))]
    if videos and plan.episodes and not any(column.picture for column in plan.columns):
        text = f"There is no camera in the recordings, and the videos beside them are not read: {some(videos, 3)}."
        plan.remarks.append(notice("unread_videos", text))
    order = {episode.source: number for number, episode in enumerate(episodes)}
    plan.remarks.sort(key=lambda remark: order.get(remark.episodes[0], -1) if remark.level == Level.SET_ASIDE else -1)
    return plan


def _all_episodes(survey: Survey, plan: Plan) -> list[RawEpisode]:
    """A recording that cannot be read counts as one episode with a problem, so that `exclude` can name it."""
    problems = {path: reason for path, reason in survey.listing.refused.items() if ending(path)}
    ignored = (f"{path} was ignored: {why}." for path, why in survey.listing.refused.items() if path not in problems)
    plan.remarks += [warning("ignored", text) for text in ignored]
    for path, contents in survey.contents.items():
        problems |= {path: contents.problem} if contents.problem else {}
        plan.left_out |= contents.left_out
        plan.remarks += contents.notices
    return [RawEpisode(path, "", "", (), "", problem=problem) for path, problem in problems.items()] + survey.episodes


def _report(candidates: list[Candidate], settings: DatasetSettings, plan: Plan) -> None:
    first, remarks = candidates[0], plan.remarks
    mappings = dict.fromkeys(candidate.features.mapped for candidate in candidates)
    for lost in [candidate.raw.left_out for candidate in candidates] + [mapped.left_out for mapped in mappings]:
        plan.left_out |= lost
    remarks += [remark for mapped in mappings for remark in mapped.remarks]
    remarks += [remark for candidate in candidates for remark in candidate.raw.facts.remarks]
    unexpected = ((key, why.reason) for key, why in plan.left_out.items() if not why.is_expected)
    remarks += [about(key, notice("left_out", f"is left out: {reason}.")) for key, reason in unexpected]
    if longer := some(dict.fromkeys(key for candidate in candidates for key in candidate.aligned.one_longer)):
        remarks.append(notice("one_longer", f"{longer}: one row more than there are steps (T+1); the last is dropped."))
    if trimmed := [candidate.raw.source for candidate in candidates if candidate.aligned.trimmed]:
        remarks.append(notice("shortened", "`length_tolerance` cut the arrays to the shortest.", trimmed))
    columns = first.features.columns.values()
    pictures = {source.key for column in columns if column.is_required and column.picture for source in column.inputs}
    remarks += remarks_on([candidate.raw for candidate in candidates], first.features.mapped.required_keys, pictures)
    stored = first.raw.facts.robot_type
    plan.robot_type = (stored if stored and settings.inherited("robot_type") else settings.robot_type or stored) or None


def _add_episodes(
    candidates: list[Candidate], settings: DatasetSettings, name: str, plan: Plan, sampler: Sampler
) -> None:
    untitled, usual, shared = [], candidates[0].features.columns, {}
    kinds = [(each.features, stride_of(each), not each.raw.facts.paired_span) for each in candidates]
    alike = defaultdict(list)
    for kind, candidate in zip(kinds, candidates, strict=True):
        alike[kind].append(candidate)
    for kind, group in alike.items():
        named = [replace(column, names=usual[key].names) for key, column in kind[0].columns.items()]
        shared[kind] = tuple(resampled(named, group, kind[1], sampler))
    for kind, candidate in zip(kinds, candidates, strict=True):
        raw, step = candidate.raw, kind[1]
        steps = candidate.aligned.steps - candidate.settings.action_from_next_state
        ahead = max(step, Fraction(1)) if candidate.settings.action_from_next_state else 0
        length = math.ceil((candidate.aligned.steps - ahead) / step)
        if step < 1 and length > MAX_FRAMES:
            reason = f"it would have {length:,} frames, beyond the limit of {MAX_FRAMES:,}. Check `fps` and `resample`"
            plan.remarks.append(set_aside("unmappable", raw.source, reason))
            continue
        if length < 1:
            reason = "it has one step, so no next state to take the action from"
            plan.remarks.append(set_aside("too_short", raw.source, reason))
            continue
        task = given_task(raw, settings)
        starts = ((task, 0),) if task else raw.facts.tasks or ((name, 0),)
        untitled += [] if task or raw.facts.tasks else [raw.source]
        bounds = [0, *(min(length, -(-row // step)) for _, row in starts[1:]), length]
        spans = zip(starts, bounds, bounds[1:], strict=False)
        tasks = tuple((text, stop - start) for (text, _), start, stop in spans if stop > start)
        origin = "the settings" if task else raw.facts.task_from if raw.facts.tasks else "the dataset's name"
        columns, expected = shared[kind], candidate.features.mapped.expected
        plan.episodes.append(PlannedEpisode(raw, columns, length, tasks, step, origin, steps, expected))
    if untitled:
        text = f"No task is stored or set, so it is the dataset's name, '{name}'. Set `task`."
        plan.remarks.append(notice("no_task", text, untitled if len(untitled) < len(plan.episodes) else ()))


def _check_entries(
    folder: str, finder: SchemaFinder, episodes: list[RawEpisode], plan: Plan, unusable: list[RawEpisode]
) -> None:
    """An entry that applies to nothing is a typing mistake, unless it is a default meant for other datasets."""
    root = finder.settings
    settings, above = (root._folders[folder], root.at(posixpath.dirname(folder))) if folder else (root, None)
    episodes = [episode for episode in episodes if episode.recording.startswith(f"{folder}/".lstrip("/"))]
    inside = {id(root.at(episode.recording)) for episode in episodes}
    if not (mappings := [mapped for key, mapped in finder.mappings.items() if key[0] in inside]):
        return
    used = {entry for mapped in mappings for entry in mapped.used}
    # A starter file has these with nothing filled in, which must change nothing.
    blank = {name for name, feature in settings.features.items() if not feature.model_dump(exclude_defaults=True)}
    used |= {("features", name) for name in blank & {STATE, ACTION}}
    plan.used |= used
    streams = {stream.key: stream for episode in episodes for stream in episode.streams}
    absent = [Stream(key, "", key.rsplit("/", 1)[-1], 0, (), "") for key in {*plan.left_out, *episodes[0].left_out}]
    absent += [stream for episode in unusable for stream in episode.streams]
    columns = [column for mapped in mappings for column in mapped.columns]
    cameras = [column.inputs[0].key for column in columns if column.picture]
    choices = {"features": [column.name for column in columns], "cameras": cameras}
    for setting in ("drop", "rename", "kinds", "cameras", "features"):
        for pattern in getattr(settings, setting):
            if (setting, pattern) in used or pattern in getattr(above, setting, ()):
                continue
            idle = [*absent, *(stream for key, stream in streams.items() if setting == "drop" or key in plan.left_out)]
            if pattern in ("*", "next.success") or any(names_stream(pattern, stream) for stream in idle):
                plan.used.add((setting, pattern))
            elif not (settings.inherited(setting) or settings.inherited(setting, pattern)):
                hint = suggest(pattern, dict.fromkeys(choices.get(setting, list(streams))))
                raise RobodataError(f"`{setting}` names '{pattern}', which the recordings lack. {hint}")
