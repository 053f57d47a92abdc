"""From a built dataset back to where its episodes first came from, and to the decisions that are stored there."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from robodata_pipelines.errors import introduced
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import BY_INDEX
from robodata_pipelines.manifest.root import DamagedManifestError, ManifestRoot
from robodata_pipelines.manifest.snapshot import read_root
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.remarks import Remark, notice, warning
from robodata_pipelines.settings.decisions import REVIEW, Decision
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import cache_of, current_root, locate
from robodata_pipelines.storage.remote import RemoteLocation

_LONGEST_CHAIN = 16
_KEPT_VERSION = re.compile(r"(.*/)\.([^/]+)\.robodata/(?:pins|versions)/[^/]+")


def origins_of(place: Location) -> list[tuple[str, str]] | None:
    """Each member's name and place. None if robodata did not make it."""
    with suppress(DamagedManifestError):
        if (entry := place.entry()) and entry.is_dir and (root := read_root(current_root(place))):
            kept = _KEPT_VERSION.fullmatch(place.resolved())
            home = locate(kept[1] + kept[2]) if kept else place
            return [(origin.member, home.follow(origin.place)) for origin in root.origins]
    return None


def is_output(place: Location) -> bool:
    """Rather than somebody's copy of one. An output's versions and pins lie in a folder beside it."""
    return ".robodata/" in str(place) or (cache_of(place).parent.exists() and origins_of(place) is not None)


def first_sources(place: Location, options: Mapping[str, Any] | None, depth: int = 0) -> dict[str, Location | str]:
    """By what the names of its episodes start with. Without `options`, a URL is not followed, and stays a text."""
    listed = origins_of(place) or ()
    origins = [(name, text if options is None and "://" in text else locate(text, options)) for name, text in listed]
    is_there = (not isinstance(origin, str) and origin.exists() for _, origin in origins)
    if not origins or depth > _LONGEST_CHAIN or not (is_output(place) or all(is_there)):
        return {"": place}
    sources: dict[str, Location | str] = {}
    for member, origin in origins:
        above = {"": origin} if isinstance(origin, str) else first_sources(origin, options, depth + 1)
        sources |= {f"{member}/" * bool(member) + prefix: source for prefix, source in above.items()}
    return sources


def pending_decisions(
    dataset: Location, root: ManifestRoot, entries: Sequence[IndexEntry]
) -> tuple[list[Decision], list[Remark]]:
    """Those that a built dataset does not follow yet, each naming its episode as that dataset does."""
    decisions, remarks = list[Decision](), list[Remark]()
    # A manifest's word alone makes no request, but to the server that it lies on.
    options = dataset.storage_options if isinstance(dataset, RemoteLocation) else None
    # Where an episode has only a number, that is of the build before. Further up it means another.
    names = [f"#{entry.name}" if entry.original and BY_INDEX.fullmatch(entry.name) else entry.name for entry in entries]
    for prefix, source in first_sources(dataset, options).items():
        if isinstance(source, str):
            text = f"The review of {source} is not looked at. If you have changed it, first build {dataset} again."
            remarks.append(notice("unchecked_review", text))
        elif source != dataset and source.exists():
            with introduced(f"{dataset} is made from {source}"):
                review = discover(current_root(source)).review().translated(root.identities | root.aliases)
            dropped = {old.source: old.identity for old in root.reviewed.dropped if old.source.startswith(prefix)}
            named = {index: name for index, name in enumerate(names) if name.startswith(prefix)}
            identities = dropped | {name: entries[index].identity for index, name in named.items()}
            decided = (review.below(prefix[:-1]) if prefix else review).by_episode(identities)
            decisions += (
                _for(index, decided[name], entries[index]) for index, name in named.items() if name in decided
            )
            if back := [name for name in dropped if name not in decided or decided[name].decision != "drop"]:
                text = f"No review drops it now, but {dataset} does not have it yet. First build that again."
                remarks.append(warning("undropped", text, back))
    return [decision for decision in decisions if decision.decision == "drop" or decision.task], remarks


def _for(index: int, decision: Decision, entry: IndexEntry) -> Decision:
    task = "" if entry.tasks == ((decision.task, entry.length),) else decision.task
    return Decision(f"episode {index}", decision.decision, decision.reason, task, entry.identity, file=REVIEW)
