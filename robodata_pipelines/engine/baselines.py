"""Measures a version's baselines from its own files. What is cached of a shard or an episode is not read again."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from robodata_pipelines.analysis.findings.summaries import CLOCK
from robodata_pipelines.analysis.measuring import PictureTask
from robodata_pipelines.dataset import outlines
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.picture_stats import BLACK
from robodata_pipelines.dataset.pictures import Pictures
from robodata_pipelines.dataset.reader import Dataset, RowSpans, read_feature
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.plan import PlannedShard, VersionPlan
from robodata_pipelines.hashing import fingerprint, text_digest
from robodata_pipelines.manifest.baselines import Baseline, CameraBaseline, Range, members_of
from robodata_pipelines.pixels import Array
from robodata_pipelines.settings.labels import repeated_name
from robodata_pipelines.workers.tasks import Workers

_MOST_EPISODES, _MOST_IN_ALL = 12, 48
"""Sampled of each member, and of all members together."""
_FRAMES, _MOST_VALUES = 4, 256
_Ranges = dict[str, dict[str, Range]]
"""By member, and then by feature."""


@dataclass(frozen=True)
class _Sample:
    """Some frames of one camera in one episode."""

    is_black: bool
    outlines: str


@dataclass(frozen=True)
class _SampleTask:
    """Decodes a `_Sample`."""

    frames: PictureTask

    @property
    def subject(self) -> str:
        return self.frames.subject

    def __call__(self) -> _Sample:
        frames, _ = self.frames.sample()
        if self.frames.pictures.feature.is_depth or frames[0].dtype != np.uint8:
            return _Sample(not np.nan_to_num(frames).any(), "")
        return _Sample(bool(np.max(frames) <= BLACK), outlines.pack(np.stack(list(map(outlines.outline, frames)))))


@dataclass(frozen=True)
class _RangeTask:
    """Measures one shard. `runs` are the rows of each member in it."""

    subject: str
    runs: Mapping[str, RowSpans]
    numbers: Mapping[str, Feature]

    def __call__(self) -> _Ranges:
        features = self.numbers.items()
        return {
            member: {name: _pooled(map(_range_of, read_feature(runs, name, feature))) for name, feature in features}
            for member, runs in self.runs.items()
        }


def measure_baselines(
    plan: VersionPlan,
    shards: Sequence[PlannedShard],
    open_shards: Callable[[Sequence[PlannedShard]], Dataset],
    cache: Cache,
    workers: Workers,
) -> dict[str, Baseline]:
    """By each member's public name, or under ''."""
    observed = {name: feature for name, feature in plan.info.features.items() if name.startswith("observation.")}
    numbers = {name: feature for name, feature in observed.items() if _has_a_range(name, feature)}
    cameras = [name for name in sorted(observed) if observed[name].is_picture and name not in plan.root.schema.labels]
    members, episodes = _public_members(plan), defaultdict[str, dict[str, int]](dict)
    for index, (member, entry) in enumerate(zip(members, plan.entries, strict=True)):
        # An episode beside its repeat would make any camera look the same in all episodes.
        episodes[member].setdefault(repeated_name(entry.name), index)
    most = min(_MOST_EPISODES, max(2, _MOST_IN_ALL // len(episodes)))
    sampled = {member: _spaced([*indices.values()], most) for member, indices in episodes.items()}
    range_table, sample_table = cache.table("ranges", _Ranges), cache.table("outlines", _Sample)
    range_keys = [_range_key(plan, shard, members, numbers) for shard in shards]
    sample_keys = {
        (camera, index): fingerprint(camera, plan.entries[index].content)
        for indices in sampled.values()
        for index in indices
        for camera in cameras
    }
    unmeasured = {key: shard for key, shard in zip(range_keys, shards, strict=True) if key not in range_table}
    unsampled = {key: place for place, key in sample_keys.items() if key not in sample_table}
    wanted = {shard.number for shard in unmeasured.values()}
    wanted |= {shard.number for _, index in unsampled.values() for shard in shards if index in shard.episodes}
    if wanted:
        dataset = open_shards([shard for shard in shards if shard.number in wanted])
        positions = {index: position for position, index in enumerate(dataset.numbers)}
        range_tasks = []
        for shard in unmeasured.values():
            by_member = defaultdict(list)
            for index in shard.episodes:
                by_member[members[index]].append(positions[index])
            runs = {member: dataset.runs(own) if numbers else [] for member, own in by_member.items()}
            range_tasks.append(_RangeTask(f"the ranges of data file {shard.number}", runs, numbers))
        for key, of_shard in zip(unmeasured, workers.map(range_tasks, light=True), strict=True):
            range_table.put(key, of_shard)
        pictures = [Pictures.of(dataset, name, dataset.episodes[positions[at]]) for name, at in unsampled.values()]
        tasks = [_SampleTask(PictureTask(each, _FRAMES)) for each in pictures]
        for key, sample in zip(unsampled, workers.map(tasks, light=len(tasks) <= 4 * _MOST_EPISODES), strict=True):
            sample_table.put(key, sample)
    by_shard = [range_table.get(key) or {} for key in range_keys]
    baselines = {}
    for member, indices in sorted(sampled.items()):
        ranges = {name: _pooled(shard[member][name] for shard in by_shard if member in shard) for name in numbers}
        samples = {
            name: [*filter(None, (sample_table.get(sample_keys[name, at]) for at in indices))] for name in cameras
        }
        baselines[member] = Baseline(ranges, _camera_baselines(samples))
    range_table.save(range_keys)
    sample_table.save(sample_keys.values())
    return baselines


def _has_a_range(name: str, feature: Feature) -> bool:
    is_measure = feature.is_number and feature.dtype != "bool" and not CLOCK.search(name)
    return is_measure and 0 < math.prod(feature.shape) <= _MOST_VALUES


def _public_members(plan: VersionPlan) -> list[str]:
    """For each episode."""
    chains = json.loads(plan.preprocessing or b"{}").get("chains", ())
    return members_of(plan.entries, [] if "" in chains else [chain.partition("/")[0] for chain in chains])


def _spaced(indices: list[int], most: int) -> list[int]:
    """Every 2**n-th. So each day of recording has its share, and an append never picks an old episode anew."""
    while len(indices) > most:
        indices = indices[::2]
    return indices


def _range_key(plan: VersionPlan, shard: PlannedShard, members: Sequence[str], numbers: Iterable[str]) -> str:
    own = slice(shard.episodes.start, shard.episodes.stop)
    return text_digest(" ".join([*numbers, *members[own], *(entry.content for entry in plan.entries[own])]))


def _range_of(values: Array) -> Range:
    rows = values.reshape(-1, values.shape[-1]).astype(np.float64)
    rows[np.isinf(rows)] = np.nan
    low, high = (pick.reduce(rows).tolist() for pick in (np.fmin, np.fmax))
    return [None if math.isnan(end) else end + 0 for end in low], [None if math.isnan(end) else end + 0 for end in high]


def _pooled(ranges: Iterable[Range]) -> Range:
    return _range_of(np.array(list(ranges), np.float64))


def _camera_baselines(samples: Mapping[str, Sequence[_Sample]]) -> dict[str, CameraBaseline]:
    """Episodes with swapped cameras are left out, or the robot's could be either way round."""
    lit = {name: own for name, own in samples.items() if 2 * sum(sample.is_black for sample in own) <= len(own)}
    frames = {
        name: [outlines.unpack(sample.outlines) for sample in own] for name, own in lit.items() if own[0].outlines
    }
    means = np.array([[episode.mean(axis=0) for episode in own] for own in frames.values()])
    swapped = outlines.swapped_minority(means) if frames else set()
    baselines = dict.fromkeys(lit, CameraBaseline())
    for (name, own), mean in zip(frames.items(), means, strict=True):
        kept = [place for place in range(len(own)) if place not in swapped] or [0]
        baselines[name] = CameraBaseline(outlines.pack(mean[kept]), _usual_likeness([own[place] for place in kept]))
    return baselines


def _usual_likeness(episodes: Sequence[Array]) -> float:
    """The lower of two medians: of the likeness of an episode's frames to each other, and to the other episodes."""
    vectors, means = list(map(outlines.unit, episodes)), np.array([frames.mean(axis=0) for frames in episodes])
    within = [first @ second for own in vectors for first, second in itertools.combinations(own, 2)]
    across = [
        score
        for place, own in enumerate(vectors if len(vectors) > 1 else ())
        for score in (own @ outlines.known(np.delete(means, place, axis=0)).T).max(axis=1)
    ]
    return round(float(min((np.median(scores) for scores in (within, across) if scores), default=0)), 2)
