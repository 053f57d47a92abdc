"""The command that serves the review page."""

from typing import Annotated

import typer

from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.help import examples
from robodata_pipelines.cli.shared import app, around, failed
from robodata_pipelines.deferred import serving
from robodata_pipelines.errors import RobodataError, storage_faults


@app.command(epilog=examples("review dataset", "review dataset --source recordings"))
def review(
    dataset: Annotated[
        str | None,
        typer.Argument(
            metavar="DATASET",
            help="A LeRobot dataset; a path or a URL. [default: all datasets of the robodata.yaml in this folder]",
        ),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="SRC", help="The folder that DATASET was made from. Give it if that folder has moved."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, metavar="N", help="The port of the page. [default: 3001, or any free one]"),
    ] = None,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS", help="The address to listen on. There is no login: whoever reaches it can drop episodes."
        ),
    ] = "127.0.0.1",
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Watch episodes in a browser, and drop the bad ones.

    The most suspicious episodes come first. Your decisions are saved in review.yaml, beside the recordings. They
    take effect when you next build the dataset, such as with `robodata convert`. No recording is deleted.
    """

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
