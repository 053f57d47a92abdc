"""What every asset does around its operation: load the dataset, report progress, and record what it saw."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import dagster as dg

from robodata_pipelines.errors import RobodataError, printable
from robodata_pipelines.inputs.folder import FolderInput
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.seen import (
    LEROBOT,
    RAW,
    conversion_key,
    inputs_of,
    published_version,
    read_seen,
    write_seen,
)
from robodata_pipelines.orchestration.partitions import INPUT_TAG
from robodata_pipelines.orchestration.resources import Lab, plain_failures
from robodata_pipelines.progress import throttled
from robodata_pipelines.recordings.settling import quiet_part
from robodata_pipelines.remarks import Level, lines


class Step:
    """One asset's work on one dataset, in one run."""

    def __init__(self, context: dg.AssetExecutionContext, lab: LabConfig) -> None:
        self._context, self.lab = context, lab
        self.dataset = lab.dataset(context.partition_key)
        self._seen = read_seen(lab, self.dataset.key)
        self._overrides: dict[str, Any] = {}

    @property
    def _is_automatic(self) -> bool:
        """A re-execution has the planner's tags, but a person asked for it."""
        return INPUT_TAG in self._context.run.tags and not self._context.run.parent_run_id

    def overrides(self, asset: str, given: dict[str, Any]) -> dict[str, Any]:
        """The Launchpad's options. The planner's runs keep the last that worked, until the asset's inputs change."""
        unchanged = self._seen.inputs.get(asset) == inputs_of(self.dataset.settings, "", self.version)[asset]
        self._overrides = self._seen.overrides.get(asset, {}) if self._is_automatic and unchanged else given
        return self._overrides

    @property
    def where(self) -> dict[str, Any]:
        """The arguments that say where an operation runs and reports."""
        settings = self.lab.settings
        return {
            "workers": settings.workers,
            "scheduler": settings.scheduler,
            "progress": throttled(self._context.log.info, 5),
        }

    @cached_property
    def recordings(self) -> FolderInput:
        """They are listed before the work, so that whatever lands during it makes the partition stale."""
        dataset, built_from = self.dataset, self._seen.entry
        if built_from not in ("", dataset.raw.name) and (self.lab.raw / built_from).exists():
            raise RobodataError(
                f"'{dataset.key}' was built from {built_from}, and now {dataset.raw.name} has that name. Rename one."
            )
        return FolderInput(dataset.raw, dataset.settings, self.lab.settings.settle_seconds if self._is_automatic else 0)

    @cached_property
    def version(self) -> str:
        """Of the converted dataset. It is read before the work, so that a later one makes the partition stale."""
        self._seen.version, self._seen.stamp = published_version(self.dataset.lerobot, self._seen)
        if not self._seen.version:
            raise RobodataError(f"{self.dataset.lerobot} is not built yet. Materialize lerobot_dataset first.")
        return self._seen.version

    def log(self, result: object) -> None:
        for level, text in itertools.islice(lines(result), 40):
            log = self._context.log.info if level in (Level.NOTICE, Level.WAITING) else self._context.log.warning
            log(printable(f"{level}: {text}"))

    def record(self, asset: str, **facts: Any) -> None:
        """Notes what the asset was made from. `facts` are further fields of `Seen`."""
        seen, settings = read_seen(self.lab, self.dataset.key), self.dataset.settings
        if asset in (RAW, LEROBOT):
            seen.inputs[asset] = inputs_of(settings, self.recordings.listing.signature, "")[asset]
        else:
            seen.inputs[asset] = inputs_of(settings, "", self.version)[asset]
            seen.version, seen.stamp = self.version, self._seen.stamp
        if asset == LEROBOT:
            seen.quiet = quiet_part(self.recordings.listing, self.lab.settings.settle_seconds)[0]
            seen.entry, seen.settings, seen.stamp = self.dataset.raw.name, conversion_key(settings), ""
        seen.overrides[asset] = self._overrides
        write_seen(self.lab, self.dataset.key, replace(seen, **facts))


@contextmanager
def step_of(context: dg.AssetExecutionContext, lab: Lab) -> Iterator[Step]:
    with plain_failures():
        yield Step(context, lab.load())
