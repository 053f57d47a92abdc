"""A merge of 1,000 episodes with two cameras, from four datasets."""

import itertools
import os
import shutil
from pathlib import Path

import cv2
import h5py
import numpy as np

from benchmarks.timing import alternating, compared, copying, faster, fresh, ours, peak_megabytes, peer
from benchmarks.workloads import CAMERAS

MEMBERS, EPISODES, STEPS, SIZE, TAKES = 4, 250, 100, (240, 320), 5


def _record(folder: Path, number: int) -> None:
    """Each episode has numbers of its own. Its pictures are a link to one of a few takes."""
    rng = np.random.default_rng(number)
    with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
        for key in ("action", "observations/qpos"):
            file[key] = rng.normal(size=(STEPS, 14)).astype(np.float32)
        for name in CAMERAS:
            file[f"observations/images/{name}"] = h5py.ExternalLink(f"take_{number % TAKES}.h5", name)


def build_members(work: Path, clips: list) -> list[Path]:
    members, rng = [work / f"member-{number}" for number in range(MEMBERS)], np.random.default_rng(0)
    for number, member in ((number, member) for number, member in enumerate(members) if not member.exists()):
        raw = fresh(work / f"raw-{member.name}")
        raw.mkdir()
        for take in range(TAKES):
            with h5py.File(raw / f"take_{take}.h5", "w") as file:
                for name, clip in zip(CAMERAS, clips, strict=True):
                    frames = np.stack([cv2.resize(frame, SIZE[::-1]) for frame in clip[50 * take : 50 * take + STEPS]])
                    file[name] = np.clip(frames + rng.normal(0, 2, frames.shape), 0, 255).astype(np.uint8)
        for episode in range(EPISODES):
            _record(raw, number * EPISODES + episode)
        ours("convert", raw, member, "--fps", 30)
    return members


def measure(work: Path, clips: list, repeats: int):
    members, out = build_members(work, clips), work / "merged"
    foreign = [
        shutil.copytree(
            member,
            fresh(work / f"foreign-{member.name}"),
            ignore=shutil.ignore_patterns("robodata*"),
            copy_function=os.link,
        )
        for member in members
    ]
    times = alternating(
        repeats,
        {"foreign": 1},
        peer=lambda: peer("merge", *members, fresh(work / "out"))["seconds"],
        copy=lambda: copying(members, fresh(work / "out")),
        foreign=lambda: ours("merge", *foreign, fresh(work / "out")),
        ours=lambda: ours("merge", *members, fresh(out), expect={"episodes": MEMBERS * EPISODES}),
    )
    grown, lone = (shutil.copytree(members[-1], fresh(work / "grown" / members[-1].name)), fresh(work / "lone"))
    raw = shutil.copytree(work / f"raw-{grown.name}", fresh(work / "grown/raw"), copy_function=os.link)
    members, numbers = [*members[:-1], grown], itertools.count(MEMBERS * EPISODES, TAKES)
    shutil.copytree(raw, lone, ignore=shutil.ignore_patterns("episode_*", "take_[1-9]*"), copy_function=os.link)
    ours("convert", raw, grown, "--fps", 30)
    ours("merge", *members, out)

    def alone() -> float:
        for old in lone.glob("episode_*"):
            old.unlink()
        number = next(numbers)
        for folder in (raw, lone):
            _record(folder, number)
        ours("convert", raw, grown, "--fps", 30)
        return ours("convert", lone, fresh(work / "out"), "--fps", 30)

    times |= alternating(repeats, alone=alone, added=lambda: ours("merge", *members, out, expect={"converted": 1}))
    size = sum(file.stat().st_size for file in out.rglob("*")) / 1e6
    yield faster(f"Merge of {size:,.0f} MB, lerobot's merge", times["ours"], times["peer"])
    yield compared("The same, against copying the files", times["ours"], times["copy"])
    yield faster("The same from another writer, whose pictures are sampled", times["foreign"], times["peer"])
    yield compared("One episode added to that merge, against converting it alone", times["added"], times["alone"])
    yield "Memory of that merge", f"{peak_megabytes('merge', *members, fresh(out)):.0f} MB", "", ""
