"""`relative_to`, from the recordings to the robot."""

import json

import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

import robodata_pipelines as robodata
from robodata_pipelines import Preprocessor, RobodataError
from tests.support.arms import motion
from tests.support.reading import convert, crop, merge
from tests.support.recordings import paint, write_hdf5

STATE, NAMES = "observation.state", ["x", "y", "z", "qx", "qy", "qz", "qw", "gripper"]
BOTH = pytest.mark.parametrize("to", ["state", "previous"])


def poses(times, seed):
    path = motion(times, 7, seed)
    return np.c_[path[:, :3], Rotation.from_rotvec(2 * path[:, 3:6]).as_quat(), path[:, 6]]


def record(raw, seed=0, length=30):
    """The state lags, and starts with a value that the action lacks. Both rest at the end."""
    times = np.minimum(np.arange(length), length - 5) / 30
    actions, states = poses(times, seed), np.c_[times, poses(times - 0.1, seed)]
    write_hdf5(raw / f"{seed}.h5", {"action": actions, "qpos": states, "top": paint(range(length))})
    return actions, states


def settings(to=None, names=NAMES, **action):
    relative = {"relative_to": to, "absolute": ["gripper"]} if to else {}
    return {"features": {"action": {"names": names} | relative | action, STATE: {"names": ["lift", *names]}}}


def differences(to, actions, states):
    starts = states[:, 1:] if to == "state" else np.r_[actions[:1], actions[:-1]]
    turns = Rotation.from_quat(actions[:, 3:7]) * Rotation.from_quat(starts[:, 3:7]).inv()
    return np.c_[actions[:, :3] - starts[:, :3], turns.as_quat(canonical=True), actions[:, 7]]


def restored(prepare, to, rows, actions, states):
    seen = [{"qpos": state} for state in states] if to == "state" else {"action": actions[0]}
    one = prepare.restore_action(rows[5], seen[5] if to == "state" else {"action": actions[4]})["action"]
    assert one == pytest.approx(actions[5])
    return prepare.restore_action(rows, seen)["action"]


@BOTH
def test_the_difference_is_of_the_outputs_rows(raw, out, to, encodings):
    actions, states = record(raw)
    (raw / "review.yaml").write_text(yaml.safe_dump([{"source": "0.h5", "ranges": [[0.1, 0.4], [0.5, 1]]}]))
    convert(raw, out, settings() | {"resample": 20})
    encodings.clear()
    output = convert(raw, out, settings(to) | {"resample": 20})
    pieces = [np.arange(*frames) * 3 // 2 for frames in ((2, 8), (10, 20))]
    wanted = np.concatenate([differences(to, actions[steps], states[steps]) for steps in pieces])
    assert output["action"] == pytest.approx(wanted)
    assert (output.stats["action"]["mean"], encodings) == (pytest.approx(wanted.mean(axis=0)), [])
    assert robodata.verify(out, raw, workers=0).warnings == []
    assert convert(raw, out, settings(to) | {"resample": 20}).result.status == "skipped"


@BOTH
def test_it_is_undone_through_a_crop_a_merge_and_an_export(raw, out, to):
    actions, states = record(raw)
    built = convert(raw, out, settings(to))
    merged = merge(
        [crop(out, resize_size=(16, 16)).root], out.with_name("merged"), {"features": {"action": {"scale": 1}}}
    )
    result = robodata.export(merged.root, exported := out.with_name("exported"), workers=0)
    for root in (out, merged.root, exported):
        assert restored(Preprocessor(root), to, built["action"], actions, states) == pytest.approx(actions)
    groups = json.loads((exported / "meta/modality.json").read_text())["action"]
    assert {name: group.get("absolute", True) for name, group in groups.items()} == {"arm": False, "gripper": True}
    assert any("DeltaActions" in text for text in result.warnings)
    assert Preprocessor(exported).check({"qpos": states[3], "top": paint([3])[0]}) == []


@BOTH
def test_a_filled_and_reordered_member_gets_its_own_joints_back(tmp_path, out, to):
    members, recorded = [], {}
    for seed, names in enumerate((["waist", "elbow", "gripper"], ["gripper", "wrist", "elbow", "waist"])):
        times, folder = np.arange(30) / 30, tmp_path / f"arm{seed}"
        actions, states = motion(times, len(names), seed), motion(times - 0.1 ** (1 + 2 * seed), len(names), seed)
        write_hdf5(folder / "a.h5", {"action": actions, "qpos": states})
        given = {"features": {name: {"names": names} for name in ("action", STATE)}}
        given["features"]["action"] |= {"relative_to": to, "absolute": ["gripper"]} if seed else {}
        members.append(convert(folder, tmp_path / f"built{seed}", given).root)
        recorded[f"built{seed}"] = actions, states
    with pytest.raises(RobodataError, match=f"absolute in built0; `relative_to: {to}` in built1"):
        merge(members, out, {"fill": True})
    output = merge(members, out, {"fill": True, "features": {"action": {"relative_to": to, "absolute": ["gripper"]}}})
    parts = {"waist": "added", "elbow": "added", "gripper": "absolute", "wrist": "added"}
    assert output.features["action"]["relative_values"] == parts
    for rows, (member, (actions, states)) in zip(np.split(output["action"], 2), recorded.items(), strict=True):
        assert restored(Preprocessor(out, member), to, rows, actions, states) == pytest.approx(actions)
    assert robodata.verify(out, members, workers=0).warnings == []


@BOTH
@pytest.mark.parametrize(("method", "rate"), [("previous", 50), ("nearest", 12), ("linear", 50)])
def test_resampling_a_relative_dataset_equals_making_the_resampled_one_relative(raw, out, to, method, rate):
    record(raw)
    given = {"resample": rate, "align": {"method": method}, "drop": ["top"]}
    late = convert(convert(raw, out, settings(to)).root, out.with_name("late"), given)
    early = convert(raw, out.with_name("early"), settings(to) | given)
    assert late["action"] == pytest.approx(early["action"], abs=1e-3 if method == "linear" else 1e-9)
    assert late.features["action"] == early.features["action"]


@BOTH
def test_euler_angles_from_the_next_state(raw, out, to):
    states = motion(np.arange(20) / 5, 6)
    write_hdf5(raw / "a.h5", {"qpos": states})
    state = {"names": [f"pose_{place}" for place in range(6)]}
    given = {"action_from_next_state": True, "features": {"action": {"relative_to": to}, STATE: state}}
    with pytest.raises(RobodataError, match="seems to hold a rotation"):
        convert(raw, out, given)
    (state if to == "state" else given["features"]["action"])["rotation"] = {"from": "euler_ZYX", "at": 3}
    rows, turns = convert(raw, out, given)["action"], Rotation.from_euler("ZYX", states[:, 3:])
    assert rows[1:, 3:] == pytest.approx((turns[2:] * turns[1:-1].inv()).as_euler("ZYX"))
    assert Preprocessor(out).restore_action(rows[4], {"qpos": states[4]})["qpos"] == pytest.approx(states[5])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"features": {"action": {"relative_to": "state"}}}, "no names in action, observation.state"),
        (settings("state") | {"drop": ["qpos"], "features": {"action": {"relative_to": "state"}}}, "as a vector"),
        ({"features": settings("state")["features"] | {STATE: {"names": [*"abcdef", "x", "y", "z"]}}}, "for qx, qy"),
        (settings("state", absolute=["claw"]), "`absolute` names 'claw'"),
        (settings("state", absolute=["qw"]), "Only a part of the action's rotation"),
        (settings("state", list("abcdefgh"), absolute=[], scale=57.3), "in degrees"),
        (settings("state") | {"stats": {"relative_actions": 4}}, "a difference already"),
        (settings("previous", ["dx", "dy", "dz", *NAMES[3:]]), "change already"),
        ({"features": {STATE: {"relative_to": "previous"}}}, "is for the feature `action`"),
    ],
)
def test_what_cannot_be_right_is_refused(raw, given, message):
    record(raw)
    with pytest.raises(RobodataError, match=message):
        convert(raw, settings=given)


def test_a_relative_dataset_is_never_taken_for_an_absolute_one(raw, out):
    _, states = record(raw)
    rows, other = convert(raw, out, settings("state"))["action"], out.with_name("other")
    for action in (
        {"relative_to": "previous"},
        {"offset": 1},
        {"rotation": {"from": "quat_xyzw", "to": "rot6d", "at": 3}},
    ):
        with pytest.raises(RobodataError, match="relative already"):
            convert(out, other, {"features": {"action": action}})
    with pytest.raises(RobodataError, match="a difference already"):
        robodata.stats(out, relative_actions=4, workers=0)
    for action, observation in ((rows[0], None), (rows[:3], {"qpos": states[0]})):
        with pytest.raises(RobodataError, match="state of its own step"):
            Preprocessor(out).restore_action(action, observation)
    with pytest.raises(RobodataError, match="NaN"):
        Preprocessor(out).restore_action(rows[0], {"qpos": states[0] * np.nan})
    record(raw / "tuesday", 1)
    (raw / "tuesday/dataset.yaml").write_text("features: {action: {relative_to: previous}}")
    (raw / "dataset.yaml").write_text(yaml.safe_dump(settings()))
    with pytest.raises(RobodataError, match="for the whole dataset"):
        convert(raw, other)


def test_archived_episodes_do_not_stay_absolute_among_relative_ones(raw, out):
    record(raw), record(raw, 1)
    kept = out.with_name("kept")
    convert(convert(raw, out, settings()).root, kept, {"keep_missing": True})
    (raw / "0.h5").unlink()
    convert(raw, out, settings("state"))
    with pytest.raises(RobodataError, match="only copy"):
        convert(out, kept, {"keep_missing": True})


def test_an_arm_at_rest_is_no_finding_and_lerobot_loads_it(raw, out, lerobot):
    joints = motion(np.minimum(np.arange(40), 30) / 30)
    write_hdf5(raw / "a.h5", {"action": joints, "qpos": joints * 0.9})
    output = convert(raw, out, {"features": {"action": {"relative_to": "previous"}}})
    assert not output.result.findings
    assert lerobot.read(out, [1])["action"] == pytest.approx(joints[1:2] - joints[0], abs=1e-6)
