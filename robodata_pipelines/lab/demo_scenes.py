"""Draws the demo's arm as it moves a block."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from robodata_pipelines.deferred import cv2
from robodata_pipelines.pixels import Array

Colour = tuple[int, int, int]
_HEIGHT, _WIDTH, _TABLE, _LINK, _HAND = 480, 640, 380, 215, 62
_SHOULDER = np.array([110.0, 300.0])
BLOCKS: tuple[Colour, ...] = ((226, 68, 59), (52, 131, 235), (245, 176, 37), (150, 88, 214))
_STEEL, _ORANGE, _DARK = (226, 229, 235), (244, 128, 36), (52, 57, 70)


@dataclass(frozen=True)
class Scene:
    """The drawn scene at one step."""

    joints: Array
    """Shoulder, elbow and wrist in radians, then how far the gripper is open."""
    tip: Array
    block: Array
    picture: Array


def pick_and_place(rng: np.random.Generator, colour: Colour, steps: int) -> Iterator[Scene]:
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
        yield Scene(joints, tip, block, cv2.add(picture, noise))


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


def shrunk(picture: Array, size: tuple[int, int]) -> Array:
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
