"""Looks for data that loads but would spoil training."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from robodata_pipelines.analysis.measuring import summaries_in
from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.reader import Dataset, Rows, read_feature
from robodata_pipelines.errors import some
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.pixels import Array
from robodata_pipelines.published.manifest import TABLE, EpisodeRecord, read_manifest

_CLOCK = re.compile(r"(^|[._])(time|times|timestamps?|time_stamps?|stamp|t)(_n?s|_ms|_us)?$", re.IGNORECASE)
_VECTOR = 1024
_ZERO_TAIL = 3


def find_oddities(dataset: Dataset) -> list[str]:
    """Sentences that name the feature, the dimension and the episodes."""
    manifest = read_manifest(dataset.root)
    records = manifest.episodes if manifest else []
    hashers = [Hasher() for _ in dataset.episodes]
    findings: list[str] = []
    for name, feature in dataset.info.features.items():
        if feature.is_number and name not in BOOKKEEPING:
            findings += _number_findings(dataset, name, feature, hashers)
    findings += _constant_dimensions(dataset)
    findings += _camera_findings(records, manifest.labels if manifest else ())
    copies = defaultdict(list)
    for index, hasher in enumerate(hashers):
        parts = records[index].parts.items() if records else ()
        videos = [part.pictures[""].packed if "" in part.pictures else part.id for name, part in parts if name != TABLE]
        images = [one.packed for name, part in parts if name == TABLE for one in part.pictures.values()]
        copies[hasher.hexdigest(), dataset.episodes[index].length, *videos, *images].append(index)
    findings += [
        f"Episodes {some(same, 10)} are duplicates of each other." for same in copies.values() if len(same) > 1
    ]
    return findings + _outlying_lengths([episode.length for episode in dataset.episodes])


def _episodes(indices: Sequence[object]) -> str:
    return f"episode{'s' * (len(indices) > 1)} {some(indices, 10)}"


def _number_findings(dataset: Dataset, name: str, feature: Feature, hashers: list[Hasher]) -> Iterator[str]:
    broken: dict[int, list[int]] = defaultdict(list)
    tails, gaps = [], []
    is_signal = name in ("action", "observation.state")
    with closing(read_feature(dataset.runs(), name, feature)) as blocks:
        rows = Rows(blocks)
        for episode, hasher in zip(dataset.episodes, hashers, strict=True):
            dimensions, small = set(), []
            for block in rows.take(episode.length):
                hasher.update(block.tobytes())
                dimensions |= set(np.flatnonzero(~np.isfinite(block.reshape(-1, block.shape[-1])).all(axis=0)).tolist())
                small += [block.reshape(len(block), -1)] if math.prod(feature.shape) <= _VECTOR else []
            for dimension in dimensions:
                broken[dimension].append(episode.index)
            values = np.concatenate(small) if small else np.ones((1, 1))
            zeros = int(np.argmax(np.append(values[::-1].any(axis=1), True)))
            if is_signal and zeros >= _ZERO_TAIL and values.shape[1] > 1:
                tails.append(f"{episode.index} (the last {zeros} of {episode.length} frames)")
            if _CLOCK.search(name) and values.shape[1] == 1 and (gap := _gap(values.ravel())):
                gaps.append(f"{episode.index} ({gap})")
    for dimension, indices in sorted(broken.items())[:10]:
        yield f"'{name}', dimension {feature.dimension(dimension)}: NaN or infinite values in {_episodes(indices)}."
    if tails:
        yield f"'{name}' has an all-zero tail, as an interrupted save leaves, in {_episodes(tails)}."
    if gaps:
        yield f"'{name}' has gaps in its timestamps in {_episodes(gaps)}."


def _gap(times: Array) -> str:
    steps = np.diff(times).astype(np.float64)
    usual = float(np.median(steps[steps > 0])) if len(steps) > 2 and (steps > 0).any() else 0
    odd = np.flatnonzero((steps > 1.75 * usual) | (steps <= 0)) if usual > 0 else np.empty(0, int)
    return f"a step of {steps[odd[0]]:.4g} before frame {odd[0] + 1}, where {usual:.4g} is usual" if len(odd) else ""


def _constant_dimensions(dataset: Dataset) -> Iterator[str]:
    """Normalising divides by the std or by q99 - q01, so these blow up at the slightest change."""
    for name, stats in (dataset.stored_stats() or {}).items():
        feature = dataset.info.features.get(name)
        if not feature or not feature.is_number or not name.startswith(("action", "observation.")):
            continue
        low, high, first, last = (np.ravel(stats.get(key, 0)) for key in ("min", "max", "q01", "q99"))
        narrow = last - first <= 1e-3 * np.maximum(np.maximum(abs(first), abs(last)), np.median(high - low))
        for kind, chosen in (("constant", low == high), ("nearly constant", narrow & (low != high))):
            if chosen.any() and not _CLOCK.search(name):
                places = some(
                    (f"{feature.dimension(int(one))} at {first[one]:.4g}" for one in np.flatnonzero(chosen)), 10
                )
                yield f"'{name}' is {kind} over all episodes in dimension {places}."


def _camera_findings(records: Sequence[EpisodeRecord], labels: Sequence[str]) -> Iterator[str]:
    found = defaultdict(list)
    for (camera, index), summary in summaries_in(records).items():
        if camera not in labels and max(summary.black, summary.frozen) >= 0.25:
            share, state = (summary.black, "black") if summary.black >= 0.25 else (summary.frozen, "frozen")
            found[camera, state].append(f"{index} ({share:.0%} of the sampled frames)")
    for (camera, state), indices in found.items():
        yield f"Camera '{camera}' is {state} in {_episodes(indices)}."


def _outlying_lengths(lengths: list[int]) -> list[str]:
    usual = float(np.median(lengths))
    spread = float(np.median(np.abs(np.subtract(lengths, usual))))
    odd = [
        f"{index} ({length} frames)"
        for index, length in enumerate(lengths)
        if not usual / 2.5 <= length <= usual * 2.5 and abs(length - usual) > 4 * spread
    ]
    return (
        [f"Outlying length in {_episodes(odd)}, where {usual:g} frames is usual."] if odd and len(lengths) > 3 else []
    )
