"""Which assets need building, and why: a pure function of the settings, the listing and the manifests."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from robodata_pipelines.errors import some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.assets import ASSETS, CROPPED, EXPORTED, LEROBOT, MERGED, RAW, STATS, marks_of
from robodata_pipelines.lab.outputs import OutputState
from robodata_pipelines.manifest.root import BuildInputs
from robodata_pipelines.remarks import INTERRUPTED, Remark, still_written
from robodata_pipelines.settings.options import DatasetSettings

SKIPPED = "skipped"
"""The data version of a crop or an export that is not wanted."""
_UNBUILT = "It is not built yet."
_LOST_FILES = "Some of its files are lost or have another size."
_WAITING = "Its newest recordings are still being written."


@dataclass(frozen=True, kw_only=True)
class Recordings:
    """A raw folder's listing in short. `signature` covers every recording, and `quiet` those that have settled."""

    signature: str
    quiet: str
    is_busy: bool = False
    is_empty: bool = False
    has_other_files: bool = False
    modified: float = 0


@dataclass(frozen=True, kw_only=True)
class Situation:
    """A dataset as it is now. `recordings` is None if its raw folder is gone."""

    settings: DatasetSettings
    recordings: Recordings | None
    converted: OutputState = field(default_factory=OutputState)
    cropped: OutputState = field(default_factory=OutputState)
    lacked_chunks: bool = False
    """Whether the last build missed zarr chunks. They may have come since, and no listing shows that."""


@dataclass(frozen=True, kw_only=True)
class MergeSituation:
    """A merge as it is now. `settings` has a fingerprint of each, and `members` stands for all that they hold."""

    settings: Mapping[str, str]
    members: Recordings
    merged: OutputState = field(default_factory=OutputState)
    held_out: OutputState = field(default_factory=OutputState)
    exported: OutputState | None = None
    """None if no export is wanted."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What is to be done for one dataset."""

    stale: Mapping[str, str] = field(default_factory=dict)
    """By asset: why it needs building."""
    note: str = ""
    """Why its recordings are not converted now, if that is not because the output is current."""
    is_waiting: bool = False
    is_repeat: bool = False
    """Whether nothing has changed, and only episodes whose worker was lost get another try."""
    versions: Mapping[str, str] = field(default_factory=dict)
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


def judge(now: Situation) -> Verdict:
    inputs, version = now.converted.inputs.get("convert"), now.converted.version
    verdict = _with_repeats(LEROBOT, *_conversion(now, inputs), inputs, now.recordings)
    marks = [marks_of(asset, now.settings) for asset in ASSETS]
    verdict = replace(
        verdict,
        input=fingerprint(verdict.input, marks, now.converted.is_damaged, now.cropped.is_damaged),
        published=max(now.converted.time, now.cropped.time),
        has_shards=max(now.converted.shards, now.cropped.shards) > 1,
    )
    if reason := verdict.stale.get(LEROBOT):
        return replace(verdict, stale=dict.fromkeys(ASSETS, f"It follows {LEROBOT}.") | {RAW: reason, LEROBOT: reason})
    if not version or now.recordings is None:
        return replace(verdict, versions=dict.fromkeys(ASSETS, "") if version else {})
    cut = shown(now.cropped.inputs.get("crop"), now.cropped.version) if _has_crop(now) else SKIPPED
    versions = {LEROBOT: shown(inputs, version), STATS: shown(now.converted.inputs.get("stats")), CROPPED: cut}
    return replace(
        verdict, stale=stale_downstream(now), versions=versions | {RAW: "" if verdict.note else shown(inputs)}
    )


def judge_merge(now: MergeSituation) -> Verdict:
    inputs, merged = now.merged.inputs.get("merge"), now.merged
    if inputs and inputs.has_holdout and (now.held_out.is_damaged or not now.held_out.version):
        merged = replace(merged, is_damaged=True)
    reason, note = _due(now.members, merged, now.settings, inputs, "Its members have changed.")
    verdict = _with_repeats(MERGED, reason, note, inputs, now.members)
    damages = merged.is_damaged, now.exported and now.exported.is_damaged
    verdict = replace(
        verdict,
        input=fingerprint(verdict.input, now.settings, damages),
        published=max(merged.time, now.held_out.time),
        has_shards=merged.shards > 1,
    )
    if verdict.stale:
        return replace(verdict, stale={**verdict.stale, EXPORTED: f"It follows {MERGED}."})
    if not (inputs and merged.version):
        return verdict
    export = shown(now.exported.inputs.get("export"), now.exported.version) if now.exported else SKIPPED
    versions = {MERGED: shown(inputs, merge_version(inputs, merged.version)), EXPORTED: export}
    return replace(verdict, versions=versions, stale={EXPORTED: text} if (text := stale_export(now)) else {})


def stale_export(now: MergeSituation) -> str:
    if now.exported is None or not now.merged.version:
        return ""
    if not now.exported.version or now.exported.is_damaged:
        return _LOST_FILES if now.exported.version else _UNBUILT
    return why_stale(now.exported.inputs.get("export"), now.merged.state, export_marks(now), "The merge has changed.")


def export_marks(now: MergeSituation) -> dict[str, str]:
    return {key: mark for key, mark in now.settings.items() if key == "modality"}


def merge_version(inputs: BuildInputs, version: str) -> str:
    """Its data version. The held-out side may change alone, which only the inputs shows."""
    return fingerprint(inputs.fingerprint, version)[:16]


def stale_downstream(now: Situation) -> dict[str, str]:
    """The statistics and the crop. Those of an archived dataset stay, since its settings may have gone with it."""
    if not now.converted.version or now.recordings is None:
        return {}
    measured, marks = now.converted.inputs.get("stats"), marks_of(STATS, now.settings)
    reasons = {
        STATS: why_stale(measured, now.converted.version, marks, "The dataset has changed."),
        CROPPED: _crop(now) if _has_crop(now) else "",
    }
    return {asset: text for asset, text in reasons.items() if text}


def has_nothing_to_convert(found: Recordings | None, settings: DatasetSettings, is_built: bool) -> bool:
    """An empty folder in place of published episodes is more likely a lost mount, unless they were archived."""
    return found is None or (found.is_empty and (settings.keep_missing if is_built else not found.has_other_files))


def _with_repeats(asset: str, reason: str, note: str, inputs: BuildInputs | None, found: Recordings | None) -> Verdict:
    set_aside, found = inputs.set_aside if inputs else (), found or Recordings(signature="", quiet="")
    is_repeat = not (reason or note) and any(one.kind == INTERRUPTED for one in set_aside)
    reason = "A worker was lost or took too long on some episodes." if is_repeat else reason
    return Verdict(
        stale={asset: reason} if reason else {},
        note=note,
        is_waiting=note == _WAITING,
        is_repeat=is_repeat,
        input=fingerprint(found.signature, found.is_empty and found.has_other_files),
        quiet=found.quiet,
        modified=found.modified,
        remarks=(*set_aside, still_written(inputs.waiting if inputs else ())),
    )


def _conversion(now: Situation, inputs: BuildInputs | None) -> tuple[str, str]:
    """Why the recordings have to be converted; or else why that is put off."""
    found, output = now.recordings, now.converted
    if found is None or has_nothing_to_convert(found, now.settings, bool(output.version)):
        note = (
            "Its recordings are gone, so its outputs stay as they are." if output.version else "It has no recordings."
        )
        return (_LOST_FILES, "") if output.is_damaged else ("", note)
    if found.is_empty and found.is_busy:
        return "", _WAITING
    if found.is_empty and not output.version:
        return "None of its files is a recording.", ""
    reason, note = _due(found, output, marks_of(LEROBOT, now.settings), inputs, "The recordings have changed.")
    return (
        ("Zarr chunks that were missing at the last build may be there now.", "")
        if now.lacked_chunks and not reason
        else (reason, note)
    )


def _due(
    found: Recordings, output: OutputState, marks: Mapping[str, str], inputs: BuildInputs | None, changed: str
) -> tuple[str, str]:
    """The same for anything that is built from files that may still be growing."""
    if not output.version and not (inputs and inputs.waiting):
        return _UNBUILT, ""
    if output.is_damaged:
        return _LOST_FILES, ""
    reason = why_stale(inputs, found.signature, marks, changed)
    if inputs is None or inputs.settings != marks:
        return reason, ""
    has_settled = found.quiet != inputs.quiet or not found.is_busy
    if reason:
        # A file that holds one episode gives nothing until it is quiet.
        return (reason, "") if has_settled or inputs.may_grow else ("", _WAITING)
    if inputs.is_settling and has_settled:
        return "Episodes that were still being written may be finished now.", ""
    return "", _WAITING if inputs.waiting else ""


def _has_crop(now: Situation) -> bool:
    return bool(now.settings.crop and now.converted.has_pictures)


def _crop(now: Situation) -> str:
    if not now.cropped.version or now.cropped.is_damaged:
        return _LOST_FILES if now.cropped.version else _UNBUILT
    marks = marks_of(CROPPED, now.settings)
    return why_stale(now.cropped.inputs.get("crop"), now.converted.state, marks, "The dataset has changed.")


def why_stale(inputs: BuildInputs | None, source: str, marks: Mapping[str, str], other_source: str) -> str:
    """Empty if the step was last done on this source and with these settings."""
    if inputs is None:
        return "There is no record that it was built with the current settings files."
    if keys := sorted(key for key in {*marks, *inputs.settings} if marks.get(key) != inputs.settings.get(key)):
        return f"The settings have changed: {some(keys)}."
    return other_source if inputs.source != source else ""


def shown(inputs: BuildInputs | None, version: str = "") -> str:
    """The data version that Dagster has if it did the step itself. Without an output's, it is the inputs's mark."""
    return version or inputs.fingerprint if inputs and not inputs.is_handed_on else ""
