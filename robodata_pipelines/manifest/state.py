"""The state of an existing output: whether it is ours, and which files are damaged or were changed by another tool."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.metadata import EPISODES, INFO
from robodata_pipelines.dataset.tables import open_parquet, readable
from robodata_pipelines.dataset.video_reader import VideoReader
from robodata_pipelines.errors import PassingError, RobodataError, StorageError, some
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.manifest.manifest import (
    EPISODE_LISTS,
    MANIFEST,
    DamagedManifestError,
    encode_list,
    in_lists,
    read_manifest,
    write_root,
)
from robodata_pipelines.manifest.records import FORMAT, FileRecord, Manifest
from robodata_pipelines.release import __version__
from robodata_pipelines.storage.location import Entry, Location, is_litter
from robodata_pipelines.storage.places import current_root
from robodata_pipelines.storage.store import Store

CARD = "README.md"
_CONTENT_FOLDERS = ("data/", "videos/", EPISODES)


@dataclass
class Published:
    """An output's manifest, and how the files that are there now differ from it."""

    root: Location
    manifest: Manifest
    entries: dict[str, Entry]
    damaged: set[str] = field(default_factory=set)
    edited: set[str] = field(default_factory=set)
    extras: set[str] = field(default_factory=set)
    """Files that a user put beside ours, such as notes or a card of their own. Every later version keeps them."""
    foreign: set[str] = field(default_factory=set)
    """Files that a trainer has written into an export."""
    checked: set[str] = field(default_factory=set)
    """Files whose checksums were compared."""

    def is_intact(self, path: str) -> bool:
        return path in self.manifest.files and not (path in self.damaged or path in self.edited or path in self.foreign)

    @cached_property
    def features(self) -> dict[str, Feature]:
        """Empty if info.json is not as it was written."""
        declared = (
            json.loads((self.root / INFO).read_bytes())["features"]
            if self.is_intact(INFO) and self.manifest.episodes
            else {}
        )
        return {name: Feature.from_json(one) for name, one in declared.items()}


def examine(root: Location, manifest: Manifest, thorough: bool = False) -> Published:
    """Compares sizes and stamps, and the checksums of the files that differ in those, or of all if `thorough`."""
    published = Published(root, manifest, root.walk())
    for path, record in manifest.files.items():
        entry = published.entries.get(path)
        if entry is None:
            published.damaged.add(path)
        elif thorough or (entry.size, entry.stamp) != (record.size, record.stamp):
            published.checked.add(path)
            if entry.size == record.size and (root / path).checksum() == record.checksum:
                continue
            if path == CARD:
                published.extras.add(path)
            elif _is_well_formed(root / path, same_size=entry.size == record.size):
                published.edited.add(path)
            else:
                published.damaged.add(path)
    for path, entry in published.entries.items():
        if path in manifest.files or path == MANIFEST or path.startswith(EPISODE_LISTS) or entry.is_broken_link:
            continue
        is_content = path.startswith(_CONTENT_FOLDERS) or entry.is_dir
        if not is_litter(path):
            (published.edited if is_content else published.extras).add(path)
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


def claim(store: Store, operation: str, force: bool) -> Published | None:
    """The version that a build may replace. None if there is none, or none that it can use."""
    root = store.current()
    if root is None:
        return None
    try:
        manifest = read_manifest(root)
    except DamagedManifestError:
        if not force:
            raise
        return None
    if manifest is None:
        raise _not_ours(store.location)
    published = examine(root, manifest, thorough=force)
    if manifest.operation != operation and not force:
        raise PassingError(
            f"{store.location} was made by {manifest.operation}, not by {operation}. Choose another destination, or "
            "replace it with `force`."
        )
    if manifest.operation != operation:
        return replace(published, manifest=replace(manifest, episodes=[], schema="", decisions={}))
    if operation == "export":
        # GR00T writes its own statistics there. They hold for this version, and must not outlive it.
        theirs = {path for path in published.edited | published.extras if is_trainers_file(path)}
        published = replace(
            published, edited=published.edited - theirs, extras=published.extras - theirs, foreign=theirs
        )
    if published.edited and not force:
        raise PassingError(
            f"Another tool has changed {store.location}: {some(sorted(published.edited))}. Move it away to keep those "
            "changes, or replace them with `force`."
        )
    return published


def is_trainers_file(path: str) -> bool:
    return path.startswith("meta/") and "stats" in path and path.endswith(".json")


def refuse_foreign(store: Store) -> None:
    """For before the lock is taken, so that a refusal leaves nothing beside someone else's folder."""
    if (root := store.current()) and not (root / MANIFEST).exists() and store.current() == root:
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


def seal(stage: Location, manifest: Manifest, published: Published | None) -> Manifest:
    """Finishes a staged version: writes its episode lists, records every file, and brings over the user's own."""
    known, extras, lists = dict(manifest.files), published.extras if published else set(), []
    old = {records[0].source: path for path, records in published.manifest.listed.items()} if published else {}
    for records in in_lists(manifest.episodes):
        path = old.get(records[0].source, "")
        if published and published.is_intact(path) and published.manifest.listed[path] == records:
            (published.root / path).share_with(stage / path)
            known[path] = published.manifest.files[path]
        else:
            path, content = encode_list(records)
            (stage / path).write_bytes(content)
            known[path] = FileRecord(len(content), "", Hasher(content).hexdigest())
        lists.append(path)
    files = {
        path: replace(known.get(path) or FileRecord(entry.size, "", (stage / path).checksum()), stamp=entry.stamp)
        for path, entry in sorted(stage.walk().items())
        if path not in extras
    }
    for path in extras if published else ():
        (published.root / path).copy_to(stage / path)  # type: ignore[union-attr]
    manifest = replace(manifest, format=FORMAT, tool=__version__, time=time.time(), files=files, episode_lists=lists)
    write_root(stage, manifest)
    return manifest


def is_published(location: Location) -> bool:
    """Whether robodata has published a dataset at this place."""
    return (current_root(location) / MANIFEST).exists()


def damaged_source(location: Location, paths: Iterable[str]) -> RobodataError:
    return RobodataError(f"{location} has damaged files ({some(sorted(paths))}). Build it again with `force` first.")
