"""What a layout is given, and what it answers."""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats import Format
from robodata_pipelines.recordings.formats.container import Stored, Tree
from robodata_pipelines.recordings.model import Omission
from robodata_pipelines.settings.options import DatasetSettings

Arrays = dict[str, Stored]
Item = TypeVar("Item")
BY_NAMES = ("names",)
"""The `split_on` that takes like groups, or arrays with a number in their names, as episodes."""
ONE_EPISODE = "one_episode"
"""A root attribute by which a file says that it is not to be split."""


@dataclass(frozen=True)
class OpenRecording:
    """A recording that is to be cut into episodes."""

    tree: Tree
    read: Callable[[Stored], Array]
    settings: DatasetSettings
    name: str
    format: Format

    @property
    def has_own_clocks(self) -> bool:
        """Whether its arrays may run at several rates, so that a shorter one is as much a part of the episode."""
        clocks = (array for path, array in self.tree.arrays.items() if roles.clock_owner(path) is not None)
        lengths = {clock.rows for clock in clocks if clock.rows > 1}
        return len(lengths) > 1 if self.settings.align is None else bool(self.settings.align)

    @property
    def is_one_episode(self) -> bool:
        """Whether the settings or the file itself say so."""
        return self.settings.split_on in ((), ("none",)) or bool(self.tree.attrs.get("", {}).get(ONE_EPISODE))

    @property
    def split_columns(self) -> tuple[str, ...]:
        return () if self.settings.split_on == BY_NAMES else self.settings.split_on or ()


@dataclass(frozen=True)
class Cut:
    """One episode."""

    label: str
    group: str
    """Keys are relative to this group, and attributes are looked for from here upwards."""
    arrays: Mapping[str, Stored]
    span: tuple[int, int] | None = None
    """Its rows, where episodes share arrays."""
    problem: str = ""
    root: str = ""
    """Where a file holds several recordings: the group of this one."""


@dataclass(frozen=True)
class Split:
    """A recording's episodes, under the name of the layout that found them."""

    layout: str
    cuts: list[Cut]
    left_out: dict[str, Omission] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    has_side_videos: bool = False
    """Whether `videos/<episode>/<camera>.mp4` beside the recording belongs to it."""


def below(group: str, items: Mapping[str, Item]) -> dict[str, Item]:
    """The items inside a group, by their paths from it."""
    prefix = f"{group}/" if group else ""
    return {path[len(prefix) :]: item for path, item in items.items() if path.startswith(prefix)}


def main_group(tree: Tree, has_own_clocks: bool = False) -> str:
    """The group that holds all arrays, unless its name says what they are, as `observations` does."""
    longest = max((array.rows for array in tree.arrays.values()), default=0)
    leaves = {path: array.rows for path, array in tree.arrays.items() if roles.is_core(posixpath.basename(path))}
    # A calibration or a table of limits beside the group does not count.
    least = 2 if has_own_clocks else max(2, min(leaves.values(), default=longest) * 0.8)
    folders = [posixpath.dirname(path) for path, array in tree.arrays.items() if array.rows >= least]
    folders = [folder for folder in folders if not roles.METADATA_GROUP.fullmatch(folder)]
    parts = posixpath.commonpath(folders).split("/") if folders else []
    telling = [index for index, part in enumerate(parts) if roles.names_content(part)]
    return "/".join(parts[: telling[0]] if telling else parts)
