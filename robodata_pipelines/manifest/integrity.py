"""The state of an existing output: whether it is ours, and which files are damaged or were changed by another tool."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.metadata import EPISODES, INFO
from robodata_pipelines.dataset.pictures import VideoReader
from robodata_pipelines.dataset.tables import open_parquet, readable
from robodata_pipelines.errors import PassingError, RobodataError, StorageError, some
from robodata_pipelines.manifest.root import CARD, MANIFEST, MANIFEST_FOLDER, V2, DamagedManifestError, PublishedSchema
from robodata_pipelines.manifest.sharing import GITIGNORE
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.storage.location import Location, is_stray_file
from robodata_pipelines.storage.places import current_root
from robodata_pipelines.storage.store import Store

CONTENT_FOLDERS = ("data/", "videos/", EPISODES)


@dataclass
class Published:
    """A version's manifest, and how the files that are there now differ from it."""

    snapshot: Snapshot
    damaged: set[str] = field(default_factory=set)
    edited: set[str] = field(default_factory=set)
    extras: set[str] = field(default_factory=set)
    """Files that a user put beside ours, such as notes, or ours that they edited. Every later version keeps them."""
    foreign: set[str] = field(default_factory=set)
    """Files that a trainer has written into an export."""
    checked: set[str] = field(default_factory=set)
    """Files whose checksums were compared."""

    def __post_init__(self) -> None:
        self.folder, self.root = self.snapshot.folder, self.snapshot.root

    def is_intact(self, path: str) -> bool:
        return path in self.root.files and not (path in self.damaged or path in self.edited or path in self.foreign)

    @cached_property
    def features(self) -> dict[str, Feature]:
        """Empty if info.json is not as it was written."""
        if not (self.is_intact(INFO) and self.snapshot.entries):
            return {}
        declared = json.loads((self.folder / INFO).read_bytes())["features"]
        return {name: Feature.from_json(feature) for name, feature in declared.items()}


def examine(snapshot: Snapshot, thorough: bool = False) -> Published:
    """Compares sizes and stamps, and the checksums of the files that differ in those, or of all if `thorough`."""
    published, folder, files = Published(snapshot), snapshot.folder, snapshot.root.files
    present = snapshot.folder.walk()
    for path, record in files.items():
        entry = present.get(path)
        if entry is None:
            published.damaged.add(path)
        elif thorough or (entry.size, entry.stamp) != (record.size, record.stamp):
            published.checked.add(path)
            if entry.size == record.size and (folder / path).checksum() == record.checksum:
                continue
            if path in (CARD, GITIGNORE):
                published.extras.add(path)
            elif not path.startswith(MANIFEST_FOLDER) and _is_well_formed(folder / path, entry.size == record.size):
                published.edited.add(path)
            else:
                published.damaged.add(path)
    for path, entry in present.items():
        if path in files or path.startswith((MANIFEST, MANIFEST_FOLDER)) or entry.is_broken_link or is_stray_file(path):
            continue
        (published.edited if path.startswith(CONTENT_FOLDERS) or entry.is_dir else published.extras).add(path)
    if snapshot.root.writer == V2:
        # GR00T writes its own statistics there. They hold for this version, and must not outlive it.
        published.foreign = set(filter(is_trainers_file, published.edited | published.extras))
        published.edited -= published.foreign
        published.extras -= published.foreign
    return published


def _is_well_formed(file: Location, same_size: bool) -> bool:
    """A tool leaves a file that opens and, unless it is JSON, has another size. Damage does not."""
    try:
        if file.name.endswith(".json"):
            json.loads(file.read_bytes())
            return True
        if file.name.endswith(".parquet"):
            with readable(file):
                open_parquet(file).close()
        elif file.name.endswith(".mp4"):
            with VideoReader(file, Fraction(1)) as video:
                return not same_size and not video.is_cut_short()
    except StorageError:
        raise
    except (ValueError, RobodataError):
        return False
    return not same_size


def open_output(store: Store, operation: str, force: bool) -> Published | None:
    """The version that a build may replace. None if there is none, or none that it can use."""
    folder = store.current()
    if folder is None:
        return None
    try:
        snapshot = Snapshot.open(folder)
        if snapshot is None:
            raise _not_ours(store.location)
        published = examine(snapshot, thorough=force)
        for path in published.damaged.intersection(shard.episode_list for shard in snapshot.root.shards):
            raise DamagedManifestError.at(folder / path)
    except DamagedManifestError:
        if not force:
            raise
        return None
    if snapshot.root.operation != operation:
        if not force:
            raise PassingError(
                f"{store.location} was made by {snapshot.root.operation}, not by {operation}. Choose another "
                "destination, or replace it with `force`."
            )
        emptied = replace(snapshot.root, schema=PublishedSchema(), shards=[])
        return replace(published, snapshot=Snapshot(folder, emptied, []))
    if published.edited and not force:
        raise PassingError(
            f"Another tool has changed {store.location}: {some(sorted(published.edited))}. Move it away to keep those "
            "changes, or replace them with `force`."
        )
    return published


def is_trainers_file(path: str) -> bool:
    return bool(re.fullmatch(r"meta/[^/]*stats[^/]*\.json", path))


def refuse_foreign(store: Store) -> None:
    """For before the lock is taken, so that a refusal leaves nothing beside someone else's folder."""
    if (folder := store.current()) and not (folder / MANIFEST).exists() and store.current() == folder:
        raise _not_ours(store.location)


def _not_ours(location: Location) -> RobodataError:
    return PassingError(
        f"{location} exists and robodata did not make it, so it is never overwritten, even with `force`. Choose a new "
        "or empty folder."
    )


def check_apart(source: Location, destination: Location) -> None:
    if source.contains(destination) or destination.contains(source):
        where = "inside" if source.contains(destination) else "around"
        raise RobodataError(
            f"The destination {destination} is {where} the source {source}. Choose a folder apart from it."
        )


def is_published(location: Location) -> bool:
    """Whether robodata has published a dataset at this place."""
    return (current_root(location) / MANIFEST).exists()


def damaged_source(location: Location, paths: Iterable[str]) -> RobodataError:
    return RobodataError(f"{location} has damaged files ({some(sorted(paths))}). Build it again with `force` first.")
