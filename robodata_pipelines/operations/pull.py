"""Fetching a published version to a local folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from robodata_pipelines.errors import RobodataError, StorageError, UnreachableError, storage_faults
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.manifest import MANIFEST, require_manifest
from robodata_pipelines.manifest.records import Manifest
from robodata_pipelines.manifest.state import Published, check_apart, claim, examine, refuse_foreign
from robodata_pipelines.operations.versions import named_root
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.storage.disk_store import link_or_copy
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import Place, current_root, locate, open_store


@dataclass(frozen=True)
class PullResult:
    """What `pull` returns: the version that the local folder now holds, and how much had to be fetched."""

    status: str
    path: str
    version: str
    episodes: int
    frames: int
    fetched_files: int
    fetched_bytes: int
    warnings: list[str] = field(default_factory=list)


def pull(
    url: Place,
    destination: Place,
    version: str | None = None,
    *,
    force: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> PullResult:
    """Makes or updates a plain local copy, fetching only the files that differ. `version` is an id or a pin's name."""
    with storage_faults():
        origin, target = locate(url, storage_options), locate(destination)
        if not isinstance(target, LocalLocation):
            raise RobodataError(f"`pull` makes a local folder for lerobot, and {target} is a URL. Give a path.")
        check_apart(origin, target)
        while True:
            root, warnings = named_root(origin, version) if version else (current_root(origin), [])
            try:
                return replace(_pull(origin, root, target, force, progress), warnings=warnings)
            except (FileNotFoundError, RobodataError) as error:
                # A publish may have pruned the version that was being fetched.
                if version or isinstance(error, UnreachableError) or current_root(origin) == root:
                    raise


def _pull(origin: Location, root: Location, target: Location, force: bool, progress: OnProgress | None) -> PullResult:
    manifest, store = require_manifest(root), open_store(target)
    refuse_foreign(store)
    with store.locked(progress):
        local, note = claim(store, manifest.operation, force), store.cache / "pulled"
        if local and not force and note.read_if_present() != _receipt(origin, local.manifest):
            _refuse_loss(local, manifest, origin)
        remote = examine(root, manifest)
        unchanged = local is not None and _is_same(local, remote)
        fetched: list[int] = []
        if not unchanged:
            stage = store.stage()
            fetched = _fetch(remote, stage, local, progress)
            for path in local.extras - remote.extras if local else ():
                link_or_copy(target, stage, path)
            for path in (*remote.extras, MANIFEST):
                (root / path).copy_to(stage / path)
            store.publish(stage, None)
        note.write_bytes(_receipt(origin, manifest))
    frames = sum(record.length for record in manifest.episodes)
    status = "skipped" if unchanged else "written"
    return PullResult(status, str(target), manifest.version, len(manifest.episodes), frames, len(fetched), sum(fetched))


def _receipt(origin: Location, manifest: Manifest) -> bytes:
    return fingerprint(str(origin), manifest.version).encode()


def _refuse_loss(local: Published, manifest: Manifest, origin: Location) -> None:
    """For a folder that is not known to be a copy of `origin`."""
    held, coming = (
        {frozenset(part.id for part in episode.parts.values()) for episode in one.episodes}
        for one in (local.manifest, manifest)
    )
    if held - coming:
        raise RobodataError(
            f"{local.root} holds episodes that were not pulled from {origin}, and would be lost. Choose another "
            "destination, or replace it with `force`."
        )


def _is_same(local: Published, remote: Published) -> bool:
    if local.manifest != remote.manifest or local.damaged or local.edited or remote.extras - local.extras:
        return False
    return all((local.root / path).checksum() == (remote.root / path).checksum() for path in remote.extras)


def _fetch(remote: Published, stage: Location, local: Published | None, progress: OnProgress | None) -> list[int]:
    """Returns the sizes of the files that had to be fetched."""
    root, files = remote.root, {path: one for path, one in remote.manifest.files.items() if path not in remote.extras}
    old = local.manifest.files.items() if local else ()
    at_hand = {one.checksum: path for path, one in old if local and local.is_intact(path) and path not in local.extras}
    missing = {path: record for path, record in files.items() if record.checksum not in at_hand}
    for path, record in files.items():
        if local and path not in missing:
            link_or_copy(local.root, stage, at_hand[record.checksum], path)
    meter = Meter(progress, "Fetching", [record.size for record in missing.values()])
    for number, (path, record) in enumerate(missing.items()):
        (root / path).copy_to(stage / path)
        if (stage / path).checksum() != record.checksum:
            raise StorageError(
                f"{root / path} does not match its checksum. Pull again. If that fails too, "
                "build the original dataset again with `force`."
            )
        meter.finish(number)
    return [record.size for record in missing.values()]
