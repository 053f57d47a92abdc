"""Turns the verdicts of `lab` into runs, given Dagster's history. The sensor and the schedule both ask here."""

import bisect
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import dagster as dg

from robodata_pipelines.errors import some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.assets import LEROBOT, RAW
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.retries import Outcome, Sight, held_back
from robodata_pipelines.lab.situation import look_around
from robodata_pipelines.lab.staleness import Verdict, judge
from robodata_pipelines.orchestration.history import History
from robodata_pipelines.orchestration.lookout import Look, look
from robodata_pipelines.orchestration.partitions import DATASETS, Pipeline
from robodata_pipelines.release import release

BUDGET_SECONDS = 15
"""Dagster ends a tick after 60."""
_SLOW = "Listing it takes too long for a tick, or its storage does not answer."


@dataclass(frozen=True)
class Need:
    """A run to request for one partition. Without `reasons` it runs only the checks."""

    pipeline: Pipeline
    key: str
    reasons: Mapping[str, str]
    """By asset."""
    sight: Sight
    all_checks: bool = False


@dataclass
class Requests:
    """What one tick found: the runs to request, and notes on the partitions that get none."""

    needs: list[Need] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    resume_after: str = ""
    """The last partition looked at, if the time or the requests ran out before the end."""


class Planner:
    """For one tick. The nightly one also looks into the outputs, and waits out no pause and no Terminate."""

    def __init__(self, load: Callable[[], LabConfig], instance: dg.DagsterInstance, is_nightly: bool = False) -> None:
        self._is_nightly, self.history = is_nightly, History(instance, DATASETS)
        self._home = look((instance.root_directory, is_nightly), lambda: _listed(load()))
        is_there = self._home.is_used and not self._home.answer.exception()
        self._lab = self._home.answer.result() if is_there else None
        self.keys = sorted({*self.history.known, *(self._lab.entries if self._lab else ())})
        self._held: dict[str, list[str]] = defaultdict(list)

    def plan(self, resume_after: str = "", most: int | None = None, budget: float = BUDGET_SECONDS) -> Requests:
        lab, deadline = self._lab, time.monotonic() + budget
        if lab is None and not self.keys and self._home.is_used:
            # No partition is there to show it.
            self._home.answer.result()
        plan, first = Requests(notes=lab.unused_sections() if lab else []), bisect.bisect(self.keys, resume_after)
        for key in self.keys[first:] + self.keys[:first]:
            need = None if key in self.history.in_flight else self._need(key)
            plan.needs += [need] if need else []
            if time.monotonic() > deadline or len(plan.needs) == most:
                plan.resume_after = key
                break
        plan.notes += [f"{some(keys)}: {text}" for text, keys in self._held.items()]
        return plan

    def _need(self, key: str) -> Need | None:
        lab, pipeline, thorough = self._lab, DATASETS, self._is_nightly
        seen: Look[Verdict] | Look[LabConfig] = self._home
        if lab:
            seen = look((lab.file, pipeline.job, key, thorough), lambda: judge(look_around(lab, key, thorough)))
        everything = pipeline.assets
        if not seen.is_used:
            # A run has no time limit. It builds what it finds, or fails with the cause.
            need = Need(pipeline, key, dict.fromkeys(everything, _SLOW), Sight("slow", is_blind=True))
            return self._unless_held(need, is_repeat=True) if seen.is_overdue or thorough else None
        if error := seen.answer.exception():
            # The run fails with the same message, which is how the partition turns red.
            reasons = dict.fromkeys(everything, "It cannot be looked at. The run's error says why.")
            return self._unless_held(Need(pipeline, key, reasons, Sight(fingerprint(str(error))[:16], is_blind=True)))
        verdict = seen.answer.result()
        assert lab
        assert isinstance(verdict, Verdict)
        reasons = self.history.behind(key, verdict.versions) | dict(verdict.stale)
        if verdict.is_waiting and LEROBOT in reasons and key not in self.history.ended_badly:
            reasons = dict(verdict.stale)
        if reasons.keys() & {RAW, LEROBOT}:
            reasons = dict.fromkeys(everything, f"It follows {LEROBOT}.") | reasons
        if not reasons and key not in self.history.ended_badly:
            if verdict.note:
                self._held[verdict.note].append(key)
            return None
        where = lab.settings.model_dump(include={"workers", "scheduler", "storage_options", "raw", "output"})
        sight = Sight(fingerprint(verdict.input, where, release())[:16], verdict.quiet[:8])
        need = Need(pipeline, key, reasons, sight)
        return self._unless_held(need, verdict.is_repeat, seen.started, verdict)

    def _unless_held(
        self, need: Need, is_repeat: bool = False, looked: float = float("inf"), verdict: Verdict | None = None
    ) -> Need | None:
        # A settings file that cannot be read fails the same way each time.
        limit = self._lab.settings.max_failures if self._lab else 1
        attempts = self.history.attempts(need.key, need.sight, verdict.modified if verdict else 0, limit)
        last = attempts[0] if attempts else None
        ended_badly = last is not None and last.outcome != Outcome.SUCCESS
        if (last and last.ended > looked) or not (need.reasons or ended_badly):
            return None
        if not need.reasons and verdict and not verdict.versions:
            # Nothing is built that could be checked. One more run ends the red.
            need = replace(need, reasons=dict.fromkeys(need.pipeline.assets, "Its last run failed."))
        why = held_back(attempts, need.sight, time.time(), limit, self._is_nightly, is_repeat)
        was_terminated = last is not None and last.outcome == Outcome.TERMINATED
        if why and not (was_terminated and not need.reasons and self.history.left_only_checks(need.key)):
            self._held[f"It {why}."].append(need.key)
            return None
        return replace(need, all_checks=ended_badly)


def _listed(lab: LabConfig) -> LabConfig:
    _ = lab.entries
    return lab
