"""All that a version is made of, before any of it is written."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.engine.offer import Offer
from robodata_pipelines.engine.packing import TaskRuns, bundle_copies
from robodata_pipelines.engine.part_cache import PartCache, path_of
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.preparation import dump_chains
from robodata_pipelines.manifest.records import EpisodeRecord, Manifest, Origin
from robodata_pipelines.release import __version__
from robodata_pipelines.settings.functions import digests_of
from robodata_pipelines.settings.options import DatasetSettings


class Blueprint:
    """The records in their final order, with what follows from them: task numbers, copied files and the version."""

    def __init__(self, offer: Offer, records: list[EpisodeRecord], cache: PartCache) -> None:
        self.offer, self.info, self.records, extras = offer, offer.info, records, offer.extras
        self.frames = sum(record.length for record in records)
        self.tasks, self.task_runs = number_tasks(records, offer.tasks)
        self.declared = self.info.to_json(len(records), self.frames, len(self.tasks))
        indices = [None if record.missing else extras.indices.get(record.recording) for record in records]
        if extras.splits and indices == list(extras.indices.values()):
            self.declared["splits"] = extras.splits
        self.episode_columns = extras.episode_columns and extras.episode_columns.take(pa.array(indices, pa.int64()))
        self.files = {path: cache.locate(path_of(file)) for path, file in extras.files.items()}
        """The side files that are copied, by their paths: where each lies now, and its checksum."""
        self.copied = [one for camera in self.info.videos for one in bundle_copies(camera, records, self.info, cache)]

    @cached_property
    def version(self) -> str:
        """Dagster's history holds it, so the same content must give the same version in every release."""
        parts = [{name: part.id for name, part in record.parts.items()} for record in self.records]
        files = {path: checksum for path, (_, checksum) in self.files.items()}
        files |= {bundle.path: bundle.origins[0][1] for bundle in self.copied}
        columns = self.episode_columns.to_pydict() if self.episode_columns else None
        notes = self.offer.extras.json_files
        return fingerprint(self.declared, parts, self.tasks, self.task_runs, files, columns, notes)[:16]

    @cached_property
    def preparation(self) -> bytes:
        return dump_chains(self.offer.chains)

    def is_content_of(self, manifest: Manifest) -> bool:
        origins = [[(one.source, one.missing) for one in records] for records in (manifest.episodes, self.records)]
        # Statistics that were asked for with other options stand until the settings change.
        same_stats = self.offer.settings.stats.method in (manifest.stats_options, manifest.made_with.stats.method)
        same_stats &= manifest.relative_actions == self.offer.relative_actions
        return manifest.version == self.version and origins[0] == origins[1] and same_stats

    def manifest(self, operation: str, origins: list[Origin]) -> Manifest:
        """Still without the places of the parts, and without the files."""
        offer, settings = self.offer, self.offer.settings
        return Manifest(
            tool=__version__,
            operation=operation,
            version=self.version,
            origins=origins,
            settings=_stored(settings),
            inherited=sorted(settings._inherited),
            folders={folder: _stored(own) for folder, own in settings._folders.items()},
            stats_options=settings.stats.method,
            relative_actions=offer.relative_actions,
            relative_from=offer.relative_from,
            features=features_key(self.info),
            schema=offer.schema,
            decisions=offer.decisions,
            default_quality=offer.default_quality,
            labels=list(offer.labels),
            sources=offer.sources,
            functions=digests_of(settings),
            reviewed=offer.reviewed,
            left_out=sorted(offer.left_out),
            episodes=self.records,
            files={},
        )


def _stored(settings: DatasetSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude_unset=True, by_alias=True)


def features_key(info: Info) -> str:
    return fingerprint({name: (feature.dtype, feature.shape) for name, feature in info.features.items()}, info.fps)


def number_tasks(records: Sequence[EpisodeRecord], given: Sequence[str]) -> tuple[list[str], list[TaskRuns]]:
    """Those that are given, then the others by first appearance, so that an append renumbers none."""
    numbers = {text: number for number, text in enumerate(dict.fromkeys(given))}
    runs = [[(numbers.setdefault(text, len(numbers)), count) for text, count in record.tasks] for record in records]
    return list(numbers), runs
