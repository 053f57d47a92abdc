"""The dataset card."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import yaml

from robodata_pipelines.dataset.features import plain_number
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.errors import counted, printable, some
from robodata_pipelines.manifest.records import EpisodeRecord

_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+]")


def repo_id(name: str) -> str:
    return "local/" + (re.sub(r"[^\w-]+", "_", name, flags=re.ASCII).strip("_-") or "dataset")


def as_text(text: object) -> str:
    """Makes users' text inert in Markdown, also inside a table."""
    return _MARKUP.sub(lambda mark: "\\" + mark[0], printable(" ".join(str(text).split())))


def _table(header: list[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([as_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def card(info: Info, episodes: int, frames: int, tasks: list[str], records: Sequence[EpisodeRecord] = ()) -> str:
    sizes = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B")
    header = {
        "task_categories": ["robotics"],
        "tags": ["LeRobot", "robodata-pipelines"],
        "size_categories": [sizes[min(max(len(str(frames)) - 3, 0), len(sizes) - 1)]],
        "configs": [{"config_name": "default", "data_files": "data/*/*.parquet"}],
    }
    features = [[name, feature.dtype, list(feature.shape)] for name, feature in info.features.items()]
    robot = f" on a robot of type {as_text(info.robot_type)}" if info.robot_type else ""
    listed = [f"- {as_text(task)}" for task in tasks[:20]] + [f"- and {len(tasks) - 20} more"] * (len(tasks) > 20)
    sections = (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        "# LeRobot v3.0 dataset",
        f"{counted(episodes, 'episode')} and {counted(frames, 'frame')} at {plain_number(info.fps):g} fps{robot}. "
        "Made with robodata-pipelines; `meta/robodata.json` gives each episode's source.",
        "## Tasks",
        "\n".join(listed),
        "## Features",
        _table(["Feature", "Type", "Shape"], features),
        *(_of_members(records) if any(record.lineage.member for record in records) else ()),
    )
    return "\n\n".join(sections) + "\n"


def _of_members(records: Sequence[EpisodeRecord]) -> list[str]:
    """For a merge: what each member gave, and the values of the attributes."""
    members, values = defaultdict(list), defaultdict[str, Counter[object]](Counter)
    for record in records:
        members[record.lineage.member].append(record.length)
        for name, value in record.attributes.items():
            values[name][value] += 1
    shares = [[name, len(lengths), sum(lengths)] for name, lengths in members.items()]
    counts = [
        [name, one.total(), some((f"{str(value)[:60]} ({count})" for value, count in one.most_common()), 8)]
        for name, one in sorted(values.items())[:40]
    ]
    attributes = ["## Attributes", _table(["Attribute", "Episodes", "Values"], counts)] if counts else []
    return ["## Members", _table(["Member", "Episodes", "Frames"], shares), *attributes]
