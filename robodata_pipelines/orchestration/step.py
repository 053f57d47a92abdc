"""What every asset does around its work: load the lab, report progress, and log the remarks."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from robodata_pipelines.errors import printable
from robodata_pipelines.lab.steps import Steps
from robodata_pipelines.orchestration.history import is_automatic
from robodata_pipelines.orchestration.resources import Lab, plain_failures
from robodata_pipelines.progress import throttled
from robodata_pipelines.remarks import Level, lines


@contextmanager
def steps_of(context: dg.AssetExecutionContext, lab: Lab) -> Iterator[Steps]:
    with plain_failures(context):
        yield Steps(lab.load(), context.partition_key, is_automatic(context.run), throttled(context.log.info, 5))


def log(context: dg.AssetExecutionContext, result: object) -> None:
    for level, text in itertools.islice(lines(result), 40):
        write = context.log.info if level in (Level.NOTICE, Level.WAITING) else context.log.warning
        write(printable(f"{level}: {text}"))
