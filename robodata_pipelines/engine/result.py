"""What a build reports when it ends."""

import re
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

from robodata_pipelines.engine.changes import Change, Move
from robodata_pipelines.remarks import Finding, Rejection, Remark


def repo_id(name: str) -> str:
    return "local/" + (re.sub(r"[^\w-]+", "_", name, flags=re.ASCII).strip("_-") or "dataset")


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
    holdout: "BuildResult | None" = None
    """For a merge: its held-out side, if it has one. It has only its findings; all other remarks are in this result."""
    _remarks: tuple[Remark, ...] = field(default=(), repr=False, compare=False)
    _would_write: bool = field(default=False, repr=False, compare=False)

    @property
    def pointers(self) -> list[str]:
        """For an export: how to point openpi and GR00T at it."""
        folder = shlex.quote("PULLED_FOLDER" if "://" in self.path else self.path)
        home = '"${HF_LEROBOT_HOME:-$HOME/.cache/huggingface/lerobot}"'
        return [
            "For openpi, link it to where that looks for datasets:",
            f"  mkdir -p {home}/local && ln -sfn {folder} {home}/{self.repo_id}",
            f'  Set repo_id="{self.repo_id}" and prompt_from_task=True in your config, and take the actions from',
            "  'action'. Then run its scripts/compute_norm_stats.py.",
            f"For GR00T, pass --dataset-path {folder}, with a modality config that has these groups and cameras.",
        ]
