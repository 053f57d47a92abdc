"""One entry of `merges`, and the dataset settings that follow from it for each member."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Self

from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.settings.layers import Layer, dataset_settings, folder_layers, overridden, validate
from robodata_pipelines.settings.merge_options import MemberSettings, MergeSettings
from robodata_pipelines.settings.options import SIZE_CAPS, DatasetSettings
from robodata_pipelines.storage.location import Location

MOST_MEMBERS = 10_000
_MERGE_KEYS = ("from", "cropped", "holdout", "fill", "export")
_BINDING = ("task", "robot_type")
"""Written for all members, these still outrank what a member stores."""
FOR_THE_WHOLE = ("keep_missing", "keep_versions", "stats", "crop", "modality", "share_attributes", *SIZE_CAPS)
_BY_EPISODE = ("exclude", "tasks")


@dataclass(frozen=True)
class MemberSpec:
    """One item of `from`: a name, glob, path or URL, and the settings that are written with it."""

    text: str
    layer: Layer

    @classmethod
    def of(cls, layer: Layer) -> Self:
        """From a mapping with a `path`."""
        text = layer.values.get("path")
        if not text or isinstance(text, Mapping | list):
            raise RobodataError(
                f"{layer.where(())}: a member needs a `path`. Write it as a name, or as "
                "{path: NAME_OR_PATH, ...} with its settings."
            )
        layer = _without(layer, ("path",))
        validate(MemberSettings, [layer])
        for key in (key for key in FOR_THE_WHOLE if key in layer.values):
            raise RobodataError(
                f"{layer.where((key,))}: `{key}` holds for a whole merge. Move it out of the member, to beside `from`."
            )
        return cls(str(text), layer)


@dataclass(frozen=True)
class MergeEntry:
    """`settings` are the merge's own, and those that its members share."""

    members: tuple[MemberSpec, ...]
    settings: MergeSettings
    layers: tuple[Layer, ...]

    @classmethod
    def of(cls, *layers: Layer) -> Self:
        for layer in (layer for layer in layers if "weight" in layer.values):
            raise RobodataError(
                f"{layer.where(('weight',))}: `weight` holds for one member. Move it there: {{path: ..., weight: 3}}."
            )
        settings, members = validate(MergeSettings, layers), []
        for layer in [layer for layer in layers if "from" in layer.values][-1:]:
            items = layer.values["from"] if isinstance(layer.values["from"], list | tuple) else [layer.values["from"]]
            if len(items) > MOST_MEMBERS:
                raise RobodataError(f"{layer.where(('from',))}: a merge takes at most {MOST_MEMBERS:,} members.")
            for number, item in enumerate(items):
                lines = {key[2:]: line for key, line in layer.lines.items() if key[:2] == ("from", str(number))}
                lines |= {(): min(lines.values(), default=layer.lines.get(("from",), 0))} if layer.lines else {}
                values = item if isinstance(item, Mapping) else {"path": item}
                members.append(MemberSpec.of(Layer(layer.origin, values, lines)))
        return cls(tuple(members), settings, tuple(_without(layer, _MERGE_KEYS) for layer in layers))

    @property
    def shared(self) -> DatasetSettings:
        return dataset_settings(self.layers)

    def check_names(self, members: Sequence[str]) -> None:
        """`exclude: [3]` for all members would drop an episode of each."""
        for setting in _BY_EPISODE:
            for entry in getattr(self.settings, setting):
                if not any(_within(member, entry) for member in members):
                    raise RobodataError(
                        f"`{setting}` names '{entry}'. For a whole merge, name an episode as `inspect` lists it, with "
                        f"its member in front: MEMBER/{entry.rpartition('/')[2]}. {suggest(entry, members)}"
                    )

    def for_member(self, name: str, root: Location, layers: Sequence[Layer]) -> DatasetSettings:
        """Later ones win: the shared settings, the member's dataset.yaml, and its own `layers`. Lists add up."""
        shared, folder = self.settings, folder_layers(root)
        layers = [_without(layer, ("weight",)) for layer in layers]
        below = [replace(_without(layer, (*_BINDING, *_BY_EPISODE)), is_default=True) for layer in self.layers]
        binding = [replace(_only(layer, _BINDING), is_default=False) for layer in self.layers]
        tasks = {inner: task for entry, task in shared.tasks.items() if (inner := _within(name, entry))}
        tasks_layer = Layer("The merge", {"tasks": tasks} if tasks else {})
        settings = dataset_settings([*below, *folder, *binding, tasks_layer, *layers])
        lists = {"exclude": [*filter(None, (_within(name, entry) for entry in shared.exclude))], "drop": [*shared.drop]}
        for layer in (*folder, *layers):
            listed = validate(DatasetSettings, [_only(layer, lists)])
            lists["exclude"] += listed.exclude
            lists["drop"] += listed.drop
        settings = overridden(settings, [Layer("The merge", {key: items for key, items in lists.items() if items})])
        settings._inherited |= {("drop", pattern) for pattern in shared.drop}
        settings._inherited |= {("task", "from")} if settings.task == shared.task else set()
        settings._is_member, settings._above = True, (*binding, *layers)
        return settings


def weight_of(layers: Sequence[Layer]) -> float:
    """From the settings that were written with a member."""
    return validate(MemberSettings, [_only(layer, ("weight",)) for layer in layers]).weight


def _only(layer: Layer, keys: Container[str]) -> Layer:
    return replace(layer, values={key: value for key, value in layer.values.items() if key in keys})


def _without(layer: Layer, keys: Iterable[str]) -> Layer:
    return _only(layer, layer.values.keys() - keys)


def _within(member: str, entry: str) -> str:
    """What an entry such as `monday/episode_3.hdf5` names in this member. Empty if it is about another."""
    head, slash, rest = entry.partition("/")
    if not slash and entry.startswith("*"):
        return entry
    return rest or "*" if member == head or fnmatchcase(member, head) else ""
