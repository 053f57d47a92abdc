"""Raw HDF5 and zarr robot recordings to LeRobot v3.0 datasets.

The names below are the whole Python interface; every submodule but `definitions` is private. They load on first use,
so that a command or a worker imports only what it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from robodata_pipelines.build.result import BuildResult, Progress, StatsResult, VerifyResult
    from robodata_pipelines.errors import RobodataError
    from robodata_pipelines.operations.convert import convert
    from robodata_pipelines.operations.crop import crop
    from robodata_pipelines.operations.inspect import Inspection, inspect
    from robodata_pipelines.operations.stats import stats
    from robodata_pipelines.operations.verify import verify
    from robodata_pipelines.operations.versions import PullResult, pin, pull
    from robodata_pipelines.recorders.hdf5_recorder import Hdf5Recorder
    from robodata_pipelines.recorders.replay_buffer import ReplayBuffer, SequenceSampler
    from robodata_pipelines.recorders.zarr_recorder import ZarrRecorder

__all__ = [
    "BuildResult",
    "Hdf5Recorder",
    "Inspection",
    "Progress",
    "PullResult",
    "ReplayBuffer",
    "RobodataError",
    "SequenceSampler",
    "StatsResult",
    "VerifyResult",
    "ZarrRecorder",
    "convert",
    "crop",
    "inspect",
    "pin",
    "pull",
    "stats",
    "verify",
]

_HOMES = {
    "errors": ("RobodataError",),
    "operations.convert": ("convert",),
    "operations.crop": ("crop",),
    "operations.inspect": ("Inspection", "inspect"),
    "build.result": ("BuildResult", "Progress", "StatsResult", "VerifyResult"),
    "operations.stats": ("stats",),
    "operations.verify": ("verify",),
    "operations.versions": ("PullResult", "pin", "pull"),
    "recorders.hdf5_recorder": ("Hdf5Recorder",),
    "recorders.replay_buffer": ("ReplayBuffer", "SequenceSampler"),
    "recorders.zarr_recorder": ("ZarrRecorder",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
