"""LeRobot v2.1, for openpi and GR00T: a table and a video for each episode."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from robodata_pipelines.dataset.features import ACTION, BOOKKEEPING, STATE, Feature, plain_number
from robodata_pipelines.dataset.masks import masks_among
from robodata_pipelines.dataset.metadata import FILES_PER_CHUNK, STATS, Info, Stats, is_own_column
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.v2 import (
    DATA_PATH,
    EPISODE_LINES,
    EPISODE_STATS,
    TASK_LINES,
    VIDEO_PATH,
    V2Dataset,
    loadable_frames,
)
from robodata_pipelines.engine.plan import EpisodeStats, OutputFile, PlannedShard, VersionPlan, Writer
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.engine.tasks import CopyTask
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.integrity import Published
from robodata_pipelines.manifest.records import FILLED, TABLE, EpisodeRecord
from robodata_pipelines.manifest.root import V2
from robodata_pipelines.remarks import notice
from robodata_pipelines.serialization import load
from robodata_pipelines.settings.options import SIZE_CAPS
from robodata_pipelines.steps.conform import conformed
from robodata_pipelines.steps.cut_videos import CutVideos
from robodata_pipelines.steps.old_readers import for_old_readers
from robodata_pipelines.steps.own_columns import with_own_columns
from robodata_pipelines.steps.round_times import RoundTimesUp
from robodata_pipelines.steps.step import apply_step
from robodata_pipelines.steps.subtasks import with_subtasks
from robodata_pipelines.storage.location import Location
from robodata_pipelines.writers.card import descriptions
from robodata_pipelines.writers.packing import Group, Packer

EPISODES_PER_SHARD = 100
_STATS = ("min", "max", "mean", "std", "count")


class V2Writer(Writer):
    """Every video is a part that was made, and so is its file already. Only the tables get their numbers."""

    name = V2

    def prepare(self, listed: SourceEpisodes) -> SourceEpisodes:
        _refuse_long_episodes(listed)
        listed = for_old_readers(with_subtasks(with_own_columns(_with_absolute_actions(listed))))
        features = {name: _declared(feature, listed.info) for name, feature in listed.info.features.items()}
        listed = conformed(listed, features | BOOKKEEPING, listed.tasks)
        listed = apply_step(apply_step(listed, RoundTimesUp()) if listed.info.videos else listed, CutVideos())
        # Today's lerobot trains on the source, and refuses this format.
        reported = {**listed.reported, "train_command": None}
        return replace(listed, extras=replace(listed.extras, stats={}, own_columns=None), reported=reported)

    def check_values(self, plan: VersionPlan, not_finite: Collection[str]) -> None:
        for name in (name for name in (ACTION, STATE) if name in not_finite):
            sources = [entry.source for index, entry in enumerate(plan.entries) if _has_nan(plan.record(index), name)]
            raise RobodataError(
                f"'{name}' has NaN or infinite values in {some(sources)}. The statistics that openpi and GR00T compute "
                "would be NaN. `exclude` those episodes, or leave those joints out with `from` under `features`. "
                "Nothing was changed."
            )

    def declare_stats(self, stats: Stats) -> Stats:
        """GR00T N1.5 takes each group's joints out of every statistic, and `count` has only one value."""
        return {name: {key: entry[key] for key in entry if key != "count"} for name, entry in stats.items()}

    def stats_fault(self, published: Published, info: Info) -> str:
        stats = load((published.folder / STATS).read_if_present(), Stats) or {}
        return "" if stats == self.declare_stats(stats) else f"{STATS} had `count`, on which GR00T N1.5 fails."

    def declare(self, info: Info, episodes: int, frames: int, tasks: int) -> dict[str, Any]:
        return {key: value for key, value in info.to_json(episodes, frames, tasks).items() if key not in SIZE_CAPS} | {
            "codebase_version": V2,
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH if info.videos else None,
            "total_videos": episodes * len(info.videos),
            "total_chunks": -(-episodes // FILES_PER_CHUNK),
        }

    def read_tasks(self, folder: Location) -> list[str]:
        with suppress(ValueError, KeyError, TypeError):
            return [json.loads(line)["task"] for line in ((folder / TASK_LINES).read_if_present() or b"").splitlines()]
        return []

    def describe(self, plan: VersionPlan) -> dict[str, bytes]:
        return descriptions(plan)

    def lay_out(self, plan: VersionPlan) -> tuple[list[OutputFile], list[range]]:
        outputs, count, tables = [], len(plan.entries), Packer(plan, TABLE)
        for index, file in enumerate(plan.published_files(TABLE)):
            group = Group(file, [index]) if file and plan.keeps_numbers[index] else Group(added=[index])
            outputs.append(tables.output(group, _path(TABLE, index)))
        for camera in plan.info.videos:
            outputs += [_video(plan, camera, *pair) for pair in enumerate(plan.published_files(camera))]
        starts = range(0, count, EPISODES_PER_SHARD)
        return outputs, [range(start, min(start + EPISODES_PER_SHARD, count)) for start in starts]

    def write_metadata(self, stage: Location, plan: VersionPlan) -> None:
        _write_lines(stage / TASK_LINES, ({"task_index": number, "task": text} for text, number in plan.tasks.items()))
        episodes = (
            {"episode_index": index, "tasks": list(dict(entry.tasks)), "length": entry.length} | own
            for (index, entry), own in zip(enumerate(plan.entries), _own_columns(plan), strict=True)
        )
        _write_lines(stage / EPISODE_LINES, episodes)

    def write_shards(
        self,
        stage: Location,
        plan: VersionPlan,
        shards: Sequence[PlannedShard],
        stats: Mapping[int, EpisodeStats] | None,
    ) -> dict[int, str]:
        if stats is None or (stage / EPISODE_STATS).exists():
            return {}
        old = (plan.published.folder / EPISODE_STATS).read_if_present() if plan.published else None
        lines = dict(enumerate((old or b"").splitlines()))
        for shard in (shard for shard in shards if shard.number in stats):
            # lerobot 0.3.3 refuses a dataset in which such a name has statistics of another shape, as depth has.
            features = {
                name: {key: values[key].tolist() for key in _STATS}
                for name, values in stats[shard.number].items()
                if "image" not in name or values["mean"].shape[1:] == (3, 1, 1)
            }
            for row, index in enumerate(shard.episodes):
                of_episode = {name: {key: values[key][row] for key in values} for name, values in features.items()}
                lines[index] = json.dumps({"episode_index": index, "stats": of_episode}, allow_nan=False).encode()
        ordered = [lines[index] for index in range(len(plan.entries))]
        ordered = _pooling_as_real(ordered, plan) if masks_among(plan.info.features) else ordered
        (stage / EPISODE_STATS).write_bytes(b"".join(line + b"\n" for line in ordered))
        return {}

    def open(self, folder: Location, shards: Sequence[PlannedShard] | None) -> Dataset:
        return V2Dataset(folder, only={index for shard in shards for index in shard.episodes} if shards else None)


def _pooling_as_real(lines: Sequence[bytes], plan: VersionPlan) -> list[bytes]:
    """lerobot pools these lines, and knows no masks. So what is filled gets the statistics of all that is real."""
    episodes, masks = [json.loads(line) for line in lines], masks_among(plan.info.features)
    entries = [
        IndexEntry.of(plan.records[at], "") if at in plan.records else entry for at, entry in enumerate(plan.entries)
    ]
    for name in masks.keys() & episodes[0]["stats"].keys():
        own = {key: np.array([episode["stats"][name][key] for episode in episodes], np.float64) for key in _STATS}
        is_real = np.ones(own["mean"].shape, np.bool_)
        for row, entry in enumerate(entries):
            for each in (each for each in entry.anomalies if (each.kind, each.feature) == (FILLED, name)):
                is_real[row, slice(None) if each.dimension is None else each.dimension] = False
        counts = is_real * own["count"].reshape(-1, *[1] * (is_real.ndim - 1))
        shares = counts / np.maximum(counts.sum(axis=0), 1)
        mean = (shares * own["mean"]).sum(axis=0)
        pooled = {"mean": mean, "std": np.sqrt((shares * (own["std"] ** 2 + (own["mean"] - mean) ** 2)).sum(axis=0))}
        pooled["min"] = np.nan_to_num(np.where(is_real, own["min"], np.inf).min(axis=0), posinf=0)
        pooled["max"] = np.nan_to_num(np.where(is_real, own["max"], -np.inf).max(axis=0), neginf=0)
        for key, overall in pooled.items():
            for episode, values in zip(episodes, np.where(is_real, own[key], overall), strict=True):
                episode["stats"][name][key] = values.tolist()
    return [json.dumps(episode, allow_nan=False).encode() for episode in episodes]


def _refuse_long_episodes(listed: SourceEpisodes) -> None:
    ready, fps = listed.ready, listed.info.fps
    most = loadable_frames(max((episode.length for episode in ready), default=0), fps)
    if long := [episode.source for episode in ready if episode.length > most]:
        raise RobodataError(
            f"{some(long, 3)}: At {float(fps):g} fps, an episode of an export can have {most} frames. After that, "
            f"float32 times are too coarse, and openpi refuses the whole dataset. Set `episode_length: {most}` or "
            "less, or `exclude` such episodes. Nothing was changed."
        )


def _has_nan(record: EpisodeRecord, name: str) -> bool:
    anomalies = summary.anomalies if (summary := record.parts[TABLE].summary) else ()
    return any((anomaly.kind, anomaly.feature) == ("not_finite", name) for anomaly in anomalies)


def _with_absolute_actions(listed: SourceEpisodes) -> SourceEpisodes:
    """GR00T takes whatever stats.json holds for absolute statistics."""
    text = "An export's statistics are of absolute actions. openpi and GR00T compute relative ones themselves."
    remarks = [*listed.remarks, notice("absolute_stats", text)] if listed.relative_actions else listed.remarks
    return replace(listed, relative_actions=None, relative_from="", remarks=remarks)


def _declared(feature: Feature, info: Info) -> Feature:
    """GR00T N1.5 looks a camera's rate and channels up in its `info`."""
    feature = feature.plain
    if feature.dtype != "video":
        return feature
    needed = {"video.fps": plain_number(info.fps), "video.channels": feature.shape[-1]}
    return replace(feature, info=feature.info | {key: needed[key] for key in needed if not feature.info.get(key)})


def _own_columns(plan: VersionPlan) -> Iterator[dict[str, Any]]:
    """For each episode: the source's own columns, which become further keys of its line. JSON has no NaN."""
    published = plan.published if plan.published and plan.published.is_intact(EPISODE_LINES) else None
    lines = (published.folder / EPISODE_LINES).read_bytes().splitlines() if published else []
    for index, old_index in enumerate(plan.old_indices):
        is_kept = lines and index not in plan.own_columns
        line = lines[old_index] if is_kept else json.dumps(plan.own_columns.get(index, {}), default=str)
        yield {
            name: value
            for name, value in json.loads(line, parse_constant=lambda _: None).items()
            if is_own_column(name)
        } | dict(plan.relabelled.get(index, {}))


def _path(name: str, index: int) -> str:
    template = DATA_PATH if name == TABLE else VIDEO_PATH
    return template.format(episode_chunk=index // FILES_PER_CHUNK, episode_index=index, video_key=name)


def _video(plan: VersionPlan, camera: str, index: int, published: str) -> OutputFile:
    if (path := _path(camera, index)) == published:
        return OutputFile(path, published)
    part = plan.record(index).parts[camera]
    plan.place(index, camera, replace(part, file=path))
    assert plan.locate
    if not part.is_staged:
        return OutputFile(path, part.file)
    return OutputFile(path, task=partial(CopyTask, plan.locate(part.file)[0], part.id, None, links=True))


def _write_lines(file: Location, lines: Iterable[object]) -> None:
    file.write_bytes("".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode())
