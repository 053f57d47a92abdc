"""What the manifests of a lab's outputs say, as far as staleness needs it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.metadata import INFO
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.up_to_date import confirm, latest_inputs
from robodata_pipelines.manifest.integrity import is_trainers_file
from robodata_pipelines.manifest.root import CARD, MANIFEST, V2, BuildInputs
from robodata_pipelines.manifest.snapshot import read_root
from robodata_pipelines.settings.options import RelativeActions
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root


@dataclass(frozen=True)
class OutputState:
    """One output. `version` is empty while nothing is published."""

    version: str = ""
    inputs: Mapping[str, BuildInputs] = field(default_factory=dict)
    """By step, such as `convert`."""
    has_pictures: bool = False
    episodes: int = 0
    frames: int = 0
    time: float = 0
    relative_actions: RelativeActions | None = None
    shards: int = 0
    is_damaged: bool = False

    @property
    def state(self) -> str:
        """Changes when what is built from it has to follow. The version alone leaves out the statistics."""
        return (
            fingerprint(self.version, self.relative_actions.model_dump())[:16]
            if self.relative_actions
            else self.version
        )


def read_output(location: Location, *steps: str, thorough: bool = False) -> OutputState:
    """With the latest inputs of these steps. `thorough` also looks for lost files, which costs a listing."""
    output = _stored(location)
    inputs = {step: latest_inputs(location, step, output.inputs.get(step)) for step in steps}
    is_damaged = thorough and bool(output.version) and _has_lost_files(current_root(location))
    return replace(output, inputs={step: latest for step, latest in inputs.items() if latest}, is_damaged=is_damaged)


def record(location: Location, step: str, inputs: BuildInputs) -> None:
    """For after a step, whether or not it has published."""
    confirm(location, step, _stored(location).inputs.get(step), inputs)


def _stored(location: Location) -> OutputState:
    root = current_root(location)
    entry = (root / MANIFEST).entry()
    return _read(root, entry.signature) if entry else OutputState()


@lru_cache(4096)
def _read(root: Location, signature: str) -> OutputState:
    """The sensor asks every few seconds, and a manifest can be large."""
    if (manifest := read_root(root)) is None:
        return OutputState()
    try:
        info = json.loads((root / INFO).read_if_present() or b"")
        has_pictures = any(Feature.from_json(feature).is_picture for feature in info["features"].values())
        totals = info["total_episodes"], info["total_frames"]
        return OutputState(
            manifest.version,
            manifest.inputs,
            has_pictures,
            *totals,
            manifest.time,
            manifest.relative_actions,
            len(manifest.shards),
        )
    except (ValueError, KeyError, TypeError):
        # Without inputs it counts as stale, and the build mends the file or says who changed it.
        return OutputState(manifest.version)


def _has_lost_files(root: Location) -> bool:
    manifest, sizes = read_root(root), {path: entry.size for path, entry in root.walk().items()}
    files, is_export = (manifest.files.items(), manifest.writer == V2) if manifest else ((), False)
    return any(
        sizes.get(path) != file.size
        for path, file in files
        if path != CARD and not (is_export and is_trainers_file(path))
    )
