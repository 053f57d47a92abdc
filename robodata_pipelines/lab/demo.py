"""Small recordings of a drawn arm that moves a block, made with the recorders."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robodata_pipelines.deferred import cv2
from robodata_pipelines.pixels import Array
from robodata_pipelines.recorders.recorder import Hdf5Recorder, ZarrRecorder

Colour = tuple[int, int, int]
_HEIGHT, _WIDTH, _TABLE, _LINK, _HAND = 480, 640, 380, 215, 62
_BAD_EPISODE = 2
_SHOULDER = np.array([110.0, 300.0])
_BLOCKS: tuple[Colour, ...] = ((226, 68, 59), (52, 131, 235), (245, 176, 37), (150, 88, 214))
_NAMES = "{names: [shoulder, elbow, wrist, gripper]}"
_STEEL, _ORANGE, _DARK = (226, 229, 235), (244, 128, 36), (52, 57, 70)


@dataclass(frozen=True)
class _Scene:
    """The drawn scene at one step."""

    joints: Array
    """Shoulder, elbow and wrist in radians, then how far the gripper is open."""
    tip: Array
    block: Array
    picture: Array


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
            scenes = _episode(rng, _BLOCKS[number % 4], 90 + 8 * (number % 4))
            before = now = next(scenes)
            for step, after in enumerate(itertools.chain([now] * idle_steps, scenes)):
                wrist = cv2.getRectSubPix(now.picture, (240, 180), (float(now.tip[0]), float(now.tip[1]) - 5))
                images = {"front": _shrunk(now.picture, (320, 240)), "wrist": wrist}
                # In one episode, the elbow's encoder glitches for a step.
                measured = now.joints + np.array([0, 1.3, 0, 0], np.float32) * (number == _BAD_EPISODE and step == 61)
                observations = {"qpos": measured, "qvel": (now.joints - before.joints) * 30, "images": images}
                recorder.add_step({"observations": observations, "action": after.joints})
                before, now = now, after
            recorder.end_episode(success=True)
    (folder / "dataset.yaml").write_text(f"features:\n  action: {_NAMES}\n  observation.state: {_NAMES}\n", "utf-8")


def record_demo(raw: Path) -> None:
    """Two datasets, one with a bad episode to find; and a partner's recordings, whose operator is slow to start."""
    rng = np.random.default_rng(7)
    _record_aloha(raw / "aloha_pick_place", rng, range(4))
    _record_aloha(raw.parent / "partner_pick_place", np.random.default_rng(8), range(2), idle_steps=30)
    with ZarrRecorder(raw / "move_block" / "buffer.zarr", fps=10, task="Move the block to the pad.") as buffer:
        for number in range(6):
            scenes = _episode(rng, _BLOCKS[number % 4], 45 + 3 * number)
            now = next(scenes)
            for after in scenes:
                state = np.concatenate([now.tip, now.block]).astype(np.float32)
                buffer.add_step({"img": _shrunk(now.picture, (256, 192)), "state": state, "action": after.joints})
                now = after
            buffer.end_episode()
    (raw / "move_block/dataset.yaml").write_text(f"features:\n  action: {_NAMES}\n", "utf-8")


def _episode(rng: np.random.Generator, colour: Colour, steps: int) -> Iterator[_Scene]:
    start, goal, low = rng.uniform(255, 320), rng.uniform(420, 480), _TABLE - 20
    high = rng.uniform(215, 250)
    # Each row: the fingertips' x and y, and the gripper's opening.
    pick = [[rng.uniform(300, 400), 190, 1], [start, high, 1], [start, low, 1], [start, low, 0], [start, high, 0]]
    path = np.array([*pick, [goal, high, 0], [goal, low, 0], [goal, low, 1], [goal - 25, high - 20, 1]])
    backdrop, block = _backdrop(goal), np.array([start, low])
    for time in np.linspace(0, len(path) - 1, steps + 1):
        leg = min(int(time), len(path) - 2)
        ease = (1 - np.cos(np.pi * (time - leg))) / 2
        *place, opening = path[leg] + (path[leg + 1] - path[leg]) * ease
        tip = np.array(place)
        block = tip if 3 <= leg < 6 else block
        reach = tip - (0, _HAND) - _SHOULDER
        bend = np.arccos(np.hypot(*reach) / (2 * _LINK))
        shoulder = np.arctan2(reach[1], reach[0]) - bend
        joints = np.array([shoulder, 2 * bend, np.pi / 2 - shoulder - 2 * bend, opening], np.float32)
        picture = _draw(backdrop.copy(), shoulder, tip, opening, block, colour)
        noise = rng.integers(0, 3, picture.shape, np.uint8)
        yield _Scene(joints, tip, block, cv2.add(picture, noise))


def _backdrop(goal: float) -> Array:
    rows = np.arange(_HEIGHT)[:, None, None]
    wall = np.array([196, 212, 230]) + rows / _TABLE * np.array([42, 32, 18])
    wood = np.array([205, 164, 116]) - (rows - _TABLE) * 0.45 + 3 * np.sin(rows * 0.9)
    picture = np.repeat(np.where(rows < _TABLE - 14, wall, wood), _WIDTH, axis=1).clip(0, 255).astype(np.uint8)
    for x in range(40, _WIDTH, 80):
        for y in range(40, _TABLE - 40, 80):
            cv2.circle(picture, (x, y), 3, (176, 192, 212), -1, cv2.LINE_AA)
    cv2.ellipse(picture, (int(goal), _TABLE + 2), (52, 11), 0, 0, 360, (56, 168, 104), -1, cv2.LINE_AA)
    return picture


def _draw(picture: Array, shoulder: float, tip: Array, opening: float, block: Array, colour: Colour) -> Array:
    def bar(start: Array, end: Array, width: int, shade: Colour) -> None:
        # In sixteenths of a pixel, so that slow moves are smooth.
        points = [(int(x * 16), int(y * 16)) for x, y in (start, end)]
        cv2.line(picture, points[0], points[1], shade, width, cv2.LINE_AA, shift=4)

    elbow, wrist = _SHOULDER + _LINK * np.array([np.cos(shoulder), np.sin(shoulder)]), tip - (0, _HAND)
    x, y = int(block[0]), int(block[1])
    cv2.rectangle(picture, (x - 20, y - 20), (x + 20, y + 20), colour, -1)
    cv2.rectangle(picture, (x - 20, y - 20), (x + 20, y - 13), [min(255, level + 35) for level in colour], -1)
    base = np.array([(62, _TABLE + 8), (158, _TABLE + 8), (134, 300), (86, 300)])
    cv2.fillConvexPoly(picture, base, _DARK, cv2.LINE_AA)
    for start, end, width in ((_SHOULDER, elbow, 36), (elbow, wrist, 28), (wrist, wrist + (0, 26), 20)):
        bar(start, end, width + 6, _DARK)
        bar(start, end, width, _ORANGE if width > 20 else _STEEL)
    half = 25 + 14 * opening
    bar(tip + (-half, -32), tip + (half, -32), 12, _DARK)
    for side in (-half, half):
        bar(tip + (side, -32), tip + (side, 8), 9, _DARK)
    for joint, width in ((_SHOULDER, 52), (elbow, 44), (wrist, 34)):
        for size, shade in ((width, _DARK), (width - 10, _STEEL), (10, _DARK)):
            bar(joint, joint, size, shade)
    return picture


def _shrunk(picture: Array, size: tuple[int, int]) -> Array:
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
