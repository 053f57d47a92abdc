"""Formats 1 and 2 stored the settings that resulted, but not how they were given. This works out what to remember."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.settings.layers import Layer, dataset_settings, folder_layers, restored
from robodata_pipelines.settings.merges import FOR_THE_WHOLE
from robodata_pipelines.settings.request import Request, Values
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import locate

_FLAGS = {"convert": ("fps", "task", "codec", "strict"), "crop": ("crop", "codec")}


def of_a_lab(root: ManifestRoot) -> Request:
    return replace(root.request, given=root.settings, is_complete=True, is_known=True)


def of_a_command(root: ManifestRoot, files: Sequence[Layer], options: Mapping[str, Any] | None) -> Request:
    """`files` are the layers that its source has now."""
    stored = root.made_with.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    in_files = {key for layer in files for key in layer.values}
    unexplained = _unexplained(stored, files, root.time, options)
    return root.request.completed(unexplained, _FLAGS.get(root.operation, ()), in_files)


def of_members(root: ManifestRoot, merge: Location) -> dict[str, Values]:
    """As `Request.members` has them."""
    members = {}
    for origin in (origin for origin in root.origins if origin.member):
        place, values = merge.follow(origin.place), root.folders.get(origin.member, {})
        keys = (key for key in values if key not in FOR_THE_WHOLE and values[key] != root.settings.get(key))
        files = [] if "://" in place else folder_layers(locate(place))
        members[origin.place] = _unexplained({key: values[key] for key in keys}, files, root.time, None)
    return members


def _unexplained(stored: Values, files: Sequence[Layer], built: float, options: Mapping[str, Any] | None) -> Values:
    """The settings that no file gives. A file that is older than the build, and gives another value, was outranked."""
    explained = {key for layer in files for key in layer.values}
    for layer in (layer for layer in files if "/" in layer.origin):
        if (entry := locate(layer.origin, options).entry()) and entry.modified < built:
            both = dataset_settings([layer]), restored(stored, ())
            said, used = (settings.model_dump(mode="json", by_alias=True) for settings in both)
            explained -= {key for key in layer.values if said.get(key) != used.get(key)}
    return {key: value for key, value in stored.items() if key not in explained}
