"""The commands that read or make a dataset. Each imports only what it runs."""

import re
from typing import Annotated, Any

import typer

import robodata_pipelines as robodata
from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.help import examples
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
from robodata_pipelines.deferred import local_workers, startup
from robodata_pipelines.progress import OnProgress


@app.command(
    epilog=examples(
        "inspect recordings",
        "inspect recordings --contact-sheet sheet.jpg",
        "inspect recordings --write-config recordings/dataset.yaml",
    )
)
def inspect(
    source: Annotated[str, typer.Argument(metavar="SRC", help="Recordings, or a dataset; a path or a URL.")],
    fps: Fps = None,
    config: Config = None,
    write_config: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Write a settings file for you to edit, and dataset.schema.json beside it for your editor.",
        ),
    ] = None,
    contact_sheet: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write sample frames of each camera to a .jpg or .png file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what is in recordings or a dataset, without converting.

    It lists the episodes, and the recorded arrays by their names (keys). For each key it shows the LeRobot feature
    that `convert` would make of it, such as observation.state.
    """

    def action(_: OnProgress) -> Any:
        files: dict[str, Any] = {"config": config, "write_config": write_config, "contact_sheet": contact_sheet}
        return robodata.inspect(
            source,
            around().settings_for(source),
            fps=fps,
            storage_options=around().storage_options(source),
            **files,
        )

    with startup.head_start(None):
        raise typer.Exit(report(source, action, terminal.print_inspection, as_json))


@app.command(
    epilog=examples(
        "convert recordings dataset --fps 30 --limit 2",
        'convert recordings dataset --fps 30 --task "Pick up the cube."',
    )
)
def convert(
    source: Recordings,
    destination: Destination,
    fps: Fps = None,
    task: TaskText = None,
    config: Config = None,
    codec: CodecChoice = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Convert only the first N episodes, as a trial. A full run reuses them."),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if any episode is bad, instead of setting it aside.")
    ] = False,
    force: Force = False,
    allow_removal: AllowRemoval = False,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Convert recordings to a LeRobot v3.0 dataset.

    Run it again after you have recorded more: it converts only the new and changed episodes. A bad episode is set
    aside, which means that it is reported and left out. Your recordings are never changed.

    SRC may also be a LeRobot dataset, such as one in v2.1 that you need in v3.0.
    """

    def action(progress: OnProgress) -> Any:
        local_workers.preload("robodata_pipelines.operations.convert")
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


@app.command(
    epilog=examples(
        "stats dataset --force", "stats dataset --no-write --features action", "stats dataset --relative-actions 50"
    )
)
def stats(
    datasets: Annotated[list[str], typer.Argument(metavar="DATASET...", help="LeRobot v3.0 datasets; paths or URLs.")],
    features: Annotated[
        str | None, typer.Option(metavar="A,B", help="Compute only these features, such as action,observation.state.")
    ] = None,
    video_frames_per_episode: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="How many frames of each episode are sampled for a camera. [default: 32]"
        ),
    ] = None,
    quantiles: Annotated[
        Quantiles | None,
        typer.Option(
            help="merged is within 0.05% on a large dataset, and exact on a small one. lerobot matches a checkpoint "
            "from lerobot 0.4.4. [default: merged]"
        ),
    ] = None,
    relative_actions: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="CHUNK_SIZE",
            help="Measure the action minus the state, for a policy that predicts this many relative actions at once. "
            "0 goes back to absolute actions.",
        ),
    ] = None,
    no_write: Annotated[bool, typer.Option("--no-write", help="Print the statistics, and change no file.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Also replace the statistics that exist.")] = False,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Compute the statistics that training uses to normalise data.

    They go into meta/stats.json. Only missing ones are computed, unless you pass --force. A dataset that robodata
    made has them already, so this is mostly for datasets that another tool made or changed.
    """

    def one(dataset: str) -> int:
        def action(progress: OnProgress) -> Any:
            local_workers.preload("robodata_pipelines.operations.stats")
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


@app.command(epilog=examples("crop dataset small", "crop dataset small --roi top=0,80,480,480 --resize 224 224"))
def crop(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A LeRobot dataset; a path or a URL.")],
    destination: Destination,
    roi: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=TOP,LEFT,HEIGHT,WIDTH",
            help="The box to keep of the camera KEY, in pixels. Repeat it for more cameras. "
            "A camera without a box stays as it is. [default: the centre square of every camera]",
        ),
    ] = None,
    resize: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="HEIGHT WIDTH", help="The size of the pictures after cropping. [default: 128 128]"),
    ] = None,
    no_resize: Annotated[bool, typer.Option("--no-resize", help="Crop, but do not resize.")] = False,
    task: TaskText = None,
    codec: CodecChoice = None,
    force: Force = False,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Copy a dataset with its pictures cropped and resized.

    Run it again after SRC has grown: it crops only the new and changed episodes.
    """
    if resize and no_resize:
        raise typer.BadParameter("give either --resize or --no-resize, not both.")
    boxes = _boxes(roi or [])
    size: dict[str, Any] = {"resize_size": resize} if resize or no_resize else {}

    def action(progress: OnProgress) -> Any:
        local_workers.preload("robodata_pipelines.operations.crop")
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


@app.command(epilog=examples("merge monday tuesday cubes --holdout 0.1", "merge cubes --config cubes.yaml"))
def merge(
    places: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC... DST", help="The datasets or folders of recordings to join, and last the folder to write to."
        ),
    ],
    config: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A YAML file of dataset settings for all sources. "
            "Its key `from` can list sources, each with settings of its own.",
        ),
    ] = None,
    holdout: Annotated[
        str | None,
        typer.Option(
            metavar="FRACTION",
            help="Keep this share of the episodes, such as 0.1, out of training. They go into DST_val.",
        ),
    ] = None,
    force: Force = False,
    allow_removal: AllowRemoval = False,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Join datasets and recordings into one training set.

    The sources are called the members of the merge. They need the same features and frame rate. If they differ,
    nothing is written, and you are told which settings make them agree.
    """
    *sources, destination = places

    def action(progress: OnProgress) -> Any:
        local_workers.preload("robodata_pipelines.operations.merge")
        where = around().where(workers, scheduler, *places)
        # The members that the file lists may be URLs.
        where["storage_options"] = around().storage_options(*places, config and "://")
        more: dict[str, Any] = {"config": config, "holdout": holdout, "force": force, "allow_removal": allow_removal}
        return robodata.merge(sources, destination, progress=progress, **more, **where)

    with early_workers(is_new(destination), workers, scheduler):
        raise typer.Exit(report(destination, action, terminal.print_build, as_json))


@app.command(epilog=examples("export dataset dataset_v21"))
def export(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A LeRobot dataset; a path or a URL.")],
    destination: Destination,
    format: Annotated[
        str, typer.Option(metavar="v2.1", help="The LeRobot format to write. There is only v2.1.")
    ] = "v2.1",
    config: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A YAML file of dataset settings, such as `drop`, or `modality` for GR00T's groups of joints.",
        ),
    ] = None,
    force: Force = False,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Copy a dataset as LeRobot v2.1, for openpi and GR00T.

    Those two cannot read v3.0. The command ends by printing how to point each of them at the copy.
    """

    def action(progress: OnProgress) -> Any:
        local_workers.preload("robodata_pipelines.operations.export")
        where = around().where(workers, scheduler, source, destination)
        return robodata.export(
            source, destination, format=format, config=config, force=force, progress=progress, **where
        )

    with early_workers(is_new(destination), workers, scheduler):
        raise typer.Exit(report(destination, action, terminal.print_export, as_json))


@app.command(epilog=examples("verify dataset", "verify dataset --source recordings"))
def verify(
    dataset: OneDataset,
    source: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SRC",
            help="Also compare the dataset with the recordings or dataset that it was made from. "
            "For a merge, repeat this for each source.",
        ),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="For --source: a YAML file of the dataset settings that turn SRC into DATASET."
        ),
    ] = None,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Check that a dataset's files are whole and agree.

    It compares the tables, videos, metadata and statistics with each other, and changes nothing. The dataset may
    come from any tool.
    """

    def action(progress: OnProgress) -> Any:
        where = around().where(workers, scheduler, dataset, *(source or ()))
        return robodata.verify(dataset, source or None, config=config, progress=progress, **where)

    raise typer.Exit(report(dataset, action, terminal.print_verified, as_json))
