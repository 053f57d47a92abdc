"""What a lab's outputs were last built from, and what else staleness needs of their manifests."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.metadata import INFO
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.integrity import is_trainers_file
from robodata_pipelines.manifest.root import CARD, MANIFEST, V2, BuildInputs, DamagedManifestError
from robodata_pipelines.manifest.sharing import GITIGNORE, read_licenses
from robodata_pipelines.manifest.snapshot import read_root
from robodata_pipelines.serialization import dump, load
from robodata_pipelines.settings.request import Request
from robodata_pipelines.settings.sections import RelativeActions
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import cache_of, current_root


@dataclass(frozen=True)
class OutputState:
    """One output. `version` is empty while nothing is published."""

    version: str = ""
    inputs: Mapping[str, BuildInputs] = field(default_factory=dict)
    """By operation, such as `convert`."""
    has_pictures: bool = False
    episodes: int = 0
    frames: int = 0
    time: float = 0
    relative_actions: RelativeActions | None = None
    shards: int = 0
    is_damaged: bool = False
    request: Request = field(default_factory=Request)
    terms: str = ""
    """A fingerprint of its licences, its shared attributes and its labels, if it has any."""

    @property
    def state(self) -> str:
        """Changes when what is built from it has to follow. The version alone leaves out the statistics."""
        relative = self.relative_actions
        return (fingerprint(self.version, relative.model_dump())[:16] if relative else self.version) + self.terms


def read_output(location: Location, *operations: str, thorough: bool = False) -> OutputState:
    """With the latest inputs of these operations. `thorough` also looks for lost files, which costs a listing."""
    output = _stored(location)
    inputs = {key: last for key in operations if (last := _latest_inputs(location, key, output.inputs.get(key)))}
    is_damaged = thorough and bool(output.version) and _has_lost_files(current_root(location))
    return replace(output, inputs=inputs, is_damaged=is_damaged)


def last_inputs(place: Location, operation: str) -> BuildInputs | None:
    # The build reports a damaged manifest itself, unless `force` lets it go on.
    with suppress(DamagedManifestError):
        return read_output(place, operation).inputs.get(operation)
    return None


def last_request(place: Location) -> Request:
    with suppress(DamagedManifestError):
        return read_output(place).request
    return Request()


def record(location: Location, operation: str, inputs: BuildInputs) -> None:
    """Makes `inputs` the latest, whether or not the operation has published."""
    stored = _stored(location).inputs.get(operation)
    if inputs != _latest_inputs(location, operation, stored):
        write_unlocked(_marker_file(location, operation), dump(_UpToDateMarker(_marker_key(stored), inputs)))


def write_unlocked(file: Location, content: bytes) -> None:
    """For a file in an output's cache. A build that starts meanwhile clears the temporary file away."""
    with suppress(FileNotFoundError):
        return file.write_bytes(content)
    return file.write_bytes(content)


def _stored(location: Location) -> OutputState:
    root = current_root(location)
    return _read(root, entry.signature) if (entry := (root / MANIFEST).entry()) else OutputState()


@lru_cache(4096)
def _read(root: Location, signature: str) -> OutputState:
    """The sensor asks every few seconds, and a manifest can be large."""
    if (manifest := read_root(root)) is None:
        return OutputState()
    try:
        info = json.loads((root / INFO).read_if_present() or b"")
        has_pictures = any(Feature.from_json(feature).is_picture for feature in info["features"].values())
        episodes, frames = info["total_episodes"], info["total_frames"]
    except (ValueError, KeyError, TypeError):
        # Without inputs it counts as stale, and the build mends the file or says who changed it.
        return OutputState(manifest.version, request=manifest.request)
    output = OutputState(manifest.version, manifest.inputs, has_pictures, episodes, frames, manifest.time)
    terms = [*map(manifest.settings.get, ("license", "share_attributes")), *read_licenses(root).values()]
    terms += [manifest.review_labels] if manifest.review_labels else []
    output = replace(output, terms=fingerprint(terms)[:8] if any(terms) else "")
    return replace(
        output, request=manifest.request, relative_actions=manifest.relative_actions, shards=len(manifest.shards)
    )


def _has_lost_files(root: Location) -> bool:
    if (manifest := read_root(root)) is None:
        return False
    sizes = {path: entry.size for path, entry in root.walk().items()}
    differing = (path for path, file in manifest.files.items() if sizes.get(path) != file.size)
    return any(
        path not in (CARD, GITIGNORE) and not (manifest.writer == V2 and is_trainers_file(path)) for path in differing
    )


@dataclass(frozen=True)
class _UpToDateMarker:
    """Left in the cache by a build that found nothing to change, as after a file was only touched.

    Versions never change, so the manifest cannot take the new inputs. Losing a marker costs one such build again.
    Its file and its fields keep their stored names, since format 2 kept the Launchpad's options there.
    """

    replaces: str
    """A fingerprint of the inputs in the manifest that it stands in for."""
    basis: BuildInputs


def _marker_file(output: Location, operation: str) -> Location:
    return cache_of(output) / f"{operation}-receipt.json"


def _marker_key(stored: BuildInputs | None) -> str:
    return fingerprint(stored and (stored.fingerprint, stored.quiet, stored.waiting, len(stored.set_aside)))


def _latest_inputs(output: Location, operation: str, stored: BuildInputs | None) -> BuildInputs | None:
    """`stored` is what the output's manifest holds for this operation."""
    marker = load(_marker_file(output, operation).read_if_present(), _UpToDateMarker)
    return marker.basis if marker and marker.replaces == _marker_key(stored) else stored
