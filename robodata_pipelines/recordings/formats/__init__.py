"""The file formats that hold recordings. Each is a `Container`, and has a line in the table below."""

from robodata_pipelines.recordings.formats.bags.container import BagContainer
from robodata_pipelines.recordings.formats.container import Container
from robodata_pipelines.recordings.formats.hdf5 import Hdf5Container
from robodata_pipelines.recordings.formats.zarr_arrays import ZarrContainer

CONTAINERS: dict[str, type[Container]] = {
    **dict.fromkeys((".hdf5", ".h5", ".hdf", ".he5"), Hdf5Container),
    **dict.fromkeys((".zarr.zip", ".zarr", ".zip"), ZarrContainer),
    **dict.fromkeys((".mcap", ".bag", ".bag.active", ".db3"), BagContainer),
}
"""By the ending of a recording's name. The first that fits counts."""


def ending(name: str) -> str:
    """Empty if the name is not that of a recording."""
    return next(filter(name.lower().endswith, CONTAINERS), "")


def stem(name: str) -> str:
    return name[: len(name) - len(ending(name))]
