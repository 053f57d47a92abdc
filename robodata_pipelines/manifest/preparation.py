"""The small file that says what was done to each observation on its way into a dataset. `Preprocessor` reads it.

Users store it with their checkpoints, so a change to a field here or in `Column` needs a new FORMAT.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.manifest.records import dump, load
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.storage.location import Location

PREPARATION = "meta/robodata_preprocessor.json"
FORMAT = 1


@dataclass(frozen=True)
class Stage:
    """One build's work on the features: making them from source keys, cropping cameras, or reordering joints."""

    columns: tuple[Column, ...] = ()
    sources: dict[str, tuple[tuple[int, ...], str]] = field(default_factory=dict)
    """The shape and the type of each key that the columns read."""
    joints: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For the keys whose joints were matched by name: those names, in our order."""
    crops: dict[str, dict[str, Any]] = field(default_factory=dict)
    orders: dict[str, list[int]] = field(default_factory=dict)
    unknown: str = ""
    """The name of a source that robodata made without noting how."""


Chains = Mapping[str, tuple[Stage, ...]]
"""The stages in order, for each member of a merge and each subfolder with settings of its own. Otherwise under ''."""


@dataclass(frozen=True)
class _File:
    """As it is stored."""

    format: int
    chains: dict[str, tuple[Stage, ...]]


def mapping_stage(columns: Iterable[Column], streams: Iterable[Stream]) -> Stage:
    def portable(column: Column) -> Column:
        """Of a function it keeps the name, and no path of this machine."""
        if not (column.change and column.change.function):
            return column
        return replace(column, change=replace(column.change, function=replace(column.change.function, folders=())))

    own = tuple(map(portable, columns))
    keys = {source.key for column in own for source in column.inputs}
    read = [stream for stream in streams if stream.key in keys]
    return Stage(
        own, {one.key: (one.shape, one.dtype) for one in read}, {one.key: one.names for one in read if one.is_by_name}
    )


def followed_by(chains: Chains, stage: Stage) -> Chains:
    return {name: (*stages, stage) for name, stages in (chains or {"": ()}).items()}


def dump_chains(chains: Chains) -> bytes:
    return dump(_File(FORMAT, dict(sorted(chains.items()))))


def read_chains(file: Location) -> Chains:
    """Empty if there is no such file."""
    if (content := file.read_if_present()) is None:
        return {}
    if str((load(content, dict[str, Any]) or {}).get("format", FORMAT)) != str(FORMAT):
        raise RobodataError(f"{file} was written by a newer robodata-pipelines. Upgrade this one.")
    if not ((stored := load(content, _File)) and stored.chains):
        raise RobodataError(f"{file} is damaged, or is not a dataset's {PREPARATION}. Build that dataset again.")
    return stored.chains
