"""The review page in Chromium, on a dataset of 50,000 episodes."""

import re
import time
from pathlib import Path

from benchmarks.growing import MANY
from benchmarks.many import repeated_dataset
from benchmarks.timing import span
from tests.support.dagster_dev import browser
from tests.support.reviewing import reviewing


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
            lambda: page.goto(f"{url}/?source=episode_{number}.hdf5", wait_until="commit"),
            "document.querySelector('#rows tr')",
        ),
        "A late episode plays, from the click": timed(play, f"/frame [1-9]/.test({text('position')})"),
        "A decision is saved and shown": timed(
            lambda: page.keyboard.press("k"), "document.querySelector('#rows .keep')"
        ),
        "A search": timed(lambda: page.fill("#search", "episode_4999"), f"{text('range')}.endsWith('of 11')"),
    }


def server(work: Path, repeats: int):
    place, firsts, laters, peaks = repeated_dataset(work, MANY), [], [], []
    for _ in range(repeats):
        started = time.perf_counter()
        with reviewing(work, place) as server:
            assert server.ask("episodes")["total"] == MANY
            firsts.append(time.perf_counter() - started)
            assert server.ask("episodes", search="episode_4999")["total"] == 11
            laters.append(time.perf_counter() - started - firsts[-1])
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            peaks.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6)
    yield f"Review of {MANY:,} episodes: from the command's start to the first table", span(firsts), "", ""
    yield "The server's first search", span(laters), "", ""
    yield "Its peak memory", span(peaks, " MB"), "", ""


def measure(work: Path, repeats: int):
    visits = []
    with reviewing(work, repeated_dataset(work, MANY)) as server:
        for turn in range(repeats):
            with browser(server.url) as page:
                visits.append(_visit(page, server.url, MANY - 1000 * (turn + 1)))
    for name in visits[0]:
        yield name, span([visit[name] for visit in visits]), "", ""
