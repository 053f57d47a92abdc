"""The ways in which a recording holds episodes. Each module has a `split` that returns None if it does not apply."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.discovery import natural
from robodata_pipelines.recordings.formats.container import Tree
from robodata_pipelines.recordings.layouts import episode_groups, flat, numbered, one_bag, replay_buffer, whole_file
from robodata_pipelines.recordings.layouts.base import Cut, Opened, Split, below
from robodata_pipelines.recordings.model import Omission

LAYOUTS = (replay_buffer.split, episode_groups.split, numbered.split, flat.split)


def split(recording: Opened) -> Split:
    """Every array that the layout does not give to an episode is accounted for as left out."""
    if bag := one_bag.split(recording):
        return bag
    roots = recording.tree.roots or replay_buffer.roots_of(recording.tree)
    found = _split_each(recording, roots) if len(roots) > 1 else _split_one(recording)
    used = {
        id(array) for arrays in {id(cut.arrays): cut.arrays for cut in found.cuts}.values() for array in arrays.values()
    }
    unused = {
        path: Omission("it lies outside the episodes")
        for path, array in recording.tree.arrays.items()
        if id(array) not in used and posixpath.basename(path) != "episode_ends"
    }
    return replace(found, left_out=unused | found.left_out)


def _split_one(recording: Opened) -> Split:
    candidates = (layout(recording) for layout in (LAYOUTS[:1] if recording.is_one_episode else LAYOUTS))
    found = next(filter(None, candidates), None) or whole_file.split(recording)
    if len(found.cuts) == 1 and not found.cuts[0].span and not recording.is_one_episode:
        replay_buffer.refuse_without_ends(recording, found.cuts[0].group)
    return found


def _split_each(recording: Opened, roots: Sequence[str]) -> Split:
    """For a file that holds several recordings."""
    tree, splits = recording.tree, {}
    for root in sorted(roots, key=natural):
        inner = Tree(below(root, tree.arrays), below(root, tree.attrs) | {"": tree.attrs.get(root, {})})
        try:
            splits[root] = _split_one(replace(recording, tree=inner, name=root))
        except BadEpisodeError as error:
            splits[root] = Split("", [Cut("", "", inner.arrays, problem=str(error))])
    return Split(
        "; ".join(dict.fromkeys(one.layout for one in splits.values() if one.layout)),
        [
            replace(cut, label=f"{root}/{cut.label}".rstrip("/"), group=f"{root}/{cut.group}".rstrip("/"), root=root)
            for root, one in splits.items()
            for cut in one.cuts
        ],
        {f"{root}/{path}": why for root, one in splits.items() for path, why in one.left_out.items()},
        [text for one in splits.values() for text in one.notices],
    )
