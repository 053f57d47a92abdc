"""An account of what is in some recordings and what converting would make of it, without converting."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from PIL import Image

from robodata_pipelines.analysis import previews
from robodata_pipelines.build.offer import Precedent
from robodata_pipelines.errors import BadEpisodeError, RobodataError, storage_faults
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.inputs.folder import FolderInput
from robodata_pipelines.inputs.lerobot import DatasetInput
from robodata_pipelines.inputs.mapped import Intake
from robodata_pipelines.recordings.mapping.columns import FourthChannelVariesError
from robodata_pipelines.recordings.model import Omission
from robodata_pipelines.remarks import Rejection, Remark, reasons, render, warning
from robodata_pipelines.settings.files import config_layers, resolve_settings
from robodata_pipelines.settings.layers import GivenSettings, arguments
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.places import Place, locate


@dataclass(frozen=True)
class EpisodeAccount:
    """One episode, as `inspect` lists it."""

    index: int
    source: str
    frames: int
    task: str


@dataclass(frozen=True)
class KeyAccount:
    """One array of the recordings, and the features that it becomes."""

    key: str
    stored: str
    """The type and shape of one row."""
    features: list[str]
    kind: str = ""
    reason: str = ""
    """Why it is left out, if it is."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """What `inspect` returns: the episodes and keys that it found, and what to know before converting."""

    path: str
    layout: str
    fps: float | None
    episodes: list[EpisodeAccount]
    keys: list[KeyAccount]
    rejected: list[Rejection] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _most_shown: ClassVar[int | None] = 20

    @property
    def frames(self) -> int:
        return sum(episode.frames for episode in self.episodes)


class _DatasetInspection(Inspection):
    """Of a dataset. Its list of episodes is where people look an index up, so a terminal shows all of it."""

    _most_shown = None


@dataclass(frozen=True)
class Look:
    """An inspection with what Dagster needs beside it: a contact sheet, and a fingerprint of the episodes."""

    inspection: Inspection
    remarks: list[Remark]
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
        resolved = resolve_settings(origin, settings, *config_layers(config, storage_options), arguments(fps=fps))
        if write_config and locate(write_config, storage_options).exists():
            raise RobodataError(f"{write_config} exists, and is not overwritten. Choose another name.")
        if contact_sheet and not os.fspath(contact_sheet).lower().endswith((".jpg", ".jpeg", ".png")):
            raise RobodataError(f"The contact sheet {contact_sheet} needs a name that ends in .jpg or .png.")
        seen = look(FolderInput(origin, resolved), bool(contact_sheet), Precedent())
        if not seen.inspection.episodes:
            why = reasons(seen.remarks) or "Its recordings hold no episodes yet."
            raise RobodataError(f"{origin} has no usable episode. {why}")
        if write_config:
            locate(write_config, storage_options).write_bytes(starter_config(seen.inspection).encode())
        if contact_sheet and seen.sheet:
            kind = "PNG" if os.fspath(contact_sheet).lower().endswith(".png") else "JPEG"
            locate(contact_sheet, storage_options).write_bytes(previews.encoded(seen.sheet, kind))
        elif contact_sheet:
            seen.remarks.append(warning("no_camera", "There is no camera, so no contact sheet was written."))
        return render(seen.inspection, seen.remarks)


def look(folder: FolderInput, with_sheet: bool, precedent: Precedent) -> Look:
    source, settings = folder.found, folder.settings
    taken = source.take_in(precedent)
    plan, keys = taken.plan, _keys(taken)
    names = {episode.raw.source: episode.raw.source for episode in plan.episodes}
    if isinstance(source, DatasetInput):
        for stored in source.dataset.episodes:
            record = source.records[stored.index] if source.records else None
            names[f"episode {stored.index}"] = (
                record.source + " (gone)" * record.missing if record else stored.data_file
            )
        keys = {
            name: replace(keys.get(name, KeyAccount(name, "", [name])), stored=f"{one.dtype} {list(one.shape)}")
            for name, one in source.dataset.info.features.items()
        }
    elif plan.episodes and not plan.fps:
        plan.remarks.append(warning("no_rate", source.no_rate()))
    sheet = _sheet(taken, settings) if with_sheet else None
    inspection = (_DatasetInspection if isinstance(source, DatasetInput) else Inspection)(
        path=str(folder.location),
        layout="; ".join(dict.fromkeys(episode.layout for episode in taken.found)),
        fps=float(plan.fps / settings.every_nth) if plan.fps else None,
        episodes=[
            EpisodeAccount(index, names[one.raw.source], one.length, one.tasks[0][0])
            for index, one in enumerate(plan.episodes)
        ],
        keys=list(keys.values()),
    )
    signatures = fingerprint([(one.raw.source, one.raw.signature) for one in plan.episodes])
    state = folder.listing.signature if isinstance(source, DatasetInput) else signatures
    return Look(inspection, plan.remarks, sheet, state, any(episode.label for episode in taken.found))


def _keys(taken: Intake) -> dict[str, KeyAccount]:
    plan = taken.plan
    episodes = [one.raw for one in plan.episodes[:1]] or [one for one in taken.found if one.streams][:1]
    keys = {}
    for stream in (stream for episode in episodes for stream in episode.streams):
        columns = [column for column in plan.columns if any(source.key == stream.key for source in column.inputs)]
        stored = f"{stream.dtype} {list(stream.shape)}" + (f" {stream.form}" if stream.form != "array" else "")
        kind = ", ".join(dict.fromkeys(column.kind for column in columns))
        reason = "" if columns else plan.left_out.get(stream.key, Omission("no episode is usable")).reason
        keys[stream.key] = KeyAccount(
            stream.key, "text" if stream.form == "text" else stored, [one.name for one in columns], kind, reason
        )
    return keys | {
        key: KeyAccount(key, "", [], reason=why.reason) for key, why in plan.left_out.items() if key not in keys
    }


def _sheet(taken: Intake, settings: DatasetSettings) -> Image.Image | None:
    """The pictures as they would be stored, with flips and colour order applied."""
    episodes, remarks = taken.plan.episodes, taken.plan.remarks
    cameras = [one.name for one in taken.plan.columns if one.picture and one.kind != "numeric"][: previews.MOST_CAMERAS]
    rows: dict[str, list[previews.Tile]] = {}
    with taken.reader as reader:
        for index, frame in previews.spread([episode.length for episode in episodes]) if cameras else ():
            episode = episodes[index]
            reader.turn_to(episode.raw.recording)
            for column in (column for column in episode.columns if column.name in cameras):
                try:
                    picture = next(
                        episode.reading(reader, settings.every_nth).pictures(column, range(frame, frame + 1))
                    )
                except BadEpisodeError as error:
                    remarks.append(warning("unreadable", str(error), [episode.raw.source], [column.name]))
                except FourthChannelVariesError as error:
                    text = f"The fourth channel of '{error}' varies after all, so converting will keep it."
                    remarks.append(warning("alpha", text, features=[column.name]))
                else:
                    tile = previews.Tile(picture.copy(), f"episode {index}, frame {frame}")
                    rows.setdefault(column.name, []).append(tile)
    return previews.sheet(rows) if rows else None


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
