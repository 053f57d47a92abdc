"""Episodes from whatever a folder holds: recordings, or one LeRobot dataset."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from robodata_pipelines.engine.offer import Episode, Input, Offer, Precedent
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings.discovery import Listing, discover, require
from robodata_pipelines.recordings.formats import stem
from robodata_pipelines.recordings.settling import quiet_part
from robodata_pipelines.remarks import still_written
from robodata_pipelines.settings.folders import with_subfolders
from robodata_pipelines.settings.functions import digests_of
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.lerobot import DatasetInput
from robodata_pipelines.sources.recordings import RecordingsInput
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root
from robodata_pipelines.workers.tasks import Workers


class FolderInput(Input):
    """Lists its folder once, when it is first asked. A build asks under its lock, so the listing is not outdated."""

    def __init__(self, location: Location, settings: DatasetSettings, settle_seconds: float = 0) -> None:
        super().__init__(location, stem(location.name) or location.name, settings)
        self._settle_seconds = settle_seconds
        require(location)

    @cached_property
    def contents(self) -> Listing:
        started = time.monotonic()
        return replace(discover(current_root(self.location)), seconds=time.monotonic() - started)

    @cached_property
    def listing(self) -> Listing:
        """Its contents, if they are something to convert."""
        return _checked(self.contents, self.location)

    @cached_property
    def found(self) -> RecordingsInput | DatasetInput:
        listing = self.listing
        if not listing.lerobot_roots:
            return RecordingsInput(self.location, self.name, self.settings, listing, self._settle_seconds)
        if listing.refused:
            raise RobodataError("; ".join(f"{path}: {why}" for path, why in list(listing.refused.items())[:3]) + ".")
        root = listing.lerobot_roots[0]
        settings = with_subfolders(self.settings, listing.folder, listing.files, [f"{root}/meta"])[0].at(root)
        return DatasetInput(self.location, self.name, settings, root)

    @property
    def may_grow(self) -> bool:
        """Whether a recording that was looked into holds several episodes."""
        found = vars(self).get("found")
        return isinstance(found, RecordingsInput) and found.has_shared_files

    def offer(self, precedent: Precedent, workers: Workers) -> Offer:
        if self.listing.lerobot_roots and quiet_part(self.listing, self._settle_seconds)[1]:
            root = self.listing.folder / self.listing.lerobot_roots[0]
            return Offer(settings=self.settings, remarks=[still_written([root.name])])
        return self.found.offer(precedent, workers)

    def mark(self) -> str:
        listing, settings = self.listing, self.settings
        if listing.lerobot_roots:
            return ""
        chunks = [(listing.folder / one.path).walk() for one in listing.recordings if one.kind == "zarr"]
        return fingerprint(
            [(one.path, one.signature) for one in listing.recordings],
            [{path: entry.signature for path, entry in files.items()} for files in (listing.files, *chunks)],
            [str(self.location), listing.folder.resolved(), listing.refused],
            # As text, since the order of globs matters.
            [settings.model_dump_json(exclude_unset=True), sorted(settings._inherited), digests_of(settings)],
            # These also lie over the files in subfolders, so they count even where they repeat the folder's own.
            [repr(layer.values) for layer in settings._above],
        )

    @property
    def is_all_marked(self) -> bool:
        found = vars(self).get("found")
        return isinstance(found, RecordingsInput) and not found.has_links

    def reopen(self) -> bool:
        return "found" in vars(self) and self.found.reopen()

    def vouch(self, episodes: Sequence[Episode], workers: Workers) -> None:
        self.found.vouch(episodes, workers)

    def changed(self, episodes: Sequence[Episode], workers: Workers) -> dict[str, bool]:
        return self.found.changed(episodes, workers)


def _checked(listing: Listing, source: Location) -> Listing:
    if listing.is_empty:
        others = [f"{path} ({reason})" for path, reason in listing.refused.items()] or sorted(listing.files)
        raise RobodataError(
            f"{source} holds no recordings (.hdf5, .h5, .zarr, .zarr.zip, .mcap, .bag, rosbag2, or LeRobot)"
            + (f", only {some(others, 3)}" if others else "")
            + ". Check the path, and that its disk is mounted."
        )
    if listing.lerobot_roots and len(listing.lerobot_roots) + len(listing.recordings) > 1:
        found = [root or "." for root in listing.lerobot_roots] + [one.path for one in listing.recordings]
        raise RobodataError(
            f"{source} holds a LeRobot dataset among others ({some(found)}). Give each its own folder, and join them "
            "with `robodata merge`."
        )
    return listing
