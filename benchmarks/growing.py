"""What an append costs as a dataset grows: in episodes, and in gigabytes of point clouds."""

import os
import statistics
import sys
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from benchmarks.timing import ROBODATA, alternating, compared, fresh, ours, span, watched

STEPS, MANY = 30, 50_000
_DAGSTER = """
import dagster as dg
from robodata_pipelines.definitions import defs
instance = dg.DagsterInstance.ephemeral()
instance.add_dynamic_partitions("datasets", ["arm"])
run = defs.resolve_job_def("build_dataset").execute_in_process(instance=instance, partition_key="arm")
checks = run.get_asset_check_evaluations()
assert len(run.get_asset_materialization_events()) == len(checks) == 4
assert all(check.passed for check in checks if check.check_name != "data_quality")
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

    def derive(self, command: str, *flags: object, **expect: int) -> float:
        return ours(command, self.dataset, self.lab / command, *flags, expect=expect, is_warm=True)


def tenfold(work: Path, repeats: int):
    sides, derived = {}, {"A crop's": ("crop", "--resize", 16, 16), "A merge's": ("merge",)}
    for count in (300, 3000):
        lab = Growing(work, count)
        sides["An append", count] = partial(lab.convert, 1)
        for name, command in derived.items():
            lab.derive(*command)
            sides[f"{name} append", count] = partial(lab.derive, *command, converted=1)
        sides["No change", count] = partial(lab.convert, 0)
    times = alternating(repeats, **{f"{name} {count}": side for (name, count), side in sides.items()})
    for name in dict.fromkeys(name for name, _ in sides):
        yield compared(f"{name} at 3,000 episodes, against 300", times[f"{name} 3000"], times[f"{name} 300"])


def exports(work: Path, repeats: int):
    def append(lab: Growing) -> float:
        lab.convert(1)
        return lab.derive("export", converted=1)

    few, many = (Growing(work, count) for count in (300, 3000))
    for lab in (few, many):
        lab.derive("export")
    times = alternating(repeats, few=partial(append, few), many=partial(append, many))
    yield compared("An export's append at 3,000 episodes, against 300", times["many"], times["few"])


def huge(work: Path, repeats: int):
    lab = Growing(work, MANY)
    environment = {"ROBODATA_CONFIG": str(lab.lab / "robodata.yaml")}
    commands = {
        "An append to 50,000 episodes": [ROBODATA, "convert", lab.raw, lab.dataset],
        "The same as a Dagster run of all assets and checks": [sys.executable, "-c", _DAGSTER],
    }
    for name, command in commands.items():
        # Dagster's first run makes the crop. And the first append by other code than before measures every table.
        lab.record()
        watched(command, environment)
        runs = []
        for _ in range(repeats):
            lab.record()
            runs.append(watched(command, environment))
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
