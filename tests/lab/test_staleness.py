"""Which assets need building, as a function of the settings, the listing and the manifests."""

from dataclasses import replace

import pytest

from robodata_pipelines.lab.outputs import OutputState
from robodata_pipelines.lab.staleness import (
    ASSETS,
    CROPPED,
    LEROBOT,
    STATS,
    DatasetState,
    ListingSummary,
    fingerprints_of,
)
from robodata_pipelines.manifest.root import BuildInputs
from robodata_pipelines.remarks import INTERRUPTED, set_aside
from robodata_pipelines.settings.options import DatasetSettings

SETTINGS = DatasetSettings(fps=30)
FILES, MORE = ListingSummary(signature="files", quiet="files"), ListingSummary(signature="more", quiet="more")
BASIS = BuildInputs("files", fingerprints_of(LEROBOT, SETTINGS), quiet="files")
CROP = OutputState("c1", {"crop": BuildInputs("v1", {})})


def built(version="v1", **basis):
    return OutputState(version, {"convert": replace(BASIS, **basis), "stats": BuildInputs("v1", {})}, has_pictures=True)


def staleness(**changes):
    return replace(
        DatasetState(settings=SETTINGS, recordings=FILES, converted=built(), cropped=CROP), **changes
    ).staleness()


@pytest.mark.parametrize(
    ("change", "stale", "reason"),
    [
        ({}, (), ""),
        ({"settings": DatasetSettings(fps=30, every_nth=1, keep_versions=9)}, (), ""),
        ({"recordings": MORE}, ASSETS, "recordings have changed"),
        ({"settings": DatasetSettings(fps=15, task="Go.")}, ASSETS, "settings have changed: fps, task."),
        ({"settings": DatasetSettings(fps=30, stats={"quantiles": "lerobot"})}, (STATS, CROPPED), "changed: stats."),
        ({"settings": DatasetSettings(fps=30, crop={"resize_size": (64, 64)})}, (CROPPED,), "changed: crop."),
        ({"settings": DatasetSettings(fps=30, crop=False), "cropped": OutputState()}, (), ""),
        ({"converted": built("v2")}, (STATS, CROPPED), "dataset has changed"),
        ({"converted": built("")}, ASSETS, "not built"),
        ({"converted": OutputState("v1")}, ASSETS, "no record that it was built"),
        ({"converted": replace(built(), is_damaged=True)}, ASSETS, "lost"),
        ({"converted": replace(built(), has_pictures=False), "cropped": OutputState()}, (), ""),
        ({"cropped": OutputState()}, (CROPPED,), "not built"),
        ({"lacked_chunks": True}, ASSETS, "chunks"),
        ({"converted": built(set_aside=(set_aside("unreadable", "a.h5", "bad"),))}, (), ""),
        ({"converted": built(set_aside=(set_aside(INTERRUPTED, "a.h5", "crashed"),))}, ASSETS, "worker was lost"),
        ({"recordings": None}, (), ""),
        ({"recordings": None, "settings": DatasetSettings(crop={"resize_size": (8, 8)})}, (), ""),
        ({"recordings": None, "converted": replace(built(), is_damaged=True)}, ASSETS, "lost"),
        ({"recordings": replace(MORE, is_empty=True)}, ASSETS, "recordings have changed"),
        ({"recordings": replace(MORE, is_empty=True), "converted": OutputState()}, (), ""),
        (
            {"recordings": replace(MORE, is_empty=True, has_other_files=True), "converted": OutputState()},
            ASSETS,
            "None of",
        ),
    ],
)
def test_a_change_makes_stale_what_depends_on_it(change, stale, reason):
    found = staleness(**change).stale
    assert tuple(found) == stale
    assert reason in next(iter(found.values()), "")


def test_a_busy_file_is_waited_for_unless_it_may_hold_finished_episodes():
    busy = ListingSummary(signature="more", quiet="files", is_busy=True)
    assert (staleness(recordings=busy).stale, staleness(recordings=busy).is_waiting) == ({}, True)
    assert tuple(staleness(recordings=busy, cropped=OutputState()).stale) == (CROPPED,)
    assert tuple(staleness(recordings=busy, converted=built(may_grow=True)).stale) == ASSETS


@pytest.mark.parametrize("version", ["", "v1"])
def test_a_waiting_episode_is_taken_when_all_is_quiet_unless_its_file_is_held_open(version):
    waiting = built(version, waiting=("a.h5",), is_settling=True)
    assert not staleness(recordings=replace(FILES, is_busy=True), converted=waiting).stale
    assert tuple(staleness(converted=waiting).stale) == ASSETS
    assert not staleness(converted=built(version, waiting=("a.h5",))).stale


def test_the_order_of_globs_counts():
    globs = {"t*": {"flip": "vertical"}, "*p": {"flip": "both"}}
    before, now = (DatasetSettings(cameras=cameras) for cameras in (globs, dict(reversed(globs.items()))))
    assert (
        "changed: cameras"
        in staleness(settings=now, converted=built(settings=fingerprints_of(LEROBOT, before))).stale[LEROBOT]
    )
