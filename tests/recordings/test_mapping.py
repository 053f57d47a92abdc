"""From keys and shapes to features, with no file."""

import numpy as np
import pytest

from robodata_pipelines.recordings.mapping.mapper import Mapper, parse_slice
from robodata_pipelines.recordings.model import Facts, Stream
from robodata_pipelines.settings.options import DatasetSettings
from tests.support.recordings import TOP

RGB = (32, 48, 3), "uint8"


def mapped(keys, **settings):
    """`keys` gives each one's width, or its shape and type. The answer gives each feature's keys."""
    described = {key: ((one,), "float32") if isinstance(one, int) else one for key, one in keys.items()}
    streams = [Stream(key, "a.h5", key, 9, *one) for key, one in described.items()]
    columns = Mapper(streams, Facts(), DatasetSettings(**settings), None).run().columns
    return {column.name: " ".join(source.key for source in column.inputs) for column in columns}


@pytest.mark.parametrize(
    ("key", "stored", "feature"),
    [
        ("observations/qpos", 14, "observation.state"),
        ("obs/agent/qpos", 9, "observation.state"),
        ("observations/effort", 14, "observation.effort"),
        ("base_action", 2, "action.base_action"),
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
