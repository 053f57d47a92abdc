"""The commands that read or make a dataset. Each imports only what it runs."""

import re
from typing import Annotated, Any

import typer

import robodata_pipelines as robodata
from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.shared import (
    AllowRemoval,
    AsJson,
    CodecChoice,
    Config,
    Destination,
    Force,
    Fps,
    OneDataset,
    Quantiles,
    Recordings,
    Scheduler,
    TaskText,
    WorkerCount,
    app,
    around,
    early_workers,
    is_new,
    report,
)
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.workers.local import preload
from robodata_pipelines.workers.startup import head_start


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
            around().settings_for(source),
            fps=fps,
            storage_options=around().storage_options(source),
            **files,
        )

    with head_start(None):
        raise typer.Exit(report(source, action, terminal.print_inspection, as_json))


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
    allow_removal: AllowRemoval = False,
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
            around().settings_for(source, destination),
            config=config,
            fps=fps,
            task=task,
            codec=codec,
            strict=strict or None,
            limit=limit,
            force=force,
            allow_removal=allow_removal,
            progress=progress,
            **around().where(workers, scheduler, source, destination),
        )

    with early_workers(is_new(destination), workers, scheduler):
        raise typer.Exit(report(destination, action, terminal.print_build, as_json))


@app.command()
def stats(
    datasets: Annotated[list[str], typer.Argument(metavar="DATASET...", help="LeRobot v3.0 datasets.")],
    features: Annotated[str | None, typer.Option(metavar="A,B", help="Only these features.")] = None,
    video_frames_per_episode: Annotated[int | None, typer.Option(min=1, metavar="N", help="[default: 32]")] = None,
    quantiles: Annotated[Quantiles | None, typer.Option(help="lerobot: as 0.4.4 does. [default: exact]")] = None,
    relative_actions: Annotated[
        int | None,
        typer.Option(min=0, metavar="CHUNK_SIZE", help="Measure the action minus the state. 0 returns to absolute."),
    ] = None,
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
                settings=around().settings_for(dataset, section="stats"),
                features=None if features is None else [name.strip() for name in features.split(",") if name.strip()],
                video_frames_per_episode=video_frames_per_episode,
                quantiles=quantiles,
                relative_actions=relative_actions,
                write=not no_write,
                force=force,
                progress=progress,
                **around().where(workers, scheduler, dataset),
            )

        return report(dataset, action, terminal.print_stats, as_json)

    with early_workers(force or no_write, workers, scheduler):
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
            around().settings_for(source, destination, section="crop"),
            crop_params=boxes or None,
            task=task,
            codec=codec,
            force=force,
            progress=progress,
            **around().where(workers, scheduler, source, destination),
            **size,
        )

    with early_workers(is_new(destination), workers, scheduler):
        raise typer.Exit(report(destination, action, terminal.print_build, as_json))


@app.command()
def merge(
    places: Annotated[
        list[str], typer.Argument(metavar="SRC... DST", help="Datasets or folders of recordings, then the output.")
    ],
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="One entry of `merges`, with or without `from`.")
    ] = None,
    holdout: Annotated[str | None, typer.Option(metavar="FRACTION", help="Put this share into DST_val.")] = None,
    force: Force = False,
    allow_removal: AllowRemoval = False,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Make one training set from several datasets and folders of recordings. Video is copied where it can be."""
    *sources, destination = places

    def action(progress: OnProgress) -> Any:
        preload("robodata_pipelines.operations.merge")
        where = around().where(workers, scheduler, *places)
        # The members that the file lists may be URLs.
        where["storage_options"] = around().storage_options(*places, config and "://")
        more: dict[str, Any] = {"config": config, "holdout": holdout, "force": force, "allow_removal": allow_removal}
        return robodata.merge(sources, destination, progress=progress, **more, **where)

    with early_workers(is_new(destination), workers, scheduler):
        raise typer.Exit(report(destination, action, terminal.print_build, as_json))


@app.command()
def export(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A LeRobot v3.0 dataset; a path or a URL.")],
    destination: Destination,
    format: Annotated[str, typer.Option(metavar="v2.1", help="The only one so far.")] = "v2.1",
    config: Annotated[str | None, typer.Option(metavar="FILE", help="Dataset settings, such as `modality`.")] = None,
    force: Force = False,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Make a copy of a dataset as LeRobot v2.1, for openpi and GR00T."""

    def action(progress: OnProgress) -> Any:
        preload("robodata_pipelines.operations.export")
        where = around().where(workers, scheduler, source, destination)
        return robodata.export(
            source, destination, format=format, config=config, force=force, progress=progress, **where
        )

    with early_workers(is_new(destination), workers, scheduler):
        raise typer.Exit(report(destination, action, terminal.print_export, as_json))


@app.command()
def verify(
    dataset: OneDataset,
    source: Annotated[
        list[str] | None,
        typer.Option(metavar="SRC", help="Also compare with what it was made from. For a merge, give each member."),
    ] = None,
    config: Config = None,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Check a dataset from any writer."""

    def action(progress: OnProgress) -> Any:
        where = around().where(workers, scheduler, dataset, *(source or ()))
        return robodata.verify(dataset, source or None, config=config, progress=progress, **where)

    raise typer.Exit(report(dataset, action, terminal.print_verified, as_json))
