"""The commands for published versions."""

import dataclasses
from typing import Annotated, Any

import typer

import robodata_pipelines as robodata
from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.help import examples
from robodata_pipelines.cli.shared import (
    AsJson,
    Destination,
    app,
    around,
    report,
)
from robodata_pipelines.errors import counted
from robodata_pipelines.progress import OnProgress

Built = Annotated[str, typer.Argument(metavar="DATASET", help="A dataset that robodata made; a path or a URL.")]
PinName = Annotated[str, typer.Argument(metavar="NAME", help="Your name for the pin, such as that of a training run.")]


@app.command(epilog=examples("pin dataset first-run"))
def pin(dataset: Built, name: PinName, as_json: AsJson = False) -> None:
    """Keep a dataset as it is now, for a training run.

    A build that changes a dataset replaces it with a new version. A pin keeps the current version until you unpin
    it. The command prints that version's path: train from there, and later builds cannot disturb the run.
    """

    def action(_: OnProgress) -> Any:
        return {
            "status": "written",
            "path": str(robodata.pin(dataset, name, storage_options=around().storage_options(dataset))),
        }

    raise typer.Exit(report(dataset, action, lambda result: print(result["path"]), as_json))


@app.command(epilog=examples("unpin dataset first-run"))
def unpin(dataset: Built, name: PinName, as_json: AsJson = False) -> None:
    """Remove a pin that you no longer need.

    The pinned version is deleted with it, unless it is the current one, has another pin, or is kept by the setting
    `keep_versions`.
    """

    def action(_: OnProgress) -> Any:
        robodata.unpin(dataset, name, storage_options=around().storage_options(dataset))
        return {"status": "written", "path": dataset}

    raise typer.Exit(report(dataset, action, lambda _: terminal.show(f"released: {name}"), as_json))


@app.command(epilog=examples("versions dataset"))
def versions(dataset: Built, as_json: AsJson = False) -> None:
    """List a dataset's versions, and what changed in each.

    Each build that changes a dataset makes a new version. An older one is kept only if it is pinned, or if the
    setting `keep_versions` asks for it. The newest is listed first.
    """

    def action(_: OnProgress) -> Any:
        kept = robodata.versions(dataset, storage_options=around().storage_options(dataset))
        return {"status": "computed", "path": dataset, "versions": [dataclasses.asdict(one) for one in kept]}

    raise typer.Exit(report(dataset, action, terminal.print_versions, as_json))


@app.command(
    epilog=examples("pull s3://lab/lerobot/cubes cubes", "pull s3://lab/lerobot/cubes cubes --version first-run")
)
def pull(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="A dataset that robodata made, such as one in an S3 bucket.")
    ],
    destination: Destination,
    version: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="A version or a pin that `robodata versions` lists, or the `version` in a build's JSON. "
            "[default: the current one]",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace changes that another tool made to DST.")] = False,
    as_json: AsJson = False,
) -> None:
    """Download a dataset, so that lerobot can open it.

    Run it again to update the copy: it fetches only the files that have changed.
    """

    def action(progress: OnProgress) -> Any:
        return robodata.pull(
            url, destination, version, force=force, storage_options=around().storage_options(url), progress=progress
        )

    def show(result: Any) -> None:
        fetched = f"{counted(result.fetched_files, 'file')}, {result.fetched_bytes / 1e6:,.1f} MB"
        terminal.show(f"{result.status}: {result.path} ({fetched} fetched)")

    raise typer.Exit(report(destination, action, show, as_json))
