"""Opens an episode that a build has dropped, from its source and with the settings of the build that read it."""

from dataclasses import replace
from typing import Any

from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.source import SourceContext, State
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.manifest.root import ManifestRoot, PublishedSchema
from robodata_pipelines.review.builds import Build, Builds
from robodata_pipelines.review.review_files import ReviewFile
from robodata_pipelines.review.table import Row
from robodata_pipelines.settings.decisions import Decision, Review
from robodata_pipelines.settings.layers import restored
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.sources.mapped import MappedSource
from robodata_pipelines.storage.places import cache_of
from robodata_pipelines.workers.pools import open_workers
from robodata_pipelines.workers.tasks import Workers

_MOST_OPEN = 8


class NoRecordingError(RobodataError):
    """The source no longer has a dropped episode."""

    def __init__(self, file: ReviewFile) -> None:
        super().__init__(
            f"There is nothing to show: the dataset has dropped this episode, and its recording is not in {file.source}"
            " any more. To get it back, restore the recording, choose Keep and build again."
        )


class DroppedEpisodes:
    """For one thread at a time. It writes nothing."""

    def __init__(self, builds: Builds) -> None:
        self._builds, self._opened = builds, dict[str, tuple[MappedSource, Episode]]()

    def open(self, row: Row) -> Episode:
        file = row.review_file
        if not (self._builds.of(file) and file.source.exists()):
            raise NoRecordingError(file)
        with open_workers(None, None, file.source) as workers:
            opened = self._opened.pop(row.id, None)
            # A new take may have got its name since.
            if not opened or opened[0].reopen() or opened[0].changed([opened[1]], workers):
                opened = _find(row, self._builds.of(file)[0], self._builds.member(file), workers)
        self._opened = dict([*self._opened.items()][-_MOST_OPEN:]) | {row.id: opened}
        return opened[1]


def _find(row: Row, build: Build, member: str, workers: Workers) -> tuple[MappedSource, Episode]:
    file, manifest, cache = row.review_file, build.manifest, Cache(cache_of(build.place), writes=False)
    context = SourceContext(workers, manifest.schema, cache, has_dropped=True)
    if member:
        schema = manifest.schema.members.get(member, PublishedSchema())
        context = replace(context, schema=schema, cache=cache.of_member(member))
    folder = FolderSource(file.source, _settings(manifest, member), operation=manifest.operation)
    if folder.contents.is_empty:
        raise NoRecordingError(file)
    # Before the review is applied.
    listed = [episode for episode in folder.inner.planned(context)[1].episodes if episode.state is State.READY]
    sources = {episode.original or episode.source: episode.source for episode in listed}
    identities = {episode.original or episode.source: episode.identity for episode in listed}
    # Under another name it counts as renamed, unless that is a duplicate which the dataset knows.
    others = {name: identity for name, identity in identities.items() if name not in file.identities}
    name = row.name.removesuffix(" (dropped)")
    candidates = others | ({name: identities[name]} if name in identities else {})
    _, names = next(Review([Decision(name, content=row.identity)]).matches(candidates))
    if len(names) != 1:
        raise NoRecordingError(file)
    return folder.inner, folder.inner.mapped([sources[names[0]]]).episodes[sources[names[0]]]


def _settings(manifest: ManifestRoot, member: str) -> DatasetSettings:
    """As defaults, so that an entry that no longer applies to anything is no error."""
    start = f"{member}/" if member else ""
    settings = restored(_without_functions(manifest.folders.get(member, {}) if member else manifest.settings), None)
    settings._folders = {
        folder.removeprefix(start): restored(_without_functions(values), manifest.inherited)
        for folder, values in manifest.folders.items()
        if folder.startswith(start)
    }
    settings._is_member = bool(member)
    return settings


def _without_functions(values: dict[str, Any]) -> dict[str, Any]:
    """No code runs on a dataset's word. Such a feature is shown as it was recorded."""
    features = dict(values.get("features", {}))
    for name, feature in features.items():
        if feature.get("function"):
            features[name] = {key: feature[key] for key in feature if key not in ("function", "names", "dtype")}
    return values | {"features": features}
