"""Uploads one whole version of a dataset to the Hugging Face Hub."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from robodata_pipelines.dataset.metadata import INFO
from robodata_pipelines.deferred import huggingface_hub
from robodata_pipelines.errors import RobodataError, StorageError, UnreachableError, some, storage_faults
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.root import CARD
from robodata_pipelines.manifest.sharing import GITIGNORE, PRIVATE, ignores
from robodata_pipelines.operations.hub import Repository
from robodata_pipelines.operations.shared_files import SharedFile, SharedVersion, state_of
from robodata_pipelines.progress import Meter, OnProgress, Progress
from robodata_pipelines.serialization import load
from robodata_pipelines.storage.location import LocalLocation, Location, clear_scratch, scratch_folder
from robodata_pipelines.storage.places import Place, locate

BATCH_FILES, BATCH_BYTES = 64, 500 << 20
"""Files are sent in batches, each of which needs that much room in the temporary folder."""
COMMIT_FILES = 1000
"""The Hub gives up on a commit that takes it too long to check."""
REPO_ID = re.compile(r"(?!.*(--|\.\.|\.git$))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)
_HUBS_FILE = ".gitattributes"
_OF_A_DATASET = ("data/chunk-", "videos/", "meta/", CARD, "LICENSE", _HUBS_FILE)


@dataclass(frozen=True, kw_only=True)
class PushResult:
    """What `push` returns. `files` are those that it uploaded; after a dry run, all that the Hub would hold."""

    status: str
    path: str
    repo_id: str
    url: str = ""
    private: bool
    tag: str
    version: str
    files: list[str]
    size_bytes: int
    removed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def push(
    dataset: Place,
    repo_id: str,
    *,
    public: bool = False,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> PushResult:
    """Makes the repository `repo_id` hold the dataset without its private records, and tags that for lerobot."""
    if not REPO_ID.fullmatch(repo_id):
        raise RobodataError(
            f"{repo_id!r} is no repo id. Give OWNER/NAME, such as you/cubes: letters and digits, with '_' or a single "
            "'-' or '.' between them."
        )
    with storage_faults():
        location = locate(dataset, storage_options)
        while True:
            state = state_of(location)
            try:
                version = SharedVersion.open(location)
                if state_of(location) == state:
                    planned = _planned(location, version, repo_id, public)
                    return planned if dry_run else _push(version, planned, progress)
            except (FileNotFoundError, RobodataError) as error:
                # A build may have replaced the version that was being read. Then the new one goes.
                if isinstance(error, UnreachableError) or state_of(location) == state:
                    raise


def _planned(location: Location, version: SharedVersion, repo_id: str, public: bool) -> PushResult:
    licenses = version.member_licenses.items()
    differing = [
        f"{name} ({text})" for name, text in licenses if text and text.casefold() != version.license.casefold()
    ]
    if public and not version.license:
        raise RobodataError(
            f"{location} has no `license`, which a public dataset needs. Set one, such as `license: cc-by-4.0`, and "
            f"build again; or add that line to the header of its {CARD}."
            + (f" Its sources have these: {', '.join(differing)}." if differing else "")
        )
    text = f"The licence is {version.license}, but these sources have another, which binds too: {', '.join(differing)}."
    return PushResult(
        status="planned",
        path=str(location),
        repo_id=repo_id,
        private=not public,
        tag=version.tag,
        version=version.id,
        files=list(version.files),
        size_bytes=sum(file.size for file in version.files.values()),
        warnings=[text] if public and differing else [],
    )


def _push(version: SharedVersion, planned: PushResult, progress: OnProgress | None) -> PushResult:
    repository = Repository(planned.repo_id)
    repository.open(planned.private)
    remote = repository.files()
    exposed = list(filter(ignores(PRIVATE), remote))
    _check(repository, version, planned.private, remote, exposed)
    removed = sorted(remote.keys() - version.files.keys() - {_HUBS_FILE})
    clear_scratch()
    with scratch_folder() as scratch:
        additions = _send_changed(repository, version, remote, scratch, progress)
        operations = [*additions, *(huggingface_hub.CommitOperationDelete(path, is_folder=False) for path in removed)]
        if progress and operations:
            progress(Progress("Committing"))
        for start in range(0, len(operations), COMMIT_FILES):
            repository.commit(operations[start : start + COMMIT_FILES], f"Push version {version.id or version.tag}")
    if lacking := sorted(version.files.keys() - repository.files().keys()):
        raise StorageError(f"The Hub has left out {some(lacking)}, so the tag {version.tag} was not moved. Push again.")
    is_changed = repository.move_tag(version.tag)
    if repository.is_private and not planned.private:
        repository.make_public()
        is_changed = True
    text = (
        f"An earlier upload had put private records there ({some(exposed, 3)}). They are removed, but stay in the "
        "repository's history. To be rid of them, delete the repository and push again."
    )
    files = [addition.path_in_repo for addition in additions]
    return replace(
        planned,
        status="written" if is_changed or operations else "skipped",
        url=repository.url,
        files=files,
        size_bytes=sum(version.files[path].size for path in files),
        removed=removed,
        warnings=planned.warnings + [text] * bool(exposed),
    )


def _check(
    repository: Repository, version: SharedVersion, private: bool, remote: Mapping[str, str], exposed: list[str]
) -> None:
    others = [path for path in remote if path not in version.files and not path.startswith(_OF_A_DATASET)]
    if private and not repository.is_private:
        fault = "is public. Add `--public` to publish the dataset, or make the repository private in its settings"
    elif others and INFO not in remote:
        fault = f"holds files that are no LeRobot dataset ({some(others, 3)}), and a push would remove them"
    elif exposed and repository.is_private and not private:
        fault = f"holds private records ({some(exposed, 3)}), which its history would show to everyone"
    elif repository.has_branch(version.tag):
        fault = f"has a branch {version.tag}, which lerobot could load in place of the tag. Delete that branch"
    else:
        return
    raise RobodataError(f"Nothing was uploaded, because {repository.url} {fault}. You can also choose another repo id.")


def _send_changed(
    repository: Repository,
    version: SharedVersion,
    remote: Mapping[str, str],
    scratch: Path,
    progress: OnProgress | None,
) -> list[Any]:
    """The additions for the commit. A cache knows the Hub's ids by our checksums, so an unchanged file is not read."""
    cache = LocalLocation(Path(huggingface_hub.constants.HF_ASSETS_CACHE, "robodata", fingerprint(repository.url)))
    cached = load(cache.read_if_present(), dict[str, list[str]]) or {}
    ids = {file.checksum: cached[file.checksum] for file in version.files.values() if file.checksum in cached}
    files = {path: file for path, file in version.files.items() if remote.get(path) not in ids.get(file.checksum, ())}
    gitignore = (version.files[GITIGNORE].content or b"").decode(errors="replace")
    meter = Meter(progress, "Uploading", [file.size for file in files.values()], len(version.files) - len(files))
    additions: list[Any] = []
    for batch in _batches(files):
        changed = {}
        for number, path in batch.items():
            files[path].copy_to(copy := scratch / str(number))
            known = _hub_ids(copy)
            if checksum := files[path].checksum:
                ids[checksum] = known
            if remote.get(path) not in known:
                changed[number] = huggingface_hub.CommitOperationAdd(path, copy)
        if changed:
            repository.send(list(changed.values()), gitignore)
        additions += changed.values()
        for number in batch:
            # huggingface_hub lets go of a file that it has sent.
            if number not in changed or not changed[number].path_or_fileobj:
                (scratch / str(number)).unlink()
            meter.finish(number)
        with suppress(OSError):
            cache.write_bytes(json.dumps(ids).encode())
    return additions


def _batches(files: Mapping[str, SharedFile]) -> Iterator[dict[int, str]]:
    """The paths, by their numbers."""
    batch, size = dict[int, str](), 0
    for number, (path, file) in enumerate(files.items()):
        if batch and (len(batch) == BATCH_FILES or size + file.size > BATCH_BYTES):
            yield batch
            batch, size = {}, 0
        batch[number], size = path, size + file.size
    yield batch


def _hub_ids(file: Path) -> list[str]:
    """What the Hub calls this content if it stores it as a large file, and if as a small one."""
    large, small = hashlib.sha256(), hashlib.sha1(b"blob %d\0" % file.stat().st_size, usedforsecurity=False)
    with file.open("rb") as stream:
        while block := stream.read(4 << 20):
            large.update(block)
            small.update(block)
    return [large.hexdigest(), small.hexdigest()]
