"""One training set from several datasets and folders of recordings. Video that no setting touches is copied."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from robodata_pipelines.analysis.units import unlike_units
from robodata_pipelines.engine.build import build
from robodata_pipelines.engine.guards import ALLOW_REMOVAL
from robodata_pipelines.engine.output import Output, RunOptions
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import storage_faults
from robodata_pipelines.manifest.root import V3
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.operations.holdout import Holdout, held_out_place
from robodata_pipelines.operations.members import find_paths, open_members
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import Level, about, render, warning
from robodata_pipelines.settings.files import config_layers
from robodata_pipelines.settings.layers import Layer, arguments, layer_of
from robodata_pipelines.settings.merges import MergeEntry
from robodata_pipelines.settings.options import MergeSettings
from robodata_pipelines.sources.merged import MergeSource
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import Place, current_root, locate
from robodata_pipelines.writers import WRITERS

_ONLY_IN_A_LAB = {"cropped": "Give the crops as members.", "export": "Run `robodata export` on the merge."}


def merge(
    sources: Sequence[Place | Mapping[str, Any]],
    destination: Place,
    settings: Mapping[str, Any] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    holdout: float | None = None,
    force: bool = False,
    dry_run: bool = False,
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
        given = MergeEntry.of(Layer("Arguments", {"from": listed})).members
        is_beside_file = files and "from" in files[0].values and "://" not in str(config)
        base = Path(config or "").absolute().parent if is_beside_file else None
        found = [one for wish in given for one in find_paths(wish, storage_options, None)]
        found += [one for wish in entry.members for one in find_paths(wish, storage_options, base)]
        run = RunOptions(force, workers, scheduler, progress, allow_removal, dry_run)
        members = open_members(found, entry, target.name, settle_seconds)
        result = build_merge(members, entry.settings, target, run)
        ignored = [
            about(key, warning("ignored_setting", f"is ignored, because it only works in a lab. {remedy}"))
            for key, remedy in _ONLY_IN_A_LAB.items()
            if getattr(entry.settings, key)
        ]
        return render(result, [*result._remarks, *ignored])


def build_merge(members: MergeSource, settings: MergeSettings, target: Location, run: RunOptions) -> BuildResult:
    holdout = Holdout(settings, target)
    remedy = f"List that member again, or set `keep_missing: true`. To remove its episodes, {ALLOW_REMOVAL}."
    outputs = [training := Output(target, members.name, "merge", WRITERS[V3], remedy, holdout.training_side)]
    if settings.holdout:
        side = replace(training, location=held_out_place(target), name=f"{members.name}_val")
        outputs.append(replace(side, select=holdout.held_out_side, role="For the held-out side"))
    result, *held_out = build(members, outputs, run)
    remarks = [*result._remarks, *holdout.remarks]
    if result.status == "written":
        remarks += unlike_units(Snapshot.require(current_root(target)))
    for held in held_out:
        said = set(remarks)
        remarks += [r for r in held._remarks if r.level not in (Level.NOTICE, Level.FINDING) and r not in said]
        findings = [remark for remark in held._remarks if remark.level == Level.FINDING]
        result = replace(
            result, status=held.status if held.status == "written" else result.status, holdout=render(held, findings)
        )
    return render(result, remarks)
