"""Looks at one dataset's recordings and outputs. It opens no recording, and decides nothing."""

import posixpath

from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.outputs import OutputState, read_output
from robodata_pipelines.lab.staleness import Recordings, Situation
from robodata_pipelines.lab.upgrade import take_over_overrides
from robodata_pipelines.recordings.discovery import Listing, discover
from robodata_pipelines.recordings.settling import INCOMPLETE, is_quiet, quiet_part
from robodata_pipelines.settings.decisions import REVIEW
from robodata_pipelines.settings.files import SETTINGS_FILES
from robodata_pipelines.storage.places import cache_of, current_root


def look_around(lab: LabConfig, key: str, thorough: bool = False) -> Situation:
    """`thorough` also looks into the outputs, which costs too much for every few seconds."""
    dataset, recordings = lab.dataset(key), None
    if key in lab.entries:
        take_over_overrides(lab, dataset)
        recordings = summary(discover(current_root(dataset.raw)), lab.settings.settle_seconds)
    else:
        lab.require_raw()
    return Situation(
        settings=dataset.settings,
        recordings=recordings,
        converted=read_output(dataset.lerobot, "convert", "stats", thorough=thorough),
        cropped=read_output(dataset.cropped, "crop", thorough=thorough) if dataset.settings.crop else OutputState(),
        lacked_chunks=thorough and any(Cache(cache_of(dataset.lerobot)).table(INCOMPLETE, float)),
    )


def summary(listing: Listing, settle_seconds: float) -> Recordings:
    quiet, is_busy = quiet_part(listing, settle_seconds)
    others = [one for path, one in listing.files.items() if posixpath.basename(path) not in (*SETTINGS_FILES, REVIEW)]
    if listing.is_empty:
        # A file that is still being copied may yet get another name.
        is_busy = not all(is_quiet(entry.modified, settle_seconds, listing.taken) for entry in others)
    return Recordings(
        signature=listing.signature,
        quiet=quiet,
        is_busy=is_busy,
        is_empty=listing.is_empty and not listing.refused,
        has_other_files=bool(others),
        modified=max(listing.times.values(), default=0),
    )
