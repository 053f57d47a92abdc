"""The `Preprocessor` on two large cameras."""

import time
from pathlib import Path

import h5py
import numpy as np

import robodata_pipelines as robodata
from benchmarks.timing import fresh
from benchmarks.workloads import CAMERAS


def measure(work: Path, clips: list):
    """Pictures are flipped, reordered from BGR, then cropped to 480×480 and resized to 128×128."""
    raw, cameras = fresh(work / "robot"), dict(zip(CAMERAS, clips, strict=True))
    raw.mkdir()
    for episode in range(12):
        pictures = {name: np.stack(clip[2 * episode : 2 * episode + 2]) for name, clip in cameras.items()}
        with h5py.File(raw / f"episode_{episode}.hdf5", "w") as file:
            file.update(pictures | {"action": np.full((2, 14), float(episode)), "qpos": np.ones((2, 14))})
    settings = {"cameras": {"*": {"flip": "vertical", "color_order": "bgr"}}}
    robodata.convert(raw, fresh(work / "whole"), settings, fps=30, workers=0)
    prepare = robodata.Preprocessor(robodata.crop(work / "whole", fresh(work / "out"), workers=0).path)
    # Later frames than the dataset's, so that `check` also searches for a shift.
    observations = [{name: clip[at] for name, clip in cameras.items()} | {"qpos": np.ones(14)} for at in range(50, 100)]
    for label, call in (("Preprocessor", prepare), ("`Preprocessor.check`", prepare.check)):
        seconds = []
        for observation in observations * 10:
            start = time.perf_counter()
            call(observation)
            seconds.append(time.perf_counter() - start)
        middle, slow = 1000 * np.quantile(seconds, [0.5, 0.99])
        yield f"{label}, two 640×480 cameras", f"{middle:.1f} ms; 99% within {slow:.1f} ms", "", ""
