"""meta/robodata.json: where each episode came from, how it was made, where it lies, and each file's checksum.

Users store these. A change to a field needs a new FORMAT, and a migration in `read_manifest`.
"""

import json
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from robodata_pipelines.dataset.picture_stats import Summary
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.storage.location import Location

Stored = TypeVar("Stored")
MANIFEST = "meta/robodata.json"
FORMAT = 1
TABLE = "/table"
"""The name of the part that holds an episode's rows. No feature has a slash in its name."""


@dataclass(frozen=True, slots=True)
class Part:
    """An episode's rows, or one camera's video of it."""

    id: str
    """The checksum of the piece that it was made as."""
    recipe: str
    """A fingerprint of the settings that shaped it."""
    digest: str
    """Of the source data that it was made from."""
    file: str
    start: int
    size: int
    header: str = ""
    pictures: dict[str, Summary] = field(default_factory=dict)
    """By feature for pictures in a table, and under '' for a video."""


@dataclass(frozen=True, slots=True)
class EpisodeRecord:
    source: str
    recording: str
    signature: str
    length: int
    tasks: tuple[tuple[str, int], ...]
    parts: dict[str, Part]
    missing: bool = False
    """Its source is gone, and `keep_missing` keeps it."""
    warnings: tuple[str, ...] = ()
    absent_chunks: tuple[str, ...] = ()
    """The keys that were read as zeros in part, because zarr chunks were not stored."""


@dataclass(frozen=True, slots=True)
class FileRecord:
    size: int
    stamp: str
    checksum: str
    content: str = ""
    """Equal in two versions when one can take the file over from the other."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    tool: str
    operation: str
    version: str
    settings: dict[str, Any]
    stats_options: dict[str, Any]
    """Those behind stats.json, which `robodata stats` may have changed since the build."""
    features: str
    schema: str = ""
    decisions: dict[str, str] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    """The image features whose values are classes."""
    episodes: list[EpisodeRecord]
    files: dict[str, FileRecord]


class DamagedManifestError(RobodataError):
    pass


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def dump(value: object, kind: Any = None) -> bytes:
    kind = kind or type(value)
    return _adapter(kind).dump_json(value)


def load(content: bytes | None, kind: type[Stored]) -> Stored | None:
    """None for content that is absent or damaged."""
    try:
        value: Stored = _adapter(kind).validate_json(content or b"")  # type: ignore[arg-type]
    except ValueError:
        return None
    return value


def read_manifest(root: Location) -> Manifest | None:
    content = (root / MANIFEST).read_if_present()
    if content is None:
        return None
    manifest = load(content, Manifest)
    try:
        newer = (manifest.format if manifest else json.loads(content)["format"]) > FORMAT
    except (ValueError, KeyError, TypeError):
        newer = False
    if newer:
        raise RobodataError(f"{root} was written by a newer robodata-pipelines. Upgrade this one.")
    if manifest is None or any(path.startswith("/") or ".." in path.split("/") for path in manifest.files):
        raise DamagedManifestError(
            f"{root / MANIFEST} is damaged, so the episodes' order and sources are unknown. Restore it from an older "
            "version, or build everything again from the sources with `force`."
        )
    return manifest
