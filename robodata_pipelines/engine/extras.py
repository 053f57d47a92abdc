"""What a source holds beside its episodes."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from robodata_pipelines.dataset.metadata import Stats
from robodata_pipelines.engine.episodes import SourceFile


@dataclass(frozen=True)
class Extras:
    """What a dataset holds beside its episodes, and hands on to the output."""

    files: dict[str, SourceFile] = field(default_factory=dict)
    json_files: dict[str, Any] = field(default_factory=dict)
    stats: Stats = field(default_factory=dict)
    own_columns: pa.Schema | None = None
    """Those that its writer has added to meta/episodes."""
