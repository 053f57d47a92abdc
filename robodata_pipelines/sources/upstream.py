"""From a built dataset back to where its episodes first came from."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.manifest.sharing import read_episode_notes
from robodata_pipelines.manifest.snapshot import readable_root
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import cache_of, current_root, locate
from robodata_pipelines.storage.remote import RemoteLocation

HELD_OUT_ENDING = "_val"
_LONGEST_CHAIN = 16
_KEPT_VERSION = re.compile(r"(.*/)\.([^/]+)\.robodata/(?:pins|versions)/[^/]+")
Options = Mapping[str, Any] | None


def manifest_at(place: Location) -> ManifestRoot | None:
    return readable_root(current_root(place)) if (entry := place.entry()) and entry.is_dir else None


def origins_of(place: Location) -> list[tuple[str, str]] | None:
    """Each member's name and place. None if robodata did not make it."""
    return _origins(place, root) if (root := manifest_at(place)) else None


def _origins(place: Location, root: ManifestRoot) -> list[tuple[str, str]]:
    kept = _KEPT_VERSION.fullmatch(place.resolved())
    home = locate(kept[1] + kept[2]) if kept else place
    return [(origin.member, home.follow(origin.place)) for origin in root.origins]


def is_output(place: Location) -> bool:
    """Rather than somebody's copy of one. An output's versions and pins lie in a folder beside it."""
    return has_a_store(place) and manifest_at(place) is not None


def has_a_store(place: Location) -> bool:
    return ".robodata/" in str(place) or cache_of(place).parent.exists()


@dataclass(frozen=True)
class Link:
    """A place that a dataset was made from, however many builds ago. `prefix` starts the names of its episodes."""

    prefix: str
    place: Location | str
    """A text if it is a URL that was not followed."""
    root: ManifestRoot | None
    made: ManifestRoot | None
    """The manifests of the place itself, and of the dataset that was made straight from it."""
    is_first: bool


def options_for(dataset: Location) -> Options:
    """A manifest's word alone makes no request, but to the server that it lies on."""
    return dataset.storage_options if isinstance(dataset, RemoteLocation) else None


def chain(
    place: Location, root: ManifestRoot | None, options: Options, enough: Callable[[Iterable[bool]], bool] = any
) -> Iterator[Link]:
    """The place with this `root`, and then all above it. Without `options`, no URL is followed.

    A plain copy of a dataset is followed only if `enough` of its origins are there.
    """

    def links(prefix: str, at: Location | str, made: ManifestRoot | None, depth: int) -> Iterator[Link]:
        own = None if isinstance(at, str) else manifest_at(at) if depth else root
        if isinstance(at, str) or not own:
            yield Link(prefix, at, None, made, True)
            return
        texts = _origins(at, own)
        origins = [(name, text if options is None and "://" in text else locate(text, options)) for name, text in texts]
        are_there = (not isinstance(origin, str) and origin.exists() for _, origin in origins)
        goes_on = bool(origins) and depth <= _LONGEST_CHAIN and (has_a_store(at) or enough(are_there))
        yield Link(prefix, at, own, made, not goes_on)
        for member, origin in origins if goes_on else ():
            yield from links(prefix + f"{member}/" * bool(member), origin, own, depth + 1)

    return links("", place, None, 0)


def first_sources(place: Location, options: Options) -> dict[str, Location | str]:
    """By what the names of its episodes start with."""
    return {link.prefix: link.place for link in chain(place, manifest_at(place), options, all) if link.is_first}


def held_out_place(training: Location) -> Location:
    return training.parent / f"{training.name}{HELD_OUT_ENDING}"


def is_held_out_side(place: Location) -> bool:
    """Format 2 shows that only by its name, and by the same members as its training side's."""
    if not (root := manifest_at(place)) or root.request.is_known:
        return bool(root and root.is_side)
    is_named_so = root.operation == "merge" and place.name.endswith(HELD_OUT_ENDING)
    training = manifest_at(place.parent / place.name.removesuffix(HELD_OUT_ENDING)) if is_named_so else None
    members = {origin.home or origin.place for origin in root.origins}
    return bool(training and any((origin.home or origin.place) in members for origin in training.origins))


def holds_held_out(place: Location, root: ManifestRoot | None = None) -> bool:
    """Whether it is the held-out side of a merge, or is made from one. Format 2 did not hand that on."""
    if not (root := root or manifest_at(place)) or root.request.is_known:
        return root.is_held_out if root else read_episode_notes(place).is_held_out
    links = ((link.root, link.place) for link in chain(place, root, options_for(place)))
    return any(own and (own.is_held_out or (not isinstance(at, str) and is_held_out_side(at))) for own, at in links)
