"""Has the workers make the parts that are not at hand, and keeps only what is sure to be right."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from robodata_pipelines.engine.offer import Episode, Input
from robodata_pipelines.engine.part_cache import PartCache
from robodata_pipelines.engine.pieces import DigestTask, PieceTask
from robodata_pipelines.manifest.records import EpisodeRecord
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.remarks import Remark, set_aside, still_written
from robodata_pipelines.workers.tasks import Failure, Workers

_DIVIDED_PIXELS = 10_000_000
"""Beyond this, each camera of an episode is a task of its own, so that no worker idles long while the last one ends."""


@dataclass
class Made:
    """The episodes that are whole, by source; those of which a part had to be made; and remarks on the others."""

    records: dict[str, EpisodeRecord] = field(default_factory=dict)
    new: set[str] = field(default_factory=set)
    remarks: list[Remark] = field(default_factory=list)
    unreadable: set[str] = field(default_factory=set)
    """The source keys that could not be read in some episode."""


def make(
    episodes: Sequence[Episode], source: Input, cache: PartCache, workers: Workers, progress: OnProgress | None
) -> Made:
    """What changed while it was read waits, and what failed is set aside."""
    made, tasks, failed = Made(), [], dict[str, Failure]()
    sample = source.settings.stats.video_frames_per_episode
    for episode in episodes:
        assert len({*episode.recipes.values()}) == len(episode.recipes), "Two parts would be taken for each other."
        made.records[episode.source] = cache.at_hand(episode)
        if wanted := [part for part in episode.recipes if part not in made.records[episode.source].parts]:
            divided = [[part] for part in wanted] if episode.pixels(wanted) > _DIVIDED_PIXELS else [wanted]
            tasks += [PieceTask(episode, parts, cache.pieces, sample) for parts in divided]
    read = list({task.subject: task.episode for task in tasks}.values())
    work = [task.episode.length + task.episode.pixels(task.parts) for task in tasks]
    meter = Meter(progress, "Encoding episodes", work, len(episodes) - len(read), [task.subject for task in tasks])
    source.vouch(read, workers)
    for task, outcome in zip(tasks, workers.map(tasks, meter), strict=True):
        if isinstance(outcome, Failure):
            failed[task.subject] = failed.get(task.subject, outcome)
            made.unreadable.add(outcome.key)
        else:
            cache.add_made(outcome)
    for episode in read:
        made.records[episode.source] = cache.at_hand(episode)
        if episode.source not in failed and not {*episode.recipes} <= {*made.records[episode.source].parts}:
            failed[episode.source] = Failure("it changed while it was read. Run again")
    changed = source.changed(read, workers) if read else {}
    doubtful = [one for one in read if changed.get(one.source) is False and one.source not in failed]
    digests = workers.map([DigestTask(one, list(one.recipes), afresh=True) for one in doubtful])
    for episode, now in zip(doubtful, digests, strict=True):
        changed[episode.source] = now != cache.digests(episode)
    for name in (episode.source for episode in read):
        if changed.get(name) or name in failed:
            del made.records[name]
            fault = None if changed.get(name) else failed[name]
            made.remarks.append(set_aside(fault.kind, name, fault.reason) if fault else still_written([name]))
        else:
            made.new.add(name)
    return made
