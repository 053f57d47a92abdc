"""The options of one run of a build."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.manifest.root import BuildInputs
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.remarks import Remark
from robodata_pipelines.settings.request import Request


@dataclass(frozen=True)
class RunOptions:
    """How one build runs. These are arguments, not settings: the next build does not remember them."""

    force: bool = False
    workers: int | None = None
    scheduler: str | None = None
    progress: OnProgress | None = None
    allow_removal: bool = False
    dry_run: bool = False
    limit: int | None = None
    inputs: Callable[[Sequence[Remark]], BuildInputs] | None = None
    """For a step of a lab's pipeline: gives what the manifest is to record of it."""
    waits_for_vanished: bool = False
    """For a source that is still changing: an episode whose recording has vanished stays, and counts as waiting."""
    request: Request = field(default_factory=Request)
    """What the manifest is to remember of how the settings were given."""
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise RobodataError(f"`limit` must be at least 1, not {self.limit}.")
