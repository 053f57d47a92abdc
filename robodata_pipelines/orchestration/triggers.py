"""The sensor and the schedules. They turn what `lab` finds stale into runs, given Dagster's history."""

import bisect
import textwrap
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import inf
from typing import Any, Generic, TypeVar

import dagster as dg

from robodata_pipelines.errors import PassingError, RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab import datasets
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.datasets import read_state
from robodata_pipelines.lab.merges import LabMerge
from robodata_pipelines.lab.retries import InputState, Outcome, held_back
from robodata_pipelines.lab.staleness import LEROBOT, MERGED, RAW, Staleness
from robodata_pipelines.orchestration import runs
from robodata_pipelines.orchestration.resources import Lab, plain_failures
from robodata_pipelines.orchestration.runs import DATASETS, MERGES, PIPELINES, History, Pipeline
from robodata_pipelines.release import release

Listed = TypeVar("Listed")
_FRESH_SECONDS = 60
_listings: dict[Hashable, "_PendingListing[Any]"] = {}
"""The last listing under each key. They outlive a tick, as long as Dagster keeps this process."""
BUDGET_SECONDS = 15
"""Dagster ends a tick after 60."""
MOST_MEMBER_RUNS = 3
"""A merge waits for its busy members, but no longer than it takes one of them to be built this often."""
_SLOW = "Listing its files takes too long for one check of the sensor, or its storage does not answer."
REQUESTS_PER_TICK = 25
"""Dagster takes a moment to create each run. The next tick goes on where this one stopped."""
_Scheduled = list[dg.RunRequest] | dg.SkipReason

build_dataset = dg.define_asset_job(
    DATASETS.job, list(DATASETS.assets), description="Converts one dataset, then measures and crops it."
)
build_merge = dg.define_asset_job(MERGES.job, list(MERGES.assets), description="Builds one merge, then exports it.")


@dataclass
class _PendingListing(Generic[Listed]):
    """One listing, finished or not. `usual` is how long the one before it took."""

    answer: Future[Listed]
    started: float
    usual: float
    ended: float = 0
    is_used: bool = False

    @property
    def is_overdue(self) -> bool:
        return time.time() - self.started >= max(datasets.SLOW_SECONDS, 2 * self.usual)


def _list_in_background(key: Hashable, action: Callable[[], Listed]) -> _PendingListing[Listed]:
    """Dagster ends a tick after a minute. So a slow listing goes on in a thread, and a later tick gets its answer."""
    last = _listings.get(key)
    if last is None or (last.answer.done() and (last.is_used or time.time() - last.ended > _FRESH_SECONDS)):
        usual = last.ended - last.started if last and not last.answer.exception() else 0
        last = _listings[key] = _PendingListing(Future(), time.time(), usual)
        # A daemon thread, since a dead mount may never answer.
        threading.Thread(target=_run_listing, args=(last, action), daemon=True).start()
        wait([last.answer], timeout=0 if usual > datasets.SLOW_SECONDS else datasets.SLOW_SECONDS + 0.01)
    last.is_used = last.answer.done()
    return last


def _run_listing(listing: _PendingListing[Listed], action: Callable[[], Listed]) -> None:
    try:
        result = action()
    except Exception as error:
        listing.ended = time.time()
        listing.answer.set_exception(error)
    else:
        listing.ended = time.time()
        listing.answer.set_result(result)


@dataclass(frozen=True)
class NeededRun:
    """A run to request for one partition. Without `reasons` it runs only the checks."""

    pipeline: Pipeline
    key: str
    reasons: Mapping[str, str]
    """By asset."""
    state: InputState
    all_checks: bool = False
    is_new: bool = False


@dataclass
class TickPlan:
    """What one tick found: the runs to request, and notes on the partitions that get none."""

    needs: list[NeededRun] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    resume_after: str = ""
    """The last partition looked at, if the time or the requests ran out before the end."""


class Planner:
    """For one tick. For a `nightly` pipeline it also looks into the outputs, and waits out no pause or Terminate."""

    def __init__(
        self, load: Callable[[], LabConfig], instance: dg.DagsterInstance, nightly: Pipeline | None = None
    ) -> None:
        self._is_nightly, pipelines = nightly is not None, [nightly] if nightly else PIPELINES
        self._history = {pipeline.job: History(instance, pipeline) for pipeline in PIPELINES}
        listing = _list_in_background((instance.root_directory, self._is_nightly), lambda: _listed(load()))
        self._lab_listing = listing
        lab = self._lab = listing.answer.result() if listing.is_used and not listing.answer.exception() else None
        keys = {job: history.known for job, history in self._history.items()}
        if lab:
            # A merge that robodata.yaml no longer has is left as it is.
            keys = {DATASETS.job: keys[DATASETS.job] | {*lab.entries}, MERGES.job: {*lab.merges}}
        targets = [(pipeline, key) for pipeline in pipelines for key in sorted(keys[pipeline.job])]
        self.targets = {f"{pipeline.name} {key}": (pipeline, key) for pipeline, key in targets}
        self._held: dict[str, list[str]] = defaultdict(list)
        self._waiting: set[str] = set()
        self._dataset_need = cache(partial(self._need, DATASETS))

    def plan(self, resume_after: str = "", most: int | None = None, budget: float = BUDGET_SECONDS) -> TickPlan:
        lab, deadline, names = self._lab, time.monotonic() + budget, list(self.targets)
        if lab is None and not names and self._lab_listing.is_used:
            # No partition is there to show it.
            self._lab_listing.answer.result()
        plan, first = TickPlan(notes=lab.unused_sections() if lab else []), bisect.bisect(names, resume_after)
        for name in names[first:] + names[:first]:
            pipeline, key = self.targets[name]
            need = self._dataset_need(key) if pipeline is DATASETS else self._merge_need(key)
            plan.needs += [replace(need, is_new=key not in self._history[pipeline.job].known)] if need else []
            if time.monotonic() > deadline or len(plan.needs) == most:
                plan.resume_after = name
                break
        plan.notes += [f"{some(keys)}: {text}" for text, keys in self._held.items()]
        return plan

    def _merge_need(self, key: str) -> NeededRun | None:
        """Members that change together cost one run."""
        if not (need := self._need(MERGES, key)) or not self._lab or self._is_nightly:
            return need
        members, history = [], self._history[DATASETS.job]
        with suppress(RobodataError, OSError):
            members = LabMerge(self._lab, key).datasets
        busy = [member for member in members if member in history.in_flight or self._dataset_need(member)]
        if not busy and not self._waiting.intersection(members):
            return need
        since = max(self._history[MERGES.job].successes(key), default=0)
        built = [[ended for ended in history.successes(member) if ended > since] for member in members]
        # A file that is held open may wait for days.
        latest = max((ended for times in built for ended in times), default=0)
        patience = latest + self._lab.settings.settle_seconds + 10
        if max(map(len, built)) >= MOST_MEMBER_RUNS or not (busy or time.time() < patience or need.state.is_unreadable):
            return need
        self._held["It waits for its members."].append(key)
        return None

    def _need(self, pipeline: Pipeline, key: str) -> NeededRun | None:
        lab, history, thorough = self._lab, self._history[pipeline.job], self._is_nightly
        if key in history.in_flight:
            return None
        seen: _PendingListing[Staleness] | _PendingListing[LabConfig] = self._lab_listing
        if lab:
            read = partial(_staleness, lab, pipeline, key, thorough)
            seen = _list_in_background((lab.file, pipeline.job, key, thorough), read)
        if not seen.is_used:
            # A run has no time limit. It builds what it finds, or fails with the cause.
            state = InputState("slow", is_unreadable=True)
            need = NeededRun(pipeline, key, dict.fromkeys(pipeline.assets, _SLOW), state)
            return self._unless_held(need) if seen.is_overdue or thorough else None
        if error := seen.answer.exception():
            # The run fails with the same message, which is how the partition turns red.
            state = InputState(fingerprint(str(error))[:16], is_unreadable=isinstance(error, PassingError | OSError))
            reason = textwrap.shorten(f"It cannot be looked at: {error}", 300)
            return self._unless_held(NeededRun(pipeline, key, dict.fromkeys(pipeline.assets, reason), state))
        staleness = seen.answer.result()
        assert lab
        assert isinstance(staleness, Staleness)
        self._waiting |= {key} if staleness.is_waiting and pipeline is DATASETS else set()
        reasons = history.behind(key, staleness.versions) | staleness.stale
        if first := next((asset for asset in (LEROBOT, RAW, MERGED) if asset in reasons), None):
            reasons = dict.fromkeys(pipeline.assets, f"It follows {first}.") | reasons
        if not reasons and staleness.note:
            self._held[staleness.note].append(key)
        if not reasons and key not in history.ended_badly:
            is_due = thorough and staleness.has_shards and history.checked_whole(key) < staleness.published
            return NeededRun(pipeline, key, {}, InputState("whole"), all_checks=True) if is_due else None
        where = lab.settings.model_dump(include={"workers", "scheduler", "storage_options", "raw", "output"})
        # What a command has mended is no longer stale, and so no longer parked.
        quiet = staleness.quiet[:8] + "+" * (not staleness.stale)
        state = InputState(fingerprint(staleness.input, where, release())[:16], quiet)
        return self._unless_held(NeededRun(pipeline, key, reasons, state), staleness, seen.started)

    def _unless_held(
        self, need: NeededRun, staleness: Staleness | None = None, looked: float = inf
    ) -> NeededRun | None:
        # A settings file that cannot be read fails the same way each time.
        limit, history = self._lab.settings.max_failures if self._lab else 1, self._history[need.pipeline.job]
        attempts = history.attempts(need.key, need.state, staleness.modified if staleness else 0, limit)
        last = attempts[0] if attempts else None
        ended_badly = last is not None and last.outcome != Outcome.SUCCESS
        if (last and last.ended > looked) or not (need.reasons or ended_badly):
            return None
        if not need.reasons and staleness and staleness.is_held:
            return None
        if not need.reasons and staleness and not staleness.versions:
            # Nothing is built that could be checked. One more run ends the red.
            need = replace(need, reasons=dict.fromkeys(need.pipeline.assets, "Its last run failed."))
        is_repeat = not staleness or staleness.is_repeat
        why = held_back(attempts, need.state, time.time(), limit, self._is_nightly, is_repeat)
        if why and last and staleness and (last.outcome != Outcome.TERMINATED or not staleness.stale):
            # A command may have mended the output, or done the work that somebody stopped.
            is_left = not need.reasons and last.outcome == Outcome.TERMINATED and history.left_only_checks(need.key)
            why = "" if is_left or staleness.published > last.ended else why
        if why:
            self._held[f"It {why}."].append(need.key)
            return None
        return replace(need, all_checks=ended_badly)


def _staleness(lab: LabConfig, pipeline: Pipeline, key: str, thorough: bool) -> Staleness:
    state = LabMerge(lab, key).read_state(thorough) if pipeline is MERGES else read_state(lab, key, thorough)
    return state.staleness()


def _listed(lab: LabConfig) -> LabConfig:
    _ = lab.entries, lab.merges and lab.published
    return lab


def _request(need: NeededRun, run_key: str | None = None) -> dg.RunRequest:
    """A schedule needs run keys, and forgets them after the tick. A sensor would never request one again."""
    pipeline, is_whole = need.pipeline, len(need.reasons) == len(need.pipeline.assets)
    checked = (asset for asset in pipeline.checks if need.all_checks or asset in need.reasons)
    checks = [dg.AssetCheckKey(dg.AssetKey(asset), name) for asset in checked for name in pipeline.checks[asset]]
    return dg.RunRequest(
        run_key,
        # The UI has every event. On the server's terminal they would pile up for weeks.
        run_config={"loggers": {"console": {"config": {"log_level": "WARNING"}}}},
        partition_key=need.key,
        job_name=pipeline.job,
        asset_selection=None if is_whole else [dg.AssetKey(asset) for asset in need.reasons],
        asset_check_keys=None if is_whole else checks,
        tags=runs.tags_of(need.state, need.reasons or {"checks": "Its checks have not all run on this version."})
        | (runs.WHOLE if run_key else {}),
    )


def _new_keys(needs: list[NeededRun], pipeline: Pipeline) -> list[str]:
    return [need.key for need in needs if need.is_new and need.pipeline is pipeline]


@dg.sensor(jobs=[build_dataset, build_merge], minimum_interval_seconds=5, default_status=dg.DefaultSensorStatus.RUNNING)
def new_episodes_sensor(context: dg.SensorEvaluationContext, lab: Lab) -> dg.SensorResult:
    """Requests the datasets and merges that are new, changed or failed, and frees those that a reboot left blocked."""
    for run_id in runs.end_dead_runs(context.instance):
        context.log.warning(f"Run {run_id} has lost its process, and was ended.")
    with plain_failures():
        plan = Planner(lab.load, context.instance).plan(context.cursor or "", REQUESTS_PER_TICK)
    new = [(pipeline.partitions, _new_keys(plan.needs, pipeline)) for pipeline in PIPELINES]
    return dg.SensorResult(
        run_requests=[_request(need) for need in plan.needs],
        dynamic_partitions_requests=[partitions.build_add_request(keys) for partitions, keys in new if keys],
        skip_reason=None if plan.needs else " ".join(plan.notes) or "Everything is up to date or running.",
        cursor=plan.resume_after or " ",
    )


def _nightly(context: dg.ScheduleEvaluationContext, lab: Lab, pipeline: Pipeline) -> _Scheduled:
    runs.end_dead_runs(context.instance)
    with plain_failures():
        planner = Planner(lab.load, context.instance, nightly=pipeline)
        # A schedule has no cursor. Should its time run out, starting elsewhere each night still reaches every dataset.
        names = list(planner.targets) or [""]
        plan = planner.plan(names[int(time.time() // 86400) * 7919 % len(names)], budget=2 * BUDGET_SECONDS)
    context.instance.add_dynamic_partitions(pipeline.name, _new_keys(plan.needs, pipeline))
    requests = [_request(need, need.key) for need in plan.needs]
    return requests or dg.SkipReason(" ".join(plan.notes) or "Everything is up to date.")


@dg.schedule(job=build_dataset, cron_schedule="0 2 * * *", default_status=dg.DefaultScheduleStatus.RUNNING)
def nightly_backfill(context: dg.ScheduleEvaluationContext, lab: Lab) -> _Scheduled:
    """At 02:00 UTC, requests whatever the sensor would, what was terminated, and outputs that have lost files."""
    return _nightly(context, lab, DATASETS)


@dg.schedule(job=build_merge, cron_schedule="0 3 * * *", default_status=dg.DefaultScheduleStatus.RUNNING)
def nightly_merges(context: dg.ScheduleEvaluationContext, lab: Lab) -> _Scheduled:
    """The same for the merges, an hour later. A schedule can request only one job."""
    return _nightly(context, lab, MERGES)
