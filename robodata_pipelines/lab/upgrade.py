"""Takes over the notes that releases with manifest format 1 kept in `<output>/.robodata/seen`, and removes them."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.assets import CROPPED, LEROBOT, STATS, marks_of
from robodata_pipelines.lab.config import LabConfig, LabDataset
from robodata_pipelines.lab.outputs import read_output, record
from robodata_pipelines.manifest.manifest import read_manifest
from robodata_pipelines.manifest.records import BuildInputs, load
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import LocalLocation
from robodata_pipelines.storage.places import current_root


@dataclass(frozen=True)
class _Seen:
    """One dataset's note. `inputs` and `overrides` are by asset."""

    inputs: dict[str, str] = field(default_factory=dict)
    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    entry: str = ""
    quiet: str = ""
    waiting: bool = False
    shared_files: bool = True


def adopt_note(lab: LabConfig, dataset: LabDataset) -> None:
    """Whatever the note calls current stays so, unless a recording is not published: no note says why."""
    file = lab.output / ".robodata" / "seen" / f"{dataset.key}.json"
    if (seen := load(file.read_if_present(), _Seen)) is None or not dataset.raw.exists():
        return
    listing, manifest = discover(current_root(dataset.raw)), read_manifest(current_root(dataset.lerobot))
    recordings, version = listing.signature, manifest.version if manifest else ""
    inputs = _inputs(dataset.settings, recordings, version)
    if {one.path for one in listing.recordings} - {one.recording for one in (manifest.episodes if manifest else ())}:
        inputs[LEROBOT] = ""
    for asset, step, place, source in (
        (LEROBOT, "convert", dataset.lerobot, recordings),
        (STATS, "stats", dataset.lerobot, version),
        (CROPPED, "crop", dataset.cropped, version),
    ):
        output = read_output(place, step)
        if output.version and not output.bases and seen.inputs.get(asset) == inputs[asset]:
            basis = BuildInputs(
                source,
                marks_of(asset, dataset.settings),
                overrides=seen.overrides.get(asset, {}),
                entry=seen.entry,
                quiet=seen.quiet,
                is_settling=seen.waiting,
                may_grow=seen.shared_files,
                is_handed_on=True,
            )
            record(place, step, basis)
    file.remove()
    if isinstance(file, LocalLocation):
        with suppress(OSError):
            file.path.parent.rmdir()
            file.path.parent.parent.rmdir()


def _inputs(settings: DatasetSettings, recordings: str, version: str) -> dict[str, str]:
    """The fingerprints as those releases took them."""
    values = settings.model_dump(mode="json", exclude_defaults=True)
    own = {key: one for key, one in values.items() if key not in ("stats", "crop", "keep_versions")}
    return {
        LEROBOT: fingerprint(recordings, fingerprint(own, [key for key in own if settings.inherited(key)])),
        STATS: fingerprint(version, values.get("stats")),
        CROPPED: fingerprint(version, values.get("crop", {}), values.get("codec"), values.get("quality")),
    }
