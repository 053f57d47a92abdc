"""The commands for published versions."""

from typing import Annotated

import robodata_pipelines as robodata
from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.shared import AS_JSON, Destination, argument, command, exit_on_error, option, report, switch
from robodata_pipelines.deferred import lab_defaults
from robodata_pipelines.errors import counted

BuiltDataset = Annotated[str, argument("DATASET", "A dataset that robodata made; a path or a URL.")]
PinName = Annotated[str, argument("NAME", "Your name for the pin, such as that of a training run.")]


@command("pin dataset first-run")
def pin(dataset: BuiltDataset, name: PinName, as_json: bool = AS_JSON) -> None:
    """Keep a dataset as it is now, for a training run.

    A build that changes a dataset replaces it with a new version. A pin keeps the current version until you unpin
    it. The command prints that version's path: train from there, and later builds cannot disturb the run.
    """
    with exit_on_error(as_json, dataset):
        path = robodata.pin(dataset, name, storage_options=lab_defaults.storage_options(dataset))
    report({"status": "written", "path": str(path)}, lambda _: print(path), as_json)


@command("unpin dataset first-run")
def unpin(dataset: BuiltDataset, name: PinName, as_json: bool = AS_JSON) -> None:
    """Remove a pin that you no longer need.

    The pinned version is deleted with it, unless it is the current one, has another pin, or is kept by the setting
    `keep_versions`.
    """
    with exit_on_error(as_json, dataset):
        robodata.unpin(dataset, name, storage_options=lab_defaults.storage_options(dataset))
    report({"status": "written", "path": dataset}, lambda _: terminal.show(f"released: {name}"), as_json)


@command("versions dataset")
def versions(dataset: BuiltDataset, as_json: bool = AS_JSON) -> None:
    """List a dataset's versions, and what changed in each.

    Each build that changes a dataset makes a new version. An older one is kept only if it is pinned, or if the
    setting `keep_versions` asks for it. The newest is listed first.
    """
    with exit_on_error(as_json, dataset):
        kept = robodata.versions(dataset, storage_options=lab_defaults.storage_options(dataset))
    report({"status": "computed", "path": dataset, "versions": kept}, terminal.print_versions, as_json)


@command("diff dataset", "diff dataset first-run")
def diff(
    dataset: BuiltDataset,
    old: Annotated[str | None, argument("OLD", "A pin or a version id. [default: the version before]")] = None,
    new: Annotated[str | None, argument("NEW", "A pin or a version id. [default: the current version]")] = None,
    as_json: bool = AS_JSON,
) -> None:
    """Show which episodes and settings differ between two versions.

    Both versions must still be kept. `robodata versions` lists those, with their ids and pins.
    """
    with exit_on_error(as_json, dataset):
        result = robodata.diff(dataset, old, new, storage_options=lab_defaults.storage_options(dataset))
    report(result, terminal.print_diff, as_json)


@command("pull s3://lab/lerobot/cubes cubes", "pull s3://lab/lerobot/cubes cubes --version first-run")
def pull(
    url: Annotated[str, argument("URL", "A dataset that robodata made, such as one in an S3 bucket.")],
    destination: Destination,
    version: str | None = option(
        "ID",
        "A version or a pin that `robodata versions` lists, or the `version` in a build's JSON. "
        "[default: the current one]",
    ),
    force: bool = switch("--force", "Replace changes that another tool made to DST."),
    as_json: bool = AS_JSON,
) -> None:
    """Download a dataset, so that lerobot can open it.

    Run it again to update the copy: it fetches only the files that have changed.
    """
    with exit_on_error(as_json, destination), terminal.progress_bars() as progress:
        storage = lab_defaults.storage_options(url)
        result = robodata.pull(url, destination, version, force=force, storage_options=storage, progress=progress)
    fetched = f"{counted(result.fetched_files, 'file')}, {result.fetched_bytes / 1e6:,.1f} MB"
    report(result, lambda _: terminal.show(f"{result.status}: {result.path} ({fetched} fetched)"), as_json)


@command("push dataset you/cubes", "push dataset you/cubes --public --dry-run")
def push(
    dataset: Annotated[str, argument("DATASET", "A dataset, an export or a pin; a path or a URL.")],
    repo_id: Annotated[str, argument("REPO_ID", "The repository on the Hub, as OWNER/NAME. It is created if needed.")],
    public: bool = switch("--public", "Let everyone see the repository. The dataset needs a `license`."),
    dry_run: bool = switch("--dry-run", "List the files that the Hub would get. Nothing is sent."),
    as_json: bool = AS_JSON,
) -> None:
    """Upload a dataset to the Hugging Face Hub, privately.

    Log in first, with `hf auth login`. Run it again to update the repository, or after an interruption: it sends
    only the files that the Hub lacks. Paths of this machine and the episodes' attributes stay here.
    """
    with exit_on_error(as_json, dataset), terminal.progress_bars() as progress:
        storage = lab_defaults.storage_options(dataset)
        result = robodata.push(
            dataset, repo_id, public=public, dry_run=dry_run, storage_options=storage, progress=progress
        )
    report(result, terminal.print_push, as_json)
