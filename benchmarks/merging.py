"""Merges of four datasets with two cameras: many small episodes, gigabytes of video, and another writer's."""

import itertools
import os
import shutil
from pathlib import Path

from benchmarks.members import LARGE, MEMBERS, SMALL
from benchmarks.timing import alternating, compared, copying, faster, fresh, ours, peak_megabytes, peer, span


def _megabytes(folder: Path, most_links: float = float("inf")) -> float:
    files = (file.stat() for file in folder.rglob("*") if file.is_file())
    return sum(file.st_size for file in files if file.st_nlink <= most_links) / 1e6


def small(work: Path, clips: list, repeats: int):
    members, out, count = SMALL.build(work, clips), work / "merged", MEMBERS * SMALL.episodes
    times = alternating(
        repeats,
        peer=lambda: peer("merge", *members, fresh(work / "out"))["seconds"],
        ours=lambda: ours("merge", *members, fresh(out), expect={"episodes": count}),
    )
    yield faster(f"Merge of {count:,} small episodes, lerobot's merge", times["ours"], times["peer"])
    yield "Memory of that merge", f"{peak_megabytes('merge', *members, fresh(out)):.0f} MB", "", ""


def added(work: Path, clips: list, repeats: int):
    members, out = SMALL.build(work, clips), fresh(work / "merged")
    grown, lone = (shutil.copytree(members[-1], fresh(work / "grown" / members[-1].name)), fresh(work / "lone"))
    raw = shutil.copytree(work / f"raw-{grown.name}", fresh(work / "grown/raw"), copy_function=os.link)
    members, numbers = [*members[:-1], grown], itertools.count(MEMBERS * SMALL.episodes, SMALL.takes)
    shutil.copytree(raw, lone, ignore=shutil.ignore_patterns("episode_*", "*take-[1-9]*"), copy_function=os.link)
    ours("convert", raw, grown, "--fps", 30)
    ours("merge", *members, out)

    def alone() -> float:
        for old in lone.glob("episode_*"):
            old.unlink()
        number = next(numbers)
        for folder in (raw, lone):
            SMALL.record(folder, number)
        ours("convert", raw, grown, "--fps", 30)
        return ours("convert", lone, fresh(work / "out"), "--fps", 30)

    times = alternating(repeats, alone=alone, added=lambda: ours("merge", *members, out, expect={"converted": 1}))
    yield compared("One episode added to that merge, against converting it alone", times["added"], times["alone"])


def large(work: Path, clips: list, repeats: int):
    members, out, count = LARGE.build(work, clips), work / "merged", MEMBERS * LARGE.episodes
    times = alternating(
        repeats,
        copy=lambda: copying(members, fresh(work / "out")),
        merge=lambda: ours("merge", *members, fresh(out), expect={"episodes": count}),
        export=lambda: ours("export", out, fresh(work / "out"), expect={"episodes": count}),
        bare=lambda: peer("cut", LARGE.steps, out, fresh(work / "out"))["seconds"],
    )
    fresh(work / "out")
    size, own = _megabytes(out), _megabytes(out, most_links=1)
    yield compared(f"Merge of {size:,.0f} MB in {count} episodes, against `cp -r`", times["merge"], times["copy"])
    yield "The space that it adds", f"{own:.1f} MB", f"{size:,.0f} MB", span([100 * own / size], "%")
    yield compared("Its export, against `cp -r`", times["export"], times["copy"])
    yield compared("A bare loop that only cuts its videos, against `cp -r`", times["bare"], times["copy"])


def foreign(work: Path, clips: list, repeats: int):
    """Two of the small members, without their manifests."""
    unnamed, out, few = shutil.ignore_patterns("robodata*"), work / "out", work / "few-frames.yaml"
    members = [
        shutil.copytree(member, fresh(work / f"foreign-{member.name}"), ignore=unnamed, copy_function=os.link)
        for member in SMALL.build(work, clips)[:2]
    ]
    few.write_text("stats: {video_frames_per_episode: 2}\n")
    times = alternating(
        repeats,
        {"bare": 1},
        peer=lambda: peer("merge", *members, fresh(out))["seconds"],
        ours=lambda: ours("merge", *members, fresh(out), expect={"episodes": 2 * SMALL.episodes}),
        few=lambda: ours("merge", *members, fresh(out), "--config", few),
        bare=lambda: peer("sample", SMALL.steps, *members)["seconds"],
    )
    name = f"First merge of {2 * SMALL.episodes} episodes of another writer"
    yield compared(f"{name}, against lerobot's merge", times["ours"], times["peer"])
    yield compared("The same with statistics from 2 frames an episode", times["few"], times["peer"])
    yield compared("A bare loop that only decodes the 32 frames, against lerobot's merge", times["bare"], times["peer"])
