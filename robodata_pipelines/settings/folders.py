"""The dataset.yaml files in a dataset's subfolders. Each applies to the recordings below it."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from robodata_pipelines.remarks import Remark, about, warning
from robodata_pipelines.settings.files import SETTINGS_FILES, folder_layers
from robodata_pipelines.settings.layers import Layer, overridden, validate
from robodata_pipelines.settings.options import SIZE_CAPS, STEP_SETTINGS, DatasetSettings
from robodata_pipelines.storage.location import Location

_FOR_ALL = ("codec", "robot_type", "strict", "keep_missing", "keep_versions", "stats", *STEP_SETTINGS, *SIZE_CAPS)


def with_subfolders(
    settings: DatasetSettings,
    root: Location,
    files: Iterable[str],
    recordings: Sequence[str],
    skip: Callable[[str, Layer], bool] = lambda *_: False,
) -> tuple[DatasetSettings, list[Remark]]:
    """`files` and `recordings` are paths from `root`. `skip` is asked for each folder and its file."""
    folders = sorted({posixpath.dirname(path) for path in files if posixpath.basename(path) in SETTINGS_FILES} - {""})
    result, remarks = settings.model_copy(), []
    result._folders = dict(settings._folders)
    for folder in (folder for folder in folders if folder not in settings._folders):
        inside = [path.removeprefix(f"{folder}/") for path in recordings if path.startswith(f"{folder}/")]
        # Other programs call their files dataset.yaml too.
        for layer in (layer for layer in (folder_layers(root / folder) if inside else ()) if not skip(folder, layer)):
            own, above = validate(DatasetSettings, [layer]), result.at(folder)
            if ignored := [
                key for key in _FOR_ALL if key in layer.values and getattr(own, key) != getattr(settings, key)
            ]:
                text = f"is ignored in {folder}/, because it can only be set for the whole dataset."
                remarks += [about(key, warning("ignored_setting", text)) for key in ignored]
            values = {key: value for key, value in layer.values.items() if key not in _FOR_ALL}
            values["tasks"] = {_from_root(folder, name, inside): task for name, task in own.tasks.items()}
            nested = overridden(above, [replace(layer, values=values), *settings._above])
            # What is left out further up stays left out.
            lists = {
                "exclude": [*above.exclude, *(_from_root(folder, name, inside) for name in own.exclude)],
                "drop": [*above.drop, *own.drop],
            }
            result._folders[folder] = overridden(nested, [Layer(layer.origin, lists)])
    return result, remarks


def _from_root(folder: str, name: str, inside: Sequence[str]) -> str:
    """An episode's name may be a path from the subfolder. Its file's name or its number needs no change."""
    path = name.partition(":")[0].rstrip("/")
    is_path = any(
        one.startswith(f"{path}/") or ("/" in path and fnmatchcase(one, path)) for one in inside if "/" in one
    )
    return f"{folder}/{name}" if is_path else name
