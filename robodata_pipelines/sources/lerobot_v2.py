"""What a LeRobot v2 dataset needs beyond a v3.0 usual, as a source."""

from collections.abc import Mapping

from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.v2 import EPISODE_LINES, EPISODE_STATS, TASK_LINES, V2Dataset, VideoScan
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.integrity import is_trainers_file
from robodata_pipelines.manifest.root import CARD
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.workers.tasks import Failure, Workers

_OPENPI = {"state": "observation.state", "actions": "action"}


def examine_videos(dataset: V2Dataset, signatures: Mapping[str, str], cache: Cache, workers: Workers) -> None:
    """Opens only those that the cache does not know."""
    tasks = {fingerprint(task.path, signatures[task.path], task.fps): task for task in dataset.scan_tasks()}
    scans, unread = (
        cache.run("video-scans", VideoScan, tasks, workers.map),
        VideoScan(problem="crashes or hangs its reader"),
    )
    dataset.examine({tasks[key].path: unread if isinstance(scan, Failure) else scan for key, scan in scans.items()})


def own_files(dataset: V2Dataset) -> set[str]:
    """Those that are no side files, since they hold its episodes or describe its layout."""
    held = (
        path
        for episode in dataset.episodes
        for path in (episode.data_file, *(span.file for span in episode.videos.values()))
    )
    return {EPISODE_LINES, EPISODE_STATS, TASK_LINES, CARD, *held, *filter(is_trainers_file, dataset.files)}


def has_true_splits(dataset: V2Dataset) -> bool:
    splits = dataset.declared.get("splits")
    ends = {str(split).rpartition(":")[2] for split in splits.values()} if isinstance(splits, dict) else set()
    return all(end.isdecimal() for end in ends) and max(map(int, ends), default=0) == len(dataset.episodes)


def unknown_names(info: Info, settings: DatasetSettings) -> list[Remark]:
    """Datasets that were made for openpi have names of their own."""
    better = {name: usual for name, usual in _OPENPI.items() if name in info.features and usual not in info.features}
    better |= {name: f"observation.images.{name}" for name in info.pictures if not name.startswith("observation.")}
    entries = ", ".join(
        f"{name}: {usual}" for name, usual in better.items() if name not in {*settings.rename, *settings.drop}
    )
    text = f"lerobot's policies find nothing under some of these names. Set `rename: {{{entries}}}`."
    return [warning("unknown_names", text)] if entries else []
