"""Where episodes stand in the next version, beyond the rule that new ones follow the published ones."""

from collections.abc import Sequence

from robodata_pipelines.engine.changes import EpisodeChange, Kind, Reason
from robodata_pipelines.manifest.root import Vanished
from robodata_pipelines.splits import split_of

RETURN_SECONDS = 24 * 3600
"""For this long, an episode whose recording has vanished gets its old place back."""


def with_returned(
    changes: list[EpisodeChange], vanished: Sequence[Vanished], now: float
) -> tuple[list[EpisodeChange], list[Vanished]]:
    """The changes with each episode that is back in its old place, and the places that are still held."""
    if not vanished and not any(change.reason is Reason.GONE for change in changes):
        return changes, []
    new = (change for change in changes if change.kind is Kind.ADD)
    added = {(change.source, change.listed.length): change for change in new if change.listed}
    row: list[EpisodeChange | Vanished] = [change for change in changes if change.old]
    for gone in vanished:
        row.insert(gone.place, gone)
    ordered, held, place = [], [], 0
    for item in row:
        if isinstance(item, EpisodeChange):
            ordered.append(item)
            if item.old and item.reason is Reason.GONE:
                held.append(Vanished(item.old.source, item.old.length, place, now))
            place += item.kind is not Kind.REMOVE or item.reason is Reason.GONE
        elif now - item.time < RETURN_SECONDS:
            if back := added.pop((item.source, item.length), None):
                ordered.append(back)
            else:
                held.append(Vanished(item.source, item.length, place, item.time))
            place += 1
    return ordered + list(added.values()), held


def by_split(changes: Sequence[EpisodeChange]) -> list[EpisodeChange]:
    """info.json declares each split as one range of episodes."""
    groups: dict[str, list[EpisodeChange]] = {}
    for change in changes:
        episode = change.listed or change.kept or change.old
        groups.setdefault(split_of(episode.attributes if episode else {}), []).append(change)
    return [change for group in groups.values() for change in group]
