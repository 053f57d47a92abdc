"""Datasets from lerobot's own writer, made once for each release."""

import shutil

import cv2
import numpy as np
import pytest

from tests.support.recordings import TOP, ids, paint, vectors

STILL = "observation.images.still"
LENGTHS = (20, 20, 40)
_AXES = ["height", "width", "channels"]


def smooth(seed, length, size):
    rng = np.random.default_rng(seed)
    return np.stack([cv2.resize(rng.integers(0, 256, (4, 5, 3), np.uint8), size[::-1]) for _ in range(length)])


@pytest.fixture(scope="session")
def _written(lerobot, tmp_path_factory):
    features = {
        "action": {"dtype": "float32", "shape": (4,), "names": list("abcd")},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "observation.grid": {"dtype": "int64", "shape": (2, 7), "names": None},
        "note": {"dtype": "string", "shape": (1,), "names": None},
        TOP: {"dtype": "video", "shape": (64, 96, 3), "names": _AXES},
        "observation.images.side": {"dtype": "video", "shape": (64, 64, 3), "names": _AXES},
        STILL: {"dtype": "image", "shape": (30, 40, 3), "names": _AXES},
    }
    episodes = []
    for episode, length in enumerate(LENGTHS):
        rng = np.random.default_rng(episode)
        episodes.append(
            {
                "action": vectors(episode, length),
                "next.reward": (5 * episode + rng.random((length, 1))).astype(np.float32),
                "observation.grid": rng.integers(0, 99, (length, 2, 7)),
                "note": ["text"] * length,
                TOP: smooth(episode, length, (64, 96)) // (episode + 1),
                "observation.images.side": paint(ids(episode, length), (64, 64)),
                STILL: rng.integers(0, 256, (length, 30, 40, 3), np.uint8),
                "task": [f"task {episode}"] * (length - 5) + ["finish"] * 5,
            }
        )
    root = tmp_path_factory.mktemp("written") / "dataset"
    lerobot.write(root, features, episodes)
    return root


@pytest.fixture
def written(_written, tmp_path):
    return shutil.copytree(_written, tmp_path / "written")
