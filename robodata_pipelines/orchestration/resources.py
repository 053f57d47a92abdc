"""The lab resource, which builds plain objects from robodata.yaml each time that it is asked."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Self

import dagster as dg

from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.orchestration.heartbeat import beating


class Lab(dg.ConfigurableResource["Lab"]):
    """The lab's folders and settings."""

    config_file: str | None = None
    """Default: ROBODATA_CONFIG, or robodata.yaml in the working directory."""

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Self]:
        instance, run = context.instance, context.run
        with beating(instance, run.run_id) if instance and run and instance.has_run(run.run_id) else nullcontext():
            yield self

    def load(self) -> LabConfig:
        return LabConfig.load(Path(self.config_file).absolute() if self.config_file else None)


@contextmanager
def plain_failures() -> Iterator[None]:
    """Shows a user's mistake as its sentence, without the traceback of our code."""
    try:
        with storage_faults():
            yield
    except RobodataError as error:
        message = str(error)
    else:
        return
    raise dg.Failure(message, allow_retries=False) from None
