"""What a finder is given."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from robodata_pipelines.dataset.metadata import Info, Stats
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.remarks import Level, Remark, Spot


class ExaminedEpisode(NamedTuple):
    """An episode's number in the dataset, and what the manifest's index holds of it."""

    number: int
    entry: IndexEntry

    @property
    def length(self) -> int:
        return self.entry.length

    def finding(
        self,
        kind: str,
        text: str,
        feature: str = "",
        detail: str = "",
        frame: int | None = None,
        dimension: int | None = None,
    ) -> Remark:
        features, spot = (feature,) if feature else (), Spot(self.number, frame, dimension)
        return Remark(Level.FINDING, kind, text, (self.entry.name,), features, detail, spot=spot)


@dataclass(frozen=True)
class FindingInputs:
    """A finished dataset in short. `labels` are the pictures whose values are classes."""

    info: Info
    stats: Stats
    episodes: Sequence[ExaminedEpisode]
    labels: Collection[str] = ()

    @classmethod
    def of(cls, info: Info, stats: Stats, entries: Iterable[IndexEntry], labels: Collection[str]) -> Self:
        return cls(info, stats, list(map(ExaminedEpisode._make, enumerate(entries))), labels)
