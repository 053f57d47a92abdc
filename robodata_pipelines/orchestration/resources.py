"""What every asset has around its work: the lab resource, failures as plain sentences, and the log of remarks."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Self

import dagster as dg
from pydantic import Field

from robodata_pipelines.analysis.lerobot_check import LerobotProcess
from robodata_pipelines.engine.build import fewer_collections
from robodata_pipelines.errors import PassingError, RobodataError, printable, storage_faults
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.datasets import DatasetBuilder
from robodata_pipelines.lab.retries import LONGEST_PAUSE, Outcome
from robodata_pipelines.orchestration import launchpad
from robodata_pipelines.orchestration.runs import FAULT_TAG, heartbeat, is_automatic
from robodata_pipelines.progress import throttled
from robodata_pipelines.remarks import Level, lines
from robodata_pipelines.workers.pools import prestarted

LEROBOT_OF_RUN = defaultdict[str, LerobotProcess](LerobotProcess)
"""By run id. The checks of a run share one."""
_NEXT = {
    Outcome.PASSING: f"The sensor tries again by itself, at least every {LONGEST_PAUSE // 60} minutes.",
    Outcome.INPUT: "Once you have changed the recordings or the settings, the sensor tries again.",
}


class Lab(dg.ConfigurableResource["Lab"]):
    """The lab's folders and settings."""

    config_file: str | None = Field(
        default=None, description="The lab's robodata.yaml. Default: ROBODATA_CONFIG, or the one in the working folder."
    )

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Self]:
        instance, run = context.instance, context.run
        with heartbeat(instance, run.run_id) if instance and run and instance.has_run(run.run_id) else nullcontext():
            try:
                yield self
            finally:
                LEROBOT_OF_RUN.pop(run.run_id if run else "", LerobotProcess()).close()

    def load(self) -> LabConfig:
        return LabConfig.load(Path(self.config_file).absolute() if self.config_file else None)


@contextmanager
def plain_failures(context: dg.AssetExecutionContext | dg.AssetCheckExecutionContext | None = None) -> Iterator[None]:
    """Shows a fault as its sentence, without the traceback of our code. A run is tagged with the kind of fault."""
    try:
        with storage_faults():
            yield
    except RobodataError as error:
        message, fault = str(error), Outcome.PASSING if isinstance(error, PassingError) else Outcome.INPUT
    else:
        return
    if context:
        run = context.instance.get_run_by_id(context.run.run_id)
        # If one step failed for a passing fault, the run has to be repeated, whatever failed in another.
        if run and (run.parent_run_id or run.tags.get(FAULT_TAG) != Outcome.PASSING):
            context.instance.add_run_tags(run.run_id, {FAULT_TAG: fault.value})
        refusal = launchpad.refusal(context) if isinstance(context, dg.AssetExecutionContext) else ""
        message += f"\n{refusal or _NEXT[fault]}"
    raise dg.Failure(message, allow_retries=False) from None


@contextmanager
def builder_of(context: dg.AssetExecutionContext, lab: Lab, reset: bool = False) -> Iterator[DatasetBuilder]:
    with plain_failures(context):
        config, progress = lab.load(), throttled(context.log.info, 5)
        are_local = config.settings.workers != 0 and not config.settings.scheduler
        with prestarted(config.settings.workers) if are_local else nullcontext(), fewer_collections():
            yield DatasetBuilder(config, context.partition_key, is_automatic(context.run), progress, reset)


def start_lerobot(context: dg.AssetExecutionContext) -> None:
    """If a check of this run needs it, lerobot is imported while the other assets are built."""
    steps = context.run.step_keys_to_execute or context.job_def.graph.node_names()
    if any(step.endswith("_loads_in_lerobot") for step in steps):
        # The check reports it if it cannot start.
        with suppress(OSError):
            LEROBOT_OF_RUN[context.run.run_id].start()


def log(context: dg.AssetExecutionContext, result: object) -> None:
    for level, text in itertools.islice(lines(result), 40):
        write = context.log.info if level in (Level.NOTICE, Level.WAITING) else context.log.warning
        write(printable(f"{level}: {text}"))
