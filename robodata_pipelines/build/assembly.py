"""Puts one version together in its stage: packed files, metadata, statistics, checks, and the manifest last."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

import robodata_pipelines
from robodata_pipelines.analysis import checks, measuring
from robodata_pipelines.build import card, packing
from robodata_pipelines.build.part_cache import Ledger, is_piece
from robodata_pipelines.build.pieces import ChecksumTask
from robodata_pipelines.build.result import Meter, OnProgress, VerificationError
from robodata_pipelines.dataset import metadata
from robodata_pipelines.dataset.metadata import Info, Pointer
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.errors import some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.published.manifest import MANIFEST, TABLE, EpisodeRecord, FileRecord, Manifest, dump
from robodata_pipelines.published.state import CARD, Published
from robodata_pipelines.settings.options import StatsSettings
from robodata_pipelines.storage.disk_store import carry
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Task, Workers


@dataclass(frozen=True)
class Copied:
    """What a version takes from another v3.0 dataset as it is."""

    files: dict[str, tuple[Location, str]] = field(default_factory=dict)
    """By path: the file, and its checksum."""
    videos: dict[str, list[Pointer]] = field(default_factory=dict)
    episode_columns: pa.Table | None = None
    stats: metadata.Stats = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """All that a version is made of."""

    info: Info
    records: list[EpisodeRecord]
    stats: StatsSettings
    settings: dict[str, Any]
    tasks: list[str]
    task_runs: list[packing.TaskRuns]
    copied: Copied = Copied()
    notes: dict[str, Any] = field(default_factory=dict)
    """Further JSON files, by path."""
    schema: str = ""
    decisions: dict[str, str] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)

    @property
    def frames(self) -> int:
        return sum(record.length for record in self.records)

    @property
    def declared(self) -> dict[str, Any]:
        return self.info.to_json(len(self.records), self.frames, len(self.tasks))

    @property
    def version(self) -> str:
        parts = [{name: part.id for name, part in record.parts.items()} for record in self.records]
        files = {path: content for path, (_, content) in self.copied.files.items()}
        columns = self.copied.episode_columns.to_pydict() if self.copied.episode_columns else None
        return fingerprint(self.declared, parts, self.tasks, self.task_runs, files, columns, self.notes)[:16]


def features_key(info: Info) -> str:
    return fingerprint({name: (feature.dtype, feature.shape) for name, feature in info.features.items()}, info.fps)


class DamageFoundError(Exception):
    """A published file that was about to be repacked is damaged. The build goes again without it."""


@dataclass
class Assembly:
    blueprint: Blueprint
    published: Published | None
    ledger: Ledger
    workers: Workers
    progress: OnProgress | None

    def __post_init__(self) -> None:
        blueprint, published = self.blueprint, self.published
        caps = ("data_files_size_in_mb", "video_files_size_in_mb")
        same_caps = bool(published) and all(
            published.manifest.settings.get(cap) == blueprint.settings.get(cap) for cap in caps if published
        )
        self._bundles = [
            bundle
            for part in (*blueprint.info.videos, TABLE)
            if part not in blueprint.copied.videos
            for bundle in packing.bundle(part, blueprint.records, blueprint.task_runs, blueprint.info, same_caps)
        ]
        old = published.manifest.files.items() if published else ()
        self._reusable = {
            one.content: path for path, one in old if one.content and published and published.is_sound(path)
        }

    def check_inputs(self) -> None:
        """Repacking would give a damaged file a fresh checksum, so its old one is compared first."""
        if self.published is None:
            return
        published, records = self.published, self.blueprint.records
        repacked = (bundle for bundle in self._bundles if bundle.content not in self._reusable)
        parts = (records[index].parts[bundle.part] for bundle in repacked for index in bundle.episodes)
        paths = sorted({part.file for part in parts if not is_piece(part)} - published.checked)
        found = self.workers.map([ChecksumTask(published.root / path) for path in paths], light=True)
        published.checked.update(paths)
        if bad := [
            path for path, one in zip(paths, found, strict=True) if one != published.manifest.files[path].checksum
        ]:
            published.damaged.update(bad)
            raise DamageFoundError

    def write(self, stage: Location, operation: str) -> tuple[Manifest, measuring.Measurement]:
        blueprint = self.blueprint
        files, new = self._place_files(stage)
        records = self._write_metadata(stage)
        dataset = Dataset(stage)
        if problems := checks.find_problems(dataset, self.workers, new, blueprint.copied.files, self.progress):
            raise VerificationError(
                f"The new version failed its checks, and was not published: {some(problems, 3)} If the source is a "
                "LeRobot dataset, check it with `robodata verify`; otherwise run again with `force`.",
                problems,
            )
        names, known = measuring.measurable(dataset), measuring.summaries_in(records)
        measurement = measuring.measure(dataset, names, blueprint.stats, self.workers, known, self.progress)
        measuring.write_stats(dataset, stage, measurement, blueprint.copied.stats)
        manifest = Manifest(
            tool=robodata_pipelines.__version__,
            operation=operation,
            version=blueprint.version,
            settings=blueprint.settings,
            stats_options=stats_options(blueprint.stats),
            features=features_key(blueprint.info),
            schema=blueprint.schema,
            decisions=blueprint.decisions,
            labels=blueprint.labels,
            episodes=measuring.with_summaries(records, measurement.summaries),
            files=files,
        )
        return seal(stage, manifest, self.published), measurement

    def _place_files(self, stage: Location) -> tuple[dict[str, FileRecord], list[str]]:
        blueprint, published = self.blueprint, self.published
        wanted: dict[str, tuple[str, Task[FileRecord]]] = {}
        for bundle in self._bundles:
            spans = (
                []
                if bundle.content in self._reusable
                else packing.spans_of(bundle, blueprint.records, self.ledger.locate)
            )
            wanted[bundle.path] = bundle.content, packing.PackTask(stage / bundle.path, bundle, spans, blueprint.info)
        for path, (source, content) in blueprint.copied.files.items():
            wanted[path] = content, packing.CopyTask(source, stage / path, content)
        files, tasks = {}, {}
        for path, (content, task) in wanted.items():
            if published and content in self._reusable:
                carry(published.root, stage, self._reusable[content], path)
                files[path] = published.manifest.files[self._reusable[content]]
            else:
                tasks[path] = task
        made = self.workers.map(
            list(tasks.values()), Meter(self.progress, "Packing", [1] * len(tasks)), light=len(tasks) < 4
        )
        return files | dict(zip(tasks, made, strict=True)), list(tasks)

    def _write_metadata(self, stage: Location) -> list[EpisodeRecord]:
        """Returns the records, pointing at their new places."""
        blueprint, fps = self.blueprint, self.blueprint.info.fps
        parts = [dict(record.parts) for record in blueprint.records]
        pointers: dict[str | None, list[Pointer]] = {None: []} | {camera: [] for camera in blueprint.info.videos}
        pointers.update(blueprint.copied.videos.items())
        for bundle in self._bundles:
            start, path = 0, bundle.path
            for index in bundle.episodes:
                stop = start + blueprint.records[index].length
                parts[index][bundle.part] = replace(parts[index][bundle.part], file=path, start=start)
                pointer = Pointer(bundle.number, float(start / fps), float(stop / fps))
                pointers[None if bundle.part == TABLE else bundle.part].append(pointer)
                start = stop
        texts = [list(dict.fromkeys(blueprint.tasks[task] for task, _ in runs)) for runs in blueprint.task_runs]
        table = metadata.episode_table([record.length for record in blueprint.records], texts, pointers)
        extra = blueprint.copied.episode_columns
        for name in extra.column_names if extra else ():
            table = table.append_column(name, extra[name])  # type: ignore[index]
        metadata.write_episodes(stage, table)
        metadata.write_tasks(stage, blueprint.tasks)
        for path, content in (blueprint.notes | {metadata.INFO: blueprint.declared}).items():
            metadata.write_json(stage / path, content)
        if CARD not in blueprint.copied.files:
            text = card.card(blueprint.info, len(blueprint.records), blueprint.frames, blueprint.tasks)
            (stage / CARD).write_bytes(text.encode())
        return [replace(record, parts=own) for record, own in zip(blueprint.records, parts, strict=True)]


def stats_options(settings: StatsSettings) -> dict[str, Any]:
    return settings.model_dump(exclude={"features"})


def number_tasks(records: Sequence[EpisodeRecord]) -> tuple[list[str], list[packing.TaskRuns]]:
    """By first appearance, so that an append renumbers none."""
    numbers: dict[str, int] = {}
    runs = [[(numbers.setdefault(text, len(numbers)), count) for text, count in record.tasks] for record in records]
    return list(numbers), runs


def seal(stage: Location, manifest: Manifest, published: Published | None) -> Manifest:
    """Records every file in the stage, brings over the user's own, and writes the manifest."""
    extras = published.extras if published else set()
    files = {}
    for path, entry in sorted(stage.walk().items()):
        if path not in extras:
            known = manifest.files.get(path) or FileRecord(entry.size, "", (stage / path).checksum())
            files[path] = replace(known, stamp=entry.stamp)
    for path in extras if published else ():
        (published.root / path).copy_to(stage / path)  # type: ignore[union-attr]
    manifest = replace(manifest, files=files)
    (stage / MANIFEST).write_bytes(dump(manifest))
    return manifest
