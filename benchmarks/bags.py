"""MCAP files with two JPEG cameras at 30 Hz, joints at 100 Hz and commands at 50 Hz."""

from pathlib import Path

import h5py
import numpy as np

from benchmarks import workloads
from benchmarks.timing import alternating, compared, faster, fresh, ours, peak_megabytes, peer
from tests.support.timed import Bag

EPISODES, STEPS = 6, 200
TAKES, TAKE_STEPS = 50, 90
JOINTS = [f"joint_{number}" for number in range(14)]


def _add_episode(bag: Bag, path: Path, start: int, rng: np.random.Generator) -> int:
    """The pictures of an HDF5 file, with joints, from `start` on. It returns the time at which they end."""
    with h5py.File(path) as file:
        steps = len(file["action"])
        for name, rows in file["observations/images"].items():
            for step, row in enumerate(rows):
                time = start + round((0.02 + step / 30 + rng.uniform(0, 0.004)) * 1e9)
                message = bag.new("sensor_msgs/CompressedImage", bag.header(time), "jpeg", np.trim_zeros(row, "b"))
                bag.add(f"/{name}/image_raw/compressed", time, message)
    for topic, rate in (("/joint_states", 100), ("/joint_commands", 50)):
        for step in range(steps * rate // 30 + 5):
            bag.add_joints(topic, start + step * 10**9 // rate, JOINTS, rng.normal(size=14))
    return start + steps * 10**9 // 30


def _as_bags(source: Path, folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for path in () if folder.exists() else sorted(source.glob("*.hdf5")):
        _add_episode(bag := Bag("mcap"), path, 0, rng)
        bag.messages.sort()
        bag.write(folder, path.stem)
    return folder


def _as_shift(source: Path, folder: Path) -> Path:
    """One bag, with a pause of two seconds after each take."""
    bag, rng, start = Bag("mcap"), np.random.default_rng(0), 0
    for path in sorted(source.glob("*.hdf5")):
        stop = _add_episode(bag, path, start, rng)
        for time, is_on in ((start, True), (stop, False)):
            bag.add("/pedal", time, bag.new("std_msgs/Bool", is_on))
        start = stop + 2 * 10**9
    bag.messages.sort()
    bag.write(folder, "shift")
    (folder / "dataset.yaml").write_text("episodes: {while: pedal/data}")
    return folder


def _recordings(work: Path, clips: list, episodes: int, steps: int) -> tuple[Path, Path]:
    if not (arrays := work / f"jpeg-{episodes}x{steps}").exists():
        workloads.cameras(arrays, clips, episodes, steps, jpeg=True)
    return arrays, _as_bags(arrays, work / f"bags-{episodes}x{steps}")


def measure(work: Path, clips: list, repeats: int):
    (arrays, bags), out = _recordings(work, clips, EPISODES, STEPS), work / "out"
    times = alternating(
        repeats,
        bags=lambda: ours("convert", bags, fresh(out), "--fps", 30, expect={"episodes": EPISODES}),
        arrays=lambda: ours("convert", arrays, fresh(out), "--fps", 30),
        peer=lambda: peer("write", bags, fresh(out), 30, "default")["seconds"],
    )
    yield compared("Bags, against the same JPEGs in HDF5", times["bags"], times["arrays"])
    yield faster("Bags, against a loop of `mcap` into lerobot's default writer", times["bags"], times["peer"])
    peak = peak_megabytes("convert", _recordings(work, clips, 1, 10 * STEPS)[1], fresh(out), "--fps", 30)
    yield "Memory for a bag of ten times the length", f"{peak:.0f} MB", "", ""


def measure_shift(work: Path, clips: list, repeats: int):
    (arrays, bags), out = _recordings(work, clips, TAKES, TAKE_STEPS), work / "out"
    shift = work / "shift" if (work / "shift").exists() else _as_shift(arrays, work / "shift")
    times = alternating(
        repeats,
        shift=lambda: ours("convert", shift, fresh(out), "--fps", 30, expect={"episodes": TAKES}),
        bags=lambda: ours("convert", bags, fresh(out), "--fps", 30, expect={"episodes": TAKES}),
    )
    yield compared(f"A shift of {TAKES} episodes, against a bag for each", times["shift"], times["bags"])
    yield "Memory for that shift", f"{peak_megabytes('convert', shift, fresh(out), '--fps', 30):.0f} MB", "", ""
