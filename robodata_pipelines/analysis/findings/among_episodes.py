"""Findings about single episodes, from their summaries and from how they compare with the others."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from robodata_pipelines.analysis.findings.in_rows import GRIPPER, TEXTS, least_move
from robodata_pipelines.analysis.findings.inputs import ExaminedEpisode, FindingInputs
from robodata_pipelines.dataset.features import ACTION, STATE
from robodata_pipelines.manifest.records import unpack_profiles
from robodata_pipelines.pixels import Array
from robodata_pipelines.remarks import Remark

_HABITS = ("jump", "at_limit")
"""Where a joint does this in most episodes, that is how it works: it may be a gripper without a name."""
_FEWEST_TO_COMPARE = 8


def anomalies(inputs: FindingInputs) -> Iterator[Remark]:
    found = [(episode, anomaly) for episode in inputs.episodes for anomaly in episode.entry.anomalies]
    counts = Counter(
        (anomaly.kind, anomaly.feature, anomaly.dimension) for _, anomaly in found if anomaly.kind in _HABITS
    )
    episodes, profiles = _profiles(inputs.episodes if counts else ())
    ends = np.array([profiles[:, 0].min(axis=0), profiles[:, 1].max(axis=0)]) if episodes else None
    for episode, anomaly in found:
        kind, feature, dimension = anomaly.kind, anomaly.feature, anomaly.dimension
        if counts[kind, feature, dimension] > max(2, len(inputs.episodes) / 2):
            continue
        # What another episode goes beyond is no limit.
        if kind == "at_limit" and ends is not None:
            extremes = unpack_profiles([episode.entry.profile])[0, :2]
            if not (extremes[:, dimension] == ends[:, dimension]).any():
                continue
        joint = "" if dimension is None else inputs.info.features[feature].dimension(dimension)
        text = TEXTS[kind].format(feature=feature, joint=joint)
        yield episode.finding(kind, text, feature, anomaly.detail, anomaly.frame, dimension)


def duplicates(inputs: FindingInputs) -> Iterator[Remark]:
    firsts: dict[str, ExaminedEpisode] = {}
    for episode in (episode for episode in inputs.episodes if episode.entry.numbers_and_pictures):
        first = firsts.setdefault(episode.entry.numbers_and_pictures, episode)
        if first is not episode:
            yield episode.finding("duplicate", f"A duplicate of {first.entry.name}.")


def dead_cameras(inputs: FindingInputs) -> Iterator[Remark]:
    for episode in inputs.episodes:
        for camera, (black, frozen) in episode.entry.dead_cameras.items():
            if camera not in inputs.labels and max(black, frozen) >= 0.25:
                share, state = (black, "black") if black >= 0.25 else (frozen, "frozen")
                detail = f"{share:.0%} of the sampled frames"
                yield episode.finding(f"{state}_camera", f"Camera '{camera}' is {state}.", camera, detail)


def _by_task(inputs: FindingInputs) -> list[list[ExaminedEpisode]]:
    by_task = defaultdict(list)
    for episode in inputs.episodes:
        by_task[episode.entry.tasks[0][0]].append(episode)
    return list(by_task.values())


def outlying_lengths(inputs: FindingInputs) -> Iterator[Remark]:
    for episodes in (group for group in _by_task(inputs) if len(group) > 3):
        lengths = [episode.entry.length for episode in episodes]
        usual = float(np.median(lengths))
        spread = float(np.median(np.abs(np.subtract(lengths, usual))))
        for episode in episodes:
            if (
                not usual / 2.5 <= episode.entry.length <= usual * 2.5
                and abs(episode.entry.length - usual) > 4 * spread
            ):
                text = f"An outlying length, where {usual:g} frames is usual."
                yield episode.finding("outlying_length", text, detail=f"{episode.entry.length} frames")


def _profiles(episodes: Sequence[ExaminedEpisode]) -> tuple[list[ExaminedEpisode], Array]:
    """Those that have a profile, and the profiles as (episode, entry, joint)."""
    group = [episode for episode in episodes if episode.entry.profile]
    profiles = unpack_profiles([episode.entry.profile for episode in group]) if group else np.empty((0, 4, 0))
    is_finite = np.asarray(np.isfinite(profiles[:, :4]).all(axis=(1, 2)))
    return [episode for episode, finite in zip(group, is_finite, strict=True) if finite], profiles[is_finite]


def unfollowed_actions(inputs: FindingInputs) -> Iterator[Remark]:
    """Only for joints whose state follows closely in most episodes. That shows that the two are in the same units."""
    episodes, profiles = _profiles(inputs.episodes)
    if len(episodes) < 3 or STATE not in inputs.info.features:
        return
    action, (low, high, _, _, gaps, frames) = inputs.info.features[ACTION], profiles.transpose(1, 0, 2)
    spans, usual = np.median(high - low, axis=0), np.median(np.nan_to_num(gaps, nan=np.inf), axis=0)
    follows = (usual < 0.15 * spans) & (spans > least_move(spans))
    follows &= [not GRIPPER.search(name) for name in action.dimensions] or True
    astray = follows & (gaps > 5 * usual) & (gaps > 0.2 * np.maximum(spans, high - low))
    for row, joint in np.argwhere(astray).tolist():
        text = f"The state does not follow the action in dimension {action.dimension(joint)}."
        frame = int(frames[row, joint])
        detail = f"{gaps[row, joint]:.4g} apart, from about frame {frame}"
        yield episodes[row].finding("unfollowed_action", text, STATE, detail, frame, joint)


def outlying_motions(inputs: FindingInputs) -> Iterator[Remark]:
    """By each joint's mean and spread, in units of how far that joint usually moves. Many alike are no outliers."""
    for episodes, profiles in (_profiles(group) for group in _by_task(inputs) if len(group) >= _FEWEST_TO_COMPARE):
        if len(episodes) < _FEWEST_TO_COMPARE:
            continue
        spans = np.median(profiles[:, 1] - profiles[:, 0], axis=0)
        units = np.maximum(spans, 0.25 * np.median(spans[spans > 0])) if spans.any() else np.inf
        distances = (np.abs(profiles[:, 2:4] - np.median(profiles[:, 2:4], axis=0)) / units).max(axis=1)
        furthest = distances.max(axis=1)
        far = np.flatnonzero(furthest > max(1, 4 * np.quantile(furthest, 0.75)))
        for row in far.tolist() if len(far) <= len(episodes) / 8 else ():
            joint = int(distances[row].argmax())
            detail = f"most in dimension {inputs.info.features[ACTION].dimension(joint)}"
            text = "Its actions are far from those of the other episodes of its task."
            yield episodes[row].finding("outlying_motion", text, ACTION, detail, dimension=joint)
