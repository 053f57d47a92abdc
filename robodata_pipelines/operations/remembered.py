"""`crop:` and `stats:` are written beside the recordings, but meant for the commands that take the finished dataset."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.remarks import Remark, notice
from robodata_pipelines.settings.files import folder_layers
from robodata_pipelines.settings.layers import Layer
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root, locate


def remembered(section: str, dataset: Location, manifest: ManifestRoot | None) -> Layer:
    """From the dataset's own dataset.yaml, else that of its recordings, else the settings that built it."""
    layers = folder_layers(current_root(dataset))
    if manifest and manifest.operation == "convert":
        for place in (dataset.follow(origin.place) for origin in manifest.origins):
            # Recordings may have been archived, or lie behind credentials that this machine lacks.
            with suppress(OSError):
                layers += [] if "://" in place else folder_layers(locate(place))
        layers.append(Layer("the settings of its conversion", manifest.settings))
    elif manifest and manifest.operation == "merge":
        layers.append(Layer("the settings of its merge", manifest.settings))
    found = next((layer for layer in layers if isinstance(layer.values.get(section), Mapping)), None)
    return replace(found, values={section: found.values[section]}) if found else Layer("", {})


def noting(layer: Layer) -> list[Remark]:
    return [
        notice("remembered", f"`{section}` is taken from {layer.origin}.")
        for section in layer.values
        if layer.values[section]
    ]
