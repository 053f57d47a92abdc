"""Opens an episode as its source has it, before any review or trim, with the settings of the build that read it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from robodata_pipelines.dataset.labels import SUBTASK_TEXTS
from robodata_pipelines.dataset.reader import texts_by_index
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.source import ListedEpisode, SourceContext, State
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.manifest.records import TaskRuns, Timeline
from robodata_pipelines.manifest.root import ManifestRoot, PublishedSchema
from robodata_pipelines.pixels import Array
from robodata_pipelines.review.builds import Builds
from robodata_pipelines.review.review_files import ReviewFile
from robodata_pipelines.review.table import Row
from robodata_pipelines.settings.decisions import Decision, Review
from robodata_pipelines.settings.labels import Subtask, uncut_name
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.content import MappedContent, open_recording
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.sources.lerobot import DatasetSource
from robodata_pipelines.sources.lerobot_content import DatasetContent
from robodata_pipelines.sources.mapped import MappedSource
from robodata_pipelines.steps.subtasks import in_columns, in_lists
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import cache_of
from robodata_pipelines.workers.pools import open_workers
from robodata_pipelines.workers.tasks import Workers, close_cached_handles


class NoRecordingError(RobodataError):
    """The source no longer has an episode."""

    def __init__(self, file: ReviewFile) -> None:
        super().__init__(
            f"There is nothing to show: the dataset has dropped this episode, and its recording is not in {file.source}"
            " any more. To get it back, restore the recording, choose Keep and build again."
        )


@dataclass(frozen=True)
class _ListedSource:
    """`episodes` are all that can be read, dropped or not, by the names that the page has for them."""

    source: MappedSource
    episodes: dict[str, ListedEpisode]
    tasks: dict[str, str]
    """Before any review, by identity."""
    subtask_texts: dict[int, str]

    def open(self, row: Row) -> Episode | None:
        name, known = row.name.removesuffix(" (dropped)"), row.review_file.identities
        # Under another name it counts as renamed, unless that is a duplicate which the dataset knows.
        identities = {
            key: episode.identity for key, episode in self.episodes.items() if key == name or key not in known
        }
        _, names = next(Review([Decision(name, content=row.identity)]).matches(identities))
        return self.source.as_recorded(self.episodes[names[0]].source) if len(names) == 1 else None


class RecordedEpisodes:
    """For one thread at a time. It writes nothing."""

    def __init__(self, builds: Builds) -> None:
        self._builds, self._last = builds, dict[str, Episode]()
        self._listed: dict[ReviewFile, _ListedSource] = {}

    def open(self, row: Row) -> Episode:
        file = row.review_file
        if not file.source.exists() or (self._builds.all and not self._builds.of(file)):
            raise NoRecordingError(file)
        with open_workers(None, None, file.source) as workers:
            listed = self._listed.pop(file, None)
            episode = self._from(listed, row, workers) if listed else None
            if not (listed and episode):
                listed, self._last = _list(file, self._builds, workers), {}
                episode = listed.open(row)
        self._listed[file] = listed
        if not episode:
            raise NoRecordingError(file)
        self._last = {row.id: episode}
        return episode

    def subtasks(self, row: Row) -> list[Subtask]:
        """Those that its source has."""
        try:
            episode = self.open(row)
            assert isinstance(episode.content, MappedContent)
            texts, fps = self._listed[row.review_file].subtask_texts, float(episode.content.fps)
            runs, timeline = in_columns(episode, texts, fps) or in_lists(episode), episode.lineage.timeline
        finally:
            close_cached_handles()
        assert timeline
        return as_subtasks(runs, timeline)

    def task(self, row: Row) -> str:
        """As its source has it, or else as the dataset does."""
        with suppress(NoRecordingError):
            if row.review_file not in self._listed:
                self.open(row)
        listed = self._listed.get(row.review_file)
        return listed.tasks.get(row.identity, row.task) if listed else row.task

    def _from(self, listed: _ListedSource, row: Row, workers: Workers) -> Episode | None:
        """None also if the recording has changed since the listing, since a new take may have its name."""
        with suppress(RobodataError, OSError):
            episode = self._last.get(row.id) or listed.open(row)
            if episode and not (listed.source.reopen() or listed.source.changed([episode], workers)):
                return episode
        return None


def as_subtasks(runs: TaskRuns, timeline: Timeline) -> list[Subtask]:
    starts = zip(accumulate((count for _, count in runs), initial=0), runs, strict=False)
    return [Subtask(time_of(timeline, frame), text) for frame, (text, _) in starts if text or frame]


def time_of(timeline: Timeline, frame: int) -> float:
    """Rounded down to a millisecond, as the page saves it."""
    return math.floor((timeline.start + frame * timeline.step) * 1000 + 1e-3) / 1000


def pictures_of(episode: Episode, camera: str, frames: range) -> Iterator[Array]:
    """Without reading those before them."""
    content = episode.content
    assert isinstance(content, MappedContent)
    if isinstance(content, DatasetContent):
        reading = content.planned.reading(content.reader)
    else:
        reading = content.planned.reading(open_recording(content.folder, content.session, episode.recording))
    column = next(column for column in content.planned.columns if column.name == camera)
    return (picture.copy() for picture in reading.pictures(column, frames))


def _list(file: ReviewFile, builds: Builds, workers: Workers) -> _ListedSource:
    """No build has read another writer's dataset that is reviewed itself."""
    build = next(iter(builds.of(file)), None)
    manifest, member = (build.manifest, builds.member(file)) if build else (None, "")
    context = SourceContext.of(manifest, workers, Cache(cache_of(build.place if build else file.source), writes=False))
    schema, cache, earlier = context.schema, context.cache, context.earlier
    if member:
        schema = schema.members.get(member, PublishedSchema())
        cache, earlier = cache.of_member(member), earlier.of_member(member)
    folder = FolderSource(
        file.source, _settings(manifest, member), operation=manifest.operation if manifest else "convert"
    )
    if folder.contents.is_empty:
        raise NoRecordingError(file)
    context = replace(context, schema=schema, cache=cache, earlier=earlier)
    reviewed, unreviewed = folder.inner.planned(context)
    ready = {episode.source: episode for episode in unreviewed.episodes if episode.state is State.READY}
    usable = (episode for episode in reviewed.episodes if folder.inner.uncut_source(episode.source) in ready)
    episodes = {uncut_name(episode.original or episode.source): episode for episode in usable}
    tasks = {each.identity: ready[folder.inner.uncut_source(each.source)].tasks[0][0] for each in episodes.values()}
    texts = subtask_texts_in(folder.inner.dataset.root) if isinstance(folder.inner, DatasetSource) else {}
    return _ListedSource(folder.inner, episodes, tasks, texts)


def subtask_texts_in(dataset: Location) -> dict[int, str]:
    file = dataset / SUBTASK_TEXTS
    return (texts_by_index(read_table(file), "subtask") if file.exists() else None) or {}


def _settings(manifest: ManifestRoot | None, member: str) -> DatasetSettings:
    settings = manifest.settings_of(member, _without_functions) if manifest else DatasetSettings()
    # A member's episodes always get their identities.
    settings._is_member = True
    return settings


def _without_functions(values: dict[str, Any]) -> dict[str, Any]:
    """No code runs on a dataset's word. Such a feature is shown as it was recorded."""
    features = dict(values.get("features", {}))
    for name, feature in features.items():
        if feature.get("function"):
            features[name] = {key: feature[key] for key in feature if key not in ("function", "names", "dtype")}
    return values | {"features": features}
