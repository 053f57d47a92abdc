"""Checks a v3.0 dataset from any writer: its structure, its checksums, its statistics and, if given, its source."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from robodata_pipelines.analysis import checks, measuring
from robodata_pipelines.dataset.features import BOOKKEEPING
from robodata_pipelines.dataset.metadata import STATS
from robodata_pipelines.dataset.quantiles import QUANTILES
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.errors import VerificationError, some, storage_faults
from robodata_pipelines.operations import source_check
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.published.manifest import read_manifest
from robodata_pipelines.published.records import COPIED, Manifest
from robodata_pipelines.published.state import examine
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
    source: Place | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> VerifyResult:
    """Raises `RobodataError` with the problems, if there are any.

    With `source`, it also compares all numbers and sampled pictures with the recordings, or for a crop with the
    dataset that it was cut from. `config` gives the mapping for a dataset that another tool converted.
    """
    with storage_faults():
        location = locate(dataset, storage_options)
        opened = Dataset(current_root(location))
        manifest = read_manifest(opened.root)
        problems: list[str] = []
        remarks: list[Remark] = []
        done = ["metadata", "tables", "videos"]
        if manifest:
            published = examine(opened.root, manifest, thorough=True)
            problems += [
                f"{path} is missing or damaged. Build again with `force`." for path in sorted(published.damaged)
            ]
            problems += [
                f"{path} is not as robodata wrote it: another tool changed or added it."
                for path in sorted(published.edited)
            ]
            done.append("checksums")
        parts = (part for record in (manifest.episodes if manifest else ()) for part in record.parts.values())
        copied = {part.file for part in parts if part.recipe == COPIED}
        with open_workers(workers, scheduler) as pool:
            pool.check_access(opened.root)
            structural = checks.find_problems(opened, pool, copied=copied, progress=progress)
            problems += structural
            if not structural:
                options = StatsSettings(**manifest.stats_options) if manifest else StatsSettings()
                exact = options.model_copy(update={"quantiles": "exact"})
                measurement = measuring.measure(opened, measuring.measurable(opened), exact, pool, progress=progress)
                for text, is_certain in (
                    *_stats_findings(opened, measurement, manifest),
                    *_episode_findings(opened, measurement),
                ):
                    problems += [f"{text} {_REMEDY}"] * is_certain
                    remarks += [] if is_certain else [warning("doubtful_stats", f"{text} {_REMEDY}")]
                remarks += measurement.remarks
                done.append("statistics")
            if source is not None and not structural:
                layers, origin = config_layers(config, storage_options), locate(source, storage_options)
                problems += source_check.compare(opened, manifest, origin, layers, pool, remarks, progress)
                done.append("source")
    if problems:
        listed = "".join(f"\n- {problem}" for problem in problems[:20])
        more = f"\n- and {len(problems) - 20} more" if len(problems) > 20 else ""
        raise VerificationError(f"{location} failed verification:{listed}{more}", problems)
    result = VerifyResult(
        path=str(location), episodes=len(opened.episodes), frames=opened.frames, checks=done, warnings=[]
    )
    return render(result, remarks)


def _stats_findings(
    dataset: Dataset, measurement: measuring.Measurement, manifest: Manifest | None
) -> Iterator[tuple[str, bool]]:
    """Each finding, and whether it is a fault. What lerobot's own writer gets wrong by design is only a warning."""
    stored = dataset.stored_stats
    if stored is None:
        yield f"{STATS} is missing or unreadable, and training needs it.", STATS in dataset.files
        return
    for name, measured in measurement.features.items():
        feature, true = dataset.info.features[name], measured.whole
        if name not in stored:
            if name in dataset.spoiled_stats:
                yield f"{STATS} has NaN or infinity for '{name}'.", True
            elif name not in BOOKKEEPING:
                yield f"{STATS} has no entry for '{name}'.", name in ("action", "observation.state")
            continue
        size = np.maximum(np.abs(true["min"]), np.abs(true["max"]))
        spread = true["max"] - true["min"]
        slack: dict[str, Any] = dict.fromkeys(("min", "max", "mean"), 1e-4 * size + 1e-6)
        slack |= {"std": 1e-3 * size + 1e-6, "count": 0} | dict.fromkeys(QUANTILES, 0.02 * spread + 1e-4 * size + 1e-6)
        if feature.is_picture:
            slack = dict.fromkeys(("mean", "std"), 0.1 * size if feature.is_depth else 0.06)
        wrong = [key for key in slack if key in stored[name] and not _agrees(stored[name][key], true[key], slack[key])]
        wrong += [key for key in ("min", "max", "mean", "std") if np.shape(stored[name].get(key, 0)) != true[key].shape]
        if feature.is_picture and not feature.is_depth and not wrong and np.max(stored[name]["max"]) > 1 >= size.max():
            wrong.append("max")
        overflowed = feature.is_picture or feature.dtype in ("uint8", "int8", "uint16", "int16", "bool")
        excusable = {*QUANTILES, *(["std"] if overflowed and not manifest else [])}
        if measured.not_finite.any() and not manifest:
            excusable |= set(slack)
        if wrong:
            is_fault = bool(set(wrong) - excusable) and name not in BOOKKEEPING
            yield f"In {STATS}, {some(dict.fromkeys(wrong), 10)} of '{name}' disagree with the data.", is_fault


def _episode_findings(dataset: Dataset, measurement: measuring.Measurement) -> Iterator[tuple[str, bool]]:
    """lerobot's delete and split rebuild stats.json from these columns."""
    start = 0
    for path in dataset.episode_files:
        table = read_table(dataset.root / path)
        for name, measured in measurement.features.items():
            column, true = f"stats/{name}/mean", measured.episodes["mean"][start : start + table.num_rows]
            is_exact = dataset.info.features[name].is_number and not measured.not_finite.any()
            if column in table.column_names and is_exact and name not in BOOKKEEPING:
                slack = 1e-3 * np.maximum(abs(measured.whole["min"]), abs(measured.whole["max"])) + 1e-6
                if not _agrees(table[column].to_pylist(), true, slack):
                    yield f"In {path}, '{column}' disagrees with the data.", True
        start += table.num_rows


def _agrees(stored: Any, true: Any, slack: Any) -> bool:
    try:
        return bool((np.abs(np.array(stored, np.float64).reshape(true.shape) - true) <= slack).all())
    except (ValueError, TypeError):
        return False
