"""The pure diff. An episode is written as its name and its content, such as `a1`."""

import pytest

from robodata_pipelines.engine.changes import Kind, moves, reported
from robodata_pipelines.engine.diff import Comparison, diff
from robodata_pipelines.engine.source import ListedEpisode, SourceEpisodes, State
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord, Part
from robodata_pipelines.settings.options import DatasetSettings


def record(word):
    name, content = word
    return EpisodeRecord(name, name, content, 5, (("task", 5),), {TABLE: Part(content, "recipe", content, "data/0")})


def diffed(published, ready, others=(), **settings):
    """The next version's episodes, each changed index as (old, new), and the changes."""
    old, new = dict(enumerate(map(record, published.split()))), {word[0]: record(word) for word in ready.split()}
    twins = {name: [[index for index in old if old[index].signature == new[name].signature]] for name in new}
    episodes = [ListedEpisode(name, State.READY, name, new[name].signature) for name in new]
    listed = SourceEpisodes(settings=DatasetSettings(**settings), episodes=[*episodes, *others])
    entries = [IndexEntry.of(episode, "") for episode in old.values()]
    changes = diff(entries, listed.settings, listed, Comparison(new, old, old, twins=twins))
    staying = [change.listed or change.kept for change in changes if change.kind is not Kind.REMOVE]
    return (
        " ".join(episode.recording + episode.signature for episode in staying),
        [(move.old, move.new) for move in moves(changes)],
        ", ".join(f"{change.change} {change.source[0]}" for change in reported(changes)),
    )


KEEP = {"keep_missing": True}


@pytest.mark.parametrize(
    ("published", "ready", "settings", "expected"),
    [
        ("b1 c2", "a3 b1 c2", {}, ("b1 c2 a3", [], "add a")),
        ("a1 b2 c3", "a1 b9 c3", {}, ("a1 b9 c3", [], "replace b")),
        ("a1 b2 c3", "a1 c3", {}, ("a1 c3", [(1, None), (2, 1)], "remove b")),
        ("a1 b2", "b2 z1", {}, ("z1 b2", [], "rename z")),
        ("a1 b2", "a2 b1", {}, ("b1 a2", [], "rename b, rename a")),
        ("a1 b2 c3", "c3", KEEP, ("a1 b2 c3", [], "archive a, archive b")),
        ("a1 b2 c3", "a1 b9 c3", KEEP, ("a1 b2 c3 b9", [], "archive b, add b")),
        ("a1 b2", "a9", KEEP, ("a1 b2 a9", [], "archive a, archive b, add a")),
        ("a1 b2", "b2", KEEP | {"exclude": ["a"]}, ("b2", [(0, None), (1, 0)], "remove a")),
    ],
)
def test_published_episodes_keep_their_places(published, ready, settings, expected):
    assert diffed(published, ready, **settings) == expected


@pytest.mark.parametrize("state", [State.UNREADABLE, State.WAITING])
def test_an_episode_that_is_unusable_for_now_stays(state):
    assert diffed("a1 b2", "b2", [ListedEpisode("a", state)]) == ("a1 b2", [], "")
