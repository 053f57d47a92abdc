"""MCAP, rosbag2 and ROS 1 bags become episodes. Other libraries write them here."""

import numpy as np
import pytest
import yaml

import robodata_pipelines as robodata
from robodata_pipelines import Preprocessor, RobodataError, inspect, verify
from tests.support.lab import shown
from tests.support.reading import Output, convert, merge
from tests.support.recordings import TOP, age, paint
from tests.support.servers import DaskCluster
from tests.support.timed import JOINTS, Bag, Rig, jpeg

KINDS = ["mcap", "sqlite", "ros1"]


@pytest.mark.parametrize("kind", KINDS)
def test_jitter_a_late_start_a_dropout_a_step_back_and_joints_in_changing_order(raw, out, kind):
    rigs = [Rig.of(1), Rig.of(2, late=0.6), Rig.of(3), Rig.of(4)]
    rigs[2].camera = np.delete(rigs[2].camera, np.s_[20:35])
    bags = [Bag(kind).add_rig(rig, number) for number, rig in enumerate(rigs)]
    bags[3].messages[200:] = [(time - 300_000_000, *rest) for time, *rest in bags[3].messages[200:]]
    for number, bag in enumerate(bags):
        bag.write(raw, f"take_{number}")
    output = convert(raw)
    assert (rigs[0].check(output), rigs[1].check(output, 1)) == (True, True)
    assert output.features["action"]["names"] == output.features["observation.state"]["names"] == list(JOINTS)
    dropout, back = (rejected.reason for rejected in output.result.rejected)
    assert ("compressed' is silent for 0.5" in dropout, "steps back by 0.2" in back) == (True, True)
    assert (verify(out, raw, workers=0).warnings, convert(raw).result.status) == ([], "skipped")
    assert output.tasks[0] == ("Wave." if kind == "mcap" else "raw")
    assert rigs[0].check(convert(raw, out.with_name("slow"), fps=12), fps=12)


@pytest.mark.parametrize(
    ("kind", "compression"), [("ros1", "BZ2"), ("ros1", "LZ4"), ("sqlite", "FILE"), ("sqlite", "MESSAGE")]
)
def test_compressed_bags_also_as_the_only_source(raw, out, kind, compression):
    rig = Rig.of()
    assert rig.check(convert(Bag(kind).add_rig(rig).write(raw, compression=compression), out))


def test_a_split_bag_is_one_episode_and_waits_until_it_is_closed(raw):
    rig, whole = Rig.of(), Bag("mcap").add_rig(Rig.of())
    whole.write(raw, "first")
    for number, messages in enumerate((whole.messages[:150], whole.messages[150:])):
        part = Bag("mcap")
        part.messages = messages
        part.write(raw / "second", f"second_{number}")
    assert convert(raw).result.waiting == ["second"]
    age(raw)
    assert "ros2 bag reindex" in convert(raw).result.rejected[0].reason
    about = {"relative_file_paths": ["second_0.mcap", "second_1.mcap"], "custom_data": {"operator": "ann"}}
    (raw / "second/metadata.yaml").write_text(yaml.safe_dump({"rosbag2_bagfile_information": about}))
    assert rig.check(convert(raw), 1)
    assert inspect(raw, workers=0).episodes[1].attributes["operator"] == "ann"


@pytest.mark.parametrize(
    ("kind", "remedy"), [("mcap", "mcap recover"), ("ros1", "rosbag reindex"), ("sqlite", "cannot be read")]
)
def test_a_bag_that_was_cut_off_is_set_aside_with_its_remedy(raw, kind, remedy):
    bag = Bag(kind).add_rig(Rig.of())
    bag.write(raw, "a")
    file = next(bag.write(raw, "b").glob("*.db3")) if kind == "sqlite" else bag.write(raw, "b")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert kind == "sqlite" or convert(raw).result.waiting == [file.name]
    age(raw)
    result = convert(raw).result
    assert (result.episodes, remedy in result.rejected[0].reason) == (1, True)


def test_joints_that_share_a_topic_have_times_of_their_own(raw, out):
    rig = Rig.of()

    def record(gripper):
        bag = Bag("mcap").add_rig(rig, state=None)
        for time in rig.state:
            bag.add_joints("/joint_states", time, ["waist", "elbow"], [time / 1e9 + 200, time / 1e9])
        for time in gripper:
            bag.add_joints("/joint_states", time, ["gripper"], [time / 1e9 + 100])
        bag.messages.sort()
        return bag.write(raw).parent

    state = convert(record(rig.state[30::10] + 7000))["observation.state"][:, [1, 2, 0]] - [0, 100, 200]
    assert np.allclose(
        state[:, 1],
        ((rig.state[30::10] + 7000) / 1e9)[np.searchsorted(rig.state[30::10] / 1e9, state[:, 0] + 1e-7) - 1],
    )
    assert (np.allclose(state[:, 0], state[:, 2]), state.min() > 0.3) == (True, True)
    with pytest.raises(RobodataError, match="'gripper' in 'joint_states/position' is silent"):
        convert(record(np.delete(rig.state, np.s_[50:120])), out.with_name("other"))


def test_header_stamps_by_choice_and_other_joints_are_no_match(raw, out):
    rig, bag = Rig.of(), Bag("mcap")
    bag.add_rig(rig, state=None)
    for time, values in zip(rig.state, rig.values("state"), strict=True):
        bag.add_joints("/joint_states", time + 80_000_000, JOINTS, values, stamp=time)
    bag.messages.sort()
    bag.write(raw)
    assert rig.check(convert(raw, settings={"align": {"time": "header"}}))
    logged = convert(raw, out.with_name("log"))
    assert np.allclose(np.mean(logged["action"] - logged["observation.state"]), 0.075, atol=0.01)
    bag.messages = [(*message[:3], message[3].replace(b"waist", b"wrist")) for message in bag.messages]
    bag.write(raw, "z")
    assert "wrist, not" in convert(raw, settings={"align": {"time": "header"}}).result.rejected[0].reason


@pytest.mark.parametrize("kind", ["ros1", "mcap"])
def test_every_topic_is_accounted_for_and_a_mapping_is_written_to_edit(raw, out, tmp_path, kind):
    rig, bag = Rig.of(), Bag(kind)
    bag.add_rig(rig, state="/arm/joint_states", action=None)
    new, none = bag.new, np.empty(0)

    def trajectory(time, values, points=1):
        point = new(
            "trajectory_msgs/JointTrajectoryPoint",
            values[::-1].copy(),
            none,
            none,
            none,
            new("builtin_interfaces/Duration", 0, 0),
        )
        return new("trajectory_msgs/JointTrajectory", bag.header(None), list(JOINTS[::-1]), [point] * points)

    for time, values in zip(rig.action, rig.values("action"), strict=True):
        vector, turn = new("geometry_msgs/Vector3", *values), new("geometry_msgs/Quaternion", 0, 0.6, 0, 0.8)
        bag.add("/arm_controller/joint_trajectory", time, trajectory(time, values))
        bag.add("/planned", time, trajectory(time, values, 3))
        bag.add(
            "/hand/commands", time, new("std_msgs/Float64MultiArray", new("std_msgs/MultiArrayLayout", [], 0), values)
        )
        bag.add(
            "/force",
            time,
            new("geometry_msgs/WrenchStamped", bag.header(time), new("geometry_msgs/Wrench", vector, vector)),
        )
        bag.add("/cmd_vel", time, new("geometry_msgs/Twist", vector, vector))
        bag.add("/tool", time, new("geometry_msgs/Pose", new("geometry_msgs/Point", *values), turn))
        bag.add("/motor", time, new("sensor_msgs/Temperature", bag.header(time), values[0], 0.0))
        bag.add("/cloud", time, new("sensor_msgs/PointCloud", bag.header(time), [], []))
    bag.messages.sort()
    bag.write(raw)
    inspected = inspect(raw, fps=30, workers=0, write_config=raw / "dataset.yaml")
    assert {key.key.split("/")[0] for key in inspected.keys} == {topic.split("/")[1] for _, topic, _, _ in bag.messages}
    assert all(words in " ".join(inspected.notices) for words in ("planner's", "point clouds", "'motor' has fields"))
    text = (raw / "dataset.yaml").read_text().replace('      # - "arm_controller/', '      - "arm_controller/')
    (raw / "dataset.yaml").write_text(text.replace("rename:\n", "rename:\n  motor/temperature: observation.heat\n"))
    output = convert(raw)
    assert rig.check(output)
    for name in (
        "observation.force.wrench.torque",
        "observation.tool.position",
        "action.cmd_vel.linear",
        "action.hand.commands.data",
    ):
        assert np.array_equal(output[name], output["action"]), name
    assert np.array_equal(output["observation.heat"], output["action"][:, 0])
    assert output.features["observation.tool.orientation"]["names"] == list("xyzw")


def test_merges_reviews_and_the_robot_take_bags(raw, out, tmp_path):
    rigs = [Rig.of(number) for number in range(3)]
    for number, kind in enumerate(KINDS):
        Bag(kind).add_rig(rigs[number]).write(raw, f"take_{number}")
    (raw / "review.yaml").write_text("- {source: take_0.mcap, decision: drop}")
    output = merge([raw], out)
    assert (rigs[1].check(output), rigs[2].check(output, 1), len(output.lengths)) == (True, True, 2)
    prepare, observation = Preprocessor(out), {"top/image_raw/compressed": jpeg(paint([3])[0]).tobytes()}
    made = prepare(observation | {"follower/joint_states/position": {"waist": 3, "elbow": 1, "gripper": 2}})
    assert (made["observation.state"].tolist(), made[TOP].shape) == ([1, 2, 3], (32, 48, 3))
    assert prepare.restore_action([4, 5, 6]) == {
        "leader/joint_states/position": dict(zip(JOINTS, (4, 5, 6), strict=True))
    }
    with pytest.raises(RobodataError, match="as a dict by joint"):
        prepare(observation | {"follower/joint_states/position": [3, 1, 2]})


def test_from_a_bucket_on_dask(raw, out, bucket, s3_server, tmp_path, request):
    cluster = DaskCluster(tmp_path / "dask")
    request.addfinalizer(cluster.stop)
    rigs = [Rig.of(number) for number in range(3)]
    for number, kind in enumerate(KINDS):
        Bag(kind).add_rig(rigs[number]).write(raw, f"take_{number}")
    s3_server.fs.put(str(raw), f"{bucket}/raw", recursive=True)
    robodata.convert(f"{bucket}/raw", out, fps=30, scheduler=cluster.address)
    assert all(rig.check(Output(out), number) for number, rig in enumerate(rigs))


@pytest.mark.slow
def test_the_sensor_takes_a_bag_that_lands(lab):
    lab.configure(defaults={"fps": 30, "crop": False})
    for number, kind in enumerate(KINDS[:2]):
        Bag(kind).add_rig(rig := Rig.of(number)).write(lab.raw / "arm", f"take_{number}")
        assert shown(lab.catch_up()["arm"], "lerobot_dataset")["episodes_encoded"] == 1
        assert (rig.check(lab.output("arm"), number), lab.wanted()) == (True, {})


def test_the_parts_of_a_ros1_bag_are_joined_in_a_folder_of_their_own(raw):
    bag = Bag("ros1").add_rig(rig := Rig.of())
    halves = bag.messages[:170], bag.messages[170:]
    for number, bag.messages in enumerate(halves):
        bag.write(raw / "demo.bag", f"demo_2025-01-01-10-00-0{number}_{number}")
    assert rig.check(convert(raw))


def test_a_joint_that_was_heard_long_before_the_start_is_silent(raw):
    bag = Bag("mcap").add_rig(Rig.of(seconds=3), state=None)
    for time in range(0, 3 * 10**9, 10**7):
        for joint in ["a"] * (time == 0 or time > 1.1e9) + ["b"] * (time > 1e9):
            bag.add_joints("/joint_states", time, [joint], [time / 1e9])
    bag.messages.sort()
    bag.write(raw)
    with pytest.raises(RobodataError, match=r"'a' in 'joint_states/position' is silent for 1\.11 s"):
        convert(raw)
