"""Findings in the numeric features: NaN, all-zero tails, gaps in clocks, constant dimensions and duplicates."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np

from robodata_pipelines.analysis.findings.evidence import Evidence
from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.reader import Rows, read_feature
from robodata_pipelines.errors import some
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.pixels import Array
from robodata_pipelines.published.records import TABLE
from robodata_pipelines.remarks import Remark

_CLOCK = re.compile(r"(^|[._])(time|times|timestamps?|time_stamps?|stamp|t)(_n?s|_ms|_us)?$", re.IGNORECASE)
_VECTOR = 1024
_ZERO_TAIL = 3


def in_rows(evidence: Evidence) -> Iterator[Remark]:
    """Whatever needs every row, in one pass over each feature."""
    dataset = evidence.dataset
    hashers = [Hasher() for _ in dataset.episodes]
    for name, feature in dataset.info.features.items():
        if feature.is_number and name not in BOOKKEEPING:
            with closing(read_feature(dataset.runs(), name, feature)) as blocks:
                rows = Rows(blocks)
                for episode, hasher in zip(dataset.episodes, hashers, strict=True):
                    for kind, text, detail in _in_episode(name, feature, rows.take(episode.length), hasher):
                        yield evidence.finding(kind, text, episode.index, name, detail)
    firsts: dict[object, int] = {}
    for index, hasher in enumerate(hashers):
        parts = evidence.records[index].parts.items() if evidence.records else ()
        videos = [part.pictures[""].packed if "" in part.pictures else part.id for name, part in parts if name != TABLE]
        images = [one.packed for name, part in parts if name == TABLE for one in part.pictures.values()]
        first = firsts.setdefault((hasher.hexdigest(), dataset.episodes[index].length, *videos, *images), index)
        if first != index:
            yield evidence.finding("duplicate", f"A duplicate of {evidence.name(first)}.", index)


def _in_episode(name: str, feature: Feature, blocks: Iterable[Array], hasher: Hasher) -> Iterator[tuple[str, str, str]]:
    dimensions, small = set(), []
    for block in blocks:
        hasher.update(block.tobytes())
        dimensions |= set(np.flatnonzero(~np.isfinite(block.reshape(-1, block.shape[-1])).all(axis=0)).tolist())
        small += [block.reshape(len(block), -1)] if math.prod(feature.shape) <= _VECTOR else []
    for dimension in sorted(dimensions)[:10]:
        yield "not_finite", f"'{name}' has NaN or infinite values in dimension {feature.dimension(dimension)}.", ""
    values = np.concatenate(small) if small else np.ones((1, 1))
    zeros = int(np.argmax(np.append(values[::-1].any(axis=1), True)))
    if name in ("action", "observation.state") and zeros >= _ZERO_TAIL and values.shape[1] > 1:
        detail = f"the last {zeros} of {len(values)} frames"
        yield "zero_tail", f"'{name}' has an all-zero tail, as an interrupted save leaves.", detail
    if _CLOCK.search(name) and values.shape[1] == 1 and (gap := _gap(values.ravel())):
        yield "time_gap", f"'{name}' has gaps in its timestamps.", gap


def _gap(times: Array) -> str:
    steps = np.diff(times).astype(np.float64)
    usual = float(np.median(steps[steps > 0])) if len(steps) > 2 and (steps > 0).any() else 0
    odd = np.flatnonzero((steps > 1.75 * usual) | (steps <= 0)) if usual > 0 else np.empty(0, int)
    return f"a step of {steps[odd[0]]:.4g} before frame {odd[0] + 1}, where {usual:.4g} is usual" if len(odd) else ""


def constant_dimensions(evidence: Evidence) -> Iterator[Remark]:
    """Normalising divides by the std or by q99 - q01, so these blow up at the slightest change."""
    for name, stats in (evidence.dataset.stored_stats or {}).items():
        feature = evidence.dataset.info.features.get(name)
        if not feature or not feature.is_number or not name.startswith(("action", "observation.")):
            continue
        low, high, first, last = (np.ravel(stats.get(key, 0)) for key in ("min", "max", "q01", "q99"))
        narrow = last - first <= 1e-3 * np.maximum(np.maximum(abs(first), abs(last)), np.median(high - low))
        for kind, chosen in (("constant", low == high), ("nearly constant", narrow & (low != high))):
            if chosen.any() and not _CLOCK.search(name):
                places = some(
                    (f"{feature.dimension(int(one))} at {first[one]:.4g}" for one in np.flatnonzero(chosen)), 10
                )
                text = f"'{name}' is {kind} over all episodes in dimension {places}."
                yield evidence.finding(kind.replace(" ", "_"), text, feature=name)
