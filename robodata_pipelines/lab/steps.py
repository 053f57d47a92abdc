"""Builds one dataset's assets as robodata.yaml describes them. Dagster and `robodata build` both call these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from robodata_pipelines.engine.output import RunOptions
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import PassingError, RobodataError
from robodata_pipelines.lab.assets import CROPPED, LEROBOT, STATS, marks_of
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.outputs import OutputState, read_output, record
from robodata_pipelines.lab.situation import summary
from robodata_pipelines.lab.staleness import has_nothing_to_convert
from robodata_pipelines.lab.upgrade import take_over_overrides
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.manifest.root import BuildInputs, DamagedManifestError
from robodata_pipelines.operations.convert import build_convert
from robodata_pipelines.operations.crop import build_crop
from robodata_pipelines.operations.stats import StatsJob, StatsResult
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.recordings.settling import quiet_part
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.settings.layers import Layer, overridden
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.storage.location import Location

SLOW_SECONDS = 10
"""The sensor waits no longer for a listing."""
Overrides = Mapping[str, Any] | None
"""Options over one section of the settings. None keeps those of the last build, and an empty mapping ends them."""


@dataclass(frozen=True)
class Applied:
    """The settings that a step ran with, and the inputs that it recorded."""

    settings: DatasetSettings
    inputs: BuildInputs
    ended: Mapping[str, Any]
    """The overrides that held until this step."""


class Steps:
    """One dataset of a lab. With `settles`, episodes that may still be growing are left for later."""

    def __init__(self, lab: LabConfig, key: str, settles: bool, progress: OnProgress | None) -> None:
        self.lab, self.dataset, self._progress = lab, lab.dataset(key), progress
        self._settle_seconds = lab.settings.settle_seconds if settles else 0
        take_over_overrides(lab, self.dataset)

    def _run(self, force: bool) -> RunOptions:
        return RunOptions(force, self.lab.settings.workers, self.lab.settings.scheduler, self._progress)

    @property
    def is_gone(self) -> bool:
        return self.dataset.key not in self.lab.entries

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
        return has_nothing_to_convert(summary(self.recordings.contents, 0), self.dataset.settings, is_built)

    def check_archive(self) -> None:
        if self.is_archived and read_output(self.dataset.lerobot, thorough=True).is_damaged:
            raise PassingError(
                f"{self.dataset.lerobot} has lost files, and its recordings are gone. Restore either from a backup. "
                "`robodata verify` names the files."
            )

    @cached_property
    def recordings(self) -> FolderSource:
        dataset, last = self.dataset, _last_inputs(self.dataset.lerobot, "convert")
        if last and last.entry not in ("", dataset.raw.name) and (self.lab.raw / last.entry).exists():
            raise RobodataError(
                f"The dataset '{dataset.key}' was built from {last.entry}, and now {dataset.raw.name} would make a "
                "dataset of the same name. Rename one of the two."
            )
        return FolderSource(dataset.raw, dataset.settings, self._settle_seconds)

    def listed(self) -> tuple[BuildInputs, list[Remark]]:
        """What a conversion would be based on now, and a warning if finding that out is slow."""
        inputs = BuildInputs(self.recordings.listing.signature, marks_of(LEROBOT, self.dataset.settings))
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

        def inputs(remarks: Sequence[Remark]) -> BuildInputs:
            """The listing is from before the work, so that whatever lands during it makes the dataset stale."""
            quiet = quiet_part(source.listing, self.lab.settings.settle_seconds)[0]
            found = replace(self.listed()[0], entry=dataset.raw.name, quiet=quiet, may_grow=source.may_grow)
            return found.with_outcome(remarks)

        run = replace(self._run(force), allow_removal=allow_removal, inputs=inputs)
        built = build_convert(source, dataset.lerobot, run)
        record(dataset.lerobot, "convert", inputs(built._remarks))
        return built

    def stats(self, given: Overrides = None, force: bool = False) -> tuple[StatsResult, Applied]:
        applied, lab, place = self._apply(STATS, "stats", self.dataset.lerobot, given), self.lab, self.dataset.lerobot
        job = StatsJob(place, applied.settings.stats, lab.settings.workers, lab.settings.scheduler, self._progress)
        result = replace(job, inputs=applied.inputs).refresh(force, applied.settings.keep_versions)
        record(place, "stats", applied.inputs)
        return result, applied

    def no_crop(self, given: Overrides = None) -> str:
        """Why there is no crop, or an empty text."""
        if not self.converted.has_pictures:
            return "The dataset has no camera."
        if given and not self.dataset.settings.crop:
            raise RobodataError(
                "The settings say `crop: false`, so no later run would keep this crop. Remove that setting first."
            )
        return "" if self.dataset.settings.crop else "The settings say `crop: false`."

    def crop(self, given: Overrides = None, force: bool = False) -> tuple[BuildResult, Applied]:
        dataset, applied = self.dataset, self._apply(CROPPED, "crop", self.dataset.cropped, given)
        run = replace(self._run(force), inputs=lambda _: applied.inputs)
        built = build_crop(dataset.lerobot, dataset.cropped, applied.settings, run)
        record(dataset.cropped, "crop", applied.inputs)
        return built, applied

    @property
    def converted(self) -> OutputState:
        output = read_output(self.dataset.lerobot)
        if not output.version:
            raise RobodataError(f"{self.dataset.lerobot} is not built yet. Materialize {LEROBOT} first.")
        return output

    def _apply(self, asset: str, section: str, place: Location, given: Overrides) -> Applied:
        """Overrides hold for every later build, until others are given or that section of the settings changes."""
        marks, last = marks_of(asset, self.dataset.settings), _last_inputs(place, section)
        before = last.overrides if last else {}
        still_hold = last is not None and last.settings.get(section) == marks.get(section)
        overrides = dict(given if given is not None else before if still_hold else {})
        layers = [Layer("The Launchpad", {section: overrides})] if overrides else []
        # The version is read before the work, so that a later one makes the asset stale.
        inputs = BuildInputs(self.converted.version if asset == STATS else self.converted.state, marks, overrides)
        return Applied(overridden(self.dataset.settings, layers), inputs, {} if overrides else before)


def _last_inputs(place: Location, step: str) -> BuildInputs | None:
    try:
        return read_output(place, step).inputs.get(step)
    except DamagedManifestError:
        # The build says so itself, unless `force` lets it go on.
        return None
