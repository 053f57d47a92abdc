"""Has the workers make the parts that cannot be reused, and keeps only what is sure to be right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.parts import KnownParts
from robodata_pipelines.engine.source import Source
from robodata_pipelines.engine.tasks import DigestTask, PartTask
from robodata_pipelines.manifest.records import EpisodeRecord
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.remarks import Remark, set_aside, still_written
from robodata_pipelines.workers.tasks import Failure, Workers

_DIVIDED_PIXELS = 10_000_000
"""Beyond this, each camera of an episode is a task of its own, so that no worker idles long while the last one ends."""


@dataclass
class Made:
    """The episodes that are whole now, by source; and a remark on each of the others."""

    records: dict[str, EpisodeRecord] = field(default_factory=dict)
    failures: dict[str, Remark] = field(default_factory=dict)
    unreadable: set[str] = field(default_factory=set)
    """The source keys that could not be read in some episode."""


def make(
    wanted: Sequence[tuple[Episode, list[str]]],
    reused: int,
    source: Source,
    parts: KnownParts,
    workers: Workers,
    progress: OnProgress | None,
) -> Made:
    """Makes these parts of each episode. What changed while it was read waits, and what failed is set aside."""
    made, tasks, failed = Made(), list[PartTask](), dict[str, Failure]()
    episodes, sample = [episode for episode, _ in wanted], source.settings.stats.video_frames_per_episode
    for episode, names in wanted:
        assert len({*episode.recipes.values()}) == len(episode.recipes), "Two parts would be taken for each other."
        is_divided = episode.pixels(names) > _DIVIDED_PIXELS and not episode.is_read_whole
        divided = [[name] for name in names] if is_divided else [names]
        tasks += [PartTask(episode, share, parts.folder, sample) for share in divided]
    work = [task.episode.length + task.episode.pixels(task.parts) for task in tasks]
    meter = Meter(progress, "Encoding episodes", work, reused, [task.subject for task in tasks])
    source.verify_files(episodes, workers)
    for task, outcome in zip(tasks, workers.map(tasks, meter), strict=True):
        if isinstance(outcome, Failure):
            failed.setdefault(task.subject, outcome)
            made.unreadable.add(outcome.key)
        else:
            parts.add_made(outcome)
    records = {episode.source: parts.reusable(episode) for episode in episodes}
    for episode in (episode for episode in episodes if not {*episode.recipes} <= {*records[episode.source].parts}):
        failed.setdefault(episode.source, Failure("it changed while it was read. Run again"))
    changed = _changed(episodes, failed, source, parts, workers) if episodes else {}
    for name, record in records.items():
        if changed.get(name):
            made.failures[name] = still_written([name])
        elif name in failed:
            made.failures[name] = set_aside(failed[name].kind, name, failed[name].reason)
        else:
            made.records[name] = record
    return made


def _changed(
    episodes: Sequence[Episode], failed: Mapping[str, Failure], source: Source, parts: KnownParts, workers: Workers
) -> dict[str, bool]:
    changed = source.changed(episodes, workers)
    made = (episode for episode in episodes if episode.source not in failed)
    doubtful = [episode for episode in made if changed.get(episode.source) is False]
    digests = workers.map([DigestTask(episode, list(episode.recipes), afresh=True) for episode in doubtful])
    pairs = zip(doubtful, digests, strict=True)
    return changed | {episode.source: now != parts.digests(episode) for episode, now in pairs}
