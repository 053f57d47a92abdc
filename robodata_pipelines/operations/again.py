"""What a build of a dataset would be given now, for `verify --source`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.engine.offer import Offer, Precedent
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.manifest.records import Manifest
from robodata_pipelines.remarks import reasons
from robodata_pipelines.settings.files import resolve_settings
from robodata_pipelines.settings.layers import Layer, arguments, overridden, restored
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.folder import FolderInput
from robodata_pipelines.sources.lerobot import DatasetInput
from robodata_pipelines.sources.merged import Member, MergeInput
from robodata_pipelines.steps.crop import Crop
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import locate
from robodata_pipelines.workers.tasks import Workers


@dataclass
class Again:
    """For the dataset at `location`. `layers` are those of `--config`."""

    dataset: Dataset
    manifest: Manifest | None
    location: Location
    layers: list[Layer]
    storage_options: Mapping[str, Any] | None
    computed: set[str] = field(default_factory=set)
    """The features whose `function` only the manifest names. It is not run, so they cannot be compared."""

    def offer(self, sources: Sequence[Location], workers: Workers) -> Offer:
        manifest = self.manifest
        if manifest and manifest.operation == "merge":
            offer = self._members(manifest, sources).offer(Precedent.of(manifest), workers)
        elif len(sources) > 1:
            raise RobodataError("This dataset is no merge, so it has just one source. Give --source once.")
        elif manifest and manifest.operation == "crop":
            found = FolderInput(sources[0], DatasetSettings()).found
            if not isinstance(found, DatasetInput):
                raise RobodataError(
                    "This dataset is a crop. Give the LeRobot dataset that it was cut from as the source."
                )
            crop = Crop.checked(manifest.made_with, found.dataset, found.pictures, found.labels)
            return crop(found.offer(Precedent(), workers))
        else:
            is_own = manifest and not self.layers
            settings = (
                self._stored(manifest, "") if manifest and is_own else resolve_settings(sources[0], None, *self.layers)
            )
            offer = FolderInput(sources[0], self._at_the_rate(settings)).offer(Precedent.of(manifest), workers)
        if not offer.episodes:
            raise RobodataError(f"{some(sources)} has no usable episode to compare with. {reasons(offer.remarks)}")
        return offer

    def _members(self, manifest: Manifest, sources: Sequence[Location]) -> MergeInput:
        """Those that are not given are looked for where they were."""
        places = {one.member: locate(self.location.follow(one.place), self.storage_options) for one in manifest.origins}
        recorded = dict(places)
        for source in sources:
            own = [name for name, place in recorded.items() if place.resolved() == source.resolved()]
            own = own or [name for name, place in recorded.items() if place.name == source.name]
            inside = {
                name: source / one.name for name, one in recorded.items() if not own and (source / one.name).exists()
            }
            if len(own) != 1 and not inside:
                raise RobodataError(f"{source} is none of this merge's members, which are {some(recorded.values())}.")
            places |= inside or {own[0]: source}
        members = []
        for name, place in places.items():
            settings = self._at_the_rate(self._stored(manifest, name))
            settings._is_member = True
            members.append(Member(name, FolderInput(place, settings)))
        return MergeInput(members, self.location.name, DatasetSettings())

    def _stored(self, manifest: Manifest, folder: str) -> DatasetSettings:
        """As defaults, so that an entry that no longer applies to anything is no error."""
        start = f"{folder}/" if folder else ""
        settings = restored(self._trusted(manifest.folders.get(folder, {}) if folder else manifest.settings), None)
        below = {name.removeprefix(start): one for name, one in manifest.folders.items() if name.startswith(start)}
        settings._folders = {name: restored(self._trusted(one), manifest.inherited) for name, one in below.items()}
        return settings

    def _trusted(self, values: dict[str, Any]) -> dict[str, Any]:
        """A manifest lies inside a dataset, so a `function` in it runs only if `--config` names the same."""
        features, given = dict(values.get("features", {})), json.dumps([layer.values for layer in self.layers])
        for name, feature in features.items():
            if feature.get("function") and f'"function": {json.dumps(feature["function"])}' not in given:
                self.computed.add(name)
                features[name] = {key: one for key, one in feature.items() if key not in ("function", "names", "dtype")}
        return values | {"features": features}

    def _at_the_rate(self, settings: DatasetSettings) -> DatasetSettings:
        result = overridden(settings, [arguments(fps=self.dataset.info.fps * settings.every_nth)])
        result._folders = settings._folders
        return result
