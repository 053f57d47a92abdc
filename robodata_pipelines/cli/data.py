"""The commands that read or make a dataset. Each imports only what it runs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

import robodata_pipelines as robodata
from robodata_pipelines.cli import terminal
from robodata_pipelines.cli.shared import AS_JSON, Destination, argument, command, exit_on_error, option, report, switch
from robodata_pipelines.deferred import lab_defaults, option_types, pools, review_server, review_session
from robodata_pipelines.startup import may_fork, preload

_WORKER_FLAGS = ("workers", "scheduler", "as_json")
_SWITCHES = ("force", "allow_removal", "reset", "dry_run")
_BUILD_FLAGS = (*_SWITCHES, *_WORKER_FLAGS)
_FOR_ENCODING = ("av", "cv2", "numpy.ma", "pyarrow.compute")
Codec = StrEnum("Codec", ["h264", "av1"])
Quantiles = StrEnum("Quantiles", ["merged", "exact", "lerobot"])


def _checked_rate(text: str | None) -> str | None:
    try:
        return text and str(option_types.parse_rate(text))
    except ValueError as error:
        raise typer.BadParameter(f"{error}.") from None


_FPS = option(
    "N",
    "The frame rate of the recordings, such as 30, 29.97 or 30000/1001. [default: the one that they store]",
    callback=_checked_rate,
)
_CONFIG = option("FILE", "A YAML file of dataset settings. They win over the dataset.yaml in SRC.")
_TASK = option("TEXT", "What the robot does, in words. Every episode gets this task.")
_CODEC = option(None, "The video codec. [default: h264]")
_QUANTILES = option(
    None,
    "merged is within 0.05% on a large dataset, and exact on a small one. lerobot matches a checkpoint "
    "from lerobot 0.4.4. [default: merged]",
)
_ROI = option(
    "KEY=TOP,LEFT,HEIGHT,WIDTH",
    "The box to keep of the camera KEY, in pixels. Repeat it for more cameras. "
    "A camera without a box stays as it is. [default: the centre square of every camera]",
)
_SOURCES = option(
    "SRC",
    "Also compare the dataset with the recordings or dataset that it was made from. "
    "For a merge, repeat this for each source.",
)
_BY = option(
    "NAME",
    "Count by `task`, by a merge's `member`, or by an attribute of the episodes, such as operator. "
    "Repeat it to count by several. [default: task]",
)
SourceDataset = Annotated[str, argument("SRC", "A LeRobot dataset; a path or a URL.")]


def _loaded(module: str, places: Sequence[str], flags: dict[str, Any]) -> AbstractContextManager[None]:
    """Loads `operations.<module>`, and only then starts the workers, so that they need not load anything again."""
    preload(f"robodata_pipelines.operations.{module}")
    if not may_fork() or flags.get("workers") == 0 or flags.get("scheduler"):
        return nullcontext()
    is_first_build = flags.get("dry_run") is False and not Path(places[-1]).exists()
    has_bucket = any(place.startswith("s3://") for place in places) and find_spec("s3fs")
    preload(*_FOR_ENCODING * is_first_build, *["s3fs"] * bool(has_bucket))
    started: AbstractContextManager[None] = pools.prestarted(flags.get("workers"))
    return started


@contextmanager
def _running(module: str, places: Sequence[str], flags: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Gives the run flags as arguments for a function of `operations.<module>`. A failure is of the last place."""
    switches = {name: True for name in _SWITCHES if flags.get(name)}
    failures = exit_on_error(flags["as_json"], places[-1], "dry_run" in switches)
    with _loaded(module, places, flags), failures, terminal.progress_bars() as progress:
        arguments = lab_defaults.run_arguments(flags["workers"], flags["scheduler"], *places)
        yield arguments | switches | {"progress": progress}


@command(
    "inspect recordings",
    "inspect recordings --contact-sheet sheet.jpg",
    "inspect recordings --write-config recordings/dataset.yaml",
)
def inspect(
    source: Annotated[str, argument("SRC", "Recordings, or a dataset; a path or a URL.")],
    fps: str | None = _FPS,
    config: str | None = _CONFIG,
    write_config: str | None = option(
        "FILE", "Write a settings file for you to edit, and dataset.schema.json beside it for your editor."
    ),
    contact_sheet: str | None = option("FILE", "Write sample frames of each camera to a .jpg or .png file."),
    as_json: bool = AS_JSON,
) -> None:
    """Show what is in recordings or a dataset, without converting.

    It lists the episodes, and the recorded arrays by their names (keys). For each key it shows the LeRobot feature
    that `convert` would make of it, such as observation.state.
    """
    files: dict[str, Any] = {"config": config, "write_config": write_config, "contact_sheet": contact_sheet}
    with _loaded("inspect", [source], {}), exit_on_error(as_json, source):
        settings, storage = lab_defaults.settings_for(source), lab_defaults.storage_options(source)
        result = robodata.inspect(source, settings, fps=fps, storage_options=storage, **files)
    report(result, terminal.print_inspection, as_json)


@command(
    "convert recordings dataset --fps 30 --limit 2",
    'convert recordings dataset --fps 30 --task "Pick up the cube."',
    flags=_BUILD_FLAGS,
)
def convert(
    source: Annotated[str, argument("SRC", "A recording or a folder of them; a path or a URL.")],
    destination: Destination,
    fps: str | None = _FPS,
    task: str | None = _TASK,
    config: str | None = _CONFIG,
    codec: Codec | None = _CODEC,
    limit: int | None = option("N", "Convert only the first N episodes, as a trial. A full run reuses them.", min=1),
    strict: bool | None = typer.Option(
        None, "--strict/--no-strict", help="Fail if any episode is bad, instead of setting it aside."
    ),
    **flags: Any,
) -> None:
    """Convert recordings to a LeRobot v3.0 dataset.

    Run it again after you have recorded more: it converts only the new and changed episodes. A bad episode is set
    aside, which means that it is reported and left out. Your recordings are never changed.

    DST remembers the options that you give, so the next time you can leave them out.

    SRC may also be a LeRobot dataset, such as one in v2.1 that you need in v3.0.
    """
    overrides: dict[str, Any] = {"fps": fps, "task": task, "codec": codec, "strict": strict}
    with _running("builds", [source, destination], flags) as run:
        settings = lab_defaults.settings_for(source, destination)
        result = robodata.convert(source, destination, settings, config=config, limit=limit, **overrides, **run)
    raise typer.Exit(report(result, terminal.print_build, flags["as_json"]))


@command(
    "stats dataset --force",
    "stats dataset --no-write --features action",
    "stats dataset --relative-actions 50",
    flags=_WORKER_FLAGS,
)
def stats(
    datasets: Annotated[list[str], argument("DATASET...", "LeRobot v3.0 datasets; paths or URLs.")],
    features: str | None = option("A,B", "Compute only these features, such as action,observation.state."),
    video_frames_per_episode: int | None = option(
        "N", "How many frames of each episode are sampled for a camera. [default: 32]", min=1
    ),
    quantiles: Quantiles | None = _QUANTILES,
    relative_actions: int | None = option(
        "CHUNK_SIZE",
        "Measure the action minus the state, for a policy that predicts this many relative actions at once. "
        "0 goes back to absolute actions.",
        min=0,
    ),
    no_write: bool = switch("--no-write", "Print the statistics, and change no file."),
    force: bool = switch("--force", "Also replace the statistics that exist."),
    **flags: Any,
) -> None:
    """Compute the statistics that training uses to normalise data.

    They go into meta/stats.json. Only missing ones are computed, unless you pass --force. A dataset that robodata
    made has them already, so this is mostly for datasets that another tool made or changed.
    """
    names = None if features is None else [name.strip() for name in features.split(",") if name.strip()]
    asked: dict[str, Any] = {"features": names, "quantiles": quantiles, "relative_actions": relative_actions}
    asked |= {"video_frames_per_episode": video_frames_per_episode, "write": not no_write, "force": force}
    status = 0
    for dataset in datasets:
        try:
            with _running("stats", [dataset], flags) as run:
                settings = lab_defaults.settings_for(dataset, section="stats")
                result = robodata.stats(dataset, settings=settings, **asked, **run)
            report(result, terminal.print_stats, flags["as_json"])
        except typer.Exit as failure:
            status = failure.exit_code
    raise typer.Exit(status)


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


@command("crop dataset small", "crop dataset small --roi top=0,80,480,480 --resize 224 224", flags=_BUILD_FLAGS)
def crop(
    source: SourceDataset,
    destination: Destination,
    roi: list[str] | None = _ROI,
    resize: tuple[int, int] | None = option(
        "HEIGHT WIDTH", "The size of the pictures after cropping. [default: 128 128]"
    ),
    no_resize: bool = switch("--no-resize", "Crop, but do not resize."),
    task: str | None = _TASK,
    codec: Codec | None = _CODEC,
    **flags: Any,
) -> None:
    """Copy a dataset with its pictures cropped and resized.

    Run it again after SRC has grown: it crops only the new and changed episodes.
    """
    if resize and no_resize:
        raise typer.BadParameter("give either --resize or --no-resize, not both.")
    boxes = _boxes(roi or []) or None
    size: dict[str, Any] = {"resize_size": resize} if resize or no_resize else {}
    with _running("builds", [source, destination], flags) as run:
        settings = lab_defaults.settings_for(source, destination, section="crop")
        result = robodata.crop(source, destination, settings, crop_params=boxes, task=task, codec=codec, **size, **run)
    raise typer.Exit(report(result, terminal.print_build, flags["as_json"]))


@command("merge monday tuesday cubes --holdout 0.1", "merge cubes --config cubes.yaml", flags=_BUILD_FLAGS)
def merge(
    places: Annotated[
        list[str],
        argument("SRC... DST", "The datasets or folders of recordings to join, and last the folder to write to."),
    ],
    config: str | None = option(
        "FILE",
        "A YAML file of dataset settings for all sources. "
        "Its key `from` can list sources, each with settings of its own.",
    ),
    holdout: str | None = option(
        "FRACTION", "Keep this share of the episodes, such as 0.1, out of training. They go into DST_val."
    ),
    **flags: Any,
) -> None:
    """Join datasets and recordings into one training set.

    The sources are called the members of the merge. If they differ in features or frame rate, nothing is
    written, and you are told which settings make them agree, such as `fill` and `resample`.
    """
    with _running("merge", places, flags) as run:
        # The members that the file lists may be URLs.
        run |= {"storage_options": lab_defaults.storage_options("://"), "holdout": holdout}
        result = robodata.merge(places[:-1], places[-1], config=config, **run)
    raise typer.Exit(report(result, terminal.print_build, flags["as_json"]))


@command("export dataset dataset_v21", flags=_BUILD_FLAGS)
def export(
    source: SourceDataset,
    destination: Destination,
    format: str = option("v2.1", "The LeRobot format to write. There is only v2.1.", default="v2.1"),
    config: str | None = option(
        "FILE", "A YAML file of dataset settings, such as `drop`, or `modality` for GR00T's groups of joints."
    ),
    **flags: Any,
) -> None:
    """Copy a dataset as LeRobot v2.1, for openpi and GR00T.

    Those two cannot read v3.0. The command ends by printing how to point each of them at the copy.
    """
    with _running("builds", [source, destination], flags) as run:
        result = robodata.export(source, destination, format=format, config=config, **run)
    raise typer.Exit(report(result, terminal.print_export, flags["as_json"]))


@command("verify dataset", "verify dataset --source recordings", flags=_WORKER_FLAGS)
def verify(
    dataset: Annotated[str, argument("DATASET", "A LeRobot dataset; a path or a URL.")],
    source: list[str] | None = _SOURCES,
    config: str | None = option(
        "FILE", "For --source: a YAML file of the dataset settings that turn SRC into DATASET."
    ),
    **flags: Any,
) -> None:
    """Check that a dataset's files are whole and agree.

    It compares the tables, videos, metadata and statistics with each other, and changes nothing. The dataset may
    come from any tool.
    """
    with _running("verify", [*(source or ()), dataset], flags) as run:
        result = robodata.verify(dataset, source or None, config=config, **run)
    report(result, terminal.print_verified, flags["as_json"])


@command("report dataset", "report dataset --by member --by operator", name="report")
def count(
    dataset: Annotated[str, argument("DATASET", "A LeRobot dataset; a path or a URL.")],
    by: list[str] | None = _BY,
    as_json: bool = AS_JSON,
) -> None:
    """Count episodes, frames and hours, by task or by an attribute.

    It changes nothing, and the dataset may come from any tool.
    """
    with exit_on_error(as_json, dataset):
        result = robodata.report(dataset, by or (), storage_options=lab_defaults.storage_options(dataset))
    report(result, terminal.print_groups, as_json)


@command("review dataset", "review dataset --source recordings")
def review(
    dataset: Annotated[
        str | None,
        argument(
            "DATASET", "A LeRobot dataset; a path or a URL. [default: all datasets of the robodata.yaml in this folder]"
        ),
    ] = None,
    source: str | None = option("SRC", "The folder that DATASET was made from. Give it if that folder has moved."),
    port: int | None = option("N", "The port of the page. [default: 3001, or any free one]", min=1, max=65535),
    host: str = option(
        "ADDRESS", "The address to listen on. There is no login: whoever reaches it can drop episodes.", "127.0.0.1"
    ),
    parent: int | None = typer.Option(None, hidden=True),
) -> None:
    """Watch episodes in a browser, and drop the bad ones.

    The most suspicious episodes come first. Your decisions are saved in review.yaml, beside the recordings. They
    take effect when you next build the dataset, such as with `robodata convert`. No recording is deleted.
    """

    def announce(address: str) -> None:
        if not parent:
            terminal.show(f"The review page is at {address}\nCtrl-C stops it. Each decision is saved at once.")

    preload("robodata_pipelines.review.server")
    with exit_on_error():
        with terminal.progress_bars() as progress:
            # What a dataset was made from may be in a bucket.
            sessions = review_session.open_sessions(dataset, source, lab_defaults.storage_options("://"), progress)
        review_server.serve(sessions, host, port, announce, parent)
