"""A copy of a dataset as LeRobot v2.1, for openpi and GR00T."""

import os
from collections.abc import Mapping
from typing import Any

from robodata_pipelines.engine.build import build
from robodata_pipelines.engine.output import Output, RunOptions
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.manifest.root import V2
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import render
from robodata_pipelines.settings.files import config_layers, resolve_settings
from robodata_pipelines.settings.layers import GivenSettings
from robodata_pipelines.settings.options import EXPORT_FORMAT, DatasetSettings
from robodata_pipelines.sources.lerobot import DatasetSource
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import Place, locate
from robodata_pipelines.writers import WRITERS


def export(
    source: Place,
    destination: Place,
    settings: GivenSettings = None,
    *,
    format: str = EXPORT_FORMAT,
    config: str | os.PathLike[str] | None = None,
    force: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> BuildResult:
    """Publishes a dataset with a table and a video for each episode. Every dataset setting applies."""
    if format.lower().removeprefix("v") != EXPORT_FORMAT.removeprefix("v"):
        raise RobodataError(f"The only format to export to is {EXPORT_FORMAT}, not '{format}'.")
    with storage_faults():
        origin, target = locate(source, storage_options), locate(destination, storage_options)
        resolved = resolve_settings(None, settings, *config_layers(config, storage_options))
        return build_export(origin, target, resolved, RunOptions(force, workers, scheduler, progress, dry_run=dry_run))


def build_export(origin: Location, target: Location, settings: DatasetSettings, run: RunOptions) -> BuildResult:
    source = DatasetSource(origin, target.name, settings, "export")
    (result,) = build(source, [Output(target, target.name, "export", WRITERS[V2])], run)
    return render(result, [remark for remark in result._remarks if remark.kind != "untrainable"])
