"""The dataset card."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import yaml

from robodata_pipelines.dataset.features import plain_number
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.errors import counted, printable, some
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.root import CARD_SIGNATURE, V3

_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+]")


def escape_markdown(text: object) -> str:
    """Makes users' text inert in Markdown, also inside a table."""
    return _MARKUP.sub(lambda match: "\\" + match[0], printable(" ".join(str(text).split())))


def _table(header: list[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([escape_markdown(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def card(layout: str, info: Info, entries: Sequence[IndexEntry], tasks: list[str]) -> str:
    episodes, frames = len(entries), sum(entry.length for entry in entries)
    sizes = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B")
    header = {
        "task_categories": ["robotics"],
        "tags": ["LeRobot", "robodata-pipelines"],
        "size_categories": [sizes[min(max(len(str(frames)) - 3, 0), len(sizes) - 1)]],
        "configs": [{"config_name": "default", "data_files": "data/*/*.parquet"}],
    }
    features = [[name, feature.dtype, list(feature.shape)] for name, feature in info.features.items()]
    robot = f" on a robot of type {escape_markdown(info.robot_type)}" if info.robot_type else ""
    listed = [f"- {escape_markdown(task)}" for task in tasks[:20]]
    listed += [f"- and {len(tasks) - 20} more"] if len(tasks) > 20 else []
    sections = (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# LeRobot {layout} dataset",
        f"{counted(episodes, 'episode')} and {counted(frames, 'frame')} at {plain_number(info.fps):g} fps{robot}. "
        f"{CARD_SIGNATURE} gives each episode's source.",
        "## Tasks",
        "\n".join(listed),
        "## Features",
        _table(["Feature", "Type", "Shape"], features),
        *(_of_members(entries) if layout == V3 and any(entry.member for entry in entries) else ()),
    )
    return "\n\n".join(sections) + "\n"


def _of_members(entries: Sequence[IndexEntry]) -> list[str]:
    """For a merge: what each member gave, and the values of the attributes."""
    members, values = defaultdict(list), defaultdict[str, Counter[object]](Counter)
    for entry in entries:
        members[entry.member].append(entry.length)
        for name, value in entry.attributes.items():
            values[name][value] += 1
    shares = [[name, len(lengths), sum(lengths)] for name, lengths in members.items()]
    counts = [
        [name, counter.total(), some((f"{str(value)[:60]} ({count})" for value, count in counter.most_common()), 8)]
        for name, counter in sorted(values.items())[:40]
    ]
    attributes = ["## Attributes", _table(["Attribute", "Episodes", "Values"], counts)] if counts else []
    return ["## Members", _table(["Member", "Episodes", "Frames"], shares), *attributes]
