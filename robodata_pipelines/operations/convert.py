"""Raw recordings to a LeRobot v3.0 dataset. Only what is new or changed is encoded."""

import os
from collections.abc import Mapping
from typing import Any

from robodata_pipelines.build.loop import RunOptions, open_build
from robodata_pipelines.build.result import BuildResult, OnProgress, storage_faults
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.inputs import folder as intake
from robodata_pipelines.inputs.folder import GivenSettings
from robodata_pipelines.inputs.lerobot import adopt
from robodata_pipelines.inputs.recordings import Request, convert_recordings
from robodata_pipelines.settings import layers as settings_files
from robodata_pipelines.storage.location import Place, locate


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
    """
    with storage_faults():
        origin, target = locate(source, storage_options), locate(destination, storage_options)
        layers = [intake.file_layer(config, storage_options)] if config else []
        given = settings_files.arguments(fps=fps, task=task, codec=codec, strict=strict)
        resolved = intake.resolve_settings(origin, settings, *layers, given)
        if limit is not None and limit < 1:
            raise RobodataError(f"`limit` must be at least 1, not {limit}.")
        run = RunOptions(force, workers, scheduler, progress, resolved.keep_versions)
        request = Request(origin, resolved, limit, allow_removal, settle_seconds)
        request.listing()
        with open_build(origin, target, "convert", run) as build:
            # Listed again, since the wait for the lock may have been long.
            listing = request.listing()
            if listing.lerobot_roots:
                return adopt(build, listing, resolved, request.name, limit, allow_removal, settle_seconds)
            return convert_recordings(build, listing, request)
