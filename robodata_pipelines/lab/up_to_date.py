"""What an output was last found to be current for.

A manifest holds the inputs that it was built on. A later build may find nothing to change, as after a file was only
touched. Versions never change, so that build leaves a marker in the cache. Losing one costs one such build again.
"""

from dataclasses import dataclass

from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.root import BuildInputs
from robodata_pipelines.serialization import dump, load
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import cache_of


@dataclass(frozen=True)
class _Marker:
    """Its file and its fields keep their stored names, since it can hold the Launchpad's overrides."""

    replaces: str
    """A fingerprint of the inputs in the manifest that it stands in for."""
    basis: BuildInputs


def _file(output: Location, step: str) -> Location:
    return cache_of(output) / f"{step}-receipt.json"


def _key(stored: BuildInputs | None) -> str:
    return fingerprint(stored and (stored.fingerprint, stored.quiet, stored.waiting, len(stored.set_aside)))


def latest_inputs(output: Location, step: str, stored: BuildInputs | None) -> BuildInputs | None:
    """`stored` is what the output's manifest holds for this step."""
    marker = load(_file(output, step).read_if_present(), _Marker)
    return marker.basis if marker and marker.replaces == _key(stored) else stored


def confirm(output: Location, step: str, stored: BuildInputs | None, inputs: BuildInputs) -> None:
    """Makes `inputs` the latest."""
    if inputs != latest_inputs(output, step, stored):
        _file(output, step).write_bytes(dump(_Marker(_key(stored), inputs)))
