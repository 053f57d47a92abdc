"""The command that serves the review page."""

from typing import Annotated

import typer

from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.shared import app, around, failed
from robodata_pipelines.deferred import serving
from robodata_pipelines.errors import RobodataError, storage_faults


@app.command()
def review(
    dataset: Annotated[
        str | None, typer.Argument(metavar="DATASET", help="From any writer; a path or a URL. [default: the lab's]")
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="SRC", help="The folder for review.yaml. [default: what it was made from]")
    ] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="[default: 3001, or any free one]")] = None,
    host: Annotated[str, typer.Option(help="The page has no login: whoever reaches it can decide.")] = "127.0.0.1",
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve a page on which to watch episodes, worst first, and to drop the bad ones."""

    def announce(address: str) -> None:
        if not parent:
            terminal.show(f"The review page is at {address}\nCtrl-C stops it. Each decision is saved at once.")

    try:
        with storage_faults():
            with terminal.progress_bars() as progress:
                # What a dataset was made from may be in a bucket.
                shelf = serving.shelf_for(dataset, source, around().storage_options("://"), progress)
            serving.serve(shelf, host, port, announce, parent)
    except RobodataError as error:
        raise typer.Exit(failed("", error, as_json=False)) from None
