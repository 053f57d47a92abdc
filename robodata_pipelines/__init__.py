"""Turns robot recordings (HDF5, zarr, MCAP, ROS bags) into LeRobot datasets, and prepares those for training.

The names below are the whole Python interface; every submodule but `definitions` is private. `deferred` loads them.
"""

from typing import TYPE_CHECKING

from robodata_pipelines import deferred
from robodata_pipelines.release import __version__ as __version__

if TYPE_CHECKING:
    from robodata_pipelines.engine.result import BuildResult as BuildResult
    from robodata_pipelines.errors import RobodataError as RobodataError
    from robodata_pipelines.operations.builds import convert as convert
    from robodata_pipelines.operations.builds import crop as crop
    from robodata_pipelines.operations.builds import export as export
    from robodata_pipelines.operations.diff import DiffResult as DiffResult
    from robodata_pipelines.operations.diff import diff as diff
    from robodata_pipelines.operations.inspect import Inspection as Inspection
    from robodata_pipelines.operations.inspect import inspect as inspect
    from robodata_pipelines.operations.merge import merge as merge
    from robodata_pipelines.operations.preprocessor import Preprocessor as Preprocessor
    from robodata_pipelines.operations.pull import PullResult as PullResult
    from robodata_pipelines.operations.pull import pull as pull
    from robodata_pipelines.operations.push import PushResult as PushResult
    from robodata_pipelines.operations.push import push as push
    from robodata_pipelines.operations.report import Report as Report
    from robodata_pipelines.operations.report import report as report
    from robodata_pipelines.operations.stats import StatsResult as StatsResult
    from robodata_pipelines.operations.stats import stats as stats
    from robodata_pipelines.operations.verify import VerifyResult as VerifyResult
    from robodata_pipelines.operations.verify import verify as verify
    from robodata_pipelines.operations.versions import KeptVersion as KeptVersion
    from robodata_pipelines.operations.versions import pin as pin
    from robodata_pipelines.operations.versions import unpin as unpin
    from robodata_pipelines.operations.versions import versions as versions
    from robodata_pipelines.progress import Progress as Progress
    from robodata_pipelines.recorders.recorder import Hdf5Recorder as Hdf5Recorder
    from robodata_pipelines.recorders.recorder import ZarrRecorder as ZarrRecorder
    from robodata_pipelines.recorders.replay_buffer import ReplayBuffer as ReplayBuffer
    from robodata_pipelines.recorders.replay_buffer import SequenceSampler as SequenceSampler
else:
    __all__ = sorted(name for names in deferred.PUBLIC.values() for name in names)
    __getattr__ = deferred.public

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
