"""LeRobot v2.1, for openpi and GR00T: a table and a video for each episode."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from robodata_pipelines.dataset.features import BOOKKEEPING
from robodata_pipelines.dataset.metadata import FILES_PER_CHUNK, Info, is_own_column
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.v2 import DATA_PATH, EPISODE_LINES, EPISODE_STATS, TASK_LINES, VIDEO_PATH, V2Dataset
from robodata_pipelines.engine.plan import EpisodeStats, OutputFile, PlannedShard, VersionPlan, Writer
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.engine.tasks import CopyTask
from robodata_pipelines.manifest.records import TABLE
from robodata_pipelines.manifest.root import V2
from robodata_pipelines.settings.options import SIZE_CAPS
from robodata_pipelines.steps.conform import conformed
from robodata_pipelines.steps.cut_videos import CutVideos
from robodata_pipelines.steps.own_columns import with_own_columns
from robodata_pipelines.steps.step import apply_step
from robodata_pipelines.storage.location import Location
from robodata_pipelines.writers.card import descriptions
from robodata_pipelines.writers.packing import Group, Packer

EPISODES_PER_SHARD = 100
_STATS = ("min", "max", "mean", "std", "count")


class V2Writer(Writer):
    """Every video is a part that was made, and so is its file already. Only the tables get their numbers."""

    name = V2

    def prepare(self, listed: SourceEpisodes) -> SourceEpisodes:
        features = {name: feature.plain for name, feature in listed.info.features.items()} | BOOKKEEPING
        listed = with_own_columns(apply_step(conformed(listed, features, listed.tasks), CutVideos()))
        # Today's lerobot trains on the source, and refuses this format.
        reported = {**listed.reported, "train_command": None}
        return replace(listed, extras=replace(listed.extras, stats={}, own_columns=None), reported=reported)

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
        (stage / EPISODE_STATS).write_bytes(b"".join(lines[index] + b"\n" for index in range(len(plan.entries))))
        return {}

    def open(self, folder: Location, shards: Sequence[PlannedShard] | None) -> Dataset:
        return V2Dataset(folder, only={index for shard in shards for index in shard.episodes} if shards else None)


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
        }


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
    return OutputFile(path, task=partial(CopyTask, plan.locate(part.file)[0], part.id, None))


def _write_lines(file: Location, lines: Iterable[object]) -> None:
    file.write_bytes("".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode())
