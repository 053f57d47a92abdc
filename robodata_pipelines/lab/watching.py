"""Whether the folders behind an output are still being copied, moved or mounted, so that they may lack files.

No file's time tells that: a copy can keep the times, and a file that is gone has none. So the output's cache holds
when the folders were first seen as they are now. Losing that only makes the wait start again.
"""

import posixpath
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Self

from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import PassingError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.outputs import last_inputs, write_unlocked
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.manifest.root import VANISHED
from robodata_pipelines.recordings.discovery import Listing, sidecar_paths
from robodata_pipelines.recordings.formats import ending
from robodata_pipelines.recordings.settling import is_quiet
from robodata_pipelines.remarks import Remark, render, warning
from robodata_pipelines.serialization import dump, load
from robodata_pipelines.settings.decisions import REVIEW, review_beside
from robodata_pipelines.settings.layers import SETTINGS_FILES
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import cache_of

QUIET_FACTOR = 10
"""Times `settle_seconds`. A copy pauses longer between two files than a recorder does within one."""
_FOR_A_FOLDER = (*SETTINGS_FILES, REVIEW)
Listings = Mapping[str, tuple[Location, Listing]]
"""By member of a merge; under an empty name for a dataset."""


@dataclass(frozen=True)
class FolderState:
    """What an automatic build may conclude from files that are not there."""

    may_remove: bool = True
    """Whether episodes whose recordings have vanished are to go."""
    lacking: tuple[str, ...] = ()
    """The settings, reviews and sidecars of present recordings that may yet come back. Nothing is built meanwhile."""

    @property
    def why_held(self) -> str:
        text = f"Its folder has lost {some(self.lacking, 3)}, so nothing is built until the folder is quiet."
        return text * bool(self.lacking)

    def require_whole(self) -> None:
        if self.lacking:
            raise PassingError(self.why_held)


@dataclass(frozen=True)
class _Seen:
    """The folders had this `signature` at the time `since`, and at every look after it."""

    signature: str = ""
    since: float = 0
    is_quiet: bool = False
    side_files: tuple[str, ...] = ()
    """The settings, reviews and sidecars that have been there, but for those that were deleted on purpose."""


@dataclass(frozen=True)
class FolderWatch:
    """For one output. Its folders are quiet once they have not changed for `seconds`."""

    output: Location
    seconds: float
    has_vanished: bool
    """Whether its last build has kept episodes whose recordings had vanished."""

    @classmethod
    def of(cls, output: Location, operation: str, settle_seconds: float) -> Self:
        inputs = last_inputs(output, operation)
        return cls(output, QUIET_FACTOR * settle_seconds, bool(inputs and inputs.vanished))

    def look(self, listings: Listings) -> FolderState:
        if not is_published(self.output):
            return FolderState()
        file, now = cache_of(self.output) / "folders.json", time.time()
        seen = before = load(file.read_if_present(), _Seen) or _Seen()
        present = {posixpath.join(name, path) for name, (_, listing) in listings.items() for path in _side(listing)}
        signature = fingerprint({name: listing.signature for name, (_, listing) in listings.items()}, sorted(present))
        if signature != seen.signature:
            seen = _Seen(signature, now, side_files=tuple(sorted(present.union(seen.side_files))))
        lacking = _needed(sorted({*seen.side_files} - present), listings)
        if not seen.is_quiet and (lacking or self.has_vanished) and is_quiet(seen.since, self.seconds, now):
            times = (written for pair in listings.values() for written in _write_times(*pair)) if self.seconds else ()
            if recent := [written for written in times if not is_quiet(written, self.seconds, now)]:
                seen = replace(seen, since=max(recent))
            else:
                seen = replace(seen, is_quiet=True, side_files=tuple(sorted({*seen.side_files} - {*lacking})))
        if seen != before:
            write_unlocked(file, dump(seen))
        return FolderState(seen.is_quiet or not self.seconds, () if seen.is_quiet else lacking)

    def confirm(self, listings: Listings, may_remove: bool) -> None:
        """For the listings of the build itself, which may have waited long for its lock."""
        state = self.look(listings)
        state.require_whole()
        if may_remove and not state.may_remove:
            raise PassingError("The recordings have begun to change again, so no episode was removed.")

    def explained(self, built: BuildResult) -> BuildResult:
        remarks = [self.on_vanished(each.episodes) if each.kind == VANISHED else each for each in built._remarks]
        return render(built, remarks)

    def on_vanished(self, sources: Sequence[str]) -> Remark:
        text = (
            f"Its recording has vanished. It stays until the folder has not changed for {self.seconds:g} s. To remove "
            "it now, press Materialize or run `robodata build --allow-removal`."
        )
        return warning(VANISHED, text, sources)


def _side(listing: Listing) -> list[str]:
    names = (path for path in listing.files if path.endswith(".json") or posixpath.basename(path) in SETTINGS_FILES)
    return [*names, *listing.reviews, *(above.path for above in listing.above)]


def _needed(absent: Sequence[str], listings: Listings) -> tuple[str, ...]:
    """Those that applied to a recording which is there."""
    needed: set[str] = set()
    for name, (_, listing) in listings.items() if absent else ():
        datasets = (posixpath.join(root, "meta") for root in listing.lerobot_roots)
        for path in (*(recording.path for recording in listing.recordings), *datasets):
            above = (str(folder / file) for folder in PurePosixPath(path).parents for file in _FOR_A_FOLDER)
            needed.update(posixpath.join(name, file) for file in (*above, *sidecar_paths(path), review_beside(path)))
    # Those of the folders above apply to all.
    return tuple(path for path in absent if path in needed or (needed and "./" in path))


def _write_times(place: Location, listing: Listing) -> Iterator[float]:
    """Of what a listing leaves out: a buffer's chunks, and a copy that still has a name such as `.x.hdf5.Ab12`.

    Other files do not count, since a log may never rest.
    """
    entry, recordings = place.entry(), tuple(f"{recording.path}/" for recording in listing.recordings)
    for path, file in place.walk().items() if entry and entry.is_dir else ():
        is_inside = place != listing.folder or path.startswith(recordings)
        if is_inside or any(map(ending, PurePosixPath(path).suffixes)):
            yield from (file.modified, file.ctime / 1e9)
