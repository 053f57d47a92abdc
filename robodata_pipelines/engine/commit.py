"""Publishes a planned version: its files, the checks and statistics of what is new, and the manifest last."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from robodata_pipelines.analysis.checks import find_problems
from robodata_pipelines.analysis.findings.summaries import summarize
from robodata_pipelines.analysis.measuring import measurable
from robodata_pipelines.dataset.metadata import STATS, write_json
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.engine.baselines import measure_baselines
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.plan import OutputFile, PlannedShard, VersionPlan
from robodata_pipelines.engine.statistics import ShardStatistics, Statistics
from robodata_pipelines.engine.tasks import ChecksumTask, CopyTask
from robodata_pipelines.errors import VerificationError, some
from robodata_pipelines.manifest.baselines import with_baselines
from robodata_pipelines.manifest.index import IndexEntry, encode_index
from robodata_pipelines.manifest.integrity import CONTENT_FOLDERS
from robodata_pipelines.manifest.preprocessing import PREPROCESSING
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord
from robodata_pipelines.manifest.root import FORMAT, MANIFEST_FOLDER, FileRecord, ManifestRoot, Shard
from robodata_pipelines.manifest.sharing import is_description
from robodata_pipelines.manifest.snapshot import write_root
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.release import __version__
from robodata_pipelines.remarks import Remark
from robodata_pipelines.serialization import dump
from robodata_pipelines.settings.sections import StatsSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.store import Store, link_or_copy
from robodata_pipelines.workers.tasks import Workers


class DamageFoundError(Exception):
    """A published file that was about to be repacked is damaged. The build goes again without it."""


def commit(
    store: Store,
    plan: VersionPlan,
    stats: StatsSettings | Statistics,
    keep_versions: int | None,
    cache: Cache,
    workers: Workers,
    progress: OnProgress | None,
) -> tuple[ManifestRoot, list[Remark]]:
    """`stats` are the options to measure with, or what was measured already. The plan's entries become the index's."""
    outputs, ranges = plan.writer.lay_out(plan)
    _verify_repacked(plan, outputs, workers)
    shards = plan.shards(ranges)
    if plan.published and plan.published.root.format < FORMAT:
        # Kept versions could share tables with the dataset then.
        store.unshare_kept_versions()
    with store.staging() as folder:
        stage = _Stage(folder, plan, workers, progress)
        statistics, remarks = stats if isinstance(stats, Statistics) else None, list[Remark]()
        moves_files = any(output.path != output.published for output in outputs)
        if isinstance(stats, StatsSettings) and (moves_files or not plan.is_same):
            statistics, remarks = stage.write_content(outputs, shards, stats, cache)
        else:
            stage.keep_content(outputs, shards, keeps_stats=statistics is None)
        root = stage.write_manifest(shards, statistics, cache)
    return root, [*remarks, *store.publish(folder, keep_versions)]


def _verify_repacked(plan: VersionPlan, outputs: Sequence[OutputFile], workers: Workers) -> None:
    """Repacking would give a damaged file a fresh checksum, so its old one is compared first."""
    if published := plan.published:
        paths = sorted({path for output in outputs for path in output.repacks} - published.checked)
        checksums = workers.map([ChecksumTask(published.folder / path) for path in paths], light=True)
        published.checked.update(paths)
        files = published.root.files
        if damaged := {path for path, now in zip(paths, checksums, strict=True) if now != files[path].checksum}:
            published.damaged.update(damaged)
            raise DamageFoundError


@dataclass
class _Stage:
    """The folder in which the next version is put together."""

    folder: Location
    plan: VersionPlan
    workers: Workers
    progress: OnProgress | None

    def __post_init__(self) -> None:
        self._files: dict[str, FileRecord] = {}
        self._checked: Dataset | None = None

    def _take_over(self, paths: Mapping[str, str]) -> None:
        """By new path: the published one."""
        if published := self.plan.published:
            paths = {path: old for path, old in paths.items() if path not in self._files}
            link_or_copy(published.folder, self.folder, paths)
            self._files |= {path: published.root.files[old] for path, old in paths.items()}

    def _write(self, path: str, content: bytes) -> None:
        (self.folder / path).write_bytes(content)
        self._files[path] = FileRecord.of(content)

    def keep_content(self, outputs: Sequence[OutputFile], shards: Sequence[PlannedShard], keeps_stats: bool) -> None:
        plan, published = self.plan, self.plan.published
        assert published
        renewed = [*CONTENT_FOLDERS, MANIFEST_FOLDER]
        renewed += [PREPROCESSING] * bool(plan.preprocessing) + [STATS] * (not keeps_stats)
        others = (path for path in published.root.files.keys() - published.extras if not path.startswith((*renewed,)))
        others = (path for path in others if not is_description(path))
        self._take_over({output.path: output.published for output in outputs} | {path: path for path in others})
        if keeps_stats:
            plan.root = replace(plan.root, stats_options=published.root.stats_options)
        changed = (index for shard in shards if shard.is_changed for index in shard.episodes)
        if any(not plan.record(index).parts[TABLE].summary for index in changed):
            self._summarize(plan.writer.open(published.folder, None))

    def write_content(
        self, outputs: Sequence[OutputFile], shards: Sequence[PlannedShard], options: StatsSettings, cache: Cache
    ) -> tuple[Statistics, list[Remark]]:
        plan, folder = self.plan, self.folder
        plan.is_same = False
        self._place([*outputs, *(self._side_file(path, *source) for path, source in plan.side_files.copied.items())])
        for path, content in plan.json_files.items():
            write_json(folder / path, content)
        for path, made in plan.extras.made_files.items():
            self._write(path, made)
        plan.writer.write_metadata(folder, plan)
        measuring = ShardStatistics(plan, shards, measurable(plan.info), options, cache)
        for shard in measuring.stale:
            shard.is_changed = True
        changed, dataset, remarks = [shard for shard in shards if shard.is_changed], None, []
        self._keep_shards(shards)
        plan.writer.write_shards(folder, plan, changed, None)
        if changed:
            dataset = self._checked = plan.writer.open(folder, changed)
            remarks = self._check(dataset, [output for output in outputs if output.task])
            # The checks have shown that, for the new files now and for the others when they were written.
            dataset.row_starts = [plan.record(index).parts[TABLE].start for index in dataset.numbers]
            self._summarize(dataset)
        open_all = partial(plan.writer.open, folder, None)
        statistics = measuring.measure(dataset, open_all, plan.extras.stats, self.workers, self.progress)
        plan.writer.check_values(plan, statistics.measurement.not_finite)
        return statistics, [*remarks, *statistics.measurement.remarks]

    def _side_file(self, path: str, source: Location, checksum: str) -> OutputFile:
        published = self.plan.published
        if published and published.is_intact(path) and published.root.files[path].content == checksum:
            return OutputFile(path, path)
        return OutputFile(path, task=partial(CopyTask, source, checksum, None))

    def _place(self, outputs: Sequence[OutputFile]) -> None:
        self._take_over({output.path: output.published for output in outputs if output.published})
        tasks = {output.path: output.task(self.folder / output.path) for output in outputs if output.task}
        meter = Meter(self.progress, "Packing", [1] * len(tasks))
        self._files |= zip(tasks, self.workers.map(list(tasks.values()), meter, light=len(tasks) < 4), strict=True)

    def _keep_shards(self, shards: Sequence[PlannedShard]) -> None:
        kept = [shard.old for shard in shards if shard.old and not shard.is_changed]
        self._take_over({path: path for old in kept for path in (old.episode_file, old.episode_list) if path})

    def _check(self, dataset: Dataset, new: Sequence[OutputFile]) -> list[Remark]:
        other_frames = {output.path: output.other_frames for output in new}
        steady = {output.path for output in new if output.is_steady}
        problems, remarks = find_problems(dataset, self.workers, other_frames, self.progress, other_frames, steady)
        if problems:
            raise VerificationError(
                f"The new version failed its checks, and was not published: {some(problems, 3)} If the source is a "
                "LeRobot dataset, check it with `robodata verify`; otherwise run again with `force`.",
                problems,
            )
        return remarks

    def _summarize(self, dataset: Dataset) -> None:
        plan = self.plan
        lacking = [place for place, index in enumerate(dataset.numbers) if not plan.record(index).parts[TABLE].summary]
        for place, summary in summarize(dataset, lacking, self.workers, self.progress).items():
            index = dataset.numbers[place]
            plan.place(index, TABLE, replace(plan.record(index).parts[TABLE], summary=summary))

    def write_manifest(
        self, shards: Sequence[PlannedShard], statistics: Statistics | None, cache: Cache
    ) -> ManifestRoot:
        """With the statistics. It records every file, and brings over the user's own."""
        plan, published = self.plan, self.plan.published
        for shard in shards:
            shard.is_changed |= bool(statistics and shard.number in statistics.episodes)
        self._keep_shards(shards)
        changed = [shard for shard in shards if shard.is_changed]
        episode_files = plan.writer.write_shards(self.folder, plan, changed, statistics.episodes if statistics else {})
        if statistics:
            write_json(self.folder / STATS, plan.writer.declare_stats(statistics.kept | statistics.measurement.stats))
        if plan.preprocessing:
            baselines = measure_baselines(plan, shards, self._open, cache, self.workers)
            self._write(PREPROCESSING, with_baselines(plan.preprocessing, plan.version, baselines))
        written = [self._write_list(shard, episode_files.get(shard.number, "")) for shard in shards]
        index = self._write_by_checksum("index-{}.parquet", encode_index(plan.entries))
        for path, content in plan.descriptions.items():
            self._write(path, content)
        # An edited card is renewed, but stays out of the manifest, so that the next build knows it as edited too.
        extras = published.extras - plan.extras.made_files.keys() if published else set()
        files = {}
        for path, entry in sorted(self.folder.walk().items()):
            if path not in extras:
                record = self._files.get(path) or FileRecord(entry.size, "", (self.folder / path).checksum())
                files[path] = replace(record, stamp=entry.stamp)
        if published:
            link_or_copy(published.folder, self.folder, {path: path for path in extras - plan.descriptions.keys()})
        root = replace(plan.root, format=FORMAT, tool=__version__, time=time.time(), version=plan.version)
        write_root(self.folder, root := replace(root, index=index, shards=written, files=files))
        return root

    def _open(self, shards: Sequence[PlannedShard]) -> Dataset:
        """At least these shards."""
        if self._checked and {shard.episodes.start for shard in shards} <= set(self._checked.numbers):
            return self._checked
        return self.plan.writer.open(self.folder, shards)

    def _write_list(self, shard: PlannedShard, episode_file: str) -> Shard:
        plan = self.plan
        if shard.old and not shard.is_changed:
            return shard.old
        records = [plan.record(index) for index in shard.episodes]
        for index in (index for index in shard.episodes if index in plan.records):
            plan.entries[index] = IndexEntry.of(plan.records[index], plan.entries[index].key)
        episode_list = self._write_by_checksum("episodes-{}.json", dump(records, list[EpisodeRecord]))
        return replace(plan.shard_record(shard), episode_list=episode_list, episode_file=episode_file)

    def _write_by_checksum(self, template: str, content: bytes) -> str:
        """So a reader never takes another version's file for this one's."""
        self._write(path := MANIFEST_FOLDER + template.format(FileRecord.of(content).checksum), content)
        return path
