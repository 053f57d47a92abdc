"""`fill` lets the members of a merge differ."""

import json
import re
import shutil

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from tests.support.mixing import has_stats_of, record
from tests.support.reading import Output, convert, crop, foretold, merge
from tests.support.recordings import TOP, WRIST, aloha, buffer, ids, paint

JOINTS = ["n", "a", "b", "grip"]
FILL = {"fps": 30, "fill": True}


class Members:
    """`own` has a wrist camera, a force and the joint `a`. `other` has none of them, and a gripper."""

    def __init__(self, folder):
        self.paths, self.takes = [folder / "own", folder / "other"], {}
        for number in range(4):
            self.add(number)

    def add(self, number):
        if number % 2:
            self.takes[number] = record(self.paths[1], number, ["n", "grip", "b"], 24)
        else:
            more = {"wrist": paint(ids(number, 24) + 500), "force": np.float32(ids(number, 24) / 7 + 3)}
            self.takes[number] = record(self.paths[0], number, ["n", "a", "b"], 24, **more)

    def rows(self, numbers, key="action"):
        """In the merge's joints, with NaN for the one that each lacks."""
        padded = (np.insert(self.takes[number][key], 3, np.nan, axis=1) for number in numbers)
        return np.vstack([rows[:, [0, 3, 2, 1]] if n % 2 else rows for n, rows in zip(numbers, padded, strict=True)])

    def check(self, output):
        numbers = [number for number, _ in output.takes]
        actions, is_own = self.rows(numbers), np.repeat([number % 2 == 0 for number in numbers], 24)
        assert np.array_equal(output["action"], np.nan_to_num(actions))
        assert np.array_equal(output["mask.action"], ~np.isnan(actions))
        (force,) = (name for name in output.features if name.endswith("force") and not name.startswith("mask."))
        assert output[f"mask.{WRIST}"].tolist() == output[f"mask.{force}"].tolist() == is_own.tolist()
        assert output[WRIST][~is_own].max() <= 2
        assert not output[force][~is_own].any()
        assert np.array(output.numbers(WRIST))[is_own].tolist() == (actions[is_own, 0] + 500).tolist()
        own = [self.takes[number] for number in numbers if number % 2 == 0]
        assert has_stats_of(output.stats["action"], actions)
        assert has_stats_of(output.stats["observation.state"], self.rows(numbers, "state"))
        assert has_stats_of(output.stats[force], np.concatenate([take["force"] for take in own]))
        assert output.stats[force]["count"] == [is_own.sum()]
        assert np.allclose(output.stats[WRIST]["mean"], np.mean([take["wrist"] for take in own]) / 255, atol=0.02)
        assert np.min(output.stats[WRIST]["q10"]) > 0.05
        return True


@pytest.fixture
def members(tmp_path):
    return Members(tmp_path)


def test_filled_values_are_masked_and_left_out_of_statistics(members, out, tmp_path, small_shards):
    result = foretold(robodata.merge, members.paths, out, FILL)
    assert Output(out).features["action"]["names"] == Output(out).features["mask.action"]["names"] == JOINTS
    assert members.check(Output(out))
    assert (result.warnings, result.findings) == ([], [])
    assert "Stock trainers ignore" in " ".join(result.notices)
    members.add(5)
    members.add(6)
    result = foretold(robodata.merge, members.paths[::-1], out)
    assert (result.converted, result.moved) == (2, [])
    assert members.check(Output(out))
    assert robodata.merge(members.paths, out, workers=0).status == "skipped"
    assert robodata.verify(out, members.paths, workers=0).warnings == []
    robodata.stats(out, force=True, workers=0)
    assert members.check(Output(out))
    cropped = crop(out, crop_params=dict.fromkeys((TOP, WRIST), (0, 0, 32, 48)), resize_size=(16, 16))
    assert members.check(cropped)
    assert (cropped.result.warnings, cropped.result.findings) == ([], [])
    assert robodata.verify(cropped.root, out, workers=0).warnings == []


def test_an_export_pools_to_the_real_values(members, out, tmp_path):
    exported = tmp_path / "exported"
    for more in (5, 6):
        members.add(more)
        numbers = [number for number, _ in merge(members.paths, out, FILL).takes]
        assert robodata.export(out, exported, workers=0).findings == []
    assert has_stats_of(json.loads((exported / "meta/stats.json").read_text())["action"], members.rows(numbers))
    lines = (exported / "meta/episodes_stats.jsonl").read_text().splitlines()
    episodes = [json.loads(line)["stats"]["action"] for line in lines]
    low, high, mean, std = (np.array([each[key] for each in episodes]) for key in ("min", "max", "mean", "std"))
    pooled = {"min": low.min(0), "max": high.max(0), "mean": mean.mean(0)}
    pooled["std"] = np.sqrt((std**2).mean(0) + mean.var(0))
    assert has_stats_of(pooled, members.rows(numbers), list(pooled))
    assert robodata.verify(exported, out, workers=0).warnings == []


def test_relative_statistics_leave_filled_joints_out(members, out):
    output = merge(members.paths, out, FILL | {"stats": {"relative_actions": {"chunk_size": 1, "absolute": []}}})
    numbers = [number for number, _ in output.takes]
    assert has_stats_of(output.stats["action"], members.rows(numbers) - members.rows(numbers, "state"))


def test_the_robot_gets_the_merges_features_and_its_own_joints(members, out, tmp_path):
    output = merge(members.paths, out, FILL)
    frame = output["action"][:, 0].tolist().index(1002)
    for dataset in (out, convert(out, tmp_path / "copy", {"cameras": {"top": {"quality": 30}}}).root):
        prepare = robodata.Preprocessor(dataset, member="other")
        batch = prepare({key: rows[2] for key, rows in members.takes[1].items()})
        assert {*batch} == {name for name in output.features if name.startswith("observation.")}
        for name in batch.keys() - {TOP}:
            assert np.allclose(batch[name].ravel(), output[name][frame].ravel(), 0, 2 * (name == WRIST))
        assert prepare.restore_action([[1, 2, 3, 4]])["action"].tolist() == [[1, 4, 3]]
        assert robodata.Preprocessor(dataset, member="own").restore_action([1, 2, 3, 4])["action"].tolist() == [1, 2, 3]


def test_a_filled_merge_as_a_member_keeps_its_masks(members, out, tmp_path):
    merge(members.paths, first := tmp_path / "first", FILL)
    members.paths[1] = tmp_path / "third"
    members.add(7)
    assert members.check(merge([first, members.paths[1]], out, FILL))
    prepare = robodata.Preprocessor(out, member="first/other")
    assert prepare.check({key: rows[2] for key, rows in members.takes[1].items()}) == []


def test_an_archived_member_keeps_its_features(members, out):
    merge(members.paths, out, FILL | {"keep_missing": True})
    shutil.rmtree(members.paths[0])
    members.add(5)
    result = foretold(robodata.merge, members.paths[1:], out)
    assert (result.episodes, result.converted) == (5, 1)
    assert members.check(Output(out))
    assert robodata.verify(out, workers=0).warnings == []


def test_filling_changes_no_side_and_ends_no_review(members, out, tmp_path):
    alone = merge(members.paths[1:], tmp_path / "alone", holdout=0.5).result
    mixed = merge(members.paths, out, FILL, holdout=0.5).result
    assert [row for row in mixed.members if row.member == "other"] == alone.members
    assert mixed.findings == mixed.holdout.findings == []
    assert robodata.verify(mixed.holdout.path, members.paths, workers=0).warnings == []


def test_depth_lossless_pictures_arrays_and_flags(tmp_path, out):
    more = {"depth": np.full((6, 32, 48), 700, np.uint16), "wrist": paint(range(6)), "touch": np.ones(6, bool)}
    record(tmp_path / "rich", 0, JOINTS, cloud=np.ones((6, 5, 3), np.float32), **more)
    record(tmp_path / "poor", 1, JOINTS)
    paths = [tmp_path / "rich", tmp_path / "poor"]
    output = merge(paths, out, FILL | {"cameras": {"wrist": {"storage": "image"}}})
    filled = [name.removeprefix("mask.") for name in output.features if name.startswith("mask.")]
    assert len(filled) == 4
    for name in filled:
        assert (output[name][:6].any(), output[name][6:].any()) == (True, False)
        assert np.min(output.stats[name]["min"]) > 0
    assert robodata.verify(out, paths, workers=0).warnings == []


def test_a_filled_flag_is_no_failure(tmp_path, out):
    for number, attributes in enumerate([{"success": True}, {"success": False}, {}]):
        record(tmp_path / f"day{number // 2}", number, JOINTS, attributes=attributes)
    merge([tmp_path / "day0", tmp_path / "day1"], out, FILL)
    copy = convert(out, tmp_path / "copy", {"only_successful": True})
    (reason,) = (each.reason for each in copy.result.rejected)
    assert (copy.takes, "does not say whether it succeeded" in reason) == ([(0, 0)], True)


def test_a_scaled_relative_action_comes_back_in_the_robots_own_joints(members, out):
    scaled = {"path": members.paths[1], "features": {key: {"scale": 4} for key in ("action", "observation.state")}}
    output = merge([members.paths[0], scaled], out, FILL | {"features": {"action": {"relative_to": "state"}}})
    take, stored = members.takes[1], output["action"][output["observation.state"][:, 0] == 4 * 1002][0]
    assert np.allclose(stored, 4 * np.nan_to_num(members.rows([1]) - members.rows([1], "state"))[2], atol=1e-5)
    restored = robodata.Preprocessor(out, member="other").restore_action(stored, {"state": take["state"][2]})
    assert np.allclose(restored["action"], take["action"][2])


def test_refusals(members, out, tmp_path):
    with pytest.raises(RobodataError, match=rf"`fill: \[{WRIST}\]`, or `drop") as error:
        merge(members.paths, out)
    assert "`fill: [action]` unites the joints by name" in str(error.value)
    with pytest.raises(RobodataError, match="force") as error:
        merge(members.paths, out, {"fill": ["wrist", "action", "observation.state"]})
    assert WRIST not in str(error.value)
    with pytest.raises(RobodataError, match="`fill` names 'wirst'"):
        merge(members.paths, out, {"fill": ["*", "wirst"]})
    buffer(tmp_path / "unnamed/a.zarr", [(9, 5)])
    with pytest.raises(RobodataError, match="gives them names in unnamed"):
        merge([*members.paths, tmp_path / "unnamed"], out, FILL)
    record(tmp_path / "spelled", 9, ["n", "Grip"])
    with pytest.raises(RobodataError, match="grip in other; Grip in spelled"):
        merge([*members.paths, tmp_path / "spelled"], out, FILL)
    assert not out.exists()


def test_a_feature_never_parts_from_its_mask(members, out, tmp_path):
    merge(members.paths, out, FILL)
    for settings in ({"rename": {WRIST: "hand"}}, {"features": {"action": {"from": "action[n,grip]"}}}):
        with pytest.raises(RobodataError, match="is filled in some episodes"):
            convert(out, tmp_path / "copy", settings)
    features = {name: {"from": f"{name}[n,grip]"} for name in ("action", "mask.action")}
    copy = convert(out, tmp_path / "copy", {"features": features, "drop": list(features)})
    assert has_stats_of(copy.stats["action"], members.rows([number for number, _ in copy.takes])[:, [0, 3]])


def test_fill_changes_nothing_where_members_agree(tmp_path, out):
    before = merge([aloha(tmp_path / "raw")], out).result
    assert merge([tmp_path / "raw"], out, FILL).result.version == before.version


def test_unlike_members_are_told_briefly_and_truly(tmp_path, out):
    own, other, pictures = tmp_path / "own", tmp_path / "other", paint(ids(0, 6))
    record(own, 0, ["n", "a"], front=pictures, side=pictures, wrist=pictures)
    record(other, 1, ["x", "y"], a_depth=np.ones((6, 32, 48), np.float32), hand=pictures)
    with pytest.raises(RobodataError) as refusal:
        merge([own, other], out)
    front, hand = "observation.images.front", "observation.images.hand"
    assert re.findall(r"rename: {(.*?): (.*?)}", str(refusal.value)) == [(front, hand), (hand, front)]
    assert "2 features are in own, but not in other." in str(refusal.value)
    notices = robodata.merge([own, other], out, FILL, dry_run=True, workers=0).notices
    assert [text for text in notices if "reordered" in text] == []
