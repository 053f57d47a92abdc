"""What an append costs as a dataset grows: in episodes, and in gigabytes of point clouds."""

import os
import statistics
import sys
from pathlib import Path

import h5py
import numpy as np

from benchmarks.timing import alternating, compared, fresh, ours, span, watched

STEPS, MANY = 30, 50_000
_DAGSTER = """
import dagster as dg
from robodata_pipelines.definitions import defs
instance = dg.DagsterInstance.ephemeral()
instance.add_dynamic_partitions("datasets", ["arm"])
chosen = [dg.AssetKey(name) for name in ("raw_recordings", "lerobot_dataset")]
job = defs.resolve_job_def("build_dataset")
assert job.execute_in_process(instance=instance, partition_key="arm", asset_selection=chosen).success
"""


def _small(number: int) -> dict:
    rng = np.random.default_rng(number)
    joints = np.sin(np.linspace(0, 1, STEPS)[:, None] * rng.uniform(2, 4, 7) + np.arange(7)).astype(np.float32)
    pictures = rng.integers(0, 255, (STEPS, 4, 4, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    return {"action": joints, "observations/qpos": joints - 0.01, "observations/images/top": pictures}


def _cloud(number: int) -> dict:
    """12 MB of points."""
    rng = np.random.default_rng(number)
    return {"action": rng.normal(size=(250, 7)), "point_cloud": rng.random((250, 4096, 3), np.float32)}


class Growing:
    """A lab with one dataset, which is built once and grows by an episode at each turn."""

    def __init__(self, work: Path, count: int, episode=_small) -> None:
        self.lab, self._episode = work / f"lab{episode.__name__}-{count}", episode
        self.raw, self.dataset = self.lab / "raw/arm", self.lab / "out/lerobot/arm"
        self.raw.mkdir(parents=True, exist_ok=True)
        (self.raw / "dataset.yaml").write_text("fps: 30\n")
        (self.raw / "review.yaml").unlink(missing_ok=True)
        (self.lab / "robodata.yaml").write_text("raw: raw\noutput: out\nsettle_seconds: 0\n")
        self.count = len(os.listdir(self.raw)) - 1
        while self.count < count:
            self.record()
        ours("convert", self.raw, self.dataset, is_warm=True)

    def record(self) -> None:
        with h5py.File(self.raw / f"episode_{self.count}.hdf5", "w") as file:
            file.update(self._episode(self.count))
        self.count += 1

    def convert(self, converted: int) -> float:
        for _ in range(converted):
            self.record()
        return ours("convert", self.raw, self.dataset, expect={"converted": converted}, is_warm=True)

    def crop(self, **expect: int) -> float:
        return ours("crop", self.dataset, self.lab / "crop", "--resize", 16, 16, expect=expect, is_warm=True)


def tenfold(work: Path, repeats: int):
    sides = {}
    for count in (300, 3000):
        lab = Growing(work, count)
        lab.crop()
        sides[f"An append {count}"] = lambda lab=lab: lab.convert(1)
        sides[f"A crop's append {count}"] = lambda lab=lab: lab.crop(converted=1)
        sides[f"No change {count}"] = lambda lab=lab: lab.convert(0)
    times = alternating(repeats, **sides)
    for name in ("An append", "A crop's append", "No change"):
        yield compared(f"{name} at 3,000 episodes, against 300", times[f"{name} 3000"], times[f"{name} 300"])


def huge(work: Path, repeats: int):
    lab = Growing(work, MANY)
    commands = {
        "An append to 50,000 episodes": ("-m", "robodata_pipelines", "convert", lab.raw, lab.dataset),
        "The same as a Dagster run, with its checks": ("-c", _DAGSTER),
    }
    for name, command in commands.items():
        runs = []
        for _ in range(repeats):
            lab.record()
            runs.append(watched([sys.executable, *command], {"ROBODATA_CONFIG": str(lab.lab / "robodata.yaml")}))
            lab.convert(0)
        seconds, peaks = zip(*runs, strict=True)
        yield name, f"{span(seconds)}; {statistics.median(peaks):.0f} MB", "", ""
    yield "No change in those", span([lab.convert(0) for _ in range(repeats)]), "", ""


def clouds(work: Path, repeats: int):
    """Eight episodes fill a file, so both have as many in their last one."""
    few, many = (Growing(work, count, _cloud) for count in (42, 322))
    times = alternating(repeats, few=lambda: few.convert(1), many=lambda: many.convert(1))
    yield compared("An append beside 4 GB of point clouds, against 0.5 GB", times["many"], times["few"])
    for lab in (few, many):
        fresh(lab.lab)
