"""What the commands show: progress on stderr, and results as text or JSON on stdout."""

import dataclasses
import json
import shlex
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import robodata_pipelines as robodata
from robodata_pipelines.deferred import rich_console, rich_progress
from robodata_pipelines.errors import counted, printable, some
from robodata_pipelines.progress import OnProgress, Progress, throttled
from robodata_pipelines.remarks import lines


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show(text: str) -> None:
    print(printable(text), flush=True)


def _counts(episodes: int, frames: int) -> str:
    return f"{counted(episodes, 'episode')}, {counted(frames, 'frame')}"


@contextmanager
def progress_bars(prefix: str = "") -> Iterator[OnProgress]:
    """Bars on a terminal, and a line now and then anywhere else."""
    if not sys.stderr.isatty():
        yield throttled(say, seconds=10)
        return
    columns = (
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
    )
    bars = rich_progress.Progress(
        *columns,
        rich_progress.TextColumn("{task.fields[left]}"),
        console=rich_console.Console(stderr=True),
        transient=True,
    )
    tasks: dict[str, int] = {}

    def update(step: Progress) -> None:
        if step.stage not in tasks:
            tasks[step.stage] = bars.add_task(printable(prefix + step.stage), total=step.total or None, left="")
        bars.update(tasks[step.stage], completed=step.done, left=step.time_left)

    with bars:
        yield update


def print_json(result: Any) -> None:
    def public(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if not key.startswith("_")}

    fields = (
        result if isinstance(result, dict) else {"status": "computed"} | dataclasses.asdict(result, dict_factory=public)
    )
    print(json.dumps(fields), flush=True)


def print_remarks(result: object, prefix: str = "") -> None:
    for level, text in lines(result):
        say(f"{prefix}{level}: {text}")
    if held := getattr(result, "holdout", None):
        print_remarks(held, f"{prefix}held out: ")


def print_build(result: "robodata.BuildResult") -> None:
    counts = _counts(result.episodes, result.frames)
    if result.status == "skipped":
        state = "is as it was" if result.waiting or result.rejected else "is up to date"
        show(
            f"skipped: {result.path} {state} ({counts}). --force builds it again."
            if result.version
            else "skipped: no episode is ready yet."
        )
        return
    show(f"written: {result.path} (repo id {result.repo_id})")
    show(
        f"  {counts}, {result.size_bytes / 1e6:,.1f} MB; "
        f"{result.converted:,} converted and {result.reused:,} reused in {result.seconds:.1f} s"
    )
    for camera, box in result.boxes.items():
        show(f"  {camera}: box {list(box)}, now {'×'.join(map(str, result.features[camera]['shape'][:2]))}")
    for move in result.moved:
        show(f"  episode {move.old} ({move.source}) {'was removed' if move.new is None else f'is now {move.new}'}")
    if held := result.holdout:
        show(f"held out: {held.path} ({_counts(held.episodes, held.frames)}; {held.converted:,} converted)")
    if any(one.source for one in result.findings):
        show(f"Some episodes look suspicious. Watch them:\n  robodata review {shlex.quote(result.path)}")
    if result.train_command:
        show(f"Train on it:\n  {result.train_command}")


def print_export(result: "robodata.BuildResult") -> None:
    print_build(result)
    for key in ("state", "action"):
        groups = [f"{name} {one.get('start')}:{one.get('end')}" for name, one in result.modality.get(key, {}).items()]
        show(f"  groups of the {key}: {', '.join(groups) or 'none'}")
    show(f"  cameras: {', '.join(result.modality.get('video', {})) or 'none'}")
    for line in result.pointers:
        show(line)


def print_report(report: Any) -> None:
    """One line for a dataset of `robodata build`."""
    by_reason: dict[str, list[str]] = {}
    for asset, reason in report.reasons.items():
        by_reason.setdefault(reason, []).append(asset)
    numbers = {"converted": report.converted, "set aside": len(report.rejected), "waiting": len(report.waiting)}
    counts = ", ".join([counted(report.episodes, "episode"), *(f"{n:,} {what}" for what, n in numbers.items() if n)])
    why = [f"{', '.join(assets)}: {reason}" for reason, assets in by_reason.items()] + [report.note] * bool(report.note)
    show(f"{report.name}: {report.status} ({counts}). {' '.join(why) or 'It is up to date.'}")


def print_stats(result: "robodata.StatsResult") -> None:
    def short(values: Any) -> str:
        flat = values if isinstance(values, list) else [values]
        while flat and isinstance(flat[0], list):
            flat = [value for inner in flat for value in inner]
        return " ".join(f"{value:.4g}" for value in flat[:3]) + " …" * (len(flat) > 3)

    show(f"{result.status}: {result.stats_path or result.path} ({_counts(result.episodes, result.frames)})")
    keys = ("min", "mean", "max", "std")
    _table(
        ("feature", *keys),
        [(name, *(short(one.get(key, [])) for key in keys)) for name, one in result.features.items()],
    )


def print_verified(result: "robodata.VerifyResult") -> None:
    show(f"verified: {result.path} ({_counts(result.episodes, result.frames)}; {', '.join(result.checks)})")


def print_versions(result: dict[str, Any]) -> None:
    rows = [
        (
            one["version"] + " (current)" * one["current"],
            one["time"],
            one["episodes"],
            one["changes"],
            ", ".join(one["pins"]),
        )
        for one in result["versions"]
    ]
    _table(("version", "published", "episodes", "changes", "pins"), rows)


def print_inspection(result: "robodata.Inspection") -> None:
    rate = f"{result.fps:g} fps" if result.fps else "rate unknown"
    show(f"{result.path}\n{result.layout}: {_counts(len(result.episodes), result.frames)}, {rate}\n")
    becomes = [
        (one.key, one.stored, f"{', '.join(one.features)}" if one.features else f"left out: {one.reason}", one.kind)
        for one in result.keys
    ]
    _table(("key", "stored as", "becomes", "kind"), becomes)
    print()
    if timed := [(one.key, one.timing) for one in result.keys if one.timing]:
        ticks = [
            (
                key,
                f"{one.rate_hz:.4g} Hz",
                *(f"{ms:,.1f} ms" for ms in (one.jitter_ms, one.longest_gap_ms, one.offset_ms)),
            )
            for key, one in timed
        ]
        _table(("stream", "rate", "jitter", "longest gap", "offset"), ticks)
        print()
    shown = result.episodes[: result._most_shown]
    header: tuple[str, ...] = ("index", "source", "frames", "task", "task from")
    rows: list[tuple[Any, ...]] = [(one.index, one.source, one.frames, one.task, one.task_from) for one in shown]
    columns = {"member": [one.member for one in shown], "attributes": [_attributes(one.attributes) for one in shown]}
    for title, cells in ((title, cells) for title, cells in columns.items() if any(cells)):
        header, rows = (*header, title), [(*row, cell) for row, cell in zip(rows, cells, strict=True)]
    _table(header, rows)
    if len(shown) < len(result.episodes):
        show(f"and {len(result.episodes) - len(shown):,} more; --json lists all")


def _attributes(values: dict[str, Any]) -> str:
    return some((f"{name}={textwrap.shorten(str(value), 30, placeholder='…')}" for name, value in values.items()), 6)


def _table(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> None:
    """Plain columns that never cut or wrap a name, so that it can be copied and searched for."""
    cells = [[printable(" ".join(str(cell).split())) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[column]) for row in cells if len(row[column]) <= 60) for column in range(len(header))]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
