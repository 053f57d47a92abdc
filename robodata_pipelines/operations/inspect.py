"""An account of what is in some recordings and what converting would make of it, without converting."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from robodata_pipelines.analysis import previews
from robodata_pipelines.build.result import storage_faults
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.errors import BadEpisodeError, RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.inputs import folder as intake
from robodata_pipelines.inputs.folder import GivenSettings, Intake
from robodata_pipelines.published.manifest import Manifest, read_manifest
from robodata_pipelines.recordings.discovery import Listing
from robodata_pipelines.recordings.mapping.columns import FourthChannelVariesError, Reading
from robodata_pipelines.recordings.model import Rejection
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.settings import layers as settings_files
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location, Place, locate
from robodata_pipelines.storage.store import current_root


@dataclass(frozen=True)
class EpisodeAccount:
    index: int
    source: str
    frames: int
    task: str


@dataclass(frozen=True)
class KeyAccount:
    key: str
    stored: str
    """The type and shape of one row."""
    features: list[str]
    kind: str = ""
    reason: str = ""
    """Why it is left out, if it is."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    path: str
    layout: str
    fps: float | None
    episodes: list[EpisodeAccount]
    keys: list[KeyAccount]
    rejected: list[Rejection] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def frames(self) -> int:
        return sum(episode.frames for episode in self.episodes)


@dataclass(frozen=True)
class Look:
    inspection: Inspection
    sheet: Image.Image | None
    fingerprint: str
    shared_files: bool = False
    """Whether a recording holds several episodes, and so may grow."""


def inspect(
    source: Place,
    settings: GivenSettings = None,
    *,
    config: str | os.PathLike[str] | None = None,
    fps: float | str | None = None,
    write_config: str | os.PathLike[str] | None = None,
    contact_sheet: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Inspection:
    """Lists the layout, the episodes and every key of some recordings; or each episode's source, for a dataset.

    `write_config` names a new file for a starter dataset.yaml, and `contact_sheet` a .jpg or .png for sample frames.
    """
    with storage_faults():
        origin = locate(source, storage_options)
        layers = [intake.file_layer(config, storage_options)] if config else []
        resolved = intake.resolve_settings(origin, settings, *layers, settings_files.arguments(fps=fps))
        if write_config and locate(write_config, storage_options).exists():
            raise RobodataError(f"{write_config} exists, and is not overwritten. Choose another name.")
        if contact_sheet and not os.fspath(contact_sheet).lower().endswith((".jpg", ".jpeg", ".png")):
            raise RobodataError(f"The contact sheet {contact_sheet} needs a name that ends in .jpg or .png.")
        seen = look(origin, resolved, with_sheet=bool(contact_sheet))
        if not seen.inspection.episodes:
            why = intake.reasons(seen.inspection.rejected) or "Its recordings hold no episodes yet."
            raise RobodataError(f"{origin} has no usable episode. {why}")
        if write_config:
            locate(write_config, storage_options).write_bytes(starter_config(seen.inspection).encode())
        if contact_sheet and seen.sheet:
            kind = "PNG" if os.fspath(contact_sheet).lower().endswith(".png") else "JPEG"
            locate(contact_sheet, storage_options).write_bytes(previews.encoded(seen.sheet, kind))
        elif contact_sheet:
            seen.inspection.warnings.append("There is no camera, so no contact sheet was written.")
        return seen.inspection


def look(
    origin: Location,
    settings: DatasetSettings,
    with_sheet: bool,
    cache: Location | None = None,
    previous: Manifest | None = None,
    settle_seconds: float = 0,
) -> Look:
    listing = intake.find_recordings(current_root(origin))
    if listing.lerobot_roots:
        return _look_at_dataset(origin, listing, with_sheet)
    found = intake.survey_with_cache(listing, settings, cache)
    taken = intake.take_in(found, settings, intake.dataset_name(origin), previous, settle_seconds)
    plan = taken.plan
    inspection = Inspection(
        path=str(origin),
        layout="; ".join(dict.fromkeys(episode.layout for episode in found.episodes)),
        fps=float(plan.fps / settings.every_nth) if plan.fps else None,
        episodes=[
            EpisodeAccount(n, one.raw.source, one.length, one.tasks[0][0]) for n, one in enumerate(plan.episodes)
        ],
        keys=_keys(taken),
        rejected=plan.rejected,
        waiting=taken.waiting.sources,
        notices=plan.notices,
        warnings=plan.warnings + ([str(intake.no_rate(origin))] if plan.episodes and not plan.fps else []),
    )
    sheet = _raw_sheet(taken, settings, inspection.warnings) if with_sheet else None
    signatures = fingerprint([(one.raw.source, one.raw.signature) for one in plan.episodes])
    return Look(inspection, sheet, signatures, any(episode.label for episode in found.episodes))


def _keys(taken: Intake) -> list[KeyAccount]:
    plan = taken.plan
    episodes = [one.raw for one in plan.episodes[:1]] or [one for one in taken.survey.episodes if one.streams][:1]
    keys = {}
    for stream in (stream for episode in episodes for stream in episode.streams):
        columns = [column for column in plan.columns if any(source.key == stream.key for source in column.inputs)]
        stored = f"{stream.dtype} {list(stream.shape)}" + (f" {stream.form}" if stream.form != "array" else "")
        kind = ", ".join(dict.fromkeys(column.kind for column in columns))
        reason = "" if columns else plan.left_out.get(stream.key, "no episode is usable")
        keys[stream.key] = KeyAccount(
            stream.key, "text" if stream.form == "text" else stored, [one.name for one in columns], kind, reason
        )
    return [
        *keys.values(),
        *(KeyAccount(key, "", [], reason=why) for key, why in plan.left_out.items() if key not in keys),
    ]


def _raw_sheet(taken: Intake, settings: DatasetSettings, warnings: list[str]) -> Image.Image | None:
    """The pictures as they would be stored, with flips and colour order applied."""
    episodes = taken.plan.episodes
    cameras = [one.name for one in taken.plan.columns if one.picture and one.kind != "numeric"][: previews.MOST_CAMERAS]
    rows: dict[str, list[previews.Tile]] = {}
    with StreamReader(taken.survey.listing.folder) as reader:
        for index, frame in previews.spread([episode.length for episode in episodes]) if cameras else ():
            episode = episodes[index]
            reader.turn_to(episode.raw.recording)
            streams = {stream.key: stream for stream in episode.raw.streams}
            reading = Reading(reader, streams, episode.length, settings.every_nth, sampled=False)
            for column in (column for column in episode.columns if column.name in cameras):
                try:
                    picture = next(reading.pictures(column, range(frame, frame + 1)))
                except BadEpisodeError as error:
                    warnings.append(f"{episode.raw.source}: {error}.")
                except FourthChannelVariesError as error:
                    warnings.append(f"The fourth channel of '{error}' varies after all, so converting will keep it.")
                else:
                    rows.setdefault(column.name, []).append(
                        previews.Tile(picture.copy(), f"episode {index}, frame {frame}")
                    )
    return previews.sheet(rows) if rows else None


def _look_at_dataset(origin: Location, listing: Listing, with_sheet: bool) -> Look:
    dataset = Dataset(listing.folder / listing.lerobot_roots[0])
    manifest = read_manifest(dataset.root)
    records = manifest.episodes if manifest and len(manifest.episodes) == len(dataset.episodes) else None
    episodes = [
        EpisodeAccount(
            episode.index,
            records[episode.index].source + " (gone)" * records[episode.index].missing
            if records
            else episode.data_file,
            episode.length,
            dataset.tasks[int(tasks.flat[0])] if 0 <= tasks.flat[0] < len(dataset.tasks) else "",
        )
        for episode, tasks in zip(dataset.episodes, dataset.by_episode("task_index"), strict=True)
    ]
    inspection = Inspection(
        path=str(origin),
        layout="LeRobot v3.0 dataset",
        fps=float(dataset.info.fps),
        episodes=episodes,
        keys=[
            KeyAccount(name, f"{one.dtype} {list(one.shape)}", [name]) for name, one in dataset.info.features.items()
        ],
    )
    return Look(inspection, previews.contact_sheet(dataset) if with_sheet else None, listing.signature)


def starter_config(inspection: Inspection) -> str:
    """A dataset.yaml that changes nothing until a line is uncommented."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    lines = ["# Settings for this dataset. Put the file in its folder as dataset.yaml, or pass it with --config.", ""]
    lines += [
        f"# fps: {inspection.fps:.10g}" if inspection.fps else "# fps: 30  # Needed: the recordings store no rate."
    ]
    lines += [f"# task: {quoted(inspection.episodes[0].task)}", "# robot_type: my_robot", ""]
    carried = [key for key in inspection.keys if key.features]
    lines += [
        "# Keys to leave out, and other names for features.",
        "drop:",
        *(f"  # - {quoted(one.key)}" for one in carried),
    ]
    lines += ["rename:", *(f"  # {quoted(one.key)}: {quoted(one.features[-1])}" for one in carried)]
    if cameras := [key for key in carried if "camera" in key.kind]:
        lines += ["", "# Check the contact sheet. color_order: rgb or bgr. flip: none, vertical, horizontal or both."]
        lines += ["cameras:", *(f"  # {quoted(one.key)}: {{color_order: rgb, flip: none}}" for one in cameras)]
    return "\n".join(lines) + "\n"
