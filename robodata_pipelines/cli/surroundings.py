"""What a command takes from the robodata.yaml around it, if there is one."""

from typing import TYPE_CHECKING, Any

from robodata_pipelines.storage.location import locate

if TYPE_CHECKING:
    from robodata_pipelines.lab.config import LabConfig


def _lab() -> "LabConfig | None":
    from robodata_pipelines.settings.layers import config_path

    if not config_path().is_file():
        return None
    from robodata_pipelines.lab.config import LabConfig

    return LabConfig.load()


def storage_options(*places: str | None) -> dict[str, Any] | None:
    """URLs take their options from robodata.yaml, where there is one."""
    lab = _lab() if any("://" in (place or "") for place in places) else None
    return lab.settings.storage_options if lab else None


def settings_for(source: str, destination: str | None = None) -> Any:
    """For one of the pipeline's own datasets: its settings from robodata.yaml, so that both build the same."""
    lab = _lab()
    if lab is None:
        return None
    origin = locate(source, lab.settings.storage_options)
    keys = [origin.name] if origin.parent == lab.output / "lerobot" else []
    if origin.parent == lab.raw:
        keys = [key for key, name in lab.entries.items() if name == origin.name]
    if not keys:
        return None
    dataset = lab.dataset(keys[0])
    is_pipeline_output = destination and locate(destination, lab.settings.storage_options) in (
        dataset.lerobot,
        dataset.cropped,
    )
    keeps = is_pipeline_output or not dataset.settings.inherited("keep_versions")
    return dataset.settings if keeps else dataset.settings.model_copy(update={"keep_versions": None})


def where(workers: int | None, scheduler: str | None, *places: str | None) -> dict[str, Any]:
    """The arguments that say where an operation runs. The lab's cluster can see only the lab's own folders."""
    if workers is None and scheduler is None and (lab := _lab()):
        locations = [locate(place, lab.settings.storage_options) for place in places if place]
        if all(lab.raw.contains(one) or lab.output.contains(one) for one in locations):
            scheduler = lab.settings.scheduler
    return {"workers": workers, "scheduler": scheduler, "storage_options": storage_options(*places)}
