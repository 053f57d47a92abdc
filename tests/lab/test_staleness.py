"""Which assets need a run, as a function of what is there and what the last runs saw."""

from dataclasses import replace

import pytest

from robodata_pipelines.lab.seen import ASSETS, CROPPED, STATS, Seen, conversion_key, inputs_of
from robodata_pipelines.lab.staleness import Situation, stale_assets
from robodata_pipelines.settings.options import DatasetSettings

NOW = Situation(settings=DatasetSettings(fps=30), recordings="files", quiet="files", version="v1")
SEEN = Seen(inputs_of(NOW.settings, "files", "v1"), quiet="files", settings=conversion_key(NOW.settings), version="v1")


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        ({}, ()),
        ({"settings": DatasetSettings(fps=30, every_nth=1, keep_versions=9)}, ()),
        ({"recordings": "more files", "quiet": "more files"}, ASSETS),
        ({"settings": DatasetSettings(fps=15)}, ASSETS),
        ({"settings": DatasetSettings(fps=30, stats={"quantiles": "lerobot"})}, (STATS,)),
        ({"settings": DatasetSettings(fps=30, crop={"resize_size": (64, 64)})}, (CROPPED,)),
        ({"version": "v2"}, (STATS, CROPPED)),
        ({"version": ""}, ASSETS),
        ({"broken": [CROPPED]}, (CROPPED,)),
    ],
)
def test_a_change_makes_stale_what_depends_on_it(change, stale):
    assert stale_assets(replace(NOW, **change), SEEN, ASSETS) == stale


def test_a_failed_asset_is_stale():
    assert stale_assets(NOW, SEEN, ASSETS[:3]) == (CROPPED,)


def test_a_busy_file_is_waited_for_unless_it_may_hold_finished_episodes():
    busy = replace(NOW, recordings="more files", is_busy=True)
    assert stale_assets(busy, replace(SEEN, shared_files=False), ASSETS) is None
    assert stale_assets(busy, SEEN, ASSETS) == ASSETS


def test_a_waiting_episode_is_taken_when_all_is_quiet():
    waiting = replace(SEEN, waiting=True)
    assert [stale_assets(replace(NOW, is_busy=busy), waiting, ASSETS) for busy in (True, False)] == [(), ASSETS]
