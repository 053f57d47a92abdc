"""The partitions, and the jobs that build them."""

from collections.abc import Mapping
from dataclasses import dataclass

import dagster as dg

from robodata_pipelines.lab.assets import ASSETS, CROPPED, EXPORTED, LEROBOT, MERGED

datasets, merges = (dg.DynamicPartitionsDefinition(name=name) for name in ("datasets", "merges"))
PARTITION_TAG = "dagster/partition"


@dataclass(frozen=True)
class Pipeline:
    """A job, with the partitions that it takes, its assets in order, and the names of each asset's checks."""

    job: str
    partitions: dg.DynamicPartitionsDefinition
    assets: tuple[str, ...]
    checks: Mapping[str, tuple[str, ...]]

    @property
    def name(self) -> str:
        """Of its partitions."""
        return self.partitions.name or ""

    def has(self, run: dg.DagsterRun) -> bool:
        """Also a run that was launched from the asset graph, whose job has another name."""
        keys = (*(run.asset_selection or ()), *(check.asset_key for check in run.asset_check_selection or ()))
        is_selected = any(key.to_user_string() in self.assets for key in keys)
        return PARTITION_TAG in run.tags and (run.job_name == self.job or is_selected)


DATASETS = Pipeline(
    "build_dataset",
    datasets,
    ASSETS,
    {LEROBOT: ("episodes_complete", "loads_in_lerobot", "data_quality"), CROPPED: ("loads_in_lerobot",)},
)
MERGES = Pipeline("build_merge", merges, (MERGED, EXPORTED), {MERGED: ("episodes_complete", "loads_in_lerobot")})
PIPELINES = (DATASETS, MERGES)
