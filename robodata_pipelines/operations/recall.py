"""Joins what a command is given with what its destination remembers."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.manifest.migrations import request as older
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
    layer_of,
    overridden,
    parse,
    restored,
)
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.request import Request, storable
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root, locate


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
    """The settings of a build, each group of layers over those before it."""

    request: Request
    """For the manifest."""
    base: DatasetSettings | None
    """Finished settings, which hold the source's `files` already."""
    files: Sequence[Layer]
    given: Sequence[Layer]
    """`settings`, and then `--config`."""
    flags: Sequence[Layer]
    remarks: Sequence[Remark]

    @property
    def layers(self) -> list[Layer]:
        return [*self.files, *self.given, *self.flags]

    @property
    def settings(self) -> DatasetSettings:
        settings = overridden(self.base, self.layers) if self.base else dataset_settings(self.layers)
        settings._above = (*self.given, *self.flags)
        return settings


def recall(target: Location, operation: str, asked: Asked) -> Recalled:
    if asked.request:
        return _recall(asked.request, target, asked)
    root = None if asked.reset else readable_root(current_root(target))
    if not root or root.operation != operation:
        return _recall(Request(), target, asked)
    request = root.request if root.request.is_known else _older_request(root, target, asked)
    if asked.source and asked.source.seen_from(target) not in (origin.place for origin in root.origins):
        # Those name the episodes of the folder that the file lay in.
        others = {key: value for key, value in request.in_folder.items() if key not in NAMING}
        request = replace(request, in_folder=others)
    return _recall(request, target, asked, root.inherited)


def _older_request(root: ManifestRoot, target: Location, asked: Asked) -> Request:
    if isinstance(asked.settings, DatasetSettings) or root.inherited:
        return older.of_a_lab(root)
    request = older.of_a_command(root, asked.files, asked.storage_options)
    return request if asked.config or asked.settings else replace(request, members=older.of_members(root, target))


def _recall(before: Request, target: Location, asked: Asked, inherited: Iterable[KeyPath] | None = ()) -> Recalled:
    """`before` and `inherited` are as the manifest at `target` has them."""
    origin, options = f"What {target} remembers (--reset forgets it)", asked.storage_options
    request, remembered, taken = before, [Layer(origin, before.flags)], list[str]()

    files = list(asked.files)
    if not files and before.in_folder:
        remembered += (files := [Layer(origin, before.in_folder)])
        taken.append("the dataset.yaml of an earlier build")
    is_archiving = any(truth(layer.values.get("keep_missing")) for layer in files)
    request = replace(request, in_folder=storable(files[-1].values) if is_archiving else {})

    base = asked.settings if isinstance(asked.settings, DatasetSettings) else None
    if asked.settings is not None:
        given = layer_of(asked.settings)
        in_config = before.in_config if before.config else {}
        request = replace(request, given=storable(given.values), is_complete=bool(base), in_config=in_config)
    else:
        remembered.append(given := Layer(origin, before.given))
        taken += ["the `settings` of an earlier build"] if before.given else []
        base = restored(before.given, inherited) if before.is_complete else None

    if asked.config:
        config = config_layers(asked.config, options)
        request = replace(request, config=locate(asked.config, options).seen_from(target))
    else:
        config, words = _remembered_config(request, target, origin, options)
        remembered, taken = remembered + config, taken + words
    request = replace(request, in_config=storable(config[0].values) if config else {})
    for layer in remembered:
        refuse_function(layer, request, target)

    files = [] if base else files
    flags = {key: value for key, value in (asked.flags or {}).items() if value is not None}
    request = request.with_flags(flags, [*files, given, *config])
    kept = {key: value for key, value in request.flags.items() if value != storable(flags).get(key)}
    taken += [f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in kept.items()]
    remarks = [notice("remembered", f"Remembered: {some(taken, 10)}. `--reset` forgets that.")] if taken else []
    for key in before.flags.keys() - request.flags.keys():
        remarks.append(notice("flag_ended", f"The settings now give another `{key}`, so the remembered one ends."))
    on_top = Layer(origin, kept), Layer("Arguments", flags)
    return Recalled(request, base, files, config if base else [given, *config], on_top, remarks)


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
