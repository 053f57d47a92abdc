"""Makes one recording of the files that a recorder has written without a pause between them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from robodata_pipelines.recordings.discovery import Listing, Recording
from robodata_pipelines.recordings.formats.bags import parts
from robodata_pipelines.recordings.formats.bags.files import Extent, extent_of
from robodata_pipelines.recordings.formats.container import reading
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Failure, SourceTask

_PAUSE = 250_000_000
"""In nanoseconds. Starting the recorder again takes longer."""
_SAME_RUN_SECONDS = 20


@dataclass(frozen=True)
class ExtentTask(SourceTask[Extent]):
    """Reads the times in a bag's index."""

    folder: Location
    subject: str = ""
    seconds: float = 0

    def run(self) -> Extent:
        with reading("the bag"):
            return extent_of(self.folder / self.subject)


class Joining:
    """A name alone cannot tell a later part from the next take. `tasks` find the times that do, and can be cached."""

    def __init__(self, listing: Listing, settings: DatasetSettings) -> None:
        self._listing = listing
        files = {recording.path: recording for recording in listing.recordings if not recording.parts}
        self._pairs = [
            (files[path], files[following])
            for path, following in parts.successive(files)
            # Unless events mark the takes, an MCAP file may be one: many recorders begin the next without a pause.
            if not path.endswith(".mcap") or settings.at(path).events
        ]
        self.tasks = {_key(file): ExtentTask(listing.folder, file.path) for pair in self._pairs for file in pair}

    def joined(self, extents: Mapping[str, Extent | Failure]) -> Listing:
        """Each series of parts is one recording, under the path of its first."""
        series: dict[str, list[Recording]] = {}
        for file, following in self._pairs:
            if _continues(file, following, extents):
                series[following.path] = series.setdefault(file.path, [file])
                series[file.path].append(following)
        if not series:
            return self._listing
        groups = ((file, series.get(file.path, [file])) for file in self._listing.recordings)
        return replace(
            self._listing, recordings=[Recording.of_parts(group) for file, group in groups if group[0] is file]
        )


def _key(file: Recording) -> str:
    return f"{file.signature} {file.path}"


def _continues(file: Recording, following: Recording, extents: Mapping[str, Extent | Failure]) -> bool:
    before, after = extents[_key(file)], extents[_key(following)]
    if isinstance(before, Failure) or not before.messages:
        return False
    if isinstance(after, Failure) or not after.messages:
        # The recorder opens the next part as it closes this one, and writes its first chunk only later.
        return following.path.endswith(".active") and abs(following.modified - file.modified) < _SAME_RUN_SECONDS
    pause = max(_PAUSE, 2 * (before.end - before.start) // before.messages)
    return before.start < after.start and before.end - _PAUSE <= after.start <= before.end + pause
