"""The commands for a lab: a folder with a robodata.yaml."""

import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.help import examples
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


@app.command(epilog=examples("init my_lab", "init demo --demo"))
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to set up. It is made if needed.")],
    demo: Annotated[bool, typer.Option("--demo", help="Also add small simulated recordings to try things on.")] = False,
) -> None:
    """Set up a folder in which recordings become datasets.

    Such a folder is called a lab. Your settings go into its robodata.yaml, and your recordings under data/raw, in
    one folder for each dataset. Then run `robodata up` or `robodata build` in it.

    It also gets workspace.yaml and dagster.yaml for Dagster, and robodata.schema.json for your editor.
    """

    def show(_: object) -> None:
        print(
            f"Put each dataset's recordings in a folder under {folder / 'data/raw'}, and run `robodata up` in {folder}."
        )

    raise typer.Exit(report(str(folder), lambda _: project.init(folder, demo), show, as_json=False))


@app.command(epilog=examples("up", "up --port 8000"))
def up(
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="The port of Dagster's web page.")] = 3000,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="The address to listen on. There is no login: whoever reaches it can start builds and drop episodes.",
        ),
    ] = "127.0.0.1",
    review_port: Annotated[
        int | None,
        typer.Option(
            min=1, max=65535, metavar="N", help="The port of the review page. [default: the next after --port]"
        ),
    ] = None,
) -> None:
    """Watch for new recordings, and convert them as they arrive.

    It starts Dagster, whose web page shows every dataset and build, and the review page. Ctrl-C stops both.

    Run it in a folder that `robodata init` has set up, or set ROBODATA_CONFIG to the path of a robodata.yaml.
    """
    try:
        with storage_faults():
            project.serve(host, port, review_port)
    except RobodataError as error:
        raise typer.Exit(failed("", error, as_json=False)) from None


@app.command(epilog=examples("build", "build pick_cube"))
def build(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME...]", help="The datasets or merges to build. [default: all]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Bring all datasets up to date once, as from cron or Slurm.

    It does the work of `robodata up` without Dagster, and then exits. It builds only the datasets and merges whose
    recordings or settings have changed.

    Run it in a folder that `robodata init` has set up, or set ROBODATA_CONFIG to the path of a robodata.yaml.
    """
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
