"""The small file that says what was done to each observation on its way into a dataset. `Preprocessor` reads it.

Users store it with their checkpoints, so a change to a field here, in `Column` or in a step needs a new FORMAT.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.serialization import adapter, load
from robodata_pipelines.storage.location import Location

PREPROCESSING = "meta/robodata_preprocessor.json"
FORMAT = 2


@dataclass(frozen=True)
class Stage:
    """One thing that a build did to the features: it made `columns` from source keys, or applied a `step`."""

    columns: tuple[Column, ...] = ()
    sources: dict[str, tuple[tuple[int, ...], str]] = field(default_factory=dict)
    """The shape and the type of each key that the columns read."""
    joints: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For the keys whose joints were matched by name: those names, in our order."""
    step: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    unknown: str = ""
    """The name of a source that robodata made without noting how."""


Preprocessing = Mapping[str, tuple[Stage, ...]]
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

    stored = tuple(map(portable, columns))
    keys = {source.key for column in stored for source in column.inputs}
    read = [stream for stream in streams if stream.key in keys]
    joints = {stream.key: stream.names for stream in read if stream.is_by_name}
    return Stage(stored, {stream.key: (stream.shape, stream.dtype) for stream in read}, joints)


def followed_by(preprocessing: Preprocessing, stage: Stage) -> Preprocessing:
    return {name: (*stages, stage) for name, stages in (preprocessing or {"": ()}).items()}


def dump_preprocessing(preprocessing: Preprocessing) -> bytes:
    return adapter(_File).dump_json(_File(FORMAT, dict(sorted(preprocessing.items()))))


def read_preprocessing(file: Location) -> Preprocessing:
    """Empty if there is no such file."""
    if (content := file.read_if_present()) is None:
        return {}
    return preprocessing_in(load(content, dict[str, Any]) or {}, file)


def preprocessing_in(stored: dict[str, Any], file: Location) -> Preprocessing:
    if str(stored.get("format", FORMAT)) not in ("1", str(FORMAT)):
        raise RobodataError(f"{file} was written by a newer robodata-pipelines. Upgrade this one.")
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        for stage in (stage for stages in stored["chains"].values() for stage in stages):
            # Format 1 had a field for each of its two steps.
            stage |= {"step": "crop", "parameters": {"cameras": stage["crops"]}} if stage.get("crops") else {}
            stage |= {"step": "conform", "parameters": {"orders": stage["orders"]}} if stage.get("orders") else {}
        if preprocessing := dict(adapter(_File).validate_python(stored).chains):
            return preprocessing
    raise RobodataError(f"{file} is damaged, or is not a dataset's {PREPROCESSING}. Build that dataset again.")
