"""Raw recordings to a LeRobot v3.0 dataset. Only what is new or changed is encoded."""

import os
from collections.abc import Mapping
from typing import Any

from robodata_pipelines.engine.build import build
from robodata_pipelines.engine.guards import ALLOW_REMOVAL
from robodata_pipelines.engine.output import Output, RunOptions
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import storage_faults
from robodata_pipelines.manifest.root import V3
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.settings.files import config_layers, resolve_settings
from robodata_pipelines.settings.layers import GivenSettings, arguments
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import Place, locate
from robodata_pipelines.writers import WRITERS


def convert(
    source: Place,
    destination: Place,
    settings: GivenSettings = None,
    *,
    config: str | os.PathLike[str] | None = None,
    fps: float | str | None = None,
    task: str | None = None,
    codec: str | None = None,
    strict: bool | None = None,
    limit: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    allow_removal: bool = False,
    settle_seconds: float = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> BuildResult:
    """Converts a recording, or a folder of them, and publishes the result whole at `destination`.

    Settings come from the folder's dataset.yaml, then `settings`, then the file `config`, then the other arguments.
    Episodes that cannot be used are listed in the result's `rejected`; with `strict`, they raise instead.
    With `dry_run`, the result's `changes` say what would happen, and nothing is encoded or written.
    """
    with storage_faults():
        origin, target = locate(source, storage_options), locate(destination, storage_options)
        given = arguments(fps=fps, task=task, codec=codec, strict=strict)
        resolved = resolve_settings(origin, settings, *config_layers(config, storage_options), given)
        run = RunOptions(force, workers, scheduler, progress, allow_removal, dry_run, limit)
        return build_convert(FolderSource(origin, resolved, settle_seconds), target, run)


def build_convert(source: FolderSource, target: Location, run: RunOptions) -> BuildResult:
    remedy = f"To have both, use `robodata merge`, or set `keep_missing: true`. To replace them, {ALLOW_REMOVAL}."
    return build(source, [Output(target, source.name, "convert", WRITERS[V3], remedy)], run)[0]
