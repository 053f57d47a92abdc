"""The `robodata` command: arguments in, results out. Each command imports only what it runs."""

import dataclasses
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

import robodata_pipelines as robodata
from robodata_pipelines.cli import terminal
from robodata_pipelines.deferred import options, project, surroundings
from robodata_pipelines.errors import RobodataError, VerificationError, counted, storage_faults
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.workers.local import preload, skip_pandas
from robodata_pipelines.workers.startup import head_start

FAILED, SET_ASIDE = 1, 3
app = typer.Typer(
    help="Raw HDF5 and zarr robot recordings to LeRobot v3.0 datasets.",
    epilog="Exit status: 0 done, 1 failed, 2 wrong usage, 3 published with episodes set aside.",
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

    exact = "exact"
    lerobot = "lerobot"


def _checked_rate(text: str | None) -> str | None:
    try:
        return text and str(options.parse_rate(text))
    except ValueError as error:
        raise typer.BadParameter(f"{error}.") from None


Recordings = Annotated[str, typer.Argument(metavar="SRC", help="A recording or a folder of them; a path or a URL.")]
Destination = Annotated[str, typer.Argument(metavar="DST", help="A new or empty folder, or an earlier output.")]
OneDataset = Annotated[str, typer.Argument(metavar="DATASET", help="A LeRobot v3.0 dataset; a path or a URL.")]
Fps = Annotated[str | None, typer.Option(metavar="N", callback=_checked_rate, help="The rate: 30, 29.97, 30000/1001.")]
Config = Annotated[str | None, typer.Option(metavar="FILE", help="Dataset settings, over the folder's dataset.yaml.")]
TaskText = Annotated[str | None, typer.Option("--task", metavar="TEXT", help="The task of every episode.")]
CodecChoice = Annotated[Codec | None, typer.Option(help="The video codec. [default: h264]")]
Force = Annotated[bool, typer.Option("--force", help="Do everything again, even if it is up to date.")]
WorkerCount = Annotated[int | None, typer.Option(min=0, metavar="N", help="Worker processes. [default: one a core]")]
Scheduler = Annotated[str | None, typer.Option(metavar="tcp://HOST:PORT", help="Run on this Dask cluster.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a dataset.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(robodata.__version__)
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@cache
def _around() -> Any:
    return surroundings.Surroundings()


def _report(path: str, action: Callable[[OnProgress], Any], show: Callable[[Any], None], as_json: bool) -> int:
    """Runs one dataset's work, prints the outcome, and returns the exit status."""
    try:
        with storage_faults(), terminal.progress_bars() as progress:
            result = action(progress)
    except RobodataError as error:
        terminal.say(f"failed: {error}")
        if as_json:
            problems = {"problems": error.problems} if isinstance(error, VerificationError) else {}
            terminal.print_json(
                {"status": "failed", "path": re.sub(r"://[^/]*@|\?.*", "://", path), "error": str(error)} | problems
            )
        return FAILED
    terminal.print_remarks(result)
    (terminal.print_json if as_json else show)(result)
    return SET_ASIDE if getattr(result, "rejected", None) and hasattr(result, "converted") else 0


def _early_workers(is_sure: bool, workers: int | None, scheduler: str | None) -> AbstractContextManager[None]:
    """A command that is sure to need its workers starts them at once."""
    return head_start(workers) if is_sure and workers != 0 and not scheduler else nullcontext()


def _is_new(destination: str) -> bool:
    return "://" not in destination and not Path(destination).exists()


@app.command()
def inspect(
    source: Annotated[str, typer.Argument(metavar="SRC", help="Recordings, or a dataset; a path or a URL.")],
    fps: Fps = None,
    config: Config = None,
    write_config: Annotated[str | None, typer.Option(metavar="FILE", help="Write a starter dataset.yaml.")] = None,
    contact_sheet: Annotated[str | None, typer.Option(metavar="FILE", help="Write sample frames to a .jpg.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the layout, the episodes, and what each key becomes, without converting."""

    def action(_: OnProgress) -> Any:
        files: dict[str, Any] = {"config": config, "write_config": write_config, "contact_sheet": contact_sheet}
        return robodata.inspect(
            source,
            _around().settings_for(source),
            fps=fps,
            storage_options=_around().storage_options(source),
            **files,
        )

    with head_start(None):
        raise typer.Exit(_report(source, action, terminal.print_inspection, as_json))


@app.command()
def convert(
    source: Recordings,
    destination: Destination,
    fps: Fps = None,
    task: TaskText = None,
    config: Config = None,
    codec: CodecChoice = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="A trial of the first N episodes.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail instead of setting an episode aside.")] = False,
    force: Force = False,
    allow_removal: Annotated[bool, typer.Option("--allow-removal", help="Let many episodes go at once.")] = False,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Convert recordings to a LeRobot v3.0 dataset. Only new or changed episodes are encoded."""

    def action(progress: OnProgress) -> Any:
        preload("robodata_pipelines.operations.convert")
        return robodata.convert(
            source,
            destination,
            _around().settings_for(source, destination),
            config=config,
            fps=fps,
            task=task,
            codec=codec,
            strict=strict or None,
            limit=limit,
            force=force,
            allow_removal=allow_removal,
            progress=progress,
            **_around().where(workers, scheduler, source, destination),
        )

    with _early_workers(_is_new(destination), workers, scheduler):
        raise typer.Exit(_report(destination, action, terminal.print_build, as_json))


@app.command()
def stats(
    datasets: Annotated[list[str], typer.Argument(metavar="DATASET...", help="LeRobot v3.0 datasets.")],
    features: Annotated[str | None, typer.Option(metavar="A,B", help="Only these features.")] = None,
    video_frames_per_episode: Annotated[int | None, typer.Option(min=1, metavar="N", help="[default: 32]")] = None,
    quantiles: Annotated[Quantiles | None, typer.Option(help="lerobot: as 0.4.4 does. [default: exact]")] = None,
    no_write: Annotated[bool, typer.Option("--no-write", help="Compute, and change nothing.")] = False,
    force: Force = False,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Compute correct statistics for datasets from any writer."""

    def one(dataset: str) -> int:
        def action(progress: OnProgress) -> Any:
            preload("robodata_pipelines.operations.stats")
            return robodata.stats(
                dataset,
                settings=_around().settings_for(dataset, section="stats"),
                features=None if features is None else [name.strip() for name in features.split(",") if name.strip()],
                video_frames_per_episode=video_frames_per_episode,
                quantiles=quantiles,
                write=not no_write,
                force=force,
                progress=progress,
                **_around().where(workers, scheduler, dataset),
            )

        return _report(dataset, action, terminal.print_stats, as_json)

    with _early_workers(force or no_write, workers, scheduler):
        raise typer.Exit(max([one(dataset) for dataset in datasets]))


def _boxes(rois: list[str]) -> dict[str, list[int]]:
    boxes = {}
    for roi in rois:
        parsed = re.fullmatch(r"(.+)=[(\[]?((?:\s*-?\d+\s*,){3}\s*-?\d+\s*)[)\]]?", roi)
        if not parsed or parsed[1] in boxes:
            raise typer.BadParameter(
                f"'{roi}': give each camera once, as KEY=TOP,LEFT,HEIGHT,WIDTH.", param_hint="--roi"
            )
        boxes[parsed[1]] = [int(number) for number in parsed[2].split(",")]
    return boxes


@app.command()
def crop(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A LeRobot v3.0 dataset; a path or a URL.")],
    destination: Destination,
    roi: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=TOP,LEFT,HEIGHT,WIDTH", help="A camera's box. [default: every centre square]"),
    ] = None,
    resize: Annotated[tuple[int, int] | None, typer.Option(metavar="HEIGHT WIDTH", help="[default: 128 128]")] = None,
    no_resize: Annotated[bool, typer.Option("--no-resize", help="Crop only.")] = False,
    task: TaskText = None,
    codec: CodecChoice = None,
    force: Force = False,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Make a copy of a dataset with its cameras cropped and resized."""
    if resize and no_resize:
        raise typer.BadParameter("give either --resize or --no-resize.")
    boxes = _boxes(roi or [])
    size: dict[str, Any] = {"resize_size": resize} if resize or no_resize else {}

    def action(progress: OnProgress) -> Any:
        preload("robodata_pipelines.operations.crop")
        return robodata.crop(
            source,
            destination,
            _around().settings_for(source, destination, section="crop"),
            crop_params=boxes or None,
            task=task,
            codec=codec,
            force=force,
            progress=progress,
            **_around().where(workers, scheduler, source, destination),
            **size,
        )

    with _early_workers(_is_new(destination), workers, scheduler):
        raise typer.Exit(_report(destination, action, terminal.print_build, as_json))


@app.command()
def verify(
    dataset: OneDataset,
    source: Annotated[str | None, typer.Option(metavar="SRC", help="Also compare with what it was made from.")] = None,
    config: Config = None,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Check a dataset from any writer."""

    def action(progress: OnProgress) -> Any:
        where = _around().where(workers, scheduler, dataset, source)
        return robodata.verify(dataset, source, config=config, progress=progress, **where)

    raise typer.Exit(_report(dataset, action, terminal.print_verified, as_json))


@app.command()
def pin(dataset: OneDataset, name: Annotated[str, typer.Argument(metavar="NAME")], as_json: AsJson = False) -> None:
    """Print the path of a version that is never pruned, for a training run."""

    def action(_: OnProgress) -> Any:
        return {
            "status": "written",
            "path": str(robodata.pin(dataset, name, storage_options=_around().storage_options(dataset))),
        }

    raise typer.Exit(_report(dataset, action, lambda result: print(result["path"]), as_json))


@app.command()
def unpin(dataset: OneDataset, name: Annotated[str, typer.Argument(metavar="NAME")], as_json: AsJson = False) -> None:
    """Release a pin. Its version is deleted, unless it is kept for another reason."""

    def action(_: OnProgress) -> Any:
        robodata.unpin(dataset, name, storage_options=_around().storage_options(dataset))
        return {"status": "written", "path": dataset}

    raise typer.Exit(_report(dataset, action, lambda _: terminal.show(f"released: {name}"), as_json))


@app.command()
def versions(dataset: OneDataset, as_json: AsJson = False) -> None:
    """List the versions that are kept, newest first, with what changed in each and its pins."""

    def action(_: OnProgress) -> Any:
        kept = robodata.versions(dataset, storage_options=_around().storage_options(dataset))
        return {"status": "computed", "path": dataset, "versions": [dataclasses.asdict(one) for one in kept]}

    raise typer.Exit(_report(dataset, action, terminal.print_versions, as_json))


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
            url, destination, version, force=force, storage_options=_around().storage_options(url), progress=progress
        )

    def show(result: Any) -> None:
        fetched = f"{counted(result.fetched_files, 'file')}, {result.fetched_bytes / 1e6:,.1f} MB"
        terminal.show(f"{result.status}: {result.path} ({fetched} fetched)")

    raise typer.Exit(_report(destination, action, show, as_json))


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

    raise typer.Exit(_report(str(folder), lambda _: project.init(folder, demo), show, as_json=False))


@app.command()
def up(
    port: Annotated[int, typer.Option(min=1, max=65535)] = 3000,
    host: Annotated[str, typer.Option(help="The UI has no login: whoever reaches it can run builds.")] = "127.0.0.1",
) -> None:
    """Serve the pipeline for the robodata.yaml in this folder, or at ROBODATA_CONFIG."""

    try:
        with storage_faults():
            project.serve(host, port)
    except RobodataError as error:
        terminal.say(f"failed: {error}")
        raise typer.Exit(FAILED) from None


def main() -> None:
    skip_pandas()
    # Dask logs a traceback for each lost connection, ahead of our own sentence on it.
    os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # So that workers are stopped and the stage is removed, as on Ctrl-C.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(prog_name="robodata")
