"""Runs the two sides in turn, and keeps their times."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

ROBODATA = str(Path(sys.executable).with_name("robodata"))
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def fresh(path: Path) -> Path:
    for one in (path, path.with_name(f".{path.name}.robodata")):
        shutil.rmtree(one, ignore_errors=True)
    return path


def settle(arguments: Iterable[object]) -> None:
    """Both sides start with their input in the page cache, and with nothing left for the disk to write."""
    for source in (Path(one) for one in arguments if isinstance(one, Path | str) and "/" in str(one)):
        for file in filter(Path.is_file, (source, *source.rglob("*"))):
            with file.open("rb") as content:
                while content.read(1 << 22):
                    pass
    os.sync()


def _run(command: list[object]) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, env=os.environ | OFFLINE)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def ours(*arguments: object, expect: dict | None = None) -> float:
    """The seconds of a whole `robodata` command."""
    settle(arguments)
    started = time.perf_counter()
    result = json.loads(_run([ROBODATA, *arguments, "--json"]))
    seconds = time.perf_counter() - started
    if any(result[key] != value for key, value in (expect or {}).items()):
        sys.exit(f"{arguments} gave {result}, not {expect}")
    return seconds


def peer(*arguments: object) -> dict:
    settle(arguments)
    return json.loads(_run([sys.executable, "-m", "benchmarks.peer", *arguments]).splitlines()[-1])


def peak_megabytes(*arguments: object) -> float:
    """The highest resident memory of any one process of a `robodata` command, sampled every 20 ms."""
    command = psutil.Popen([ROBODATA, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while command.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, *(one.memory_info().rss for one in (command, *command.children(recursive=True))))
        time.sleep(0.02)
    if command.returncode:
        sys.exit(f"{arguments} failed")
    return peak / 1e6


def medians(repeats: int, fewer: dict[str, int] | None = None, **sides: Callable[[], float]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in alternating(repeats, fewer, **sides).items()}


def alternating(
    repeats: int, fewer: dict[str, int] | None = None, **sides: Callable[[], float]
) -> dict[str, list[float]]:
    """The sides take turns, so that a slow minute of the machine hits them alike."""
    times = {name: [] for name in sides}
    for turn in range(repeats):
        for name, side in sides.items():
            if turn >= (fewer or {}).get(name, repeats):
                continue
            times[name].append(side())
            print(f"  {name}: {times[name][-1]:.2f}", file=sys.stderr, flush=True)
    return times


def copying(members: list[Path], target: Path) -> float:
    settle(members)
    started = time.perf_counter()
    for member in members:
        shutil.copytree(member, target / member.name)
    # Our output is on the disk when the command returns.
    os.sync()
    return time.perf_counter() - started


def ratio(first: list[float], second: list[float]) -> str:
    ratios = [one / other for one, other in zip(first, second, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
