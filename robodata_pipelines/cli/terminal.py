"""What the commands show: progress on stderr, and results as text or JSON on stdout."""

import dataclasses
import itertools
import json
import shlex
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import robodata_pipelines as robodata
from robodata_pipelines.deferred import rich_console, rich_progress
from robodata_pipelines.errors import counted, printable, some
from robodata_pipelines.progress import OnProgress, Progress, throttled
from robodata_pipelines.remarks import lines

_MOST_TASKS = 5
_PAST_TENSE = {"add": "added", "replace": "replaced", "rename": "renamed", "archive": "archived", "remove": "removed"}
_MOST_CHANGES = 20
"""Of one kind, in a table."""
_MOST_MOVES = 5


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
    columns = [rich_progress.TextColumn("{task.description}", markup=False), rich_progress.BarColumn()]
    columns += [rich_progress.MofNCompleteColumn(), rich_progress.TextColumn("{task.fields[left]}")]
    bars = rich_progress.Progress(*columns, console=rich_console.Console(stderr=True), transient=True)
    tasks: dict[str, int] = {}

    def update(progress: Progress) -> None:
        if progress.stage not in tasks:
            tasks[progress.stage] = bars.add_task(
                printable(prefix + progress.stage), total=progress.total or None, left=""
            )
        bars.update(tasks[progress.stage], completed=progress.done, left=progress.time_left)

    with bars:
        yield update


def print_json(result: Any) -> None:
    def public_fields(value: Any) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if not name.startswith("_")}

    fields = result if isinstance(result, dict) else {"status": "computed"} | public_fields(result)
    print(json.dumps(fields, default=public_fields), flush=True)


def print_remarks(result: object, prefix: str = "") -> None:
    for level, text in lines(result):
        say(f"{prefix}{level}: {text}")
    if held := getattr(result, "holdout", None):
        print_remarks(held, f"{prefix}held out: ")


def _change_counts(changes: Sequence[Any]) -> str:
    counts = Counter(change.change for change in changes)
    return ", ".join(f"{counts[kind]:,} {word}" for kind, word in _PAST_TENSE.items() if counts[kind])


def print_changes(changes: Sequence[Any]) -> None:
    rows, left_out = [], []
    for kind in _PAST_TENSE:
        alike = [change for change in changes if change.change == kind]
        rows += [(kind, change.episode, change.source, change.reason) for change in alike[:_MOST_CHANGES]]
        left_out += alike[_MOST_CHANGES:]
    if rows:
        _table(("change", "episode", "source", "reason"), rows)
    if left_out:
        show(f"not shown: {_change_counts(left_out)}; --json lists all")


def _print_plan(heading: str, result: "robodata.BuildResult") -> None:
    otherwise = "only the metadata would change" if result._would_write else "nothing would change"
    show(f"{heading}: {result.path}")
    show(f"  would hold {_counts(result.episodes, result.frames)}; {_change_counts(result.changes) or otherwise}")
    print_changes(result.changes)
    if result.holdout:
        _print_plan("held out", result.holdout)


def _print_sides(result: "robodata.BuildResult") -> None:
    """Each member's largest tasks. A public dataset may have thousands."""
    if not (result.holdout or any(row.repeats for row in result.members)):
        return
    rows = []
    for (side, member), group in itertools.groupby(result.sides, lambda pair: (pair[0], pair[1].member)):
        tasks = sorted((row for _, row in group), key=lambda row: -row.episodes)
        shown = [(row.task, [row]) for row in tasks]
        if len(shown) > _MOST_TASKS:
            shown[_MOST_TASKS - 1 :] = [(f"({len(rest := tasks[_MOST_TASKS - 1 :]):,} other tasks)", rest)]
        for task, alike in shown:
            counts = (sum(getattr(row, name) for row in alike) for name in ("episodes", "repeats", "frames"))
            rows.append((side, member, *counts, task))
    _table(("side", "member", "episodes", "repeats", "frames", "task"), rows)


def print_diff(result: "robodata.DiffResult") -> None:
    def text(value: object) -> str:
        return "(not set)" if value is None else json.dumps(value, ensure_ascii=False)

    show(f"{result.path}: from {result.old} to {result.new}")
    show(f"  {_change_counts(result.changes) or 'no episode has changed'}")
    print_changes(result.changes)
    if rows := [(change.setting, text(change.old), text(change.new)) for change in result.settings]:
        print()
        _table(("setting", "old", "new"), rows)


def print_build(result: "robodata.BuildResult") -> None:
    counts = _counts(result.episodes, result.frames)
    if result.status == "planned":
        _print_plan("planned", result)
        _print_sides(result)
        return
    if result.status == "skipped":
        state = "is as it was" if result.waiting or result.rejected else "is up to date"
        text = f"{result.path} {state} ({counts}). --force builds it again."
        show(f"skipped: {text if result.version else 'no episode is ready yet.'}")
        return
    show(f"written: {result.path} (repo id {result.repo_id})")
    work = f"{result.converted:,} converted and {result.reused:,} reused in {result.seconds:.1f} s"
    show(f"  {counts}, {result.size_bytes / 1e6:,.1f} MB; {work}")
    if changes := result.changes:
        show(f"  {_change_counts(changes)}")
    for camera, box in result.boxes.items():
        show(f"  {camera}: box {list(box)}, now {'×'.join(map(str, result.features[camera]['shape'][:2]))}")
    renumbered = [move for move in result.moved if move.new is not None]
    for move in [*(move for move in result.moved if move.new is None), *renumbered[:_MOST_MOVES]]:
        show(f"  episode {move.old} ({move.source}) {'was removed' if move.new is None else f'is now {move.new}'}")
    if len(renumbered) > _MOST_MOVES:
        show(f"  and {len(renumbered) - _MOST_MOVES:,} more with a new index; --json lists all")
    if held := result.holdout:
        show(f"held out: {held.path} ({_counts(held.episodes, held.frames)}; {held.converted:,} converted)")
    _print_sides(result)
    if any(finding.source for finding in result.findings):
        show(f"Some episodes look suspicious. Watch them:\n  robodata review {shlex.quote(result.path)}")
    if result.train_command:
        show(f"Train on it:\n  {result.train_command}")


def print_export(result: "robodata.BuildResult") -> None:
    print_build(result)
    if result.status == "planned":
        return
    for key in ("state", "action"):
        spans = result.modality.get(key, {})
        groups = [f"{name} {span.get('start')}:{span.get('end')}" for name, span in spans.items()]
        show(f"  groups of the {key}: {', '.join(groups) or 'none'}")
    show(f"  cameras: {', '.join(result.modality.get('video', {})) or 'none'}")
    show("\n".join(result.pointers))


def print_report(report: Any) -> None:
    """One line for a dataset of `robodata build`."""
    by_reason: dict[str, list[str]] = {}
    for asset, reason in report.reasons.items():
        by_reason.setdefault(reason, []).append(asset)
    numbers = {"converted": report.converted, "set aside": len(report.rejected), "waiting": len(report.waiting)}
    others = [f"{number:,} {what}" for what, number in numbers.items() if number]
    counts = ", ".join([counted(report.episodes, "episode"), *others])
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
    rows = [(name, *(short(stats.get(key, [])) for key in keys)) for name, stats in result.features.items()]
    _table(("feature", *keys), rows)


def print_groups(result: "robodata.Report") -> None:
    show(f"{result.path}: {_counts(result.episodes, result.frames)}, {result.seconds / 3600:,.3f} hours\n")
    rows = []
    for *values, episodes, frames, seconds in (group.values() for group in result.groups):
        shown = ("(none)" if value is None else value for value in values)
        rows.append((*shown, f"{episodes:,}", f"{frames:,}", f"{seconds / 3600:,.3f}"))
    if rows:
        _table([*[*result.groups[0]][:-1], "hours"], rows)


def print_verified(result: "robodata.VerifyResult") -> None:
    show(f"verified: {result.path} ({_counts(result.episodes, result.frames)}; {', '.join(result.checks)})")


def print_versions(result: dict[str, Any]) -> None:
    rows = [
        (kept.version + " (current)" * kept.current, kept.time, kept.episodes, kept.changes, ", ".join(kept.pins))
        for kept in result["versions"]
    ]
    _table(("version", "published", "episodes", "changes", "pins"), rows)


def print_push(result: "robodata.PushResult") -> None:
    show(f"{result.status}: {result.repo_id} ({'private' if result.private else 'public'}, tag {result.tag})")
    sent = f"{counted(len(result.files), 'file')}, {result.size_bytes / 1e6:,.1f} MB"
    if result.status == "planned":
        show("\n".join([f"  would hold {sent}:", *(f"  {path}" for path in result.files)]))
    else:
        show(f"  {sent} uploaded, {len(result.removed):,} removed; {result.url}")


def print_inspection(result: "robodata.Inspection") -> None:
    rate = f"{result.fps:g} fps" if result.fps else "rate unknown"
    show(f"{result.path}\n{result.layout}: {_counts(len(result.episodes), result.frames)}, {rate}\n")
    keys, timings = [], []
    for key in result.keys:
        keys.append((key.key, key.stored, ", ".join(key.features) or f"left out: {key.reason}", key.kind))
        if timing := key.timing:
            milliseconds = timing.jitter_ms, timing.longest_gap_ms, timing.offset_ms
            timings.append((key.key, f"{timing.rate_hz:.4g} Hz", *(f"{ms:,.1f} ms" for ms in milliseconds)))
    _table(("key", "stored as", "becomes", "kind"), keys)
    print()
    if timings:
        _table(("stream", "rate", "jitter", "longest gap", "offset"), timings)
        print()
    shown = result.episodes[: result._most_shown]
    fields = ("index", "source", "frames", "task", "task_from", "member")
    columns = {name.replace("_", " "): [getattr(episode, name) for episode in shown] for name in fields}
    columns["smoothness"] = ["" if episode.smoothness is None else f"{episode.smoothness:.4f}" for episode in shown]
    columns["attributes"] = [_attributes(episode.attributes) for episode in shown]
    header = [title for title in columns if title not in ("member", "smoothness", "attributes") or any(columns[title])]
    _table(header, list(zip(*(columns[title] for title in header), strict=True)))
    if len(shown) < len(result.episodes):
        show(f"and {len(result.episodes) - len(shown):,} more; --json lists all")


def _attributes(values: dict[str, Any]) -> str:
    return some((f"{name}={textwrap.shorten(str(value), 30, placeholder='…')}" for name, value in values.items()), 6)


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Plain columns that never cut or wrap a name, so that it can be copied and searched for."""
    cells = [[printable(" ".join(str(cell).split())) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[column]) for row in cells if len(row[column]) <= 60) for column in range(len(header))]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    sys.stdout.flush()
