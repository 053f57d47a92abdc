"""A dataset in a bucket: a folder for each version, and a pointer to the current one."""

import json
import re
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

from robodata_pipelines.errors import RobodataError, StorageError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.storage.location import Location, private_temp_folder
from robodata_pipelines.storage.remote import RemoteLocation, error_code
from robodata_pipelines.storage.store import Store

POINTER, CACHE = "current.json", "cache"
FORMAT = 1
_NUMBERED = {"versions": re.compile(r"(\d{6,})-[0-9a-f]{12}"), "pieces": re.compile(r"(\d{6,})")}
_WITHDRAWN = "-" + "0" * 12
"""Ends the name of a version that does not exist. A pointer to it makes readers find nothing."""
_OURS = (*_NUMBERED, CACHE, "pins")


def read_history(content: bytes, location: Location) -> list[str]:
    """The versions that are kept, the current one first."""
    with suppress(ValueError, KeyError, TypeError):
        pointer = json.loads(content)
        if pointer["format"] > FORMAT:
            raise RobodataError(f"{location} was written by a newer robodata-pipelines. Upgrade this one.")
        history = [pointer["version"], *pointer["older"]]
        if all(map(_number, history)):
            return history
    raise RobodataError(f"{location / POINTER} is not a pointer that robodata wrote. Restore it, or use another URL.")


def _number(name: str, folder: str = "versions") -> int:
    """0 for a name that is not ours."""
    match = _NUMBERED[folder].fullmatch(name)
    return int(match[1]) if match else 0


class BucketStore(Store):
    """Each version is a whole tree under its own prefix, and a pointer names the current one.

    Builders on one machine take turns. Between machines, the conditional put lets only one win. Versions and staged
    parts carry the number of the publish that they are for. So a winner can delete what losers and crashed builds
    left, without touching the work of a build that started after it.
    """

    location: RemoteLocation

    def __init__(self, location: Location) -> None:
        if not isinstance(location, RemoteLocation) or location.protocol != "s3":
            raise RobodataError(
                f"Cannot publish to {location}: robodata can publish safely only to a disk or an s3:// URL. "
                "Choose one of those."
            )
        self.location, self.cache = location, location / CACHE
        self._begin()

    def _begin(self) -> None:
        # The tag is read first: should the pointer move in between, the publish is refused rather than wrong.
        entry = (self.location / POINTER).entry()
        self._tag = entry.stamp if entry else None
        self._history = read_history((self.location / POINTER).read_bytes(), self.location) if entry else []
        self._next = _number(self._history[0]) + 1 if self._history else 1
        self._history = [name for name in self._history if not name.endswith(_WITHDRAWN)]
        self.staged_parts = self.location / "pieces" / f"{self._next:06d}"

    def _lock_path(self) -> Path:
        if not self._history and (self.location / "meta/info.json").exists():
            raise RobodataError(
                f"{self.location} is a kept version or a plain copy, and has no {POINTER}. It is never changed: work "
                "on the dataset's own URL, or on a local copy."
            )
        return private_temp_folder() / f"{fingerprint(str(self.location))}.lock"

    def current(self) -> Location | None:
        if self._history:
            return self.location / "versions" / self._history[0]
        if self._tag:
            return None
        if not (names := set(self.location.children())):
            entry = self.location.entry()
            return self.location if entry and not entry.is_dir and entry.size else None
        inner = (_number(name, folder) for folder in _NUMBERED for name in (self.location / folder).children())
        return None if names.issubset(_OURS) and all(inner) else self.location

    def kept(self) -> dict[str, Location]:
        pins = self.pins()
        names = (*self._history, *(root.name for root in pins.values()))
        return {name: self.location / "versions" / name for name in names} | pins

    def count_versions(self) -> int:
        return len(self._history)

    def withdraw(self) -> None:
        self.publish(self.location / "versions" / f"{self._next:06d}{_WITHDRAWN}", 1)

    def stage(self) -> Location:
        probe = self.location / CACHE / "conditional-put"
        probe.write_bytes(b"probe")
        if put_if(probe, b"probe", None) or put_if(probe, b"probe", "0" * 32):
            raise RobodataError(
                f"The server behind {self.location} ignores conditional puts, so two builds could overwrite each "
                "other. Upgrade it, or write to another server."
            )
        return self.location / "versions" / f"{self._next:06d}-{uuid.uuid4().hex[:12]}"

    def _swap(self, stage: Location, keep: int | None) -> None:
        older = self._history[1:] if keep is None else self._history[: keep - 1]
        content = json.dumps({"format": FORMAT, "version": stage.name, "older": older}).encode()
        pointer = self.location / POINTER
        # A put whose reply was lost is refused when it is repeated, although it won.
        if not put_if(pointer, content, self._tag) and pointer.read_if_present() != content:
            stage.remove()
            raise self.overtaken()

    def _prune(self, stage: Location, keep: int | None) -> None:
        self._begin()
        kept = {stage.name, *(root.name for root in self.kept().values())}
        for folder in _NUMBERED:
            for name in (self.location / folder).children():
                if name not in kept and 0 < _number(name, folder) <= _number(stage.name):
                    (self.location / folder / name).remove()

    def is_overtaken(self) -> bool:
        entry = (self.location / POINTER).entry()
        return entry is not None and entry.stamp != self._tag

    def pin(self, name: str) -> Location:
        marker = self.location / "pins" / name
        if put_if(marker, self._history[0].encode(), None):
            pinned = self._history[0]
            self._begin()
            if pinned not in self._history:
                marker.remove()
                raise StorageError(f"{self.location} got a new version while it was being pinned. Pin it again.")
        return self.kept()[name]

    def pins(self) -> dict[str, Location]:
        pins = self.location / "pins"
        return {name: self.location / "versions" / (pins / name).read_bytes().decode() for name in pins.walk()}

    def unpin(self, name: str) -> None:
        root = self.pins()[name]
        (self.location / "pins" / name).remove()
        if _number(root.name) and root.parent == self.location / "versions" and root.name not in self.kept():
            root.remove()


def put_if(target: RemoteLocation, content: bytes, tag: str | None) -> bool:
    """Writes only if the object still has this ETag or, with None, does not exist."""
    bucket, key = target.path.split("/", 1)
    # The standard wants the tag in quotes, and Ceph without. Neither form can match another tag.
    conditions = [{"IfMatch": f'"{tag}"'}, {"IfMatch": tag}] if tag else [{"IfNoneMatch": "*"}]

    def put(condition: dict[str, str]) -> bool:
        try:
            target.fs.call_s3("put_object", Bucket=bucket, Key=key, Body=content, **condition)
        except OSError as error:
            if error_code(error) in ("PreconditionFailed", "NoSuchKey"):
                return False
            raise
        return True

    return any(target.request(partial(put, condition)) for condition in conditions)
