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

    def finding(self, kind: str, text: str, index: int | None = None, feature: str = "", detail: str = "") -> Remark:
        """About the episode with this index, named by its source first; or about the whole dataset."""
        names = [] if index is None else [one.source for one in self.records[index : index + 1]] + [f"episode {index}"]
        detail = ", ".join(filter(None, (*names[1:], detail)))
        return Remark(Level.FINDING, kind, text, tuple(names[:1]), (feature,) if feature else (), detail)
