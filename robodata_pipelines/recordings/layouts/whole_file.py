"""One file an episode: ALOHA and its relatives, RoboTwin, RoboMIND, and anything that no other layout claims."""

import posixpath

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats.container import Tree
from robodata_pipelines.recordings.layouts.base import Cut, Opened, Split, below


def split(recording: Opened) -> Split:
    group = main_group(recording.tree, recording.has_own_clocks)
    arrays = below(group, recording.tree.arrays)
    if not any(array.rows for array in arrays.values()):
        reasons = "".join(f"; '{path}': {reason}" for path, reason in list(recording.tree.skipped.items())[:3])
        raise BadEpisodeError(f"it holds no arrays with rows{reasons}. Record it again, or remove it")
    return Split("one file an episode", [Cut("", group, arrays)])


def main_group(tree: Tree, has_own_clocks: bool = False) -> str:
    """The group that holds all arrays, unless its name says what they are, as `observations` does."""
    longest = max((array.rows for array in tree.arrays.values()), default=0)
    leaves = {path: array.rows for path, array in tree.arrays.items() if roles.is_core(posixpath.basename(path))}
    # A calibration or a table of limits beside the group does not count.
    least = 2 if has_own_clocks else max(2, min(leaves.values(), default=longest) * 0.8)
    folders = [posixpath.dirname(path) for path, array in tree.arrays.items() if array.rows >= least]
    folders = [folder for folder in folders if not roles.METADATA_GROUP.fullmatch(folder)]
    parts = posixpath.commonpath(folders).split("/") if folders else []
    telling = [index for index, part in enumerate(parts) if roles.is_telling(part)]
    return "/".join(parts[: telling[0]] if telling else parts)
