"""The review page in Chromium, on a dataset of 50,000 episodes."""

import statistics
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
import zarr

from benchmarks.timing import fresh, ours
from tests.support.dagster_dev import browser
from tests.support.reviewing import reviewing

EPISODES, STEPS, SIDE, BLOCK = 50_000, 30, 32, 500


def dataset(work: Path, clips: list) -> Path:
    if not (work / "reviewed").exists():
        buffer, rng = (
            zarr.open_group(fresh(work / "raw-reviewed") / "buffer.zarr", zarr_format=2),
            np.random.default_rng(0),
        )
        pictures = np.stack([cv2.resize(one, (SIDE, SIDE)) for one in clips[0][:STEPS]])
        time_in_episode = np.linspace(0, 1, STEPS)[:, None]
        joints = np.sin(time_in_episode * rng.uniform(2, 4, (EPISODES, 1, 7)) + np.arange(7)).reshape(-1, 7)
        for key, values in (("action", joints), ("state", joints - 0.01)):
            buffer.create_array(f"data/{key}", data=values.astype(np.float32), chunks=(BLOCK * STEPS, 7))
        shape, chunks = (EPISODES * STEPS, SIDE, SIDE, 3), (BLOCK * STEPS, SIDE, SIDE, 3)
        camera = buffer.create_array("data/img", shape=shape, chunks=chunks, dtype="u1")
        for start in range(0, shape[0], chunks[0]):
            camera[start : start + chunks[0]] = np.tile(pictures, (BLOCK, 1, 1, 1))
        buffer.create_array("meta/episode_ends", data=STEPS * np.arange(1, EPISODES + 1))
        ours("convert", work / "raw-reviewed", work / "reviewed", "--fps", 30)
    (work / "raw-reviewed/review.yaml").unlink(missing_ok=True)
    return work / "reviewed"


def _visit(page, url: str, number: int) -> dict[str, float]:
    def timed(action, condition: str) -> float:
        started = time.perf_counter()
        action()
        page.wait_for_function(f"() => {condition}", polling=10)
        return time.perf_counter() - started

    def play() -> None:
        page.locator("#rows tr").nth(5).click()
        page.wait_for_function(
            f"() => {text('facts')}.includes('Index {number + 5} ') && !document.querySelector('.waiting')"
        )
        page.keyboard.press("Space")

    def text(name: str) -> str:
        return f"document.getElementById('{name}').textContent"

    return {
        "The table appears": timed(
            lambda: page.goto(f"{url}/?source=buffer.zarr:{number}", wait_until="commit"),
            "document.querySelector('#rows tr')",
        ),
        "A late episode plays, from the click": timed(play, f"/frame [1-9]/.test({text('position')})"),
        "A decision is saved and shown": timed(
            lambda: page.keyboard.press("k"), "document.querySelector('#rows .keep')"
        ),
        "A search": timed(lambda: page.fill("#search", ":4999"), f"{text('range')}.endsWith('of 11')"),
    }


def measure(work: Path, clips: list, repeats: int):
    """Yields the work, our figure, and the target."""
    place, started, visits = dataset(work, clips), time.perf_counter(), []
    with reviewing(work, place) as server:
        yield (
            f"Review of {EPISODES:,} episodes: the command starts (one run)",
            f"{time.perf_counter() - started:.1f} s",
            "",
        )
        for turn in range(repeats):
            with browser(server.url) as page:
                visits.append(_visit(page, server.url, EPISODES - 1000 * (turn + 1)))
        memory = max(one.memory_info().rss for one in psutil.Process().children()) / 1e6
    for name, target in zip(visits[0], ("< 2 s", "< 1 s", "", ""), strict=True):
        times = [visit[name] for visit in visits]
        yield name, f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})", target
    yield "Memory of its server", f"{memory:,.0f} MB", ""
