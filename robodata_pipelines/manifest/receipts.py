"""What an output was last found to be current for.

A manifest holds the basis that it was built on. A later build may find nothing to change, as after a file was only
touched. Versions never change, so that build leaves a receipt in the cache. Losing one costs one such build again.
"""

from dataclasses import dataclass

from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import BuildInputs, dump, load
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import cache_of


@dataclass(frozen=True)
class _Receipt:
    """A basis, and a fingerprint of the one in the manifest that it stands in for."""

    replaces: str
    basis: BuildInputs


def _file(output: Location, step: str) -> Location:
    return cache_of(output) / f"{step}-receipt.json"


def _key(stored: BuildInputs | None) -> str:
    return fingerprint(stored and (stored.mark, stored.quiet, stored.waiting, len(stored.set_aside)))


def latest_basis(output: Location, step: str, stored: BuildInputs | None) -> BuildInputs | None:
    """`stored` is what the output's manifest holds for this step."""
    receipt = load(_file(output, step).read_if_present(), _Receipt)
    return receipt.basis if receipt and receipt.replaces == _key(stored) else stored


def confirm(output: Location, step: str, stored: BuildInputs | None, basis: BuildInputs) -> None:
    """Makes `basis` the latest."""
    if basis != latest_basis(output, step, stored):
        _file(output, step).write_bytes(dump(_Receipt(_key(stored), basis)))
