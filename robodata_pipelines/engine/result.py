"""What a build reports when it ends."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from robodata_pipelines.analysis.measuring import summaries_in
from robodata_pipelines.engine.blueprint import Blueprint
from robodata_pipelines.engine.card import repo_id
from robodata_pipelines.engine.training import obstacles, train_command
from robodata_pipelines.errors import counted
from robodata_pipelines.manifest.records import Manifest
from robodata_pipelines.remarks import Finding, Level, Rejection, Remark, about, notice, warning
from robodata_pipelines.storage.location import LocalLocation, Location


@dataclass(frozen=True)
class Move:
    """An episode whose index changed. `new` is None if it was removed."""

    source: str
    old: int
    new: int | None


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    """What every build returns: what is published now, what had to be made, and what to know."""

    status: Literal["written", "skipped"]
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


def result_of(blueprint: Blueprint, location: Location, name: str, converted: Collection[str]) -> BuildResult:
    records, info = blueprint.records, blueprint.info
    new = [record for record in records if record.source in converted]
    root = str(location) if isinstance(location, LocalLocation) else "PULLED_FOLDER"
    # ACT learns absolute actions, which relative statistics would normalise wrongly.
    suits_act = not obstacles(info.features) and not blueprint.offer.relative_actions
    return BuildResult(
        status="written",
        path=str(location),
        repo_id=repo_id(name),
        version=blueprint.version,
        episodes=len(records),
        frames=blueprint.frames,
        converted=len(new),
        converted_frames=sum(record.length for record in new),
        reused=len(records) - len(new),
        fps=float(info.fps),
        features={name: feature.to_json() for name, feature in info.features.items()},
        train_command=train_command(info.features, repo_id(name), root) if suits_act else None,
    )


def with_records(remarks: Sequence[Remark], blueprint: Blueprint) -> list[Remark]:
    """The remarks, and what there is to say of the episodes that the next version has."""
    records, info = blueprint.records, blueprint.info
    held = {record.source for record in records}
    remarks = [
        replace(one, text=f"{one.text}. The dataset keeps its earlier copy")
        if one.level == Level.SET_ASIDE and one.episodes[0] in held
        else one
        for one in remarks
    ]
    remarks += [replace(one, episodes=(record.source,)) for record in records for one in record.warnings]
    if kept := [record.source for record in records if record.missing]:
        remarks.append(
            notice("kept", f"`keep_missing` keeps {counted(len(kept), 'episode')} whose recordings are gone.", kept)
        )
    remarks += obstacles(info.features)
    longest = 2048 * info.fps // 1
    if info.videos and (long := [record.source for record in records if record.length > longest]):
        text = (
            "lerobot keeps time in float32, and misses frames after 2,048 s of an episode. Split them with "
            "`episode_length`, or load the dataset with `tolerance_s=1e-3`."
        )
        remarks.append(warning("too_long", text, long))
    return remarks


def black_cameras(manifest: Manifest) -> list[Remark]:
    return [
        about(
            camera,
            warning(
                "black_camera",
                "is black in every sampled frame. Check it, or `drop` it.",
                [manifest.episodes[index].source],
                [camera],
            ),
        )
        for (camera, index), summary in summaries_in(manifest.episodes).items()
        if summary.black == 1 and camera not in manifest.labels
    ]
