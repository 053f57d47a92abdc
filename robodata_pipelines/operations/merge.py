"""One training set from several datasets and folders of recordings. Video that no setting touches is copied."""

import glob
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from robodata_pipelines.analysis.mapping_mistakes import unlike_units
from robodata_pipelines.engine.build import build
from robodata_pipelines.engine.guards import ALLOW_REMOVAL
from robodata_pipelines.engine.output import Output
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.engine.run import RunOptions
from robodata_pipelines.engine.source import ListedEpisode, SourceEpisodes, State
from robodata_pipelines.errors import RobodataError, counted, introduced, storage_faults
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.root import V3, DamagedManifestError
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.operations.saved_settings import readable_root
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.recordings.discovery import natural
from robodata_pipelines.recordings.signals import take_of
from robodata_pipelines.remarks import Level, Remark, about, render, warning
from robodata_pipelines.settings.layers import Layer, arguments, config_layers, layer_of
from robodata_pipelines.settings.merges import MemberSpec, MergeEntry
from robodata_pipelines.settings.options import MergeSettings
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.sources.merged import Member, MergeSource
from robodata_pipelines.steps.holdout import side
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import Place, current_root, locate
from robodata_pipelines.writers import WRITERS

_HOLDOUT = "holdout"
"""Among the choices of a training side."""
_ONLY_IN_A_LAB = {"cropped": "Give the crops as members.", "export": "Run `robodata export` on the merge."}


@dataclass(frozen=True)
class MemberPlace:
    """A place that is to be a member, and the settings that were written with it."""

    location: Location
    layers: tuple[Layer, ...] = ()
    home: Location | None = None
    """Only for a lab's own dataset: where it is converted to. It is published whole, so it need not settle."""


def find_paths(spec: MemberSpec, options: Mapping[str, Any] | None, base: Path | None) -> list[MemberPlace]:
    """A path on a disk may be a glob."""
    place = locate(spec.text, options, base)
    if not isinstance(place, LocalLocation) or place.exists() or not glob.has_magic(spec.text):
        return [MemberPlace(place, (spec.layer,))]
    if not (paths := sorted(glob.glob(str(Path(spec.text).expanduser()), root_dir=base), key=natural)):
        where = spec.layer.where(())
        raise RobodataError(f"{where}: nothing matches {place}. Check the path, and that its disk is mounted.")
    return [MemberPlace(locate(path, None, base), (spec.layer,)) for path in paths]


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
            settings = entry.for_member(member, current_root(place.location), place.layers)
            source = FolderSource(place.location, settings, 0 if place.home else settle_seconds)
            members.append(Member(member, source, place.home))
    return MergeSource(members, name, entry.shared)


def held_out_place(training: Location) -> Location:
    return training.parent / f"{training.name}_val"


class Holdout:
    """Selects a merge's training side. `remarks` are about episodes on the wrong side, as of the last call."""

    def __init__(self, settings: MergeSettings, training: Location) -> None:
        self._fraction, self._is_chosen = settings.holdout, "holdout" in settings.model_fields_set
        self._training, self._place, self.remarks = training, held_out_place(training), list[Remark]()

    def training_side(self, listed: SourceEpisodes) -> SourceEpisodes:
        training = side(listed, self._fraction, held_out=False) if self._fraction else listed
        others = [episode for episode in training.episodes if episode.state is State.OTHER_SIDE]
        if others and not training.ready:
            raise RobodataError(
                f"`holdout: {self._fraction:g}` takes all {counted(len(others), 'episode')}, so the training set would "
                "be empty. Nothing was published. Lower `holdout`, or add episodes."
            )
        held, before = _published(self._place), readable_root(current_root(self._training))
        trained = _published(self._training) if others or (held and not self._is_chosen) else []
        leaving = _among(training.ready, held)
        # An older manifest does not say whether it had a holdout.
        had_one = (before and _HOLDOUT in before.schema.choices) or {*leaving} - {*_among(training.ready, trained)}
        if had_one and not self._is_chosen:
            raise RobodataError(
                f"{self._training} was merged with a holdout, and this merge has no `holdout`, so held-out episodes "
                "would enter training. Nothing was changed. Give the same `holdout` (--holdout) again, or 0 to train "
                "on them."
            )
        if self._fraction:
            choices = training.schema.choices | {_HOLDOUT: f"{self._fraction:g}"}
            training = replace(training, schema=replace(training.schema, choices=choices))
        if not others:
            self.remarks = list(self._about_no_side(held, training, leaving))
        else:
            crossed = leaving + _among(others, trained)
            text = "It has changed sides, between the training set and the held-out set. Evaluate only policies that"
            self.remarks = [warning("changed_sides", f"{text} are trained from now on.", crossed)] * bool(crossed)
        return training

    def _about_no_side(
        self, held: Sequence[IndexEntry], training: SourceEpisodes, shared: list[str]
    ) -> Iterator[Remark]:
        """A held-out side that is published stays, since it may be the only copy of archived episodes."""
        if shared:
            text = f"It is now in the training set, but {self._place} still holds it. Do not evaluate with that."
            yield warning("no_holdout", text, shared)
        dropped = {episode.identity for episode in training.reviewed.dropped}
        if stale := [entry.source for entry in held if entry.identity in dropped]:
            text = f"A review drops it, but {self._place} cannot be empty and still holds it."
            yield warning("no_holdout", f"{text} Do not evaluate with that.", stale)
        if self._fraction and training.ready:
            outcome = f"{self._place} stays as it was" if held else "no episode is held out"
            text = f"`holdout: {self._fraction:g}` takes none of the episodes that are there, so {outcome}."
            yield warning("no_holdout", f"{text} Raise it, or add episodes.")


def _published(place: Location) -> list[IndexEntry]:
    with suppress(DamagedManifestError):
        if (snapshot := Snapshot.open(current_root(place))) and snapshot.root.operation == "merge":
            return snapshot.entries
    return []


def _among(episodes: Sequence[ListedEpisode], entries: Sequence[IndexEntry]) -> list[str]:
    """Those that are published there, under the same name or with the same content."""
    if not entries:
        return []
    takes = {take_of(entry.identity) for entry in entries} - {""}
    names = {(entry.source, entry.signature) for entry in entries}
    return [new.source for new in episodes if take_of(new.identity) in takes or (new.source, new.signature) in names]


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
        specs = MergeEntry.of(Layer("Arguments", {"from": listed})).members
        is_beside_file = files and "from" in files[0].values and "://" not in str(config)
        base = Path(config or "").absolute().parent if is_beside_file else None
        places = [place for spec in specs for place in find_paths(spec, storage_options, None)]
        places += [place for spec in entry.members for place in find_paths(spec, storage_options, base)]
        run = RunOptions(force, workers, scheduler, progress, allow_removal, dry_run)
        members = open_members(places, entry, target.name, settle_seconds)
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
        output = replace(training, location=held_out_place(target), name=f"{members.name}_val")
        select = partial(side, fraction=settings.holdout, held_out=True)
        outputs.append(replace(output, select=select, role="For the held-out side"))
    result, *held_out = build(members, outputs, run)
    remarks = [*result._remarks, *holdout.remarks]
    if result.status == "written":
        remarks += unlike_units(Snapshot.require(current_root(target)))
    for held in held_out:
        said, unshared = set(remarks), (Level.NOTICE, Level.FINDING)
        remarks += [remark for remark in held._remarks if remark.level not in unshared and remark not in said]
        findings = [remark for remark in held._remarks if remark.level == Level.FINDING]
        status = "written" if held.status == "written" else result.status
        result = replace(result, status=status, holdout=render(held, findings))
    return render(result, remarks)
