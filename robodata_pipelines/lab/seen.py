"""What each asset's last successful run saw of the recordings and the settings files, not of its overrides."""

from dataclasses import dataclass, field
from typing import Any

from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.published.manifest import MANIFEST, read_root
from robodata_pipelines.published.records import dump, load
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root

RAW, LEROBOT, STATS, CROPPED = ASSETS = ("raw_recordings", "lerobot_dataset", "dataset_stats", "cropped_dataset")


@dataclass
class Seen:
    """One dataset's note in `<output>/.robodata/seen`. Users store these, so a new field needs a default."""

    inputs: dict[str, str] = field(default_factory=dict)
    """By asset."""
    entry: str = ""
    """The name in the raw root that the outputs were built from."""
    quiet: str = ""
    """A fingerprint of the files that had settled."""
    settings: str = ""
    version: str = ""
    """Of the converted dataset; empty while nothing is published."""
    stamp: str = ""
    """Of its manifest, which saves reading that to find out whether a command has published another version."""
    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By asset: the Launchpad's options that stand."""
    has_crop: bool = False
    waiting: bool = False
    shared_files: bool = True


def _file(lab: LabConfig, key: str) -> Location:
    return lab.output / ".robodata" / "seen" / f"{key}.json"


def read_seen(lab: LabConfig, key: str) -> Seen:
    return load(_file(lab, key).read_if_present(), Seen) or Seen()


def write_seen(lab: LabConfig, key: str, seen: Seen) -> None:
    _file(lab, key).write_bytes(dump(seen))


def published_version(dataset: Location, seen: Seen) -> tuple[str, str]:
    """The version, empty if nothing is published; and the stamp that vouches for it."""
    folder = current_root(dataset)
    # The stamp is taken first, so that it never vouches for a version that came before it.
    stamp = entry.signature if (entry := (folder / MANIFEST).entry()) else ""
    if stamp and stamp == seen.stamp:
        return seen.version, stamp
    return root.version if (root := read_root(folder)) else "", stamp


def conversion_key(settings: DatasetSettings) -> str:
    """Values left at their defaults do not count, so that a release with a new setting makes nothing stale."""
    values = settings.model_dump(mode="json", exclude={"stats", "crop", "keep_versions"}, exclude_defaults=True)
    return fingerprint(values, [key for key in values if settings.inherited(key)])


def inputs_of(settings: DatasetSettings, recordings: str, version: str) -> dict[str, str]:
    """A fingerprint of what each asset depends on."""
    values = settings.model_dump(mode="json", exclude_defaults=True)
    raw = fingerprint(recordings, conversion_key(settings))
    return {
        RAW: raw,
        LEROBOT: raw,
        STATS: fingerprint(version, values.get("stats")),
        CROPPED: fingerprint(version, values.get("crop", {}), values.get("codec"), values.get("quality")),
    }
