"""`robodata build`: all of a lab's stale work, once, without Dagster. Like the nightly tick, it looks into outputs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.lab.config import LabConfig, partition_key
from robodata_pipelines.lab.datasets import DatasetBuilder, read_state
from robodata_pipelines.lab.merges import LabMerge
from robodata_pipelines.lab.outputs import read_output
from robodata_pipelines.lab.staleness import CROPPED, EXPORTED, LEROBOT, MERGED, STATS, Staleness
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import Finding, Level, Rejection, Remark, render
from robodata_pipelines.storage.location import Location


@dataclass(frozen=True, kw_only=True)
class LabReport:
    """What `robodata build` did for one dataset or merge. `reasons` says for each stale asset why it was."""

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
    findings: list[Finding] = field(default_factory=list)
    _remarks: tuple[Remark, ...] = field(default=(), repr=False, compare=False)


Work = Callable[[OnProgress | None], LabReport]


def select_work(names: Sequence[str], allow_removal: bool = False) -> tuple[list[tuple[str, Work]], list[str]]:
    """The work for these names or for all, with datasets before merges; and warnings. A merge brings its members."""
    lab = LabConfig.load()
    lab.require_raw()
    datasets, merges = sorted({*lab.entries, *lab.published}), sorted(lab.merges)
    keys = {name: key for key, name in lab.entries.items()} | {key: key for key in (*datasets, *merges)}
    wanted = set()
    for name in names:
        if not (key := keys.get(name.rstrip("/")) or keys.get(partition_key(name))):
            raise RobodataError(
                f"{lab.file} describes no dataset or merge '{name}'. {suggest(name, datasets + merges)}"
            )
        wanted.add(key)
        # A mistake in the merge is reported when its turn comes.
        with suppress(RobodataError):
            wanted.update(LabMerge(lab, key).datasets if key in merges else ())
    work: list[tuple[str, Work]] = [(key, partial(_dataset, lab, key, allow_removal)) for key in datasets]
    work += [(key, partial(_merge, lab, key, allow_removal)) for key in merges]
    warnings = lab.unused_sections() + [f"{lab.raw} holds no datasets."] * (not work)
    return [(key, action) for key, action in work if not names or key in wanted], warnings


def _dataset(lab: LabConfig, key: str, allow_removal: bool, progress: OnProgress | None) -> LabReport:
    builder, state = DatasetBuilder(lab, key, True, progress), read_state(lab, key, True, allow_removal)
    staleness, built = state.staleness(), None
    if LEROBOT in staleness.stale:
        builder.check_archive()
        built, state = builder.convert(allow_removal=allow_removal), read_state(lab, key, thorough=True)
    later = state.stale_downstream()
    if STATS in later:
        builder.stats()
        # The crop follows a new choice of actions.
        later |= read_state(lab, key).stale_downstream()
    for asset in {STATS, CROPPED} - later.keys():
        staleness.stale.pop(asset, None)
    report = _report(key, builder.dataset.lerobot, staleness, built, builder.crop()[0] if CROPPED in later else None)
    return replace(report, status="written") if STATS in later else report


def _merge(lab: LabConfig, key: str, allow_removal: bool, progress: OnProgress | None) -> LabReport:
    merge = LabMerge(lab, key)
    staleness = merge.read_state(thorough=True, waits=not allow_removal).staleness()
    built = merge.build(True, progress, allow_removal=allow_removal)[0] if MERGED in staleness.stale else None
    is_due = merge.read_state(thorough=True).stale_export() if built else EXPORTED in staleness.stale
    if not is_due:
        staleness.stale.pop(EXPORTED, None)
    return _report(key, merge.place, staleness, built, merge.export(progress) if is_due else None)


def _report(
    key: str, place: Location, staleness: Staleness, built: BuildResult | None, copy: BuildResult | None
) -> LabReport:
    """`copy` is the crop or the export, if one was built."""
    output = read_output(place)
    report = LabReport(
        status="written" if any(result.status == "written" for result in (built, copy) if result) else "skipped",
        name=key,
        path=str(place),
        reasons=staleness.stale,
        note=staleness.note,
        episodes=output.episodes,
        frames=output.frames,
        converted=built.converted if built else 0,
    )
    # A crop or an export repeats the findings of its source.
    later = [remark for remark in copy._remarks if remark.level != Level.FINDING] if copy else []
    if built and built.holdout:
        # Their indices are those of another dataset.
        later += [replace(remark, spot=None) for remark in built.holdout._remarks if remark.spot]
    return render(report, [*(built._remarks if built else staleness.remarks), *later])
