"""From what a merge's settings wish for to its members: finds each place, names it, and opens it."""

import glob
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robodata_pipelines.errors import RobodataError, introduced
from robodata_pipelines.recordings.discovery import natural
from robodata_pipelines.settings.layers import Layer
from robodata_pipelines.settings.merges import MemberSpec, MergeEntry
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.sources.merged import Member, MergeSource
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import current_root, locate


@dataclass(frozen=True)
class Found:
    """A place that is to be a member, and the settings that were written with it."""

    location: Location
    layers: tuple[Layer, ...] = ()
    home: Location | None = None
    """Only for a lab's own dataset: where it is converted to. It is published whole, so it need not settle."""


def find_paths(wish: MemberSpec, options: Mapping[str, Any] | None, base: Path | None) -> list[Found]:
    """A path on a disk may be a glob."""
    place = locate(wish.text, options, base)
    if not isinstance(place, LocalLocation) or place.exists() or not glob.has_magic(wish.text):
        return [Found(place, (wish.layer,))]
    paths = sorted(glob.glob(str(Path(wish.text).expanduser()), root_dir=base), key=natural)
    if not paths:
        raise RobodataError(
            f"{wish.layer.where(())}: nothing matches {place}. Check the path, and that its disk is mounted."
        )
    return [Found(locate(path, None, base), (wish.layer,)) for path in paths]


def by_name(found: Sequence[Found]) -> dict[str, Found]:
    """A place that is listed twice is one member, with both settings. Equal names get their folders' in front."""
    unique: dict[str, Found] = {}
    for one in found:
        before = unique.get(one.location.resolved(), Found(one.location))
        unique[one.location.resolved()] = Found(before.location, before.layers + one.layers, before.home or one.home)
    parts = [(one, str(one.location).split("/")) for one in unique.values()]
    names = [words[-1] for _, words in parts]
    for depth in range(2, 2 + max((len(words) for _, words in parts), default=0)):
        counts = Counter(names)
        names = [
            "_".join(words[-depth:]) if counts[name] > 1 and not one.home else name
            for name, (one, words) in zip(names, parts, strict=True)
        ]
    return dict(zip(names, unique.values(), strict=True))


def open_members(found: Sequence[Found], entry: MergeEntry, name: str, settle_seconds: float = 0) -> MergeSource:
    named, members = by_name(found), []
    if not named:
        raise RobodataError("A merge needs members. List them as arguments, or under `from`.")
    entry.check_names(list(named))
    for own, one in named.items():
        with introduced(f"In the member {own}"):
            settings = entry.for_member(own, current_root(one.location), one.layers)
            members.append(
                Member(own, FolderSource(one.location, settings, 0 if one.home else settle_seconds), one.home)
            )
    return MergeSource(members, name, entry.shared)
