"""Reads and writes manifests: a small root with a checksum of its own, over episode lists that versions share."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

from robodata_pipelines.errors import PassingError, RobodataError
from robodata_pipelines.hashing import Hasher, fingerprint
from robodata_pipelines.manifest import format1
from robodata_pipelines.manifest.records import (
    FORMAT,
    TABLE,
    EpisodeRecord,
    Manifest,
    ManifestRoot,
    adapter,
    dump,
    load,
)
from robodata_pipelines.storage.location import Location

MANIFEST = "meta/robodata.json"
EPISODE_LISTS = "meta/robodata/"
_EPISODES_IN_A_LIST = 256


class DamagedManifestError(PassingError):
    """A manifest is not as it was written, so nothing that it says is believed."""

    @classmethod
    def at(cls, file: Location) -> Self:
        return cls(
            f"{file} is damaged, so the episodes' order and sources are unknown. Restore it from a backup, or build "
            "everything again from the sources with `force`."
        )


def read_root(folder: Location) -> ManifestRoot | None:
    """None if robodata did not make the folder. A manifest of an older format is migrated in memory."""
    content = (folder / MANIFEST).read_if_present()
    if content is None:
        return None
    stored = load(content, dict[str, Any]) or {}
    if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
        raise RobodataError(f"{folder} was written by a newer robodata-pipelines. Upgrade this one.")
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        if stored["format"] == 1 or stored.pop("checksum") == fingerprint(stored):
            root: ManifestRoot = (
                format1.migrate(stored) if stored["format"] == 1 else adapter(ManifestRoot).validate_python(stored)
            )
            if not any(path.startswith("/") or ".." in path.split("/") for path in root.files):
                return root
    raise DamagedManifestError.at(folder / MANIFEST)


def read_manifest(folder: Location) -> Manifest | None:
    """The root with its episodes."""
    root = read_root(folder)
    if root is None or isinstance(root, Manifest):
        return root
    listed: dict[str, list[EpisodeRecord]] = {}
    for path in root.episode_lists:
        content = (folder / path).read_if_present() if path in root.files else None
        if content and Hasher(content).hexdigest() == root.files[path].checksum:
            listed[path] = adapter(list[EpisodeRecord]).validate_json(content)
        elif read_root(folder) == root:
            raise DamagedManifestError.at(folder / path)
        else:
            return read_manifest(folder)  # A build has published meanwhile.
    return Manifest(**vars(root), episodes=[*itertools.chain(*listed.values())], listed=listed)


def in_lists(episodes: Sequence[EpisodeRecord]) -> Iterator[list[EpisodeRecord]]:
    """A list stays within one data file, or an export's folder of them."""
    for _, run in itertools.groupby(episodes, lambda record: record.parts[TABLE].file.partition("/episode_")[0]):
        while records := list(itertools.islice(run, _EPISODES_IN_A_LIST)):
            yield records


def encode_list(records: list[EpisodeRecord]) -> tuple[str, bytes]:
    """Its path and content."""
    content = dump(records, list[EpisodeRecord])
    return f"{EPISODE_LISTS}episodes-{Hasher(content).hexdigest()}.json", content


def write_root(folder: Location, root: ManifestRoot) -> None:
    stored = adapter(ManifestRoot).dump_python(root, mode="json", exclude={"episodes", "listed"})
    (folder / MANIFEST).write_bytes(json.dumps(stored | {"checksum": fingerprint(stored)}).encode())


def require_manifest(root: Location) -> Manifest:
    manifest = read_manifest(root)
    if manifest is None:
        raise RobodataError(
            f"{root} holds no dataset that robodata published. Check the path, or convert into it first."
        )
    return manifest
