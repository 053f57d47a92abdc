"""RLDS with the keys of DROID, and its three JPEG cameras of 180×320."""

import itertools
import json
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from benchmarks.timing import OFFLINE, ROBODATA, alternating, compared, faster, fresh, watched
from tests.support.rlds import droid, write_rlds

SIZE, STEPS, SHARDS = (180, 320), 200, 4


def write(folder: Path, clips: list, episodes: int, steps: int = STEPS) -> Path:
    """With a sensor's noise of two levels. The third camera is the first one's mirror image."""
    rng = np.random.default_rng(0)
    small = [[cv2.resize(frame[60:420], SIZE[::-1], interpolation=cv2.INTER_AREA) for frame in clip] for clip in clips]
    small.append([frame[:, ::-1] for frame in small[0]])
    noise = np.rint(rng.normal(0, 2, (31, *SIZE, 3))).astype(np.int16)

    def episode(number: int) -> dict:
        parts = (
            itertools.islice(itertools.cycle(clip + clip[::-1]), 31 * number, 31 * number + steps) for clip in small
        )
        cameras = [[np.uint8(np.clip(frame + rng.choice(noise), 0, 255)) for frame in part] for part in parts]
        return droid(number, steps, cameras)

    shards = np.array_split(np.arange(episodes), min(SHARDS, episodes))
    return write_rlds(folder, "droid", train=[map(episode, numbers.tolist()) for numbers in shards])[0].parent


def measure(clips: list, repeats: int, episodes: int, tensorflow: Path):
    if not (packages := next(tensorflow.absolute().glob("lib/*/site-packages"), None)):
        sys.exit(f"There is no environment with tensorflow-datasets at {tensorflow}. `make bench` installs one.")
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as temporary:
        work, peaks = Path(temporary), {"ours": [], "peer": []}
        source, out, report = write(work / "droid", clips, episodes), work / "out", work / "seconds.json"

        def run(side: str, *words: object) -> float:
            fresh(out)
            seconds, peak = watched(list(words), OFFLINE)
            if json.loads((out / "meta/info.json").read_text())["total_frames"] != episodes * STEPS:
                sys.exit(f"{words} left frames out")
            peaks[side].append(peak)
            return json.loads(report.read_text()) if side == "peer" else seconds

        times = alternating(
            repeats,
            ours=lambda: run("ours", ROBODATA, "convert", source, out, "--fps", 15),
            peer=lambda: run("peer", sys.executable, "-m", "benchmarks.rlds_peer", packages, source, out, report),
        )
    yield faster("RLDS, against tensorflow-datasets into lerobot's default writer", times["ours"], times["peer"])
    yield compared("RLDS: memory", peaks["ours"], peaks["peer"], "MB")
