"""The sides, decisions and options that format 2 stored stand, though identities now come from the recordings."""

import json
import os
import shutil

import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from tests.review.test_decisions import decide, pending
from tests.support.reading import Output
from tests.support.servers import PROJECT
from tests.support.timed import takes, takes_in

SIDES = [[1, 5], [2, 3, 4]]
RATES = pytest.mark.parametrize("fps", [30, 15])


@pytest.fixture
def old(tmp_path):
    lab = shutil.copytree(PROJECT / "tests/stored/format-2-bags", tmp_path / "lab")
    takes(lab / "raw", range(6))
    return lab


def convert(lab, name="arm", **options):
    robodata.convert(lab / "raw", lab / name, workers=0, **options)
    return takes_in(lab / name)


def sides(lab, source, name, settings=None):
    robodata.merge([lab / source], lab / name, settings, holdout=0.5, workers=0)
    return [sorted(takes_in(lab / f"{name}{ending}")) for ending in ("", "_val")]


@RATES
def test_sides_stand_through_the_upgrade_and_any_later_rate(old, fps):
    assert sides(old, "raw", "fresh", {"fps": 30}) != SIDES
    for rate in (fps, 10):
        assert convert(old, fps=rate) == [1, 2, 3, 4, 5]
        assert sides(old, "arm", "merged") == sides(old, "raw", "direct", {"fps": rate}) == SIDES
        assert sides(old, "arm", f"new_{rate}") == SIDES
    shutil.rmtree(old / "arm")
    convert(old, fps=20)
    assert sides(old, "arm", "merged") == SIDES


@RATES
def test_a_decision_stands_in_any_destination_until_its_take_is_recorded_again(old, tmp_path, fps):
    for name in ("arm", "new"):
        assert (convert(old, name, fps=fps), pending(old / name)) == ([1, 2, 3, 4, 5], [])
    decide(old / "new", "take_1.mcap", decision="drop")
    decide(old / "arm", "take_2.mcap", decision="drop")
    for name in ("arm", "new"):
        assert (convert(old, name), pending(old / name)) == ([3, 4, 5], [])
    shutil.copy(takes(tmp_path / "again", [7]) / "take_7.mcap", old / "raw/take_0.mcap")
    assert convert(old) == convert(old, "new") == [3, 4, 5, 7]


def test_a_take_that_was_recorded_again_before_the_upgrade_is_not_dropped(old, tmp_path):
    shutil.copy(takes(tmp_path / "again", [7]) / "take_7.mcap", old / "raw/take_0.mcap")
    assert convert(old) == convert(old, force=True) == [1, 2, 3, 4, 5, 7]


def test_the_settings_of_the_last_build_are_remembered(old):
    (old / "raw/take_1.mcap").unlink()
    assert (convert(old), set(Output(old / "arm").tasks)) == ([1, 2, 3, 4, 5], {"Pick."})


def test_the_share_has_to_be_given_once_more(old):
    with pytest.raises(RobodataError, match="Give the same `holdout`"):
        robodata.merge([old / "raw"], old / "direct", workers=0)
    assert robodata.merge([old / "merged*"], old / "all", workers=0).episodes == len(SIDES[0])


@pytest.mark.parametrize(("is_older", "task"), [(True, "Pick."), (False, "Place.")])
def test_a_flag_that_outranked_a_file_still_does_unless_that_is_newer(old, is_older, task):
    (file := old / "raw/dataset.yaml").write_text("task: Place.")
    built = json.loads((old / "arm/meta/robodata.json").read_text())["time"]
    os.utime(file, (built + (-60 if is_older else 60),) * 2)
    for _ in range(2):
        convert(old)
        assert set(Output(old / "arm").tasks) == {task}


def test_a_glob_skips_what_is_made_from_an_older_held_out_side(old):
    robodata.convert(old / "merged_val", old / "merged_copy", workers=0)
    assert robodata.merge([old / "merged*"], old / "all", workers=0).episodes == len(SIDES[0])
