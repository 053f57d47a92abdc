"""The flags that a lab's outputs remember, from commands and from the Launchpad, over the settings files."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from robodata_pipelines.lab.config import LabConfig, LabDataset
from robodata_pipelines.lab.outputs import last_inputs, last_request, read_output, record
from robodata_pipelines.lab.staleness import CROPPED, STATS, fingerprints_of
from robodata_pipelines.manifest.root import BuildInputs
from robodata_pipelines.operations.recall import Asked
from robodata_pipelines.serialization import load
from robodata_pipelines.storage.location import LocalLocation

SECTIONS = {STATS: "stats", CROPPED: "crop"}
"""By asset: the section of the settings that its options in the Launchpad belong to."""


def asked_for(
    lab: LabConfig, dataset: LabDataset, asset: str, flags: Mapping[str, Any] | None = None, reset: bool = False
) -> Asked:
    """`flags` and `reset` are for that asset's section. A conversion remembers those of the statistics too."""
    section, place = SECTIONS[asset], dataset.cropped if asset == CROPPED else dataset.lerobot
    request = last_request(place)
    if not request.is_known:
        # Format 2 kept them among the build inputs.
        _take_over_format_1(lab, dataset)
        request, last = replace(request.without_flag(section), is_known=True), last_inputs(place, section)
        if (
            last
            and last.overrides
            and last.settings.get(section) == fingerprints_of(asset, dataset.settings).get(section)
        ):
            request = request.with_flags({section: last.overrides}, None)
    given, options = {section: dict(flags)} if flags else None, lab.settings.storage_options
    request = request.without_flag(section) if reset else request
    return Asked(dataset.settings, flags=given, files=dataset.in_folder, storage_options=options, request=request)


@dataclass(frozen=True)
class _Format1File:
    """What `<output>/.robodata/seen` held of one dataset."""

    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)


def _take_over_format_1(lab: LabConfig, dataset: LabDataset) -> None:
    """Format 1 kept the Launchpad's overrides in a file, by asset. The assets stay stale, so one run migrates them."""
    file = lab.output / ".robodata" / "seen" / f"{dataset.key}.json"
    if (seen := load(file.read_if_present(), _Format1File)) is None:
        return
    for asset, operation, place in ((STATS, "stats", dataset.lerobot), (CROPPED, "crop", dataset.cropped)):
        output = read_output(place, operation)
        if output.version and not output.inputs and (overrides := seen.overrides.get(asset)):
            inputs = BuildInputs("", fingerprints_of(asset, dataset.settings), overrides, is_handed_on=True)
            record(place, operation, inputs)
    file.remove()
    if isinstance(file, LocalLocation):
        with suppress(OSError):
            file.path.parent.rmdir()
            file.path.parent.parent.rmdir()
