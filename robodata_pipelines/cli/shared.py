"""What the commands share: the app, common arguments, and how an outcome becomes output and an exit status."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

import robodata_pipelines as robodata
from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.help import GroupedCommands, examples
from robodata_pipelines.deferred import options, startup, surroundings
from robodata_pipelines.errors import RobodataError, VerificationError, storage_faults
from robodata_pipelines.progress import OnProgress

FAILED, SET_ASIDE = 1, 3
app = typer.Typer(
    cls=GroupedCommands,
    help="Turn robot recordings (HDF5, zarr, MCAP, ROS bags) into LeRobot datasets, and prepare those for training.",
    epilog=examples("inspect recordings", "convert recordings dataset --fps 30", "convert --help")
    + "\n\nExit status: 0 done, 1 failed, 2 wrong usage, 3 done but without some bad episodes, which were set aside.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Codec(StrEnum):
    """The choices of `--codec`."""

    h264 = "h264"
    av1 = "av1"


class Quantiles(StrEnum):
    """The choices of `--quantiles`."""

    merged = "merged"
    exact = "exact"
    lerobot = "lerobot"


def _checked_rate(text: str | None) -> str | None:
    try:
        return text and str(options.parse_rate(text))
    except ValueError as error:
        raise typer.BadParameter(f"{error}.") from None


Recordings = Annotated[str, typer.Argument(metavar="SRC", help="A recording or a folder of them; a path or a URL.")]
Destination = Annotated[
    str, typer.Argument(metavar="DST", help="Where to write: a new or empty folder, or this command's earlier output.")
]
OneDataset = Annotated[str, typer.Argument(metavar="DATASET", help="A LeRobot dataset; a path or a URL.")]
Fps = Annotated[
    str | None,
    typer.Option(
        metavar="N",
        callback=_checked_rate,
        help="The frame rate of the recordings, such as 30, 29.97 or 30000/1001. [default: the one that they store]",
    ),
]
Config = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A YAML file of dataset settings. They win over the dataset.yaml in SRC."),
]
TaskText = Annotated[
    str | None,
    typer.Option("--task", metavar="TEXT", help="What the robot does, in words. Every episode gets this task."),
]
CodecChoice = Annotated[Codec | None, typer.Option(help="The video codec. [default: h264]")]
Force = Annotated[
    bool,
    typer.Option(
        "--force",
        help="Build every episode again, and replace any changes that another tool made to DST.",
    ),
]
AllowRemoval = Annotated[
    bool, typer.Option("--allow-removal", help="Go ahead even if DST would lose many episodes, or a feature.")
]
WorkerCount = Annotated[
    int | None,
    typer.Option(
        min=0,
        metavar="N",
        help="How many processes work at once. 0 does all work in this one. [default: one for each core]",
    ),
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="tcp://HOST:PORT", help="Do the work on the Dask cluster at this address.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, one line for each dataset.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(robodata.__version__)
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version of robodata.")
    ] = False,
) -> None:
    pass


@cache
def around() -> Any:
    return surroundings.Surroundings()


def report(path: str, action: Callable[[OnProgress], Any], show: Callable[[Any], None], as_json: bool) -> int:
    """Runs one dataset's work, prints the outcome, and returns the exit status."""
    try:
        with storage_faults(), terminal.progress_bars() as progress:
            result = action(progress)
    except RobodataError as error:
        return failed(path, error, as_json)
    terminal.print_remarks(result)
    (terminal.print_json if as_json else show)(result)
    return SET_ASIDE if getattr(result, "rejected", None) and hasattr(result, "converted") else 0


def failed(path: str, error: RobodataError, as_json: bool) -> int:
    terminal.say(f"failed: {error}")
    if as_json:
        problems = {"problems": error.problems} if isinstance(error, VerificationError) else {}
        path = re.sub(r"://[^/]*@|\?.*", "://", path)
        terminal.print_json({"status": "failed", "path": path, "error": str(error)} | problems)
    return FAILED


def early_workers(is_sure: bool, workers: int | None, scheduler: str | None) -> AbstractContextManager[None]:
    """A command that is sure to need its workers starts them at once."""
    return startup.head_start(workers) if is_sure and workers != 0 and not scheduler else nullcontext()


def is_new(destination: str) -> bool:
    return "://" not in destination and not Path(destination).exists()
