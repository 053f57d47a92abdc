"""Measures how far the joints go in a few episodes of each member of a merge."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from robodata_pipelines.dataset.features import ACTION, Feature
from robodata_pipelines.dataset.tables import to_numpy
from robodata_pipelines.engine.episodes import ReadReport
from robodata_pipelines.engine.source import SourceContext
from robodata_pipelines.engine.tasks import EpisodeTask
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import unpack_profiles
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.mapping.columns import FourthChannelVariesError
from robodata_pipelines.recordings.signals import WIDEST
from robodata_pipelines.sources.members import Members
from robodata_pipelines.workers.tasks import Failure

_EPISODES = 5
_PLACES = re.compile(r"^actions?($|\.)|state|pos|joint", re.IGNORECASE)
_NO_PLACES = re.compile(r"vel|speed|acc|effort|torque|force|current|environment|^extra\.", re.IGNORECASE)
"""These can be all but zero in one task, and large in another."""
Ranges = Mapping[str, Mapping[str, Array]]
"""By feature and member: (episode, 3, joint). The three are the lowest value, the highest, and the roughness.

A joint's roughness is its usual step as a share of its spread. No unit changes it, and noise has the most.
"""
_Measured = dict[str, list[list[float]]]


@dataclass(frozen=True)
class _RangeTask(EpisodeTask[_Measured]):
    """Reads these features of one episode."""

    names: Sequence[str]

    def run(self) -> _Measured:
        blocks = defaultdict[str, list[Array]](list)
        try:
            for block in self.episode.content.rows(ReadReport()):
                for name in self.names:
                    blocks[name].append(to_numpy(block[name], self.episode.features[name].shape, name))
        except FourthChannelVariesError:
            return {}
        joints = {name: np.concatenate(rows).T.astype(np.float64) for name, rows in blocks.items()}
        return {name: [_range_of(joint[np.isfinite(joint)]) for joint in joints[name]] for name in joints}


def _range_of(joint: Array) -> list[float]:
    if not len(joint):
        return [0, 0, 0]
    spread = joint.std()
    return [float(joint.min()), float(joint.max()), float(np.abs(np.diff(joint)).mean() / spread) if spread else 0]


def measure_ranges(members: Members, features: Mapping[str, Feature], context: SourceContext) -> Ranges:
    """Of the first episodes, which an append leaves as they are. The `members` have the merged `features`."""
    # A relative action is as small as its robot is quick, whatever the unit.
    vectors = (
        name for name, each in features.items() if each.is_number and len(each.shape) == 1 and not each.relative_to
    )
    names = [name for name in vectors if _PLACES.search(name) and not _NO_PLACES.search(name)]
    names = [name for name in names if features[name].dtype != "bool" and features[name].shape[0] <= WIDEST]
    table, owners, tasks = context.cache.table("joints", _Measured), dict[str, str](), dict[str, _RangeTask]()
    for member, listed in members.items() if names else ():
        keys = {each.source: fingerprint(member, each.source, each.key, names) for each in listed.ready[:_EPISODES]}
        owners |= dict.fromkeys(keys.values(), member)
        if unknown := [source for source, key in keys.items() if key not in table]:
            tasks |= {keys[episode.source]: _RangeTask(episode, names) for episode in listed.open(unknown)}
    for key, result in zip(tasks, context.workers.map(list(tasks.values())), strict=True):
        if not isinstance(result, Failure):
            table.put(key, result)
    table.save(owners)
    found = defaultdict[str, dict[str, list[Array]]](lambda: defaultdict(list))
    for key, member in owners.items():
        for name, joints in (table.get(key) or {}).items():
            found[name][member].append(np.array(joints).T)
    return {name: {member: np.stack(each) for member, each in found[name].items()} for name in found}


def with_archived(ranges: Ranges, entries: Sequence[IndexEntry]) -> Ranges:
    """The index has the range of the action of these published episodes, whose members cannot be read."""
    profiles = defaultdict[str, list[str]](list)
    for entry in (entry for entry in entries if entry.profile):
        profiles[entry.member].append(entry.profile)
    actions = dict(ranges.get(ACTION, {}))
    widths = {each.shape[2] for each in actions.values()}
    for member, packed in profiles.items():
        ends = np.nan_to_num(unpack_profiles(packed[:_EPISODES])[:, :2])
        if ends.shape[2] in widths:
            actions[member] = np.concatenate([ends, np.full_like(ends[:, :1], np.nan)], axis=1)
    return {**ranges, ACTION: actions} if actions else ranges
