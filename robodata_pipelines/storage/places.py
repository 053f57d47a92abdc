"""From a path or URL to its location, and to the store of the dataset there."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.storage.bucket_store import CACHE, POINTER, BucketStore, read_history
from robodata_pipelines.storage.disk_store import DiskStore
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.remote import RemoteLocation
from robodata_pipelines.storage.store import Store

Place = str | os.PathLike[str] | Location


def locate(place: Place, options: Mapping[str, Any] | None = None, base: Path | None = None) -> Location:
    """A path or URL as a location. A relative path starts from `base`, or else the working directory."""
    if isinstance(place, Location):
        return place
    text = os.fspath(place).removeprefix("file://")
    if not text:
        raise RobodataError("A path is empty. Give a folder, a file or a URL.")
    if re.match(r"[a-z][a-z0-9+]+://", text, re.IGNORECASE):
        return RemoteLocation.parse(text, options or {})
    return LocalLocation(Path(os.path.abspath((base or Path()) / os.path.expanduser(text))))


def open_store(location: Location) -> Store:
    return DiskStore(location) if isinstance(location, LocalLocation) else BucketStore(location)


def cache_of(location: Location) -> Location:
    """The store's `cache`, without the requests that opening a bucket's store takes."""
    return DiskStore(location).cache if isinstance(location, LocalLocation) else location / CACHE


def current_root(location: Location) -> Location:
    """Where a reader finds the dataset at this place: in a bucket, behind its pointer."""
    content = None if isinstance(location, LocalLocation) else (location / POINTER).read_if_present()
    return location if content is None else location / "versions" / read_history(content, location)[0]
