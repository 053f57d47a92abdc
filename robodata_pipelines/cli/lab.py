"""The commands for a lab, which is a folder with a robodata.yaml, and for the schemas of its settings files."""

import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.shared import AS_JSON, FAILED, argument, command, exit_on_error, option, report, switch
from robodata_pipelines.deferred import building, project, schemas
from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.progress import OnProgress

SettingsFile = StrEnum("SettingsFile", {"lab": "robodata.yaml", "dataset": "dataset.yaml", "review": "review.yaml"})


@command("init my_lab", "init demo --demo")
def init(
    folder: Annotated[Path, argument("DIR", "The folder to set up. It is made if needed.")],
    demo: bool = switch("--demo", "Also add small simulated recordings to try things on."),
) -> None:
    """Set up a folder in which recordings become datasets.

    Such a folder is called a lab. Your settings go into its robodata.yaml, and your recordings under data/raw, in
    one folder for each dataset. Then run `robodata up` or `robodata build` in it.

    It also gets workspace.yaml and dagster.yaml for Dagster, and robodata.schema.json for your editor.
    """
    with exit_on_error():
        project.init(folder, demo)
    print(f"Put each dataset's recordings in a folder under {folder / 'data/raw'}, and run `robodata up` in {folder}.")


@command("up", "up --port 8000")
def up(
    port: int = option("N", "The port of Dagster's web page.", 3000, min=1, max=65535),
    host: str = option(
        "ADDRESS",
        "The address to listen on. There is no login: whoever reaches it can start builds and drop episodes.",
        "127.0.0.1",
    ),
    review_port: int | None = option(
        "N", "The port of the review page. [default: the next after --port]", min=1, max=65535
    ),
) -> None:
    """Watch for new recordings, and convert them as they arrive.

    It starts Dagster, whose web page shows every dataset and build, and the review page. Ctrl-C stops both.

    Run it in a folder that `robodata init` has set up, or set ROBODATA_CONFIG to the path of a robodata.yaml.
    """
    with exit_on_error():
        project.serve(host, port, review_port)


@command("build", "build pick_cube")
def build(
    names: Annotated[list[str] | None, argument("[NAME...]", "The datasets or merges to build. [default: all]")] = None,
    allow_removal: bool = switch(
        "--allow-removal", "Remove at once the episodes whose recordings are gone, even many or archived ones."
    ),
    as_json: bool = AS_JSON,
) -> None:
    """Bring all datasets up to date once, as from cron or Slurm.

    It does the work of `robodata up` without Dagster, and then exits. It builds only the datasets and merges whose
    recordings or settings have changed.

    Run it in a folder that `robodata init` has set up, or set ROBODATA_CONFIG to the path of a robodata.yaml.
    """
    with exit_on_error(as_json):
        work, warnings = building.select_work(names or [], allow_removal)
    for text in warnings:
        terminal.say(f"warning: {text}")

    def run(key: str, action: Callable[[OnProgress | None], Any]) -> int:
        # A log that cron appends to gets no progress.
        bars = terminal.progress_bars(f"{key}: ") if sys.stderr.isatty() else nullcontext()
        try:
            with storage_faults(), bars as progress:
                result = action(progress)
        # Even a fault of ours must not cost the other datasets their turn.
        except Exception as error:
            if not isinstance(error, RobodataError):
                traceback.print_exc()
            failure = {"status": "failed", "name": key, "error": str(error)}
            terminal.print_json(failure) if as_json else terminal.show(f"{key}: failed: {' '.join(str(error).split())}")
            return FAILED
        return report(result, terminal.print_report, as_json, f"{key}: ")

    statuses = [run(key, action) for key, action in work]
    raise typer.Exit(FAILED if FAILED in statuses else max(statuses, default=0))


@command("schema dataset.yaml > dataset.schema.json")
def schema(file: Annotated[SettingsFile, argument("FILE", "The file that the schema is for.")]) -> None:
    """Print a JSON Schema, so that your editor checks settings.

    `robodata init` and `robodata inspect --write-config` set this up for the files that they write. For a file of
    your own, save the schema beside it, and make this its first line:

    \b
      # yaml-language-server: $schema=dataset.schema.json

    Your editor needs a YAML language server, such as the YAML extension of VS Code.
    """
    print(schemas.schema_text(file), end="")
