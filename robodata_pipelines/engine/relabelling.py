"""Gives the episodes that stay without their source the labels of the review, from their published rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from robodata_pipelines.dataset.labels import labels_among, without_labels
from robodata_pipelines.engine.changes import EpisodeChange, Kind, Reason
from robodata_pipelines.engine.episodes import Episode, PublishedContent
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.engine.tasks import PartTask
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.integrity import Published
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Failure, Workers, extra_seconds


@dataclass
class Relabelling:
    """All by an episode's published index. No frame is ever cut from one, since this may be its only copy."""

    listed: SourceEpisodes
    published: Published | None
    retained: Mapping[int, EpisodeRecord | None]
    records: dict[int, EpisodeRecord] = field(default_factory=dict)
    own_columns: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    _unmade: dict[int, Episode] = field(default_factory=dict)

    def plan(self, changes: Iterable[EpisodeChange]) -> None:
        if not (published := self.published):
            return
        features, fps = self.listed.info.features, float(self.listed.info.fps)
        has_other_columns = labels_among(published.features).keys() != labels_among(features).keys()
        for change in changes:
            if not (kept := change.kept) or change.kind is Kind.REMOVE or (index := change.old_index) in self.records:
                continue
            labels = change.decision.labels.over(kept.labels) if change.decision else kept.labels
            labels = replace(labels, ranges=kept.labels.ranges)
            if labels == kept.labels and not has_other_columns:
                continue
            record = self.retained.get(index) or published.snapshot.record(index)
            lineage = replace(record.lineage, identity=record.identity, timeline=record.timeline(fps), labels=labels)
            record = replace(record, tasks=kept.tasks, attributes=kept.attributes, lineage=lineage)
            if has_other_columns or replace(labels, rating=kept.labels.rating) != kept.labels:
                self._unmade[index] = episode = self.listed.relabel(self._opened(record, published))
                self.own_columns[index] = episode.own_columns
                table = replace(record.parts[TABLE], id="", recipe=episode.recipes[TABLE], summary=None)
                own = (
                    fingerprint(record.own_columns, episode.own_columns) if episode.own_columns else record.own_columns
                )
                record = replace(record.with_part(TABLE, table), own_columns=own)
                change.classify(Reason.SETTINGS if labels == kept.labels else Reason.LABELS)
            self.records[index] = record

    def _opened(self, record: EpisodeRecord, published: Published) -> Episode:
        table = record.parts[TABLE]
        return Episode(
            source=record.source,
            recording=record.recording,
            signature="",
            length=record.length,
            tasks=record.tasks,
            attributes=record.attributes,
            content=PublishedContent(published.folder / table.file, table.start, record.length, {}),
            features=without_labels(self.listed.info.features) | labels_among(published.features),
            recipes={TABLE: table.recipe},
            encodings={},
            lineage=record.lineage,
            seconds=extra_seconds(table.size, published.folder),
        )

    def make(self, folder: Location, workers: Workers) -> None:
        tasks = {index: PartTask(episode, [TABLE], folder, 1) for index, episode in self._unmade.items()}
        for (index, task), made in zip(tasks.items(), workers.map(list(tasks.values())), strict=True):
            if isinstance(made, Failure):
                raise RobodataError(f"{task.subject} cannot be given its labels: {made.reason}. Nothing was changed.")
            old = self.records[index].parts[TABLE]
            table = replace(made.parts[TABLE], digest=old.digest, pictures=old.pictures)
            self.records[index] = self.records[index].with_part(TABLE, table)
