"""Quick tasks go to a worker in batches, and a fault still costs only its own task."""

import os
import time
from dataclasses import dataclass

import pytest

from robodata_pipelines.workers.local import LocalWorkers
from robodata_pipelines.workers.tasks import SourceTask

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Numbered(SourceTask):
    number: int
    subject, seconds = "", 0

    def run(self):
        if self.number == 70:
            os._exit(1)
        time.sleep(60 * (self.number == 260))
        return self.number


def test_a_crash_and_a_hang_among_quick_tasks(monkeypatch):
    monkeypatch.setenv("ROBODATA_READ_SECONDS", "2")
    with LocalWorkers(2, [__name__]) as workers:
        results = workers.map([Numbered(number) for number in range(400)])
    assert ("took over 2 s" in results.pop(260).reason, "crashed" in results.pop(70).reason) == (True, True)
    assert results == [number for number in range(400) if number not in (70, 260)]


@dataclass(frozen=True)
class SlowLater(Numbered):
    def run(self):
        time.sleep(0.6 * (70 <= self.number < 80))
        return self.number, os.getpid()


def test_slow_tasks_in_a_batch_of_quick_ones_are_shared():
    with LocalWorkers(2, [__name__]) as workers:
        results = workers.map([SlowLater(number) for number in range(600)])
    assert [number for number, _ in results] == list(range(600))
    assert len({worker for _, worker in results[70:80]}) == 2
