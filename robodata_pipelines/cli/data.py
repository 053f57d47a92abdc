"""The commands that read or make a dataset. Each imports only what it runs."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import robodata_pipelines as robodata
from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.shared import AsJson, Destination, argument, command, exit_on_error, option, report
from robodata_pipelines.deferred import lab_defaults, local_workers, options, review_server, session_cache, startup
from robodata_pipelines.progress import OnProgress

_WORKER_FLAGS = ("workers", "scheduler", "as_json")
_COPY_FLAGS = ("force", "dry_run", *_WORKER_FLAGS)
_BUILD_FLAGS = ("force", "allow_removal", "dry_run", *_WORKER_FLAGS)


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


Fps = Annotated[
    str | None,
    option(
        "N",
        "The frame rate of the recordings, such as 30, 29.97 or 30000/1001. [default: the one that they store]",
        callback=_checked_rate,
    ),
]
Config = Annotated[
    str | None, option("FILE", "A YAML file of dataset settings. They win over the dataset.yaml in SRC.")
]
TaskText = Annotated[
    str | None,
    typer.Option("--task", metavar="TEXT", help="What the robot does, in words. Every episode gets this task."),
]
CodecChoice = Annotated[Codec | None, typer.Option(help="The video codec. [default: h264]")]
SourceDataset = Annotated[str, argument("SRC", "A LeRobot dataset; a path or a URL.")]


def _early_workers(are_needed: bool, flags: dict[str, Any]) -> AbstractContextManager[None]:
    """A command that is sure to need its workers starts them at once."""
    are_local = flags["workers"] != 0 and not flags["scheduler"]
    return startup.prestarted(flags["workers"]) if are_needed and are_local else nullcontext()


def _run(
    operation: str, call: Callable[..., Any], places: Sequence[str], show: Callable[[Any], None], flags: dict[str, Any]
) -> int:
    """Calls an operation with the arguments that the run flags stand for. It reports on the last of the `places`."""
    switches = {name: True for name in ("force", "allow_removal", "dry_run") if flags.get(name)}

    def action(progress: OnProgress) -> Any:
        local_workers.preload(f"robodata_pipelines.operations.{operation}")
        arguments = lab_defaults.run_arguments(flags["workers"], flags["scheduler"], *places)
        return call(progress=progress, **arguments, **switches)

    return report(places[-1], action, show, flags["as_json"], "dry_run" in switches)


def _build(operation: str, call: Callable[..., Any], places: Sequence[str], flags: dict[str, Any]) -> NoReturn:
    is_new = "://" not in places[-1] and not Path(places[-1]).exists()
    show = terminal.print_export if operation == "export" else terminal.print_build
    with _early_workers(is_new and not flags["dry_run"], flags):
        raise typer.Exit(_run(operation, call, places, show, flags))


@command(
    "inspect recordings",
    "inspect recordings --contact-sheet sheet.jpg",
    "inspect recordings --write-config recordings/dataset.yaml",
)
def inspect(
    source: Annotated[str, argument("SRC", "Recordings, or a dataset; a path or a URL.")],
    fps: Fps = None,
    config: Config = None,
    write_config: Annotated[
        str | None,
        option("FILE", "Write a settings file for you to edit, and dataset.schema.json beside it for your editor."),
    ] = None,
    contact_sheet: Annotated[
        str | None, option("FILE", "Write sample frames of each camera to a .jpg or .png file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what is in recordings or a dataset, without converting.

    It lists the episodes, and the recorded arrays by their names (keys). For each key it shows the LeRobot feature
    that `convert` would make of it, such as observation.state.
    """

    def action(_: OnProgress) -> Any:
        files: dict[str, Any] = {"config": config, "write_config": write_config, "contact_sheet": contact_sheet}
        settings, storage = lab_defaults.settings_for(source), lab_defaults.storage_options(source)
        return robodata.inspect(source, settings, fps=fps, storage_options=storage, **files)

    with startup.prestarted(None):
        raise typer.Exit(report(source, action, terminal.print_inspection, as_json))


@command(
    "convert recordings dataset --fps 30 --limit 2",
    'convert recordings dataset --fps 30 --task "Pick up the cube."',
    flags=_BUILD_FLAGS,
)
def convert(
    source: Annotated[str, argument("SRC", "A recording or a folder of them; a path or a URL.")],
    destination: Destination,
    fps: Fps = None,
    task: TaskText = None,
    config: Config = None,
    codec: CodecChoice = None,
    limit: Annotated[
        int | None, option("N", "Convert only the first N episodes, as a trial. A full run reuses them.", min=1)
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if any episode is bad, instead of setting it aside.")
    ] = False,
    **flags: Any,
) -> None:
    """Convert recordings to a LeRobot v3.0 dataset.

    Run it again after you have recorded more: it converts only the new and changed episodes. A bad episode is set
    aside, which means that it is reported and left out. Your recordings are never changed.

    SRC may also be a LeRobot dataset, such as one in v2.1 that you need in v3.0.
    """

    def call(**run: Any) -> Any:
        settings = lab_defaults.settings_for(source, destination)
        overrides: dict[str, Any] = {"fps": fps, "task": task, "codec": codec, "strict": strict or None}
        return robodata.convert(source, destination, settings, config=config, limit=limit, **overrides, **run)

    _build("convert", call, [source, destination], flags)


@command(
    "stats dataset --force",
    "stats dataset --no-write --features action",
    "stats dataset --relative-actions 50",
    flags=_WORKER_FLAGS,
)
def stats(
    datasets: Annotated[list[str], argument("DATASET...", "LeRobot v3.0 datasets; paths or URLs.")],
    features: Annotated[
        str | None, option("A,B", "Compute only these features, such as action,observation.state.")
    ] = None,
    video_frames_per_episode: Annotated[
        int | None, option("N", "How many frames of each episode are sampled for a camera. [default: 32]", min=1)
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
        option(
            "CHUNK_SIZE",
            "Measure the action minus the state, for a policy that predicts this many relative actions at once. "
            "0 goes back to absolute actions.",
            min=0,
        ),
    ] = None,
    no_write: Annotated[bool, typer.Option("--no-write", help="Print the statistics, and change no file.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Also replace the statistics that exist.")] = False,
    **flags: Any,
) -> None:
    """Compute the statistics that training uses to normalise data.

    They go into meta/stats.json. Only missing ones are computed, unless you pass --force. A dataset that robodata
    made has them already, so this is mostly for datasets that another tool made or changed.
    """

    def measure(dataset: str) -> int:
        def call(**run: Any) -> Any:
            return robodata.stats(
                dataset,
                settings=lab_defaults.settings_for(dataset, section="stats"),
                features=None if features is None else [name.strip() for name in features.split(",") if name.strip()],
                video_frames_per_episode=video_frames_per_episode,
                quantiles=quantiles,
                relative_actions=relative_actions,
                write=not no_write,
                force=force,
                **run,
            )

        return _run("stats", call, [dataset], terminal.print_stats, flags)

    with _early_workers(force or no_write, flags):
        raise typer.Exit(max(map(measure, datasets)))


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


@command("crop dataset small", "crop dataset small --roi top=0,80,480,480 --resize 224 224", flags=_COPY_FLAGS)
def crop(
    source: SourceDataset,
    destination: Destination,
    roi: Annotated[
        list[str] | None,
        option(
            "KEY=TOP,LEFT,HEIGHT,WIDTH",
            "The box to keep of the camera KEY, in pixels. Repeat it for more cameras. "
            "A camera without a box stays as it is. [default: the centre square of every camera]",
        ),
    ] = None,
    resize: Annotated[
        tuple[int, int] | None, option("HEIGHT WIDTH", "The size of the pictures after cropping. [default: 128 128]")
    ] = None,
    no_resize: Annotated[bool, typer.Option("--no-resize", help="Crop, but do not resize.")] = False,
    task: TaskText = None,
    codec: CodecChoice = None,
    **flags: Any,
) -> None:
    """Copy a dataset with its pictures cropped and resized.

    Run it again after SRC has grown: it crops only the new and changed episodes.
    """
    if resize and no_resize:
        raise typer.BadParameter("give either --resize or --no-resize, not both.")
    boxes = _boxes(roi or []) or None
    size: dict[str, Any] = {"resize_size": resize} if resize or no_resize else {}

    def call(**run: Any) -> Any:
        settings = lab_defaults.settings_for(source, destination, section="crop")
        return robodata.crop(source, destination, settings, crop_params=boxes, task=task, codec=codec, **size, **run)

    _build("crop", call, [source, destination], flags)


@command("merge monday tuesday cubes --holdout 0.1", "merge cubes --config cubes.yaml", flags=_BUILD_FLAGS)
def merge(
    places: Annotated[
        list[str],
        argument("SRC... DST", "The datasets or folders of recordings to join, and last the folder to write to."),
    ],
    config: Annotated[
        str | None,
        option(
            "FILE",
            "A YAML file of dataset settings for all sources. "
            "Its key `from` can list sources, each with settings of its own.",
        ),
    ] = None,
    holdout: Annotated[
        str | None,
        option("FRACTION", "Keep this share of the episodes, such as 0.1, out of training. They go into DST_val."),
    ] = None,
    **flags: Any,
) -> None:
    """Join datasets and recordings into one training set.

    The sources are called the members of the merge. They need the same features and frame rate. If they differ,
    nothing is written, and you are told which settings make them agree.
    """

    def call(**run: Any) -> Any:
        # The members that the file lists may be URLs.
        run |= {"storage_options": lab_defaults.storage_options(*places, config and "://"), "holdout": holdout}
        return robodata.merge(places[:-1], places[-1], config=config, **run)

    _build("merge", call, places, flags)


@command("export dataset dataset_v21", flags=_COPY_FLAGS)
def export(
    source: SourceDataset,
    destination: Destination,
    format: Annotated[str, option("v2.1", "The LeRobot format to write. There is only v2.1.")] = "v2.1",
    config: Annotated[
        str | None,
        option("FILE", "A YAML file of dataset settings, such as `drop`, or `modality` for GR00T's groups of joints."),
    ] = None,
    **flags: Any,
) -> None:
    """Copy a dataset as LeRobot v2.1, for openpi and GR00T.

    Those two cannot read v3.0. The command ends by printing how to point each of them at the copy.
    """
    places = source, destination
    _build("export", lambda **run: robodata.export(*places, format=format, config=config, **run), places, flags)


@command("verify dataset", "verify dataset --source recordings", flags=_WORKER_FLAGS)
def verify(
    dataset: Annotated[str, argument("DATASET", "A LeRobot dataset; a path or a URL.")],
    source: Annotated[
        list[str] | None,
        option(
            "SRC",
            "Also compare the dataset with the recordings or dataset that it was made from. "
            "For a merge, repeat this for each source.",
        ),
    ] = None,
    config: Annotated[
        str | None, option("FILE", "For --source: a YAML file of the dataset settings that turn SRC into DATASET.")
    ] = None,
    **flags: Any,
) -> None:
    """Check that a dataset's files are whole and agree.

    It compares the tables, videos, metadata and statistics with each other, and changes nothing. The dataset may
    come from any tool.
    """

    def call(**run: Any) -> Any:
        return robodata.verify(dataset, source or None, config=config, **run)

    raise typer.Exit(_run("verify", call, [*(source or ()), dataset], terminal.print_verified, flags))


@command("review dataset", "review dataset --source recordings")
def review(
    dataset: Annotated[
        str | None,
        argument(
            "DATASET", "A LeRobot dataset; a path or a URL. [default: all datasets of the robodata.yaml in this folder]"
        ),
    ] = None,
    source: Annotated[
        str | None, option("SRC", "The folder that DATASET was made from. Give it if that folder has moved.")
    ] = None,
    port: Annotated[
        int | None, option("N", "The port of the page. [default: 3001, or any free one]", min=1, max=65535)
    ] = None,
    host: Annotated[
        str, option("ADDRESS", "The address to listen on. There is no login: whoever reaches it can drop episodes.")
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

    with exit_on_error():
        with terminal.progress_bars() as progress:
            # What a dataset was made from may be in a bucket.
            sessions = session_cache.open_sessions(dataset, source, lab_defaults.storage_options("://"), progress)
        review_server.serve(sessions, host, port, announce, parent)
