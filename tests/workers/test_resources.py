"""Memory stays flat, and builds share the machine's cores."""

import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import h5py
import numpy as np
import pytest

from robodata_pipelines.workers.pools import open_workers
from tests.support.reading import convert
from tests.support.recordings import add_aloha, paint, vectors

pytestmark = pytest.mark.slow
PEAK = """
import sys, robodata_pipelines
robodata_pipelines.convert(sys.argv[1], sys.argv[1] + "-out", fps=30, workers=0)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_memory_grows_with_neither_the_episodes_nor_their_length(tmp_path):
    def peak(name, episodes, length):
        (folder := tmp_path / name).mkdir()
        with h5py.File(folder / "0.h5", "w") as file:
            file["action"] = vectors(0, length)
            pictures = file.create_dataset(
                "top", (length, 240, 320, 3), "u1", chunks=(1, 240, 320, 3), compression="lzf"
            )
            for start in range(0, length, 50):
                pictures[start : start + 50] = paint(range(start, start + 50), (240, 320))
        for number in range(1, episodes):
            os.link(folder / "0.h5", folder / f"{number}.h5")
        return int(subprocess.run([sys.executable, "-c", PEAK, folder], capture_output=True, check=True).stdout)

    base = peak("base", 2, 100)
    assert max(peak("many", 20, 100), peak("long", 1, 1000)) < 1.2 * base


def test_large_episodes_are_divided_among_workers_but_count_and_fail_whole(raw):
    for episode in range(3):
        wrist = np.full((40, 480, 640), 0.5, np.float16)[..., None].repeat(3, 3)
        wrist[17] = 200 if episode == 1 else 0.5
        add_aloha(raw, episode, 40, **{"observations/images/wrist": wrist})
    reports = []
    output = convert(raw, settings={"cameras": {"wrist": {"pixel_range": 1}}}, workers=2, progress=reports.append)
    assert [(report.done, report.total) for report in reports if report.stage == "Encoding episodes"] == [
        (n, 3) for n in range(4)
    ]
    assert [(bad.source, "row 17" in bad.reason) for bad in output.result.rejected] == [("episode_1.hdf5", True)]
    assert output.holds([(0, 40), (2, 40)])


@dataclass
class Nap:
    subject: str = "a nap"

    def __call__(self):
        started = time.monotonic()
        time.sleep(0.1)
        return started, time.monotonic()


def test_two_builds_on_a_machine_of_one_core_take_turns(tmp_path, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def build(_):
        with open_workers(None, None) as workers:
            return workers.map([Nap()] * 15)

    with ThreadPoolExecutor(2) as threads:
        spans = sorted(span for spans in threads.map(build, range(2)) for span in spans)
    assert len(spans) == 30
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
