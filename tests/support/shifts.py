"""One long bag of two arms. Each arm's first joint holds its own time, and so does each picture."""

import numpy as np

from tests.support.arms import ArmBag, motion, opening, ticks
from tests.support.recordings import paint
from tests.support.timed import Bag, jpeg

JOINTS = ("clock", "shoulder", "elbow", "gripper")
TAKES = [(1.0, 3.0), (4.5, 7.0), (8.0, 10.0)]
TASKS = ["fold towel", "fold towel", "stack cups"]
RESULTS = ["success", "failure", "success"]
GRASPS = [(2.0, 0.02), (2.8, 0.08), (9.0, 0.03)]
SETTINGS = {
    "episodes": {"while": "pedal/data"},
    "task": {"from": "instruction/data"},
    "success": {"from": "result/data", "equals": "success"},
}


def during(times, takes, margin=0.0):
    return times[np.any([(times >= start - margin) & (times < stop + margin) for start, stop in takes], axis=0)]


def joints_at(times, seed):
    return np.c_[times, motion(times, 2, seed)]


class Shift(ArmBag):
    """The camera and the commands run only during the takes. A picture shows its time in hundredths of a second."""

    def __init__(self, takes=TAKES, seconds=11, kind="mcap", camera=True):
        Bag.__init__(self, kind)
        self.takes, layout = takes, self.new("std_msgs/MultiArrayLayout", [], 0)
        for seed, side in enumerate(("left", "right")):
            times = ticks(50, seconds)
            rows = np.c_[times, joints_at(times - 0.04, seed)[:, 1:], opening(times - 0.04, GRASPS[seed:])]
            for time, values in zip(times, rows, strict=True):
                self.add_joints(f"/{side}/joint_states", round(time * 1e9), JOINTS, values)
            times = during(times, takes)
            for time, values in zip(times, joints_at(times, seed), strict=True):
                self.add(
                    f"/{side}/joint_command", round(time * 1e9), self.new("std_msgs/Float64MultiArray", layout, values)
                )
            self.add_values(f"/{side}/gripper_command", GRASPS[seed:])
        times = during(ticks(25, seconds), takes, 0.1) if camera else []
        for time in times:
            header, picture = self.header(round(time * 1e9)), jpeg(paint([round(time * 100)])[0])
            self.add(
                "/top/image_raw/compressed",
                round(time * 1e9),
                self.new("sensor_msgs/CompressedImage", header, "jpeg", picture),
            )

    def add_pedal(self, more=()):
        edges = [edge for start, stop in self.takes for edge in ((start, True), (stop, False))]
        return self.add_values("/pedal", sorted([*edges, *more]), "Bool")

    def add_words(self):
        self.add_values("/instruction", [(0.5, TASKS[0]), (7.5, TASKS[2])], "String")
        return self.add_values(
            "/result", [(stop + 0.4, text) for (_, stop), text in zip(self.takes, RESULTS, strict=False)], "String"
        )


def spans_in(output, camera="observation.images.top"):
    """Each episode's first time and the one after its last, once its rows and pictures are seen to agree."""
    state, action, fps = output["observation.state"], output["action"], output.info["fps"]
    assert np.allclose(state[:, [0, 4]], action[:, [0, 4]])
    assert camera not in output.features or np.allclose(np.array(output.numbers(camera)) / 100, state[:, 0], atol=0.021)
    times = np.split(state[:, 0], np.cumsum(output.lengths)[:-1])
    assert all(np.allclose(np.diff(each), 1 / fps) for each in times)
    return [(round(each[0], 1), round(each[-1] + 1 / fps, 1)) for each in times]
