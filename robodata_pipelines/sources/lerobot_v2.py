"""What a LeRobot v2 dataset needs beyond a v3.0 one, as an input."""

from collections.abc import Mapping

from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.v2 import EPISODE_LINES, EPISODE_STATS, TASK_LINES, Footage, V2Dataset
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import dump, load
from robodata_pipelines.manifest.state import CARD, is_trainers_file
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Failure, Workers

_NOTE = "footage.json"
_OPENPI = {"state": "observation.state", "actions": "action"}


def examine_videos(dataset: V2Dataset, signatures: Mapping[str, str], cache: Location | None, workers: Workers) -> None:
    """Opens only those that the note in the cache does not know."""
    tasks = {fingerprint(one.path, signatures[one.path], one.fps): one for one in dataset.footage_tasks()}
    known = (cache and load((cache / _NOTE).read_if_present(), dict[str, Footage])) or {}
    missing = [key for key in tasks if key not in known]
    found = known | dict(zip(missing, workers.map([tasks[key] for key in missing]), strict=True))
    if cache and missing:
        sound = {key: one for key in tasks if isinstance(one := found[key], Footage)}
        (cache / _NOTE).write_bytes(dump(sound, dict[str, Footage]))
    unread = Footage(problem="crashes or hangs its reader")
    dataset.examine({one.path: unread if isinstance(own := found[key], Failure) else own for key, one in tasks.items()})


def own_files(dataset: V2Dataset) -> set[str]:
    """Those that are no side files, since they hold its episodes or describe its layout."""
    held = (path for one in dataset.episodes for path in (one.data_file, *(span.file for span in one.videos.values())))
    return {EPISODE_LINES, EPISODE_STATS, TASK_LINES, CARD, *held, *filter(is_trainers_file, dataset.files)}


def has_true_splits(dataset: V2Dataset) -> bool:
    splits = dataset.declared.get("splits")
    ends = {str(one).rpartition(":")[2] for one in splits.values()} if isinstance(splits, dict) else set()
    return all(end.isdecimal() for end in ends) and max(map(int, ends), default=0) == len(dataset.episodes)


def unknown_names(info: Info, settings: DatasetSettings) -> list[Remark]:
    """Datasets that were made for openpi have names of their own."""
    better = {name: one for name, one in _OPENPI.items() if name in info.features and one not in info.features}
    better |= {name: f"observation.images.{name}" for name in info.pictures if not name.startswith("observation.")}
    entries = ", ".join(
        f"{name}: {one}" for name, one in better.items() if name not in {*settings.rename, *settings.drop}
    )
    text = f"lerobot's policies find nothing under some of these names. Set `rename: {{{entries}}}`."
    return [warning("unknown_names", text)] if entries else []
