"""A lab's merges, from the sensor and from `robodata build`."""

import json
import shutil

import pytest

from robodata_pipelines.orchestration.triggers import nightly_merges
from tests.support.lab import failure, shown
from tests.support.reading import command
from tests.support.recordings import add_aloha

pytestmark = pytest.mark.slow


def configure(lab, **entry):
    merges = {"all": {"from": ["pick_*", "./partner"], "fps": 30} | entry}
    lab.configure(defaults={"fps": 30, "crop": False}, merges=merges, max_failures=1)


def test_an_episode_reaches_the_merge_once_though_several_members_changed(lab):
    for number, place in enumerate((lab.raw / "pick_a", lab.raw / "pick_b", lab.folder / "partner")):
        add_aloha(place, number)
    configure(lab)
    assert sorted(lab.catch_up()) == ["pick_a", "pick_b"]
    assert shown(lab.catch_up()["all"], "merged_dataset")["episodes"] == 3
    for number, name in enumerate(("pick_a", "pick_b"), 3):
        add_aloha(lab.raw / name, number)
    lab.launch(lab.tick()["pick_a"])
    assert list(lab.catch_up()) == ["pick_b"]
    request = lab.tick()["all"]
    assert (request.job_name, request.tags["robodata/reason.merged_dataset"]) == (
        "build_merge",
        "Its members have changed.",
    )
    lab.launch(request)
    assert (lab.output("all", "merged").holds([(number, 6) for number in range(5)]), lab.wanted()) == (True, {})

    shutil.rmtree(lab.raw / "pick_a")
    add_aloha(lab.folder / "partner", 5)
    done = command("build", "all", "--json")
    assert [(report["name"], report["converted"]) for report in map(json.loads, done.stdout.splitlines())][-1] == (
        "all",
        1,
    )
    assert list(lab.catch_up()) == ["pick_a"]
    found = shown(lab.catch_up()["all"], "merged_dataset")
    assert (found["episodes"], found["episodes_encoded"], lab.wanted()) == (6, 0, {})

    configure(lab, holdout=0.5)
    found = shown(lab.catch_up()["all"], "merged_dataset")
    assert (found["episodes"] + found["held_out_episodes"], lab.wanted()) == (6, {})
    next((lab.folder / "data/merged/all_val").rglob("*.mp4")).unlink()
    assert lab.launch(*lab.nightly(nightly_merges)).success
    assert (len(lab.output("all_val", "merged").takes), lab.nightly(nightly_merges)) == (found["held_out_episodes"], [])

    configure(lab, cropped=True)
    assert ("pick_a has no crop" in failure(lab.catch_up()["all"]), lab.wanted()) == (True, {})


def test_an_export_follows_its_merge(lab):
    add_aloha(lab.folder / "partner", 9)
    add_aloha(lab.raw / "pick_a", 0)
    configure(lab, export="v2.1")
    for count in (2, 3):
        lab.catch_up()
        assert (shown(lab.catch_up()["all"], "exported_dataset")["episodes"], lab.wanted()) == (count, {})
        assert len(list((lab.folder / "data/exported/all/data").rglob("episode_*.parquet"))) == count
        add_aloha(lab.raw / "pick_a", count)
    assert command("build").returncode == 0
    assert len((lab.folder / "data/exported/all/meta/episodes.jsonl").read_text().splitlines()) == 4


def test_a_member_that_never_rests_does_not_hold_the_merge_back_for_good(lab):
    add_aloha(lab.folder / "partner", 9)
    configure(lab)
    for number in range(3):
        add_aloha(lab.raw / "pick_a", number)
        assert list(lab.catch_up()) == ["pick_a"]
    add_aloha(lab.raw / "pick_a", 3)
    assert sorted(lab.wanted()) == ["all", "pick_a"]


def test_an_edit_of_a_function_makes_its_dataset_stale(lab):
    add_aloha(lab.raw / "arm", 1)
    lab.configure(defaults={"fps": 30, "crop": False, "features": {"action": {"function": "lab_units:scaled"}}})
    for factor in (2, 3):
        (lab.folder / "lab_units.py").write_text(f"def scaled(rows):\n    return {factor} * rows\n")
        assert (command("build").returncode, lab.output("arm")["action"][0, 0]) == (0, factor * 1000)
