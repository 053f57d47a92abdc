"""The dataset.yaml files in a source's subfolders. Each holds for what lies below it."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from robodata_pipelines.errors import RobodataError, StorageError
from robodata_pipelines.remarks import Remark, about, warning
from robodata_pipelines.settings.layers import SETTINGS_FILES, Layer, folder_layers, overridden, validate
from robodata_pipelines.settings.options import SIZE_CAPS, STEP_SETTINGS, DatasetSettings
from robodata_pipelines.storage.location import Location

_FOR_ALL = (
    *("codec", "robot_type", "strict", "keep_missing", "keep_versions", "license", "share_attributes", "stats"),
    *STEP_SETTINGS,
    *SIZE_CAPS,
)
_FOLDERS = "episodes.folders"


def with_subfolders(
    settings: DatasetSettings,
    root: Location,
    files: Iterable[str],
    recordings: Sequence[str],
    skip: Callable[[str, Layer], bool] = lambda *_: False,
) -> DatasetSettings:
    """Adds each subfolder's dataset.yaml, unless `skip` says so. `files` and `recordings` are paths from `root`."""
    result = settings.model_copy()
    result._folders = dict(settings._folders)
    for folder, inside in _subfolders(settings, files, recordings):
        # Other programs call their files dataset.yaml too.
        for layer in (layer for layer in (folder_layers(root / folder) if inside else ()) if not skip(folder, layer)):
            written, above = validate(DatasetSettings, [layer]), result.at(folder)
            values = {key: value for key, value in layer.values.items() if key not in _FOR_ALL}
            values["tasks"] = {_from_root(folder, name, inside): task for name, task in written.tasks.items()}
            nested = overridden(above, [replace(layer, values=values), *settings._above])
            # What is left out further up stays left out.
            exclude = [*above.exclude, *(_from_root(folder, name, inside) for name in written.exclude)]
            lists = {"exclude": exclude, "drop": [*above.drop, *written.drop]}
            result._folders[folder] = overridden(nested, [Layer(layer.origin, lists)])
    return result


def check_subfolders(
    settings: DatasetSettings, root: Location, files: Iterable[str], recordings: Sequence[str]
) -> list[Remark]:
    """Names the settings of the whole dataset that a subfolder gives. Raises if ignoring one would do harm."""
    remarks, outranked = [], {key for layer in settings._above for key in layer.values}
    for folder, inside in _subfolders(settings, files, recordings):
        # Without recordings, the file may be another program's. Or they are archived, or have not been found.
        for layer, key, written in _given(root / folder, (*(_FOR_ALL if inside else ["keep_missing"]), "episodes")):
            if key == "episodes" and not written.episode_folders:
                continue
            name = _FOLDERS if key == "episodes" else key
            if key not in outranked and (harm := _harm(name, written, settings)):
                how = ", with the subfolder in front of its glob" * (name == _FOLDERS)
                raise RobodataError(
                    f"{layer.where((key,))}: `{name}` can be set only for the whole dataset, and without it {harm}. "
                    f"Nothing was changed. Move it to {root / SETTINGS_FILES[0]}{how}."
                )
            if name == _FOLDERS or getattr(written, key) != getattr(settings, key):
                text = f"is ignored in {folder}/, because it can only be set for the whole dataset."
                remarks.append(about(name, warning("ignored_setting", text)))
    return remarks


def _subfolders(
    settings: DatasetSettings, files: Iterable[str], recordings: Sequence[str]
) -> Iterator[tuple[str, list[str]]]:
    """Those with a file that the settings do not hold yet, each with the paths of its recordings."""
    folders = {posixpath.dirname(path) for path in files if posixpath.basename(path) in SETTINGS_FILES}
    for folder in sorted(folders - {"", *settings._folders}):
        yield folder, [path.removeprefix(f"{folder}/") for path in recordings if f"{path}/".startswith(f"{folder}/")]


def _given(folder: Location, keys: Iterable[str]) -> Iterator[tuple[Layer, str, DatasetSettings]]:
    """Each of these keys that its file has, with settings of that key alone. `with_subfolders` reports mistakes."""
    try:
        layers = folder_layers(folder)
    except StorageError:
        raise
    except RobodataError:
        return
    for layer, key in ((layer, key) for layer in layers for key in keys if key in layer.values):
        with suppress(RobodataError):
            yield layer, key, validate(DatasetSettings, [replace(layer, values={key: layer.values[key]})])


def _harm(name: str, written: DatasetSettings, whole: DatasetSettings) -> str:
    """What would come of ignoring a subfolder's setting. Empty if nothing would be lost, given away or untrue."""
    match name:
        case "keep_missing" if written.keep_missing and not whole.keep_missing:
            return "episodes would be removed once their recordings are gone"
        case "keep_versions" if (written.keep_versions or 1) > (whole.keep_versions or 1):
            return "old versions would be deleted"
        case "strict" if written.strict and not whole.strict:
            return "the dataset would be published without its bad episodes"
        case "license" if written.license != whole.license:
            return "the dataset would not state this folder's licence"
        case "share_attributes" if {*whole.share_attributes} - {*written.share_attributes}:
            return "more of this folder's attributes would be shared"
        case "episodes.folders" if not whole.episode_folders:
            return "this folder's episodes may be missed, or cut wrongly"
    return ""


def _from_root(folder: str, name: str, inside: Sequence[str]) -> str:
    """An episode's name may be a path from the subfolder. Its file's name or its number needs no change."""
    path = name.partition(":")[0].rstrip("/")
    nested = (recording for recording in inside if "/" in recording)
    is_path = any(file.startswith(f"{path}/") or ("/" in path and fnmatchcase(file, path)) for file in nested)
    return f"{folder}/{name}" if is_path else name
