"""Finds the episodes in which two cameras were plugged in the other way round."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from robodata_pipelines.analysis.findings.summaries import ExaminedEpisode, FindingInputs
from robodata_pipelines.dataset import outlines
from robodata_pipelines.manifest.baselines import members_of
from robodata_pipelines.pixels import Array
from robodata_pipelines.remarks import Remark

_ALIKE = 0.5
"""Coarse outlines are often a little alike by chance. So a swap needs that each picture is this like the other's."""


def swapped_cameras(inputs: FindingInputs) -> Iterator[Remark]:
    """Each episode is compared with its member's baseline, and each member with the other members."""
    names, by_member = sorted(inputs.info.pictures), defaultdict(list)
    episodes = inputs.episodes if len(names) > 1 else ()
    for episode, member in zip(episodes, members_of([each.entry for each in episodes], inputs.baselines), strict=True):
        by_member[member].append(episode)
    baselines = {member: inputs.baselines.get(member) for member in by_member}
    for pair in itertools.combinations(names, 2):
        usual = {}
        for member, baseline in baselines.items():
            if baseline and all(name in baseline.cameras and baseline.cameras[name].outlines for name in pair):
                usual[member] = np.array([outlines.unpack(baseline.cameras[name].outlines) for name in pair])
        if not usual:
            continue
        minority = outlines.swapped_minority(np.stack([own.mean(axis=1) for own in usual.values()], axis=1))
        others = [own for place, own in enumerate(usual.values()) if place not in minority]
        for place, (member, own) in enumerate(usual.items()):
            right = np.concatenate(others, axis=1) if place in minority and others else own
            for episode in _swapped(by_member[member], [names.index(name) for name in pair], len(names), right):
                text = f"Cameras '{pair[0]}' and '{pair[1]}' look swapped, compared with most episodes."
                yield episode.finding("camera_changed", text, pair[0])


def _swapped(episodes: Sequence[ExaminedEpisode], pair: list[int], cameras: int, usual: Array) -> list[ExaminedEpisode]:
    """`pair` are places among all the `cameras`, and `usual` has those two cameras' outlines."""
    first, second = pair
    split = ((episode, episode.entry.outlines.split(" ")) for episode in episodes)
    shown = [
        (each, own[first] + own[second]) for each, own in split if len(own) > cameras and own[first] and own[second]
    ]
    if not (shown and outlines.can_tell_apart(*usual)):
        return []
    vectors = outlines.unit(outlines.unpack("".join(packed for _, packed in shown), (2, *outlines.COARSE)))
    known = [outlines.known(outlines.coarse(own)) for own in usual]
    likeness = np.array([[(other @ vectors[:, camera].T).max(axis=0) for other in known] for camera in range(2)])
    is_swapped = outlines.are_swapped(likeness, 0, 1) & (np.minimum(likeness[0, 1], likeness[1, 0]) > _ALIKE)
    return [shown[place][0] for place in np.flatnonzero(is_swapped)]
