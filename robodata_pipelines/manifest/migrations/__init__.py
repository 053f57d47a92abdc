"""Opens the manifests of older formats, each through the next. The first build then stores the result."""

from typing import Any

from robodata_pipelines.manifest.migrations import format1, format2
from robodata_pipelines.manifest.migrations.format2 import migrate_episodes as migrate_episodes
from robodata_pipelines.storage.location import Location


def migrate_root(stored: dict[str, Any], folder: Location) -> dict[str, Any]:
    """`stored` becomes format 2's, in place, which `migrate_episodes` takes."""
    if stored["format"] == 1:
        format1.migrate(stored, folder)
    return format2.migrate_root(stored, folder)
