"""A copy of a dataset as LeRobot v2.1, for openpi and GR00T."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from robodata_pipelines.dataset.features import BOOKKEEPING
from robodata_pipelines.dataset.v2 import MODALITY
from robodata_pipelines.engine.assembly_v2 import V2Assembly
from robodata_pipelines.engine.loop import RunOptions, build
from robodata_pipelines.engine.offer import Offer
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import render
from robodata_pipelines.settings.files import config_layers, resolve_settings
from robodata_pipelines.settings.layers import GivenSettings
from robodata_pipelines.settings.options import EXPORT_FORMAT, DatasetSettings
from robodata_pipelines.sources.lerobot import DatasetInput
from robodata_pipelines.steps.conform import conformed
from robodata_pipelines.steps.cutting import one_video_each
from robodata_pipelines.steps.modality import for_trainers
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import Place, locate


def export(
    source: Place,
    destination: Place,
    settings: GivenSettings = None,
    *,
    format: str = EXPORT_FORMAT,
    config: str | os.PathLike[str] | None = None,
    force: bool = False,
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
        return build_export(origin, target, resolved, RunOptions(force, workers, scheduler, progress))


def build_export(origin: Location, target: Location, settings: DatasetSettings, run: RunOptions) -> BuildResult:
    modality: dict[str, Any] = {}

    def in_v2(offer: Offer) -> Offer:
        features = {name: one.plain for name, one in offer.info.features.items()} | BOOKKEEPING
        offer = one_video_each(for_trainers(conformed(offer, features, offer.tasks)))
        modality.update(offer.extras.json_files.get(MODALITY, {}))
        return offer

    run = replace(run, allow_removal=run.force, follows_source=True, assembly=V2Assembly)
    result = build("export", DatasetInput(origin, target.name, settings, is_quiet=True), [in_v2], target, run)
    # Today's lerobot trains on the source, and refuses this format.
    remarks = [one for one in result._remarks if one.kind != "untrainable"]
    return render(replace(result, modality=modality, train_command=None), remarks)
