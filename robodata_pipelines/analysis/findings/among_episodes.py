"""Findings about single episodes, from their traits and from how they compare with the others."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from robodata_pipelines.analysis.findings.evidence import Examined, FindingInputs
from robodata_pipelines.analysis.findings.in_rows import GRIPPER, TEXTS, least_move
from robodata_pipelines.dataset.features import ACTION, STATE
from robodata_pipelines.manifest.traits import unpack
from robodata_pipelines.pixels import Array
from robodata_pipelines.remarks import Remark

_HABITS = ("jump", "at_limit")
"""Where a joint does this in most episodes, that is how it works: it may be a gripper without a name."""
_FEWEST_TO_COMPARE = 8


def oddities(evidence: FindingInputs) -> Iterator[Remark]:
    found = [(episode, one) for episode in evidence.episodes for one in episode.traits.oddities]
    counts = Counter((one.kind, one.feature, one.dimension) for _, one in found if one.kind in _HABITS)
    episodes, profiles = _profiles(evidence.episodes if counts else ())
    ends = (profiles[:, 0].min(axis=0), profiles[:, 1].max(axis=0)) if episodes else None
    for episode, one in found:
        if counts[one.kind, one.feature, one.dimension] > max(2, len(evidence.episodes) / 2):
            continue
        # What another episode goes beyond is no limit.
        if (
            one.kind == "at_limit"
            and ends
            and not any(
                own[one.dimension] == end[one.dimension] for own, end in zip(episode.traits.profile, ends, strict=False)
            )
        ):
            continue
        joint = "" if one.dimension is None else evidence.info.features[one.feature].dimension(one.dimension)
        text = TEXTS[one.kind].format(feature=one.feature, joint=joint)
        yield episode.finding(one.kind, text, one.feature, one.detail, one.frame, one.dimension)


def duplicates(evidence: FindingInputs) -> Iterator[Remark]:
    firsts: dict[object, Examined] = {}
    for episode in (episode for episode in evidence.episodes if episode.traits.identity or episode.pictures):
        pictures = (episode.pictures[name].packed for name in sorted(episode.pictures))
        first = firsts.setdefault((episode.traits.digest, episode.length, *pictures), episode)
        if first is not episode:
            yield episode.finding("duplicate", f"A duplicate of {first.source}.")


def dead_cameras(evidence: FindingInputs) -> Iterator[Remark]:
    for episode in evidence.episodes:
        for camera, summary in episode.pictures.items():
            if camera not in evidence.labels and max(summary.black, summary.frozen) >= 0.25:
                share, state = (summary.black, "black") if summary.black >= 0.25 else (summary.frozen, "frozen")
                detail = f"{share:.0%} of the sampled frames"
                yield episode.finding(f"{state}_camera", f"Camera '{camera}' is {state}.", camera, detail)


def _by_task(evidence: FindingInputs) -> list[list[Examined]]:
    by_task = defaultdict(list)
    for episode in evidence.episodes:
        by_task[episode.task].append(episode)
    return list(by_task.values())


def outlying_lengths(evidence: FindingInputs) -> Iterator[Remark]:
    for episodes in (own for own in _by_task(evidence) if len(own) > 3):
        lengths = [episode.length for episode in episodes]
        usual = float(np.median(lengths))
        spread = float(np.median(np.abs(np.subtract(lengths, usual))))
        for episode in episodes:
            if not usual / 2.5 <= episode.length <= usual * 2.5 and abs(episode.length - usual) > 4 * spread:
                text = f"An outlying length, where {usual:g} frames is usual."
                yield episode.finding("outlying_length", text, detail=f"{episode.length} frames")


def _profiles(episodes: Sequence[Examined]) -> tuple[list[Examined], Array]:
    """Those that have a profile, and the profiles as (episode, entry, joint)."""
    own = [episode for episode in episodes if episode.traits.packed]
    profiles = unpack([episode.traits.packed for episode in own]) if own else np.empty((0, 4, 0))
    is_intact = np.asarray(np.isfinite(profiles[:, :4]).all(axis=(1, 2)))
    return [episode for episode, sound in zip(own, is_intact, strict=True) if sound], profiles[is_intact]


def unfollowed_actions(evidence: FindingInputs) -> Iterator[Remark]:
    """Only for joints whose state follows closely in most episodes. That shows that the two are in the same units."""
    episodes, profiles = _profiles(evidence.episodes)
    if len(episodes) < 3 or STATE not in evidence.info.features:
        return
    action, (low, high, _, _, gaps, frames) = evidence.info.features[ACTION], profiles.transpose(1, 0, 2)
    spans, usual = np.median(high - low, axis=0), np.median(np.nan_to_num(gaps, nan=np.inf), axis=0)
    follows = (usual < 0.15 * spans) & (spans > least_move(spans))
    follows &= [not GRIPPER.search(name) for name in action.dimensions] or True
    astray = follows & (gaps > 5 * usual) & (gaps > 0.2 * np.maximum(spans, high - low))
    for row, joint in np.argwhere(astray).tolist():
        text = f"The state does not follow the action in dimension {action.dimension(joint)}."
        frame = int(frames[row, joint])
        detail = f"{gaps[row, joint]:.4g} apart, from about frame {frame}"
        yield episodes[row].finding("unfollowed_action", text, STATE, detail, frame, joint)


def outlying_motions(evidence: FindingInputs) -> Iterator[Remark]:
    """By each joint's mean and spread, in units of how far that joint usually moves. Many alike are no outliers."""
    for episodes, profiles in (_profiles(own) for own in _by_task(evidence) if len(own) >= _FEWEST_TO_COMPARE):
        if len(episodes) < _FEWEST_TO_COMPARE:
            continue
        spans = np.median(profiles[:, 1] - profiles[:, 0], axis=0)
        units = np.maximum(spans, 0.25 * np.median(spans[spans > 0])) if spans.any() else np.inf
        distances = (np.abs(profiles[:, 2:4] - np.median(profiles[:, 2:4], axis=0)) / units).max(axis=1)
        furthest = distances.max(axis=1)
        far = np.flatnonzero(furthest > max(1, 4 * np.quantile(furthest, 0.75)))
        for row in far.tolist() if len(far) <= len(episodes) / 8 else ():
            joint = int(distances[row].argmax())
            detail = f"most in dimension {evidence.info.features[ACTION].dimension(joint)}"
            text = "Its actions are far from those of the other episodes of its task."
            yield episodes[row].finding("outlying_motion", text, ACTION, detail, dimension=joint)
