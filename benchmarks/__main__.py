"""Prints the table of docs/performance.md."""

import argparse
import importlib.metadata
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import loky

from benchmarks import bags, depth, folders, growing, merging, reviewing, rlds, robot, scale_out, workloads
from benchmarks.timing import (
    Row,
    alternating,
    compared,
    faster,
    fresh,
    importing,
    ours,
    peak_megabytes,
    peer,
    span,
    timed,
)

GROUPS = (
    "start cameras jpeg pusht depth bags shift rlds folders "
    "crop stats merge added large foreign robot tenfold export clouds huge server review memory scale"
)


class Bench:
    """Each group is a method that yields its rows."""

    def __init__(self, options: argparse.Namespace, work: Path) -> None:
        self.options, self.work, self.out = options, work, work / "out"
        self.repeats = options.repeats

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

    def price(self, label: str, source: Path, mine: str, theirs: str) -> Iterator[Row]:
        found = peer("quality", source, self.work / mine, self.work / theirs)
        for camera, psnr in found["psnr"][0].items():
            other = found["psnr"][1][camera]
            yield (
                f"{label}: PSNR, {camera.split('.')[-1]}",
                f"{psnr:.2f} dB",
                f"{other:.2f} dB",
                f"{psnr - other:+.2f} dB",
            )
        yield compared(f"{label}: size of the videos", *([size / 1e6] for size in found["bytes"]), "MB")
        yield compared(f"{label}: reading a random frame", *found["read_ms"], "ms")

    def start(self) -> Iterator[Row]:
        small = fresh(self.work / "small")
        workloads.record_file(small / "episode_0.hdf5", next(workloads.pusht_episodes(self.options.pusht)))
        times = alternating(
            9, help=lambda: timed("--help"), small=lambda: self.convert(small, fps=10), imports=importing
        )
        yield "`robodata --help`", span(times["help"]), "", ""
        yield compared("One episode of Push-T, against importing five libraries", times["small"], times["imports"])

    def cameras(self) -> Iterator[Row]:
        raw, cores = self.raw, loky.cpu_count()
        times = alternating(
            self.repeats,
            default=lambda: self.write(raw, "default", name="peer-av1"),
            ours=lambda: self.convert(raw, name="ours-h264"),
            streaming=lambda: self.write(raw, "streaming"),
            h264=lambda: self.write(raw, "h264"),
            bare=lambda: peer("bare", raw, fresh(self.out), cores)["seconds"],
            single=lambda: self.convert(raw, "--workers", 1),
            av1=lambda: self.convert(raw, "--codec", "av1"),
        )
        yield faster("Cameras, against lerobot's default writer", times["ours"], times["default"])
        yield faster("Cameras, against its streaming writer", times["ours"], times["streaming"])
        yield faster("AV1 on both sides, default writer", times["av1"], times["default"])
        yield faster("AV1 on both sides, streaming writer", times["av1"], times["streaming"])
        yield faster("H.264 on both sides, streaming writer", times["ours"], times["h264"])
        yield compared("Cameras, against a bare encoder loop", times["ours"], times["bare"])
        yield faster(f"{cores} workers against one", times["ours"], times["single"])
        yield from self.price("Cameras", raw, "ours-h264", "peer-av1")

    def jpeg(self) -> Iterator[Row]:
        raw = self.recordings("jpeg", self.options.episodes, jpeg=True)
        times = alternating(self.repeats, ours=lambda: self.convert(raw), default=lambda: self.write(raw, "default"))
        yield faster("JPEG in HDF5, default writer", times["ours"], times["default"])

    def pusht(self) -> Iterator[Row]:
        raw = self.options.pusht or self.work / "pusht.zarr"
        if not raw.exists():
            workloads.record_buffer(raw, itertools.islice(workloads.pusht_episodes(None), 206))
        times = alternating(
            self.repeats, ours=lambda: self.convert(raw, fps=10), default=lambda: self.write(raw, "default", 10)
        )
        yield faster("Push-T, default writer", times["ours"], times["default"])
        yield from self.price("Push-T", raw, "out", "peer")

    def depth(self) -> Iterator[Row]:
        return depth.measure(self.work, self.clips, self.repeats, self.options.release)

    def bags(self) -> Iterator[Row]:
        return bags.measure(self.work, self.clips, self.repeats)

    def shift(self) -> Iterator[Row]:
        return bags.measure_shift(self.work, self.clips, self.repeats)

    def folders(self) -> Iterator[Row]:
        return folders.measure(self.clips, self.repeats, min(self.options.episodes, 6), self.options.pictures)

    def rlds(self) -> Iterator[Row]:
        return rlds.measure(self.clips, self.repeats, self.options.episodes, self.options.tensorflow)

    def crop(self) -> Iterator[Row]:
        source = self.work / "peer-av1"
        if not source.exists():
            self.write(self.raw, "streaming", name=source.name)
        times = alternating(
            self.repeats,
            ours=lambda: ours("crop", source, fresh(self.out)),
            script=lambda: peer("crop", source, fresh(self.out))["seconds"],
        )
        yield faster("Crop 480×480 to 128×128, lerobot's script", times["ours"], times["script"])

    def stats(self) -> Iterator[Row]:
        workloads.table(self.work / "table.hdf5")
        self.convert(self.work / "table.hdf5", name="table")

        def copy() -> Path:
            """Without the manifest and the statistics, so that both sides compute and write in place."""
            return shutil.copytree(self.work / "table", fresh(self.out), ignore=shutil.ignore_patterns("robodata.json"))

        times = alternating(
            self.repeats,
            ours=lambda: ours("stats", copy(), "--force", "--quantiles", "exact"),
            peer=lambda: peer("stats", copy())["seconds"],
        )
        yield faster("Exact statistics of 1,000,000 rows, `recompute_stats`", times["ours"], times["peer"])

    def merge(self) -> Iterator[Row]:
        return merging.small(self.work, self.clips, self.repeats)

    def added(self) -> Iterator[Row]:
        return merging.added(self.work, self.clips, self.repeats)

    def large(self) -> Iterator[Row]:
        return merging.large(self.work, self.clips, self.repeats)

    def foreign(self) -> Iterator[Row]:
        return merging.foreign(self.work, self.clips, self.repeats)

    def export(self) -> Iterator[Row]:
        return growing.exports(self.work, self.repeats)

    def robot(self) -> Iterator[Row]:
        return robot.measure(self.work, self.clips)

    def tenfold(self) -> Iterator[Row]:
        return growing.tenfold(self.work, self.repeats)

    def clouds(self) -> Iterator[Row]:
        return growing.clouds(self.work, self.repeats)

    def huge(self) -> Iterator[Row]:
        return growing.huge(self.work, self.repeats)

    def server(self) -> Iterator[Row]:
        return reviewing.server(self.work, self.repeats)

    def review(self) -> Iterator[Row]:
        return reviewing.measure(self.work, self.repeats)

    def memory(self) -> Iterator[Row]:
        base = self.recordings("few", 4)
        workloads.repeated(base, fresh(self.work / "tenfold"), 10)
        sources = {"few": base, "tenfold": self.work / "tenfold", "long": self.recordings("long", 2, 2000)}
        peaks = {name: [peak_megabytes("convert", raw, fresh(self.out), "--fps", 30)] for name, raw in sources.items()}
        yield compared("Memory at 40 camera episodes, against 4", peaks["tenfold"], peaks["few"], "MB")
        yield compared("Memory at 2,000 steps an episode, against 200", peaks["long"], peaks["few"], "MB")

    def scale(self) -> Iterator[Row]:
        return scale_out.measure(self.work, self.raw, self.options.pusht, self.repeats)


def main() -> None:
    samples = Path(os.environ.get("ROBODATA_SAMPLES", "/nonexistent")) / "pusht/pusht_cchi_v7_replay.zarr"
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument("footage", nargs="*", type=Path, help="one or two videos; generated if there are none")
    parser.add_argument("--pusht", type=Path, default=samples if samples.exists() else None, help="its .zarr")
    parser.add_argument("--only", default=GROUPS.replace(" ", ","), help="some of: %(default)s")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--release", default="d993117", help="the commit that depth is compared with")
    parser.add_argument("--episodes", type=int, default=12)
    parser.add_argument("--pictures", type=int, default=1_000_000, help="how many files the group `folders` lists")
    parser.add_argument("--tensorflow", type=Path, default=Path(".tools/tensorflow"), help="an environment with it")
    parser.add_argument("--work", type=Path, help="a folder with 40 GB free, whose inputs are kept for the next run")
    options = parser.parse_args()
    if sys.version_info < (3, 12):
        other = Path(".venv-other/bin/python")
        if not other.exists():
            sys.exit("The newest lerobot needs Python 3.12 or later: make bench OTHER_PYTHON=...")
        sys.exit(subprocess.call([other, "-m", "benchmarks", *sys.argv[1:]]))
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("lerobot", "av"))
    print(f"{loky.cpu_count()} cores, {versions}, medians of {options.repeats}")
    footage = ", ".join(path.name for path in options.footage) or "generated"
    print(f"Footage: {footage}. Push-T: {'real' if options.pusht else 'generated'}.\n")
    print("| Work | robodata | Compared with | Ratio |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.work or Path(temporary)).absolute()
        work.mkdir(parents=True, exist_ok=True)
        os.environ["HF_DATASETS_CACHE"] = temporary
        bench = Bench(options, work)
        for group in options.only.split(","):
            for row in getattr(bench, group)():
                print(f"| {' | '.join(row)} |", flush=True)


main()
