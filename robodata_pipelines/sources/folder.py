"""Episodes from whatever a folder holds: recordings, or one LeRobot dataset."""

import posixpath
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.source import ListedEpisode, Source, SourceContext, SourceEpisodes, State
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.recordings.discovery import Listing, discover, require
from robodata_pipelines.recordings.formats import KNOWN
from robodata_pipelines.recordings.formats.folders.names import TABLES, has_ending
from robodata_pipelines.recordings.settling import quiet_part
from robodata_pipelines.recordings.sharded import name_of
from robodata_pipelines.remarks import Remark, still_written
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.subfolders import check_subfolders, with_subfolders
from robodata_pipelines.sources.lerobot import DatasetSource
from robodata_pipelines.sources.recordings import RecordingsSource
from robodata_pipelines.sources.side_files import with_credits
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root
from robodata_pipelines.workers.tasks import Workers


class FolderSource(Source):
    """Lists its folder once, when it is first asked. A build asks under its lock, so the listing is not outdated."""

    def __init__(
        self, location: Location, settings: DatasetSettings, settle_seconds: float = 0, operation: str = "convert"
    ) -> None:
        super().__init__(location, name_of(location), settings)
        self._settle_seconds, self._operation = settle_seconds, operation
        require(location)

    @cached_property
    def contents(self) -> Listing:
        started = time.monotonic()
        return replace(
            discover(current_root(self.location), self.settings.episode_folders), seconds=time.monotonic() - started
        )

    @cached_property
    def listing(self) -> Listing:
        """Its contents, if they are something to convert."""
        return _checked(self.contents, self.location, self.settings.episode_folders)

    @cached_property
    def inner(self) -> RecordingsSource | DatasetSource:
        listing = self.listing
        if not listing.lerobot_roots:
            return RecordingsSource(
                self.location, self.name, self.settings, self._operation, listing, self._settle_seconds
            )
        if listing.refused:
            raise RobodataError("; ".join(f"{path}: {why}" for path, why in list(listing.refused.items())[:3]) + ".")
        root = listing.lerobot_roots[0]
        settings = with_subfolders(self.settings, listing.folder, listing.files, [f"{root}/meta"]).at(root)
        return DatasetSource(self.location, self.name, settings, self._operation, root)

    def ignored_settings(self) -> list[Remark]:
        listing = self.listing
        paths = [*(each.path for each in listing.recordings), *(f"{root}/meta" for root in listing.lerobot_roots)]
        return check_subfolders(self.settings, listing.folder, listing.files, paths)

    @property
    def may_grow(self) -> bool:
        """Whether a recording that was looked into holds several episodes."""
        inner = vars(self).get("inner")
        return isinstance(inner, RecordingsSource) and inner.has_shared_files

    def list_episodes(self, context: SourceContext) -> SourceEpisodes:
        if self.listing.lerobot_roots and quiet_part(self.listing, self._settle_seconds)[1]:
            name = (self.listing.folder / self.listing.lerobot_roots[0]).name
            waiting = [ListedEpisode(name, State.WAITING)]
            return SourceEpisodes(settings=self.settings, episodes=waiting, remarks=[still_written([name])])
        ignored, listed = self.ignored_settings(), with_credits(self.inner.list_episodes(context), self.listing)
        return replace(listed, remarks=[*ignored, *listed.remarks])

    def reopen(self) -> bool:
        return "inner" in vars(self) and self.inner.reopen()

    def verify_files(self, episodes: Sequence[Episode], workers: Workers) -> None:
        self.inner.verify_files(episodes, workers)

    def changed(self, episodes: Collection[Episode], workers: Workers) -> dict[str, bool]:
        return self.inner.changed(episodes, workers)


def _checked(listing: Listing, source: Location, folders: str) -> Listing:
    if listing.is_empty and folders:
        present = some(dict.fromkeys(posixpath.dirname(path) or path for path in sorted(listing.files)), 3)
        raise RobodataError(
            f"`episodes.folders` is '{folders}', which fits nothing in {source}. It holds {present or 'no files'}."
        )
    if listing.is_empty:
        others = [f"{path} ({reason})" for path, reason in listing.refused.items()] or sorted(listing.files)
        raise RobodataError(
            f"{source} holds no recordings ({KNOWN}, or LeRobot)"
            + (f", only {some(others, 3)}" if others else "")
            + ". Check the path, and that its disk is mounted."
            + " If tables there are episodes, name them with `episodes: {folders: GLOB}`."
            * any(has_ending(path, TABLES) for path in listing.files)
        )
    if listing.lerobot_roots and len(listing.lerobot_roots) + len(listing.recordings) > 1:
        paths = [root or "." for root in listing.lerobot_roots] + [recording.path for recording in listing.recordings]
        raise RobodataError(
            f"{source} holds a LeRobot dataset among others ({some(paths)}). Give each its own folder, and join them "
            "with `robodata merge`."
        )
    return listing
