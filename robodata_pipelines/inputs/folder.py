"""What convert, inspect and verify do first: find the recordings, read their settings, and plan."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import robodata_pipelines
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.published.manifest import Manifest, dump, load
from robodata_pipelines.recordings.discovery import SETTINGS_FILES, SUFFIX, Listing, discover
from robodata_pipelines.recordings.mapping.kinds import Decisions
from robodata_pipelines.recordings.mapping.plan import Plan, make_plan
from robodata_pipelines.recordings.model import Contents, Rejection
from robodata_pipelines.recordings.settling import Waiting, settle, watch_chunks
from robodata_pipelines.recordings.survey import Survey, survey
from robodata_pipelines.settings import layers as settings_files
from robodata_pipelines.settings.layers import Layer
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location, locate

GivenSettings = DatasetSettings | Mapping[str, Any] | None
_Memo = dict[str, Contents]


def dataset_name(source: Location) -> str:
    return SUFFIX.sub("", source.name) or source.name


def folder_layers(source: Location) -> list[Layer]:
    """The dataset.yaml in a dataset's folder, if it has one."""
    found = [(source / name, content) for name in SETTINGS_FILES if (content := (source / name).read_if_present())]
    if len(found) > 1:
        raise RobodataError(f"{source} has both {' and '.join(SETTINGS_FILES)}. Keep one.")
    return [settings_files.parse(content, str(file)) for file, content in found]


def file_layer(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Layer:
    content = locate(path, options).read_if_present()
    if content is None:
        raise RobodataError(f"The settings file {path} does not exist. Check the path.")
    return settings_files.parse(content, os.fspath(path))


def resolve_settings(source: Location, given: GivenSettings, *above: Layer) -> DatasetSettings:
    """A `DatasetSettings` is taken as complete. A mapping lies over the folder's dataset.yaml."""
    if not isinstance(given, DatasetSettings):
        return settings_files.dataset_settings([*folder_layers(source), settings_files.layer_of(given), *above])
    return settings_files.overridden(given, above)


def find_recordings(source: Location) -> Listing:
    listing = discover(source)
    if listing.is_empty:
        others = [f"{path} ({reason})" for path, reason in listing.refused.items()] or sorted(listing.files)
        raise RobodataError(
            f"{source} holds no recordings (.hdf5, .h5, .zarr, .zarr.zip or a LeRobot v3.0 dataset)"
            + (f", only {some(others, 3)}" if others else "")
            + ". Check the path, and that its disk is mounted."
        )
    if listing.lerobot_roots and len(listing.lerobot_roots) + len(listing.recordings) > 1:
        found = [root or "." for root in listing.lerobot_roots] + [one.path for one in listing.recordings]
        raise RobodataError(f"{source} holds a LeRobot dataset among others ({some(found)}). Give each its own folder.")
    return listing


@dataclass(frozen=True)
class Intake:
    survey: Survey
    waiting: Waiting
    plan: Plan


def survey_with_cache(
    listing: Listing, settings: DatasetSettings, cache: Location | None, fresh: bool = False
) -> Survey:
    """Opens only the files that changed since the survey in the cache."""
    if cache is None:
        return survey(listing, settings)
    file = cache / f"survey-{robodata_pipelines.__version__}.json"
    memo = None if fresh else load(file.read_if_present(), _Memo)
    found = survey(listing, settings, memo)
    if found.memo.keys() != (memo or {}).keys():
        file.write_bytes(dump(found.memo, _Memo))
    note = cache / "incomplete.json"
    before = load(note.read_if_present(), dict[str, float]) or {}
    found, first_seen = watch_chunks(found, before)
    if first_seen != before:
        note.write_bytes(dump(first_seen, dict[str, float]))
    return found


def take_in(
    found: Survey,
    settings: DatasetSettings,
    name: str,
    previous: Manifest | None = None,
    settle_seconds: float = 0,
    decisions: Decisions | None = None,
) -> Intake:
    ready, waiting = settle(found, settle_seconds)
    known = decisions or (previous.decisions if previous else {})
    return Intake(found, waiting, make_plan(ready, settings, name, known, previous.schema if previous else ""))


def reasons(rejected: Sequence[Rejection]) -> str:
    """The first few reasons, each with the episodes that it holds for."""
    grouped = defaultdict(list)
    for rejection in rejected:
        grouped[rejection.reason].append(rejection.source)
    return " ".join(f"{some(sources, 2)}: {reason}." for reason, sources in list(grouped.items())[:3])


def no_rate(source: Location) -> RobodataError:
    return RobodataError(
        f"The frame rate of {source.name} is not stored in its recordings, and is never guessed. Add `fps: 30`, with "
        f"the real rate, to dataset.yaml in its folder or under `datasets.{dataset_name(source)}` in robodata.yaml, "
        "or pass --fps."
    )
