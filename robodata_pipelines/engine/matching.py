"""Finds, for each episode of the source, the published one that it is."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

from robodata_pipelines.engine.changes import EpisodeChange
from robodata_pipelines.engine.source import ListedEpisode
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import EpisodeRecord


@dataclass(frozen=True)
class Comparison:
    """What was found out by looking closer at the episodes whose keys differ from the index's."""

    opened: Mapping[str, EpisodeRecord] = field(default_factory=dict)
    """By source, as each would be published. A part that has to be made has neither id nor file."""
    records: Mapping[int, EpisodeRecord] = field(default_factory=dict)
    """Published ones, by index."""
    retained: Mapping[int, EpisodeRecord | None] = field(default_factory=dict)
    """The same, as each could stay without its source; None if it could not."""
    same_take: Set[str] = frozenset()
    """The sources whose content shows them to be the published episode of that name."""
    twins: Mapping[str, list[list[int]]] = field(default_factory=dict)
    """By source: the published episodes with its content. Thousands may be alike, so those share their lists."""
    damaged: Set[int] = frozenset()
    force: bool = False


def match(
    ready: Sequence[ListedEpisode],
    published: Sequence[IndexEntry],
    comparison: Comparison,
    keep_missing: bool,
    is_other_source: bool,
) -> list[EpisodeChange]:
    """Pairs each episode with where it was, or where its content was, or where its name was. The others follow."""
    pairs = [EpisodeChange(None, entry, index) for index, entry in enumerate(published)]
    by_name = {entry.source: index for index, entry in enumerate(published)}
    queues: dict[int, Iterator[int]] = {}

    def unchanged(episode: ListedEpisode) -> list[int]:
        index = by_name.get(episode.source)
        if index is None:
            return []
        return (
            [index] if published[index].signature == episode.signature or episode.source in comparison.same_take else []
        )

    def same_content(episode: ListedEpisode) -> Iterator[int]:
        """A list that many episodes share is gone through once."""
        for twins in comparison.twins.get(episode.source, ()):
            yield from queues.setdefault(id(twins), iter(twins))

    def same_name(episode: ListedEpisode) -> list[int]:
        return [by_name[episode.source]] if episode.source in by_name else []

    def pair_by(
        candidates: Callable[[ListedEpisode], Iterable[int]], episodes: Iterable[ListedEpisode]
    ) -> list[ListedEpisode]:
        unpaired = []
        for episode in episodes:
            for index in candidates(episode):
                if pairs[index].listed is None:
                    pairs[index].listed, pairs[index].is_retake = episode, candidates is same_name
                    break
            else:
                unpaired.append(episode)
        return unpaired

    rest = pair_by(same_content, pair_by(unchanged, ready))
    if keep_missing and rest:
        # After archiving, a recorder starts its numbers again. A retake is a lone change, or one inside a known file.
        present = [index for index, entry in enumerate(published) if not entry.missing]
        free = [index for index in present if pairs[index].listed is None]
        is_lone = len(free) == 1 < len(present) and not is_other_source
        known = {pair.listed.recording for pair in pairs if pair.listed and not is_other_source}
        by_name = {published[index].source: index for index in free if is_lone or published[index].recording in known}
    return pairs + [EpisodeChange(episode) for episode in pair_by(same_name, rest)]
