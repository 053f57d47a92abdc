"""The commands for a lab: a folder with a robodata.yaml."""

import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.shared import (
    FAILED,
    SET_ASIDE,
    AsJson,
    app,
    failed,
    report,
)
from robodata_pipelines.deferred import building, project
from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.progress import OnProgress


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    demo: Annotated[bool, typer.Option("--demo", help="Also record two small datasets into it.")] = False,
) -> None:
    """Write robodata.yaml, workspace.yaml and dagster.yaml into a new folder."""

    def show(_: object) -> None:
        print(
            f"Put each dataset's recordings in a folder under {folder / 'data/raw'}, and run `robodata up` in {folder}."
        )

    raise typer.Exit(report(str(folder), lambda _: project.init(folder, demo), show, as_json=False))


@app.command()
def up(
    port: Annotated[int, typer.Option(min=1, max=65535)] = 3000,
    host: Annotated[str, typer.Option(help="The UI has no login: whoever reaches it can run builds.")] = "127.0.0.1",
    review_port: Annotated[int | None, typer.Option(min=1, max=65535, help="[default: the next after --port]")] = None,
) -> None:
    """Serve the pipeline and the review page for the robodata.yaml in this folder, or at ROBODATA_CONFIG."""

    try:
        with storage_faults():
            project.serve(host, port, review_port)
    except RobodataError as error:
        raise typer.Exit(failed("", error, as_json=False)) from None


@app.command()
def build(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME...]", help="Only these. [default: all]")] = None,
    as_json: AsJson = False,
) -> None:
    """Do once, without Dagster, all the stale work that robodata.yaml describes. For cron and Slurm."""
    try:
        with storage_faults():
            work, warnings = building.chosen(names or [])
    except RobodataError as error:
        raise typer.Exit(failed("", error, as_json)) from None
    for text in warnings:
        terminal.say(f"warning: {text}")

    def one(key: str, do: Callable[[OnProgress | None], Any]) -> int:
        # A log that cron appends to gets no progress.
        bars = terminal.progress_bars(f"{key}: ") if sys.stderr.isatty() else nullcontext()
        try:
            with storage_faults(), bars as progress:
                done = do(progress)
        # Even a fault of ours must not cost the other datasets their turn.
        except Exception as error:
            if not isinstance(error, RobodataError):
                traceback.print_exc()
            failure = {"status": "failed", "name": key, "error": str(error)}
            terminal.print_json(failure) if as_json else terminal.show(f"{key}: failed: {' '.join(str(error).split())}")
            return FAILED
        terminal.print_remarks(done, f"{key}: ")
        (terminal.print_json if as_json else terminal.print_report)(done)
        return SET_ASIDE if done.rejected else 0

    statuses = [one(*pair) for pair in work]
    raise typer.Exit(FAILED if FAILED in statuses else max(statuses, default=0))
