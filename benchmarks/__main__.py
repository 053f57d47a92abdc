"""Prints the table of docs/performance.md."""

import argparse
import importlib.metadata
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path

import loky

from benchmarks import bags, exporting, merging, reviewing, scale_out, workloads
from benchmarks.timing import fresh, medians, ours, peak_megabytes, peer

GROUPS = (
    "cameras",
    "longer",
    "jpeg",
    "pusht",
    "crop",
    "stats",
    "append",
    "merge",
    "export",
    "review",
    "bags",
    "memory",
    "scale",
)


def row(work: str, mine: str, theirs: str, ratio: str, target: str = "", holds: bool | None = None) -> None:
    verdict = "" if holds is None else "yes" if holds else "**no**"
    print(f"| {work} | {mine} | {theirs} | {ratio} | {target} | {verdict} |", flush=True)


def faster(work: str, mine: float, theirs: float, target: float | None = None) -> None:
    verdict = (f"{target}×", theirs / mine >= target) if target else ()
    row(work, f"{mine:.2f} s", f"{theirs:.1f} s", f"{theirs / mine:.2f}× faster", *verdict)


def within(work: str, mine: float, theirs: float, target: float, unit: str = "s") -> None:
    row(
        work,
        f"{mine:.2f} {unit}",
        f"{theirs:.2f} {unit}",
        f"{mine / theirs:.2f}×",
        f"≤ {target}×",
        mine / theirs <= target,
    )


class Bench:
    def __init__(self, options: argparse.Namespace, work: Path) -> None:
        self.options, self.work, self.out = options, work, work / "out"
        self.repeats = options.repeats

    def medians(self, **sides) -> dict[str, float]:
        slow = ("default", "streaming", "h264", "script", "peer", "av1", "bare_av1")
        return medians(self.repeats, dict.fromkeys(slow, self.options.slow_repeats or self.repeats), **sides)

    @cached_property
    def clips(self) -> list:
        paths = self.options.footage or [None]
        return [workloads.footage(paths[number % len(paths)], number) for number in range(2)]

    def recordings(self, name: str, episodes: int, steps: int = 200, jpeg: bool = False) -> Path:
        if not (self.work / name).exists():
            workloads.cameras(self.work / name, self.clips, episodes, steps, jpeg)
        return self.work / name

    @property
    def raw(self) -> Path:
        return self.recordings("cameras", self.options.episodes)

    def convert(self, source: Path, *flags: object, fps: int = 30, name: str = "out") -> float:
        return ours("convert", source, fresh(self.work / name), "--fps", fps, *flags, expect={"reused": 0})

    def write(self, source: Path, mode: str, fps: int = 30, name: str = "peer") -> float:
        return peer("write", source, fresh(self.work / name), fps, mode)["seconds"]

    def price(self, label: str, source: Path, mine: str, theirs: str) -> None:
        found = peer("quality", source, self.work / mine, self.work / theirs)
        for camera, psnr in found["psnr"][0].items():
            other = found["psnr"][1][camera]
            difference = f"{psnr - other:+.2f} dB"
            row(
                f"{label}: PSNR, {camera.split('.')[-1]}",
                f"{psnr:.2f} dB",
                f"{other:.2f} dB",
                difference,
                "≥ -0.3 dB",
                psnr >= other - 0.3,
            )
        within(f"{label}: size of the videos", *(size / 1e6 for size in found["bytes"]), 1.2, "MB")
        within(f"{label}: reading a random frame", *found["read_ms"], 1, "ms")

    def cameras(self) -> None:
        raw, cores = self.raw, loky.cpu_count()
        times = self.medians(
            ours=lambda: self.convert(raw, name="ours-h264"),
            bare=lambda: peer("bare", raw, fresh(self.out), cores)["seconds"],
            two=lambda: self.convert(raw, "--workers", 2),
            one=lambda: self.convert(raw, "--workers", 1),
            bare_one=lambda: peer("bare", raw, fresh(self.out), 1)["seconds"],
            av1=lambda: self.convert(raw, "--codec", "av1"),
            bare_av1=lambda: peer("bare", raw, fresh(self.out), cores, "av1")["seconds"],
            default=lambda: self.write(raw, "default", name="peer-av1"),
            streaming=lambda: self.write(raw, "streaming"),
            h264=lambda: self.write(raw, "h264"),
        )
        faster("Cameras, against lerobot's default writer", times["ours"], times["default"], 20)
        faster("Cameras, against its streaming writer", times["ours"], times["streaming"], 8)
        within("Cameras, against a bare encoder loop", times["ours"], times["bare"], 1.25)
        self.price("Cameras", raw, "ours-h264", "peer-av1")
        faster("AV1 on both sides, default writer", times["av1"], times["default"], 4)
        faster("AV1 on both sides, streaming writer", times["av1"], times["streaming"], 2)
        faster("The limit: a bare AV1 loop, streaming writer", times["bare_av1"], times["streaming"])
        faster("H.264 on both sides, streaming writer", times["ours"], times["h264"], 2)
        faster("Two workers against one", times["two"], times["one"], 1.8)
        faster(f"The limit: a bare loop in {cores} processes against one", times["bare"], times["bare_one"])

    def longer(self) -> None:
        """The two ratios that start-up weighs on, with the same episodes three times over."""
        raw, label = fresh(self.work / "longer"), f"{3 * self.options.episodes} episodes"
        workloads.repeated(self.raw, raw, 3)
        times = self.medians(
            two=lambda: self.convert(raw, "--workers", 2),
            bare=lambda: peer("bare", raw, fresh(self.out), 2)["seconds"],
            one=lambda: self.convert(raw, "--workers", 1),
        )
        within(f"{label}, against a bare encoder loop", times["two"], times["bare"], 1.25)
        faster(f"{label}, two workers against one", times["two"], times["one"], 1.8)

    def jpeg(self) -> None:
        raw = self.recordings("jpeg", self.options.episodes, jpeg=True)
        times = self.medians(ours=lambda: self.convert(raw), default=lambda: self.write(raw, "default"))
        faster("JPEG in HDF5, default writer", times["ours"], times["default"], 12)

    def pusht(self) -> None:
        raw = self.options.pusht or self.work / "pusht.zarr"
        if not raw.exists():
            workloads.record_buffer(raw, itertools.islice(workloads.pusht_episodes(None), 206))
        times = self.medians(ours=lambda: self.convert(raw, fps=10), default=lambda: self.write(raw, "default", 10))
        faster("Push-T, default writer", times["ours"], times["default"], 15)
        self.price("Push-T", raw, "out", "peer")

    def crop(self) -> None:
        source = self.work / "peer-av1"
        if not source.exists():
            self.write(self.raw, "streaming", name=source.name)
        times = self.medians(
            ours=lambda: ours("crop", source, fresh(self.out)),
            script=lambda: peer("crop", source, fresh(self.out))["seconds"],
        )
        faster("Crop 480×480 to 128×128, lerobot's script", times["ours"], times["script"], 5)

    def stats(self) -> None:
        workloads.table(self.work / "table.hdf5")
        self.convert(self.work / "table.hdf5", name="table")

        def copy() -> Path:
            """Without the manifest and the statistics, so that both sides compute and write in place."""
            return shutil.copytree(self.work / "table", fresh(self.out), ignore=shutil.ignore_patterns("robodata.json"))

        times = self.medians(
            ours=lambda: ours("stats", copy(), "--force"), peer=lambda: peer("stats", copy())["seconds"]
        )
        faster("Stats on 1,000,000 rows, `recompute_stats`", times["ours"], times["peer"], 5)

    def append(self) -> None:
        for label in ("zarr buffer", "HDF5 files"):
            episodes, numbers = workloads.pusht_episodes(self.options.pusht), itertools.count()
            many, lone = fresh(self.work / "many"), self.work / "lone"

            def add(folder: Path, new: list, label: str = label, numbers: itertools.count = numbers) -> None:
                if label == "zarr buffer":
                    workloads.record_buffer(folder / "buffer.zarr", new)
                for episode in new if label == "HDF5 files" else ():
                    workloads.record_file(folder / f"episode_{next(numbers)}.hdf5", episode)

            def alone(episodes=episodes, many: Path = many, lone: Path = lone, add=add) -> float:
                episode = next(episodes)
                for folder in (many, fresh(lone)):
                    add(folder, [episode])
                return self.convert(lone, fps=10)

            def again(converted: int, many: Path = many) -> float:
                return ours("convert", many, self.work / "many-out", "--fps", 10, expect={"converted": converted})

            add(many, itertools.islice(episodes, 500))
            self.convert(many, fps=10, name="many-out")
            times = self.medians(alone=alone, added=lambda: again(1), unchanged=lambda: again(0))
            within(f"One episode added to 500 ({label}), against it alone", times["added"], times["alone"], 2)
            within(f"Nothing changed in those 500 ({label}), against one alone", times["unchanged"], times["alone"], 1)

    def merge(self) -> None:
        for cells in merging.measure(self.work, self.clips, self.repeats):
            row(*cells)

    def export(self) -> None:
        for cells in exporting.measure(self.work, self.clips, self.repeats):
            row(*cells)

    def review(self) -> None:
        for work, mine, target in reviewing.measure(self.work, self.clips, self.repeats):
            row(work, mine, "", "", target)

    def bags(self) -> None:
        for cells in bags.measure(self.work, self.clips, self.repeats):
            row(*cells)

    def memory(self) -> None:
        base = self.recordings("few", 4)
        workloads.repeated(base, fresh(self.work / "tenfold"), 10)
        sources = {"few": base, "tenfold": self.work / "tenfold", "long": self.recordings("long", 2, 2000)}
        peaks = {name: peak_megabytes("convert", one, fresh(self.out), "--fps", 30) for name, one in sources.items()}
        row(
            "Memory of the largest process, 4 episodes of 200",
            f"{peaks['few']:.0f} MB",
            "",
            "",
            "< 500 MB",
            peaks["few"] < 500,
        )
        within("Memory at 40 episodes", peaks["tenfold"], peaks["few"], 1.2, "MB")
        within("Memory at 2,000 steps an episode", peaks["long"], peaks["few"], 1.2, "MB")

    def scale(self) -> None:
        for work, mine, local, cost in scale_out.measure(self.work, self.raw, self.options.pusht, self.repeats):
            row(work, f"{mine:.2f} s", f"{local:.2f} s", f"{1000 * cost:+.0f} ms an episode")


def main() -> None:
    samples = Path(os.environ.get("ROBODATA_SAMPLES", "/nonexistent")) / "pusht/pusht_cchi_v7_replay.zarr"
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument("footage", nargs="*", type=Path, help="one or two videos; generated if there are none")
    parser.add_argument("--pusht", type=Path, default=samples if samples.exists() else None, help="its .zarr")
    parser.add_argument("--only", default=",".join(GROUPS), help="some of: %(default)s")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--slow-repeats", type=int, help="for lerobot's runs and AV1, which take most of an hour")
    parser.add_argument("--episodes", type=int, default=12)
    parser.add_argument("--work", type=Path, help="a folder with 20 GB free, whose inputs are kept for the next run")
    options = parser.parse_args()
    if sys.version_info < (3, 12):
        other = Path(".venv-other/bin/python")
        if not other.exists():
            sys.exit("The newest lerobot needs Python 3.12 or later: make bench OTHER_PYTHON=...")
        sys.exit(subprocess.call([other, "-m", "benchmarks", *sys.argv[1:]]))
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("lerobot", "av"))
    print(f"{loky.cpu_count()} cores, {versions}, medians of {options.repeats}")
    print(f"lerobot's runs and AV1: medians of {options.slow_repeats or options.repeats}")
    footage = ", ".join(path.name for path in options.footage) or "generated"
    print(f"Footage: {footage}. Push-T: {'real' if options.pusht else 'generated'}.\n")
    print("| Work | robodata | Compared with | Ratio | Target | Holds |\n|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.work or Path(temporary)).absolute()
        work.mkdir(parents=True, exist_ok=True)
        os.environ["HF_DATASETS_CACHE"] = temporary
        bench = Bench(options, work)
        for group in options.only.split(","):
            getattr(bench, group)()


main()
