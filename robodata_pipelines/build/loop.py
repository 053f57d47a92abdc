"""The steps that convert and crop share: lock, make the missing episodes, assemble, and publish."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from robodata_pipelines.build import card
from robodata_pipelines.build.assembly import Assembly, Blueprint, stats_options
from robodata_pipelines.build.part_cache import Ledger
from robodata_pipelines.build.pieces import Failure, PieceTask, Source
from robodata_pipelines.build.result import BuildResult, Meter, OnProgress, Progress
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.published.manifest import EpisodeRecord, Manifest
from robodata_pipelines.published.state import Published, check_apart, claim, refuse_foreign
from robodata_pipelines.recordings.model import Rejection
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.store import Store, open_store
from robodata_pipelines.workers.tasks import Workers, open_workers

_DIVIDED_PIXELS = 10_000_000
"""Beyond this, each camera of an episode is a task of its own, so that no worker idles long while the last one ends."""


@dataclass(frozen=True)
class RunOptions:
    """How a build runs. None of it changes what the output holds."""

    force: bool = False
    workers: int | None = None
    scheduler: str | None = None
    progress: OnProgress | None = None
    keep_versions: int | None = None
    started: float = field(default_factory=time.monotonic)


@contextmanager
def lock(store: Store, progress: OnProgress | None) -> Iterator[None]:
    with store.locked(
        lambda: progress(Progress(f"Waiting for another build of {store.location}")) if progress else None
    ):
        yield


@contextmanager
def open_build(source: Location, destination: Location, operation: str, run: RunOptions) -> Iterator["Build"]:
    check_apart(source, destination)
    store = open_store(destination)
    refuse_foreign(store)
    with lock(store, run.progress), open_workers(run.workers, run.scheduler) as workers:
        if workers.is_remote:
            probe = store.cache / "seen-by-workers"
            probe.write_bytes(b"")
            workers.check_access(source, probe)
        yield Build(store, claim(store, operation, run.force), workers, operation, run)


class Build:
    def __init__(self, store: Store, published: Published | None, workers: Workers, operation: str, run: RunOptions):
        self.store, self.published, self.workers, self.run = store, published, workers, run
        self.ledger = Ledger(store, published, run.force)
        self._operation = operation
        self.made: set[str] = set()

    @property
    def previous(self) -> Manifest | None:
        return self.published.manifest if self.published else None

    def make(self, sources: Sequence[Source], sample_frames: int) -> dict[str, EpisodeRecord | Failure]:
        """Every source's record, after making the parts that are not at hand."""
        outcomes: dict[str, EpisodeRecord | Failure] = {}
        missing = []
        for source in sources:
            if record := self.ledger.record(source):
                outcomes[source.name] = record
            else:
                at_hand = self.ledger.reusable(source)[0]
                missing.append((source, [part for part in source.recipes if part not in at_hand]))
        tasks = [
            PieceTask(source, parts, self.store.pieces, sample_frames)
            for source, wanted in missing
            for parts in ([[part] for part in wanted] if source.pixels(wanted) > _DIVIDED_PIXELS else [wanted])
        ]
        work = [task.source.length + task.source.pixels(task.parts) for task in tasks]
        meter = Meter(self.run.progress, "Encoding episodes", work, len(outcomes), [task.subject for task in tasks])
        light = not any(one.is_picture for source, _ in missing[:1] for one in source.features.values())
        for task, outcome in zip(tasks, self.workers.map(tasks, meter, light and len(tasks) < 200), strict=True):
            if isinstance(outcome, Failure):
                outcomes.setdefault(task.source.name, outcome)
            else:
                self.ledger.add_made(outcome)
        for source, _ in missing:
            if source.name not in outcomes:
                outcomes[source.name] = self.ledger.record(source) or Failure("it changed while it was read. Run again")
                self.made.add(source.name)
        return outcomes

    def publish(self, blueprint: Blueprint, sources: Sequence[Source], name: str, **report: Any) -> BuildResult:
        """Publishes the blueprint, unless that is what is published. `report` goes into the result."""
        result = self._result(blueprint, name, report)
        if self._is_published(blueprint):
            self.ledger.remember(sources)
            assert self.previous is not None
            return self._finished(replace(result, status="skipped"), self.previous)
        assembly = Assembly(blueprint, self.published, self.ledger, self.workers, self.run.progress)
        assembly.check_inputs()
        stage = self.store.stage()
        try:
            manifest, measurement = assembly.write(stage, self._operation)
        except BaseException:
            if isinstance(stage, LocalLocation):
                with suppress(OSError):
                    stage.remove()
            raise
        self.store.publish(stage, self.run.keep_versions)
        damaged = sorted(self.published.damaged) if self.published else []
        repaired = [f"Damaged or missing files were rebuilt: {some(damaged)}."] if damaged else []
        notices, warnings = result.notices + measurement.notices, result.warnings + measurement.warnings + repaired
        return self._finished(replace(result, notices=notices, warnings=warnings), manifest)

    def nothing_ready(self, name: str, waiting: list[str], rejected: list[Rejection]) -> BuildResult:
        episodes = self.previous.episodes if self.previous else []
        return BuildResult(
            status="skipped",
            path=str(self.store.location),
            repo_id=card.repo_id(name),
            version=self.previous.version if self.previous else "",
            episodes=len(episodes),
            frames=sum(record.length for record in episodes),
            reused=len(episodes),
            rejected=rejected,
            waiting=waiting,
        )

    def _is_published(self, blueprint: Blueprint) -> bool:
        if self.published is None or self.run.force or self.published.damaged:
            return False
        manifest, options = self.published.manifest, stats_options(blueprint.stats)
        origins = [[(one.source, one.missing) for one in records] for records in (manifest.episodes, blueprint.records)]
        # Statistics that were asked for with other options stand until the settings change.
        same_stats = options in (manifest.stats_options, manifest.settings.get("stats"))
        return manifest.version == blueprint.version and origins[0] == origins[1] and same_stats

    def _result(self, blueprint: Blueprint, name: str, report: dict[str, Any]) -> BuildResult:
        records, info, location = blueprint.records, blueprint.info, self.store.location
        if not records:
            raise RobodataError("No episode is left to publish. Check `exclude` and `only_successful`.")
        converted = sum(record.source in self.made for record in records)
        warnings = [*report.pop("warnings", ()), *(f"{one.source}: {text}" for one in records for text in one.warnings)]
        if info.videos and (long := [record.source for record in records if record.length / info.fps > 2048]):
            warnings.append(
                f"lerobot keeps time in float32, and misses frames after 2,048 s of an episode ({some(long)}). Split "
                "them with `episode_length`, or load the dataset with `tolerance_s=1e-3`."
            )
        root = str(location) if isinstance(location, LocalLocation) else "PULLED_FOLDER"
        return BuildResult(
            status="written",
            path=str(location),
            repo_id=card.repo_id(name),
            episodes=len(records),
            frames=blueprint.frames,
            converted=converted,
            converted_frames=sum(record.length for record in records if record.source in self.made),
            reused=len(records) - converted,
            fps=float(info.fps),
            features={name: feature.to_json() for name, feature in info.features.items()},
            train_command=card.train_command(info.features, card.repo_id(name), root),
            warnings=warnings,
            **report,
        )

    def _finished(self, result: BuildResult, manifest: Manifest) -> BuildResult:
        size = sum(file.size for file in manifest.files.values())
        return replace(result, version=manifest.version, size_bytes=size, seconds=time.monotonic() - self.run.started)
