"""What a materialization shows. Users' text goes into tables and text values, or is escaped, so it stays text."""

import base64
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg
import numpy as np
import yaml
from PIL import Image

from robodata_pipelines.analysis import previews
from robodata_pipelines.dataset.features import BOOKKEEPING
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import some
from robodata_pipelines.lab.assets import settings_of
from robodata_pipelines.lab.config import LabDataset
from robodata_pipelines.lab.ports import review_link
from robodata_pipelines.lab.steps import Applied
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.operations.inspect import InspectionDetails
from robodata_pipelines.operations.stats import StatsResult
from robodata_pipelines.remarks import Finding, Level, Remark, render
from robodata_pipelines.settings.files import folder_layers
from robodata_pipelines.settings.options import DatasetSettings, MergeSettings
from robodata_pipelines.writers.card import escape_markdown

Metadata = dict[str, Any]
_MOST_ROWS = 100


def table(header: list[str], rows: Sequence[Sequence[object]]) -> dg.MetadataValue[Any]:
    """The event log keeps every one of these for good, so they are cut short."""
    shown = list(rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        shown.append([f"and {len(rows) - _MOST_ROWS} more", *[""] * (len(header) - 1)])
    records = [dg.TableRecord({name: str(cell) for name, cell in zip(header, row, strict=True)}) for row in shown]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in header]))


def picture(image: Image.Image, kind: str = "JPEG") -> dg.MetadataValue[Any]:
    content = base64.b64encode(previews.encoded(image, kind)).decode()
    return dg.MetadataValue.md(f"![preview](data:image/{kind.lower()};base64,{content})")


def bullets(texts: Sequence[str]) -> dg.MetadataValue[Any]:
    return dg.MetadataValue.md("\n".join(f"- {escape_markdown(text)}" for text in texts[:_MOST_ROWS]))


def of_remarks(result: Any) -> Metadata:
    shown: Metadata = {
        key: bullets(texts) for key in ("notices", "warnings", "waiting") if (texts := getattr(result, key, ()))
    }
    if rejected := getattr(result, "rejected", ()):
        shown["set_aside"] = table(["Source", "Reason"], [(one.source, one.reason) for one in rejected])
    return shown


def of_findings(place: str, remarks: Sequence[Remark]) -> Metadata:
    """For the output at this path or URL. Each episode's name leads to it on the review page, if that runs."""
    kind, key = place.split("/")[-2:]
    link, found = review_link(kind, key), [one for one in remarks if one.level == Level.FINDING]
    shown: Metadata = {"review": dg.MetadataValue.url(link)} if link else {}
    rows = []
    for one in map(Finding.of, found[:_MOST_ROWS]):
        name = one.source and (
            f"[{escape_markdown(one.source)}]({review_link(kind, key, one.source)})"
            if link
            else escape_markdown(one.source)
        )
        rows.append(f"- {f'{name}: ' if name else ''}{escape_markdown(one.message)}")
    rows += [f"- and {len(found) - _MOST_ROWS} more"] * (len(found) > _MOST_ROWS)
    return shown | ({"findings": dg.MetadataValue.md("\n".join(rows))} if rows else {})


def of_recordings(details: InspectionDetails) -> Metadata:
    found = render(details.inspection, details.remarks)
    keys = [(one.key, one.stored, ", ".join(one.features) or f"left out: {one.reason}") for one in found.keys]
    return {
        "layout": dg.MetadataValue.text(found.layout),
        "episodes": len(found.episodes),
        "frames": found.frames,
        "keys": table(["Key", "Stored as", "Becomes"], keys),
        "episode_list": table(
            ["Source", "Frames", "Task", "Task from"],
            [(one.source, one.frames, one.task, one.task_from) for one in found.episodes],
        ),
        **({"contact_sheet": picture(details.sheet)} if details.sheet else {}),
        **of_remarks(found),
        "path": dg.MetadataValue.path(found.path),
    }


def of_changes(result: BuildResult) -> Metadata:
    rows = [(change.change, change.episode, change.source, change.reason) for change in result.changes]
    return {"changes": table(["Change", "Episode", "Source", "Reason"], rows)} if rows else {}


def of_build(result: BuildResult, dataset: Dataset) -> Metadata:
    features = dataset.info.features
    columns = [dg.TableColumn(name, f"{one.dtype} {list(one.shape)}") for name, one in features.items()]
    root = "PULLED_FOLDER" if "://" in result.path else result.path
    shown: Metadata = {
        "status": result.status,
        "episodes": result.episodes,
        "frames": result.frames,
        "hours": round(result.frames / float(dataset.info.fps) / 3600, 5),
        "size_mb": round(sum(entry.size for entry in dataset.files.values()) / 1e6, 2),
        "episodes_encoded": result.converted,
        "episodes_reused": result.reused,
        "frames_per_second": round(result.converted_frames / max(result.seconds, 1e-3), 1),
        "features": table(
            ["Feature", "Type", "Shape"], [(name, one.dtype, list(one.shape)) for name, one in features.items()]
        ),
        **({"contact_sheet": picture(sheet)} if (sheet := previews.contact_sheet(dataset)) else {}),
        **of_remarks(result),
        **of_findings(result.path, result._remarks),
        "path": dg.MetadataValue.path(result.path),
        **({"pull": dg.MetadataValue.text(f"robodata pull {result.path} {root}")} if root != result.path else {}),
        "load": dg.MetadataValue.text(
            "from lerobot.datasets.lerobot_dataset import LeRobotDataset; "
            f"dataset = LeRobotDataset({result.repo_id!r}, root={root!r})"
        ),
        "dagster/partition_row_count": result.frames,
        "dagster/column_schema": dg.TableSchema(columns),
    }
    if result.train_command:
        shown["train"] = dg.MetadataValue.text(result.train_command)
    shown |= of_changes(result)
    if result.moved:
        rows = [(move.source, move.old, "removed" if move.new is None else move.new) for move in result.moved]
        shown["changed_indices"] = table(["Source", "Old index", "New index"], rows)
    return shown


def of_merge(result: BuildResult, dataset: Dataset, settings: MergeSettings) -> Metadata:
    members = Counter(entry.member for entry in Snapshot.require(dataset.root).entries)
    shown = of_build(result, dataset) | {"members": table(["Member", "Episodes"], list(members.items()))}
    if held := result.holdout:
        shown |= {"held_out_episodes": held.episodes, "held_out_path": dg.MetadataValue.path(held.path)}
    values = settings.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    return shown | {"settings": dg.MetadataValue.md(_yaml(values))}


def of_export(result: BuildResult) -> Metadata:
    signals = ((key, result.modality.get(key, {})) for key in ("state", "action"))
    groups = [(key, name, one.get("start"), one.get("end")) for key, own in signals for name, one in own.items()]
    return {
        "status": result.status,
        "episodes": result.episodes,
        "frames": result.frames,
        "episodes_exported": result.converted,
        "groups": table(["Of", "Group", "Start", "End"], groups),
        **of_changes(result),
        **of_remarks(result),
        "path": dg.MetadataValue.path(result.path),
        "how_to_train": dg.MetadataValue.md(_fenced("\n".join(result.pointers) + "\n", "text")),
    }


def of_stats(result: StatsResult, dataset: Dataset) -> Metadata:
    keys = ("min", "q01", "q10", "q50", "q90", "q99", "max", "mean", "std")
    features = {name: one for name, one in result.features.items() if name not in BOOKKEEPING} or result.features
    shown: Metadata = {"episodes": result.episodes, "frames": result.frames}
    shown["distributions"] = picture(previews.distributions(features, dataset.info.features), "PNG")
    for name, stats in list(features.items())[:40]:
        rows = np.array([np.ravel(stats[key]) for key in keys]).T
        labelled = [
            (dataset.info.features[name].dimension(n), *(f"{value:.5g}" for value in row)) for n, row in enumerate(rows)
        ]
        shown[f"stats of {name}"] = table(["Dimension", *keys], labelled)
    return shown | of_remarks(result) | {"path": dg.MetadataValue.path(result.stats_path)}


def of_settings(asset: str, settings: DatasetSettings) -> Metadata:
    values = settings_of(asset, settings)
    return {"settings": dg.MetadataValue.md(_yaml(values) if values else "Every setting is at its default.")}


def of_applied(asset: str, section: str, dataset: LabDataset, applied: Applied) -> Metadata:
    """Which settings a step used, where they came from, and how to keep those from the Launchpad."""
    shown, overrides = of_settings(asset, applied.settings), applied.inputs.overrides
    if not overrides:
        ended = f" The Launchpad's options have ended: {json.dumps(applied.ended)}" * bool(applied.ended)
        return shown | {"settings_from": dg.MetadataValue.text(f"The settings files.{ended}")}
    origin = (
        f"The Launchpad ({some(overrides)}), over the settings files. Every later run keeps these options, until "
        f"`{section}` changes in the files or a run has `reset: true`."
    )
    values: dict[str, Any] = {section: dict(overrides)}
    # The folder's own file outranks robodata.yaml.
    is_in_folder = any(section in layer.values for layer in folder_layers(dataset.raw))
    file = "the dataset.yaml in its raw folder" if is_in_folder else "robodata.yaml"
    text = _yaml(values if is_in_folder else {"datasets": {dataset.key: values}})
    return shown | {
        "settings_from": dg.MetadataValue.text(origin),
        "make_permanent": dg.MetadataValue.md(f"To keep these options, paste this at the end of {file}:\n\n{text}"),
    }


def _yaml(values: Mapping[str, Any]) -> str:
    text = yaml.safe_dump(values, default_flow_style=None, allow_unicode=True, sort_keys=False)
    if text.startswith("{"):
        text = yaml.safe_dump(values, allow_unicode=True, sort_keys=False)
    return _fenced(text, "yaml")


def _fenced(text: str, language: str) -> str:
    """In a fence that no text inside can close."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text}{fence}"
