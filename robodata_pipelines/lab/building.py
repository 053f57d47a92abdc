"""`robodata build`: all of a lab's stale work, once, without Dagster. Like the nightly tick, it looks into outputs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.lab.assets import CROPPED, EXPORTED, LEROBOT, MERGED, STATS
from robodata_pipelines.lab.config import LabConfig, partition_key
from robodata_pipelines.lab.merges import LabMerge
from robodata_pipelines.lab.outputs import read_output
from robodata_pipelines.lab.situation import look_around
from robodata_pipelines.lab.staleness import Verdict, judge, judge_merge, stale_downstream, stale_export
from robodata_pipelines.lab.steps import Steps
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import Finding, Level, Rejection, Remark, render
from robodata_pipelines.storage.location import Location


@dataclass(frozen=True, kw_only=True)
class Report:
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


Work = Callable[[OnProgress | None], Report]


def chosen(names: Sequence[str]) -> tuple[list[tuple[str, Work]], list[str]]:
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
    work: list[tuple[str, Work]] = [(key, partial(_dataset, lab, key)) for key in datasets]
    work += [(key, partial(_merge, lab, key)) for key in merges]
    warnings = lab.unused_sections() + [f"{lab.raw} holds no datasets."] * (not work)
    return [one for one in work if not names or one[0] in wanted], warnings


def _dataset(lab: LabConfig, key: str, progress: OnProgress | None) -> Report:
    steps, now = Steps(lab, key, True, progress), look_around(lab, key, thorough=True)
    verdict, built = judge(now), None
    if LEROBOT in verdict.stale:
        steps.check_archive()
        built, now = steps.convert(), look_around(lab, key, thorough=True)
    later, has_written = stale_downstream(now), False
    if STATS in later:
        has_written = bool(steps.stats())
        # The crop follows a new choice of actions.
        later |= stale_downstream(look_around(lab, key))
    cropped = steps.crop()[0] if CROPPED in later else None
    reasons = {asset: text for asset, text in verdict.stale.items() if asset in later or asset not in (STATS, CROPPED)}
    has_written |= bool(cropped and cropped.status == "written")
    return _report(
        key, steps.dataset.lerobot, verdict, reasons, built, has_written, cropped._remarks if cropped else ()
    )


def _merge(lab: LabConfig, key: str, progress: OnProgress | None) -> Report:
    merge = LabMerge(lab, key)
    verdict = judge_merge(merge.look_around(thorough=True))
    built = merge.build(True, progress)[0] if MERGED in verdict.stale else None
    is_due = stale_export(merge.look_around(thorough=True)) if built else EXPORTED in verdict.stale
    exported = merge.export(progress) if is_due else None
    reasons = {asset: text for asset, text in verdict.stale.items() if asset == MERGED or exported}
    has_written, more = (exported.status == "written", exported._remarks) if exported else (False, ())
    return _report(key, merge.place, verdict, reasons, built, has_written, more)


def _report(
    key: str,
    place: Location,
    verdict: Verdict,
    reasons: dict[str, str],
    built: BuildResult | None,
    has_written: bool = False,
    more: Sequence[Remark] = (),
) -> Report:
    output = read_output(place)
    report = Report(
        status="written" if has_written or (built and built.status == "written") else "skipped",
        name=key,
        path=str(place),
        reasons=reasons,
        note=verdict.note,
        episodes=output.episodes,
        frames=output.frames,
        converted=built.converted if built else 0,
    )
    # A crop or an export repeats the findings of its source.
    later = [one for one in more if one.level != Level.FINDING]
    # Their indices are those of another dataset.
    later += [replace(one, spot=None) for one in built.holdout._remarks if one.spot] if built and built.holdout else []
    return render(report, [*(built._remarks if built else verdict.remarks), *later])
