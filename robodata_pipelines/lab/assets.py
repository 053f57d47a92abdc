"""The names of what a lab builds, and the settings that each depends on."""

from typing import Any

from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.settings.functions import Function
from robodata_pipelines.settings.options import DatasetSettings

RAW, LEROBOT, STATS, CROPPED = ASSETS = ("raw_recordings", "lerobot_dataset", "dataset_stats", "cropped_dataset")
MERGED, EXPORTED = "merged_dataset", "exported_dataset"
_LATER = {STATS: ("stats",), CROPPED: ("crop", "codec", "quality")}
_ORDERED = ("cameras", "kinds", "rename")
"""Of two globs that are equally specific, the later one wins."""


def settings_of(asset: str, settings: DatasetSettings) -> dict[str, Any]:
    """Values at their defaults are left out, so that a release with a new setting makes nothing stale."""
    values = settings.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    if settings.stats.chooses_actions and not settings.stats.relative_actions:
        values["stats"] = values.get("stats", {}) | {"relative_actions": False}
    if asset in _LATER:
        return {key: one for key, one in values.items() if key in _LATER[asset]}
    return {key: one for key, one in values.items() if key not in ("stats", "crop", "keep_versions")}


def marks_of(asset: str, settings: DatasetSettings) -> dict[str, str]:
    """A fingerprint of each of those settings. In a conversion, one from `defaults` binds less, and so differs."""
    functions = [one.function for one in settings.features.values() if one.function and asset not in _LATER]
    return {name: Function.find(name).digest[:16] for name in functions} | {
        key: fingerprint(str(value) if key in _ORDERED else value, asset not in _LATER and settings.inherited(key))[:16]
        for key, value in settings_of(asset, settings).items()
    }
