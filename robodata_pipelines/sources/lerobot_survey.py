"""Describes a LeRobot dataset in the terms of a recording, so that the same plan applies the settings to it."""

import itertools
import posixpath
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.metadata import TASKS, Info, is_own_column
from robodata_pipelines.dataset.metadata_repair import RepairedDataset
from robodata_pipelines.dataset.pictures import VideoReader
from robodata_pipelines.dataset.reader import Dataset, StoredEpisode
from robodata_pipelines.dataset.v2 import TASK_LINES, V2Dataset, VideoScan
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import BY_INDEX, EpisodeRecord
from robodata_pipelines.manifest.sharing import EpisodeNotes, read_episode_notes
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.facts import scalars
from robodata_pipelines.recordings.formats import stem
from robodata_pipelines.recordings.mapping.selection import truth
from robodata_pipelines.recordings.model import Facts, RawEpisode, Stream, StreamForm
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.settings.labels import uncut_name
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.splits import SPLIT, splits_by_episode
from robodata_pipelines.workers.tasks import Failure, Workers

_OPENPI = {"state": "observation.state", "actions": "action"}


def own_columns(dataset: Dataset) -> pa.Table:
    """What its writer added to meta/episodes."""
    return dataset.episode_table.select(list(filter(is_own_column, dataset.episode_table.column_names)))


def splits_of(dataset: Dataset) -> dict[int, str]:
    episodes = dataset.declared["total_episodes"] if dataset.is_partial else len(dataset.episodes)
    return splits_by_episode(dataset.declared.get("splits"), episodes)


def survey_dataset(
    dataset: RepairedDataset,
    records: Sequence[EpisodeRecord],
    pictures: Mapping[str, Array],
    home: str,
    identities: Mapping[str, str],
    intact: Container[str],
    names: Container[str],
) -> Iterator[tuple[RawEpisode, Stream]]:
    """Each episode with one of these `names`, with a stream that stands for its rows.

    `identities` change when a file may have. `records` and the `intact` files are as its manifest has them.
    """
    info = dataset.info
    rate, task_from = str(info.fps), TASKS if dataset.version == "v3.0" else TASK_LINES
    features = {name: feature for name, feature in info.features.items() if name not in BOOKKEEPING}
    streams = {name: _stream(name, feature, pictures.get(name)) for name, feature in features.items()}
    task_indices = dataset.by_episode("task_index")
    problems = _crowded(dataset) | dataset.problems
    reading = " ".join(filter(None, (_tags(dataset, camera) for camera in info.videos)))
    relative = {name: (each.relative_to, each.relative_parts) for name, each in features.items() if each.relative_parts}
    deltas = tuple(name for name, feature in features.items() if feature.other.get("delta"))
    layout = f"LeRobot {dataset.version} dataset"
    added = own_columns(dataset).to_pylist()
    notes = EpisodeNotes() if records else read_episode_notes(dataset.root)
    splits = dict.fromkeys(notes.held_out if notes.episodes == len(dataset.episodes) else (), "test") | splits_of(
        dataset
    )
    for episode, first_row in zip(dataset.episodes, dataset.row_starts, strict=True):
        indices = next(task_indices).ravel()
        record, name = records[episode.index] if records else None, dataset.name_of(episode.index)
        if name not in names:
            continue
        if episode.index in dataset.problems:
            lost = RawEpisode(
                name, "", layout, (), "", problem=problems[episode.index], names=_names(name, episode, None)
            )
            yield lost, Stream("", "", "", 0, (), "")
            continue
        attributes = (record.attributes if record else {}) | (scalars(added[episode.index]) if added else {})
        split = splits.get(episode.number if dataset.is_partial else episode.index)
        attributes |= {SPLIT: split} if split else {}
        success = truth(attributes.get("success"))
        if record and all(part.file in intact for part in record.parts.values()):
            # So an append, which rewrites the last files, leaves the signatures of the episodes in them.
            signature = fingerprint(home, {key: part.id for key, part in record.parts.items()})
        else:
            places = {key: (identities[span.file], span.start) for key, span in episode.videos.items()}
            signature = fingerprint(home, identities[episode.data_file], first_row, places)
        own = tuple(
            make(file=video.file, rows=episode.length, seconds=video.start)
            if (video := episode.videos.get(key))
            else make(file=episode.data_file, rows=episode.length, start=first_row)
            for key, make in streams.items()
        )
        tasks, robot = _tasks(dataset, indices), info.robot_type or ""
        raw = RawEpisode(
            name,
            "",
            layout,
            own,
            signature,
            facts=Facts(
                rate,
                tasks,
                success,
                robot,
                attributes=attributes,
                task_from=task_from,
                relative=relative,
                deltas=deltas,
            ),
            problem=problems.get(episode.index, ""),
            names=_names(name, episode, record),
            reading=reading,
            identity=record.identity if record else "",
            original=record.original if record else "",
        )
        yield raw, Stream("", episode.data_file, "", episode.length, (), "", start=first_row)


def with_absent_cameras(raw: RawEpisode, rows: Stream, cameras: Sequence[str]) -> RawEpisode:
    """These have no videos. A stream stands for each, so that the `drop` that names it is not taken for a slip."""
    streams = (Stream(camera, rows.file, camera, rows.rows, (2, 2, 3), "uint8") for camera in cameras)
    return replace(raw, streams=(*raw.streams, *streams)) if cameras and raw.streams else raw


def _names(name: str, episode: StoredEpisode, record: EpisodeRecord | None) -> tuple[str, ...]:
    """What settings may call it. `episode_3` would be ambiguous where recordings have such names."""
    number = name.removeprefix("episode ")
    if record:
        known = filter(None, (record.original, uncut := uncut_name(record.original), stem(uncut)))
        return number, *(alias for alias in known if not BY_INDEX.fullmatch(alias))
    file = posixpath.basename(episode.data_file)
    return number, f"episode_{number}", *([file, file.removesuffix(".parquet")] if file.startswith("episode_") else ())


def _crowded(dataset: Dataset) -> dict[int, str]:
    """The episodes whose last rows would show the next episode's first frames."""
    problems, fps = dict[int, str](), float(dataset.info.fps)
    for camera in dataset.info.videos:
        videos = {episode.index: episode.videos[camera] for episode in dataset.episodes}
        spans = sorted((video.file, video.start, index) for index, video in videos.items())
        for (file, start, index), (next_file, next_start, next_index) in itertools.pairwise(spans):
            rows, room = dataset.episodes[index].length, round((next_start - start) * fps)
            is_repeat = dataset.info.features[camera].shares_frames and videos[index] == videos[next_index]
            if file and file == next_file and room < rows and not is_repeat:
                text = (
                    f"its rows and those of another episode share frames of '{camera}'. `exclude` it, or write it again"
                )
                problems |= dict.fromkeys([index] if room else [index, next_index], text)
    return problems


def _tags(dataset: RepairedDataset, camera: str) -> str:
    file = dataset.episodes[dataset.first_usable].videos[camera].file
    with VideoReader(dataset.root / file, dataset.info.fps) as video:
        return video.display.tags


def _stream(name: str, feature: Feature, picture: Array | None) -> Callable[..., Stream]:
    """It still takes its file and its rows."""
    stream = partial(Stream, name, path=name)
    if picture is not None:
        form: StreamForm = "encoded" if feature.dtype == "image" else "array"
        unit = feature.info.get("depth_unit", "")
        return partial(stream, shape=picture.shape, dtype=picture.dtype.name, form=form, unit=unit)
    if feature.is_number:
        return partial(stream, shape=feature.shape or (1,), dtype=feature.dtype, names=feature.dimensions)
    return partial(stream, shape=(), dtype="object", form="text")


def _tasks(dataset: Dataset, indices: Array) -> tuple[tuple[str, int], ...]:
    """Each task text, and the row from which it holds."""
    firsts = [0, *(row + 1 for row in (indices[1:] != indices[:-1]).nonzero()[0].tolist())]
    numbers = [indices.item(row) for row in firsts]
    if unknown := [number for number in numbers if number not in dataset.task_texts]:
        raise RobodataError(f"{dataset.root} uses task_index {some(unknown)}, which it has no text for. Mend it.")
    return tuple((dataset.task_texts[number], row) for number, row in zip(numbers, firsts, strict=True))


def examine_videos(dataset: V2Dataset, signatures: Mapping[str, str], cache: Cache, workers: Workers) -> None:
    """Opens only those that the cache does not know."""
    tasks = {fingerprint(task.path, signatures[task.path], task.fps): task for task in dataset.scan_tasks()}
    scans = cache.run("video-scans", VideoScan, tasks, workers.map)
    unread = VideoScan(problem="crashes or hangs its reader")
    dataset.examine({tasks[key].path: unread if isinstance(scan, Failure) else scan for key, scan in scans.items()})


def unknown_names(info: Info, settings: DatasetSettings) -> list[Remark]:
    """Datasets that were made for openpi have names of their own."""
    better = {name: usual for name, usual in _OPENPI.items() if name in info.features and usual not in info.features}
    better |= {name: f"observation.images.{name}" for name in info.pictures if not name.startswith("observation.")}
    entries = ", ".join(
        f"{name}: {usual}" for name, usual in better.items() if name not in {*settings.rename, *settings.drop}
    )
    text = f"lerobot's policies find nothing under some of these names. Set `rename: {{{entries}}}`."
    return [warning("unknown_names", text)] if entries else []
