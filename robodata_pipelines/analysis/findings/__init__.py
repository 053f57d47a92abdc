"""Looks for data that loads but would spoil training. Each finder is a function in the table below."""

from robodata_pipelines.analysis.findings import among_episodes, whole_dataset
from robodata_pipelines.analysis.findings.evidence import FindingInputs
from robodata_pipelines.analysis.findings.examining import examined
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.remarks import Remark
from robodata_pipelines.workers.tasks import Workers

FINDERS = (
    among_episodes.oddities,
    among_episodes.duplicates,
    whole_dataset.constant_dimensions,
    among_episodes.dead_cameras,
    among_episodes.unfollowed_actions,
    among_episodes.outlying_lengths,
    among_episodes.outlying_motions,
)


def find(evidence: FindingInputs) -> list[Remark]:
    """It reads no file."""
    return [finding for finder in FINDERS for finding in finder(evidence)]


def find_in_dataset(dataset: Dataset, workers: Workers | None = None) -> list[Remark]:
    return find(examined(dataset, workers or Workers()))
