"""Every import that waits until its first use, so that a command or a worker loads only what it runs.

Together these take seconds to load, and no run needs them all. Import a name from here and use it as the module.
"""

import importlib
from typing import TYPE_CHECKING, Any


class _Deferred:
    """Stands for a module, and imports it when an attribute is first asked for."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._loaded: object = None

    def __getattr__(self, name: str) -> Any:
        self._loaded = self._loaded or importlib.import_module(self._module)
        return getattr(self._loaded, name)


if TYPE_CHECKING:
    import av as av
    import cv2 as cv2
    from PIL import Image as Image
else:
    # Only for pictures and video.
    av, cv2, Image = map(_Deferred, ("av", "cv2", "PIL.Image"))
simplejpeg, imagecodecs, rotations = map(_Deferred, ("simplejpeg", "imagecodecs", "scipy.spatial.transform"))
# Each for one kind of recording. `zarr_store` subclasses zarr, which plain zarr v2 arrays do without.
h5py, hdf5plugin, numcodecs, zarr = map(_Deferred, ("h5py", "hdf5plugin", "numcodecs", "zarr"))
image_codecs, zarr_store = _Deferred("imagecodecs.numcodecs"), _Deferred(f"{__package__}.recordings.formats.zarr_store")
# For split bags, and names that are not ASCII.
natsort = _Deferred("natsort")
# For CSV.
charset_normalizer = _Deferred("charset_normalizer")
# For bags.
mcap_data, mcap_reader = map(_Deferred, ("mcap.data_stream", "mcap.reader"))
mcap_records, mcap_stream, ros_types = map(_Deferred, ("mcap.records", "mcap.stream_reader", "rosbags.typesys"))
lz4_frame, zstandard = _Deferred("lz4.frame"), _Deferred("zstandard")
# For the demo, which writes a bag.
rosbag2 = _Deferred("rosbags.rosbag2")
descriptor_pb2, descriptor_pool, message_factory = (
    _Deferred(f"google.protobuf.{name}") for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
)
# For RLDS.
crc32c = _Deferred("google_crc32c")
# For buckets, for worker processes, and for a cluster. `distributed` is an extra, and may not be installed.
fsspec, tenacity, loky, distributed = map(_Deferred, ("fsspec", "tenacity", "loky", "distributed"))
# For sharing a dataset. `huggingface_hub` is an extra too.
pathspec, huggingface_hub = _Deferred("pathspec"), _Deferred("huggingface_hub")
# For the command, which shows its help without numpy and pydantic.
rich_console, rich_progress = _Deferred("rich.console"), _Deferred("rich.progress")
lab_defaults, project, building, option_types, schemas = (
    _Deferred(f"{__package__}.{name}")
    for name in ("cli.lab_defaults", "lab.project", "lab.building", "settings.option_types", "settings.schemas")
)
review_server, review_session = (_Deferred(f"{__package__}.review.{name}") for name in ("server", "session"))
pools = _Deferred(f"{__package__}.workers.pools")

PUBLIC = {
    "errors": ("RobodataError",),
    "progress": ("Progress",),
    "engine.result": ("BuildResult",),
    "operations.builds": ("convert", "crop", "export"),
    "operations.merge": ("merge",),
    "operations.preprocessor": ("Preprocessor",),
    "operations.push": ("PushResult", "push"),
    "operations.inspect": ("Inspection", "inspect"),
    "operations.report": ("Report", "report"),
    "operations.stats": ("StatsResult", "stats"),
    "operations.verify": ("VerifyResult", "verify"),
    "recorders.recorder": ("Hdf5Recorder", "ZarrRecorder"),
    "operations.versions": ("KeptVersion", "pin", "unpin", "versions"),
    "operations.diff": ("DiffResult", "diff"),
    "operations.pull": ("PullResult", "pull"),
    "recorders.replay_buffer": ("ReplayBuffer", "SequenceSampler"),
}
"""The package's public names, by module. A recorder on a robot thus never loads the converter."""


def public(name: str) -> Any:
    for module, names in PUBLIC.items():
        if name in names:
            return getattr(_Deferred(f"{__package__}.{module}"), name)
    raise AttributeError(f"module {__package__!r} has no attribute {name!r}")
