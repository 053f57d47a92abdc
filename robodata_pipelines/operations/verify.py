"""Checks a dataset from any writer: its structure, its checksums, its statistics and, if given, its source."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robodata_pipelines.analysis import checks, measuring
from robodata_pipelines.analysis.relative import relative_in
from robodata_pipelines.analysis.stats_check import episode_findings, stats_findings
from robodata_pipelines.dataset.metadata import STATS
from robodata_pipelines.dataset.metadata_repair import RepairedDataset
from robodata_pipelines.dataset.v2 import V2Dataset, is_v2
from robodata_pipelines.errors import VerificationError, storage_faults
from robodata_pipelines.manifest.integrity import examine
from robodata_pipelines.manifest.records import EpisodeRecord
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.operations import source_check
from robodata_pipelines.operations.source_replay import SourceReplay
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import Remark, render, warning
from robodata_pipelines.settings.files import config_layers
from robodata_pipelines.settings.options import StatsSettings
from robodata_pipelines.storage.places import Place, current_root, locate
from robodata_pipelines.workers.startup import open_workers

_REMEDY = "`robodata stats --force` recomputes it."


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    """What `verify` returns when it finds no fault: the kinds of check that it ran, and any warnings."""

    path: str
    episodes: int
    frames: int
    checks: list[str]
    warnings: list[str]


def verify(
    dataset: Place,
    source: Place | Sequence[Place] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> VerifyResult:
    """Raises `RobodataError` with the problems, if there are any.

    With `source`, it also compares all numbers and sampled pictures with the recordings, or for a crop with the
    dataset that it was cut from. For a merge, `source` is its members, or the folder that holds them.
    `config` gives the mapping for a dataset that another tool converted.
    """
    with storage_faults():
        location = locate(dataset, storage_options)
        places = source if isinstance(source, Sequence) and not isinstance(source, str) else [source] * bool(source)
        origins = [locate(place, storage_options) for place in places if place]
        root = current_root(location)
        opened = V2Dataset(root) if is_v2(root) else RepairedDataset(root)
        snapshot = Snapshot.open(opened.root, with_records=True)
        manifest, records = (snapshot.root, snapshot.records()) if snapshot else (None, [])
        problems = [f"{fault}. `robodata convert` makes a copy without this fault." for fault in opened.faults]
        remarks: list[Remark] = []
        done = ["metadata", "tables", "videos"]
        if snapshot:
            published = examine(snapshot, thorough=True)
            problems += [
                f"{path} is missing or damaged. Build again with `force`." for path in sorted(published.damaged)
            ]
            problems += [
                f"{path} is not as robodata wrote it: another tool changed or added it."
                for path in sorted(published.edited)
            ]
            done.append("checksums")
        with open_workers(workers, scheduler, location, *origins) as pool:
            pool.check_access(opened.root)
            structural, unused = checks.find_problems(opened, pool, None, progress, _margins(records))
            problems += structural
            remarks += unused
            structural += opened.faults
            if not structural:
                options = StatsSettings(**manifest.stats_options) if manifest else StatsSettings()
                method = "merged" if manifest and options.quantiles == "merged" else "exact"
                exact = options.model_copy(
                    update={"quantiles": method, "relative_actions": relative_in(opened, manifest)}
                )
                # A build measures the pictures before the codec. Checksums vouch that they are still the same.
                known = {
                    (camera, index): summary
                    for index, record in enumerate(() if problems else records)
                    for camera, summary in record.pictures.items()
                    if not summary.decoded and camera in opened.info.videos
                }
                if snapshot and STATS in published.foreign:
                    # GR00T's own statistics are of absolute actions.
                    exact = exact.model_copy(update={"relative_actions": None})
                measurement = measuring.measure(opened, measuring.measurable(opened.info), exact, pool, known, progress)
                for text, is_certain in (
                    *stats_findings(opened, measurement, manifest),
                    *episode_findings(opened, measurement),
                ):
                    problems += [f"{text} {_REMEDY}"] * is_certain
                    remarks += [] if is_certain else [warning("doubtful_stats", f"{text} {_REMEDY}")]
                remarks += measurement.remarks
                done.append("statistics")
            if origins and not structural:
                replay = SourceReplay(
                    opened, manifest, location, config_layers(config, storage_options), storage_options
                )
                listed = replay.list_episodes(origins, pool)
                problems += source_check.compare(opened, snapshot, listed, pool, remarks, progress, replay.computed)
                done.append("source")
    if problems:
        lines = "".join(f"\n- {problem}" for problem in problems[:20])
        more = f"\n- and {len(problems) - 20} more" if len(problems) > 20 else ""
        raise VerificationError(f"{location} failed verification:{lines}{more}", problems)
    result = VerifyResult(
        path=str(location), episodes=len(opened.episodes), frames=opened.frames, checks=done, warnings=[]
    )
    return render(result, remarks)


def _margins(records: Sequence[EpisodeRecord]) -> Counter[str]:
    """By file: the unused frames that the manifest accounts for."""
    margins = Counter[str]()
    for part in (part for record in records for part in record.parts.values()):
        margins[part.file] += sum(part.margins)
    return margins
