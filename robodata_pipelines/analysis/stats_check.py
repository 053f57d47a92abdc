"""Compares a dataset's stored statistics with those that were measured."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from robodata_pipelines.analysis.measuring import Measurement
from robodata_pipelines.dataset.features import ACTION, BOOKKEEPING, INDEX_COLUMNS, STATE, Feature
from robodata_pipelines.dataset.metadata import STATS
from robodata_pipelines.dataset.number_stats import QUANTILES
from robodata_pipelines.dataset.reader import Dataset, read_feature
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.dataset.v2 import EPISODE_STATS, V2Dataset
from robodata_pipelines.errors import some
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.pixels import Array


def stats_findings(
    dataset: Dataset, measurement: Measurement, manifest: ManifestRoot | None
) -> Iterator[tuple[str, bool]]:
    """Each finding, and whether it is a fault. What lerobot's own writer gets wrong by design is only a warning."""
    # In v2.1 only GR00T reads the file. It writes one if there is none, and keeps only the entries that it needs.
    stored, is_v2 = dataset.stored_stats, isinstance(dataset, V2Dataset)
    if stored is None:
        if STATS in dataset.files or not (is_v2 and EPISODE_STATS in dataset.files):
            yield f"{STATS} is missing or unreadable, and training needs it.", True
        return
    for name, true in measurement.features.items():
        feature = dataset.info.features[name]
        if name not in stored:
            if name in dataset.not_finite_stats:
                yield f"{STATS} has NaN or infinity for '{name}'.", True
            elif name in (ACTION, STATE) or not (is_v2 or name in BOOKKEEPING):
                yield f"{STATS} has no entry for '{name}'.", name in (ACTION, STATE)
            continue
        wrong = disagreeing(name, feature, stored[name], true)
        overflowed = feature.is_picture or feature.dtype in ("uint8", "int8", "uint16", "int16", "bool")
        excusable = {*QUANTILES, *(["std"] if overflowed and not manifest else [])}
        if name in measurement.not_finite and not manifest:
            excusable |= set(wrong)
        if wrong:
            is_fault = bool(set(wrong) - excusable) and name not in BOOKKEEPING
            yield f"In {STATS}, {some(dict.fromkeys(wrong), 10)} of '{name}' disagree with the data.", is_fault


def episode_findings(dataset: Dataset, measurement: Measurement) -> Iterator[tuple[str, bool]]:
    """lerobot's delete and split rebuild stats.json from these columns."""
    start = 0
    for path in dataset.episode_files:
        table = read_table(dataset.root / path)
        for name, measured in measurement.episodes.items():
            column, true = f"stats/{name}/mean", measured["mean"][start : start + table.num_rows]
            is_exact = dataset.info.features[name].is_number and name not in measurement.not_finite
            if column in table.column_names and is_exact and name not in BOOKKEEPING:
                size = np.maximum(abs(measured["min"]), abs(measured["max"])).max(axis=0)
                if not _agrees(table[column].to_pylist(), true, 1e-3 * size + 1e-6):
                    yield f"In {path}, '{column}' disagrees with the data.", True
        start += table.num_rows


def _agrees(stored: Any, true: Any, slack: Any) -> bool:
    with suppress(ValueError, TypeError):
        return bool((np.abs(np.array(stored, np.float64).reshape(true.shape) - true) <= slack).all())
    return False


def disagreeing(name: str, feature: Feature, stored: Mapping[str, Any], true: Mapping[str, Array]) -> list[str]:
    """The statistics of one feature that are off by more than rounding or sampling explains."""
    size = np.maximum(np.abs(true["min"]), np.abs(true["max"]))
    spread = true["max"] - true["min"]
    slack: dict[str, Any] = dict.fromkeys(("min", "max", "mean"), 1e-4 * size + 1e-6)
    slack |= {"std": 1e-3 * size + 1e-6, "count": 0}
    slack |= dict.fromkeys(() if name in INDEX_COLUMNS else QUANTILES, 0.02 * spread + 1e-4 * size + 1e-6)
    if feature.is_picture:
        slack = dict.fromkeys(("mean", "std"), 0.1 * size if feature.is_depth else 0.06)
    wrong = [key for key in slack if key in stored and not _agrees(stored[key], true[key], slack[key])]
    wrong += [key for key in ("min", "max", "mean", "std") if np.shape(stored.get(key, 0)) != true[key].shape]
    if feature.is_picture and not feature.is_depth and not wrong and np.max(stored["max"]) > 1 >= size.max():
        wrong.append("max")
    return wrong


def is_wrong_index(dataset: Dataset, name: str, stored: Mapping[str, Any]) -> bool:
    """For an index column. Its quantiles are not compared, so this needs no sorting."""
    if not (feature := dataset.info.features.get(name)):
        return False
    values = np.concatenate(list(read_feature(dataset.runs(), name, feature)))
    true = {key: getattr(values, key)(axis=0) for key in ("min", "max", "mean", "std")}
    return bool(disagreeing(name, feature, stored, true | {"count": np.array([len(values)])}))
