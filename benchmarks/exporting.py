"""An export of one member of the merge's workload, and the preprocessor on two large cameras."""

import timeit
from pathlib import Path

import h5py
import numpy as np

import robodata_pipelines as robodata
from benchmarks.merging import EPISODES, build_members
from benchmarks.timing import alternating, compared, copying, fresh, ours
from benchmarks.workloads import CAMERAS


def _preprocessor(work: Path, clips: list) -> list[float]:
    """Milliseconds an observation: flipped, reordered from BGR, then cropped to 480×480 and resized to 128×128."""
    raw, pictures = fresh(work / "robot"), {name: np.stack(clip[:2]) for name, clip in zip(CAMERAS, clips, strict=True)}
    raw.mkdir()
    with h5py.File(raw / "episode_0.hdf5", "w") as file:
        file.update(pictures | {"action": np.ones((2, 14)), "qpos": np.ones((2, 14))})
    settings = {"cameras": {"*": {"flip": "vertical", "color_order": "bgr"}}}
    robodata.convert(raw, fresh(work / "whole"), settings, fps=30, workers=0)
    prepare = robodata.Preprocessor(robodata.crop(work / "whole", fresh(work / "out"), workers=0).path)
    observation = {name: frames[0] for name, frames in pictures.items()} | {"qpos": np.ones(14)}
    return [1000 * seconds for seconds in timeit.repeat(lambda: prepare(observation), number=1, repeat=500)]


def measure(work: Path, clips: list, repeats: int):
    source = build_members(work, clips)[0]
    times = alternating(
        repeats,
        copy=lambda: copying([source], fresh(work / "out")),
        ours=lambda: ours("export", source, fresh(work / "old"), expect={"episodes": EPISODES}),
        files=lambda: copying([work / "old"], fresh(work / "out")),
    )
    for name, what in (("copy", "its source's files"), ("files", "its own files")):
        yield compared(f"Export of {EPISODES} episodes, against copying {what}", times["ours"], times[name])
    middle, slow = np.quantile(_preprocessor(work, clips), [0.5, 0.99])
    yield "Preprocessor, two 640×480 cameras", f"{middle:.1f} ms; 99% within {slow:.1f} ms", "", ""
