"""`robodata build`: all of a lab's stale work, once, without Dagster."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.lab.assets import CROPPED, LEROBOT, STATS
from robodata_pipelines.lab.config import LabConfig, partition_key
from robodata_pipelines.lab.outputs import read_output
from robodata_pipelines.lab.situation import look_around
from robodata_pipelines.lab.staleness import judge
from robodata_pipelines.lab.steps import Steps
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.recordings.discovery import require
from robodata_pipelines.remarks import Rejection, Remark, render


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `robodata build` did for one dataset. `reasons` says for each asset that was stale why it was."""

    status: Literal["written", "skipped"]
    name: str
    path: str
    reasons: dict[str, str]
    note: str
    episodes: int
    frames: int
    converted: int
    rejected: list[Rejection] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def chosen(lab: LabConfig, names: Sequence[str]) -> list[str]:
    """The partition keys for these names, or all."""
    require(lab.raw)
    keys = {key: key for key in sorted({*lab.entries, *lab.published})}
    known = {name: key for key, name in lab.entries.items()} | keys
    wanted = [name if name in known else partition_key(name.rstrip("/")) for name in names]
    for name, key in zip(names, wanted, strict=True):
        if key not in known:
            raise RobodataError(f"{lab.file} describes no dataset '{name}'. {suggest(name, keys)}")
    return [key for key in keys if not names or key in {known[one] for one in wanted}]


def build_stale(lab: LabConfig, key: str, progress: OnProgress | None) -> Report:
    """Like the nightly tick, it also looks into the outputs."""
    steps, verdict = Steps(lab, key, True, progress), judge(look_around(lab, key, thorough=True))
    reasons, remarks, converted, statuses = dict(verdict.stale), list[Remark](verdict.set_aside), 0, set[str]()
    if LEROBOT in reasons:
        built = steps.convert()
        remarks, converted, statuses = list(built._remarks), built.converted, {built.status}
    now = look_around(lab, key, thorough=True) if LEROBOT in reasons else None
    # What has landed meanwhile is for the next call, and must not keep this one from finishing the dataset.
    stale = judge(replace(now, recordings=None)).stale if now else reasons
    if STATS in stale:
        steps.stats()
        statuses.add("written")
    if CROPPED in stale:
        cropped = steps.crop()[0]
        remarks, statuses = (
            [*remarks, *(one for one in cropped._remarks if one not in remarks)],
            statuses | {cropped.status},
        )
    output = read_output(steps.dataset.lerobot)
    report = Report(
        status="written" if "written" in statuses else "skipped",
        name=key,
        path=str(steps.dataset.lerobot),
        reasons={asset: text for asset, text in reasons.items() if asset in stale or asset not in (STATS, CROPPED)},
        note=verdict.note,
        episodes=output.episodes,
        frames=output.frames,
        converted=converted,
    )
    return render(report, remarks)
