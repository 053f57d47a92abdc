"""The demo's shift: one ROS 2 bag with several takes, a pedal, instructions and results."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from robodata_pipelines.deferred import cv2, ros_types, rosbag2
from robodata_pipelines.lab.demo_scenes import BLOCKS, pick_and_place, shrunk

_FPS, _PAUSE_STEPS, _EPOCH = 30, 30, 1_750_000_000
_JOINTS = ["shoulder", "elbow", "wrist", "gripper"]
_TAKES = (("red", 96, "success"), ("red", 120, "success"), ("blue", 104, "failure"), ("red", 108, "success"))
"""Each one's block, steps and result."""
_SETTINGS = """\
fps: 30
episodes: {while: pedal/data}
task: {from: instruction/data}
success: {from: result/data, equals: success}
"""
_REVIEW = """\
- source: monday:0
  subtasks: [{at: 0, text: reach}, {at: 1.2, text: carry}, {at: 2.4, text: release}]
"""


def record_shift(folder: Path, rng: np.random.Generator) -> None:
    store = ros_types.get_typestore(ros_types.Stores.ROS2_JAZZY)

    def new(kind: str, *values: object) -> Any:
        return store.types[kind.replace("/", "/msg/")](*values)

    folder.mkdir(parents=True)
    with rosbag2.Writer(folder / "monday", version=9, storage_plugin=rosbag2.StoragePlugin.MCAP) as bag:
        connections: dict[str, Any] = {}
        for step, topic, message in _messages(new, rng):
            if topic not in connections:
                connections[topic] = bag.add_connection(topic, message.__msgtype__, typestore=store)
            bag.write(connections[topic], _time(step), store.serialize_cdr(message, message.__msgtype__))
    (folder / "dataset.yaml").write_text(_SETTINGS, "utf-8")
    (folder / "review.yaml").write_text(_REVIEW, "utf-8")


def _time(step: int) -> int:
    return _EPOCH * 10**9 + step * 10**9 // _FPS


def _messages(new: Callable[..., Any], rng: np.random.Generator) -> Iterator[tuple[int, str, Any]]:
    """Each with its step and its topic. Between takes, the camera and the leader arm are off."""
    step, none = 0, np.empty(0)
    for colour, steps, result in _TAKES:
        yield step, "/instruction", new("std_msgs/String", f"Put the {colour} block on the green pad.")
        scenes = pick_and_place(rng, BLOCKS[colour == "blue"], steps)
        now, first = next(scenes), step + _PAUSE_STEPS
        for step in range(first - _PAUSE_STEPS, first + steps + 1):
            header = new("std_msgs/Header", new("builtin_interfaces/Time", *divmod(_time(step), 10**9)), "")
            state = new("sensor_msgs/JointState", header, _JOINTS, now.joints.astype(float), none, none)
            yield step, "/follower/joint_states", state
            if step in (first, first + steps):
                yield step, "/pedal", new("std_msgs/Bool", step == first)
            if step >= first:
                jpeg = cv2.imencode(".jpg", shrunk(now.picture, (320, 240))[..., ::-1])[1]
                yield step, "/front/image_raw/compressed", new("sensor_msgs/CompressedImage", header, "jpeg", jpeg)
                now = next(scenes, now)
                command = new("sensor_msgs/JointState", header, _JOINTS, now.joints.astype(float), none, none)
                yield step, "/leader/joint_states", command
        step += 1
        yield step, "/result", new("std_msgs/String", result)
