"""Small recordings of a drawn arm that moves a block, made with the recorders."""

import itertools
from pathlib import Path

import numpy as np

from robodata_pipelines.deferred import cv2
from robodata_pipelines.lab.demo_scenes import BLOCKS, pick_and_place, shrunk
from robodata_pipelines.lab.demo_shift import record_shift
from robodata_pipelines.recorders.recorder import Hdf5Recorder, ZarrRecorder

_BAD_EPISODE = 2
_NAMES = "{names: [shoulder, elbow, wrist, gripper]}"
DEMO_MERGE = """\
  pick_all:
    from: [aloha_pick_place, data/partner_pick_place]
    trim: true
    holdout: 0.25
    export: v2.1
"""


def _record_aloha(folder: Path, rng: np.random.Generator, numbers: range, idle_steps: int = 0) -> None:
    with Hdf5Recorder(folder, fps=30, task="Put the block on the green pad.") as recorder:
        for number in numbers:
            scenes = pick_and_place(rng, BLOCKS[number % 4], 90 + 8 * (number % 4))
            before = now = next(scenes)
            for step, after in enumerate(itertools.chain([now] * idle_steps, scenes)):
                wrist = cv2.getRectSubPix(now.picture, (240, 180), (float(now.tip[0]), float(now.tip[1]) - 5))
                images = {"front": shrunk(now.picture, (320, 240)), "wrist": wrist}
                # In one episode, the elbow's encoder glitches for a step.
                measured = now.joints + np.array([0, 1.3, 0, 0], np.float32) * (number == _BAD_EPISODE and step == 61)
                observations = {"qpos": measured, "qvel": (now.joints - before.joints) * 30, "images": images}
                recorder.add_step({"observations": observations, "action": after.joints})
                before, now = now, after
            recorder.end_episode(success=True)
    (folder / "dataset.yaml").write_text(f"features:\n  action: {_NAMES}\n  observation.state: {_NAMES}\n", "utf-8")


def record_demo(raw: Path) -> None:
    """Three datasets, one with a bad episode to find; and a partner's recordings, whose operator is slow to start."""
    rng = np.random.default_rng(7)
    _record_aloha(raw / "aloha_pick_place", rng, range(4))
    _record_aloha(raw.parent / "partner_pick_place", np.random.default_rng(8), range(2), idle_steps=30)
    record_shift(raw / "block_shift", np.random.default_rng(9))
    with ZarrRecorder(raw / "move_block" / "buffer.zarr", fps=10, task="Move the block to the pad.") as buffer:
        for number in range(6):
            scenes = pick_and_place(rng, BLOCKS[number % 4], 45 + 3 * number)
            now = next(scenes)
            for after in scenes:
                state = np.concatenate([now.tip, now.block]).astype(np.float32)
                buffer.add_step({"img": shrunk(now.picture, (256, 192)), "state": state, "action": after.joints})
                now = after
            buffer.end_episode()
    (raw / "move_block/dataset.yaml").write_text(f"features:\n  action: {_NAMES}\n", "utf-8")
