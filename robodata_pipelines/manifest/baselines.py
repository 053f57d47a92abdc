"""What a dataset's observations are usually like. The `Preprocessor`'s file holds that, with the version's id.

Older releases ignore these keys, so they need no new format of that file.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from robodata_pipelines.dataset import outlines
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.preprocessing import PREPROCESSING, Preprocessing, preprocessing_in
from robodata_pipelines.manifest.sharing import find_public_name
from robodata_pipelines.serialization import adapter, load
from robodata_pipelines.storage.location import Location

Range = tuple[list[float | None], list[float | None]]
"""The lowest and the highest value at each place of a feature's last axis. None where no value is finite."""


@dataclass(frozen=True)
class CameraBaseline:
    """One camera in some sampled episodes. Depth has no `outlines`."""

    outlines: str = ""
    """One for each episode, packed."""
    likeness: float = 0
    """How like the other episodes' outlines a frame usually is. It is low for a camera that moves."""

    def __post_init__(self) -> None:
        outlines.unpack(self.outlines)


@dataclass(frozen=True)
class Baseline:
    """Of one member, or of a dataset without members. Cameras that are mostly black, and labels, are left out."""

    ranges: dict[str, Range] = field(default_factory=dict)
    cameras: dict[str, CameraBaseline] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredBaselines:
    """`baselines` are by each member's public name, or under ''. Both fields are empty in an older release's file."""

    version: str = ""
    baselines: dict[str, Baseline] = field(default_factory=dict)

    def of_chains(self, names: Iterable[str]) -> list[Baseline]:
        members = dict.fromkeys(name.partition("/")[0] for name in names)
        own = [self.baselines[member] for member in members if member in self.baselines]
        return own or list(self.baselines.values())


def members_of(entries: Sequence[IndexEntry], names: Collection[str]) -> list[str]:
    """Each episode's member among these public names, or ''. In what is made from a merge, its name begins so."""
    if not any(names):
        return [""] * len(entries)
    members = [entry.member or entry.original.partition("/")[0] for entry in entries]
    public = {member: find_public_name(member, names) or "" for member in set(members)}
    return [public[member] for member in members]


def with_baselines(preprocessing: bytes, version: str, baselines: dict[str, Baseline]) -> bytes:
    added = adapter(StoredBaselines).dump_python(StoredBaselines(version, baselines), mode="json")
    return json.dumps({"version": version} | json.loads(preprocessing) | added, separators=(",", ":")).encode()


def is_up_to_date(file: Location, preprocessing: bytes, version: str) -> bool:
    """The baselines follow from the version, so they need no comparing."""
    stored = load(file.read_if_present(), dict[str, Any]) or {}
    return all(stored.get(key) == value for key, value in (json.loads(preprocessing) | {"version": version}).items())


def read_whole(file: Location) -> tuple[Preprocessing, StoredBaselines] | None:
    """In one read, so that both are of one version. None if there is no such file."""
    if (content := file.read_if_present()) is None:
        return None
    stored = load(content, dict[str, Any]) or {}
    try:
        return preprocessing_in(stored, file), adapter(StoredBaselines).validate_python(stored)
    except ValueError:
        raise RobodataError(f"{file} is damaged. Build that dataset again.") from None


def read_baselines(folder: Location) -> Mapping[str, Baseline]:
    """Empty if the dataset's file is absent or damaged."""
    return (load((folder / PREPROCESSING).read_if_present(), StoredBaselines) or StoredBaselines()).baselines
