"""Sums up each episode for the finders, with what its own numbers show. A known summary spares reading its rows."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from robodata_pipelines.dataset.features import ACTION, BOOKKEEPING, STATE
from robodata_pipelines.dataset.masks import masks_among
from robodata_pipelines.dataset.metadata import Info, Stats
from robodata_pipelines.dataset.reader import Dataset, Rows, RowSpans, read_feature
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.manifest.baselines import Baseline, read_baselines
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import FILLED, PROFILE, Anomaly, EpisodeSummary, pack_profile, unpack_profiles
from robodata_pipelines.pixels import Array
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.recordings.signals import WIDEST, identity_of, motion, signals_among
from robodata_pipelines.remarks import Level, Remark, Spot
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers

CLOCK = re.compile(r"(^|[._])(time|times|timestamps?|time_stamps?|stamp|t)(_n?s|_ms|_us)?$", re.IGNORECASE)
GRIPPER = re.compile(r"grip|finger|jaw|hand$", re.IGNORECASE)
_ZERO_TAIL, _IDLE_SECONDS, _FEWEST_ROWS, _MOST_JOINTS, _FEWEST_LEVELS = 3, 3, 20, 64, 10
_EPISODES_IN_A_TASK = 250


@dataclass(frozen=True)
class EpisodeNumbers:
    """One episode's small numeric features, each as (row, value)."""

    features: Mapping[str, Array]
    info: Info
    fps: float

    @property
    def signals(self) -> dict[str, Array]:
        """The action and the state, if they are long enough to judge."""
        names = [name for name in (ACTION, STATE) if len(self.features.get(name, ())) >= _FEWEST_ROWS]
        return {name: self.features[name].astype(np.float64) for name in names}

    def is_arm(self, name: str, joint: int) -> bool:
        """Whether a joint moves gradually. A gripper snaps, and rests at its ends."""
        names = self.info.features[name].dimensions
        is_gripper = bool(names and GRIPPER.search(names[joint]))
        return not is_gripper and len(np.unique(self.features[name][:, joint])) >= _FEWEST_LEVELS


def least_move(spans: Array) -> float:
    """Below this a joint only settles: a tenth of the widest range, unless that joint counts in a far smaller unit."""
    return min(0.1 * float(np.nanmax([*spans, 0])), max(0.5, float(np.median(spans))))


def _not_finite(block: Array) -> dict[int, int]:
    """By dimension: the first row that holds NaN or infinity."""
    bad = ~np.asarray(np.isfinite(block).reshape(len(block), -1, block.shape[-1]).all(axis=1))
    return {int(at): int(bad[:, at].argmax()) for at in np.flatnonzero(bad.any(axis=0))}


def zero_tails(rows: EpisodeNumbers) -> Iterator[Anomaly]:
    for name, values in ((name, rows.features[name]) for name in (ACTION, STATE) if name in rows.features):
        zeros = int(np.argmax(np.append(values[::-1].any(axis=1), True)))
        if zeros >= _ZERO_TAIL and values.shape[1] > 1:
            yield Anomaly("zero_tail", name, f"the last {zeros} of {len(values)} frames", len(values) - zeros)


def time_gaps(rows: EpisodeNumbers) -> Iterator[Anomaly]:
    for name in (name for name, values in rows.features.items() if values.shape[1] == 1 and CLOCK.search(name)):
        steps = np.diff(rows.features[name].ravel()).astype(np.float64)
        usual = float(np.median(steps[steps > 0])) if len(steps) > 2 and (steps > 0).any() else 0
        for row in np.flatnonzero((steps > 1.75 * usual) | (steps <= 0))[: usual > 0].tolist():
            detail = f"a step of {steps[row]:.4g} before frame {row + 1}, where {usual:.4g} is usual"
            yield Anomaly("time_gap", name, detail, row + 1)


def idle_starts(rows: EpisodeNumbers) -> Iterator[Anomaly]:
    signals, early = list(rows.signals.values()), round(_IDLE_SECONDS * rows.fps)
    if not signals or not 2 < early < len(signals[0]):
        return
    # A quick look spares most episodes the thorough one. Noise has no trend, so the two halves of it are alike.
    for signal in signals:
        trend = np.abs(signal[1 : early // 2 + 1].mean(axis=0) - signal[early // 2 + 1 : early + 1].mean(axis=0))
        if trend.max() > 0.1 * np.ptp(signal[1:], axis=0).max() > 0:
            return
    if (moves := motion(signals, rows.fps)) and moves[0] >= early:
        yield Anomaly("idle_start", "", f"{moves[0] / rows.fps:.1f} s", moves[0])
    elif not moves and not any((np.ptp(values, axis=0) > 0.01 * abs(values).max(axis=0)).any() for values in signals):
        yield Anomaly("never_moves", "")


def jumps(rows: EpisodeNumbers) -> Iterator[Anomaly]:
    """A step of a third of a joint's range, and of ten times its other large steps. The first row is often stale."""
    for name, values in rows.signals.items():
        steps, spans = np.abs(np.diff(values[1:], axis=0)), np.ptp(values[1:], axis=0)
        ordered = np.sort(steps, axis=0)
        # A spike goes there and back, and there may be several.
        largest, others = ordered[-1], ordered[-max(3, len(steps) // 20)]
        is_sizeable = largest > np.maximum(least_move(spans), 0.02 * np.abs(values).max(axis=0))
        suspects = (largest > spans / 3) & (largest > 10 * others) & is_sizeable
        for joint in (joint for joint in np.flatnonzero(suspects).tolist() if rows.is_arm(name, joint)):
            row = int((steps[:, joint] > largest[joint] / 2).argmax()) + 2
            before, after = values[row - 1 : row + 1, joint]
            has_wrapped = any(abs(abs(after - before) / turn - 1) < 0.05 for turn in (2 * math.pi, 360))
            if not (has_wrapped or _is_negated(values[row - 1 : row + 1], joint)) and values[row:].any():
                yield Anomaly("jump", name, f"from {before:.4g} to {after:.4g} at frame {row}", row, joint)


def _is_negated(pair: Array, joint: int) -> bool:
    """Whether the joint is part of a quaternion or a rotation vector that only changes its sign in two rows."""
    for size, norm in ((4, 1), (3, math.pi)):
        for start in range(max(0, joint - size + 1), joint + 1):
            before, after = pair[:, start : start + size]
            if np.linalg.norm(before + after) < 0.1 * norm and abs(np.linalg.norm(before) / norm - 1) < 0.05:
                return True
    return False


def limits(rows: EpisodeNumbers) -> Iterator[Anomaly]:
    """A joint that runs into its extreme at speed, and then holds exactly that value while the others go on."""
    action = rows.signals.get(ACTION, np.empty((1, 0)))
    least, spans = max(3, round(2 * rows.fps), len(action) // 5), np.ptp(action, axis=0)
    for extreme in (action.min(axis=0), action.max(axis=0)):
        held = action == extreme
        for joint in np.flatnonzero((held.sum(axis=0) >= least) & (spans > 0.1 * np.nanmax([*spans, 0]))).tolist():
            edges = np.flatnonzero(np.diff(held[:, joint], prepend=False, append=False)).reshape(-1, 2)
            start, stop = edges[np.ptp(edges, axis=1).argmax()].tolist()
            if start < 3 or stop - start < least or not rows.is_arm(ACTION, joint):
                continue
            steps = np.abs(np.diff(action[:, joint]))
            is_abrupt = steps[start - 2] > 0.5 * np.median(steps[steps > 0])
            if is_abrupt and (np.ptp(action[start:stop], axis=0) > 0.1 * spans).any():
                detail = f"{extreme[joint]:.4g} for {(stop - start) / rows.fps:.1f} s from frame {start}"
                yield Anomaly("at_limit", ACTION, detail, start, joint)


ROW_RULES = (zero_tails, time_gaps, idle_starts, jumps, limits)
"""Each is relative to a joint's range, so units do not matter."""


def profile(rows: EpisodeNumbers) -> Array:
    """What other episodes are compared with. A gap counts once it has lasted half a second, so that lag does not."""
    action, state = (rows.signals.get(name) for name in (ACTION, STATE))
    if action is None or action.shape[1] > _MOST_JOINTS:
        return np.empty((len(PROFILE), 0))
    gaps = np.full((1, action.shape[1]), np.nan)
    if state is not None and state.shape[1] >= action.shape[1]:
        window = min(len(action), max(3, round(rows.fps / 2)))
        gaps = sliding_window_view(np.abs(state[:, : action.shape[1]] - action), window, axis=0).min(axis=2)
    moments = action.min(axis=0), action.max(axis=0), action.mean(axis=0), action.std(axis=0)
    return np.array([*moments, gaps.max(axis=0), (gaps >= gaps.max(axis=0) / 2).argmax(axis=0)])


class ExaminedEpisode(NamedTuple):
    """An episode's number in the dataset, and what the manifest's index holds of it."""

    number: int
    entry: IndexEntry

    @property
    def length(self) -> int:
        return self.entry.length

    def finding(self, kind: str, text: str, feature: str = "", detail: str = "", **place: int | None) -> Remark:
        """`place` may give the `frame` and the `dimension`."""
        features, spot = (feature,) if feature else (), Spot(self.number, **place)
        return Remark(Level.FINDING, kind, text, (self.entry.name,), features, detail, spot=spot)


@dataclass(frozen=True)
class FindingInputs:
    """A finished dataset in short. `labels` are the pictures whose values are classes."""

    info: Info
    stats: Stats
    episodes: Sequence[ExaminedEpisode]
    labels: Collection[str] = ()
    baselines: Mapping[str, Baseline] = field(default_factory=dict)

    @classmethod
    def of(
        cls, info: Info, stats: Stats, entries: Iterable[IndexEntry], labels: Collection[str], folder: Location
    ) -> Self:
        return cls(info, stats, list(map(ExaminedEpisode._make, enumerate(entries))), labels, read_baselines(folder))

    @cached_property
    def profiles(self) -> tuple[list[ExaminedEpisode], Array]:
        """The episodes that have a profile, and the profiles as (episode, entry, joint)."""
        group = [episode for episode in self.episodes if episode.entry.profile]
        profiles = unpack_profiles([episode.entry.profile for episode in group]) if group else np.empty((0, 4, 0))
        is_finite = np.asarray(np.isfinite(profiles[:, :4]).all(axis=(1, 2)))
        return list(itertools.compress(group, is_finite)), profiles[is_finite].astype(np.float64)


@dataclass(frozen=True)
class _SummaryTask:
    """For some episodes of one data file, which is its `subject`."""

    subject: str
    info: Info
    runs: RowSpans
    lengths: list[int]

    def __call__(self) -> list[EpisodeSummary]:
        names = [name for name, feature in self.info.features.items() if feature.is_number and name not in BOOKKEEPING]
        columns = {name: Rows(read_feature(self.runs, name, self.info.features[name])) for name in names}
        return [self._summary(columns, length) for length in self.lengths]

    def _summary(self, columns: dict[str, Rows], length: int) -> EpisodeSummary:
        hasher, small, anomalies = Hasher(), dict[str, Array](), list[Anomaly]()
        for name, column in columns.items():
            kept, not_finite, position = [], dict[int, int](), 0
            for block in column.take(length):
                hasher.update(block.tobytes())
                not_finite = {at: position + row for at, row in _not_finite(block).items()} | not_finite
                kept += [block.reshape(len(block), -1)] if block[0].size <= WIDEST else []
                position += len(block)
            anomalies += [Anomaly("not_finite", name, "", row, at) for at, row in sorted(not_finite.items())[:10]]
            small |= {name: np.concatenate(kept)} if kept else {}
        signals = [small[name] for name in signals_among({name: name for name in small})]
        for name, mask in masks_among(self.info.features).items():
            is_real = small[mask].any(axis=0) if mask in small else np.ones(1, np.bool_)
            if is_real.any():
                anomalies += [Anomaly(FILLED, name, dimension=at) for at in np.flatnonzero(~is_real).tolist()]
            else:
                anomalies.append(Anomaly(FILLED, name))
                small.pop(name, None)
        # The rules are about targets. A difference rightly jumps, and rests at zero.
        small = {name: values for name, values in small.items() if not self.info.features[name].relative_to}
        rows = EpisodeNumbers(small, self.info, float(self.info.fps))
        with np.errstate(all="ignore"):
            anomalies += [anomaly for finder in ROW_RULES for anomaly in finder(rows)]
            packed = pack_profile(profile(rows))
        return EpisodeSummary(identity_of(signals) if signals else "", hasher.hexdigest()[:16], (*anomalies,), packed)


def summarize(
    dataset: Dataset, positions: Sequence[int], workers: Workers, progress: OnProgress | None = None
) -> dict[int, EpisodeSummary]:
    tasks = []
    for path, group in itertools.groupby(positions, lambda position: dataset.episodes[position].data_file):
        while batch := list(itertools.islice(group, _EPISODES_IN_A_TASK)):
            lengths = [dataset.episodes[position].length for position in batch]
            tasks.append(_SummaryTask(str(dataset.root / path), dataset.info, dataset.runs(batch), lengths))
    meter = Meter(progress, "Looking for faults", [len(task.lengths) for task in tasks])
    summaries = workers.map(tasks, meter, light=len(positions) <= _EPISODES_IN_A_TASK)
    return dict(zip(positions, itertools.chain(*summaries), strict=True))
