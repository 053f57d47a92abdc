"""One training set from several datasets and folders of recordings. Video that no setting touches is copied."""

import glob
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

from robodata_pipelines.engine.build import build
from robodata_pipelines.engine.guards import ALLOW_REMOVAL
from robodata_pipelines.engine.output import Output
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.engine.run import RunOptions
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import RobodataError, introduced, storage_faults
from robodata_pipelines.manifest.root import V3
from robodata_pipelines.manifest.snapshot import Snapshot, readable_root
from robodata_pipelines.operations.holdout import Holdout, NeedsHeldOutSideError, has_holdout
from robodata_pipelines.operations.recall import Asked, recall, refuse_function
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.recordings.ordering import natural
from robodata_pipelines.remarks import Level, about, render, warning
from robodata_pipelines.settings.layers import Layer
from robodata_pipelines.settings.merge_options import MergeSettings
from robodata_pipelines.settings.merges import MemberSpec, MergeEntry, weight_of
from robodata_pipelines.settings.request import Request, storable
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.sources.members import Member
from robodata_pipelines.sources.merged import MergeSource
from robodata_pipelines.sources.upstream import HELD_OUT_ENDING, held_out_place, holds_held_out, is_held_out_side
from robodata_pipelines.steps.weight import weighted
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import Place, current_root, locate
from robodata_pipelines.writers import WRITERS

_ONLY_IN_A_LAB = {"cropped": "Give the crops as members.", "export": "Run `robodata export` on the merge."}


@dataclass(frozen=True)
class MemberPlace:
    """A place that is to be a member, and the settings that were written with it."""

    location: Location
    layers: tuple[Layer, ...] = ()
    home: Location | None = None
    """Only for a lab's own dataset: where it is converted to. It is published whole, so it need not settle."""


def find_paths(spec: MemberSpec, options: Mapping[str, Any] | None, base: Path | None) -> list[MemberPlace]:
    """A path on a disk may be a glob. That skips what is held out, unless it finds nothing else."""
    place = locate(spec.text, options, base)
    if not isinstance(place, LocalLocation) or place.exists() or not glob.has_magic(spec.text):
        return [MemberPlace(place, (spec.layer,))]
    if not (paths := sorted(glob.glob(str(Path(spec.text).expanduser()), root_dir=base), key=natural)):
        where = spec.layer.where(())
        raise RobodataError(f"{where}: nothing matches {place}. Check the path, and that its disk is mounted.")
    places = [locate(path, None, base) for path in paths]
    return [MemberPlace(place, (spec.layer,)) for place in [*filterfalse(holds_held_out, places)] or places]


def by_name(places: Sequence[MemberPlace]) -> dict[str, MemberPlace]:
    """A place that is listed twice is one member, with both settings. Equal names get their folders' in front."""
    unique: dict[str, MemberPlace] = {}
    for place in places:
        before = unique.get(key := place.location.resolved(), MemberPlace(place.location))
        unique[key] = MemberPlace(before.location, before.layers + place.layers, before.home or place.home)
    paths = [str(place.location).split("/") for place in unique.values()]
    names = [path[-1] for path in paths]
    for depth in range(2, 2 + max(map(len, paths), default=0)):
        counts = Counter(names)
        for index, place in enumerate(unique.values()):
            if counts[names[index]] > 1 and not place.home:
                names[index] = "_".join(paths[index][-depth:])
    return dict(zip(names, unique.values(), strict=True))


def open_members(places: Sequence[MemberPlace], entry: MergeEntry, name: str, settle_seconds: float = 0) -> MergeSource:
    named, members = by_name(places), []
    if not named:
        raise RobodataError("A merge needs members. List them as arguments, or under `from`.")
    entry.check_names(list(named))
    for member, place in named.items():
        with introduced(f"In the member {member}"):
            if entry.settings.keep_missing and not place.location.exists():
                raise RobodataError(
                    f"{place.location} does not exist. If you have archived it, leave it out: `keep_missing` keeps its "
                    "episodes. Otherwise check the path, and that its disk is mounted."
                )
            settings = entry.for_member(member, current_root(place.location), place.layers)
            source = FolderSource(place.location, settings, 0 if place.home else settle_seconds)
            members.append(Member(member, source, place.home, weight_of(place.layers)))
    # It holds only for a whole merge, but whoever wrote it beside the recordings may archive them.
    is_archiving = any(member.source.settings.keep_missing for member in members)
    below = [Layer("A member's dataset.yaml", {"keep_missing": True})] * is_archiving
    return MergeSource(members, name, replace(entry, layers=(*below, *entry.layers)).shared, entry.settings.fill)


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
    reset: bool = False,
    settle_seconds: float = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> BuildResult:
    """Publishes the episodes of all `sources` at `destination`, and those that `holdout` takes at `<destination>_val`.

    A source is a path or URL, or a mapping with a `path` and that member's settings. `settings`, and over it the
    file `config`, are like an entry of `merges` in robodata.yaml. The members that they list are added.
    The merge remembers both and `holdout`, unless `reset` forgets them.
    """
    with storage_faults():
        target = locate(destination, storage_options)
        recalled = recall(target, "merge", Asked(settings, config, {"holdout": holdout}, reset, (), storage_options))
        entry, request = MergeEntry.of(*recalled.layers), recalled.request
        listed = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
        specs = MergeEntry.of(Layer("Arguments", {"from": listed})).members
        file = os.fspath(config or (request.config and target.follow(request.config)))
        base = Path(file).absolute().parent if "from" in request.in_config and "://" not in file else None
        places, remembered = list[MemberPlace](), dict[str, dict[str, Any]]()
        for item, spec in zip(listed, specs, strict=True):
            for place in find_paths(spec, storage_options, None):
                layer, key = spec.layer, place.location.seen_from(target)
                if not isinstance(item, Mapping) and (values := request.members.get(key)):
                    refuse_function(layer := Layer(f"What {target} remembers of {key}", values), Request(), target)
                remembered |= {key: storable(layer.values)} if layer.values else {}
                places.append(replace(place, layers=(layer,)))
        request = replace(request, members=remembered)
        places += [place for spec in entry.members for place in find_paths(spec, storage_options, base)]
        run = RunOptions(force, workers, scheduler, progress, allow_removal, dry_run, request=request)
        members = open_members(places, entry, target.name, settle_seconds)
        result = build_merge(members, entry.settings, target, run, reset)
        ignored = [
            about(key, warning("ignored_setting", f"is ignored, because it only works in a lab. {remedy}"))
            for key, remedy in _ONLY_IN_A_LAB.items()
            if getattr(entry.settings, key)
        ]
        return render(result, [*recalled.remarks, *result._remarks, *ignored])


def build_merge(
    members: MergeSource, settings: MergeSettings, target: Location, run: RunOptions, reset: bool = False
) -> BuildResult:
    holdout = Holdout(settings.holdout, reset or "holdout" in settings.model_fields_set, run, target)
    remedy = f"List that member again, or set `keep_missing: true`. To remove its episodes, {ALLOW_REMOVAL}."
    training = Output(target, members.name, "merge", WRITERS[V3], remedy)
    other = replace(training, location=held_out_place(target), name=f"{members.name}_val", role="For the held-out side")
    if is_held_out_side(target) and (target.parent / target.name.removesuffix(HELD_OUT_ENDING)).exists():
        raise RobodataError(
            f"{target} is the held-out side of a merge, which builds it. Merge into the name without "
            f"{HELD_OUT_ENDING}, or choose another destination."
        )
    before = readable_root(current_root(target))
    has_side = settings.holdout or (before and has_holdout(before)) or is_held_out_side(other.location)
    weights = {member.name: member.weight for member in members.members}

    def divide(listed: SourceEpisodes, published: Sequence[Snapshot | None]) -> list[SourceEpisodes]:
        trained, *held = holdout.divide(listed, published)
        return [weighted(trained, weights, lambda source: 1 + members.repeats[source]), *held]

    try:
        result, *held_out = build(members, [training, other] if has_side else [training], run, divide)
    except NeedsHeldOutSideError:
        result, *held_out = build(members, [training, other], run, divide)
    remarks = [*result._remarks, *holdout.remarks]
    if holdout.has_withheld and result.status == "written":
        rest = build(members, [training, other], run, divide)[0]
        result = replace(rest, changes=result.changes + rest.changes, moved=result.moved)
    held = [member.name for member in members.members if holds_held_out(member.source.location)]
    if len(held) < len(members.members) and (held := [name for name in held if name in holdout.trained_members]):
        text = "It is the held-out side of a merge, or is made from one. You have named it, so it is now training data."
        remarks.append(warning("held_out_member", text, held))
    for side in held_out:
        said, unshared = set(remarks), (Level.NOTICE, Level.FINDING)
        new = (remark for remark in side._remarks if remark not in said)
        remarks += [remark for remark in new if remark.level not in unshared or remark.kind == "kept_before"]
        findings = [remark for remark in side._remarks if remark.level == Level.FINDING]
        status = "written" if side.status == "written" else result.status
        result = replace(result, status=status, holdout=render(side, findings) if side.episodes else None)
    return render(result, remarks)
