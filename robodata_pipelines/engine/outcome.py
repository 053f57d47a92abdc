"""Turns what a build has done to one output into its result."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from robodata_pipelines.analysis.findings import find
from robodata_pipelines.analysis.findings.summaries import FindingInputs
from robodata_pipelines.dataset.metadata import STATS, Stats
from robodata_pipelines.engine import reporting
from robodata_pipelines.engine.changes import EpisodeChange, moves, reported
from robodata_pipelines.engine.plan import VersionPlan
from robodata_pipelines.engine.result import BuildResult, MemberTask, obstacles, repo_id, train_command
from robodata_pipelines.engine.run import RunOptions
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import some
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.remarks import Level, Remark, render, warning
from robodata_pipelines.serialization import load
from robodata_pipelines.splits import is_held_out
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import current_root


@dataclass(frozen=True)
class Outcome:
    """Of the output at `location`."""

    location: Location
    name: str
    listed: SourceEpisodes
    changes: Sequence[EpisodeChange]
    run: RunOptions

    def built(
        self,
        plan: VersionPlan,
        root: ManifestRoot | None,
        is_same: bool,
        converted: Collection[str],
        remarks: list[Remark],
    ) -> BuildResult:
        listed, location, dry_run = self.listed, self.location, self.run.dry_run
        features, labels, name = plan.info.features, listed.schema.labels, repo_id(self.name)
        remarks = reporting.on_version(remarks, plan.entries, plan.info, labels)
        if not dry_run:
            version = current_root(location)
            stats = load((version / STATS).read_if_present(), Stats) or {}
            remarks += find(FindingInputs.of(plan.info, stats, plan.entries, labels, version))
            if plan.published and (damaged := plan.published.damaged):
                remarks.append(warning("repaired", f"Damaged or missing files were rebuilt: {some(sorted(damaged))}."))
        lengths = [entry.length for entry in plan.entries if entry.source in converted]
        # ACT learns absolute actions, which relative statistics would normalise wrongly.
        suits_act = not (obstacles(features) or listed.relative_actions or dry_run)
        folder = str(location) if isinstance(location, LocalLocation) else "PULLED_FOLDER"
        result = BuildResult(
            status="planned" if dry_run else "skipped" if is_same else "written",
            path=str(location),
            repo_id=name,
            version=root.version if root else "",
            episodes=len(plan.entries),
            frames=plan.first_frames[-1],
            converted=len(lengths),
            converted_frames=sum(lengths),
            reused=len(plan.entries) - len(lengths),
            fps=float(plan.info.fps),
            size_bytes=sum(file.size for file in root.files.values()) if root else 0,
            seconds=time.monotonic() - self.run.started,
            features={name: feature.to_json() for name, feature in features.items()},
            changes=reported(self.changes),
            moved=moves(self.changes),
            members=_by_member_and_task(plan.entries),
            train_command=train_command(features, name, folder, _for_training(plan.entries)) if suits_act else None,
            _would_write=not is_same,
        )
        return render(replace(result, **listed.reported), remarks)

    def withdrawn(self, remarks: Sequence[Remark]) -> BuildResult:
        """For an output that has no episode left."""
        result = replace(self.unchanged(None, ()), changes=reported(self.changes), _would_write=True)
        return render(result if self.run.dry_run else replace(result, status="written"), remarks)

    def unchanged(self, snapshot: Snapshot | None, remarks: Sequence[Remark]) -> BuildResult:
        result = BuildResult(
            status="planned" if self.run.dry_run else "skipped",
            path=str(self.location),
            repo_id=repo_id(self.name),
            version=snapshot.root.version if snapshot else "",
            episodes=len(snapshot.entries) if snapshot else 0,
            frames=snapshot.frames if snapshot else 0,
            reused=len(snapshot.entries) if snapshot else 0,
            members=_by_member_and_task(snapshot.entries if snapshot else ()),
        )
        levels = Level.SET_ASIDE, Level.WAITING
        return render(result, [remark for remark in remarks if remark.level in levels or remark.kind == "held_open"])


def _by_member_and_task(entries: Sequence[IndexEntry]) -> list[MemberTask]:
    groups: dict[tuple[str, str], list[IndexEntry]] = {}
    for entry in (entry for entry in entries if entry.member):
        groups.setdefault((entry.member, " / ".join(dict(entry.tasks))), []).append(entry)
    return [
        MemberTask(*key, len(group), sum(each.is_repeat for each in group), sum(each.length for each in group))
        for key, group in sorted(groups.items())
    ]


def _for_training(entries: Sequence[IndexEntry]) -> list[int] | None:
    """lerobot ignores a dataset's splits, and trains on every episode unless it is given some."""
    indices = [index for index, entry in enumerate(entries) if not is_held_out(entry.attributes)]
    return indices if 0 < len(indices) < len(entries) else None
