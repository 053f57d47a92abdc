"""The names that ROS's recorders give to the parts of one bag."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple, Self

from robodata_pipelines.deferred import natsort
from robodata_pipelines.storage.location import is_hidden

METADATA = "metadata.yaml"
LAST_PART = "last_part"
"""The attribute of a bag that is joined from loose files, which holds the name of its last file."""
_ROS2_DATE = r"_\d{4}_\d\d_\d\d-\d\d_\d\d_\d\d"
_ROS2_DATED = re.compile(rf"(?P<number>\d+)_(?P<prefix>.*){_ROS2_DATE}\.(db3|mcap)(\.zstd)?")
_ROS2 = re.compile(r"(?P<prefix>.*?)(_(?P<number>\d+))?\.(db3|mcap)(\.zstd)?")
_ROS1 = re.compile(r"(.*?)(\d{4}(?:-\d\d){5})?_(0|[1-9]\d{0,8})\.bag(\.active)?")
_MCAP = re.compile(r"(.*)_(\d{1,9})\.mcap")
_JOINED = re.compile(r"(.*\.(?:bag|mcap))\+(\d+)\.bag")


def ros2_parts(children: Iterable[str]) -> list[str]:
    return [name for name in natsort.natsorted(children) if not is_hidden(name) and _ROS2.fullmatch(name)]


def ros1_parts(folder: str, children: Collection[str]) -> list[str]:
    """All bags in a folder that ends in `.bag` are one, whatever their names and times."""
    parts = (name for name in children if name.endswith((".bag", ".bag.active")) and not is_hidden(name))
    return natsort.natsorted(parts) if folder.endswith(".bag") else []


def is_bag_folder(name: str, children: Collection[str]) -> bool:
    """Until its recorder stops, a rosbag2 has no metadata.yaml. Its parts are then known by their names."""
    if ros1_parts(name, children):
        return True
    names = (child for child in children if child.endswith((".db3", ".mcap", ".zstd")) and not is_hidden(child))
    parts = [part for child in names if (part := _ROS2_DATED.fullmatch(child) or _ROS2.fullmatch(child))]
    dated = [part for part in parts if part.re is _ROS2_DATED]
    # Files that were gathered from several bags repeat a number.
    is_one_series = len({part["prefix"] for part in parts}) == 1 and len(_numbers(dated)) == len(_stems(dated))
    bears_its_name = any(part["prefix"] == name and part["number"] == "0" for part in parts)
    bears_its_name |= any(part["prefix"] == re.sub(f"{_ROS2_DATE}$", "", name) for part in dated)
    if METADATA in children:
        return is_one_series or bears_its_name
    return is_one_series and (bears_its_name or len(_numbers(dated)) > 1)


def _numbers(parts: list[re.Match[str]]) -> set[str]:
    return {part["number"] for part in parts}


def _stems(parts: list[re.Match[str]]) -> set[str]:
    """While a part is being compressed, it is there twice."""
    return {part[0].removesuffix(".zstd") for part in parts}


class PartName(NamedTuple):
    """The path of a numbered ROS 1 bag or MCAP file. Without `-O`, `rosbag record --split` dates each by its start."""

    prefix: str
    date: str
    number: int

    @classmethod
    def of(cls, path: str) -> Self | None:
        if match := path.endswith(".mcap") and _MCAP.fullmatch(path):
            return cls(f"{match[1]}.mcap", "", int(match[2]))
        match = _ROS1.fullmatch(path) if ".bag" in path else None
        return cls(match[1], match[2] or "", int(match[3])) if match else None


def successive(paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each ROS 1 bag or MCAP file with the one that, by their names, may continue it."""
    parts: dict[PartName, str] = {}
    for path in sorted(paths):
        # A closed bag sorts before a leftover `.active` of the same name.
        if part := PartName.of(path):
            parts.setdefault(part, path)
    for part, following in pairwise(sorted(parts)):
        if (following.prefix, bool(following.date), following.number) == (
            part.prefix,
            bool(part.date),
            part.number + 1,
        ):
            yield parts[part], parts[following]


def joined_name(first: str, later_parts: int) -> str:
    """No file has it. Opening it gives the first part and so many after it, which a survey has found to be one bag."""
    return f"{first}+{later_parts}.bag"


def split_name(name: str) -> tuple[str, int]:
    """The reverse of `joined_name`. Any other bag has no later parts."""
    return (match[1], int(match[2])) if (match := _JOINED.fullmatch(name)) else (name, 0)


def beside(path: str, name: str) -> str:
    return posixpath.join(posixpath.dirname(path), name)


def is_among_parts(path: str, first: str, last_name: str) -> bool:
    """Whether it is one of the parts from `first` to the file `last_name` beside it."""
    part, start, end = map(PartName.of, (path, first, beside(first, last_name)))
    return bool(part and start and end and start <= part <= end and start.number <= part.number <= end.number)
