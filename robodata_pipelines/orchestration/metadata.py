"""What a materialization shows. Users' text goes into tables and text values, or is escaped, so it stays text."""

import base64
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg
import numpy as np
import yaml
from PIL import Image

from robodata_pipelines.analysis import previews
from robodata_pipelines.dataset.card import escape_markdown
from robodata_pipelines.dataset.features import BOOKKEEPING
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import some
from robodata_pipelines.lab.config import LabDataset
from robodata_pipelines.lab.datasets import AppliedSettings
from robodata_pipelines.lab.ports import review_link
from robodata_pipelines.lab.staleness import settings_of
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.operations.inspect import Inspection
from robodata_pipelines.operations.report import MEMBER, TASK, grouped
from robodata_pipelines.operations.stats import StatsResult
from robodata_pipelines.remarks import Finding, Level, Remark
from robodata_pipelines.settings.layers import folder_layers
from robodata_pipelines.settings.merge_options import MergeSettings
from robodata_pipelines.settings.options import DatasetSettings

Metadata = dict[str, Any]
_MOST_ROWS = 100
_MARKUP = re.compile(r"[^\w .,;!?'()/+=%-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)
"""All but harmless signs. An underscore is one within a word."""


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
        shown["set_aside"] = table(["Source", "Reason"], [(episode.source, episode.reason) for episode in rejected])
    return shown


def of_findings(place: str, remarks: Sequence[Remark]) -> Metadata:
    """For the output at this path or URL. Each episode's name leads to it on the review page, if that runs."""
    kind, key = place.split("/")[-2:]
    link, findings = review_link(kind, key), [remark for remark in remarks if remark.level == Level.FINDING]
    shown: Metadata = {"review": dg.MetadataValue.url(link)} if link else {}
    rows = []
    for finding in map(Finding.of, findings[:_MOST_ROWS]):
        name = escape_markdown(finding.source or "")
        if link and finding.source:
            name = f"[{name}]({review_link(kind, key, finding.source)})"
        rows.append(f"- {f'{name}: ' if name else ''}{escape_markdown(finding.message)}")
    rows += [f"- and {len(findings) - _MOST_ROWS} more"] * (len(findings) > _MOST_ROWS)
    return shown | ({"findings": dg.MetadataValue.md("\n".join(rows))} if rows else {})


def of_recordings(inspection: Inspection, sheet: Image.Image | None) -> Metadata:
    keys = [(key.key, key.stored, ", ".join(key.features) or f"left out: {key.reason}") for key in inspection.keys]
    episodes = [(episode.source, episode.frames, episode.task, episode.task_from) for episode in inspection.episodes]
    return {
        "layout": dg.MetadataValue.text(inspection.layout),
        "episodes": len(episodes),
        "frames": inspection.frames,
        "keys": table(["Key", "Stored as", "Becomes"], keys),
        "episode_list": table(["Source", "Frames", "Task", "Task from"], episodes),
        **({"contact_sheet": picture(sheet)} if sheet else {}),
        **of_remarks(inspection),
        "path": dg.MetadataValue.path(inspection.path),
    }


def of_changes(result: BuildResult) -> Metadata:
    rows = [(change.change, change.episode, change.source, change.reason) for change in result.changes]
    return {"changes": table(["Change", "Episode", "Source", "Reason"], rows)} if rows else {}


def of_groups(dataset: Dataset, names: Sequence[str]) -> Metadata:
    """What `robodata report` gives by each of these names."""
    entries, shown = Snapshot.require(dataset.root).entries, {}
    for name in names:
        groups = grouped(entries, float(dataset.info.fps), [name])
        rows = [(each[name], each["episodes"], each["frames"], round(each["seconds"] / 3600, 5)) for each in groups]
        shown[f"{name}s"] = table([name.capitalize(), "Episodes", "Frames", "Hours"], rows)
    return shown


def of_build(result: BuildResult, dataset: Dataset, by: Sequence[str] = (TASK,)) -> Metadata:
    features = [(name, feature.dtype, list(feature.shape)) for name, feature in dataset.info.features.items()]
    columns = [dg.TableColumn(name, f"{dtype} {shape}") for name, dtype, shape in features]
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
        **of_groups(dataset, by),
        "features": table(["Feature", "Type", "Shape"], features),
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
    shown = of_build(result, dataset, (TASK, MEMBER))
    rows = [(side, row.member, row.task, row.episodes, row.repeats, row.frames) for side, row in result.sides]
    shown["sides"] = table(["Side", "Member", "Task", "Episodes", "Repeats", "Frames"], rows)
    if held := result.holdout:
        shown |= {"held_out_episodes": held.episodes, "held_out_path": dg.MetadataValue.path(held.path)}
    values = settings.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    return shown | {"settings": dg.MetadataValue.md(_yaml(values))}


def of_export(result: BuildResult) -> Metadata:
    signals = ((key, result.modality.get(key, {})) for key in ("state", "action"))
    groups = [(key, name, span.get("start"), span.get("end")) for key, spans in signals for name, span in spans.items()]
    return {
        "status": result.status,
        "episodes": result.episodes,
        "frames": result.frames,
        "episodes_exported": result.converted,
        "groups": table(["Of", "Group", "Start", "End"], groups),
        **of_changes(result),
        **of_remarks(result),
        "path": dg.MetadataValue.path(result.path),
        "how_to_train": dg.MetadataValue.md(_code("\n".join(result.pointers))),
    }


def of_stats(result: StatsResult, dataset: Dataset) -> Metadata:
    keys = ("min", "q01", "q10", "q50", "q90", "q99", "max", "mean", "std")
    features = {name: stats for name, stats in result.features.items() if name not in BOOKKEEPING} or result.features
    shown: Metadata = {"episodes": result.episodes, "frames": result.frames}
    shown["distributions"] = picture(previews.distributions(features, dataset.info.features), "PNG")
    for name, stats in list(features.items())[:40]:
        rows = np.array([np.ravel(stats[key]) for key in keys]).T
        dimension = dataset.info.features[name].dimension
        labelled = [(dimension(index), *(f"{value:.5g}" for value in row)) for index, row in enumerate(rows)]
        shown[f"stats of {name}"] = table(["Dimension", *keys], labelled)
    return shown | of_remarks(result) | {"path": dg.MetadataValue.path(result.stats_path)}


def of_settings(asset: str, settings: DatasetSettings) -> Metadata:
    values = settings_of(asset, settings)
    return {"settings": dg.MetadataValue.md(_yaml(values) if values else "Every setting is at its default.")}


def of_applied(asset: str, section: str, dataset: LabDataset, applied: AppliedSettings) -> Metadata:
    """Which settings an asset used, where they came from, and how to keep those from the Launchpad."""
    shown, overrides = of_settings(asset, applied.settings), applied.inputs.overrides
    if not overrides:
        ended = f" The Launchpad's options have ended: {json.dumps(applied.ended)}" * bool(applied.ended)
        return shown | {"settings_from": dg.MetadataValue.text(f"The settings files.{ended}")}
    origin = (
        f"The Launchpad ({some(overrides)}), over the settings files. Every later run keeps these options, until "
        f"`{section}` changes in the files or a run has `reset: true`."
    )
    # The folder's own file outranks robodata.yaml.
    is_in_folder = any(section in layer.values for layer in folder_layers(dataset.raw))
    file = "the dataset.yaml in its raw folder" if is_in_folder else "robodata.yaml"
    # With `merges:`, an entry that is added at the end of robodata.yaml later is still a merge.
    in_lab = [f"datasets: {_inert({dataset.key: {section: overrides}})}", "merges:"]
    lines = [f"{section}: {_inert(overrides)}"] if is_in_folder else in_lab
    # It is YAML both as the page shows it, and as the Copy button takes it. The file's last line may have no end.
    text = "\n" + "\n\n".join([f"#### # To keep these options, paste this at the end of {file}", *lines]) + "\n"
    return shown | {
        "settings_from": dg.MetadataValue.text(origin),
        "make_permanent": dg.MetadataValue.md(text),
    }


def _inert(value: object) -> str:
    """YAML on one line, in which Markdown finds nothing to format."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_inert(key)}: {_inert(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inert, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    text = _MARKUP.sub(lambda sign: f"\\U{code:08x}" if (code := ord(sign[0])) > 0xFFFF else f"\\u{code:04x}", value)
    return text if re.fullmatch(r"\w[\w.-]*", text) and yaml.safe_load(text) == text else f'"{text}"'


def _yaml(values: Mapping[str, Any]) -> str:
    text = yaml.safe_dump(values, default_flow_style=None, allow_unicode=True, sort_keys=False)
    if text.startswith("{"):
        text = yaml.safe_dump(values, allow_unicode=True, sort_keys=False)
    return _code(text)


def _code(text: str) -> str:
    """Indented, since the Copy button would take a fence along."""
    return textwrap.indent(text, "    ")
