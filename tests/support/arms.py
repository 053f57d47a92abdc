"""Bags of arms whose joints each move in their own way, and follow their commands a moment later."""

import numpy as np

from tests.support.timed import Bag

CHAIN = ("waist", "shoulder", "elbow", "wrist", "gripper")
LAG = 0.06


def motion(seconds, joints=4, seed=0):
    """Radians, as (time, joint)."""
    rng = np.random.default_rng(seed)
    speeds, phases, middles = rng.uniform(1, 3, joints), rng.uniform(0, 6, joints), rng.uniform(-1, 1, joints)
    return middles + 0.5 * np.sin(np.asarray(seconds)[:, None] * speeds + phases)


def ticks(rate, stop, start=0.0):
    return np.arange(round(start * rate), round(stop * rate)) / rate


def opening(seconds, commands):
    """The last of the (time, width) commands, and 0.08 before the first."""
    times, widths = zip((-1, 0.08), *commands, strict=True)
    return np.array(widths)[np.searchsorted(times, seconds, "right") - 1]


class ArmBag(Bag):
    def __init__(self, seconds=4):
        super().__init__("mcap")
        self.seconds = seconds

    def add_state(self, topic, names=CHAIN, commands=(), seed=0):
        times = ticks(50, self.seconds)
        rows = np.c_[motion(times - LAG, seed=seed), opening(times - LAG, commands)]
        for time, values in zip(times, rows[:, [CHAIN.index(name) for name in names]], strict=True):
            self.add_joints(topic, round(time * 1e9), names, values)
        return self

    def add_commands(self, topic, names=CHAIN[:4], named=False, seed=0, times=None):
        times = ticks(50, self.seconds) if times is None else times
        rows = np.c_[motion(times, seed=seed), np.full(len(times), 0.08)][:, [CHAIN.index(name) for name in names]]
        layout = self.new("std_msgs/MultiArrayLayout", [], 0)
        for time, values in zip(np.rint(times * 1e9).astype(int).tolist(), rows, strict=True):
            if named:
                self.add_joints(topic, time, names, values)
            else:
                self.add(topic, time, self.new("std_msgs/Float64MultiArray", layout, values.copy()))
        return self

    def add_values(self, topic, messages, kind="Float64"):
        for time, value in messages:
            self.add(topic, round(time * 1e9), self.new(f"std_msgs/{kind}", value))
        return self

    def write(self, *arguments):
        self.messages.sort(key=lambda message: message[0])
        return super().write(*arguments)
