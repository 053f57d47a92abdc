"""`crop:` and `stats:` are written beside the recordings, but meant for the commands that take the finished dataset."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.settings.layers import Layer, folder_layers
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root, locate


def saved_section(section: str, dataset: Location, manifest: ManifestRoot | None) -> Layer:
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
    for layer in layers:
        if isinstance(layer.values.get(section), Mapping):
            return replace(layer, values={section: layer.values[section]})
    return Layer("", {})
