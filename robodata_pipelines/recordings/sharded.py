"""What only all the shards of a dataset can tell, for formats that are `is_sharded`: its name, and what is absent."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings.discovery import Listing, Recording, sidecar_paths
from robodata_pipelines.recordings.formats import Format, of_shard, stem
from robodata_pipelines.recordings.mapping.selection import is_other_split
from robodata_pipelines.remarks import Remark, notice
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Failure, SourceTask, extra_seconds

_VERSION = re.compile(r"\d+\.\d+\.\d+")


def name_of(source: Location) -> str:
    """What a dataset is called after its source. The shards in `droid/1.0.0` are `droid`."""
    if _VERSION.fullmatch(source.name) and any(map(of_shard, source.children())):
        return source.parent.name
    return stem(source.name) or source.name


@dataclass(frozen=True)
class _ShardsTask(SourceTask[list[str]]):
    """Reads which shards a folder should hold."""

    format: Format
    folder: Location
    subject: str = ""
    seconds: float = 0

    def run(self) -> list[str]:
        return self.format.shards_in(self.folder)


class ShardedFolders:
    """The folders of a listing that hold shards. `tasks` can be cached."""

    def __init__(self, listing: Listing) -> None:
        self._listing, self._shards = listing, defaultdict[str, list[Recording]](list)
        for recording in (recording for recording in listing.recordings if recording.format.is_sharded):
            self._shards[posixpath.dirname(recording.path)].append(recording)
        self.tasks: dict[str, _ShardsTask] = {}
        for folder, (first, *_) in self._shards.items():
            key = fingerprint(folder, [listing.files.get(path) for path in sidecar_paths(first.path)])
            self.tasks[key] = _ShardsTask(
                first.format, listing.folder / folder, folder, extra_seconds(0, listing.folder)
            )

    def refuse_versions(self) -> None:
        versions = defaultdict[str, list[str]](list)
        for folder in (folder for folder in self._shards if _VERSION.fullmatch(posixpath.basename(folder))):
            versions[posixpath.dirname(folder)].append(folder)
        for folders in (folders for folders in versions.values() if len(folders) > 1):
            raise RobodataError(
                f"{self._listing.folder} holds several versions of one dataset ({some(folders)}), so its episodes "
                "would come twice. Give the folder of one version, or move the others away."
            )

    def on_absent(self, listed: Mapping[str, list[str] | Failure], settings: DatasetSettings) -> Iterator[Remark]:
        """From the results of the `tasks`. Where one has failed, each shard of its folder says why."""
        for key, task in self.tasks.items():
            names, present = listed[key], {shard.path for shard in self._shards[task.subject]}
            paths = [] if isinstance(names, Failure) else [posixpath.join(task.subject, name) for name in names]
            wanted = [path for path in paths if not is_other_split(path, settings.at(path))]
            if absent := [path for path in wanted if path not in present]:
                count = f"{len(absent):,} of {len(wanted):,} shards {'is' if len(absent) == 1 else 'are'} absent"
                yield notice("absent_shards", f"{count}: {some(absent, 3)}. A later build adds those that have come.")
