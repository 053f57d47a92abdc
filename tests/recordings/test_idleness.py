"""When a robot starts to move, in any unit and under any kind of noise."""

import numpy as np
import pytest
from scipy.signal import lfilter

from robodata_pipelines.recordings.signals import last_still_row, motion

RATE, IDLE, LENGTH = 30, 60, 200


def arm(seconds=2):
    """Two joints that ease away after IDLE rows, and one that is never used."""
    ease = (1 - np.cos(np.pi * np.clip((np.arange(LENGTH) - IDLE) / RATE / seconds, 0, 1))) / 2
    return np.array([0.3, -1, 0.5]) + ease[:, None] * np.array([1, 0.4, 0])


NOISES = {
    "none": lambda rng, joints: joints,
    "white": lambda rng, joints: joints + rng.normal(0, 0.002, joints.shape),
    "encoder": lambda rng, joints: np.round((joints + rng.normal(0, 0.0004, joints.shape)) / 0.00153) * 0.00153,
    "filtered": lambda rng, joints: joints + lfilter([0.1], [1, -0.9], rng.normal(0, 0.004, joints.shape), axis=0),
    "lost readings": lambda rng, joints: np.where(rng.random(joints.shape) < 0.02, np.nan, joints),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("unit", [1, 57.3, 0.001])
def test_the_start_is_found_within_a_fifth_of_a_second(noise, unit):
    rows = [last_still_row([NOISES[noise](np.random.default_rng(seed), arm()) * unit], RATE) for seed in range(30)]
    assert max(rows) <= IDLE + 6
    assert np.quantile(rows, 0.1) >= IDLE - 10


@pytest.mark.parametrize("noise", ["none", "white", "encoder"])
def test_noise_alone_is_no_motion(noise):
    still = np.tile([0.31, -1.02, 0.53], (LENGTH, 1))
    assert {last_still_row([NOISES[noise](np.random.default_rng(seed), still)], RATE) for seed in range(30)} == {None}


@pytest.mark.parametrize("opening", [(0, 1), (-1, 1), (0.08, 0), (0, 255)])
def test_a_gripper_counts_beside_joints_in_degrees(opening):
    gripper = np.where(np.arange(LENGTH) <= 20, *opening)
    assert last_still_row([np.c_[arm() * 57.3, gripper]], RATE) == 20
    assert last_still_row([gripper[:, None]], RATE) == 20


def test_a_stale_first_reading_is_no_motion():
    joints = arm()
    joints[0] += 0.3
    assert IDLE - 10 <= motion([joints], RATE)[0] <= IDLE + 6


@pytest.mark.parametrize("path", [lambda t: t, np.sin, lambda t: np.sin(9 * t), lambda t: np.cos(t), lambda t: t**2])
def test_motion_from_the_first_row_is_found_at_once(path):
    assert last_still_row([path(np.arange(LENGTH) / RATE)[:, None]], RATE) <= 1
