"""`resample` on every kind of input, and actions that are each step's change. test_row_map.py has random cases."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from scipy.spatial.transform import Rotation, Slerp

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from tests.support import folders, rlds
from tests.support.arms import motion, ticks
from tests.support.reading import Output, convert, foretold, merge
from tests.support.recordings import TOP, add_aloha, aloha, buffer, ids, paint, write_hdf5
from tests.support.timed import Bag, Rig
from tests.support.v2 import write_v2

STATE, EPISODES = "observation.state", [(0, 7), (1, 11)]
POSE = {"delta": True, "absolute": [-1], "rotation": {"from": "euler_xyz", "at": 3}}


def steps_at(rate, length, recorded=30):
    return np.arange(-(-length * rate // recorded)) * recorded // rate


def record(kind, raw):
    if kind == "zarr":
        buffer(raw / "a.zarr", EPISODES)
    elif kind == "rlds":
        rlds.write_rlds(raw, train=[[rlds.episode(*episode) for episode in EPISODES]])
    elif kind == "v2.1":
        write_v2(raw, dict(enumerate(EPISODES)))
    elif kind == "v3.0":
        return convert(aloha(raw, (7, 11)), raw.with_name("built"), {"cameras": {"wrist": {"storage": "image"}}}).root
    for episode in EPISODES if kind in ("pictures", "videos") else ():
        folder = raw / f"episode_{episode[0]}"
        folders.put(folder / "steps.npz", {"action": folders.actions(*episode), "state": folders.states(*episode)})
        folders.jpegs(folder / "top", *episode) if kind == "pictures" else folders.video(folder / "top.mp4", *episode)
    return raw


@pytest.mark.parametrize(
    ("kind", "rate"), [("zarr", 12), ("rlds", 50), ("pictures", 12), ("videos", 50), ("v2.1", 12), ("v3.0", 50)]
)
def test_each_row_and_picture_is_the_latest_that_was_recorded(raw, out, kind, rate):
    output = convert(source := record(kind, raw), out, {"resample": rate})
    wanted = np.concatenate([ids(*episode)[steps_at(rate, episode[1])] for episode in EPISODES])
    assert (output.info["fps"], output["action"][:, 0].tolist()) == (rate, wanted.tolist())
    for camera in (name for name in output.features if "images" in name):
        assert output.numbers(camera) == (wanted + 500 * ("wrist" in camera)).tolist()
    assert output["timestamp"] == pytest.approx(output["frame_index"] / rate)
    assert robodata.verify(out, source, workers=0).warnings == []


@pytest.mark.parametrize("rate", [12, 70])
def test_a_bag_is_paired_at_the_new_rate(raw, out, rate):
    Bag("mcap").add_rig(rig := Rig.of(seconds=1)).write(raw)
    assert rig.check(convert(raw, out, {"resample": rate}, fps=None), fps=rate)
    assert robodata.verify(out, raw, workers=0).warnings == []


@pytest.mark.parametrize("rate", [20, 70])
@pytest.mark.parametrize("is_dataset", [False, True])
def test_interpolation(raw, out, rate, is_dataset):
    joints, turns = motion(ticks(30, 1)), Rotation.from_rotvec(motion(ticks(30, 1), 3) * 3)
    arrays = {"action": joints, "qpos": joints, "obs/quat": turns.as_quat(), "top": paint(range(30))}
    write_hdf5(raw / "a.h5", arrays | {"reward": np.ones(30)})
    source = convert(raw, out.with_name("source")).root if is_dataset else raw
    method = {"*": "linear", "action": "nearest", TOP if is_dataset else "top": "nearest"}
    output = convert(source, out, {"resample": rate, "align": {"method": method}})
    places = np.minimum(np.arange(rate) * 30 / rate, 29)
    nearest = np.ceil(places - 0.5).astype(int)
    assert output[STATE] == pytest.approx(np.array([np.interp(places, range(30), joint) for joint in joints.T]).T)
    assert Rotation.from_quat(output["observation.quat"]).approx_equal(Slerp(range(30), turns)(places), 1e-6).all()
    assert (output.numbers(), output["action"].tolist()) == (nearest.tolist(), joints[nearest].tolist())
    assert output["next.reward"].sum() == 30
    assert robodata.verify(out, source, workers=0).warnings == []


@pytest.mark.parametrize("rate", [4, 25])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_reviews_times_keep_their_meaning(raw, out, rate, is_late):
    add_aloha(raw, 0, 40, reward=np.ones(40))
    labels = {"ranges": [[0.5, 2], [3, 4]], "subtasks": [{"at": 0, "text": "reach"}, {"at": 1.5, "text": "place"}]}
    entry = {"source": "episode_0.hdf5", "marks": {"slip": [[1, 1.5]]}} | labels
    (raw / "review.yaml").write_text(yaml.safe_dump([entry]))
    source = convert(raw, out.with_name("source"), fps=10).root if is_late else raw
    output = convert(source, out, {"resample": rate, "subtasks_as": ["task"]}, fps=10)
    grids = [np.arange(start * rate, stop * rate) for start, stop in labels["ranges"]]
    frames = np.concatenate(grids) if is_late else np.r_[np.arange(np.ceil(rate / 2), 2 * rate), grids[1]]
    assert output.numbers() == output["action"][:, 0].tolist() == (frames * 10 // rate).tolist()
    assert output.tasks == ["reach" if frame < 1.5 * rate else "place" for frame in frames]
    assert output["extra.slip"].tolist() == [rate <= frame < 1.5 * rate for frame in frames]
    assert output["next.reward"].sum() == 40


def test_recordings_at_several_rates_through_an_append_archiving_and_an_export(raw, out, encodings):
    settings, rates, wanted = {"resample": 20, "keep_missing": True}, (50, 15, 20), []
    for number, rate in enumerate(rates):
        shutil.rmtree(raw)
        write_hdf5(add_aloha(raw, number, 9), {}, {"/": {"fps": rate}}, "a")
        encodings.clear()
        assert (foretold(robodata.convert, raw, out, settings).converted, len(encodings)) == (1, 2)
        wanted += ids(number, 9)[steps_at(20, 9, rate)].tolist()
        assert Output(out).numbers() == Output(out)["action"][:, 0].tolist() == wanted
    with pytest.raises(RobodataError, match="only copy"):
        convert(raw, out, settings | {"resample": 10}, fps=None)
    robodata.export(out, exported := out.with_name("exported"), {"resample": 40}, workers=0)
    tables = [pq.read_table(file)["action"].to_pylist() for file in sorted(exported.glob("data/*/*"))]
    assert [row[0] for rows in tables for row in rows] == np.repeat(wanted, 2).tolist()
    assert robodata.verify(exported, out, workers=0).warnings == []


def moves(length=60):
    """A pose, and the changes that lead from each row of it to the next, with an absolute gripper."""
    poses = motion(np.arange(length + 1) / 6, 6)
    turns, gripper = Rotation.from_euler("xyz", poses[:, 3:]), np.arange(length) // 7 % 2
    changes = np.c_[np.diff(poses[:, :3], axis=0), (turns[1:] * turns[:-1].inv()).as_euler("xyz"), gripper]
    return np.c_[poses[:-1], gripper], changes


def leads_to_the_next_state(output, every=1):
    states, actions = output[STATE][::every], output["action"]
    turns = Rotation.from_euler("xyz", states[:, 3:6])
    for row in range(len(states) - 1):
        own, reached = actions[row * every : (row + 1) * every], turns[row]
        for turn in Rotation.from_euler("xyz", own[:, 3:6]):
            reached = turn * reached
        assert states[row, :3] + own[:, :3].sum(axis=0) == pytest.approx(states[row + 1, :3], abs=1e-5)
        assert reached.approx_equal(turns[row + 1], 1e-5)
    return np.array_equal(actions[:, 6], output[STATE][:, 6])


@pytest.mark.parametrize(
    ("known", "settings"),
    [
        ("setting", {"resample": 90}),
        ("names", {"every_nth": 4}),
        ("convention", {"resample": 18}),
        ("clock", {"resample": 18}),
        ("clock", {"resample": 90}),
    ],
)
def test_changes_are_added_up(raw, out, settings, known):
    states, changes = moves()
    arrays, source = {"action": changes, "qpos": states}, raw
    if known == "convention":
        steps = {"action": np.float32(changes), "observation/state": np.float32(states)}
        rlds.write_rlds(raw, "bridge_dataset", train=[[rlds.episode(0, 60, **steps)]])
    elif known == "names":
        write_hdf5(raw / "a.h5", arrays)
        names = ["dx", "dy", "dz", "droll", "dpitch", "dyaw", "gripper"]
        source = convert(raw, out.with_name("source"), {"features": {"action": {"names": names}}}).root
    else:
        write_hdf5(raw / "a.h5", arrays | {"timestamps": ticks(30, 2) if known == "clock" else None})
        settings = settings | {"features": {"action": POSE}} | ({"align": True} if known == "clock" else {})
    output = convert(source, out, settings)
    assert leads_to_the_next_state(output, 3 if settings.get("resample") == 90 else 1)
    assert output["action"][:, :3].sum(axis=0) == pytest.approx(changes[:, :3].sum(axis=0), abs=1e-5)
    assert robodata.verify(out, source, workers=0).warnings == []


def test_an_action_that_looks_like_a_change_is_refused_until_a_setting_decides(raw, out):
    states, changes = moves()
    write_hdf5(raw / "a.h5", {"action": changes, "qpos": states})
    built = convert(raw, out.with_name("built")).root
    for settings in ({"every_nth": 2}, {"resample": 45}):
        with pytest.raises(RobodataError, match=r"each step's change.*delta: true"):
            convert(raw, out, settings)
    with pytest.raises(RobodataError, match="each step's change"):
        merge([built], out, {"resample": 10})
    assert leads_to_the_next_state(merge([built], out, {"resample": 10, "features": {"action": POSE}}))
    sampled = convert(raw, out.with_name("sampled"), {"every_nth": 2, "features": {"action": {"delta": False}}})
    assert np.array_equal(sampled["action"], changes[::2])


def test_what_a_keys_name_says(raw):
    states, changes = moves()
    write_hdf5(raw / "a.h5", {"delta_pose": changes, "delta_twist": changes, "qpos": states})
    with pytest.raises(RobodataError, match="not which of its values are a rotation"):
        convert(raw, settings={"every_nth": 2, "rename": {"delta_pose": "action"}})
    output = convert(raw, settings={"every_nth": 2, "rename": {"delta_twist": "action"}})
    assert np.array_equal(output["action"], changes[::2])


def test_a_dataset_remembers_that_its_action_is_a_change(raw, out):
    write_hdf5(raw / "a.h5", {"action": moves()[1]})
    merged = merge([convert(raw, out, {"features": {"action": POSE}}).root], out.with_name("merged")).root
    with pytest.raises(RobodataError, match="its dataset says so"):
        convert(merged, out.with_name("slow"), {"resample": 10})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lerobot-rebot", "lerobot-v20-groot", "folders-bridge", "rlds-bridge"])
def test_public_samples(samples, out, name):
    def planned(source):
        fps = 5 if "bridge" in name else None
        return robodata.convert(source, out, {"resample": 2}, fps=fps, dry_run=True, workers=0).status

    if name == "rlds-bridge":
        assert planned(samples / name) == "planned"
        source = convert(samples / name, out.with_name("built"), {"drop": ["*image*"]}, fps=5).root
    if "bridge" in name:
        with pytest.raises(RobodataError, match="each step's change"):
            planned(source if name == "rlds-bridge" else samples / name)
    else:
        assert planned(samples / name) == "planned"
