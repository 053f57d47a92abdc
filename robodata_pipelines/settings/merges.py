"""One entry of `merges`, and the dataset settings that follow from it for each member."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Self

from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.settings.files import folder_layers
from robodata_pipelines.settings.layers import Layer, dataset_settings, overridden, validate
from robodata_pipelines.settings.options import SIZE_CAPS, DatasetSettings, MergeSettings
from robodata_pipelines.storage.location import Location

MOST_MEMBERS = 10_000
_OWN = ("from", "cropped", "holdout", "export")
_BINDING = ("task", "robot_type")
"""Written for all members, these still outrank what a member stores."""
FOR_THE_WHOLE = ("keep_missing", "keep_versions", "stats", "crop", "modality", *SIZE_CAPS)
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
        own = replace(layer, values={key: value for key, value in layer.values.items() if key != "path"})
        validate(DatasetSettings, [own])
        for key in (key for key in FOR_THE_WHOLE if key in own.values):
            raise RobodataError(
                f"{own.where((key,))}: `{key}` holds for a whole merge. Move it out of the member, to beside `from`."
            )
        return cls(str(text), own)


@dataclass(frozen=True)
class MergeEntry:
    """`settings` are the merge's own, and those that its members share."""

    wishes: tuple[MemberSpec, ...]
    settings: MergeSettings
    layers: tuple[Layer, ...]

    @classmethod
    def of(cls, *layers: Layer) -> Self:
        settings, wishes = validate(MergeSettings, layers), []
        for layer in [layer for layer in layers if "from" in layer.values][-1:]:
            items = layer.values["from"] if isinstance(layer.values["from"], list | tuple) else [layer.values["from"]]
            if len(items) > MOST_MEMBERS:
                raise RobodataError(f"{layer.where(('from',))}: a merge takes at most {MOST_MEMBERS:,} members.")
            for number, item in enumerate(items):
                lines = {key[2:]: line for key, line in layer.lines.items() if key[:2] == ("from", str(number))}
                lines |= {(): min(lines.values(), default=layer.lines.get(("from",), 0))} if layer.lines else {}
                wishes += [
                    MemberSpec.of(Layer(layer.origin, item if isinstance(item, Mapping) else {"path": item}, lines))
                ]
        shared = (
            replace(one, values={key: one.values[key] for key in one.values if key not in _OWN}) for one in layers
        )
        return cls(tuple(wishes), settings, tuple(shared))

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

    def for_member(self, name: str, root: Location, own: Sequence[Layer]) -> DatasetSettings:
        """Later ones win: the shared settings, the member's dataset.yaml, and its `own`. Lists add up."""

        def only(layer: Layer, wanted: bool, is_default: bool) -> Layer:
            values = {
                key: one for key, one in layer.values.items() if (key in _BINDING) == wanted and key not in _BY_EPISODE
            }
            return replace(layer, values=values, is_default=is_default)

        shared, folder = self.settings, folder_layers(root)
        below, binding = ([only(layer, wanted, not wanted) for layer in self.layers] for wanted in (False, True))
        tasks = {inner: task for entry, task in shared.tasks.items() if (inner := _within(name, entry))}
        settings = dataset_settings(
            [*below, *folder, *binding, Layer("The merge", {"tasks": tasks} if tasks else {}), *own]
        )
        parts = [validate(DatasetSettings, [_lists(layer)]) for layer in (*folder, *own)]
        lists = {
            "exclude": [
                *filter(None, (_within(name, one) for one in shared.exclude)),
                *(one for part in parts for one in part.exclude),
            ],
            "drop": [*shared.drop, *(one for part in parts for one in part.drop)],
        }
        settings = overridden(settings, [Layer("The merge", {key: one for key, one in lists.items() if one})])
        settings._inherited |= {("drop", pattern) for pattern in shared.drop}
        settings._is_member, settings._above = True, (*binding, *own)
        return settings


def _lists(layer: Layer) -> Layer:
    return replace(layer, values={key: layer.values[key] for key in ("exclude", "drop") if key in layer.values})


def _within(member: str, entry: str) -> str:
    """What an entry such as `monday/episode_3.hdf5` names in this member. Empty if it is about another."""
    head, slash, rest = entry.partition("/")
    if not slash and entry.startswith("*"):
        return entry
    return rest or "*" if member == head or fnmatchcase(member, head) else ""
