"""Which assets need building, and why, from what a `DatasetState` holds of settings, folders and outputs."""

from dataclasses import dataclass, field, replace
from typing import Any

from robodata_pipelines.errors import some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.outputs import OutputState
from robodata_pipelines.lab.watching import FolderState
from robodata_pipelines.manifest.root import BuildInputs
from robodata_pipelines.remarks import INTERRUPTED, Remark, still_written
from robodata_pipelines.settings.functions import Function
from robodata_pipelines.settings.options import DatasetSettings

RAW, LEROBOT, STATS, CROPPED = ASSETS = ("raw_recordings", "lerobot_dataset", "dataset_stats", "cropped_dataset")
MERGED, EXPORTED = "merged_dataset", "exported_dataset"
_LATER = {STATS: ("stats",), CROPPED: ("crop", "codec", "quality", "stats")}
_ORDERED = ("cameras", "kinds", "rename")
"""Of two globs that are equally specific, the later one wins."""
SKIPPED = "skipped"
"""The data version of a crop or an export that is not wanted."""
ARCHIVED = "archived"
"""The data version of `raw_recordings` while there are none."""
_UNBUILT = "It is not built yet."
_LOST_FILES = "Some of its files are lost or have another size."
_WAITING = "Its newest recordings are still being written."
_VANISHED = "Some of its recordings have vanished. Their episodes stay until the folder is quiet."


def settings_of(asset: str, settings: DatasetSettings) -> dict[str, Any]:
    """Values at their defaults are left out, so that a release with a new setting makes nothing stale."""
    values = settings.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    if settings.stats.chooses_actions and not settings.stats.relative_actions:
        values["stats"] = values.get("stats", {}) | {"relative_actions": False}
    if asset in _LATER:
        return {key: value for key, value in values.items() if key in _LATER[asset]}
    return {key: value for key, value in values.items() if key not in ("stats", "crop", "keep_versions")}


def fingerprints_of(asset: str, settings: DatasetSettings) -> dict[str, str]:
    """A fingerprint of each of those settings. In a conversion, one from `defaults` binds less, and so differs."""
    functions = [feature.function for feature in settings.features.values() if asset not in _LATER]
    return {name: Function.find(name).digest[:16] for name in functions if name} | {
        key: fingerprint(str(value) if key in _ORDERED else value, asset not in _LATER and settings.inherited(key))[:16]
        for key, value in settings_of(asset, settings).items()
    }


@dataclass(frozen=True, kw_only=True)
class ListingSummary:
    """A raw folder's listing in short. `signature` covers every recording, and `quiet` those that have settled."""

    signature: str = ""
    quiet: str = ""
    is_busy: bool = False
    is_empty: bool = False
    has_other_files: bool = False
    modified: float = 0
    folders: FolderState = field(default_factory=FolderState)

    def has_nothing_to_convert(self, settings: DatasetSettings, is_built: bool) -> bool:
        """An empty folder in place of published episodes is more likely a lost mount, unless they were archived."""
        return self.is_empty and (settings.keep_missing if is_built else not self.has_other_files)


@dataclass(kw_only=True)
class Staleness:
    """What is to be done for one dataset or merge."""

    stale: dict[str, str] = field(default_factory=dict)
    """By asset: why it needs building."""
    note: str = ""
    """Why its recordings are not converted now, if that is not because the output is current."""
    is_waiting: bool = False
    is_held: bool = False
    """Whether a run would be refused for now, since the folder may be half copied."""
    is_repeat: bool = False
    """Whether nothing has changed, and only episodes whose worker was lost get another try."""
    versions: dict[str, str] = field(default_factory=dict)
    """By asset that is built: its data version for Dagster, or an empty text if any will do."""
    input: str = ""
    quiet: str = ""
    """A fingerprint of the recordings and the settings; and one of what has settled, which changes by itself."""
    modified: float = 0
    published: float = 0
    """When a recording was last written, and when an output was last published."""
    has_shards: bool = False
    """Whether an output has several, of which a run gives lerobot only the last."""
    remarks: tuple[Remark, ...] = ()
    """On the episodes that the last build set aside or left waiting."""


@dataclass(frozen=True, kw_only=True)
class DatasetState:
    """A dataset as it is now. `recordings` is None if its raw folder is gone."""

    settings: DatasetSettings
    recordings: ListingSummary | None
    converted: OutputState = field(default_factory=OutputState)
    cropped: OutputState = field(default_factory=OutputState)
    chunks: str = ""
    """A fingerprint of the chunk files, if they were looked at."""
    lacked_chunks: bool = False
    """Whether the last build missed zarr chunks. They may have come since, and no listing shows that."""

    def staleness(self) -> Staleness:
        converted, cropped = self.converted, self.cropped
        inputs, version = converted.inputs.get("convert"), converted.version
        settings = [fingerprints_of(asset, self.settings) for asset in ASSETS]
        result = _staleness(LEROBOT, *self._conversion(inputs), inputs, self.recordings or ListingSummary())
        result.input = fingerprint(result.input, settings, converted.is_damaged, cropped.is_damaged)
        result.published = max(converted.time, cropped.time)
        result.has_shards = max(converted.shards, cropped.shards) > 1
        if reason := result.stale.get(LEROBOT):
            result.stale = dict.fromkeys(ASSETS, f"It follows {LEROBOT}.") | {RAW: reason, LEROBOT: reason}
        elif self.recordings is None:
            result.versions = dict.fromkeys(ASSETS if version else (), "") | {RAW: ARCHIVED}
        elif version and not self.recordings.folders.lacking:
            is_archived = self.recordings.has_nothing_to_convert(self.settings, True)
            result.stale = self.stale_downstream()
            result.versions = {
                LEROBOT: _data_version(inputs, version),
                STATS: _data_version(converted.inputs.get("stats")),
                CROPPED: _data_version(cropped.inputs.get("crop"), cropped.version) if self._has_crop() else SKIPPED,
                RAW: ARCHIVED if is_archived else "" if result.note else _data_version(inputs),
            }
        return result

    def stale_downstream(self) -> dict[str, str]:
        """The statistics and the crop. Those of an archived dataset stay, since its settings may have gone with it."""
        converted, changed = self.converted, "The dataset has changed."
        if not converted.version or self.recordings is None or self.recordings.folders.lacking:
            return {}
        stats, crop = (fingerprints_of(asset, self.settings) for asset in (STATS, CROPPED))
        reasons = {STATS: _why_stale(converted.inputs.get("stats"), converted.version, stats, changed)}
        if self._has_crop():
            reasons[CROPPED] = _stale_copy(self.cropped, "crop", converted, crop, changed)
        return {asset: text for asset, text in reasons.items() if text}

    def _has_crop(self) -> bool:
        return bool(self.settings.crop and self.converted.has_pictures)

    def _conversion(self, inputs: BuildInputs | None) -> tuple[str, str]:
        """Why the recordings have to be converted; or else why that is put off."""
        listing, output = self.recordings, self.converted
        if listing is None or listing.has_nothing_to_convert(self.settings, bool(output.version)):
            gone = "Its recordings are gone, so its outputs stay as they are."
            return (_LOST_FILES, "") if output.is_damaged else ("", gone if output.version else "It has no recordings.")
        if listing.is_empty and listing.is_busy:
            return "", _WAITING
        if listing.is_empty and not output.version:
            return "None of its files is a recording.", ""
        settings = fingerprints_of(LEROBOT, self.settings)
        reason, note = _due(listing, output, settings, inputs, "The recordings have changed.")
        if self.lacked_chunks and not (reason or listing.folders.lacking):
            return "Zarr chunks that were missing at the last build may be there now.", ""
        if self.chunks and inputs and self.chunks != inputs.chunks and not (reason or note):
            return "Zarr chunks have changed.", ""
        return reason, note


@dataclass(frozen=True, kw_only=True)
class MergeState:
    """A merge as it is now. `settings` has a fingerprint of each, and `members` stands for all that they hold."""

    settings: dict[str, str]
    members: ListingSummary
    merged: OutputState
    held_out: OutputState
    exported: OutputState | None
    """None if no export is wanted."""

    @property
    def export_settings(self) -> dict[str, str]:
        return {key: value for key, value in self.settings.items() if key == "modality"}

    def staleness(self) -> Staleness:
        inputs, merged, exported = self.merged.inputs.get("merge"), self.merged, self.exported
        if inputs and inputs.has_holdout and (self.held_out.is_damaged or not self.held_out.version):
            merged = replace(merged, is_damaged=True)
        reason, note = _due(self.members, merged, self.settings, inputs, "Its members have changed.")
        result = _staleness(MERGED, reason, note, inputs, self.members)
        result.input = fingerprint(result.input, self.settings, (merged.is_damaged, exported and exported.is_damaged))
        result.published, result.has_shards = max(merged.time, self.held_out.time), merged.shards > 1
        if result.stale:
            result.stale[EXPORTED] = f"It follows {MERGED}."
        elif inputs and merged.version:
            export = _data_version(exported.inputs.get("export"), exported.version) if exported else SKIPPED
            result.versions = {MERGED: _data_version(inputs, merge_version(inputs, merged.version)), EXPORTED: export}
            result.stale = {EXPORTED: text} if (text := self.stale_export()) else {}
        return result

    def stale_export(self) -> str:
        if self.exported is None or not self.merged.version:
            return ""
        return _stale_copy(self.exported, "export", self.merged, self.export_settings, "The merge has changed.")


def merge_version(inputs: BuildInputs, version: str) -> str:
    """Its data version. The held-out side may change alone, which only the inputs show."""
    return fingerprint(inputs.fingerprint, version)[:16]


def _staleness(asset: str, reason: str, note: str, inputs: BuildInputs | None, listing: ListingSummary) -> Staleness:
    set_aside = inputs.set_aside if inputs else ()
    is_repeat = not (reason or note) and any(remark.kind == INTERRUPTED for remark in set_aside)
    reason = "A worker was lost or took too long on some episodes." if is_repeat else reason
    return Staleness(
        stale={asset: reason} if reason else {},
        note=note,
        is_waiting=note == _WAITING,
        is_held=bool(listing.folders.lacking),
        is_repeat=is_repeat,
        input=fingerprint(listing.signature, listing.is_empty and listing.has_other_files),
        quiet=listing.quiet,
        modified=listing.modified,
        remarks=(*set_aside, still_written(inputs.waiting if inputs else ())),
    )


def _due(
    listing: ListingSummary, output: OutputState, settings: dict[str, str], inputs: BuildInputs | None, changed: str
) -> tuple[str, str]:
    """The same for anything that is built from files that may still be growing."""
    if not output.version and not (inputs and inputs.waiting):
        return _UNBUILT, ""
    if listing.folders.lacking:
        return "", listing.folders.why_held
    if output.is_damaged:
        return _LOST_FILES, ""
    reason = _why_stale(inputs, listing.signature, settings, changed)
    if inputs is None or inputs.settings != settings:
        return reason, ""
    has_settled = listing.quiet != inputs.quiet or not listing.is_busy
    if reason:
        # A file that holds one episode gives nothing until it is quiet.
        return (reason, "") if has_settled or inputs.may_grow else ("", _WAITING)
    if inputs.is_settling and has_settled:
        return "Episodes that were still being written may be finished now.", ""
    if inputs.vanished and listing.folders.may_remove:
        return "The folder is quiet, so the episodes whose recordings have vanished can go.", ""
    return "", _WAITING if inputs.waiting else _VANISHED if inputs.vanished else ""


def _stale_copy(copy: OutputState, operation: str, source: OutputState, settings: dict[str, str], changed: str) -> str:
    """For a crop or an export."""
    if not copy.version or copy.is_damaged:
        return _LOST_FILES if copy.version else _UNBUILT
    return _why_stale(copy.inputs.get(operation), source.state, settings, changed)


def _why_stale(inputs: BuildInputs | None, source: str, settings: dict[str, str], changed: str) -> str:
    """Empty if the asset was last built from this source and with settings of these fingerprints."""
    if inputs is None:
        return "There is no record that it was built with the current settings files."
    if keys := sorted(key for key in {*settings, *inputs.settings} if settings.get(key) != inputs.settings.get(key)):
        return f"The settings have changed: {some(keys)}."
    return changed if inputs.source != source else ""


def _data_version(inputs: BuildInputs | None, version: str = "") -> str:
    """What Dagster shows if it did the work itself: the output's, or else the inputs' fingerprint."""
    return version or inputs.fingerprint if inputs and not inputs.is_handed_on else ""
