"""Which of a dataset's assets need a run: first what there is to see, then a pure function of that."""

from collections.abc import Collection
from dataclasses import dataclass

from robodata_pipelines.lab.config import LabDataset
from robodata_pipelines.lab.seen import (
    ASSETS,
    CROPPED,
    LEROBOT,
    RAW,
    Seen,
    conversion_key,
    inputs_of,
    published_version,
)
from robodata_pipelines.published.manifest import read_root
from robodata_pipelines.published.records import load
from robodata_pipelines.published.state import CARD, is_published
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.recordings.settling import INCOMPLETE, quiet_part
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root, open_store


@dataclass(frozen=True, kw_only=True)
class Situation:
    """A dataset's recordings and outputs as they are now."""

    settings: DatasetSettings
    recordings: str
    """A fingerprint of the raw folder's listing."""
    quiet: str
    """A fingerprint of its files that have settled."""
    is_busy: bool = False
    version: str = ""
    """Of the converted dataset; empty while nothing is published."""
    broken: Collection[str] = ()
    """The assets whose outputs are gone or have lost files."""


def look_around(dataset: LabDataset, seen: Seen, settle_seconds: float, thorough: bool) -> Situation | None:
    """None if there are no recordings to build from. `thorough` looks into the outputs, which costs more."""
    listing = discover(dataset.raw)
    if listing.is_empty and not listing.refused and (not seen.version or dataset.settings.keep_missing):
        return None
    outputs = {LEROBOT: dataset.lerobot} | ({CROPPED: dataset.cropped} if seen.has_crop else {})
    broken = [asset for asset, place in outputs.items() if thorough and _is_doubtful(place)]
    quiet, is_busy = quiet_part(listing, settle_seconds)
    return Situation(
        settings=dataset.settings,
        recordings=listing.signature,
        quiet=quiet,
        is_busy=is_busy,
        version=published_version(dataset.lerobot, seen)[0],
        broken=broken + [CROPPED] * (seen.has_crop and not is_published(dataset.cropped)),
    )


def stale_assets(now: Situation, seen: Seen, done: Collection[str]) -> tuple[str, ...] | None:
    """`done` are the assets whose last run succeeded. None says to wait, because the recordings are still changing."""
    inputs = inputs_of(now.settings, now.recordings, now.version)
    has_settled = now.quiet != seen.quiet or not now.is_busy
    changed = seen.inputs.get(LEROBOT) != inputs[LEROBOT]
    # A file that holds one episode gives nothing until it is quiet.
    if changed and not has_settled and not seen.shared_files and seen.settings == conversion_key(now.settings):
        return None
    if not changed and not seen.version and LEROBOT in seen.inputs and not (seen.waiting and has_settled):
        return None
    stale = {one for one in ASSETS if seen.inputs.get(one) != inputs[one] or one not in done or one in now.broken}
    if (seen.waiting and has_settled) or not now.version or stale & {RAW, LEROBOT}:
        return ASSETS
    return tuple(asset for asset in ASSETS if asset in stale)


def _is_doubtful(location: Location) -> bool:
    """Whether files are lost or have another size, or the recordings lacked zarr chunks that may have come since."""
    root = current_root(location)
    manifest, sizes = read_root(root), {path: entry.size for path, entry in root.walk().items()}
    return (
        manifest is None
        or any(sizes.get(path) != file.size for path, file in manifest.files.items() if path != CARD)
        or bool(load((open_store(location).cache / INCOMPLETE).read_if_present(), dict[str, float]))
    )
