"""Runs the two sides in turn, and keeps their times."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

ROBODATA = str(Path(sys.executable).with_name("robodata"))
Row = tuple[str, str, str, str]
"""The work, our figure, the other side's, and their ratio."""
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def fresh(path: Path) -> Path:
    for folder in (path, path.with_name(f".{path.name}.robodata")):
        shutil.rmtree(folder, ignore_errors=True)
    return path


def settle(arguments: Iterable[object]) -> None:
    """Both sides start with their input in the page cache, and with nothing left for the disk to write."""
    for source in (Path(word) for word in arguments if isinstance(word, Path | str) and "/" in str(word)):
        for file in filter(Path.is_file, (source, *source.rglob("*"))):
            with file.open("rb") as content:
                while content.read(1 << 22):
                    pass
    os.sync()


def _run(command: list[object], environment: dict[str, str] | None = None) -> str:
    environment = os.environ | OFFLINE | (environment or {})
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def timed(*arguments: object) -> float:
    started = time.perf_counter()
    _run([ROBODATA, *arguments])
    return time.perf_counter() - started


def importing() -> float:
    """What any converter in Python has to load."""
    started = time.perf_counter()
    _run([sys.executable, "-c", "import numpy, h5py, av, pyarrow.parquet, pydantic"])
    return time.perf_counter() - started


def ours(*arguments: object, expect: dict | None = None, is_warm: bool = False, code: Path | None = None) -> float:
    """The seconds of a whole `robodata` command. `is_warm` says that it reads next to nothing of its input.

    `code` is a folder with another release of the package.
    """
    settle(() if is_warm else arguments)
    started = time.perf_counter()
    result = json.loads(_run([ROBODATA, *arguments, "--json"], code and {"PYTHONPATH": str(code)}))
    seconds = time.perf_counter() - started
    if any(result[key] != value for key, value in (expect or {}).items()):
        sys.exit(f"{arguments} gave {result}, not {expect}")
    return seconds


def peer(*arguments: object) -> dict:
    settle(arguments)
    return json.loads(_run([sys.executable, "-m", "benchmarks.peer", *arguments]).splitlines()[-1])


def watched(words: list[object], environment: dict[str, str] | None = None) -> tuple[float, float]:
    """A command's seconds, and the highest resident megabytes of any one of its processes, sampled every 50 ms."""
    os.sync()
    started, peak, quiet = time.perf_counter(), 0, subprocess.DEVNULL
    command = psutil.Popen([*map(str, words)], stdout=quiet, stderr=quiet, env=os.environ | (environment or {}))
    while command.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, *(each.memory_info().rss for each in (command, *command.children(recursive=True))))
        time.sleep(0.05)
    if command.returncode:
        sys.exit(f"{words} failed")
    return time.perf_counter() - started, peak / 1e6


def peak_megabytes(*arguments: object) -> float:
    return watched([ROBODATA, *arguments])[1]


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
    target.mkdir()
    started = time.perf_counter()
    _run(["cp", "-r", *members, target])
    # Our output is on the disk when the command returns.
    os.sync()
    return time.perf_counter() - started


def span(values: Sequence[float], unit: str = " s") -> str:
    """The median, and the range if there are several."""
    middle = f"{statistics.median(values):.2f}{unit}"
    return f"{middle} ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else f"{middle} (one run)"


def compared(work: str, mine: list[float], theirs: list[float], unit: str = "s") -> Row:
    """Each ratio is of the two runs of one turn."""
    ratios = [first / second for first, second in zip(mine, theirs, strict=False)]
    return work, *(f"{statistics.median(side):.2f} {unit}" for side in (mine, theirs)), span(ratios, "×")


def faster(work: str, mine: list[float], theirs: list[float]) -> Row:
    return *compared(work, mine, theirs)[:3], span([b / a for a, b in zip(mine, theirs, strict=False)], "× as fast")
