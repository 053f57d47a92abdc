"""What the trainers that read v2.1 need of an export: GR00T's groups of joints, and features that they can take."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from robodata_pipelines.dataset.features import ACTION, STATE, Feature
from robodata_pipelines.dataset.v2 import MODALITY
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.recordings.mapping.deltas import ABSOLUTE
from robodata_pipelines.remarks import Remark, about, warning
from robodata_pipelines.settings.sections import Modality
from robodata_pipelines.steps.joint_groups import Groups, Joints, groups_of, reordered
from robodata_pipelines.steps.step import Step

_SIGNALS = {"state": STATE, "action": ACTION}
_TASK = "human.task_description"


@dataclass(frozen=True)
class JointGroups(Step):
    """Writes GR00T's file. The groups come from `modality`, the source's file, or else the joints' names."""

    name = "modality"

    def schema(self, listed: SourceEpisodes) -> SourceEpisodes:
        files = dict(listed.extras.files)
        stored = _read(files.pop(MODALITY).location.read_bytes()) if MODALITY in files else {}
        modality, remarks = _modality(listed, stored)
        extras = replace(listed.extras, files=files, json_files=listed.extras.json_files | {MODALITY: modality})
        remarks = [*listed.remarks, *remarks, *_obstacles(listed.info.features, listed.schema.labels)]
        return replace(listed, extras=extras, remarks=remarks, reported={"modality": modality})


def _modality(listed: SourceEpisodes, stored: Mapping[str, dict[str, Any]]) -> tuple[dict[str, Any], list[Remark]]:
    features = {name: feature.plain for name, feature in listed.info.features.items()}
    modality = {key: section for key, section in stored.items() if key not in ("video", "annotation")}
    modality |= {key: _present(stored[key], features, name) for key, name in _SIGNALS.items() if key in stored}
    groups, remarks = _groups(features, listed.settings.modality, modality)
    for key, spans in groups.items():
        modality[key] = {group: {"start": start, "end": end} for group, (start, end) in spans.items()}
    if ACTION in features and (parts := features[ACTION].relative_parts):
        for group in (group for group in modality.get("action", {}).values() if "original_key" not in group):
            group |= {"absolute": False} if {*parts[group["start"] : group["end"]]} != {ABSOLUTE} else {}
    cameras = [name for name in listed.info.videos if not features[name].is_depth]
    keys = _camera_keys(cameras) | {
        entry.get("original_key", ""): key for key, entry in stored.get("video", {}).items() if isinstance(entry, dict)
    }
    modality["video"] = {keys[name]: {"original_key": name} for name in cameras}
    modality["annotation"] = _annotations(listed, stored.get("annotation", {}))
    return modality, remarks


def _groups(
    features: Mapping[str, Feature], given: Modality, stored: Mapping[str, dict[str, Any]]
) -> tuple[dict[str, Groups], list[Remark]]:
    """For each side whose `stored` groups do not stand."""
    joints, of_settings, of_source = {}, {}, {}
    for key, name in _SIGNALS.items():
        width = features[name].shape[0] if name in features and len(features[name].shape) == 1 else 0
        for group, (start, end) in getattr(given, key).items():
            if not start < end <= width:
                raise RobodataError(
                    f"`modality` gives '{group}' the values {start} to {end} of '{name}', which has {width}. Write "
                    "[start, end], counted from 0 and without the end."
                )
        if width:
            joints[key] = Joints(key, features[name].dimensions, width)
        if getattr(given, key):
            of_settings[key] = getattr(given, key)
        elif width and (spans := _stored_groups(stored.get(key, {}), width)) is not None:
            of_source[key] = spans
    derived, remarks = groups_of(joints, of_settings | of_source), []
    for group in reordered(joints["state"], joints["action"], derived) if len(derived) == 2 else ():
        apart = f"{group}_state"
        derived["state"] = {apart if name == group else name: span for name, span in derived["state"].items()}
        text = (
            f"The state has the joints of '{group}' in another order than the action. Its group is named '{apart}', "
            "so that GR00T does not pair them. For relative actions, give both one order with `from` under `features`."
        )
        remarks.append(warning("not_for_trainers", text))
    return {key: spans for key in _SIGNALS if (spans := (derived | of_settings).get(key))}, remarks


def _stored_groups(groups: Mapping[str, Any], width: int) -> Groups | None:
    """None unless they lie within a feature of this width. One with an `original_key` is about another feature."""
    plain = {name: group for name, group in groups.items() if "original_key" not in group}
    spans = {name: (group.get("start"), group.get("end")) for name, group in plain.items()}
    fit = (isinstance(start, int) and isinstance(end, int) and end <= width for start, end in spans.values())
    return spans if groups and all(fit) else None


def _present(entries: Mapping[str, Any], features: Mapping[str, Feature], column: str) -> dict[str, Any]:
    """Those whose feature the export has. `column` is the template of its name where no `original_key` gives it."""
    valid = {key: entry for key, entry in entries.items() if isinstance(entry, dict)}
    return {key: entry for key, entry in valid.items() if (entry.get("original_key") or column.format(key)) in features}


def _camera_keys(cameras: Sequence[str]) -> dict[str, str]:
    """GR00T N1.5 refuses a camera's name that has a dot."""
    keys = {name: re.sub(r"^observation\.(images\.)?", "", name).replace(".", "_") for name in cameras}
    return keys if len(set(keys.values())) == len(keys) else {name: name.replace(".", "_") for name in cameras}


def _annotations(listed: SourceEpisodes, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The source's own columns of task numbers stay, but do not hide a task that the settings give."""
    settings, task = listed.settings, {"original_key": "task_index"}
    annotations = _present(stored, listed.info.features, "annotation.{}")
    if settings.given("task") or settings.tasks:
        annotations |= {key: task for key in annotations if key.endswith("task_description")}
    return annotations | ({} if _TASK in annotations else {_TASK: task})


def _read(content: bytes) -> dict[str, dict[str, Any]]:
    try:
        return {key: dict(value) for key, value in json.loads(content).items()}
    except (ValueError, TypeError, AttributeError):
        raise RobodataError(f"The source's {MODALITY} is not valid. Correct or delete it.") from None


def _obstacles(features: Mapping[str, Feature], labels: Sequence[str]) -> Iterator[Remark]:
    for name, feature in features.items():
        if feature.is_picture and feature.is_depth:
            text = f"is depth, which neither openpi nor GR00T takes. Set `drop: [{name}]`."
        elif name in labels:
            text = f"holds labels, which neither trainer takes. Set `drop: [{name}]`, or `kinds: {{{name}: camera}}`."
        elif feature.relative_to:
            text = "is relative already. Turn off GR00T's relative actions, and openpi's `DeltaActions`."
        elif feature.dtype == "image":
            text = f"is stored as images, and GR00T takes only video. Set `cameras: {{{name}: {{storage: video}}}}`."
        elif feature.is_number and len(feature.shape) > 1:
            text = f"has several axes, as a point cloud has, and GR00T fails on that. Set `drop: [{name}]`."
        else:
            continue
        yield about(name, warning("not_for_trainers", text, features=[name]))
    for name in (name for name in _SIGNALS.values() if name not in features):
        yield about(name, warning("not_for_trainers", "is missing, and GR00T needs it. Set `rename` or `features`."))
