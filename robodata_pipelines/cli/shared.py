"""What the commands share: the app, its help, common flags, and how an outcome becomes output and an exit status."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import robodata_pipelines as robodata
from robodata_pipelines.cli import terminal
from robodata_pipelines.errors import RobodataError, storage_faults

FAILED, SET_ASIDE = 1, 3
GROUPS = {
    "Turn recordings into a dataset": ("inspect", "convert"),
    "Check a dataset": ("review", "report", "verify"),
    "Prepare for training": ("merge", "crop", "stats", "export"),
    "Keep and fetch versions of a dataset": ("versions", "diff", "pin", "unpin", "pull", "push"),
    "Convert new recordings automatically": ("init", "up", "build"),
    "Edit settings": ("schema",),
}


class GroupedCommands(TyperGroup):
    """Lists the commands under what people come to do. Typer's own panels need rich, which is slow to load."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, names in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names])


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text)


def option(metavar: str | None, text: str, default: object = None, **checks: Any) -> Any:
    return typer.Option(default, metavar=metavar, help=text, **checks)


def switch(name: str, text: str, **checks: Any) -> Any:
    return typer.Option(False, name, help=text, **checks)


def _epilog(*lines: str) -> str:
    """The end of a help text. The backspace keeps its lines from being wrapped into one."""
    return "\n".join(["\b", "Examples:" if len(lines) > 1 else "Example:", *(f"  robodata {line}" for line in lines)])


app = typer.Typer(
    cls=GroupedCommands,
    help="Turn robot recordings (HDF5, zarr, MCAP, ROS bags) into LeRobot datasets, and prepare those for training.",
    epilog=_epilog("inspect recordings", "convert recordings dataset --fps 30", "convert --help")
    + "\n\nExit status: 0 done, 1 failed, 2 wrong usage, 3 done but without some bad episodes, which were set aside.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Destination = Annotated[
    str, argument("DST", "Where to write: a new or empty folder, or this command's earlier output.")
]
AS_JSON = switch("--json", "Print the result as JSON, one line for each dataset.")
_RUN_FLAGS = {
    "force": switch("--force", "Build every episode again, and replace any changes that another tool made to DST."),
    "allow_removal": switch(
        "--allow-removal", "Go ahead even if DST would lose an archived episode, many episodes, or a feature."
    ),
    "reset": switch("--reset", "Forget the options that DST remembers from earlier builds."),
    "dry_run": switch(
        "--dry-run", "Show what would change, and whether the build would be refused. Nothing is encoded or written."
    ),
    "workers": option(
        "N", "How many processes work at once. 0 does all work in this one. [default: one for each core]", min=0
    ),
    "scheduler": option("tcp://HOST:PORT", "Do the work on the Dask cluster at this address."),
    "as_json": AS_JSON,
}


def command(
    *examples: str, flags: Sequence[str] = (), name: str | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds a command. `flags` names the run flags that follow its own parameters, and arrive in its `**flags`."""

    def add(function: Any) -> Any:
        declared = inspect.signature(function).parameters.values()
        parameters = [parameter for parameter in declared if parameter.kind != parameter.VAR_KEYWORD]
        for key in flags:
            flag, kind = _RUN_FLAGS[key], {"workers": int | None, "scheduler": str | None}.get(key, bool)
            parameters.append(inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=flag, annotation=kind))
        function.__signature__ = inspect.Signature(parameters)
        return app.command(name, epilog=_epilog(*examples))(function)

    return add


def _show_version(wanted: bool) -> None:
    if wanted:
        print(robodata.__version__)
        raise typer.Exit


@app.callback()
def _common(version: bool = switch("--version", "Show the version of robodata.", callback=_show_version)) -> None:
    pass


@contextmanager
def exit_on_error(as_json: bool = False, path: str = "", dry_run: bool = False) -> Iterator[None]:
    try:
        with storage_faults():
            yield
    except RobodataError as error:
        if dry_run and not as_json:
            terminal.print_changes(getattr(error, "changes", ()))
        terminal.say(f"failed: {error}")
        if as_json:
            details = {name: getattr(error, name) for name in ("problems", "changes") if hasattr(error, name)}
            path = re.sub(r"(?<=://)[^/]*@|\?.*", "", path)
            terminal.print_json({"status": "failed", "path": path, "error": str(error)} | details)
        raise typer.Exit(FAILED) from None


def report(result: Any, show: Callable[[Any], None], as_json: bool, prefix: str = "") -> int:
    """Prints one dataset's outcome, and returns the exit status."""
    terminal.print_remarks(result, prefix)
    (terminal.print_json if as_json else show)(result)
    return SET_ASIDE if getattr(result, "rejected", None) and hasattr(result, "converted") else 0
