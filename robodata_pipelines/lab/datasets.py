"""A lab's datasets: the state of each, and building its assets. Dagster and `robodata build` both call this."""

import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.engine.run import RunOptions
from robodata_pipelines.errors import PassingError, RobodataError
from robodata_pipelines.lab.config import LabConfig, LabDataset
from robodata_pipelines.lab.flags import SECTIONS, asked_for
from robodata_pipelines.lab.outputs import OutputState, last_inputs, read_output, record
from robodata_pipelines.lab.staleness import CROPPED, LEROBOT, STATS, DatasetState, ListingSummary, fingerprints_of
from robodata_pipelines.lab.watching import FolderWatch
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.manifest.root import BuildInputs, DamagedManifestError
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.operations.builds import build_convert, build_crop
from robodata_pipelines.operations.recall import Recalled, recall
from robodata_pipelines.operations.stats import StatsJob, StatsResult
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.recordings.discovery import Listing, discover
from robodata_pipelines.recordings.settling import INCOMPLETE, is_quiet, quiet_part
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.settings.decisions import REVIEW
from robodata_pipelines.settings.layers import SETTINGS_FILES, overridden
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.request import Request
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import cache_of, current_root

SLOW_SECONDS = 10
"""The sensor waits no longer for a listing."""
Flags = Mapping[str, Any] | None


def _as_converted(lab: LabConfig, dataset: LabDataset, reset: bool = False) -> tuple[LabDataset, Recalled]:
    """With the `--config` that its conversion remembers. Its flags are applied already, so they make nothing stale."""
    asked = asked_for(lab, dataset, STATS)
    recalled = recall(dataset.lerobot, "convert", replace(asked, request=Request()) if reset else asked)
    return replace(dataset, settings=overridden(dataset.settings, recalled.given)), recalled


def read_state(lab: LabConfig, key: str, thorough: bool = False, allow_removal: bool = False) -> DatasetState:
    """It opens no recording. `thorough` also looks into the outputs, which costs too much for every few seconds."""
    dataset, recordings, settle_seconds = _as_converted(lab, lab.dataset(key))[0], None, lab.settings.settle_seconds
    watch, chunks = FolderWatch.of(dataset.lerobot, "convert", 0 if allow_removal else settle_seconds), ""
    if key in lab.entries:
        listing = discover(current_root(dataset.raw), dataset.settings.episode_folders)
        folders = watch.look({"": (dataset.raw, listing)})
        recordings = replace(summarize(_without_leftovers(listing, dataset), settle_seconds), folders=folders)
        chunks = listing.chunk_signature() if thorough and is_published(dataset.lerobot) else ""
    else:
        # The wait starts again when the folder is back.
        watch.look({})
        lab.require_raw()
    return DatasetState(
        settings=dataset.settings,
        recordings=recordings,
        converted=read_output(dataset.lerobot, "convert", "stats", thorough=thorough),
        cropped=read_output(dataset.cropped, "crop", thorough=thorough) if dataset.settings.crop else OutputState(),
        chunks=chunks,
        lacked_chunks=thorough and any(Cache(cache_of(dataset.lerobot)).table(INCOMPLETE, float)),
    )


def _without_leftovers(listing: Listing, dataset: LabDataset) -> Listing:
    """Empty, if it has only the tables and pictures that archived recordings have left behind."""
    if not (dataset.settings.keep_missing and listing.has_only_folders) or dataset.settings.episode_folders:
        return listing
    with suppress(DamagedManifestError):
        if snapshot := Snapshot.open(current_root(dataset.lerobot)):
            rest = listing.beside_archived(entry.source for entry in snapshot.entries)
            return listing if rest.recordings else rest
    return listing


def summarize(listing: Listing, settle_seconds: float) -> ListingSummary:
    quiet, is_busy = quiet_part(listing, settle_seconds)
    others = [file for path, file in listing.files.items() if posixpath.basename(path) not in (*SETTINGS_FILES, REVIEW)]
    if listing.is_empty:
        # A file that is still being copied may yet get another name.
        is_busy = not all(is_quiet(entry.modified, settle_seconds, listing.taken) for entry in others)
    return ListingSummary(
        signature=listing.signature,
        quiet=quiet,
        is_busy=is_busy,
        is_empty=listing.is_empty and not listing.refused,
        has_other_files=bool(others),
        modified=max(listing.times.values(), default=0),
    )


@dataclass(frozen=True)
class AppliedSettings:
    """The settings that an asset was built with, and the inputs that it recorded."""

    settings: DatasetSettings
    inputs: BuildInputs
    ended: Mapping[str, Any]
    """The flags that held until this build."""


class DatasetBuilder:
    """Builds one dataset's assets. With `settles`, episodes that may still be growing are left for later."""

    def __init__(
        self, lab: LabConfig, key: str, settles: bool, progress: OnProgress | None, reset: bool = False
    ) -> None:
        """`reset` forgets what the conversion remembers."""
        self.lab, self._in_files, self.is_gone = lab, lab.dataset(key, reset), key not in lab.entries
        self.dataset, self.recalled = _as_converted(lab, self._in_files, reset)
        self._run = RunOptions(workers=lab.settings.workers, scheduler=lab.settings.scheduler, progress=progress)
        self._settle_seconds = lab.settings.settle_seconds if settles else 0

    @cached_property
    def is_archived(self) -> bool:
        """Whether there are no recordings to convert, and whatever is published is to stay."""
        if self.is_gone:
            self.lab.require_raw()
            return True
        is_built = is_published(self.dataset.lerobot)
        if is_built and not self.dataset.settings.keep_missing:
            # That spares a listing.
            return False
        listing = _without_leftovers(self.recordings.contents, self.dataset)
        return summarize(listing, 0).has_nothing_to_convert(self.dataset.settings, is_built)

    def check_archive(self) -> None:
        if self.is_archived and read_output(self.dataset.lerobot, thorough=True).is_damaged:
            raise PassingError(
                f"{self.dataset.lerobot} has lost files, and its recordings are gone. Restore either from a backup. "
                "`robodata verify` names the files."
            )

    @cached_property
    def recordings(self) -> FolderSource:
        dataset, last = self.dataset, last_inputs(self.dataset.lerobot, "convert")
        if last and last.entry not in ("", dataset.raw.name) and (self.lab.raw / last.entry).exists():
            raise RobodataError(
                f"The dataset '{dataset.key}' was built from {last.entry}, and now {dataset.raw.name} would make a "
                "dataset of the same name. Rename one of the two."
            )
        return FolderSource(dataset.raw, self.recalled.settings, self._settle_seconds)

    def listed(self) -> tuple[BuildInputs, list[Remark]]:
        """What a conversion would be based on now, and a warning if finding that out is slow."""
        inputs = BuildInputs(self.recordings.listing.signature, fingerprints_of(LEROBOT, self.dataset.settings))
        seconds = self.recordings.listing.seconds
        text = (
            f"Listing {self.dataset.raw} took {seconds:.0f} s, so new episodes are noticed late. Move out the files "
            "that are no recordings, or archive old recordings with `keep_missing: true`."
        )
        return inputs, [warning("slow_listing", text)] * (seconds > SLOW_SECONDS)

    def convert(self, force: bool = False, allow_removal: bool = False) -> BuildResult:
        # A fresh listing, which the build takes under its lock.
        vars(self).pop("recordings", None)
        dataset, source = self.dataset, self.recordings
        watch = FolderWatch.of(dataset.lerobot, "convert", 0 if allow_removal else self._settle_seconds)
        may_remove, chunk_signature = not watch.seconds, cache(lambda: source.listing.chunk_signature())
        if watch.has_vanished and not may_remove:
            listing = discover(current_root(dataset.raw), source.settings.episode_folders)
            may_remove = watch.look({"": (dataset.raw, listing)}).may_remove

        def inputs(remarks: Sequence[Remark]) -> BuildInputs:
            """The listing is from before the work, so that whatever lands during it makes the dataset stale."""
            quiet = quiet_part(source.listing, self.lab.settings.settle_seconds)[0]
            listed = replace(self.listed()[0], entry=dataset.raw.name, quiet=quiet, may_grow=source.may_grow)
            return replace(listed, chunks=chunk_signature()).with_outcome(remarks)

        def confirmed(remarks: Sequence[Remark]) -> BuildInputs:
            watch.confirm({"": (dataset.raw, source.listing)}, may_remove)
            return inputs(remarks)

        run = replace(self._run, force=force, allow_removal=allow_removal, inputs=confirmed)
        built = build_convert(source, dataset.lerobot, self.recalled, replace(run, waits_for_vanished=not may_remove))
        record(dataset.lerobot, "convert", inputs(built._remarks))
        return watch.explained(built)

    def stats(
        self, flags: Flags = None, reset: bool = False, force: bool = False
    ) -> tuple[StatsResult, AppliedSettings]:
        run, place = self._run, self.dataset.lerobot
        asked = asked_for(self.lab, self._in_files, STATS, flags, reset)
        recalled = recall(place, "convert", asked)
        applied = self._applied(STATS, place, recalled)
        remember = partial(Request.with_flags_of, other=recalled.request)
        job = StatsJob(place, applied.settings.stats, run.workers, run.scheduler, run.progress, inputs=applied.inputs)
        result = replace(job, remember=remember).refresh(force, applied.settings.keep_versions)
        record(place, "stats", applied.inputs)
        return result, applied

    def why_no_crop(self, flags: Flags = None) -> str:
        if not self.converted.has_pictures:
            return "The dataset has no camera."
        if flags and not self.dataset.settings.crop:
            raise RobodataError(
                "The settings say `crop: false`, so no later run would keep this crop. Remove that setting first."
            )
        return "" if self.dataset.settings.crop else "The settings say `crop: false`."

    def crop(
        self, flags: Flags = None, reset: bool = False, force: bool = False
    ) -> tuple[BuildResult, AppliedSettings]:
        dataset, asked = self.dataset, asked_for(self.lab, self.dataset, CROPPED, flags, reset)
        applied = self._applied(CROPPED, dataset.cropped, recall(dataset.cropped, "crop", asked))
        run = replace(self._run, force=force, inputs=lambda _: applied.inputs)
        built = build_crop(dataset.lerobot, dataset.cropped, asked, run)
        record(dataset.cropped, "crop", applied.inputs)
        return built, applied

    @property
    def converted(self) -> OutputState:
        output = read_output(self.dataset.lerobot)
        if not output.version:
            raise RobodataError(f"{self.dataset.lerobot} is not built yet. Materialize {LEROBOT} first.")
        return output

    def _applied(self, asset: str, place: Location, recalled: Recalled) -> AppliedSettings:
        section, last = SECTIONS[asset], last_inputs(place, SECTIONS[asset])
        flags = recalled.request.flags.get(section, {})
        # The version is read before the work, so that a later one makes the asset stale.
        source = self.converted.version if asset == STATS else self.converted.state
        inputs = BuildInputs(source, fingerprints_of(asset, self.dataset.settings), flags)
        return AppliedSettings(recalled.settings, inputs, last.overrides if last and not flags else {})
