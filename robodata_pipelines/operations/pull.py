"""Fetches one version of a dataset into a plain local folder."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from robodata_pipelines.dataset.metadata import STATS
from robodata_pipelines.engine.keeping import pin_name
from robodata_pipelines.errors import RobodataError, StorageError, UnreachableError, some, storage_faults
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.integrity import Published, check_apart, examine, open_output, refuse_foreign
from robodata_pipelines.manifest.kept import KeptVersions
from robodata_pipelines.manifest.root import MANIFEST
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.operations.push import REPO_ID
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import Place, current_root, locate, open_store
from robodata_pipelines.storage.store import link_or_copy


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
    _refuse_hub(str(url), str(destination))
    with storage_faults():
        origin, target = locate(url, storage_options), locate(destination)
        if not isinstance(target, LocalLocation):
            raise RobodataError(f"`pull` makes a local folder for lerobot, and {target} is a URL. Give a path.")
        check_apart(origin, target)
        while True:
            root, warnings = KeptVersions(origin).find(version) if version else (current_root(origin), [])
            try:
                result = _pull(origin, root, target, force, progress)
                return replace(result, warnings=[*warnings, *result.warnings])
            except (FileNotFoundError, RobodataError) as error:
                # A publish may have pruned the version that was being fetched.
                if version or isinstance(error, UnreachableError) or current_root(origin) == root:
                    raise


def _refuse_hub(url: str, destination: str) -> None:
    """`push` keeps the manifest back, which a pull goes by."""
    repo_id = re.sub(r"^(hf:/|https://huggingface\.co)/datasets/", "", url).rstrip("/")
    if REPO_ID.fullmatch(repo_id) and not Path(url).parent.exists():
        raise RobodataError(
            f"`pull` finds no dataset at {url}, and does not read the Hugging Face Hub. To download from there, run "
            f"`hf download {repo_id} --repo-type dataset --revision v3.0 --local-dir {shlex.quote(destination)}`."
        )


def _pull(origin: Location, root: Location, target: Location, force: bool, progress: OnProgress | None) -> PullResult:
    snapshot, store = Snapshot.require(root), open_store(target)
    refuse_foreign(store)
    with store.locked(progress):
        local, marker = open_output(store, snapshot.root.operation, force), store.cache / "pulled"
        warnings = []
        if local and marker.read_if_present() != _pulled(origin, local.snapshot) and _would_lose(local, snapshot):
            text = f"{local.folder} holds episodes that were not pulled from {origin}"
            if not force:
                raise RobodataError(
                    f"{text}, and would be lost. Choose another destination, or replace it with `force`."
                )
            store.pin(name := pin_name(local.root))
            warnings.append(f"{text}. They may be the only copy, so that version is pinned as {name}.")
        elif store.current() and (not local or local.edited - {STATS}):
            store.pin(name := pin_name(local.root if local else None))
            warnings.append(f"{target} had a damaged manifest or another tool's changes, so it is pinned as {name}.")
        remote = examine(snapshot)
        unchanged = local is not None and _is_same(local, remote)
        fetched: list[int] = []
        if not unchanged:
            stage = store.stage()
            fetched = _fetch(remote, stage, local, progress)
            link_or_copy(target, stage, {path: path for path in (local.extras - remote.extras if local else ())})
            for path in (*remote.extras, MANIFEST):
                (root / path).copy_to(stage / path)
            notes = sorted(path for path in (local.extras if local else ()) if _differs(target / path, stage / path))
            store.publish(stage, max(2, store.count_versions()) if notes else None)
            if notes:
                text = f"{some(notes)} in {target} had other content. The version before is kept"
                warnings.append(f"{text}, and `robodata versions` gives its path.")
        marker.write_bytes(_pulled(origin, snapshot))
    counts = len(snapshot.entries), snapshot.frames, len(fetched), sum(fetched)
    return PullResult("skipped" if unchanged else "written", str(target), snapshot.root.version, *counts, warnings)


def _differs(file: Location, other: Location) -> bool:
    return not other.exists() or file.checksum() != other.checksum()


def _pulled(origin: Location, snapshot: Snapshot) -> bytes:
    return fingerprint(str(origin), snapshot.root.version).encode()


def _would_lose(local: Published, coming: Snapshot) -> bool:
    """For a folder that is not known to be a copy of the dataset that is pulled."""
    held, offered = (
        {frozenset(part.id for part in record.parts.values()) for record in snapshot.records()}
        for snapshot in (local.snapshot, coming)
    )
    return bool(held - offered)


def _is_same(local: Published, remote: Published) -> bool:
    if local.damaged or local.edited or remote.extras - local.extras:
        return False
    paths = MANIFEST, *remote.extras
    return all((local.folder / path).checksum() == (remote.folder / path).checksum() for path in paths)


def _fetch(remote: Published, stage: Location, local: Published | None, progress: OnProgress | None) -> list[int]:
    """Returns the sizes of the files that had to be fetched."""
    root, files = remote.folder, {path: file for path, file in remote.root.files.items() if path not in remote.extras}
    reused = {}
    if local:
        intact = (path for path in local.root.files if local.is_intact(path) and path not in local.extras)
        by_checksum = {local.root.files[path].checksum: path for path in intact}
        reused = {path: by_checksum[file.checksum] for path, file in files.items() if file.checksum in by_checksum}
        link_or_copy(local.folder, stage, reused)
    missing = {path: record for path, record in files.items() if path not in reused}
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
