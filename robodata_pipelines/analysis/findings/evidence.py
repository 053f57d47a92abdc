"""What a finder is given."""

from dataclasses import dataclass

from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.published.records import EpisodeRecord, Manifest
from robodata_pipelines.remarks import Level, Remark


@dataclass(frozen=True)
class Evidence:
    """A finished dataset, with its manifest if robodata made it."""

    dataset: Dataset
    manifest: Manifest | None

    @property
    def records(self) -> list[EpisodeRecord]:
        return self.manifest.episodes if self.manifest else []

    def name(self, index: int) -> str:
        """In the words that `exclude` takes. Its index would mislead: there, a number means a recording's own."""
        return self.records[index].source if index < len(self.records) else f"episode {index}"

    def finding(self, kind: str, text: str, index: int | None = None, feature: str = "", detail: str = "") -> Remark:
        """About the episode with this index, or about the whole dataset."""
        names = () if index is None else (self.name(index),)
        return Remark(Level.FINDING, kind, text, names, (feature,) if feature else (), detail)
