"""An account of what is in some recordings and what converting would make of it, without converting."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from PIL import Image

from robodata_pipelines.analysis import previews
from robodata_pipelines.analysis.findings import find_in_dataset
from robodata_pipelines.dataset.features import ACTION, BOOKKEEPING, STATE
from robodata_pipelines.deferred import schemas
from robodata_pipelines.engine.source import ListedEpisode, SourceContext
from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.recordings.mapping.plan import PlannedEpisode
from robodata_pipelines.recordings.model import Attributes, Omission, Timing
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.recordings.timing.episode import UNASKED
from robodata_pipelines.recordings.timing.report import timings
from robodata_pipelines.remarks import Finding, Level, Rejection, Remark, reasons, render, sentences, warning
from robodata_pipelines.settings.layers import SCHEMA_FILES, GivenSettings, arguments, config_layers, resolve_settings
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.sources.incremental import MappedRecordings
from robodata_pipelines.sources.lerobot import DatasetSource
from robodata_pipelines.sources.mapped import MappedSource
from robodata_pipelines.storage.places import Place, locate
from robodata_pipelines.workers.pools import open_workers
from robodata_pipelines.workers.tasks import Failure, SourceTask, Workers, extra_seconds

_STARTER = "dataset.yaml"


@dataclass(frozen=True)
class EpisodeAccount:
    """One episode, as `inspect` lists it."""

    index: int
    source: str
    frames: int
    task: str
    task_from: str = ""
    """Where the task was found."""
    member: str = ""
    """In a merge: the member that it came from."""
    attributes: Attributes = field(default_factory=dict)
    smoothness: float | None = None
    """From 0 to 1. None if it is too short, if nothing moves, or if the rate is unknown."""


@dataclass(frozen=True)
class KeyAccount:
    """One array of the recordings, and the features that it becomes."""

    key: str
    stored: str
    """The type and shape of one row."""
    features: list[str]
    kind: str = ""
    reason: str = ""
    """Why it is left out, if it is."""
    timing: Timing | None = None
    """Over all episodes, if it is paired by time."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """What `inspect` returns: the episodes and keys that it found, and what to know before converting."""

    path: str
    layout: str
    fps: float | None
    episodes: list[EpisodeAccount]
    keys: list[KeyAccount]
    rejected: list[Rejection] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """Only of a dataset."""
    _remarks: tuple[Remark, ...] = field(default=(), repr=False, compare=False)
    _hints: tuple[str, ...] = field(default=(), repr=False, compare=False)
    _most_shown: int | None = field(default=20, repr=False, compare=False)
    """Of the episodes, on a terminal. A dataset shows all, since people look an index up there."""

    @property
    def frames(self) -> int:
        return sum(episode.frames for episode in self.episodes)


@storage_faults()
def inspect(
    source: Place,
    settings: GivenSettings = None,
    *,
    config: str | os.PathLike[str] | None = None,
    fps: float | str | None = None,
    write_config: str | os.PathLike[str] | None = None,
    contact_sheet: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Inspection:
    """Lists the layout, the episodes and every key of some recordings; or each episode's source, for a dataset.

    `write_config` names a new file for a starter dataset.yaml, which gets dataset.schema.json beside it for editors.
    `contact_sheet` names a .jpg or .png for sample frames.
    """
    origin = locate(source, storage_options)
    resolved = resolve_settings(origin, settings, *config_layers(config, storage_options), arguments(fps=fps))
    if write_config and locate(write_config, storage_options).exists():
        raise RobodataError(f"{write_config} exists, and is not overwritten. Choose another name.")
    if contact_sheet and not os.fspath(contact_sheet).lower().endswith((".jpg", ".jpeg", ".png")):
        raise RobodataError(f"The contact sheet {contact_sheet} needs a name that ends in .jpg or .png.")
    with open_workers(workers, None, origin) as pool:
        folder = FolderSource(origin, resolved)
        inspection, remarks, sheet = describe(folder, bool(contact_sheet), SourceContext(pool), with_smoothness=True)
        remarks += folder.ignored_settings()
        if isinstance(folder.inner, DatasetSource):
            remarks += find_in_dataset(folder.inner.dataset, pool)
    if not (inspection.episodes or inspection._hints or any(key.timing for key in inspection.keys)):
        why = reasons(remarks) or " ".join(sentences(remarks, Level.WARNING)) or "Its recordings hold no episodes yet."
        raise RobodataError(f"{origin} has no usable episode. {why}")
    if write_config:
        file = locate(write_config, storage_options)
        (file.parent / SCHEMA_FILES[_STARTER]).write_bytes(schemas.schema_text(_STARTER).encode())
        file.write_bytes((schemas.pointer_line(_STARTER) + _starter_config(inspection, fps)).encode())
    if contact_sheet and sheet:
        kind = "PNG" if os.fspath(contact_sheet).lower().endswith(".png") else "JPEG"
        locate(contact_sheet, storage_options).write_bytes(previews.encoded(sheet, kind))
    elif contact_sheet:
        remarks.append(warning("no_camera", "There is no camera, so no contact sheet was written."))
    return render(inspection, remarks)


def describe(
    folder: FolderSource, with_sheet: bool, context: SourceContext, with_smoothness: bool = False
) -> tuple[Inspection, list[Remark], Image.Image | None]:
    """The inspection does not hold the remarks yet. The picture is a contact sheet."""
    source = folder.inner
    listed, whole = source.planned(context)
    plan, keys, episodes, remarks = whole.mapped.plan, _keys(whole.mapped), listed.ready, list(listed.remarks)
    names, members = dict[str, str](), dict[str, str]()
    if isinstance(source, DatasetSource):
        if source.snapshot and source.records:
            for name, entry in zip(source.names, source.snapshot.entries, strict=True):
                names[name], members[name] = entry.source + " (gone)" * entry.missing, entry.member
        else:
            names = dict(zip(source.names, (episode.data_file for episode in source.dataset.episodes), strict=True))
        keys = {
            name: replace(keys.get(name, KeyAccount(name, "", [name])), stored=f"{feature.dtype} {list(feature.shape)}")
            for name, feature in source.dataset.info.features.items()
        }
    elif episodes and not plan.fps:
        remarks.append(warning("no_rate", source.no_rate()))
    rows, measured = [], source.smoothness(episodes) if with_smoothness else {}
    for index, episode in enumerate(episodes):
        name, member = names.get(episode.source, episode.source), members.get(episode.source, "")
        task = episode.tasks[0][0]
        facts = episode.task_from, member, episode.attributes, measured.get(episode.source)
        rows.append(EpisodeAccount(index, name, episode.length, task, *facts))
    layout = "; ".join(dict.fromkeys(episode.layout for episode in whole.mapped.survey.episodes))
    fps = float(plan.fps) if plan.fps else None
    inspection = Inspection(path=str(folder.location), layout=layout, fps=fps, episodes=rows, keys=list(keys.values()))
    hints = {line.partition(":")[0]: line for found in whole.mapped.survey.contents.values() for line in found.hints}
    inspection = replace(inspection, _hints=tuple(hints.values()))
    inspection = replace(inspection, _most_shown=None) if isinstance(source, DatasetSource) else inspection
    return inspection, remarks, _sheet(source, episodes, context.workers, remarks) if with_sheet else None


def _keys(mapped: MappedRecordings) -> dict[str, KeyAccount]:
    plan = mapped.plan
    planned = {id(episode.columns): (episode.raw, episode.columns) for episode in reversed(plan.episodes)}
    episodes = [*reversed(planned.values())] or [(raw, ()) for raw in mapped.survey.episodes if raw.streams][:1]
    keys, ticks = dict[str, KeyAccount](), timings(mapped.survey.episodes)
    for raw, all_columns in episodes:
        for stream in (stream for stream in raw.streams if stream.key not in keys):
            columns = [column for column in all_columns if any(source.key == stream.key for source in column.inputs)]
            stored = f"{stream.dtype} {list(stream.shape)}" + (f" {stream.form}" if stream.form != "array" else "")
            stored, features = "text" if stream.form == "text" else stored, [column.name for column in columns]
            kind = ", ".join(dict.fromkeys(column.kind for column in columns))
            reason = "" if columns else plan.left_out.get(stream.key, Omission("no episode is usable")).reason
            keys[stream.key] = KeyAccount(stream.key, stored, features, kind, reason, ticks.get(stream.key))
    for key, omission in plan.left_out.items():
        keys.setdefault(key, KeyAccount(key, "", [], reason=omission.reason))
    return keys


@dataclass(frozen=True)
class _FrameTask(SourceTask[Array]):
    """Reads one picture as it would be stored, with flips and colour order applied."""

    reader: StreamReader
    episode: PlannedEpisode
    column: Column
    frame: int

    @property
    def subject(self) -> str:
        return self.episode.raw.source

    @property
    def seconds(self) -> float:
        size = max(stream.bytes_to_reach(stream.rows) for stream in self.episode.raw.streams)
        return extra_seconds(size, self.reader.folder)

    def run(self) -> Array:
        column = replace(self.column, picture=self.column.picture and replace(self.column.picture, fourth_value=None))
        with self.reader as reader:
            return next(self.episode.reading(reader).pictures(column, range(self.frame, self.frame + 1))).copy()


def _sheet(
    source: MappedSource, episodes: list[ListedEpisode], workers: Workers, remarks: list[Remark]
) -> Image.Image | None:
    places = previews.spread([episode.length for episode in episodes]) if episodes else []
    mapped, plans = source.plans([episodes[index].source for index, _ in places])
    cameras = [column.name for column in mapped.plan.columns if column.picture and column.kind != "numeric"]
    tasks, labels = [], []
    for (index, frame), episode in zip(places, plans, strict=True):
        for column in (column for column in episode.columns if column.name in cameras[: previews.MOST_CAMERAS]):
            tasks.append(_FrameTask(mapped.reader, episode, column, frame))
            labels.append(f"episode {index}, frame {frame}")
    rows: dict[str, list[previews.Tile]] = defaultdict(list)
    for task, label, picture in zip(tasks, labels, workers.map(tasks), strict=True):
        if isinstance(picture, Failure):
            remarks.append(warning("unreadable", picture.reason, [task.subject], [task.column.name]))
        else:
            rows[task.column.name].append(previews.Tile(picture, label))
    return previews.sheet(rows) if rows else None


def _starter_config(inspection: Inspection, given_fps: float | str | None) -> str:
    """A dataset.yaml that changes nothing until a line is uncommented, but for a given rate and what events suggest."""
    quoted = partial(json.dumps, ensure_ascii=False)
    fps = f"{inspection.fps:.10g}" if inspection.fps else "30  # Needed: the recordings store no rate."
    lines = ["# Settings for this dataset. Put the file in its folder as dataset.yaml, or pass it with --config.", ""]
    task = inspection.episodes[0].task if inspection.episodes else "Pick up the cube."
    has_task = any(line.startswith("task:") for line in inspection._hints)
    lines += [
        f"fps: {given_fps}" if given_fps else f"# fps: {fps}",
        *[f"# task: {quoted(task)}"] * (not has_task),
        "# robot_type: my_robot",
        "",
    ]
    if inspection._hints:
        lines += ["# These keys seem to mark the takes, and to say what each is for and how it ends. Check them."]
        lines += [*inspection._hints, ""]
    keys = [key for key in inspection.keys if not {*key.features} & {*BOOKKEEPING}]
    carried = [key for key in keys if key.features]
    lines += ["# Uncomment a key under `drop` to leave it out, or under `rename` to choose its feature's name."]
    lines += ["drop:", *(f"  # - {quoted(key.key)}" for key in carried)]
    lines += ["rename:", *(f"  # {quoted(key.key)}: {quoted(key.features[-1])}" for key in carried)]
    if lacking := [name for name in (STATE, ACTION) if not any(name in key.features for key in inspection.keys)]:
        numbers = [key for key in keys if key.kind == "numeric" or key.reason == UNASKED.reason]
        lines += ["", "# robodata cannot tell which keys make these features. Uncomment the right ones.", "features:"]
        for name in lacking:
            lines += [f"  {name}:", "    from:", *(f"      # - {quoted(key.key)}" for key in numbers)]
    if cameras := [key for key in carried if "camera" in key.kind]:
        lines += ["", "# Check the contact sheet. color_order: rgb or bgr. flip: none, vertical, horizontal or both."]
        lines += ["cameras:", *(f"  # {quoted(key.key)}: {{color_order: rgb, flip: none}}" for key in cameras)]
    return "\n".join(lines) + "\n"
