"""Reads one version's manifest: its root and its index at once, and an episode list when it is needed."""

import bisect
import itertools
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest import migrations
from robodata_pipelines.manifest.index import IndexEntry, decode_index
from robodata_pipelines.manifest.records import EpisodeRecord
from robodata_pipelines.manifest.root import FORMAT, MANIFEST, DamagedManifestError, ManifestRoot
from robodata_pipelines.serialization import adapter, load
from robodata_pipelines.storage.location import Location


def read_root(folder: Location) -> ManifestRoot | None:
    """None if robodata did not make the folder. A root of an older format is migrated in memory, and has no shards."""
    return _read(folder)[0]


def readable_root(folder: Location) -> ManifestRoot | None:
    """None also if the manifest is damaged, which whatever writes the dataset reports itself."""
    with suppress(DamagedManifestError):
        return read_root(folder)
    return None


def _read(folder: Location) -> tuple[ManifestRoot | None, dict[str, Any]]:
    content = (folder / MANIFEST).read_if_present()
    if content is None:
        return None, {}
    stored = load(content, dict[str, Any]) or {}
    if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
        raise RobodataError(f"{folder} was written by a newer robodata-pipelines. Upgrade this one.")
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        if stored["format"] == 1 or stored.pop("checksum") == fingerprint(stored):
            current = stored if stored["format"] == FORMAT else migrations.migrate_root(stored, folder)
            root: ManifestRoot = adapter(ManifestRoot).validate_python(current)
            if not any(path.startswith("/") or ".." in path.split("/") for path in root.files):
                return root, stored
    raise DamagedManifestError.at(folder / MANIFEST)


def write_root(folder: Location, root: ManifestRoot) -> None:
    stored = adapter(ManifestRoot).dump_python(root, mode="json")
    (folder / MANIFEST).write_bytes(json.dumps(stored | {"checksum": fingerprint(stored)}).encode())


@dataclass
class Snapshot:
    """The version at `folder`."""

    folder: Location
    root: ManifestRoot
    entries: list[IndexEntry]
    _lists: dict[int, list[EpisodeRecord]] = field(default_factory=dict, repr=False)

    @classmethod
    def open(cls, folder: Location, with_records: bool = False) -> Self | None:
        """None if robodata did not make it. A reader without the lock takes the records at once, if it needs all."""
        root, stored = _read(folder)
        if root is None:
            return None
        try:
            if root.format < FORMAT:
                migrated, lists = migrations.migrate_episodes(root, stored, folder)
                entries = [IndexEntry.of(record, "") for records in lists for record in records]
                return cls(folder, migrated, entries, dict(enumerate(lists)))
            snapshot = cls(folder, root, [])
            snapshot.entries = snapshot._read_index()
            if with_records:
                snapshot.records()
            return snapshot
        except DamagedManifestError:
            if read_root(folder) == root:
                raise
        return cls.open(folder, with_records)  # A build has published meanwhile.

    @classmethod
    def require(cls, folder: Location) -> Self:
        if snapshot := cls.open(folder):
            return snapshot
        raise not_published(folder)

    def _read_index(self) -> list[IndexEntry]:
        with suppress(DamagedManifestError):
            if (entries := decode_index(self.root.read(self.folder, self.root.index))) is not None:
                return entries
        # The lists hold all of it but the keys, without which the next build compares every episode.
        return [IndexEntry.of(record, "") for record in self.records()]

    @cached_property
    def shard_starts(self) -> list[int]:
        """Each shard's first episode, and last the number of all."""
        return list(itertools.accumulate((shard.episodes for shard in self.root.shards), initial=0))

    @property
    def shard_ranges(self) -> list[range]:
        return list(itertools.starmap(range, itertools.pairwise(self.shard_starts)))

    @property
    def frames(self) -> int:
        return sum(entry.length for entry in self.entries)

    def shard_of(self, index: int) -> int:
        return bisect.bisect_right(self.shard_starts, index) - 1

    def record(self, index: int) -> EpisodeRecord:
        shard = self.shard_of(index)
        if shard not in self._lists:
            content = self.root.read(self.folder, self.root.shards[shard].episode_list)
            self._lists[shard] = adapter(list[EpisodeRecord]).validate_json(content)
        return self._lists[shard][index - self.shard_starts[shard]]

    def records(self) -> list[EpisodeRecord]:
        """Of all episodes, which reads every list."""
        return [self.record(index) for index in range(self.shard_starts[-1])]

    def episode_files(self, indices: Iterable[int]) -> list[str] | None:
        """The files in meta/episodes that hold these episodes; None if the manifest cannot tell."""
        paths = [self.root.shards[shard].episode_file for shard in sorted(set(map(self.shard_of, indices)))]
        return paths if all(paths) else None


def open_ends(folder: Location, root: ManifestRoot | None = None) -> Dataset:
    """The first and the last shard, for a look at a dataset that may be large."""
    root = root or read_root(folder)
    paths = [root.shards[end].episode_file for end in (0, -1)] if root and root.format == FORMAT else []
    return Dataset(folder, only=list(dict.fromkeys(paths)) or None)


def not_published(folder: Location) -> RobodataError:
    return RobodataError(
        f"{folder} holds no dataset that robodata published. Check the path, or convert into it first."
    )
