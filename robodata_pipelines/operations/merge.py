"""One training set from several datasets and folders of recordings. Video that no setting touches is copied."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robodata_pipelines.analysis.units import unlike_units
from robodata_pipelines.engine.loop import RunOptions, build
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import storage_faults
from robodata_pipelines.operations.holdout import Holdout
from robodata_pipelines.operations.members import find_paths, open_members
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import about, render, warning
from robodata_pipelines.settings.files import config_layers
from robodata_pipelines.settings.layers import Layer, arguments, layer_of
from robodata_pipelines.settings.merges import MergeEntry
from robodata_pipelines.settings.options import MergeSettings
from robodata_pipelines.sources.merged import MergeInput
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import Place, current_root, locate

_ONLY_IN_A_LAB = {"cropped": "Give the crops as members.", "export": "Run `robodata export` on the merge."}


def merge(
    sources: Sequence[Place | Mapping[str, Any]],
    destination: Place,
    settings: Mapping[str, Any] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    holdout: float | None = None,
    force: bool = False,
    allow_removal: bool = False,
    settle_seconds: float = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> BuildResult:
    """Publishes the episodes of all `sources` at `destination`, and those that `holdout` takes at `<destination>_val`.

    A source is a path or URL, or a mapping with a `path` and that member's settings. `settings`, and over it the
    file `config`, are like an entry of `merges` in robodata.yaml. The members that they list are added.
    """
    with storage_faults():
        target, files = locate(destination, storage_options), config_layers(config, storage_options)
        entry = MergeEntry.of(layer_of(settings), *files, arguments(holdout=holdout))
        listed = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
        given = MergeEntry.of(Layer("Arguments", {"from": listed})).wishes
        is_beside_file = files and "from" in files[0].values and "://" not in str(config)
        base = Path(config or "").absolute().parent if is_beside_file else None
        found = [one for wish in given for one in find_paths(wish, storage_options, None)]
        found += [one for wish in entry.wishes for one in find_paths(wish, storage_options, base)]
        run = RunOptions(force, workers, scheduler, progress, allow_removal)
        members = open_members(found, entry, target.name, settle_seconds)
        result = build_merge(members, entry.settings, target, run)
        ignored = [
            about(key, warning("ignored_setting", f"is ignored, because it only works in a lab. {remedy}"))
            for key, remedy in _ONLY_IN_A_LAB.items()
            if getattr(entry.settings, key)
        ]
        return render(result, [*result._remarks, *ignored])


def build_merge(members: MergeInput, settings: MergeSettings, target: Location, run: RunOptions) -> BuildResult:
    holdout = Holdout(members, settings, target, run)
    result = holdout.added_to(build("merge", members, [holdout.training_side], target, holdout.run))
    remarks = unlike_units(current_root(target)) if result.status == "written" else []
    return render(result, [*result._remarks, *remarks])
