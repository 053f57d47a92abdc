"""What the trainers that read v2.1 need of an export: GR00T's groups of joints, and features that they can take."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from robodata_pipelines.dataset.features import ACTION, STATE, Feature, task_columns
from robodata_pipelines.dataset.v2 import MODALITY
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.remarks import Remark, about, warning
from robodata_pipelines.steps.step import Step

_SIGNALS = {"state": STATE, "action": ACTION}
_SIDE = re.compile(r"left|right", re.IGNORECASE)
_PARTS = {
    "gripper": "grip|finger",
    "hand": "hand",
    "base": "base_|wheel",
    "head": "head|neck",
    "leg": "leg|knee|ankle|hip",
}


@dataclass(frozen=True)
class JointGroups(Step):
    """Writes GR00T's file. The groups come from `modality`, the source's file, or else the joints' names."""

    name = "modality"

    def schema(self, listed: SourceEpisodes) -> SourceEpisodes:
        files = dict(listed.extras.files)
        stored = _read(files.pop(MODALITY).location.read_bytes()) if MODALITY in files else {}
        modality = _modality(listed, stored)
        extras = replace(listed.extras, files=files, json_files=listed.extras.json_files | {MODALITY: modality})
        remarks = [*listed.remarks, *_obstacles(listed.info.features, listed.schema.labels)]
        return replace(listed, extras=extras, remarks=remarks, reported={"modality": modality})


def _modality(listed: SourceEpisodes, stored: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    features, given = {name: feature.plain for name, feature in listed.info.features.items()}, listed.settings.modality
    modality = {key: section for key, section in stored.items() if key not in ("video", "annotation")}
    for key, name in _SIGNALS.items():
        width = features[name].shape[0] if name in features and len(features[name].shape) == 1 else 0
        for group, (start, end) in getattr(given, key).items():
            if not start < end <= width:
                raise RobodataError(
                    f"`modality` gives '{group}' the values {start} to {end} of '{name}', which has {width}. Write "
                    "[start, end], counted from 0 and without the end."
                )
        if getattr(given, key) or (width and not _fits(stored.get(key), width)):
            groups = getattr(given, key) or groups_of(features[name].dimensions, width, key)
            modality[key] = {group: {"start": start, "end": end} for group, (start, end) in groups.items()}
    cameras = [name for name in listed.info.videos if not features[name].is_depth]
    keys = {name: name.removeprefix("observation.images.") for name in cameras}
    keys |= {
        entry.get("original_key", ""): key for key, entry in stored.get("video", {}).items() if isinstance(entry, dict)
    }
    modality["video"] = {keys[name]: {"original_key": name} for name in cameras}
    tasks = {"human.task_description": {"original_key": "task_index"}}
    modality["annotation"] = stored["annotation"] if task_columns(features) and stored.get("annotation") else tasks
    return modality


def _read(content: bytes) -> dict[str, dict[str, Any]]:
    try:
        return {key: dict(value) for key, value in json.loads(content).items()}
    except (ValueError, TypeError, AttributeError):
        raise RobodataError(f"The source's {MODALITY} is not valid. Correct or delete it.") from None


def _fits(groups: Mapping[str, Any] | None, width: int) -> bool:
    """Whether stored groups lie within a feature of this width. One with an `original_key` is about another feature."""
    plain = (group for group in (groups or {}).values() if isinstance(group, dict) and "original_key" not in group)
    return bool(groups) and all(isinstance(group.get("end"), int) and group["end"] <= width for group in plain)


def groups_of(names: tuple[str, ...], width: int, whole: str) -> dict[str, tuple[int, int]]:
    """Neighbouring joints of one side and body part form a group. Joined keys have given their values their names."""
    stems = [re.sub(r"_\d+$", "", name) for name in names]
    is_joined = len(set(stems)) > 1 and all(stem != name for stem, name in zip(stems, names, strict=True))

    def group(name: str) -> str:
        part = next((part for part, words in _PARTS.items() if re.search(words, name, re.IGNORECASE)), "arm")
        return f"{side[0].lower()}_{part}" if (side := _SIDE.search(name)) else part

    groups, start = dict[str, tuple[int, int]](), 0
    for name, run in itertools.groupby(stems if is_joined else map(group, names)):
        end = start + len(list(run))
        groups[f"{name}_{start}" if name in groups else name], start = (start, end), end
    return groups if len(groups) > 1 else {"arm" if names else whole: (0, width)}


def _obstacles(features: Mapping[str, Feature], labels: Sequence[str]) -> Iterator[Remark]:
    for name, feature in features.items():
        if feature.is_picture and feature.is_depth:
            text = f"is depth, which neither openpi nor GR00T takes. Set `drop: [{name}]`."
        elif name in labels:
            text = f"holds labels, which neither trainer takes. Set `drop: [{name}]`, or `kinds: {{{name}: camera}}`."
        elif feature.dtype == "image":
            text = f"is stored as images, and GR00T takes only video. Set `cameras: {{{name}: {{storage: video}}}}`."
        elif feature.is_number and len(feature.shape) > 1:
            text = f"has several axes, as a point cloud has, and GR00T fails on that. Set `drop: [{name}]`."
        else:
            continue
        yield about(name, warning("not_for_trainers", text, features=[name]))
    for name in (name for name in _SIGNALS.values() if name not in features):
        yield about(name, warning("not_for_trainers", "is missing, and GR00T needs it. Set `rename` or `features`."))
