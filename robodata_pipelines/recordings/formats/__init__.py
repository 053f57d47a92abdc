"""The formats that hold recordings. Each is a subclass of `Container`, and has a line in `FORMATS`."""

from collections.abc import Collection
from pkgutil import resolve_name

from robodata_pipelines.recordings.formats.container import MEMBERS, Container
from robodata_pipelines.storage.location import Location

Format = type[Container]

FOLDER: Format = resolve_name(f"{__name__}.folders.container:FolderContainer")
"""No name shows it: `folders.finding` goes by all the files that are no other format's."""
FORMATS: list[Format] = [
    resolve_name(f"{__name__}.hdf5:Hdf5Container"),
    resolve_name(f"{__name__}.zarr_arrays:ZarrContainer"),
    resolve_name(f"{__name__}.zarr_arrays:ZipContainer"),
    resolve_name(f"{__name__}.bags.container:BagContainer"),
    resolve_name(f"{__name__}.rlds.container:RldsContainer"),
    FOLDER,
]
"""The first that fits a file or folder counts. A linked file that fits none is opened as the first."""
KNOWN = ", ".join(format.known_as or ", ".join(format.file_endings + format.folder_endings) for format in FORMATS)
_ENDINGS = tuple(suffix for format in FORMATS for suffix in format.file_endings + format.folder_endings)
_PATTERNS = [(format.file_pattern, format) for format in FORMATS if format.file_pattern]


def ending(name: str) -> str:
    """Empty if the name is not that of a recording."""
    return next(filter(name.lower().endswith, _ENDINGS), "") or _by_pattern(name)[0]


def _by_pattern(name: str) -> tuple[str, Format | None]:
    for pattern, format in _PATTERNS:
        if match := pattern.search(name):
            return match[0], format
    return "", None


def of_shard(path: str) -> Format | None:
    format = _by_pattern(path)[1]
    return format if format and format.is_sharded else None


def stem(name: str) -> str:
    return name[: len(name) - len(ending(name))]


def of_file(name: str) -> Format | None:
    return next((format for format in FORMATS if name.lower().endswith(format.file_endings)), _by_pattern(name)[1])


def of_folder(name: str, children: Collection[str]) -> Format | None:
    """None if the folder is not one recording, though it may hold some."""
    if detected := next((format for format in FORMATS if format.detect_folder(name, children)), None):
        return detected
    named = _by_folder_ending(name)
    return named if named and not any(map(ending, children)) else None


def detect(location: Location) -> Format | None:
    """The format of one file or folder. Unlike a listing, it reads the first bytes of a file with an unknown ending."""
    if (entry := location.entry()) and entry.is_dir:
        return of_folder(location.name, location.children())
    if named := of_file(location.name) or _by_folder_ending(location.name):
        return named
    head = location.read_bytes(0, 16)
    return next((format for format in FORMATS if format.magic and head.startswith(format.magic)), None)


def of_recording(folder: Location, file: str) -> Format:
    """For a `Recording.file`, or for a file that a recording links to."""
    return FOLDER if MEMBERS in file else detect(folder / file) or FORMATS[0]


def _by_folder_ending(name: str) -> Format | None:
    return next((format for format in FORMATS if name.lower().endswith(format.folder_endings)), None)
