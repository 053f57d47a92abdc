"""The builds that lead from the sources to a dataset, such as two converts, a merge and an export."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from robodata_pipelines.manifest.records import BY_INDEX
from robodata_pipelines.manifest.root import DamagedManifestError, ManifestRoot
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.review.review_files import ReviewFile, StorageOptions
from robodata_pipelines.review.table import Row
from robodata_pipelines.sources.upstream import manifest_at, origins_of
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import cache_of, current_root, locate


@dataclass(frozen=True, eq=False)
class Build:
    """An output, and by member what it is made from. The last dataset has its episodes' names after `prefix`."""

    place: Location
    manifest: ManifestRoot
    prefix: str
    inputs: dict[str, Location]

    @property
    def keeps_missing(self) -> bool:
        return bool(self.manifest.settings.get("keep_missing"))

    @property
    def is_kept_version(self) -> bool:
        """Such as a pin, which no build changes."""
        return self.place.parent.name in ("pins", "versions") and not cache_of(self.place).parent.exists()


class Builds:
    """`all` are in the order in which they have to run. There is none behind another writer's dataset."""

    def __init__(self, dataset: Location, files: Mapping[str, ReviewFile], options: StorageOptions) -> None:
        self.dataset, self._files, self._options = dataset, dict(files), options
        self._prefixes = {file: prefix for prefix, file in files.items()}
        self.all = list(self._up_to(dataset, "", ()))

    def _up_to(self, place: Location, prefix: str, later: tuple[Location, ...]) -> Iterator[Build]:
        is_source = prefix in self._files and self._files[prefix].source == place
        if is_source or place in later or not (manifest := manifest_at(place)):
            return
        inputs = {}
        for member, origin in origins_of(place) or ():
            source, start = locate(origin, self._options), f"{prefix}{member}/" if member else prefix
            yield from (earlier := list(self._up_to(source, start, (*later, place))))
            # The recordings may have moved since.
            reads_recordings = not earlier and start in self._files and manifest.operation in ("convert", "merge")
            inputs[member] = self._files[start].source if reads_recordings else source
        yield Build(place, manifest, prefix, inputs)

    def of(self, file: ReviewFile) -> list[Build]:
        """Those that a source's episodes pass through. The first reads the source."""
        prefix = self._prefixes.get(file)
        return [build for build in self.all if prefix is not None and prefix.startswith(build.prefix)]

    def member(self, file: ReviewFile) -> str:
        """What the first of them calls the source, if it is a merge."""
        return self._prefixes[file].removeprefix(self.of(file)[0].prefix).removesuffix("/")

    def left_out(self, file: ReviewFile) -> list[str]:
        """The source's episodes that settings leave out, by their names there."""
        prefix = self._prefixes.get(file, "")
        names = (build.prefix + name for build in self.of(file) for name in build.manifest.left_out)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def archived(self) -> set[str]:
        """The episodes that any of the builds keeps without their sources."""
        names = set[str]()
        for build in (build for build in self.all if build.keeps_missing):
            with suppress(DamagedManifestError):
                snapshot = Snapshot.open(current_root(build.place))
                entries = snapshot.entries if snapshot else ()
                names.update(build.prefix + entry.name for entry in entries if entry.missing)
        return names

    def only_copies(self, rows: Sequence[Row]) -> list[Row]:
        """Those that are archived, also if their recordings have gone only since the last build."""
        by_folder = defaultdict[Location, list[tuple[str, Row]]](list)
        files = {file for file in self._prefixes if file.may_be_empty and not manifest_at(file.source)}
        for row in rows:
            if row.review_file in files and not (row.is_archived or BY_INDEX.fullmatch(row.name)):
                recording = row.review_file.folder / row.name.partition(":")[0]
                by_folder[recording.parent].append((recording.name, row))
        gone = [row for row in rows if row.is_archived]
        for folder, recordings in by_folder.items():
            present = folder.children()
            gone += [row for name, row in recordings if name not in present]
        return gone
