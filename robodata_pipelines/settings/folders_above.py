"""The review.yaml and dataset.yaml in the folders above a source. What they leave out stays out of it too."""

import glob
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from robodata_pipelines.errors import RobodataError, UnreachableError
from robodata_pipelines.settings.decisions import REVIEW, Decision, Review, read_decisions
from robodata_pipelines.settings.layers import SETTINGS_FILES, Layer, overridden, parse, validate
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Entry, LocalLocation, Location, is_hidden
from robodata_pipelines.storage.places import locate

_NOTES = (".yaml", ".yml", ".json", ".md", ".txt")


@dataclass(frozen=True)
class FileAbove:
    """`down` is the way from its folder to where the source's names start, such as `monday/`."""

    file: Location
    down: str
    entry: Entry
    recording: str = ""
    """The source's name, if it is a single recording."""

    @property
    def path(self) -> str:
        """From the source."""
        return ("../" * self.down.count("/") or "./") + self.file.name

    def is_of_a_neighbour(self, name: str) -> bool:
        """For a path from where the source's names start."""
        own = self.recording, posixpath.splitext(self.recording)[0]
        return bool(self.recording) and name.partition(":")[0] not in own


def files_above(source: Location, is_recording: bool) -> list[FileAbove]:
    """The nearest first. A link's target has folders above it too."""
    files: dict[str, FileAbove] = {}
    for start in dict.fromkeys((source, locate(source.resolved()) if isinstance(source, LocalLocation) else source)):
        for folder, down in _folders_above(start, is_recording):
            for file in (folder / name for name in (REVIEW, *SETTINGS_FILES)):
                if (entry := _entry(file)) and not entry.is_dir:
                    files.setdefault(file.resolved(), FileAbove(file, down, entry, start.name * is_recording))
    return list(files.values())


def _folders_above(source: Location, is_recording: bool) -> Iterator[tuple[Location, str]]:
    down = "" if is_recording else f"{source.name}/"
    while source.name and source.parent.name and not str(source).startswith("http"):
        yield (source := source.parent), down
        down = f"{source.name}/{down}"


def _entry(file: Location) -> Entry | None:
    """People may be allowed into a folder, but not into those around it."""
    try:
        return file.entry()
    except (PermissionError, UnreachableError) as error:
        if not isinstance(error.__cause__ or error, PermissionError):
            raise
    return None


def _holds(above: FileAbove, word: bytes) -> bool:
    """Other programs give their files these names too."""
    with suppress(PermissionError):
        return word in above.file.read_bytes(0, min(above.entry.size, 64 << 20)).replace(b"\0", b"").lower()
    return False


def decisions_above(files: Sequence[FileAbove]) -> Iterator[Decision]:
    for above in (above for above in files if above.file.name == REVIEW):
        try:
            decisions = read_decisions(above.file, above.path, above.entry.signature)
        except (RobodataError, PermissionError):
            if _holds(above, b"decision"):
                raise
            continue
        for decision in decisions:
            # It may be about a recording up there, and not about one of the same name or content down here.
            is_elsewhere = above.down and not decision.source.startswith(above.down)
            is_doubtful = is_elsewhere and (decision.only_this_copy or not decision.content)
            if (
                above.down
                and not is_elsewhere
                and not decision.content
                and above.is_of_a_neighbour(decision.source.removeprefix(above.down))
            ):
                continue
            if not (is_doubtful and (above.file.parent / decision.source.partition(":")[0]).exists()):
                yield replace(decision, down=above.down)


def above_a_dataset(files: Sequence[FileAbove]) -> list[FileAbove]:
    """Those of the folders that hold nothing but the way down to it. Elsewhere, a number is another's episode."""

    def is_only_way(above: FileAbove) -> bool:
        folder = above.file.parent
        for name in above.down.split("/")[:-1]:
            if any(other != name and not (is_hidden(other) or other.endswith(_NOTES)) for other in folder.children()):
                return False
            folder /= name
        return True

    return [replace(above, down="") for above in files if is_only_way(above)]


def review_of_dataset(folders: Sequence[Location], above: Sequence[FileAbove]) -> Review:
    own = [decision for folder in folders for decision in Review.read(folder, [REVIEW]).decisions]
    return Review([*own, *decisions_above(above_a_dataset(above))])


def with_exclusions_above(settings: DatasetSettings, files: Sequence[FileAbove]) -> DatasetSettings:
    """Those that are no path into the source count as inherited, since they may be about other recordings."""
    names = list[str]()
    for above in (above for above in files if above.file.name != REVIEW and _holds(above, b"exclude")):
        layer = parse(above.file.read_bytes(), str(above.file))
        written = validate(DatasetSettings, [replace(layer, values={"exclude": layer.values.get("exclude", ())})])
        below = filter(None, (_from_below(name, above.down) for name in written.exclude))
        names += (
            name
            for name in below
            if not (name.startswith("./") and above.is_of_a_neighbour(name[2:]) and not glob.has_magic(name))
        )
    if not (names := [name for name in dict.fromkeys(names) if name not in settings.exclude]):
        return settings
    result = overridden(settings, [Layer("The folders above", {"exclude": [*settings.exclude, *names]})])
    result._above, result._folders = settings._above, settings._folders
    result._inherited = settings._inherited | {("exclude", name) for name in names if not name.startswith("./")}
    return result


def _from_below(name: str, down: str) -> str:
    """What an entry of `exclude` names below. Empty if that is nothing, or the whole folder that was asked for."""
    folders = down.split("/")[:-1]
    if not folders or "/" not in name.partition(":")[0]:
        return "" if folders and name == folders[0] else name
    for folder in folders:
        head, slash, rest = posixpath.normpath(name).partition("/")
        if head == "*" and "/" not in rest:
            return rest
        if not (slash and fnmatchcase(folder, head)):
            return ""
        name = rest
    return "" if name == "*" else f"./{name}"
