"""Which assets need building, and why: a pure function of the settings, the listing and the manifests."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from robodata_pipelines.errors import some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.assets import ASSETS, CROPPED, LEROBOT, RAW, STATS, marks_of
from robodata_pipelines.lab.outputs import Output
from robodata_pipelines.published.records import Basis
from robodata_pipelines.remarks import INTERRUPTED, Remark
from robodata_pipelines.settings.options import DatasetSettings

NO_CROP = "skipped"
"""The data version of a crop that is not wanted."""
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
    converted: Output = field(default_factory=Output)
    cropped: Output = field(default_factory=Output)
    lacked_chunks: bool = False
    """Whether the last build missed zarr chunks. They may have come since, and no listing shows that."""

    @property
    def is_archived(self) -> bool:
        """Whether there is nothing to convert, and whatever is published is to stay."""
        keeps = self.settings.keep_missing and bool(self.converted.version)
        return self.recordings is None or (self.recordings.is_empty and keeps)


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
    set_aside: tuple[Remark, ...] = ()


def judge(now: Situation) -> Verdict:
    basis, version, settings = now.converted.bases.get("convert"), now.converted.version, now.settings
    reason, note = _conversion(now, basis)
    set_aside = basis.set_aside if basis else ()
    is_repeat = not (reason or note) and any(one.kind == INTERRUPTED for one in set_aside)
    reason = "A worker was lost or took too long on some episodes." if is_repeat else reason
    stale, versions = dict[str, str](), dict[str, str]()
    if reason:
        stale = dict.fromkeys(ASSETS, f"It follows {LEROBOT}.") | {RAW: reason, LEROBOT: reason}
    elif version:
        measured, has_crop = now.converted.bases.get("stats"), bool(settings.crop and now.converted.has_pictures)
        reasons = {
            STATS: why_stale(measured, version, marks_of(STATS, settings), "The dataset has changed."),
            CROPPED: _crop(now) if has_crop else "",
        }
        stale = {asset: text for asset, text in reasons.items() if text}
        cut = shown(now.cropped.bases.get("crop"), now.cropped.version) if has_crop else NO_CROP
        versions = {LEROBOT: shown(basis, version), STATS: shown(measured), CROPPED: cut}
        versions |= {} if note else {RAW: shown(basis)}
    found = now.recordings or Recordings(signature="", quiet="")
    return Verdict(
        stale=stale,
        note=note,
        is_waiting=note == _WAITING,
        is_repeat=is_repeat,
        versions=versions,
        input=fingerprint(
            found.signature, found.is_empty and found.has_other_files, [marks_of(asset, settings) for asset in ASSETS]
        ),
        quiet=found.quiet,
        modified=found.modified,
        set_aside=set_aside,
    )


def _conversion(now: Situation, basis: Basis | None) -> tuple[str, str]:
    """Why the recordings have to be converted; or else why that is put off."""
    found, version, marks = now.recordings, now.converted.version, marks_of(LEROBOT, now.settings)
    if found is None or now.is_archived:
        return "", "Its recordings are gone, so its outputs stay as they are."
    if found.is_empty and found.is_busy:
        return "", _WAITING
    if found.is_empty and not version:
        return ("None of its files is a recording.", "") if found.has_other_files else ("", "Its folder is empty.")
    if not version and not (basis and basis.waiting):
        return _UNBUILT, ""
    if now.converted.is_damaged:
        return _LOST_FILES, ""
    reason = why_stale(basis, found.signature, marks, "The recordings have changed.")
    if basis is None or basis.settings != marks:
        return reason, ""
    has_settled = found.quiet != basis.quiet or not found.is_busy
    if reason:
        # A file that holds one episode gives nothing until it is quiet.
        return (reason, "") if has_settled or basis.may_grow else ("", _WAITING)
    if basis.is_settling and has_settled:
        return "Episodes that had to wait may be ready.", ""
    if now.lacked_chunks:
        return "Zarr chunks that were missing may have come.", ""
    return "", _WAITING if basis.waiting else ""


def _crop(now: Situation) -> str:
    if not now.cropped.version or now.cropped.is_damaged:
        return _LOST_FILES if now.cropped.version else _UNBUILT
    marks = marks_of(CROPPED, now.settings)
    return why_stale(now.cropped.bases.get("crop"), now.converted.version, marks, "The dataset has changed.")


def why_stale(basis: Basis | None, source: str, marks: Mapping[str, str], other_source: str) -> str:
    """Empty if the step was last done on this source and with these settings."""
    if basis is None:
        return "It is not known to follow the settings files."
    if keys := sorted(key for key in {*marks, *basis.settings} if marks.get(key) != basis.settings.get(key)):
        return f"The settings have changed: {some(keys)}."
    return other_source if basis.source != source else ""


def shown(basis: Basis | None, version: str = "") -> str:
    """The data version that Dagster has if it did the step itself. Without an output's, it is the basis's mark."""
    return version or basis.mark if basis and not basis.is_handed_on else ""
