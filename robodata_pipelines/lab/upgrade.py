"""Takes over the Launchpad's overrides from `<output>/.robodata/seen`, where format 1 kept them, and removes that."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from robodata_pipelines.lab.assets import CROPPED, STATS, marks_of
from robodata_pipelines.lab.config import LabConfig, LabDataset
from robodata_pipelines.lab.outputs import read_output, record
from robodata_pipelines.manifest.root import BuildInputs
from robodata_pipelines.serialization import load
from robodata_pipelines.storage.location import LocalLocation


@dataclass(frozen=True)
class _Seen:
    """One dataset's file. `overrides` are by asset."""

    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)


def take_over_overrides(lab: LabConfig, dataset: LabDataset) -> None:
    """The steps stay stale, so one run migrates the outputs."""
    file = lab.output / ".robodata" / "seen" / f"{dataset.key}.json"
    if (seen := load(file.read_if_present(), _Seen)) is None:
        return
    for asset, step, place in ((STATS, "stats", dataset.lerobot), (CROPPED, "crop", dataset.cropped)):
        output = read_output(place, step)
        if output.version and not output.inputs and (overrides := seen.overrides.get(asset)):
            record(place, step, BuildInputs("", marks_of(asset, dataset.settings), overrides, is_handed_on=True))
    file.remove()
    if isinstance(file, LocalLocation):
        with suppress(OSError):
            file.path.parent.rmdir()
            file.path.parent.parent.rmdir()
