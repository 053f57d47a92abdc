"""Puts one version together in its stage: packed files, metadata, statistics, checks, and the manifest last."""

from dataclasses import dataclass, replace

import pyarrow as pa

from robodata_pipelines.analysis import measuring
from robodata_pipelines.analysis.checks import find_problems
from robodata_pipelines.analysis.findings.examining import lacking_traits, with_traits
from robodata_pipelines.dataset import metadata
from robodata_pipelines.dataset.metadata import Pointer
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.v2 import open_any
from robodata_pipelines.dataset.video_reader import VideoReader
from robodata_pipelines.engine import card, packing
from robodata_pipelines.engine.blueprint import Blueprint
from robodata_pipelines.engine.packing import Bundle
from robodata_pipelines.engine.part_cache import PartCache
from robodata_pipelines.engine.pieces import ChecksumTask
from robodata_pipelines.errors import VerificationError, some
from robodata_pipelines.manifest.manifest import EPISODE_LISTS
from robodata_pipelines.manifest.preparation import PREPARATION
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord, FileRecord, Manifest
from robodata_pipelines.manifest.state import CARD, Published, seal
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.remarks import Remark
from robodata_pipelines.settings.options import SIZE_CAPS
from robodata_pipelines.storage.disk_store import link_or_copy
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Task, Workers


class DamageFoundError(Exception):
    """A published file that was about to be repacked is damaged. The build goes again without it."""


@dataclass
class Assembly:
    """Writes a blueprint's files. A file whose content is published already is taken over from that version."""

    blueprint: Blueprint
    published: Published | None
    cache: PartCache
    workers: Workers
    progress: OnProgress | None

    def __post_init__(self) -> None:
        published = self.published
        old = published.manifest.files.items() if published else ()
        self._reusable = {
            one.content: path for path, one in old if one.content and published and published.is_intact(path)
        }
        self._bundles: list[Bundle] = []
        self._as_they_are: list[Bundle] = []
        self._lay_out()

    def _lay_out(self) -> None:
        """Decides which files are packed, and which are copied whole."""
        blueprint, published, info = self.blueprint, self.published, self.blueprint.info
        same_caps = published is not None and all(
            getattr(published.manifest.made_with, cap) == getattr(blueprint.offer.settings, cap) for cap in SIZE_CAPS
        )
        for part in (*info.videos, TABLE):
            bundles = packing.bundle(part, blueprint.records, blueprint.task_runs, info, same_caps)
            bundles += [one for one in blueprint.copied if one.part == part]
            for number, one in enumerate(sorted(bundles, key=lambda one: one.episodes[0])):
                is_packed = len(one.origins) != 1 or one.content in self._reusable or self._can_cut(one)
                (self._bundles if is_packed else self._as_they_are).append(replace(one, number=number))
        self._whole = blueprint.files | {one.path: one.origins[0] for one in self._as_they_are}

    def _can_cut(self, bundle: Bundle) -> bool:
        """A video that cannot be cut between its episodes is copied whole, with the frames that no episode uses."""
        records, fps = [self.blueprint.records[index] for index in bundle.episodes], self.blueprint.info.fps
        parts = ((record.length, record.parts[bundle.part]) for record in records)
        spans = [(one.span[0] - one.margins[0] / fps, length + sum(one.margins)) for length, one in parts if one.span]
        with VideoReader(bundle.origins[0][0], fps) as video:
            return video.can_cut(spans)

    def _check_inputs(self) -> None:
        """Repacking would give a damaged file a fresh checksum, so its old one is compared first."""
        if self.published is None:
            return
        published, records, files = self.published, self.blueprint.records, self.published.manifest.files
        repacked = (bundle for bundle in self._bundles if bundle.content not in self._reusable)
        used = {records[index].parts[bundle.part].file for bundle in repacked for index in bundle.episodes}
        paths = sorted(used.intersection(files) - published.checked)
        found = self.workers.map([ChecksumTask(published.root / path) for path in paths], light=True)
        published.checked.update(paths)
        if bad := [path for path, one in zip(paths, found, strict=True) if one != files[path].checksum]:
            published.damaged.update(bad)
            raise DamageFoundError

    def write(self, stage: Location, manifest: Manifest) -> tuple[Manifest, list[Remark]]:
        self._check_inputs()
        files, new = self._place_files(stage)
        records = self._write_metadata(stage)
        (stage / PREPARATION).write_bytes(self.blueprint.preparation)
        dataset, offer = self._open(stage), self.blueprint.offer
        problems, unused = find_problems(dataset, self.workers, new, self.progress, records)
        if problems:
            raise VerificationError(
                f"The new version failed its checks, and was not published: {some(problems, 3)} If the source is a "
                "LeRobot dataset, check it with `robodata verify`; otherwise run again with `force`.",
                problems,
            )
        # The checks have shown that, for the new files now and for the others when they were written.
        dataset.row_starts = [record.parts[TABLE].start for record in records]
        records = with_traits(records, dataset, self.workers, self.progress)
        names, known = measuring.measurable(dataset), measuring.summaries_in(records)
        notes = self.cache.stats_notes(files)
        measurement = measuring.measure(dataset, names, offer.stats, self.workers, known, self.progress, notes)
        files |= self._write_stats(dataset, measurement)
        manifest = replace(manifest, episodes=measuring.with_summaries(records, measurement.summaries), files=files)
        return seal(stage, manifest, self.published), [*unused, *measurement.remarks]

    def _open(self, stage: Location) -> Dataset:
        return Dataset(stage)

    def _write_stats(self, dataset: Dataset, measurement: measuring.Measurement) -> dict[str, FileRecord]:
        kept = self.blueprint.offer.extras.stats
        return measuring.write_stats(dataset, dataset.root, measurement, kept, self.published)

    def _place_files(self, stage: Location) -> tuple[dict[str, FileRecord], list[str]]:
        """Every file's record, and the paths of those that are new."""
        blueprint, published = self.blueprint, self.published
        contents = {one.path: one.content for one in self._bundles} | {p: one[1] for p, one in self._whole.items()}
        files: dict[str, FileRecord] = {}
        for path, content in contents.items():
            if published and content in self._reusable:
                link_or_copy(published.root, stage, self._reusable[content], path)
                files[path] = published.manifest.files[self._reusable[content]]
        tasks: dict[str, Task[FileRecord]] = {}
        for bundle in (bundle for bundle in self._bundles if bundle.path not in files):
            spans = packing.spans_of(bundle, blueprint.records, self.cache, blueprint.info.fps)
            tasks[bundle.path] = packing.PackTask(stage / bundle.path, bundle, spans, blueprint.info)
        for path, (file, checksum) in self._whole.items():
            tasks |= {} if path in files else {path: packing.CopyTask(file, stage / path, checksum)}
        meter = Meter(self.progress, "Packing", [1] * len(tasks))
        made = self.workers.map(list(tasks.values()), meter, light=len(tasks) < 4)
        return files | dict(zip(tasks, made, strict=True)), list(tasks)

    def _write_metadata(self, stage: Location) -> list[EpisodeRecord]:
        """Returns the records, pointing at their new places."""
        blueprint, fps = self.blueprint, self.blueprint.info.fps
        records, ticks, seconds = list(blueprint.records), fps.numerator, fps.denominator
        pointers = {camera: [Pointer(0)] * len(records) for camera in (None, *blueprint.info.videos)}
        for bundle in (*self._bundles, *self._as_they_are):
            start, path = 0, bundle.path
            for index in bundle.episodes:
                record = records[index]
                part = record.parts[bundle.part]
                start += part.margins[0]
                stop = start + record.length
                span = (
                    part.span
                    if part.span and path in self._whole
                    else (start * seconds / ticks, stop * seconds / ticks)
                )
                if (part.file, part.start, part.span) != (path, start, part.span and span):
                    moved = replace(part, file=path, start=start, span=part.span and span)
                    records[index] = replace(record, parts=record.parts | {bundle.part: moved})
                pointers[None if bundle.part == TABLE else bundle.part][index] = Pointer(bundle.number, *span)
                start = stop + part.margins[1]
        texts = [list(dict.fromkeys(blueprint.tasks[task] for task, _ in runs)) for runs in blueprint.task_runs]
        table = metadata.episode_table([record.length for record in blueprint.records], texts, pointers)
        if extra := blueprint.episode_columns:
            table = pa.table(table.columns + extra.columns, table.column_names + extra.column_names)
        metadata.write_episodes(stage, table)
        metadata.write_tasks(stage, blueprint.tasks)
        for path, content in (blueprint.offer.extras.json_files | {metadata.INFO: blueprint.declared}).items():
            metadata.write_json(stage / path, content)
        if CARD not in blueprint.files:
            text = card.card(
                blueprint.info, len(blueprint.records), blueprint.frames, blueprint.tasks, blueprint.records
            )
            (stage / CARD).write_bytes(text.encode())
        return records


def with_new_notes(
    stage: Location, published: Published, wanted: Manifest, preparation: bytes, workers: Workers
) -> Manifest:
    """Stages the published files as they are, under a manifest in today's format and with today's attributes."""
    old, records = published.manifest, []
    files = {path: file for path, file in old.files.items() if not path.startswith((EPISODE_LISTS, PREPARATION))}
    for path in files:
        link_or_copy(published.root, stage, path)
    (stage / PREPARATION).write_bytes(preparation)
    for before, record in zip(old.episodes, wanted.episodes, strict=True):
        places = {name: before.parts[name] for name in record.parts}
        parts = {
            name: replace(places[name], recipe=part.recipe, digest=part.digest, span=places[name].span or part.span)
            for name, part in record.parts.items()
        }
        records.append(replace(record, parts=parts))
    if lacking_traits(records):
        records = with_traits(records, open_any(published.root), workers)
    return seal(stage, replace(wanted, episodes=records, files=files, stats_options=old.stats_options), published)
