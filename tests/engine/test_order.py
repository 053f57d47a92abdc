"""Which episodes the next version has, and where. Here `a1` is the recording `a` with the content 1."""

from types import SimpleNamespace

import pytest

from robodata_pipelines.engine.offer import Offer
from robodata_pipelines.engine.order import draw_up
from robodata_pipelines.manifest.records import EpisodeRecord
from robodata_pipelines.remarks import set_aside, still_written
from robodata_pipelines.settings.options import DatasetSettings


def ordered(published, offered, remarks=(), **settings):
    """The next version's episodes, and each changed index as (old, new)."""

    def record(name):
        return EpisodeRecord(name[0], name[0], name[1], 5, (("task", 5),), {})

    def twins(episode):
        alike = [one for one in old if one.signature == episode.signature]
        return [[one for one in alike if one.source == episode.source], alike]

    old, new = [record(name) for name in published.split()], {name[0]: record(name) for name in offered.split()}
    episodes = [
        SimpleNamespace(source=one.source, recording=one.source, reading="", signature=one.signature)
        for one in new.values()
    ]
    offer = Offer(settings=DatasetSettings(**settings), episodes=episodes, remarks=remarks)
    records, moved = draw_up(old, offer.settings, offer, SimpleNamespace(twins=twins), False).fill(
        new, lambda kept: kept
    )
    return " ".join(one.recording + one.signature for one in records), [(move.old, move.new) for move in moved]


@pytest.mark.parametrize(
    ("published", "offered", "settings", "expected", "moved"),
    [
        ("b1 c2", "a3 b1 c2", {}, "b1 c2 a3", []),
        ("a1 b2 c3", "a1 b9 c3", {}, "a1 b9 c3", []),
        ("a1 b2 c3", "a1 c3", {}, "a1 c3", [(1, None), (2, 1)]),
        ("a1 b2", "b2 z1", {}, "z1 b2", []),
        ("a1 b2", "a2 b1", {}, "b1 a2", []),
        ("a1 b2 c3", "c3", {"keep_missing": True}, "a1 b2 c3", []),
        ("a1 b2 c3", "a1 b9 c3", {"keep_missing": True}, "a1 b9 c3", []),
        ("a1 b2 c3", "a9", {"keep_missing": True}, "a1 b2 c3 a9", []),
        ("a1 b2", "b2", {"keep_missing": True, "exclude": ["a"]}, "b2", [(0, None), (1, 0)]),
    ],
)
def test_published_episodes_keep_their_places(published, offered, settings, expected, moved):
    assert ordered(published, offered, **settings) == (expected, moved)


@pytest.mark.parametrize("remark", [set_aside("unreadable", "a", "it is cut short"), still_written(["a"])])
def test_an_episode_that_is_unusable_for_now_stays(remark):
    assert ordered("a1 b2", "b2", [remark]) == ("a1 b2", [])
