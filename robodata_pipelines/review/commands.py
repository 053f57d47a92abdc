"""The commands that make a dataset follow its decisions. Each output remembers its flags, so paths are enough."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.lab.config import CONFIG_FILE, CONFIG_VARIABLE, LabConfig
from robodata_pipelines.lab.merges import LabMerge
from robodata_pipelines.operations.merge import find_paths
from robodata_pipelines.review.builds import Build, Builds
from robodata_pipelines.review.review_files import review_files_of
from robodata_pipelines.review.table import Row
from robodata_pipelines.sources.upstream import HELD_OUT_ENDING, manifest_at
from robodata_pipelines.storage.location import Location

_ALLOW_REMOVAL = "--allow-removal"


def how_to_build(builds: Builds, pending: Sequence[Row], lab_file: Path | None) -> dict[str, str]:
    """A sentence, the commands that it leads up to, and a warning if they delete what cannot be made again."""
    if not pending:
        return {"text": "", "command": "", "warning": ""}
    if not builds.all or builds.all[-1].is_kept_version:
        source = builds.dataset if builds.all else pending[0].review_file.source
        copy = f"{builds.dataset.name if builds.all else builds.dataset}_reviewed"
        text = "This dataset stays as it is. To make a copy that follows them, run:"
        return {"text": text, "command": shlex.join(["robodata", "convert", str(source), copy]), "warning": ""}
    files = {row.review_file for row in pending}
    chains = {file: [*takewhile(lambda build: not build.is_kept_version, builds.of(file)[::-1])] for file in files}
    stale = {build for chain in chains.values() for build in chain} | {builds.all[-1]}
    archives = {file: [build for build in chain if build.keeps_missing] for file, chain in chains.items()}
    lost = builds.only_copies([row for row in pending if row.decided.decision == "drop" and archives[row.review_file]])
    holding = {build for row in lost for build in archives[row.review_file]}
    lab, commands, in_lab = LabConfig.load(lab_file) if lab_file else None, [], []
    for build in (build for build in builds.all if build in stale):
        if lab and build.place.parent.parent.resolved() == lab.output.resolved():
            in_lab.append(_destination(build).name)
        else:
            commands.append(_command(build, build in holding))
    text = "To apply your decisions, run:"
    if lab and in_lab:
        needs_user = commands or lost
        sensor = "To apply your decisions," if needs_user else "Dagster's sensor builds them by itself. Without it,"
        text = f"{sensor} run this in {lab.file.parent}:"
        names = dict.fromkeys([*in_lab, *_merges_of(lab, in_lab, [file.source for file in files])])
        config = f"{CONFIG_VARIABLE}={shlex.quote(lab.file.name)} " * (lab.file.name != CONFIG_FILE)
        commands.append(config + shlex.join(["robodata", "build", *names, *[_ALLOW_REMOVAL] * bool(lost)]))
    warning = f"This deletes the only copy of {some(row.source for row in lost)}: the recording is archived."
    # Not joined by &&, since a build that sets an episode aside exits with 3.
    return {"text": text, "command": "\n".join(dict.fromkeys(commands)), "warning": warning * bool(lost)}


def _command(build: Build, removes: bool) -> str:
    manifest, places = build.manifest, [*build.inputs.values(), _destination(build)]
    flags = [_ALLOW_REMOVAL] * removes
    if manifest.functions and manifest.request.config:
        # Settings that name code have to be given every time.
        flags += ["--config", build.place.follow(manifest.request.config)]
    return shlex.join(["robodata", manifest.operation, *map(str, places), *flags])


def _destination(build: Build) -> Location:
    """A held-out side is built with its training side."""
    if build.manifest.operation == "merge" and build.place.name.endswith(HELD_OUT_ENDING):
        training = build.place.parent / build.place.name.removesuffix(HELD_OUT_ENDING)
        places = [origin.place for origin in build.manifest.origins]
        if (manifest := manifest_at(training)) and [origin.place for origin in manifest.origins] == places:
            return training
    return build.place


def _merges_of(lab: LabConfig, datasets: Sequence[str], sources: Sequence[Location]) -> Iterator[str]:
    """The lab's merges that name one of these datasets, or a path that leads back to one of these sources."""
    options = lab.settings.storage_options
    for key in sorted(lab.merges):
        # A mistake in a merge is for its own build to report.
        with suppress(RobodataError):
            merge = LabMerge(lab, key)
            paths = (spec for spec in merge.entry.members if "/" in spec.text)
            members = (place.location for spec in paths for place in find_paths(spec, options, lab.file.parent))
            read = (file.source for member in members for file in review_files_of(member, None, options).values())
            overlaps = (own.contains(other) or other.contains(own) for other in read for own in sources)
            if {*merge.datasets} & {*datasets} or any(overlaps):
                yield key
