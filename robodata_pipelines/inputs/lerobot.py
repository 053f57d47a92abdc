"""Builds one v3.0 dataset from another: with cropped cameras, or adopted as it is."""

import itertools
import re
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from robodata_pipelines.analysis.measuring import Pictures
from robodata_pipelines.build import card
from robodata_pipelines.build.assembly import Blueprint, Copied, DamageFoundError, stats_options
from robodata_pipelines.build.loop import Build
from robodata_pipelines.build.order import check_removal
from robodata_pipelines.build.packing import TaskRuns
from robodata_pipelines.build.pieces import Failure
from robodata_pipelines.build.result import BuildResult
from robodata_pipelines.dataset import metadata
from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.metadata import Info, Pointer
from robodata_pipelines.dataset.reader import Dataset, Episode
from robodata_pipelines.dataset.video_writer import Encoding
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.inputs.lerobot_content import DerivedEpisode
from robodata_pipelines.inputs.mapped import codec_notices
from robodata_pipelines.published.manifest import MANIFEST, TABLE, EpisodeRecord, Part
from robodata_pipelines.published.state import CARD
from robodata_pipelines.recordings.discovery import SETTINGS_FILES, Listing
from robodata_pipelines.recordings.settling import quiet_part
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.transforms.crop import CameraCrop, first_picture

CROP_PARAMS = "meta/crop_params.json"
_REWRITTEN = (metadata.INFO, metadata.STATS, metadata.TASKS, MANIFEST, *SETTINGS_FILES)
_OWN_COLUMNS = re.compile(r"episode_index|tasks|length|dataset_(from|to)_index|(data|videos|meta/episodes)[/_].*")
_ADOPTION_SETTINGS = {
    *("task", "robot_type", "strict", "keep_versions", "stats", "crop", "codec", "quality"),
    *("data_files_size_in_mb", "video_files_size_in_mb"),
}


@dataclass
class Derivation:
    dataset: Dataset
    info: Info
    settings: DatasetSettings
    crops: Mapping[str, CameraCrop] = field(default_factory=dict)
    task: str | None = None
    limit: int | None = None
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if absent := [name for name in BOOKKEEPING if name not in self.info.features]:
            raise RobodataError(f"{self.dataset.root} does not declare {some(absent)}. Write it again.")
        self.episodes = self.dataset.episodes[: self.limit]
        self.encodings = {name: self._encoding(name) for name in self.info.videos if name in self.crops}
        self.notices += codec_notices(self.encodings, self.settings.codec)
        features = {
            name: self._cropped(name, one) if name in self.crops else one for name, one in self.info.features.items()
        }
        other = self.info.other | ({"splits": self.dataset.declared["splits"]} if self._keeps_splits() else {})
        self.info = replace(self.info, features=features, other=other)
        self.tasks, self.task_runs = self._tasks()

    @property
    def _home(self) -> Location:
        """In a bucket the root changes with every version, and must not make unchanged files look new."""
        root = self.dataset.root
        return root.parent.parent if "://" in str(root) and root.parent.name == "versions" else root

    def _keeps_splits(self) -> bool:
        return "splits" in self.dataset.declared and len(self.episodes) == len(self.dataset.episodes)

    def _encoding(self, camera: str) -> Encoding:
        size, fps = self.crops[camera].size, self.info.fps
        if self.info.features[camera].is_depth_video:
            return Encoding.for_depth_codes(size, fps)
        return Encoding.choose(self.settings.codec, size, fps, self.settings.quality)

    def _cropped(self, name: str, feature: Feature) -> Feature:
        crop, encoding = self.crops[name], self.encodings.get(name)
        old = (feature.other.get("video_info") or {}) | feature.info
        # What the source's encoder was set to no longer holds. What its values mean still does.
        info = {
            key: one for key, one in old.items() if not key.startswith("video.") or re.search("depth|shift|log", key)
        }
        if encoding:
            info |= encoding.info | ({"video.is_depth_map": True} if feature.is_depth else {})
        other = {key: value for key, value in feature.other.items() if key != "video_info"}
        return replace(feature, info=info, other=other).with_size(*crop.size, crop.source_shape[2])

    def _tasks(self) -> tuple[list[str], list[TaskRuns]]:
        if self.task:
            return [self.task], [[(0, episode.length)] for episode in self.episodes]
        columns = itertools.islice(self.dataset.by_episode("task_index"), len(self.episodes))
        runs = [
            [(int(n), len(list(run))) for n, run in itertools.groupby(np.nan_to_num(one, nan=-1).ravel().tolist())]
            for one in columns
        ]
        if unknown := {task for episode in runs for task, _ in episode} - set(range(len(self.dataset.tasks))):
            raise RobodataError(
                f"{self.dataset.root} uses task_index {some(unknown)}, which it has no text for. Mend it."
            )
        return self.dataset.tasks, runs

    def sources(self) -> list[DerivedEpisode]:
        dataset, session = self.dataset, uuid.uuid4().hex
        images = {name: asdict(crop) for name, crop in self.crops.items() if name not in self.encodings}
        recipes = {TABLE: fingerprint(images)}
        recipes |= {
            name: fingerprint(name, asdict(self.crops[name]), asdict(one)) for name, one in self.encodings.items()
        }
        sources = []
        for episode, runs in zip(self.episodes, self.task_runs, strict=True):
            pictures = {name: Pictures.of(dataset, name, episode) for name in self.crops}
            stamp, first_row = dataset.files[episode.data_file].version, dataset.row_starts[episode.index]
            places = {name: (one.stamp, one.span and one.span.start) for name, one in pictures.items()}
            sources.append(
                DerivedEpisode(
                    name=f"episode {episode.index}",
                    recording="",
                    signature=fingerprint(str(self._home), stamp, first_row, places),
                    length=episode.length,
                    tasks=tuple((self.tasks[task], count) for task, count in runs),
                    recipes=recipes,
                    encodings=self.encodings,
                    features=self.info.features,
                    session=session,
                    table=dataset.root / episode.data_file,
                    table_stamp=stamp,
                    first_row=first_row,
                    pictures=pictures,
                    crops=dict(self.crops),
                )
            )
        return sources

    def publish(self, build: Build, name: str) -> BuildResult:
        sources, copied = self.sources(), self._copied(build)
        build.ledger.take_digests(sources, build.workers, build.run.progress)
        boxes = {camera: crop.box for camera, crop in self.crops.items()}
        settings: dict[str, Any] = {"task": self.task, "stats": stats_options(self.settings.stats)}
        settings |= {"crops": {camera: asdict(crop) for camera, crop in self.crops.items()}}
        old = (part for record in (build.previous.episodes if build.previous else ()) for part in record.parts.values())
        summaries = {} if build.run.force else {part.id: part.pictures for part in old}
        while True:
            outcomes = build.make(sources, self.settings.stats.video_frames_per_episode)
            records = []
            for episode, source in zip(self.episodes, sources, strict=True):
                outcome = outcomes[source.name]
                if isinstance(outcome, Failure):
                    raise RobodataError(f"{self.dataset.root}, {source.name}: {outcome.reason}.")
                records.append(self._with_copied_videos(outcome, episode, copied, summaries))
            blueprint = Blueprint(
                info=self.info,
                records=records,
                stats=self.settings.stats,
                settings=settings,
                tasks=self.tasks,
                task_runs=self.task_runs,
                copied=copied,
                notes={CROP_PARAMS: boxes} if boxes else {},
            )
            try:
                return build.publish(
                    blueprint, sources, name, boxes=boxes, notices=self.notices, warnings=self.warnings
                )
            except DamageFoundError:
                continue

    def _with_copied_videos(
        self, record: EpisodeRecord, episode: Episode, copied: Copied, summaries: Mapping[str, Any]
    ) -> EpisodeRecord:
        parts = dict(record.parts)
        for camera, pointers in copied.videos.items():
            pointer = pointers[episode.index]
            path = metadata.file_path(camera, pointer.number)
            identity = fingerprint(copied.files[path][1], pointer.from_timestamp, pointer.to_timestamp, episode.length)
            parts[camera] = Part(identity, "copied", identity, path, 0, 0, pictures=summaries.get(identity, {}))
        return replace(record, parts=parts)

    def _copied(self, build: Build) -> Copied:
        """Whole video files of the cameras left as they are, and every side file."""
        dataset = self.dataset
        origins: dict[str, str] = {}
        videos: dict[str, list[Pointer]] = {}
        for camera in self.info.videos:
            if camera not in self.crops:
                spans = [episode.videos[camera] for episode in self.episodes]
                numbers = {file: number for number, file in enumerate(dict.fromkeys(span.file for span in spans))}
                origins |= {metadata.file_path(camera, number): file for file, number in numbers.items()}
                videos[camera] = [Pointer(numbers[span.file], span.start, span.stop) for span in spans]
        own = {*_REWRITTEN, *([CROP_PARAMS] if self.crops else ()), *([CARD] if _has_our_card(dataset) else ())}
        for path in dataset.files:
            is_content = path.startswith(("data/", "videos/", "images/", metadata.EPISODES))
            if not is_content and path not in own and not path.startswith((".cache/", ".git/")):
                origins[path] = path
        checksums = build.ledger.checksums(
            str(self._home),
            {path: (dataset.root / path, dataset.files[path]) for path in origins.values()},
            build.workers,
        )
        files: dict[str, tuple[Location, str]] = {
            path: (dataset.root / one, checksums[one]) for path, one in origins.items()
        }
        extra = [name for name in dataset.episode_table.column_names if not _OWN_COLUMNS.fullmatch(name)]
        columns = dataset.episode_table.select(extra).slice(0, len(self.episodes)) if extra else None
        stats = {name: one for name, one in (dataset.stored_stats() or {}).items() if name not in self.info.features}
        return Copied(files, videos, columns, stats)


def _has_our_card(dataset: Dataset) -> bool:
    """Ours would describe the source rather than the copy. Anyone else's is a side file."""
    text = card.card(dataset.info, len(dataset.episodes), dataset.frames, dataset.tasks)
    return (dataset.root / CARD).read_if_present() == text.encode()


def adopt(
    build: Build,
    listing: Listing,
    settings: DatasetSettings,
    name: str,
    limit: int | None,
    allow_removal: bool,
    settle_seconds: float,
) -> BuildResult:
    """Takes over a dataset that lerobot recorded. Its videos are copied, and its statistics computed afresh."""
    root = listing.folder / listing.lerobot_roots[0]
    if listing.refused:
        raise RobodataError("; ".join(f"{path}: {reason}" for path, reason in list(listing.refused.items())[:3]) + ".")
    if quiet_part(listing, settle_seconds)[1]:
        return build.nothing_ready(name, [root.name], [])
    dataset = Dataset(root)
    published = [record.source for record in build.previous.episodes] if build.previous else []
    check_removal(published[len(dataset.episodes) :], len(published), allow_removal)
    features = dict(dataset.info.features)
    notices = ["This is a LeRobot v3.0 dataset already, so it is adopted without re-encoding."]
    for camera in dataset.info.pictures:
        if not features[camera].names:
            features[camera] = features[camera].with_size(*first_picture(dataset, camera).shape)
            notices.append(f"'{camera}' had no axis names, on which training crashes, and now has them.")
    given = {key for key in settings.model_fields_set - _ADOPTION_SETTINGS if not settings.inherited(key)}
    given -= {"fps"} if settings.fps == dataset.info.fps else set()
    warnings = [f"These settings do not apply to an adopted dataset: {some(sorted(given), 20)}."] if given else []
    robot = dataset.info.robot_type if settings.inherited("robot_type") else settings.robot_type
    info = replace(dataset.info, features=features, robot_type=robot or dataset.info.robot_type or settings.robot_type)
    task = None if settings.inherited("task") else settings.task
    limit = limit and max(limit, len(published))
    return Derivation(dataset, info, settings, {}, task, limit, notices, warnings).publish(build, name)
