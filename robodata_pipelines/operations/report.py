"""How many episodes, frames and seconds a dataset has, by task, by member or by attribute."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from robodata_pipelines.analysis.findings import is_indexed, true_manifest
from robodata_pipelines.dataset.v2 import open_any
from robodata_pipelines.errors import RobodataError, storage_faults, suggest
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import TaskRuns
from robodata_pipelines.manifest.root import V3, DamagedManifestError
from robodata_pipelines.manifest.snapshot import Snapshot, open_ends
from robodata_pipelines.recordings.facts import scalars
from robodata_pipelines.recordings.model import Attributes
from robodata_pipelines.recordings.ordering import natural
from robodata_pipelines.recordings.values import comparable
from robodata_pipelines.sources.lerobot_survey import own_columns, splits_of
from robodata_pipelines.splits import SPLIT
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import Place, current_root, locate

TASK, MEMBER = "task", "member"
_COUNTS = ("episodes", "frames", "seconds")


@dataclass(frozen=True)
class Report:
    """What `report` returns. Each group has its values under their names, and `episodes`, `frames` and `seconds`."""

    path: str
    episodes: int
    frames: int
    seconds: float
    groups: list[dict[str, Any]]
    warnings: list[str] = field(default_factory=list)


class _Episode(NamedTuple):
    """What is counted of an episode, where no index has it."""

    tasks: TaskRuns
    member: str
    attributes: Attributes


@storage_faults()
def report(dataset: Place, by: str | Sequence[str] = (), *, storage_options: Mapping[str, Any] | None = None) -> Report:
    """Counts a dataset from any writer. `by` names `task`, `member` or attributes; by default `task`."""
    location = locate(dataset, storage_options)
    episodes, fps, warnings = _read(current_root(location))
    names = [by] if isinstance(by, str) else list(dict.fromkeys(by)) or [TASK]
    known = {TASK, *(MEMBER for episode in episodes if episode.member)}
    known.update(key.casefold() for episode in episodes for key in episode.attributes)
    for name in (name for name in names if name.casefold() not in known):
        raise RobodataError(f"No episode of {location} has a '{name}' to count by. {suggest(name, sorted(known))}")
    frames = sum(count for episode in episodes for _, count in episode.tasks)
    return Report(str(location), len(episodes), frames, frames / fps, grouped(episodes, fps, names), warnings)


def grouped(episodes: Sequence[_Episode | IndexEntry], fps: float, names: Sequence[str]) -> list[dict[str, Any]]:
    """An episode with several tasks counts for each, with the frames that have that task."""
    shown, counts = dict[tuple[object, ...], list[object]](), defaultdict[object, Counter[str]](Counter)
    for episode in episodes:
        values: dict[str, object] = {key.casefold(): value for key, value in episode.attributes.items()}
        values |= {MEMBER: episode.member} if episode.member else {}
        frames = Counter[tuple[object, ...]]()
        for task, count in episode.tasks:
            row = [task if name.casefold() == TASK else values.get(name.casefold()) for name in names]
            frames[key := tuple(map(_alike, names, row))] += count
            shown.setdefault(key, row)
        for key, count in frames.items():
            counts[key].update(episodes=1, frames=count)
    titles = [f"attribute.{name}" if name in _COUNTS else name for name in names]
    order = sorted(shown, key=lambda key: [(value is None, natural(str(value))) for value in key])
    return [
        dict(zip(titles, shown[key], strict=True)) | counts[key] | {"seconds": counts[key]["frames"] / fps}
        for key in order
    ]


def _alike(name: str, value: object) -> object:
    """Values of an attribute are one group where `where` takes them for equal."""
    return value if value is None or name.casefold() in (TASK, MEMBER) else comparable(value)


def _read(root: Location) -> tuple[Sequence[_Episode | IndexEntry], float, list[str]]:
    with suppress(DamagedManifestError):
        snapshot = Snapshot.open(root)
        if snapshot and snapshot.root.writer == V3 and is_indexed(snapshot):
            return snapshot.entries, float(open_ends(root, snapshot.root).info.fps), []
    dataset = open_any(root, needs_videos=False)
    snapshot, added, splits = true_manifest(dataset), own_columns(dataset).to_pylist(), splits_of(dataset)

    def episodes() -> Iterator[_Episode]:
        for index, numbers in enumerate(dataset.by_episode("task_index")):
            runs = itertools.groupby(numbers.ravel().tolist())
            tasks = tuple((dataset.task_texts.get(number, ""), len([*run])) for number, run in runs)
            entry = snapshot.entries[index] if snapshot else None
            attributes = (entry.attributes if entry else {}) | (scalars(added[index]) if added else {})
            attributes |= {SPLIT: splits[index]} if index in splits else {}
            if index not in dataset.problems:
                yield _Episode(tasks, entry.member if entry else "", attributes)

    warnings = [f"Episode {index} is not counted: {problem}" for index, problem in dataset.problems.items()]
    return list(episodes()), float(dataset.info.fps), warnings
