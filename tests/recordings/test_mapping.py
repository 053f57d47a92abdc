"""From keys and shapes to features, with no file."""

import numpy as np
import pytest

from robodata_pipelines.recordings.mapping.mapper import Mapper
from robodata_pipelines.recordings.mapping.sampling import Sampler
from robodata_pipelines.recordings.model import Facts, Stream
from robodata_pipelines.recordings.slices import parse_slice
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.workers.tasks import Workers
from tests.support.recordings import TOP

RGB = (32, 48, 3), "uint8"


def mapped(keys, **settings):
    """`keys` gives each one's width, or its shape and type. The answer gives each feature's keys."""
    described = {key: ((spec,), "float32") if isinstance(spec, int) else spec for key, spec in keys.items()}
    streams = [Stream(key, "a.h5", key, 9, *spec) for key, spec in described.items()]
    columns = Mapper(streams, Facts(), DatasetSettings(**settings), Sampler(None, {}, Workers()), {}).run().columns
    return {column.name: " ".join(source.key for source in column.inputs) for column in columns}


@pytest.mark.parametrize(
    ("key", "stored", "feature"),
    [
        ("observations/qpos", 14, "observation.state"),
        ("obs/agent/qpos", 9, "observation.state"),
        ("observations/effort", 14, "observation.effort"),
        ("base_action", 2, "action.base_action"),
        ("obs/actions", 7, "action.actions"),
        ("commanded_pose", 7, "action.commanded_pose"),
        ("observations/leader_qpos", 7, "action.leader_qpos"),
        ("obs/targetJointPos", 7, "action.targetJointPos"),
        ("teleop/spacemouse", 6, "action.teleop.spacemouse"),
        ("robot/q_des", 7, "action.robot.q_des"),
        ("state/gripper_cmd", 1, "action.state.gripper_cmd"),
        ("observation/controller_info/success", 1, "extra.observation.controller_info.success"),
        ("obs/is_failure", 1, "extra.obs.is_failure"),
        ("obs/next_qpos", 7, "next.qpos"),
        ("obs/gripper_goal", 1, "action.gripper_goal"),
        ("obs/cmdvel", 2, "action.cmdvel"),
        ("controller_state/actual_q", 7, "observation.controller_state.actual_q"),
        ("controller/joint_pos", 7, "observation.state"),
        ("obs/last_action", 7, "observation.last_action"),
        ("obs/desired_goal", 3, "observation.desired_goal"),
        ("obs/target_object_pose", 7, "observation.target_object_pose"),
        ("obs/actuator_force", 7, "observation.actuator_force"),
        ("images/leader_cam", RGB, "observation.images.leader_cam"),
        ("rewards", 1, "next.reward"),
        ("timeouts", 1, "next.truncated"),
        ("next_obs/joint_pos", 7, "next.joint_pos"),
        ("infos/goal", 2, "extra.infos.goal"),
        ("timestamp", 1, "extra.timestamp"),
        ("image_embedding", 64, "observation.pixels_embedding"),
        ("observations/images/top", RGB, TOP),
        ("obs/sensor_data/top/rgb", RGB, TOP),
        ("obs/top_depth", ((32, 48), "uint16"), "observation.depth.top"),
        ("obs/pointcloud", ((512, 3), "float32"), "observation.pointcloud"),
    ],
)
def test_a_key_becomes_its_feature(key, stored, feature):
    assert mapped({"action": 7, key: stored}) == {"action": "action", feature: key}


def test_joined_arrays_keep_each_robot_together():
    keys = [f"obs/robot{n}_{part}" for n in (0, 1) for part in ("eef_pos", "eef_quat", "gripper_qpos")]
    assert mapped(dict.fromkeys(reversed(keys), 3))["observation.state"] == " ".join(keys)


def test_settings_outrank_names():
    keys = {"action": 7, "qpos": 7, "tcp": 6, "top": RGB, "wrist": RGB}
    assert mapped(keys, rename={"tcp": "observation.state", "top": "high"}, drop=["wr*"]) == {
        "action": "action",
        "observation.state": "tcp",
        "observation.qpos": "qpos",
        "observation.images.high": "top",
    }


@pytest.mark.parametrize("text", ["[1:3]", "[-1]", "[:, 2:]", "[..., ::2]", "[ 0 ]"])
def test_slices_are_numpys(text):
    values = np.arange(5)[None]
    expected = eval(f"values[0]{text}" if "," not in text else f"values{text}")
    assert values[0, slice(*parse_slice(f"qpos{text}").part)].tolist() == np.ravel(expected).tolist()


def test_the_sources_of_a_joined_action_follow_it():
    keys = mapped({"qpos": 7, "arm": 6, "grip": 1}, features={"action": {"from": ["arm", "grip"]}})
    assert keys == {"action": "arm grip", "observation.state": "qpos", "action.arm": "arm", "action.grip": "grip"}


@pytest.mark.parametrize(
    ("key", "stored", "joined"),
    [
        ("action/joint/index", ((), "int64"), False),
        ("action/seq", ((), "uint32"), False),
        ("action/time_us", ((), "float64"), False),
        ("action/hand/index", ((), "float32"), True),
    ],
)
def test_counters_and_clocks_are_never_joined(key, stored, joined):
    assert (key in mapped({"action/joint/position": 7, key: stored})["action"]) == joined


def test_a_setting_may_use_the_name_that_a_command_had_as_an_observation():
    keys = {"action": 7, "commanded_pose": 7}
    assert list(mapped(keys, drop=["observation.commanded_pose"])) == ["action"]
    assert "observation.commanded_pose" in mapped(keys, features={"observation.commanded_pose": {"dtype": "float64"}})
