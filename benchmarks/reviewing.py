"""The review page in Chromium, on a dataset of 50,000 episodes."""

import time
from pathlib import Path

import psutil

from benchmarks.growing import MANY, Growing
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


def measure(work: Path, repeats: int):
    place, visits = Growing(work, MANY).dataset, []
    started = time.perf_counter()
    with reviewing(work, place) as server:
        yield f"Review of {MANY:,} episodes: the command starts", span([time.perf_counter() - started]), "", ""
        for turn in range(repeats):
            with browser(server.url) as page:
                visits.append(_visit(page, server.url, MANY - 1000 * (turn + 1)))
        memory = max(child.memory_info().rss for child in psutil.Process().children()) / 1e6
    for name in visits[0]:
        yield name, span([visit[name] for visit in visits]), "", ""
    yield "Memory of its server", f"{memory:,.0f} MB", "", ""
