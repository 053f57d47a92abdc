"""What a build reports when it ends, with the command that trains on its output."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from robodata_pipelines.dataset.features import ACTION, STATE, Feature
from robodata_pipelines.engine.changes import Change, Move
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.remarks import Finding, Rejection, Remark, about, warning


def repo_id(name: str) -> str:
    """A name that had to be changed gets an ending, so that no two names have one id."""
    plain = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII).strip("_-") or "dataset"
    return f"local/{plain}" if plain == name else f"local/{plain}_{fingerprint(name)[:6]}"


@dataclass(frozen=True)
class MemberTask:
    """The episodes of one member that have the same tasks, which slashes join. `repeats` are counted among them."""

    member: str
    task: str
    episodes: int
    repeats: int
    frames: int


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    """What every build returns: what is published now, what had to be made, and what to know."""

    status: Literal["written", "skipped", "planned"]
    """After a dry run it is `planned`, and the other fields say what the build would give."""
    path: str
    repo_id: str
    version: str = ""
    """Changes when frames, rows or tasks do, and not when only statistics do. Empty if nothing is published."""
    episodes: int = 0
    frames: int = 0
    converted: int = 0
    converted_frames: int = 0
    reused: int = 0
    fps: float = 0
    size_bytes: int = 0
    seconds: float = 0
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    rejected: list[Rejection] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    moved: list[Move] = field(default_factory=list)
    boxes: dict[str, tuple[int, int, int, int]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    train_command: str | None = None
    modality: dict[str, Any] = field(default_factory=dict)
    """For an export: the content of its modality.json."""
    members: list[MemberTask] = field(default_factory=list)
    """For a merge, and for its held-out side: what it holds, by member and task."""
    holdout: "BuildResult | None" = None
    """For a merge: its held-out side, if it has one. That has only its findings; the other remarks are here."""
    _remarks: tuple[Remark, ...] = field(default=(), repr=False, compare=False)
    _would_write: bool = field(default=False, repr=False, compare=False)

    @property
    def sides(self) -> list[tuple[str, MemberTask]]:
        """For a merge: the `members` of the training side, and then of the held-out one."""
        held_out = self.holdout.members if self.holdout else []
        return [("training", row) for row in self.members] + [("held out", row) for row in held_out]

    @property
    def pointers(self) -> list[str]:
        """For an export: how to point openpi and GR00T at it."""
        folder = shlex.quote("PULLED_FOLDER" if "://" in self.path else self.path)
        name = self.repo_id
        link = Path(os.environ.get("HF_LEROBOT_HOME") or "~/.cache/huggingface/lerobot", name).expanduser()
        # An export of the same name in another folder may be linked there already.
        if "://" not in self.path and os.path.exists(link) and link.resolve() != Path(self.path).resolve():
            name += f"_{fingerprint(self.path)[:6]}"
        home = '"${HF_LEROBOT_HOME:-$HOME/.cache/huggingface/lerobot}"'
        return [
            "For openpi, link it to where that looks for datasets:",
            f"  mkdir -p {home}/local && ln -sfn {folder} {home}/{name}",
            f'  Set repo_id="{name}" and prompt_from_task=True in your config, and take the actions from',
            "  'action'. Delete the config's assets=, and run its scripts/compute_norm_stats.py.",
            f"For GR00T, pass --dataset-path {folder}, with a modality config that has these groups and cameras.",
        ]


def _cameras(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """None, unless the dataset also has the action and the state that ACT needs."""
    if not {ACTION, STATE} <= {*features}:
        return {}
    pictures = {name: feature for name, feature in features.items() if feature.is_picture and not feature.is_depth}
    return {name: feature for name, feature in pictures.items() if name.startswith("observation.")}


def obstacles(features: Mapping[str, Feature]) -> list[Remark]:
    """lerobot normalises in a feature's own type, and drops the axis of one that is a single value."""
    remarks = []
    for name in (ACTION, STATE) if _cameras(features) else ():
        shape, dtype = features[name].shape, features[name].dtype
        if not dtype.startswith("float"):
            fault, setting = f"is {dtype}, which lerobot normalises wrongly", "{dtype: float32}"
        elif len(shape) != 1 or shape[0] < 2:
            fault = f"has the shape {list(shape)}, and ACT needs a vector of two or more values"
            setting = "{from: [KEY, KEY]}"
        else:
            continue
        text = f"{fault}. So there is no training command until you set `features: {{{name}: {setting}}}`."
        remarks.append(about(name, warning("untrainable", text, features=[name])))
    return remarks


def train_command(
    features: Mapping[str, Feature], repo: str, root: str, episodes: Sequence[int] | None = None
) -> str | None:
    """lerobot takes every observation as an input, and fails on depth, flags and arrays. Then the inputs are listed.

    lerobot 0.7.1 sends a logged-in user's run to the Hub, and 0.4.4 refuses the flag against that. Both can be offline.
    """
    if not (cameras := _cameras(features)):
        return None
    words = ["HF_HUB_OFFLINE=1", "lerobot-train", f"--dataset.repo_id={repo}", f"--dataset.root={root}"]
    if episodes is not None:
        words.append(f"--dataset.episodes=[{','.join(map(str, episodes))}]")
    words += ["--policy.type=act", "--policy.push_to_hub=false"]
    observed = (name for name, feature in features.items() if feature.is_picture or name.startswith("observation."))
    others = (features[name] for name in observed if name not in cameras)
    if not all(feature.dtype.startswith("float") and len(feature.shape) == 1 for feature in others):
        inputs = {STATE: {"type": "STATE", "shape": features[STATE].shape}}
        for name, camera in cameras.items():
            shape = camera.shape if camera.shape[0] == 3 != camera.shape[2] else (3, *camera.shape[:2])
            inputs[name] = {"type": "VISUAL", "shape": shape}
        words.append(f"--policy.input_features={json.dumps(inputs)}")
    return shlex.join(words)
