"""Folders of JPEGs beside a CSV: their conversion, and what a million of them cost when nothing has changed."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import h5py
import numpy as np

from benchmarks import workloads
from benchmarks.timing import ROBODATA, alternating, compared, fresh, ours, peak_megabytes, span, watched

STEPS, LONG_STEPS = 200, 1000
_TICKS = """
import json, time
import dagster as dg
from robodata_pipelines.definitions import defs
from robodata_pipelines.orchestration.triggers import new_episodes_sensor

def until_answered(instance):
    ticks, started = [], time.perf_counter()
    while True:
        reference = instance.get_ref()
        with dg.build_sensor_context(instance_ref=reference, definitions=defs, resources=defs.resources) as context:
            tick_started = time.perf_counter()
            requests = new_episodes_sensor.evaluate_tick(context).run_requests
            ticks.append(time.perf_counter() - tick_started)
        if requests:
            return max(ticks), time.perf_counter() - started
        time.sleep(1)

with dg.instance_for_test() as instance:
    print(json.dumps(until_answered(instance)))
"""


def _write_csv(file: Path, state: np.ndarray, action: np.ndarray) -> None:
    headings = [f"{name}_{joint}" for name in ("joint", "action") for joint in range(state.shape[1])]
    np.savetxt(file, np.hstack([state, action]), "%.7g", ",", header=",".join(headings), comments="")


def _as_folders(source: Path, raw: Path) -> Path:
    """The same pictures as in the HDF5 files."""
    for path in source.glob("*.hdf5"):
        with h5py.File(path) as file:
            for name, rows in file["observations/images"].items():
                (folder := raw / path.stem / name).mkdir(parents=True)
                for step, row in enumerate(rows):
                    (folder / f"{step:06}.jpg").write_bytes(np.trim_zeros(row, "b").tobytes())
            _write_csv(raw / path.stem / "data.csv", file["observations/qpos"][:], file["action"][:])
    return raw


def _many(lab: Path, pictures: int) -> Path:
    """Hard links to a thousand small pictures. Few become frames, which only shortens the first build."""
    raw, rng = lab / "raw/arm", np.random.default_rng(0)
    (originals := lab / "pictures").mkdir(parents=True)
    for step in range(LONG_STEPS):
        cv2.imwrite(str(originals / f"{step}.jpg"), rng.integers(0, 255, (32, 32, 3), np.uint8))
    for episode in range(max(1, pictures // (2 * LONG_STEPS))):
        for camera in workloads.CAMERAS:
            (folder := raw / f"episode_{episode}/{camera}").mkdir(parents=True)
            for step in range(LONG_STEPS):
                os.link(f"{originals}/{step}.jpg", f"{folder}/{step:06}.jpg")
        _write_csv(folder.with_name("data.csv"), *rng.normal(size=(2, LONG_STEPS, 2)))
    (raw / "dataset.yaml").write_text("fps: 100\nevery_nth: 100\ncrop: false\n")
    (lab / "robodata.yaml").write_text("raw: raw\noutput: out\nsettle_seconds: 0\n")
    return raw


def measure(clips: list, repeats: int, episodes: int, pictures: int):
    with tempfile.TemporaryDirectory(prefix="folders-", dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as work:
        yield from _converting(Path(work), clips, repeats, episodes)
        yield from _unchanged(Path(work) / "lab", repeats, pictures)


def _converting(work: Path, clips: list, repeats: int, episodes: int):
    workloads.cameras(arrays := work / "arrays", clips, episodes, STEPS, jpeg=True)
    folders, out = _as_folders(arrays, work / "folders"), work / "out"
    times = alternating(
        repeats,
        folders=lambda: ours("convert", folders, fresh(out), "--fps", 30, expect={"frames": episodes * STEPS}),
        arrays=lambda: ours("convert", arrays, fresh(out), "--fps", 30, expect={"frames": episodes * STEPS}),
    )
    yield compared("Folders of JPEGs, against the same JPEGs in HDF5", times["folders"], times["arrays"])
    yield "Memory for those folders", f"{peak_megabytes('convert', folders, fresh(out), '--fps', 30):.0f} MB", "", ""


def _unchanged(lab: Path, repeats: int, pictures: int):
    raw, environment = _many(lab, pictures), {"ROBODATA_CONFIG": str(lab / "robodata.yaml")}
    watched([ROBODATA, "build"], environment)
    peaks = []

    def build() -> float:
        seconds, peak = watched([ROBODATA, "build"], environment)
        peaks.append(peak)
        return seconds

    def convert() -> float:
        return ours("convert", raw, lab / "out/lerobot/arm", expect={"converted": 0}, is_warm=True)

    times = alternating(repeats, convert=convert, build=build)
    yield f"No change in {pictures:,} picture files, `convert`", span(times["convert"]), "", ""
    yield "The same, `build`", f"{span(times['build'])}; {max(peaks):.0f} MB", "", ""
    # A file of its own, so that only one episode changes.
    (picture := raw / "episode_0/wrist/000001.jpg").unlink()
    picture.write_bytes((lab / "pictures/0.jpg").read_bytes())
    command = [sys.executable, "-c", _TICKS]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True, timeout=300)
    longest, noticed = json.loads(done.stdout.splitlines()[-1])
    yield "The sensor on those: its longest tick", span([longest]), "", ""
    yield "Until it has listed them and requests a run", span([noticed]), "", ""
