"""What every asset does around its operation: load the dataset, report progress, and record what it saw."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import dagster as dg

from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.operations.lab import LabConfig
from robodata_pipelines.operations.manifest import read_manifest
from robodata_pipelines.operations.results import throttled
from robodata_pipelines.orchestration.partitions import INPUT_TAG
from robodata_pipelines.orchestration.resources import Lab, plain_failures
from robodata_pipelines.orchestration.seen import conversion_key, inputs_of, read_seen, write_seen
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.recordings.settling import quiet_part
from robodata_pipelines.storage.store import current_root


class Step:
    def __init__(self, context: dg.AssetExecutionContext, lab: LabConfig) -> None:
        self._context, self.lab = context, lab
        self.dataset = lab.dataset(context.partition_key)
        self._recordings = self._quiet = ""

    @property
    def settle_seconds(self) -> float:
        """Only the planner's runs wait. A re-execution has their tags, but a person asked for it."""
        run = self._context.run
        return self.lab.settings.settle_seconds if INPUT_TAG in run.tags and not run.parent_run_id else 0

    @property
    def where(self) -> dict[str, Any]:
        """The arguments that say where an operation runs and reports."""
        settings = self.lab.settings
        return {
            "workers": settings.workers,
            "scheduler": settings.scheduler,
            "progress": throttled(self._context.log.info, 5),
        }

    def look_at_recordings(self) -> None:
        """Called before the work, so that whatever lands during it makes the partition stale."""
        dataset, built_from = self.dataset, read_seen(self.lab, self.dataset.key).entry
        if built_from not in ("", dataset.raw.name) and (self.lab.raw / built_from).exists():
            raise RobodataError(
                f"'{dataset.key}' was built from {built_from}, and now {dataset.raw.name} has that name. Rename one."
            )
        listing = discover(dataset.raw)
        self._recordings, self._quiet = listing.signature, quiet_part(listing, self.lab.settings.settle_seconds)[0]

    @cached_property
    def converted(self) -> tuple[Dataset, str]:
        """The converted dataset and its version."""
        root = current_root(self.dataset.lerobot)
        manifest = read_manifest(root)
        if manifest is None:
            raise RobodataError(f"{self.dataset.lerobot} is not built yet. Materialize lerobot_dataset first.")
        return Dataset(root), manifest.version

    def log(self, result: Any) -> None:
        for text in result.notices[:20]:
            self._context.log.info(text)
        for text in (
            *result.warnings,
            *(f"Set aside {one.source}: {one.reason}." for one in getattr(result, "rejected", ())),
        )[:20]:
            self._context.log.warning(text)

    def record(self, asset: str, version: str = "", **facts: Any) -> None:
        seen = read_seen(self.lab, self.dataset.key)
        seen.inputs[asset] = inputs_of(self.dataset.settings, self._recordings, version)[asset]
        seen.version = version or seen.version
        if "waiting" in facts:
            facts |= {"quiet": self._quiet, "entry": self.dataset.raw.name, "version": version}
            facts |= {"settings": conversion_key(self.dataset.settings)}
        vars(seen).update(facts)
        write_seen(self.lab, self.dataset.key, seen)


@contextmanager
def step_of(context: dg.AssetExecutionContext, lab: Lab) -> Iterator[Step]:
    with plain_failures():
        yield Step(context, lab.load())
