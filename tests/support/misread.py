"""Recordings that release 47335a0 stored wrongly. tests/stored/format-2-misread holds what it made of them."""

import numpy as np

from tests.support.arms import CHAIN, ArmBag, motion, ticks
from tests.support.recordings import hesitant, ids, paint, write_hdf5

GRASP = [(1.0, 0.02)]


def _clocked(seed, **times):
    arrays = {key: paint(range(len(at))) if key == "top" else motion(at, seed=seed) for key, at in times.items()}
    return arrays | {f"{key}_timestamps": at for key, at in times.items()}


def record(folder):
    for number in range(2):
        arrays = hesitant(number, 0, 20) | {"reward": np.arange(20.0) == 19 - number, "camera_time": ticks(30, 2 / 3)}
        write_hdf5(folder / f"rewards/{number}.h5", arrays | {"reward": arrays["reward"] * 1.0})
        write_hdf5(
            folder / f"clocks/{number}.h5", _clocked(number, qpos=ticks(30, 2), action=ticks(30, 2) + number / 2)
        )
        times = {"top": ticks(15, 2 - 1.5 * number), "qpos": ticks(30, 2), "action": ticks(30, 2)}
        write_hdf5(folder / f"camera/{number}.h5", _clocked(number, **times))
    ArmBag(2).add_state("/joint_states", CHAIN[:4]).add_commands("/arm/commands").write(folder / "order")
    bag = ArmBag(2)
    for seed, side in enumerate(("left", "right")):
        bag.add_state(f"/{side}/joint_states", CHAIN, GRASP, seed).add_values(f"/{side}/gripper_command", GRASP)
        bag.add_commands(f"/{side}/joint_command", named=True, seed=seed)
    bag.write(folder / "arms")
    for number in range(4):
        bag = ArmBag(2).add_state("/joint_states", CHAIN, GRASP, number).add_commands("/arm/commands", seed=number)
        bag.add_values("/gripper_command", GRASP).write(folder / "gripper", f"take_{number}")
    (folder / "rewards/dataset.yaml").write_text("every_nth: 2\n")
    (folder / "gripper/dataset.yaml").write_text(
        "features: {action: {from: [arm/commands/data, gripper_command/data]}}\n"
    )
    return folder


def record_deltas(folder, number):
    """Six steps, each of which moves the robot by the same distance."""
    step = np.float32([1, 2, 3]) * (number + 1)
    arrays = {"action_delta": np.tile(step, (6, 1)), "state": np.arange(6, dtype=np.float32)[:, None] * step}
    return write_hdf5(folder / f"{number}.h5", arrays | {"top": paint(ids(number, 6))})
