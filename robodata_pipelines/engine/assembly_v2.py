"""Puts one version of an export together: LeRobot v2.1, with a table and a video for each episode."""

import json
from collections.abc import Iterable
from dataclasses import replace

from robodata_pipelines.analysis.measuring import Measurement
from robodata_pipelines.dataset import metadata
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.v2 import DATA_PATH, EPISODE_LINES, EPISODE_STATS, TASK_LINES, VIDEO_PATH, V2Dataset
from robodata_pipelines.engine import card
from robodata_pipelines.engine.assembly import Assembly
from robodata_pipelines.engine.packing import Bundle, Numbering
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord, FileRecord
from robodata_pipelines.manifest.state import CARD
from robodata_pipelines.settings.options import SIZE_CAPS
from robodata_pipelines.storage.location import Location

_STATS = ("min", "max", "mean", "std", "count")


def _path(part: str, index: int) -> str:
    template = DATA_PATH if part == TABLE else VIDEO_PATH
    return template.format(episode_chunk=index // metadata.FILES_PER_CHUNK, episode_index=index, video_key=part)


def _write_lines(file: Location, lines: Iterable[object]) -> None:
    file.write_bytes("".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode())


class V2Assembly(Assembly):
    """Every video is a part that was made, and so is its file already. Only the tables get their numbers."""

    def _lay_out(self) -> None:
        blueprint, first = self.blueprint, 0
        self._whole = dict(blueprint.files)
        for index, (record, runs) in enumerate(zip(blueprint.records, blueprint.task_runs, strict=True)):
            content, numbering = (
                fingerprint(record.parts[TABLE].id, index, first, runs),
                Numbering(index, first, [record.length], runs),
            )
            self._bundles.append(Bundle(TABLE, index, [index], content, numbering, own_path=_path(TABLE, index)))
            for camera, part in ((camera, record.parts[camera]) for camera in blueprint.info.videos):
                self._whole[_path(camera, index)] = self.cache.locate(part.file)[0], part.id
            first += record.length

    def _write_metadata(self, stage: Location) -> list[EpisodeRecord]:
        blueprint, count, videos = self.blueprint, len(self.blueprint.records), self.blueprint.info.videos
        declared = {key: value for key, value in blueprint.declared.items() if key not in SIZE_CAPS} | {
            "codebase_version": "v2.1",
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH if videos else None,
            "total_videos": count * len(videos),
            "total_chunks": -(-count // metadata.FILES_PER_CHUNK),
        }
        for path, content in (blueprint.offer.extras.json_files | {metadata.INFO: declared}).items():
            metadata.write_json(stage / path, content)
        _write_lines(
            stage / TASK_LINES, ({"task_index": index, "task": one} for index, one in enumerate(blueprint.tasks))
        )
        episodes = (
            {"episode_index": index, "tasks": list(dict(record.tasks)), "length": record.length}
            for index, record in enumerate(blueprint.records)
        )
        _write_lines(stage / EPISODE_LINES, episodes)
        if CARD not in blueprint.files:
            text = card.card(blueprint.info, count, blueprint.frames, blueprint.tasks)
            (stage / CARD).write_bytes(text.replace("LeRobot v3.0", "LeRobot v2.1", 1).encode())
        return [
            replace(
                one, parts={name: replace(part, file=_path(name, index), start=0) for name, part in one.parts.items()}
            )
            for index, one in enumerate(blueprint.records)
        ]

    def _open(self, stage: Location) -> Dataset:
        return V2Dataset(stage)

    def _write_stats(self, dataset: Dataset, measurement: Measurement) -> dict[str, FileRecord]:
        # lerobot 0.3.3 refuses a dataset in which such a name has statistics of another shape, as depth has.
        episodes = {
            name: {key: one.episodes[key].tolist() for key in _STATS}
            for name, one in measurement.features.items()
            if "image" not in name or one.whole["mean"].shape == (3, 1, 1)
        }
        lines = (
            {
                "episode_index": index,
                "stats": {name: {key: own[key][index] for key in own} for name, own in episodes.items()},
            }
            for index in range(len(dataset.episodes))
        )
        _write_lines(dataset.root / EPISODE_STATS, lines)
        metadata.write_json(dataset.root / metadata.STATS, measurement.stats)
        return {}
