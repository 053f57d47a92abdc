"""Looks for data that loads but would spoil training. A finder compares the episodes' summaries, and reads no file."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from robodata_pipelines.analysis.findings import summaries
from robodata_pipelines.analysis.findings.cameras import swapped_cameras
from robodata_pipelines.analysis.findings.summaries import CLOCK, GRIPPER, ExaminedEpisode, FindingInputs, least_move
from robodata_pipelines.dataset.features import ACTION, STATE
from robodata_pipelines.dataset.masks import masks_among
from robodata_pipelines.dataset.metadata import EPISODES, INFO, TASKS
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.errors import some
from robodata_pipelines.manifest.baselines import read_baselines
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.integrity import examine
from robodata_pipelines.manifest.records import FILLED, TABLE, EpisodeRecord, Part, unpack_profiles
from robodata_pipelines.manifest.root import FORMAT, DamagedManifestError
from robodata_pipelines.manifest.snapshot import Snapshot, open_ends
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import Level, Remark
from robodata_pipelines.settings.labels import repeated_name
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers

_TEXTS = {
    "not_finite": "'{feature}' has NaN or infinite values in dimension {joint}.",
    "zero_tail": "'{feature}' has an all-zero tail, as an interrupted save leaves.",
    "time_gap": "'{feature}' has gaps in its timestamps.",
    "idle_start": "It has a long idle start, which `trim` would cut.",
    "never_moves": "Neither its action nor its state moves.",
    "jump": "'{feature}' jumps in dimension {joint}.",
    "at_limit": "'{feature}' is stuck at its limit in dimension {joint}.",
}
_HABITS = ("jump", "at_limit")
"""Where a joint does this in most episodes, that is how it works: it may be a gripper without a name."""
_FEWEST_TO_COMPARE = 8


def anomalies(inputs: FindingInputs) -> Iterator[Remark]:
    pairs = [
        (episode, anomaly)
        for episode in inputs.episodes
        for anomaly in episode.entry.anomalies
        if anomaly.kind != FILLED
    ]
    habits = [anomaly for _, anomaly in pairs if anomaly.kind in _HABITS]
    counts = Counter((anomaly.kind, anomaly.feature, anomaly.dimension) for anomaly in habits)
    episodes, profiles = inputs.profiles
    ends = np.array([profiles[:, 0].min(axis=0), profiles[:, 1].max(axis=0)]) if counts and episodes else None
    for episode, anomaly in pairs:
        kind, feature, dimension = anomaly.kind, anomaly.feature, anomaly.dimension
        if counts[kind, feature, dimension] > max(2, len(inputs.episodes) / 2):
            continue
        # What another episode goes beyond is no limit.
        if kind == "at_limit" and ends is not None:
            extremes = unpack_profiles([episode.entry.profile])[0, :2]
            if not (extremes[:, dimension] == ends[:, dimension]).any():
                continue
        joint = "" if dimension is None else inputs.info.features[feature].dimension(dimension)
        text = _TEXTS[kind].format(feature=feature, joint=joint)
        yield episode.finding(kind, text, feature, anomaly.detail, frame=anomaly.frame, dimension=dimension)


def duplicates(inputs: FindingInputs) -> Iterator[Remark]:
    firsts: dict[str, ExaminedEpisode] = {}
    for episode in inputs.episodes:
        if (content := episode.entry.numbers_and_pictures) and firsts.setdefault(content, episode) is not episode:
            yield episode.finding("duplicate", f"A duplicate of {firsts[content].entry.name}.")


def dead_cameras(inputs: FindingInputs) -> Iterator[Remark]:
    for episode in inputs.episodes:
        for camera, (black, frozen) in episode.entry.dead_cameras.items():
            if camera not in inputs.labels and max(black, frozen) >= 0.25:
                share, state = (black, "black") if black >= 0.25 else (frozen, "frozen")
                detail = f"{share:.0%} of the sampled frames"
                yield episode.finding(f"{state}_camera", f"Camera '{camera}' is {state}.", camera, detail)


def _by_task(episodes: Sequence[ExaminedEpisode], fewest: int) -> Iterator[tuple[list[ExaminedEpisode], list[int]]]:
    """The episodes of each task that has enough, and their places."""
    by_task = defaultdict(list)
    for place, episode in enumerate(episodes):
        by_task[episode.entry.tasks[0][0]].append(place)
    return (([episodes[at] for at in places], places) for places in by_task.values() if len(places) >= fewest)


def outlying_lengths(inputs: FindingInputs) -> Iterator[Remark]:
    for episodes, _ in _by_task(inputs.episodes, 4):
        lengths = [episode.length for episode in episodes]
        usual = float(np.median(lengths))
        spread = float(np.median(np.abs(np.subtract(lengths, usual))))
        for episode, length in zip(episodes, lengths, strict=True):
            if not usual / 2.5 <= length <= usual * 2.5 and abs(length - usual) > 4 * spread:
                text = f"An outlying length, where {usual:g} frames is usual."
                yield episode.finding("outlying_length", text, detail=f"{length} frames")


def unfollowed_actions(inputs: FindingInputs) -> Iterator[Remark]:
    """Only for joints whose state follows closely in most episodes. That shows that the two are in the same units."""
    episodes, profiles = inputs.profiles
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
        yield episodes[row].finding("unfollowed_action", text, STATE, detail, frame=frame, dimension=joint)


def outlying_motions(inputs: FindingInputs) -> Iterator[Remark]:
    """By each joint's mean and spread, in units of how far that joint usually moves. Many alike are no outliers."""
    profiled, all_profiles = inputs.profiles
    for episodes, places in _by_task(profiled, _FEWEST_TO_COMPARE):
        profiles = all_profiles[places, :4]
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


def constant_dimensions(inputs: FindingInputs) -> Iterator[Remark]:
    """Normalising divides by the std or by q99 - q01, so these blow up at the slightest change."""
    for name, stats in inputs.stats.items():
        feature = inputs.info.features.get(name)
        is_signal = name.startswith(("action", "observation.")) and not CLOCK.search(name)
        if not (feature and feature.is_number and is_signal):
            continue
        # Older writers store no quantiles.
        keys = ("min", "max", *(("q01", "q99") if {"q01", "q99"} <= stats.keys() else ("min", "max")))
        ends = [stats[key] for key in keys if key in stats]
        if len(ends) < len(keys) or len({np.size(end) for end in ends}) > 1:
            continue
        low, high, first, last = (np.ravel(end).astype(np.float64) for end in ends)
        narrow = last - first <= 1e-3 * np.maximum(np.maximum(abs(first), abs(last)), np.median(high - low))
        # A joint that is filled in every episode has no values, and so zeros for statistics.
        is_real = (low != 0) | (name not in masks_among(inputs.info.features))
        for kind, chosen in (("constant", (low == high) & is_real), ("nearly constant", narrow & (low != high))):
            if chosen.any():
                places = (f"{feature.dimension(int(place))} at {first[place]:.4g}" for place in np.flatnonzero(chosen))
                text = f"'{name}' is {kind} over all episodes in dimension {some(places, 10)}."
                yield Remark(Level.FINDING, kind.replace(" ", "_"), text, features=(name,))


FINDERS = [anomalies, duplicates, constant_dimensions, dead_cameras, swapped_cameras]
FINDERS += [unfollowed_actions, outlying_lengths, outlying_motions]


_COMPARING_JOINTS = (anomalies, unfollowed_actions, outlying_motions)


def without_repeats(episodes: Sequence[ExaminedEpisode]) -> list[ExaminedEpisode]:
    """Whatever holds for a repeat is said of its episode."""
    return [episode for episode in episodes if repeated_name(name := episode.entry.name) == name]


def _with_the_same_joints(inputs: FindingInputs) -> list[FindingInputs]:
    if masks_among(inputs.info.features).keys().isdisjoint((ACTION, STATE)):
        return [inputs]
    groups = defaultdict(list)
    for episode in inputs.episodes:
        filled = (each for each in episode.entry.anomalies if each.kind == FILLED and each.feature in (ACTION, STATE))
        groups[tuple(filled)].append(episode)
    return [replace(inputs, episodes=episodes) for episodes in groups.values()]


def find(inputs: FindingInputs) -> list[Remark]:
    inputs = replace(inputs, episodes=without_repeats(inputs.episodes))
    groups = _with_the_same_joints(inputs)
    cases = ((finder, each) for finder in FINDERS for each in (groups if finder in _COMPARING_JOINTS else [inputs]))
    return [finding for finder, each in cases for finding in finder(each)]


def true_manifest(dataset: Dataset, with_records: bool = True) -> Snapshot | None:
    """None if robodata did not make the dataset, or if another tool has changed its episodes since.

    Without `with_records`, those are read only if the index cannot stand for them.
    """
    lengths = [episode.length for episode in dataset.episodes]
    with suppress(DamagedManifestError):
        snapshot = Snapshot.open(dataset.root, with_records)
        if snapshot and [entry.length for entry in snapshot.entries] == lengths:
            if not (with_records or is_indexed(snapshot)):
                snapshot.records()
            return snapshot
    return None


def _changed_files(snapshot: Snapshot) -> set[str]:
    """The tables and videos that are not as they were written. All count as such if their metadata is not."""
    present, files = snapshot.folder.walk(), snapshot.root.files

    def is_as_written(path: str) -> bool:
        if path not in files or path not in present or present[path].size != files[path].size:
            return False
        # A tool that rewrites a video changes its size. So the videos of a copied dataset need not be read.
        if path.startswith("videos/") or present[path].stamp == files[path].stamp:
            return True
        return (snapshot.folder / path).checksum() == files[path].checksum

    has_same_metadata = all(is_as_written(path) for path in files if path.startswith((INFO, TASKS, EPISODES)))
    content = (path for path in files if path.startswith(("data/", "videos/")))
    return {path for path in content if not (has_same_metadata and is_as_written(path))}


def is_indexed(snapshot: Snapshot) -> bool:
    """Whether its index is true of its files."""
    return snapshot.root.format == FORMAT and not _changed_files(snapshot)


def _with_true_summaries(snapshot: Snapshot) -> dict[int, EpisodeRecord]:
    """By episode: its record, without the summaries of files that are not as they were written."""
    records, changed = dict(enumerate(snapshot.records())), _changed_files(snapshot)
    for index, record in records.items():
        for name, part in record.parts.items():
            if part.file in changed:
                # Decisions hang on its identity, which therefore outlasts the summary.
                lineage = replace(record.lineage, identity=record.identity)
                bare = replace(part, summary=None, pictures={})
                records[index] = replace(records[index].with_part(name, bare), lineage=lineage)
    return records


def examined(
    dataset: Dataset, workers: Workers, progress: OnProgress | None = None, snapshot: Snapshot | None = None
) -> FindingInputs:
    """Of a dataset from any writer. Its `true_manifest` need not be given."""
    snapshot, stats = snapshot or true_manifest(dataset, with_records=False), dataset.stored_stats or {}
    labels = snapshot.root.schema.labels if snapshot else ()
    if snapshot and is_indexed(snapshot):
        return FindingInputs.of(dataset.info, stats, snapshot.entries, labels, dataset.root)
    if snapshot:
        records = _with_true_summaries(snapshot)
    else:
        records, rows = {}, {TABLE: Part("", "", "", "")}
        for episode, tasks in zip(dataset.episodes, dataset.by_episode("task_index"), strict=True):
            name, task = dataset.name_of(episode.index), dataset.task_texts.get(int(tasks.flat[0]), "")
            if episode.index not in dataset.problems:
                records[episode.index] = EpisodeRecord(name, name, "", episode.length, ((task, episode.length),), rows)
    lacking = [index for index, record in records.items() if not record.parts[TABLE].summary]
    readable = [index for index in lacking if index not in dataset.problems]
    for index, summary in summaries.summarize(dataset, readable, workers, progress).items():
        records[index] = records[index].with_part(TABLE, replace(records[index].parts[TABLE], summary=summary))
    episodes = [ExaminedEpisode(index, IndexEntry.of(record, "")) for index, record in records.items()]
    return FindingInputs(dataset.info, stats, episodes, labels, read_baselines(dataset.root))


def find_in_dataset(dataset: Dataset, workers: Workers | None = None) -> list[Remark]:
    return find(examined(dataset, workers or Workers()))


def find_in_output(folder: Location) -> list[Remark]:
    """From the index alone, unless the dataset's files are not as they were written, or it is of an older format."""
    snapshot = Snapshot.open(folder)
    if not snapshot or snapshot.root.format < FORMAT or (state := examine(snapshot)).edited or state.damaged:
        return find_in_dataset(Dataset(folder))
    ends, labels = open_ends(folder, snapshot.root), snapshot.root.schema.labels
    return find(FindingInputs.of(ends.info, ends.stored_stats or {}, snapshot.entries, labels, folder))
