"""What a build of a dataset would be given now, for `verify --source`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.engine.source import Source, SourceContext, SourceEpisodes
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.remarks import reasons
from robodata_pipelines.settings.files import resolve_settings
from robodata_pipelines.settings.layers import Layer, arguments, overridden, restored
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.sources.lerobot import DatasetSource
from robodata_pipelines.sources.merged import Member, MergeSource
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import locate
from robodata_pipelines.workers.tasks import Workers


@dataclass
class SourceReplay:
    """For the dataset at `location`. `layers` are those of `--config`."""

    dataset: Dataset
    manifest: ManifestRoot | None
    location: Location
    layers: list[Layer]
    storage_options: Mapping[str, Any] | None
    computed: set[str] = field(default_factory=set)
    """The features whose `function` only the manifest names. It is not run, so they cannot be compared."""

    def list_episodes(self, sources: Sequence[Location], workers: Workers) -> SourceEpisodes:
        """The source applies the same steps as for the build."""
        manifest = self.manifest
        operation = manifest.operation if manifest else "convert"
        source: Source
        if manifest and operation == "merge":
            source = self._members(manifest, sources)
        elif len(sources) > 1:
            raise RobodataError("This dataset is no merge, so it has just one source. Give --source once.")
        elif manifest and operation == "crop":
            source = FolderSource(sources[0], manifest.made_with, operation=operation).found
            if not isinstance(source, DatasetSource):
                raise RobodataError(
                    "This dataset is a crop. Give the LeRobot dataset that it was cut from as the source."
                )
        else:
            stored = self._stored(manifest, "") if manifest and not self.layers else None
            settings = self._at_the_rate(stored or resolve_settings(sources[0], None, *self.layers))
            source = FolderSource(sources[0], settings, operation=operation)
        listed = source.list_episodes(SourceContext.of(manifest, workers))
        if not listed.ready:
            raise RobodataError(f"{some(sources)} has no usable episode to compare with. {reasons(listed.remarks)}")
        return listed

    def _members(self, manifest: ManifestRoot, sources: Sequence[Location]) -> MergeSource:
        """Those that are not given are looked for where they were."""
        places = {o.member: locate(self.location.follow(o.place), self.storage_options) for o in manifest.origins}
        recorded = dict(places)
        for source in sources:
            matching = [name for name, place in recorded.items() if place.resolved() == source.resolved()]
            matching = matching or [name for name, place in recorded.items() if place.name == source.name]
            inside = {
                name: source / place.name
                for name, place in recorded.items()
                if not matching and (source / place.name).exists()
            }
            if len(matching) != 1 and not inside:
                raise RobodataError(f"{source} is none of this merge's members, which are {some(recorded.values())}.")
            places |= inside or {matching[0]: source}
        members = []
        for name, place in places.items():
            settings = self._at_the_rate(self._stored(manifest, name))
            settings._is_member = True
            members.append(Member(name, FolderSource(place, settings)))
        return MergeSource(members, self.location.name, DatasetSettings())

    def _stored(self, manifest: ManifestRoot, folder: str) -> DatasetSettings:
        """As defaults, so that an entry that no longer applies to anything is no error."""
        start = f"{folder}/" if folder else ""
        settings = restored(self._trusted(manifest.folders.get(folder, {}) if folder else manifest.settings), None)
        below = {
            name.removeprefix(start): values_below
            for name, values_below in manifest.folders.items()
            if name.startswith(start)
        }
        settings._folders = {
            name: restored(self._trusted(values_below), manifest.inherited) for name, values_below in below.items()
        }
        return settings

    def _trusted(self, values: dict[str, Any]) -> dict[str, Any]:
        """A manifest lies inside a dataset, so a `function` in it runs only if `--config` names the same."""
        features, given = dict(values.get("features", {})), json.dumps([layer.values for layer in self.layers])
        for name, feature in features.items():
            if feature.get("function") and f'"function": {json.dumps(feature["function"])}' not in given:
                self.computed.add(name)
                features[name] = {
                    key: value for key, value in feature.items() if key not in ("function", "names", "dtype")
                }
        return values | {"features": features}

    def _at_the_rate(self, settings: DatasetSettings) -> DatasetSettings:
        result = overridden(settings, [arguments(fps=self.dataset.info.fps * settings.every_nth)])
        result._folders = settings._folders
        return result
