"""One RGB-D camera at 640×480, against an earlier release."""

import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import h5py
import numpy as np

from benchmarks.timing import alternating, compared, faster, fresh, ours
from benchmarks.workloads import SIZE, cameras

EPISODES, STEPS = 4, 150


def _record(folder: Path, clips: list) -> None:
    """In millimetres: a sloping table, relief from the picture, a sensor's noise, and holes where it is dark."""
    cameras(folder, clips, EPISODES, STEPS)
    rng, slope = np.random.default_rng(0), np.linspace(1500, 600, SIZE[0])[:, None]
    for path in folder.iterdir():
        with h5py.File(path, "r+") as file:
            del file["observations/images/wrist"]
            depth = file.create_dataset("observations/depth/table", (STEPS, *SIZE), np.uint16, chunks=(1, *SIZE))
            for step, picture in enumerate(file["observations/images/table"]):
                relief = cv2.GaussianBlur(picture[..., 1].astype(np.float32), (0, 0), 4)
                depth[step] = np.rint(slope + 2 * relief + rng.normal(0, 2, SIZE)) * (relief > 25)


def _checked_out(commit: str, folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    files = subprocess.run(["git", "archive", commit, "robodata_pipelines"], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder


def measure(work: Path, clips: list, repeats: int, commit: str):
    if not (raw := work / "rgbd").exists():
        _record(raw, clips)
    release = _checked_out(commit, work / "release")
    times = alternating(
        repeats,
        ours=lambda: ours("convert", raw, fresh(work / "out"), "--fps", 30),
        old=lambda: ours("convert", raw, fresh(work / "old"), "--fps", 30, code=release),
    )
    yield faster(f"RGB-D, against release {commit}", times["ours"], times["old"])
    sizes = ([sum(file.stat().st_size for file in (work / name).rglob("*.parquet")) / 1e6] for name in ("out", "old"))
    yield compared("RGB-D: size of the tables", *sizes, "MB")
