"""The commands for published versions."""

import dataclasses
from typing import Annotated, Any

import typer

import robodata_pipelines as robodata
from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.shared import (
    AsJson,
    Destination,
    OneDataset,
    app,
    around,
    report,
)
from robodata_pipelines.errors import counted
from robodata_pipelines.progress import OnProgress


@app.command()
def pin(dataset: OneDataset, name: Annotated[str, typer.Argument(metavar="NAME")], as_json: AsJson = False) -> None:
    """Print the path of a version that is never pruned, for a training run."""

    def action(_: OnProgress) -> Any:
        return {
            "status": "written",
            "path": str(robodata.pin(dataset, name, storage_options=around().storage_options(dataset))),
        }

    raise typer.Exit(report(dataset, action, lambda result: print(result["path"]), as_json))


@app.command()
def unpin(dataset: OneDataset, name: Annotated[str, typer.Argument(metavar="NAME")], as_json: AsJson = False) -> None:
    """Release a pin. Its version is deleted, unless it is kept for another reason."""

    def action(_: OnProgress) -> Any:
        robodata.unpin(dataset, name, storage_options=around().storage_options(dataset))
        return {"status": "written", "path": dataset}

    raise typer.Exit(report(dataset, action, lambda _: terminal.show(f"released: {name}"), as_json))


@app.command()
def versions(dataset: OneDataset, as_json: AsJson = False) -> None:
    """List the versions that are kept, newest first, with what changed in each and its pins."""

    def action(_: OnProgress) -> Any:
        kept = robodata.versions(dataset, storage_options=around().storage_options(dataset))
        return {"status": "computed", "path": dataset, "versions": [dataclasses.asdict(one) for one in kept]}

    raise typer.Exit(report(dataset, action, terminal.print_versions, as_json))


@app.command()
def pull(
    url: Annotated[str, typer.Argument(metavar="URL", help="A published dataset.")],
    destination: Destination,
    version: Annotated[
        str | None, typer.Option(metavar="ID", help="A build's version, a version's id or a pin's name.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace changes that another tool made to DST.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make or update a local copy that lerobot opens, fetching only what changed."""

    def action(progress: OnProgress) -> Any:
        return robodata.pull(
            url, destination, version, force=force, storage_options=around().storage_options(url), progress=progress
        )

    def show(result: Any) -> None:
        fetched = f"{counted(result.fetched_files, 'file')}, {result.fetched_bytes / 1e6:,.1f} MB"
        terminal.show(f"{result.status}: {result.path} ({fetched} fetched)")

    raise typer.Exit(report(destination, action, show, as_json))
