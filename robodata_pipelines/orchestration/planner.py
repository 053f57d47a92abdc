"""Turns the verdicts of `lab` into runs, given Dagster's history. The sensor and the schedules all ask here."""

import bisect
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

import dagster as dg

from robodata_pipelines.errors import PassingError, RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.assets import LEROBOT, MERGED, RAW
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.merges import LabMerge
from robodata_pipelines.lab.retries import InputState, Outcome, held_back
from robodata_pipelines.lab.situation import look_around
from robodata_pipelines.lab.staleness import Verdict, judge, judge_merge
from robodata_pipelines.orchestration.background_listing import PendingListing, list_in_background
from robodata_pipelines.orchestration.history import History
from robodata_pipelines.orchestration.partitions import DATASETS, MERGES, PIPELINES, Pipeline
from robodata_pipelines.release import release

BUDGET_SECONDS = 15
"""Dagster ends a tick after 60."""
MOST_MEMBER_RUNS = 3
"""A merge waits for its busy members, but no longer than it takes one of them to be built this often."""
_SLOW = "Listing its files takes too long for one check of the sensor, or its storage does not answer."


@dataclass(frozen=True)
class Need:
    """A run to request for one partition. Without `reasons` it runs only the checks."""

    pipeline: Pipeline
    key: str
    reasons: Mapping[str, str]
    """By asset."""
    state: InputState
    all_checks: bool = False
    is_new: bool = False


@dataclass
class Requests:
    """What one tick found: the runs to request, and notes on the partitions that get none."""

    needs: list[Need] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    resume_after: str = ""
    """The last partition looked at, if the time or the requests ran out before the end."""


class Planner:
    """For one tick. The nightly one also looks into the outputs, and waits out no pause and no Terminate."""

    def __init__(
        self,
        load: Callable[[], LabConfig],
        instance: dg.DagsterInstance,
        is_nightly: bool = False,
        pipelines: Sequence[Pipeline] = PIPELINES,
    ) -> None:
        self._is_nightly, self._history = is_nightly, {one.job: History(instance, one) for one in PIPELINES}
        self._home = list_in_background((instance.root_directory, is_nightly), lambda: _listed(load()))
        lab = self._lab = (
            self._home.answer.result() if self._home.is_used and not self._home.answer.exception() else None
        )
        keys = {one.job: set(self._history[one.job].known) for one in PIPELINES}
        if lab:
            # A merge that robodata.yaml no longer has is left as it is.
            keys = {DATASETS.job: keys[DATASETS.job] | {*lab.entries}, MERGES.job: {*lab.merges}}
        self.targets = {f"{one.name} {key}": (one, key) for one in pipelines for key in sorted(keys[one.job])}
        self._held: dict[str, list[str]] = defaultdict(list)
        self._waiting: set[str] = set()
        self._dataset_need = cache(partial(self._need, DATASETS))

    def plan(self, resume_after: str = "", most: int | None = None, budget: float = BUDGET_SECONDS) -> Requests:
        lab, deadline, names = self._lab, time.monotonic() + budget, list(self.targets)
        if lab is None and not names and self._home.is_used:
            # No partition is there to show it.
            self._home.answer.result()
        plan, first = Requests(notes=lab.unused_sections() if lab else []), bisect.bisect(names, resume_after)
        for name in names[first:] + names[:first]:
            pipeline, key = self.targets[name]
            need = self._dataset_need(key) if pipeline is DATASETS else self._merge_need(key)
            plan.needs += [replace(need, is_new=key not in self._history[pipeline.job].known)] if need else []
            if time.monotonic() > deadline or len(plan.needs) == most:
                plan.resume_after = name
                break
        plan.notes += [f"{some(keys)}: {text}" for text, keys in self._held.items()]
        return plan

    def _merge_need(self, key: str) -> Need | None:
        """Members that change together cost one run."""
        if not (need := self._need(MERGES, key)) or not self._lab or self._is_nightly:
            return need
        members, datasets = [], self._history[DATASETS.job]
        with suppress(RobodataError, OSError):
            members = LabMerge(self._lab, key).datasets
        busy = [one for one in members if one in datasets.in_flight or self._dataset_need(one)]
        if not busy and not self._waiting.intersection(members):
            return need
        since = max(self._history[MERGES.job].successes(key), default=0)
        built = [[ended for ended in datasets.successes(one) if ended > since] for one in members]
        # A file that is held open may wait for days.
        patience = max((ended for own in built for ended in own), default=0) + self._lab.settings.settle_seconds + 10
        if max(map(len, built)) >= MOST_MEMBER_RUNS or not (busy or time.time() < patience or need.state.is_unreadable):
            return need
        self._held["It waits for its members."].append(key)
        return None

    def _need(self, pipeline: Pipeline, key: str) -> Need | None:
        lab, history, thorough = self._lab, self._history[pipeline.job], self._is_nightly
        if key in history.in_flight:
            return None
        seen: PendingListing[Verdict] | PendingListing[LabConfig] = self._home
        if lab:
            seen = list_in_background(
                (lab.file, pipeline.job, key, thorough), partial(_judged, lab, pipeline, key, thorough)
            )
        if not seen.is_used:
            # A run has no time limit. It builds what it finds, or fails with the cause.
            need = Need(pipeline, key, dict.fromkeys(pipeline.assets, _SLOW), InputState("slow", is_unreadable=True))
            return self._unless_held(need) if seen.is_overdue or thorough else None
        if error := seen.answer.exception():
            # The run fails with the same message, which is how the partition turns red.
            state = InputState(fingerprint(str(error))[:16], is_unreadable=isinstance(error, PassingError | OSError))
            reason = textwrap.shorten(f"It cannot be looked at: {error}", 300)
            return self._unless_held(Need(pipeline, key, dict.fromkeys(pipeline.assets, reason), state))
        verdict = seen.answer.result()
        assert lab
        assert isinstance(verdict, Verdict)
        self._waiting |= {key} if verdict.is_waiting and pipeline is DATASETS else set()
        reasons = history.behind(key, verdict.versions) | dict(verdict.stale)
        if first := next((asset for asset in (LEROBOT, RAW, MERGED) if asset in reasons), None):
            reasons = dict.fromkeys(pipeline.assets, f"It follows {first}.") | reasons
        if not reasons and key not in history.ended_badly:
            if thorough and verdict.has_shards and history.checked_whole(key) < verdict.published:
                return Need(pipeline, key, {}, InputState("whole"), all_checks=True)
            if verdict.note:
                self._held[verdict.note].append(key)
            return None
        where = lab.settings.model_dump(include={"workers", "scheduler", "storage_options", "raw", "output"})
        # What a command has mended is no longer stale, and so no longer parked.
        state = InputState(
            fingerprint(verdict.input, where, release())[:16], verdict.quiet[:8] + "+" * (not verdict.stale)
        )
        return self._unless_held(Need(pipeline, key, reasons, state), verdict, seen.started)

    def _unless_held(self, need: Need, verdict: Verdict | None = None, looked: float = float("inf")) -> Need | None:
        # A settings file that cannot be read fails the same way each time.
        limit, history = self._lab.settings.max_failures if self._lab else 1, self._history[need.pipeline.job]
        attempts = history.attempts(need.key, need.state, verdict.modified if verdict else 0, limit)
        last = attempts[0] if attempts else None
        ended_badly = last is not None and last.outcome != Outcome.SUCCESS
        if (last and last.ended > looked) or not (need.reasons or ended_badly):
            return None
        if not need.reasons and verdict and not verdict.versions:
            # Nothing is built that could be checked. One more run ends the red.
            need = replace(need, reasons=dict.fromkeys(need.pipeline.assets, "Its last run failed."))
        why = held_back(attempts, need.state, time.time(), limit, self._is_nightly, not verdict or verdict.is_repeat)
        if why and last and verdict and (last.outcome != Outcome.TERMINATED or not verdict.stale):
            # A command may have mended the output, or done the work that somebody stopped.
            is_left = not need.reasons and last.outcome == Outcome.TERMINATED and history.left_only_checks(need.key)
            why = "" if is_left or verdict.published > last.ended else why
        if why:
            self._held[f"It {why}."].append(need.key)
            return None
        return replace(need, all_checks=ended_badly)


def _judged(lab: LabConfig, pipeline: Pipeline, key: str, thorough: bool) -> Verdict:
    if pipeline is MERGES:
        return judge_merge(LabMerge(lab, key).look_around(thorough))
    return judge(look_around(lab, key, thorough))


def _listed(lab: LabConfig) -> LabConfig:
    _ = lab.entries, lab.merges and lab.published
    return lab
