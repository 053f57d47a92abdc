"""What format 2 stored wrongly is corrected and named, and its datasets keep their features."""

import json
import os
import shutil

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines.storage.location import Entry
from tests.support.arms import CHAIN, motion, ticks
from tests.support.misread import record, record_deltas
from tests.support.reading import Output, content, convert
from tests.support.servers import PROJECT

DELTAS = {"task": "Go.", "every_nth": 2, "keep_missing": True, "rename": {"action_delta": "action"}}


@pytest.fixture
def lab(tmp_path, monkeypatch):
    lab = shutil.copytree(PROJECT / "tests/stored/format-2-misread", tmp_path / "lab")
    raw, stored, own = record(lab / "raw"), json.loads((lab / "signatures.json").read_text()), Entry.signature.fget
    by_stamp = {}
    for number, (path, signature) in enumerate(stored.items()):
        os.utime(raw / path, ns=(0, stamp := 10**18 + number * 10**9))
        by_stamp[str(stamp)] = signature
    # No program can set a file's ctime.
    monkeypatch.setattr(Entry, "signature", property(lambda entry: by_stamp.get(entry.stamp) or own(entry)))
    return lab


def upgraded(lab, name):
    """The dataset, and its changes. It has its old features, and a second build finds nothing to do."""
    features = Output(lab / name).features
    output = convert(lab / "raw" / name, lab / name)
    assert (output.features, convert(lab / "raw" / name, lab / name).result.status) == (features, "skipped")
    return output, [(change.change, change.source, "wrong" in change.reason) for change in output.result.changes]


def test_a_lost_reward_comes_back(lab, encodings):
    output, changes = upgraded(lab, "rewards")
    assert (changes, encodings) == ([("replace", "0.h5", True)], [])
    assert np.flatnonzero(output["next.reward"]).tolist() == [9, 19]
    assert "0.h5: An earlier build stored it wrongly" in output.remarks
    assert "'observation.camera_time' would be 'extra.camera_time'" in output.remarks


def test_rows_whose_clocks_were_apart_are_paired_anew(lab):
    output, changes = upgraded(lab, "clocks")
    assert (changes, np.allclose(output["action"], output["observation.state"])) == ([("replace", "1.h5", True)], True)


def test_an_episode_whose_camera_died_goes(lab):
    output, changes = upgraded(lab, "camera")
    assert (changes, output.lengths, "To get it back" in output.remarks) == ([("remove", "1.h5", True)], [59], True)


@pytest.mark.parametrize(("name", "width"), [("order", 4), ("arms", 10)])
def test_joints_stay_as_they_are_published_until_force(lab, name, width):
    before = content(lab / name)
    output, changes = upgraded(lab, name)
    assert (changes, content(lab / name), "With `force`" in output.remarks) == ([], before, True)
    forced = convert(lab / "raw" / name, lab / name, force=True)
    assert forced.features["action"]["names"] == forced.features["observation.state"]["names"]
    assert [name.rpartition("_")[2] for name in forced.features["action"]["names"]] == [*CHAIN, *CHAIN][:width]


def test_the_approach_comes_back_and_no_side_moves(lab):
    output, changes = upgraded(lab, "gripper")
    assert (changes, output.lengths) == ([("replace", f"take_{number}.mcap", True) for number in range(4)], [60] * 4)
    assert np.array_equal(output["action"][0], [*motion(ticks(50, 1))[0], 0.08])
    merged = robodata.merge([lab / "raw/gripper"], lab / "merged", holdout=0.5, workers=0)
    assert {change.change for side in (merged, merged.holdout) for change in side.changes} == {"replace"}


def test_an_archived_episode_with_sampled_deltas_is_not_mixed_with_sums(raw, out):
    shutil.copytree(PROJECT / "tests/stored/format-2-deltas", out)
    record_deltas(raw, 1)
    with pytest.raises(robodata.RobodataError, match=r"only copy of 0\.h5.*sampled its 'action'.*delta: false"):
        convert(raw, out)
    unsummed = DELTAS | {"features": {"action": {"delta": False}}}
    as_before = convert(raw, shutil.copytree(out, out.with_name("copy")), unsummed)
    assert as_before["action"][:, 0].tolist() == [1, 1, 1, 2, 2, 2]
    record_deltas(raw, 0)
    assert convert(raw, out)["action"][:, 0].tolist() == [2, 2, 2, 4, 4, 4]
    (raw / "0.h5").unlink()
    assert convert(raw, out)["action"][:, 0].tolist() == [2, 2, 2, 4, 4, 4]
