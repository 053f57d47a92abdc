"""What a command takes from the robodata.yaml around it, if there is one."""

from functools import cache
from typing import Any

from robodata_pipelines.cli import terminal
from robodata_pipelines.lab.config import LabConfig, config_path
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.places import locate


@cache
def load_lab() -> LabConfig | None:
    return LabConfig.load() if config_path().is_file() else None


def storage_options(*places: str | None) -> dict[str, Any] | None:
    """URLs take their options from robodata.yaml."""
    has_url = any("://" in (place or "") for place in places)
    return lab.settings.storage_options if has_url and (lab := load_lab()) else None


def settings_for(source: str, destination: str | None = None, section: str = "") -> DatasetSettings | None:
    """For one of the pipeline's own datasets: its settings, so that both build the same.

    A converted dataset has had them applied already, so it gets them only for a `section`: crop or stats.
    """
    if (lab := load_lab()) is None:
        return None
    origin = locate(source, lab.settings.storage_options)
    outputs = [lab.output / "lerobot", *[lab.output / "cropped"] * (section == "stats")]
    keys = [origin.name] if section and origin.parent in outputs else []
    if origin.parent == lab.raw:
        keys = [key for key, name in lab.entries.items() if name == origin.name]
    if not keys:
        if any(section in layer.values for layer in lab.layers(origin.name)):
            terminal.say(f"warning: `{section}` in {lab.file} is not applied, because {origin} is not in {outputs[0]}.")
        return None
    dataset, target = lab.dataset(keys[0]), destination and locate(destination, lab.settings.storage_options)
    keeps = target in (dataset.lerobot, dataset.cropped) or not dataset.settings.inherited("keep_versions")
    return dataset.settings if keeps else dataset.settings.model_copy(update={"keep_versions": None})


def run_arguments(workers: int | None, scheduler: str | None, *places: str | None) -> dict[str, Any]:
    """The arguments that say where an operation runs. The lab's cluster can see only the lab's own folders."""
    if workers is None and scheduler is None and (lab := load_lab()):
        locations = [locate(place, lab.settings.storage_options) for place in places if place]
        if all(lab.raw.contains(location) or lab.output.contains(location) for location in locations):
            scheduler = lab.settings.scheduler
    return {"workers": workers, "scheduler": scheduler, "storage_options": storage_options(*places)}
