"""Joins what a command is given with what its destination remembers, and finds the settings that a source hands on."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.manifest.snapshot import readable_root
from robodata_pipelines.recordings.mapping.selection import NAMING, truth
from robodata_pipelines.remarks import Remark, notice
from robodata_pipelines.settings.layers import (
    GivenSettings,
    KeyPath,
    Layer,
    config_layers,
    dataset_settings,
    folder_layers,
    layer_of,
    overridden,
    parse,
    restored,
)
from robodata_pipelines.settings.merges import FOR_THE_WHOLE
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.request import Request, storable
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root, locate

_FLAGS = {"convert": ("fps", "task", "codec", "strict"), "crop": ("crop", "codec")}


@dataclass(frozen=True)
class Asked:
    """What one call gives. `files` are the layers that its source has, such as a dataset.yaml."""

    settings: GivenSettings = None
    config: str | os.PathLike[str] | None = None
    flags: Mapping[str, Any] | None = None
    reset: bool = False
    files: Sequence[Layer] = ()
    storage_options: Mapping[str, Any] | None = None
    source: Location | None = None
    request: Request | None = None
    """What the destination remembers, if the caller has read that."""


@dataclass(frozen=True)
class Recalled:
    """`layers` lie over `base`. Those from `above` on also outrank the dataset.yaml of every subfolder."""

    request: Request
    base: DatasetSettings | None
    layers: list[Layer]
    above: int
    flags: int
    """Where those of the flags start."""
    remarks: list[Remark]

    @property
    def settings(self) -> DatasetSettings:
        settings = overridden(self.base, self.layers) if self.base else dataset_settings(self.layers)
        settings._above = (*self.layers[self.above :],)
        return settings


def recall(target: Location, operation: str, asked: Asked) -> Recalled:
    if asked.request:
        return _recall(asked.request, target, asked)
    root = None if asked.reset else readable_root(current_root(target))
    if not root or root.operation != operation:
        return _recall(Request(), target, asked)
    request = _request_of(root, target, asked)
    if asked.source and asked.source.seen_from(target) not in (origin.place for origin in root.origins):
        # Those name the episodes of the folder that the file lay in.
        request = replace(
            request, in_folder={key: value for key, value in request.in_folder.items() if key not in NAMING}
        )
    return _recall(request, target, asked, root.inherited)


def _recall(request: Request, target: Location, asked: Asked, inherited: Iterable[KeyPath] | None = ()) -> Recalled:
    """`request` and `inherited` are as the manifest at `target` has them."""
    base = asked.settings if isinstance(asked.settings, DatasetSettings) else None
    origin, taken = f"What {target} remembers (--reset forgets it)", list[str]()
    files, given = [*asked.files], Layer(origin, request.given)
    if not files and request.in_folder:
        files, taken = [Layer(origin, request.in_folder)], ["the dataset.yaml of an earlier build"]
    is_archiving = any(truth(layer.values.get("keep_missing")) for layer in files)
    request = replace(request, in_folder=storable(files[-1].values) if is_archiving else {})
    if asked.settings is not None:
        given = layer_of(asked.settings)
        request = replace(request, given=storable(given.values), is_complete=bool(base))
        request = request if request.config else replace(request, in_config={})
    elif request.given:
        taken.append("the `settings` of an earlier build")
        base = restored(request.given, inherited) if request.is_complete else None
    if asked.config:
        config = config_layers(asked.config, asked.storage_options)
        place = locate(asked.config, asked.storage_options).seen_from(target)
        request = replace(request, config=place)
    else:
        config, words = _remembered_config(request, target, origin, asked.storage_options)
        taken += words
    request = replace(request, in_config=storable(config[0].values) if config else {})
    for layer in (
        *[given] * (asked.settings is None),
        *config * (not asked.config),
        *files,
        Layer(origin, request.flags),
    ):
        refuse_function(layer, request, target)
    # Finished settings hold those already.
    files = [] if base else files
    below = [*files, *[given] * (not base), *config]
    flags, before = {key: value for key, value in (asked.flags or {}).items() if value is not None}, request.flags
    request = request.with_flags(flags, [*[given] * bool(base), *below])
    kept = {key: value for key, value in request.flags.items() if value != storable(flags).get(key)}
    taken += [f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in kept.items()]
    remarks = [notice("remembered", f"Remembered: {some(taken, 10)}. `--reset` forgets that.")] if taken else []
    for key in before.keys() - request.flags.keys():
        remarks.append(notice("flag_ended", f"The settings now give another `{key}`, so the remembered one ends."))
    return Recalled(
        request, base, [*below, Layer(origin, kept), Layer("Arguments", flags)], len(files), len(below), remarks
    )


def _request_of(root: ManifestRoot, target: Location, asked: Asked) -> Request:
    if root.request.is_known:
        return root.request
    if isinstance(asked.settings, DatasetSettings) or root.inherited:
        return replace(root.request, given=root.settings, is_complete=True, is_known=True)
    stored = root.made_with.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    in_files = {key for layer in asked.files for key in layer.values}
    unexplained = _unexplained(stored, asked.files, root.time, asked.storage_options)
    request = root.request.completed(unexplained, _FLAGS.get(root.operation, ()), in_files)
    for origin in root.origins if root.operation == "merge" and not (asked.config or asked.settings) else ():
        place, values = target.follow(origin.place), root.folders.get(origin.member, {})
        own = {
            key: value for key, value in values.items() if key not in FOR_THE_WHOLE and value != root.settings.get(key)
        }
        files = [] if "://" in place else folder_layers(locate(place))
        request.members[origin.place] = _unexplained(own, files, root.time, None)
    return request


def _unexplained(
    stored: Mapping[str, Any], files: Sequence[Layer], built: float, options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The settings that no file gives, and those that something has outranked a file with which is as it was then."""
    explained: set[str] = set()
    for layer in files:
        entry = locate(layer.origin, options).entry() if "/" in layer.origin else None
        said = (
            dataset_settings([layer]).model_dump(mode="json", by_alias=True) if entry and entry.modified < built else {}
        )
        full = restored(stored, ()).model_dump(mode="json", by_alias=True) if said else {}
        explained.update(key for key in layer.values if key not in said or said[key] == full[key])
    return {key: value for key, value in stored.items() if key not in explained}


def _remembered_config(
    request: Request, target: Location, origin: str, options: Mapping[str, Any] | None
) -> tuple[list[Layer], list[str]]:
    """The file as it is now, or else as it was; and that in words."""
    if not request.config:
        return ([Layer(origin, request.in_config)], [some(request.in_config, 10)]) if request.in_config else ([], [])
    file = locate(target.follow(request.config), options)
    if (content := file.read_if_present()) is None:
        return [Layer(origin, request.in_config)], [f"the settings of {file}, which is gone"]
    return [parse(content, str(file))], [f"--config {file}"]


def refuse_function(layer: Layer, request: Request, target: Location) -> None:
    for name in _functions(layer.values):
        remedy = f"--config {target.follow(request.config)}" if request.config else "the settings that name it"
        raise RobodataError(
            f"{target} was built with the function {name}. That is code, and is never run on a dataset's word. Give "
            f"{remedy} again, or other settings without it."
        )


def _functions(values: Mapping[str, Any]) -> Iterator[str]:
    """Also those of a merge's members."""
    features, members = values.get("features"), values.get("from")
    for feature in features.values() if isinstance(features, Mapping) else ():
        if isinstance(feature, Mapping) and feature.get("function"):
            yield str(feature["function"])
    for member in members if isinstance(members, list) else [members]:
        yield from _functions(member) if isinstance(member, Mapping) else ()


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
