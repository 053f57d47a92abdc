"""What every asset does around its operation: load the dataset, report progress, and record what it saw."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import dagster as dg

from robodata_pipelines.build.result import throttled
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.seen import conversion_key, inputs_of, published_version, read_seen, write_seen
from robodata_pipelines.orchestration.partitions import INPUT_TAG
from robodata_pipelines.orchestration.resources import Lab, plain_failures
from robodata_pipelines.published.manifest import MANIFEST, read_manifest
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.recordings.settling import quiet_part
from robodata_pipelines.storage.store import current_root


class Step:
    def __init__(self, context: dg.AssetExecutionContext, lab: LabConfig) -> None:
        self._context, self.lab = context, lab
        self.dataset = lab.dataset(context.partition_key)
        self._recordings = self._quiet = ""
        self._overrides: dict[str, Any] = {}

    @property
    def _is_automatic(self) -> bool:
        """A re-execution has the planner's tags, but a person asked for it."""
        return INPUT_TAG in self._context.run.tags and not self._context.run.parent_run_id

    @property
    def settle_seconds(self) -> float:
        return self.lab.settings.settle_seconds if self._is_automatic else 0

    def overrides(self, asset: str, given: dict[str, Any]) -> dict[str, Any]:
        """The Launchpad's options. The planner's runs keep the last that worked, until the asset's inputs change."""
        seen = read_seen(self.lab, self.dataset.key)
        unchanged = seen.inputs.get(asset) == inputs_of(self.dataset.settings, "", self.converted[1])[asset]
        self._overrides = seen.overrides.get(asset, {}) if self._is_automatic and unchanged else given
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
        seen.overrides[asset] = self._overrides
        if version:
            entry = (current_root(self.dataset.lerobot) / MANIFEST).entry()
            # The stamp is taken first, so that it never vouches for a version that came after this step's.
            is_current = published_version(self.dataset.lerobot) == version
            seen.version, seen.stamp = version, entry.signature if entry and is_current else ""
        if "waiting" in facts:
            facts |= {"quiet": self._quiet, "entry": self.dataset.raw.name, "version": version}
            facts |= {"settings": conversion_key(self.dataset.settings)}
        vars(seen).update(facts)
        write_seen(self.lab, self.dataset.key, seen)


@contextmanager
def step_of(context: dg.AssetExecutionContext, lab: Lab) -> Iterator[Step]:
    with plain_failures():
        yield Step(context, lab.load())
