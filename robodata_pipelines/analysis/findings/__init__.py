"""Looks for data that loads but would spoil training. Each finder is a function in the table below."""

from robodata_pipelines.analysis.findings import among_episodes, whole_dataset
from robodata_pipelines.analysis.findings.inputs import FindingInputs as FindingInputs
from robodata_pipelines.analysis.findings.summaries import examined
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.manifest.integrity import examine
from robodata_pipelines.manifest.root import FORMAT
from robodata_pipelines.manifest.snapshot import Snapshot, open_ends
from robodata_pipelines.remarks import Remark
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers

FINDERS = (
    among_episodes.anomalies,
    among_episodes.duplicates,
    whole_dataset.constant_dimensions,
    among_episodes.dead_cameras,
    among_episodes.unfollowed_actions,
    among_episodes.outlying_lengths,
    among_episodes.outlying_motions,
)


def find(inputs: FindingInputs) -> list[Remark]:
    """It reads no file."""
    return [finding for finder in FINDERS for finding in finder(inputs)]


def find_in_dataset(dataset: Dataset, workers: Workers | None = None) -> list[Remark]:
    return find(examined(dataset, workers or Workers()))


def find_in_output(folder: Location) -> list[Remark]:
    """From the index alone, unless another tool has changed the dataset or it is of an older format."""
    snapshot = Snapshot.open(folder)
    if not snapshot or snapshot.root.format < FORMAT or examine(snapshot).edited:
        return find_in_dataset(Dataset(folder))
    ends = open_ends(folder, snapshot.root)
    return find(FindingInputs.of(ends.info, ends.stored_stats or {}, snapshot.entries, snapshot.root.schema.labels))
