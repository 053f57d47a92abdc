"""The interface through which a dataset's versions are staged, published and pinned."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from robodata_pipelines.errors import RobodataError, StorageError, UnreachableError
from robodata_pipelines.progress import OnProgress, Progress
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.storage.location import LocalLocation, Location, clear_scratch, for_each

SAFE_NAME = re.compile(r"(?!.*\.\.)[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
TABLE_FOLDERS = ("data/", "meta/episodes/")
_SHARED = (*TABLE_FOLDERS, "videos/", "meta/robodata/")


class Store(ABC):
    """One dataset's place. Whatever happens, `current` gives a whole version or none."""

    location: Location
    staged_parts: Location
    """Finished work that is not published yet. Publishing clears it."""
    cache: Location
    """Files that only save time, and may be deleted."""

    @abstractmethod
    def current(self) -> Location | None:
        """The root of the published version, or of whatever else occupies the place."""

    @abstractmethod
    def kept(self) -> dict[str, Location]:
        """The roots of the older versions and of the pins, by name."""

    @abstractmethod
    def count_versions(self) -> int:
        """The current one and the older ones, without those that only a pin keeps."""

    @abstractmethod
    def withdraw(self) -> None:
        """Leaves no version current. Pins stay."""

    @abstractmethod
    def stage(self) -> Location:
        """An empty folder for the next version."""

    @abstractmethod
    def _swap(self, stage: Location, keep: int | None) -> None: ...

    @abstractmethod
    def _prune(self, stage: Location, keep: int | None) -> None: ...

    def publish(self, stage: Location, keep: int | None) -> list[Remark]:
        """Makes the stage current. `keep` versions remain; None adds no old version and removes none."""
        self._swap(stage, keep)
        try:
            self._prune(stage, keep)
        except (OSError, StorageError) as error:
            text = f"The new version is published, but older files could not be tidied away ({error})."
            return [warning("not_pruned", f"{text} The next build tries again.")]
        return []

    @abstractmethod
    def pin(self, name: str) -> Location:
        """Keeps the current version under a name that has passed `check_name`, or finds the one that has it."""

    @abstractmethod
    def pins(self) -> dict[str, Location]:
        """The root of each pin, by its name."""

    @abstractmethod
    def unpin(self, name: str) -> None: ...

    @contextmanager
    def staging(self) -> Iterator[Location]:
        """A stage that frees its space on a disk if writing it fails. In a bucket, the next publish clears it."""
        stage = self.stage()
        try:
            yield stage
        except BaseException:
            if isinstance(stage, LocalLocation):
                with suppress(OSError):
                    stage.remove()
            raise

    def unshare_kept_versions(self) -> None:  # noqa: B027
        """Makes sure that no tool can change a kept version through the current one."""

    def is_overtaken(self) -> bool:
        """Whether a build that the lock does not reach has published meanwhile, and cleared this one's work."""
        return False

    def overtaken(self) -> StorageError:
        return StorageError(f"Another build published {self.location} first, so this one did not. Run it again.")

    @abstractmethod
    def _lock_path(self) -> Path: ...

    @abstractmethod
    def _begin(self) -> None:
        """Called once the lock is held."""

    @contextmanager
    def locked(self, progress: OnProgress | None = None) -> Iterator[None]:
        """The system frees this lock when its holder dies."""
        lock = filelock.FileLock(self._lock_path())
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            if progress:
                progress(Progress(f"Waiting for another build of {self.location}"))
            lock.acquire()
        try:
            clear_scratch()
            self._begin()
            yield
        except (OSError, RobodataError) as error:
            if not isinstance(error, UnreachableError) and self.is_overtaken():
                raise self.overtaken() from error
            raise
        finally:
            lock.release()


def link_or_copy(old: Location, new: Location, paths: Mapping[str, str]) -> None:
    """Takes files into another version; `paths` gives the old path by the new. Small files are not worth sharing."""
    are_local = isinstance(old, LocalLocation) and isinstance(new, LocalLocation)

    def take(path: str) -> None:
        if are_local and path.startswith(_SHARED):
            # An export has files by the thousand, and making a path of each takes longer than linking it.
            with suppress(OSError):
                return os.link(f"{old}/{paths[path]}", f"{new}/{path}")
        source = old / paths[path]
        return (source.share_with if path.startswith(_SHARED) else source.copy_to)(new / path)

    for_each(new, take, paths)


def check_name(name: str, what: str) -> None:
    if not SAFE_NAME.fullmatch(name):
        raise RobodataError(
            f"{name!r} cannot be {what}. Use letters, digits, '_', '-' and single dots, starting with a letter "
            "or digit."
        )
