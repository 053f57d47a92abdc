"""What a finder is given."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from robodata_pipelines.dataset.metadata import Info, Stats
from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord
from robodata_pipelines.manifest.traits import EpisodeSummary
from robodata_pipelines.remarks import Level, Remark, Spot


@dataclass(frozen=True, slots=True)
class Examined:
    """One episode. `source` is in the words that `exclude` takes, and `pictures` are known only if robodata made it."""

    index: int
    source: str
    length: int
    task: str
    traits: EpisodeSummary
    pictures: Mapping[str, PictureSummary] = field(default_factory=dict)

    @classmethod
    def of(cls, index: int, record: EpisodeRecord) -> Self:
        pictures = {key or name: one for name, part in record.parts.items() for key, one in part.pictures.items()}
        traits = record.parts[TABLE].traits
        assert traits
        return cls(index, record.original or record.source, record.length, record.tasks[0][0], traits, pictures)

    def finding(
        self,
        kind: str,
        text: str,
        feature: str = "",
        detail: str = "",
        frame: int | None = None,
        dimension: int | None = None,
    ) -> Remark:
        features, spot = (feature,) if feature else (), Spot(self.index, frame, dimension)
        return Remark(Level.FINDING, kind, text, (self.source,), features, detail, spot=spot)


@dataclass(frozen=True)
class FindingInputs:
    """A finished dataset in short. `labels` are the pictures whose values are classes."""

    info: Info
    stats: Stats
    episodes: Sequence[Examined]
    labels: Collection[str] = ()

    @classmethod
    def of(cls, info: Info, stats: Stats, records: Sequence[EpisodeRecord], labels: Collection[str]) -> Self:
        return cls(info, stats, [Examined.of(*pair) for pair in enumerate(records)], labels)
